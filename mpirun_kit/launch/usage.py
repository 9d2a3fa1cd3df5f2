"""What a launch's programs used, and what to ask for next time."""

import collections
import math
from collections.abc import Iterator

from mpirun_kit.placement.layout import Layout
from mpirun_kit.units import brief, counted, size_text, size_to_ask, span

_TIME_HEADROOM = 1.25
_SPINNING = "Ranks that wait in MPI spin, and so look busy."


class UsageRecord:
    """The most that has been heard of each rank, from the samples and from its wrapper."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._ranks: dict[int, tuple[float, int]] = {}

    def add(self, rank: int, cpu_seconds: float, peak: int) -> None:
        cpu_before, peak_before = self._ranks.get(rank, (0.0, 0))
        self._ranks[rank] = max(cpu_seconds, cpu_before), max(peak, peak_before)

    def lines(self, seconds: float, is_complete: bool) -> Iterator[str]:
        """A launch that did not end well gives no advice on time."""
        for program in dict.fromkeys(group.argv[0] for group in self._layout.groups):
            yield from self._of_program(program, seconds)
        if is_complete:
            yield f"Ask for a time of {math.ceil(seconds * _TIME_HEADROOM / 60)}m. {_SPINNING}"
        else:
            yield f"It did not finish, and may need more. {_SPINNING}"

    def _of_program(self, program: str, seconds: float) -> Iterator[str]:
        layout = self._layout
        groups = [group for group in layout.groups if group.argv[0] == program]
        ranks = sum(group.ranks for group in groups)
        measured = [rank for g in groups for rank in range(g.first, g.first + g.ranks) if rank in self._ranks]
        head = f"{brief(program, 100)}: {counted(ranks, 'rank')} for {span(seconds)}"
        if not measured:
            yield f"{head}. None was measured."
            return
        cpus = sum(layout.group_of(rank).cpus for rank in measured)
        cpu_seconds = sum(self._ranks[rank][0] for rank in measured)
        part_of_them = f" Only {len(measured):,} were measured." if len(measured) < ranks else ""
        yield f"{head}, using {cpu_seconds / (cpus * seconds):.0%} of {counted(cpus, 'CPU')}.{part_of_them}"
        by_host: collections.Counter[str] = collections.Counter()
        for rank in measured:
            by_host[layout.host_of(rank).name] += self._ranks[rank][1]
        [(fullest, total)] = by_host.most_common(1)
        largest = max(measured, key=lambda rank: self._ranks[rank][1])
        peak, host = self._ranks[largest][1], layout.host_of(largest).name
        yield (
            f"  Peak memory: {size_text(peak)} in the largest rank ({largest}, on {host}), and "
            f"{size_text(total)} on the fullest node ({fullest}). Ask for {size_to_ask(peak)} a rank."
        )
