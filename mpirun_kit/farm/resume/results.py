"""What became of each task: it keeps the graph and the journal in step."""

from __future__ import annotations

import collections
import functools
import pickle
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from mpirun_kit.farm.actors.routing import Mailboxes
from mpirun_kit.farm.functions.pickles import may_be_unreadable, names_script_class
from mpirun_kit.farm.observing.states import Places
from mpirun_kit.farm.resume.attempt_files import AttemptFiles
from mpirun_kit.farm.resume.children import ChildMaker
from mpirun_kit.farm.resume.reuse import Judge
from mpirun_kit.farm.resume.running_lines import RunningLines
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.fingerprint import Basis
from mpirun_kit.farm.state.past import Past, Stored
from mpirun_kit.farm.tasks import tasks
from mpirun_kit.farm.tasks.actions import Actions, Examine, LoadInputs
from mpirun_kit.farm.tasks.graph import Graph, first_cause
from mpirun_kit.farm.tasks.ready_queue import ReadyQueue, early
from mpirun_kit.farm.tasks.tasks import CANCELLED, CHECKING, DONE, FAILED, READY, WAITING, OnDisk, Place, Task
from mpirun_kit.farm.wire import added_tasks, sent_mail
from mpirun_kit.farm.wire.added_tasks import ZERO
from mpirun_kit.farm.wire.blobs import Packed, Parts
from mpirun_kit.farm.wire.messages import CALL, LAUNCH, SHELL, Fault, Inputs, Result
from mpirun_kit.units import brief, counted, printable

if TYPE_CHECKING:
    from mpirun_kit.farm.resume.words import Words
    from mpirun_kit.farm.state.disk import Disk
    from mpirun_kit.farm.state.journal import Journal

_NO_FILES = records.Trace()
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
        places: Places,
        words: Callable[[], Words],
    ) -> None:
        self._actions = actions
        self._ready_queue = ready_queue
        self._mailboxes = mailboxes
        self.journal = journal
        self.keeps_done = keep_done
        self.would_run: list[tuple[Task, str]] | None = [] if dry_run else None  # each with the reason
        warn = functools.partial(self.note, "warning")
        self._reuse = self.judge = None if journal is None else Judge(actions, journal, keep_done, warn, words)
        self._observations = self._reuse.observations if self._reuse else None
        self.files = AttemptFiles(actions, places, journal, self._observations, self.note, self._add_repeat)
        self._lines = RunningLines()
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
        elif self._reuse and (self._unexamined or self._examining or _is_command(task) or self._must_look(task)):
            self._stand_in_line(task)  # others wait with it, to keep their order
        else:
            self._proceed(task)

    def _stand_in_line(self, task: Task) -> None:
        task.move(CHECKING)
        task.is_unexamined = True
        self._unexamined.append(task)

    def _stored(self, task: Task) -> Stored | None:
        return self._reuse.stored(task) if self._reuse and self.past.finished else None

    def _must_look(self, task: Task) -> bool:
        return (stored := self._stored(task)) is not None and bool(stored.trace or self._suspect(task))

    def _suspect(self, task: Task) -> Stored | None:
        """Its stored result, if that may no longer unpickle."""
        if (stored := self._stored(task)) is None or stored.value is None:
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
            past = [(task, self._stored(task)) for task in self._examining]
            traces = [stored.trace for _, stored in past if stored and stored.trace]
            is_anew = self._lines.look() or not all(task.line for task in self._examining)
            self._examined = Examine([pair for pair in past if _is_command(pair[0])], values, traces, is_anew)
            self._actions.requests.append(self._examined)

    def examined(self, problems: list[str], disk: Disk | None) -> None:
        assert self._examined is not None
        for stored, problem in zip(self._tried, problems, strict=True):
            stored.objection = stored.objection or problem
        batch, self._examining, self._examined = self._examining, {}, None
        for task in batch:
            task.is_unexamined, task.disk = False, disk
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
            self._reuse.observations.would_change(task)
            self.succeed(task, Place(self._actions.now), None, None)
            return
        task.disk = None
        if task.line:
            self._lines.started(task)
        if task.spec.kind == CALL and task.links is not None and task.links.inputs:
            inputs = [(str(each.source), _result(each.source)) for each in task.links.inputs]
            if any(_needs_loading(value) for _, value in inputs):
                task.move(CHECKING)
                self._actions.requests.append(LoadInputs(task, inputs))
                return
            task.payload = *task.payload[:2], inputs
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
        task.payload = *task.payload[:2], inputs
        self.enqueue(task)

    def enqueue(self, task: Task, again: bool = False, is_clean: bool = False) -> None:
        """A task that was there for two deaths next runs alone on its node."""
        if self.files.holds_for_leftovers(task, self.keeps_done and not task.began):
            return
        if not task.is_chunk and self._waits_for_makers(task):
            return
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

    def _waits_for_makers(self, task: Task) -> bool:
        if isinstance(makers := self.files.makers_before(task), Fault):
            self.fail(task, Place(self._actions.now), makers)
        elif makers:
            task.move(CHECKING)
            task.move(WAITING)
            self._graph.add(task, makers)
        return bool(makers)

    def were_set_aside(self, task: Task, sentences: list[str]) -> None:
        for sentence in sentences:
            self.note("retry", task, sentence)
        if task.state == CHECKING:
            self.enqueue(task, again=bool(task.began))

    def _add_repeat(self, task: Task, after: Sequence[Task], why: str) -> None:
        """A task that has settled runs again, under its own id."""
        assert self._reuse is not None
        self.counts.subtract({DONE: 1, "reused": task.is_reused})
        self.open[task.id], task.is_reused = task, False
        self._reuse.supersede(task, why)
        self._graph.add(task, after)

    def settle_files(self) -> None:
        """All work has ended. Where files are not as it should leave them, their makers run again."""
        if self._observations is not None and not self.failures and self.would_run is None:
            self.files.repeat(self._observations.unsettled(), "no later task now changes or removes {}")

    def stop(self) -> None:
        """The results that were only waiting for a second look are taken, so that they are counted."""
        for task in self._lines.give_up():
            if self._reuse and task.state == CHECKING and (stored := self._reuse.stored(task)):
                self._take(task, stored, "")

    def reuse(self, task: Task, objection: str = "") -> bool:
        """Take the task's result from an earlier run, if that still holds. ``objection`` is one more difference."""
        if self._reuse is None:
            return False
        if (stored := self._reuse.stored(task)) is None:
            self._reuse.note_new(task)
            return False
        differs = objection or self._reuse.differs(task, stored)
        is_in_doubt = task.line and stored.trace and stored.trace.used and not (differs or stored.objection)
        if is_in_doubt and not self.keeps_done and self._lines.defers(task):
            self._examine_again(task)
            return True
        return self._take(task, stored, differs)

    def _examine_again(self, task: Task) -> None:
        for each in self._lines.released(task):
            if each.state == CHECKING:
                self._stand_in_line(each)

    def _take(self, task: Task, stored: Stored, differs: str) -> bool:
        assert self._reuse is not None
        disk = task.disk
        if (found := self._reuse.take(task, stored, differs)) is None:
            if stored.trace and disk and self.would_run is None:
                self.files.superseded(task, stored.trace, disk)
            return False
        stored, value, children = found
        self.counts["reused"] += 1
        task.is_reused = True
        task.began = stored.since
        if task.spec.kind == CALL:
            self._mailboxes.replay(task.name, sent_mail.letters_of(value) if value else [], stored.run.has_fingerprints)
        self._done(task, value, stored.value, children, stored)
        return True

    def may_keep(self, task: Task) -> bool:
        """Whether it has a result that is kept whatever has changed."""
        return self._reuse is not None and self._reuse.may_keep(task)

    def is_behind(self, name: str) -> bool:
        """Whether a later task has changed or removed a file that its maker can make again."""
        return self._observations is not None and name in self._observations.expected.behind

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
            if task.trace is not None and self.would_run is None:
                record.repeats = self.files.first_position(task)
                self.files.succeeded(task, place, task.trace)
                record.trace = task.trace if task.trace != _NO_FILES else None
            journal.write(record)
        task.stamp = tasks.NOW
        is_new = children is not None and not (self._observations and task in self._observations.repeats)
        self._done(task, value, kept, added_tasks.unpack(children) if is_new and children else None)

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
        task.payload = task.basis = task.trace = task.disk = None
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
        if self._observations is not None and self._observations.repeats:
            self._observations.settled(task)
        if task.line and self._lines.ended(task):
            self._examine_again(task)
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
