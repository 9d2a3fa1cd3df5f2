"""Stops running commands when the caller is told to end."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

ENDING = (signal.SIGTERM, signal.SIGHUP)
WAKE = 0.25


@contextlib.contextmanager
def handling(handler: Callable[[int, FrameType | None], object], *numbers: signal.Signals) -> Iterator[None]:
    """Handle those of the signals that the program has left at their default. Only the main thread can."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    defaults = (signal.SIG_DFL, signal.default_int_handler)
    taken = {number: old for number in numbers if (old := signal.getsignal(number)) in defaults}
    for number in taken:
        signal.signal(number, handler)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, old in taken.items():
                if signal.getsignal(number) == handler:
                    signal.signal(number, old)


def wait(event: threading.Event, deadline: float | None = None) -> bool:
    """Wait for ``event``, at most until ``deadline`` on the monotonic clock. Return whether it came.

    A signal that another thread happens to take is handled only when the main one wakes.
    """
    while deadline is None or deadline - time.monotonic() > WAKE:
        if event.wait(WAKE):
            return True
    return event.wait(max(0, deadline - time.monotonic()))


def other_threads() -> bool:
    """Whether this process has several threads, counting those that libraries start."""
    try:
        return os.stat("/proc/self/task").st_nlink > 3  # a link for each thread, and two more
    except OSError:
        return threading.active_count() > 1


class _Ended(BaseException):
    """Unwinds the wait for a command."""


def _unwind(number: int, frame: FrameType | None) -> None:
    raise _Ended(number)


@contextlib.contextmanager
def cleanup_first() -> Iterator[None]:
    """Let the block's clean-up run before SIGTERM or SIGHUP ends the program, as it then does."""
    try:
        with handling(_unwind, *ENDING):
            yield
    except _Ended as ended:
        os.kill(os.getpid(), ended.args[0])
        raise SystemExit(128 + ended.args[0]) from None  # process 1 of a container is not ended by the signal
