"""Starts a farm's agents, carries frames to and from them, and finds out which nodes are left when they die."""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from mpirun_kit.errors import FarmError, MpirunKitError
from mpirun_kit.expr.build import batchexe, mpi, mpirun
from mpirun_kit.expr.runner import Runner
from mpirun_kit.farm import joined, wire
from mpirun_kit.farm.gate import SECRET, Gate
from mpirun_kit.farm.loop import Loop
from mpirun_kit.farm.territory import Territory
from mpirun_kit.launch.allocation import Host, Pool
from mpirun_kit.launch.planning.options import PlanOptions
from mpirun_kit.launch.runtime.supervisor import Supervisor
from mpirun_kit.process import tree

_PROBE_TIMEOUT = 20.0
_PROBES_AT_ONCE = 32
_MANY, _PAUSE_A_NODE, _LONGEST_PAUSE = 16, 1e-4, 0.01


class Fleet:
    """One start of the agents, on ``nodes``. Rank i is the agent of ``nodes[i]``."""

    def __init__(
        self, loop: Loop, territory: Territory, nodes: Sequence[int], on_frame: Callable[[int, bytes], object]
    ) -> None:
        self._loop, self._territory, self._on_frame = loop, territory, on_frame
        self.nodes = list(nodes)
        self._ranks = {node: rank for rank, node in enumerate(nodes)} | {wire.WORLD: wire.WORLD}
        self._gate: Gate | None = None
        self._channel: wire.Channel | None = None
        self._execution: Supervisor | None = None
        self._world = joined.join()

    def start(self, keep_stdin: bool) -> None:
        if self._world is not None:
            self._connected(self._world.start())
            return
        allocation, target = self._territory.allocation, self._territory.machine.target
        first = allocation.hosts[self.nodes[0]]
        self._gate = Gate(self._loop, None if first is allocation.this_host() else first.name, self._connected)
        words = tree.python_call("farm.node.relay", self._gate.address)
        if self._territory.way == "alone":
            runner, options = batchexe(words[0], mpiimpl=target)[words[1:]], PlanOptions()
        else:
            runner, options = _one_on_each(self._territory, self.nodes, [*words, "mpi"])
        runner = runner.env(**{SECRET: self._gate.secret})
        self._execution = Supervisor(runner if keep_stdin else runner < "/dev/null", None, None, None, options)
        self._execution.start(capture=False, background=True)

    def _connected(self, sock: socket.socket) -> None:
        def frame(rank: int, payload: bytes) -> None:
            if rank < len(self.nodes):
                self._on_frame(rank if rank == wire.WORLD else self.nodes[rank], payload)

        self._channel = wire.Channel(self._loop, sock, frame, lambda: None)

    def verify(self, names: list[str]) -> None:
        if self._world is None and len(names) != len(self.nodes):
            raise FarmError(
                f"{len(self.nodes)} agents were started, but their MPI world has size {len(names)}, so nothing was "
                f"run. {joined.WRONG_WORLD}"
            )

    @property
    def gone(self) -> str:
        """Why the agents can no longer be reached, if so."""
        if self._channel is not None and self._channel.closed:
            return "the connection to them closed"
        if self._execution is None or self._execution.returncode is None or (self._channel and self._channel.pump()):
            return ""
        return str(self._execution.failure(frozenset([0])) or "they exited")

    @property
    def pause(self) -> float:
        """Seconds to let reports gather, so that many nodes cost a few large writes and not many small ones."""
        if self._channel is None or self._channel.strained or len(self.nodes) < _MANY:
            return 0
        return min(len(self.nodes) * _PAUSE_A_NODE, _LONGEST_PAUSE)

    def send(self, node: int, messages: list[wire.Message]) -> None:
        if self._channel is not None and node in self._ranks:
            self._channel.queue(self._ranks[node], wire.encode(messages))

    def flush(self) -> None:
        if self._channel is not None:
            self._channel.flush()

    def hang_up(self) -> None:
        """On the loop's thread. Agents that can still hear stop their tasks and exit."""
        for end in (self._gate, self._channel):
            if end is not None:
                end.close()

    def wait(self, patience: float) -> None:
        """On any thread, after ``hang_up``. What has not ended within ``patience`` seconds is stopped."""
        if self._world is not None:
            self._world.wait()
        elif self._execution is not None:
            self._execution.end_within(patience)


def _one_on_each(territory: Territory, nodes: Sequence[int], words: list[str]) -> tuple[Runner, PlanOptions]:
    hosts = [territory.allocation.hosts[node] for node in nodes]
    share = tuple(Host(host.name, 1, None, 0, host.component, Pool(0, (), ())) for host in hosts)
    runner = mpirun(mpi(words) * len(hosts), mpiimpl=territory.machine.target)
    return runner, PlanOptions(allocation=replace(territory.allocation, hosts=share), agents=True)


def reachable(territory: Territory, nodes: Sequence[int]) -> list[int]:
    """The nodes on which the launcher can still start a process."""

    def answers(group: Sequence[int]) -> bool:
        runner, options = _one_on_each(territory, group, ["true"])
        try:
            execution = Supervisor((runner < "/dev/null") >= "/dev/null", None, _PROBE_TIMEOUT, None, options)
            execution.start(capture=False, background=True)
        except MpirunKitError:
            return False
        status = execution.finish()
        execution.release(keep_files=False)
        return status == 0

    if territory.allocation.local or territory.way == "alone":
        return list(nodes)
    good: list[int] = []
    doubtful = [nodes]
    with ThreadPoolExecutor(_PROBES_AT_ONCE) as pool:
        while doubtful:
            size = -(-max(map(len, doubtful)) // _PROBES_AT_ONCE)
            groups = [each[start : start + size] for each in doubtful for start in range(0, len(each), size)]
            results = list(zip(groups, pool.map(answers, groups), strict=True))
            good += [node for group, answered in results if answered for node in group]
            doubtful = [group for group, answered in results if not answered and len(group) > 1]
    return sorted(good)
