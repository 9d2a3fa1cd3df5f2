"""How the engine reaches its agents, and the two ways that need no launch: a child, or the ranks of this script."""

import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from mpirun_kit.errors import FarmError, MpirunKitError
from mpirun_kit.farm.core import events
from mpirun_kit.farm.engine.under_launcher import WRONG_WORLD, World
from mpirun_kit.farm.wire import frames
from mpirun_kit.farm.wire.blobs import Buffer
from mpirun_kit.farm.wire.loop import Loop
from mpirun_kit.farm.wire.messages import ToAgent
from mpirun_kit.process import tree
from mpirun_kit.units import ending

_MANY, _PAUSE_A_NODE, _LONGEST_PAUSE = 16, 1e-4, 0.01
Handler = Callable[[events.FarmEvent], object]  # to be called on the engine's thread only
EXIT_TIMEOUT = 5.0  # seconds for agents that have said goodbye to end by themselves


def gathering_time(nodes: int) -> float:
    """Seconds for which reports gather between two turns, so that many nodes cost a few large writes."""
    return 0 if nodes < _MANY else min(nodes * _PAUSE_A_NODE, _LONGEST_PAUSE)


class Transport(Protocol):
    """Starts the agents, and carries messages to and from them.

    Only ``close`` may wait. ``start``, ``survey`` and ``fence`` do the blocking requests of those names.
    """

    replaceable: bool

    def attach(self, loop: Loop, handle: Handler) -> None: ...
    def start(self, nodes: list[int]) -> None: ...
    def send(self, node: int, messages: list[ToAgent]) -> None: ...
    def survey(self, nodes: list[int], token: str) -> None: ...
    def fence(self, node: int, token: str) -> None: ...

    def flush(self) -> float:
        """Return the seconds for which reports may gather before the next turn."""

    def clogged(self) -> bool:
        """Whether large data has been in the way of the agents' reports since the last call."""

    def close(self, unharmed: bool) -> None:
        """Hang up, and return when the agents have gone. ``unharmed`` ones end by themselves."""


class SocketTransport:
    """One socket leads to rank 0, and rank i is the agent of the i-th node. Subclasses make and end the agents."""

    replaceable = True

    def __init__(self) -> None:
        self._channel: frames.Channel | None = None
        self._nodes: list[int] = []
        self._ranks: dict[int, int] = {}
        self._generation = 0  # so that a late word about earlier agents is not taken for one about these
        self._greeted = self._closing = False
        self._large_bytes = 0
        self._helpers: list[threading.Thread] = []

    def _launch(self, generation: int, nodes: list[int]) -> None:
        """On a helper thread. It must lead to ``_connected``, or to ``_gone``."""
        raise NotImplementedError

    def _end(self, timeout: float) -> None:
        """After hanging up: wait so long for the agents to end, and then stop them."""
        raise NotImplementedError

    def _probe(self, nodes: list[int], token: str) -> events.Surveyed:
        """On a helper thread: kill the processes with ``token`` on those nodes that can be reached."""
        tree.kill(token)
        return events.Surveyed(nodes)

    def _fence(self, node: int, token: str) -> None:
        tree.kill(token)

    def attach(self, loop: Loop, handle: Handler) -> None:
        self._loop = loop
        self._handle = handle

    def _aside(self, work: Callable[[], object]) -> None:
        """A helper that fails stops the farm, which would otherwise wait for its answer."""

        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                cause = (
                    error if isinstance(error, MpirunKitError) else FarmError(f"The farm lost its agents: {error!r}")
                )
                self._loop.post(lambda: self._handle(events.Stop(cause)))

        self._helpers = [*filter(threading.Thread.is_alive, self._helpers), threading.Thread(target=guarded)]
        self._helpers[-1].daemon = True
        self._helpers[-1].start()

    def start(self, nodes: list[int]) -> None:
        self._nodes, self._greeted = nodes, False
        self._ranks = {node: rank for rank, node in enumerate(nodes)} | {frames.WORLD: frames.WORLD}
        generation = self._generation
        self._aside(lambda: self._launch(generation, nodes))

    def _connected(self, generation: int, sock: socket.socket) -> None:
        if generation != self._generation:
            sock.close()
            return
        self._channel = frames.Channel(self._loop, sock, self._on_frame, self._on_close)

    def _on_close(self) -> None:
        if self._greeted:  # before that, the end of their process says more
            self._handle(events.AgentsGone("the connection to them closed"))

    def _gone(self, generation: int, why: str) -> None:
        if generation == self._generation:
            while self._channel is not None and self._channel.pump():
                pass
            self._handle(events.AgentsGone(why))

    def _on_frame(self, rank: int, payload: Buffer) -> None:
        if rank == frames.WORLD:
            self._greet(frames.decode(payload))
        elif rank < len(self._nodes):
            self._handle(events.Reports(self._nodes[rank], frames.decode(payload)))

    def _greet(self, hosts: Sequence[str]) -> None:
        self._greeted = True
        if len(hosts) >= len(self._nodes):
            self._handle(events.AgentsUp())
            return
        problem = f"{len(self._nodes)} agents were started, but their MPI world has size {len(hosts)}"
        self._handle(events.Stop(FarmError(f"{problem}, so nothing was run. {WRONG_WORLD}")))

    def send(self, node: int, messages: list[ToAgent]) -> None:
        if self._channel is not None and node in self._ranks:
            self._channel.queue(self._ranks[node], frames.encode(messages))

    def flush(self) -> float:
        if (channel := self._channel) is None or channel.closed:
            return 0
        channel.flush()
        return 0 if channel.strained else gathering_time(len(self._nodes))

    def clogged(self) -> bool:
        before, self._large_bytes = self._large_bytes, self._channel.large_bytes if self._channel else 0
        return self._large_bytes > before

    def _hang_up(self) -> None:
        """Agents that can still hear stop their tasks and exit."""
        self._generation += 1
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()

    def survey(self, nodes: list[int], token: str) -> None:
        def work() -> None:
            tree.kill(token)  # first, since ending the agents would wake those that are stopped
            self._end(0)
            time.sleep(0.3)  # if the whole job is being ended, this process is about to hear of it
            if not self._closing:
                found = self._probe(nodes, token)
                self._loop.post(lambda: self._handle(found))

        self._hang_up()
        self._aside(work)

    def fence(self, node: int, token: str) -> None:
        def work() -> None:
            self._fence(node, token)
            self._loop.post(lambda: self._handle(events.Fenced(node)))

        self._aside(work)

    def close(self, unharmed: bool) -> None:
        self._closing = True
        self._hang_up()
        leave_by = time.monotonic() + tree.GRACE + 2
        for helper in self._helpers:
            helper.join(max(0, leave_by - time.monotonic()))
        self._end(EXIT_TIMEOUT if unharmed else 0)


class LocalAgent(SocketTransport):
    """The agent is a child. It hears of this process's death by its socket."""

    def __init__(self, inherit_stdin: bool) -> None:
        super().__init__()
        self._stdin = None if inherit_stdin else subprocess.DEVNULL
        self._token = tree.new_token()
        self._agent: subprocess.Popen[bytes] | None = None
        self._ended = threading.Event()

    def _launch(self, generation: int, nodes: list[int]) -> None:
        ours, theirs = socket.socketpair()
        env = {**os.environ, tree.MARK: tree.marked(os.environ, self._token)}
        with theirs:
            words = tree.python_call("farm.agent.serve", str(theirs.fileno()))
            agent = subprocess.Popen(words, stdin=self._stdin, env=env, pass_fds=[theirs.fileno()])
        self._agent, self._ended = agent, threading.Event()
        self._loop.post(lambda: self._connected(generation, ours))
        threading.Thread(target=self._wait, args=[generation, agent, self._ended], daemon=True).start()

    def _wait(self, generation: int, agent: subprocess.Popen[bytes], ended: threading.Event) -> None:
        why = f"its process {ending(agent.wait())}"
        ended.set()
        self._loop.post(lambda: self._gone(generation, why))

    def _end(self, timeout: float) -> None:
        if self._agent is not None and not (self._ended.wait(timeout) and timeout):
            tree.stop(self._token, [] if self._ended.is_set() else [self._agent.pid])
            self._ended.wait(1)

    def _probe(self, nodes: list[int], token: str) -> events.Surveyed:
        return events.Surveyed(nodes, killed=self._agent is not None and (self._agent.returncode or 0) < 0)


class UnderLauncher(SocketTransport):
    """The agents are the ranks of the launch that started this script."""

    replaceable = False

    def __init__(self, world: World) -> None:
        super().__init__()
        if world.in_use:
            raise FarmError("Under a launcher only one farm can be open at a time. Close the other first.")
        self._world = world

    def attach(self, loop: Loop, handle: Handler) -> None:
        super().attach(loop, handle)
        self._world.in_use = True

    def _launch(self, generation: int, nodes: list[int]) -> None:
        sock = self._world.start()
        self._loop.post(lambda: self._connected(generation, sock))

    def _end(self, timeout: float) -> None:
        self._loop.drain()  # which closes a socket that came late
        self._world.wait()
        self._world.in_use = False
