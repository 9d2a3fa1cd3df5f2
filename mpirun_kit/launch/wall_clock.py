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

_LEAST_WORK = 15.0  # seconds that even a short job works for, if that leaves a quarter of its time
_ANSWER_WITHIN = 3.0  # seconds for which the farm waits for the scheduler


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


class Deadline:
    """The time at which a farm must stop. ``grace`` is how long before the job's end that is, if the user has said."""

    def __init__(self, scheduler: Scheduler | None, environ: Mapping[str, str], grace: float | None) -> None:
        self._grace = grace
        self._alarm = Alarm(scheduler, environ, self._stop_time)
        self._has_rung = False
        self._overdue = 0.0  # seconds for which the farm has waited for the scheduler's last answer

    def start(self, on_change: Callable[[float], object]) -> None:
        """Follow the job's end. ``on_change`` hears of the time to stop, in seconds since 1970."""
        on_change(self._alarm.time)
        self._alarm.start(self._ring, on_change)

    def _ring(self) -> None:
        self._has_rung = True

    def wait_for_first_answer(self) -> None:
        self._alarm.has_answered.wait(_ANSWER_WITHIN)

    def is_due(self, tick: float) -> bool:
        """Whether to stop at this tick. A scheduler that does not answer must not keep the farm from stopping."""
        self._overdue = self._overdue + tick if self.passed else 0
        return self._has_rung or self._overdue > min(_ANSWER_WITHIN, (self._grace or BEFORE_THE_END) / 8)

    @property
    def passed(self) -> bool:
        return time.time() >= self._alarm.time

    def close(self) -> None:
        self._alarm.close()

    def _stop_time(self, end: float) -> float:
        if self._grace is not None:
            return end - self._grace
        left = max(0.0, end - time.time())
        return end - left + max(left - BEFORE_THE_END, min(0.75 * left, _LEAST_WORK))
