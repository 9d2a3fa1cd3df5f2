"""The logs that the observer writes into, in the node's memory. observer/files.c describes them."""

import contextlib
import os

HEADER = 8 * (2 + 2048)  # bytes: how many have been written, the epoch, and what is recent
EPOCH_AT = 8
END = b"\0\n"
MARK, KEPT = "e", "c"  # a worker's own records: those before belong to the item SIZE, and with KEPT to later ones too


class FileLog:
    """Makes a log, or raises OSError, and reads it. It holds no descriptor."""

    def __init__(self, path: str, rules: str) -> None:
        self.path = path
        self.setting = os.fsencode(path + rules)
        self.has_lost = self.is_removed = False
        self._read = self._kept = HEADER
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", buffering=0) as file:
            try:
                os.posix_fallocate(file.fileno(), 0, HEADER)  # a program would die of a hole that cannot be filled
            except OSError:
                self.remove()
                raise

    def records(self) -> list[bytes]:
        """The records that are new since the last call."""
        try:
            status = os.stat(self.path)
            if not status.st_mode & 0o600:
                self.has_lost = True
                os.chmod(self.path, 0o600)
            if status.st_size <= self._read:
                return []
            with open(self.path, "rb", buffering=0) as file:
                *whole, rest = (data := os.pread(file.fileno(), status.st_size - self._read, self._read)).split(END)
        except OSError:  # the task has cleared the folder
            self.has_lost |= not self.is_removed
            return []
        self._read += len(data) - len(rest)
        return whole

    def keep(self) -> None:
        """Count what a resident shell used as it started for each of its lines, if that is more than folders."""
        self._read = HEADER
        if all(record.startswith(b"p d ") for record in self.records()):
            self.clear()
        self._kept, self._read = self._read, HEADER

    def clear(self, keeps: bool = True) -> None:
        """Empty it for another task. The header stays, since a worker's processes may have mapped it."""
        if self._read > HEADER or self.has_lost or not keeps:
            self._kept = self._kept if keeps else HEADER
            self._read, self.has_lost = HEADER, False
            with contextlib.suppress(OSError), open(self.path, "r+b", buffering=0) as file:
                file.truncate(self._kept)
                os.pwrite(file.fileno(), os.urandom(6), EPOCH_AT)

    def remove(self) -> None:
        self.is_removed = True
        with contextlib.suppress(OSError):
            os.unlink(self.path)
