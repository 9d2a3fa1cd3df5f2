"""The transport whose agents a launcher starts, one on each node. Each connects to this process by itself."""

import itertools
import re
import socket
import threading
from collections.abc import Collection
from dataclasses import dataclass, field

from mpirun_kit.errors import MpirunKitError, Unsupported
from mpirun_kit.farm.engine.farm_nodes import FarmNodes
from mpirun_kit.farm.engine.transports import EXIT_TIMEOUT, ThreadedTransport, gathering_time
from mpirun_kit.farm.report import console
from mpirun_kit.farm.wire import auth, frames
from mpirun_kit.farm.wire.auth import SECRET, AgentListener, Hello
from mpirun_kit.farm.wire.blobs import Buffer
from mpirun_kit.farm.wire.messages import ToAgent
from mpirun_kit.launch.bad_nodes import avoided
from mpirun_kit.launch.sharing import ledger
from mpirun_kit.launch.stages import HELPERS_AT_ONCE, Embedding
from mpirun_kit.launch.supervisor import Supervisor, on_each_host
from mpirun_kit.process import descriptors, tree
from mpirun_kit.units import brief, counted

_OWN_TRACE = re.compile(r"\.c:\d+\)")  # a launcher's places in its own source say less than its other lines
_MOST_SAID = 8192  # bytes of a launcher's output that are kept
_DESCRIPTORS_A_LAUNCH = 16
_LAST_WORDS_WITHIN = 1.0  # seconds between the end of an agent's messages and that of its beats


@dataclass(eq=False)
class _AgentLaunch:
    """One run of the launcher. Its rank i is on ``nodes[i]``."""

    number: int
    nodes: list[int]
    awaited: set[int]  # whose agents have yet to connect
    halves: dict[tuple[str, int, int], socket.socket] = field(default_factory=dict)  # the first of two connections
    supervisor: Supervisor | None = None
    said: bytes = b""
    has_connected: bool = False
    is_unwanted: threading.Event = field(default_factory=threading.Event)

    @property
    def reason(self) -> str:
        """Why it failed, in the launcher's own words."""
        lines = [line.strip() for line in self.said.decode(errors="replace").splitlines() if line.strip("- \t")]
        errors = [line for line in lines if re.match(r"\w*Error: |\S+ cannot connect to the farm", line)]
        return brief(" ".join(errors[:1] or [line for line in lines if not _OWN_TRACE.search(line)][:3] or lines[:1]))


@dataclass(eq=False)
class _Link:
    """The two connections of one agent."""

    launch: _AgentLaunch
    channel: frames.Channel
    beats: socket.socket
    last_words: bytes | None = None


def _allow_descriptors(agents: int, launches: int) -> None:
    """Raise the limit for all that they may need. Refuse where it cannot hold the connections and one launch."""
    allowed = descriptors.allow_open_files(2 * agents + _DESCRIPTORS_A_LAUNCH * launches)
    if allowed < (least := 2 * agents + _DESCRIPTORS_A_LAUNCH):
        raise Unsupported(
            f"A farm on {counted(agents, 'node')} needs at least {least:,} more open files, and the hard limit "
            f"(ulimit -Hn) leaves {allowed:,}. Have it raised, use fewer nodes, or start the farm under the launcher."
        )


class LaunchedAgents(ThreadedTransport):
    """The transport for agents that a launcher starts."""

    def __init__(self, resources: FarmNodes, silence: float) -> None:
        super().__init__()
        self._resources = resources
        self._silence = silence
        self._launcher = resources.machine.choose().launcher
        self._ports = auth.ports_of(resources.environ)
        self._listener: AgentListener | None = None
        self._listening = threading.Lock()
        self._launches: dict[int, _AgentLaunch] = {}  # that have not ended
        self._last_number = 0
        self._links: dict[int, _Link] = {}
        self._unflushed: set[frames.Channel] = set()
        self._is_strained = False
        self._marked_dead: set[int] = set()
        self._is_closed = False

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
            launch = _AgentLaunch(self._last_number, nodes[first : first + size], set(nodes[first : first + size]))
            self._launches[launch.number] = launch
            self._aside(lambda launch=launch: self._run(launch))  # type: ignore[misc]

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
        arguments = listener.address, str(launch.number), self._launcher.rank_variable or "none", str(self._silence)
        words = tree.python_call("farm.agent.heartbeat", *arguments)
        hosts = [allocation.hosts[node] for node in launch.nodes]
        embedding = Embedding(
            {**self._resources.environ, SECRET: listener.secret}, lambda _, data: self._hear(launch, data)
        )
        try:
            supervisor = on_each_host(words, hosts, allocation, self._resources.machine.target, embedding)
            supervisor.start(capture=False, background=True)
        except (MpirunKitError, OSError) as error:
            if not any(each.has_connected for each in self._launches.values()) and launch.number == 1:
                raise
            why = str(error)
        else:
            launch.supervisor = supervisor
            if launch.is_unwanted.is_set():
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
        if launch.awaited and not self._is_closed:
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
                ledger.mark_dead(name, is_dead := node in self._marked_dead)
                mark = avoided.Mark("lost", "a farm could not start its agent there")
                avoided.add(self._resources.allocation, {name: mark if is_dead else None})

            self._aside(tell)

    def _end(self, launch: _AgentLaunch, patience: float) -> None:
        def work() -> None:
            if launch.supervisor is not None:
                launch.supervisor.end_within(patience)

        launch.is_unwanted.set()
        self._aside(work)

    # Connections.

    def _admit(self, sock: socket.socket, hello: Hello) -> None:
        if (launch := self._launches.get(hello.launch)) is None or self._is_closed:
            sock.close()
        elif hello.is_beats:
            launch.halves[hello.host, hello.rank, hello.pid] = sock
        elif (beats := launch.halves.pop((hello.host, hello.rank, hello.pid), None)) is None:
            sock.close()
        elif (node := self._node_of(launch, hello)) not in launch.awaited:
            sock.close()
            beats.close()
        else:
            launch.awaited.remove(node)
            launch.has_connected = True
            self._connect(node, launch, sock, beats)

    def _node_of(self, launch: _AgentLaunch, hello: Hello) -> int:
        """An agent's node, by its rank or, under a launcher that names none, by its host."""
        if 0 <= hello.rank < len(launch.nodes):
            return launch.nodes[hello.rank]
        hosts = self._resources.allocation.hosts
        short = hello.host.partition(".")[0]
        named = (node for node in launch.awaited if hosts[node].name.partition(".")[0] == short)
        return next(named, min(launch.awaited, default=-1))

    def _connect(self, node: int, launch: _AgentLaunch, sock: socket.socket, beats: socket.socket) -> None:
        def on_frame(_: int, payload: Buffer) -> None:
            self._is_strained |= link.channel.strained
            self._handle(self._coordinator.receive, node, frames.decode(payload))

        def on_close() -> None:
            self._loop.later(_LAST_WORDS_WITHIN, lambda: self._gone(node, link))

        link = self._links[node] = _Link(launch, frames.Channel(self._loop, sock, on_frame, on_close), beats)
        self._loop.watch(descriptors.private(beats.fileno()), lambda: self._read_beats(node, link))
        self._mark_dead(node, False)
        self._handle(self._coordinator.agent_connected, node)

    def _read_beats(self, node: int, link: _Link) -> None:
        try:
            data = link.beats.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._gone(node, link)
        elif link.last_words is not None:
            link.last_words += data
        elif auth.LAST_WORDS in data:
            link.last_words = data.partition(auth.LAST_WORDS)[2]
        else:
            self._handle(self._coordinator.receive, node, [("beat", data.endswith(auth.IN_DISK_WAIT))])

    def _gone(self, node: int, link: _Link) -> None:
        if self._links.get(node) is link:
            while link.channel.pump():
                pass
            self._disconnect(node)
            self._handle(self._coordinator.agent_gone, node, (link.last_words or b"its connection closed").decode())

    def _disconnect(self, node: int) -> None:
        if (link := self._links.pop(node, None)) is not None:
            link.channel.close()
            self._loop.forget(descriptors.release(link.beats.fileno()))
            link.beats.close()

    def send(self, node: int, messages: list[ToAgent]) -> None:
        if (link := self._links.get(node)) is not None:
            link.channel.queue(0, frames.encode(messages))
            self._unflushed.add(link.channel)

    def flush(self) -> float:
        is_strained, self._is_strained = self._is_strained, False
        while self._unflushed:
            if not (channel := self._unflushed.pop()).closed:
                channel.flush()
                is_strained |= channel.strained
        return 0 if is_strained else gathering_time(len(self._links))

    def hang_up(self, node: int) -> None:
        """Disconnect a node, and end a launch that has no agent left."""
        self._disconnect(node)
        in_use = {link.launch for link in self._links.values()}
        for launch in self._launches.values():
            launch.awaited.discard(node)
            if not launch.awaited and launch not in in_use and not launch.is_unwanted.is_set():
                self._end(launch, 1)

    def close(self, parted: Collection[int]) -> None:
        self._is_closed = True
        unharmed = {launch for launch in self._launches.values() if not launch.awaited}
        for launch in list(unharmed):
            if not all(node in parted and self._launch_of(node) in (launch, None) for node in launch.nodes):
                unharmed.remove(launch)
        for node in list(self._links):
            self._disconnect(node)
        for launch in self._launches.values():
            self._end(launch, EXIT_TIMEOUT if launch in unharmed else 0)
        self._join_helpers(EXIT_TIMEOUT + 2 * tree.GRACE)
        with self._listening:
            if self._listener is not None:
                self._listener.close()

    def _launch_of(self, node: int) -> _AgentLaunch | None:
        return self._links[node].launch if node in self._links else None
