"""How a task's outcome reaches the caller: by its Future or, if nobody asks that, at the farm's end."""

import contextlib
import threading
from concurrent.futures import CancelledError, Future, InvalidStateError
from concurrent.futures import TimeoutError as FutureTimeout
from concurrent.futures._base import FINISHED
from typing import Any

from mpirun_kit.errors import FarmError, FarmStopped, StateLost, TaskFailed
from mpirun_kit.farm.client.notifier import Notifier
from mpirun_kit.farm.engine.event_thread import Engine
from mpirun_kit.farm.functions import pickles
from mpirun_kit.farm.tasks.graph import retrieve
from mpirun_kit.farm.tasks.tasks import CANCELLED, SKIPPED, OnDisk, Task
from mpirun_kit.farm.wire import blobs
from mpirun_kit.farm.wire.messages import WAIT, WOULD_RUN
from mpirun_kit.farm.wire.serial_executor import CallbackFuture
from mpirun_kit.process import signals
from mpirun_kit.units import brief, counted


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
