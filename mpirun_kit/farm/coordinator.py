"""Hands tasks to agents and acts on their reports. It does no I/O but the journal's: messages go in and out."""

from __future__ import annotations

import itertools
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mpirun_kit.farm import packing
from mpirun_kit.farm.directory import Address, Directory
from mpirun_kit.farm.ledger import Ledger, Listener
from mpirun_kit.farm.maps import Mapping, Result
from mpirun_kit.farm.protocol import ACTOR, CALL, CHUNK, HOLD, LAUNCH, SHELL, Fault, Options
from mpirun_kit.farm.scheduler import NodeSize, Scheduler, early
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.journal import Journal
from mpirun_kit.farm.task import READY, Attempt, Kind, Place, Pools, Task
from mpirun_kit.farm.wire import Message
from mpirun_kit.process.watch import record as record_verdict

if TYPE_CHECKING:
    from mpirun_kit.process.watch import Watch

HERE = -2  # in place of a node's number: the agent inside the coordinator, which launches MPI tasks
_COVER = 0.04  # seconds of work that an agent's queue should hold
_MAX_AHEAD = 128
_SIGNALLED = (None, -2, -9, -15, 130, 137, 143)


@dataclass(frozen=True, slots=True)
class Policy:
    fail_fast: int = 0  # the signal that stops the other tasks after a failure
    speculate: int = 0


class Coordinator:
    """``outbox`` holds messages for each node. ``launch`` gives the command for an MPI task on its slots."""

    def __init__(
        self,
        journal: Journal | None,
        listener: Listener,
        policy: Policy,
        kind_of: Callable[[str, Any, Options], Kind],
        launch: Callable[[int, Task, Pools], tuple[str, Options]],
        to_caller: Callable[[Message], None],
    ) -> None:
        self.policy, self._launch, self._to_caller = policy, launch, to_caller
        self.scheduler: Scheduler[Task] = Scheduler()
        self.ledger = Ledger(journal, listener, self.push, kind_of)
        self.directory = Directory(self._deliver)
        self.outbox: defaultdict[int, list[Message]] = defaultdict(list)
        self.attempts: dict[int, Attempt] = {}
        self.watched: dict[Watch, tuple[bool, set[int]]] = {}  # whether its running attempts were told to pause
        self.names: dict[int, str] = {}
        self.mappings: list[Mapping] = []
        self.withdrawing: dict[Task, Callable[[bool], object]] = {}
        self.halted = self.failed_fast = False
        self.mean = 1.0  # of recent tasks' durations
        self.completed = 0
        self._numbers = itertools.count(1)
        self._handlers = {name[4:]: getattr(self, name) for name in dir(self) if name.startswith("_on_")}

    def push(self, task: Task, again: bool = False) -> None:
        shape, strikes = task.kind.shape, task.trouble.strikes if task.trouble else 0
        if strikes > 1 and not shape.groups:
            shape = shape._replace(alone=strikes - 1)
        self.scheduler.push(task, early(shape) if task.links and task.links.early else shape, again)

    def nodes_up(self, names: dict[int, str], sizes: dict[int, NodeSize]) -> None:
        self.names = names
        self.scheduler.set_nodes(sizes)
        self.ledger.write(records.Nodes(time.time(), {names[node]: size[0] for node, size in sizes.items()}))

    @property
    def idle(self) -> bool:
        """Whether every task has ended. Actors are not tasks."""
        return not self.ledger.open and not any(m.unfinished and not m.cancelled for m in self.mappings)

    def dispatch(self) -> None:
        scheduler, outbox = self.scheduler, self.outbox
        if self.halted:
            return
        scheduler.ahead = 0 if self.policy.fail_fast else max(1, min(int(_COVER / self.mean), _MAX_AHEAD))
        for task, claims in scheduler.assign():
            kind = task.kind
            if task.state != READY or (kind.kind == CHUNK and task.payload[0].cancelled):
                scheduler.release(claims, kind.kind == LAUNCH)
                continue
            number = next(self._numbers)
            self.attempts[number] = attempt = Attempt(task, claims)
            task.attempts += (number,)
            if kind.kind == LAUNCH:
                attempt.pools, largest = {}, max(need.cpus for need in kind.shape.groups)
                for node, cpus, gpus in claims:
                    outbox[node].append(("run", number, HOLD, None, Options(cpus, gpus, largest, pin=True)))
                continue
            if kind.kind == ACTOR:
                scheduler.resize(claims, -1)
            payload = task.payload if kind.kind == SHELL else _payload(task)
            outbox[claims[0][0]].append(("run", number, kind.kind, payload, kind.plain_options))
        for node, count in scheduler.recalls():
            outbox[node].append(("recall", count))

    def receive(self, node: int, messages: Iterable[Message]) -> None:
        handlers = self._handlers
        for message in messages:
            handlers[message[0]](node, *message[1:])

    def _place(self, attempt: Attempt, node: int, cpus: list[int], start: float, end: float) -> Place:
        if attempt.pools:
            places = {self.names[node]: pool[1] for node, pool in sorted(attempt.pools.items())}
            return Place(end, start, (first := next(iter(places))), places[first][0], places)
        name = self.names[node]
        return Place(end, start, name, cpus[0] if cpus else -1, {name: cpus} if len(cpus) > 1 else None)

    def _on_beat(self, node: int) -> None:
        pass

    def _on_started(self, node: int, number: int, cpus: list[int], start: float) -> None:
        if (attempt := self.attempts.get(number)) is not None:
            task, place = attempt.task, self._place(attempt, node, cpus, start, start)
            attempt.place = place
            if task.kind.kind != ACTOR and task.state == READY:
                self.ledger.write(records.Start(task.id, place.node, place.slot, start, place.places))
            if task.sink is not None:
                task.sink.began()
            if (watch := task.kind.watch) is not None:
                paused, numbers = self.watched.setdefault(watch, (False, set()))
                numbers.add(number)
                if paused:
                    self.tell(number, "pause", True)
            if self.withdrawing and task in self.withdrawing:
                self.withdrawing.pop(task)(False)

    def close(self, number: int, release: bool = True) -> Attempt:
        """Forget an attempt, and free what it held."""
        attempt = self.attempts.pop(number)
        task = attempt.task
        task.attempts = () if len(task.attempts) == 1 else tuple(other for other in task.attempts if other != number)
        if task.kind.watch in self.watched:
            self.watched[task.kind.watch][1].discard(number)
        if release:
            if task.kind.kind == ACTOR:
                self.scheduler.resize(attempt.claims, 1)
            self.scheduler.release(attempt.claims, attempt.pools is not None)
            for node, _, _ in attempt.claims if attempt.pools is not None else ():
                self.outbox[node].append(("kill", number))
        return attempt

    def tell(self, number: int, kind: str, *rest: object) -> None:
        """Send a message to the agent that runs an attempt."""
        attempt = self.attempts[number]
        self.outbox[HERE if attempt.pools is not None else attempt.claims[0][0]].append((kind, number, *rest))

    def _on_ended(
        self, node: int, number: int, cpus: list[int], start: float, end: float, fault: Fault | None, *result: Any
    ) -> None:
        if (attempt := self.attempts.get(number)) is None:
            return
        task, place = attempt.task, self._place(attempt, node, cpus, start, end)
        if fault is not None and fault.kind == "exit" and attempt.pools and not self.halted:
            attempt.doubt = set(attempt.pools), place, fault
            for held in attempt.pools:
                self.outbox[held].append(("ping", number))
            return
        self.close(number)
        self.completed += 1
        self.mean += (max(end - start, 1e-5) - self.mean) / 4
        if self.withdrawing and task in self.withdrawing:
            self.withdrawing.pop(task)(False)
        if task.kind.kind == ACTOR:
            self.directory.ended(task.name, fault)
        elif task.state != READY:  # another copy was first
            self.ledger.attempt_ended(task, "interrupted", place._replace(start=0))
        elif fault is None:
            for other in task.attempts:
                self.tell(other, "kill")
            if task.trouble and task.trouble.strikes:
                task.trouble.strikes = 0
            self.ledger.succeed(task, place, *result)
        else:
            self._failed(task, place, fault)

    def _on_pong(self, node: int, number: int) -> None:
        if (attempt := self.attempts.get(number)) is not None and attempt.doubt is not None:
            attempt.doubt[0].discard(node)
            if not attempt.doubt[0]:
                self.close(number)
                self._failed(attempt.task, *attempt.doubt[1:])

    def _failed(self, task: Task, place: Place, fault: Fault) -> None:
        trouble, stopped = (
            task.troubled(),
            self.halted and fault.kind in ("exit", "crash") and fault.status in _SIGNALLED,
        )
        if fault.kind == "killed" or stopped or task.attempts:
            self.ledger.attempt_ended(task, "interrupted", place)
            if not task.attempts:
                self.push(task, again=True)
        elif trouble.tries < task.kind.options.retries:
            trouble.tries += 1
            self.ledger.attempt_ended(task, "retry", place, fault)
            self.ledger.listener.event(
                "retry", task, f"{fault.message}; retry {trouble.tries} of {task.kind.options.retries}"
            )
            self.push(task)
        else:
            self.ledger.fail(task, place, fault)
            self.failed_fast = bool(self.policy.fail_fast)

    def _on_items(
        self, node: int, number: int, slot: int, start: float, end: float, results: list[Result], left: int | None
    ) -> None:
        """``left`` is how many more items the agent keeps, or None if the attempt is over."""
        if (attempt := self.attempts.get(number)) is None:
            return
        task, place = attempt.task, Place(end, start, self.names[node], slot)
        mapping, items = task.payload
        kept = len(results) + (left or 0)
        if task.state == READY and results:
            mapping.finish(self.ledger, items[: len(results)], results, place)
            self.completed += 1
            self.mean += (max(end - start, 1e-5) - self.mean) / 4
        elif left is None and attempt.place is not None:
            self.ledger.attempt_ended(task, "interrupted", place._replace(start=0))
        attempt.place = None if results else attempt.place
        if left is None:
            self.close(number)
        if task.state != READY or (task.attempts not in ((), (number,)) and not results):
            return
        task.payload = mapping, items[len(results) : kept]
        for chunk in reversed(mapping.split(items[kept:], 2 if results else 8)):
            self.push(chunk, again=True)
        if not task.payload[1]:
            task.state = "done"
            for other in task.attempts:
                if other != number:
                    self.tell(other, "kill")

    def _on_back(self, node: int, numbers: list[int], answers_recall: bool) -> None:
        if answers_recall:
            self.scheduler.nodes[node].recalled = False
        for number in reversed(numbers):
            if number in self.attempts and self.attempts[number].pools is None:
                task = self.close(number).task
                if task in self.withdrawing:
                    self.withdrawing.pop(task)(True)
                elif not task.attempts:
                    self.push(task, again=True)

    def withdraw(self, task: Task, answer: Callable[[bool], object]) -> None:
        """Cancel a task unless it has started. Its agent may have to be asked."""

        def settle(withdrawn: bool) -> None:
            if withdrawn:
                self.ledger.cancel(task)
            answer(withdrawn)

        if task.state not in ("waiting", READY) or task in self.withdrawing or not task.attempts:
            settle(task.state in ("waiting", READY) and not task.attempts)
        elif (attempt := self.attempts[task.attempts[0]]).place or attempt.pools is not None:
            settle(False)
        else:
            self.withdrawing[task] = settle
            self.tell(task.attempts[0], "withdraw")

    def _on_held(self, node: int, number: int, *pool: Any) -> None:
        if (attempt := self.attempts.get(number)) is None or attempt.pools is None or self.halted:
            return
        attempt.pools[node] = pool
        if len(attempt.pools) == len(attempt.claims):
            try:
                self.outbox[HERE].append(("run", number, SHELL, *self._launch(number, attempt.task, attempt.pools)))
            except Exception as error:
                self.close(number)
                self.ledger.fail(attempt.task, Place(time.time()), Fault("refused", f"could not be launched: {error}"))

    def _on_output(self, node: int, number: int, stream: int, data: bytes) -> None:
        if (journal := self.ledger.journal) is not None:
            journal.output(self.attempts[number].task.id if number in self.attempts else 0, data)
        self.ledger.listener.output(stream, data)

    def _on_log(self, node: int, number: int, text: str) -> None:
        self.ledger.note("log", self.attempts[number].task if number in self.attempts else None, text)

    def _on_verdict(self, node: int, number: int, verdict: Any, reason: str) -> None:
        if (attempt := self.attempts.get(number)) is not None:
            if (watch := attempt.task.kind.watch) is not None:
                record_verdict(watch, verdict, reason)
            if verdict != attempt.verdict:
                attempt.verdict = verdict
                self.ledger.note("verdict", attempt.task, f"{verdict}: {reason}")

    def _on_mail(self, node: int, worker: int, messages: list[Message]) -> None:
        for message in messages:
            self.directory.receive((node, worker), message)

    def spawn(self, actor: Task, mailbox: int) -> None:
        self.directory.open(actor.name, mailbox)
        self.push(actor)

    def from_caller(self, messages: list[Message]) -> None:
        for message in messages:
            self.directory.receive(None, message)

    def cancel_pending(self) -> None:
        """Cancel the caller's tasks, and the items of its maps, that have not started."""
        for mapping in self.mappings:
            mapping.cancelled = True
        for task in reversed([task for task in self.ledger.open.values() if task.sink is not None]):
            self.withdraw(task, lambda withdrawn: None)
        for number, attempt in self.attempts.items():
            if attempt.task.kind.kind == CHUNK:
                self.tell(number, "withdraw")

    def _deliver(self, address: Address, message: Message) -> None:
        if address is None:
            self._to_caller(message)
        else:
            self.outbox[address[0]].append(("mail", address[1], message))


def _payload(task: Task) -> tuple[Any, ...]:
    """What a worker needs."""
    if task.kind.kind == CHUNK:
        mapping, items = task.payload
        return (mapping.key, mapping.code), [item[1] for item in items]
    if task.kind.kind == CALL:
        inputs = [_input(each.source) for each in task.links.inputs] if task.links and task.links.inputs else ()
        return task.name, *task.payload, inputs
    return task.name, task.payload


def _input(task: Task) -> tuple[str, Result | None]:
    value = task.value
    if value is not None and b"main_class" in value:  # the worker must get the class as the script now has it
        value = packing.pack_argument(pickle.loads(value))
    return str(task), value or task.troubled().fault
