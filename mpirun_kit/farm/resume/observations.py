"""Records what tasks did to files, names the races between them, and says which makers must run again."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from msgspec import structs

from mpirun_kit.farm.observing.states import FOLDER
from mpirun_kit.farm.resume.expected import Expected, Maker, Period, is_append
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.file_index import is_listing
from mpirun_kit.farm.state.fingerprint import same_state
from mpirun_kit.farm.state.records import Stamp, Stamps, Trace
from mpirun_kit.farm.tasks.tasks import Links, Task
from mpirun_kit.farm.wire.messages import CALL, Observed

if TYPE_CHECKING:
    from mpirun_kit.farm.state.disk import Disk
    from mpirun_kit.farm.state.journal import Journal


class Race(NamedTuple):
    """Another task used a file while it was being changed. ``is_stale``: that task's result had been reused."""

    file: str
    other: str
    key: str
    is_stale: bool = False


class _Reader(NamedTuple):
    name: str
    key: str
    id: int
    period: Period
    is_reused: bool


def _overlap(earlier: Period, later: Period) -> bool:
    """Whether they overlap by both clocks, since the nodes' may differ, and the coordinator hears late."""
    return earlier.end > later.start and earlier.recorded > later.handed_out


class Observations:
    """What this run's tasks did to files.

    ``variables`` stores those that a task's scripts name, and returns the number of that basis.
    """

    def __init__(self, journal: Journal, variables: Callable[[Task, Observed], int]) -> None:
        self._journal, self._index, self._variables = journal, journal.past.files, variables
        self.expected = Expected(journal.past)
        self._orders = itertools.count()
        self._readers: dict[int, _Reader] = {}  # the last of each version of a file
        self._rewritten: set[str] = set()  # by several tasks
        self._tried: set[str] = set()  # at the end of the work
        self.repeats: dict[Task, Maker] = {}  # that are under way
        self._repeat_of: dict[Maker, Task] = {}
        self._repeated: dict[str, tuple[Stamp, Period]] = {}

    def trace(self, task: Task, observed: Observed) -> Trace:
        new = records.Files()
        used, left = (self._index.numbers(each, new) for each in (observed.used, observed.left))
        if new.files or new.listed:
            self._journal.write(new)
        variables = self._variables(task, observed) if observed.used else 0
        return Trace(used, left, variables, observed.unobserved, observed.objection)

    def refreshed(self, trace: Trace, disk: Disk, variables: int) -> Trace:
        """The trace with each file that differs as it is now, for a result that is kept whatever has changed."""
        new, numbers = records.Files(), [list(trace.used), list(trace.left)]
        places = (*enumerate(trace.used), *enumerate(trace.left))
        for (at, number), (is_output, name, why) in zip(places, self.expected.verdicts(trace, disk), strict=True):
            if why and not is_append(stamp := self._index[number][1]):
                now = (stamp[0], *disk.stamps[name]) if is_listing(name) else disk.stamps[name]
                numbers[is_output][at] = self._index.numbers({name: now}, new)[0]
        self._journal.write(new)
        return structs.replace(trace, used=tuple(numbers[0]), left=tuple(numbers[1]), variables=variables, objection="")

    def reused(self, task: Task, trace: Trace, disk: Disk, now: float) -> None:
        if not task.line and not task.is_chunk:  # a line is judged after those before it have ended
            reader = _Reader(str(task), task.key, task.id, Period(now, now, now, now), True)
            self._readers.update(dict.fromkeys(trace.used, reader))
        if trace.left:
            is_behind = not disk.differing.isdisjoint(trace.left)
            self.expected.enter(self._maker(task, trace, None, is_behind), disk)

    def ran(self, task: Task, trace: Trace, period: Period) -> list[Race]:
        """Enter a task that has succeeded. Return its races with others."""
        races = [] if task.is_chunk and not trace.left else list(self._races(task, trace, period))
        reader = _Reader(str(task), task.key, task.id, period, False)
        self._readers.update(dict.fromkeys(trace.used, reader))
        if (maker := self.repeats.get(task)) is not None:
            trace = structs.replace(trace, position=maker.trace.position)
            maker.trace, maker.ran = trace, period
            self._repeated.update((name, (stamp, period)) for name, stamp in self._index.entries(trace.left))
            self.expected.enter(maker, None, is_repeat=True)
        elif trace.left:
            self.expected.enter(self._maker(task, trace, period, False), None)
        return [] if maker else races

    def would_change(self, task: Task) -> None:
        """In a dry run, the files that it left last time are taken to change."""
        for name, stamp in self._index.entries(task.trace.left) if task.trace else ():
            if len(stamp) == 3 and task.trace:
                self.expected.will_differ(name, self._maker(task, task.trace, None, False))

    def _maker(self, task: Task, trace: Trace, period: Period | None, is_behind: bool) -> Maker:
        """Describe a task that has left files."""
        copy = None  # a call's arguments may be large, so they are kept only if it is likely to be needed
        if not task.is_chunk and (is_behind or task.spec.kind != CALL):
            copy = Task(task.spec, task.payload, task.key, task.name, task.digest, task.line, task.id, basis=task.basis)
            copy.links = Links(inputs=task.links.inputs) if task.links and task.links.inputs else None
            copy.is_reused = period is None
        self._rewritten.update(
            name
            for name, stamp in self._index.entries(trace.left)
            if name in self.expected.left and stamp != FOLDER and not is_append(stamp)
        )
        return Maker(str(task), task.key, trace, next(self._orders), copy, self.expected.needs(trace), period)

    def _races(self, task: Task, trace: Trace, period: Period) -> Iterable[Race]:
        changed = dict(self._index.entries(trace.left))
        for name, stamp in (*self._index.entries(trace.used), *changed.items()) if self.expected.left else ():
            if (left := self.expected.left.get(name)) and (ran := left.maker.ran) and _overlap(ran, period):
                is_own = ran is period or (task.is_chunk and ran.handed_out == period.handed_out)
                if not is_own and _conflict(stamp, left.stamp):
                    yield Race(name, left.maker.name, left.maker.key)
        for name, stamp in changed.items():
            for number in self._index.versions[name][-8:]:
                if (reader := self._readers.get(number)) is None or not _conflict(self._index[number][1], stamp):
                    continue
                is_early = reader.is_reused and reader.id > task.id
                if is_early or (reader.id != task.id and _overlap(reader.period, period)):
                    yield Race(name, reader.name, reader.key, reader.is_reused)

    def removed_by(self, trace: Trace) -> set[str]:
        """The files that it removed without reading them."""
        used = {name for name, _ in self._index.entries(trace.used)}
        return {name for name, stamp in self._index.entries(trace.left) if not stamp and name not in used}

    def spoilt(self, trace: Trace) -> None:
        """Mark as behind the files of earlier tasks that a failed attempt has changed or removed."""
        used = {name for name, _ in self._index.entries(trace.used)}
        for name, stamp in self._index.entries(trace.left):
            left = self.expected.left.get(name)
            if left and left.stamp and left.maker.task and (name in used or not stamp) and not is_append(stamp):
                self.expected.behind.update([] if same_state(stamp, left.stamp) else [name])

    def came_late(self, trace: Trace, period: Period) -> bool:
        """Whether a maker was running again for another task, while this one used its file."""
        used = self._index.entries(trace.used) if self._repeated else ()
        made = ((stamp, *self._repeated[name]) for name, stamp in used if name in self._repeated)
        return any(_overlap(ran, period) and _conflict(stamp, left) for stamp, left, ran in made)

    def unsettled(self) -> set[str]:
        """The files whose makers are to run again at the end of the work. Each is given once."""
        names = self.expected.unsettled() - self._tried
        self._tried |= names
        return {name for name in names if self.expected.left[name].maker.task}

    def makers(self, names: Iterable[str]) -> list[Maker]:
        """The makers of these files, and of those that the makers need in turn, in the order of the work."""
        found: dict[Maker, None] = {}
        todo = [self.expected.left[name] for name in names]
        seen: set[int] = set()
        while todo:
            if id(left := todo.pop()) in seen:
                continue
            seen.add(id(left))
            todo += [left.previous] if left.previous else []
            if left.maker not in found:
                found[left.maker] = None
                lacked = (name for name in left.maker.needs if name in self.expected.behind or name in self._rewritten)
                todo += (left.maker.needs[name] for name in lacked if left.maker.needs[name].stamp)
        return sorted(found, key=lambda maker: maker.order)

    def own_bytes(self, trace: Trace, disk: Disk) -> tuple[Stamps, list[str]]:
        """Of a finished task that runs again: the products that end with its bytes, and those that have them within.

        A file that no task has made or read is a log, and keeps the record of each run.
        """
        ending, within = {}, []
        for name, stamp in self._index.entries(trace.left):
            if is_append(stamp) and name not in self.expected.behind and name in self._index.whole:
                earlier, now = self.expected.left.get(name), disk.stamps[name]
                if not now or (earlier and earlier.begun > trace.position):
                    continue
                is_apart = earlier is None or not is_append(earlier.stamp) or int(earlier.stamp[2]) <= int(stamp[1])
                if is_apart and now[0] == stamp[2] and self._index.last_left[name][0].left is trace.left:
                    ending[name] = (stamp[1], *now)
                else:
                    within.append(name)
        return ending, within

    def repeat(self, makers: list[Maker]) -> Iterable[tuple[Task, list[Task] | None]]:
        """A task for each, and those that it must follow since they share a file. None, if it is under way."""
        last: dict[str, Task] = {}
        for maker in makers:
            assert maker.task is not None
            names = [*maker.needs, *(name for name, _ in self._index.entries(maker.trace.left))]
            if (task := self._repeat_of.get(maker)) is not None:
                yield task, None
            else:
                task = self._repeat_of[maker] = structs.replace(maker.task)
                task.links = Links(inputs=maker.task.links.inputs if maker.task.links else ())
                self.repeats[task], maker.task.is_reused = maker, False
                yield task, list(dict.fromkeys(last[name] for name in names if name in last))
            last.update((name, task) for name in names if name not in maker.needs or name in self._rewritten)

    def settled(self, task: Task) -> None:
        """End a repeat. One that has failed is not tried again, and whoever needs it next is skipped too."""
        maker = self.repeats.pop(task)
        if task.ok:
            del self._repeat_of[maker]


def _conflict(one: Stamp, other: Stamp) -> bool:
    return not (same_state(one, other) or FOLDER in (one, other) or is_append(one) or is_append(other))
