"""Tasks that wait for a file, and that must not take an earlier forecast's file for this one's."""

import pickle
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from mpirun_kit.farm.core.actions import Actions, Look
from mpirun_kit.farm.core.lookups import Lookups, Seen
from mpirun_kit.farm.core.results import Results
from mpirun_kit.farm.core.tasks import CHECKING, WAITING, Place, Task
from mpirun_kit.farm.state import records
from mpirun_kit.farm.wire.messages import Fault
from mpirun_kit.units import brief, span

_NEVER = float("inf")


@dataclass(eq=False)
class _Wait:
    task: Task
    path: str
    until: Task | None
    deadline: float
    began: float
    recalled: bool = False
    looking: bool = False
    last_look: bool = False
    stale: tuple[int, ...] | None = None  # the file as ``until`` left it before it had to run again
    outdated: bool = False  # and it was made from other inputs, so it never counts


class Awaited(NamedTuple):
    """The payload of a wait."""

    path: str
    given: str  # as the script named it, which is the wait's result


class Waits:
    """A finished wait is stored with the digest and the inputs of its ``until``, which may itself never finish.

    ``verifying`` holds the tasks that have run, and whose outputs are being looked for.
    """

    def __init__(
        self, actions: Actions, results: Results, lookups: Lookups, verifying: Container[Task], lag: float
    ) -> None:
        self._actions, self._results, self._lookups = actions, results, lookups
        self._verifying = verifying
        self._lag = lag
        self._untils: dict[Task, Task] = {}
        self._by_until: dict[Task, list[_Wait]] = {}

    def expect(self, task: Task, until: Task) -> None:
        """Before the wait is added."""
        self._untils[task] = until
        task.digest = until.digest

    def begin(self, task: Task) -> None:
        now, timeout = self._actions.now, task.spec.options.timeout
        wait = _Wait(task, task.payload.path, self._untils.pop(task, None), now + (timeout or _NEVER), now)
        if wait.until is not None:
            self._by_until.setdefault(wait.until, []).append(wait)
        self._advance(wait)

    def tick(self) -> None:
        """Act on the tasks that waits last until."""
        for until, waits in list(self._by_until.items()):
            for wait in waits:
                self._advance(wait)
            if until.settled:
                del self._by_until[until]

    def _advance(self, wait: _Wait) -> None:
        task, until, now = wait.task, wait.until, self._actions.now
        ended = until is not None and until.settled
        if task.state != CHECKING or wait.last_look:
            return
        if wait.recalled:  # if it is not yet looking, it will when it knows what is stale
            if wait.looking and ended:
                self._look(wait)
            return
        if until is not None and self._undecided(task, until) and now < wait.deadline:
            return
        wait.recalled = True
        if until is not None:
            self._recall(wait, until)
        else:
            self._look(wait)

    def _look(self, wait: _Wait) -> None:
        task, until, give_up = wait.task, wait.until, wait.deadline
        wait.looking = True
        if until is not None and until.settled:
            wait.last_look = True
            may_still_show = until.ok and until not in self._results.reused
            give_up = min(give_up, self._actions.now + self._lag) if may_still_show else 0
        request = Look(self._lookups.ticket(task), (wait.path,), {wait.path: wait.stale}, give_up=give_up)
        self._lookups.look(task, request, lambda seen: self._end(wait, seen))

    def _undecided(self, task: Task, until: Task) -> bool:
        """Whether a file that is there counts depends on whether its producer runs again, and on what."""
        finished = self._results.past.finished
        before_start = until.state in (WAITING, CHECKING) and until not in self._verifying
        return before_start and (task.key in finished or until.key in finished)

    def _recall(self, wait: _Wait, until: Task) -> None:
        """Find out whether an earlier run has left a stale file, and then look for one that is not."""
        results = self._results
        task = wait.task
        name = self._lookups.shown(wait.path)
        stored = results.past.finished.get(task.key)
        noted = results.past.stale.get(task.key)
        differs = until in results.redone or until.key in results.past.finished
        if stored is not None:
            rests_on_newer = until.links is not None and until.links.basis > stored.position
            wait.outdated = rests_on_newer or self._inputs_differ(stored.inputs or {}, until, name)
            differs = differs or wait.outdated or stored.digest != until.digest
        if until in results.reused:
            known = noted or (stored and stored.inputs) or {}
            wait.stale = known.get(name) if wait.outdated else None
        elif noted is not None and until not in results.redone and not self._inputs_differ(noted, until, name):
            wait.stale = noted.get(name)  # what is newer is from a run of this same task that was cut short
        elif differs:
            request = Look(self._lookups.ticket(task), (wait.path,))
            self._lookups.look(task, request, lambda seen: self._note_stale(wait, seen))
            return
        self._look(wait)

    def _note_stale(self, wait: _Wait, seen: Seen) -> None:
        """``until`` may have started, so its file is stale only if it was there before this run."""
        name, now = self._lookups.shown(wait.path), self._actions.now
        stored = self._results.past.finished.get(wait.task.key)
        stamps = self._lookups.stamps((wait.path,), seen)
        if (found := seen.get(wait.path)) is not None:
            seen_before = stored is not None and (stored.inputs or {}).get(name) == stamps[name]
            if seen_before or max(found.modified, found.changed) < self._actions.began * 1e9:
                wait.stale = stamps[name]
                inputs = {**self._inputs_of(wait.until), **stamps}
                self._results.write(records.End(wait.task.id, "stale", now, inputs=inputs))
        self._look(wait)

    def _inputs_differ(self, before: records.Stamps, until: Task, name: str) -> bool:
        now = self._inputs_of(until)
        return any(now.get(other, stamp) != stamp for other, stamp in before.items() if other != name)

    def _inputs_of(self, until: Task | None) -> records.Stamps:
        """Without those that it changes itself."""
        if until is None or until.links is None or until.links.files is None:
            return {}
        own = set(map(self._lookups.shown, until.spec.options.outputs))
        return {name: stamp for name, stamp in until.links.files.items() if name not in own}

    def _end(self, wait: _Wait, seen: Seen) -> None:
        task, until, results = wait.task, wait.until, self._results
        name = self._lookups.shown(wait.path)
        stamp = self._lookups.stamps((wait.path,), seen).get(name)
        place = Place(self._actions.now, wait.began, waited="file")
        is_old = stamp is not None and stamp == wait.stale
        if is_old and until is not None and wait.last_look and until.ok and not wait.outdated:
            is_old = False  # a model that restarts does not write its earlier hours again
            results.note("warning", task, f"takes the {name} of an earlier run, since {until} did not write it again")
        if is_old:
            results.fail(task, place, self._fault(wait, f"new {name}"))
        elif self._is_as_before(wait, stamp) and results.reuse(task):
            return
        elif stamp is None:
            results.fail(task, place, self._fault(wait, name))
        else:
            task.linked().files = {**self._inputs_of(until), name: stamp}
            results.succeed(task, place, pickle.dumps(task.payload.given, 5), None)

    def _is_as_before(self, wait: _Wait, stamp: tuple[int, int] | None) -> bool:
        """The file of a forecast that is reused may have been cleared away since."""
        if (stored := self._results.past.finished.get(wait.task.key)) is None:
            return False
        if stamp is None:
            return wait.until in self._results.reused and not wait.outdated
        return (stored.inputs or {}).get(self._lookups.shown(wait.path)) == stamp

    def _fault(self, wait: _Wait, lacking: str) -> Fault:
        if wait.until is None or not wait.last_look:
            return Fault(
                "timeout", f"gave up: {lacking} did not appear within {span(wait.task.spec.options.timeout or 0)}"
            )
        how = "ended" if wait.until.ok else "did not succeed"
        advice = ". The one that is there was made from other inputs; touch it if it still holds"
        message = f"gave up: {brief(str(wait.until), 120)} {how}, and made no {lacking}"
        return Fault("unmade", message + advice * (wait.outdated and wait.until.ok))
