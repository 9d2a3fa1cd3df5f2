"""Pickles whose large pieces are held, sent and stored once, by their content.

A pickler writes large data straight to its file, so the pieces are simply its writes. Joined, they are a plain pickle.
"""

from __future__ import annotations

import collections
import importlib
import io
import os
import pickle
import threading
import weakref
from collections.abc import Iterator
from hashlib import blake2b, sha256
from typing import IO, Any

LARGE = 1 << 16  # the least that is worth a key, and the size of pickle's frames
IN_MEMORY = 256 << 20  # bytes of arguments that the caller holds; more go to a temporary file
_HUGE = 1 << 20  # the least that is worth comparing before it is hashed

Buffer = bytes | bytearray | memoryview


class Blob:
    """Bytes that never change. One process has at most one for each key."""

    __slots__ = ("__weakref__", "_data", "key", "size")

    def __init__(self, key: bytes, data: Buffer | _Spooled) -> None:
        self.key = key
        self.size = len(data)
        self._data = data

    @property
    def data(self) -> Buffer:
        return self._data.read() if isinstance(self._data, _Spooled) else self._data

    def equals(self, view: memoryview) -> bool:
        data = self._data
        return isinstance(data, bytes) and len(data) == len(view) and (view.obj is data or data.startswith(view))

    def __reduce__(self) -> tuple[Any, ...]:
        return _blob, (self.key, pickle.PickleBuffer(memoryview(self.data).toreadonly()))


_blobs: weakref.WeakValueDictionary[bytes, Blob] = weakref.WeakValueDictionary()
_recent: collections.deque[weakref.ref[Blob]] = collections.deque(maxlen=4)


def _blob(key: bytes, data: Buffer) -> Blob:
    return _blobs.get(key) or _blobs.setdefault(key, Blob(key, data))


def _known(key: bytes) -> Blob:
    return _blobs[key]


class _Key:
    """Unpickles as the blob that the other side already has."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return _known, (self._key,)


class Parts:
    """A pickle in pieces."""

    __slots__ = ("pieces",)

    def __init__(self, pieces: tuple[Any, ...]) -> None:
        self.pieces: tuple[bytes | Blob, ...] = pieces

    @property
    def blobs(self) -> list[Blob]:
        return [piece for piece in self.pieces if isinstance(piece, Blob)]

    def buffers(self) -> Iterator[Buffer]:
        return (piece.data if isinstance(piece, Blob) else piece for piece in self.pieces)

    def by_key(self) -> Parts:
        """A stand-in to send to a process that holds all of these blobs."""
        return Parts(tuple(_Key(piece.key) if isinstance(piece, Blob) else piece for piece in self.pieces))

    def _identity(self) -> tuple[bytes, ...]:
        return tuple(piece.key if isinstance(piece, Blob) else piece for piece in self.pieces)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Parts) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __len__(self) -> int:
        return sum(piece.size if isinstance(piece, Blob) else len(piece) for piece in self.pieces)

    def __reduce__(self) -> tuple[Any, ...]:
        return Parts, (self.pieces,)


Packed = bytes | Parts


def as_bytes(packed: Packed) -> bytes:
    return packed if isinstance(packed, bytes) else b"".join(packed.buffers())


def text_digest(text: str | bytes) -> str:
    data = text if isinstance(text, bytes) else text.encode(errors="surrogatepass")
    return blake2b(data, digest_size=8).hexdigest()


def key_of(view: memoryview) -> bytes:
    """The key of some bytes. An argument is often given again, and comparing is five times as quick as hashing."""
    if len(view) >= _HUGE:
        for reference in list(_recent):
            if (blob := reference()) is not None and blob.equals(view):
                return blob.key
    return sha256(view).digest()[:16]


def packed_from(pieces: list[bytes]) -> Packed:
    """The pickle that these bytes make up."""
    if all(len(piece) < LARGE for piece in pieces):
        return b"".join(pieces)
    return Parts(tuple(piece if len(piece) < LARGE else _blob(key_of(memoryview(piece)), piece) for piece in pieces))


class Writer:
    """A pickler's file. With ``borrow`` nothing is copied, so the pickle must be sent before its value changes."""

    def __init__(self, borrow: bool = False) -> None:
        self._pieces: list[bytes | Blob] = []
        self._borrow, self._large = borrow, False

    def write(self, data: Any) -> None:
        if type(data) is bytes and len(data) < LARGE:
            self._pieces.append(data)
            return
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        key, self._large = key_of(view), True
        if self._borrow:
            self._pieces.append(Blob(key, view))
            return
        blob = _blobs.get(key) or _blobs.setdefault(key, _snapshot(key, data if type(data) is bytes else view))
        if blob.size >= _HUGE and weakref.ref(blob) not in _recent:
            _recent.append(weakref.ref(blob))
        self._pieces.append(blob)

    def result(self) -> Packed:
        return Parts(tuple(self._pieces)) if self._large else b"".join(self._pieces)  # type: ignore[arg-type]


class _PartsFile(io.RawIOBase):
    """An unpickler's file. Large data is copied once, straight into the object that it becomes."""

    def __init__(self, parts: Parts) -> None:
        self._buffers = parts.buffers()
        self._view = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        view = self._view or memoryview(next(self._buffers, b""))
        count = min(len(view), len(target))
        target[:count], self._view = view[:count], view[count:]
        return count


class _Unpickler(pickle.Unpickler):
    """Also reads a pickle that an earlier release stored, in which the kit's names have other paths."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("cloudpickle") and name == "subimport":
            return _import
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            if not module.startswith("mpirun_kit."):
                raise
        from mpirun_kit.farm.wire import old_names

        return old_names.find(module, name)


def _import(module: str) -> Any:
    """cloudpickle lists the submodules that a function might use. One of the kit's may since have moved."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        if not module.startswith("mpirun_kit."):
            raise
        return None


def loads(packed: Packed) -> Any:
    """Unpickle. Every pickle that may have come from a state folder is read here."""
    if not isinstance(packed, bytes):
        return _Unpickler(io.BufferedReader(_PartsFile(packed))).load()
    if b"mpirun_kit." in packed:
        return _Unpickler(io.BytesIO(packed)).load()
    return pickle.loads(packed)


class _Spool:
    """Counts the bytes that snapshots hold, and keeps those past the limit in one temporary file."""

    def __init__(self) -> None:
        self.held = self.size = self.users = 0
        self.file: IO[bytes] | None = None
        self.lock = threading.RLock()  # the collector may free a blob while this thread is making one

    def free(self, size: int, spooled: bool) -> None:
        with self.lock:
            self.held -= 0 if spooled else size
            self.users -= spooled
            if not self.users and self.file is not None:
                self.file.close()
                self.file = None


_spool = _Spool()


class _Spooled:
    """Bytes that lie in the temporary file."""

    def __init__(self, data: bytes | memoryview) -> None:
        import tempfile

        if _spool.file is None:
            _spool.file, _spool.size = tempfile.TemporaryFile(), 0
        self._file = _spool.file
        self._at = _spool.size
        self._size = len(data)
        self._file.seek(self._at)
        self._file.write(data)
        self._file.flush()
        _spool.size += self._size

    def __len__(self) -> int:
        return self._size

    def read(self) -> bytearray:
        data, done = bytearray(self._size), 0
        while done < self._size:
            done += os.preadv(self._file.fileno(), [memoryview(data)[done:]], self._at + done)
        return data


def _snapshot(key: bytes, data: bytes | memoryview) -> Blob:
    with _spool.lock:
        spooled = None
        if _spool.held and _spool.held + len(data) > IN_MEMORY:
            _spool.users += 1
            try:
                spooled = _Spooled(data)
            except OSError:  # a full disk
                _spool.free(0, spooled=True)
        blob = Blob(key, spooled or bytes(data))
        _spool.held += 0 if spooled else blob.size
    weakref.finalize(blob, _spool.free, blob.size, bool(spooled)).atexit = False
    return blob
