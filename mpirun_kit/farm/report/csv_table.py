"""A run as CSV."""

import csv
import time
from collections.abc import Iterator
from typing import IO, NamedTuple

from mpirun_kit.farm.report.history import History, ItemCounts, Row, items_of, reused_items
from mpirun_kit.farm.state.records import End, Items


class _CsvRow(NamedTuple):
    """One row of the CSV."""

    task: str
    file: str = ""
    line: int | str = ""
    state: str = ""
    reused: int = 0
    attempts: int = 0
    host: str = ""
    slot: int | str = ""
    start: str = ""
    end: str = ""
    seconds: str = ""
    status: int | str = ""
    error: str = ""
    verdict: str = ""
    peak_memory: int | str = ""
    cpu_seconds: float | str = ""
    why: str = ""


def write_csv(history: History, file: IO[str]) -> None:
    """One row for each task and each item of a map. Times are UTC; an item has those of its batch."""
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_CsvRow._fields)
    seen: dict[int, set[int]] = {}
    names = {row.add.id: [item.name for item in items_of(history, row)] for row in history.maps}
    for batch in history.batches:
        seen.setdefault(batch.id, set()).update(batch.indexes)
        writer.writerows(_of_batch(names[batch.id], batch))
    for number, row in history.rows.items():
        if row.items is None:
            writer.writerow(_of_task(row))
        else:
            writer.writerows(_other_items(names[number], row.items, reused_items(row), seen.get(number, set())))


def _text(value: str) -> str:
    """A cell that a spreadsheet cannot take for a formula."""
    return "'" + value if value.lstrip()[:1] in ("=", "+", "-", "@") or value[:1] in ("\t", "\r", "\n") else value


def _time(when: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(when)) + f".{int(when % 1 * 1000):03d}Z"


def _placed(task: str, where: End | Items, share: int = 1) -> _CsvRow:
    line = _CsvRow(_text(task), host=_text(where.node), slot=where.slot if where.node else "")
    if where.start:
        line = line._replace(start=_time(where.start), end=_time(where.end), seconds=f"{where.end - where.start:.3f}")
    return line._replace(peak_memory=where.peak, cpu_seconds=round(where.cpu / share, 6)) if where.peak else line


def _of_task(row: Row) -> _CsvRow:
    end = row.last or End(0, "", 0)
    return _placed(row.name, end)._replace(
        file=_text(row.add.file),
        line=row.add.line or "",
        state=row.state,
        reused=int(row.reused),
        attempts=sum(bool(attempt.start) for attempt in row.attempts),
        status=0 if row.state == "done" else "" if end.status is None else end.status,
        error=_text(end.error),
        verdict=_text(row.verdict),
        why=_text(row.reason),
    )


def _of_batch(names: list[str], batch: Items) -> Iterator[_CsvRow]:
    common = _placed("", batch, len(batch.sizes) or 1)._replace(attempts=1)
    for index, size in zip(batch.indexes, batch.sizes, strict=False):
        error = _text(batch.error) if batch.error.startswith(f"item {index} ") else ""
        name = names[index] if index < len(names) else ""
        yield common._replace(task=_text(name), state="done" if size else "failed", error=error)


def _other_items(names: list[str], items: ItemCounts, reused: set[int], seen: set[int]) -> Iterator[_CsvRow]:
    """Of the others, the journal may have only counts."""
    counts = {"reused": items.reused - len(reused), "cancelled": items.cancelled, "pending": items.pending}
    unknown = " or ".join(each for each, count in counts.items() if count)
    for index, name in enumerate(names):
        if index in reused or (index not in seen and unknown == "reused"):
            yield _CsvRow(_text(name), state="done", reused=1)
        elif index not in seen:
            yield _CsvRow(_text(name), state=unknown)
