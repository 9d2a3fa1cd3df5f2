"""What became of each task: it keeps the graph and the journal in step."""

from __future__ import annotations

import collections
import functools
import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mpirun_kit.farm.actors.routing import Mailboxes
from mpirun_kit.farm.core import tasks
from mpirun_kit.farm.core.actions import Actions, Examine, LoadInputs
from mpirun_kit.farm.core.children import ChildMaker
from mpirun_kit.farm.core.graph import Graph, first_cause
from mpirun_kit.farm.core.ready_queue import ReadyQueue, early
from mpirun_kit.farm.core.reuse import Reuse
from mpirun_kit.farm.core.tasks import CANCELLED, CHECKING, DONE, FAILED, READY, WAITING, OnDisk, Place, Task
from mpirun_kit.farm.resume.earlier_runs import Past, Stored
from mpirun_kit.farm.resume.fingerprint import Basis
from mpirun_kit.farm.state import records
from mpirun_kit.farm.wire import added_tasks, sent_mail
from mpirun_kit.farm.wire.added_tasks import ZERO
from mpirun_kit.farm.wire.blobs import Packed, Parts
from mpirun_kit.farm.wire.messages import CALL, LAUNCH, SHELL, Fault, Inputs, Result
from mpirun_kit.farm.wire.pickles import may_be_unreadable, names_script_class
from mpirun_kit.units import brief, counted, printable

if TYPE_CHECKING:
    from mpirun_kit.farm.state.journal import Journal

NONE = pickle.dumps(None, 5)
_FIRST_EXAMINED, _MOST_EXAMINED = 128, 2048  # tasks in one request. The first are few, so that work starts soon
_MOST_NAMED = 100  # tasks, which is more than a message has room for


class Results:
    """Records what becomes of each task, and lets those after it go."""

    def __init__(
        self,
        actions: Actions,
        ready_queue: ReadyQueue[Task],
        mailboxes: Mailboxes,
        journal: Journal | None,
        keep_done: bool,
        dry_run: bool,
    ) -> None:
        self._actions = actions
        self._ready_queue = ready_queue
        self._mailboxes = mailboxes
        self.journal = journal
        self.keeps_done = keep_done
        self.would_run: list[tuple[Task, str]] | None = [] if dry_run else None  # each with the reason
        warn = functools.partial(self.note, "warning")
        self._reuse = None if journal is None else Reuse(actions, journal, keep_done, warn)
        self._children = ChildMaker(journal.home if journal else "", journal is not None)
        self._unexamined: collections.deque[Task] = collections.deque()  # with some that have left the line
        self._examining: dict[Task, None] = {}
        self._examined: Examine | None = None  # the request that is under way
        self._most_examined = _FIRST_EXAMINED
        self._tried: list[Stored] = []
        self.past = journal.past if journal else Past()
        self.open: dict[int, Task] = {}
        self.counts: collections.Counter[str] = collections.Counter()  # of tasks and items, by state, and "reused"
        self.failures: list[Task] = []
        self._unprepared: collections.deque[Task] = collections.deque()
        self._born_with_files: collections.deque[Task] = collections.deque()
        self._last_id = 0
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
        self._examining.pop(task, None)
        task.is_unexamined = False
        if task.state == CHECKING:
            task.move(WAITING)
        self._graph.add(task, [other])

    def _enter(self, task: Task, after: Sequence[Task]) -> None:
        task.id = self._last_id = self._last_id + 1
        self.open[task.id] = task
        if self.journal is not None:
            record = task.record or records.Add(0, task.key, file=task.spec.file, line=task.line)
            record.id = task.id
            record.digest = task.digest
            record.memory = task.spec.options.memory
            if after:
                record.after = tuple([before.id for before in after])
            self.journal.add(record)
            if not record.was:
                task.record = None

    def _ready(self, task: Task) -> None:
        if type(task.payload) is Fault:
            self.fail(task, Place(self._actions.now), task.payload)
        elif self._reuse and (self._unexamined or self._examining or _is_command(task) or self._suspect(task)):
            task.move(CHECKING)  # others wait in line with it, to keep their order
            task.is_unexamined = True
            self._unexamined.append(task)
        else:
            self._proceed(task)

    def _suspect(self, task: Task) -> Stored | None:
        """Its stored result, if that may no longer unpickle."""
        stored = self._reuse.stored(task) if self._reuse and self.past.finished else None
        if stored is None or stored.value is None:
            return None
        return None if isinstance(stored.value, bytes) and not may_be_unreadable(stored.value) else stored

    def examine(self) -> None:
        """Ask about the next of the ready tasks, unless a request is under way."""
        if self._unexamined and self._examined is None:
            batch = [self._unexamined.popleft() for _ in range(min(len(self._unexamined), self._most_examined))]
            self._most_examined = min(2 * self._most_examined, _MOST_EXAMINED)
            self._examining = {task: None for task in batch if task.is_unexamined and task.state == CHECKING}
            self._tried = list(filter(None, map(self._suspect, self._examining)))
            values = [stored.value for stored in self._tried if stored.value is not None]
            self._examined = Examine(list(filter(_is_command, self._examining)), values)
            self._actions.requests.append(self._examined)

    def examined(self, bases: list[Basis], problems: list[str]) -> None:
        assert self._examined is not None
        for task, basis in zip(self._examined.commands, bases, strict=True):
            task.basis = basis
        for stored, problem in zip(self._tried, problems, strict=True):
            stored.objection = stored.objection or problem
        batch, self._examining, self._examined = self._examining, {}, None
        for task in batch:
            task.is_unexamined = False
            if task.state == CHECKING:
                self._proceed(task)

    def _proceed(self, task: Task) -> None:
        if task.spec.needs_preparing:
            task.move(CHECKING)
            self._unprepared.append(task)
        elif not (self.past.finished and self.reuse(task)):
            self.run(task)

    def run(self, task: Task) -> None:
        """It has to run. A call first gets the results that are among its arguments."""
        if self.would_run is not None and self._reuse is not None:
            self.would_run.append((task, self._reuse.take_last_reason()))
            self.succeed(task, Place(self._actions.now), None, None)
            return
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

    def enqueue(self, task: Task, again: bool = False, is_clean: bool = False) -> None:
        """A task that was there for two deaths next runs alone on its node."""
        if task.began and task.spec.options.outputs and not is_clean:  # its last attempt may have left some half made
            task.move(CHECKING)
            self._unprepared.append(task)
            return
        task.move(READY)
        shape = task.spec.shape
        assert shape is not None
        if task.failure is not None and task.failure.crashes > 1 and not shape.groups:
            shape = shape._replace(alone=True)
        self._ready_queue.push(task, early(shape) if task.links and task.links.early else shape, again)

    def reuse(self, task: Task, objection: str = "") -> bool:
        """Take the task's result from an earlier run, if that still holds."""
        if self._reuse is None or (found := self._reuse.take(task, objection)) is None:
            return False
        stored, value, children = found
        self.counts["reused"] += 1
        task.is_reused = True
        task.began = stored.since
        if task.spec.kind == CALL:
            self._mailboxes.replay(task.name, sent_mail.letters_of(value) if value else [], stored.run.format)
        self._done(task, value, stored.value, children, stored)
        return True

    def may_keep(self, task: Task) -> bool:
        """Whether it has a result that is kept whatever has changed."""
        return self._reuse is not None and self._reuse.may_keep(task)

    def track(self, task: Task) -> None:
        if self._reuse is not None:
            self._reuse.track(task)

    def begin(self, task: Task) -> None:
        """An attempt is about to be handed out."""
        if task.began and not task.linked().since:
            task.linked().since = task.began
        task.began = self._actions.now
        if self._reuse is not None:
            self._reuse.begin(task)

    def count_reason(self, why: str, task: int, name: str, count: int) -> None:
        if self._reuse is not None:
            self._reuse.count_reason(why, task, name, count)

    def say_reasons(self) -> None:
        if self._reuse is not None and self.would_run is None:
            self._reuse.say_reasons()

    def basis_id(self, basis: Basis | None) -> int:
        return self._reuse.basis_id(basis) if self._reuse else 0

    def succeed(
        self, task: Task, place: Place, value: Packed | None, children: Packed | None, rewritten: tuple[str, ...] = ()
    ) -> None:
        kept = None
        if (journal := self.journal) is not None:
            record = _end_record(task, DONE, place)
            record.basis = self.basis_id(task.basis)
            if value is not None and value != NONE:
                record.value = kept = journal.keep(value)
            if children is not None:
                record.children = journal.keep(children)
            if (links := task.links) is not None:
                record.inputs = links.files or None
                record.outputs = links.outputs or None
                record.rewritten = rewritten
                record.since = links.since
            journal.write(record)
        task.stamp = tasks.NOW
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
        task.payload = task.basis = task.programs = None
        self.counts[DONE] += 1
        if task.failure is not None:
            task.failure.fault = None
        if children is not None:
            self._adopt(task, children, stored)
        self._graph.ended(task)
        if kept is not None and type(value) is Parts:
            task.value = OnDisk(kept)

    def _adopt(self, parent: Task, children: added_tasks.AddedTasks, stored: Stored | None) -> None:
        born = list(self._children.make(parent, children, stored))
        for task, after, _ in born:
            self._enter(task, after)
            if task.spec.needs_preparing:
                self._born_with_files.append(task)
        if children.forward is not None:
            parent.linked().forward = born[children.forward][0]
        self._graph.adopt(parent, born)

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
            if others := task.linked().causes[:-1]:
                names = brief(", ".join(map(str, others[:_MOST_NAMED])))
                more = f"{counted(len(others), 'other task')} before it did not succeed either: {names}"
                fault = fault._replace(message=f"{fault.message.rstrip('.')}. {more}")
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


def _is_command(task: Task) -> bool:
    return task.spec.kind in (SHELL, LAUNCH)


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
