"""Frames on a stream socket: a node's number, a length, and a pickled list of messages.

Large data is not copied into the pickle. Such a frame starts with a table of sizes, and the data follows the pickle.
An agent's ``Outbox`` gathers its reports into batches for them.
"""

import contextlib
import itertools
import mmap
import pickle
import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from mpirun_kit.farm.wire.blobs import LARGE, Buffer
from mpirun_kit.farm.wire.loop import Loop
from mpirun_kit.farm.wire.messages import FromAgent
from mpirun_kit.process import descriptors

Payload = Sequence[Buffer]
HEADER = struct.Struct("<iQ")
BACKLOG = 8 << 20  # bytes waiting to be sent, past which their source is made to wait
_TABLE = struct.Struct("<cI")  # a byte that no pickle starts with, and how many sizes follow
_loads: Callable[..., list[Any]] = pickle.loads
_READ = 1 << 16
_TURN = 64  # system calls for one large frame, before the loop's other work has its turn

GATHER = 0.015  # seconds


def encode(messages: Sequence[Any]) -> Payload:
    large: list[pickle.PickleBuffer] = []
    body = pickle.dumps(messages, 5, buffer_callback=large.append)
    if not large:
        return (body,)
    pieces: list[Buffer] = [body, *(buffer.raw() for buffer in large)]
    return _TABLE.pack(b"T", len(pieces)) + struct.pack(f"<{len(pieces)}Q", *map(len, pieces)), *pieces


def decode(payload: Buffer) -> list[Any]:
    if payload[0] == pickle.PROTO[0]:
        return _loads(payload)
    _, count = _TABLE.unpack_from(payload)
    sizes = struct.unpack_from(f"<{count}Q", payload, _TABLE.size)
    edges = itertools.accumulate(sizes, initial=_TABLE.size + 8 * count)
    body, *large = (memoryview(payload)[start:stop] for start, stop in itertools.pairwise(edges))
    return _loads(body, buffers=large)


def room_for(size: int) -> memoryview:
    """Memory for a frame. A large one's is not cleared first, and goes back to the system when it is dropped."""
    if size < 1 << 20:
        return memoryview(bytearray(size))
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


class Channel:
    """A socket that never blocks its loop."""

    def __init__(
        self, loop: Loop, sock: socket.socket, on_frame: Callable[[int, Buffer], object], on_close: Callable[[], object]
    ) -> None:
        self._loop, self._socket, self._on_frame, self._on_close = loop, sock, on_frame, on_close
        self._incoming = b""
        self._large: tuple[int, memoryview] | None = None  # the node and the memory of a frame that is arriving
        self._filled = 0
        self._outgoing: deque[Buffer] = deque()
        self._small = bytearray()  # which goes after ``_outgoing``
        self._writing = self._full = self.closed = False
        self._is_listening = True
        self.backlog = 0
        sock.setblocking(False)
        loop.watch(descriptors.private(sock.fileno()), self.pump)

    @property
    def strained(self) -> bool:
        """Whether the socket, in either direction, is what limits the flow."""
        return self._writing or self._full or self._large is not None

    def queue(self, node: int, payload: Payload) -> None:
        size = sum(map(len, payload))
        self.backlog += HEADER.size + size
        self._small += HEADER.pack(node, size)
        for piece in payload:
            if len(piece) < LARGE:
                self._small += piece
            else:
                self._outgoing += self._small, piece
                self._small = bytearray()

    def send(self, node: int, payload: Payload) -> None:
        self.queue(node, payload)
        self.flush()

    def flush(self) -> None:
        try:
            self._write()
        except BlockingIOError:
            pass
        except OSError:  # the reading side will see the end, after what has already come
            self._outgoing.clear()
            self._small.clear()
            self.backlog = 0
        if self._writing != bool(self.backlog) and not self.closed:
            self._writing = not self._writing
            self._watch()

    def _write(self) -> None:
        outgoing = self._outgoing
        for _ in range(_TURN if outgoing else 0):
            sent = self._socket.send(outgoing[0])
            self.backlog -= sent
            if rest := memoryview(outgoing.popleft())[sent:]:
                outgoing.appendleft(rest)
            if not outgoing:
                break
        if self._small and not outgoing:
            sent = self._socket.send(self._small)
            self.backlog -= sent
            del self._small[:sent]

    def listen(self, is_wanted: bool) -> None:
        """Stop reading, so that the other end's writes back up, or start again."""
        if is_wanted != self._is_listening and not self.closed:
            self._is_listening = is_wanted
            self._watch()

    def _watch(self) -> None:
        self._loop.forget(self._socket.fileno())
        if self._is_listening:
            self._loop.watch(self._socket.fileno(), self.pump, self._writing)

    def pump(self) -> bool:
        """Send and receive what can be. Return whether anything came."""
        if self._writing:
            self.flush()
        if self.closed:
            return False
        try:
            data = self._socket.recv(_READ) if self._large is None else None
            came = bool(data) or (self._large is not None and self._fill(self._large[1]))
        except BlockingIOError:
            return False
        except OSError:
            came = False
        if not came:
            self.close()
            self._on_close()
        elif data:
            self._full = len(data) == _READ
            self._split(self._incoming + data)
        elif self._large is not None and self._filled == len(self._large[1]):
            frame, self._large = self._large, None
            self._on_frame(*frame)
        return came

    def _fill(self, memory: memoryview) -> bool:
        for turn in range(_TURN):
            try:
                count = self._socket.recv_into(memory[self._filled :])
            except BlockingIOError:
                if not turn:
                    raise
                break
            self._filled += count
            if not count or self._filled == len(memory):
                return bool(count)
        return True

    def _split(self, data: bytes) -> None:
        frames, at = [], 0
        while len(data) - at >= HEADER.size:
            node, size = HEADER.unpack_from(data, at)
            start = at + HEADER.size
            if start + size <= len(data):
                frames.append((node, data[start : (at := start + size)]))
                continue
            if size > _READ:
                self._large = (node, room_for(size))
                self._filled = len(data) - start
                self._large[1][: self._filled] = data[start:]
                at = len(data)
            break
        self._incoming = data[at:]
        for node, payload in frames:
            if not self.closed:
                self._on_frame(node, payload)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.forget(descriptors.release(self._socket.fileno()))
            self._socket.close()


class BlockingChannel:
    """The other end of a ``Channel``, for a process that has nothing else to do."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptors.private(descriptor))
        self._socket.set_inheritable(False)
        self._reader = open(descriptor, "rb", closefd=False)

    def send(self, messages: Sequence[Any]) -> None:
        head, *large = payload = encode(messages)
        self._socket.sendall(HEADER.pack(0, sum(map(len, payload))) + head)
        for piece in large:
            self._socket.sendall(piece)

    def receive(self) -> list[Any] | None:
        """The next frame's messages, or None once the other end has gone."""
        try:
            _, size = HEADER.unpack(self._reader.read(HEADER.size))
            if size < LARGE:
                data = self._reader.read(size)
                return decode(data) if len(data) == size else None
            memory = room_for(size)
            return decode(memory) if self._reader.readinto(memory) == size else None
        except (OSError, struct.error):
            return None


class Outbox:
    """Gathers an agent's reports for a moment, and sends them together.

    ``backlog`` gives the bytes that have yet to leave the node. ``on_gather`` is called as a wait ends.
    """

    def __init__(
        self,
        loop: Loop,
        send: Callable[[list[FromAgent]], object],
        backlog: Callable[[], int],
        on_gather: Callable[[], object],
    ) -> None:
        self._loop, self._send, self._backlog, self._on_gather = loop, send, backlog, on_gather
        self._messages: list[FromAgent] = []
        self._bytes = self._ends = 0
        self._urgent = self._gathering = False
        self.holding = False  # nobody reads the output

    @property
    def congested(self) -> bool:
        return self.holding or self._backlog() > BACKLOG

    def tell(self, message: FromAgent, size: int = 0, urgent: bool = False) -> None:
        self._messages.append(message)
        self._bytes += size
        self._urgent |= urgent or self._bytes > 1 << 18
        if not self._gathering:
            self.gather()

    def tell_end(self, message: FromAgent, queued: int) -> None:
        """Report a task's end, soon enough for the agent's queue to be refilled in time."""
        self._ends += 1
        self.tell(message, urgent=self._ends >= queued)

    def gather(self) -> None:
        if not self._gathering:
            self._gathering = True
            self._loop.later(GATHER, self._gathered)

    def _gathered(self) -> None:
        self._on_gather()
        self._gathering, self._urgent = False, True

    def flush(self) -> None:
        if self._urgent:
            messages, self._messages = self._messages, []
            self._urgent, self._bytes, self._ends = False, 0, 0
            if messages:
                self._send(messages)
