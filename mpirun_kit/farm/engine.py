"""Runs a coordinator on a thread of the caller's process, and keeps its agents alive."""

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
from mpirun_kit.farm.fleet import Fleet, reachable
from mpirun_kit.farm.launches import Launches
from mpirun_kit.farm.ledger import Listener
from mpirun_kit.farm.loop import Loop
from mpirun_kit.farm.node import environment
from mpirun_kit.farm.node.agent import Agent
from mpirun_kit.farm.post import Post
from mpirun_kit.farm.protocol import Fault, Settings
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.journal import Journal
from mpirun_kit.farm.task import Task
from mpirun_kit.farm.territory import Territory
from mpirun_kit.launch.registry import registry
from mpirun_kit.process import tree
from mpirun_kit.units import counted, seconds

TICK = 0.2
MAX_FRUITLESS_STARTS = 8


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
        self._territory, self._python, self._node_env = territory, python, node_env
        environ = territory.machine.environ
        self._silence = seconds(environ.get("MPIRUN_KIT_SILENCE") or 30, "MPIRUN_KIT_SILENCE")
        self._stop_at = deadline.stated_end(environ) and deadline.stop_time("", environ)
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
        self._nodes = list(range(len(territory.slots)))
        self._fleet: Fleet | None = None
        self._here: Agent | None = None
        self._quiet: dict[int, float] = {}  # for each agent that has yet to say goodbye, seconds since it was heard
        self._waited = 0.0
        self._up = self._closing = self._parting = self._dropped = False
        self._recovery: threading.Thread | None = None
        self._starts, self._progress = 0, -1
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
        self.post(lambda: self._halt(error))

    def _halt(self, error: BaseException, first: int = signal.SIGTERM) -> None:
        if self.coordinator.halted:
            return
        self.coordinator.halted = self._parting = True
        if not self.coordinator.idle or not isinstance(error, FarmStopped) or not self._closing:
            self.error = error
            self.ledger.note("stopped", None, str(error))
        self._leave_by = time.monotonic() + tree.GRACE * (1 + (first == signal.SIGINT)) + 3
        for node in (*self._quiet, *([HERE] if self._here else [])):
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
            self._halt(FarmStopped("stopped at the first failure"), coordinator.policy.fail_fast)
        self._tend_fleet()
        coordinator.dispatch()
        if self._closing and not self._parting and coordinator.idle and coordinator.directory.wind_down():
            self._parting = True
            for node in self._quiet:
                coordinator.outbox[node].append(("finish",))
        self._send()
        self._commit()
        waiting = self._quiet or (self._here is not None and self._here.busy)
        return not self._parting or (bool(waiting) and time.monotonic() < self._leave_by)

    def _send(self) -> None:
        outbox = self.coordinator.outbox
        while outbox:
            node, messages = outbox.popitem()
            if node == HERE:
                self._launcher().receive(messages)
            elif self._fleet is not None and node in self._quiet:
                self._fleet.send(node, messages)
            if self._here is not None:
                self._here.flush()
        if self._here is not None:
            self._here.flush()
        if self._fleet is not None:
            self._fleet.flush()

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

    def _tend_fleet(self) -> None:
        if self._fleet is not None and (why := self._fleet.gone):
            self._lose_fleet(why)
        elif (
            self._fleet is None and self._recovery is None and not self._parting and self.coordinator.scheduler.waiting
        ):
            if self._here is not None and self._here.busy:
                return
            self._starts = 1 if self.coordinator.completed != self._progress else self._starts + 1
            if self._progress < 0 and not self._stop_at:
                threading.Thread(target=self._learn_deadline, daemon=True).start()
            self._progress, self._waited, self._up, self._dropped = self.coordinator.completed, 0.0, False, False
            self._fleet = Fleet(self.loop, self._territory, self._nodes, self._on_frame)
            self._fleet.start(keep_stdin=self._node_env is not None)

    def _learn_deadline(self) -> None:
        self._stop_at = deadline.stop_time(self._territory.machine.job.scheduler, self._territory.machine.environ)

    def _on_frame(self, node: int, payload: bytes) -> None:
        if node == wire.WORLD:
            self._greet(wire.decode(payload)[0][1])
        elif node in self._quiet:
            self._quiet[node] = 0.0
            messages = wire.decode(payload)
            if any(message[0] in _OURS for message in messages):
                messages = [message for message in messages if not self._handle(node, message)]
            self.coordinator.receive(node, messages)

    def _handle(self, node: int, message: wire.Message) -> bool:
        host = self.coordinator.names[node]
        if message[0] == "bye":
            del self._quiet[node]
        elif message[0] == "signalled":
            self._halt(FarmStopped(f"was stopped by {signal.Signals(message[1]).name}"))
        elif message[0] == "teardown":
            self.late_errors.append(_hook_error("teardown", host, message[1]))
        elif message[0] == "fatal":
            self._halt(_hook_error("setup", host, message[1]))
        return message[0] in _OURS

    def _greet(self, names: list[str]) -> None:
        assert self._fleet is not None
        self._fleet.verify(names)
        if self._parting:
            return
        territory, site, self._up = self._territory, self._territory.machine.site, True
        own = {} if territory.way == "joined" else environment.callers_settings(territory.machine.environ)
        for node in self._nodes:
            env = {**own, **site.env, **(self._node_env(node) if self._node_env else {})}
            capacity = (
                1 << 30
                if territory.way == "joined"
                else max(territory.allocation.hosts[node].cpus, territory.slots[node])
            )
            sizes = territory.slots[node], capacity, territory.gpus[node], site.gpu_variable
            settings = Settings(
                *sizes, tuple(env.items()), site.stack_bytes, self._node_env is not None, self._samplers
            )
            self._fleet.send(node, [("setup", settings)])
        if self._python:
            self._fleet.send(wire.WORLD, [("python", *self._python)])
        self._quiet = dict.fromkeys(self._nodes, 0.0)
        hosts = {node: territory.allocation.hosts[node].name for node in self._nodes}
        self.coordinator.nodes_up(hosts, {node: (territory.slots[node], territory.gpus[node]) for node in self._nodes})

    def _tick(self) -> None:
        self.loop.later(TICK, self._tick)
        coordinator = self.coordinator
        self.ledger.listener.tick(self.ledger)
        if self._stop_at and time.time() >= self._stop_at:
            self._halt(FarmStopped("stopped shortly before the allocation ends"))
        # Time is counted in ticks, so that a pause of this process is not taken for the nodes' silence.
        self._waited += TICK
        self._quiet = {node: quiet + TICK for node, quiet in self._quiet.items()}
        if self._fleet is not None and not self._up and self._waited > 10 * self._silence:
            self._lose_fleet(f"they did not report within {10 * self._silence:.0f} s")
        elif silent := [node for node, quiet in self._quiet.items() if quiet > self._silence]:
            self._drop(silent)
        if self._up and not self._parting:
            recovery.fail_misfits(coordinator)
            recovery.pass_on_pauses(coordinator)
            if coordinator.policy.speculate:
                recovery.speculate(coordinator, time.time())

    def _drop(self, silent: list[int]) -> None:
        assert self._fleet is not None
        relay, why = self._fleet.nodes[0], f"has not answered for {self._silence:.0f} s"
        relay_silent = self._quiet.get(relay, 0) > self._silence - 2 or len(silent) == len(self._quiet)
        for node in [relay] * (len(self._nodes) > 1) if relay_silent else silent:
            self._nodes.remove(node)
            self._quiet.pop(node, None)
            self._dropped = True
            self.ledger.note("node_lost", None, f"{self.coordinator.names[node]} {why}, and is dropped")
            recovery.lose_node(self.coordinator, node)
        if relay_silent:  # nobody can be heard without it
            self._lose_fleet(f"the first of them {why}")

    def _lose_fleet(self, why: str) -> None:
        fleet, self._fleet, was_up = self._fleet, None, self._up
        assert fleet is not None
        fleet.hang_up()
        self._quiet, self._up = {}, False
        if self._here is not None:
            self._here.receive([("kill", number) for number in self.coordinator.attempts])
        if self._world is not None and not self._parting:
            self._halt(FarmStopped(f"lost its agents ({why}), and under a launcher it cannot start new ones"))

        def survey() -> None:
            fleet.wait(0)
            time.sleep(0.3)  # if the whole job is being ended, this process is about to hear of it
            left = self._nodes if self._parting else reachable(self._territory, self._nodes)
            self.post(lambda: self._recover(why, was_up, left))

        self.coordinator.scheduler.suspend()
        self._recovery = threading.Thread(target=survey, daemon=True)
        self._recovery.start()

    def _recover(self, why: str, was_up: bool, left: list[int]) -> None:
        self._recovery = None
        if self._parting:
            return
        dead = set(self._nodes) - set(left)
        for node in sorted(dead):
            self.ledger.note("node_lost", None, f"{self._territory.allocation.hosts[node].name} is lost")
        recovery.lose_all(self.coordinator, dead if dead or not self._dropped else None)
        if not self.had_agents and (not left or not dead):
            raise FarmError(f"The farm's agents could not be started: {why}\n'mpirun-kit check' may show the cause.")
        self._nodes = left
        if not left or self._starts >= (MAX_FRUITLESS_STARTS if was_up else 3):
            self._halt(
                FarmStopped(f"lost its agents and {'cannot keep new ones' if left else 'has no node left'}: {why}")
            )
        else:
            self.ledger.note("relaunch", None, f"lost its agents, and starts new ones on {counted(len(left), 'node')}")

    def _close(self) -> None:
        error = self.error or FarmError("The farm has been shut down.")
        self.coordinator.halted = self._parting = True
        if self._fleet is not None:
            self._fleet.hang_up()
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
        if self._fleet is not None:
            self._fleet.wait(0 if self._quiet or self._dropped or not self._up else 5)
        if self._recovery is not None:
            self._recovery.join(tree.GRACE + 2)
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
        for mapping in self.coordinator.mappings:
            mapping.abandon(CancelledError() if mapping.cancelled and not self.error else error)
        if self.caller is not None:
            self.caller.close(f"the farm {self.error or 'has been shut down'}.")
        if self._world is not None:
            self._world.in_use = False


_OURS = frozenset({"bye", "signalled", "teardown", "fatal"})


def _hook_error(hook: str, host: str, fault: Fault) -> FarmError:
    if fault.kind != "error":
        return FarmError(f"The farm cannot run tasks on {host}: {fault.message}\n{fault.tail}".rstrip())
    error = FarmError(f"The farm's {hook} {fault.message} (on {host})\n{fault.detail.rstrip()}")
    error.__cause__ = packing.exception_for(hook, fault, host)
    return error
