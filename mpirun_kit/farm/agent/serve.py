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
from typing import TYPE_CHECKING

from mpirun_kit.farm.agent.dispatch import Agent
from mpirun_kit.farm.agent.mpi_link import EAGER, Peers, Tag
from mpirun_kit.farm.agent.outbox import beat_interval
from mpirun_kit.farm.wire import frames
from mpirun_kit.farm.wire.blobs import Buffer
from mpirun_kit.farm.wire.loop import Loop
from mpirun_kit.farm.wire.messages import FromAgent, ToAgent

if TYPE_CHECKING:
    from mpi4py import MPI

_QUIET_POLL = 0.02
_NOTHING = frames.encode([])
_EXTEND = frames.encode([("extend",)])


class Relay:
    """One rank's part in one farm. ``sock`` leads to the coordinator, and is rank 0's alone."""

    def __init__(self, sock: socket.socket | None, comm: MPI.Comm | None) -> None:
        self.loop = Loop()
        self._size = comm.size if comm else 1
        self._peers = Peers(comm, self._from_peer) if comm and self._size > 1 else None
        self._channel = sock and frames.Channel(self.loop, sock, self._from_coordinator, self._end)
        self._agent: Agent | None = None
        self._ended = 0
        self._heard: set[int] = set()  # ranks, since the last round of leases

    def tell(self, message: FromAgent) -> None:
        self._send([message])

    def _send(self, messages: list[FromAgent]) -> None:
        if self._channel:
            self._channel.queue(0, frames.encode(messages))
        elif self._peers and not self._ended:
            self._peers.send(0, frames.encode(messages))

    def _backlog(self) -> int:
        return self._channel.backlog if self._channel else self._peers.backlog if self._peers else 0

    def _from_coordinator(self, rank: int, payload: Buffer) -> None:
        for peer in range(1, self._size) if rank == frames.WORLD else [rank] * (rank > 0):
            assert self._peers is not None
            self._peers.send(peer, [payload])
        if rank <= 0:
            self._receive(frames.decode(payload))

    def _from_peer(self, rank: int, tag: int, payload: Buffer) -> None:
        if self._channel:
            self._heard.add(rank)
            self._channel.queue(rank, _NOTHING if tag == Tag.PART else [payload])
        elif tag in (Tag.WHOLE, Tag.PART):
            self._receive(frames.decode(payload) if tag == Tag.WHOLE else [("extend",)])
        else:
            self._ended = tag
            self._receive([("abort", signal.SIGTERM)])

    def _receive(self, messages: list[ToAgent]) -> None:
        if self._agent is None:
            for message in messages:
                if message[0] == "setup":
                    self._agent = Agent(self.loop, message[1], self._send, self._backlog)
                    if self._channel:
                        self._extend_leases(beat_interval(message[1].silence))
        if self._agent is not None:
            self._agent.receive(messages)

    def _extend_leases(self, every: float) -> None:
        """A caller that is suspended, or busy in a library, drops no node. So its agents need not stop."""
        if self._ended:
            return
        self.loop.later(every, lambda: self._extend_leases(every))
        self._receive([("extend",)])
        for rank in range(1, self._size) if self._backlog() >= frames.BACKLOG else self._heard:
            assert self._peers is not None
            self._peers.send(rank, _EXTEND)
        self._heard = set()

    def _end(self) -> None:
        """The coordinator has gone, by design or not."""
        self._ended = Tag.END
        self._receive([("abort", signal.SIGTERM)])
        for rank in range(1, self._size):
            assert self._peers is not None
            self._peers.send(rank, [], Tag.END)

    def serve(self, names: list[str] | None) -> int:
        """Run until the farm ends, and return the tag that ended it. Rank 0 first announces the hosts."""
        if self._channel:
            self._channel.send(frames.WORLD, frames.encode(names or []))
        try:
            self._run()
            deadline = time.monotonic() + 2
            while self._peers and not self._peers.idle and time.monotonic() < deadline:
                self._peers.poll(receive=bool(self._channel))
                time.sleep(0.001)
        finally:
            if self._agent is not None:
                self._agent.close()
            if self._channel:
                self._channel.close()
            self.loop.close()
        return self._ended

    def _run(self) -> None:
        peers = self._peers
        channel = self._channel
        active = time.monotonic()
        while not self._ended or (self._agent is not None and not self._agent.finished):
            if peers is None:
                self.loop.step(60)
            else:
                wait = min((time.monotonic() - active) / 8, _QUIET_POLL)
                moved = self.loop.step(wait if wait > 0.0002 else 0)
                if channel or not self._ended:
                    moved |= peers.poll(not channel or channel.backlog < frames.BACKLOG)
                if moved:
                    active = time.monotonic() - 0.002 * (peers.backlog <= EAGER)
            if self._agent is not None:
                self._agent.act()
            if channel and channel.backlog:
                channel.flush()


def hide_descriptors() -> None:
    """Keep the launcher's and MPI's descriptors from tasks: a daemon that held one would keep the launch waiting."""
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            if int(name) > 2:
                os.set_inheritable(int(name), False)


def main() -> None:
    """An agent. Its argument is the gate's address or, if no launcher started it, the descriptor of its socket."""
    signal.signal(signal.SIGINT, lambda *_: None)  # the coordinator hears Ctrl-C too, and says what to do
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # where it is ignored, no child has a status
    comm, names = None, [os.uname().nodename]
    try:
        if sys.argv[1].isdigit():
            sock: socket.socket | None = socket.socket(fileno=int(sys.argv[1]))
        else:
            import mpi4py

            mpi4py.rc.thread_level = "funneled"
            from mpi4py import MPI

            from mpirun_kit.farm.wire import auth

            comm = MPI.COMM_WORLD
            names = comm.gather(names[0]) or []
            sock = auth.enter(sys.argv[1], os.environ[auth.SECRET]) if names else None
        hide_descriptors()
        Relay(sock, comm).serve(names)
    except BaseException as error:
        print(f"mpirun-kit: the agent on {os.uname().nodename} failed: {error!r}", file=sys.stderr, flush=True)
        os._exit(70)  # MPI_Finalize would wait for the others
