"""The one helper that a launch may have on each node: it finds the ranks, and samples, inspects or signals them.

It answers on its standard output, which every launcher brings back. So it needs neither a shared disk nor a connection.
"""

import base64
import contextlib
import json
import math
import os
import pickle
import re
import signal
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from mpirun_kit.process import proc_table, tree
from mpirun_kit.process.proc_table import Process
from mpirun_kit.watch import stack_tools
from mpirun_kit.watch.meters import Meter
from mpirun_kit.watch.node_screen import Screen, examine
from mpirun_kit.watch.sampler import Sampler

REQUEST = "MPIRUN_KIT_HELPER"  # the variable that holds it
_PIECE = 900  # characters of an answer in one line, which a launcher then keeps whole
_LINE = re.compile(rb"mpirun-kit-helper (\d+) ([\w+/=]*)([,.])")
BEAT = 1.0  # seconds
_MOST_TOOLS = 32  # at a time


class LaunchMarks(NamedTuple):
    """What tells a launch's ranks from other processes. The screen has no launch, and gives only the first."""

    rank_variable: str
    token: str = ""
    folder: str = ""  # that its wrappers report to. Empty if it has none
    launcher: str = ""  # the name of its program, which may have that variable too
    counts: Sequence[tuple[int, int]] = ()  # runs of nodes in order: the ranks on each, and how many nodes

    def planned_for(self, node: int) -> range:
        first = 0
        for ranks, nodes in self.counts:
            if node < nodes:
                return range(first + node * ranks, first + (node + 1) * ranks)
            first += ranks * nodes
            node -= nodes
        return range(0)


class LocalRank(NamedTuple):
    """One rank on this node. ``processes`` are its own, from the top down, and without its wrapper."""

    number: int
    processes: list[Process]
    wrapper: Process | None


def is_on_this_host(pid: int) -> bool:
    """Whether a process is this node's. Nodes that are containers may see one another's."""
    try:
        return os.readlink(f"/proc/{pid}/ns/uts") == os.readlink("/proc/self/ns/uts")
    except OSError:
        return True


class RankFinder:
    """Finds a launch's ranks on its ``node``-th node. What each process is gets looked up once."""

    def __init__(self, marks: LaunchMarks, node: int) -> None:
        self._marks = marks
        self._planned = marks.planned_for(node)
        self._numbers: dict[tuple[int, int, bytes], int | None] = {}

    def find(self) -> list[LocalRank]:
        living = proc_table.living()
        ancestry = proc_table.Ancestry(living.values())
        known, self._numbers = self._numbers, {}
        marked: dict[int, tuple[Process, int]] = {}
        for process in living.values():
            identity = process.pid, process.birth, process.name
            number = self._numbers[identity] = known[identity] if identity in known else self._number_of(process)
            if number is not None:
                marked[process.pid] = process, number
        ranks = []
        for process, number in marked.values():
            if process.parent not in marked:
                family = [living[pid] for pid in ancestry.family([process.pid])]
                ranks.append(
                    LocalRank(number, family[1:], process) if self._marks.folder else LocalRank(number, family, None)
                )
        if len(ranks) > len(self._planned):  # several nodes of the plan are this one machine
            ranks = [rank for rank in ranks if rank.number in self._planned]
        return sorted(ranks, key=lambda rank: rank.number)

    def _number_of(self, process: Process) -> int | None:
        marks = self._marks
        if marks.folder:
            words = proc_table.words(process.pid)
            is_ours = len(words) > 3 and words[3].endswith(f",reports={marks.folder}")
        else:
            is_launcher = process.name == os.fsencode(marks.launcher)[:15]
            is_ours = not is_launcher and marks.token in proc_table.variable(process.pid, tree.MARK)
        if not is_ours or not is_on_this_host(process.pid):
            return None
        number = proc_table.variable(process.pid, marks.rank_variable)
        return int(number) if number.isdigit() else None


Answer = dict[str, Any]


class Sample(NamedTuple):
    """Report again and again. ``patience`` is a watch's, if there is one. ``per_rank`` adds each rank's use."""

    patience: float | None
    samplers: Sequence[Sampler]
    per_rank: bool
    beats: bool = False  # between reports, say each second that the node is there


class Stacks(NamedTuple):
    """Report where the ranks are, within so many seconds."""

    within: float


class Signal(NamedTuple):
    """Signal the ranks, for a launcher that does not pass a signal on."""

    number: int
    reaches_children: bool  # as the launcher's own signals do. Otherwise a wrapper passes it on


class Clear(NamedTuple):
    """Kill all that is left of a launch that has ended, and report how many processes have survived that."""


HelperRequest = Sample | Stacks | Signal | Clear | Screen


def serve(
    marks: LaunchMarks, request: HelperRequest, node: int, tell: Callable[[Answer], object], end: threading.Event
) -> None:
    finder = RankFinder(marks, node)
    if isinstance(request, Sample):
        for answer in _samples(marks, request, finder, end):
            tell(answer)
    elif isinstance(request, Stacks):
        tell(_stacks(marks, finder.find(), time.monotonic() + request.within))
    elif isinstance(request, Clear):
        tell({"left": _clear(marks, finder)})
    elif isinstance(request, Screen):
        tell({})
        tell(examine(request))
    else:
        for rank in (ranks := finder.find()):
            _signal(rank, request)
        tell({"ranks": [rank.number for rank in ranks]})


def _clear(marks: LaunchMarks, finder: RankFinder) -> int:
    for _ in range(5):
        roots = [(rank.wrapper or rank.processes[0]).pid for rank in finder.find()]
        left = [process for process in tree.members(marks.token, roots) if is_on_this_host(process.pid)]
        for process in left:
            process.send(signal.SIGKILL)
        tree.wait(left, 0.5)
        if not left:
            break
    return len(left)


def _signal(rank: LocalRank, request: Signal) -> None:
    processes = [rank.wrapper, *rank.processes] if rank.wrapper else rank.processes
    if request.number != signal.SIGKILL:
        group = [process for process in processes if process.group == processes[0].group]
        processes = group if request.reaches_children else processes[:1]
    for process in processes:
        process.send(request.number)
        if request.number == signal.SIGTERM and process.state == "stopped":
            process.send(signal.SIGCONT)


def _samples(marks: LaunchMarks, request: Sample, finder: RankFinder, end: threading.Event) -> Iterator[Answer]:
    ranks: list[LocalRank] = []
    meter = Meter(
        marks.token,
        lambda: [each.pid for rank in ranks for each in rank.processes[:1]],
        request.samplers,
        is_on_this_host,
    )
    began = time.monotonic()
    due = began if request.per_rank or request.patience else math.inf
    while not end.wait(min(due - time.monotonic(), BEAT if request.beats else math.inf)):
        if time.monotonic() < due:
            yield {}
            continue
        cost = -time.thread_time()
        ranks = finder.find()
        answer: Answer = {}
        pause = min(max((time.monotonic() - began) / 20, 0.1), 5.0) if request.per_rank else 5.0
        if request.per_rank:
            answer["ranks"] = [(rank.number, *_use_of(rank)) for rank in ranks]
        pause = max(pause, 100 * (cost + time.thread_time()))
        if request.patience is not None:
            reading = meter.read(0)
            answer |= {"utilisation": reading.utilisation, "busiest": reading.busiest, "blind": reading.blind}
            states = {process.state for rank in ranks for process in rank.processes}
            answer["are_stopped"] = bool(states) and states <= {"stopped", "disk-sleep"}
            pause = min(pause, meter.pace(request.patience))
        due = time.monotonic() + pause
        yield answer


def _use_of(rank: LocalRank) -> tuple[float, int]:
    """Its seconds of CPU so far, and its peak memory."""
    pids = [process.pid for process in rank.processes]
    ticks = sum(process.own_ticks + process.reaped_ticks for process in rank.processes)
    peaks = [proc_table.memory(pid, "status", b"VmHWM") for pid in pids]
    return ticks / proc_table.TICKS_A_SECOND, max([proc_table.memory_of_all(pids) if len(pids) > 1 else 0, *peaks])


def _stacks(marks: LaunchMarks, ranks: list[LocalRank], deadline: float) -> Answer:
    """Take the ranks' stacks, and merge equal ones here so that the caller's work grows with the nodes."""

    def place(rank: LocalRank) -> tuple[stack_tools.Frame, ...] | str:
        pid = _main_process(rank).pid
        python = stack_tools.python_stack(pid, deadline)
        try:
            return stack_tools.fold(stack_tools.native_stack(pid, deadline), python)
        except stack_tools.NoStack as reason:
            return stack_tools.fold([], python) or str(reason)

    ranks = [rank for rank in ranks if rank.processes]
    groups: dict[tuple[stack_tools.Frame, ...], list[int]] = {}
    states = []
    why = ""
    with ThreadPoolExecutor(min(_MOST_TOOLS, 2 * len(os.sched_getaffinity(0)))) as pool:
        for rank, found in zip(ranks, pool.map(place, ranks), strict=True):
            if isinstance(found, str):
                why = why or found
                states.append((rank.number, tree.describe([_main_process(rank)])))
            else:
                groups.setdefault(found, []).append(rank.number)
    others = [] if ranks else [each for each in tree.members(marks.token) if is_on_this_host(each.pid)]
    merged = [(numbers, [frame[:2] for frame in frames]) for frames, numbers in groups.items()]
    return {"groups": merged, "states": states, "why": why, "processes": tree.describe(others)}


def _main_process(rank: LocalRank) -> proc_table.Process:
    """A rank's process that uses MPI, as behind a script or a container, or else the last that was started."""
    if len(rank.processes) > 1:
        for process in rank.processes:
            if b"/libmpi" in proc_table.read(process.pid, "maps"):
                return process
    return rank.processes[-1]


def packed(marks: LaunchMarks, request: HelperRequest, nodes: Sequence[int]) -> str:
    return base64.b64encode(zlib.compress(pickle.dumps((marks, request, nodes)))).decode()


def _write(node: int, answer: Answer) -> None:
    text = base64.b64encode(zlib.compress(json.dumps(answer).encode()))
    for start in range(0, len(text), _PIECE):
        sign = b"," if start + _PIECE < len(text) else b"."
        os.write(1, b"mpirun-kit-helper %d %b%b\n" % (node, text[start : start + _PIECE], sign))


class AnswerReader:
    """Finds the helpers' answers in their launcher's output. One that was garbled on its way is left out."""

    def __init__(self, hear: Callable[[int, Answer], object]) -> None:
        self._hear = hear
        self._unfinished = b""
        self._pieces: dict[int, list[bytes]] = {}

    def add(self, data: bytes) -> None:
        lines, _, self._unfinished = (self._unfinished + data).rpartition(b"\n")
        for node, piece, sign in _LINE.findall(lines):
            self._pieces.setdefault(int(node), []).append(piece)
            if sign == b".":
                try:
                    answer = json.loads(zlib.decompress(base64.b64decode(b"".join(self._pieces.pop(int(node))))))
                except (ValueError, zlib.error):
                    continue
                self._hear(int(node), answer)


def main() -> None:
    """Serve the request in the environment. The argument names the variable that holds this helper's rank."""
    marks, request, nodes = pickle.loads(zlib.decompress(base64.b64decode(os.environ.pop(REQUEST))))
    node = nodes[int(os.environ[sys.argv[1]])]
    with contextlib.suppress(BrokenPipeError):
        serve(marks, request, node, lambda answer: _write(node, answer), threading.Event())
