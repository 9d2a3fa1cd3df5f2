"""Replays a journal into what one run did. It never unpickles."""

from __future__ import annotations

from dataclasses import dataclass, field

from mpirun_kit.errors import InvalidValue
from mpirun_kit.farm.state import owner, records
from mpirun_kit.farm.state.records import Add, End, Items, Note, Start


class Row:
    """A task, or a whole map with ``items`` of its own."""

    __slots__ = ("add", "attempts", "items", "output", "reused", "state", "verdict")

    def __init__(self, add: Add) -> None:
        self.add = add
        self.state, self.reused, self.verdict = "pending", False, ""
        self.attempts: tuple[End, ...] | list[End] = ()
        self.output: list[tuple[int, int]] | None = None
        self.items: dict[str, int] | None = {"all": 0, "done": 0, "failed": 0, "reused": 0} if add.map else None

    @property
    def name(self) -> str:
        return self.add.name or (self.add.key.partition("\n")[0] if self.add.line else self.add.key)

    @property
    def label(self) -> str:
        """The name, with the file and line of a command."""
        return f"{self.add.file}:{self.add.line} {self.name}" if self.add.line else self.name

    @property
    def last(self) -> End | None:
        """The attempt that decided its state."""
        return next((end for end in reversed(self.attempts) if end.state == self.state), None)


@dataclass
class History:
    """One run. ``running`` holds the attempts that have started and not ended, by node and slot."""

    folder: str
    run: records.Run | None = None
    number: int = 0
    runs: int = 0
    rows: dict[int, Row] = field(default_factory=dict)
    running: dict[tuple[str, int], Start] = field(default_factory=dict)
    nodes: list[records.Nodes] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    batches: list[Items] = field(default_factory=list)
    close: records.Close | None = None
    owner: str | None = None


def replay(folder: str, run: int | None = None) -> History:
    """The last run, or the one with this number. A reused task has the attempts and output of the run that did it."""
    history, runs = History(folder), 0
    earlier: dict[str, Row] = {}
    for record in records.Reader(folder):
        kind = type(record)
        if kind is records.Run:
            runs += 1
            if run is None or runs <= run:
                earlier.update((row.add.key, row) for row in history.rows.values() if row.state == "done")
                history = History(folder, record, runs)
        elif run is not None and runs > run:
            continue
        elif kind is Add:
            history.rows[record.id] = Row(record)
        elif kind is records.Nodes:
            history.nodes.append(record)
        elif kind is records.Close:
            history.close = record
        elif kind is Note:
            history.notes.append(record)
            if record.kind == "verdict" and record.id in history.rows:
                history.rows[record.id].verdict = record.message
        elif (row := history.rows.get(getattr(record, "id", 0))) is not None:
            _apply(history, row, record, earlier)
    if run is not None and not 1 <= run <= runs:
        raise InvalidValue(f"There is no run {run} in {folder}: its runs are numbered 1 to {runs}.")
    history.runs = runs
    history.owner = owner.living_owner(folder, patient=False) if history.number == runs and not history.close else None
    for start in history.running.values():
        if history.owner and history.rows[start.id].state == "pending":
            history.rows[start.id].state = "running"
    for row in history.rows.values():
        if (items := row.items) and items["done"] + items["failed"] == items["all"]:
            row.state = "failed" if items["failed"] else "done"
    return history


def _apply(history: History, row: Row, record: records.Record, earlier: dict[str, Row]) -> None:
    if isinstance(record, End):
        if (start := history.running.get(place := (record.node, record.slot))) and start.id == record.id:
            del history.running[place]  # the slot's next task may have started before this end was recorded
        record.value = record.family = None
        row.attempts = (*row.attempts, record)
        if record.state not in ("retry", "interrupted"):
            row.state = record.state
    elif isinstance(record, Start):
        history.running[record.node, record.slot] = record
    elif isinstance(record, records.Output):
        row.output = row.output or []
        row.output.append((record.at, record.size))
    elif isinstance(record, records.Reuse):
        row.state, row.reused = "done", True
        if before := earlier.pop(row.add.key, None):
            row.attempts, row.output = before.attempts, before.output
    elif isinstance(record, records.More) and row.items:
        for name, count in (("all", record.count), ("done", record.reused), ("reused", record.reused)):
            row.items[name] += count
    elif isinstance(record, Items) and row.items:
        history.running.pop((record.node, record.slot), None)
        record.values = record.digests = b""
        history.batches.append(record)
        row.items["failed"] += (failed := record.sizes.count(0))
        row.items["done"] += len(record.sizes) - failed
