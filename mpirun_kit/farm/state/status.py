"""What a state folder says of its farm, during a run or after it."""

from __future__ import annotations

import csv
import os
import time
from collections.abc import Iterator
from typing import IO, Any

from mpirun_kit.errors import InvalidValue, StateError
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.history import History, Row, replay
from mpirun_kit.units import brief, span

STATES = ("done", "failed", "skipped", "running", "pending")
_MAX_LISTED = 50


def counts(history: History) -> dict[str, int]:
    result = dict.fromkeys((*STATES, "cancelled", "reused"), 0)
    for row in history.rows.values():
        if row.items is None:
            result[row.state] = result.get(row.state, 0) + 1
            result["reused"] += row.reused
        else:
            for name in ("done", "failed", "reused"):
                result[name] += row.items[name]
            result["pending"] += row.items["all"] - row.items["done"] - row.items["failed"]
    for start in history.running.values() if history.owner else ():
        if history.rows[start.id].items is not None and result["pending"]:
            result["running"] += 1
            result["pending"] -= 1
    return result


def outcome(history: History) -> str:
    """running, finished, stopped, or died if it ended without a word."""
    return history.close.outcome if history.close else "running" if history.owner else "died"


def failures(history: History) -> Iterator[dict[str, Any]]:
    for row in history.rows.values():
        if row.state == "failed" and (end := row.last):
            place = {"file": row.add.file, "line": row.add.line} if row.add.line else {}
            yield {
                "task": row.name,
                **place,
                "status": end.status,
                "host": end.node,
                "error": end.error,
                "tail": end.tail,
            }
    for batch in history.batches:
        if batch.error:
            yield {
                "task": history.rows[batch.id].name,
                "status": None,
                "host": batch.node,
                "error": batch.error,
                "tail": batch.tail,
            }


def summarise(history: History) -> dict[str, Any]:
    verdicts = [
        {"task": row.label, "state": row.state, "verdict": row.verdict} for row in history.rows.values() if row.verdict
    ]
    run = {"run": history.number, "outcome": outcome(history), "started": history.run.time if history.run else None}
    return {**counts(history), **run, "failures": list(failures(history)), "verdicts": verdicts}


def status(state: str | os.PathLike[str]) -> dict[str, Any]:
    """What ``mpirun-kit status --json`` prints: the counts done, failed, skipped, running and pending, and more."""
    return summarise(replay(os.fspath(state)))


def describe(history: History) -> str:
    summary = summarise(history)
    if history.run is None:
        return f"{history.folder}: no run is recorded yet."
    began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(history.run.time))
    states = {"running": f"is running, as {history.owner}", "died": "ended without closing its journal"}
    stop = next((note.message for note in history.notes if note.kind == "stopped"), "stopped")
    state = states.get(summary["outcome"], "finished" if summary["outcome"] == "finished" else stop)
    took = f" after {span(history.close.time - history.run.time)}" if history.close else ""
    lines = [f"Run {history.number} of {history.folder}, started {began} on {history.run.host}, {state}{took}."]
    lines.append(
        ", ".join(f"{summary[name]:,} {name}" for name in (*STATES, *["cancelled"] * bool(summary["cancelled"])))
    )
    lines[-1] += f" ({summary['reused']:,} done by earlier runs)" * bool(summary["reused"])
    for start in sorted(history.running.values(), key=lambda start: start.time)[:10] if history.owner else ():
        lines.append(
            f"running for {span(time.time() - start.time)} on {start.node}: {brief(history.rows[start.id].label, 160)}"
        )
    lines += [
        f"{note.kind.replace('_', ' ')}: {note.message}"
        for note in history.notes
        if note.kind in ("node_lost", "relaunch")
    ]
    lines += [f"verdict on {brief(each['task'], 120)}: {each['verdict']}" for each in summary["verdicts"][:_MAX_LISTED]]
    for each in summary["failures"][:_MAX_LISTED]:
        where = f"{each['file']}:{each['line']}" if "line" in each else brief(each["task"], 160)
        host, command = f" on {each['host']}" * bool(each["host"]), f": {brief(each['task'], 160)}" * ("line" in each)
        lines += [
            f"FAILED {where} {each['error']}{host}{command}",
            *(f"    | {line}" for line in each["tail"].splitlines()),
        ]
    if len(summary["failures"]) > _MAX_LISTED:
        lines.append(f"... and {len(summary['failures']) - _MAX_LISTED:,} more failures; --csv lists every task.")
    return "\n".join(lines)


def stored_output(history: History, which: str) -> Iterator[bytes]:
    """A task's output. ``which`` is a line number, FILE:LINE, or a task's name."""

    def matches(row: Row) -> bool:
        add = row.add
        names = (
            (str(add.line), f"{add.file}:{add.line}", f"{os.path.basename(add.file)}:{add.line}") if add.line else ()
        )
        return which in (*names, add.key, add.name)

    rows = [row for row in history.rows.values() if matches(row)]
    if len(rows) != 1:
        found = f"{len(rows)} tasks, such as {brief(rows[0].label, 80)!r}" if rows else "no task"
        raise InvalidValue(
            f"{which!r} names {found} in {history.folder}. Give a line number, FILE:LINE or a task's name."
        )
    path = os.path.join(history.folder, records.OUTPUT)
    try:
        if rows[0].output:
            with open(path, "rb") as file:
                for at, size in rows[0].output:
                    yield os.pread(file.fileno(), size, at)
    except OSError as error:
        raise StateError(f"Cannot read the stored output in {path}: {error.strerror}.") from None


def _text(value: str) -> str:
    """A cell that a spreadsheet cannot take for a formula."""
    return "'" + value if value.lstrip()[:1] in ("=", "+", "-", "@") or value[:1] in ("\t", "\r", "\n") else value


def _times(start: float, end: float) -> tuple[str, str, str]:
    if not start:
        return "", "", ""
    first, last = (time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(t)) + f"{t % 1:.3f}"[1:] + "Z" for t in (start, end))
    return first, last, f"{end - start:.3f}"


def write_csv(history: History, file: IO[str]) -> None:
    """One row for each task and each item of a map. Times are UTC; an item has those of its batch."""
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow("task file line state reused attempts host slot start end seconds status error verdict".split())  # noqa: SIM905
    seen: dict[int, set[int]] = {}
    for batch in history.batches:
        name, times = history.rows[batch.id].name, _times(batch.start, batch.end)
        seen.setdefault(batch.id, set()).update(batch.indexes)
        for index, size in zip(batch.indexes, batch.sizes, strict=False):
            error = _text(batch.error) if batch.error.startswith(f"item {index} ") else ""
            state = "done" if size else "failed"
            writer.writerow(
                [_text(f"{name}[{index}]"), "", "", state, 0, 1, _text(batch.node), batch.slot, *times, "", error, ""]
            )
    for number, row in history.rows.items():
        if row.items is not None:
            rest = [index for index in range(row.items["all"]) if index not in seen.get(number, ())]
            state = {0: "pending", len(rest): "done"}.get(row.items["reused"], "reused or pending")
            writer.writerows(
                [_text(f"{row.name}[{i}]"), "", "", state, int(state == "done"), 0, *[""] * 8] for i in rest
            )
            continue
        end = row.last or records.End(0, "", 0)
        tries = sum(bool(attempt.start) for attempt in row.attempts)
        head = _text(row.name), _text(row.add.file), row.add.line or "", row.state, int(row.reused), tries
        code = 0 if row.state == "done" else "" if end.status is None else end.status
        place = _text(end.node), end.slot if end.node else ""
        writer.writerow([*head, *place, *_times(end.start, end.end), code, _text(end.error), _text(row.verdict)])


def outside(history: History, path: str) -> str:
    """``path``, unless writing it would destroy the state folder's own record or one of the run's command files."""
    own = (os.path.join(history.folder, name) for name in (records.JOURNAL, records.RESULTS, records.OUTPUT))
    if os.path.realpath(path) in map(os.path.realpath, own):
        raise InvalidValue(f"{path} is part of the state folder, and would be overwritten. Choose another name.")
    if os.path.realpath(path) in map(os.path.realpath, {row.add.file for row in history.rows.values()} - {""}):
        raise InvalidValue(f"{path} is a command file of this run, and would be overwritten. Choose another name.")
    return path
