"""Lets the coordinator's work on files be written as sequential code, though the coordinator never waits.

A procedure is a generator. It yields a request, and goes on when the answer has come.
"""

import itertools
import os.path
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

from mpirun_kit.farm.observing.stamps import FileState
from mpirun_kit.farm.state.records import Stamps
from mpirun_kit.farm.tasks.actions import Actions, Look, Size
from mpirun_kit.farm.tasks.tasks import CHECKING, Task
from mpirun_kit.units import printable

# A request for a helper thread, or a function that is given the ticket and sees to the answer itself.
Procedure = Generator[Look | Size | Callable[[int], object], Any, None]


class Procedures:
    """Runs procedures. A task has one at a time, which ends if the task stops being checked."""

    def __init__(self, actions: Actions, home: str) -> None:
        self._actions = actions
        self._home = os.path.join(home, "")
        self._tickets = itertools.count(1)
        self._waiting: dict[int, tuple[Task | None, Procedure]] = {}
        self._ticket_of: dict[Task, int] = {}

    def shown(self, path: str) -> str:
        """A file's name in messages and in the journal. It is relative, so that the farm's directory can move."""
        return printable(path.removeprefix(self._home))

    def stamps(self, paths: Iterable[str], states: Mapping[str, FileState]) -> Stamps:
        """The stamps of these files, by those names. A file that is not there has an empty one."""
        return {self.shown(path): states[path].stamp if path in states else () for path in paths}

    def under_way(self, task: Task) -> bool:
        return task in self._ticket_of

    def start(self, task: Task | None, procedure: Procedure) -> None:
        """Run a procedure, in place of any that the task has."""
        if task is not None:
            self.call_off(task)
        self._resume(task, procedure, None)

    def call_off(self, task: Task) -> None:
        if (ticket := self._ticket_of.pop(task, None)) is not None:
            del self._waiting[ticket]
            self._actions.requests.append(Look(ticket=ticket))  # which takes the place of one that is polled

    def answer(self, ticket: int, answer: object) -> None:
        if (waiting := self._waiting.pop(ticket, None)) is not None:
            task, procedure = waiting
            if task is not None:
                del self._ticket_of[task]
            if task is None or task.state == CHECKING:
                self._resume(task, procedure, answer)

    def _resume(self, task: Task | None, procedure: Procedure, answer: object) -> None:
        try:
            request = procedure.send(answer)
        except StopIteration:
            return
        self._waiting[ticket := next(self._tickets)] = task, procedure
        if task is not None:
            self._ticket_of[task] = ticket
        if callable(request):
            request(ticket)
        else:
            self._actions.requests.append(request._replace(ticket=ticket))
