"""Samples how much memory all of a task's processes hold at once. The kernel keeps only the largest one's peak."""

import threading
import time
from collections.abc import Callable, Collection

from mpirun_kit.farm.agent.running_task import RunningTask
from mpirun_kit.process import proc_table

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
_COST_SHARE = 0.02  # of one CPU


class MemoryMeter(threading.Thread):
    """Raises the ``peak`` of each task that ``running`` gives."""

    def __init__(self, running: Callable[[], Collection[RunningTask]]) -> None:
        super().__init__(name="mpirun_kit memory", daemon=True)
        self._running = running

    def run(self) -> None:
        pause = _SHORTEST_PAUSE
        while True:
            time.sleep(pause)
            now = time.time()
            jobs = [job for job in self._running() if job.pid]
            began = time.thread_time()
            if old := [job for job in jobs if now - job.start > _SHORTEST_PAUSE / 2]:
                _sample(old)
            youngest = min((now - job.start for job in jobs), default=0)
            usual = min(max(youngest / 20, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            pause = max(usual, (time.thread_time() - began) / _COST_SHARE)


def _sample(jobs: list[RunningTask]) -> None:
    ancestry = proc_table.Ancestry(proc_table.processes())
    for job in jobs:
        family = ancestry.family([job.pid])
        if len(family) > 1 and sum(proc_table.memory(pid, "status", b"VmRSS") for pid in family) > job.peak:
            job.peak = max(job.peak, proc_table.memory_of_all(family))
