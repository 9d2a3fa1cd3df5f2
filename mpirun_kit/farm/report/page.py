"""A run as one HTML page with no script and nothing to fetch. Every piece of users' text is escaped."""

import heapq
import html
import time
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from typing import NamedTuple

from mpirun_kit.farm.report import analysis, status
from mpirun_kit.farm.report.analysis import Bar
from mpirun_kit.farm.report.charts import Charts
from mpirun_kit.farm.report.history import History, Row
from mpirun_kit.farm.report.status import by_kind
from mpirun_kit.farm.wire.messages import WAIT
from mpirun_kit.units import brief, counted, size_text, span

_MAX_INCIDENTS, _MAX_ROWS = 150, 12
_NOTED = ("node_lost", "relaunch", "verdict", "stopped", "warning", "rerun")
_LEGEND = {"done": "done", "failed": "failed", "retry": "failed, then retried", "interrupted": "interrupted"}
_LEGEND |= {"running": "running", "critical": "critical path", "gone": "node lost"}


def _text(value: object, limit: int = 200) -> str:
    return html.escape(brief(str(value), limit))


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table of cells that are HTML already."""
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>" if body else "<p>None.</p>"


def page(history: History) -> str:
    steps = analysis.bars(history)
    bars, counts = [bar for bar in steps if bar.node], status.counts(history)
    began = history.run.time if history.run else time.time()
    ends = [bar.end for bar in bars[-1:]] + [note.time for note in history.notes[-1:]]
    ended = max([began, *ends, *([history.close.time] if history.close else [])])
    charts = Charts(history, bars, began, ended)
    path = list(analysis.critical_path(history, steps))[::-1]
    incidents = sorted(_incidents(history), key=lambda incident: incident.time)
    started = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(began))
    legend = "".join(f'<span><i class="{kind}"></i>{text}</span>' for kind, text in _LEGEND.items())
    shading = "<p>There are too many attempts to draw each: darker is busier.</p>" * charts.aggregated
    sections = [
        f"<h1>{_text(history.folder)} <small>run {history.number} of {history.runs}:",
        f"{_text(_outcome(history, counts['failed']))}</small></h1>",
        f"<p>Started {started}" + (f" by <code>{_text(history.run.command)}</code></p>" if history.run else "</p>"),
        _tiles(history, counts, bars, incidents, ended - began, sum(charts.sizes.values())),
        f"<h2>Timeline</h2><p class='legend'>{legend}</p>{shading}{charts.timeline({id(bar) for bar, _ in path})}",
        f"<h2>Use of the allocation</h2>{charts.use()}",
        f"<h2>Failures, retries, relaunches and verdicts</h2>{_incident_table(incidents, began)}",
        f"<h2>Why tasks ran or were reused</h2>{_reasons(history)}",
        f"<h2>Critical path</h2>{_path_table(history, path, began, ended)}",
        f"<h2>Time and memory by kind of task</h2>{_kinds(history)}",
        f"<h2>Slowest tasks</h2>{_slowest(history, bars, began)}",
    ]
    style = resources.files(__package__).joinpath("report.css").read_text()
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>Farm report: {_text(history.folder)}</title><style>{style}</style></head>\n"
        "<body>" + "\n".join(sections) + "</body></html>\n"
    )


def _outcome(history: History, failed: int) -> str:
    outcome = status.outcome(history)
    return f"failed in {counted(failed, 'task')}" if failed and outcome == "finished" else outcome


def _reasons(history: History) -> str:
    """A table of why tasks ran or were reused, with one row for each reason."""
    groups: dict[tuple[bool, str], list[Row]] = {}
    for row in history.rows.values():
        if (row.reused or row.attempts or row.why) and row.items is None and row.name != WAIT:
            groups.setdefault((row.reused, row.reason), []).append(row)
    rows = (
        (
            "reused" if is_reused else "ran",
            _text(reason, 400),
            " ".join(map(_name, own[:_MAX_ROWS])) + (f" and {len(own) - _MAX_ROWS:,} more" * (len(own) > _MAX_ROWS)),
        )
        for (is_reused, reason), own in sorted(groups.items(), key=lambda group: -len(group[1]))[:_MAX_INCIDENTS]
    )
    return _table(("What", "Why", "Tasks"), rows)


class Incident(NamedTuple):
    """A row of the report's table of failures and other events."""

    time: float
    kind: str
    task: Row | None
    message: str
    tail: str = ""


def _incidents(history: History) -> Iterator[Incident]:
    for end in history.ends:
        if end.error and end.state in ("failed", "retry"):
            message = end.error + status.on_host(end.error, end.node)
            yield Incident(end.end, end.state, history.rows[end.id], message, end.tail)
    for note in history.notes:
        if note.kind in _NOTED and note.verdict not in ("busy", "progressing"):
            yield Incident(note.time, note.kind, history.rows.get(note.id), *note.message.split("\n", 1))


def _name(row: Row | None) -> str:
    """The short name, with the whole one for a pointer that rests on it."""
    return "the farm" if row is None else f'<code title="{_text(row.label, 400)}">{_text(row.short_name, 100)}</code>'


def _tiles(
    history: History, counts: dict[str, int], bars: list[Bar], incidents: list[Incident], length: float, slots: int
) -> str:
    kinds = [incident.kind for incident in incidents]
    busy = sum((bar.end - bar.start) * len(analysis.slots_of(bar)) for bar in bars)
    lost, (cut_off, seconds) = kinds.count("node_lost"), status.cut_off(history)
    tiles = [
        ("", span(length), "wall time"),
        ("", f"{busy / (length * slots or 1):.0%}", f"of {counted(slots, 'slot')} in use"),
        ("", f"{counts['done']:,}", "done" + (f", {counts['reused']:,} of them earlier" if counts["reused"] else "")),
    ]
    others = [
        ("failed", counts["failed"], "failed"),
        ("retry", kinds.count("retry"), "retried"),
        ("node_lost", lost, "node lost" if lost == 1 else "nodes lost"),
        ("relaunch", kinds.count("relaunch"), "relaunched"),
        ("verdict", kinds.count("verdict"), "hang verdicts"),
        ("interrupted", cut_off, f"cut off, after {span(seconds)} of work"),
        *(("", counts[name], name) for name in ("skipped", "running", "pending", "cancelled")),
    ]
    tiles += [(kind, f"{count:,}", text) for kind, count, text in others if count]
    boxes = "".join(f"<div class={kind!r}><b>{figure}</b>{text}</div>" for kind, figure, text in tiles)
    return f"<div class='tiles'>{boxes}</div>"


def _incident_table(incidents: list[Incident], began: float) -> str:
    # The farm's own troubles are few and must not be crowded out by failed tasks.
    shown = sorted(incidents, key=lambda incident: incident.kind in ("failed", "retry"))[:_MAX_INCIDENTS]
    shown.sort(key=lambda incident: incident.time)
    rows = (
        (
            span(max(0, when - began)),
            f"<span class='tag {kind}'>{kind.replace('_', ' ')}</span>",
            _name(task),
            _text(message, 400) + (f"<pre>{html.escape(tail[-4000:])}</pre>" if tail else ""),
        )
        for when, kind, task, message, tail in shown
    )
    table, more = _table(("At", "What", "Task", "Detail"), rows), len(incidents) - len(shown)
    return f"{table}<p>And {more:,} more: see <code>status --csv</code>.</p>" if more else table


def _cells(history: History, bar: Bar, began: float) -> tuple[str, ...]:
    name = _name(history.rows[bar.id])
    return span(max(0, bar.start - began)), span(bar.end - bar.start), name, _text(bar.node), _text(bar.state)


def _path_table(history: History, path: list[tuple[Bar, str]], began: float, ended: float) -> str:
    if not path:
        return "<p>Nothing ran.</p>"
    starts = [began, *(bar.end for bar, _ in path)]
    steps = [(bar, why, max(0, bar.start - since)) for (bar, why), since in zip(path, starts, strict=False)]
    shown = sorted(
        heapq.nlargest(_MAX_ROWS, steps, key=lambda step: step[0].end - step[0].start + step[2]),
        key=lambda step: step[0].end,
    )
    running = sum(bar.end - bar.start for bar, _ in path)
    idle = sum(gap for _, _, gap in steps)
    lead = (
        f"<p>The chain of {counted(len(path), 'attempt')} that ended last, each of which waited for the one before. "
        f"Of the run's {span(ended - began)}, they ran for {span(running)}, with {span(idle)} between them."
        f"{f' The {len(shown)} longest steps:' * (len(shown) < len(path))}</p>"
    )
    rows = (
        (*_cells(history, bar, began), _text(why) + (f", then {span(gap)} more" if gap > 0.1 else ""))
        for bar, why, gap in shown
    )
    return lead + _table(("At", "Took", "Task", "Node", "Ended", "Waited for"), rows)


def _kinds(history: History) -> str:
    rows = (
        (
            f"<code>{_text(use.name, 60)}</code>",
            f"{use.tasks:,}",
            span(use.seconds),
            span(use.cpu_seconds) if use.peak_memory else "",
            size_text(use.peak_memory) if use.peak_memory else "",
            "more: one ran out" if use.ran_out else use.suggested_memory,
        )
        for use in by_kind(history)[: 2 * _MAX_ROWS]
    )
    return _table(("Kind", "Tasks", "Time", "CPU time", "Peak memory", "Ask for"), rows)


def _slowest(history: History, bars: list[Bar], began: float) -> str:
    slowest = heapq.nlargest(_MAX_ROWS, bars, key=lambda bar: bar.end - bar.start)
    return _table(("At", "Took", "Task", "Node", "Ended"), (_cells(history, bar, began) for bar in slowest))
