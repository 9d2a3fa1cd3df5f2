"""When a farm must stop, so that it has ended before its job does."""

import re
import threading
import time
from collections.abc import Mapping

from mpirun_kit.cluster.plugin_api.scheduler import Scheduler
from mpirun_kit.errors import MPIEnvironmentInvalid

MARGIN = 30.0
_LEAST_WORK = 15.0  # seconds that even a short job works for, if that leaves a quarter of its time
_LAST_ASK = 20.0  # seconds before the stop: an operator may have given the job more time
_ASK_EVERY = 600.0


class Deadline:
    """The time at which a farm must stop.

    ``stop_at`` is in seconds since 1970. The scheduler is asked on a thread of its own.
    """

    def __init__(self, scheduler: Scheduler | None, environ: Mapping[str, str]) -> None:
        self._environ, self._closed = environ, threading.Event()
        stated = _stated_end(environ)
        self._scheduler = scheduler if stated is None else None
        self.stop_at = _stop_time(stated)

    def start(self) -> None:
        if self._scheduler is not None:
            threading.Thread(target=self._ask, args=[self._scheduler], name="mpirun_kit deadline", daemon=True).start()

    def _ask(self, scheduler: Scheduler) -> None:
        known = None
        while True:
            end = scheduler.end_time(self._environ)
            if end is not None and (known is None or abs(end - known) > 5):
                known, self.stop_at = end, _stop_time(end)
            pause = min(self.stop_at - _LAST_ASK - time.time(), _ASK_EVERY)
            if pause < 1 or self._closed.wait(pause):
                return

    @property
    def passed(self) -> bool:
        return time.time() >= self.stop_at

    def close(self) -> None:
        self._closed.set()


def _stated_end(environ: Mapping[str, str]) -> float | None:
    if not (text := environ.get("MPIRUN_KIT_END_TIME")):
        return None
    if not re.fullmatch(r"\d+(\.\d*)?", text):
        raise MPIEnvironmentInvalid(
            f"MPIRUN_KIT_END_TIME={text!r} is not a time in seconds since 1970, as from date +%s."
        )
    return float(text)


def _stop_time(end: float | None) -> float:
    if end is None:
        return float("inf")
    left = max(0.0, end - time.time())
    return end - left + max(left - MARGIN, min(0.75 * left, _LEAST_WORK))
