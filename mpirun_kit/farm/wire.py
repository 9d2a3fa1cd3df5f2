"""Frames on a stream socket: a node's number, a length, and a pickled list of messages.

A message is a tuple that starts with its kind. docs/architecture.md lists them.
"""

from __future__ import annotations

import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any

from mpirun_kit.farm.loop import Loop

Message = tuple[Any, ...]
HEADER = struct.Struct("<iQ")
WORLD = -1  # in place of a node's number: the frame is about all of them
BACKLOG = 8 << 20  # bytes waiting to be sent, past which their source is made to wait


def encode(messages: list[Message]) -> bytes:
    return pickle.dumps(messages, 5)


decode: Callable[[bytes], list[Message]] = pickle.loads


class Channel:
    """A socket that never blocks its loop."""

    def __init__(
        self, loop: Loop, sock: socket.socket, on_frame: Callable[[int, bytes], object], on_close: Callable[[], object]
    ) -> None:
        self._loop, self._socket, self._on_frame, self._on_close = loop, sock, on_frame, on_close
        self._incoming, self._outgoing = bytearray(), bytearray()
        self._writing = self._full = self.closed = False
        sock.setblocking(False)
        loop.watch(sock.fileno(), self.pump)

    @property
    def backlog(self) -> int:
        return len(self._outgoing)

    @property
    def strained(self) -> bool:
        """Whether the socket, in either direction, is what limits the flow."""
        return self._writing or self._full

    def queue(self, node: int, payload: bytes) -> None:
        self._outgoing += HEADER.pack(node, len(payload))
        self._outgoing += payload

    def send(self, node: int, payload: bytes) -> None:
        self.queue(node, payload)
        self.flush()

    def flush(self) -> None:
        if self.closed:
            self._outgoing.clear()
            return
        try:
            if self._outgoing:
                del self._outgoing[: self._socket.send(self._outgoing)]
        except BlockingIOError:
            pass
        except OSError:  # the reading side will see the end, after what has already come
            self._outgoing.clear()
        if self._writing != bool(self._outgoing):
            self._writing = not self._writing
            self._loop.forget(self._socket.fileno())
            self._loop.watch(self._socket.fileno(), self.pump, self._writing)

    def pump(self) -> bool:
        """Send and receive what can be. Return whether anything came."""
        if self._writing:
            self.flush()
        try:
            data = b"" if self.closed else self._socket.recv(1 << 18)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data and not self.closed:
            self.close()
            self._on_close()
        buffer, self._full = self._incoming, len(data) >= 1 << 16
        buffer += data
        while len(buffer) >= HEADER.size and not self.closed:
            node, size = HEADER.unpack_from(buffer)
            if len(buffer) < (end := HEADER.size + size):
                break
            payload = bytes(memoryview(buffer)[HEADER.size : end])
            del buffer[:end]
            self._on_frame(node, payload)
        return bool(data)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.forget(self._socket.fileno())
            self._socket.close()


class BlockingChannel:
    """The other end of a ``Channel``, for a process that has nothing else to do."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._reader = self._socket.makefile("rb")

    def send(self, messages: list[Message]) -> None:
        payload = encode(messages)
        self._socket.sendall(HEADER.pack(0, len(payload)) + payload)

    def receive(self) -> list[Message] | None:
        """The next frame's messages, or None once the other end has gone."""
        try:
            return decode(self._reader.read(HEADER.unpack(self._reader.read(HEADER.size))[1]))
        except (OSError, struct.error, EOFError, pickle.UnpicklingError):
            return None
