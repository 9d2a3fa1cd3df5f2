"""How a worker's task is told to stop. Whatever the task gives after that is no result."""

import contextlib
import os
import signal
import subprocess
import sys
import traceback
from types import FrameType

# These kill their program at any exception, once it has been started.
_RUNS_A_PROGRAM = (subprocess.run.__code__, subprocess.call.__code__)
_STARTS_A_PROGRAM = subprocess.Popen.__init__.__code__
# signal.getsignal makes an enum of its answer, which would cost a tenth of a small item of a map.
handler_of = vars(signal)["_signal"].getsignal


class ToldToStop(BaseException):
    """Raised in a task at SIGTERM, so that its ``finally`` blocks run."""


class Stopping:
    """Turns SIGTERM into an exception in the task, and then into the worker's death.

    A task may set its own handler, to save its state and return. So each signal is written to a pipe too.
    """

    def __init__(self) -> None:
        self.is_told = False
        self.own_handler = self._usual_handler = self._unwind
        self._signals, sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(sink, warn_on_full_buffer=False)
        signal.signal(signal.SIGTERM, self.own_handler)
        os.register_at_fork(after_in_child=self._after_fork)

    def keep_handler(self) -> None:
        """Make the present handler, which ``setup`` may have set, that of every task."""
        self._usual_handler = handler_of(signal.SIGTERM) or self.own_handler

    def _after_fork(self) -> None:
        signal.set_wakeup_fd(-1)
        if handler_of(signal.SIGTERM) is self.own_handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _unwind(self, _: int, frame: FrameType | None) -> None:
        """Raise ToldToStop, now or as ``subprocess.run`` returns.

        Its program has had the signal too, and may be saving its state. Its pipes are still read meanwhile.
        """
        if self.is_told:  # a scheduler and the agent may each send it, and the second must not cut a finally short
            return
        self.is_told = True
        if (waiting := _frame_that_waits(frame)) is None:
            raise ToldToStop

        def raise_later(current: FrameType, event: str, _: object) -> None:
            if (current is waiting and event == "return") or current.f_code is _STARTS_A_PROGRAM:
                raise ToldToStop

        sys.setprofile(raise_later)

    def die_if_told(self) -> None:
        """End the process if SIGTERM has come, and else restore its handler. Call it after each task."""
        with contextlib.suppress(BlockingIOError):
            self.is_told |= signal.SIGTERM in os.read(self._signals, 1 << 16)
        if self.is_told:
            with contextlib.suppress(Exception):
                sys.stdout.flush()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)
        if handler_of(signal.SIGTERM) is not self._usual_handler:
            signal.signal(signal.SIGTERM, self._usual_handler)


def _frame_that_waits(innermost: FrameType | None) -> FrameType | None:
    """That of ``subprocess.run`` or its like, unless its program is only being started, and may have no signal."""
    for frame, _ in traceback.walk_stack(innermost):
        if frame.f_code is _STARTS_A_PROGRAM:
            break
        if frame.f_code in _RUNS_A_PROGRAM:
            return frame
    return None
