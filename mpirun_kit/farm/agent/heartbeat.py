"""Keeps an agent alive: both ends of its connection for beats.

Every agent is the fork of a process that only beats for it. A beat counts once it has reached the coordinator's node.
The coordinator reads all that has come before it calls a node silent, so it needs to answer nothing, and may itself be
suspended or waiting for a disk.
"""

import array
import collections
import contextlib
import enum
import fcntl
import mmap
import signal
import socket
import termios
import time
from collections.abc import Callable

from mpirun_kit.farm.wire import frames
from mpirun_kit.farm.wire.blobs import Buffer
from mpirun_kit.farm.wire.loop import Loop
from mpirun_kit.process import descriptors, proc_table, tree
from mpirun_kit.units import ending

_SHARE = 0.75  # of the silence after which the coordinator drops a node

ALIVE, IN_DISK_WAIT, LAST_WORDS = b".", b",", b"\0"  # what a connection for beats carries
_ACKNOWLEDGED_WITHIN = 0.02  # seconds, usually
_LAST_WORDS_WITHIN = 1.0  # seconds between the end of an agent's messages and that of its beats


class Lease:
    """The time, on this node's monotonic clock, until which tasks may run. It is in memory that a fork shares."""

    def __init__(self, silence: float) -> None:
        self._length = _SHARE * silence
        self._until = memoryview(mmap.mmap(-1, 8)).cast("d")
        self.renew(time.monotonic())

    def holds(self) -> bool:
        return time.monotonic() < self._until[0]

    def renew(self, sent_at: float) -> None:
        """Count a beat that left at ``sent_at`` and has arrived. The time is this node's, so no clocks are compared."""
        self._until[0] = sent_at + self._length


class AgentRoute(enum.Enum):
    """How an agent's two connections reach the coordinator."""

    CHILD = "it has inherited them from the coordinator's process"
    TUNNEL = "it has inherited them from a rank, which sends each beat back once rank 0 has it"
    LAUNCHED = "a launcher has started it, and it makes them itself"


def _read(sock: socket.socket) -> bytes | None:
    """What has come, or None once the connection has ended."""
    try:
        return sock.recv(1 << 16) or None
    except BlockingIOError:
        return b""
    except OSError:
        return None


class Heartbeat:
    """Beats on ``sock`` for an agent, and freezes it and its tasks, which ``token`` marks, while it has no lease."""

    def __init__(self, sock: socket.socket, route: AgentRoute, agent: int, token: str, lease: Lease) -> None:
        self._socket = sock
        self._is_tunnelled = route is AgentRoute.TUNNEL
        self._agent = agent
        self._token = token
        self._lease = lease
        self._loop = Loop()
        self._on_the_way: collections.deque[float] = collections.deque()  # when each such beat left
        self._frozen: list[proc_table.Process] = []
        self._is_hung_up = False

    def run(self, interval: float) -> None:
        """Beat every so many seconds until the agent has ended, and then say how it ended."""
        statuses: list[int] = []
        self._socket.setblocking(False)
        self._loop.watch(self._socket.fileno(), self._listen)
        self._loop.on_exit(self._agent, lambda status, _: statuses.append(status))
        self._tick(interval)
        while not statuses:
            self._loop.step(interval)
        if statuses[0] and self._is_tunnelled:  # no new agent will come to do it
            tree.kill(self._token)
        with contextlib.suppress(OSError):
            self._socket.send(LAST_WORDS + f"its process {ending(statuses[0])}".encode())

    @property
    def _agent_state(self) -> str:
        """As in ``proc_table``. One that is frozen here counts as sleeping."""
        process = proc_table.find(self._agent)
        return "sleeping" if process is None or self._frozen else process.state

    def _tick(self, interval: float) -> None:
        if self._is_hung_up:
            return
        self._loop.later(interval, lambda: self._tick(interval))
        if (state := self._agent_state) != "stopped":
            self._beat(IN_DISK_WAIT if state == "disk-sleep" else ALIVE)
        if not self._lease.holds():
            self._freeze()

    def _beat(self, beat: bytes) -> None:
        now = time.monotonic()
        try:
            self._socket.send(beat)
        except BlockingIOError:  # a Unix socket fills while its reader is suspended
            if self._is_tunnelled:
                return
        except OSError:  # which _listen finds next
            return
        self._on_the_way.append(now)
        if not self._is_tunnelled and len(self._on_the_way) == 1:
            self._await_acknowledgement()

    def _await_acknowledgement(self) -> None:
        """Count the beats once the coordinator's kernel has them."""
        unacknowledged = array.array("i", [0])
        if self._socket.family != socket.AF_UNIX:
            fcntl.ioctl(self._socket, termios.TIOCOUTQ, unacknowledged)
        if unacknowledged[0]:
            self._loop.later(_ACKNOWLEDGED_WITHIN, self._await_acknowledgement)
        elif _read(self._socket) is not None:  # a reset empties the queue too
            self._count(len(self._on_the_way))

    def _listen(self) -> None:
        if (sent_back := _read(self._socket)) is not None:
            self._count(len(sent_back))
            return
        self._is_hung_up = True
        self._loop.forget(self._socket.fileno())
        # Without a lease the tasks may be running elsewhere, and get no last word.
        if not self._lease.holds() or self._agent_state == "stopped":
            tree.kill(self._token, [self._agent])

    def _count(self, arrived: int) -> None:
        """Renew the lease by so many beats, and thaw what was frozen if it then holds."""
        for _ in range(arrived):
            self._lease.renew(self._on_the_way.popleft())
        if self._lease.holds():
            frozen, self._frozen = self._frozen, []
            for process in frozen:
                process.send(signal.SIGCONT)

    def _freeze(self) -> None:
        for _ in range(10):  # the tree may fork while it is stopped
            known = {process.pid for process in self._frozen}
            fresh = [process for process in tree.members(self._token, [self._agent]) if process.pid not in known]
            if not fresh:
                break
            for process in fresh:
                process.send(signal.SIGSTOP)
            self._frozen += fresh


class Link:
    """The far ends of an agent's two connections.

    ``on_beats`` is given beats as they come. Last of all it is given ``LAST_WORDS`` and why the agent has gone.
    """

    number = 0  # of its frames on the channel

    def __init__(
        self,
        loop: Loop,
        messages: socket.socket,
        beats: socket.socket,
        on_frame: Callable[[Buffer], object],
        on_beats: Callable[[bytes], object],
    ) -> None:
        self._loop = loop
        self._on_beats = on_beats
        self.beats = beats
        self.channel = frames.Channel(
            loop, messages, lambda _, frame: on_frame(frame), lambda: loop.later(_LAST_WORDS_WITHIN, self._end)
        )
        beats.setblocking(False)
        loop.watch(descriptors.private(beats.fileno()), self._read_beats)

    def _read_beats(self) -> None:
        if (data := _read(self.beats)) is None:
            self._end()
        elif LAST_WORDS in data:
            self._end(data.partition(LAST_WORDS)[2])
        elif data:
            self._on_beats(data)

    def _end(self, why: bytes = b"its connection closed") -> None:
        if self.beats.fileno() >= 0:
            while self.channel.pump():
                pass
            self.close()
            self._on_beats(LAST_WORDS + why)

    def close(self) -> None:
        self.channel.close()
        if self.beats.fileno() >= 0:
            self._loop.forget(descriptors.release(self.beats.fileno()))
            self.beats.close()
