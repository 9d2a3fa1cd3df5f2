"""What the helpers of a running launch keep reporting: each node's load, each rank's use, and that they are there."""

import collections
import math
import threading
import time
from collections.abc import Iterator

from mpirun_kit.launch.helpers import Inquiry, NodeHelpers
from mpirun_kit.launch.stages import StageRun
from mpirun_kit.units import brief, counted, size_text, size_to_ask, span
from mpirun_kit.watch.meters import Reading
from mpirun_kit.watch.node_helper import BEAT, Answer, HelperRequest

_TIME_HEADROOM = 1.25
_SPINNING = "Ranks that wait in MPI spin, and so look busy."
_HEAD_START = 0.25  # seconds for the ranks' own launch, so that an old Slurm does not hold it back for the helpers'
_SECOND_HELPER = 10.0  # seconds at least for it to answer from a node that has fallen silent
_BEATS_MISSED = 4


def usage_lines(run: StageRun, seconds: float, is_complete: bool) -> Iterator[str]:
    """What each program of a launch used. One that did not end well gives no advice on time."""
    for program in dict.fromkeys(group.argv[0] for group in run.layout.groups):
        yield from _usage_of(program, run, seconds)
    if is_complete:
        yield f"Ask for a time of {math.ceil(seconds * _TIME_HEADROOM / 60)}m. {_SPINNING}"
    else:
        yield f"It did not finish, and may need more. {_SPINNING}"


def _usage_of(program: str, run: StageRun, seconds: float) -> Iterator[str]:
    layout, usage = run.layout, run.usage
    groups = [group for group in layout.groups if group.argv[0] == program]
    ranks = sum(group.ranks for group in groups)
    measured = [rank for g in groups for rank in range(g.first, g.first + g.ranks) if rank in usage]
    head = f"{brief(program, 100)}: {counted(ranks, 'rank')} for {span(seconds)}"
    if not measured:
        yield f"{head}. None was measured."
        return
    cpus = sum(layout.group_of(rank).cpus for rank in measured)
    cpu_seconds = sum(usage[rank][0] for rank in measured)
    part_of_them = f" Only {len(measured):,} were measured." if len(measured) < ranks else ""
    yield f"{head}, using {cpu_seconds / (cpus * seconds):.0%} of {counted(cpus, 'CPU')}.{part_of_them}"
    by_host: collections.Counter[str] = collections.Counter()
    for rank in measured:
        by_host[layout.host_of(rank).name] += usage[rank][1]
    [(fullest, total)] = by_host.most_common(1)
    largest = max(measured, key=lambda rank: usage[rank][1])
    peak, host = usage[largest][1], layout.host_of(largest).name
    yield (
        f"  Peak memory: {size_text(peak)} in the largest rank ({largest}, on {host}), and "
        f"{size_text(total)} on the fullest node ({fullest}). Ask for {size_to_ask(peak)} a rank."
    )


class NodeSamples:
    """The latest sample of each node of a launch, read as one gauge.

    A sample is stale when none has followed it for a while by this node's clock, so clocks need not agree.
    """

    def __init__(self, run: StageRun, helpers: NodeHelpers, request: HelperRequest, beats: bool) -> None:
        self._run, self._helpers, self._request = run, helpers, request
        self._in_use = len(run.layout.hosts)  # the first of the helpers' nodes
        self._latest: dict[int, tuple[float, Answer]] = {}
        self._heard: dict[int, float] = {}  # a sample or a beat
        self._stale = math.inf
        self._between_beats = _BEATS_MISSED * BEAT if beats else math.inf
        self._second: dict[int, Inquiry] = {}  # for each node that is silent while most answer
        self._stopped: set[int] = set()  # the nodes on which that finds the ranks stopped
        self._lock = threading.Lock()
        self.frozen = ""
        self._first = helpers.ask(request, self._hear, 0 if helpers.job.local else _HEAD_START)

    def _hear(self, node: int, answer: Answer) -> None:
        self._heard[node] = time.monotonic()
        if answer:
            self._latest[node] = time.monotonic(), answer
        for rank in answer.get("ranks", ()):
            self._run.note_usage(*rank)

    def _hear_second(self, node: int, answer: Answer) -> None:
        if answer.get("are_stopped"):
            self._stopped.add(node)
        elif answer or node not in self._stopped:
            self._stopped.discard(node)
            self._hear(node, answer)

    def pace(self, patience: float) -> float:
        self._stale = patience * 0.75
        return min(patience / 8, 5.0)

    def read(self, max_age: float) -> Reading:
        result = Reading()
        for node, host in enumerate(self._helpers.hosts[: self._in_use]):
            heard, answer = self._latest.get(node, (0.0, {}))
            if not answer or time.monotonic() - heard > self._stale:
                why = f": {self._first.problem}" if self._first.problem else ""
                result.blind = f"the report from {host.name} is {'stale' if answer else 'missing'}{why}"
                continue
            if answer["blind"]:
                result.blind = f"on {host.name} {answer['blind']}"
            if answer["utilisation"] >= result.utilisation:
                result.utilisation = answer["utilisation"]
                result.busiest = f"{answer['busiest']} on {host.name}"
        result.frozen = self.frozen = self.silent_host(or_stopped=True)
        return result

    def silent_host(self, or_stopped: bool) -> str:
        """A node that is silent while most answer. Its helper alone may have died, so a second is sent there first."""
        hosts, now = self._helpers.hosts, time.monotonic()
        limit = min(self._stale, self._between_beats)
        silent = {node for node in range(len(hosts)) if now - self._heard.get(node, -math.inf) > limit}
        if len(silent) * 2 > len(hosts) or now - self._first.began < limit:
            silent.clear()
        with self._lock:
            self._second = {node: inquiry for node, inquiry in self._second.items() if node in silent}
            if unasked := {node for node in silent if node < self._in_use} - self._second.keys():
                self._stopped -= unasked
                second = self._helpers.ask(self._request, self._hear_second, nodes=unasked)
                self._second |= dict.fromkeys(unasked, second)
            for node, inquiry in self._second.items():
                # Helpers may be slow to start at all, so one that has never answered is given longer.
                patience = max(_SECOND_HELPER, limit / 4) * (1 if node in self._heard else 3)
                if or_stopped if node in self._stopped else now - inquiry.began > patience:
                    return hosts[node].name
        return ""
