"""Where a run's time went: its attempts on slots, the use of the slots, and the critical path."""

import bisect
import functools
import itertools
import time
from collections.abc import Iterable, Iterator
from operator import attrgetter

from msgspec import Struct

from mpirun_kit.farm.report.history import History

Slot = tuple[str, int]
END = attrgetter("end")


class Bar(Struct, frozen=True, gc=False):
    """One attempt, or one batch of a map's items. A wait for a file has no slots."""

    task: int
    state: str
    start: float
    end: float
    slots: tuple[Slot, ...]
    waited: str = ""


def _slots(node: str, slot: int, places: dict[str, list[int]] | None) -> tuple[Slot, ...]:
    return tuple((name, each) for name, own in places.items() for each in own) if places else ((node, slot),)


def bars(history: History) -> list[Bar]:
    """This run's attempts and waits, in the order that they ended."""
    result = []
    single: dict[str, dict[int, tuple[Slot, ...]]] = {}  # shared, since a million tasks use the same few slots
    for end in history.ends:
        if not end.start:
            continue
        if end.places or not end.node:
            slots = _slots(end.node, end.slot, end.places) if end.node else ()
        else:
            try:
                slots = single[end.node][end.slot]
            except KeyError:
                slots = single.setdefault(end.node, {})[end.slot] = ((end.node, end.slot),)
        until = end.end if end.end > end.start else end.start
        result.append(Bar(end.id, end.state, end.start, until, slots, end.waited))
    for batch in (batch for batch in history.batches if batch.start):
        state = "failed" if batch.error else "done"
        result.append(Bar(batch.id, state, batch.start, batch.end, ((batch.node, batch.slot),)))
    result.sort(key=END)
    last = max((*map(END, result[-1:]), *(start.time for start in history.running.values())), default=0)
    for start in history.running.values():
        state, until = ("running", max(time.time(), last)) if history.owner else ("interrupted", last)
        result.append(Bar(start.id, state, start.time, until, _slots(start.node, start.slot, start.places)))
    return result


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
        if before >= 0 and not ordered[before].slots:
            why = f"a file: {history.rows[ordered[before].task].short_name}"
        nodes, on_slots = {node for node, _ in bar.slots}, set(bar.slots)
        retried = len(history.rows[bar.task].attempts) > 1
        if bar.slots:
            for earlier in range(limit - 1, before, -1):
                other = ordered[earlier]
                if retried and other.task == bar.task:
                    before, why = earlier, "its own earlier attempt"
                elif bar.waited == "memory" and any(node in nodes for node, _ in other.slots):
                    before, why = earlier, "free memory"
                elif not on_slots.isdisjoint(other.slots):
                    before, why = earlier, "a free slot"
                else:
                    continue
                break
        index = before
        yield bar, why if index >= 0 else "the start of the run" if bar.slots else "a file"


class _Precedence:
    """Finds attempts by their positions among all, in the order that they ended."""

    def __init__(self, history: History, ordered: list[Bar]) -> None:
        self._rows, self._ordered = history.rows, ordered

    @functools.cached_property
    def _own(self) -> dict[int, int]:
        """Each task's last attempt."""
        return {bar.task: index for index, bar in enumerate(self._ordered)}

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
        add = self._rows[bar.task].add
        if not add.after and not add.parent:
            return -1
        siblings = self._below.get(add.parent, ()) if add.follows else ()
        needed = [*add.after, *(number for number in siblings if not self._rows[number].add.follows)]
        found = [*(self._settled.get(number, -1) for number in needed), self._own.get(add.parent, -1)]
        return max((each for each in found if each < index), default=-1)
