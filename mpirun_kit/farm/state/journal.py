"""The one writer of a state folder, whose files only grow. It takes no lock, which Lustre and NFS could not keep.

The owner is whoever created the highest-numbered ``owner.N`` file, and it touches that file while it lives.
"""

import contextlib
import errno
import json
import os
import re
import shlex
import stat
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from mpirun_kit.errors import InvalidValue, StateError, StateLost, warn
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.past import Past
from mpirun_kit.farm.state.records import Add, Data, Extent, Pieces, Record, Reuse, Same
from mpirun_kit.farm.wire import blobs
from mpirun_kit.farm.wire.blobs import LARGE, Blob, Buffer, Packed
from mpirun_kit.process import descriptors, proc_table
from mpirun_kit.units import printable

BEAT = 2.0
STALE = 15.0

PRIVATE = 0o660  # the files hold users' values, so others may not read them. The umask decides for the group


def _numbers(folder: str) -> list[int]:
    return sorted(int(match[1]) for name in os.listdir(folder) if (match := re.fullmatch(r"owner\.(\d+)", name)))


def living_owner(folder: str, patient: bool) -> str | None:
    """Who owns the folder, in words. For one on another machine, a ``patient`` caller waits for a sign of life."""
    if not (numbers := _numbers(folder)):
        return None
    path = os.path.join(folder, f"owner.{numbers[-1]}")
    first = None
    began = time.monotonic()
    while True:
        owner: dict[str, Any] = {}
        try:
            with open(path) as file:  # opening it makes NFS fetch its times anew
                touched = os.fstat(file.fileno()).st_mtime
                with contextlib.suppress(ValueError):
                    owner = dict(json.load(file))
        except FileNotFoundError:
            return None
        who = f"process {owner.get('pid', '?')} on {owner.get('host', 'another host')}"
        if owner.get("closed"):
            return None
        if owner.get("machine") == proc_table.machine():
            return who if proc_table.birth(owner["pid"]) in (owner["birth"], "") else None
        age = time.time() - touched
        first = first or touched
        if touched != first or (not patient and -1 < age < STALE):
            return who
        waited = time.monotonic() - began  # the file system's clock may not be this one, so a time alone proves nothing
        if waited > STALE or (not -1 < age < STALE and waited > 2 * BEAT):
            return None
        time.sleep(0.1)


class Ownership:
    """This process's claim on a state folder."""

    def __init__(self, folder: str) -> None:
        numbers = _numbers(folder)
        self._number = 1 + max(numbers, default=0)
        self._stem = os.path.join(folder, "owner.")
        me = {
            "host": os.uname().nodename,
            "pid": os.getpid(),
            "birth": proc_table.birth(os.getpid()),
            "machine": proc_table.machine(),
        }
        if not (who := living_owner(folder, patient=True)):
            try:
                self._descriptor = os.open(f"{self._stem}{self._number}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            except FileExistsError:
                who = "a farm that has just started"
        if who:
            raise StateError(f"The state folder {folder} is in use by {who}. Wait for it, stop it, or name another.")
        try:
            os.write(self._descriptor, json.dumps(me).encode())
        except OSError:  # an empty file would be waited for, as a farm that is starting on another host
            os.close(self._descriptor)
            os.unlink(f"{self._stem}{self._number}")
            raise
        for number in numbers:
            with contextlib.suppress(OSError):
                os.unlink(f"{self._stem}{number}")

    def beat(self) -> None:
        os.utime(self._descriptor)

    def holds(self) -> bool:
        """False if the folder was removed or taken over, as it may be while this process is suspended."""
        try:
            own = os.path.samestat(os.stat(f"{self._stem}{self._number}"), os.fstat(self._descriptor))
        except FileNotFoundError:
            return False
        return own and not os.path.exists(f"{self._stem}{self._number + 1}")

    def release(self) -> None:
        """The file stays, so that its number is never given out again."""
        with contextlib.suppress(OSError):
            os.pwrite(self._descriptor, b'{"closed": true}'.ljust(os.fstat(self._descriptor).st_size), 0)
        os.close(self._descriptor)


def _own_command() -> str:
    """This process's command line, without the values of ``--env``, which may be secrets."""
    return shlex.join(re.sub(r"(\0--env[\0=][^\0=]*=)[^\0]*", r"\1...", "\0".join(sys.argv)).split("\0"))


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
        """Add data to what is to be written. Return where it will be."""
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
            self.descriptor = descriptors.private(os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, PRIVATE))
            with contextlib.suppress(OSError):  # an earlier release left it open to all
                if (mode := os.fstat(self.descriptor).st_mode) & stat.S_IRWXO:
                    os.fchmod(self.descriptor, stat.S_IMODE(mode) & ~stat.S_IRWXO)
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
            with contextlib.closing(open(descriptors.release(descriptor), "rb", buffering=0)):
                os.fsync(descriptor)


INLINE = 512  # bytes of a result that may stand in the journal itself
_MAY_PASS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE)  # so that a rerun is worth trying


class Journal:
    """Writes a state folder.

    Records wait in buffers until ``flush``. Only ``fetch`` may be called from other threads than the engine's.
    """

    _same: Same | None = None  # the ranges that are still growing
    _reuse: Reuse | None = None

    def __init__(self, folder: str | os.PathLike[str], starts_run: bool = True) -> None:
        if not os.fspath(folder).strip():
            raise InvalidValue("The state folder's name is empty. Is a variable unset? Name a folder, or give none.")
        self.folder = os.path.abspath(folder)
        self.past = Past(os.getcwd())
        self._encode = msgspec.json.Encoder().encode_into
        self._extents: dict[bytes, Extent] = {}  # of the blobs that this run has stored
        self._closed = threading.Event()
        self._broken: StateError | None = None
        self._started = False
        self._checked = 0.0
        if os.path.isfile(self.folder):
            raise StateError(f"{self.folder} is a file, and a farm keeps its state in a folder. Choose another name.")
        with self._writing():
            os.makedirs(self.folder, exist_ok=True)
            self._owner = Ownership(self.folder)
        self._files: list[AppendOnly] = []
        self._synced: dict[str, int] = {}
        self._keepers = [
            threading.Thread(target=self._repeat, args=[step], name="mpirun_kit journal", daemon=True)
            for step in (self._owner.beat, self._sync)
        ]
        for keeper in self._keepers:
            keeper.start()
        try:
            with self._writing():
                self._open()
            if starts_run:
                command = printable(_own_command()[:1000])
                host, home = os.uname().nodename, printable(self.past.home)
                self.write(records.Run(time.time(), host, command, home, records.FORMAT_VERSION, self._own_files()))
            self.flush()
        except BaseException:
            with contextlib.suppress(StateError):
                self.close()
            raise
        self._started = True

    def _own_files(self) -> tuple[str, ...]:
        """The state folder and the files that this process prints to, which a listing of their folder leaves out."""
        paths = map(os.path.realpath, (self.folder, "/dev/stdout", "/dev/stderr"))
        names = tuple(printable(path.removeprefix(self.past.home + os.sep)) for path in paths if os.path.exists(path))
        self.past.own_files.update(names)
        return names

    def _open(self) -> None:
        reader = records.JournalReader(self.folder)
        results, output = (os.path.join(self.folder, name) for name in (records.RESULTS, records.OUTPUT))
        if os.path.exists(reader.path):
            self.past.read(reader)
            reader.make_appendable()
        if self.past.output_size > (os.path.getsize(output) if os.path.exists(output) else 0):
            warn(f"{output} has been removed or cut short, so some output of earlier runs is gone.")
            with open(os.open(output, os.O_WRONLY | os.O_CREAT, PRIVATE), "ab") as file:
                file.truncate(self.past.output_size)  # or new output would be taken for the old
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
        """Write the ranges, which otherwise wait for the next record. They hold no result, so a crash may lose them."""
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
        return records.fetch(self.folder, data)

    def output(self, task: int, stream: int, data: bytes) -> None:
        self.write(records.Output(task, self._output.append(data), len(data), stream))

    def flush(self) -> None:
        if self._broken is not None:
            raise self._broken
        if self._journal.buffer:
            with self._writing():
                self._confirm(every=BEAT)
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

    def _repeat(self, step: Callable[[], None]) -> None:
        """Take a step at each beat. Each has a thread, so that a slow fsync does not make the owner look dead."""
        while not self._closed.wait(BEAT):
            with contextlib.suppress(StateError), self._writing():
                step()

    def _sync(self) -> None:
        for file in self._files:
            if file.descriptor >= 0 and self._synced.get(file.path) != (size := file.size):
                os.fsync(file.descriptor)
                self._synced[file.path] = size

    def close(self) -> None:
        """Raises if what was written cannot be relied on."""
        self._closed.set()
        for keeper in self._keepers:
            keeper.join()
        with self._writing(), contextlib.ExitStack() as closing:
            closing.callback(self._owner.release)
            for file in self._files:
                closing.callback(file.close)
            if self._started and self._broken is None:
                self._confirm(every=0)


class DryJournal(Journal):
    """Reads a state folder, if there is one, and writes nothing."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self.folder = os.path.abspath(os.devnull if folder is None else folder)
        self.past = Past(os.getcwd())
        if os.path.exists((reader := records.JournalReader(self.folder)).path):
            self.past.read(reader)
        self._own_files()

    def keep(self, packed: Packed) -> Data:
        return b""

    def write(self, record: Record) -> None:
        pass

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass
