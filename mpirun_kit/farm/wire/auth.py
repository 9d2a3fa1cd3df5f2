"""Lets the agents' rank 0, and nobody else, connect to the coordinator.

Each side proves that it knows the run's secret before a byte from it is unpickled.
"""

import contextlib
import hmac
import os
import socket
from collections.abc import Callable

from mpirun_kit.farm.wire.loop import Loop

SECRET = "MPIRUN_KIT_SECRET"
_SIZE = 32
_MAX_STRANGERS = 64


def _proof(secret: str, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret.encode(), role + nonces, "sha256")


class AgentListener:
    """Listens on a Unix socket in a private folder or, for ``peer``, on the address that faces that host."""

    def __init__(self, loop: Loop, peer: str | None, admit: Callable[[socket.socket], object]) -> None:
        """It may wait for a name server, so any thread may make it. The rest is for the loop's thread."""
        self._loop, self._admit = loop, admit
        self._strangers: dict[socket.socket, tuple[bytes, bytearray]] = {}
        self._folder = ""
        self.secret = os.urandom(_SIZE).hex()
        if peer is None:
            import tempfile  # here, since agents import this module too

            # A socket's path is limited to about 100 bytes.
            self._folder = tempfile.mkdtemp(
                prefix="mpirun_kit.", dir="/tmp" if len(tempfile.gettempdir()) > 60 else None
            )
            self.address = os.path.join(self._folder, "socket")
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind(self.address)
            self._listener.listen()
        else:
            children, host = _facing(peer)
            self._listener = socket.create_server((host, 0), family=children)
            self.address = f"{host}:{self._listener.getsockname()[1]}"
        self._listener.setblocking(False)

    def open(self) -> None:
        self._loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            sock = self._listener.accept()[0]
        except OSError:
            return
        if len(self._strangers) >= _MAX_STRANGERS:
            self._dismiss(next(iter(self._strangers))).close()
        sock.setblocking(False)
        self._strangers[sock] = os.urandom(_SIZE), bytearray()
        self._loop.watch(sock.fileno(), lambda: self._listen(sock))
        with contextlib.suppress(OSError):
            sock.send(self._strangers[sock][0])

    def _listen(self, sock: socket.socket) -> None:
        nonce, answer = self._strangers[sock]
        try:
            answer += (data := sock.recv(2 * _SIZE - len(answer)))
            if data and len(answer) < 2 * _SIZE:
                return
            nonces = nonce + answer[:_SIZE]
            known = hmac.compare_digest(answer[_SIZE:], _proof(self.secret, b"agent", nonces))
            if known:
                sock.send(_proof(self.secret, b"coordinator", nonces))
        except OSError:
            known = False
        self._dismiss(sock)
        if known:
            self.close()
            self._admit(_prompt(sock))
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
            self._loop.forget(self._listener.fileno())
            self._listener.close()
        if self._folder:
            with contextlib.suppress(OSError):
                os.unlink(self.address)
                os.rmdir(self._folder)


def _facing(peer: str) -> tuple[socket.AddressFamily, str]:
    """This host's address on the route to ``peer``. Connecting a datagram socket sends nothing."""
    try:
        children, _, _, _, address = socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(children, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            return children, probe.getsockname()[0]
    except OSError:  # the scheduler's name for a node need not resolve
        return socket.AF_INET, socket.gethostbyname(socket.gethostname())


def _prompt(sock: socket.socket) -> socket.socket:
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return sock


def enter(address: str, secret: str) -> socket.socket:
    """Connect to a listener."""
    if address.startswith(os.sep):
        sock = socket.socket(socket.AF_UNIX)
        sock.connect(address)
    else:
        host, _, port = address.rpartition(":")
        sock = socket.create_connection((host, int(port)), timeout=60)
        sock.settimeout(None)
    mine = os.urandom(_SIZE)
    nonces = sock.recv(_SIZE, socket.MSG_WAITALL) + mine
    sock.sendall(mine + _proof(secret, b"agent", nonces))
    if not hmac.compare_digest(sock.recv(_SIZE, socket.MSG_WAITALL), _proof(secret, b"coordinator", nonces)):
        sock.close()
        raise ConnectionError(f"{address} is not this run's coordinator")
    return _prompt(sock)
