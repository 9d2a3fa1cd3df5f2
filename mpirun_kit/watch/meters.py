"""Measures how much of the CPUs, GPUs and other devices a tree of processes uses."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from mpirun_kit.process import proc_table, tree
from mpirun_kit.process.proc_table import Identity, Process

_SLEEPS = re.compile(rb"\nvoluntary_ctxt_switches:\s*(\d+)")


class Sampler(Protocol):
    """Reads one kind of device. It must be picklable, since every node gets a copy."""

    name: str

    def sample(self, pids: Collection[int]) -> float | None:
        """The highest use, from 0 to 1, of a device that these processes hold; None if they hold none.

        Raise if a device cannot be read: the verdict is then *unknown*.
        """


@dataclass(eq=False, repr=False)
class Reading:
    """One sample."""

    utilisation: float = 0.0  # 1 is one CPU or device fully used
    busiest: str = "CPU"
    blind: str = ""  # why some node or device could not be read
    frozen: str = ""  # a node that is silent while the others answer


class _AllProcesses:
    """The machine's processes at one moment. ``known`` has the tokens that an earlier table has read."""

    def __init__(self, processes: Iterable[Process], known: Mapping[Identity, list[str]]) -> None:
        self.time, began = time.monotonic(), time.thread_time()
        self.processes = {process.pid: process for process in processes}
        self.ancestry = proc_table.Ancestry(self.processes.values())
        self.tokens: dict[Identity, list[str]] = {}
        self.marked: dict[str, list[int]] = {}
        for pid, process in self.processes.items():
            key = process.identity
            self.tokens[key] = known[key] if key in known else proc_table.variable(pid, tree.MARK).split()
            for token in self.tokens[key]:
                self.marked.setdefault(token, []).append(pid)
        self.cost = time.thread_time() - began


_table = _AllProcesses((), {})
_lock = threading.Lock()


def _processes(max_age: float) -> _AllProcesses:
    """The table, shared by all the watches of this process."""
    global _table
    with _lock:
        if not _table.processes or time.monotonic() - _table.time >= max_age:
            _table = _AllProcesses(proc_table.processes(), _table.tokens)
        return _table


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
        pids = set(table.ancestry.family(roots))
        ours = [table.processes[pid] for pid in pids if pid in table.processes]
        ticks = sum(process.own_ticks + process.reaped_ticks for process in ours)
        then, before = self._last or (table.time, ticks)
        self._last = table.time, ticks
        # One tick may stand for any small amount, so it proves nothing.
        reading = Reading(
            max(0, ticks - before - 1) / proc_table.TICKS_A_SECOND / (table.time - then) if table.time > then else 0.0
        )
        if table.time > then and reading.utilisation < 1 and self._never_slept(ours):
            reading.utilisation = 1.0
        for sampler in self._samplers:
            try:
                if (use := sampler.sample(pids)) is not None and use > reading.utilisation:
                    reading.utilisation, reading.busiest = use, sampler.name
            except Exception as error:
                reading.blind = f"the {sampler.name} sampler failed: {error}"
        return reading

    def _never_slept(self, ours: list[Process]) -> bool:
        """Whether a process has wanted a CPU ever since the last sample. On a crowded node it may have got little."""
        before, self._runnable = self._runnable, _sleeps(each.pid for each in ours if each.state == "running")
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
