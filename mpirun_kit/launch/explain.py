"""A plan as text for an operator."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Iterator, Mapping, Sequence

from mpirun_kit.launch.plan import Details
from mpirun_kit.placement.hostlist import summary
from mpirun_kit.placement.layout import Layout
from mpirun_kit.terms import term
from mpirun_kit.units import brief, counted, size_text

_MAX_ROWS = 60


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Indented rows in columns. A long cell does not widen the others."""
    shown = rows[:_MAX_ROWS]
    widths = [max((len(cell) for cell in column if len(cell) <= 48), default=0) for column in zip(*shown, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
    return lines + ([f"  ... and {len(rows) - _MAX_ROWS:,} more"] if len(rows) > _MAX_ROWS else [])


def explain(
    launcher: str | None,
    site: str | None,
    argv: Sequence[str],
    env: Mapping[str, str],
    files: Mapping[str, str],
    cwd: str | None,
    warnings: Sequence[str],
    details: Details,
) -> str:
    """The arguments are the fields of a ``Plan``."""
    lines = [
        f"Site:      {site or 'none'} ({details.why_site})",
        f"Launcher:  {launcher or 'none'} ({details.why_launcher})",
    ]
    if layout := details.layout:
        allocation = layout.allocation
        sizes = "/".join(map(str, sorted({host.cpus for host in allocation.hosts})))
        cores = "/".join(map(str, sorted({host.core_count for host in allocation.hosts})))
        each = f"{sizes} CPUs each" + ("" if cores == sizes else f", on {cores} cores")
        of = "" if allocation.elastic else f" of the {len(allocation.hosts):,} available"
        lines.append(f"Nodes:     needs {counted(len(layout.load), 'node')}{of}, {each} ({allocation.source})")
        lines += ["", f"Ranks ({layout.ranks:,})", *table(list(_rank_map(layout)))]
    lines += ["", "Command", "  " + shlex.join(argv)]
    if details.parts:
        lines += ["", "Why", *table([(brief(shlex.join(part.words), 100), part.why) for part in details.parts[1:]])]
    settings = [(f"{k}={brief(shlex.quote(v), 100)}", details.why_env.get(k, "")) for k, v in env.items()]
    settings += [(f"unset {name}", details.why_env[name]) for name in details.unset]
    settings += [(f"cd {shlex.quote(cwd)}", term("cd"))] if cwd else []
    if details.stack is not None:
        limit = "unlimited" if details.stack < 0 else details.stack // 1024
        settings.append((f"ulimit -s {limit}", f"the site {site}"))
    lines += ["", "Environment", *table(settings)] if settings else []
    for path, text in itertools.islice(files.items(), _MAX_ROWS):
        rows = [(row, len(list(same))) for row, same in itertools.groupby(text.splitlines())]
        lines += ["", f"File {path}", *table([(row + f"  ({count} times)" * (count > 1),) for row, count in rows])]
    if notes := [*details.notes, *warnings]:
        lines += ["", "Notes", *(f"  {note}" for note in notes)]
    return "\n".join(lines)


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
