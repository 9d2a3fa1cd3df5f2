"""A launch that has been worked out in full and not started."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field

from mpirun_kit.expr.shell import change_directory, command_text
from mpirun_kit.launch.planning.details import Details


@dataclass(frozen=True, slots=True)
class Plan:
    """``argv`` is the command, ``env`` the variables that it sets, and ``files`` the generated files' texts by path.

    ``launcher`` and ``site`` are names, or None where none applies. ``nodes`` is how many the job uses.
    ``details`` is for the kit's own use.
    """

    launcher: str | None
    site: str | None
    argv: list[str]
    env: dict[str, str]
    files: dict[str, str] = field(default_factory=dict)
    nodes: int = 1
    cwd: str | None = None
    warnings: tuple[str, ...] = ()
    details: Details = field(default_factory=Details, repr=False, compare=False)

    def explain(self) -> str:
        """Why this site and launcher, where each rank goes, the reason for each flag, and the generated files."""
        from mpirun_kit.launch.planning.explain import explain

        return explain(self.launcher, self.site, self.argv, self.env, self.files, self.cwd, self.warnings, self.details)

    def card(
        self,
        time: float | str,
        *,
        account: str | None = None,
        queue: str | None = None,
        name: str | None = None,
        qos: str | None = None,
        exclusive: bool | None = None,
        directives: Iterable[str] = (),
    ) -> str:
        """The header of a job script, for the site's scheduler, that asks for what this launch needs.

        ``exclusive`` asks for whole nodes, or with False for shared ones. ``directives`` are further lines, written as
        on the card but without the scheduler's prefix.
        """
        from mpirun_kit.launch.card import Wishes, header

        lines = (directives,) if isinstance(directives, str) else tuple(directives)
        return header(self.details, Wishes(time, account, queue, name, qos, exclusive, lines))

    def to_shell(self) -> str:
        """POSIX shell text that writes the files, runs the command, and removes them after a success."""
        details = self.details
        has_folder = self.files or details.needs_folder
        steps = [change_directory(self.cwd)] if self.cwd else []
        steps += [f"unset {' '.join(details.unset)}"] if details.unset else []
        if details.stack is not None:
            steps.append(f"ulimit -S -s {'unlimited' if details.stack < 0 else details.stack // 1024}")
        steps += [f"mkdir -p -m 700 {shlex.quote(details.folder)}"] if has_folder else []
        for path, text in self.files.items():
            steps.append(f"printf %s {shlex.quote(text)} > {shlex.quote(path)}")
            steps += [f"chmod +x {shlex.quote(path)}"] if text.startswith("#!") else []
        steps += [f"{{ {shlex.join(details.before)} 2> /dev/null || :; }}"] if details.before else []
        steps.append(command_text(self.argv, self.env.items(), details.clear))
        steps += [f"rm -r {shlex.quote(details.folder)}"] if has_folder else []
        return steps[0] if len(steps) == 1 else f"( {' && '.join(steps)} )"
