"""Keeps a farm's agents alive: starts them, notices their silence or death, and starts them again."""

from __future__ import annotations

import operator
import signal
import threading
import time
from collections.abc import Callable
from typing import Protocol

from mpirun_kit.errors import FarmError, FarmStopped
from mpirun_kit.farm import packing, recovery, wire
from mpirun_kit.farm.coordinator import Coordinator
from mpirun_kit.farm.fleet import Fleet, reachable
from mpirun_kit.farm.gate import SECRET
from mpirun_kit.farm.loop import Loop
from mpirun_kit.farm.protocol import Fault, Settings
from mpirun_kit.farm.territory import Territory
from mpirun_kit.launch.machine import nesting
from mpirun_kit.launch.registry import registry
from mpirun_kit.process import tree
from mpirun_kit.units import counted

MAX_FRUITLESS_STARTS = 8
_ABOUT_AGENTS = frozenset({"bye", "teardown", "fatal", "signalled"})
_KIND = operator.itemgetter(0)


class Owner(Protocol):
    loop: Loop
    coordinator: Coordinator
    parting: bool
    late_errors: list[BaseException]

    def halt(self, error: BaseException) -> None: ...
    def stop_launches(self) -> None: ...


class Upkeep:
    """``python`` is what workers need. ``node_env`` gives a node's variables, and lets commands inherit streams."""

    def __init__(
        self,
        owner: Owner,
        territory: Territory,
        samplers: bytes,
        python: tuple[object, ...],
        node_env: Callable[[int], dict[str, str]] | None,
    ) -> None:
        self._owner, self._coordinator, self._territory = owner, owner.coordinator, territory
        self._samplers, self._python, self._node_env = samplers, python, node_env
        self._nodes = list(range(len(territory.slots)))
        self._fleet: Fleet | None = None
        self.quiet: dict[int, float] = {}  # for each agent that has yet to say goodbye, seconds since it was heard
        self.up = self._dropped = False
        self._waited = 0.0
        self._survey: threading.Thread | None = None
        self._starts, self._progress = 0, -1

    def tend(self, may_start: bool) -> bool:
        """Notice that the agents have gone, or start them if tasks wait. Return whether they were started."""
        coordinator = self._coordinator
        if self._fleet is not None:
            if why := self._fleet.gone:
                self._lose(why)
            return False
        if not may_start or self._survey is not None or not coordinator.scheduler.waiting:
            return False
        self._starts = 1 if coordinator.completed != self._progress else self._starts + 1
        self._progress, self._waited, self.up, self._dropped = coordinator.completed, 0.0, False, False
        self._fleet = Fleet(self._owner.loop, self._territory, self._nodes, self._on_frame)
        self._fleet.start(keep_stdin=self._node_env is not None)
        return True

    def send(self, node: int, messages: list[wire.Message]) -> None:
        if self._fleet is not None and node in self.quiet:
            self._fleet.send(node, messages)

    @property
    def pause(self) -> float:
        return 0 if self._fleet is None else self._fleet.pause

    def flush(self) -> None:
        if self._fleet is not None:
            self._fleet.flush()

    def _on_frame(self, node: int, payload: bytes) -> None:
        if node == wire.WORLD:
            self._greet(wire.decode(payload)[0][1])
        elif node in self.quiet:
            self.quiet[node] = 0.0
            messages = wire.decode(payload)
            if not _ABOUT_AGENTS.isdisjoint(map(_KIND, messages)):
                messages = [message for message in messages if not self._handle(node, message)]
            self._coordinator.receive(node, messages)

    def _handle(self, node: int, message: wire.Message) -> bool:
        host = self._coordinator.names[node]
        if message[0] == "bye":
            del self.quiet[node]
        elif message[0] == "signalled":
            self._owner.halt(FarmStopped(f"was stopped by {signal.Signals(message[1]).name}"))
        elif message[0] == "teardown":
            self._owner.late_errors.append(_hook_error("teardown", host, message[1]))
        elif message[0] == "fatal":
            self._owner.halt(_hook_error("setup", host, message[1]))
        return message[0] in _ABOUT_AGENTS

    def _greet(self, names: list[str]) -> None:
        assert self._fleet is not None
        self._fleet.verify(names)
        if self._owner.parting:
            return
        territory, self.up = self._territory, True
        for node in self._nodes:
            self._fleet.send(node, [("setup", self._settings(node))])
        if self._python:
            self._fleet.send(wire.WORLD, [("python", *self._python)])
        self.quiet = dict.fromkeys(self._nodes, 0.0)
        hosts = {node: territory.allocation.hosts[node].name for node in self._nodes}
        self._coordinator.nodes_up(hosts, {node: territory.size_of(node) for node in self._nodes})

    def _settings(self, node: int) -> Settings:
        territory, machine = self._territory, self._territory.machine
        slots, site, joined = territory.slots[node], machine.site, territory.way == "joined"
        launchers, schedulers = registry().launchers(), registry().schedulers()
        of_launchers = tuple(
            prefix for each in launchers for prefix in (*each.own_variables, each.rank_variable) if prefix
        )
        of_jobs = tuple(prefix for each in schedulers for prefix in each.job_variables)
        # The MPI settings of a caller that is not itself a rank are the user's own, so tasks get them back.
        own = {k: v for k, v in machine.environ.items() if k.startswith(of_launchers) and not k.startswith(of_jobs)}
        env = {**({} if joined else own), **site.unpinned_env, nesting.TASK: "1"}
        return Settings(
            slots=slots,
            capacity=1 << 30 if joined else max(territory.allocation.hosts[node].cpus, slots),
            gpus=territory.gpus[node],
            gpu_variable=site.gpu_variable,
            env=tuple({**env, **(self._node_env(node) if self._node_env else {})}.items()),
            pinned_env=tuple(site.env.items() - site.unpinned_env.items()),
            stack=site.stack_bytes,
            inherit_streams=self._node_env is not None,
            samplers=self._samplers,
            hidden_variables=(*of_launchers, *of_jobs, nesting.DEPTH, nesting.RANKS, SECRET, "TOTAL_TASKS"),
            kept_variables=sum(
                [each.kept_variables for each in launchers] + [each.kept_variables for each in schedulers], ()
            ),
            in_job=not machine.job.local,
        )

    def tick(self, passed: float, silence: float) -> None:
        """Time is counted in ticks, so that a pause of this process is not taken for the nodes' silence."""
        self._waited += passed
        self.quiet = {node: quiet + passed for node, quiet in self.quiet.items()}
        if self._fleet is not None and not self.up and self._waited > 10 * silence:
            self._lose(f"they did not report within {10 * silence:.0f} s")
        elif silent := [node for node, quiet in self.quiet.items() if quiet > silence]:
            self._drop(silent, silence)

    def _drop(self, silent: list[int], silence: float) -> None:
        assert self._fleet is not None
        relay, why = self._fleet.nodes[0], f"has not answered for {silence:.0f} s"
        relay_silent = self.quiet.get(relay, 0) > silence - 2 or len(silent) == len(self.quiet)
        for node in [relay] * (len(self._nodes) > 1) if relay_silent else silent:
            self._nodes.remove(node)
            self.quiet.pop(node, None)
            self._dropped = True
            self._coordinator.ledger.note("node_lost", None, f"{self._coordinator.names[node]} {why}, and is dropped")
            recovery.lose_node(self._coordinator, node)
        if relay_silent:  # nobody can be heard without it
            self._lose(f"the first of them {why}")

    def _lose(self, why: str) -> None:
        owner, fleet, self._fleet, was_up = self._owner, self._fleet, None, self.up
        assert fleet is not None
        fleet.hang_up()
        self.quiet, self.up = {}, False
        owner.stop_launches()
        if self._territory.way == "joined" and not owner.parting:
            owner.halt(FarmStopped(f"lost its agents ({why}), and under a launcher it cannot start new ones"))

        def survey() -> None:
            fleet.wait(0)
            time.sleep(0.3)  # if the whole job is being ended, this process is about to hear of it
            left = self._nodes if owner.parting else reachable(self._territory, self._nodes)
            owner.loop.post(lambda: self._recover(why, was_up, left))

        self._coordinator.scheduler.suspend()
        self._survey = threading.Thread(target=survey, daemon=True)
        self._survey.start()

    def _recover(self, why: str, was_up: bool, left: list[int]) -> None:
        self._survey, ledger = None, self._coordinator.ledger
        if self._owner.parting:
            return
        dead = set(self._nodes) - set(left)
        for node in sorted(dead):
            ledger.note("node_lost", None, f"{self._territory.allocation.hosts[node].name} is lost")
        recovery.lose_all(self._coordinator, dead if dead or not self._dropped else None)
        if not self._coordinator.names and (not left or not dead):
            raise FarmError(f"The farm's agents could not be started: {why}\n'mpirun-kit check' may show the cause.")
        self._nodes = left
        if not left or self._starts >= (MAX_FRUITLESS_STARTS if was_up else 3):
            outlook = "cannot keep new ones" if left else "has no node left"
            self._owner.halt(FarmStopped(f"lost its agents and {outlook}: {why}"))
        else:
            ledger.note("relaunch", None, f"lost its agents, and starts new ones on {counted(len(left), 'node')}")

    def hang_up(self) -> None:
        if self._fleet is not None:
            self._fleet.hang_up()

    def wait(self) -> None:
        """After ``hang_up``: until the agents have gone."""
        if self._fleet is not None:
            self._fleet.wait(0 if self.quiet or self._dropped or not self.up else 5)
        if self._survey is not None:
            self._survey.join(tree.GRACE + 2)


def _hook_error(hook: str, host: str, fault: Fault) -> FarmError:
    if fault.kind != "error":
        return FarmError(f"The farm cannot run tasks on {host}: {fault.message}\n{fault.tail}".rstrip())
    error = FarmError(f"The farm's {hook} {fault.message} (on {host})\n{fault.detail.rstrip()}")
    error.__cause__ = packing.exception_for(hook, fault, host)
    return error
