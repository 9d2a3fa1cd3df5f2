"""How the engine reaches its agents, and the two ways that need no launch: a child, or the ranks of this script."""

import abc
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from mpirun_kit.errors import FarmError, MpirunKitError
from mpirun_kit.farm.agent.heartbeat import IN_DISK_WAIT, LAST_WORDS, AgentRoute, Link
from mpirun_kit.farm.agent.relay import EXIT_TIMEOUT, ChildAgent
from mpirun_kit.farm.core.coordinator import Coordinator, P
from mpirun_kit.farm.core.nodes import tasks_token
from mpirun_kit.farm.engine.farm_nodes import FarmNodes
from mpirun_kit.farm.engine.under_launcher import World
from mpirun_kit.farm.tasks.actions import HERE
from mpirun_kit.farm.wire import frames
from mpirun_kit.farm.wire.blobs import Buffer
from mpirun_kit.farm.wire.loop import Loop
from mpirun_kit.farm.wire.messages import Settings, ToAgent
from mpirun_kit.process import tree

_MANY, _PAUSE_A_NODE, _LONGEST_PAUSE = 16, 1e-4, 0.01


def gathering_time(nodes: int) -> float:
    """Seconds for which reports gather between two turns, so that many nodes cost a few large writes."""
    return 0 if nodes < _MANY else min(nodes * _PAUSE_A_NODE, _LONGEST_PAUSE)


class _RankLink(NamedTuple):
    """Stands for the ``Link`` that another rank has to its agent."""

    channel: frames.Channel  # to the tunnel
    number: int  # the rank

    def close(self) -> None:
        self.channel.send(-self.number, [])


class Transport(abc.ABC):
    """Carries messages to and from the agents, which a subclass starts. Only ``close`` and helper threads may wait."""

    def __init__(self, resources: FarmNodes, settings: Settings) -> None:
        self._resources = resources
        self._settings = settings
        self._links: dict[int, Link | _RankLink] = {}
        self._unheard: set[int] = set()  # nodes whose agents have yet to beat
        self._used: set[frames.Channel] = set()  # in this turn
        self._helpers: list[threading.Thread] = []

    def attach(self, loop: Loop, coordinator: Coordinator) -> None:
        self._loop, self._coordinator = loop, coordinator
        self._handle = coordinator.handle  # for the engine's thread only

    @abc.abstractmethod
    def start(self, nodes: list[int]) -> None:
        """Start an agent on each. The coordinator hears of one when it first beats."""

    def send(self, node: int, messages: list[ToAgent]) -> None:
        if (link := self._links.get(node)) is not None:
            link.channel.queue(link.number, frames.encode(messages))
            self._used.add(link.channel)

    def flush(self) -> float:
        """Send what is queued. Return the seconds for which reports may gather before the next turn."""
        pause = gathering_time(len(self._links))
        while self._used:
            if (channel := self._used.pop()).backlog:
                channel.flush()
            if pause and channel.strained:
                pause = 0
        return pause

    def hang_up(self, node: int) -> None:
        self._disconnect(node)

    def close(self, parted: Collection[int]) -> None:
        """Hang up, and return when the agents have gone. Those that have ``parted`` end by themselves."""
        for node in list(self._links):
            self._disconnect(node)
        leave_by = time.monotonic() + EXIT_TIMEOUT + 2 * tree.GRACE
        for helper in self._helpers:
            helper.join(max(0, leave_by - time.monotonic()))

    def _connect(self, node: int, messages: socket.socket, beats: socket.socket) -> None:
        on_frame, on_beats = partial(self._on_frame, node), partial(self._on_beats, node)
        self._links[node] = Link(self._loop, messages, beats, on_frame, on_beats)
        self._unheard.add(node)

    def _disconnect(self, node: int) -> None:
        self._unheard.discard(node)
        if (link := self._links.pop(node, None)) is not None:
            link.close()

    def _on_frame(self, node: int, frame: Buffer) -> None:
        self._used.add(self._links[node].channel)
        self._handle(self._coordinator.receive, node, frames.decode(frame))

    def _on_beats(self, node: int, beats: bytes) -> None:
        if beats.startswith(LAST_WORDS):
            why = beats[1:].decode()
            if node in self._unheard:
                self._handle(self._coordinator.agents.start_failed, [node], why, is_alone=True)
            self._disconnect(node)
            self._handle(self._coordinator.agent_gone, node, why)
            return
        if node in self._unheard:
            self._unheard.remove(node)
            self._handle(self._coordinator.agent_connected, node)
        self._handle(self._coordinator.receive, node, [("beat", beats.endswith(IN_DISK_WAIT))])

    def _post(self, call: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        self._loop.post(lambda: self._handle(call, *args, **kwargs))

    def _aside(self, work: Callable[[], object]) -> None:
        """Do work on a helper thread. One that fails stops the farm, which would otherwise wait for its answer."""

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


class LocalAgent(Transport):
    """The first node's agent is a child of this process."""

    _child: ChildAgent | None = None

    def start(self, nodes: list[int]) -> None:
        earlier, child = self._child, ChildAgent()
        stdin = None if self._settings.inherit_streams else subprocess.DEVNULL

        def launch() -> None:
            if earlier is not None:
                earlier.end(tree.kill)
            child.start(AgentRoute.CHILD, self._settings.silence, self._resources.environ, stdin)

        self._child = child
        self._connect(0, child.messages, child.beats)
        self._aside(launch)

    def close(self, parted: Collection[int]) -> None:
        super().close(parted)
        if self._child is not None and not (0 in parted and self._child.has_ended(EXIT_TIMEOUT)):
            self._child.end(tree.stop)


class UnderLauncher(LocalAgent):
    """Each rank of the launch that started this script has an agent as its child. One socket leads to the others."""

    def __init__(self, resources: FarmNodes, settings: Settings, world: World) -> None:
        super().__init__(resources, settings)
        if world.in_use:
            raise FarmError("Under a launcher only one farm can be open at a time. Close the other first.")
        self._world = world
        self._nodes = {rank: node for node, rank in enumerate(resources.ranks)}
        self._tunnel: frames.Channel | None = None
        self._has_started = False

    def attach(self, loop: Loop, coordinator: Coordinator) -> None:
        super().attach(loop, coordinator)
        self._world.in_use = True

    def start(self, nodes: list[int]) -> None:
        if self._has_started:
            self._aside(lambda: self._give_up(nodes))
            return
        self._has_started = True
        if 0 in self._nodes:
            super().start([0])
        if (hub := self._world.hub) is None:
            return
        ours, theirs = socket.socketpair()
        self._tunnel = frames.Channel(self._loop, ours, self._from_tunnel, lambda: None)
        for rank, node in self._nodes.items():
            if rank:
                self._links[node] = _RankLink(self._tunnel, rank)
                self._unheard.add(node)
                self._tunnel.send(-rank, [str(self._settings.silence).encode()])
        self._aside(lambda: hub.carry(theirs))

    def _give_up(self, nodes: list[int]) -> None:
        for node in nodes:  # which may be on this host
            tree.kill(tasks_token(self._settings, node))
        why = "under a launcher, no new agent can be started"
        self._post(self._coordinator.agents.start_failed, nodes, why, is_alone=True)

    def _from_tunnel(self, number: int, frame: Buffer) -> None:
        if not number:
            self._handle(self._coordinator.receive, HERE, frames.decode(frame))
        elif (node := self._nodes[abs(number)]) in self._links:
            self._on_frame(node, frame) if number > 0 else self._on_beats(node, bytes(frame))

    def flush(self) -> float:
        if self._tunnel is not None:  # a part of a large frame may have come
            self._used.add(self._tunnel)
        return super().flush()

    def close(self, parted: Collection[int]) -> None:
        if self._tunnel is not None:
            self._tunnel.close()
        super().close(parted)
        self._world.in_use = False
