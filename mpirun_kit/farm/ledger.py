"""What became of each task: it keeps the graph and the journal in step, and reuses the results of earlier runs."""

from __future__ import annotations

import collections
import itertools
import pickle
import sys
import time
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any

from mpirun_kit.errors import MpirunKitError
from mpirun_kit.farm import identity, requests
from mpirun_kit.farm.graph import Graph, first_cause
from mpirun_kit.farm.protocol import CALL, LAUNCH, Fault, Options
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.journal import Journal
from mpirun_kit.farm.task import CANCELLED, DONE, FAILED, NOW, READY, SKIPPED, Kind, Links, Place, Task
from mpirun_kit.units import brief

NONE, ZERO = pickle.dumps(None, 5), pickle.dumps(0, 5)


class Listener:
    """Hears what a farm does, on the coordinator's thread."""

    def output(self, stream: int, data: bytes) -> None:
        pass

    def event(self, kind: str, subject: object, message: str) -> None:
        pass

    def tick(self, ledger: Ledger) -> None:
        pass


class Ledger:
    """``runnable`` is given each task that must run. ``kind_of`` sizes a task, or raises to refuse it.

    ``news`` holds calls to make once the journal is flushed, so that nobody sees a result that is not yet stored.
    """

    def __init__(
        self,
        journal: Journal | None,
        listener: Listener,
        runnable: Callable[[Task], None],
        kind_of: Callable[[str, Any, Options], Kind],
    ) -> None:
        self.journal, self.listener, self._runnable, self._kind_of = journal, listener, runnable, kind_of
        self.open: dict[int, Task] = {}
        self.counts: collections.Counter[str] = collections.Counter()
        self.failures: list[Task] = []
        self.news: list[tuple[Callable[[Any], object], Any]] = []
        self.ids = itertools.count(1)
        self._graph = Graph(self._ready, self._skip, self._settled)

    def write(self, record: records.Record) -> None:
        if self.journal is not None:
            self.journal.write(record)

    def note(self, kind: str, task: Task | None, message: str) -> None:
        self.write(records.Note(time.time(), kind, message, task.id if task else 0))
        self.listener.event(kind, task or "the farm", message)

    def add(self, task: Task, after: Sequence[Task] = ()) -> None:
        self._enter(task, after)
        self._graph.add(task, after)

    def _enter(self, task: Task, after: Sequence[Task], parent: int = 0, follows: bool = False) -> None:
        task.id = number = next(self.ids)
        self.open[number] = task
        if self.journal is not None:
            name, before = "" if task.name is task.key else task.name, tuple([t.id for t in after]) if after else ()
            self.journal.write(
                records.Add(number, task.key, name, task.digest, task.kind.file, task.line, before, parent, follows)
            )

    def _ready(self, task: Task) -> None:
        if isinstance(task.payload, Fault):
            self.fail(task, Place(time.time()), task.payload)
        elif not (self.journal and self.journal.stored and self._reuse(task, self.journal)):
            task.state = READY
            self._runnable(task)

    def _reuse(self, task: Task, journal: Journal) -> bool:
        if (stored := journal.stored.pop(task.key, None)) is None:
            return False
        position, digest, value, family = stored
        try:
            if digest != task.digest:
                raise ValueError(identity.difference(digest, task.digest))
            if position < task.stamp:
                raise ValueError("a task before it ran again")
            result = None if value is None else journal.fetch(value)
            added = None if family is None else _unpack(journal.fetch(family))
        except Exception as reason:
            self.note("rerun", task, f"runs again: {reason}")
            return False
        journal.write(records.Reuse(task.id))
        self.counts["reused"] += 1
        task.stamp = position
        self._done(task, result, added)
        return True

    def succeed(self, task: Task, place: Place, value: bytes | None, family: bytes | None) -> None:
        if (journal := self.journal) is not None:
            kept = None if value is None or value == NONE else journal.keep(value)
            journal.write(records.End(task.id, DONE, *place, None, "", "", kept, family and journal.keep(family)))
        task.stamp = NOW
        self._done(task, value, _unpack(family) if family else None)

    def _done(self, task: Task, value: bytes | None, family: tuple[int | None, list[tuple[Any, ...]]] | None) -> None:
        task.state, task.value, task.payload = DONE, value or (NONE if task.kind.kind == CALL else ZERO), None
        self.counts[DONE] += 1
        if task.trouble is not None:
            task.trouble.fault = None
        if family is not None:
            self._adopt(task, *family)
        self._graph.ended(task)

    def _adopt(self, parent: Task, forward: int | None, entries: list[tuple[Any, ...]]) -> None:
        family: list[tuple[Task, Sequence[Task], bool]] = []
        last: tuple[str, dict[str, Any], Kind] | None = None
        for number, (kind, name, payload, options, links, inputs, follows, key) in enumerate(entries):
            if kind == "refused":
                kind, payload = CALL, Fault(*payload)
            elif kind == CALL:
                payload = requests.intern(payload[0]), payload[1]
            try:
                if last is None or kind == LAUNCH or last[:2] != (kind, options):
                    last = kind, options, self._kind_of(kind, payload, Options(**options))
                shared = last[2]
            except MpirunKitError as error:
                shared, payload = Kind(kind, Options()), requests.refusal(error)
            # A digest of the path keeps keys short however deep the tree is.
            path = f"{parent.key}/{number if key is None else repr(key)}".encode(errors="backslashreplace")
            short = blake2b(path, digest_size=12).hexdigest()
            task = Task(shared, payload, short, key or f"{brief(name)}#{short[:6]}")
            after = tuple([family[index][0] for index in links]) if links else ()
            task.links = Links(inputs=after[:inputs])
            self._enter(task, after, parent.id, follows)
            family.append((task, after, follows))
        if forward is not None:
            parent.linked().forward = family[forward][0]
        self._graph.adopt(parent, family)

    def attempt_ended(self, task: Task, state: str, place: Place, fault: Fault | None = None) -> None:
        if fault is None:
            self.write(records.End(task.id, state, *place))
        else:
            self.write(records.End(task.id, state, *place, fault.status, fault.message, evidence(fault)))

    def fail(self, task: Task, place: Place, fault: Fault, state: str = FAILED) -> None:
        self.attempt_ended(task, state, place, fault)
        trouble = task.troubled()
        task.state, task.payload, task.stamp, trouble.fault, trouble.host = state, None, NOW, fault, place.node
        self.counts[state] += 1
        if state == FAILED:
            self.failures.append(task)
        if state != CANCELLED:
            self.listener.event(state, task, fault.message)
        self._graph.ended(task)

    def cancel(self, task: Task) -> None:
        self.fail(task, Place(time.time()), Fault("skipped", "was cancelled"), CANCELLED)

    def _skip(self, task: Task) -> None:
        cause = first_cause(task)
        fault = cause.troubled().fault
        assert fault is not None
        if cause.state != SKIPPED:
            fault = Fault("skipped", f"was skipped, because {brief(str(cause), 120)} {brief(fault.message)}")
        self.fail(task, Place(time.time()), fault, SKIPPED)

    def _settled(self, task: Task) -> None:
        del self.open[task.id]
        if task.sink is not None:
            self.news.append((task.sink.settled, task))
            task.sink = None


def evidence(fault: Fault) -> str:
    """The end of a failed attempt's output, with its traceback or what its processes were doing."""
    return "\n".join(filter(None, (fault.tail, fault.detail[-4000:].rstrip())))


def _unpack(family: bytes) -> tuple[int | None, list[tuple[Any, ...]]]:
    version, forward, entries = pickle.loads(family)
    if version != sys.version_info[:2]:
        raise ValueError("the tasks that it added were stored by another version of Python")
    return forward, entries
