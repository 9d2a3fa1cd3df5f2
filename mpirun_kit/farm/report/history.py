"""Replays a journal into what one run did. It never unpickles."""

import contextlib
import functools
import operator
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from mpirun_kit.errors import InvalidValue
from mpirun_kit.farm.maps.stored_items import digests_of
from mpirun_kit.farm.state import journal, records
from mpirun_kit.farm.state.records import Add, End, Items, Note, Start
from mpirun_kit.farm.upgrade import old_results
from mpirun_kit.farm.wire.blobs import as_bytes
from mpirun_kit.units import brief

_PROGRAM = re.compile(r"(?:exe|mpi)\('?([^'(),]+)[')]")
_FIRST_WORD = re.compile(r"(?:\w+=\S*\s+)*([^\s;&|<>]*)")
_TIME = operator.attrgetter("time")
_FINAL = ("done", "failed", "skipped", "cancelled")  # an end in any other state is only an attempt's


class ItemCounts(Struct, gc=False):
    """How many of a map's items are in each state."""

    all: int = 0
    done: int = 0
    failed: int = 0
    reused: int = 0
    cancelled: int = 0
    read: list[records.More] = []

    @property
    def pending(self) -> int:
        return self.all - self.done - self.failed - self.cancelled


class Row(Struct, gc=False, eq=False):
    """A task, or a whole map with ``items`` of its own. Each batch of those counts as one of its attempts."""

    add: Add
    state: str = "pending"
    attempts: list[End] = []
    reused: bool = False
    verdict: str = ""
    output: list[tuple[int, int, int]] | None = None  # where each piece is, and its size
    items: ItemCounts | None = None
    why: str = ""  # it ran again

    @property
    def name(self) -> str:
        add = self.add
        return add.name or (add.key.partition("\n")[0] if add.line else add.key)

    @property
    def label(self) -> str:
        """The name, with the file and line of a command."""
        return f"{self.add.file}:{self.add.line} {self.name}" if self.add.line else self.name

    @property
    def kind(self) -> str:
        """Its function or program."""
        add = self.add
        if add.line:
            return os.path.basename(str(_FIRST_WORD.findall(add.key[:300])[0]))
        name = add.kind or add.key.rpartition("#")[0] or add.key
        programs = _PROGRAM.findall(name)
        return " | ".join(dict.fromkeys(map(os.path.basename, programs))) if programs else name

    @property
    def short_name(self) -> str:
        add = self.add
        if add.line:
            return f"{os.path.basename(add.file)}:{add.line} {brief(self.name, 60)}"
        if add.is_command and not add.has_own_key:
            return f"{self.kind}#{add.number or self.name.rpartition('#')[2]}"
        return self.name

    @property
    def reason(self) -> str:
        """Why it ran, or was reused."""
        return "nothing that it depends on has changed" if self.reused else self.why or "no earlier run had finished it"

    @property
    def last(self) -> End | None:
        """The attempt that decided its state."""
        return next((end for end in reversed(self.attempts) if end.state == self.state), None)

    def is_called(self, name: str) -> bool:
        """Whether that is its line's number, FILE:LINE, its key, as in ``member#3``, or its name in a report."""
        add = self.add
        if not add.line:
            return name in (add.key, self.name, self.short_name) or (
                add.number > 0 and name == f"{self.kind}#{add.number}"
            )
        return name in (add.key, str(add.line), f"{add.file}:{add.line}", f"{os.path.basename(add.file)}:{add.line}")


@dataclass
class History:
    """What one run did."""

    folder: str
    run: records.Run | None = None
    number: int = 0
    runs: int = 0
    rows: dict[int, Row] = field(default_factory=dict)
    running: list[Start] = field(default_factory=list)  # the attempts that have not ended, the oldest first
    ends: list[End] = field(default_factory=list)  # of this run's own attempts, as they were recorded
    nodes: list[records.Nodes] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    batches: list[Items] = field(default_factory=list)
    maps: list[Row] = field(default_factory=list)
    files: dict[int, tuple[str, records.Stamp]] = field(default_factory=dict)  # of all runs
    forgotten: set[str] = field(default_factory=set)  # keys, since the run
    close: records.Close | None = None
    owner: str | None = None

    def called(self, name: str) -> list[Row]:
        return [row for row in self.rows.values() if row.is_called(name)]


class Item(NamedTuple):
    """An item of a map. It has no digest where the journal knows it only by its position."""

    position: int
    name: str
    digest: bytes = b""


def items_of(history: History, row: Row) -> Iterator[Item]:
    first, fetch = 0, functools.partial(records.fetch, history.folder)
    for more in row.items.read if row.items else ():
        names = []
        with contextlib.suppress(ValueError, TypeError, zlib.error):  # the results file may be gone
            if more.arguments is not None:
                names = [more.template % each for each in records.rows_of(fetch(more.arguments))]
            elif more.names is not None:
                names = zlib.decompress(as_bytes(fetch(more.names))).decode().split("\n")
        for at, digest in enumerate(digests_of(more, fetch)):
            yield Item(first + at, names[at] if at < len(names) else f"{row.name}[{first + at}]", digest)
        first += more.count


def reused_items(row: Row) -> set[int]:
    return {index for more in (row.items.read if row.items else ()) for span in more.known for index in range(*span)}


def finished_items(history: History, row: Row) -> set[int]:
    own = (batch for batch in history.batches if batch.id == row.add.id)
    made = (index for batch in own for index, size in zip(batch.indexes, batch.sizes, strict=False) if size)
    return reused_items(row).union(made)


@records.collector_paused()
def replay(folder: str, run: int | None = None) -> History:
    """The last run, or the one with this number. A reused task has the attempts and output of the run that did it."""
    history = _Player(folder).play(run)
    if run is not None and not 1 <= run <= history.runs:
        raise InvalidValue(f"There is no run {run} in {folder}: its runs are numbered 1 to {history.runs}.")
    if history.run is not None:
        old_results.for_people(history.run, (row.add for row in history.rows.values()), history.notes)
    if history.number == history.runs and not history.close:
        history.owner = journal.living_owner(folder, patient=False)
    for start in history.running:
        if history.owner and history.rows[start.id].state == "pending":
            history.rows[start.id].state = "running"
    for row in history.maps:
        if (items := row.items) and not items.pending:
            row.state = "failed" if items.failed else "cancelled" if items.cancelled else "done"
    return history


class _Player:
    """Builds a ``History`` from records."""

    def __init__(self, folder: str) -> None:
        self.history = History(folder)
        self._earlier: dict[str, Row] = {}  # finished tasks, by key
        self._running: dict[tuple[int, str, int], Start] = {}  # by the task's id, the node and the slot

    def play(self, wanted: int | None) -> History:
        """Read up to the end of that run. A million tasks make three million records, of the first three kinds."""
        history, stream = self.history, iter(records.JournalReader(self.history.folder))
        for _, record in stream:
            kind = type(record)
            if kind is End:
                record.value = record.children = None
                row = self._ended(record)
                if record.state in _FINAL:
                    row.state = record.state
            elif kind is Start:
                self._running[record.id, record.node, record.slot] = record
            elif kind is Add or kind is list:
                for add in record if kind is list else (record,):
                    row = history.rows[add.id] = Row(add)
                    if add.map:
                        row.items = ItemCounts()
                        history.maps.append(row)
            elif kind is not records.Run:
                self._apply(record)
            elif history.number == wanted:
                history.runs += 1 + sum(type(later) is records.Run for _, later in stream)
            else:
                self._earlier.update((row.add.key, row) for row in history.rows.values() if row.state == "done")
                self._running.clear()
                number = history.number + 1
                history = self.history = History(history.folder, record, number, number, files=history.files)
        last_on_slot = {(start.node, start.slot): start for start in sorted(self._running.values(), key=_TIME)}
        history.running = sorted(last_on_slot.values(), key=_TIME)
        return history

    def _ended(self, end: End) -> Row:
        self._running.pop((end.id, end.node, end.slot), None)
        self.history.ends.append(end)
        row = self.history.rows[end.id]
        row.attempts.append(end)
        return row

    def _apply(self, record: Any) -> None:
        history = self.history
        if isinstance(record, records.Reuse):
            self._reuse(record)
        elif isinstance(record, records.Keep):
            self._reuse(records.Reuse(record.id), record.was)
        elif isinstance(record, records.Files):
            history.files.update(enumerate(record.files, record.first))
        elif isinstance(record, records.Nodes):
            history.nodes.append(record)
        elif isinstance(record, records.Close):
            history.close = record
        elif isinstance(record, records.Forget):
            history.forgotten.update(record.keys, record.items)
        elif isinstance(record, Note):
            history.notes.append(record)
            if record.kind == "verdict" and record.id in history.rows:
                history.rows[record.id].verdict = record.message
        elif (row := history.rows.get(getattr(record, "id", 0))) is not None:
            self._about(row, record)

    def _reuse(self, record: records.Reuse, was: str = "") -> None:
        rows = self.history.rows
        for row in filter(None, map(rows.get, range(record.id, record.id + min(record.count, len(rows))))):
            row.state, row.reused = "done", True
            if before := self._earlier.pop(was or row.add.key, None):
                row.attempts, row.output = before.attempts, before.output

    def _about(self, row: Row, record: records.Record) -> None:
        if isinstance(record, records.Why):
            row.why, row.reused, row.state = record.why, False, "pending"
        elif isinstance(record, records.Output):
            row.output = row.output or []
            row.output.append((record.at, record.size, record.stream))
        elif isinstance(record, records.More) and row.items:
            row.items.read.append(record)
            row.items.all += record.count
            row.items.done += record.reused
            row.items.reused += record.reused
            row.items.cancelled += record.cancelled
        elif isinstance(record, Items) and row.items and not record.is_kept:
            state = "failed" if record.error else "done"
            end = End(record.id, state, record.end, record.start, record.node, record.slot)
            end.error, end.tail, end.peak, end.cpu = record.error, record.tail, record.peak, record.cpu
            self._ended(end)
            record.values = record.digests = b""
            self.history.batches.append(record)
            row.items.failed += (failed := record.sizes.count(0))
            row.items.done += len(record.sizes) - failed
