"""Follows the end of the job, so that a launch can say where its ranks are, and a farm can stop in time."""

import math
import re
import threading
import time
from collections.abc import Callable, Mapping

from mpirun_kit.cluster.plugin_api.scheduler import Scheduler
from mpirun_kit.errors import MPIEnvironmentInvalid

BEFORE_THE_END = 30.0  # seconds
_FIRST_ASK = 5.0  # seconds from its start, so that a short launch asks the scheduler nothing
_ASK_EVERY = 600.0
_MOVED = 2.0  # seconds by which two answers may differ though the end is the same


def _stated_end(environ: Mapping[str, str]) -> float | None:
    if not (text := environ.get("MPIRUN_KIT_END_TIME")):
        return None
    if not re.fullmatch(r"\d+(\.\d*)?", text):
        raise MPIEnvironmentInvalid(
            f"MPIRUN_KIT_END_TIME={text!r} is not a time in seconds since 1970, as from date +%s."
        )
    return float(text)


def end_of_job(scheduler: Scheduler | None, environ: Mapping[str, str]) -> float | None:
    return _stated_end(environ) or (scheduler.end_time(environ) if scheduler else None)


class Alarm:
    """Rings at a time shortly before the job ends, which ``time_for`` works out from that end.

    Times are seconds since 1970, and are infinite while no end is known. An end can move, as after a suspension, so
    the scheduler is asked every ten minutes, and once more before the alarm rings.
    """

    def __init__(
        self, scheduler: Scheduler | None, environ: Mapping[str, str], time_for: Callable[[float], float]
    ) -> None:
        stated = _stated_end(environ)
        self._scheduler = scheduler if stated is None else None
        self._environ = environ
        self._time_for = time_for
        self._is_closed = threading.Event()
        self.has_answered = threading.Event()
        self.end = math.inf if stated is None else stated
        self.time = math.inf if stated is None else time_for(stated)

    def start(
        self, ring: Callable[[], object], on_move: Callable[[float], object] = lambda _: None, first_ask: float = 0
    ) -> None:
        """Start following the end. ``ring`` and ``on_move`` are called on a thread of its own."""
        if self._scheduler is None:
            self.has_answered.set()
        if self._scheduler is not None or self.time < math.inf:
            arguments = ring, on_move, first_ask if self._scheduler else 0
            threading.Thread(target=self._wait, args=arguments, name="mpirun_kit wall clock", daemon=True).start()

    def _wait(self, ring: Callable[[], object], on_move: Callable[[float], object], pause: float) -> None:
        while not self._is_closed.wait(pause):
            asked = time.time()
            end = self._scheduler.end_time(self._environ) if self._scheduler else None
            if end is not None and abs(end - self.end) > _MOVED:
                self.end = end
                self.time = self._time_for(end)
                on_move(self.time)
            self.has_answered.set()
            if asked >= self.time and not self._is_closed.is_set():
                ring()
                return
            pause = min(self.time - time.time(), _ASK_EVERY)

    def close(self) -> None:
        self._is_closed.set()


def shortly_before_the_end(
    scheduler: Scheduler | None, environ: Mapping[str, str], act: Callable[[float], object]
) -> Alarm:
    """Call ``act`` with the seconds that are left, unless the alarm is closed first."""
    began = time.time()
    alarm = Alarm(scheduler, environ, lambda end: end - min(BEFORE_THE_END, (end - began) / 2))
    alarm.start(lambda: act(max(0.0, alarm.end - time.time())), first_ask=_FIRST_ASK)
    return alarm
