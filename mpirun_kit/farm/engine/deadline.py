"""When a farm must stop, so that it has ended before its job does."""

import math
import threading
import time
from collections.abc import Callable, Mapping

from mpirun_kit.cluster.plugin_api.scheduler import Scheduler
from mpirun_kit.launch.wall_clock import stated_end

MARGIN = 30.0
_LEAST_WORK = 15.0  # seconds that even a short job works for, if that leaves a quarter of its time
_ASK_EVERY = 600.0
_ANSWER_WITHIN = 3.0  # seconds for which the farm waits for the scheduler


class Deadline:
    """The time at which a farm must stop. ``grace`` is how long before the job's end that is, if the user has said.

    ``stop_at`` is in seconds since 1970, and ``on_change`` hears of it. The scheduler is asked on a thread of its own.
    """

    def __init__(self, scheduler: Scheduler | None, environ: Mapping[str, str], grace: float | None) -> None:
        self._environ = environ
        self._grace = grace
        self._wake = threading.Event()
        self._has_answered = threading.Event()
        self._is_closed = False
        self._end = stated_end(environ)
        self._scheduler = scheduler if self._end is None else None
        self._last_asked = 0.0  # when the last question that has been answered was put
        self._overdue = 0.0  # seconds for which the farm has waited for its last answer
        self.stop_at = self._stop_time(self._end)

    def start(self, on_change: Callable[[float], object]) -> None:
        on_change(self.stop_at)
        if self._scheduler is not None:
            arguments = self._scheduler, on_change
            threading.Thread(target=self._ask, args=arguments, name="mpirun_kit deadline", daemon=True).start()

    def wait_for_first_answer(self) -> None:
        if self._scheduler is not None:
            self._has_answered.wait(_ANSWER_WITHIN)

    def _ask(self, scheduler: Scheduler, on_change: Callable[[float], object]) -> None:
        while not self._is_closed:
            asked = time.time()
            end = scheduler.end_time(self._environ)
            if end is not None and (self._end is None or abs(end - self._end) > 2):
                self._end = end
                self.stop_at = self._stop_time(end)
                on_change(self.stop_at)
            self._last_asked = asked
            self._has_answered.set()
            self._wake.wait(_ASK_EVERY)
            self._wake.clear()

    def is_due(self, passed: float) -> bool:
        """Call it at each tick. The end may have moved, as after a suspension, so the scheduler is asked once more."""
        if time.time() < self.stop_at:
            self._overdue = 0
            return False
        if self._scheduler is None or self._last_asked >= self.stop_at:
            return True
        if not self._overdue:
            self._wake.set()
        self._overdue += passed
        return self._overdue > min(_ANSWER_WITHIN, (self._grace or MARGIN) / 8)

    @property
    def passed(self) -> bool:
        return time.time() >= self.stop_at

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()

    def _stop_time(self, end: float | None) -> float:
        if end is None:
            return math.inf
        if self._grace is not None:
            return end - self._grace
        left = max(0.0, end - time.time())
        return end - left + max(left - MARGIN, min(0.75 * left, _LEAST_WORK))
