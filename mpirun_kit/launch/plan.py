"""A launch that has been worked out in full and not started, and its text for an operator."""

import itertools
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from mpirun_kit.cluster.plugin_api.launcher import Details
from mpirun_kit.errors import ModuleError, term
from mpirun_kit.expr.arguments import change_directory, command_text
from mpirun_kit.placement.allocation import summary
from mpirun_kit.placement.layout import Layout
from mpirun_kit.units import brief, counted, size_text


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
        details = self.details
        lines = [
            f"Site:      {self.site or 'none'} ({details.why_site})",
            f"Launcher:  {self.launcher or 'none'} ({details.why_launcher})",
        ]
        if layout := details.layout:
            allocation = layout.allocation
            sizes = "/".join(map(str, sorted({host.cpus for host in allocation.hosts})))
            cores = "/".join(map(str, sorted({host.core_count for host in allocation.hosts})))
            each = f"{sizes} CPUs each" + ("" if cores == sizes else f", on {cores} cores")
            of = "" if allocation.elastic else f" of the {len(allocation.hosts):,} available"
            lines.append(f"Nodes:     needs {counted(len(layout.load), 'node')}{of}, {each} ({allocation.source})")
            lines += ["", f"Ranks ({layout.ranks:,})", *table(list(_rank_map(layout)))]
        lines += ["", "Command", "  " + shlex.join(self.argv)]
        if details.parts:
            lines += ["", "Why", *table([(brief(shlex.join(part.words), 100), part.why) for part in details.parts[1:]])]
        reasons = {name: why for name, (_, why) in details.env.items()}
        settings = [
            (f"{name}={brief(shlex.quote(value), 100)}", reasons.get(name, "")) for name, value in self.env.items()
        ]
        settings += [(f"unset {name}", reasons[name]) for name in details.unset]
        if self.cwd:
            settings.append((f"cd {shlex.quote(self.cwd)}", term("cd")))
        if details.site.stack:
            settings.append((details.site.stack_command.replace(" -S", ""), f"the site {self.site}"))
        lines += ["", "Environment", *table(settings)] if settings else []
        for path, text in itertools.islice(self.files.items(), _MAX_ROWS):
            rows = [(row, len(list(same))) for row, same in itertools.groupby(text.splitlines())]
            lines += [
                "",
                f"File {path}",
                *table([(row + (f"  ({count} times)" if count > 1 else ""),) for row, count in rows]),
            ]
        if notes := [*details.notes, *self.warnings]:
            lines += ["", "Notes", *(f"  {note}" for note in notes)]
        return "\n".join(lines)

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
        node_memory: int | str | None = None,
        spares: int = 0,
        exclude: str | Iterable[str] = (),
    ) -> str:
        """The header of a job script, for the site's scheduler, that asks for what this launch needs.

        ``exclusive`` asks for whole nodes, or with False for shared ones. ``directives`` are further lines, written as
        on the card but without the scheduler's prefix. ``node_memory`` is a size for each node, or ``"all"``.
        ``spares`` are further nodes, to take the place of bad ones. ``exclude`` names hosts that the job is not to get.
        """
        from mpirun_kit.launch.cards import Wishes, directives_from, write

        lines = directives_from(directives)
        wishes = Wishes(time, queue, qos, account, exclusive, node_memory, lines, name, spares, exclude)
        return write(self.details, wishes)[0]

    def to_shell(self) -> str:
        """POSIX shell text that writes the files, runs the command, and removes them after a success."""
        details = self.details
        if details.lacks_modules:
            raise ModuleError(details.obstacle)
        has_folder = self.files or details.needs_folder
        steps = [change_directory(self.cwd)] if self.cwd else []
        steps += [f"unset {' '.join(details.unset)}"] if details.unset else []
        steps += [details.site.stack_command] if details.site.stack else []
        steps += [f"mkdir -p -m 700 {shlex.quote(details.folder)}"] if has_folder else []
        for path, text in self.files.items():
            steps.append(f"printf %s {shlex.quote(text)} > {shlex.quote(path)}")
            steps += [f"chmod +x {shlex.quote(path)}"] if text.startswith("#!") else []
        steps += [f"{{ {shlex.join(details.before)} 2> /dev/null || :; }}"] if details.before else []
        steps.append(command_text(self.argv, self.env.items(), details.clear))
        steps += [f"rm -r {shlex.quote(details.folder)}"] if has_folder else []
        return steps[0] if len(steps) == 1 else f"( {' && '.join(steps)} )"


_MAX_ROWS = 60


def table(rows: Sequence[Sequence[str]], most: int = _MAX_ROWS) -> list[str]:
    """Indented rows in columns. A long cell does not widen the others."""
    shown = rows[:most]
    widths = [max((len(cell) for cell in column if len(cell) <= 48), default=0) for column in zip(*shown, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
    return lines + ([f"  ... and {len(rows) - most:,} more"] if len(rows) > most else [])


def _rank_map(layout: Layout) -> Iterator[tuple[str, ...]]:
    """A row for each run of nodes that hold a group's ranks alike."""
    for group in layout.groups:
        rank = group.first
        each = f"{counted(group.threads, 'thread')}, {counted(group.cpus, 'CPU')}"
        each += f", {counted(group.gpus, 'GPU')}" if group.gpus else ""
        each += f", {size_text(group.memory)}" if group.memory else ""
        for count, alike in itertools.groupby(group.spans, key=lambda span: span.ranks):
            hosts = [layout.allocation.hosts[span.node].name for span in alike]
            last = rank + count * len(hosts) - 1
            ranks = f"{rank}-{last}" if last > rank else str(rank)
            yield ranks, brief(group.argv[0], 48), each, f"{count} {'each ' * (len(hosts) > 1)}on {summary(hosts)}"
            rank = last + 1
