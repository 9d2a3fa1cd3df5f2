"""A file of the state folder, which only grows."""

from __future__ import annotations

import contextlib
import os

from mpirun_kit.farm.values import LARGE, Buffer
from mpirun_kit.process import forks


class AppendOnly:
    """It is created when it is first written. ``size`` is what has reached the file."""

    def __init__(self, path: str) -> None:
        self.path, self.buffer, self.descriptor = path, bytearray(), -1
        self.size = os.path.getsize(path) if os.path.exists(path) else 0
        self._queued: list[Buffer] = []  # large data, which is not copied; it comes before ``buffer``
        self._queued_size = 0

    def append(self, data: Buffer) -> int:
        """Return where it will be."""
        at = self.size + self._queued_size + len(self.buffer)
        if len(data) < LARGE:
            self.buffer += data
        else:
            self._queued += [bytes(self.buffer), data]
            self._queued_size += len(self.buffer) + len(data)
            self.buffer.clear()
        return at

    @property
    def unwritten(self) -> bool:
        return bool(self.buffer or self._queued)

    def flush(self) -> None:
        if self.descriptor < 0:
            self.descriptor = forks.private(os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666))
        while self._queued:
            view = memoryview(self._queued.pop(0))
            self._queued_size -= len(view)
            while view:
                view = view[self._write(view) :]
        while self.buffer:
            del self.buffer[: self._write(self.buffer)]

    def _write(self, data: Buffer) -> int:
        written = os.write(self.descriptor, data)
        self.size += written
        return written

    def tampering(self) -> str:
        """What somebody else has done to the file, if anything."""
        try:
            named = os.stat(self.path)
        except FileNotFoundError:
            return "removed" if self.size else ""
        if self.descriptor >= 0 and not os.path.samestat(named, os.fstat(self.descriptor)):
            return "replaced"
        return "" if named.st_size == self.size else "cut short" if named.st_size < self.size else "written to"

    def close(self) -> None:
        """Raises if the file system reports only now that it could not write."""
        if (descriptor := self.descriptor) >= 0:
            self.descriptor = -1
            with contextlib.closing(open(forks.release(descriptor), "rb", buffering=0)):
                os.fsync(descriptor)
