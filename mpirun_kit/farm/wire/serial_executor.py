"""A thread that runs what it is given in order, so that whoever gives it need not wait."""

from __future__ import annotations

import _thread
import functools
import queue
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures._base import PENDING
from typing import Any

Step = Callable[[], object]


class SerialExecutor:
    """Runs steps in order, on one thread.

    Its thread starts with the first step. A step that raises is reported, and the next one runs.
    """

    def __init__(self, name: str) -> None:
        self._steps: queue.SimpleQueue[Step | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._run, name=f"mpirun_kit {name}", daemon=True)
        self._lock = threading.RLock()
        self._started = self._closed = False
        self.ended = threading.Event()

    def put(self, step: Step) -> None:
        """Queue a step. Once the executor is closed, the step runs here and now."""
        with self._lock:
            if not self._closed:
                self._steps.put(step)
                if not self._started:
                    self._started = True
                    self.thread.start()
                return
        step()

    def close(self) -> None:
        """Let the thread end. ``ended`` is set once the steps so far have run."""
        with self._lock:
            self._closed = True
            self._steps.put(None)
            if not self._started:
                self.ended.set()

    def _run(self) -> None:
        try:
            while (step := self._steps.get()) is not None:
                try:
                    step()
                except BaseException:  # even sys.exit in a user's callback must not strand the others
                    traceback.print_exc()
                del step  # it may hold a large result
        finally:
            self.ended.set()


class _Condition(_thread.RLock):  # type: ignore[misc]
    """What a Future needs of ``threading.Condition``, which would take half of a call's memory."""

    _waiters: tuple[threading.Lock, ...] = ()

    def wait(self, timeout: float | None = None) -> None:
        (waiter := threading.Lock()).acquire()
        self._waiters += (waiter,)
        self.release()
        try:
            waiter.acquire(timeout=-1 if timeout is None else max(timeout, 0))
        finally:
            self.acquire()
            self._waiters = tuple(each for each in self._waiters if each is not waiter)

    def notify_all(self) -> None:
        if waiters := self._waiters:
            self._waiters = ()
            for waiter in waiters:
                waiter.release()


class CallbackFuture(Future[Any]):
    """A Future whose done-callbacks run on a serial executor, so that one that waits holds up only other callbacks."""

    def __init__(self, callbacks: SerialExecutor) -> None:
        self._condition, self._state = _Condition(), PENDING  # type: ignore[assignment]
        self._result = self._exception = None
        self._waiters = []
        self._done_callbacks: list[object] = []
        self._executor = callbacks

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        if self.done():
            super().add_done_callback(fn)
        else:
            call_now = functools.partial(Future.add_done_callback, self, fn)  # which logs an exception as usual
            super().add_done_callback(lambda _: self._executor.put(call_now))
