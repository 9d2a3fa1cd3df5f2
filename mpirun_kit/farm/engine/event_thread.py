"""Runs a coordinator on a thread of the caller's process, and carries out what it wants done.

That thread waits only for events, and for the journal.
"""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Protocol

from mpirun_kit.errors import FarmError, FarmStopped, MpirunKitError
from mpirun_kit.farm.core.coordinator import Coordinator, FarmOutcome, P, Policy
from mpirun_kit.farm.core.nodes import Member
from mpirun_kit.farm.engine import under_launcher
from mpirun_kit.farm.engine.farm_nodes import FarmNodes, LedgerEntries, observing_of
from mpirun_kit.farm.engine.transports import LocalAgent, Transport, UnderLauncher
from mpirun_kit.farm.functions import pickles
from mpirun_kit.farm.observing.stamps import Contents, Places
from mpirun_kit.farm.resume.keys import Surroundings, Words
from mpirun_kit.farm.state.file_index import Disk
from mpirun_kit.farm.state.journal import DryJournal, Journal
from mpirun_kit.farm.state.past import set_aside
from mpirun_kit.farm.state.records import Data, Trace
from mpirun_kit.farm.tasks.actions import (
    HERE,
    Examine,
    ForConsole,
    ForFutures,
    HangUp,
    LoadInputs,
    Look,
    SetAside,
    Size,
    StartAgents,
)
from mpirun_kit.farm.tasks.tasks import InUse, OnDisk, Shape, Task, TaskSpec
from mpirun_kit.farm.wire import blobs
from mpirun_kit.farm.wire.loop import Loop
from mpirun_kit.farm.wire.messages import Fault, FromAgent, Inputs, Result, Settings, ToAgent, WorkerSettings
from mpirun_kit.farm.wire.serial_executor import SerialExecutor, Step
from mpirun_kit.launch.wall_clock import Deadline
from mpirun_kit.process import scratch
from mpirun_kit.units import seconds

if TYPE_CHECKING:
    from mpirun_kit.farm.engine.mpi_tasks import MpiTasks
    from mpirun_kit.farm.files.poller import FilePoller
    from mpirun_kit.farm.upgrade.step import Upgrade

Notify = Callable[[list[ForFutures], list[ForConsole]], object]


class BlockingRequests:
    """Does the coordinator's blocking requests on threads of their own.

    Each answer goes back to the coordinator by ``post``. Threads start when they are first needed.
    """

    def __init__(
        self,
        resources: FarmNodes,
        settings: Settings,
        coordinator: Coordinator,
        post: Callable[..., object],
        words: Callable[[], Words],
        upgrade: Upgrade | None,
    ) -> None:
        self._resources = resources
        self._journal = coordinator.actions.journal
        self._state = self._journal.folder if coordinator.actions.is_recorded else None
        self._settings = settings
        self._coordinator, self._post = coordinator, post
        self._words = words
        self._upgrade = upgrade
        assert settings.observing is not None
        self._places, self._contents = Places(*settings.observing.places), Contents()
        self._disk: Disk | None = None
        self._examining = SerialExecutor("fingerprints")
        self._planning = SerialExecutor("planning")
        self._loading = SerialExecutor("inputs")
        self._looks: FilePoller | None = None
        self._mpi_tasks: MpiTasks | None = None

    def run(self, request: Size | LoadInputs | Examine | SetAside | Look) -> None:
        if isinstance(request, Look):
            self._look(request)
        elif isinstance(request, Examine):
            self._examining.put(functools.partial(self._examine, request))
        elif isinstance(request, SetAside):
            self._examining.put(functools.partial(self._set_aside, request))
        elif isinstance(request, Size):
            self._planning.put(functools.partial(self._size, request))
        else:
            self._loading.put(functools.partial(self._load, request))

    def launch(self, messages: list[ToAgent]) -> None:
        """Pass on messages about MPI tasks."""
        if self._mpi_tasks is None:
            from mpirun_kit.farm.engine.mpi_tasks import MpiTasks

            self._mpi_tasks = MpiTasks(self._resources, self._state, self._settings, self._report)
        self._mpi_tasks.receive(messages)

    def _report(self, message: FromAgent) -> None:
        self._post(self._coordinator.receive, HERE, [message])

    def _look(self, look: Look) -> None:
        if self._looks is None:
            from mpirun_kit.farm.files.poller import FilePoller

            answer = functools.partial(self._post, self._coordinator.files.procedures.answer)
            self._looks = FilePoller(answer, self._state)
        self._looks.ask(look)

    def _examine(self, request: Examine) -> None:
        try:
            words, past = self._words(), self._journal.past
            if request.is_anew or self._disk is None:
                self._disk = Disk(past.files, self._places, self._contents)
                words.look_anew()
            self._disk.look(request.traces)
            for task, _ in request.commands:
                task.basis = words.basis(task)
            if self._upgrade is not None:
                self._upgrade.commands(request.commands, words)
            self._post(self._coordinator.results.examined, list(map(self._try, request.values)), self._disk)
        except Exception as error:
            self._post(self._coordinator.stop, FarmError(f"The farm cannot examine its tasks' files: {error!r}"))

    def _set_aside(self, request: SetAside) -> None:
        self._post(self._coordinator.results.were_set_aside, request.task, list(set_aside(request.files, self._places)))

    def _try(self, value: Data) -> str:
        try:
            return pickles.why_unreadable(self._journal.fetch(value))
        except ValueError as error:
            return str(error)

    def _size(self, request: Size) -> None:
        from mpirun_kit.farm.engine.mpi_tasks import shape_of

        shape: Shape | Fault
        try:
            shape = shape_of(request.task.payload, request.task.spec.options, self._resources)
        except MpirunKitError as error:
            shape = pickles.fault_of(error)._replace(message=f"was refused: {error}")
        except BaseException as error:
            shape = pickles.fault_of(error, "could not be planned")
        self._post(self._coordinator.files.procedures.answer, request.ticket, shape)

    def _load(self, request: LoadInputs) -> None:
        inputs: Inputs | Fault
        try:
            inputs = [(name, self._for_worker(value)) for name, value in request.inputs]
        except BaseException as error:
            inputs = pickles.fault_of(error, "has another task's result as an argument, which cannot be unpickled")
        self._post(self._coordinator.results.inputs_loaded, request.task, inputs)

    def _for_worker(self, value: Result | OnDisk) -> Result:
        """Load a result. Its class must become that of this run's script, which is the one that the function knows."""
        if isinstance(value, OnDisk):
            value = self._journal.fetch(value.data)
        if isinstance(value, Fault) or not pickles.names_script_class(value):
            return value
        return pickles.pack_argument(blobs.loads(value))

    def close(self) -> None:
        for helper in (self._planning, self._loading, self._examining, self._looks, self._mpi_tasks):
            if helper is not None:
                helper.close()


class Driver:
    """Takes a coordinator's actions to the transport, the journal, the listener and the helpers."""

    def __init__(
        self, coordinator: Coordinator, transport: Transport, helpers: BlockingRequests, notify: Notify
    ) -> None:
        self._coordinator, self._journal = coordinator, coordinator.actions.journal
        self._transport, self._helpers, self._notify = transport, helpers, notify

    def act(self) -> float:
        """Carry out what the coordinator wants done, and return the transport's pause.

        Agents get their work first, unless it makes a stored result void.
        Nobody hears of a result before it is written.
        """
        actions = self._coordinator.advance()
        if actions.writes_first:
            actions.writes_first = False
            self._journal.flush()
        for node, messages in actions.messages.items():
            if node == HERE:
                self._helpers.launch(messages)
            else:
                self._transport.send(node, messages)
        actions.messages.clear()
        pause = self._transport.flush()
        self._journal.flush()
        self.announce()
        requests, actions.requests = actions.requests, []
        for request in requests:
            if isinstance(request, StartAgents):
                self._transport.start(request.nodes)
            elif isinstance(request, HangUp):
                self._transport.hang_up(request.node)
            else:
                self._helpers.run(request)
        return pause

    def announce(self) -> None:
        for_futures, for_console = self._coordinator.take_notifications()
        if for_futures or for_console:
            self._notify(for_futures, for_console)


TICK = 0.2
_ANSWER_WITHIN = 2.0
_BATCH = 4096  # tasks that are added between two turns
Entry = tuple[Task, Sequence[Task]]  # a task, and those that it comes after


class Listener(Protocol):
    """Whoever hears the notifications. Only ``wait`` may wait."""

    @property
    def unread(self) -> int:
        """Bytes of output."""

    def attach(self, wake: Callable[[], object]) -> None:
        """``wake`` is to be called when ``unread`` has fallen."""

    def notify(self, for_futures: list[ForFutures], for_console: list[ForConsole]) -> None: ...
    def close(self, error: BaseException | None) -> None: ...

    def wait(self, impatient: Callable[[], bool]) -> None:
        """After ``close``: until all is delivered or, once ``impatient``, for a moment more."""


class Engine:
    """The thread that runs a coordinator. Any other may call its methods, which only post.

    ``closed`` is set when ``outcome`` is there, and ``ended`` when the listener has heard all.
    """

    outcome: FarmOutcome

    def __init__(
        self,
        resources: FarmNodes,
        members: list[Member],
        state: str | os.PathLike[str] | None,
        listener: Listener,
        policy: Policy,
        python: WorkerSettings | None = None,
    ) -> None:
        _fill_standard_streams()
        machine = resources.machine
        lag = seconds(machine.environ.get("MPIRUN_KIT_FILE_LAG") or policy.file_lag, "MPIRUN_KIT_FILE_LAG")
        scheduler = None if machine.job.local else machine.scheduler
        self._deadline = Deadline(scheduler, machine.environ, members[0].settings.grace)
        observing = observing_of(resources, members[0].settings.token, state)
        members = [each._replace(settings=each.settings._replace(observing=observing)) for each in members]
        settings = members[0].settings
        self._resources, self._listener = resources, listener
        self._places, self._contents = Places(*observing.places), Contents()
        self.surroundings = functools.cache(self._surroundings)
        words = functools.cache(lambda: Words(self.surroundings(), settings.line_prefix))
        self._has_workers = python is not None
        self._transport = transport = _transport_for(resources, settings)
        journal = DryJournal(state) if policy.dry_run else None if state is None else Journal(state)
        self.upgrade = None
        if journal is not None and journal.past.needs_upgrade:
            from mpirun_kit.farm.upgrade.step import Upgrade

            self.upgrade = Upgrade(journal.past, journal.folder)
        self._loop = Loop()
        if not policy.dry_run:
            scratch.clear_dead(os.path.abspath(machine.environ.get("MPIRUN_KIT_SCRATCH") or "."))
        policy = policy._replace(file_lag=lag)
        self.coordinator = coordinator = Coordinator(members, journal, policy, python, self._places, words)
        self._journal = coordinator.actions.journal
        self.past, self.fetch = self._journal.past, self._journal.fetch  # which any thread may use
        self._requests = BlockingRequests(resources, settings, coordinator, self._tell, words, self.upgrade)
        self._driver = Driver(coordinator, transport, self._requests, listener.notify)
        self._late = threading.RLock()
        self._stop_asked = False
        self.closed = threading.Event()
        self.ended = threading.Event()
        transport.attach(self._loop, coordinator)
        listener.attach(lambda: self._loop.post(lambda: None))
        self.sharing = (
            LedgerEntries(resources, self._in_use, lambda withheld: self._tell(coordinator.withhold, withheld))
            if resources.divides_nodes
            else None
        )
        threading.Thread(target=self._main, name="mpirun_kit farm", daemon=True).start()

    @property
    def error(self) -> BaseException | None:
        """What has stopped the farm, if anything has."""
        return self.coordinator.error

    def _surroundings(self) -> Surroundings:
        """The variables and places by which stored results are judged."""
        own = self._resources.environ
        environ = {**own, **self._resources.machine.site.variables(own, pinned=False)}
        return Surroundings(environ, self._places, self._journal.folder)

    def judge_items(self, spec: TaskSpec) -> tuple[Disk, Callable[[Trace], str]]:
        """Give a function that says why a map's stored item is stale. It looks at files on the thread that asks."""
        disk, judge = Disk(self.past.files, self._places, self._contents), self.coordinator.judge
        task = Task(spec, None, "", "")

        def objection(trace: Trace) -> str:
            disk.look([trace])
            return judge.objection(task, trace, disk)

        return disk, objection

    def _post(self, step: Step) -> None:
        self._loop.post(step)
        if self.closed.is_set():
            self._answer_late()

    def _answer_late(self) -> None:
        """Answer what was posted. A closed coordinator only says that it is closed, so any thread may ask it."""
        with self._late:
            self._loop.drain()
            self._driver.announce()

    def post(self, call: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        """Have a method of the coordinator called on its own thread."""
        self._post(partial(self.coordinator.handle, call, *args, **kwargs))

    def add_all(self, entries: Iterable[Entry]) -> None:
        """Add tasks. They are read on the engine's thread, so that a million never stand in a list."""
        self._post(partial(self._add_all, entries))

    def _tell(self, call: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        """Post a call that needs no answer from a farm that has closed. This takes no lock."""
        self._loop.post(partial(self.coordinator.handle, call, *args, **kwargs))

    def _in_use(self) -> dict[int, InUse] | None:
        """Ask what the tasks hold, and wait. The answer comes at once unless the journal's disk has stalled."""
        answer: queue.SimpleQueue[dict[int, InUse]] = queue.SimpleQueue()
        self._post(lambda: answer.put(self.coordinator.in_use()))
        try:
            return answer.get(timeout=_ANSWER_WITHIN)
        except queue.Empty:
            return None

    def stop(self, error: BaseException, is_from_outside: bool = False) -> None:
        """End now. Safe in a signal handler."""
        self._stop_asked = True
        self._tell(self.coordinator.stop, error, is_graceful=is_from_outside, is_from_outside=is_from_outside)

    def pass_on(self, number: int, _: object = None) -> None:
        """Send a signal on to the tasks. It serves as a handler."""
        self._tell(self.coordinator.pass_on, number)

    # The engine's thread.

    def _add_all(self, entries: Iterable[Entry]) -> None:
        handle = self.coordinator.handle
        for count, (task, after) in enumerate(entries, 1):
            handle(self.coordinator.add, task, after)
            if not count % _BATCH and not self.closed.is_set():
                self._driver.act()

    def _main(self) -> None:
        error = None
        try:
            self._deadline.start(lambda stop_at: self._tell(self.coordinator.set_stop_time, stop_at))
            if self._has_workers:  # for their first tasks' time_left
                self._deadline.wait_for_first_answer()
            self._run()
        except BaseException as failure:
            error = failure
        try:
            self._close(error)
            self._listener.wait(lambda: self._stop_asked or self._deadline.passed or self.error is not None)
        finally:
            self.ended.set()

    def _run(self) -> None:
        coordinator, loop = self.coordinator, self._loop
        loop.on_wake = lambda: coordinator.handle(self.coordinator.actions.set_time, time.time())
        loop.later(TICK, self._tick)
        while not coordinator.over:
            loop.step(TICK)
            coordinator.handle(self.coordinator.set_unread_output, self._listener.unread)
            if pause := self._driver.act():
                time.sleep(pause)

    def _tick(self) -> None:
        self._loop.later(TICK, self._tick)
        if self._deadline.is_due(TICK):
            error = FarmStopped("stopped shortly before the allocation ends")
            self.coordinator.handle(self.coordinator.stop, error, is_graceful=True)
        self.coordinator.handle(self.coordinator.tick, TICK)
        self._journal.write_ranges()

    def _close(self, error: BaseException | None) -> None:
        coordinator = self.coordinator
        failures: list[BaseException] = []

        def attempt(step: Step) -> None:
            try:
                step()
            except BaseException as failure:  # the other steps are still owed
                failures.append(failure)

        attempt(lambda: coordinator.handle(self.coordinator.shut_down, error))
        attempt(self._deadline.close)
        attempt(self._journal.flush)
        attempt(self._requests.close)
        attempt(lambda: self._transport.close(coordinator.parted_agents))
        attempt(self._journal.close)
        attempt(self._loop.close)
        outcome = coordinator.outcome()
        self.outcome = outcome._replace(error=outcome.error or next(iter(failures), None))
        self.closed.set()
        attempt(self._answer_late)
        if self.sharing is not None:
            attempt(self.sharing.close)
        if self._resources.claim is not None:
            self._resources.claim.release()
        self._listener.close(self.outcome.error)


def _transport_for(resources: FarmNodes, settings: Settings) -> Transport:
    if resources.is_launched:
        from mpirun_kit.farm.engine.launched_agents import LaunchedAgents

        return LaunchedAgents(resources, settings)
    world = under_launcher.join()
    return UnderLauncher(resources, settings, world) if world else LocalAgent(resources, settings)


def _fill_standard_streams() -> None:
    """Open those that are closed, or the journal would get such a number, and tasks' output would go into it."""
    with contextlib.suppress(OSError):
        while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(null, True)
        os.close(null)
