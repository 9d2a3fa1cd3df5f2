"""Measures how much of the CPUs, GPUs and other devices a tree of processes uses."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from mpirun_kit.process import proc_table, tree
from mpirun_kit.watch.sampler import Sampler

_SLEEPS = re.compile(rb"\nvoluntary_ctxt_switches:\s*(\d+)")


@dataclass(eq=False, repr=False)
class Reading:
    """One sample. ``blind`` says what could not be read, and ``frozen`` is a node that alone has fallen silent."""

    utilisation: float = 0.0
    busiest: str = "CPU"
    blind: str = ""
    frozen: str = ""


@dataclass(eq=False, repr=False)
class _AllProcesses:
    """Every process of the machine."""

    time: float = 0.0
    cost: float = 0.0
    ticks: dict[int, int] = field(default_factory=dict)
    runnable: set[int] = field(default_factory=set)  # on a CPU, or waiting for one
    ancestry: proc_table.Ancestry = field(default_factory=lambda: proc_table.Ancestry(()))
    marks: dict[tuple[int, int, bytes], list[str]] = field(default_factory=dict)
    marked: dict[str, list[int]] = field(default_factory=dict)


_table = _AllProcesses()
_lock = threading.Lock()


def _processes(max_age: float) -> _AllProcesses:
    """The table, shared by all the watches of this process."""
    global _table
    with _lock:
        if time.monotonic() - _table.time < max_age:
            return _table
        table = _AllProcesses(time.monotonic())
        began = time.thread_time()
        processes = list(proc_table.processes())
        table.ancestry = proc_table.Ancestry(processes)
        for process in processes:
            pid = process.pid
            table.ticks[pid] = process.own_ticks + process.reaped_ticks
            if process.state == "running":
                table.runnable.add(pid)
            identity = pid, process.birth, process.name  # the name changes on exec, and the environment with it
            marks = _table.marks.get(identity)
            table.marks[identity] = proc_table.variable(pid, tree.MARK).split() if marks is None else marks
            for token in table.marks[identity]:
                table.marked.setdefault(token, []).append(pid)
        table.cost = time.thread_time() - began
        _table = table
        return table


def _sleeps(pids: Iterable[int]) -> set[tuple[int, bytes]]:
    """Each process, with how often it has given up its CPU of its own accord."""
    found = ((pid, _SLEEPS.search(proc_table.read(pid, "status"))) for pid in pids)
    return {(pid, count[1]) for pid, count in found if count}


class Meter:
    """Samples the processes that carry ``token``, are among ``roots()``, or descend from one that is.

    One that carries the token counts only if it ``is_here``.
    """

    def __init__(
        self,
        token: str,
        roots: Callable[[], Iterable[int]],
        samplers: Sequence[Sampler],
        is_here: Callable[[int], bool] = bool,
    ) -> None:
        self._is_here = is_here
        self._token, self._roots, self._samplers = token, roots, samplers
        self._last: tuple[float, int] | None = None
        self._runnable: set[tuple[int, bytes]] = set()  # at the last sample, as ``_sleeps`` gives them
        self.pids: set[int] = set()

    def pace(self, patience: float) -> float:
        """Seconds between samples: several to a window, but few enough to cost well under 1% of a CPU."""
        return min(max(min(patience / 8, 5.0), _table.cost * 200), patience / 3)

    def read(self, max_age: float) -> Reading:
        """The use since the last call, or since the processes started."""
        try:
            table = _processes(max_age)
        except FileNotFoundError:
            return Reading(blind="this system has no /proc to read the use of CPU from")
        roots = [*self._roots(), *filter(self._is_here, table.marked.get(self._token, ()))]
        self.pids = set(table.ancestry.family(roots))
        ticks = sum(table.ticks.get(pid, 0) for pid in self.pids)
        then, before = self._last or (table.time, ticks)
        self._last = table.time, ticks
        # One tick may stand for any small amount, so it proves nothing.
        reading = Reading(
            max(0, ticks - before - 1) / proc_table.TICKS_A_SECOND / (table.time - then) if table.time > then else 0.0
        )
        if table.time > then and reading.utilisation < 1 and self._never_slept(table):
            reading.utilisation = 1.0
        for sampler in self._samplers:
            try:
                if (use := sampler.sample(self.pids)) is not None and use > reading.utilisation:
                    reading.utilisation, reading.busiest = use, sampler.name
            except Exception as error:
                reading.blind = f"the {sampler.name} sampler failed: {error}"
        return reading

    def _never_slept(self, table: _AllProcesses) -> bool:
        """Whether a process has wanted a CPU ever since the last sample. On a crowded node it may have got little."""
        before, self._runnable = self._runnable, _sleeps(self.pids & table.runnable)
        return not before.isdisjoint(self._runnable)

    def evidence(self) -> str:
        """What each process is doing."""
        return tree.describe(tree.members(self._token, self._roots()))


_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # PROC_PID_INIT_INO of Linux


def _holds_gpu(pids: Collection[int]) -> bool:
    """Whether one of the processes has the NVIDIA driver open."""
    if not os.path.exists("/dev/nvidiactl"):
        return False
    for pid in pids:
        with contextlib.suppress(OSError):
            for descriptor in os.scandir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    if os.readlink(descriptor).startswith("/dev/nvidia"):
                        return True
    return False


def _in_container() -> bool:
    """Whether process ids here are not the host's."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino != _FIRST_PID_NAMESPACE
    except OSError:
        return False


class NvidiaSampler:
    """The busiest GPU on which one of the job's processes computes."""

    name = "GPU"

    def __init__(self) -> None:
        self._started = False

    def sample(self, pids: Collection[int]) -> float | None:
        try:
            import pynvml
        except ImportError:
            if _holds_gpu(pids):
                raise RuntimeError("the job holds a GPU, and reading it needs the kit's 'gpu' extra") from None
            return None
        if not self._started:
            try:
                pynvml.nvmlInit()
            except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
                if _holds_gpu(pids):
                    raise
                return None
            self._started = True
        devices = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError_NoPermission):  # another job's device
                devices.append(pynvml.nvmlDeviceGetHandleByIndex(index))
        ours, unreadable, strangers = [], [], []
        for device in devices:
            try:
                users = {user.pid for user in pynvml.nvmlDeviceGetComputeRunningProcesses(device)}
            except (pynvml.NVMLError_NoPermission, pynvml.NVMLError_NotSupported):  # as for the parent of MIG devices
                unreadable.append(device)
                continue
            if not users.isdisjoint(pids):
                ours.append(device)
            elif users and _in_container():  # NVML gives the host's process ids, so these may be ours
                strangers.append(device)
        if not ours and _holds_gpu(pids):
            if unreadable and not strangers:
                raise RuntimeError("the job holds a GPU, and NVML does not say who uses it, as with MIG")
            ours = strangers
        return max((pynvml.nvmlDeviceGetUtilizationRates(device).gpu / 100 for device in ours), default=None)
