"""What a state folder says of its farm, during a run or after it, as text, JSON or CSV."""

import collections
import csv
import os
import time
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from mpirun_kit.errors import InvalidValue, StateError
from mpirun_kit.farm.report.history import History, ItemCounts, Row, items_of, replay, reused_items
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.records import End, Items
from mpirun_kit.units import brief, counted, printable, size_text, size_to_ask, span


@dataclass(slots=True)
class KindUse:
    """The time and memory of all tasks of one function or program."""

    name: str
    tasks: int = 0
    seconds: float = 0
    cpu_seconds: float = 0
    peak_memory: int = 0
    ran_out: bool = False  # so that its peak is less than it needs

    @property
    def suggested_memory(self) -> str:
        """What to reserve for each next time, as a round size. Nothing, where that is not known."""
        return size_to_ask(self.peak_memory) if self.peak_memory and not self.ran_out else ""


def by_kind(history: History) -> list[KindUse]:
    """What each kind of task used, the longest first. A reused task counts as it did in the run that did it."""
    kinds: dict[str, KindUse] = {}
    by_first_word: dict[str, KindUse] = {}  # of lines, which is quicker than working out the kind of each

    def named(name: str) -> KindUse:
        return kinds.get(name) or kinds.setdefault(name, KindUse(name))

    for row in history.rows.values():
        if not row.attempts:
            continue
        if not row.add.line or "=" in (word := row.add.key.partition(" ")[0]):
            use = named(row.kind)
        else:
            use = by_first_word.get(word) or by_first_word.setdefault(word, named(row.kind))
        ran = False
        for end in row.attempts:
            if end.node and end.start:
                ran = True
                use.seconds += end.end - end.start
                use.cpu_seconds += end.cpu
                if end.peak > use.peak_memory:
                    use.peak_memory = end.peak
                if end.cause:
                    use.ran_out |= end.cause == "out of memory" and end.state == "failed"
        use.tasks += row.items.done + row.items.failed - row.items.reused if row.items else ran
    return sorted((use for use in kinds.values() if use.tasks), key=lambda use: -use.seconds)


STATES = ("done", "failed", "skipped", "running", "pending")
_MAX_LISTED, _MAX_KINDS = 50, 10
_USED: dict[object, str] = {"file": "read", "absent": "looked for", "listing": "listed", "folder": "found"}
_LEFT: dict[object, str] = {"file": "made", "absent": "removed", "appended": "appended to"}


def counts(history: History) -> dict[str, int]:
    result = dict.fromkeys((*STATES, "cancelled", "reused"), 0)
    rows = history.rows.values()
    for state, count in collections.Counter([row.state for row in rows if row.items is None]).items():
        result[state] = count
    result["reused"] = sum([row.reused for row in rows])
    for row in history.maps:
        for name in ("done", "failed", "reused", "cancelled", "pending"):
            result[name] += getattr(row.items, name)
    if history.owner:
        for start in history.running:
            if history.rows[start.id].items is not None and result["pending"]:
                result["running"] += 1
                result["pending"] -= 1
    return result


def outcome(history: History) -> str:
    """How the run stands: running, finished, stopped, or died if it ended without a word."""
    return history.close.outcome if history.close else "running" if history.owner else "died"


def failures(history: History) -> Iterator[dict[str, Any]]:
    """Each task that has failed, and each such batch of a map's items."""
    for row in history.rows.values():
        if row.state == "failed" or row.items:
            place = {"file": row.add.file, "line": row.add.line} if row.add.line else {}
            for end in (end for end in row.attempts if end.state == "failed"):
                how = {"status": end.status, "host": end.node, "error": end.error, "tail": end.tail}
                yield {"task": row.name, **place, **how, "cause": end.cause or None}


def cut_off(history: History) -> tuple[int, float]:
    """How many attempts a stop or a lost node cut off, and the seconds for which they had run."""
    lengths = [end.end - end.start for end in history.ends if end.state == "interrupted" and end.start]
    return len(lengths), sum(lengths)


def summarise(history: History) -> dict[str, Any]:
    verdicts = [
        {"task": row.label, "state": row.state, "verdict": row.verdict} for row in history.rows.values() if row.verdict
    ]
    run = {"run": history.number, "outcome": outcome(history), "started": history.run.time if history.run else None}
    kinds = [
        {
            "kind": use.name,
            "tasks": use.tasks,
            "seconds": round(use.seconds, 3),
            "cpu_seconds": round(use.cpu_seconds, 3),
            "peak_memory": use.peak_memory or None,
            "suggested_memory": use.suggested_memory or None,
        }
        for use in by_kind(history)
    ]
    attempts, seconds = cut_off(history)
    run |= {"cut_off": attempts, "cut_off_seconds": round(seconds, 3)}
    return {**counts(history), **run, "failures": list(failures(history)), "verdicts": verdicts, "kinds": kinds}


def status(state: str | os.PathLike[str]) -> dict[str, Any]:
    """What ``mpirun-kit status --json`` prints: the counts done, failed, skipped, running and pending, and more."""
    return summarise(replay(os.fspath(state)))


def describe(history: History) -> str:
    summary = summarise(history)
    if history.run is None:
        return f"{history.folder}: no run is recorded yet."
    began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(history.run.time))
    stop = next((note.message for note in history.notes if note.kind == "stopped"), "stopped")
    states = {
        "running": f"is running, as {history.owner}",
        "died": "ended without closing its journal",
        "stopped": stop,
    }
    state = states.get(summary["outcome"], summary["outcome"])
    took = f" after {span(history.close.time - history.run.time)}" if history.close else ""
    lines = [f"Run {history.number} of {history.folder}, started {began} on {history.run.host}, {state}{took}."]
    lines.append(
        ", ".join(f"{summary[name]:,} {name}" for name in (*STATES, *["cancelled"] * bool(summary["cancelled"])))
    )
    lines[-1] += f" ({summary['reused']:,} done by earlier runs)" if summary["reused"] else ""
    if summary["cut_off"]:
        lines.append(
            f"cut off: {counted(summary['cut_off'], 'attempt')}, after {span(summary['cut_off_seconds'])} of work"
        )
    if history.owner:
        for start in history.running[:10]:
            label = brief(history.rows[start.id].label, 160)
            lines.append(f"running for {span(time.time() - start.time)} on {start.node}: {label}")
    lines += [
        f"{note.kind.replace('_', ' ')}: {note.message}"
        for note in history.notes
        if note.kind in ("node_lost", "relaunch", "warning")
    ]
    if history.forgotten:
        lines.append(f"forgotten since, for the next run to repeat: {counted(len(history.forgotten), 'task')}")
    lines += [_use(**kind) for kind in summary["kinds"][:_MAX_KINDS]]
    lines += [f"verdict on {brief(each['task'], 120)}: {each['verdict']}" for each in summary["verdicts"][:_MAX_LISTED]]
    for each in summary["failures"][:_MAX_LISTED]:
        where = f"{each['file']}:{each['line']}" if "line" in each else brief(each["task"], 160)
        host = on_host(each["error"], each["host"])
        command = f": {brief(each['task'], 160)}" if "line" in each else ""
        lines += [
            f"FAILED {where} {each['error']}{host}{command}",
            *(f"    | {line}" for line in each["tail"].splitlines()),
        ]
    if len(summary["failures"]) > _MAX_LISTED:
        lines.append(f"... and {len(summary['failures']) - _MAX_LISTED:,} more failures; --csv lists every task.")
    return "\n".join(lines)


def _use(
    kind: str, tasks: int, seconds: float, cpu_seconds: float, peak_memory: int | None, suggested_memory: str | None
) -> str:
    if not peak_memory:  # as of MPI jobs
        return f"{brief(kind, 40)}: {counted(tasks, 'task')} took {span(seconds)}"
    advice = f"ask for {suggested_memory}" if suggested_memory else "one ran out, so ask for more"
    times = f"{counted(tasks, 'task')} took {span(seconds)}, with {span(cpu_seconds)} of CPU"
    return f"{brief(kind, 40)}: {times}; peak memory {size_text(peak_memory)}, {advice}"


def on_host(error: str, host: str) -> str:
    """The words that name an error's host, unless that is an MPI job's and says where its culprit was."""
    return f" on {host}" if host and not error.startswith(records.CULPRIT) else ""


def stored_output(history: History, which: str) -> Iterator[bytes]:
    return output_of(history, _one_called(history, which))


def files_of(history: History, which: str) -> Iterator[str]:
    """A line for each file that a task used or left when it last ran, but for the misses of a search on PATH."""
    row, searched = _one_called(history, which), set(map(os.path.realpath, os.get_exec_path()))
    if row.last is None or (trace := row.last.trace) is None:
        return
    for numbers, verbs in ((trace.used, _USED), (trace.left, _LEFT)):
        for name, stamp in sorted(history.files[number] for number in numbers if number in history.files):
            form = "listing" if name.endswith("/") else stamp[0] if stamp else "absent"
            if stamp or os.path.dirname(name) not in searched:
                yield f"{verbs.get(form, verbs['file']):12}{printable(name)}"
    yield from (f"{'not seen':12}{program}" for program in trace.unobserved)


def _one_called(history: History, which: str) -> Row:
    """The one task with that line number, FILE:LINE or name."""
    rows = history.called(which)
    if len(rows) != 1:
        found = f"{len(rows)} tasks, such as {brief(rows[0].label, 80)!r}" if rows else "no task"
        raise InvalidValue(
            f"{which!r} names {found} in {history.folder}. Give a line number, FILE:LINE or a task's name."
        )
    return rows[0]


def output_of(history: History, row: Row, streams: Container[int] = (1, 2)) -> Iterator[bytes]:
    path = os.path.join(history.folder, records.OUTPUT)
    try:
        if row.output:
            with open(path, "rb") as file:
                for at, size, _ in (each for each in row.output if each[2] in streams):
                    yield (piece := os.pread(file.fileno(), size, at))
                    if len(piece) < size:
                        raise StateError(f"{path} has been cut short, so the rest of this output is gone.")
    except OSError as error:
        raise StateError(f"Cannot read the stored output in {path}: {error.strerror}.") from None


def outside(history: History, path: str) -> str:
    """``path``, unless writing it would destroy the state folder's own record or one of the run's command files."""
    own = (os.path.join(history.folder, name) for name in (records.JOURNAL, records.RESULTS, records.OUTPUT))
    if os.path.realpath(path) in map(os.path.realpath, own):
        raise InvalidValue(f"{path} is part of the state folder, and would be overwritten. Choose another name.")
    if os.path.realpath(path) in map(os.path.realpath, {row.add.file for row in history.rows.values()} - {""}):
        raise InvalidValue(f"{path} is a command file of this run, and would be overwritten. Choose another name.")
    return path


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
