"""Looks at a task's declared files before it runs and after."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from mpirun_kit.errors import TaskFailed
from mpirun_kit.farm.files.order import FileOrder
from mpirun_kit.farm.files.waits import Waits
from mpirun_kit.farm.observing.stamps import FileState
from mpirun_kit.farm.resume.results import Results
from mpirun_kit.farm.state.fingerprint import same_file
from mpirun_kit.farm.state.records import Stamp, Stamps
from mpirun_kit.farm.tasks.actions import Actions, Look, Procedure, Procedures, Seen, Size
from mpirun_kit.farm.tasks.tasks import CHECKING, NOW, Place, Task, TaskSpec
from mpirun_kit.farm.wire.blobs import Packed
from mpirun_kit.farm.wire.messages import WAIT, Fault
from mpirun_kit.units import brief

# A script may add a file's producer just after its reader. So the reader is held while the script is still adding.
_PAUSE = 0.05  # seconds without a new task, after which the script has stopped
_LONGEST_HOLD = 5.0
_ADD_FIRST = "Add a file's maker before its readers, and run the script again."
_RESTORE = "Restore the file, or take it as it is with 'mpirun-kit forget'"
_HALF_CHANGED = "was refused: an attempt that did not succeed has changed {} in place. " + _RESTORE

States = Mapping[str, FileState]


class _Outputs(NamedTuple):
    """A task's outputs as they were before its attempt, and those of them that an earlier attempt left half made."""

    before: States
    half_made: frozenset[str]


class DeclaredFiles:
    """Prepares the tasks that name files, and checks their outputs.

    ``lag`` is how many seconds a file that another node made may take to show.
    """

    def __init__(self, actions: Actions, results: Results, lag: float, home: str) -> None:
        self._actions = actions
        self._results = results
        self._lag = lag
        self._judge = results.judge
        self.procedures = Procedures(actions, home)
        self._shown = self.procedures.shown
        self._order = FileOrder(results, self.procedures)
        self._outputs: dict[Task, _Outputs] = {}
        self.verifying: set[Task] = set()  # that have run, and whose outputs are being looked for
        self._held: dict[Task, bool] = {}  # and whether each is otherwise ready
        self._last_added = 0.0
        self.waits = Waits(actions, results, self.procedures, self._order, self.verifying, lag)

    def add(self, task: Task, after: Sequence[Task], until: Task | None) -> None:
        inputs = task.spec.options.inputs
        self._last_added = self._actions.now
        if task.spec.kind == WAIT and task.payload is not None:
            self.waits.expect(task, until)
        elif not all(self._order.declarer_of(path) for path in inputs):
            if not self._held:
                self.procedures.start(None, self._hold())
            self._held[task] = False
        self._results.add(task, [*after, *self._order.producers_of(inputs)])
        self._order.register(task, is_child=False)

    def _hold(self) -> Procedure:
        latest = self._actions.now + _LONGEST_HOLD
        yield Look(not_before=self._last_added + _PAUSE)
        while self._held and self._actions.now < min(self._last_added + _PAUSE, latest):
            yield Look(not_before=self._last_added + _PAUSE)
        self.release()

    def release(self) -> None:
        """Let the held tasks go, since the script has stopped adding for now."""
        held, self._held = self._held, {}
        for task, is_ready in held.items():
            if is_ready:
                self._prepare(task)

    def advance(self, nodes_running: Callable[[Iterable[Task | None]], set[int]]) -> None:
        """Take up the tasks that have come since the last turn."""
        children, unprepared = self._results.born_with_files, self._results.unprepared
        while children or unprepared:
            if children:
                self._order.register(children.popleft(), is_child=True)
            else:
                self._prepare(unprepared.popleft())
        self.waits.ask_for_writers(nodes_running)

    def _prepare(self, task: Task) -> None:
        if task.state != CHECKING or self.procedures.under_way(task) or task.is_unexamined:
            return
        if task in self._held:
            self._held[task] = True
        elif task.spec.kind != WAIT:
            self.procedures.start(task, self._before_a_retry(task) if task in self._outputs else self._before(task))
        elif task.payload is not None:
            self.waits.begin(task)
        elif not self._results.reuse(task):
            self._results.succeed(task, Place(self._actions.now), None, None)

    def _before(self, task: Task) -> Procedure:
        """Look at a task's files, and then reuse it, refuse it, or make room for its outputs and let it run."""
        options = task.spec.options
        if options.inputs or options.outputs:
            seen = yield Look(options.inputs, options.outputs, finds_links=True)
            if self._order.follow_links(task, seen.real):
                return
            if (missing := self._missing(task, seen.states)) and not self._judge.may_keep(task):
                give_up = self._actions.now + self._lag
                seen = yield Look(options.inputs, options.outputs, dict.fromkeys(missing), give_up=give_up)
            if not self._must_run(task, seen.states):
                return
            earlier = {} if self._judge.is_dry else self._results.past.half_made  # a dry run moves no file
            before = {path: earlier[name] for path in options.outputs if (name := self._shown(path)) in earlier}
            yield from self._set_aside(task, before, seen.states)
        elif self._results.reuse(task):
            return
        if task.spec.shape is None:
            if isinstance(shape := (yield Size(task)), Fault):
                self._results.fail(task, shape)
                return
            task.spec = TaskSpec(task.spec.kind, task.spec.options, shape)
        self._results.run(task)

    def _missing(self, task: Task, states: States) -> list[str]:
        """The inputs that are not there, and that no maker is yet to bring."""
        options, behind = task.spec.options, self._judge.observations.expected.behind
        may_lack = options.always or (self._judge.is_dry and task.stamp == NOW)  # a task before it only would run
        absent = () if may_lack else (path for path in options.inputs if path not in states)
        return [path for path in absent if not (path in options.outputs or self._shown(path) in behind)]

    def _must_run(self, task: Task, states: States) -> bool:
        """Reuse or refuse the task, if either is called for. Return whether neither was."""
        links, missing = task.linked(), self._missing(task, states)
        if missing and not self._judge.may_keep(task):
            self._refuse(task, f"lacks its input {self._shown(missing[0])}, and no task has made it. Check the path")
            return False
        links.files = self.procedures.stamps(task.spec.options.inputs, states)
        links.outputs = self._output_stamps(task, states, {})
        if not (problem := self._changed_in_place(task)) and self._results.reuse(task):
            return False
        if problem := problem or self._changed_already(task):
            self._refuse(task, problem)
        return not problem

    def _refuse(self, task: Task, message: str) -> None:
        self._results.fail(task, Fault("refused", message))

    def _in_place(self, task: Task) -> list[str]:
        return [path for path in task.spec.options.outputs if path in task.spec.options.inputs]

    def _changed_in_place(self, task: Task) -> str:
        """A refusal, if an attempt that died has changed a file in place, since that cannot be put back."""
        last, now = self._results.past.unfinished.get(task.key), task.linked().files or {}
        if last is None or last.position < task.stamp or self._judge.keeps_done:
            return ""
        for name in map(self._shown, self._in_place(task)):
            before = (last.begin.inputs or {}).get(name)
            if before and now[name] and not same_file(before, now[name]):
                return _HALF_CHANGED.format(name)
        return ""

    def _changed_already(self, task: Task) -> str:
        """A refusal, if the task would change a file in place that it has changed before."""
        for path in self._in_place(task):
            name = self._shown(path)
            if (last := self._results.past.last_writer.get(name)) is None or name not in last.rewritten:
                continue
            producers = self._order.producers_of([path], task)
            if reused := next((producer for producer in producers if producer.is_reused), None):
                return f"was refused: it has changed {name} before. Use 'mpirun-kit forget' on {reused}"
            is_own = last.add.key == task.key and not last.objection and task.stamp < last.position
            is_as_left = same_file((last.outputs or {}).get(name), (task.linked().files or {}).get(name))
            if is_own and is_as_left and not producers:
                return f"was refused: it would change {name} in place a second time. {_RESTORE}"
        return ""

    def _set_aside(self, task: Task, before: Mapping[str, Stamp], states: States) -> Procedure:
        """Move away the outputs that differ from ``before`` an attempt that did not succeed."""
        outputs, in_place = task.spec.options.outputs, self._in_place(task)
        changed = [path for path in before if path in states and states[path].stamp != tuple(before[path])]
        half_made = [
            path for path in changed if path not in in_place and not same_file(before[path], states[path].stamp)
        ]
        # A folder that was there before may hold others' files.
        movable = tuple(path for path in half_made if states[path].members is None or not before[path])
        seen = (yield Look(outputs=outputs, set_aside=movable)) if movable else Seen(states)
        for path, aside in seen.set_aside.items():
            self._actions.note("retry", task, f"left {self._shown(path)} half made, which is now {self._shown(aside)}")
        if outputs:
            self._outputs[task] = _Outputs(seen.states, frozenset(half_made))
        task.linked().outputs = self.procedures.stamps(outputs, seen.states)
        self._judge.track(task)

    def _before_a_retry(self, task: Task) -> Procedure:
        outputs, first = task.spec.options.outputs, self._outputs[task].before
        before = {path: first[path].stamp if path in first else () for path in outputs}
        states = (yield Look(outputs=outputs)).states
        for path in self._in_place(task):
            if before[path] and path in states and not same_file(before[path], states[path].stamp):
                self._refuse(task, _HALF_CHANGED.format(self._shown(path)))
                return
        yield from self._set_aside(task, before, states)
        self._results.enqueue(task, again=True, is_clean=True)

    def _output_stamps(self, task: Task, states: States, before: States) -> Stamps:
        """The stamps of the outputs, and of each file of a folder that is not as it was ``before``."""
        stamps = self.procedures.stamps(task.spec.options.outputs, states)
        for path in task.spec.options.outputs:
            members = (states[path].members or {}) if path in states else {}
            earlier = (before[path].members or {}) if path in before else {}
            stamps |= self.procedures.stamps([each for each in members if members[each] != earlier.get(each)], members)
        return stamps

    def verify(self, task: Task, place: Place, value: Packed | None, children: Packed | None) -> None:
        """Look for the outputs of an attempt that has ended well. It succeeds only if it made them."""
        task.move(CHECKING)
        self.verifying.add(task)
        self.procedures.start(task, self._after(task, place, value, children))

    def _after(self, task: Task, place: Place, value: Packed | None, children: Packed | None) -> Procedure:
        options, (before, half_made) = task.spec.options, self._outputs[task]
        may_stay = {path for path in options.inputs if path not in half_made}
        awaited = {path: None if path in may_stay else before.get(path) for path in options.outputs}
        states = (yield Look(outputs=options.outputs, awaited=awaited, give_up=self._actions.now + self._lag)).states
        self.verifying.discard(task)
        if unmade := [path for path, old in awaited.items() if path not in states or states[path] == old]:
            names = brief(", ".join(map(self._shown, unmade)))
            left = ", of which only an older version is there" if unmade[0] in states else ""
            fault = Fault("unmade", f"ended well, but did not make its output {names}{left}")
            self._results.retry_or_fail(task, place, fault)
        else:
            del self._outputs[task]
            self._results.succeed(task, place, value, children, self._note_made(task, before, states))

    def _note_made(self, task: Task, before: States, states: States) -> tuple[str, ...]:
        """Stamp the outputs. Return those that the task changed by design after another had read them."""
        links, in_place = task.linked(), self._in_place(task)
        overtaken, read_first = self._order.take_early_readers(task)
        for path, reader in overtaken.items():
            if path in states and not (path in before and same_file(before[path].stamp, states[path].stamp)):
                message = f"{reader} did not wait for {self._shown(path)}, which {task} made afterwards. {_ADD_FIRST}"
                self._actions.errors.append(TaskFailed(message))
        links.outputs = self._output_stamps(task, states, before)
        links.files = {**(links.files or {}), **self.procedures.stamps(in_place, states)}
        return tuple(
            self._shown(path) for path in dict.fromkeys((*in_place, *sorted(read_first))) if path not in overtaken
        )
