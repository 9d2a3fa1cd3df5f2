"""A run as one HTML page, with its charts and critical path. It has no script, and users' text is escaped."""

import bisect
import functools
import heapq
import html
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from operator import attrgetter
from typing import NamedTuple

from mpirun_kit.farm.report import status
from mpirun_kit.farm.report.history import History, Row
from mpirun_kit.farm.report.status import by_kind
from mpirun_kit.farm.state.records import End
from mpirun_kit.farm.wire.messages import WAIT
from mpirun_kit.units import brief, counted, size_text, span

Slot = tuple[str, int]
Bar = End  # one attempt, or one batch of a map's items. A wait for a file has no node
END = attrgetter("end")

LEFT, WIDTH, TOP = 110, 1000, 34
MAX_LANES, MAX_BARS, MAX_MARKS, BINS = 192, 6000, 400, 200
_MARKS = {"failed": "\u2715", "retry": "\u21bb"}
_EVENTS = {"node_lost": "node lost", "relaunch": "relaunch", "stopped": "stopped"}

_MAX_INCIDENTS, _MAX_ROWS = 150, 12
_NOTED = ("node_lost", "relaunch", "verdict", "stopped", "warning", "rerun")
_LEGEND = {"done": "done", "failed": "failed", "retry": "failed, then retried", "interrupted": "interrupted"}


def slots_of(bar: Bar) -> tuple[Slot, ...]:
    if bar.places:
        return tuple((node, slot) for node, own in bar.places.items() for slot in own)
    return ((bar.node, bar.slot),) if bar.node else ()


def bars_of(history: History) -> list[Bar]:
    """This run's attempts and waits, in the order that they ended."""
    result = [end for end in history.ends if end.start]
    for bar in result:
        if bar.end < bar.start:  # a node's clock may differ
            bar.end = bar.start
    result.sort(key=END)
    last = max((*map(END, result[-1:]), *(start.time for start in history.running)), default=0)
    state, until = ("running", max(time.time(), last)) if history.owner else ("interrupted", last)
    return result + [
        Bar(each.id, state, until, each.time, each.node, each.slot, each.places) for each in history.running
    ]


def occupancy(bars: Iterable[Bar], began: float, length: float, bins: int) -> list[float]:
    """How many of the bars run, on average, in each of so many equal parts of the time. Each bar costs the same."""
    partial = [0.0] * (bins + 1)
    steps = [0] * (bins + 1)
    scale = bins / length
    for bar in bars:
        start = (bar.start - began) * scale
        end = (bar.end - began) * scale
        if start < 0 or end > bins:  # a node's clock may differ
            start = min(max(start, 0), bins)
            end = min(max(end, 0), bins)
        first = int(start)
        last = int(end)
        partial[first] -= start - first
        partial[last] += end - last
        steps[first] += 1
        steps[last] -= 1
    return [part + whole for part, whole in zip(partial[:bins], itertools.accumulate(steps), strict=False)]


def critical_path(history: History, ordered: list[Bar]) -> Iterator[tuple[Bar, str]]:
    """From the last attempt backwards, each with what it had waited for: whichever of those things ended last."""
    graph = _Precedence(history, ordered)
    index = len(ordered) - 1
    while index >= 0:
        bar = ordered[index]
        limit = min(index, bisect.bisect_right(ordered, bar.start + 0.05, key=END))
        before, why = graph.last_needed(bar, index), "a task that it needs"
        if before >= 0 and not ordered[before].node:
            why = f"a file: {history.rows[ordered[before].id].short_name}"
        on_slots, row = set(slots_of(bar)), history.rows[bar.id]
        nodes = {node for node, _ in on_slots}
        retried = len(row.attempts) > 1 and row.items is None
        for earlier in range(limit - 1, before, -1) if on_slots else ():
            other = ordered[earlier]
            if retried and other.id == bar.id:
                before, why = earlier, "its own earlier attempt"
            elif bar.waited == "memory" and any(node in nodes for node, _ in slots_of(other)):
                before, why = earlier, "free memory"
            elif (other.places or other.node in nodes) and not on_slots.isdisjoint(slots_of(other)):
                before, why = earlier, "a free slot"
            else:
                continue
            break
        index = before
        yield bar, why if index >= 0 else "the start of the run" if bar.node else "a file"


class _Precedence:
    """Finds attempts by their positions among all, in the order that they ended."""

    def __init__(self, history: History, ordered: list[Bar]) -> None:
        self._rows, self._ordered = history.rows, ordered

    @functools.cached_property
    def _own(self) -> dict[int, int]:
        """Each task's last attempt."""
        return {bar.id: index for index, bar in enumerate(self._ordered)}

    @functools.cached_property
    def _below(self) -> dict[int, list[int]]:
        below: dict[int, list[int]] = {}
        for number, row in self._rows.items():
            if row.add.parent:
                below.setdefault(row.add.parent, []).append(number)
        return below

    @functools.cached_property
    def _settled(self) -> dict[int, int]:
        """The last attempt of each task or of its descendants. For a barrier, that of the lines before it."""
        settled = dict(self._own)
        for number in sorted(self._below, reverse=True):
            settled[number] = max(settled.get(each, -1) for each in (number, *self._below[number]))
        for number, row in self._rows.items():
            if row.add.after and number not in settled:
                settled[number] = max(settled.get(each, -1) for each in row.add.after)
        return settled

    def last_needed(self, bar: Bar, index: int) -> int:
        add = self._rows[bar.id].add
        if not add.after and not add.parent:
            return -1
        siblings = self._below.get(add.parent, ()) if add.follows else ()
        needed = [*add.after, *(number for number in siblings if not self._rows[number].add.follows)]
        found = [*(self._settled.get(number, -1) for number in needed), self._own.get(add.parent, -1)]
        return max((each for each in found if each < index), default=-1)


class Charts:
    """Draws the charts of one run."""

    def __init__(self, history: History, bars: list[Bar], began: float, ended: float) -> None:
        self._history = history
        self._bars = bars
        self._began = began
        self._length = max(ended - began, 0.001)
        self.sizes: dict[str, int] = {}
        for nodes in history.nodes:
            self.sizes.update(nodes.slots)
        self._lost: dict[str, float] = {}
        last_up = {name: nodes.time for nodes in history.nodes for name in nodes.slots}
        for note in history.notes:
            if note.kind == "node_lost" and note.time >= last_up.get(note.host, 0):  # and it did not come back
                self._lost.setdefault(note.host, note.time)
        names = list(self.sizes)
        self._by_slot = sum(self.sizes.values()) <= MAX_LANES
        step = 1 if self._by_slot else -(-len(names) // MAX_LANES)
        self._groups = [names[start : start + step] for start in range(0, len(names), step)]
        self._first: dict[str, int] = {}
        self._lanes = 0
        for group in self._groups:
            self._first.update(dict.fromkeys(group, self._lanes))
            self._lanes += self.sizes[group[0]] if self._by_slot else 1
        self._height = max(4, min(22, 480 // max(self._lanes, 1)))
        self.aggregated = (
            not self._by_slot or len(bars) > MAX_BARS or sum(len(slots_of(bar)) for bar in bars) > MAX_BARS
        )

    def _share(self, when: float) -> float:
        return min(max((when - self._began) / self._length, 0.0), 1.0)

    def _x(self, when: float) -> float:
        return round(LEFT + WIDTH * self._share(when), 1)

    def _lane(self, slot: Slot) -> int:
        return self._first.get(slot[0], 0) + (slot[1] if self._by_slot else 0)

    def _y(self, lane: int) -> int:
        return TOP + lane * self._height

    def _svg(self, label: str, bottom: int, parts: list[str]) -> str:
        raw = self._length / 8
        round_numbers = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600)
        step = next((each for each in round_numbers if each >= raw), math.ceil(raw / 3600) * 3600)
        axis = []
        for tick in range(int(self._length / step) + 1):
            x = self._x(self._began + tick * step)
            text = span(tick * step) if tick else "0"
            axis.append(f'<path class="grid" d="M{x} {TOP}V{bottom + 4}"/>')
            axis.append(f'<text x="{x}" y="{bottom + 17}" text-anchor="middle">{text}</text>')
        box = f"0 0 {LEFT + WIDTH + 40} {bottom + 24}"
        return f'<svg viewBox="{box}" role="img" aria-label="{label}">{"".join(axis + parts)}</svg>'

    def timeline(self, critical: set[int]) -> str:
        """Draw the attempts on their slots. ``critical`` has the ``id()`` of each bar on the critical path."""
        bottom = self._y(self._lanes)
        parts = [*self._nodes(), *(self._shading() if self.aggregated else self._each_bar(critical))]
        marked = [bar for bar in self._bars if bar.state in _MARKS]
        for bar in marked[:: -(-len(marked) // MAX_MARKS) or 1]:
            x = self._x(bar.end)
            y = self._y(self._lane((bar.node, bar.slot))) + self._height / 2
            parts.append(
                f'<g class="mark {bar.state}">{self._title(bar)}<circle cx="{x}" cy="{y}" r="8"/>'
                f'<text x="{x}" y="{y + 4}">{_MARKS[bar.state]}</text></g>'
            )
        events = [note for note in self._history.notes if note.kind in _EVENTS][:MAX_MARKS]
        free = [0.0, 0.0]  # where each of the two rows of labels has room
        for note in events:
            x, row = self._x(note.time), note.kind != "node_lost"
            text = f"{note.host} lost" if not row else _EVENTS[note.kind]
            title = f"<title>{html.escape(brief(note.message))}</title>"
            label = (
                f'<text x="{x - 4}" y="{12 + 14 * row}">{html.escape(text[:40])}</text>'
                if x - 7 * len(text) > free[row]
                else ""
            )
            free[row] = x if label else free[row]
            parts.append(f'<g class="event {note.kind}">{title}<path d="M{x} {2 + 14 * row}V{bottom}"/>{label}</g>')
        return self._svg("Tasks by node and slot over time", bottom, parts)

    def _nodes(self) -> Iterator[str]:
        labelled = -100
        for group in self._groups:
            top = self._y(self._first[group[0]])
            lanes = self.sizes[group[0]] if self._by_slot else 1
            if top - labelled >= 12:
                labelled, name = top, html.escape(brief(group[0].partition(".")[0], 15))
                yield f'<path class="grid" d="M0 {top}H{LEFT + WIDTH}"/><text x="2" y="{top + 11}">{name}</text>'
            if all(name in self._lost for name in group):
                x = self._x(self._lost[group[0]])
                yield f'<path class="gone" d="M{x} {top}H{LEFT + WIDTH}v{lanes * self._height}H{x}z"/>'

    def _title(self, bar: Bar) -> str:
        name = brief(self._history.rows[bar.id].short_name, 80)
        text = f"{name}: {bar.state}, {span(bar.end - bar.start)} on {bar.node[:40]}"
        return f"<title>{html.escape(text)}</title>"

    def _each_bar(self, critical: set[int]) -> Iterator[str]:
        for bar in self._bars:
            x = self._x(bar.start)
            width = max(self._x(bar.end) - x - 0.6, 0.6)
            kind = bar.state + (" critical" if id(bar) in critical else "")
            size = f'width="{width:.1f}" height="{self._height - 1}"'
            boxes = "".join(f'<rect x="{x}" y="{self._y(self._lane(slot))}" {size}/>' for slot in slots_of(bar))
            yield f'<g class="bar {html.escape(kind)}">{self._title(bar)}{boxes}</g>'

    @functools.cached_property
    def _busy(self) -> list[list[float]]:
        """For each lane, how many of its slots are in use at each point of the chart's width."""
        lanes: list[list[Bar]] = [[] for _ in range(self._lanes or 1)]
        of_node = {name: lanes[first] for name, first in self._first.items()}
        for bar in self._bars:
            for slot in slots_of(bar):
                if self._by_slot:
                    lanes[min(self._lane(slot), len(lanes) - 1)].append(bar)
                else:
                    of_node.get(slot[0], lanes[0]).append(bar)
        return [occupancy(bars, self._began, self._length, WIDTH) for bars in lanes]

    def _shading(self) -> Iterator[str]:
        step = WIDTH // BINS
        for lane, busy in enumerate(self._busy[: self._lanes]):
            size = 1 if self._by_slot else sum(self.sizes[name] for name in self._groups[lane])
            shares = (sum(busy[start : start + step]) / step / size for start in range(0, WIDTH, step))
            levels = [min(8, math.ceil(8 * share - 0.01)) for share in shares]
            at = 0
            for level, run in itertools.groupby(levels):
                count = len(list(run))
                if level > 0:
                    box = f"M{LEFT + at * WIDTH // BINS} {self._y(lane)}h{count * WIDTH // BINS}v{self._height}"
                    yield f'<path class="shade" opacity="{level / 8}" d="{box}h-{count * WIDTH // BINS}z"/>'
                at += count

    def use(self) -> str:
        total = max(sum(self.sizes.values()), 1)
        bottom = TOP + 110
        heights = (bottom - 110 * min(sum(lanes) / total, 1) for lanes in zip(*self._busy, strict=True))
        outline = "".join(f"V{y:.1f}h1" for y in heights)
        parts = [f'<path class="shade" opacity=".75" d="M{LEFT} {bottom}{outline}V{bottom}z"/>']
        for y, text in ((TOP, f"{total:,} slots"), (bottom, "0")):
            parts.append(f'<path class="grid" d="M{LEFT} {y}h{WIDTH}"/>')
            parts.append(f'<text x="{LEFT - 6}" y="{y + 4}" text-anchor="end">{text}</text>')
        return self._svg("Slots in use over time", bottom, parts)


_LEGEND |= {"running": "running", "critical": "critical path", "gone": "node lost"}


def _text(value: object, limit: int = 200) -> str:
    return html.escape(brief(str(value), limit))


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table of cells that are HTML already."""
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>" if body else "<p>None.</p>"


def page(history: History) -> str:
    steps = bars_of(history)
    bars, counts = [bar for bar in steps if bar.node], status.counts(history)
    began = history.run.time if history.run else time.time()
    ends = [bar.end for bar in bars[-1:]] + [note.time for note in history.notes[-1:]]
    ended = max([began, *ends, *([history.close.time] if history.close else [])])
    charts = Charts(history, bars, began, ended)
    path = list(critical_path(history, steps))[::-1]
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
    busy = sum((bar.end - bar.start) * len(slots_of(bar)) for bar in bars)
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
