"""Runs a coordinator on a thread of the caller's process."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError

from mpirun_kit.errors import FarmError, FarmStopped, MpirunKitError
from mpirun_kit.farm import deadline, joined, packing, recovery, wire
from mpirun_kit.farm.coordinator import HERE, Coordinator, Policy
from mpirun_kit.farm.launches import Launches
from mpirun_kit.farm.ledger import Listener
from mpirun_kit.farm.loop import Loop
from mpirun_kit.farm.node.agent import Agent
from mpirun_kit.farm.post import Post
from mpirun_kit.farm.protocol import Settings
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.journal import Journal
from mpirun_kit.farm.task import Task
from mpirun_kit.farm.territory import Territory
from mpirun_kit.farm.upkeep import Upkeep
from mpirun_kit.launch.registry import registry
from mpirun_kit.process import tree
from mpirun_kit.units import seconds

TICK = 0.2


class Engine:
    """Other threads act only through ``post``, ``finish`` and ``stop``. Agents start with the first task that must run.

    When it has ended, ``error`` is what stopped it early, if anything, and ``late_errors`` are failures of teardown.
    """

    def __init__(
        self,
        territory: Territory,
        state: str | os.PathLike[str] | None,
        listener: Listener,
        policy: Policy,
        python: tuple[object, ...] = (),
        node_env: Callable[[int], dict[str, str]] | None = None,
    ) -> None:
        self._territory = territory
        environ = territory.machine.environ
        self._silence = seconds(environ.get("MPIRUN_KIT_SILENCE") or 30, "MPIRUN_KIT_SILENCE")
        self._stop_at = deadline.stop_time(deadline.stated_end(environ))
        self._samplers = pickle.dumps([]) if node_env else packing.pack_argument(registry().samplers())
        self._world = joined.join()
        if self._world is not None and self._world.in_use:
            raise FarmError("Under a launcher only one farm can be open at a time. Close the other first.")
        self._journal = None if state is None else Journal(state)
        if self._world is not None:
            self._world.in_use = True
        self.loop, self.launches = Loop(), Launches(territory)
        self.caller: Post | None = None
        callbacks = self.launches.kind_of, self.launches.command, self._to_caller
        self.coordinator = Coordinator(self._journal, listener, policy, *callbacks)
        self.ledger, self.post = self.coordinator.ledger, self.loop.post
        self.error: BaseException | None = None
        self.late_errors: list[BaseException] = []
        self.unreadable: list[tuple[Task, BaseException]] = []  # results that could not be unpickled
        self.closed = False
        self.ended = threading.Event()
        self.thread = threading.Thread(target=self._main, name="mpirun_kit farm", daemon=True)
        self._agents = Upkeep(self, territory, self._samplers, python, node_env)
        self._here: Agent | None = None
        self._closing = self.parting = False
        self._leave_by = float("inf")
        self._initial: Iterable[Task] = ()

    def _to_caller(self, message: wire.Message) -> None:
        if self.caller is not None:
            self.caller.receive(message)

    @property
    def had_agents(self) -> bool:
        return bool(self.coordinator.names)

    def load(self, tasks: Iterable[Task]) -> None:
        """Start the thread with these tasks."""
        self._initial = tasks
        self.thread.start()

    def finish(self) -> None:
        """End once all work has."""
        self.post(lambda: setattr(self, "_closing", True))

    def stop(self, error: BaseException) -> None:
        """End now. Safe in a signal handler."""
        self.post(lambda: self.halt(error))

    def halt(self, error: BaseException, first: int = signal.SIGTERM) -> None:
        if self.coordinator.halted:
            return
        self.coordinator.halted = self.parting = True
        if not self.coordinator.idle or not isinstance(error, FarmStopped) or not self._closing:
            self.error = error
            self.ledger.note("stopped", None, str(error))
        self._leave_by = time.monotonic() + tree.GRACE * (1 + (first == signal.SIGINT)) + 3
        for node in (*self._agents.quiet, *([HERE] if self._here else [])):
            self.coordinator.outbox[node].append(("abort", first))

    def _enter(self, tasks: Iterable[Task]) -> None:
        for count, task in enumerate(tasks):
            self.ledger.add(task)
            if count % 4096 == 4095:
                self._commit()

    def _main(self) -> None:
        try:
            self._enter(self._initial)
            self.loop.later(TICK, self._tick)
            while self._step():
                if pause := self._agents.pause:
                    time.sleep(pause)
                self.loop.step(TICK)
        except BaseException as error:
            self.error = error
        finally:
            try:
                self._close()
            finally:
                self.ended.set()

    def _step(self) -> bool:
        """Act on what has changed. Return whether to go on."""
        coordinator = self.coordinator
        if coordinator.failed_fast:
            self.halt(FarmStopped("stopped at the first failure"), coordinator.policy.fail_fast)
        launching = self._here is not None and self._here.busy
        if self._agents.tend(not self.parting and not launching) and not self._stop_at and not self.had_agents:
            threading.Thread(target=self._learn_deadline, daemon=True).start()
        coordinator.dispatch()
        if self._closing and not self.parting and coordinator.idle and coordinator.directory.wind_down():
            self.parting = True
            for node in self._agents.quiet:
                coordinator.outbox[node].append(("finish",))
        self._send()
        self._commit()
        waiting = self._agents.quiet or (self._here is not None and self._here.busy)
        return not self.parting or (bool(waiting) and time.monotonic() < self._leave_by)

    def _send(self) -> None:
        outbox = self.coordinator.outbox
        while outbox:
            node, messages = outbox.popitem()
            if node == HERE:
                self._launcher().receive(messages)
            else:
                self._agents.send(node, messages)
            if self._here is not None:
                self._here.flush()
        if self._here is not None:
            self._here.flush()
        self._agents.flush()

    def _commit(self) -> None:
        if self._journal is not None:
            self._journal.flush()
        self._announce()

    def _announce(self) -> None:
        news, self.ledger.news = self.ledger.news, []
        for tell, subject in news:
            tell(subject)

    def _launcher(self) -> Agent:
        def heard(messages: list[wire.Message]) -> None:
            for message in messages:
                if message[0] == "ended":
                    self.launches.ended(message[1])
            self.coordinator.receive(HERE, [message for message in messages if message[0] not in ("bye", "back")])
            self.post(lambda: None)  # what that set off must not wait for the next tick

        if self._here is None:
            self._here = Agent(self.loop, heard, lambda: 0, as_caller=True)
            self._here.receive([("setup", Settings(0, 1 << 30, samplers=self._samplers))])
        return self._here

    def stop_launches(self) -> None:
        if self._here is not None:
            self._here.receive([("kill", number) for number in self.coordinator.attempts])

    def _learn_deadline(self) -> None:
        self._stop_at = deadline.stop_time(self._territory.machine.scheduler.end_time(self._territory.machine.environ))

    def _tick(self) -> None:
        self.loop.later(TICK, self._tick)
        coordinator = self.coordinator
        self.ledger.listener.tick(self.ledger)
        if self._stop_at and time.time() >= self._stop_at:
            self.halt(FarmStopped("stopped shortly before the allocation ends"))
        self._agents.tick(TICK, self._silence)
        if self._agents.up and not self.parting:
            recovery.fail_misfits(coordinator)
            recovery.pass_on_pauses(coordinator)
            if coordinator.policy.speculate:
                recovery.speculate(coordinator, time.time())

    def _close(self) -> None:
        error = self.error or FarmError("The farm has been shut down.")
        self.coordinator.halted = self.parting = True
        self._agents.hang_up()
        recovery.lose_all(self.coordinator, None)
        if self._journal is not None:
            try:
                self._journal.write(records.Close(time.time(), "stopped" if self.error else "finished"))
                self._journal.flush()
            except MpirunKitError as failure:
                self.error = error = self.error or failure
        if self._here is not None:
            self._here.close()
        self.launches.close()
        self._agents.wait()
        if self._journal is not None:
            self._journal.close()
        self.closed = True
        self.loop.close()
        with contextlib.suppress(MpirunKitError):
            self.loop.drain()
        self._announce()
        for task in self.ledger.open.values():
            if task.sink is not None:
                task.sink.abandoned(error)
            task.sink = task.links = task.payload = None
        for mapping in self.coordinator.mappings:
            mapping.abandon(CancelledError() if mapping.cancelled and not self.error else error)
        if self.caller is not None:
            self.caller.close(f"the farm {self.error or 'has been shut down'}.")
        if self._world is not None:
            self._world.in_use = False
