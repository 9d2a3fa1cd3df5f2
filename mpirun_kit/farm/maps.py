"""``Farm.map``: items travel in batches, and are stored and resumed one by one."""

from __future__ import annotations

import concurrent.futures
import contextlib
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sized
from itertools import islice
from typing import Any

from mpirun_kit.errors import FarmError
from mpirun_kit.farm import identity, packing
from mpirun_kit.farm.ledger import Ledger, evidence
from mpirun_kit.farm.protocol import Fault
from mpirun_kit.farm.state import records
from mpirun_kit.farm.task import DONE, FAILED, READY, Kind, Place, Task
from mpirun_kit.process import signals

MAX_CHUNK = 1024  # well within the 4 kB that a worker's tickets pipe always holds
MAX_CHUNK_BYTES = 1 << 20

Item = tuple[int, Any, bytes]  # index, packed arguments or a fault, digest
Result = bytes | Fault


class Mapping:
    """One call of ``map``. A chunk is a task whose payload is this and a list of items."""

    def __init__(self, kind: Kind, key: str, code: bytes | Fault, salt: bytes | None) -> None:
        self.kind, self.key, self.code, self.salt = kind, key, code, salt
        self.id = self.unfinished = 0
        self.results: dict[int, Result] | None = {}  # None once nobody can ask for them
        self.arrived = threading.Condition()
        self.error: BaseException | None = None
        self.failed = 0
        self.first_failure: tuple[int, Fault] | None = None
        self.retrieved = self.cancelled = False
        self._stored: dict[int, tuple[records.Items, int]] = {}
        self._contents: dict[int, tuple[bytes, list[bytes]]] = {}

    def pack(self, index: int, args: tuple[Any, ...]) -> Item:
        """On the caller's thread, so that an item is taken as it is now."""
        if packing.plain(args) and all(type(arg) not in (str, bytes) or len(arg) < 256 for arg in args):
            return index, args, identity.atoms_digest(args, self.salt) if self.salt else b""
        try:
            packed: Result = packing.pack_argument(args)
        except Exception as error:
            packed = packing.fault_of(error, "has an argument that cannot be pickled")
        return index, packed, identity.digest(args, self.salt) if self.salt else b""

    def open(self, ledger: Ledger) -> None:
        self.id = next(ledger.ids)
        ledger.write(records.Add(self.id, self.key, map=True))
        for record in ledger.journal.stored_items.pop(self.key, ()) if ledger.journal else ():
            self._stored.update((index, (record, position)) for position, index in enumerate(record.indexes))

    def extend(self, ledger: Ledger, items: list[Item], pieces: int) -> list[Task]:
        """Take more items, and return the chunks of those that must run."""
        count, changed = len(items), 0
        if self._stored:
            known, todo = {}, []
            for item in items:
                changed += item[0] in self._stored and bool(self._stored[item[0]][0].sizes[self._stored[item[0]][1]])
                if (value := self._reusable(ledger, item)) is None:
                    todo.append(item)
                else:
                    known[item[0]] = value
            self._contents.clear()
            if changed > len(known):
                why = "their arguments, the function or the shared data changed"
                ledger.note("rerun", self.chunk([]), f"runs {changed - len(known)} items again: {why}")
            ledger.news.append((self._publish, known))
            ledger.counts.update({DONE: len(known), "reused": len(known)})
            items = todo
        ledger.write(records.More(self.id, count, count - len(items)))
        self.unfinished += len(items)
        code = self.code
        if refused := [item for item in items if isinstance(code, Fault) or isinstance(item[1], Fault)]:
            self.finish(
                ledger, refused, [code if isinstance(code, Fault) else i[1] for i in refused], Place(time.time())
            )
            items = [] if isinstance(code, Fault) else [item for item in items if not isinstance(item[1], Fault)]
        return self.split(items, pieces)

    def _reusable(self, ledger: Ledger, item: Item) -> bytes | None:
        record, position = self._stored.pop(item[0], (None, 0))
        if record is None or ledger.journal is None:
            return None
        if id(record) not in self._contents:
            try:
                values, at = ledger.journal.fetch(record.values), 0
                pieces = [values[at : (at := at + size)] for size in record.sizes]
                self._contents[id(record)] = ledger.journal.fetch(record.digests), pieces
            except ValueError:
                self._contents[id(record)] = b"", []
        digests, pieces = self._contents[id(record)]
        return pieces[position] or None if digests[8 * position : 8 * position + 8] == item[2] else None

    def chunk(self, items: list[Item]) -> Task:
        task = Task(self.kind, (self, items), self.key, self.key)
        task.id, task.state = self.id, READY
        return task

    def split(self, items: list[Item], pieces: int) -> list[Task]:
        largest = max((len(item[1]) for item in items if type(item[1]) is bytes), default=1)
        size = max(1, min(-(-len(items) // pieces), MAX_CHUNK, MAX_CHUNK_BYTES // largest))
        return [self.chunk(items[start : start + size]) for start in range(0, len(items), size)]

    def finish(self, ledger: Ledger, items: list[Item], results: list[Result], place: Place) -> None:
        indexes = [item[0] for item in items]
        faults = [(index, r) for index, r in zip(indexes, results, strict=True) if not isinstance(r, bytes)]
        self.unfinished -= len(items)
        self.failed += len(faults)
        ledger.counts.update({DONE: len(items) - len(faults), FAILED: len(faults)})
        for index, fault in faults:
            self.first_failure = min(self.first_failure or (index, fault), (index, fault))
            ledger.listener.event(FAILED, f"{self.key}[{index}]", fault.message)
        if (journal := ledger.journal) is not None:
            values = [result if isinstance(result, bytes) else b"" for result in results]
            data = journal.keep(b"".join([item[2] for item in items])), journal.keep(b"".join(values))
            error = (f"item {faults[0][0]} {faults[0][1].message}", evidence(faults[0][1])) if faults else ()
            journal.write(records.Items(self.id, *place[:4], indexes, list(map(len, values)), *data, *error))
        ledger.news.append((self._publish, dict(zip(indexes, results, strict=True))))

    def _publish(self, results: dict[int, Result]) -> None:
        with self.arrived:
            if self.results is not None:
                self.results.update(results)
                self.arrived.notify_all()

    def wait_until_below(self, count: int) -> None:
        with self.arrived:
            while self.unfinished >= count and not self.error:
                self.arrived.wait(0.05)

    def abandon(self, error: BaseException) -> None:
        with self.arrived:
            self.error = self.error or error
            self.arrived.notify_all()


class Source:
    """Reads a map's input, on the caller's thread, and hands it over in growing batches."""

    def __init__(
        self, mapping: Mapping, inputs: tuple[Any, ...], slots: int, submit: Callable[[list[Item]], None]
    ) -> None:
        self.mapping, self._slots, self._submit = mapping, slots, submit
        self._items: Iterator[tuple[Any, ...]] | None = zip(*inputs, strict=False)
        self.finite = any(isinstance(each, Sized) for each in inputs)
        self._batch = MAX_CHUNK if all(isinstance(each, Sized) for each in inputs) else 1
        self._lock = threading.Lock()
        self.read = self.consumed = 0
        self.closed = False

    @property
    def exhausted(self) -> bool:
        return self._items is None

    def feed(self, upto: float) -> None:
        """Read until ``upto`` items have been, or the input ends."""
        with self._lock:
            while self._items is not None and self.read < upto:
                count, began = int(min(self._batch, upto - self.read)), time.monotonic()
                batch: list[Item] = []
                try:
                    for args in islice(self._items, count):
                        batch.append(self.mapping.pack(self.read + len(batch), args))
                finally:  # what was read before the input raised still runs
                    self._items = self._items if len(batch) == count else None
                    if batch:
                        self._submit(batch)
                        self.read += len(batch)
                slow = time.monotonic() - began > 0.02  # a slow generator's items should not wait for each other
                self._batch = max(1, count // 4) if slow else min(2 * self._batch, max(MAX_CHUNK, 64 * self._slots))


class Results(Iterator[Any]):
    """A map's results, in order. After an item's exception, iterating again goes on with the next item."""

    def __init__(self, source: Source, buffersize: int | None, timeout: float | None, slots: int) -> None:
        self._source, self._mapping, self._buffersize = source, source.mapping, buffersize
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._step = max(1, buffersize // 4) if buffersize and buffersize >= 8 * slots else 1

    def __next__(self) -> Any:
        source, mapping = self._source, self._mapping
        index, results = source.consumed, mapping.results
        if self._buffersize and not source.exhausted and source.read - index <= self._buffersize - self._step:
            with contextlib.suppress(FarmError) if index < source.read else contextlib.nullcontext():
                source.feed(index + self._buffersize)
        if results is None or index >= source.read:
            raise StopIteration
        if index not in results:
            with mapping.arrived:
                while self._deadline is None and not (index in results or mapping.error):
                    mapping.arrived.wait(signals.WAKE)
                wait = self._deadline and max(0, self._deadline - time.monotonic())
                if not mapping.arrived.wait_for(lambda: index in results or mapping.error, wait):
                    raise concurrent.futures.TimeoutError(f"{mapping.key}[{index}] was not ready within map's timeout")
            if index not in results and mapping.error:
                raise mapping.error
        result, source.consumed = results.pop(index), index + 1
        if isinstance(result, bytes):
            return pickle.loads(result)
        mapping.retrieved = True
        error = packing.exception_for(f"{mapping.key}[{index}]", result)
        if isinstance(error, StopIteration):  # it would end the caller's loop as if all were well
            raise RuntimeError(f"{mapping.key}[{index}] raised StopIteration") from error
        raise error

    def close(self) -> None:
        """Read no more input, and drop the results. Items that have been read still run."""
        self._source.closed = True
        self._mapping.results = None

    def __del__(self) -> None:
        self._mapping.results = None
