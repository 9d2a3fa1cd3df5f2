"""Starts an agent as a child, and carries a rank's agent's two connections to rank 0 through MPI.

Rank 0 has one socket to the coordinator for all ranks. On it a frame under a rank's number is one of that agent's
messages, and a frame under the negative number is for or from its connection for beats.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import os
import socket
import subprocess
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from mpirun_kit.farm.agent.heartbeat import ALIVE, AgentRoute, Link
from mpirun_kit.farm.wire import frames
from mpirun_kit.farm.wire.blobs import Buffer
from mpirun_kit.farm.wire.loop import Loop
from mpirun_kit.process import tree

if TYPE_CHECKING:
    from mpi4py import MPI

EXIT_TIMEOUT = 5.0  # seconds for agents that have said goodbye to end by themselves
_PIECE = 1 << 24
_EAGER = 4096  # bytes that are sent without waiting for the receiver
_QUIET_POLL = 0.02


class ChildAgent:
    """An agent that this process starts. It hears of this process's death by ``messages`` and ``beats``."""

    def __init__(self) -> None:
        self.beats, their_beats = socket.socketpair()
        self.messages, their_messages = socket.socketpair()
        self._theirs = their_beats, their_messages
        self._token = tree.new_token()
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, route: AgentRoute, silence: float, environ: Mapping[str, str], stdin: int | None = None) -> None:
        numbers = [sock.fileno() for sock in self._theirs]
        words = tree.python_call("farm.agent.serve", route.name, str(silence), *map(str, numbers))
        env = {**environ, tree.MARK: tree.marked(environ, self._token)}
        with self._theirs[0], self._theirs[1]:
            self._process = subprocess.Popen(words, stdin=stdin, env=env, pass_fds=numbers)

    def has_ended(self, within: float) -> bool:
        try:
            if self._process is not None:
                self._process.wait(within)
        except subprocess.TimeoutExpired:
            return False
        return True

    def end(self, how: Callable[[str, list[int]], object]) -> None:
        """End it and all that it has started, by ``tree.stop`` or ``tree.kill``."""
        if self._process is not None:
            how(self._token, [] if self.has_ended(0) else [self._process.pid])
            self.has_ended(1)


class _Tag(enum.IntEnum):
    """The kinds of MPI message between rank 0 and the others."""

    FRAME = 1  # of an agent's messages, or the last piece of a large one
    PIECE = 2  # any other piece
    BEATS = 3  # bytes of an agent's connection for beats. Rank 0 sends them back
    OPEN = 4  # start an agent, with this silence
    CLOSE = 5  # hang up on it. The rank sends this back, after all that it had sent for that agent
    SIGNALLED = 6  # a frame from the rank itself
    GOODBYE = 7  # the script has ended


class _Peers:
    """Sends to other ranks and receives from them, in order and without ever blocking."""

    def __init__(self, comm: MPI.Comm, deliver: Callable[[int, int, frames.Payload], object]) -> None:
        """``deliver`` is given a rank, a tag and the data. A ``PIECE``'s data comes only with the last piece."""
        from mpi4py import MPI

        self._comm = comm
        self._deliver = deliver
        self._status = MPI.Status()
        self._test_some = MPI.Request.Testsome
        self._sending: list[MPI.Request] = []
        self._sent: list[Buffer] = []
        self._receiving: dict[int, collections.deque[tuple[MPI.Request, int, memoryview]]] = {}
        self._pieces: dict[int, list[Buffer]] = {}
        self._active = time.monotonic()
        self.backlog = 0

    def send(self, rank: int, tag: _Tag, data: Buffer = b"") -> None:
        while len(data) > _PIECE:
            self.send(rank, _Tag.PIECE, memoryview(data)[:_PIECE])
            data = memoryview(data)[_PIECE:]
        # A larger send completes only once it is received, which holds a fast writer back.
        send = self._comm.Issend if len(data) > _EAGER else self._comm.Isend
        self._sending.append(send(data, rank, tag))
        self._sent.append(data)
        self.backlog += len(data)

    def step(self, loop: Loop, receive: bool = True) -> None:
        """Run a step of ``loop``, and poll MPI: less often the longer it is quiet, since a blocked receive spins."""
        wait = min((time.monotonic() - self._active) / 8, _QUIET_POLL)
        if loop.step(wait if wait > 0.0002 else 0) | self._poll(receive):
            self._active = time.monotonic() - 0.002 * (self.backlog <= _EAGER)

    def finish(self, within: float, is_expecting: Callable[[], object] = bool) -> None:
        """Poll until all has been sent and nothing is expected."""
        deadline = time.monotonic() + within
        self._poll()
        while (self._sending or is_expecting()) and time.monotonic() < deadline:
            time.sleep(0.001)
            self._poll()

    def _poll(self, receive: bool = True) -> bool:
        """Return whether anything moved."""
        if self._sending and (done := self._test_some(self._sending)):
            for index in sorted(done, reverse=True):
                del self._sending[index]
                self.backlog -= len(self._sent.pop(index))
        status = self._status
        for _ in range(1024 if receive else 0):
            # A probe that finds nothing drives MPI's progress, and only the next one sees what that brought.
            if not (message := self._comm.Improbe(status=status) or self._comm.Improbe(status=status)):
                break
            data = frames.room_for(status.Get_count())
            queue = self._receiving.setdefault(status.source, collections.deque())
            queue.append((message.Irecv(data), status.tag, data))
        moved = bool(self._receiving)
        for rank, queue in list(self._receiving.items()):
            while queue and queue[0][0].Test():
                _, tag, data = queue.popleft()
                self._pieces.setdefault(rank, []).append(data)
                self._deliver(rank, tag, () if tag == _Tag.PIECE else self._pieces.pop(rank))
            if not queue:
                del self._receiving[rank]
        return moved or self.backlog > _EAGER


class Hub:
    """Rank 0's end of the tunnel. It serves one farm after another."""

    def __init__(self, comm: MPI.Comm) -> None:
        self._others = range(1, comm.size)
        self._peers = _Peers(comm, self._from_rank)
        self._coordinator: frames.Channel | None = None
        self._open: set[int] = set()
        self._closing: collections.Counter[int] = collections.Counter()  # what these send is an earlier agent's

    def carry(self, sock: socket.socket) -> None:
        """Carry frames between the ranks and ``sock`` until the coordinator closes it, by design or not."""
        with contextlib.closing(Loop()) as loop:
            self._coordinator = channel = frames.Channel(loop, sock, self._from_coordinator, lambda: None)
            while not channel.closed:
                self._peers.step(loop, receive=channel.backlog < frames.BACKLOG)
                if channel.backlog:
                    channel.flush()
        self._coordinator = None
        for rank in list(self._open):
            self._hang_up(rank)
        self._peers.finish(2)

    def dismiss(self) -> None:
        """Let the other ranks exit."""
        for rank in self._others:
            self._peers.send(rank, _Tag.GOODBYE)
        self._peers.finish(5, self._closing.total)

    def _from_coordinator(self, number: int, frame: Buffer) -> None:
        if number > 0:
            self._peers.send(number, _Tag.FRAME, frame)
        elif frame:
            self._open.add(-number)
            self._peers.send(-number, _Tag.OPEN, frame)
        else:
            self._hang_up(-number)

    def _hang_up(self, rank: int) -> None:
        self._open.discard(rank)
        self._closing[rank] += 1
        self._peers.send(rank, _Tag.CLOSE)

    def _from_rank(self, rank: int, tag: int, data: frames.Payload) -> None:
        if tag == _Tag.CLOSE:
            self._closing[rank] -= 1
        elif self._coordinator is None or self._closing[rank]:
            return
        elif tag == _Tag.FRAME:
            self._coordinator.queue(rank, data)
        elif tag == _Tag.PIECE:  # its beats are behind the rest of the frame
            self._coordinator.queue(-rank, [ALIVE])
        elif tag == _Tag.BEATS:
            self._coordinator.queue(-rank, data)
            self._peers.send(rank, _Tag.BEATS, data[0])
        else:
            self._coordinator.queue(0, data)


class Spoke:
    """Another rank's end of the tunnel. It has an agent as its child for as long as a farm wants one."""

    def __init__(self, comm: MPI.Comm) -> None:
        self._loop = Loop()
        self._peers = _Peers(comm, self._from_hub)
        self._agent: ChildAgent | None = None
        self._link: Link | None = None
        self._is_dismissed = False

    def serve(self) -> None:
        """Run until rank 0's script ends."""
        while not self._is_dismissed:
            self._peers.step(self._loop)
            if self._link is not None:
                if self._link.channel.backlog:
                    self._link.channel.flush()
                self._link.channel.listen(self._peers.backlog < frames.BACKLOG)
        self._peers.finish(2)

    def on_signal(self, number: int, _: object) -> None:
        """Tell rank 0, which stops the farm in good order and needs this rank for that."""
        [frame] = frames.encode([("signalled", number)])
        self._loop.post(lambda: self._peers.send(0, _Tag.SIGNALLED, frame))

    def _from_hub(self, _: int, tag: int, data: frames.Payload) -> None:
        if tag == _Tag.OPEN:
            self._start(silence=float(bytes(data[0])))
        elif tag == _Tag.CLOSE:
            self._peers.send(0, _Tag.CLOSE)
            self._hang_up()
        elif tag == _Tag.GOODBYE:
            self._is_dismissed = True
            self._hang_up()
        elif tag == _Tag.FRAME and self._link is not None:
            self._link.channel.queue(0, data)
        elif tag == _Tag.BEATS and self._link is not None:
            with contextlib.suppress(OSError):  # a beat that is not sent back only makes the lease shorter
                self._link.beats.send(data[0])

    def _start(self, silence: float) -> None:
        self._agent = agent = ChildAgent()
        agent.start(AgentRoute.TUNNEL, silence, os.environ)
        self._link = Link(
            self._loop,
            agent.messages,
            agent.beats,
            lambda frame: self._peers.send(0, _Tag.FRAME, frame),
            lambda beats: self._peers.send(0, _Tag.BEATS, beats),
        )

    def _hang_up(self) -> None:
        if self._agent is not None and self._link is not None:
            self._link.close()
            if not self._agent.has_ended(EXIT_TIMEOUT):
                self._agent.end(tree.stop)
        self._agent = self._link = None
