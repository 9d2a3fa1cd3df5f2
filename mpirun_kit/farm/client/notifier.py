"""Takes the coordinator's notifications off the engine's thread, to where users' code and streams may wait."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.farm.report.console import Console
from mpirun_kit.farm.tasks.actions import ForConsole, ForFutures
from mpirun_kit.farm.wire.messages import unknown
from mpirun_kit.farm.wire.serial_executor import SerialExecutor, Step

if TYPE_CHECKING:
    from mpirun_kit.farm.actors.mail import MailClient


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
            from mpirun_kit.watch.settings import record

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
