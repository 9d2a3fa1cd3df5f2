"""What earlier runs finished, and what they began and left half made."""

import contextlib
import itertools
import math
import os
import os.path
import pickle
import pickletools
import re
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct, structs

from mpirun_kit.farm.functions import pickles
from mpirun_kit.farm.observing.stamps import SET_ASIDE, Contents, Places
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.file_index import FileIndex
from mpirun_kit.farm.state.fingerprint import same_state
from mpirun_kit.farm.state.records import Add, Begin, Data, End, Items, Stamp, Stamps, Start, Trace
from mpirun_kit.farm.wire import blobs
from mpirun_kit.farm.wire.blobs import Packed
from mpirun_kit.units import printable

FORGOTTEN = "mpirun-kit forget was asked for that"


class LeftoverIndex:
    """The leftovers of attempts, by the key of their task."""

    def __init__(self) -> None:
        self.of: dict[str, records.Leftovers] = {}
        self._writers: dict[str, dict[str, float]] = {}  # of each file: when each task had last written there

    def add(self, key: str, record: records.Leftovers) -> None:
        self.of[key] = record
        for name in record.files:
            self.wrote(name, key, record.end or math.inf)

    def wrote(self, name: str, key: str, end: float) -> None:
        self._writers.setdefault(name, {})[key] = end

    def take(self, key: str) -> tuple[Stamps, list[str]]:
        """The files to set aside, and those in which another task's bytes lie among its own."""
        record = self.of.pop(key)
        others = {name: (end for by, end in self._writers[name].items() if by != key) for name in record.files}
        shared = [name for name, ends in others.items() if max(ends, default=0) > record.start]
        own = {name: stamp for name, stamp in record.files.items() if name not in shared}
        return {} if record.has_saved else own, [name for name in shared if record.files[name][0] != -1]


def item_key(key: str, index: int | None) -> str:
    """What the leftovers of a task, or of an item of a map, go by."""
    return key if index is None else f"{key}[{index}]"


def name_aside(path: str) -> str:
    folder, name = os.path.split(path)
    names = (os.path.join(folder, f".{name}{SET_ASIDE}{number or ''}") for number in itertools.count())
    return next(each for each in names if not os.path.lexists(each))


def set_aside(files: Stamps, places: Places) -> Iterator[str]:
    """Move leftovers away, and say what was done. A file that somebody has changed since is left as it is."""
    for name, (before, *stamp) in files.items():
        now = Contents().stamp(path := places.path(name), places)
        if len(now) != 3 or int(now[0]) <= int(before) or (stamp and not same_state(tuple(stamp), now)):
            continue
        with contextlib.suppress(OSError):
            aside = name_aside(path)
            if before == -1:
                os.rename(path, aside)
                yield f"left {name} half made, which is now {places.name(aside)}"
                continue
            with open(path, "r+b") as file, open(aside, "xb") as copy:
                shutil.copymode(path, aside)
                file.seek(int(before))
                shutil.copyfileobj(file, copy)
                copy.close()
                file.truncate(int(before))
            yield f"had appended to {name}, and those bytes are now in {places.name(aside)}"


def names(folder: str, packed: Packed) -> bool:
    """Whether a pickle holds a path in that folder. A ``Path`` may be pickled as its parts.

    The definition of a script's class names the script's file, and is no part of the value.
    """
    parts = (re.escape(os.fsencode(part)) for part in folder.strip(os.sep).split(os.sep))
    pattern = re.compile(rb"(?s)" + rb"(?:/|\x94..)".join(parts) + rb"(?![\w.-])")
    if not any(map(pattern.search, [packed] if isinstance(packed, bytes) else packed.buffers())):
        return False
    whole = blobs.as_bytes(packed)
    for _, operand, _ in pickletools.genops(whole) if pickles.names_script_class(whole) else ():
        if type(operand) is bytes and operand.startswith(pickle.PROTO):
            whole = whole.replace(operand, b"")
    return bool(pattern.search(whole))


class Stored(Struct, gc=False):
    """A finished task. ``position`` orders it among the others."""

    position: int
    add: Add
    run: records.Run  # that did it
    stem: str  # the key that its children's keys are made from
    value: Data | None
    children: Data | None
    basis: int
    inputs: Stamps | None
    outputs: Stamps | None
    rewritten: tuple[str, ...]
    since: float  # when its first attempt began
    trace: Trace | None = None
    objection: str = ""  # why it no longer holds, whatever its fingerprint

    @property
    def is_observed(self) -> bool:
        """Whether its trace is all that it did to files."""
        return not (self.trace and self.trace.unobserved)


class LastAttempt(Struct, gc=False):
    """The last attempt at a task, which did not succeed."""

    position: int
    digest: str
    begin: Begin


class StoredMap(Struct, gc=False):
    """One call of ``map``. ``bases`` are those of all its run's maps of that function."""

    add: Add
    read: list[records.More] = []
    made: list[Items] = []
    bases: set[int] = set()


class Past:
    """A journal, reduced to what the next run needs."""

    def __init__(self, home: str = "") -> None:
        self.home = home
        self.old_homes: set[str] = set()  # of the earlier runs, if the case has moved
        self.files = FileIndex(home)
        self.leftovers = LeftoverIndex()
        self.lacked: dict[int, set[str]] = {}  # by a run that repeated work: the finished tasks that it did not have
        self.own_files: set[str] = set()
        self.waited_for: dict[str, set[str]] = {}  # the files that waits have handed on, and their producers' keys
        self.needs_upgrade = False
        self._run_at = 0
        self.finished: dict[str, Stored] = {}
        self.unfinished: dict[str, LastAttempt] = {}
        self.half_made: dict[str, Stamp] = {}  # the outputs of those, as they were before
        self.last_writer: dict[str, Stored] = {}  # of each output
        self.bases: dict[int, Mapping[str, Stamp]] = {0: {}}
        self.maps: dict[str, list[StoredMap | Data]] = {}  # by ``pool_of``, with the digests of forgotten items between
        self.last_run: dict[int, Add] = {}
        self.with_unfinished_children: set[str] = set()  # the keys of such tasks of that run
        self.dead_runs_token = ""  # of the last run that had agents, unless it ended in good order
        self.output_size = 0
        self._run = records.Run(0, "", "")
        self._maps: dict[int, StoredMap] = {}  # of that run
        self._has_worked = False  # that run has begun a task, after an earlier one had finished some

    @records.collector_paused()
    def read(self, journal: records.JournalReader) -> None:
        """Take in a journal."""
        finished, resumed = self.finished, False
        for position, (task, record) in enumerate(journal, 1):
            kind = type(record)
            if kind is End or kind is Start:
                assert task is not None
                if resumed and (kind is Start or (record.start and record.waited != "file")):
                    self._has_worked = True
                    finished.pop(task.key, None)  # it may have overwritten what it had made
                if kind is End and record.state == "done":
                    self._finish(position, task, record)
            elif kind is Items and task is not None:
                if record.traces:
                    self._place_items(position, task, record)
                if task.id in self._maps:
                    self._maps[task.id].made.append(record)
            elif kind is records.Run:
                self._end_run()
                resumed = bool(finished)
                self._begin_run(position, record, journal.tasks)
            elif kind is not Add:
                self._other(position, record, task)
        self._end_run()

    def _begin_run(self, position: int, run: records.Run, tasks: dict[int, Add]) -> None:
        self._run, self._run_at, self.last_run = run, position, tasks
        self.files.begin_run(run.home)
        self.own_files.update(run.own_files)
        if not os.path.join(self.home, "").startswith(os.path.join(run.home, "")):
            self.old_homes.add(run.home)
        self.needs_upgrade |= run.format < records.FORMAT_VERSION

    def names_old_home(self, result: Packed) -> str:
        """Why a result does not hold, if it has a path in the case's old folder."""
        old = next((home for home in self.old_homes if names(home, result)), None)
        return f"its result names {printable(old)}, where the case was before" if old else ""

    def _finish(self, position: int, task: Add, end: End) -> None:
        self.finished[task.key] = stored = Stored(
            end.repeats or position,
            task,
            self._run,
            task.key,
            end.value,
            end.children,
            end.basis,
            end.inputs,
            end.outputs,
            end.rewritten,
            end.since or end.start,
            end.trace,
        )
        if self.leftovers.of:
            self.leftovers.of.pop(task.key, None)
        if end.trace is not None:
            self._place(end.trace, position, task.key, end.end)
        if self.unfinished:
            self.unfinished.pop(task.key, None)
        if end.outputs or end.rewritten:
            self._note_outputs(stored)

    def _place(self, trace: Trace, position: int, key: str, end: float) -> None:
        """Enter the files that a task left. A trace that is stored again keeps its place in the order."""
        if not trace.position:
            trace.position, trace.run, trace.key = position, self._run_at, key
        for number in trace.left:
            name, stamp = self.files[number]
            self.files.left_by.setdefault(number, key)
            if name not in self.files.last_left or self.files.last_left[name][0].position <= trace.position:
                self.files.last_left[name] = trace, stamp
            if self.leftovers.of:
                self.leftovers.wrote(name, key, end)

    def _note_outputs(self, stored: Stored) -> None:
        for name in (*(stored.outputs or ()), *stored.rewritten):
            self.last_writer[name] = stored
            self.half_made.pop(name, None)

    def _other(self, position: int, record: Any, task: Add | None) -> None:
        if isinstance(record, records.BasisRecord):
            self.bases[record.number] = record.parts
        elif isinstance(record, records.Files):
            self.files.add(record)
        elif isinstance(record, records.Output):
            self.output_size = record.at + record.size
        elif isinstance(record, records.Nodes):
            self.dead_runs_token = record.token
        elif isinstance(record, records.Close):
            self.dead_runs_token = ""
        elif isinstance(record, records.Forget):
            self._forget(record)
        elif task is None:
            return
        elif isinstance(record, Begin):
            self._has_worked = True
            self.finished.pop(record.was or task.key, None)
            self.unfinished[task.key] = LastAttempt(position, task.digest, record)
            for name, stamp in (record.outputs or {}).items():
                self.half_made.setdefault(name, stamp)
        elif isinstance(record, records.Leftovers):
            self.leftovers.add(item_key(task.key, record.item), record)
        elif isinstance(record, records.Keep):
            self._keep(position, task, record)
        elif isinstance(record, records.More):
            if task.id not in self._maps:
                self._maps[task.id] = StoredMap(task)
                self.maps.setdefault(pool_of(task.key), []).append(self._maps[task.id])
            self._maps[task.id].read.append(record)

    def _place_items(self, position: int, task: Add, record: Items) -> None:
        for at, trace in record.traces.items():
            if 0 <= at < len(record.indexes):
                self.leftovers.of.pop(item_key(task.key, record.indexes[at]), None)
            self._place(trace, position, "", record.end)

    def _keep(self, position: int, task: Add, record: records.Keep) -> None:
        if (old := self.finished.pop(record.was or task.key, None)) is not None:
            self.finished[task.key] = stored = structs.replace(
                old,
                position=position if record.is_newer else old.position,
                add=task,
                basis=record.basis,
                inputs=record.inputs,
                outputs=record.outputs,
                since=record.since or old.since,
                trace=record.trace or old.trace,
                objection="",
            )
            if record.trace is not None:
                self._place(record.trace, position, task.key, 0)
            for name in stored.outputs or ():
                if self.last_writer.get(name, old).position <= old.position:
                    self.last_writer[name] = stored

    def _forget(self, record: records.Forget) -> None:
        for key in record.keys:
            if key in self.finished:
                self.finished[key].objection = record.why or FORGOTTEN
            self.unfinished.pop(key, None)
        for key in record.items:
            self.maps.setdefault(pool_of(key), []).append(record.items[key])

    def _end_run(self) -> None:
        """Take in what only the whole of a run shows."""
        tasks, maps, self._maps = self.last_run, self._maps, {}
        bases: dict[str, set[int]] = {}
        awaited: set[str] = set()
        self.with_unfinished_children.clear()
        for task in tasks.values():
            if task.map:
                bases.setdefault(pool_of(task.key), set()).add(task.basis)
                if task.id in maps:
                    maps[task.id].bases = bases[pool_of(task.key)]
            elif task.parent and task.key not in self.finished:
                self._note_parents(task, tasks)
            if task.until and task.until in tasks:
                awaited.update(task.writes)
                for name in task.writes:
                    self.waited_for.setdefault(name, set()).add(tasks[task.until].key)
        if self._has_worked:
            lacked = self.lacked[self._run_at] = self.finished.keys() - {task.key for task in tasks.values()}
            for name in sorted(awaited):
                for stored in (self.finished[key] for key in self.waited_for[name] & lacked):
                    if not stored.is_observed:  # so no trace of its own will show that
                        stored.objection = stored.objection or f"another task has since written {name}"
        self._has_worked = False

    def _note_parents(self, task: Add, tasks: dict[int, Add]) -> None:
        while task.parent in tasks and (task := tasks[task.parent]).key not in self.with_unfinished_children:
            self.with_unfinished_children.add(task.key)


def pool_of(key: str) -> str:
    """The key under which all maps of one function share their items."""
    return key.rpartition("#")[0]
