"""Tasks that wait for a file until it is whole: new, if its producer runs, and no longer being written.

The producer's nodes are asked whether it is open for writing. Its time is corrected for the file system's clock.
"""

import functools
import itertools
import pickle
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from mpirun_kit.errors import TaskFailed
from mpirun_kit.farm.files.order import FileOrder
from mpirun_kit.farm.observing.stamps import FileState
from mpirun_kit.farm.resume.results import Results
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.fingerprint import same_file
from mpirun_kit.farm.tasks.actions import Actions, Look, Procedure, Procedures
from mpirun_kit.farm.tasks.tasks import CHECKING, DONE, NOW, RUNNING, Place, Task
from mpirun_kit.farm.wire.messages import Fault
from mpirun_kit.units import brief, span

_NEVER = float("inf")
_QUIET = 0.1  # seconds for which a file that no process has open must stay as it is
_QUIET_UNSEEN = 0.5  # the same where its writer is not known, and may be on another machine
_LONGEST_PAUSE = 5.0  # between two looks at a file that is being written, and for the agents' answers
_CLOCK_SLACK = 0.05  # seconds by which a file's time may seem earlier than it was
_CHANGED_SINCE = (
    "changed after wait_for() had handed it over, so a task may have read half of it. Run the script again. "
    "Wait for a file that is written once, or for a marker; "
    "if a task changes it in place, name it in that task's inputs= and outputs=."
)


class Awaited(NamedTuple):
    """The payload of a wait."""

    path: str
    real: str  # with links resolved
    given: str  # as the script named it, which is the wait's result


@dataclass(eq=False)
class _Wait:
    """A wait that is under way."""

    task: Task
    path: str
    until: Task | None
    deadline: float
    began: float
    pause: float = _QUIET


@dataclass(eq=False)
class _Followers:
    """The waits that last until one task, and the state in which they last saw that."""

    waits: list[_Wait] = field(default_factory=list)
    seen: object = None


class _Query(NamedTuple):
    """A question to some agents: which of these files are open for writing."""

    tickets: dict[int, str]  # of the procedures that ask, each with its file
    nodes: set[int]  # that have yet to answer
    open: set[str]
    asked: float


class _Handed(NamedTuple):
    """A file that readers were given, to look at again once the tasks in ``after`` have ended."""

    wait: _Wait
    state: FileState
    after: list[Task]
    began: float  # of the attempt at ``until`` that had written it


class Waits:
    """Ends each wait. ``verifying`` holds the tasks that have run, and whose outputs are being looked for."""

    def __init__(
        self,
        actions: Actions,
        results: Results,
        procedures: Procedures,
        order: FileOrder,
        verifying: Container[Task],
        lag: float,
    ) -> None:
        self._actions = actions
        self._results = results
        self._procedures = procedures
        self._order = order
        self._verifying = verifying
        self._lag = lag
        self._untils: dict[Task, Task] = {}
        self._groups: dict[Task, _Followers] = {}
        self._asking: dict[int, _Wait] = {}  # by ticket
        self._queries: dict[int, _Query] = {}
        self._numbers = itertools.count(1)
        self._handed: list[_Handed] = []
        self._until_the_end: list[_Handed] = []  # with no known writer, which may go on after the readers have ended
        self._rechecks = 0  # that are under way

    def expect(self, task: Task, until: Task | None) -> None:
        """Find the task that a new wait lasts until: the one that it names, or else its file's producer."""
        until = until or self._order.declarer_of(task.payload.path) or self._order.declarer_of(task.payload.real)
        if until is not None:
            self._untils[task] = until
            self._results.judge.track(until)
            self._results.files.waited_on.add(until)
            if task.record is not None:
                task.record.until = until.id
                task.record.writes = (self._procedures.shown(task.payload.path),)

    def begin(self, task: Task) -> None:
        now, timeout = self._actions.now, task.spec.options.timeout
        wait = _Wait(task, task.payload.path, self._untils.pop(task, None), now + (timeout or _NEVER), now)
        self._procedures.start(task, self._wait(wait))

    def _wait(self, wait: _Wait) -> Procedure:
        if self._results.judge.may_keep(wait.task):
            seen = yield Look(waited=(wait.path,))
            if self._reuse(wait, seen.states.get(wait.path), "it is kept"):
                return
        if wait.until is not None and not wait.until.settled:
            self._groups.setdefault(wait.until, _Followers()).waits.append(wait)
        yield from self._follow(wait)

    def tick(self) -> None:
        """Start the waits afresh whose producer has started, ended or begun another attempt."""
        for until, group in list(self._groups.items()):
            now = self._is_writing(until), until.began, until.settled
            if now != group.seen:
                group.seen = now
                group.waits = [wait for wait in group.waits if wait.task.state == CHECKING]
                for wait in group.waits:
                    self._procedures.start(wait.task, self._follow(wait))
            if until.settled:
                del self._groups[until]
        for number, query in list(self._queries.items()):
            if self._actions.now > query.asked + _LONGEST_PAUSE:  # an agent has gone
                query.open.update(query.tickets.values())
                self._answered(self._queries.pop(number))
        self._recheck()

    def _is_writing(self, until: Task) -> bool:
        """Whether it, or a task that it added, may be at work."""
        return not until.settled and (until.state in (RUNNING, DONE) or until in self._verifying)

    def _follow(self, wait: _Wait) -> Procedure:
        """Wait for the file to be new, closed and quiet, for as long as its producer's state stays the same."""
        path, until, stale = wait.path, wait.until, None
        while until is None or self._is_writing(until):
            seen = yield Look(waited=(path,), awaited={path: stale}, give_up=wait.deadline)
            if (state := seen.states.get(path)) is None or not self._is_new(wait, state):
                if self._actions.now >= wait.deadline:
                    return self._time_out(wait, "did not appear" if state is None else "was not written anew")
                stale = state
                continue
            stale = None
            if not (yield functools.partial(self._ask_if_open, wait)):
                not_before = self._actions.now + self._quiet_time(wait, state)
                seen = yield Look(waited=(path,), not_before=not_before, finds_writers=True)
                if seen.states.get(path) == state and path not in seen.being_written:
                    if until is None or (self._is_writing(until) and self._is_new(wait, state)):
                        return self._hand_over(wait, state)
                    continue
            if self._actions.now >= wait.deadline:
                return self._time_out(wait, "was not closed")
            wait.pause = min(1.3 * wait.pause, _LONGEST_PAUSE)
            yield Look(not_before=min(self._actions.now + wait.pause, wait.deadline))
        if until.settled:
            lag = self._lag if until.ok and until.stamp == NOW else 0
            seen = yield Look(waited=(path,), awaited={path: None}, give_up=self._actions.now + lag)
            self._last_look(wait, until, seen.states.get(path))
        elif wait.deadline < _NEVER:
            yield Look(not_before=wait.deadline)
            self._time_out(wait, "did not appear")

    def _is_new(self, wait: _Wait, state: FileState) -> bool:
        """Whether the attempt that is now running has written it."""
        if wait.until is None:
            return True
        began = self._actions.began if wait.until.is_reused else wait.until.began
        return state.changed / 1e9 - state.skew >= began

    def _quiet_time(self, wait: _Wait, state: FileState) -> float:
        if wait.until is not None:
            return _QUIET
        return 0 if self._actions.now - (state.changed / 1e9 - state.skew) > _LONGEST_PAUSE else _QUIET_UNSEEN

    def _hand_over(self, wait: _Wait, state: FileState) -> None:
        until = wait.until
        after = [until] if until else list(wait.task.linked().dependants)
        self._handed.append(_Handed(wait, state, after, until.began if until else 0))
        self._accept(wait, state, is_rewritten=until is not None)

    def _ask_if_open(self, wait: _Wait, ticket: int) -> None:
        self._asking[ticket] = wait

    def ask_for_writers(self, nodes_running: Callable[[Iterable[Task | None]], set[int]]) -> None:
        """Put this turn's questions to the producers' agents together."""
        if not self._asking:
            return
        asking, self._asking = self._asking, {}
        nodes = nodes_running({wait.until for wait in asking.values()})
        query = _Query({ticket: wait.path for ticket, wait in asking.items()}, nodes, set(), self._actions.now)
        if not nodes:
            self._answered(query)
            return
        self._queries[number := next(self._numbers)] = query
        for node in nodes:
            self._actions.messages[node].append(("writers", number, list(query.tickets.values())))

    def writers_found(self, node: int, number: int, paths: list[str]) -> None:
        if (query := self._queries.get(number)) is not None:
            query.open.update(paths)
            query.nodes.discard(node)
            if not query.nodes:
                self._answered(self._queries.pop(number))

    def _answered(self, query: _Query) -> None:
        for ticket, path in query.tickets.items():
            self._procedures.answer(ticket, path in query.open)

    def _last_look(self, wait: _Wait, until: Task, state: FileState | None) -> None:
        """End a wait whose producer has ended. The hours that a model wrote before it restarted count too."""
        name, stored = self._procedures.shown(wait.path), self._results.past.finished.get(wait.task.key)
        since = (until.links and until.links.since) or until.began
        if until.ok and stored is not None and stored.since >= since:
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
        links.files = None if state is None else {self._procedures.shown(wait.path): state.stamp}
        links.since = self._actions.now
        return self._results.reuse(wait.task, objection)

    def _accept(self, wait: _Wait, state: FileState, is_rewritten: bool) -> None:
        """End the wait well. A marker that was written again counts as new, though its content is the same."""
        if not self._reuse(wait, state, "the file has been written again" if is_rewritten else ""):
            place = Place(self._actions.now, wait.began, waited="file")
            self._results.succeed(wait.task, place, pickle.dumps(wait.task.payload.given, 5), None)

    def _time_out(self, wait: _Wait, how: str) -> None:
        within = span(wait.task.spec.options.timeout or 0)
        self._fail(wait, Fault("timeout", f"gave up: {self._procedures.shown(wait.path)} {how} within {within}"))

    def _fail(self, wait: _Wait, fault: Fault) -> None:
        self._results.fail(wait.task, fault, Place(self._actions.now, wait.began, waited="file"))

    def _recheck(self) -> None:
        """Look at the files whose tasks have ended. A writer that closes its file between records shows only so."""
        for handed in self._handed:
            while handed.after and handed.after[-1].settled:
                handed.after.pop()
        if due := [handed for handed in self._handed if not handed.after]:
            self._handed = [handed for handed in self._handed if handed.after]
            self._procedures.start(None, self._look_again(due, _has_changed))

    def _look_again(self, due: list[_Handed], has_changed: Callable[[_Handed, FileState], bool]) -> Procedure:
        self._rechecks += 1
        states = (yield Look(waited=tuple(each.wait.path for each in due))).states
        self._rechecks -= 1
        for handed in due:
            path, until = handed.wait.path, handed.wait.until
            if path not in states or self._order.declarer_of(path) not in (None, until):
                continue
            if has_changed(handed, states[path]):
                self._actions.journal.write(records.Forget(self._actions.now, [handed.wait.task.key]))
                self._actions.errors.append(TaskFailed(f"{self._procedures.shown(path)} {_CHANGED_SINCE}"))
            elif until is None and has_changed is not _has_grown:
                self._until_the_end.append(handed)

    def wind_down(self) -> bool:
        """Make the last checks, once every task has ended. Return whether they have ended too."""
        self._recheck()
        if self._until_the_end:
            due, self._until_the_end = self._until_the_end, []
            self._procedures.start(None, self._look_again(due, _has_grown))
        return not self._rechecks


def _has_changed(handed: _Handed, state: FileState) -> bool:
    """Whether it is another file now. So is an empty marker that a retry has written again."""
    is_retried = handed.wait.until is not None and handed.wait.until.began != handed.began
    is_new_marker = is_retried and not state.stamp[0] and state.changed != handed.state.changed
    return is_new_marker or not same_file(handed.state.stamp, state.stamp)


def _has_grown(handed: _Handed, state: FileState) -> bool:
    """Whether it is longer. Any other change, once its readers have ended, may be the next use of the name."""
    return state.members is None and int(state.stamp[0]) > int(handed.state.stamp[0])
