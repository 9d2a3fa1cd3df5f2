"""Makes the files right for each attempt: it sets the last one's leftovers aside, and has makers run again.

The bytes that an attempt appended are moved to a hidden file, unless another task was appending there too. So are a
finished task's, if they end a file that another task made or read. An attempt that turns out to have needed a file
that is behind is void. A map's item cannot run again as a maker, and is named.
"""

import fnmatch
import os.path
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mpirun_kit.errors import TaskFailed
from mpirun_kit.expr.commands import Redirect, Runner
from mpirun_kit.expr.ranks import distinct
from mpirun_kit.farm.observing.observation import APPENDS, UPDATES, WRITES
from mpirun_kit.farm.observing.stamps import Places, holds
from mpirun_kit.farm.resume.observations import Observations, Period
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.file_index import Disk
from mpirun_kit.farm.state.past import item_key
from mpirun_kit.farm.state.records import Trace
from mpirun_kit.farm.tasks.actions import Actions, SetAside
from mpirun_kit.farm.tasks.tasks import CHECKING, Place, Task
from mpirun_kit.farm.wire.messages import Fault, Observed, Result
from mpirun_kit.units import brief, printable

_MOST_WORDS = 64  # of each command

_HEARD_WITHIN = 0.5  # seconds after which every agent has said which files its running tasks append to
_MOST_EARLY_STARTS = 4
_DECLARE = "Declare its other files, with '# inputs: ... outputs: ...' on a line or inputs= and outputs= in Python"


class TaskCommand(NamedTuple):
    """``is_watched``: it is a rank that loads the observer, if its program can."""

    words: tuple[str, ...]
    folder: str
    environ: tuple[tuple[str, str], ...]
    is_watched: bool


def commands_of(runner: Runner, cwd: str) -> Iterator[TaskCommand]:
    for stage in runner.stages:
        folder = os.path.join(cwd, stage.cwd or ".")
        if stage.job is None:
            yield TaskCommand((*stage.prefix_words, *stage.argv), folder, stage.environ, False)
        for rank in distinct(stage.job.ranks) if stage.job else ():
            environ, own = (*stage.environ, *rank.environ), os.path.join(folder, rank.cwd or ".")
            yield TaskCommand((*rank.prefix_words, *rank.argv), own, environ, not rank.trusts_exit)


def named_by(runner: Runner, cwd: str) -> Iterator[tuple[str, str]]:
    """Its redirects, which the caller's process opens, and whatever its words may name."""
    for stream in (runner.stdin, runner.stdout, *(stage.stderr for stage in runner.stages)):
        if isinstance(stream, Redirect) and isinstance(stream.target, str):
            act = UPDATES if stream is runner.stdin else APPENDS if stream.append else WRITES
            yield act, os.path.join(cwd, stream.target)
    for command in commands_of(runner, cwd):
        yield from ((UPDATES, os.path.join(command.folder, word)) for word in command.words[:_MOST_WORDS] if word)


class AttemptFiles:
    """Acts on the files of attempts. ``add_repeat`` enters a maker's copy after some tasks, and is told why.

    Without a state folder nothing is traced, so there are no makers.
    """

    def __init__(
        self,
        actions: Actions,
        places: Places,
        observations: Observations,
        add_repeat: Callable[[Task, Sequence[Task], str], None],
    ) -> None:
        self._actions, self._journal, self._places = actions, actions.journal, places
        self._observations, self._expected, self._add_repeat = observations, observations.expected, add_repeat
        self._leftovers = actions.journal.past.leftovers
        self._due: dict[Task, float] = {}
        self._lacking: dict[Task, set[str]] = {}
        self._warn = actions.warn_once
        self.waited_on: set[Task] = set()  # whose files have been handed on as they came

    def has_written(self, task: Task, record: records.Leftovers) -> None:
        record.has_saved |= task in self.waited_on
        key = task.key if record.item is None else item_key(task.payload[0].record.key, record.item)
        if record.files or key in self._leftovers.of:
            self._leftovers.add(key, record)
            self._journal.write(record)

    def superseded(self, task: Task, trace: Trace, disk: Disk) -> None:
        """Note what a finished task had appended, since it is to run again."""
        ending, within = self._observations.own_bytes(trace, disk)
        self.has_written(task, records.Leftovers(task.id, self._actions.now, self._actions.now, ending))
        self._say_bytes_stay(task, within)

    def _say_bytes_stay(self, task: Task, names: list[str]) -> None:
        for name in map(printable, names):
            self._warn(name, task, f"appends to {name} again. Others write there too, so its earlier bytes stay")

    def ended(self, task: Task, place: Place, observed: Observed, fault: Fault | None) -> bool:
        """Return whether the attempt is void, since it lacked a file that a reused task must make again."""
        is_early = False
        if self._actions.is_recorded:
            observations = self._observations
            old, task.trace = task.trace, observations.trace(task, self._with_removals(task, observed))
            lacking = self._expected.lacking(task.trace)
            if fault is not None:
                lacking |= self._expected.behind & observed.left.keys()
            is_early = bool(lacking) or observations.came_late(task.trace, self._period(task, place))
            is_early = is_early and task not in observations.repeats and (fault is None or fault.kind != "killed")
            if is_early or fault is not None:
                observations.spoilt(task.trace)
                self._lacking[task] = lacking | (self._expected.behind & observed.left.keys())
                task.trace = old or task.trace
        if fault is not None or is_early:
            kept = {name: stamp for name, stamp in observed.leftovers.items() if not self._is_declared(task, name)}
            self.has_written(task, records.Leftovers(task.id, place.start, place.end, kept))
        else:
            self._has_finished(task.key, observed, place)
        if is_early:
            task.failure_state().early_starts += 1
        return is_early

    def _has_finished(self, key: str, observed: Observed, place: Place) -> None:
        self._leftovers.of.pop(key, None)
        for name in observed.left:
            self._leftovers.wrote(name, key, place.end)

    def _is_declared(self, task: Task, name: str) -> bool:
        """Whether the task names the file. An output is set aside as such, and an input is the task's to keep."""
        options, path = task.spec.options, self._places.path(name)
        is_named = any(holds(each, path) for each in (*options.inputs, *options.outputs))
        return is_named or any(fnmatch.fnmatchcase(path, pattern) for pattern in options.patterns)

    def _with_removals(self, task: Task, observed: Observed) -> Observed:
        """A task that clears files away is taken to have removed again those that nobody has made again."""
        gone = self._observations.removed_by(task.trace) if task.trace else set()
        again = {name: () for name in gone & self._expected.behind if not observed.used.get(name)}
        if not again:
            return observed
        used = {name: stamp for name, stamp in observed.used.items() if name not in again}
        return observed._replace(used=used, left=again | observed.left)

    def _period(self, task: Task, place: Place) -> Period:
        return Period(place.start, place.end, task.began, self._actions.now)

    def succeeded(self, task: Task, place: Place, trace: Trace) -> None:
        """Enter a trace before it is recorded, and warn of its races and of what could not be observed."""
        for race in self._observations.ran(task, trace, self._period(task, place)):
            file = printable(race.file)
            trace.objection = f"it raced with {brief(race.other, 120)} for {file}"
            why = f"it raced with {brief(str(task), 120)} for {file}"
            self._journal.write(records.Forget(self._actions.now, [race.key], why=why))
            if race.is_stale:
                advice = "Make it come after that task, and run the script again"
                message = f"{race.other} did not wait for {file}, which {task} changed. {advice}."
                self._actions.errors.append(TaskFailed(message))
            advice = "Neither will be reused. Make one come after the other, or give each a file of its own"
            self._warn(file, task, f"and {brief(race.other, 120)} used {file} while one was changing it. {advice}")
        for program in trace.unobserved:
            counts = "Only its file and the files that its arguments name count"
            self._warn(program, None, f"cannot observe {printable(program)}. {counts}. {_DECLARE}")
        if trace.objection.startswith("it left"):
            self._warn(trace.objection, task, "left a process running, so it will not be reused")

    def of_items(
        self, chunk: Task, place: Place, observed: dict[int, Observed], first: int, results: list[Result]
    ) -> dict[int, Trace]:
        """The traces of items by index, and under -1 one for all. An item that lacked a file is made to fail."""
        traces, key = {}, chunk.payload[0].record.key
        for at, each in observed.items():
            if at >= 0 and (at == len(results) or isinstance(results[at], Fault)):
                record = records.Leftovers(chunk.id, place.start, place.end, each.leftovers, item=first + at)
                self.has_written(chunk, record)
                continue
            if at >= 0:
                self._has_finished(item_key(key, first + at), each, place)
            if self._actions.is_recorded:
                traces[at if at < 0 else first + at] = trace = self._observations.trace(chunk, each)
                if at >= 0 and (names := self._expected.lacking(trace)):
                    results[at] = self._refusal(names, self._observations.makers(names)[0].name)
                else:
                    self.succeeded(chunk, place, trace)
        return traces

    def has_leftovers(self, key: str, indexes: range) -> list[int]:
        """Those of a map's items that have leftovers."""
        of = self._leftovers.of
        return [index for index in indexes if (record := of.get(item_key(key, index))) and record.files] if of else []

    def _refusal(self, names: set[str], maker: str) -> Fault:
        message = f"needs {printable(min(names))} as it was before a later task changed or removed it"
        return Fault("refused", f"{message}. Use 'mpirun-kit forget' on {maker}")

    def holds_for_leftovers(self, task: Task, keeps: bool) -> bool:
        """Whether the task must first wait for ``were_set_aside``."""
        if (record := self._leftovers.of.get(task.key)) is None:
            return False
        if keeps or task in self.waited_on or not record.files:
            del self._leftovers.of[task.key]
            return False
        task.move(CHECKING)
        has_appended = task.began and any(stamp[0] != -1 for stamp in record.files.values())
        self._due[task] = self._actions.now + (_HEARD_WITHIN if has_appended else 0)
        return True

    def advance(self, is_alone: bool) -> None:
        for task in [task for task, due in self._due.items() if is_alone or due <= self._actions.now]:
            del self._due[task]
            files, shared = self._leftovers.take(task.key)
            self._say_bytes_stay(task, shared)
            self._journal.write(records.Leftovers(task.id, item=task.payload[1].first if task.is_chunk else None))
            self._actions.requests.append(SetAside(task, files))

    def makers_before(self, task: Task) -> list[Task] | Fault:
        """The repeats of makers that a task must wait for, or why it cannot have its files."""
        lacking = self._lacking.pop(task, None)
        if not self._expected.behind:
            return []
        observations = self._observations
        names = (lacking or set()) & self._expected.behind
        if (maker := observations.repeats.get(task)) is not None:  # its own makers have run, and would wait for it
            return self._refusal(spoilt, maker.name) if (spoilt := names & maker.needs.keys()) else []
        if task.trace is not None:
            names |= self._expected.lacking(task.trace, observations.removed_by(task.trace))
        is_looping = task.failure is not None and task.failure.early_starts > _MOST_EARLY_STARTS
        makers = observations.makers(names)
        if stuck := next((maker for maker in makers if maker.task is None or is_looping), None):
            return [] if lacking is None else self._refusal(names, stuck.name)
        return self.repeat(names, f"{brief(str(task), 120)} needs {{}}, which a later task has changed or removed")

    def repeat(self, names: set[str], why: str) -> list[Task]:
        """Have the makers of these files run again. ``why`` has braces for a file's name."""
        makers = self._observations.makers(names)
        repeats = list(self._observations.repeat(makers)) if all(maker.task for maker in makers) else []
        for task, after in repeats:
            if after is not None:
                self._add_repeat(task, after, why.replace("{}", printable(min(names))))
        return [task for task, _ in repeats]
