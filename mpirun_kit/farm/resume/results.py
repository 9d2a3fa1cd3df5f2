"""What became of each task: it keeps the graph and the journal in step."""

from __future__ import annotations

import collections
import os.path
import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import Any

from mpirun_kit.farm.functions.pickles import may_be_unreadable, names_script_class
from mpirun_kit.farm.observing.stamps import Places
from mpirun_kit.farm.resume.attempt_files import AttemptFiles
from mpirun_kit.farm.resume.reuse import Judge
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.file_index import Disk
from mpirun_kit.farm.state.past import Stored
from mpirun_kit.farm.tasks import tasks
from mpirun_kit.farm.tasks.actions import Actions, Examine, LoadInputs
from mpirun_kit.farm.tasks.ready_queue import Graph, ReadyQueue, early, first_cause
from mpirun_kit.farm.tasks.requests import intern
from mpirun_kit.farm.tasks.tasks import (
    CANCELLED,
    CHECKING,
    DONE,
    FAILED,
    READY,
    WAITING,
    Links,
    OnDisk,
    Place,
    Task,
    TaskSpec,
    spec_of,
)
from mpirun_kit.farm.wire import attachments
from mpirun_kit.farm.wire.attachments import REFUSED, ZERO, AddedTasks
from mpirun_kit.farm.wire.blobs import Packed, Parts
from mpirun_kit.farm.wire.messages import CALL, LAUNCH, SHELL, Fault, Inputs, Options, Result
from mpirun_kit.units import brief, counted, printable

Born = tuple[Task, Sequence[Task], bool]  # a task, those that it comes after, and whether it is a follow-on

_NO_FILES = records.Trace()
NONE = pickle.dumps(None, 5)
_FIRST_EXAMINED, _MOST_EXAMINED = 128, 2048  # tasks in one request. The first are few, so that work starts soon
_MOST_NAMED = 100  # tasks, which is more than a message has room for


class ChildMaker:
    """Makes a parent's children. ``home`` is the farm's directory. ``is_recorded``: there is a state folder."""

    def __init__(self, home: str, is_recorded: bool) -> None:
        self._home = home
        self._is_recorded = is_recorded
        self._last_spec: tuple[object, TaskSpec] | None = None  # of the latest child, with what it was made from

    def make(self, parent: Task, added: AddedTasks, stored: Stored | None) -> Iterator[Born]:
        stem = blake2b((stored.stem if stored else parent.key).encode() + b"/", digest_size=12)
        if stored is not None:  # paths then depend on the parent
            self._last_spec = None
        made: list[Task] = []
        code = None
        for number, entry in enumerate(added.entries):
            kind, name, payload, options, after, inputs, follows, key, shown = entry
            is_small = False
            if kind == CALL:
                code = code if payload[0] == code else intern(payload[0])
                payload = code, payload[1]
                is_small = type(code) is bytes and type(payload[1]) is bytes
            elif kind == REFUSED:
                kind, payload = CALL, Fault(*payload)
            alike = kind, options, is_small, stored is None, parent.spec.options.variables
            if self._last_spec is None or alike != self._last_spec[0]:
                self._last_spec = alike, spec_of(kind, payload, self._options(parent, options, stored))
            path = stem.copy()  # a digest of the path keeps keys short however deep the tree is
            path.update(b"%d" % number if key is None else repr(key).encode(errors="backslashreplace"))
            short = path.hexdigest()
            task = Task(self._last_spec[1], payload, short, key or f"{shown}#{short[:6]}")
            task.links = Links()
            before = tuple([made[index] for index in after]) if after else ()
            task.links.inputs = before[:inputs]
            if self._is_recorded:
                task.record = records.Add(0, short, printable(task.name), kind=printable(brief(name)), follows=follows)
                task.record.parent = parent.id
                task.record.has_own_key = key is not None
                task.record.is_command = kind != CALL
            made.append(task)
            yield task, before, follows

    def _options(self, parent: Task, given: dict[str, Any], stored: Stored | None) -> Options:
        """A child has its parent's variables, which are not stored. A stored child's paths move with the farm."""
        inherited = parent.spec.options
        options = Options(**given)._replace(variables=inherited.variables)
        if stored is None or (old_home := stored.run.home) == printable(self._home):
            return options if options.cwd else options._replace(cwd=inherited.cwd)

        def moved(path: str) -> str:
            is_inside = (path + os.path.sep).startswith(os.path.join(old_home, ""))
            return os.path.normpath(os.path.join(self._home, os.path.relpath(path, old_home))) if is_inside else path

        return options._replace(
            cwd=options.cwd and moved(options.cwd),
            inputs=tuple(map(moved, options.inputs)),
            outputs=tuple(map(moved, options.outputs)),
            real_outputs=tuple((moved(path), moved(real)) for path, real in options.real_outputs),
        )


class RunningLines:
    """Holds a finished line back while an earlier line of its file runs again, since that may change what it used.

    So on one slot, a line that reads an earlier line's product is never stale, even with no ``wait`` between them.
    """

    def __init__(self) -> None:
        self._running: defaultdict[str, set[Task]] = defaultdict(set)
        self._deferred: defaultdict[str, list[Task]] = defaultdict(list)
        self._stirred: set[str] = set()  # the files of which a line has ended since the disk was looked at

    def started(self, task: Task) -> None:
        self._running[task.spec.file].add(task)

    def ended(self, task: Task) -> bool:
        """Return whether it had to run."""
        running = self._running[task.spec.file]
        if has_run := task in running:
            running.remove(task)
            self._stirred.add(task.spec.file)
        return has_run

    def look(self) -> bool:
        """The disk is about to be looked at. Return whether a line may have changed it since the last time."""
        stirred, self._stirred = self._stirred, set()
        return bool(stirred) or any(self._running.values())

    def defers(self, task: Task) -> bool:
        if is_deferred := bool(self._running[task.spec.file]) or task.spec.file in self._stirred:
            self._deferred[task.spec.file].append(task)
        return is_deferred

    def released(self, task: Task) -> list[Task]:
        """Those of this line's file that need wait no longer."""
        return [] if self._running[task.spec.file] else self._deferred.pop(task.spec.file, [])

    def give_up(self) -> list[Task]:
        deferred, self._deferred = self._deferred, defaultdict(list)
        return [task for tasks in deferred.values() for task in tasks]


class Results:
    """Records what becomes of each task, and lets those after it go."""

    def __init__(self, actions: Actions, ready_queue: ReadyQueue, judge: Judge, places: Places) -> None:
        self._actions = actions
        self._ready_queue = ready_queue
        self._journal = actions.journal
        self.write, self.note = actions.journal.write, actions.note
        self.past = actions.journal.past
        self.judge = judge
        self.files = AttemptFiles(actions, places, judge.observations, self._add_repeat)
        self.open: dict[int, Task] = {}
        self.counts: collections.Counter[str] = collections.Counter()  # of tasks and items, by state, and "reused"
        self.failures: list[Task] = []
        self.would_run: list[tuple[Task, str]] = []  # in a dry run, each with the reason
        self.unprepared: collections.deque[Task] = collections.deque()  # whose declared files are to be looked at
        self.born_with_files: collections.deque[Task] = collections.deque()  # children that declare some
        self._lines = RunningLines()
        self._children = ChildMaker(self.past.home, actions.is_recorded)
        self._unexamined: collections.deque[Task] = collections.deque()  # with some that have left the line
        self._examining: dict[Task, None] = {}
        self._tried: list[Stored] | None = None  # while a request is under way: the results that it unpickles
        self._most_examined = _FIRST_EXAMINED
        self._last_id = 0
        self._graph = Graph(self._ready, self._skip, self._settled)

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
        if self._actions.is_recorded:
            record = task.record or records.Add(0, task.key, file=task.spec.file, line=task.line)
            record.id = task.id
            record.digest = task.digest
            record.memory = task.spec.options.memory
            if after:
                record.after = tuple([before.id for before in after])
            self._journal.add(record)
            task.record = None

    def _ready(self, task: Task) -> None:
        if type(task.payload) is Fault:
            self.fail(task, task.payload)
        elif self._unexamined or self._examining or self._must_look(task):  # others wait too, to keep their order
            self._stand_in_line(task)
        else:
            self._proceed(task)

    def _stand_in_line(self, task: Task) -> None:
        task.move(CHECKING)
        task.is_unexamined = True
        self._unexamined.append(task)

    def _must_look(self, task: Task) -> bool:
        """Whether the task cannot be judged, or its result stored, without a look at the disk."""
        if _is_command(task):
            return self._actions.is_recorded
        stored = self.past.finished.get(task.key)
        return stored is not None and bool(stored.trace or _may_not_unpickle(stored))

    def examine(self) -> None:
        """Ask about the next of the ready tasks, unless a request is under way."""
        if not self._unexamined or self._tried is not None:
            return
        batch = [self._unexamined.popleft() for _ in range(min(len(self._unexamined), self._most_examined))]
        self._most_examined = min(2 * self._most_examined, _MOST_EXAMINED)
        self._examining = {task: None for task in batch if task.is_unexamined and task.state == CHECKING}
        past = [(task, self.past.finished.get(task.key)) for task in self._examining]
        self._tried = [stored for _, stored in past if stored and _may_not_unpickle(stored)]
        request = Examine(
            commands=[pair for pair in past if _is_command(pair[0])],
            values=[stored.value for stored in self._tried if stored.value is not None],
            traces=[stored.trace for _, stored in past if stored and stored.trace],
            is_anew=self._lines.look() or not all(task.line for task in self._examining),
        )
        self._actions.requests.append(request)

    def examined(self, problems: list[str], disk: Disk | None) -> None:
        """Take the answer to ``Examine``, with the reason why each value does not unpickle."""
        for stored, problem in zip(self._tried or (), problems, strict=True):
            stored.objection = stored.objection or problem
        batch, self._examining, self._tried = self._examining, {}, None
        for task in batch:
            task.is_unexamined, task.disk = False, disk
            if task.state == CHECKING:
                self._proceed(task)

    def _proceed(self, task: Task) -> None:
        if task.spec.needs_preparing:
            task.move(CHECKING)
            self.unprepared.append(task)
        elif not (self.past.finished and self.reuse(task)):
            self.run(task)

    def run(self, task: Task) -> None:
        """Send a task that is not reused on its way. A call first gets the results that are among its arguments."""
        if self.judge.is_dry:
            self.would_run.append((task, self.judge.reason(task)))
            self.judge.observations.would_change(task)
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
            self.fail(task, inputs)
            return
        if task.spec.shape and any(type(value) is Parts for _, value in inputs):
            kind = task.spec
            task.spec = tasks.TaskSpec(kind.kind, kind.options, task.spec.shape._replace(bulky=True), watch=kind.watch)
        task.payload = *task.payload[:2], inputs
        self.enqueue(task)

    def enqueue(self, task: Task, again: bool = False, is_clean: bool = False) -> None:
        """Put a task in line for a node, once its files are fit for an attempt."""
        if self.files.holds_for_leftovers(task, self.judge.keeps_done and not task.began):
            return
        if not task.is_chunk and self._waits_for_makers(task):
            return
        if task.began and task.spec.options.outputs and not is_clean:  # its last attempt may have left some half made
            task.move(CHECKING)
            self.unprepared.append(task)
            return
        task.move(READY)
        shape = task.spec.shape
        assert shape is not None
        if task.failure is not None and task.failure.crashes > 1 and not shape.groups:
            shape = shape._replace(alone=True)  # since it was there for two deaths
        self._ready_queue.push(task, early(shape) if task.links and task.links.early else shape, again)

    def _waits_for_makers(self, task: Task) -> bool:
        if isinstance(makers := self.files.makers_before(task), Fault):
            self.fail(task, makers)
        elif makers:
            task.move(CHECKING)
            task.move(WAITING)
            self._graph.add(task, makers)
        return bool(makers)

    def were_set_aside(self, task: Task, sentences: list[str]) -> None:
        for sentence in sentences:
            self._actions.note("retry", task, sentence)
        if task.state == CHECKING:
            self.enqueue(task, again=bool(task.began))

    def _add_repeat(self, task: Task, after: Sequence[Task], why: str) -> None:
        """A task that has settled runs again, under its own id."""
        self.counts.subtract({DONE: 1, "reused": task.is_reused})
        self.open[task.id], task.is_reused = task, False
        self.judge.supersede(task, why)
        self._graph.add(task, after)

    def settle_files(self) -> None:
        """All work has ended. Where files are not as it should leave them, their makers run again."""
        if not self.failures and not self.judge.is_dry:
            self.files.repeat(self.judge.observations.unsettled(), "no later task now changes or removes {}")

    def stop(self) -> None:
        """Take the results that were only waiting for a second look, so that they are counted."""
        for task in self._lines.give_up():
            if task.state == CHECKING and (stored := self.past.finished.get(task.key)):
                self._take(task, stored, "")

    def reuse(self, task: Task, objection: str = "") -> bool:
        """Take the task's result from an earlier run, if that still holds. ``objection`` is one more difference."""
        if (stored := self.past.finished.get(task.key)) is None:
            self.judge.note_new(task)
            return False
        differs = objection or self.judge.differs(task, stored)
        is_in_doubt = task.line and stored.trace and stored.trace.used and not (differs or stored.objection)
        if is_in_doubt and not self.judge.keeps_done and self._lines.defers(task):
            self._examine_again(task)
            return True
        return self._take(task, stored, differs)

    def _examine_again(self, task: Task) -> None:
        for each in self._lines.released(task):
            if each.state == CHECKING:
                self._stand_in_line(each)

    def _take(self, task: Task, stored: Stored, differs: str) -> bool:
        disk = task.disk
        if (found := self.judge.take(task, stored, differs)) is None:
            if stored.trace and disk and not self.judge.is_dry:
                self.files.superseded(task, stored.trace, disk)
            return False
        value, children = found
        self.counts["reused"] += 1
        task.is_reused = True
        task.began = stored.since
        self._done(task, value, stored.value, children, stored)
        return True

    def begin(self, task: Task) -> None:
        """An attempt is about to be handed out."""
        if task.began and not task.linked().since:
            task.linked().since = task.began
        task.began = self._actions.now
        self.judge.begin(task)

    def succeed(
        self, task: Task, place: Place, value: Packed | None, children: Packed | None, rewritten: tuple[str, ...] = ()
    ) -> None:
        """Record a result, and add the task's children."""
        kept, maker = None, self.judge.observations.repeats.get(task)
        if self._actions.is_recorded:
            record = _end_record(task, DONE, place)
            record.basis = self.judge.basis_id(task.basis)
            if value is not None and value != NONE:
                record.value = kept = self._journal.keep(value)
            if children is not None:
                record.children = self._journal.keep(children)
            if (links := task.links) is not None:
                record.inputs = links.files or None
                record.outputs = links.outputs or None
                record.rewritten = rewritten
                record.since = links.since
            if task.trace is not None and not self.judge.is_dry:
                record.repeats = maker.trace.position if maker else 0
                self.files.succeeded(task, place, task.trace)
                record.trace = task.trace if task.trace != _NO_FILES else None
            self._journal.write(record)
        task.stamp = tasks.NOW
        self._done(task, value, kept, attachments.unpack_tasks(children) if children and not maker else None)

    def _done(
        self,
        task: Task,
        value: Packed | None,
        kept: records.Data | None,
        children: attachments.AddedTasks | None,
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

    def _adopt(self, parent: Task, children: attachments.AddedTasks, stored: Stored | None) -> None:
        born = list(self._children.make(parent, children, stored))
        for task, after, _ in born:
            self._enter(task, after)
            if task.spec.needs_preparing:
                self.born_with_files.append(task)
        if children.forward is not None:
            parent.linked().forward = born[children.forward][0]
        self._graph.adopt(parent, born)

    def attempt_ended(self, task: Task, state: str, place: Place, fault: Fault | None = None) -> None:
        record = _end_record(task, state, place)
        if fault is not None:
            record.status = fault.status
            record.error = printable(fault.message)
            record.tail = printable(evidence(fault))
            record.cause = fault.cause
        self._journal.write(record)

    def retry_or_fail(self, task: Task, place: Place, fault: Fault) -> None:
        failure, retries = task.failure_state(), task.spec.options.retries
        if failure.tries < retries:
            failure.tries += 1
            self.attempt_ended(task, "retry", place, fault)
            self._actions.event("retry", task, f"{fault.message}; retry {failure.tries} of {retries}")
            self.enqueue(task)
        else:
            self.fail(task, fault, place)

    def fail(self, task: Task, fault: Fault, place: Place | None = None, state: str = FAILED) -> None:
        """End a task that has not succeeded. It has a place if it ran."""
        place = place or Place(self._actions.now)
        self.attempt_ended(task, state, place, fault)
        task.move(state)
        task.payload, task.stamp = None, tasks.NOW
        failure = task.failure_state()
        failure.fault, failure.host = fault, "" if fault.first_failure else place.node
        self.counts[state] += 1
        if state == FAILED:
            self.failures.append(task)
        if state != CANCELLED:
            self._actions.event(state, task, fault.message)
        self._graph.ended(task)

    def cancel(self, task: Task) -> None:
        self.fail(task, Fault("skipped", "was cancelled"), state=CANCELLED)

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
        self.fail(task, fault, state=tasks.SKIPPED)

    def _settled(self, task: Task) -> None:
        del self.open[task.id]
        if task in self.judge.observations.repeats:
            self.judge.observations.settled(task)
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


def _may_not_unpickle(stored: Stored) -> bool:
    return may_be_unreadable(stored.value) if isinstance(stored.value, bytes) else stored.value is not None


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
