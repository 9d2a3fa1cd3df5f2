"""The transport whose agents a launcher starts, one on each node, and its search for the nodes that are left."""

import os
import re
import signal
import threading
from collections.abc import Sequence

from mpirun_kit.errors import MpirunKitError
from mpirun_kit.farm.core.events import Surveyed
from mpirun_kit.farm.engine.farm_nodes import FarmNodes
from mpirun_kit.farm.engine.transports import SocketTransport
from mpirun_kit.farm.wire.auth import SECRET, AgentListener
from mpirun_kit.launch import helper_launches
from mpirun_kit.launch.sharing.ledger import ledger
from mpirun_kit.launch.stages import Embedding
from mpirun_kit.launch.supervisor import Supervisor
from mpirun_kit.process import tree
from mpirun_kit.units import brief, shell_status, span

_OWN_TRACE = re.compile(r"\.c:\d+\)")  # a launcher's places in its own source say less than its other lines
_KILLED = {each + offset for each in (signal.SIGKILL, signal.SIGTERM) for offset in (0, 128)}


class LaunchedAgents(SocketTransport):
    """The transport for agents that a launcher starts."""

    def __init__(self, resources: FarmNodes, silence: float) -> None:
        super().__init__()
        self._resources = resources
        self._fence_timeout = max(3.0, min(helper_launches.ANSWER_WITHIN, silence))
        self._listener: AgentListener | None = None
        self._agents: Supervisor | None = None
        self._probes: set[Supervisor] = set()
        self._killed = False

    def _one_on_each(
        self, nodes: Sequence[int], words: list[str], timeout: float | None, embedding: Embedding
    ) -> Supervisor:
        allocation, target = self._resources.allocation, self._resources.machine.target
        runner, options = helper_launches.on_each_host(
            words, [allocation.hosts[node] for node in nodes], allocation, target
        )
        supervisor = Supervisor(runner, None, timeout, None, options, embedding)
        supervisor.start(capture=False, background=True)
        return supervisor

    def _launch(self, generation: int, nodes: list[int]) -> None:
        allocation = self._resources.allocation
        first = allocation.hosts[nodes[0]]
        peer = None if first is allocation.this_host() else first.name
        listener = self._listener = AgentListener(self._loop, peer, lambda sock: self._connected(generation, sock))
        self._loop.post(lambda: listener.open() if generation == self._generation else listener.close())
        words = tree.python_call("farm.agent.serve", listener.address)
        self._agents = self._one_on_each(nodes, words, None, Embedding({**os.environ, SECRET: listener.secret}))
        threading.Thread(target=self._wait, args=[generation, self._agents], daemon=True).start()

    def _wait(self, generation: int, agents: Supervisor) -> None:
        self._killed = False
        agents.done.wait()
        if generation == self._generation:
            failure = agents.failure(frozenset({0}))
            self._killed = failure is not None and (
                shell_status(failure.status) in _KILLED or failure.failure.cause in ("signal", "out of memory")
            )
            self._loop.post(lambda: self._gone(generation, str(failure or "they exited")))

    def _hang_up(self) -> None:
        super()._hang_up()
        if self._listener is not None:
            self._listener.close()

    def close(self, unharmed: bool) -> None:
        self._closing = True
        for probe in list(self._probes):
            probe.terminate()
        super().close(unharmed)
        self._hang_up()  # a start that was under way has made a listener

    def _end(self, timeout: float) -> None:
        if self._agents is not None:
            self._agents.end_within(timeout)

    def _problem(self, nodes: Sequence[int], token: str, timeout: float) -> str:
        """Why the launcher cannot clear these nodes of ``token``, in its own words. Nothing, if it can."""
        said = bytearray()
        embedding = Embedding(dict(os.environ), on_output=lambda _, data: said.extend(data))
        try:
            if self._closing:
                return "the farm has ended"
            probe = self._one_on_each(nodes, tree.python_call("process.tree", token), timeout, embedding)
        except MpirunKitError as error:
            return str(error)
        self._probes.add(probe)
        status = probe.finish()
        self._probes.discard(probe)
        probe.release(keep_files=False)
        lines = [line.strip() for line in said.decode(errors="replace").splitlines() if line.strip("- \t")]
        telling = [line for line in lines if not _OWN_TRACE.search(line)][:3] or lines[:1]
        return "" if status == 0 else brief(" ".join(telling)) or f"no answer within {span(timeout)}"

    def _fence(self, node: int, token: str) -> None:
        tree.kill(token)
        if not self._resources.allocation.local:
            self._problem([node], token, self._fence_timeout)

    def _probe(self, nodes: list[int], token: str) -> Surveyed:
        allocation = self._resources.allocation
        if allocation.local:
            return Surveyed(nodes, "", self._killed)
        silent = helper_launches.silent_among(
            nodes, lambda group: self._problem(group, token, helper_launches.ANSWER_WITHIN)
        )
        good = [node for node in nodes if node not in silent]
        if good and not self._closing:
            for node in nodes:
                ledger.mark_dead(allocation.hosts[node].name, node in silent)
        return Surveyed(good, next(iter(silent.values()), ""), self._killed)
