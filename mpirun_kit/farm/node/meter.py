"""What each task in a worker has used, with the processes that it waited for."""

from __future__ import annotations

import contextlib
from resource import RUSAGE_CHILDREN, RUSAGE_SELF, getrusage

from mpirun_kit.farm.messages import Usage

_SLACK = 8 << 10  # kB that a task may inherit of an earlier one's peak


class Meter:
    def __init__(self) -> None:
        self._cpu = 0.0
        self._floor = 0  # kB
        self._children_faults = 0
        self.read()

    def read(self) -> Usage:
        """Since the last reading."""
        own, children = getrusage(RUSAGE_SELF), getrusage(RUSAGE_CHILDREN)
        before, self._cpu = self._cpu, own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
        peak = own.ru_maxrss
        if peak > self._floor + _SLACK:
            with contextlib.suppress(OSError), open("/proc/self/clear_refs", "w") as file:
                file.write("5")  # the peak starts again from what is in use now
            self._floor = min(self._floor or peak, getrusage(RUSAGE_SELF).ru_maxrss)
        if children.ru_minflt > self._children_faults:  # it ran some, and the kernel keeps only the largest ever
            self._children_faults = children.ru_minflt
            peak += children.ru_maxrss
        return peak * 1024, round(self._cpu - before, 3)
