"""Frames between ranks by MPI, without ever blocking."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from mpirun_kit.farm.wire.blobs import LARGE, Buffer
from mpirun_kit.farm.wire.frames import Payload, room_for

if TYPE_CHECKING:
    from mpi4py import MPI

_PIECE = 1 << 24
EAGER = 4096  # bytes that are sent without waiting for the receiver


class Tag(enum.IntEnum):
    """The kinds of MPI message between ranks."""

    WHOLE = 1  # a frame
    SIZE = 2  # of a large frame, whose parts follow
    PART = 3
    END = 4  # of the farm, or of one rank's part in it
    GOODBYE = 5  # the end of the script
    BEAT = 6  # with its sender's time. Rank 0 sends it back
    GONE = 7  # a rank's agent has ended, and why


class _Arrival(NamedTuple):
    """A frame that is being received."""

    request: MPI.Request
    tag: int  # WHOLE for the last part of a large frame
    frame: Buffer


class Peers:
    """Sends and receives frames between the agents' ranks.

    ``deliver`` is given a rank, a tag and a frame. For a PART, that only says that the rank lives.
    """

    def __init__(self, comm: MPI.Comm, deliver: Callable[[int, int, Buffer], object]) -> None:
        from mpi4py import MPI

        self._comm = comm
        self._deliver = deliver
        self._status = MPI.Status()
        self._test_some = MPI.Request.Testsome
        self._sending: list[MPI.Request] = []
        self._sent: list[Buffer] = []
        self._receiving: dict[int, deque[_Arrival]] = {}
        self._large: dict[int, tuple[memoryview, int]] = {}  # by rank: a frame, and how much of it is spoken for
        self.backlog = 0

    def send(self, rank: int, payload: Payload, tag: Tag = Tag.WHOLE) -> None:
        size = sum(map(len, payload))
        if size < 4 * LARGE:
            self._send(rank, b"".join(payload), tag)
            return
        self._send(rank, size.to_bytes(8, "little"), Tag.SIZE)
        for buffer in payload:
            for start in range(0, len(buffer), _PIECE):
                self._send(rank, memoryview(buffer)[start : start + _PIECE], Tag.PART)

    def _send(self, rank: int, data: Buffer, tag: Tag) -> None:
        # A larger send completes only once it is received, which holds a fast writer back.
        send = self._comm.Issend if len(data) > EAGER else self._comm.Isend
        self._sending.append(send(data, rank, tag))
        self._sent.append(data)
        self.backlog += len(data)

    @property
    def idle(self) -> bool:
        return not self._sending

    def poll(self, receive: bool) -> bool:
        """Return whether anything moved."""
        if self._sending and (done := self._test_some(self._sending)):
            for index in sorted(done, reverse=True):
                del self._sending[index]
                self.backlog -= len(self._sent.pop(index))
        for _ in range(1024 if receive else 0):
            # A probe that finds nothing drives MPI's progress, and only the next one sees what that brought.
            if not (message := self._comm.Improbe(status=self._status) or self._comm.Improbe(status=self._status)):
                break
            self._accept(message, self._status.source, self._status.tag, self._status.Get_count())
        moved = bool(self._receiving)
        for rank, queue in list(self._receiving.items()):
            while queue and queue[0].request.Test():
                arrival = queue.popleft()
                self._deliver(rank, arrival.tag, arrival.frame)
            if not queue:
                del self._receiving[rank]
        return moved or self.backlog > EAGER

    def _accept(self, message: MPI.Message, rank: int, tag: int, size: int) -> None:
        if tag == Tag.SIZE:
            message.Recv(number := bytearray(size))
            self._large[rank] = room_for(int.from_bytes(number, "little")), 0
            return
        frame: Buffer
        if tag == Tag.PART:
            frame, start = self._large.pop(rank)
            request = message.Irecv(frame[start : start + size])
            if start + size < len(frame):
                self._large[rank] = frame, start + size
            else:
                tag = Tag.WHOLE
        else:
            request = message.Irecv(frame := bytearray(size))
        self._receiving.setdefault(rank, deque()).append(_Arrival(request, tag, frame))
