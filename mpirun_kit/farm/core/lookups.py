"""The requests that look at files, and the names under which files are stored."""

import itertools
import os.path
from collections.abc import Callable, Iterable, Mapping

from mpirun_kit.farm.core.actions import Actions, FileState, Look, Seen
from mpirun_kit.farm.core.tasks import CHECKING, Task
from mpirun_kit.farm.state.records import Stamps
from mpirun_kit.units import printable


class Lookups:
    """Calls back with each answer. A task has one request at a time, and a new one takes the place of the last."""

    def __init__(self, actions: Actions, home: str) -> None:
        self._actions = actions
        self._home = os.path.join(home, "")
        self._tickets = itertools.count(1)
        self._asked: dict[int, tuple[Task | None, Callable[[Seen], None]]] = {}
        self._ticket_of: dict[Task, int] = {}

    def shown(self, path: str) -> str:
        """Also the name by which it is stored, so that the farm's directory can move."""
        return printable(path.removeprefix(self._home))

    def stamps(self, paths: Iterable[str], states: Mapping[str, FileState]) -> Stamps:
        """A file that is not there has an empty one."""
        return {self.shown(path): states[path].stamp if path in states else () for path in paths}

    def under_way(self, task: Task) -> bool:
        return task in self._ticket_of

    def look(self, task: Task | None, request: Look, then: Callable[[Seen], None]) -> None:
        ticket = next(self._tickets)
        if task is not None:
            self.call_off(task)
            self._ticket_of[task] = ticket
        self._asked[ticket] = task, then
        self._actions.requests.append(request._replace(ticket=ticket))

    def later(self, task: Task | None, when: float, then: Callable[[], None]) -> None:
        self.look(task, Look(not_before=when), lambda _: then())

    def call_off(self, task: Task) -> None:
        if (ticket := self._ticket_of.pop(task, None)) is not None:
            del self._asked[ticket]
            self._actions.requests.append(Look(ticket=ticket))

    def answered(self, ticket: int, seen: Seen) -> None:
        if (asked := self._asked.pop(ticket, None)) is not None:
            task, then = asked
            if task is not None:
                del self._ticket_of[task]
            if task is None or task.state == CHECKING:
                then(seen)
