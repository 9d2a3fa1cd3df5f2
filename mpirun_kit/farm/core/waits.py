"""Tasks that wait for a file until it is whole: new, if its producer runs, and no longer being written."""

import itertools
import pickle
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from mpirun_kit.errors import TaskFailed
from mpirun_kit.farm.core.actions import Actions, FileState, Look, Seen
from mpirun_kit.farm.core.file_order import FileOrder
from mpirun_kit.farm.core.lookups import Lookups
from mpirun_kit.farm.core.results import Results
from mpirun_kit.farm.core.tasks import CHECKING, DONE, NOW, RUNNING, Place, Task
from mpirun_kit.farm.resume.fingerprint import same_file
from mpirun_kit.farm.state import records
from mpirun_kit.farm.wire.messages import Fault
from mpirun_kit.units import brief, span

_NEVER = float("inf")
_QUIET = 0.1  # seconds for which a file that no process has open must stay as it is
_QUIET_UNSEEN = 0.5  # the same where its writer is not known, and may be on another machine
_LONGEST_PAUSE = 5.0  # between two looks at a file that is being written, and for the agents' answers
_CLOCK_SLACK = 0.05  # seconds by which a file's time may seem earlier than it was


class Awaited(NamedTuple):
    """The payload of a wait."""

    path: str
    real: str  # with links resolved
    given: str  # as the script named it, which is the wait's result


@dataclass(eq=False)
class _Wait:
    """One wait. ``round`` counts its fresh starts, so that a late answer is ignored."""

    task: Task
    path: str
    until: Task | None
    deadline: float
    began: float
    round: int = 0
    pause: float = _QUIET


@dataclass(eq=False)
class _Group:
    """The waits that last until one task, and the state in which they last saw that."""

    waits: list[_Wait] = field(default_factory=list)
    seen: object = None


class _Candidate(NamedTuple):
    """A new file, which may still be open."""

    wait: _Wait
    round: int
    state: FileState


class _Query(NamedTuple):
    """A question to some agents: which of these files are open for writing."""

    candidates: list[_Candidate]
    nodes: set[int]  # that have yet to answer
    open: set[str]
    asked: float


class _Handed(NamedTuple):
    """A file that readers were given, to look at again once the tasks in ``after`` have ended."""

    path: str
    state: FileState
    until: Task | None
    after: list[Task]
    key: str  # of the wait
    began: float  # of the attempt at ``until`` that had written it


class Waits:
    """Ends each wait. ``verifying`` holds the tasks that have run, and whose outputs are being looked for."""

    def __init__(
        self,
        actions: Actions,
        results: Results,
        lookups: Lookups,
        order: FileOrder,
        verifying: Container[Task],
        lag: float,
        errors: list[BaseException],
    ) -> None:
        self._actions = actions
        self._results = results
        self._lookups = lookups
        self._order = order
        self._verifying = verifying
        self._lag = lag
        self._errors = errors
        self._untils: dict[Task, Task] = {}
        self._groups: dict[Task, _Group] = {}
        self._candidates: list[_Candidate] = []
        self._queries: dict[int, _Query] = {}
        self._numbers = itertools.count(1)
        self._handed: list[_Handed] = []
        self._until_the_end: list[_Handed] = []  # with no known writer, which may go on after the readers have ended
        self._rechecks = 0  # that are under way

    def expect(self, task: Task, until: Task | None) -> None:
        """Before the wait is added. It lasts until its file's producer ends, unless it names another task."""
        until = until or self._order.declarer_of(task.payload.path) or self._order.declarer_of(task.payload.real)
        if until is not None:
            self._untils[task] = until
            self._results.track(until)
            self._results.files.waited_on.add(until)
            if task.record is not None:
                task.record.until = until.id
                task.record.writes = (self._lookups.shown(task.payload.path),)

    def begin(self, task: Task) -> None:
        now, timeout = self._actions.now, task.spec.options.timeout
        wait = _Wait(task, task.payload.path, self._untils.pop(task, None), now + (timeout or _NEVER), now)
        if self._results.may_keep(task):
            self._lookups.look(task, Look(waited=(wait.path,)), lambda seen: self._keep(wait, seen))
        else:
            self._follow(wait)

    def _keep(self, wait: _Wait, seen: Seen) -> None:
        if not self._reuse(wait, seen.states.get(wait.path), "it is kept"):
            self._follow(wait)

    def _follow(self, wait: _Wait) -> None:
        if wait.until is not None and not wait.until.settled:
            self._groups.setdefault(wait.until, _Group()).waits.append(wait)
        self._start(wait)

    def tick(self) -> None:
        """Start the waits afresh whose producer has started, ended or begun another attempt."""
        for until, group in list(self._groups.items()):
            now = self._is_writing(until), until.began, until.settled
            if now != group.seen:
                group.seen = now
                group.waits = [wait for wait in group.waits if wait.task.state == CHECKING]
                for wait in group.waits:
                    self._start(wait)
            if until.settled:
                del self._groups[until]
        for number, query in list(self._queries.items()):
            if self._actions.now > query.asked + _LONGEST_PAUSE:  # an agent has gone
                query.open.update(candidate.wait.path for candidate in query.candidates)
                self._answered(self._queries.pop(number))
        self._recheck()

    def _is_writing(self, until: Task) -> bool:
        """Whether it, or a task that it added, may be at work."""
        return not until.settled and (until.state in (RUNNING, DONE) or until in self._verifying)

    def _start(self, wait: _Wait, old: FileState | None = None) -> None:
        task, until = wait.task, wait.until
        wait.round += 1
        if until is not None and until.settled:
            lag = self._lag if until.ok and until.stamp == NOW else 0
            request = Look(waited=(wait.path,), awaited={wait.path: None}, give_up=self._actions.now + lag)
            self._lookups.look(task, request, lambda seen: self._last_look(wait, until, seen.states.get(wait.path)))
        elif until is None or self._is_writing(until):
            request = Look(waited=(wait.path,), awaited={wait.path: old}, give_up=wait.deadline)
            self._lookups.look(task, request, lambda seen: self._appeared(wait, seen))
        elif wait.deadline < _NEVER:
            self._lookups.later(task, wait.deadline, lambda: self._time_out(wait, "did not appear"))
        else:
            self._lookups.call_off(task)

    def _is_new(self, wait: _Wait, seen: Seen) -> bool:
        """Whether the attempt that is now running has written it."""
        if wait.until is None:
            return True
        began = self._actions.began if wait.until.is_reused else wait.until.began
        state = seen.states[wait.path]
        return state.changed / 1e9 - state.skew >= began

    def _appeared(self, wait: _Wait, seen: Seen) -> None:
        state = seen.states.get(wait.path)
        if state is not None and self._is_new(wait, seen):
            self._candidates.append(_Candidate(wait, wait.round, state))
        elif self._actions.now >= wait.deadline:
            self._time_out(wait, "did not appear" if state is None else "was not written anew")
        else:
            self._start(wait, state)

    def ask_for_writers(self, nodes_running: Callable[[Iterable[Task | None]], set[int]]) -> None:
        if not self._candidates:
            return
        candidates, self._candidates = self._candidates, []
        query = _Query(candidates, nodes_running({each.wait.until for each in candidates}), set(), self._actions.now)
        if not query.nodes:
            self._answered(query)
            return
        self._queries[number := next(self._numbers)] = query
        for node in query.nodes:
            self._actions.messages[node].append(("writers", number, [each.wait.path for each in candidates]))

    def writers_found(self, node: int, number: int, paths: list[str]) -> None:
        if (query := self._queries.get(number)) is not None:
            query.open.update(paths)
            query.nodes.discard(node)
            if not query.nodes:
                self._answered(self._queries.pop(number))

    def _answered(self, query: _Query) -> None:
        for wait, number, state in query.candidates:
            if wait.round == number and wait.task.state == CHECKING:
                if wait.path in query.open:
                    self._being_written(wait)
                else:
                    self._confirm(wait, state)

    def _confirm(self, wait: _Wait, state: FileState) -> None:
        def judge(seen: Seen) -> None:
            until = wait.until
            if seen.states.get(wait.path) != state or wait.path in seen.being_written:
                self._being_written(wait)
            elif until is not None and not (self._is_writing(until) and self._is_new(wait, seen)):
                self._start(wait)
            else:
                after = [until] if until else list(wait.task.linked().dependants)
                self._handed.append(_Handed(wait.path, state, until, after, wait.task.key, until.began if until else 0))
                self._accept(wait, state, is_rewritten=until is not None)

        now = self._actions.now
        is_long_quiet = wait.until is None and now - (state.changed / 1e9 - state.skew) > _LONGEST_PAUSE
        quiet = 0 if is_long_quiet else _QUIET if wait.until else _QUIET_UNSEEN
        self._lookups.look(wait.task, Look(waited=(wait.path,), not_before=now + quiet, finds_writers=True), judge)

    def _being_written(self, wait: _Wait) -> None:
        now = self._actions.now
        if now >= wait.deadline:
            self._time_out(wait, "was not closed")
        else:
            wait.pause = min(1.3 * wait.pause, _LONGEST_PAUSE)
            self._lookups.later(wait.task, min(now + wait.pause, wait.deadline), lambda: self._start(wait))

    def _last_look(self, wait: _Wait, until: Task, state: FileState | None) -> None:
        """Its producer has ended. A model that restarts does not write its earlier hours again, and they count."""
        name, stored = self._lookups.shown(wait.path), self._results.past.finished.get(wait.task.key)
        since = (until.links and until.links.since) or until.began
        if until.ok and stored is not None and (stored.is_legacy or stored.since >= since):
            is_as_before = state is not None and same_file((stored.inputs or {}).get(name), state.stamp)
            is_cleared_away = state is None and until.stamp != NOW
            is_rewritten = state is not None and not until.is_reused and self._written_since(state, until.began)
            if (is_cleared_away or (is_as_before and not is_rewritten)) and self._reuse(wait, state):
                return
        if until.ok and state is not None and self._written_since(state, since):
            self._accept(wait, state, is_rewritten=not until.is_reused)
            return
        if not until.ok:
            how = f"did not succeed, and made no {'whole ' if state else ''}{name}"
        elif state is None:
            how = f"ended, and made no {name}"
        else:
            how = f"ended, and made no new {name}. The one that is there is older; touch it if it still holds"
        self._fail(wait, Fault("unmade", f"gave up: {brief(str(until), 120)} {how}"))

    def _written_since(self, state: FileState, when: float) -> bool:
        slack = _CLOCK_SLACK if state.changed % 10**9 else 1 + _CLOCK_SLACK
        return state.changed / 1e9 - state.skew >= when - slack

    def _reuse(self, wait: _Wait, state: FileState | None, objection: str = "") -> bool:
        links = wait.task.linked()
        links.files = None if state is None else {self._lookups.shown(wait.path): state.stamp}
        links.since = self._actions.now
        return self._results.reuse(wait.task, objection)

    def _accept(self, wait: _Wait, state: FileState, is_rewritten: bool) -> None:
        """A marker that is written again may be the same, though what it stands for is not."""
        if not self._reuse(wait, state, "the file has been written again" if is_rewritten else ""):
            place = Place(self._actions.now, wait.began, waited="file")
            self._results.succeed(wait.task, place, pickle.dumps(wait.task.payload.given, 5), None)

    def _time_out(self, wait: _Wait, how: str) -> None:
        within = span(wait.task.spec.options.timeout or 0)
        self._fail(wait, Fault("timeout", f"gave up: {self._lookups.shown(wait.path)} {how} within {within}"))

    def _fail(self, wait: _Wait, fault: Fault) -> None:
        self._results.fail(wait.task, Place(self._actions.now, wait.began, waited="file"), fault)

    def _recheck(self) -> None:
        """A writer that closes its file between records cannot be seen to be at work, except afterwards."""
        for handed in self._handed:
            while handed.after and handed.after[-1].settled:
                handed.after.pop()
        due = [handed for handed in self._handed if not handed.after]
        if due:
            self._handed = [handed for handed in self._handed if handed.after]
            self._look_again(due, self._has_changed)

    def _look_again(self, due: list[_Handed], has_changed: Callable[[_Handed, FileState], bool]) -> None:
        def judge(seen: Seen) -> None:
            self._rechecks -= 1
            for handed in due:
                state = seen.states.get(handed.path)
                if state is None or self._order.declarer_of(handed.path) not in (None, handed.until):
                    continue
                if has_changed(handed, state):
                    self._fail_the_run(handed)
                elif handed.until is None and has_changed is not _has_grown:
                    self._until_the_end.append(handed)

        self._rechecks += 1
        self._lookups.look(None, Look(waited=tuple(each.path for each in due)), judge)

    def _has_changed(self, handed: _Handed, state: FileState) -> bool:
        """An empty marker that a retry has written again stands for other work than the first did."""
        is_retried = handed.until is not None and handed.until.began != handed.began
        is_new_marker = is_retried and not state.stamp[0] and state.changed != handed.state.changed
        return is_new_marker or not same_file(handed.state.stamp, state.stamp)

    def _fail_the_run(self, handed: _Handed) -> None:
        self._results.write(records.Forget(self._actions.now, [handed.key]))
        self._errors.append(
            TaskFailed(
                f"{self._lookups.shown(handed.path)} changed after wait_for() had handed it over, so a task may have "
                "read half of it. Run the script again. Wait for a file that is written once, or for a marker; "
                "if a task changes it in place, name it in that task's inputs= and outputs=."
            )
        )

    def wind_down(self) -> bool:
        self._recheck()
        if self._until_the_end:
            due, self._until_the_end = self._until_the_end, []
            self._look_again(due, _has_grown)
        return not self._rechecks


def _has_grown(handed: _Handed, state: FileState) -> bool:
    """Any other change, once its readers have ended, may be the next use of the name."""
    return state.members is None and int(state.stamp[0]) > int(handed.state.stamp[0])
