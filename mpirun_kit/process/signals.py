"""Handles the signals that come to this process, and tells whether they were sent to its children too.

A signal to the whole group or job has reached a launcher or task too, and must not be sent again. So a *witness* stands
beside them: a ``cat`` that blocks every signal, and whose pending ones show what was sent to all.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from mpirun_kit.process import descriptors, proc_table

Handler = Callable[[int, FrameType | None], object]

ENDING = (signal.SIGTERM, signal.SIGHUP)
# These mean nothing to the kit, and go on to the programs. The rest are a process's own, or the terminal's.
NOTICES = (
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGABRT, signal.SIGURG, signal.SIGWINCH, signal.SIGXCPU),
    *(signal.SIGVTALRM, signal.SIGPROF, signal.SIGIO, signal.SIGPWR, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)),
)
SENDING = 0.1  # seconds within which a sender that signals one process after another has reached them all
WAKE = 0.25
DEFAULTS: list[object] = [signal.SIG_DFL, signal.default_int_handler]  # handlers that are not the program's own
_in_force: list[Handler] = []  # the kit's own
_raw = vars(signal)["_signal"]  # which makes no enums of its answers


@contextlib.contextmanager
def handling(handler: Handler, *numbers: int, is_innermost: bool = False) -> Iterator[dict[int, Handler]]:
    """Handle those of the signals that the program has left at their default. Only the main thread can.

    If it ``is_innermost``, it takes them from the kit's other handlers too, such as an open farm's, and gives those.
    """
    if threading.current_thread() is not threading.main_thread():
        yield {}
        return
    replaceable = DEFAULTS + _in_force if is_innermost else DEFAULTS
    taken = {number: old for number in numbers if (old := _raw.getsignal(number)) in replaceable}
    outer = {number: old for number, old in taken.items() if old in _in_force}
    _in_force.append(handler)
    try:
        for number in taken:
            _raw.signal(number, handler)
        yield outer
    finally:
        _in_force.remove(handler)
        if threading.current_thread() is threading.main_thread():
            for number, old in taken.items():
                if _raw.getsignal(number) == handler:
                    _raw.signal(number, old)


def free_notices() -> list[int]:
    """The notices for which no library has set a handler. Python does not know of one that was set from C."""
    caught = proc_table.signals(os.getpid(), "SigCgt")
    return [number for number in NOTICES if number not in caught or _raw.getsignal(number) in _in_force]


def take_notices(handler: Handler) -> None:
    """Handle the notices, in a process of the kit's own. An ignored one stays so, for its children to inherit."""
    for number in NOTICES:
        if _raw.getsignal(number) != signal.SIG_IGN:
            _raw.signal(number, handler)
            signal.siginterrupt(number, False)


def die_of(number: int) -> None:
    """End as if the signal had not been handled."""
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    raise SystemExit(128 + number)  # process 1 of a container is not ended by the signal


class Witness:
    """A child that blocks every signal, and so shows which were sent to a whole group, session or job.

    Those have reached the children beside it too. With ``is_apart`` it has a process group of its own.
    """

    def __init__(self, is_apart: bool = False) -> None:
        self._is_apart = is_apart
        self._seen: set[int] = set()
        self._lock = threading.Lock()
        self._pid = self._pipe = 0
        self._start()

    def _start(self) -> None:
        source, sink = os.pipe()
        streams = [(os.POSIX_SPAWN_DUP2, source, number) for number in range(3)]
        group: dict[str, Any] = {"setpgroup": 0} if self._is_apart else {}
        blocked = _raw.valid_signals()
        try:
            self._pid = os.posix_spawn("/bin/cat", ["cat"], {}, file_actions=streams, setsigmask=blocked, **group)
            self._pipe = descriptors.private(sink)  # it ends with this process
        except OSError:  # it has then seen nothing
            os.close(sink)
        finally:
            os.close(source)

    def has_seen(self, number: int) -> bool:
        """Whether the signal has come since that was last asked."""
        with self._lock:
            if self._pid and (pending := proc_table.signals(self._pid, "ShdPnd")):
                self._seen |= pending
                self._end()
                self._start()
            has_seen = number in self._seen
            self._seen.discard(number)
            return has_seen

    def _end(self) -> None:
        if pid := self._pid:
            self._pid = 0
            os.close(descriptors.release(self._pipe))
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def close(self) -> None:
        with self._lock:
            self._end()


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
