"""What became of each task: it keeps the graph and the journal in step, and reuses the results of earlier runs."""

from __future__ import annotations

import collections
import os.path
import pickle
from collections.abc import Sequence
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from mpirun_kit.farm.core import tasks
from mpirun_kit.farm.core.actions import Actions, LoadInputs
from mpirun_kit.farm.core.graph import Graph, first_cause
from mpirun_kit.farm.core.ready_queue import ReadyQueue, early
from mpirun_kit.farm.core.tasks import CANCELLED, CHECKING, DONE, FAILED, READY, Links, OnDisk, Place, Task
from mpirun_kit.farm.legacy import stored_children
from mpirun_kit.farm.requests import intern
from mpirun_kit.farm.resume.earlier_runs import Past, Stored, difference
from mpirun_kit.farm.state import records
from mpirun_kit.farm.wire import added_tasks
from mpirun_kit.farm.wire.blobs import Packed, Parts
from mpirun_kit.farm.wire.messages import CALL, WAIT, Fault, Inputs, Options, Result
from mpirun_kit.farm.wire.pickles import names_script_class
from mpirun_kit.units import brief, printable

if TYPE_CHECKING:
    from mpirun_kit.farm.state.journal import Journal

NONE = pickle.dumps(None, 5)
ZERO = pickle.dumps(0, 5)


class Results:
    """Records what becomes of each task, and lets those after it go."""

    def __init__(self, actions: Actions, ready_queue: ReadyQueue[Task], journal: Journal | None) -> None:
        self._actions, self._ready_queue, self.journal = actions, ready_queue, journal
        self.past = journal.past if journal else Past()
        self.open: dict[int, Task] = {}
        self.counts: collections.Counter[str] = collections.Counter()  # of tasks and items, by state, and "reused"
        self.failures: list[Task] = []
        self._unprepared: collections.deque[Task] = collections.deque()
        self._born_with_files: collections.deque[Task] = collections.deque()
        self.reused: set[Task] = set()  # of the tasks that have a Future
        self.redone: set[Task] = set()  # the same, of those that an earlier run had finished in vain
        self._last_id = 0
        self._last_kind: tuple[object, tasks.TaskSpec] | None = None  # of the latest child, with what it was made from
        self._graph = Graph(self._ready, self._skip, self._settled)

    def write(self, record: records.Record) -> None:
        if self.journal is not None:
            self.journal.write(record)

    def event(self, kind: str, subject: object, message: str) -> None:
        self._actions.for_console.append(("event", kind, subject, message))

    def note(self, kind: str, task: Task | None, message: str, host: str = "", verdict: str = "") -> None:
        self.write(records.Note(self._actions.now, kind, printable(message), task.id if task else 0, host, verdict))
        self.event(kind, task or "the farm", message)

    def next_unprepared(self) -> Task | None:
        return self._unprepared.popleft() if self._unprepared else None

    def next_child_with_files(self) -> Task | None:
        return self._born_with_files.popleft() if self._born_with_files else None

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def add(self, task: Task, after: Sequence[Task] = ()) -> None:
        self._enter(task, after)
        self._graph.add(task, after)

    def wait_also_for(self, task: Task, other: Task) -> None:
        self._graph.add(task, [other])

    def _enter(self, task: Task, after: Sequence[Task], parent: int = 0, follows: bool = False) -> None:
        task.id = self._last_id = self._last_id + 1
        self.open[task.id] = task
        if self.journal is not None:
            kind, name = task.spec, "" if task.name is task.key else printable(task.name)
            record = records.Add(
                task.id,
                task.key,
                name,
                task.digest,
                kind.file,
                task.line,
                parent=parent,
                kind=task.label and printable(task.label),
            )
            record.memory, record.follows = kind.options.memory, follows
            if after:
                record.after = tuple([before.id for before in after])
            self.journal.add(record)

    def _ready(self, task: Task) -> None:
        if type(task.payload) is Fault:
            self.fail(task, Place(self._actions.now), task.payload)
        elif task.spec.needs_preparing:
            task.move(CHECKING)
            self._unprepared.append(task)
        elif not (self.past.finished and self.reuse(task)):
            self.run(task)

    def run(self, task: Task) -> None:
        """It has to run. A call first gets the results that are among its arguments."""
        if task.stamp and task.sink is not None:
            task.linked().basis = task.stamp
        if task.spec.kind == CALL and task.links is not None and task.links.inputs:
            inputs = [(str(each.source), _result(each.source)) for each in task.links.inputs]
            if any(_needs_loading(value) for _, value in inputs):
                task.move(CHECKING)
                self._actions.requests.append(LoadInputs(task, inputs))
                return
            task.payload = *task.payload, inputs
        self.enqueue(task)

    def inputs_loaded(self, task: Task, inputs: Inputs | Fault) -> None:
        if task.state != CHECKING:
            return
        if isinstance(inputs, Fault):
            self.fail(task, Place(self._actions.now), inputs)
            return
        if task.spec.shape and any(type(value) is Parts for _, value in inputs):
            kind = task.spec
            task.spec = tasks.TaskSpec(kind.kind, kind.options, task.spec.shape._replace(bulky=True), watch=kind.watch)
        task.payload = *task.payload, inputs
        self.enqueue(task)

    def enqueue(self, task: Task, again: bool = False) -> None:
        """A task that was there for two deaths next runs alone on its node, and then alone in the farm."""
        task.move(READY)
        shape = task.spec.shape
        assert shape is not None
        if task.failure is not None and task.failure.crashes > 1 and not shape.groups:
            shape = shape._replace(alone=task.failure.crashes - 1)
        self._ready_queue.push(task, early(shape) if task.links and task.links.early else shape, again)

    def reuse(self, task: Task, objection: str = "") -> bool:
        """Take the task's result from an earlier run if it is the same work. If it is not, say why."""
        if (stored := self.past.finished.pop(task.key, None)) is None or self.journal is None:
            return False
        if not objection and stored.digest != task.digest:
            objection = difference(stored.digest, task.digest)
        if not objection and stored.position < task.stamp:
            objection = "a task before it ran again"
        value = children = None
        if not objection and (stored.value is not None or stored.children is not None):
            try:
                value = None if stored.value is None else self.journal.fetch(stored.value)
                children = None if stored.children is None else added_tasks.unpack(self.journal.fetch(stored.children))
            except Exception as reason:
                objection = str(reason)
        if task.sink is not None:
            (self.redone if objection else self.reused).add(task)
        if objection:
            self.note("rerun", task, f"runs again: {objection}")
            return False
        self.journal.reuse(task.id)
        self.counts["reused"] += 1
        task.stamp = stored.position
        self._done(task, value, stored.value, children, stored)
        return True

    def succeed(
        self, task: Task, place: Place, value: Packed | None, children: Packed | None, rewritten: tuple[str, ...] = ()
    ) -> None:
        kept = None
        if (journal := self.journal) is not None:
            record = _end_record(task, DONE, place)
            if value is not None and value != NONE:
                record.value = kept = journal.keep(value)
            if children is not None:
                record.children = journal.keep(children)
            if task.links is not None:
                record.inputs, record.rewritten = task.links.files, rewritten
            journal.write(record)
        task.stamp = (
            tasks.NOW if task.payload is not None or task.spec.kind != WAIT else 0
        )  # a barrier passes no age on
        self._done(task, value, kept, None if children is None else added_tasks.unpack(children))

    def _done(
        self,
        task: Task,
        value: Packed | None,
        kept: records.Data | None,
        children: added_tasks.AddedTasks | None,
        stored: Stored | None = None,
    ) -> None:
        task.move(DONE)
        task.value = value or (NONE if task.spec.kind == CALL else ZERO)
        task.payload = None
        self.counts[DONE] += 1
        if task.failure is not None:
            task.failure.fault = None
        if children is not None:
            self._adopt(task, children, stored.home if stored else None)
        self._graph.ended(task)
        if kept is not None and type(value) is Parts:
            task.value = OnDisk(kept)

    def _adopt(self, parent: Task, children: added_tasks.AddedTasks, old_home: str | None) -> None:
        """``old_home`` is the directory of the run that stored the family, or empty if that is not recorded."""
        born: list[tuple[Task, Sequence[Task], bool]] = []
        stem = blake2b(parent.key.encode(errors="backslashreplace") + b"/", digest_size=12)
        if old_home is not None:  # paths then depend on the parent
            self._last_kind = None
        code = None
        for number, (kind, name, payload, options, links, inputs, follows, key) in enumerate(children.entries):
            if kind == CALL:
                code = code if payload[0] == code else intern(payload[0])
                payload = code, payload[1]
            elif kind == added_tasks.REFUSED:
                kind, payload = CALL, Fault(*payload)
            elif old_home is not None:
                name = stored_children.without_values(name)
                payload = stored_children.payload(payload)
            is_small = kind == CALL and isinstance(payload, tuple) and type(code) is type(payload[1]) is bytes
            alike = kind, options, is_small, old_home
            if self._last_kind is None or alike != self._last_kind[0]:
                self._last_kind = alike, tasks.spec_of(kind, payload, self._options(parent, options, old_home))
            shared = self._last_kind[1]
            path = stem.copy()  # a digest of the path keeps keys short however deep the tree is
            path.update(b"%d" % number if key is None else repr(key).encode(errors="backslashreplace"))
            short = path.hexdigest()
            task = Task(shared, payload, short, key or f"{name if len(name) < 300 else brief(name)}#{short[:6]}")
            after: Sequence[Task] = ()
            task.links = Links()
            if links:
                after = tuple([born[index][0] for index in links])
                task.links.inputs = after[:inputs]
            if key:
                task.label = brief(name)
            self._enter(task, after, parent.id, follows)
            born.append((task, after, follows))
            if shared.needs_preparing:
                self._born_with_files.append(task)
        if children.forward is not None:
            parent.linked().forward = born[children.forward][0]
        self._graph.adopt(parent, born)

    def _options(self, parent: Task, given: dict[str, Any], old_home: str | None) -> Options:
        """A stored child's paths move with the farm's directory."""
        options = Options(**(given if old_home is None else stored_children.options(given)))
        if old_home is None or self.journal is None or old_home == self.journal.home:
            return options
        home = self.journal.home
        if not old_home:  # version 1 has only the child's own directory, which was usually its parent's
            return options._replace(cwd=self.journal.resumed_directory(options.cwd, parent.spec.options.cwd))

        def moved(path: str) -> str:
            inside = (path + os.path.sep).startswith(os.path.join(old_home, ""))
            return os.path.normpath(os.path.join(home, os.path.relpath(path, old_home))) if inside else path

        inputs = tuple(map(moved, options.inputs))
        outputs = tuple(map(moved, options.outputs))
        return options._replace(cwd=options.cwd and moved(options.cwd), inputs=inputs, outputs=outputs)

    def attempt_ended(self, task: Task, state: str, place: Place, fault: Fault | None = None) -> None:
        if self.journal is not None:
            record = _end_record(task, state, place)
            if fault is not None:
                record.status = fault.status
                record.error = printable(fault.message)
                record.tail = printable(evidence(fault))
                record.cause = fault.cause
            self.journal.write(record)

    def retry_or_fail(self, task: Task, place: Place, fault: Fault) -> None:
        failure, retries = task.failure_state(), task.spec.options.retries
        if failure.tries < retries:
            failure.tries += 1
            self.attempt_ended(task, "retry", place, fault)
            self.event("retry", task, f"{fault.message}; retry {failure.tries} of {retries}")
            self.enqueue(task)
        else:
            self.fail(task, place, fault)

    def fail(self, task: Task, place: Place, fault: Fault, state: str = FAILED) -> None:
        self.attempt_ended(task, state, place, fault)
        task.move(state)
        task.payload, task.stamp = None, tasks.NOW
        failure = task.failure_state()
        failure.fault, failure.host = fault, "" if fault.first_failure else place.node
        self.counts[state] += 1
        if state == FAILED:
            self.failures.append(task)
        if state != CANCELLED:
            self.event(state, task, fault.message)
        self._graph.ended(task)

    def cancel(self, task: Task) -> None:
        self.fail(task, Place(self._actions.now), Fault("skipped", "was cancelled"), CANCELLED)

    def _skip(self, task: Task) -> None:
        cause = first_cause(task)
        fault = cause.failure_state().fault
        assert fault is not None
        if cause.state != tasks.SKIPPED:
            fault = Fault("skipped", f"was skipped, because {brief(str(cause), 120)} {brief(fault.message)}")
        self.fail(task, Place(self._actions.now), fault, tasks.SKIPPED)

    def _settled(self, task: Task) -> None:
        del self.open[task.id]
        if task.sink is not None:
            self._actions.for_futures.append(("settled", task.sink, task, task.source.value))
            task.sink = None

    def abandon(self, error: BaseException) -> None:
        """The farm has ended before these tasks."""
        for task in self.open.values():
            if task.sink is not None:
                self._actions.for_futures.append(("abandoned", task.sink, error))
            task.sink = task.links = task.payload = None


def _end_record(task: Task, state: str, place: Place) -> records.End:
    record = records.End(task.id, state, place.end, place.start, place.node, place.slot, place.places)
    record.peak, record.cpu, record.waited = place.peak, place.cpu, place.waited
    return record


def _result(task: Task) -> Result | OnDisk:
    result = task.value or task.failure_state().fault
    assert result is not None
    return result


def _needs_loading(value: Result | OnDisk) -> bool:
    return names_script_class(value) if isinstance(value, bytes) else not isinstance(value, Fault)


def evidence(fault: Fault) -> str:
    """The end of a failed attempt's output, with its traceback or what its processes were doing."""
    return "\n".join(filter(None, (fault.tail, fault.detail[-4000:].rstrip())))
