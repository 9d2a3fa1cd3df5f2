"""Appends to a state folder, and remembers what its earlier runs finished."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import threading
import time
import zlib
from collections.abc import Iterator

import msgspec

from mpirun_kit.errors import StateError
from mpirun_kit.farm.state import owner, records
from mpirun_kit.farm.state.records import Add, Data, End, Items, Record, Run, Start

INLINE = 512  # bytes of a result that may stand in the journal itself

Stored = tuple[int, str, Data | None, Data | None]  # position in the journal, digest, value, family


def printable(text: str) -> str:
    """``text`` with any bytes that are not UTF-8 written as escapes."""
    try:
        return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    except UnicodeEncodeError:
        return text.encode("utf-8", "backslashreplace").decode()


class _File:
    """An append-only file with a buffer. It is created when it is first written."""

    def __init__(self, path: str) -> None:
        self.path, self.buffer, self.descriptor = path, bytearray(), -1
        self.size = os.path.getsize(path) if os.path.exists(path) else 0

    def append(self, data: bytes) -> int:
        self.buffer += data
        return self.size + len(self.buffer) - len(data)

    def open(self) -> int:
        if self.descriptor < 0:
            self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        return self.descriptor

    def flush(self) -> None:
        while self.buffer:
            written = os.write(self.open(), self.buffer)
            del self.buffer[:written]
            self.size += written


class Journal:
    """The one writer of a state folder. ``stored`` and ``stored_items`` hold finished work by key."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = os.path.abspath(folder)
        self.stored: dict[str, Stored] = {}
        self.stored_items: dict[str, list[Items]] = {}
        self._encode = msgspec.json.Encoder().encode_into
        self._closed = threading.Event()
        self._broken: StateError | None = None
        if os.path.isfile(self.folder):
            raise StateError(f"{self.folder} is a file, and a farm keeps its state in a folder. Choose another name.")
        with self._writing():
            os.makedirs(self.folder, exist_ok=True)
            self._owner = owner.Ownership(self.folder)
        self._files: list[_File] = []
        self._keeper = threading.Thread(target=self._keep, name="mpirun_kit journal", daemon=True)
        self._keeper.start()
        try:
            with self._writing():
                self._begin()
        except BaseException:
            self.close()
            raise

    def _begin(self) -> None:
        reader = records.Reader(self.folder)
        if os.path.exists(reader.path):
            self._replay(reader)
            if os.path.getsize(reader.path) > reader.whole:
                os.truncate(reader.path, reader.whole)
        # Data goes to disk before the record that points to it.
        self._files = [
            _File(os.path.join(self.folder, name)) for name in (records.RESULTS, records.OUTPUT, records.JOURNAL)
        ]
        self._results, self._output, self._journal = self._files
        self._journal.append(b"" if reader.whole else records.HEADER)
        self.write(Run(time.time(), os.uname().nodename, shlex.join(sys.argv)[:1000]))
        self.flush()

    def _replay(self, reader: records.Reader) -> None:
        stored, resumed = self.stored, False
        tasks: dict[int, Add] = {}
        for position, record in enumerate(reader, 1):
            kind = type(record)
            if kind is Add:
                tasks[record.id] = record
            elif kind is End and record.state == "done":
                if (task := tasks.pop(record.id, None)) is not None:
                    stored[task.key] = position, task.digest, record.value, record.family
            elif kind is Start or kind is End:
                if resumed and (kind is Start or record.start) and (task := tasks.get(record.id)) is not None:
                    stored.pop(task.key, None)  # it ran again, and may have overwritten what it had made
            elif kind is Items and record.id in tasks:
                self.stored_items.setdefault(tasks[record.id].key, []).append(record)
            elif kind is Run:
                tasks, resumed = {}, bool(stored)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._broken = StateError(
                f"Cannot write the journal in {self.folder}: {error.strerror}. What it holds so far is kept. "
                "Free some space or correct the path, and run the same command again."
            )
            raise self._broken from None

    def write(self, record: Record) -> None:
        buffer = self._journal.buffer
        size = len(buffer)
        try:
            self._encode(record, buffer, -1)
        except UnicodeEncodeError:
            del buffer[size:]
            texts = {
                name: printable(v) for name in record.__struct_fields__ if isinstance(v := getattr(record, name), str)
            }
            self._encode(msgspec.structs.replace(record, **texts), buffer, -1)
        buffer += b"\n"

    def keep(self, data: bytes) -> Data:
        return data if len(data) <= INLINE else (self._results.append(data), len(data), zlib.crc32(data))

    def fetch(self, data: Data) -> bytes:
        """Raises ValueError if the results file no longer holds it."""
        if isinstance(data, bytes):
            return data
        with contextlib.suppress(OSError), open(self._results.path, "rb") as file:
            file.seek(data[0])
            if zlib.crc32(content := file.read(data[1])) == data[2]:
                return content
        raise ValueError(f"{records.RESULTS} is missing or damaged")

    def output(self, task: int, data: bytes) -> None:
        self.write(records.Output(task, self._output.append(data), len(data)))

    def flush(self) -> None:
        if self._broken is not None:
            raise self._broken
        if self._journal.buffer:
            with self._writing():
                self._owner.confirm()
                for file in self._files:
                    file.flush()

    def _keep(self) -> None:
        """Show that the owner lives, and push the files to disk, away from the coordinator's thread."""
        synced: dict[str, int] = {}
        while not self._closed.wait(owner.BEAT):
            with contextlib.suppress(StateError), self._writing():
                self._owner.beat()
                for file in self._files:
                    if file.descriptor >= 0 and synced.get(file.path) != (size := file.size):
                        os.fsync(file.descriptor)
                        synced[file.path] = size

    def close(self) -> None:
        self._closed.set()
        self._keeper.join()
        for file in self._files:
            if file.descriptor >= 0:
                with contextlib.suppress(OSError):
                    os.close(file.descriptor)
        self._owner.release()
