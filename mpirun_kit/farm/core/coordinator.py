"""The farm's state machine. Calls go in by ``handle``, and ``advance`` gives what is then to be done."""

from __future__ import annotations

import enum
import math
import signal
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import BrokenExecutor, CancelledError
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec

from mpirun_kit.errors import FarmError, FarmStopped
from mpirun_kit.farm.actors import Mailboxes
from mpirun_kit.farm.core.attempts import Attempts, CutOff
from mpirun_kit.farm.core.nodes import Agents, Member
from mpirun_kit.farm.files.declared import DeclaredFiles
from mpirun_kit.farm.maps.map_items import MapCall, Maps
from mpirun_kit.farm.observing.stamps import Places
from mpirun_kit.farm.resume.results import Results
from mpirun_kit.farm.resume.reuse import Judge
from mpirun_kit.farm.state import records
from mpirun_kit.farm.tasks.actions import HERE, Actions, ForConsole, ForFutures, Progress
from mpirun_kit.farm.tasks.ready_queue import ReadyQueue
from mpirun_kit.farm.tasks.tasks import CHECKING, DONE, FAILED, InUse, Task
from mpirun_kit.farm.wire.messages import (
    WAIT,
    Fault,
    FromAgent,
    ToAgent,
    ToMailboxes,
    Unopened,
    Withheld,
    WorkerSettings,
    kill_delay,
    unknown,
)
from mpirun_kit.placement.allocation import Pool

if TYPE_CHECKING:
    from mpirun_kit.farm.resume.keys import Words
    from mpirun_kit.farm.state.journal import Journal

P = ParamSpec("P")
_HOLD_OUTPUT = 8 << 20  # bytes that wait for a reader, past which tasks that print must wait too
_HOLD_TASKS = 64 << 20  # and past which none starts, since each that ends brings its last output
_LAST_FILES = 2.0  # seconds for a wait to find a file that the last task has made
_CROWDED = (
    "shares cores with other work of this script, since too little of the job is free for its tasks. "
    "Let that work end first, or ask for a larger job"
)


class Phase(enum.Enum):
    """Where a farm is in its life."""

    OPEN = "takes work"
    DRAINING = "ends when its work has"
    PARTING = "waits for idle agents to end"
    STOPPING = "waits for agents to stop their tasks"
    CLOSED = "has ended"


class Policy(NamedTuple):
    """The settings that change what a coordinator does."""

    fail_fast: int = 0  # the signal that stops the other tasks after a failure
    speculate: int = 0
    marks_ends: bool = False  # the console hears of every attempt's end
    file_lag: float = 10.0
    keep_done: bool = False  # finished work is reused whatever has changed
    dry_run: bool = False  # tasks are listed, and taken to have succeeded


class BrokenFarm(FarmError, BrokenExecutor):
    """Workers cannot be started, or their ``setup`` failed."""


class FarmOutcome(NamedTuple):
    """How a farm ended. Its tasks and maps now belong to whoever reads this."""

    error: BaseException | None  # what stopped it with work left
    failed_fast: bool
    had_agents: bool
    absent: str  # nodes that could not be reached at the start
    counts: dict[str, int]
    pending: int
    cut_off: CutOff
    failures: list[Task]
    maps: list[MapCall]
    others: list[BaseException]  # of actors, of files and of teardown
    would_run: list[tuple[Task, str]]  # in a dry run, each with the reason


class Coordinator:
    """The state of one farm. Only the engine's thread may call it.

    It writes records to the journal's buffers, and never flushes them.
    """

    def __init__(
        self,
        members: list[Member],
        journal: Journal | None,
        policy: Policy,
        python: WorkerSettings | None,
        places: Places,
        words: Callable[[], Words],
    ) -> None:
        self._policy, self._phase = policy, Phase.OPEN
        self.actions = actions = Actions(journal)
        self._ready_queue = ReadyQueue(member.size for member in members)
        self._mailboxes = Mailboxes(actions)
        judge = Judge
        if actions.journal.past.needs_upgrade:
            from mpirun_kit.farm.upgrade.old_results import OldJudge

            judge = OldJudge
        self.judge = judge(actions, self._mailboxes, words, policy.keep_done, policy.dry_run)
        self.results = results = Results(actions, self._ready_queue, self.judge, places)
        self.maps = Maps(actions, results, self._mailboxes)
        self.files = DeclaredFiles(actions, results, policy.file_lag, places.home)
        names = [member.name for member in members]
        self._attempts = Attempts(
            actions, self._ready_queue, results, self.maps, self.files, self._mailboxes, names, policy.marks_ends
        )
        self.agents = Agents(actions, results, self._attempts, members, python)
        self._grace = members[0].settings.grace
        self._stop_at = math.inf
        self._idle_for: float | None = None  # seconds in which nothing has run, once waits are to be abandoned
        self.error: BaseException | None = None  # that has stopped it
        self._failed_fast = False
        self._withheld: dict[int, Withheld] = {}
        self._unread = 0
        self._leave_by = math.inf

    def handle(self, call: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        """The one door. ``call`` is a public method of this or of its parts. Once closed, it only answers who waits."""
        if self._phase is not Phase.CLOSED or call in (self.add, self.open_map, self.cancel):
            call(*args, **kwargs)

    @property
    def _is_working(self) -> bool:
        return self._phase in (Phase.OPEN, Phase.DRAINING)

    # What the caller asks for.

    def add(self, task: Task, after: Sequence[Task] = (), until: Task | None = None) -> None:
        """Add a task that comes ``after`` others. A wait for a file lasts ``until`` that task ends."""
        if self._phase is Phase.CLOSED:
            if task.sink is not None:
                self.actions.for_futures.append(("abandoned", task.sink, self._closing_error()))
        elif task.spec.needs_preparing:
            self.files.add(task, after, until)
        else:
            self.results.add(task, after)

    def open_map(self, mapping: MapCall) -> None:
        if self._phase is Phase.CLOSED:
            self.actions.for_futures.append(("abandoned", mapping.sink, self._closing_error()))
        else:
            self.maps.open(mapping)

    def cancel(self, task: Task, sink: Any) -> None:
        """Cancel a task unless it has started. ``sink`` is told whether that was done."""
        if self._phase is Phase.CLOSED:
            self.actions.for_futures.append(("withdrawn", sink, False))
        else:
            self._attempts.withdraw(task, sink)

    def cancel_pending(self) -> None:
        self.cancel_maps(self.maps.all)
        for task in reversed([task for task in self.results.open.values() if task.sink is not None]):
            if not task.settled:
                self._attempts.withdraw(task, task.sink)

    def cancel_maps(self, mappings: Iterable[MapCall]) -> None:
        for mapping in mappings:
            self.maps.cancel(mapping)
        self._attempts.withdraw_cancelled_chunks()

    def spawn(self, actor: Task, mailbox: int) -> None:
        """Start an actor. Each sender may have ``mailbox`` messages waiting for it."""
        self._mailboxes.open(actor.name, mailbox)
        self.results.enqueue(actor)

    def mail(self, messages: list[ToMailboxes]) -> None:
        for message in messages:
            self._mailboxes.receive(None, message)

    def finish(self, abandons_waits: bool = False) -> None:
        """End once all work has. If the script has failed, a file that no task makes will not come."""
        if self._phase is Phase.OPEN:
            self._idle_for = 0.0 if abandons_waits else None
            self._phase = Phase.DRAINING
            self.files.release()

    def stop(
        self,
        error: BaseException,
        first: int = signal.SIGTERM,
        is_graceful: bool = False,
        is_from_outside: bool = False,
    ) -> None:
        """Tasks get the signal ``first``, unless one from outside has reached them. A graceful stop gives the grace."""
        if self._phase is Phase.STOPPING:
            return
        self.results.stop()
        if not self.idle or not isinstance(error, FarmStopped) or self._phase is Phase.OPEN:
            self.error = error
            self.actions.note("stopped", None, str(error))
        self._phase = Phase.STOPPING
        patience = kill_delay(self._grace if is_graceful else None)
        self._leave_by = self.actions.now + patience * (2 if first == signal.SIGINT else 1) + 3
        if is_from_outside and self._grace is None:  # its sender decides how long the tasks may take
            self._leave_by = math.inf
        self._attempts.is_stopping = True
        self._tell_all(("abort", first, is_graceful, is_from_outside))

    def pass_on(self, number: int) -> None:
        """Give a signal to the running tasks."""
        self._tell_all(("signal", number))

    def _tell_all(self, message: ToAgent) -> None:
        self.agents.tell_all(message)
        self._attempts.tell_launches(message)

    def set_stop_time(self, time: float) -> None:
        self._stop_at = time
        self.agents.tell_all(("stop_at", time))

    def withhold(self, withheld: dict[int, Withheld]) -> None:
        before, self._withheld = self._withheld, withheld
        for node in before.keys() | withheld.keys():
            if withheld.get(node) != before.get(node):
                self._ready_queue.withhold(node, withheld.get(node, Withheld()))
                self.actions.messages[node].append(("withhold", withheld.get(node)))

    def in_use(self) -> dict[int, InUse]:
        return self._attempts.in_use()

    def set_unread_output(self, size: int) -> None:
        self._unread = size
        hold = size > (_HOLD_OUTPUT // 2 if self._attempts.holds_output else _HOLD_OUTPUT)
        if hold != self._attempts.holds_output:
            self._attempts.holds_output = hold
            self._tell_all(("hold", hold))

    # What agents say.

    def receive(self, node: int, messages: Iterable[FromAgent]) -> None:
        if node != HERE and not self.agents.heard(node):
            return
        attempts = self._attempts
        for message in messages:
            if message[0] == "ended":
                attempts.ended(node, message)
            elif message[0] == "started":
                attempts.started(node, *message[1:])
            elif message[0] == "items":
                attempts.items(node, message)
            elif message[0] == "output":
                self._output(*message[1:])
            elif message[0] == "beat":
                self.agents.beat(node, message[1])
            elif message[0] == "ready":
                self.agents.ready(node)
            elif message[0] == "mail":
                for letter in message[2]:
                    self._mailboxes.from_task((node, message[1]), letter, attempts.sender_of(message[3]), message[3])
            elif message[0] == "writers":
                self.files.waits.writers_found(node, *message[1:])
            elif message[0] == "back":
                attempts.back(node, *message[1:])
            elif message[0] == "held":
                _, number, slots, divisions, cpus, gpus = message
                attempts.held(node, number, slots, Pool(divisions, tuple(cpus), tuple(gpus)))
            elif message[0] == "pong":
                attempts.pong(node, *message[1:])
            elif message[0] == "appending":
                attempts.appending(*message[1:])
            elif message[0] == "verdict":
                attempts.verdict(*message[1:])
            elif message[0] == "log" or message[0] == "warning":
                self.actions.note(message[0], attempts.task_of(message[1]), message[2])
            elif message[0] == "record":
                self.actions.for_console.append(message)
            elif message[0] == "gpus":
                self._ready_queue.set_gpus(node, message[1])
            elif message[0] == "signalled":
                self.stop(FarmStopped(f"was stopped by {signal.Signals(message[1]).name}"), signal.SIGTERM, True, True)
            elif message[0] == "teardown":
                self.actions.errors.append(_hook_error(FarmError, "teardown", self.agents.name(node), message[1]))
            elif message[0] == "fatal":
                self.stop(_hook_error(BrokenFarm, "setup", self.agents.name(node), message[1]))
            elif message[0] == "bye":
                self._goodbye(node)
            else:
                unknown(message)

    def _output(self, number: int, stream: int, data: bytes) -> None:
        task = self._attempts.task_of(number)
        if self.actions.is_recorded:
            self.actions.journal.output(task.id if task else 0, stream, data)
        self.actions.for_console.append(("output", task, stream, data))

    # What the transport says.

    def agent_connected(self, node: int) -> None:
        if not self._is_working:
            return
        self.agents.greet(node)
        messages = self.actions.messages[node]
        messages += ("stop_at", self._stop_at), ("hold", self._attempts.holds_output)
        if node in self._withheld:
            messages.append(("withhold", self._withheld[node]))

    def agent_gone(self, node: int, why: str) -> None:
        if self._is_working:
            self.agents.gone(node, why)
        else:
            self.agents.forget(node)

    def _goodbye(self, node: int) -> None:
        if self._is_working:
            self.agents.gone(node, "a signal stopped it")
        else:
            self.agents.said_goodbye(node)

    # Time.

    def tick(self, passed: float) -> None:
        """Comes a few times a second. ``passed`` is how much of an agent's silence it counts for."""
        if not self._is_working:
            self.agents.forget_the_silent(passed)
            return
        if (error := self.agents.tick(passed, not self.idle or self._ready_queue.waiting)) is not None:
            self.stop(error)
        self._abandon_waits(passed)
        self.files.waits.tick()
        self.judge.say_reasons()
        if self.agents.is_settled:
            if self._withheld and self._ready_queue.has_unschedulable:
                self.withhold({})  # the other work may be waiting for the task that does not fit
                self.actions.warn_once(_CROWDED, None, _CROWDED)
            self._attempts.fail_unschedulable()
        if self.agents.is_open:
            self._attempts.pass_on_pauses()
            if self._policy.speculate:
                self._attempts.speculate(self._policy.speculate)
        counts = self.results.counts
        ended = counts.total() - counts["reused"]
        left = len(self.results.open) + self.maps.unfinished
        self.actions.for_console.append(("progress", Progress(ended, counts[FAILED], ended + left)))

    def _abandon_waits(self, passed: float) -> None:
        if self._idle_for is None:
            return
        is_busy = self._attempts.has_tasks or self._ready_queue.waiting or self.files.verifying
        self._idle_for = 0 if is_busy else self._idle_for + passed
        if self._idle_for > _LAST_FILES:
            for task in [task for task in self.results.open.values() if task.spec.kind == WAIT]:
                if task.state == CHECKING and task.sink is not None:
                    self._attempts.withdraw(task, task.sink)

    def advance(self) -> Actions:
        """Act on the events so far. The caller empties the messages and the blocking requests."""
        results = self.results
        if self._policy.fail_fast and results.failures and self._is_working:
            self._failed_fast = True
            self.stop(FarmStopped("stopped at the first failure"), self._policy.fail_fast)
        if not self._is_working:
            return self.actions
        self.files.advance(self._attempts.nodes_running)
        if self._phase is Phase.DRAINING and self.idle:
            results.settle_files()
        results.examine()
        results.files.advance(is_alone=not self._attempts.has_tasks)
        if self._ready_queue.waiting:
            self.agents.start()
        if self.agents.is_open and self._unread < _HOLD_TASKS:
            self._attempts.dispatch(queue_ahead=not self._policy.fail_fast)
        if self._phase is Phase.DRAINING and self.idle and self.files.waits.wind_down() and self._mailboxes.wind_down():
            self._phase = Phase.PARTING
            self.agents.tell_all(("finish",))
        return self.actions

    def take_notifications(self) -> tuple[list[ForFutures], list[ForConsole]]:
        actions = self.actions
        notifications = actions.for_futures, actions.for_console
        actions.for_futures, actions.for_console = [], []
        return notifications

    # The end.

    @property
    def idle(self) -> bool:
        """Whether every task has ended. Actors are not tasks."""
        return not self.results.open and not self.maps.unfinished

    @property
    def over(self) -> bool:
        """Whether it is time to ``close``."""
        if self._is_working:
            return False
        busy = self.agents.connected or self._attempts.launching or self.files.verifying
        return not busy or self.actions.now >= self._leave_by

    @property
    def parted_agents(self) -> frozenset[int]:
        return self.agents.parted

    def shut_down(self, error: BaseException | None = None) -> None:
        """Close the farm, and tell whoever still waits why nothing will come."""
        self._phase = Phase.CLOSED
        self.error = error or self.error
        self._attempts.is_stopping = True
        self._attempts.lose_all()
        self.actions.messages.clear()
        self.actions.requests.clear()
        self.judge.say_reasons()
        self.actions.journal.write(records.Close(self.actions.now, "stopped" if self.error else "finished"))
        self.results.abandon(self._closing_error())
        for mapping in self.maps.all:
            cause = CancelledError() if mapping.cancelled and not self.error else self._closing_error()
            self.actions.for_futures.append(("abandoned", mapping.sink, cause))

    def _closing_error(self) -> BaseException:
        return self.error or FarmError("The farm has been shut down.")

    def outcome(self) -> FarmOutcome:
        counts = self.results.counts
        return FarmOutcome(
            error=self.error,
            failed_fast=self._failed_fast,
            had_agents=self.agents.ever_up,
            absent=self.agents.absent,
            counts={name: counts[name] for name in (DONE, FAILED, "skipped", "cancelled", "reused")},
            pending=len(self.results.open),
            cut_off=self._attempts.cut_off,
            failures=self.results.failures,
            maps=self.maps.all,
            others=[*self._mailboxes.errors, *self.actions.errors],
            would_run=self.results.would_run,
        )


def _hook_error(kind: type[FarmError], hook: str, host: str, fault: Fault) -> FarmError:
    if fault.kind != "error":
        return kind(f"The farm cannot run tasks on {host}: {fault.message}\n{fault.tail}".rstrip())
    error = kind(f"The farm's {hook} {fault.message} (on {host})\n{fault.detail.rstrip()}")
    error.__cause__ = Unopened(hook, fault, host)
    return error
