"""Lets a farm's agents, and nobody else, connect to the coordinator.

Each side proves that it knows the run's secret before a byte from it is unpickled.
"""

from __future__ import annotations

import contextlib
import hmac
import itertools
import os
import socket
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from mpirun_kit.errors import FarmError, InvalidValue
from mpirun_kit.farm.wire.loop import Loop
from mpirun_kit.process import descriptors

SECRET = "MPIRUN_KIT_SECRET"
PORTS = "MPIRUN_KIT_PORTS"
_SIZE = 32
_MAX_STRANGERS = 64  # beyond the agents that may be connecting
_HELLO = struct.Struct("<iii255s")
_ANSWER = _SIZE + _HELLO.size + _SIZE  # a nonce, a hello and a proof
_CONNECT_WITHIN = 60.0
_ACCEPT_AGAIN = 0.2  # seconds after a failure
_ANY_PORT = range(1)


class Hello(NamedTuple):
    """Who is connecting. Each agent connects twice: first for its beats, and then for its messages."""

    launch: int
    rank: int  # or -1 if the launcher does not say
    pid: int
    host: str

    def packed(self) -> bytes:
        return _HELLO.pack(*self[:-1], self.host.encode())

    @classmethod
    def unpacked(cls, data: bytes) -> Hello:
        launch, rank, pid, host = _HELLO.unpack(data)
        return cls(launch, rank, pid, host.rstrip(b"\0").decode())


def _proof(secret: str, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(secret.encode(), role + transcript, "sha256")


def ports_of(environ: Mapping[str, str]) -> range:
    """The ports on which the coordinator may listen."""
    if not (text := environ.get(PORTS, "")):
        return _ANY_PORT
    low, _, high = text.strip().partition("-")
    if not (all(end.isdecimal() and len(end) <= 5 for end in (low, high)) and 0 < int(low) <= int(high) < 1 << 16):
        raise InvalidValue(f"{PORTS}={text!r} is not a range of ports from 1 to 65535. Write it as 60001-63000.")
    return range(int(low), int(high) + 1)


class AgentListener:
    """Listens on a Unix socket in a private folder or, given the names of a ``peer``, on the address that faces it."""

    def __init__(
        self,
        loop: Loop,
        peer: Iterable[str] | None,
        ports: range,
        agents: int,
        admit: Callable[[socket.socket, Hello], object],
    ) -> None:
        """Bind the socket. This may wait for a name server, so any thread may do it. The rest is for the loop's."""
        self._loop = loop
        self._admit = admit
        self._most_strangers = _MAX_STRANGERS + agents
        self._strangers: dict[socket.socket, tuple[bytes, bytearray]] = {}
        self._folder = ""
        self.trouble = ""  # why connections cannot be accepted now
        self.secret = os.urandom(_SIZE).hex()
        if peer is None:
            import tempfile  # here, since agents import this module too

            from mpirun_kit.process import scratch

            # A socket's path is limited to about 100 bytes.
            self._folder = scratch.new_name("/tmp" if len(tempfile.gettempdir()) > 50 else tempfile.gettempdir())
            scratch.make(self._folder)
            self.address = os.path.join(self._folder, "socket")
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind(self.address)
            self._listener.listen(self._most_strangers)
        else:
            family, host = _facing(peer)
            self._listener = _server(family, host, ports, self._most_strangers)
            self.address = f"{host}:{self._listener.getsockname()[1]}"
        self._listener.setblocking(False)
        descriptors.private(self._listener.fileno())

    def open(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_MAX_STRANGERS):
            try:
                sock = self._listener.accept()[0]
            except BlockingIOError:
                return
            except OSError as error:  # the connection stays in the queue, so the socket stays readable
                self.trouble = f"the farm cannot accept a connection: {error.strerror}"
                self._loop.forget(self._listener.fileno())
                self._loop.later(_ACCEPT_AGAIN, self.open)
                return
            self.trouble = ""
            if len(self._strangers) >= self._most_strangers:
                self._dismiss(next(iter(self._strangers))).close()
            self._challenge(sock)

    def _challenge(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._strangers[sock] = os.urandom(_SIZE), bytearray()
        self._loop.watch(sock.fileno(), lambda: self._listen(sock))
        with contextlib.suppress(OSError):
            sock.send(self._strangers[sock][0])

    def _listen(self, sock: socket.socket) -> None:
        nonce, answer = self._strangers[sock]
        try:
            answer += (data := sock.recv(_ANSWER - len(answer)))
            if data and len(answer) < _ANSWER:
                return
            transcript = nonce + answer[:-_SIZE]
            is_known = hmac.compare_digest(answer[_ANSWER - _SIZE :], _proof(self.secret, b"agent", transcript))
            if is_known:
                sock.send(_proof(self.secret, b"coordinator", transcript))
        except OSError:
            is_known = False
        self._dismiss(sock)
        if is_known:
            self._admit(_prompt(sock), Hello.unpacked(bytes(answer[_SIZE:-_SIZE])))
        else:
            sock.close()

    def _dismiss(self, sock: socket.socket) -> socket.socket:
        self._loop.forget(sock.fileno())
        del self._strangers[sock]
        return sock

    def close(self) -> None:
        for sock in list(self._strangers):
            self._dismiss(sock).close()
        if self._listener.fileno() >= 0:
            self._loop.forget(descriptors.release(self._listener.fileno()))
            self._listener.close()
        if self._folder:
            from mpirun_kit.process import scratch

            scratch.remove(self._folder)


def _server(family: socket.AddressFamily, host: str, ports: range, backlog: int) -> socket.socket:
    for port in ports:
        try:
            return socket.create_server((host, port), family=family, backlog=backlog)
        except OSError as error:
            if ports == _ANY_PORT:
                raise
            why = os.strerror(error.errno or 0)
    raise FarmError(
        f"The farm cannot listen at {host} on any port of {PORTS}={ports[0]}-{ports[-1]}: {why}. "
        "Give a wider range, above 1023."
    )


def _facing(names: Iterable[str]) -> tuple[socket.AddressFamily, str]:
    """This host's address on the route to the first that resolves. Connecting a datagram socket sends nothing."""
    for name in itertools.chain(names, [socket.gethostname()]):
        with contextlib.suppress(OSError):
            family, _, _, _, address = socket.getaddrinfo(name, 9, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(address)
                return family, probe.getsockname()[0]
    return socket.AF_INET, "127.0.0.1"  # as when one machine poses as several. An agent elsewhere says that it failed


def _prompt(sock: socket.socket) -> socket.socket:
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def enter(address: str, secret: str, hello: Hello) -> socket.socket:
    """Connect to a listener."""
    if address.startswith(os.sep):
        sock = socket.socket(socket.AF_UNIX)
        sock.connect(address)
    else:
        host, _, port = address.rpartition(":")
        sock = socket.create_connection((host, int(port)), timeout=_CONNECT_WITHIN)
        sock.recv(1, socket.MSG_PEEK)  # a full queue can lose a connection that this end takes for made
        sock.settimeout(None)
    mine = os.urandom(_SIZE) + hello.packed()
    transcript = sock.recv(_SIZE, socket.MSG_WAITALL) + mine
    sock.sendall(mine + _proof(secret, b"agent", transcript))
    if not hmac.compare_digest(sock.recv(_SIZE, socket.MSG_WAITALL), _proof(secret, b"coordinator", transcript)):
        sock.close()
        raise ConnectionError("it is not this run's coordinator")
    return _prompt(sock)
