"""Asks a file system that other nodes share and that may answer from memory, and measures the time that it stalls."""

import contextlib
import os
import threading
import time

from mpirun_kit.process.tree import new_token

_SLOW = 1.0  # seconds for one call, past which a disk has stalled
_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.25, 30.0


def exists(path: str) -> bool:
    """Whether a path exists. NFS remembers that a name was not there, until the folder that lacked it is opened."""
    if os.path.exists(path):
        return True
    folder = os.path.dirname(path := os.path.abspath(path))
    if folder == path or not exists(folder):
        return False
    with contextlib.suppress(OSError):
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        if os.path.islink(path) and not os.path.islink(real := os.path.realpath(path)):
            return exists(real) if real != path else False
    return os.path.exists(path)


def refresh(path: str) -> None:
    """Make NFS forget what it remembers of a file, by opening its folder and the file."""
    for each in (os.path.dirname(path), path) if exists(path) or exists(os.path.dirname(path)) else ():
        with contextlib.suppress(OSError):
            if os.path.isfile(each) or os.path.isdir(each):
                os.close(os.open(each, os.O_RDONLY))


def other_spellings(path: str) -> list[str]:
    """The path with the links to its folder resolved, and with its own link too, where those differ from it."""
    folder, name = os.path.split(path)
    beside = os.path.join(os.path.realpath(folder), name)
    spellings = (beside, os.path.realpath(beside)) if os.path.islink(beside) else (beside,)
    return [spelling for spelling in spellings if spelling != path]


def clock_skew(folder: str) -> float:
    """How many seconds the times of a folder's files are ahead of this machine's clock, as far as can be told."""
    path = os.path.join(folder, f".mpirun_kit.{new_token()}")
    try:
        before = time.time()
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError:
        return 0.0
    after = time.time()
    try:
        stamped = os.fstat(descriptor).st_ctime
    except OSError:
        return 0.0
    finally:
        os.close(descriptor)
        with contextlib.suppress(OSError):
            os.unlink(path)
    rounding = 0.02 if stamped % 1 else 1.02
    return 0.0 if before - rounding <= stamped <= after else stamped - (before + after) / 2


class StallMeter:
    """Opens one folder now and then, which neither NFS nor Lustre answers from memory, while anybody is measuring."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._changed = threading.Condition()
        self._users = 0
        self._period = _LONGEST_PERIOD
        self._answered: float | None = None  # when the disk last did. None while there is no thread
        self._stalled = 0.0  # seconds, before that
        self._is_asking = False

    def _ongoing(self) -> float:
        silent = 0.0 if self._answered is None else time.monotonic() - self._answered
        return silent if silent > self._period + _SLOW else 0.0

    def total(self) -> float:
        """Seconds of stalls so far."""
        with self._changed:
            return self._stalled + self._ongoing()

    @property
    def is_stalled(self) -> bool:
        return self._ongoing() > 0

    def disk_is_silent(self) -> bool:
        """Whether the disk is the cause of a stall. It waits a moment, in which one from a suspension ends."""
        with self._changed:
            return not self._changed.wait_for(lambda: not self.is_stalled, _SLOW) and self._is_asking

    def join(self, limit: float) -> None:
        """Measure finely enough for a limit of so many seconds, until ``leave``."""
        with self._changed:
            self._users += 1
            if self._answered is None:
                self._answered = time.monotonic()
                threading.Thread(target=self._run, name="mpirun_kit stalls", daemon=True).start()
            if (period := max(limit / 10, _SHORTEST_PERIOD)) < self._period:
                self._stalled += self._ongoing()
                self._answered = time.monotonic()
                self._period = period
                self._changed.notify_all()

    def leave(self) -> None:
        with self._changed:
            self._users -= 1

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait(self._period)
                self._is_asking = True
            with contextlib.suppress(OSError):
                os.close(os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY))
            with self._changed:
                self._stalled += self._ongoing()
                self._answered = time.monotonic() if self._users else None
                self._is_asking = False
                self._changed.notify_all()
                if not self._users:
                    self._period = _LONGEST_PERIOD
                    return


_meters: dict[str, StallMeter] = {}
os.register_at_fork(after_in_child=_meters.clear)


class WorkingClock:
    """Counts the seconds from its making, less the stalls of ``folder``. ``limit`` is the time that matters."""

    def __init__(self, folder: str, limit: float) -> None:
        self.meter = _meters.get(folder) or _meters.setdefault(folder, StallMeter(folder))
        self.meter.join(limit)
        self._origin = time.monotonic() - self.meter.total()

    def elapsed(self) -> float:
        return max(0.0, time.monotonic() - self.meter.total() - self._origin)

    def close(self) -> None:
        self.meter.leave()
