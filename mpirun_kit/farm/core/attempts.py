"""Hands ready tasks to agents, acts on how each attempt ends, and takes attempts back from nodes that are lost."""

from __future__ import annotations

import itertools
import os.path
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from mpirun_kit.farm.actors import Mailboxes
from mpirun_kit.farm.files.declared import DeclaredFiles
from mpirun_kit.farm.maps.map_items import Maps
from mpirun_kit.farm.resume.attempt_files import commands_of, named_by
from mpirun_kit.farm.resume.results import Results
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.past import item_key
from mpirun_kit.farm.tasks.actions import HERE, Actions
from mpirun_kit.farm.tasks.ready_queue import ReadyQueue
from mpirun_kit.farm.tasks.tasks import (
    CANCELLED,
    DONE,
    FAILED,
    READY,
    RUNNING,
    UNSTARTED,
    Attempt,
    InUse,
    MpiAttempt,
    NodeShares,
    Place,
    Task,
)
from mpirun_kit.farm.wire.blobs import Blob, Packed, Parts
from mpirun_kit.farm.wire.messages import (
    ACTOR,
    CALL,
    CHUNK,
    HOLD,
    LAUNCH,
    SHELL,
    Ended,
    Fault,
    Items,
    Observed,
    Options,
    Stamp,
    ToAgent,
)
from mpirun_kit.placement.allocation import Pool
from mpirun_kit.units import counted, span

if TYPE_CHECKING:
    from mpirun_kit.watch.watcher import Verdict, Watch

_MAX_BYTES = 256 << 20  # that an agent keeps beyond those of the latest task


class BlobCache:
    """Knows which large values one agent holds, so that each is sent to it once."""

    def __init__(self) -> None:
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # by key, the longest unused first
        self._bytes = 0

    def by_key(self, payload: Any, outbox: list[ToAgent]) -> Any:
        """The payload with keys in place of its blobs. Those that the agent lacks are sent ahead of it."""
        blobs: dict[bytes, Blob] = {}
        light = _by_key(payload, blobs)
        new = [blob for key, blob in blobs.items() if key not in self._sizes]
        self._bytes += sum(blob.size for blob in new)
        for key, blob in blobs.items():
            self._sizes[key] = blob.size
            self._sizes.move_to_end(key)
        forgotten = []
        while self._bytes > _MAX_BYTES and len(self._sizes) > len(blobs):
            key, size = self._sizes.popitem(last=False)
            self._bytes -= size
            forgotten.append(key)
        if new or forgotten:
            outbox.append(("keep", new, forgotten))
        return light


def _by_key(value: Any, blobs: dict[bytes, Blob]) -> Any:
    if type(value) is Parts:
        blobs.update((blob.key, blob) for blob in value.blobs)
        return value.by_key()
    return type(value)([_by_key(each, blobs) for each in value]) if type(value) in (tuple, list) else value


_COVER = 0.04  # seconds of work that an agent's queue should hold
_MAX_AHEAD = 128
_SIGNALLED = (None, -2, -9, -15, 130, 137, 143)
_LACKED_A_FILE = Fault("killed", "lacked a file")
_YOUNGEST_STRAGGLER = 1.0
_MAX_FREE_RETRIES = 3


class CutOff(NamedTuple):
    """The tasks that were running when the farm was stopped, and the seconds for which they had run in all."""

    tasks: int = 0
    seconds: float = 0

    def sentence(self, unit: str) -> str:
        if not self.tasks:
            return ""
        verb, work = ("was", "work") if self.tasks == 1 else ("were", "work in all")
        return f"{counted(self.tasks, unit)} {verb} cut off after {span(self.seconds)} of {work}."


class Attempts:
    """The attempts that agents have been given and have not ended.

    ``names`` are those of the nodes. ``marks_ends`` tells the console of each end.
    """

    def __init__(
        self,
        actions: Actions,
        ready_queue: ReadyQueue,
        results: Results,
        maps: Maps,
        files: DeclaredFiles,
        mailboxes: Mailboxes,
        names: list[str],
        marks_ends: bool,
    ) -> None:
        self._actions, self._ready_queue, self._results = actions, ready_queue, results
        self._maps, self._files, self._mailboxes = maps, files, mailboxes
        self._open: dict[int, Attempt] = {}
        self._numbers = itertools.count(1)
        self._names = names
        self._blob_caches: defaultdict[int, BlobCache] = defaultdict(BlobCache)
        self._watched: dict[Watch, tuple[bool, set[int]]] = {}  # whether its running attempts were told to pause
        self._withdrawing: set[Task] = set()
        self._fenced: dict[int, list[Attempt]] = {}  # by a dropped node: what must not run again just yet
        self._mean = 1.0  # of recent tasks' durations
        self.launching: set[int] = set()  # attempts whose launcher runs
        self.completed = 0
        self.cut_off = CutOff()
        self._marks_ends = marks_ends
        self.is_stopping = False  # a task that a signal ends then counts as interrupted
        self.holds_output = False  # tasks that print must wait

    @property
    def has_tasks(self) -> bool:
        """Whether any attempt is open, but for those of actors."""
        return bool(self._fenced) or any(attempt.task.spec.kind != ACTOR for attempt in self._open.values())

    def tell_launches(self, message: ToAgent) -> None:
        """Send a message about all the MPI tasks that are running."""
        if self.launching:
            self._actions.messages[HERE].append(message)

    def node_up(self, node: int) -> None:
        """Use a node whose agent has ended whatever an earlier one left."""
        self._blob_caches.pop(node, None)
        self._ready_queue.revive(node)
        self.release_tasks_of(node)

    def task_of(self, number: int) -> Task | None:
        return self._open[number].task if number in self._open else None

    def nodes_running(self, tasks: Iterable[Task | None]) -> set[int]:
        """The nodes that these tasks run on. None, or a task that has left its work to its children, stands for any."""
        numbers: set[int] = set()
        for task in tasks:
            numbers.update(task.attempts if task is not None and task.state != DONE else self._open)
        return {claim.node for number in numbers for claim in self._open[number].claims}

    def sender_of(self, number: int) -> int | None:
        """The id of the task whose attempt is sending mail: 0 for an actor, and None if another copy has won."""
        task = self.task_of(number)
        return 0 if task is None or task.spec.kind == ACTOR else task.id if task.state == RUNNING else None

    def in_use(self) -> dict[int, InUse]:
        found: dict[int, InUse] = {}
        for attempt in self._open.values():
            for claim in attempt.claims:
                so_far = found.get(claim.node, InUse())
                found[claim.node] = InUse(
                    slots=so_far.slots.union(self._named_slots(attempt, claim.node)),
                    cpus=so_far.cpus + claim.cpus,
                    gpus=so_far.gpus + claim.gpus,
                    memory=so_far.memory + claim.memory,
                )
        return found

    def _named_slots(self, attempt: Attempt, node: int) -> list[int]:
        if attempt.launch is not None:
            return attempt.launch.slots.get(node, [])
        if (place := attempt.place) is None or place.slot < 0:
            return []
        return place.places[self._names[node]] if place.places else [place.slot]

    def dispatch(self, queue_ahead: bool) -> None:
        ready_queue, messages = self._ready_queue, self._actions.messages
        if not self.completed and not self._open:
            ready_queue.reorder()
        ready_queue.ahead = max(1, min(int(_COVER / self._mean), _MAX_AHEAD)) if queue_ahead else 0
        for task, claims in ready_queue.assign():
            spec = task.spec
            is_wanted = task.state in (READY, RUNNING)
            if not is_wanted or (spec.kind == CHUNK and not self._maps.fill(task, ready_queue.cpus)):
                ready_queue.release(claims, _launches(task))
                continue
            if task.state == READY:
                task.move(RUNNING)
                self._results.begin(task)
            number = next(self._numbers)
            self._open[number] = attempt = Attempt(task, claims, "memory" if ready_queue.waited_for_memory else "")
            task.attempts += (number,)
            if spec.kind == LAUNCH:
                self._hold(number, attempt)
                continue
            node = claims[0].node
            payload = task.payload if spec.kind == SHELL else self._payload(task, claims)
            options = spec.plain_options
            if spec.has_blobs:
                options = self._blob_caches[node].by_key(options, messages[node])
            messages[node].append(("run", number, spec.kind, payload, options, task.line))
        for node, count in ready_queue.recalls():
            messages[node].append(("recall", count))

    def _payload(self, task: Task, claims: NodeShares) -> Any:
        """What a worker needs."""
        spec = task.spec
        assert spec.shape is not None
        bulky = spec.shape.bulky
        if spec.kind == CALL:
            payload = (task.name, *task.payload) if len(task.payload) > 2 else (task.name, *task.payload, ())
        elif spec.kind == CHUNK:
            mapping, run = task.payload
            payload, bulky = (mapping.name, mapping.code, run.first, run.items), bulky or run.largest >= 1 << 16
        else:
            self._ready_queue.resize(claims, -1)
            payload = task.name, task.payload
        node = claims[0].node
        return self._blob_caches[node].by_key(payload, self._actions.messages[node]) if bulky else payload

    def _hold(self, number: int, attempt: Attempt) -> None:
        """Have each of an MPI task's nodes set its share aside."""
        attempt.launch, runner, spec = MpiAttempt(), attempt.task.payload, attempt.task.spec
        assert spec.shape is not None
        cwd = spec.options.cwd or ""
        programs = (os.path.join(each.folder, word) for each in commands_of(runner, cwd) for word in each.words[:1])
        common = Options(
            threads=max(need.cpus for need in spec.shape.groups),
            pin=True,
            retries=spec.options.retries,
            inputs=(*spec.options.inputs, *programs),
            named=tuple(named_by(runner, cwd)),
        )
        for claim in attempt.claims:
            options = common._replace(cpus=claim.cpus, gpus=claim.gpus)
            self._actions.messages[claim.node].append(("run", number, HOLD, None, tuple(options), 0))

    def held(self, node: int, number: int, slots: list[int], pool: Pool) -> None:
        if (attempt := self._open.get(number)) is None or (launch := attempt.launch) is None or self.is_stopping:
            return
        launch.pools[node], launch.slots[node] = pool, slots
        if len(launch.pools) == len(attempt.claims):
            task = attempt.task
            self.launching.add(number)
            self._tell(number, ("hold", self.holds_output))
            self._tell(number, ("run", number, LAUNCH, (task.payload, launch.pools), task.spec.plain_options, 0))

    def _tell(self, number: int, message: ToAgent) -> None:
        """Send a message to whoever runs an attempt."""
        attempt = self._open[number]
        self._actions.messages[HERE if attempt.launch else attempt.claims[0].node].append(message)

    def _place(self, attempt: Attempt, node: int, slots: list[int], start: float, end: float) -> Place:
        if attempt.launch is not None:
            places = {self._names[node]: own for node, own in sorted(attempt.launch.slots.items())}
            first = next(iter(places))
            return Place(end, start, first, places[first][0], places, waited=attempt.waited)
        name = self._names[node]
        several = {name: slots} if len(slots) > 1 else None
        return Place(end, start, name, slots[0] if slots else -1, several, waited=attempt.waited)

    def started(self, node: int, number: int, slots: list[int], start: float) -> None:
        if (attempt := self._open.get(number)) is None:
            return
        task = attempt.task
        attempt.place = place = self._place(attempt, node, slots, start, start)
        if task.spec.kind != ACTOR and task.state == RUNNING:
            self._actions.journal.write(records.Start(task.id, place.node, place.slot, start, place.places))
        if task.sink is not None:
            self._actions.for_futures.append(("began", task.sink))
        if (watch := task.spec.watch) is not None:
            paused, numbers = self._watched.setdefault(watch, (False, set()))
            numbers.add(number)
            if paused:
                self._tell(number, ("pause", number, True))
        if self._withdrawing:
            self._answer_withdrawal(task, False)

    def _close(self, number: int) -> Attempt:
        """Forget an attempt, and free what it held."""
        attempt = self._open.pop(number)
        task = attempt.task
        task.attempts = () if len(task.attempts) == 1 else tuple(other for other in task.attempts if other != number)
        if self._watched and task.spec.watch in self._watched:
            self._watched[task.spec.watch][1].discard(number)
        if task.spec.kind == ACTOR:
            self._ready_queue.resize(attempt.claims, 1)
        self._ready_queue.release(attempt.claims, _launches(task))
        if attempt.launch is not None:
            for claim in attempt.claims:
                self._actions.messages[claim.node].append(("kill", number))
        return attempt

    def ended(self, node: int, report: Ended) -> None:
        _, number, slots, start, end, fault, value, children, usage, observed = report
        if node == HERE:
            self.launching.discard(number)
        if (attempt := self._open.get(number)) is None:
            return
        place = self._place(attempt, node, slots, start, end)
        place.peak, place.cpu = usage
        if (launch := attempt.launch) is not None:
            if launch.lost_node is not None and fault is not None:
                self._close(number)
                if launch.lost_node in self._fenced:
                    self._fenced[launch.lost_node].append(attempt)
                else:
                    self._requeue([attempt], are_suspects=True)
                return
            # A failure may be a dead node's doing, and the agents hold what the ranks did to files.
            if (observed is not None or (fault is not None and fault.kind == "exit")) and not self.is_stopping:
                launch.unheard, launch.end, launch.observed = set(launch.pools), (place, fault), observed
                for held in launch.pools:
                    self._actions.messages[held].append(("ping", number))
                return
            observed = observed and observed._replace(unobserved=("an MPI task that ended as the farm stopped",))
        self._conclude(number, place, fault, observed, value, children)

    def _conclude(
        self,
        number: int,
        place: Place,
        fault: Fault | None,
        observed: Observed | None,
        value: Packed | None = None,
        children: Packed | None = None,
    ) -> None:
        task = self._close(number).task
        if observed is None and fault is None:
            task.trace = None
        self._count_completed(place)
        if self._withdrawing:
            self._answer_withdrawal(task, False)
        if self._marks_ends:
            self._actions.for_console.append(("output", task, 1, b""))
        if task.spec.kind == ACTOR:
            self._mailboxes.ended(task.name, fault)
        elif task.state != RUNNING:  # another copy was first
            self._results.attempt_ended(task, "interrupted", replace(place, start=0))
        elif observed and not (fault and task.attempts) and self._results.files.ended(task, place, observed, fault):
            self._failed(task, place, _LACKED_A_FILE)
        elif fault is not None:
            self._failed(task, place, fault)
        else:
            self._mailboxes.sender_succeeded(task.id, number)
            for other in task.attempts:
                self._tell(other, ("kill", other))
            if task.spec.options.outputs:
                self._files.verify(task, place, value, children)
            else:
                self._results.succeed(task, place, value, children)

    def _count_completed(self, place: Place) -> None:
        self.completed += 1
        self._mean += (max(place.end - place.start, 1e-5) - self._mean) / 4

    def pong(self, node: int, number: int, observed: Observed | None) -> None:
        attempt = self._open.get(number)
        if attempt is not None and (launch := attempt.launch) is not None and launch.end is not None:
            launch.unheard.discard(node)
            if launch.observed is not None and observed is not None:
                launch.observed = launch.observed.joined(observed)
            if not launch.unheard:
                self._conclude(number, *launch.end, launch.observed)

    def appending(self, number: int, start: float, files: dict[str, Stamp], has_made: bool) -> None:
        if (task := self.task_of(number)) is None or task.state != RUNNING:
            return
        if not task.is_chunk or len(task.payload[1].items) == 1:
            item = task.payload[1].first if task.is_chunk else None
            if item is not None:  # so that it waits for those to be set aside, if its node is lost
                task.key = item_key(task.payload[0].record.key, item)
            self._results.files.has_written(task, records.Leftovers(task.id, start, 0, files, has_made, item))

    def _failed(self, task: Task, place: Place, fault: Fault) -> None:
        stopped = self.is_stopping and fault.kind in ("exit", "crash") and fault.status in _SIGNALLED
        if fault.kind == "killed" or stopped or task.attempts or self._gets_free_retry(task, place, fault):
            self._interrupted(task, place)
            if not task.attempts:
                self._results.enqueue(task, again=True)
        else:
            self._results.retry_or_fail(task, place, fault)

    def _interrupted(self, task: Task, place: Place) -> None:
        self._results.attempt_ended(task, "interrupted", place)
        if self.is_stopping and place.start:
            self.cut_off = CutOff(self.cut_off.tasks + 1, self.cut_off.seconds + place.end - place.start)

    def _gets_free_retry(self, task: Task, place: Place, fault: Fault) -> bool:
        """Whether a task loses no retry, since it kept within its reservation and was killed for another's use."""
        if fault.kind != "memory" or not 0 < place.peak <= task.spec.options.memory:
            return False
        failure = task.failure_state()
        failure.free_retries += 1
        if failure.free_retries <= _MAX_FREE_RETRIES:
            self._actions.note("retry", task, f"{fault.message}, though within its reservation, and runs again")
        return failure.free_retries <= _MAX_FREE_RETRIES

    def items(self, node: int, report: Items) -> None:
        _, number, slot, start, end, results, left, usage, observed = report
        if (attempt := self._open.get(number)) is None:
            return
        chunk, place = attempt.task, Place(end, start, self._names[node], slot, None, *usage)
        mapping, run = chunk.payload
        done = len(results)
        kept = len(results) + (left or 0)
        is_running = chunk.state == RUNNING  # unless another copy was first
        traces = self._results.files.of_items(chunk, place, observed, run.first, results) if is_running else {}
        if is_running and results:
            if self._mailboxes.has_heard(chunk.id):
                for index, result in enumerate(results, run.first):
                    if not isinstance(result, Fault):
                        self._mailboxes.sender_succeeded(chunk.id, number, f"{mapping.name}[{index}]")
            self._maps.finish(mapping, run.part(0, done), results, place, traces=traces)
            self._count_completed(place)
        elif left is None and attempt.place is not None:
            self._interrupted(chunk, place if self.is_stopping else replace(place, start=0))
        if results:
            attempt.place = None
        if left is None:
            self._close(number)
        if chunk.state != RUNNING or (chunk.attempts not in ((), (number,)) and not results):
            return
        chunk.payload = mapping, run.part(done, kept)
        self._maps.requeue(mapping, run.part(kept, len(run.items)))
        if kept == done:
            chunk.move(DONE)
            for other in chunk.attempts:
                if other != number:
                    self._tell(other, ("kill", other))

    def back(self, node: int, numbers: list[int], answers_recall: bool) -> None:
        if answers_recall:
            self._ready_queue.recall_answered(node)
        for number in reversed(numbers):
            if number in self._open and self._open[number].launch is None:
                self._put_back(self._close(number).task)

    def _put_back(self, task: Task) -> None:
        if task.state != RUNNING or task.attempts or self._answer_withdrawal(task, True):
            return
        if task.is_chunk and not (task.failure and task.failure.crashes):
            task.move(CANCELLED)
            self._maps.requeue(*task.payload)
        else:
            self._results.enqueue(task, again=True)

    def withdraw(self, task: Task, sink: Any) -> None:
        """Cancel a task unless it has started. Its agent may have to be asked."""
        attempt = self._open[task.attempts[0]] if task.attempts else None
        if attempt is not None and attempt.place is None and attempt.launch is None:
            self._withdrawing.add(task)
            self._tell(task.attempts[0], ("withdraw", task.attempts[0]))
            return
        possible = task.state in UNSTARTED and task not in self._files.verifying
        self._actions.for_futures.append(("withdrawn", sink, possible))
        if possible:
            self._files.procedures.call_off(task)
            self._results.cancel(task)

    def _answer_withdrawal(self, task: Task, withdrawn: bool) -> bool:
        if task not in self._withdrawing:
            return False
        self._withdrawing.remove(task)
        self._actions.for_futures.append(("withdrawn", task.sink, withdrawn))
        if withdrawn:
            self._results.cancel(task)
        return True

    def withdraw_cancelled_chunks(self) -> None:
        for number, attempt in self._open.items():
            if attempt.task.is_chunk and attempt.task.payload[0].cancelled:
                self._tell(number, ("withdraw", number))

    def verdict(self, number: int, verdict: Verdict, reason: str) -> None:
        if (attempt := self._open.get(number)) is not None:
            if (watch := attempt.task.spec.watch) is not None:
                self._actions.for_console.append(("verdict", watch, verdict, reason))
            if verdict != attempt.verdict:
                attempt.verdict = verdict
                self._actions.note("verdict", attempt.task, f"{verdict}: {reason}", verdict=verdict)

    def pass_on_pauses(self) -> None:
        for watch, (paused, numbers) in list(self._watched.items()):
            if not numbers:
                del self._watched[watch]
            elif watch.paused != paused:
                self._watched[watch] = not paused, numbers
                for number in numbers:
                    self._tell(number, ("pause", number, not paused))

    def drop_node(self, node: int) -> None:
        """Close the attempts of a lost agent. Its tasks may still be running, and wait for ``release_tasks_of``."""
        self._ready_queue.drop(node)
        lost = []
        for number in [number for number, each in self._open.items() for claim in each.claims if claim.node == node]:
            if number in self.launching:  # its other nodes stay reserved until the launch has gone
                launch = self._open[number].launch
                assert launch is not None
                launch.lost_node = node
                self._tell(number, ("kill", number))
            else:
                lost.append(self._close(number))
        self._requeue([attempt for attempt in lost if attempt.task.spec.kind == ACTOR], are_suspects=False)
        self._fenced[node] = [attempt for attempt in lost if attempt.task.spec.kind != ACTOR]

    def release_tasks_of(self, node: int) -> None:
        """Put a lost agent's tasks back in line, since they can no longer be running."""
        self._requeue(self._fenced.pop(node, []), are_suspects=True)

    def lose_all(self) -> None:
        """Close every attempt, since the farm has ended."""
        lost = [self._close(number) for number in list(self._open)]
        lost += [attempt for attempts in self._fenced.values() for attempt in attempts]
        self._fenced.clear()
        self._requeue(lost, are_suspects=False)

    def _requeue(self, lost: list[Attempt], are_suspects: bool) -> None:
        """Put lost tasks back. One that is present at several crashes runs alone, and fails if it crashes again."""
        now = self._actions.now
        suspects = {attempt for attempt in lost if are_suspects and attempt.task.state == RUNNING}
        for attempt in reversed(lost):
            task = attempt.task
            place = replace(attempt.place or Place(now), end=now)
            if task.spec.kind == ACTOR:
                self._mailboxes.ended(task.name, Fault("crash", "was lost with its agent"))
                continue
            crashes = task.failure_state().crashes = task.failure_state().crashes + (attempt in suspects)
            guilty = attempt in suspects and crashes > (2 if len(suspects) == 1 else 3)
            if guilty and task.state == RUNNING and not task.attempts:
                self._answer_withdrawal(task, False)
                self._give_up(task, place, Fault("crash", f"took its node or agent down {crashes} times"))
                continue
            if attempt.place is not None:
                self._interrupted(task, place if task.state != DONE else replace(place, start=0))
            self._put_back(task)

    def _give_up(self, task: Task, place: Place, fault: Fault) -> None:
        self.completed += 1
        if task.spec.kind == ACTOR:
            self._mailboxes.ended(task.name, fault)
        elif not task.is_chunk:
            self._results.fail(task, fault, place)
        else:
            task.move(FAILED)
            mapping, run = task.payload
            if run is None:
                self._maps.fail_unsent(mapping, fault)
            elif len(run.items) == 1:
                self._maps.finish(mapping, run, [fault], place, may_retry=False)
            else:
                self._maps.suspect(task)

    def fail_unschedulable(self) -> None:
        fault = Fault("refused", "no longer fits: nodes were lost or have fewer GPUs, or actors hold the CPUs it needs")
        for task in self._ready_queue.take_unschedulable():
            if task.state == READY:
                self._give_up(task, Place(self._actions.now), fault)

    def speculate(self, most_copies: int) -> None:
        """Give idle slots a copy of the tasks that have run the longest, on another node if one has room."""
        idle, nodes = self._ready_queue.idle_nodes(), self._ready_queue.nodes
        oldest = self._actions.now - max(_YOUNGEST_STRAGGLER, 2 * self._mean if self.completed else 0)
        candidates = [
            (attempt.place.start, number)
            for number, attempt in (self._open.items() if idle else ())
            if attempt.place and attempt.place.start < oldest and _repeatable(attempt.task)
            if attempt.task.attempts[-1] == number and attempt.task.failure_state().copies < most_copies
        ]
        for _, number in sorted(candidates)[: len(idle)]:
            task, own_node = self._open[number].task, self._open[number].claims[0].node
            shape = task.spec.shape
            assert shape is not None
            roomy = [node for node in idle if nodes[node].has_room_for(shape)]
            if roomy:
                idle.remove(node := max(roomy, key=lambda node: node != own_node))
                task.failure_state().copies += 1
                self._ready_queue.push(task, shape._replace(node=node))


def _launches(task: Task) -> int:
    return task.spec.shape.launches if task.spec.shape else 0


def _repeatable(task: Task) -> bool:
    single = task.spec.kind in (CALL, SHELL) or (task.is_chunk and len(task.payload[1].items) == 1)
    return single and task.state == RUNNING and not task.spec.options.outputs
