"""Joins agents to the coordinator. Rank 0 holds the socket, and passes the other ranks' frames on by MPI.

A blocked MPI receive burns a whole core, so MPI is polled, less often the longer it is quiet.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from mpirun_kit.farm import gate, wire
from mpirun_kit.farm.loop import Loop
from mpirun_kit.farm.node.agent import Agent

if TYPE_CHECKING:
    from mpi4py import MPI

BEAT = 1.0
PART, WHOLE, END, GOODBYE = 1, 2, 3, 4  # tags: some of a frame, the rest of it, the farm's end, the script's
_PIECE = 1 << 24
_QUIET_POLL = 0.02


class Peers:
    """Frames over MPI, without ever blocking."""

    def __init__(self, comm: MPI.Comm, deliver: Callable[[int, int, bytes], object]) -> None:
        from mpi4py import MPI

        self._comm, self._deliver, self._status = comm, deliver, MPI.Status()
        self._test_some = MPI.Request.Testsome
        self._sending: list[MPI.Request] = []
        self._sent: list[memoryview] = []
        self._receiving: dict[int, deque[tuple[MPI.Request, int, bytearray]]] = {}
        self._parts: dict[int, bytearray] = {}
        self.backlog = 0

    def send(self, rank: int, payload: bytes, tag: int = WHOLE) -> None:
        for start in range(0, len(payload) or 1, _PIECE):
            piece = memoryview(payload)[start : start + _PIECE]
            # A large send completes only once it is received, which holds a fast writer back.
            send = self._comm.Issend if len(piece) > 4096 else self._comm.Isend
            self._sending.append(send(piece, rank, tag if start + _PIECE >= len(payload) else PART))
            self._sent.append(piece)
            self.backlog += len(piece)

    @property
    def idle(self) -> bool:
        return not self._sending

    def poll(self, receive: bool) -> bool:
        """Return whether anything moved."""
        moved = False
        if self._sending and (done := self._test_some(self._sending)):
            for index in sorted(done, reverse=True):
                del self._sending[index]
                self.backlog -= len(self._sent.pop(index))
        for _ in range(1024 if receive else 0):
            # A probe that finds nothing drives MPI's progress, and only the next one sees what that brought.
            if not (message := self._comm.Improbe(status=self._status) or self._comm.Improbe(status=self._status)):
                break
            buffer = bytearray(self._status.Get_count())
            entry = message.Irecv(buffer), self._status.tag, buffer
            self._receiving.setdefault(self._status.source, deque()).append(entry)
        for rank, queue in list(self._receiving.items()):
            moved = True
            while queue and queue[0][0].Test():
                _, tag, buffer = queue.popleft()
                if tag == PART or rank in self._parts:
                    self._parts.setdefault(rank, bytearray()).extend(buffer)
                if tag != PART:
                    self._deliver(rank, tag, bytes(self._parts.pop(rank, buffer)))
            if not queue:
                del self._receiving[rank]
        return moved or self.backlog > 4096


class Relay:
    """One rank's part in one farm. ``sock`` leads to the coordinator, and is rank 0's alone."""

    def __init__(self, sock: socket.socket | None, comm: MPI.Comm | None) -> None:
        self.loop = Loop()
        self._size = comm.size if comm else 1
        self._peers = Peers(comm, self._from_peer) if comm and self._size > 1 else None
        self._channel = sock and wire.Channel(self.loop, sock, self._from_coordinator, self._end)
        self.agent = Agent(self.loop, self._send, self._backlog)
        self._ended = 0
        self._heard = False

    def _send(self, messages: list[wire.Message]) -> None:
        if self._channel:
            self._channel.queue(0, wire.encode(messages))
        elif self._peers and not self._ended:
            self._peers.send(0, wire.encode(messages))

    def _backlog(self) -> int:
        return self._channel.backlog if self._channel else self._peers.backlog if self._peers else 0

    def _from_coordinator(self, rank: int, payload: bytes) -> None:
        for peer in range(1, self._size) if rank == wire.WORLD else [rank] * (rank > 0):
            assert self._peers is not None
            self._peers.send(peer, payload)
        if rank <= 0:
            self._receive(payload)

    def _from_peer(self, rank: int, tag: int, payload: bytes) -> None:
        if self._channel:
            self._channel.queue(rank, payload)
        elif tag == WHOLE:
            self._receive(payload)
        else:
            self._ended = tag
            self.agent.receive([("abort",)])

    def _receive(self, payload: bytes) -> None:
        if not self._heard:
            self._heard = True
            self.loop.later(BEAT, self._beat)
        self.agent.receive(wire.decode(payload))

    def _beat(self) -> None:
        if not self.agent.finished:
            self.agent.tell(("beat",), urgent=True)
            self.loop.later(BEAT, self._beat)

    def _end(self) -> None:
        """The coordinator has gone, by design or not."""
        self._ended = END
        self.agent.receive([("abort",)])
        for rank in range(1, self._size if self._peers else 0):
            assert self._peers is not None
            self._peers.send(rank, b"", END)

    def serve(self, names: list[str] | None) -> int:
        """Run until the farm ends, and return the tag that ended it. Rank 0 first announces the hosts."""
        if self._channel:
            self._channel.send(wire.WORLD, wire.encode([("hello", names)]))
        active = time.monotonic()
        try:
            while not (self._ended and self.agent.finished):
                wait = min((time.monotonic() - active) / 8, _QUIET_POLL) if self._peers else 60
                moved = self.loop.step(wait if wait > 0.0002 else 0)
                if self._peers and not (self._ended and not self._channel):
                    moved |= self._peers.poll(self._backlog() < wire.BACKLOG or not self._channel)
                if moved:
                    active = time.monotonic() - 0.002 * (not self._peers or self._peers.backlog <= 4096)
                self.agent.flush()
                if self._channel:
                    self._channel.flush()
            deadline = time.monotonic() + 2
            while self._peers and not self._peers.idle and time.monotonic() < deadline:
                self._peers.poll(receive=bool(self._channel))
                time.sleep(0.001)
        finally:
            self.agent.close()
            if self._channel:
                self._channel.close()
            self.loop.close()
        return self._ended


def hide_descriptors() -> None:
    """Keep the launcher's and MPI's descriptors from tasks: a daemon that held one would keep the launch waiting."""
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            if int(name) > 2:
                os.set_inheritable(int(name), False)


def main() -> None:
    """An agent. Its arguments are the gate's address, and "mpi" if a launcher started it."""
    signal.signal(signal.SIGINT, lambda *_: None)  # the coordinator hears Ctrl-C too, and says what to do
    comm, names = None, [os.uname().nodename]
    try:
        if sys.argv[2:]:
            import mpi4py

            mpi4py.rc.thread_level = "funneled"
            from mpi4py import MPI

            comm = MPI.COMM_WORLD
            names = comm.gather(names[0]) or []
        hide_descriptors()
        Relay(gate.enter(sys.argv[1], os.environ[gate.SECRET]) if names else None, comm).serve(names)
    except BaseException as error:
        print(f"mpirun_kit: the agent on {os.uname().nodename} failed: {error!r}", file=sys.stderr, flush=True)
        os._exit(70)  # MPI_Finalize would wait for the others
