"""How a task's outcome reaches the caller: by its Future or, if nobody asks, at the farm's end or in the exit status.

Notifications leave the engine's thread for others, on which users' code and streams may wait.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from concurrent.futures import TimeoutError as FutureTimeout
from concurrent.futures._base import FINISHED
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any

from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.errors import FarmError, FarmStopped, StateLost, TaskFailed
from mpirun_kit.farm.engine.event_thread import Engine
from mpirun_kit.farm.functions import pickles
from mpirun_kit.farm.report.console import Console
from mpirun_kit.farm.tasks.actions import ForConsole, ForFutures
from mpirun_kit.farm.tasks.ready_queue import retrieve
from mpirun_kit.farm.tasks.tasks import CANCELLED, SKIPPED, OnDisk, Task
from mpirun_kit.farm.wire import blobs
from mpirun_kit.farm.wire.messages import WAIT, WOULD_RUN, unknown
from mpirun_kit.farm.wire.serial_executor import CallbackFuture, SerialExecutor, Step
from mpirun_kit.process import signals
from mpirun_kit.units import brief, counted

if TYPE_CHECKING:
    from mpirun_kit.farm.actors import MailClient


@functools.cache
def report_stops() -> None:
    """A ``FarmStopped`` that the script does not catch ends it with 75, as a command file's farm does."""
    usual = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if not isinstance(error, FarmStopped):
            usual(kind, error, traceback)
            return
        print(f"mpirun-kit: {'' if str(error)[:1].isupper() else 'The farm '}{error}", file=sys.stderr)
        if not (sys.flags.inspect or hasattr(sys, "ps1")):
            raise SystemExit(os.EX_TEMPFAIL)

    sys.excepthook = hook


def replace_exit_status(status: int) -> None:
    """For a handler of ``atexit``, which Python gives no way to do that.

    ``os._exit`` would lose what open files have buffered, and a fork would lose the handlers that check their pid. A
    failed last flush gives only 120, where a job may requeue on 75. A handler of C's runs after Python has closed all.
    """
    import ctypes

    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(status), None)


class FutureContext:
    """What the Futures of one farm share."""

    def __init__(self, engine: Engine, notifier: Notifier, is_dry: bool) -> None:
        self.engine, self.notifier, self.is_dry = engine, notifier, is_dry
        self.retrieved: set[Task] = set()  # whose failures somebody has seen
        self.unreadable: dict[Task, BaseException] = {}  # whose results could not be unpickled
        self.may_hold = threading.Event()  # set while the engine may be holding a reader back for its file's producer

    def script_waits(self) -> None:
        if self.may_hold.is_set():
            self.may_hold.clear()
            self.engine.post(self.engine.coordinator.files.release)

    def failure(self, resumable: bool) -> BaseException | None:
        """What stopped the farm, or else the failures that nobody retrieved."""
        outcome = self.engine.outcome
        if isinstance(outcome.error, FarmStopped) and not isinstance(outcome.error, StateLost):
            advice = "Run it again to resume." if resumable else ""
            sentences = f"The farm {outcome.error}, with work left.", outcome.cut_off.sentence("task"), advice
            return FarmStopped(" ".join(filter(None, sentences)))
        if outcome.error is not None:
            return pickles.opened(outcome.error)
        retrieve([task.source for task in self.retrieved.copy()])
        states = [(str(task), task.failure_state()) for task in outcome.failures]
        faults = [(name, each.fault, each.host) for name, each in states if each.fault and not each.retrieved]
        count = len(faults)
        for mapping in outcome.maps:
            if mapping.first_failure and not mapping.sink.retrieved:
                index, fault = mapping.first_failure
                faults.append((f"{mapping.name}[{index}]", fault, ""))
                count += mapping.failed
        others = [error for task, error in self.unreadable.items() if task not in self.retrieved]
        others += map(pickles.opened, outcome.others)
        if post := self.notifier.post:
            others += post.unread_failures.copy().values()
        if lost := self.notifier.console.lost:
            others.append(FarmError(f"The farm {lost}."))
        if not faults:
            return others[0] if others else None
        lines = [f"  {brief(name)} {fault.message}" for name, fault, _ in faults[:10]] + [f"  {e}" for e in others[:5]]
        skipped = f", and {outcome.counts[SKIPPED]:,} skipped" if outcome.counts[SKIPPED] else ""
        head = f"{counted(count, 'task')} failed with nobody retrieving the failure{skipped}:"
        failure = TaskFailed("\n".join([head, *lines]))
        failure.__cause__ = pickles.exception_for(*faults[0])
        return failure


class TaskFuture(pickles.Handle, CallbackFuture):
    """Done when its task, and all that the task added, have ended. It can be an argument of a later task."""

    task: Task
    position: str  # which call of its function it is
    _answered: threading.Event | None = None  # when the coordinator has answered ``cancel``

    def __init__(self, home: FutureContext) -> None:
        CallbackFuture.__init__(self, home.notifier.callbacks)
        self.home = home

    def keys(self) -> tuple[str, str]:
        return self.task.key, self.position

    def cancel(self) -> bool:
        """Cancel the task unless it has started. Tasks that wait for it are skipped."""
        with self._condition:
            if self.running() or self.done():
                return self.cancelled()
            answered = self._answered = self._answered or threading.Event()
        self.home.engine.post(self.home.engine.coordinator.cancel, self.task, self)
        while not answered.wait(signals.WAKE) and not self.done():
            pass
        return self.cancelled()

    def result(self, timeout: float | None = None) -> Any:
        if self._state != FINISHED or self._exception is not None:
            self.exception(timeout)
            return super().result(0)
        self.task.is_read = True
        return self._result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self.home.script_waits()
        while timeout is None and not self.done():  # as signals.wait does
            with contextlib.suppress(FutureTimeout):
                super().exception(signals.WAKE)
        if (error := super().exception(timeout)) is not None:
            self.home.retrieved.add(self.task)
            if isinstance(error, pickles.EndOfDryRun):
                raise error
        self.task.is_read = True
        return error

    # Notifications, on the results' thread.

    def began(self) -> None:
        if not self.running() and not self.done():
            self.set_running_or_notify_cancel()

    def withdrawn(self, cancelled: bool) -> None:
        if cancelled:
            self._give_up()
        else:
            self.began()
        if self._answered is not None:
            self._answered.set()

    def _give_up(self) -> None:
        if self.done():
            return
        if Future.cancel(self):
            self.set_running_or_notify_cancel()
        else:  # it had run, and was waiting for a retry
            self.set_exception(CancelledError())

    def settled(self, task: Task, value: blobs.Packed | OnDisk | None) -> None:
        if task.state == CANCELLED:
            self._give_up()
        elif self.home.is_dry and value is not None and not (task.source.is_reused or task.spec.kind == WAIT):
            self.set_exception(pickles.exception_for(str(task.source), WOULD_RUN))
        elif value is None:
            failure = task.source.failure
            assert failure is not None and failure.fault is not None
            self.set_exception(pickles.exception_for(str(task.source), failure.fault, failure.host))
        else:
            try:
                result = blobs.loads(self.home.engine.fetch(value.data) if isinstance(value, OnDisk) else value)
            except BaseException as error:  # unpickling may even call sys.exit
                unreadable = TaskFailed(f"{task} returned a result that cannot be unpickled here: {error!r}")
                self.home.unreadable[task] = unreadable
                self.set_exception(unreadable)
            else:
                self.set_result(result)

    def abandoned(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.set_exception(pickles.opened(error))

    def __repr__(self) -> str:
        return repr(self.task)


def logger_levels() -> dict[str, int]:
    """The levels of the script's loggers, or nothing if none has a handler."""
    named = {
        name: each for name, each in logging.root.manager.loggerDict.copy().items() if isinstance(each, logging.Logger)
    }
    loggers = {"": logging.root, **named}
    if all(isinstance(handler, logging.NullHandler) for logger in loggers.values() for handler in logger.handlers):
        return {}
    return {name: logger.level for name, logger in loggers.items() if logger.level or not name}


def _handle_record(fields: dict[str, Any], handled: list[str]) -> None:
    """Log a worker's record as ``Logger.handle`` does, but not again for loggers that had handlers there."""
    record = logging.makeLogRecord(fields)
    first = logging.getLogger(record.name)
    if not handled:
        first.handle(record)
        return
    logger: logging.Logger | None = first
    while logger is not None:
        if logger.name not in handled:
            for handler in logger.handlers:
                if record.levelno >= handler.level:
                    handler.handle(record)
        logger = logger.parent if logger.propagate else None


_STALLED = 0.5  # seconds without a write, after which the reader is taken to have paused
_LAST_CHANCE = 2.0  # seconds for each thread, when the farm is being stopped
_WAKE_ABOVE = 1 << 20  # bytes
_RECORD = 500  # bytes that a record of ``logging`` counts as


class Notifier:
    """Completes Futures, prints output and calls plugins, each on its own thread."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self.post: MailClient | None = None
        self.callbacks = SerialExecutor("callbacks")
        self._results = SerialExecutor("results")
        self._printer = SerialExecutor("output")
        self._hooks = registry().has("event")
        self._given = self._written = 0  # bytes; each is changed by one thread only
        self._printed = threading.Event()  # for the latest output
        self._printed.set()
        self._wake: Callable[[], object] = lambda: None

    @property
    def unread(self) -> int:
        return self._given - self._written

    @property
    def on_own_thread(self) -> bool:
        return threading.current_thread() in (self.callbacks.thread, self._results.thread, self._printer.thread)

    def attach(self, wake: Callable[[], object]) -> None:
        self._wake = wake

    def flush_mail(self) -> None:
        if self.post is not None:
            self.post.flush()

    def notify(self, for_futures: list[ForFutures], for_console: list[ForConsole]) -> None:
        if for_console and (shown := [notification for notification in for_console if self._route(notification)]):
            size = sum(len(each[3]) if each[0] == "output" else _RECORD for each in shown)
            if self._printed.is_set():
                self.console.moved_at = time.monotonic()
            self._given += size
            self._printed = threading.Event()
            self._printer.put(partial(self._print, shown, size, self._printed))
        if self.post is not None:
            for notification in for_futures:
                if notification[0] == "mail":
                    self.post.receive(notification[1])
        if for_futures:
            self.after_output(partial(_resolve, for_futures))

    def _route(self, notification: ForConsole) -> bool:
        """Return whether it is for the console."""
        if notification[0] == "event":
            if self._hooks:
                self.callbacks.put(partial(registry().emit, *notification[1:]))
            return notification[1] in self.console.shown
        if notification[0] == "verdict":
            from mpirun_kit.watch.watcher import record

            record(*notification[1:])
            return False
        return notification[0] != "progress" or (self.console.shows_progress and self._printed.is_set())

    def _print(self, notifications: list[ForConsole], size: int, printed: threading.Event) -> None:
        console = self.console
        try:
            for notification in notifications:
                if notification[0] == "output":
                    console.output(*notification[1:])
                elif notification[0] == "event":
                    console.event(*notification[1:])
                elif notification[0] == "progress":
                    console.progress(notification[1])
                elif notification[0] == "record":
                    _handle_record(*notification[1:])
                console.moved_at = time.monotonic()
        finally:
            was_behind = self.unread > _WAKE_ABOVE
            self._written += size
            printed.set()
            if was_behind:
                self._wake()

    def after_output(self, step: Step) -> None:
        """Run a step on the results' thread once what tasks have printed is out, or its reader has paused."""
        printed = self._printed

        def wait_and_run() -> None:
            while not printed.is_set() and not self._stalled:
                printed.wait(0.05)
            step()

        self._results.put(wait_and_run)

    @property
    def _stalled(self) -> bool:
        return time.monotonic() - self.console.moved_at > _STALLED

    def close(self, error: BaseException | None) -> None:
        if self.post is not None:
            self.post.close(f"the farm {error or 'has been shut down'}.")
        if self.console.shows_progress and self._given:
            self._printer.put(self.console.close)
        self._printer.close()
        self._results.close()

    def wait(self, impatient: Callable[[], bool]) -> None:
        for executor in (self._results, self.callbacks, self._printer):
            executor.close()
            leave_by = float("inf")
            while not executor.ended.wait(0.1) and time.monotonic() < leave_by:
                if impatient():
                    leave_by = min(leave_by, time.monotonic() + _LAST_CHANCE)
        if not self._printer.ended.is_set() and not self.console.lost:
            self.console.lost = "ended before all of its tasks' output had been read"


def _resolve(notifications: list[ForFutures]) -> None:
    for notification in notifications:
        if notification[0] == "settled":
            notification[1].settled(notification[2], notification[3])
        elif notification[0] == "items":
            notification[1].arrived(notification[2], notification[3])
        elif notification[0] == "began":
            notification[1].began()
        elif notification[0] == "withdrawn":
            notification[1].withdrawn(notification[2])
        elif notification[0] == "abandoned":
            notification[1].abandoned(notification[2])
        elif notification[0] != "mail":
            unknown(notification)
