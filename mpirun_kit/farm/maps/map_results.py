"""The caller's side of ``Farm.map``: it reads the input, and gives the results in order."""

import concurrent.futures
import contextlib
import itertools
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from mpirun_kit.errors import FarmError, TaskFailed
from mpirun_kit.farm.functions import pickles
from mpirun_kit.farm.functions.reach import Reach
from mpirun_kit.farm.maps.stored_items import ItemDescriber, ItemFacts
from mpirun_kit.farm.wire import blobs
from mpirun_kit.farm.wire.messages import MAX_CHUNK, Fault, Result
from mpirun_kit.process import signals

_FIXED = (range, list, tuple)  # whose items cannot change while they are read
_SLOW = 0.02  # seconds to read a batch, past which its items should not wait for each other


class Inbox:
    """Results that have come and are not yet read, in runs by their first index."""

    def __init__(self) -> None:
        self.runs: dict[int, list[Result]] | None = {}  # None once nobody can ask for them
        self.changed = threading.Condition()
        self.count = 0  # that have ever come
        self.error: BaseException | None = None
        self.retrieved = False  # somebody has seen a failure

    def arrived(self, first: int, results: list[Result]) -> None:
        with self.changed:
            self.count += len(results)
            if (runs := self.runs) is not None:
                runs[first] = results
            self.changed.notify_all()

    def abandoned(self, error: BaseException) -> None:
        with self.changed:
            self.error = self.error or pickles.opened(error)
            self.changed.notify_all()


class MapInput:
    """Reads a map's input, on the caller's thread, and hands it over in growing batches."""

    def __init__(
        self,
        inputs: tuple[Iterable[Any], ...],
        pack: Callable[[tuple[Any, ...]], tuple[blobs.Packed, Reach]],
        describer: ItemDescriber | None,
        inbox: Inbox,
        submit: Callable[[list[Any], int, int, ItemFacts], None],
        on_end: Callable[[], object],
    ) -> None:
        self._pack, self._on_end = pack, on_end
        self._describer, self._inbox, self._submit = describer, inbox, submit
        self._items: Iterator[tuple[Any, ...]] | None = zip(*inputs, strict=False)
        self._finite = any(isinstance(each, Sized) for each in inputs)
        self._fixed = all(type(each) in _FIXED for each in inputs)
        self._batch = 64 if self._fixed else 1
        self._lock = threading.Lock()
        self.read = self.consumed = 0
        self.closed = False

    @property
    def exhausted(self) -> bool:
        return self._items is None or self.closed

    @property
    def cut_short(self) -> bool:
        return self.closed and self._items is not None

    def feed(self, upto: float) -> None:
        """Read until ``upto`` items have been, or the input ends."""
        with self._lock:
            while self._items is not None and self.read < upto and not self.closed:
                count = int(min(self._batch, upto - self.read))
                began = time.monotonic()
                before = self.read
                items, self._items = self._items, None  # for good, if it raises
                self._take(itertools.islice(items, count), began)
                slow = time.monotonic() - began > _SLOW
                self._items = items if self.read - before == count else None
                self._batch = max(1, count // 4) if slow else min(2 * self._batch, MAX_CHUNK)
                if self._items is None:
                    self._on_end()

    def _take(self, rows: Iterable[tuple[Any, ...]], began: float) -> None:
        if self._fixed:
            rows = list(rows)
            if pickles.small(list(itertools.chain.from_iterable(rows))):
                self._hand_over(rows, 0, ItemFacts())
                return
        items: list[Any] = []
        facts = ItemFacts()
        largest = 0
        try:
            for args in rows:  # each is packed as it is now
                if pickles.small(args):
                    items.append(args)
                    continue
                item, reach = self._packed(args)
                if self._describer is not None:
                    self._describer.add_other(items, args, reach, facts)
                items.append(item)
                largest = max(largest, len(item))
                if time.monotonic() - began > _SLOW:
                    self._hand_over(items, largest, facts)
                    items, facts, largest = [], ItemFacts(), 0
                    began = time.monotonic()
        finally:  # what was read before the input raised still runs
            self._hand_over(items, largest, facts)

    def _hand_over(self, items: list[Any], largest: int, facts: ItemFacts) -> None:
        if items:
            if self._describer is not None:
                self._describer.finish(items, facts)
            self._submit(items, self.read, largest, facts)
            self.read += len(items)

    def finish(self, slots: int, only_sized: bool) -> None:
        """An endless input cannot be finished, so it is read to its end only if it has one or was never used."""
        while not self.exhausted and (self._finite or not (self.consumed or only_sized)):
            self.feed(self.read + MAX_CHUNK * slots)
            with self._inbox.changed:
                while self.read - self._inbox.count >= 2 * MAX_CHUNK * slots and not self._inbox.error:
                    self._inbox.changed.wait(signals.WAKE)

    def _packed(self, args: tuple[Any, ...]) -> tuple[Result, Reach]:
        try:
            return self._pack(args)
        except Exception as error:
            return pickles.fault_of(error, "has an argument that cannot be pickled"), frozenset()


class MapResults(Iterator[Any]):
    """A map's results, in order. After an item's exception, iterating again goes on with the next item."""

    def __init__(
        self,
        key: str,
        source: MapInput,
        inbox: Inbox,
        cancel: Callable[[], None],
        buffersize: int | None,
        timeout: float | None,
        slots: int,
    ) -> None:
        self._key, self._source, self._inbox, self._cancel, self._buffersize = key, source, inbox, cancel, buffersize
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._step = MAX_CHUNK if not buffersize else max(1, buffersize // 4) if buffersize >= 8 * slots else 1
        self._run: list[Result] = []  # the rest of the run that is being read, last first
        self._ready: list[Result] = []  # the next few of those, last first

    def __next__(self) -> Any:
        if not self._ready:
            self._refill()
        result = self._ready.pop()
        try:
            if type(result) is bytes and len(result) < 24:  # too short to name anything of the kit's
                return pickle.loads(result)
            if not isinstance(result, Fault):
                return blobs.loads(result)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                raise
            raise TaskFailed(f"{self._name} returned a result that cannot be unpickled here: {error!r}") from error
        raise self._exception(result)

    @property
    def _name(self) -> str:
        return f"{self._key}[{self._source.consumed - len(self._ready) - 1}]"

    def _exception(self, fault: Fault) -> BaseException:
        if fault.kind == "cancelled":
            return concurrent.futures.CancelledError(f"{self._name} was cancelled")
        self._inbox.retrieved = True
        error = pickles.exception_for(self._name, fault)
        if isinstance(error, StopIteration):  # it would end the caller's loop as if all were well
            cause, error = error, RuntimeError(f"{self._name} raised StopIteration")
            error.__cause__ = cause
        return error

    def _refill(self) -> None:
        source, index = self._source, self._source.consumed
        if self._buffersize and not source.exhausted:
            with contextlib.suppress(FarmError) if index < source.read else contextlib.nullcontext():
                source.feed(index + self._buffersize)
        if self._inbox.runs is not None and index >= source.read and source.cut_short:
            raise concurrent.futures.CancelledError(f"{self._key}[{index}] was cancelled")
        if self._inbox.runs is None or index >= source.read:
            raise StopIteration
        self._run = self._run or self._wait_for(index)[::-1]
        self._ready = self._run[-self._step :]
        del self._run[-self._step :]
        source.consumed += len(self._ready)

    def _wait_for(self, index: int) -> list[Result]:
        inbox = self._inbox
        with inbox.changed:
            while inbox.runs is not None and index not in inbox.runs:
                if inbox.error is not None:
                    raise inbox.error
                left = signals.WAKE if self._deadline is None else self._deadline - time.monotonic()
                if left <= 0:
                    raise concurrent.futures.TimeoutError(f"{self._key}[{index}] was not ready within map's timeout")
                inbox.changed.wait(min(left, signals.WAKE))
            if inbox.runs is None:
                raise StopIteration
            return inbox.runs.pop(index)

    def cancel(self) -> None:
        """Start no more items. Those that have begun finish, and reading one that had not raises CancelledError."""
        self._source.closed = True
        self._cancel()

    def close(self) -> None:
        """Read no more input, and drop the results. Items that have been read still run."""
        self._source.closed = True
        self._inbox.runs, self._run, self._ready = None, [], []

    def __del__(self) -> None:
        self._inbox.runs = None
