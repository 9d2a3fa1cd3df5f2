"""The small event loop that the coordinator and each agent run."""

from __future__ import annotations

import collections
import contextlib
import heapq
import itertools
import os
import selectors
import threading
import time
from collections.abc import Callable

Callback = Callable[[], object]


class Timer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Loop:
    """Calls back when a descriptor is ready, a timer is due, a child ends or another thread posts."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._posted: collections.deque[Callback] = collections.deque()
        self._wake_read, self._wake_write = os.pipe()
        self._woken = self._closed = False
        self._waking = threading.RLock()
        self._prune_at = 1024
        self.watch(self._wake_read, self._run_posted)

    def watch(self, descriptor: int, callback: Callback, writing: bool = False) -> None:
        """Call back while ``descriptor`` is readable or, with ``writing``, also while it is writable."""
        self._selector.register(descriptor, selectors.EVENT_READ | selectors.EVENT_WRITE * writing, callback)

    def forget(self, descriptor: int) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(descriptor)

    def later(self, delay: float, callback: Callback) -> Timer:
        if len(self._timers) > self._prune_at:  # long timeouts of short tasks would pile up
            self._timers = sorted(entry for entry in self._timers if entry[2].callback)
            self._prune_at = 1024 + 2 * len(self._timers)
        heapq.heappush(self._timers, (time.monotonic() + delay, next(self._order), timer := Timer(callback)))
        return timer

    def post(self, callback: Callback) -> None:
        """The one method that other threads and signal handlers may call."""
        self._posted.append(callback)
        if not self._woken:
            with self._waking:
                if not self._closed:
                    self._woken = True
                    os.write(self._wake_write, b"!")

    def _run_posted(self) -> None:
        os.read(self._wake_read, 4096)
        self._woken = False
        self.drain()

    def drain(self) -> None:
        """Run what has been posted so far."""
        for _ in range(len(self._posted)):
            self._posted.popleft()()

    def on_exit(self, pid: int, callback: Callable[[int], object]) -> None:
        """Reap a child when it ends, and call back with its status."""

        def reap() -> int:
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

        def ended() -> None:
            self.forget(descriptor)
            os.close(descriptor)
            callback(reap())

        def wait() -> None:
            status = reap()
            self.post(lambda: callback(status))

        try:
            descriptor = os.pidfd_open(pid)
        except (AttributeError, OSError):  # Linux before 5.3, and other systems
            threading.Thread(target=wait, daemon=True).start()
        else:
            self.watch(descriptor, ended)

    def step(self, longest: float) -> bool:
        """Wait at most ``longest`` seconds, and run what is due. Return whether a descriptor was ready."""
        if self._timers:
            longest = min(longest, self._timers[0][0] - time.monotonic())
        ready = self._selector.select(max(longest, 0))
        watched = self._selector.get_map()
        for index, (key, _) in enumerate(ready):
            if index == 0 or watched.get(key.fd) is key:  # an earlier callback may have closed it
                key.data()
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            if callback := heapq.heappop(self._timers)[2].callback:
                callback()
        return bool(ready)

    def close(self) -> None:
        with self._waking:
            self._closed = True
            self._selector.close()
            os.close(self._wake_read)
            os.close(self._wake_write)
