"""The small event loop that the coordinator and each agent run."""

from __future__ import annotations

import collections
import heapq
import itertools
import os
import select
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from resource import struct_rusage

Callback = Callable[[], object]


class Timer:
    """A callback that is due later, and can be cancelled."""

    __slots__ = ("callback",)

    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Loop:
    """An event loop. Calls back when a descriptor is ready, a timer is due, a child ends or another thread posts."""

    def __init__(self) -> None:
        self._poller = select.epoll()
        self._watched: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._posted: collections.deque[Callback] = collections.deque()
        self._wake_read, self._wake_write = os.pipe()
        self._woken = self._closed = False
        self._waking = threading.RLock()
        self._prune_at = 1024
        self.on_wake: Callback | None = None  # before the other callbacks of a step
        self.watch(self._wake_read, self._run_posted)

    def watch(self, descriptor: int, callback: Callback, writing: bool = False) -> None:
        """Call back while ``descriptor`` is readable or, with ``writing``, also while it is writable."""
        self._poller.register(descriptor, select.EPOLLIN | select.EPOLLOUT * writing)
        self._watched[descriptor] = callback

    def forget(self, descriptor: int) -> None:
        if self._watched.pop(descriptor, None) is not None:
            self._poller.unregister(descriptor)

    def later(self, delay: float, callback: Callback) -> Timer:
        if len(self._timers) > self._prune_at:  # long timeouts of short tasks would pile up
            self._timers = sorted(entry for entry in self._timers if entry[2].callback)
            self._prune_at = 1024 + 2 * len(self._timers)
        heapq.heappush(self._timers, (time.monotonic() + delay, next(self._order), timer := Timer(callback)))
        return timer

    def post(self, callback: Callback) -> None:
        """Have the next step call back. This is the one method for other threads and for signal handlers."""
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

    def on_exit(self, pid: int, callback: Callable[[int, struct_rusage], object]) -> None:
        """Reap a child when it ends, and call back with its status and what it used."""

        def ended() -> None:
            self.forget(descriptor)
            os.close(descriptor)
            _, status, usage = os.wait4(pid, 0)
            callback(os.waitstatus_to_exitcode(status), usage)

        def wait() -> None:
            _, status, usage = os.wait4(pid, 0)
            self.post(lambda: callback(os.waitstatus_to_exitcode(status), usage))

        try:
            descriptor = os.pidfd_open(pid)
        except (AttributeError, OSError):  # Linux before 5.3, or a Python that was built on one
            threading.Thread(target=wait, daemon=True).start()
        else:
            self.watch(descriptor, ended)

    def step(self, longest: float) -> bool:
        """Wait at most ``longest`` seconds, and run what is due. Return whether a descriptor was ready."""
        if self._timers:
            longest = min(longest, self._timers[0][0] - time.monotonic())
        watched = self._watched
        ready = [(each, watched[each]) for each, _ in self._poller.poll(max(longest, 0))]
        if self.on_wake is not None:
            self.on_wake()
        for descriptor, handler in ready:
            if watched.get(descriptor) is handler:  # an earlier one may have closed it
                handler()
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            if callback := heapq.heappop(self._timers)[2].callback:
                callback()
        return bool(ready)

    def close(self) -> None:
        with self._waking:
            self._closed = True
            self._poller.close()
            os.close(self._wake_read)
            os.close(self._wake_write)
