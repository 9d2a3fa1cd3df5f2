"""The requests that look at a task's files, one at a time for each task."""

import itertools
import os.path
from collections.abc import Callable, Iterable

from mpirun_kit.farm.core.actions import Actions, FileState, Look
from mpirun_kit.farm.core.tasks import CHECKING, Task
from mpirun_kit.farm.state import records
from mpirun_kit.units import printable

Seen = dict[str, FileState]


class Lookups:
    def __init__(self, actions: Actions, home: str) -> None:
        self._actions = actions
        self._home = os.path.join(home, "")
        self._tickets = itertools.count(1)
        self._asked: dict[int, tuple[Task, Callable[[Seen], None]]] = {}
        self._ticket_of: dict[Task, int] = {}

    def shown(self, path: str) -> str:
        """Also the name by which it is stored, so that the farm's directory can move."""
        return printable(path.removeprefix(self._home))

    def stamps(self, paths: Iterable[str], seen: Seen) -> records.Stamps:
        return {self.shown(path): (seen[path].size, seen[path].modified) for path in paths if path in seen}

    def ticket(self, task: Task) -> int:
        """For the task's next blocking request, which takes the place of one that is under way."""
        return self._ticket_of.get(task) or next(self._tickets)

    def under_way(self, task: Task) -> bool:
        return task in self._ticket_of

    def look(self, task: Task, request: Look, then: Callable[[Seen], None]) -> None:
        self._ticket_of[task] = request.ticket
        self._asked[request.ticket] = task, then
        self._actions.requests.append(request)

    def call_off(self, task: Task) -> None:
        if (ticket := self._ticket_of.pop(task, None)) is not None:
            del self._asked[ticket]
            self._actions.requests.append(Look(ticket, ()))

    def answered(self, ticket: int, seen: Seen) -> None:
        if (asked := self._asked.pop(ticket, None)) is not None:
            task, then = asked
            del self._ticket_of[task]
            if task.state == CHECKING:
                then(seen)
