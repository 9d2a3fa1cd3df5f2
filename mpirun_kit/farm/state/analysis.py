"""Where a run's time went: its attempts on slots, the use of the slots, and the critical path."""

from __future__ import annotations

import bisect
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mpirun_kit.farm.state.history import History

Slot = tuple[str, int]


class Bar(NamedTuple):
    """One attempt, or one batch of a map's items."""

    task: int
    state: str
    start: float
    end: float
    slots: tuple[Slot, ...]


def _slots(node: str, slot: int, places: dict[str, list[int]] | None) -> tuple[Slot, ...]:
    return tuple((name, each) for name, own in places.items() for each in own) if places else ((node, slot),)


def bars(history: History) -> list[Bar]:
    """This run's attempts, in the order that they ended."""
    result = []
    single: dict[Slot, tuple[Slot, ...]] = {}  # shared, since a million tasks use the same few slots
    for number, row in history.rows.items():
        for end in () if row.reused else row.attempts:
            if end.start and end.node:
                slots = _slots(end.node, end.slot, end.places)
                slots = slots if end.places else single.setdefault(slots[0], slots)
                result.append(Bar(number, end.state, end.start, max(end.end, end.start), slots))
    for batch in (batch for batch in history.batches if batch.start):
        state = "failed" if batch.error else "done"
        result.append(Bar(batch.id, state, batch.start, batch.end, ((batch.node, batch.slot),)))
    last = max((*(bar.end for bar in result), *(start.time for start in history.running.values())), default=0)
    for start in history.running.values():
        state, until = ("running", max(time.time(), last)) if history.owner else ("interrupted", last)
        result.append(Bar(start.id, state, start.time, until, _slots(start.node, start.slot, start.places)))
    return sorted(result, key=lambda bar: bar.end)


def occupancy(intervals: Iterable[tuple[float, float, int]], bins: int) -> list[float]:
    """The mean weight in each bin of intervals on a scale from 0 to ``bins``. Each interval costs the same."""
    partial, steps = [0.0] * (bins + 1), [0.0] * (bins + 2)
    for start, end, weight in intervals:
        first, last = int(start), int(end)
        partial[first] -= (start - first) * weight
        partial[last] += (end - last) * weight
        steps[first] += weight
        steps[last] -= weight
    level = 0.0
    return [partial[index] + (level := level + steps[index]) for index in range(bins)]


def critical_path(history: History, ordered: list[Bar]) -> Iterator[tuple[Bar, str]]:
    """From the last attempt backwards, each with what it had waited for: whichever of those things ended last."""
    on_slot: dict[Slot, list[int]] = {}
    of_task: dict[int, list[int]] = {}
    for index, bar in enumerate(ordered):
        of_task.setdefault(bar.task, []).append(index)
        for slot in bar.slots:
            on_slot.setdefault(slot, []).append(index)
    below: dict[int, list[int]] = {}
    for number, row in history.rows.items():
        if row.add.parent:
            below.setdefault(row.add.parent, []).append(number)
    settled = {number: own[-1] for number, own in of_task.items()}  # the last attempt of a task or its descendants
    for number in sorted(below, reverse=True):
        settled[number] = max(settled.get(each, -1) for each in (number, *below[number]))

    def before(indexes: list[int], limit: int) -> int:
        return indexes[at - 1] if (at := bisect.bisect_left(indexes, limit)) else -1

    index = len(ordered) - 1
    while index >= 0:
        bar = ordered[index]
        add = history.rows[bar.task].add
        limit = min(index, bisect.bisect_right(ordered, bar.start + 0.05, key=lambda other: other.end))
        siblings = below.get(add.parent, ()) if add.follows else ()
        needed = [*add.after, *(number for number in siblings if not history.rows[number].add.follows)]
        graph = [settled.get(number, -1) for number in needed] + of_task.get(add.parent, [])[-1:]
        waits = [
            (max((each for each in graph if each < index), default=-1), 2, "a task that it needs"),
            (-1 if add.map else before(of_task[bar.task], limit), 1, "its own earlier attempt"),
            (max(before(on_slot[slot], limit) for slot in bar.slots), 0, "a free slot"),
        ]
        index, _, why = max(waits)
        yield bar, why if index >= 0 else "the start of the run"
