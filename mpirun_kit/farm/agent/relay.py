"""A rank's part in a farm that runs under a launcher.

Each rank has its agent as a child, keeps its lease, and carries its frames by MPI. Rank 0 has the coordinator's socket.
A blocked MPI receive burns a whole core, so MPI is polled, less often the longer it is quiet.
"""

from __future__ import annotations

import socket
import struct
import subprocess
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from mpirun_kit.farm.agent import lease as leases
from mpirun_kit.farm.agent.lease import Lease, LeaseKeeper
from mpirun_kit.farm.agent.mpi_link import EAGER, Peers, Tag
from mpirun_kit.farm.wire import frames
from mpirun_kit.farm.wire.blobs import Buffer
from mpirun_kit.farm.wire.loop import Loop
from mpirun_kit.farm.wire.messages import FromAgent
from mpirun_kit.process import tree
from mpirun_kit.units import ending

if TYPE_CHECKING:
    from mpi4py import MPI

CONTROL = -1  # in place of a rank: a frame between the coordinator and rank 0's relay, with a rank and a reason
_QUIET_POLL = 0.02
_TIME = struct.Struct("<d")
_ALIVE = frames.encode([("beat", False)])


class Relay:
    """One rank's part in one farm. ``sock`` leads to the coordinator, and is rank 0's alone."""

    def __init__(self, sock: socket.socket | None, comm: MPI.Comm | None, environ: Mapping[str, str]) -> None:
        self.loop = Loop()
        self.environ = environ
        self.silence = leases.silence_of(environ)
        self._size = comm.size if comm else 1
        self._peers = Peers(comm, self._from_peer) if comm and self._size > 1 else None
        self._coordinator = sock and frames.Channel(self.loop, sock, self._from_coordinator, self._end_all)
        self._agent: _OwnAgent | None = None
        self._dropped: set[int] = set()
        self._ended = 0

    def tell(self, message: FromAgent) -> None:
        self._to_coordinator(frames.encode([message]))

    def _to_coordinator(self, payload: frames.Payload) -> None:
        if self._coordinator:
            self._coordinator.queue(0, payload)
        elif self._peers and not self._ended:
            self._peers.send(0, payload)

    def _to_agent(self, payload: Buffer) -> None:
        if self._agent is None:
            self._agent = _OwnAgent(self)
            self._beat()
        self._agent.channel.queue(0, [payload])

    def from_agent(self, _: int, payload: Buffer) -> None:
        self._to_coordinator([payload])

    def agent_ended(self, why: str) -> None:
        if self._coordinator:
            self._coordinator.queue(CONTROL, frames.encode([0, why]))
        elif self._peers and not self._ended:
            self._peers.send(0, [why.encode()], Tag.GONE)

    def _beat(self) -> None:
        assert self._agent is not None
        if self._ended or self._agent.has_ended:
            return
        self.loop.later(leases.beat_interval(self.silence), self._beat)
        if self._agent.keeper.agent_state != "stopped":
            if self._coordinator:
                self._coordinator.queue(0, _ALIVE)
                self._agent.keeper.renew(time.monotonic())
            elif self._peers:
                self._peers.send(0, [_TIME.pack(time.monotonic())], Tag.BEAT)
        self._agent.keeper.enforce()

    def _from_coordinator(self, rank: int, payload: Buffer) -> None:
        if rank == CONTROL:
            self._drop(frames.decode(payload)[0])
        elif not rank:
            self._to_agent(payload)
        elif self._peers:
            self._peers.send(rank, [payload])

    def _drop(self, rank: int) -> None:
        if rank not in self._dropped:
            self._dropped.add(rank)
            if rank and self._peers:
                self._peers.send(rank, [], Tag.END)
            elif self._agent is not None:
                self._agent.hang_up()

    def _from_peer(self, rank: int, tag: int, payload: Buffer) -> None:
        assert self._peers is not None
        if not self._coordinator:
            self._from_rank_0(tag, payload)
        elif tag == Tag.GONE:
            self._coordinator.queue(CONTROL, frames.encode([rank, bytes(payload).decode()]))
        elif rank not in self._dropped:
            self._coordinator.queue(rank, [payload] if tag == Tag.WHOLE else _ALIVE)
            if tag == Tag.BEAT:
                self._peers.send(rank, [payload], Tag.BEAT)

    def _from_rank_0(self, tag: int, payload: Buffer) -> None:
        if tag == Tag.WHOLE:
            self._to_agent(payload)
        elif tag == Tag.BEAT and self._agent is not None:
            self._agent.keeper.renew(_TIME.unpack(payload)[0])
        elif tag in (Tag.END, Tag.GOODBYE):
            self._ended = max(self._ended, tag)
            if self._agent is not None:
                self._agent.hang_up()

    def _end_all(self) -> None:
        """The coordinator has gone, by design or not."""
        self._ended = Tag.END
        for rank in range(self._size):
            self._drop(rank)

    def serve(self) -> int:
        """Run until the farm ends, and return the tag that ended it."""
        try:
            self._run()
            deadline = time.monotonic() + 2
            while self._peers and not self._peers.idle and time.monotonic() < deadline:
                self._peers.poll(receive=bool(self._coordinator))
                time.sleep(0.001)
        finally:
            if self._agent is not None:
                self._agent.close()
            if self._coordinator:
                self._coordinator.close()
            self.loop.close()
        return self._ended

    def _run(self) -> None:
        peers = self._peers
        coordinator = self._coordinator
        active = time.monotonic()
        while not self._ended or (self._agent is not None and not self._agent.has_ended):
            if peers is None:
                self.loop.step(60)
            else:
                wait = min((time.monotonic() - active) / 8, _QUIET_POLL)
                moved = self.loop.step(wait if wait > 0.0002 else 0)
                if coordinator or not self._ended:
                    moved |= peers.poll(receive=not coordinator or coordinator.backlog < frames.BACKLOG)
                if moved:
                    active = time.monotonic() - 0.002 * (peers.backlog <= EAGER)
            for channel in (coordinator, self._agent and self._agent.channel):
                if channel and channel.backlog:
                    channel.flush()
            if self._agent is not None:
                backlog = coordinator.backlog if coordinator else peers.backlog if peers else 0
                self._agent.channel.listen(backlog < frames.BACKLOG)


class _OwnAgent:
    """A rank's child. It is a process of its own, so that no start of a program can hold up the beats."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self.has_ended = False
        self._lease = Lease()
        self._lease.extend_to(time.monotonic() + leases.SHARE * relay.silence)
        self._token = token = tree.new_token()
        ours, self._process = start_child(token, None, self._lease, relay.environ)
        self.keeper = LeaseKeeper(self._lease, self._process.pid, token, relay.silence)
        self.channel = frames.Channel(relay.loop, ours, relay.from_agent, lambda: None)
        relay.loop.on_exit(self._process.pid, lambda status, _: self._ended(status))

    def _ended(self, status: int) -> None:
        self._process.returncode = status
        while self.channel.pump():
            pass
        self.has_ended = True
        if status:
            tree.kill(self._token)
        self._relay.agent_ended(f"its process {ending(status)}")

    def hang_up(self) -> None:
        if not self.has_ended:
            self.keeper.revoke()
        self.channel.close()

    def close(self) -> None:
        self.channel.close()
        self._lease.close()


def start_child(
    token: str, stdin: int | None, lease: Lease | None, environ: Mapping[str, str]
) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    """Start an agent on this machine. It hears of this process's death by its socket."""
    ours, theirs = socket.socketpair()
    descriptors = [theirs.fileno(), *([lease.descriptor] if lease else [])]
    env = {**environ, tree.MARK: tree.marked(environ, token)}
    with theirs:
        words = tree.python_call("farm.agent.serve", *map(str, descriptors))
        return ours, subprocess.Popen(words, stdin=stdin, env=env, pass_fds=descriptors)
