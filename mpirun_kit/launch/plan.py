"""A launch that has been worked out in full and not started."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from mpirun_kit.cluster.machine import Machine
from mpirun_kit.cluster.plugin_api.details import Details
from mpirun_kit.expr.shell_text import change_directory, command_text
from mpirun_kit.placement.allocation import Allocation
from mpirun_kit.placement.layout import Group, Layout


class Input(NamedTuple):
    """What a launch has on its standard input."""

    size: int | None = 0  # None for a pipe
    reopens: bool = False  # opening it anew through /proc gives the same bytes
    finite: bool = True


class PlanOptions(NamedTuple):
    """How the kit's own callers vary a plan."""

    nodes: int | None = None
    allocation: Allocation | None = None  # a farm's share of the job
    agents: bool = False  # the ranks are a farm's agents: unbound, beside other steps, with no prefix
    substitute: Callable[[Group], tuple[str, ...]] | None = None  # a probe in place of each program
    watch_token: str = ""
    stdin: Input = Input()
    lost_hosts: Callable[[Machine], Collection[str]] | None = None  # which are left out of the job
    layout: Layout | None = None  # to plan a launch again, for the place that it has been given
    folder: str = ""  # that it was first planned with
    unpinned: bool = False  # other work may be pinned to its cores
    batch: bool = False  # the ranks work through a list of serial commands
    is_run: bool = False  # the kit will run the plan, and read its ranks' reports
    accepted: frozenset[int] = frozenset()  # statuses that are no failure


@dataclass(frozen=True, slots=True)
class Plan:
    """A launch, worked out in full.

    ``argv`` is the command, ``env`` the variables that it sets, and ``files`` the generated files' texts by path.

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
        from mpirun_kit.launch.explain import explain

        return explain(self)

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
        from mpirun_kit.launch.cards import Wishes, header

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
