"""A plan as text for an operator."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from mpirun_kit.placement.hostlist import summary
from mpirun_kit.placement.layout import Layout
from mpirun_kit.terms import term
from mpirun_kit.units import brief, counted, size_text

if TYPE_CHECKING:
    from mpirun_kit.launch.plan import Plan

_MAX_ROWS = 60


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Indented rows in columns. A long cell does not widen the others."""
    shown = rows[:_MAX_ROWS]
    widths = [max((len(cell) for cell in column if len(cell) <= 48), default=0) for column in zip(*shown, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
    return lines + ([f"  ... and {len(rows) - _MAX_ROWS:,} more"] if len(rows) > _MAX_ROWS else [])


def explain(plan: Plan) -> str:
    details = plan.details
    lines = [
        f"Site:      {plan.site or 'none'} ({details.why_site})",
        f"Launcher:  {plan.launcher or 'none'} ({details.why_launcher})",
    ]
    if layout := details.layout:
        allocation = layout.allocation
        sizes = "/".join(map(str, sorted({host.cpus for host in allocation.hosts})))
        cores = "/".join(map(str, sorted({host.core_count for host in allocation.hosts})))
        each = f"{sizes} CPUs each" + ("" if cores == sizes else f", on {cores} cores")
        of = "" if allocation.elastic else f" of the {len(allocation.hosts):,} available"
        lines.append(f"Nodes:     needs {counted(len(layout.load), 'node')}{of}, {each} ({allocation.source})")
        lines += ["", f"Ranks ({layout.ranks:,})", *table(list(_rank_map(layout)))]
    lines += ["", "Command", "  " + shlex.join(plan.argv)]
    if details.parts:
        lines += ["", "Why", *table([(brief(shlex.join(part.words), 100), part.why) for part in details.parts[1:]])]
    reasons = {name: why for name, (_, why) in details.env.items()}
    settings = [(f"{name}={brief(shlex.quote(value), 100)}", reasons.get(name, "")) for name, value in plan.env.items()]
    settings += [(f"unset {name}", reasons[name]) for name in details.unset]
    if plan.cwd:
        settings.append((f"cd {shlex.quote(plan.cwd)}", term("cd")))
    if details.stack is not None:
        limit = "unlimited" if details.stack < 0 else details.stack // 1024
        settings.append((f"ulimit -s {limit}", f"the site {plan.site}"))
    lines += ["", "Environment", *table(settings)] if settings else []
    for path, text in itertools.islice(plan.files.items(), _MAX_ROWS):
        rows = [(row, len(list(same))) for row, same in itertools.groupby(text.splitlines())]
        lines += [
            "",
            f"File {path}",
            *table([(row + (f"  ({count} times)" if count > 1 else ""),) for row, count in rows]),
        ]
    if notes := [*details.notes, *plan.warnings]:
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
