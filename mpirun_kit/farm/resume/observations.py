"""Records what tasks did to files, names their races, and judges whether a finished task's files are as they should be.

Tasks are judged in the order of the work. A file should be as the last task before this one left it. Where a later task
has since changed or removed it, the disk is *behind*: that is no reason to run, but its maker must run before a reader.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct, structs

from mpirun_kit.farm.observing.stamps import APPENDED, FOLDER, SCRATCH, holds
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.file_index import inside, is_alike, is_listing
from mpirun_kit.farm.state.fingerprint import same_state
from mpirun_kit.farm.state.past import Past
from mpirun_kit.farm.state.records import Stamp, Stamps, Trace
from mpirun_kit.farm.tasks.tasks import NOW, Links, Task
from mpirun_kit.farm.wire.messages import CALL, Observed

if TYPE_CHECKING:
    from mpirun_kit.farm.state.file_index import Disk
    from mpirun_kit.farm.state.journal import Journal

_UNKNOWN = ("unknown",)
_JOBS_LOG = re.compile(r"(slurm|flux)-\w+\.(out|err)|.+\.[oe]\d+|nohup\.out")


class Maker(Struct, eq=False):
    """A task of this run that has left files. ``task`` is a copy that can run again, if there is one."""

    name: str
    key: str
    trace: Trace
    order: int
    task: Task | None
    needs: dict[str, Left]  # what earlier tasks had left of the files that it used
    ran: Period | None = None  # unless it was reused


class Period(NamedTuple):
    """When an attempt ran by its node's clock, and when it was handed out and recorded by the coordinator's."""

    start: float
    end: float
    handed_out: float
    recorded: float


class Left(NamedTuple):
    """A file as a task of this run left it. Appends go on from the write at ``begun``, in the journal."""

    stamp: Stamp
    maker: Maker
    begun: int
    newest: int
    previous: Left | None = None  # which was appended to


def is_append(stamp: Stamp) -> bool:
    return stamp[:1] == (APPENDED,)


class Expected:
    """The files as the work so far should have left them."""

    def __init__(self, past: Past) -> None:
        self._past, self._index = past, past.files
        self.left: dict[str, Left] = {}
        self.behind: set[str] = set()
        self._written: dict[str, Stamp] = {}  # by the tasks that have really run

    def objection(self, trace: Trace, disk: Disk) -> str:
        """Why the task must run again. Nothing, if it need not."""
        is_as_stored = disk.differing.isdisjoint(trace.used) and disk.differing.isdisjoint(trace.left)
        if trace.objection or (is_as_stored and not self.behind and not self._written):
            return trace.objection
        found = [(is_output, name, why) for is_output, name, why in self.verdicts(trace, disk) if why]
        outputs = {name: why for is_output, name, why in found if is_output}  # which Fortran opens as it does an input
        return outputs.get(found[0][1], found[0][2]) if found else ""

    def verdicts(self, trace: Trace, disk: Disk) -> Iterator[tuple[bool, str, str]]:
        """For each file: whether it is an output, its name, and what is wrong with it."""
        own = {name for name, _ in self._index.entries(trace.left)}
        for name, stamp in self._index.entries(trace.used):
            if is_listing(name):
                yield False, name, self._of_listing(name, stamp, trace, disk.stamps[name], own)
            else:
                yield False, name, self._of_input(name, stamp, trace, disk.stamps[name], name in own)
        for name, stamp in self._index.entries(trace.left):
            yield True, name, self._of_output(name, stamp, trace, disk.stamps[name])

    def _of_input(self, name: str, stamp: Stamp, trace: Trace, now: Stamp, is_own: bool) -> str:
        earlier = self.left.get(name)
        if earlier is None:
            is_excused = self._is_accounted(name, trace, now, is_own)
            is_excused = is_excused and (is_own or not self._had_a_maker(name, stamp, trace))
            holds_still = same_state(stamp, now) or is_excused or self._is_lost(name, now)
        elif is_append(earlier.stamp):
            holds_still = same_state(stamp, now) or (
                earlier.newest < trace.position and self._is_accounted(name, trace, now, is_own)
            )
        elif is_own and not earlier.stamp:  # it was only its own output from before
            holds_still = True
        else:
            holds_still = same_state(stamp, earlier.stamp) and (
                name in self.behind or same_state(stamp, now) or self._is_accounted(name, trace, now, is_own)
            )
        if holds_still:
            return ""
        if earlier and earlier.stamp == _UNKNOWN:
            return f"its input {name} may change when {earlier.maker.name} runs"
        if not stamp:
            return f"{name} has appeared, which it had looked for"
        return f"its input {name} {'changed' if now or (earlier and earlier.stamp) else 'is missing'}"

    def _had_a_maker(self, name: str, stamp: Stamp, trace: Trace) -> bool:
        """Whether it had that version from another task, which no longer makes it."""
        made = (
            number for number in self._index.versions[name] if self._index.left_by.get(number, trace.key) != trace.key
        )
        return bool(stamp) and any(same_state(stamp, self._index[number][1]) for number in made)

    def _of_output(self, name: str, stamp: Stamp, trace: Trace, now: Stamp) -> str:
        if is_append(stamp):
            is_void = name in self.left and self.left[name].begun > trace.position
            return f"{name} was begun again, to which it had appended" if is_void else ""
        if same_state(stamp, now) or self._is_lost(name, now) or self._is_accounted(name, trace, now):
            return ""
        if not stamp:
            return f"{name} is back, which it had removed"
        return f"its output {name} {'has changed since' if now else 'is missing'}"

    def _of_listing(self, folder: str, stamp: Stamp, trace: Trace, names: Stamp, own: set[str]) -> str:
        kinds, _, count, *gone = stamp
        known, absent = self._index.listed.get(folder, {}), set(gone)
        for child in map(str, names):
            is_new = (known.get(child, NOW) >= int(count) or child in absent) and inside(folder, child) not in own
            if is_new and is_alike(child, str(kinds)) and not self._is_excused(inside(folder, child), trace):
                return f"{inside(folder, child)} is new in a folder that it listed"
        if not kinds:
            there = set(names)
            for child, place in list(known.items()):
                name = inside(folder, child)
                was_there = place < int(count) and child not in absent
                if was_there and child not in there and not self._is_excused(name, trace, is_gone=True):
                    return f"{name} has gone from a folder that it listed"
        return ""

    def _is_excused(self, name: str, trace: Trace, is_gone: bool = False) -> bool:
        """Whether a name that has come or gone is a log's, or the work of a task beside or after this one."""
        if name in self._past.own_files or _JOBS_LOG.fullmatch(name.rpartition("/")[2]):
            return True
        if (earlier := self.left.get(name)) is not None:
            if is_gone and name in self.behind and earlier.stamp:
                return True
            return earlier.maker.ran is None and earlier.maker.trace.run <= trace.run and name not in self._written
        last = self._index.last_left.get(name)
        return (
            last is not None
            and bool(last[1]) != is_gone
            and (last[0].run == trace.run or self._follows(last[0], trace))
        )

    def _is_accounted(self, name: str, trace: Trace, now: Stamp, is_own: bool = False) -> bool:
        """Whether a later task of the same work has changed the file, and it is as the farm last left it."""
        if (last := self._index.last_left.get(name)) is None:
            return False
        writer, stamp = last
        stamp = self._written.get(name, stamp)
        is_as_left = bool(now) if is_append(stamp) else same_state(stamp, now)
        return is_as_left and (self._follows(writer, trace) or (is_own and writer.left is trace.left))

    def _follows(self, later: Trace, trace: Trace) -> bool:
        """Whether it came later in the same work. A run that lacked this task was other work, as is another's map."""
        if later.run != trace.run and not (later.key or trace.key):
            return False
        is_later = later.position >= trace.position and later.left is not trace.left  # items may share a record
        return is_later and trace.key not in self._past.lacked.get(later.run, ())

    def enter(self, maker: Maker, disk: Disk | None, is_repeat: bool = False) -> None:
        """Enter the files of a task that has been reused, with this disk, or has run."""
        position = NOW if disk is None else maker.trace.position
        for name, stamp in self._index.entries(maker.trace.left):
            earlier = self.left.get(name)
            if disk is None:
                self._written[name] = stamp
            if is_repeat and earlier is not None and earlier.maker.order > maker.order:
                is_behind = name in self.behind if is_append(stamp) else not same_state(earlier.stamp, stamp)
            else:
                self.left[name] = Left(stamp, maker, position, position)
                if is_append(stamp):
                    self.left[name] = self._appended(name, self.left[name], earlier, is_repeat)
                is_behind = disk is not None and self._is_behind(name, stamp, maker.trace, disk.stamps[name])
            if is_behind:
                self.behind.add(name)
            else:
                self.behind.discard(name)

    def _appended(self, name: str, own: Left, earlier: Left | None, is_repeat: bool) -> Left:
        """The file after an append. One to a file that a later task had cleared away has begun it again."""
        if is_repeat and earlier is not None:
            return earlier._replace(stamp=own.stamp)
        is_begun = own.maker.ran is not None and self._replacer(name) is not None
        begun = NOW if is_begun else earlier.begun if earlier else 0
        return Left(own.stamp, own.maker, begun, max(own.newest, earlier.newest if earlier else 0), earlier)

    def _replacer(self, name: str) -> Trace | None:
        """The task that last wrote a file, unless that only appended."""
        last = self._index.last_left.get(name)
        return None if last is None or is_append(last[1]) else last[0]

    def _is_behind(self, name: str, stamp: Stamp, trace: Trace, now: Stamp) -> bool:
        """Whether a later task has changed or removed the file. What has only been appended to is still there."""
        if same_state(stamp, now) or not now:
            return bool(stamp) and not now
        return (replacer := self._replacer(name)) is not None and (
            not is_append(stamp) or self._follows(replacer, trace)
        )

    def will_differ(self, name: str, maker: Maker) -> None:
        self.left[name] = Left(_UNKNOWN, maker, NOW, NOW)
        self._written[name] = _UNKNOWN

    def needs(self, trace: Trace) -> dict[str, Left]:
        """What earlier tasks have left of the files that it used, and of the folders that it wrote in."""
        written = (name for name, stamp in self._index.entries(trace.left) if stamp)
        names = (*(name for name, _ in self._index.entries(trace.used)), *_folders_of(written))
        return {name: self.left[name] for name in names if name in self.left}

    def lacking(self, trace: Trace, spared: Iterable[str] = ()) -> set[str]:
        """The files that a task with this trace needs, and that the disk does not have as they should be."""
        if not self.behind:
            return set()
        left = dict(self._index.entries(trace.left))
        names = {name for name, stamp in left.items() if is_append(stamp) and self._replacer(name)}
        names |= _folders_of(name for name, stamp in left.items() if stamp)
        for name, stamp in self._index.entries(trace.used):
            if is_listing(name):
                children = (each for each in self.behind if inside(name, each.rpartition("/")[2]) == each)
                names.update(each for each in children if is_alike(each, str(stamp[0])) and each not in left)
            elif name not in left or (name in self.left and self.left[name].stamp):
                names |= {name} if stamp else {name, *_folders_of([name])}
        return self.behind.intersection(names).difference(spared)

    def unsettled(self) -> set[str]:
        """At the end of the work: the files that no later task has, after all, changed or removed."""
        is_log = {name: is_append(self.left[name].stamp) and not self._replacer(name) for name in self.behind}
        return {name for name in self.behind if not (self._may_go(name) or is_log[name])}

    def _may_go(self, name: str) -> bool:
        """Whether the file is in a job's scratch folder or was handed on by a wait, and so may be cleared away."""
        return holds(SCRATCH, name) or name in self._past.waited_for

    def _is_lost(self, name: str, now: Stamp) -> bool:
        return not now and self._may_go(name)


def _folders_of(names: Iterable[str]) -> set[str]:
    return {name[:at] for name in names if "/" in name for at, letter in enumerate(name) if letter == "/"}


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
        variables = self._variables(task, observed) if observed.used or observed.words else 0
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
