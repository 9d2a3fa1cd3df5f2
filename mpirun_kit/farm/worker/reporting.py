"""What a worker tells of its tasks beside their results: what they use, and what they give to ``logging``."""

import contextlib
import logging
import numbers
import os
import sys
from collections.abc import Callable
from resource import RUSAGE_CHILDREN, RUSAGE_SELF, getrusage

from mpirun_kit.farm.functions.digests import ATOMS
from mpirun_kit.farm.wire.messages import FromWorker, Usage

_SLACK = 8 << 10  # kB that a task may inherit of an earlier one's peak


class UsageMeter:
    """Measures each task's peak memory and CPU time."""

    def __init__(self) -> None:
        self._cpu = 0.0
        self._floor = 0  # kB
        self._children_faults = 0
        self.read()

    def read(self) -> Usage:
        """What has been used since the last reading."""
        own = getrusage(RUSAGE_SELF)
        children = getrusage(RUSAGE_CHILDREN)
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


class _Forwarder(logging.Handler):
    """The handler that sends records of ``logging`` to the caller."""

    def __init__(self, tell: Callable[[FromWorker], object]) -> None:
        super().__init__()
        self._tell, self._pid = tell, os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if os.getpid() != self._pid:  # a task's fork has no way to the caller but its output
                print(self.format(record), file=sys.stderr)
                return
            self.format(record)  # which fills in its message and the text of its exception
            fields = {name: _plain(value) for name, value in vars(record).items()}
            fields.update(msg=record.message, args=None, exc_info=None)
            self._tell(("record", fields, _handled_here(record.name)))
        except Exception:
            self.handleError(record)


def _plain(value: object) -> object:
    """A value that any process can unpickle. A number stays one, so that ``%(error).2f`` works for numpy's too."""
    if type(value) in ATOMS:
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else str(value)


def _handled_here(name: str) -> list[str]:
    """The loggers that an imported module has given handlers, in this process as in the caller's."""
    logger, names = logging.getLogger(name), []
    while logger.parent is not None:
        names += [logger.name] * bool(logger.handlers)
        logger = logger.parent
    return names


def forward(levels: dict[str, int], tell: Callable[[FromWorker], object]) -> None:
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    logging.getLogger().addHandler(_Forwarder(tell))
