"""When a farm must stop, so that it has ended before its job does."""

import time
from collections.abc import Callable, Mapping

from mpirun_kit.cluster.plugin_api.scheduler import Scheduler
from mpirun_kit.launch.wall_clock import BEFORE_THE_END, Alarm

_LEAST_WORK = 15.0  # seconds that even a short job works for, if that leaves a quarter of its time
_ANSWER_WITHIN = 3.0  # seconds for which the farm waits for the scheduler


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
