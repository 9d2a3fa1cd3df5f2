"""The farm's state machine. Events go in by its methods, and ``advance`` gives what is then to be done."""

from __future__ import annotations

import enum
import signal
from collections.abc import Iterable, Sequence
from concurrent.futures import BrokenExecutor, CancelledError
from typing import TYPE_CHECKING, Any, NamedTuple

from mpirun_kit.errors import FarmError, FarmStopped
from mpirun_kit.farm.actors.routing import Mailboxes
from mpirun_kit.farm.core.actions import HERE, Actions, ForConsole, ForFutures, Progress
from mpirun_kit.farm.core.attempts import Attempts
from mpirun_kit.farm.core.file_deps import Files
from mpirun_kit.farm.core.lookups import Seen
from mpirun_kit.farm.core.map_items import Mapping, Maps, Run
from mpirun_kit.farm.core.nodes import Agents, Member
from mpirun_kit.farm.core.ready_queue import Scheduler
from mpirun_kit.farm.core.results import Results
from mpirun_kit.farm.core.shapes import InUse, Shape
from mpirun_kit.farm.core.tasks import DONE, FAILED, Task
from mpirun_kit.farm.state import records
from mpirun_kit.farm.wire.messages import (
    Fault,
    FromAgent,
    Inputs,
    ToMailboxes,
    Unopened,
    Withheld,
    WorkerSettings,
    unknown,
)
from mpirun_kit.placement.allocation import Pool
from mpirun_kit.process.tree import GRACE

if TYPE_CHECKING:
    from mpirun_kit.farm.state.journal import Journal

_HOLD_OUTPUT = 8 << 20  # bytes that wait for a reader, past which tasks that print must wait too
_HOLD_TASKS = 64 << 20  # and past which none starts, since each that ends brings its last output
_CROWDED = (
    "shares cores with other work of this script, since too little of the job is free for its tasks. "
    "Let that work end first, or ask for a larger job"
)


class Phase(enum.Enum):
    OPEN = "takes work"
    DRAINING = "ends when its work has"
    PARTING = "waits for idle agents to end"
    STOPPING = "waits for agents to stop their tasks"
    CLOSED = "has ended"


class Policy(NamedTuple):
    fail_fast: int = 0  # the signal that stops the other tasks after a failure
    speculate: int = 0
    marks_ends: bool = False  # the console hears of every attempt's end
    replaceable: bool = True  # new agents can be started
    file_lag: float = 10.0


class BrokenFarm(FarmError, BrokenExecutor):
    """Workers cannot be started, or their ``setup`` failed."""


class Outcome(NamedTuple):
    """How a farm ended. Its tasks and maps now belong to whoever reads this."""

    error: BaseException | None  # what stopped it with work left
    failed_fast: bool
    had_agents: bool
    absent: str  # nodes that could not be reached at the start
    counts: dict[str, int]
    pending: int
    failures: list[Task]
    maps: list[Mapping]
    others: list[BaseException]  # of actors and of teardown


class Coordinator:
    """Only the engine's thread may call it. It writes records to the journal's buffers, and never flushes them."""

    def __init__(
        self, members: list[Member], journal: Journal | None, policy: Policy, python: WorkerSettings | None, home: str
    ) -> None:
        self._policy, self._phase = policy, Phase.OPEN
        self._actions = actions = Actions()
        self._scheduler: Scheduler[Task] = Scheduler()
        self._results = results = Results(actions, self._scheduler, journal)
        self._maps = Maps(actions, results)
        self._files = Files(actions, results, policy.file_lag, home)
        self._mailboxes = Mailboxes(actions)
        self._attempts = Attempts(actions, self._scheduler, results, self._maps, self._files, self._mailboxes)
        self._attempts.marks_ends = policy.marks_ends
        self._agents = Agents(actions, results, self._attempts, members, python, policy.replaceable)
        self._error: BaseException | None = None
        self._failed_fast = self._holding_output = self._said_crowded = False
        self._withheld: dict[int, Withheld] = {}
        self._unread = 0
        self._leave_by = float("inf")
        self._late_errors: list[BaseException] = []

    # What the caller asks for.

    def add(self, task: Task, after: Sequence[Task] = (), until: Task | None = None) -> None:
        if self._phase is Phase.CLOSED:
            self._actions.for_futures += [("abandoned", task.sink, self._closing_error())] * (task.sink is not None)
        elif task.kind.needs_errand:
            self._files.expect(task, until)
            self._results.add(task, [*after, *self._files.makers_of(task)])
            self._files.register(task)
        else:
            self._results.add(task, after)

    def cancel(self, task: Task, sink: Any) -> None:
        if self._phase is Phase.CLOSED:
            self._actions.for_futures.append(("withdrawn", sink, False))
        else:
            self._attempts.withdraw(task, sink)

    def cancel_pending(self) -> None:
        """Cancel the caller's tasks, and the items of its maps, that have not started."""
        if self._phase is Phase.CLOSED:
            return
        self.cancel_maps(self._maps.all)
        for task in reversed([task for task in self._results.open.values() if task.sink is not None]):
            if not task.settled:
                self.cancel(task, task.sink)

    def open_map(self, mapping: Mapping) -> None:
        if self._phase is Phase.CLOSED:
            self._actions.for_futures.append(("abandoned", mapping.sink, self._closing_error()))
        else:
            self._maps.open(mapping)

    def extend_map(self, mapping: Mapping, run: Run) -> None:
        if self._phase is not Phase.CLOSED:
            self._maps.extend(mapping, run)

    def cancel_maps(self, mappings: Iterable[Mapping]) -> None:
        for mapping in () if self._phase is Phase.CLOSED else mappings:
            self._maps.cancel(mapping)
        self._attempts.withdraw_cancelled_chunks()

    def spawn(self, actor: Task, mailbox: int) -> None:
        self._mailboxes.open(actor.name, mailbox)
        self._results.enqueue(actor)

    def mail(self, messages: list[ToMailboxes]) -> None:
        for message in messages:
            self._mailboxes.receive(None, message)

    def finish(self) -> None:
        """End once all work has."""
        if self._phase is Phase.OPEN:
            self._phase = Phase.DRAINING

    def stop(self, error: BaseException, first: int = signal.SIGTERM) -> None:
        """End now."""
        if self._phase in (Phase.STOPPING, Phase.CLOSED):
            return
        if not self.idle or not isinstance(error, FarmStopped) or self._phase is Phase.OPEN:
            self._error = error
            self._results.note("stopped", None, str(error))
        self._phase, self._attempts.stopping = Phase.STOPPING, True
        self._leave_by = self._actions.now + GRACE * (1 + (first == signal.SIGINT)) + 3
        self._agents.tell_all(("abort", first))
        if self._attempts.launching:
            self._actions.messages[HERE].append(("abort", first))

    def withhold(self, withheld: dict[int, Withheld]) -> None:
        """Other work of this process now has this much of these nodes, and nothing of the others."""
        before, self._withheld = self._withheld, withheld
        for node in self._agents.quiet:
            if withheld.get(node) != before.get(node):
                self._tell_withheld(node)

    def _tell_withheld(self, node: int) -> None:
        self._scheduler.withhold(node, self._withheld.get(node, Withheld()))
        self._actions.messages[node].append(("withhold", self._withheld.get(node)))

    def _crowd_in(self) -> None:
        """The other work may be waiting for the task that does not fit, so that task must not wait for it."""
        self.withhold({})
        if not self._said_crowded:
            self._said_crowded = True
            self._results.note("warning", None, _CROWDED)

    def in_use(self) -> dict[int, InUse]:
        return self._attempts.in_use()

    def output_unread(self, size: int) -> None:
        """So many bytes of output wait for their reader."""
        self._unread = size
        if self._holding_output != (hold := size > _HOLD_OUTPUT // (1 + self._holding_output)):
            self._holding_output = hold
            self._agents.tell_all(("hold", hold))
            self._attempts.hold_launches(hold)

    # What agents say.

    def receive(self, node: int, messages: Iterable[FromAgent]) -> None:
        if self._phase is Phase.CLOSED or (node != HERE and not self._agents.heard(node)):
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
                self._actions.messages[node].append(("lease", message[1]))
            elif message[0] == "mail":
                for letter in message[2]:
                    self._mailboxes.receive((node, message[1]), letter)
            elif message[0] == "back":
                attempts.back(node, *message[1:])
            elif message[0] == "held":
                _, number, slots, divisions, cpus, gpus = message
                attempts.held(node, number, slots, Pool(divisions, tuple(cpus), tuple(gpus)))
            elif message[0] == "pong":
                attempts.pong(node, message[1])
            elif message[0] == "verdict":
                attempts.verdict(*message[1:])
            elif message[0] == "log":
                self._results.note("log", attempts.task_of(message[1]), message[2])
            elif message[0] == "warning":
                self._results.note("warning", attempts.task_of(message[1]), message[2])
            elif message[0] == "record":
                self._actions.for_console.append(message)
            elif message[0] == "gpus":
                self._scheduler.nodes[node].gpus = message[1] - len(self._scheduler.nodes[node].withheld.gpus)
            elif message[0] == "signalled":
                self.stop(FarmStopped(f"was stopped by {signal.Signals(message[1]).name}"))
            elif message[0] == "teardown":
                self._late_errors.append(_hook_error(FarmError, "teardown", self._agents.name(node), message[1]))
            elif message[0] == "fatal":
                self.stop(_hook_error(BrokenFarm, "setup", self._agents.name(node), message[1]))
            elif message[0] == "bye":
                self._agents.quiet.pop(node, None)
            else:
                unknown(message)

    def _output(self, number: int, stream: int, data: bytes) -> None:
        task = self._attempts.task_of(number)
        if (journal := self._results.journal) is not None:
            journal.output(task.id if task else 0, data)
        self._actions.for_console.append(("output", task, stream, data))

    # The answers to errands.

    def agents_up(self) -> None:
        if self._phase in (Phase.OPEN, Phase.DRAINING):
            self._agents.greet()
            if self._holding_output:
                self._agents.tell_all(("hold", True))
            for node in self._withheld.keys() & self._agents.quiet.keys():
                self._tell_withheld(node)

    def agents_gone(self, why: str) -> None:
        if self._phase in (Phase.OPEN, Phase.DRAINING):
            self._stop_if(self._agents.gone(why))
        else:
            self._agents.abandon()

    def surveyed(self, left: list[int], reason: str = "", killed: bool = False) -> None:
        if self._phase in (Phase.OPEN, Phase.DRAINING):
            self._stop_if(self._agents.surveyed(left, reason, killed))

    def fenced(self, node: int) -> None:
        if self._phase is not Phase.CLOSED:
            self._attempts.node_fenced(node)

    def sized(self, task: Task, shape: Shape | Fault) -> None:
        if self._phase is not Phase.CLOSED:
            self._files.sized(task, shape)

    def inputs_loaded(self, task: Task, inputs: Inputs | Fault) -> None:
        if self._phase is not Phase.CLOSED:
            self._results.inputs_loaded(task, inputs)

    def looked(self, ticket: int, seen: Seen) -> None:
        if self._phase is not Phase.CLOSED:
            self._files.lookups.answered(ticket, seen)

    def _stop_if(self, error: BaseException | None) -> None:
        if error is not None:
            self.stop(error)

    # Time.

    def set_time(self, now: float) -> None:
        """Before the events of that time."""
        self._actions.now = now
        self._actions.began = self._actions.began or now

    def tick(self, passed: float) -> None:
        """A few times a second."""
        error = self._agents.tick(passed)
        if self._phase not in (Phase.OPEN, Phase.DRAINING):
            return
        self._stop_if(error)
        self._files.waits.tick()
        if self._agents.up:
            if self._withheld and self._scheduler.has_misfit:
                self._crowd_in()
            self._attempts.fail_misfits()
            self._attempts.pass_on_pauses()
            if self._policy.speculate:
                self._attempts.speculate(self._policy.speculate)
        counts = self._results.counts
        ended = counts.total() - counts["reused"]
        left = len(self._results.open) + self._maps.unfinished
        self._actions.for_console.append(("progress", Progress(ended, counts[FAILED], ended + left)))

    def advance(self) -> Actions:
        """Act on the events so far. The caller empties the messages and the errands."""
        results = self._results
        if self._policy.fail_fast and results.failures and self._phase in (Phase.OPEN, Phase.DRAINING):
            self._failed_fast = True
            self.stop(FarmStopped("stopped at the first failure"), self._policy.fail_fast)
        if self._phase not in (Phase.OPEN, Phase.DRAINING):
            return self._actions
        while results.born_with_files or results.unprepared:
            if results.born_with_files:
                self._files.register(results.born_with_files.popleft(), is_child=True)
            else:
                self._files.prepare(results.unprepared.popleft())
        if not self._agents.up and self._scheduler.waiting and not self._attempts.launching:
            self._agents.start()
        if self._unread < _HOLD_TASKS:
            self._attempts.dispatch(queue_ahead=not self._policy.fail_fast)
        if self._phase is Phase.DRAINING and self.idle and self._mailboxes.wind_down():
            self._phase = Phase.PARTING
            self._agents.tell_all(("finish",))
        return self._actions

    def take_notices(self) -> tuple[list[ForFutures], list[ForConsole]]:
        actions = self._actions
        notices = actions.for_futures, actions.for_console
        actions.for_futures, actions.for_console = [], []
        return notices

    # The end.

    @property
    def idle(self) -> bool:
        """Whether every task has ended. Actors are not tasks."""
        return not self._results.open and not self._maps.unfinished

    @property
    def error(self) -> BaseException | None:
        return self._error

    @property
    def over(self) -> bool:
        """Whether it is time to ``close``."""
        if self._phase in (Phase.OPEN, Phase.DRAINING):
            return False
        busy = self._agents.quiet or self._attempts.launching or self._files.verifying
        return not busy or self._actions.now >= self._leave_by

    @property
    def agents_unharmed(self) -> bool:
        return self._agents.unharmed

    def close(self, error: BaseException | None = None) -> None:
        """``error`` is what has gone wrong outside. Whoever still waits is told why nothing will come."""
        self._phase, self._attempts.stopping = Phase.CLOSED, True
        self._error = error or self._error
        self._agents.quiet.clear()
        self._attempts.lose_all(None)
        self._actions.messages.clear()
        self._actions.errands.clear()
        self._results.write(records.Close(self._actions.now, "stopped" if self._error else "finished"))
        self._results.abandon(self._closing_error())
        for mapping in self._maps.all:
            cause = CancelledError() if mapping.cancelled and not self._error else self._closing_error()
            self._actions.for_futures.append(("abandoned", mapping.sink, cause))

    def _closing_error(self) -> BaseException:
        return self._error or FarmError("The farm has been shut down.")

    def outcome(self) -> Outcome:
        counts = self._results.counts
        return Outcome(
            error=self._error,
            failed_fast=self._failed_fast,
            had_agents=self._agents.ever_up,
            absent=self._agents.absent,
            counts={name: counts[name] for name in (DONE, FAILED, "skipped", "cancelled", "reused")},
            pending=len(self._results.open),
            failures=self._results.failures,
            maps=self._maps.all,
            others=[*self._mailboxes.errors, *self._late_errors],
        )


def _hook_error(kind: type[FarmError], hook: str, host: str, fault: Fault) -> FarmError:
    if fault.kind != "error":
        return kind(f"The farm cannot run tasks on {host}: {fault.message}\n{fault.tail}".rstrip())
    error = kind(f"The farm's {hook} {fault.message} (on {host})\n{fault.detail.rstrip()}")
    error.__cause__ = Unopened(hook, fault, host)
    return error
