"""Samples how much memory all of a task's processes hold at once. The kernel keeps only the largest one's peak."""

import time

from mpirun_kit.farm.agent.running_task import RunningTask
from mpirun_kit.process import proc_table

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
_COST_SHARE = 0.02  # of one CPU


def measure_forever(running: dict[int, RunningTask]) -> None:
    """Raise the ``peak`` of each running task. It needs a thread of its own."""
    pause = _SHORTEST_PAUSE
    while True:
        time.sleep(pause)
        now = time.time()
        jobs = [job for job in list(running.values()) if job.pid]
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
