"""Tasks that name files: their order, whether they must run again, and waits for a file. Errands do the looking."""

from __future__ import annotations

import itertools
import os.path
import pickle
from collections.abc import Callable
from dataclasses import dataclass

from mpirun_kit.farm.core.actions import Actions, FileState, Look, Size
from mpirun_kit.farm.core.graph import waits_for
from mpirun_kit.farm.core.results import Results
from mpirun_kit.farm.core.shapes import Shape
from mpirun_kit.farm.core.tasks import CHECKING, DONE, WAITING, Kind, Place, Task
from mpirun_kit.farm.messages import WAIT, Fault
from mpirun_kit.farm.state import records
from mpirun_kit.farm.values import Packed
from mpirun_kit.units import brief, span

Seen = dict[str, FileState]
_LATE_MAKER = 0.3  # seconds that a task waits for the script to add the one that makes its input
_NEVER = float("inf")


@dataclass(eq=False)
class _Wait:
    task: Task
    path: str
    until: Task | None
    deadline: float
    began: float
    ticket: int = 0
    stale: tuple[int, ...] | None = None  # the file as ``until`` left it before it had to run again
    last_look: bool = False


class Files:
    """``lag`` is how many seconds a file that another node made may take to show."""

    def __init__(self, actions: Actions, results: Results, lag: float, home: str) -> None:
        self._actions, self._results, self._lag = actions, results, lag
        self._home = os.path.join(home, "")
        self._makers: dict[str, Task] = {}
        self._readers: dict[str, list[Task]] = {}  # of files that no task is known to make
        self._gates: dict[Task, float] = {}
        self._tickets = itertools.count(1)
        self._asked: dict[int, tuple[Task, Callable[[Seen], None]]] = {}
        self._ticket_of: dict[Task, int] = {}
        self._old_outputs: dict[Task, Seen] = {}
        self._untils: dict[Task, Task] = {}
        self._waits: dict[Task, list[_Wait]] = {}  # by the task that they wait until
        self.verifying: set[Task] = set()

    def makers_of(self, task: Task) -> list[Task]:
        makers = (self._makers.get(path) for path in task.kind.options.inputs)
        return [maker for maker in dict.fromkeys(makers) if maker and maker.state != DONE]

    def expect(self, task: Task, until: Task | None) -> None:
        """Before the script's task is added."""
        if until is not None:
            self._untils[task] = until
        if any(path not in self._makers for path in task.kind.options.inputs):
            self._gates[task] = self._actions.now + _LATE_MAKER

    def register(self, task: Task, is_child: bool = False) -> None:
        """After a task is added. It may be the maker that earlier tasks did not know of."""
        options = task.kind.options
        for path in options.outputs:
            if (other := self._makers.setdefault(path, task)) is not task and task.state in (WAITING, CHECKING):
                fault = Fault("refused", f"was refused: {other} makes {self._shown(path)} too. Give a file one maker")
                self._results.fail(task, Place(self._actions.now), fault)
                return
            for reader in self._readers.pop(path, ()):
                self._order(reader, task, path)
        for path in options.inputs:
            if path not in self._makers:
                self._readers.setdefault(path, []).append(task)
            elif is_child:
                self._order(task, self._makers[path], path)

    def _order(self, reader: Task, maker: Task, path: str) -> None:
        if maker.state == DONE or waits_for(maker, reader):
            return
        if reader.state == CHECKING and reader.links is not None and reader.links.files is not None:
            started = True
        else:
            started = reader.state not in (WAITING, CHECKING)
        if started:
            message = f"makes {self._shown(path)}, but {reader}, which reads it, did not wait. Add the maker first"
            self._results.note("warning", maker, message)
            return
        if reader.state == CHECKING:
            self.forget(reader)
            reader.move(WAITING)
        self._results.wait_also_for(reader, maker)

    def _shown(self, path: str) -> str:
        """Also the name by which it is stored, so that the farm's directory can move."""
        return path.removeprefix(self._home)

    def _look(self, task: Task, errand: Look, then: Callable[[Seen], None]) -> None:
        self._ticket_of[task] = errand.ticket
        self._asked[errand.ticket] = task, then
        self._actions.errands.append(errand)

    def forget(self, task: Task) -> None:
        """Call off the task's errand."""
        if (ticket := self._ticket_of.pop(task, None)) is not None:
            del self._asked[ticket]
            self._actions.errands.append(Look(ticket, ()))

    def looked(self, ticket: int, seen: Seen) -> None:
        if (asked := self._asked.pop(ticket, None)) is not None:
            task, then = asked
            del self._ticket_of[task]
            if task.state == CHECKING:
                then(seen)

    def prepare(self, task: Task) -> None:
        """The graph has let a task go that needs an errand before it can be reused or run."""
        if task.state != CHECKING or task in self._ticket_of:
            return
        options, now = task.kind.options, self._actions.now
        if task.kind.kind == WAIT:
            self._begin_wait(task)
        elif not options.inputs and not options.outputs:
            self._decide(task, {})
        else:
            awaited = {} if options.always else dict.fromkeys(set(options.inputs) - set(options.outputs))
            paths, gate = (*options.inputs, *options.outputs), self._gates.pop(task, 0)
            errand = Look(next(self._tickets), paths, awaited, not_before=gate, give_up=now + self._lag)
            self._look(task, errand, lambda seen: self._decide(task, seen))

    def _stamps(self, paths: tuple[str, ...], seen: Seen) -> records.Stamps:
        return {self._shown(path): (seen[path].size, seen[path].modified) for path in paths if path in seen}

    def _decide(self, task: Task, seen: Seen) -> None:
        options, results = task.kind.options, self._results
        missing = [path for path in options.inputs if path not in seen and path not in options.outputs]
        if missing and not options.always:
            message = f"lacks its input {self._shown(missing[0])}, and no task has made it. Check the path"
            results.fail(task, Place(self._actions.now), Fault("refused", message))
            return
        stamps = task.linked().files = self._stamps(options.inputs, seen)
        objections = [f"its output {self._shown(path)} is missing" for path in options.outputs if path not in seen]
        if (stored := results.past.finished.get(task.key)) is not None:
            before, names = stored.inputs or {}, map(self._shown, options.inputs)
            objections += [f"its input {name} changed" for name in names if stamps.get(name) != before.get(name)]
        if results.reuse(task, objections[0] if objections else ""):
            return
        if options.outputs:
            self._old_outputs[task] = {path: seen[path] for path in options.outputs if path in seen}
        if task.kind.shape is None:
            self._actions.errands.append(Size(task))
        else:
            results.run(task)

    def sized(self, task: Task, shape: Shape | Fault) -> None:
        if task.state != CHECKING:
            return
        if isinstance(shape, Fault):
            self._results.fail(task, Place(self._actions.now), shape)
        else:
            task.kind = Kind(task.kind.kind, task.kind.options, shape)
            self._results.run(task)

    def verify(self, task: Task, place: Place, value: Packed | None, family: Packed | None) -> None:
        """An attempt has succeeded, which counts only if it made its outputs. A folder need only exist."""
        options, old = task.kind.options, self._old_outputs[task]
        kept = {path for path in old if old[path].changed < 0 or path in options.inputs}
        awaited = {path: None if path in kept else old.get(path) for path in options.outputs}

        def judge(seen: Seen) -> None:
            self.verifying.discard(task)
            if unmade := [path for path, before in awaited.items() if path not in seen or seen[path] == before]:
                names = brief(", ".join(map(self._shown, unmade)))
                left = ", of which only an older version is there" * (unmade[0] in seen)
                fault = Fault("unmade", f"ended well, but did not make its output {names}{left}")
                self._results.retry_or_fail(task, place, fault)
                return
            del self._old_outputs[task]
            rewritten = tuple(path for path in options.inputs if path in awaited)
            task.linked().files = {**(task.linked().files or {}), **self._stamps(rewritten, seen)}
            self._results.succeed(task, place, value, family)

        task.move(CHECKING)
        self.verifying.add(task)
        give_up = self._actions.now + self._lag
        self._look(task, Look(next(self._tickets), options.outputs, dict(awaited), give_up=give_up), judge)

    def _begin_wait(self, task: Task) -> None:
        now, timeout = self._actions.now, task.kind.options.timeout
        if task.payload is None:  # a barrier
            if not self._results.reuse(task):
                self._results.succeed(task, Place(now), None, None)
            task.stamp = 0
            return
        path = os.path.normpath(os.path.join(task.kind.options.cwd or "", task.payload))
        wait = _Wait(task, path, self._untils.pop(task, None), now + (timeout or _NEVER), now)
        if wait.until is not None:
            self._waits.setdefault(wait.until, []).append(wait)
        self._advance(wait)

    def tick(self) -> None:
        """Act on the tasks that waits last until."""
        for until, waits in list(self._waits.items()):
            if until.settled or not waits[0].ticket:
                for wait in waits:
                    self._advance(wait)
            if until.settled:
                del self._waits[until]

    def _advance(self, wait: _Wait) -> None:
        task, until, results = wait.task, wait.until, self._results
        ended = until is not None and until.settled
        if task.state != CHECKING or wait.last_look or (wait.ticket and not ended):
            return
        undecided = until is not None and not ended and until.key in results.past.finished
        if undecided and self._actions.now < wait.deadline:
            return  # whether a file that is there counts depends on whether its maker runs again
        if not wait.ticket:
            wait.ticket = next(self._tickets)
            wait.stale = self._stale(wait)
        give_up = wait.deadline
        if until is not None and ended:
            wait.last_look, wait.stale = True, None if until.ok else wait.stale
            give_up = 0 if until in results.reused or not until.ok else min(give_up, self._actions.now + self._lag)
        errand = Look(wait.ticket, (wait.path,), {wait.path: wait.stale}, give_up=give_up)
        self._look(task, errand, lambda seen: self._end_wait(wait, seen))

    def _stale(self, wait: _Wait) -> tuple[int, ...] | None:
        past, key, until = self._results.past, wait.task.key, wait.until
        if until is None or until in self._results.reused:
            return None
        stamps = past.stale.get(key)
        if (until in self._results.redone or until.key in past.finished) and key in past.finished:
            stamps = past.finished[key].inputs
            self._results.write(records.End(wait.task.id, "stale", self._actions.now, inputs=stamps))
        return (stamps or {}).get(self._shown(wait.path))

    def _end_wait(self, wait: _Wait, seen: Seen) -> None:
        task, until, results, now = wait.task, wait.until, self._results, self._actions.now
        stamps, name = self._stamps((wait.path,), seen), self._shown(wait.path)
        stored = results.past.finished.get(task.key)
        unchanged = stored is not None and (stored.inputs == stamps if stamps else until in results.reused)
        if stamps.get(name, ()) == wait.stale:
            stamps = {}
        elif unchanged and results.reuse(task):
            return
        place = Place(now, wait.began, waited="file")
        if stamps:
            task.linked().files = stamps
            results.succeed(task, place, pickle.dumps(task.payload, 5), None)
        elif until is None or not wait.last_look:
            timeout = span(task.kind.options.timeout or 0)
            results.fail(task, place, Fault("timeout", f"gave up: {name} did not appear within {timeout}"))
        else:
            how = "ended" if until.ok else "did not succeed"
            results.fail(task, place, Fault("unmade", f"gave up: {brief(str(until), 120)} {how}, and made no {name}"))
