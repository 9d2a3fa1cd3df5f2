"""Where a run's time went: its attempts on slots, the use of the slots, and the critical path."""

import bisect
import functools
import itertools
import time
from collections.abc import Iterable, Iterator
from operator import attrgetter

from mpirun_kit.farm.report.history import History
from mpirun_kit.farm.state.records import End

Slot = tuple[str, int]
Bar = End  # one attempt, or one batch of a map's items. A wait for a file has no node
END = attrgetter("end")


def slots_of(bar: Bar) -> tuple[Slot, ...]:
    if bar.places:
        return tuple((node, slot) for node, own in bar.places.items() for slot in own)
    return ((bar.node, bar.slot),) if bar.node else ()


def bars(history: History) -> list[Bar]:
    """This run's attempts and waits, in the order that they ended."""
    result = [end for end in history.ends if end.start]
    for bar in result:
        if bar.end < bar.start:  # a node's clock may differ
            bar.end = bar.start
    result.sort(key=END)
    last = max((*map(END, result[-1:]), *(start.time for start in history.running)), default=0)
    state, until = ("running", max(time.time(), last)) if history.owner else ("interrupted", last)
    return result + [
        Bar(each.id, state, until, each.time, each.node, each.slot, each.places) for each in history.running
    ]


def occupancy(bars: Iterable[Bar], began: float, length: float, bins: int) -> list[float]:
    """How many of the bars run, on average, in each of so many equal parts of the time. Each bar costs the same."""
    partial = [0.0] * (bins + 1)
    steps = [0] * (bins + 1)
    scale = bins / length
    for bar in bars:
        start = (bar.start - began) * scale
        end = (bar.end - began) * scale
        if start < 0 or end > bins:  # a node's clock may differ
            start = min(max(start, 0), bins)
            end = min(max(end, 0), bins)
        first = int(start)
        last = int(end)
        partial[first] -= start - first
        partial[last] += end - last
        steps[first] += 1
        steps[last] -= 1
    return [part + whole for part, whole in zip(partial[:bins], itertools.accumulate(steps), strict=False)]


def critical_path(history: History, ordered: list[Bar]) -> Iterator[tuple[Bar, str]]:
    """From the last attempt backwards, each with what it had waited for: whichever of those things ended last."""
    graph = _Precedence(history, ordered)
    index = len(ordered) - 1
    while index >= 0:
        bar = ordered[index]
        limit = min(index, bisect.bisect_right(ordered, bar.start + 0.05, key=END))
        before, why = graph.last_needed(bar, index), "a task that it needs"
        if before >= 0 and not ordered[before].node:
            why = f"a file: {history.rows[ordered[before].id].short_name}"
        on_slots, row = set(slots_of(bar)), history.rows[bar.id]
        nodes = {node for node, _ in on_slots}
        retried = len(row.attempts) > 1 and row.items is None
        for earlier in range(limit - 1, before, -1) if on_slots else ():
            other = ordered[earlier]
            if retried and other.id == bar.id:
                before, why = earlier, "its own earlier attempt"
            elif bar.waited == "memory" and any(node in nodes for node, _ in slots_of(other)):
                before, why = earlier, "free memory"
            elif (other.places or other.node in nodes) and not on_slots.isdisjoint(slots_of(other)):
                before, why = earlier, "a free slot"
            else:
                continue
            break
        index = before
        yield bar, why if index >= 0 else "the start of the run" if bar.node else "a file"


class _Precedence:
    """Finds attempts by their positions among all, in the order that they ended."""

    def __init__(self, history: History, ordered: list[Bar]) -> None:
        self._rows, self._ordered = history.rows, ordered

    @functools.cached_property
    def _own(self) -> dict[int, int]:
        """Each task's last attempt."""
        return {bar.id: index for index, bar in enumerate(self._ordered)}

    @functools.cached_property
    def _below(self) -> dict[int, list[int]]:
        below: dict[int, list[int]] = {}
        for number, row in self._rows.items():
            if row.add.parent:
                below.setdefault(row.add.parent, []).append(number)
        return below

    @functools.cached_property
    def _settled(self) -> dict[int, int]:
        """The last attempt of each task or of its descendants. For a barrier, that of the lines before it."""
        settled = dict(self._own)
        for number in sorted(self._below, reverse=True):
            settled[number] = max(settled.get(each, -1) for each in (number, *self._below[number]))
        for number, row in self._rows.items():
            if row.add.after and number not in settled:
                settled[number] = max(settled.get(each, -1) for each in row.add.after)
        return settled

    def last_needed(self, bar: Bar, index: int) -> int:
        add = self._rows[bar.id].add
        if not add.after and not add.parent:
            return -1
        siblings = self._below.get(add.parent, ()) if add.follows else ()
        needed = [*add.after, *(number for number in siblings if not self._rows[number].add.follows)]
        found = [*(self._settled.get(number, -1) for number in needed), self._own.get(add.parent, -1)]
        return max((each for each in found if each < index), default=-1)
