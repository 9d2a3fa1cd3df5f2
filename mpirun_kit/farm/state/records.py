"""The journal's records, and how they are read. docs/journal.md describes the format."""

import contextlib
import functools
import gc
import itertools
import operator
import os
import re
import zlib
from collections.abc import Iterator
from typing import Any

import msgspec

from mpirun_kit.errors import StateError
from mpirun_kit.farm.wire import blobs, messages

FORMAT_VERSION = 4  # each only adds to the one before
JOURNAL, RESULTS, OUTPUT = "journal.jsonl", "results.bin", "output.log"

CULPRIT = "failed: "  # how the error of an MPI job starts, if it goes on to say who failed first

Extent = tuple[int, int, int]  # an offset, a size and a CRC-32 in the results file
Stamp = messages.Stamp
Stamps = dict[str, Stamp]


class Pieces(msgspec.Struct, gc=False):
    """Large data, of which other records may share some extents."""

    extents: list[Extent]


Data = bytes | Extent | Pieces  # small data stands in the record, in base64


class Trace(msgspec.Struct, omit_defaults=True, gc=False):
    """What a task was seen to do to files, by their numbers. The last three fields are filled in when it is read."""

    used: tuple[int, ...] = ()
    left: tuple[int, ...] = ()
    variables: int = 0  # the basis that has those which its scripts and programs use
    unobserved: tuple[str, ...] = ()  # programs
    objection: str = ""  # why its result is not to be reused
    position: int = 0  # in the journal
    run: int = 0  # the position at which that run began
    key: str = ""  # of its task. An item of a map has none


class Record(msgspec.Struct, tag_field="type", tag=str.lower, omit_defaults=True, gc=False):
    """One line of the journal."""


class Header(Record, tag="journal"):
    """The first line."""

    version: int


class Run(Record):
    """A start of the farm. Task ids count from 1 in each run."""

    time: float
    host: str
    command: str
    home: str = ""  # its working directory
    format: int = 0  # of the records that follow, from version 3 on
    own_files: tuple[str, ...] = ()  # its state folder, and the files that its own output goes to


class Nodes(Record):
    """The agents are up."""

    time: float
    slots: dict[str, int]
    token: str = ""  # that marks the processes of their tasks


class Add(Record):
    """A task, or with ``map`` a whole map, was added."""

    id: int
    key: str
    name: str = ""
    digest: str = ""
    file: str = ""
    line: int = 0
    after: tuple[int, ...] = ()
    parent: int = 0
    follows: bool = False
    map: bool = False
    kind: str = ""  # what the report sums it under, where its key does not say
    memory: int = 0  # reserved
    number: int = 0  # which of the script's calls of its function or program it is
    has_own_key: bool = False
    is_command: bool = False
    was: str = ""  # its key in formats 1 and 2, where it has a record from those
    writes: tuple[str, ...] = ()  # of a wait, the file that ``until`` writes. In format 3, a command's redirect too
    until: int = 0
    basis: int = 0  # of a map


class BasisRecord(Record, tag="basis"):
    """Parts of a fingerprint that tasks share. Its number holds for all runs."""

    number: int
    parts: Stamps


class Files(Record):
    """Versions of files, numbered from ``first`` for all runs, and the names that are new in listed folders."""

    first: int = 0
    files: list[tuple[str, Stamp]] = []
    listed: dict[str, list[str]] = {}


class Leftovers(Record):
    """What an attempt that has not succeeded has written. It takes the place of the task's last such record.

    Each stamp has the size before an append, or -1 for a file that was made. The file's own follows, if known.
    """

    id: int
    start: float = 0
    end: float = 0
    files: Stamps = {}
    has_saved: bool = False  # it may have saved its state, so nothing is set aside
    item: int | None = None  # its index, if it is of a map


class Begin(Record):
    """A task is about to start, so an earlier result of it is void. Its files are as they are before it starts."""

    id: int
    since: float  # when the first attempt at this same work began
    was: str = ""
    basis: int = 0
    inputs: Stamps | None = None
    outputs: Stamps | None = None


class Keep(Record):
    """A task takes an earlier result, which gains its fingerprint."""

    id: int
    was: str = ""  # the key that the result had, if that was another
    basis: int = 0
    is_newer: bool = False  # it counts as made now, since a task before it ran later than it did
    inputs: Stamps | None = None
    outputs: Stamps | None = None
    since: float = 0
    trace: Trace | None = None


class Same(Record):
    """A range of ``Add`` records.

    ``count`` tasks from ``id`` on were added just as those ids were in the run before.
    """

    id: int
    count: int


class Forget(Record):
    """The next run is to do these tasks again."""

    time: float
    keys: list[str]
    items: dict[str, Data] = {}  # for a map's key, the digests of items
    old_items: dict[str, list[int]] = {}  # the same by index, for a map of formats 1 and 2
    why: str = ""  # unless the user asked for it


class Why(Record):
    """Why a task that an earlier run had finished runs again."""

    id: int
    why: str


class Reuse(Record):
    """The results of ``count`` tasks from ``id`` on are those of an earlier run."""

    id: int
    count: int = 1


class More(Record):
    """More items of a map were read, of which some have results from an earlier run."""

    id: int
    count: int
    reused: int = 0
    cancelled: int = 0  # of those read before
    digests: Data | None = None
    names: Data | None = None  # compressed, with a newline between
    known: list[tuple[int, int]] = []  # the ranges of indexes that are reused
    arguments: Data | None = None  # in MessagePack, in place of digests and names
    template: str = ""  # that makes a name of each item's arguments


class Start(Record):
    """An attempt began."""

    id: int
    node: str
    slot: int
    time: float
    places: dict[str, list[int]] | None = None  # every slot, for a task that has several


class End(Record):
    """A task or an attempt ended.

    ``state`` is done, failed, skipped or cancelled for a task, and retry or interrupted for one attempt.
    """

    id: int
    state: str
    end: float
    start: float = 0
    node: str = ""
    slot: int = 0
    places: dict[str, list[int]] | None = None
    status: int | None = None
    error: str = ""
    tail: str = ""
    value: Data | None = None
    children: Data | None = msgspec.field(default=None, name="family")
    peak: int = 0  # bytes of memory
    cpu: float = 0  # seconds
    inputs: Stamps | None = None
    rewritten: tuple[str, ...] = ()  # outputs that it changed in place, or after their readers by design
    cause: str = ""  # of a failure, as in ``Failure``
    waited: str = ""  # for memory or a file, if it did
    basis: int = 0
    outputs: Stamps | None = None
    since: float = 0  # as in ``Begin``
    trace: Trace | None = None
    repeats: int = 0  # the position of the result that it has only made again, and whose place it keeps


class Items(Record):
    """Results of a map's items: their pickles end to end. Size 0 is a failure."""

    id: int
    end: float
    start: float
    node: str
    slot: int
    indexes: list[int]
    sizes: list[int]
    values: Data
    digests: Data = b""  # which only formats 1 and 2 do not have in ``More``
    error: str = ""
    tail: str = ""
    peak: int = 0
    cpu: float = 0
    is_kept: bool = False  # an earlier run made them, and they gain this map's fingerprint
    traces: dict[int, Trace] = {}  # by the place of each item in this record. That under -1 counts for all


class Output(Record):
    """A piece of the output file belongs to a task."""

    id: int
    at: int
    size: int
    stream: int = 1


class Note(Record):
    """A log line, a warning or another event."""

    time: float
    kind: str
    message: str
    id: int = 0
    host: str = ""  # that was lost
    verdict: str = ""


class Close(Record):
    """A run ended in good order."""

    time: float
    outcome: str


_decoder = msgspec.json.Decoder(functools.reduce(operator.or_, Record.__subclasses__()))
_DAMAGE = (msgspec.DecodeError, UnicodeError, RecursionError)
HEADER = msgspec.json.encode(Header(FORMAT_VERSION)) + b"\n"


def fetch(folder: str, data: Data) -> blobs.Packed:
    """Read stored data. Raises ValueError if the results file no longer holds it."""
    if isinstance(data, bytes):
        return data
    with contextlib.suppress(OSError), open(os.path.join(folder, RESULTS), "rb") as file:
        pieces = []
        for at, size, checksum in data.extents if isinstance(data, Pieces) else [data]:
            file.seek(at)
            pieces.append(file.read(size))
            if zlib.crc32(pieces[-1]) != checksum:
                break
        else:
            return blobs.packed_from(pieces)
    raise ValueError(f"{RESULTS} is missing or damaged")


def rows_of(arguments: blobs.Packed) -> list[tuple[Any, ...]]:
    return msgspec.msgpack.decode(blobs.as_bytes(arguments), type=list[tuple[Any, ...]])


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Keep the garbage collector from walking what is made of a journal, which holds no garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class JournalReader:
    """Iterates over a journal's records, each with the task that it is about. A ``Same`` comes as a list of tasks.

    ``tasks`` are those of the run so far, by id. ``whole`` is the length that was read, without a torn last line.
    """

    def __init__(self, folder: str) -> None:
        self.path = os.path.join(folder, JOURNAL)
        self.tasks: dict[int, Add] = {}
        self.whole = 0
        self._header = HEADER

    def make_appendable(self) -> None:
        """After reading: cut a torn last line off, and raise an older version's number."""
        if os.path.getsize(self.path) > self.whole:
            os.truncate(self.path, self.whole)
        if (header := re.sub(rb"[0-9]", b"%d" % FORMAT_VERSION, self._header)) != self._header:
            with open(self.path, "r+b") as file:
                file.write(header)

    def __iter__(self) -> Iterator[tuple[Add | None, Any]]:
        before: dict[int, Add] = {}
        for record in itertools.chain.from_iterable(self._blocks()):
            kind = type(record)
            if kind is End or kind is Start:
                if (task := self.tasks.get(record.id)) is not None:  # its line may have been deleted by hand
                    yield task, record
            elif kind is Add:
                self.tasks[record.id] = record
                yield record, record
            elif kind is Same:
                ids = range(record.id, record.id + min(record.count, len(before)))
                self.tasks.update(repeated := {number: before[number] for number in ids if number in before})
                yield None, list(repeated.values())
            else:
                if kind is Run:
                    before, self.tasks = self.tasks, {}
                yield self.tasks.get(getattr(record, "id", 0)), record

    def _blocks(self) -> Iterator[list[Any]]:
        try:
            with open(self.path, "rb") as file:
                first = file.readline(1000)
                if not first.endswith(b"\n") and HEADER.startswith(first.rstrip(b"\0").rstrip(b"123}")):
                    return
                self._check_version(first)
                self.whole, self._header = len(first), first
                while block := file.read(1 << 18) + file.readline():
                    lines = block[: block.rfind(b"\n") + 1]
                    yield self._decode(lines)
                    self.whole += len(lines)
                    if len(lines) < len(block):  # in a live journal, the rest of that line may follow
                        return
        except OSError as error:
            raise StateError(f"Cannot read {self.path}: {error.strerror}. Is that a farm's state folder?") from None

    def _check_version(self, line: bytes) -> None:
        try:
            version = msgspec.json.decode(line.decode("utf-8-sig"), type=Header).version
        except (msgspec.DecodeError, UnicodeError):
            raise StateError(
                f"{self.path}, line 1: this is not a farm's journal, or its first line is damaged. "
                f"Name another state folder, or restore the line: {HEADER.decode().strip()}"
            ) from None
        if not 1 <= version <= FORMAT_VERSION:
            raise StateError(
                f"{self.path} has format version {version}, and this release reads up to version {FORMAT_VERSION}. "
                "Upgrade mpirun_kit, or name another state folder."
            )

    def _decode(self, lines: bytes) -> list[Any]:
        try:
            return _decoder.decode_lines(lines)
        except _DAMAGE as error:
            raise StateError(
                f"{self.path}, {self._first_damage() or error}. Nothing was changed. Restore the file, or delete "
                "that line, and the work that it recorded will be done again."
            ) from None

    def _first_damage(self) -> str:
        with open(self.path, "rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if number > 1 and not line.isspace():
                        _decoder.decode(line)
                except _DAMAGE as error:
                    return f"line {number} is damaged: {error}"
        return ""
