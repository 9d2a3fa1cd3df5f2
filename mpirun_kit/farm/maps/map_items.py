"""The items of a map. They travel in chunks, the earliest first, and are stored and resumed one by one."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

from mpirun_kit.farm.actors import Mailboxes
from mpirun_kit.farm.maps.stored_items import EarlierItems, ItemFacts
from mpirun_kit.farm.resume.results import Results, evidence
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.fingerprint import Basis
from mpirun_kit.farm.state.past import item_key
from mpirun_kit.farm.tasks.actions import Actions
from mpirun_kit.farm.tasks.tasks import CANCELLED, DONE, FAILED, READY, Place, Task, TaskSpec
from mpirun_kit.farm.wire.blobs import Packed, Parts
from mpirun_kit.farm.wire.messages import BATCH_SECONDS, MAX_CHUNK, WOULD_RUN, Fault, Result
from mpirun_kit.units import printable

_CHUNK_BYTES = 1 << 20


class ItemRun(NamedTuple):
    """Items with consecutive indexes. Each is a tuple of atoms, or a pickle of arguments."""

    first: int
    items: list[Any]
    largest: int = 0  # bytes of the largest pickle

    @property
    def indexes(self) -> range:
        return range(self.first, self.first + len(self.items))

    def part(self, start: int, stop: int) -> ItemRun:
        return ItemRun(self.first + start, self.items[start:stop], self.largest)


class MapCall:
    """One call of ``map``. A chunk is a task whose payload is this and a run, or None until it is handed out."""

    def __init__(self, spec: TaskSpec, name: str, code: Packed | Fault, sink: Any) -> None:
        self.record = records.Add(0, name)  # whose key is the map's identity across runs
        self.basis: Basis | None = None
        self.spec, self.name, self.code, self.sink = spec, name, code, sink
        self.unfinished = self.failed = self.would_run = 0
        self.first_failure: tuple[int, Fault] | None = None
        self.cancelled = False
        self.is_closed = False  # no more items will come
        self.unsent: list[ItemRun] = []  # a heap
        self.unsent_items = 0
        self.blank: Task | None = None  # the chunk that stands for them in the scheduler
        self.chunk_size = 1
        self.tries: dict[int, int] = {}
        self.traces: dict[int, records.Trace] = {}  # of the items that are being stored, as in that record


class Maps:
    """The open maps of a farm."""

    def __init__(self, actions: Actions, results: Results, mailboxes: Mailboxes) -> None:
        self._mailboxes = mailboxes
        self._actions, self._journal = actions, actions.journal
        self._results, self._judge = results, results.judge
        self.all: list[MapCall] = []
        self.unfinished = 0

    def open(self, mapping: MapCall) -> None:
        self.all.append(mapping)
        record = mapping.record
        record.id = self._results.new_id()
        record.map = True
        record.memory = mapping.spec.options.memory
        record.basis = self._judge.basis_id(mapping.basis)
        self._journal.add(record)

    def extend(self, mapping: MapCall, run: ItemRun, facts: ItemFacts, earlier: EarlierItems | None) -> None:
        """Take more items of a map, of which some may have results from earlier runs."""
        known = earlier.values if earlier else {}
        if self._actions.is_recorded:
            journal = self._journal
            record = records.More(mapping.record.id, len(run.items), len(known), template=facts.template)
            if facts.arguments:
                record.arguments = journal.keep(facts.arguments)
            else:
                record.digests, record.names = journal.keep(b"".join(facts.digests)), journal.keep(facts.packed_names())
            record.known = [(run.first + start, run.first + stop) for start, stop in _ranges(known)]
            journal.write(record)
        if earlier is not None:
            self._take(mapping, run, earlier)
        self._results.counts.update({DONE: len(known), "reused": len(known)})
        self._count(mapping, len(run.items) - len(known))
        code = mapping.code
        if not known and not run.largest and not isinstance(code, Fault):
            self.requeue(mapping, run, again=False)
            return

        if len(known) == len(run.items):
            self._publish(mapping, run.first, list(known.values()))
            return

        def fate(position: int) -> str:
            refused = isinstance(code, Fault) or isinstance(run.items[position], Fault)
            return DONE if position in known else FAILED if refused else READY

        for state, group in itertools.groupby(range(len(run.items)), fate):
            positions = list(group)
            part = run.part(positions[0], positions[-1] + 1)
            if state == DONE:
                self._publish(mapping, part.first, [known[position] for position in positions])
            elif state == FAILED:
                faults: list[Result] = [code] * len(positions) if isinstance(code, Fault) else part.items
                self._record(mapping, part, faults, Place(self._actions.now))
            else:
                self.requeue(mapping, part, again=False)

    def _take(self, mapping: MapCall, run: ItemRun, earlier: EarlierItems) -> None:
        """Do for the reused items what the judge does for a task."""
        for why, count in earlier.reasons.items():
            self._judge.count_reason(why, mapping.record.id, f"an item of {mapping.name}", count)
        for position, letters in earlier.letters.items():
            self._mailboxes.replay(f"{mapping.name}[{run.first + position}]", letters)
        mapping.traces, judge = {}, self._judge
        for position, trace in earlier.traces.items():
            assert earlier.disk is not None
            chunk = self._chunk(mapping, None)
            if position in earlier.kept:
                mapping.traces[run.first + position] = trace = judge.refreshed(chunk, trace, earlier.disk)
            judge.observations.reused(chunk, trace, earlier.disk, self._actions.now)
        large = {position for position in earlier.kept if isinstance(earlier.values[position], Parts)}
        for start, stop in (*_ranges(earlier.kept - large), *((position, position + 1) for position in large)):
            values = [earlier.values[position] for position in range(start, stop)]
            self._store(mapping, run.part(start, stop), values, Place(self._actions.now), is_kept=True)

    def _count(self, mapping: MapCall, more: int) -> None:
        mapping.unfinished += more
        self.unfinished += more
        if mapping.is_closed and not mapping.unfinished:
            mapping.code = b""  # which may be large

    def close(self, mapping: MapCall) -> None:
        mapping.is_closed = True
        self._count(mapping, 0)

    def _chunk(self, mapping: MapCall, run: ItemRun | None) -> Task:
        return Task(mapping.spec, (mapping, run), mapping.name, mapping.name, id=mapping.record.id)

    def requeue(self, mapping: MapCall, run: ItemRun, again: bool = True) -> None:
        """Put items in line. One that has leftovers goes alone."""
        if mapping.cancelled:
            self._drop(mapping, run)
        elif run.items and self._judge.is_dry:
            self._count(mapping, -len(run.items))
            mapping.would_run += len(run.items)
            self._publish(mapping, run.first, [WOULD_RUN] * len(run.items))
        else:
            for index in self._results.files.has_leftovers(mapping.record.key, run.indexes):
                at = index - run.first
                self._keep_unsent(mapping, run.part(0, at), again)
                alone = self._chunk(mapping, run.part(at, at + 1))  # which waits until those are set aside
                alone.key, alone.name = item_key(mapping.record.key, index), item_key(mapping.name, index)
                alone.began = self._actions.now if again else 0
                self._results.enqueue(alone, again)
                run = run.part(at + 1, len(run.items))
            self._keep_unsent(mapping, run, again)

    def _keep_unsent(self, mapping: MapCall, run: ItemRun, again: bool) -> None:
        if run.items:
            heapq.heappush(mapping.unsent, run)
            mapping.unsent_items += len(run.items)
            self._stand_in_line(mapping, again)

    def _stand_in_line(self, mapping: MapCall, again: bool, order: int = 0) -> None:
        if mapping.blank is None and mapping.unsent:
            mapping.blank = self._chunk(mapping, None)
            mapping.blank.order = order
            self._results.enqueue(mapping.blank, again)

    def fill(self, chunk: Task, slots: int) -> bool:
        """Give a blank chunk the earliest items. Return whether it has any to run."""
        mapping: MapCall
        mapping, run = chunk.payload
        if run is not None:
            if mapping.cancelled and not chunk.attempts:
                self._drop(mapping, run)
            return not mapping.cancelled
        mapping.blank = None
        if not mapping.unsent:
            return False
        run = heapq.heappop(mapping.unsent)
        fair = -(-mapping.unsent_items // (2 * slots or 1))
        size = min(len(run.items), mapping.chunk_size, fair, _CHUNK_BYTES // (run.largest or 1) or 1)
        if size < len(run.items):
            heapq.heappush(mapping.unsent, run.part(size, len(run.items)))
        chunk.payload = mapping, run.part(0, size)
        mapping.unsent_items -= size
        self._stand_in_line(mapping, True, chunk.order)
        return True

    def suspect(self, chunk: Task) -> None:
        """Try the halves of a chunk, each under suspicion, since one of its items takes nodes down."""
        mapping, run = chunk.payload
        middle = len(run.items) // 2
        for half in (run.part(middle, len(run.items)), run.part(0, middle)):
            task = self._chunk(mapping, half)
            task.failure_state().crashes = 2
            self._results.enqueue(task, again=True)

    def fail_unsent(self, mapping: MapCall, fault: Fault) -> None:
        mapping.blank, mapping.unsent_items = None, 0
        while mapping.unsent:
            run = heapq.heappop(mapping.unsent)
            self._record(mapping, run, [fault] * len(run.items), Place(self._actions.now))

    def finish(
        self,
        mapping: MapCall,
        run: ItemRun,
        results: list[Result],
        place: Place,
        may_retry: bool = True,
        traces: dict[int, records.Trace] | None = None,
    ) -> None:
        """Take a result for each of the run's items, and size the next chunks by the time that these took."""
        options, mapping.traces = mapping.spec.options, traces or {}
        if options.timeout is None and options.watch is None:  # which hold for each item
            affordable = int(BATCH_SECONDS * len(results) / max(place.end - place.start, 1e-6))
            mapping.chunk_size = max(1, min(affordable, 8 * max(mapping.chunk_size, len(results)), MAX_CHUNK))
        if set(map(type, results)) == {bytes}:
            self._record(mapping, run, results, place)
            return
        start = 0
        for position, result in enumerate(results):
            if not isinstance(result, bytes):
                self._record(mapping, run.part(start, position), results[start:position], place)
                start = position + 1
                item = run.part(position, position + 1)
                if not (may_retry and isinstance(result, Fault) and self._retry(mapping, item, result, place)):
                    self._record(mapping, item, [result], place)
        self._record(mapping, run.part(start, len(results)), results[start:], place)

    def _retry(self, mapping: MapCall, item: ItemRun, fault: Fault, place: Place) -> bool:
        """Put an item that has failed back in line, if it has a retry left."""
        retries, tries = mapping.spec.options.retries, mapping.tries.get(item.first, 0) + 1
        if tries > retries or mapping.cancelled:
            return False
        mapping.tries[item.first] = tries
        named = fault._replace(message=f"item {item.first} {fault.message}")
        self._results.attempt_ended(self._chunk(mapping, item), "retry", place, named)
        self._actions.event("retry", f"{mapping.name}[{item.first}]", f"{fault.message}; retry {tries} of {retries}")
        self.requeue(mapping, item)
        return True

    def _record(self, mapping: MapCall, run: ItemRun, results: list[Any], place: Place) -> None:
        """Count, store and hand on some results, which are all bytes, all faults, or one large one."""
        if not results:
            return
        count, head = len(results), results[0]
        self._count(mapping, -count)
        self._results.counts[FAILED if isinstance(head, Fault) else DONE] += count
        if isinstance(head, Fault):
            mapping.failed += count
            if mapping.first_failure is None or run.first < mapping.first_failure[0]:
                mapping.first_failure = run.first, head
            for index, fault in enumerate(results, run.first):
                self._actions.event(FAILED, f"{mapping.name}[{index}]", fault.message)
        if self._actions.is_recorded:
            self._store(mapping, run, results, place)
        self._publish(mapping, run.first, results)

    def _store(self, mapping: MapCall, run: ItemRun, results: list[Any], place: Place, is_kept: bool = False) -> None:
        record = records.Items(
            mapping.record.id, place.end, place.start, place.node, place.slot, list(run.indexes), [], b""
        )
        record.peak, record.cpu, record.is_kept = place.peak, place.cpu, is_kept
        if isinstance(head := results[0], Fault):
            record.sizes = [0] * len(results)
            record.error = printable(f"item {run.first} {head.message}")
            record.tail = printable(evidence(head))
        else:
            record.sizes = list(map(len, results))
            record.values = self._journal.keep(head if isinstance(head, Parts) else b"".join(results))
            for index, trace in mapping.traces.items():
                if index < 0 or 0 <= index - run.first < len(results):
                    record.traces[index if index < 0 else index - run.first] = trace
        self._journal.write(record)

    def _publish(self, mapping: MapCall, first: int, results: list[Result]) -> None:
        self._actions.for_futures.append(("items", mapping.sink, first, results))

    def cancel(self, mapping: MapCall) -> None:
        """Drop the items that have not been handed out."""
        mapping.cancelled, mapping.unsent_items = True, 0
        while mapping.unsent:
            self._drop(mapping, mapping.unsent.pop())

    def _drop(self, mapping: MapCall, run: ItemRun) -> None:
        if count := len(run.items):
            self._count(mapping, -count)
            self._results.counts[CANCELLED] += count
            self._journal.write(records.More(mapping.record.id, 0, cancelled=count))
            self._publish(mapping, run.first, [Fault("cancelled", "was cancelled")] * count)


def _ranges(positions: Collection[int]) -> list[tuple[int, int]]:
    """The start and the stop of each run of consecutive numbers."""
    if positions and max(positions) - min(positions) < len(positions):
        return [(min(positions), max(positions) + 1)]
    ordered = sorted(positions)
    starts = [position for position in ordered if position - 1 not in positions]
    return list(zip(starts, [position + 1 for position in ordered if position + 1 not in positions], strict=True))
