"""The one writer of a state folder, whose files only grow."""

import contextlib
import errno
import os
import shlex
import sys
import threading
import time
import zlib
from collections.abc import Iterator

import msgspec

from mpirun_kit.errors import InvalidValue, StateError, StateLost, warn
from mpirun_kit.farm.resume.earlier_runs import Past
from mpirun_kit.farm.state import owner, records
from mpirun_kit.farm.state.records import Add, Data, Extent, Pieces, Record, Reuse, Same
from mpirun_kit.farm.wire import blobs
from mpirun_kit.farm.wire.blobs import LARGE, Blob, Buffer, Packed
from mpirun_kit.process import forks
from mpirun_kit.units import printable


class AppendOnly:
    """A file of the state folder. It is created when it is first written. ``size`` is what has reached the file."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.buffer = bytearray()
        self.descriptor = -1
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


INLINE = 512  # bytes of a result that may stand in the journal itself
_MAY_PASS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE)  # so that a rerun is worth trying


class Journal:
    """Writes a state folder.

    Records wait in buffers until ``flush``. Only ``fetch`` may be called from other threads than the engine's.
    """

    def __init__(self, folder: str | os.PathLike[str], starts_run: bool = True) -> None:
        if not os.fspath(folder).strip():
            raise InvalidValue("The state folder's name is empty. Is a variable unset? Name a folder, or give none.")
        self.folder = os.path.abspath(folder)
        self.home = os.getcwd()
        self.past = Past()
        self._encode = msgspec.json.Encoder().encode_into
        self._extents: dict[bytes, Extent] = {}  # of the blobs that this run has stored
        self._same: Same | None = None
        self._reuse: Reuse | None = None
        self._closed = threading.Event()
        self._broken: StateError | None = None
        self._started = False
        self._checked = 0.0
        if os.path.isfile(self.folder):
            raise StateError(f"{self.folder} is a file, and a farm keeps its state in a folder. Choose another name.")
        with self._writing():
            os.makedirs(self.folder, exist_ok=True)
            self._owner = owner.Ownership(self.folder)
        self._files: list[AppendOnly] = []
        self._keeper = threading.Thread(target=self._keep, name="mpirun_kit journal", daemon=True)
        self._keeper.start()
        try:
            with self._writing():
                self._open()
            if starts_run:
                command = printable(shlex.join(sys.argv)[:1000])
                self.write(records.Run(time.time(), os.uname().nodename, command, printable(self.home)))
            self.flush()
        except BaseException:
            with contextlib.suppress(StateError):
                self.close()
            raise
        self._started = True

    def _open(self) -> None:
        reader = records.JournalReader(self.folder)
        results, output = (os.path.join(self.folder, name) for name in (records.RESULTS, records.OUTPUT))
        if os.path.exists(reader.path):
            self.past.read(reader)
            reader.make_appendable()
        if self.past.output_size > (os.path.getsize(output) if os.path.exists(output) else 0):
            warn(f"{output} has been removed or cut short, so some output of earlier runs is gone.")
            with open(output, "ab") as file:  # or new output would be taken for the old
                file.truncate(self.past.output_size)
        # Data goes to disk before the record that points to it.
        self._files = [AppendOnly(path) for path in (results, output, reader.path)]
        self._results, self._output, self._journal = self._files
        self._journal.append(b"" if reader.whole else records.HEADER)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kind = StateLost if self._started or error.errno in _MAY_PASS else StateError
            self._broken = kind(
                f"Cannot write the journal in {self.folder}: {error.strerror}. What it holds so far is kept. "
                "Free some space or correct the path, and run the same command again."
            )
            raise self._broken from None

    def add(self, record: Add) -> None:
        """Record a task. Those that are as they were in the last run cost a range, and not a record each."""
        if record != self.past.last_run.pop(record.id, None):
            self.write(record)
        elif self._same is not None and self._same.id + self._same.count == record.id:
            self._same.count += 1
        else:
            self.write_ranges()
            self._same = Same(record.id, 1)

    def reuse(self, task: int) -> None:
        if self._reuse is not None and self._reuse.id + self._reuse.count == task:
            self._reuse.count += 1
        else:
            if self._reuse is not None:
                self.write_ranges()
            self._reuse = Reuse(task)

    def write_ranges(self) -> None:
        """Ranges wait for the next record, or for this. They hold no result, so a crash may lose them."""
        waiting, self._same, self._reuse = (self._same, self._reuse), None, None
        for record in waiting:
            if record is not None:
                self.write(record)

    def write(self, record: Record) -> None:
        if self._same is not None or self._reuse is not None:
            self.write_ranges()
        buffer = self._journal.buffer
        self._encode(record, buffer, -1)
        buffer += b"\n"

    def keep(self, packed: Packed) -> Data:
        """Store a pickle. A blob that this run has already stored is not stored again."""
        if isinstance(packed, bytes):
            return packed if len(packed) <= INLINE else self._extent(packed)
        extents = []
        for piece in packed.pieces:
            if not isinstance(piece, Blob):
                extents.append(self._extent(piece))
            elif piece.key in self._extents:
                extents.append(self._extents[piece.key])
            else:
                extents.append(self._extents.setdefault(piece.key, self._extent(piece.data)))
        return Pieces(extents)

    def _extent(self, data: blobs.Buffer) -> Extent:
        return self._results.append(data), len(data), zlib.crc32(data)

    def fetch(self, data: Data) -> Packed:
        """Raises ValueError if the results file no longer holds it."""
        if isinstance(data, bytes):
            return data
        with contextlib.suppress(OSError), open(self._results.path, "rb") as file:
            pieces = []
            for at, size, checksum in data.extents if isinstance(data, Pieces) else [data]:
                file.seek(at)
                pieces.append(file.read(size))
                if zlib.crc32(pieces[-1]) != checksum:
                    break
            else:
                return blobs.packed_from(pieces)
        raise ValueError(f"{records.RESULTS} is missing or damaged")

    def resumed_directory(self, stored: str | None, parents: str | None) -> str | None:
        """Where a child runs that version 1 stored, which did not record the farm's own directory.

        It runs where its parent now would, unless it had chosen a place in or beside this run's directory.
        """
        inside = stored is not None and (stored + os.sep).startswith(os.path.join(self.home, ""))
        return stored if inside else parents

    def output(self, task: int, data: bytes) -> None:
        self.write(records.Output(task, self._output.append(data), len(data)))

    def flush(self) -> None:
        if self._broken is not None:
            raise self._broken
        if self._journal.buffer:
            with self._writing():
                self._confirm(every=owner.BEAT)
                for file in self._files:
                    if file.unwritten:
                        file.flush()

    def _confirm(self, every: float) -> None:
        """Raise unless the folder and its files are still this farm's. Asking is dear on a parallel file system."""
        if time.monotonic() - self._checked >= every:
            if not self._owner.holds():
                self._broken = StateLost(f"The state folder {self.folder} was removed, or taken over by another farm.")
            for file in self._files:
                if self._broken is None and (change := file.tampering()):
                    self._broken = StateLost(
                        f"{file.path} was {change} while the farm ran, so the latest work may not be recorded. "
                        "Leave the state folder alone, and run the same command again."
                    )
            if self._broken is not None:
                raise self._broken
            self._checked = time.monotonic()

    def _keep(self) -> None:
        """Show that the owner lives, and push the files to disk, away from the engine's thread."""
        synced: dict[str, int] = {}
        while not self._closed.wait(owner.BEAT):
            with contextlib.suppress(StateError), self._writing():
                self._owner.beat()
                for file in self._files:
                    if file.descriptor >= 0 and synced.get(file.path) != (size := file.size):
                        os.fsync(file.descriptor)
                        synced[file.path] = size

    def close(self) -> None:
        """Raises if what was written cannot be relied on."""
        self._closed.set()
        self._keeper.join()
        with self._writing(), contextlib.ExitStack() as closing:
            closing.callback(self._owner.release)
            for file in self._files:
                closing.callback(file.close)
            if self._started and self._broken is None:
                self._confirm(every=0)
