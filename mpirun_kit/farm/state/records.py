"""The journal's records, and how they are read. docs/journal.md describes the format."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from typing import Any

import msgspec

from mpirun_kit.errors import StateError

FORMAT_VERSION = 1
JOURNAL, RESULTS, OUTPUT = "journal.jsonl", "results.bin", "output.log"

# Small data stands in the record, in base64. Large data is an offset, a size and a CRC-32 in the results file.
Data = bytes | tuple[int, int, int]


class Record(msgspec.Struct, tag_field="type", tag=str.lower, omit_defaults=True, gc=False):
    pass


class Journal(Record):
    version: int


class Run(Record):
    """A start of the farm. Task ids count from 1 in each run."""

    time: float
    host: str
    command: str


class Nodes(Record):
    """The agents are up."""

    time: float
    slots: dict[str, int]


class Add(Record):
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


class Reuse(Record):
    """The task's result is that of an earlier run."""

    id: int


class More(Record):
    """More items of a map were read, of which some have results from an earlier run."""

    id: int
    count: int
    reused: int = 0


class Start(Record):
    id: int
    node: str
    slot: int
    time: float
    places: dict[str, list[int]] | None = None  # every slot, for a task that has several


class End(Record):
    """``state`` is done, failed, skipped or cancelled for a task, and retry or interrupted for one attempt."""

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
    family: Data | None = None


class Items(Record):
    """Results of a map's items: a digest of 8 bytes for each, and their pickles end to end. Size 0 is a failure."""

    id: int
    end: float
    start: float
    node: str
    slot: int
    indexes: list[int]
    sizes: list[int]
    digests: Data
    values: Data
    error: str = ""
    tail: str = ""


class Output(Record):
    id: int
    at: int
    size: int


class Note(Record):
    time: float
    kind: str
    message: str
    id: int = 0


class Close(Record):
    time: float
    outcome: str


Any_ = Journal | Run | Nodes | Add | Reuse | More | Start | End | Items | Output | Note | Close
_decoder = msgspec.json.Decoder(Any_)
_DAMAGE = (msgspec.DecodeError, UnicodeError, RecursionError)
HEADER = msgspec.json.encode(Journal(FORMAT_VERSION)) + b"\n"


class Reader:
    """Iterates over a journal. ``whole`` is then its length without a torn last line."""

    def __init__(self, folder: str) -> None:
        self.path = os.path.join(folder, JOURNAL)
        self.whole = 0

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._blocks())

    def _blocks(self) -> Iterator[list[Any]]:
        try:
            with open(self.path, "rb") as file:
                first = file.readline(1000)
                if not first.endswith(b"\n") and HEADER.startswith(first.rstrip(b"\0")):
                    return
                self._check_version(first)
                self.whole = len(first)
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
            version = msgspec.json.decode(line.decode("utf-8-sig"), type=Journal).version
        except (msgspec.DecodeError, UnicodeError):
            raise StateError(
                f"{self.path}, line 1: this is not a farm's journal, or its first line is damaged. "
                f"Name another state folder, or restore the line: {HEADER.decode().strip()}"
            ) from None
        if version != FORMAT_VERSION:
            raise StateError(
                f"{self.path} has format version {version}, and this release reads version {FORMAT_VERSION}. "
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
