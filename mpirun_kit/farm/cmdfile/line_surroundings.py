"""The variables, modules and prefix that a farm gives to every line of its command files."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from mpirun_kit.expr import arguments
from mpirun_kit.farm.tasks.shell_setup import UNSET, ShellSetup, Variable
from mpirun_kit.farm.wire.messages import Settings
from mpirun_kit.process import modules


class LineSurroundings(NamedTuple):
    """The modules have been loaded, and what they set is among the variables."""

    variables: arguments.Variables = ()
    removed: tuple[str, ...] = ()
    prefix: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, env: Mapping[str, object], names: Iterable[str], prefix: Iterable[str], environ: Mapping[str, str]
    ) -> "LineSurroundings":
        own = arguments.without(arguments.variables((), env), arguments.THREADS)
        return cls(*modules.load(arguments.module_names(names), own, environ), arguments.prefix_words(prefix))

    def over(self, environ: Mapping[str, str]) -> dict[str, str]:
        return {**{name: value for name, value in environ.items() if name not in self.removed}, **dict(self.variables)}

    def applied_to(self, settings: Settings) -> Settings:
        env = (*settings.env, *self.variables)
        return settings._replace(env=env, removed_variables=self.removed, line_prefix=self.prefix)

    def counted_with(self, setup: ShellSetup | None) -> ShellSetup | None:
        """Add these to a file's set-up, for a fingerprint in which they count as if the file had set them."""
        if not any(self):
            return setup
        setup = setup or ShellSetup()
        given = {name: Variable(f"declare -x {name}={shlex.quote(value)}", value) for name, value in self.variables}
        settings = [*setup.settings, *map(shlex.quote, self.prefix)]
        return replace(setup, given=given | dict.fromkeys(self.removed, UNSET), settings=settings)
