"""How a task's outcome reaches the caller: by its Future or, if nobody asks that, at the farm's end."""

from __future__ import annotations

import contextlib
import pickle
import threading
from concurrent.futures import Future, InvalidStateError
from concurrent.futures import TimeoutError as FutureTimeout
from typing import Any

from mpirun_kit.errors import FarmStopped, TaskFailed
from mpirun_kit.farm import packing
from mpirun_kit.farm.engine import Engine
from mpirun_kit.farm.graph import retrieve
from mpirun_kit.farm.task import CANCELLED, Task
from mpirun_kit.process import signals
from mpirun_kit.units import brief, counted


class TaskFuture(packing.Handle, Future[Any]):
    """Done when its task, and all that the task added, have ended. It can be an argument of a later task."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine
        self._task: Task

    def _identity(self) -> str:
        return self._task.key

    def cancel(self) -> bool:
        """Cancel the task unless it has started. Tasks that wait for it are skipped."""
        engine, answered = self._engine, threading.Event()
        if self.running() or self.done():
            return self.cancelled()

        def answer(withdrawn: bool) -> None:
            if withdrawn:
                self._give_up()
            answered.set()

        if threading.current_thread() is not engine.thread:
            engine.post(lambda: engine.coordinator.withdraw(self._task, answer))
            while not answered.wait(0.1) and not engine.ended.is_set():
                pass
        elif self._task.id and not self._task.attempts:  # in a callback, which cannot wait for an agent
            engine.coordinator.withdraw(self._task, answer)
        return self.cancelled()

    def _give_up(self) -> None:
        if not self.done() and Future.cancel(self):
            self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        while timeout is None and not self.done():  # as signals.wait does
            with contextlib.suppress(FutureTimeout):
                super().exception(signals.WAKE)
        if (error := super().exception(timeout)) is not None:
            retrieve([self._task.source])
        return error

    def began(self) -> None:
        if not self.running() and not self.done():
            self.set_running_or_notify_cancel()

    def settled(self, task: Task) -> None:
        source = task.source
        if task.state == CANCELLED:
            self._give_up()
        elif source.value is None:
            trouble = source.troubled()
            assert trouble.fault is not None
            self.set_exception(packing.exception_for(str(source), trouble.fault, trouble.host))
        else:
            try:
                value = pickle.loads(source.value)
            except Exception as error:
                failure = TaskFailed(f"{task} returned a result that cannot be unpickled here: {error!r}")
                self._engine.unreadable.append((source, failure))
                self.set_exception(failure)
            else:
                self.set_result(value)

    def abandoned(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.set_exception(error)

    def __repr__(self) -> str:
        return repr(self._task)


def failure_of(engine: Engine, resumable: bool) -> BaseException | None:
    """What stopped the farm, or else the failures that nobody retrieved."""
    if isinstance(engine.error, FarmStopped):
        return FarmStopped(f"The farm {engine.error}, with work left.{' Run it again to resume.' * resumable}")
    if engine.error is not None:
        return engine.error
    unseen = [task for task in engine.ledger.failures if not task.troubled().retrieved]
    faults = [(str(t), t.trouble.fault, t.trouble.host) for t in unseen if t.trouble and t.trouble.fault]
    count = len(faults)
    for mapping in engine.coordinator.mappings:
        if mapping.first_failure and not mapping.retrieved:
            faults.append((f"{mapping.key}[{mapping.first_failure[0]}]", mapping.first_failure[1], ""))
            count += mapping.failed
    others = [error for task, error in engine.unreadable if not task.troubled().retrieved]
    others += engine.coordinator.directory.errors + engine.late_errors
    if not faults:
        return others[0] if others else None
    lines = [f"  {brief(name)} {fault.message}" for name, fault, _ in faults[:10]] + [f"  {e}" for e in others[:5]]
    skipped = f", and {engine.ledger.counts['skipped']:,} skipped" * bool(engine.ledger.counts["skipped"])
    failure = TaskFailed(
        "\n".join([f"{counted(count, 'task')} failed with nobody retrieving the failure{skipped}:", *lines])
    )
    failure.__cause__ = packing.exception_for(*faults[0])
    return failure
