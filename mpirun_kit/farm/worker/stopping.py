"""How a worker's task is told to stop. Whatever the task gives after that is no result."""

import contextlib
import os
import signal
import subprocess
import sys
from types import FrameType

_WAITS_FOR_A_PROGRAM = (subprocess.run.__code__, subprocess.call.__code__)
# signal.getsignal makes an enum of its answer, which would cost a tenth of a small item of a map.
handler_of = vars(signal)["_signal"].getsignal


class ToldToStop(BaseException):
    """Raised in a task at SIGTERM, so that its ``finally`` blocks run."""


class Stopping:
    """A task may set its own handler, to save its state and return. So each signal is written to a pipe too."""

    def __init__(self) -> None:
        self.is_told = False
        self.own_handler = self._usual_handler = self._unwind
        self._signals, sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(sink, warn_on_full_buffer=False)
        signal.signal(signal.SIGTERM, self.own_handler)
        os.register_at_fork(after_in_child=self._after_fork)

    def keep_handler(self) -> None:
        """One that ``setup`` has set holds for every task."""
        self._usual_handler = handler_of(signal.SIGTERM) or self.own_handler

    def _after_fork(self) -> None:
        signal.set_wakeup_fd(-1)
        if handler_of(signal.SIGTERM) is self.own_handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _unwind(self, _: int, frame: FrameType | None) -> None:
        """A scheduler and the agent may each send the signal, and the second must not cut a ``finally`` short."""
        if not self.is_told:
            self.is_told = True
            _spare_programs(frame)
            raise ToldToStop

    def die_if_told(self) -> None:
        """Call it after each task."""
        with contextlib.suppress(BlockingIOError):
            self.is_told |= signal.SIGTERM in os.read(self._signals, 1 << 16)
        if self.is_told:
            with contextlib.suppress(Exception):
                sys.stdout.flush()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)
        if handler_of(signal.SIGTERM) is not self._usual_handler:
            signal.signal(signal.SIGTERM, self._usual_handler)


def _spare_programs(frame: FrameType | None) -> None:
    """``subprocess.run`` kills its program at any exception. That has had SIGTERM too, and is to get its grace."""
    while frame is not None:
        if frame.f_code in _WAITS_FOR_A_PROGRAM:
            for value in frame.f_locals.values():
                if isinstance(value, subprocess.Popen):
                    vars(value)["kill"] = lambda: None
        frame = frame.f_back
