"""What a launch's programs used, and what to ask for next time."""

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
        by_host: dict[str, int] = {}
        largest = 0, 0, ""
        ranks = measured = cpus = 0
        cpu_seconds = 0.0
        for group in self._layout.groups:
            first = group.first
            for part in group.spans if group.argv[0] == program else ():
                host = self._layout.allocation.hosts[part.node].name
                for rank in filter(self._ranks.__contains__, range(first, first + part.ranks)):
                    used, peak = self._ranks[rank]
                    by_host[host] = by_host.get(host, 0) + peak
                    largest = max(largest, (peak, -rank, host))
                    cpu_seconds += used
                    cpus += group.cpus
                    measured += 1
                first += part.ranks
                ranks += part.ranks
        head = f"{brief(program, 100)}: {counted(ranks, 'rank')} for {span(seconds)}"
        if not measured:
            yield f"{head}. None was measured."
            return
        part_of_them = f" Only {measured:,} were measured." if measured < ranks else ""
        yield f"{head}, using {cpu_seconds / (cpus * seconds):.0%} of {counted(cpus, 'CPU')}.{part_of_them}"
        peak, rank, host = largest
        fullest = max(by_host, key=by_host.__getitem__)
        yield (
            f"  Peak memory: {size_text(peak)} in the largest rank ({-rank}, on {host}), and "
            f"{size_text(by_host[fullest])} on the fullest node ({fullest}). Ask for {size_to_ask(peak)} a rank."
        )
