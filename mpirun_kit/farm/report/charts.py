"""The report's two charts, as SVG. Past a few thousand attempts, bars give way to shading."""

import functools
import html
import itertools
import math
from collections.abc import Iterator

from mpirun_kit.farm.report.analysis import Bar, Slot, occupancy, slots_of
from mpirun_kit.farm.report.history import History
from mpirun_kit.units import brief, span

LEFT, WIDTH, TOP = 110, 1000, 34
MAX_LANES, MAX_BARS, MAX_MARKS, BINS = 192, 6000, 400, 200
_MARKS = {"failed": "\u2715", "retry": "\u21bb"}
_EVENTS = {"node_lost": "node lost", "relaunch": "relaunch", "stopped": "stopped"}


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
