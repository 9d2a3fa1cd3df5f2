"""How the engine reaches its agents, and the two ways that need no launch: a child, or the ranks of this script."""

import socket
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Protocol

from mpirun_kit.errors import FarmError, MpirunKitError
from mpirun_kit.farm.agent import relay
from mpirun_kit.farm.core.coordinator import Coordinator, P
from mpirun_kit.farm.core.nodes import tasks_token
from mpirun_kit.farm.engine.under_launcher import World
from mpirun_kit.farm.wire import frames
from mpirun_kit.farm.wire.blobs import Buffer
from mpirun_kit.farm.wire.loop import Loop
from mpirun_kit.farm.wire.messages import Settings, ToAgent
from mpirun_kit.process import proc_table, tree
from mpirun_kit.units import ending

_MANY, _PAUSE_A_NODE, _LONGEST_PAUSE = 16, 1e-4, 0.01
_LOOK_EVERY = 0.2  # seconds, at a child that may have been stopped
EXIT_TIMEOUT = 5.0  # seconds for agents that have said goodbye to end by themselves


def gathering_time(nodes: int) -> float:
    """Seconds for which reports gather between two turns, so that many nodes cost a few large writes."""
    return 0 if nodes < _MANY else min(nodes * _PAUSE_A_NODE, _LONGEST_PAUSE)


class Transport(Protocol):
    """Starts the agents, and carries messages to and from them. Only ``close`` may wait."""

    def attach(self, loop: Loop, coordinator: Coordinator) -> None: ...
    def start(self, nodes: list[int]) -> None: ...
    def send(self, node: int, messages: list[ToAgent]) -> None: ...
    def hang_up(self, node: int) -> None: ...

    def flush(self) -> float:
        """Return the seconds for which reports may gather before the next turn."""

    def close(self, parted: Collection[int]) -> None:
        """Hang up, and return when the agents have gone. Those that have ``parted`` end by themselves."""


class ThreadedTransport:
    """The base of the transports, whose waiting is done on helper threads."""

    def __init__(self) -> None:
        self._helpers: list[threading.Thread] = []

    def attach(self, loop: Loop, coordinator: Coordinator) -> None:
        self._loop, self._coordinator = loop, coordinator
        self._handle = coordinator.handle  # for the engine's thread only

    def _post(self, call: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        self._loop.post(lambda: self._handle(call, *args, **kwargs))

    def _aside(self, work: Callable[[], object]) -> None:
        """A helper that fails stops the farm, which would otherwise wait for its answer."""

        def guarded() -> None:
            try:
                work()
            except MpirunKitError as error:
                self._post(self._coordinator.stop, error)
            except BaseException as error:
                self._post(self._coordinator.stop, FarmError(f"The farm lost its agents: {error!r}"))

        helper = threading.Thread(target=guarded, name="mpirun_kit agents", daemon=True)
        self._helpers = [*filter(threading.Thread.is_alive, self._helpers), helper]
        helper.start()

    def _join_helpers(self, timeout: float) -> None:
        leave_by = time.monotonic() + timeout
        for helper in self._helpers:
            helper.join(max(0, leave_by - time.monotonic()))


class LocalAgent(ThreadedTransport):
    """The one agent is a child of this process, which can always kill it. So it has no lease, and sends no beats."""

    def __init__(self, environ: Mapping[str, str], inherit_stdin: bool) -> None:
        super().__init__()
        self._environ = environ
        self._stdin = None if inherit_stdin else subprocess.DEVNULL
        self._token = tree.new_token()
        self._channel: frames.Channel | None = None
        self._agent: subprocess.Popen[bytes] | None = None
        self._ended = threading.Event()
        self._is_closed = False

    def start(self, nodes: list[int]) -> None:
        self._aside(self._launch)

    def _launch(self) -> None:
        if self._agent is not None:
            tree.kill(self._token, [] if self._ended.is_set() else [self._agent.pid])
        sock, agent = relay.start_child(self._token, self._stdin, None, self._environ)
        self._agent = agent
        self._ended = threading.Event()
        self._loop.post(lambda: self._connected(agent, sock))
        threading.Thread(target=self._wait, args=[agent, self._ended], daemon=True).start()

    def _connected(self, agent: subprocess.Popen[bytes], sock: socket.socket) -> None:
        if self._is_closed:
            sock.close()
            return
        self._channel = frames.Channel(self._loop, sock, self._on_frame, lambda: None)
        self._handle(self._coordinator.agent_connected, 0)
        self._look_at(agent)

    def _on_frame(self, _: int, payload: Buffer) -> None:
        self._handle(self._coordinator.receive, 0, frames.decode(payload))

    def _look_at(self, agent: subprocess.Popen[bytes]) -> None:
        if agent is self._agent and agent.returncode is None:
            self._loop.later(_LOOK_EVERY, lambda: self._look_at(agent))
            if (process := proc_table.find(agent.pid)) is None or process.state != "stopped":
                self._handle(
                    self._coordinator.receive, 0, [("beat", process is not None and process.state == "disk-sleep")]
                )

    def _wait(self, agent: subprocess.Popen[bytes], ended: threading.Event) -> None:
        why = f"its process {ending(agent.wait())}"
        ended.set()
        self._loop.post(lambda: self._gone(agent, why))

    def _gone(self, agent: subprocess.Popen[bytes], why: str) -> None:
        if agent is self._agent and self._channel is not None:
            while self._channel.pump():
                pass
            self._handle(self._coordinator.agent_gone, 0, why)

    def send(self, node: int, messages: list[ToAgent]) -> None:
        if self._channel is not None:
            self._channel.queue(0, frames.encode(messages))

    def flush(self) -> float:
        if self._channel is not None and self._channel.backlog and not self._channel.closed:
            self._channel.flush()
        return 0

    def hang_up(self, node: int) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()

    def close(self, parted: Collection[int]) -> None:
        self._is_closed = True
        self.hang_up(0)
        self._join_helpers(tree.GRACE + 2)
        if self._agent is not None and not (parted and self._ended.wait(EXIT_TIMEOUT)):
            tree.stop(self._token, [] if self._ended.is_set() else [self._agent.pid])
            self._ended.wait(1)


class UnderLauncher(ThreadedTransport):
    """Each rank of the launch that started this script has an agent. One socket leads to rank 0's relay."""

    def __init__(self, world: World, settings: Settings) -> None:
        super().__init__()
        if world.in_use:
            raise FarmError("Under a launcher only one farm can be open at a time. Close the other first.")
        self._world = world
        self._settings = settings
        self._channel: frames.Channel | None = None
        self._nodes = 0

    def attach(self, loop: Loop, coordinator: Coordinator) -> None:
        super().attach(loop, coordinator)
        self._world.in_use = True

    def start(self, nodes: list[int]) -> None:
        if self._channel is not None:
            self._aside(lambda: self._give_up(nodes))
            return
        self._nodes = len(nodes)
        self._channel = frames.Channel(self._loop, self._world.start(), self._on_frame, self._on_close)
        for node in nodes:
            self._post(self._coordinator.agent_connected, node)

    def _give_up(self, nodes: list[int]) -> None:
        for node in nodes:  # which may be on this host
            tree.kill(tasks_token(self._settings, node))
        self._post(
            self._coordinator.agents.start_failed, nodes, "under a launcher, no new agent can be started", is_alone=True
        )

    def _on_frame(self, rank: int, payload: Buffer) -> None:
        if rank == relay.CONTROL:
            self._handle(self._coordinator.agent_gone, *frames.decode(payload))
        elif rank < self._nodes:
            self._handle(self._coordinator.receive, rank, frames.decode(payload))
        elif any(message[0] == "signalled" for message in frames.decode(payload)):  # a rank that has no slot
            self._handle(self._coordinator.receive, 0, frames.decode(payload))

    def _on_close(self) -> None:
        for node in range(self._nodes):
            self._handle(self._coordinator.agent_gone, node, "the relay of rank 0 has ended")

    def send(self, node: int, messages: list[ToAgent]) -> None:
        if self._channel is not None:
            self._channel.queue(node, frames.encode(messages))

    def flush(self) -> float:
        if (channel := self._channel) is None or channel.closed:
            return 0
        channel.flush()
        return 0 if channel.strained else gathering_time(self._nodes)

    def hang_up(self, node: int) -> None:
        if self._channel is not None and not self._channel.closed:
            self._channel.send(relay.CONTROL, frames.encode([node]))

    def close(self, parted: Collection[int]) -> None:
        if self._channel is not None:
            self._channel.close()
        self._world.wait()
        self._world.in_use = False
