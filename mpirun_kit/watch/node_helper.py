"""The one helper that a launch may have on each node. It samples, inspects or signals the ranks, or screens the node.

It answers on its standard output, which every launcher brings back. So it needs neither a shared disk nor a connection.
"""

import base64
import contextlib
import errno
import hashlib
import json
import math
import os
import pickle
import re
import signal
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from mpirun_kit.process import cgroups, devices, proc_table, shared_disk, tree
from mpirun_kit.process.proc_table import Identity, Process
from mpirun_kit.units import brief, ending, span
from mpirun_kit.watch import stack_tools
from mpirun_kit.watch.meters import Meter, Sampler

_WITHIN = 10.0  # seconds for all checks
_TIMED_FOR = 1.0  # seconds at least, so that a stray load shows
_MEMORY = 8 << 20  # bytes that are copied for each CPU

REQUEST = "MPIRUN_KIT_HELPER"  # the variable that holds it
_PIECE = 900  # characters of an answer in one line, which a launcher then keeps whole
_LINE = re.compile(rb"mpirun-kit-helper (\d+) ([\w+/=]*)([,.])")
BEAT = 1.0  # seconds
_MOST_TOOLS = 32  # at a time
Answer = dict[str, Any]


def examine(
    _helper: object, gpu_variable: str, node_test: str, folders: Mapping[str, str], files: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Report the node's size, its sums and their time, and its faults by check. One that hangs holds no other up.

    Each of ``folders`` comes with a file that is in it, if it takes any.
    """
    yield {}  # it has begun
    deadline = time.monotonic() + _WITHIN
    found: dict[str, Any] = {}
    faults = {"calculation": f"it did not finish a calculation in {span(_WITHIN)}"}
    faults["disk"] = f"its disk did not answer in {span(_WITHIN)}"

    def check(name: str, action: Callable[[], object]) -> threading.Thread:
        thread = threading.Thread(target=lambda: (action(), faults.pop(name)), daemon=True)
        thread.start()
        return thread

    disk = check("disk", lambda: faults.update(_faults_of_files(folders, files)))
    check("calculation", lambda: found.update(_measure(gpu_variable))).join(_WITHIN)
    if node_test and (failure := _run_test(node_test, max(deadline - time.monotonic(), 1))):
        faults["node_test"] = f"the site's node_test {failure}"
    disk.join(deadline - time.monotonic())
    yield {**found, "faults": dict(faults)}


def _faults_of_files(folders: Mapping[str, str], files: Sequence[str]) -> dict[str, str]:
    faults = {}
    for folder, marker in folders.items():
        try:
            shared_disk.refresh(folder)
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
            if marker and not shared_disk.exists(marker):  # as on a mount point with nothing mounted
                raise OSError(errno.ESTALE, "it is not the one that the script sees")
            if marker:
                _write_in(folder)
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            faults["space" if is_full else "folder"] = f"it cannot use the folder {folder}: {error.strerror}"
    for path in files:
        try:
            shared_disk.refresh(path)
            with open(path, "rb", buffering=0) as file:
                file.read(1)
        except OSError as error:
            return {**faults, f"file {path}": f"it cannot read {path}: {error.strerror}"}
    return faults


def _write_in(folder: str) -> None:
    data = os.urandom(4096)
    with tempfile.NamedTemporaryFile(prefix=".mpirun_kit.", dir=folder) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
        if os.pread(file.fileno(), len(data), 0) != data:
            raise OSError(errno.EIO, "a file reads back wrong")


def _measure(gpu_variable: str) -> dict[str, Any]:
    """Calculate on each CPU in turn. Only this thread is moved."""
    cpus = os.sched_getaffinity(0)
    data, sums, count = bytes(range(256)) * (_MEMORY // 256), set(), 0
    began = time.monotonic()
    while time.monotonic() - began < _TIMED_FOR:
        for cpu in cpus:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, [cpu])
            sums.add(_calculate(data))
            count += 1
    seconds = (time.monotonic() - began) / count
    with contextlib.suppress(OSError):  # the kernel cuts this down to what the job has
        os.sched_setaffinity(0, range(max(os.sysconf("SC_NPROCESSORS_CONF"), *(cpu + 1 for cpu in cpus))))
    files = devices.openable(gpu_variable)
    gpus = len(devices.visible(gpu_variable, os.environ) or ()) if files is None else len(files)
    size = {"CPU": len(os.sched_getaffinity(0)), "GPU": gpus, "memory": cgroups.limit()}
    return {**size, "sums": sorted(sums), "seconds": seconds}


def _calculate(data: bytes) -> str:
    """Arithmetic that IEEE 754 fixes to the last bit, and in which any error grows, with a copy through memory."""
    value = 0.3
    for _ in range(20_000):
        value = math.sqrt(value * value) * 3.99 * (1 - value)
    return hashlib.sha256(f"{value.hex()} {bytearray(data) == data}".encode()).hexdigest()[:16]


def _run_test(text: str, timeout: float) -> str:
    """How the site's test failed, with the last line that it printed. Nothing, if it passed."""
    with tempfile.TemporaryFile() as output:
        if (status := tree.run_within(text, timeout, os.environ, stdout=output, stderr=output)) is None:
            return f"did not end in {span(timeout)}"
        output.seek(max(0, output.tell() - 1000))
        said = output.read().decode(errors="replace").strip().rpartition("\n")[2]
    return f"{ending(status)}{f': {brief(said, 120)}' if said else ''}" if status else ""


class LaunchMarks(NamedTuple):
    """What tells a launch's ranks from other processes. The screen has no launch, and gives only the first."""

    rank_variable: str
    token: str = ""
    folder: str = ""  # that its wrappers report to. Empty if it has none
    launcher: str = ""  # the name of its program, which may have that variable too
    counts: Sequence[int] = ()  # the ranks on each node


class LocalRank(NamedTuple):
    """One rank on this node, with its processes from the top down."""

    number: int
    family: list[Process]
    processes: list[Process]  # without its wrapper


def is_on_this_host(pid: int) -> bool:
    """Whether a process is this node's. Nodes that are containers may see one another's."""
    try:
        return os.readlink(f"/proc/{pid}/ns/uts") == os.readlink("/proc/self/ns/uts")
    except OSError:
        return True


class NodeHelper:
    """The helper on a launch's ``node``-th node. Each of its public methods is a request, and yields the answers."""

    def __init__(self, marks: LaunchMarks, node: int, is_unwanted: threading.Event) -> None:
        self._marks = marks
        self._planned = range(sum(marks.counts[:node]), sum(marks.counts[: node + 1]))
        self._is_unwanted = is_unwanted
        self._numbers: dict[Identity, int | None] = {}

    def _ranks(self) -> list[LocalRank]:
        """Find the launch's ranks. What each process is gets looked up once."""
        living = proc_table.living()
        ancestry = proc_table.Ancestry(living.values())
        known = self._numbers
        self._numbers = {
            each.identity: known[each.identity] if each.identity in known else self._number_of(each)
            for each in living.values()
        }
        marked = {pid: number for (pid, _, _), number in self._numbers.items() if number is not None}
        ranks = []
        for top, number in marked.items():
            if living[top].parent not in marked:
                family = [living[pid] for pid in ancestry.family([top])]
                ranks.append(LocalRank(number, family, family[1:] if self._marks.folder else family))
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

    def signal(self, number: int, reaches_children: bool = False) -> Iterator[Answer]:
        """Signal the ranks, and their children if the launcher's own signals do. Otherwise a wrapper passes it on."""
        for _, processes, _ in (ranks := self._ranks()):
            if number != signal.SIGKILL:
                group = [process for process in processes if process.group == processes[0].group]
                processes = group if reaches_children else processes[:1]
            for process in processes:
                process.send(number)
                if number == signal.SIGTERM and process.state == "stopped":
                    process.send(signal.SIGCONT)
        yield {"ranks": [rank.number for rank in ranks]}

    def clear(self) -> Iterator[Answer]:
        """Kill all that is left of a launch that has ended, and report how many processes have survived that."""
        yield {"left": tree.kill(self._marks.token, [rank.family[0].pid for rank in self._ranks()], is_on_this_host)}

    def samples(
        self, patience: float | None, samplers: Sequence[Sampler], per_rank: bool, beats: bool
    ) -> Iterator[Answer]:
        """Report again and again: the node's load if a watch has this ``patience``, and each rank's use.

        With ``beats`` it says each second between those that the node is there.
        """
        ranks: list[LocalRank] = []
        meter = Meter(self._marks.token, lambda: [rank.family[0].pid for rank in ranks], samplers, is_on_this_host)
        began = time.monotonic()
        due = began if per_rank or patience else math.inf
        while not self._is_unwanted.wait(min(due - time.monotonic(), BEAT if beats else math.inf)):
            if time.monotonic() < due:
                yield {}
                continue
            cost = -time.thread_time()
            ranks = self._ranks()
            answer: Answer = {}
            pause = min(max((time.monotonic() - began) / 20, 0.1), 5.0) if per_rank else 5.0
            if per_rank:
                answer["ranks"] = [(rank.number, *_use_of(rank)) for rank in ranks]
            pause = max(pause, 100 * (cost + time.thread_time()))
            if patience is not None:
                answer |= vars(meter.read(0))
                states = {process.state for rank in ranks for process in rank.processes}
                answer["are_stopped"] = bool(states) and states <= {"stopped", "disk-sleep"}
                pause = min(pause, meter.pace(patience))
            due = time.monotonic() + pause
            yield answer

    def stacks(self, within: float) -> Iterator[Answer]:
        """Take the ranks' stacks, and merge equal ones here so that the caller's work grows with the nodes."""
        ranks = {rank.number: _main_process(rank) for rank in self._ranks() if rank.processes}
        deadline = time.monotonic() + within
        groups: dict[tuple[stack_tools.Frame, ...], list[int]] = {}
        states = []
        why = ""
        with ThreadPoolExecutor(min(_MOST_TOOLS, 2 * len(os.sched_getaffinity(0)))) as pool:
            places = pool.map(lambda process: _place(process.pid, deadline), ranks.values())
            for (number, process), found in zip(ranks.items(), places, strict=True):
                if isinstance(found, str):
                    why = why or found
                    states.append((number, tree.describe([process])))
                else:
                    groups.setdefault(found, []).append(number)
        others = [] if ranks else [each for each in tree.members(self._marks.token) if is_on_this_host(each.pid)]
        merged = [(numbers, [frame[:2] for frame in frames]) for frames, numbers in groups.items()]
        yield {"groups": merged, "states": states, "why": why, "processes": tree.describe(others)}


HelperRequest = Callable[[NodeHelper], Iterator[Answer]]  # it is pickled, so it is a function or a partial one


def _use_of(rank: LocalRank) -> tuple[float, int]:
    """Its seconds of CPU so far, and its peak memory."""
    pids = [process.pid for process in rank.processes]
    ticks = sum(process.own_ticks + process.reaped_ticks for process in rank.processes)
    peaks = [proc_table.memory(pid, "status", b"VmHWM") for pid in pids]
    return ticks / proc_table.TICKS_A_SECOND, max([proc_table.memory_of_all(pids) if len(pids) > 1 else 0, *peaks])


def _place(pid: int, deadline: float) -> tuple[stack_tools.Frame, ...] | str:
    """A process's stack, or why it has none."""
    python = stack_tools.python_stack(pid, deadline)
    try:
        return stack_tools.fold(stack_tools.native_stack(pid, deadline), python)
    except stack_tools.NoStack as reason:
        return stack_tools.fold([], python) or str(reason)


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
        for answer in request(NodeHelper(marks, node, threading.Event())):
            _write(node, answer)
