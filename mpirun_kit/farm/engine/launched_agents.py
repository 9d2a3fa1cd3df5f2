"""The transport whose agents a launcher starts, one on each node. Each connects to this process by itself."""

import functools
import itertools
import re
import socket
import threading
from collections.abc import Collection
from dataclasses import dataclass, field

from mpirun_kit.errors import MpirunKitError, Unsupported
from mpirun_kit.farm.agent.heartbeat import AgentRoute
from mpirun_kit.farm.agent.relay import EXIT_TIMEOUT
from mpirun_kit.farm.engine.farm_nodes import FarmNodes
from mpirun_kit.farm.engine.transports import Transport
from mpirun_kit.farm.report import console
from mpirun_kit.farm.wire import auth
from mpirun_kit.farm.wire.auth import SECRET, AgentListener, Hello
from mpirun_kit.farm.wire.messages import Settings
from mpirun_kit.launch.bad_nodes import avoided
from mpirun_kit.launch.stages import HELPERS_AT_ONCE, Embedding
from mpirun_kit.launch.supervisor import Supervisor, on_each_host
from mpirun_kit.process import descriptors, tree
from mpirun_kit.units import brief, counted

_OWN_TRACE = re.compile(r"\.c:\d+\)")  # a launcher's places in its own source say less than its other lines
_MOST_SAID = 8192  # bytes of a launcher's output that are kept
_DESCRIPTORS_A_LAUNCH = 16


@dataclass(eq=False)
class _AgentLaunch:
    """One run of the launcher. Its rank i is on ``nodes[i]``."""

    number: int
    nodes: list[int]
    awaited: set[int]  # whose agents have yet to connect
    wanted: set[int]  # that have not been hung up on
    halves: dict[Hello, socket.socket] = field(default_factory=dict)  # the first of an agent's two connections
    supervisor: Supervisor | None = None
    said: bytes = b""
    has_connected: bool = False

    @property
    def reason(self) -> str:
        """Why it failed, in the launcher's own words."""
        lines = [line.strip() for line in self.said.decode(errors="replace").splitlines() if line.strip("- \t")]
        errors = [line for line in lines if re.match(r"\w*Error: |\S+ cannot connect to the farm", line)]
        return brief(" ".join(errors[:1] or [line for line in lines if not _OWN_TRACE.search(line)][:3] or lines[:1]))


def _allow_descriptors(agents: int, launches: int) -> None:
    """Raise the limit for all that they may need. Refuse where it cannot hold the connections and one launch."""
    allowed = descriptors.allow_open_files(2 * agents + _DESCRIPTORS_A_LAUNCH * launches)
    if allowed < (least := 2 * agents + _DESCRIPTORS_A_LAUNCH):
        raise Unsupported(
            f"A farm on {counted(agents, 'node')} needs at least {least:,} more open files, and the hard limit "
            f"(ulimit -Hn) leaves {allowed:,}. Have it raised, use fewer nodes, or start the farm under the launcher."
        )


class LaunchedAgents(Transport):
    """The transport for agents that a launcher starts."""

    def __init__(self, resources: FarmNodes, settings: Settings) -> None:
        super().__init__(resources, settings)
        self._launcher = resources.machine.choose().launcher
        self._ports = auth.ports_of(resources.environ)
        self._listener: AgentListener | None = None
        self._listening = threading.Lock()
        self._launches: dict[int, _AgentLaunch] = {}  # that have not ended
        self._last_number = 0
        self._marked_dead: set[int] = set()

    # Launches.

    def start(self, nodes: list[int]) -> None:
        """Launch agents. A launch that fails is tried again in parts, so that a dead node holds back no other."""
        most = self._launcher.agent_launches or len(nodes)
        if self._last_number:
            most = max(most, HELPERS_AT_ONCE)
        else:
            _allow_descriptors(len(nodes), launches=min(len(nodes), max(most, HELPERS_AT_ONCE)))
        size = -(-len(nodes) // most)
        for first in range(0, len(nodes), size):
            self._last_number += 1
            part = nodes[first : first + size]
            launch = self._launches[self._last_number] = _AgentLaunch(self._last_number, part, set(part), set(part))
            self._aside(functools.partial(self._run, launch))

    def _listen(self) -> AgentListener:
        with self._listening:
            if self._listener is None:
                allocation = self._resources.allocation
                here = allocation.this_host()
                peer = next((host.name for host in allocation.hosts if host is not here), None)
                names = peer and itertools.chain([peer], self._resources.machine.scheduler.addresses_near(peer))
                self._listener = AgentListener(self._loop, names, self._ports, len(allocation.hosts), self._admit)
                self._loop.post(self._listener.open)
            return self._listener

    def _run(self, launch: _AgentLaunch) -> None:
        """Run a launch to its end, on a helper thread."""
        listener = self._listen()
        allocation = self._resources.allocation
        place = listener.address, str(launch.number), self._launcher.rank_variable or "none"
        words = tree.python_call("farm.agent.serve", AgentRoute.LAUNCHED.name, str(self._settings.silence), *place)
        hosts = [allocation.hosts[node] for node in launch.nodes]
        embedding = Embedding(
            {**self._resources.environ, SECRET: listener.secret}, lambda _, data: self._hear(launch, data)
        )
        try:
            supervisor = on_each_host(words, hosts, allocation, self._resources.machine.target, embedding)
            supervisor.start(capture=False, background=True)
        except (MpirunKitError, OSError) as error:
            if launch.number == 1 and not self._links:
                raise
            why = str(error)
        else:
            launch.supervisor = supervisor
            if not launch.wanted:
                supervisor.terminate()
            supervisor.done.wait()
            why = listener.trouble or launch.reason or str(supervisor.failure(frozenset({0})) or "the launcher exited")
            supervisor.end_within(0)
        self._loop.post(lambda: self._ended(launch, why))

    def _hear(self, launch: _AgentLaunch, data: bytes) -> None:
        """What a launcher says of a failed start becomes the reason. An agent's own complaint is passed on."""
        launch.said += data[: _MOST_SAID - len(launch.said)]
        if launch.has_connected and b"mpirun-kit: " in data:
            console.write(2, data)

    def _ended(self, launch: _AgentLaunch, why: str) -> None:
        del self._launches[launch.number]
        for sock in launch.halves.values():
            sock.close()
        if launch.awaited:
            is_alone = len(launch.nodes) == 1
            if is_alone and self._links:
                self._mark_dead(launch.nodes[0], True)
            self._handle(self._coordinator.agents.start_failed, sorted(launch.awaited), why, is_alone)

    def _mark_dead(self, node: int, is_dead: bool) -> None:
        """Tell the job's other launches that a node is dead, or is back."""
        if is_dead != (node in self._marked_dead):
            self._marked_dead ^= {node}
            name = self._resources.allocation.hosts[node].name

            def tell() -> None:
                mark = avoided.Mark("lost", "a farm could not start its agent there")
                avoided.add(self._resources.allocation, {name: mark if node in self._marked_dead else None})

            self._aside(tell)

    def _end(self, launch: _AgentLaunch, patience: float) -> None:
        launch.awaited.clear()
        launch.wanted.clear()
        if launch.supervisor is not None:  # or else its own thread ends it
            self._aside(functools.partial(launch.supervisor.end_within, patience))

    # Connections.

    def _admit(self, sock: socket.socket, hello: Hello) -> None:
        if (launch := self._launches.get(hello.launch)) is None:
            sock.close()
        elif (beats := launch.halves.pop(hello, None)) is None:
            launch.halves[hello] = sock
        elif (node := self._node_of(launch, hello)) not in launch.awaited:
            sock.close()
            beats.close()
        else:
            launch.awaited.remove(node)
            launch.has_connected = True
            self._mark_dead(node, False)
            self._connect(node, sock, beats)

    def _node_of(self, launch: _AgentLaunch, hello: Hello) -> int:
        """An agent's node, by its rank or, under a launcher that names none, by its host."""
        if 0 <= hello.rank < len(launch.nodes):
            return launch.nodes[hello.rank]
        hosts = self._resources.allocation.hosts
        short = hello.host.partition(".")[0]
        named = (node for node in launch.awaited if hosts[node].name.partition(".")[0] == short)
        return next(named, min(launch.awaited, default=-1))

    def hang_up(self, node: int) -> None:
        """Disconnect a node, and end a launch that has no agent left."""
        super().hang_up(node)
        for launch in self._launches.values():
            if launch.wanted == {node}:
                self._end(launch, 1)
            launch.awaited.discard(node)
            launch.wanted.discard(node)

    def close(self, parted: Collection[int]) -> None:
        for launch in self._launches.values():
            is_unharmed = all(node in launch.wanted and node in parted for node in launch.nodes)
            self._end(launch, EXIT_TIMEOUT if is_unharmed else 0)
        super().close(parted)
        with self._listening:
            if self._listener is not None:
                self._listener.close()
