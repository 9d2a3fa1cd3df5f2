"""The upgrade step. It runs on a folder that earlier releases have used, before the coordinator sees any of it.

What can be translated at once is. A record's digests can only be compared with the script's live values, so that is
done as each task is added, and leaves in ``OldResult`` what the judge is to know.
"""

import contextlib
import math
import os
import re
from collections.abc import Mapping, Sequence

from msgspec import structs

from mpirun_kit.cluster.facts import locate
from mpirun_kit.farm.functions.own_modules import OwnModule
from mpirun_kit.farm.maps.stored_items import StoredItem
from mpirun_kit.farm.observing.stamps import SECOND, StampReader
from mpirun_kit.farm.resume.keys import Words, text_of
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.fingerprint import DIRECTORY, Basis
from mpirun_kit.farm.state.past import Past, Stored
from mpirun_kit.farm.state.records import Add, Begin, End, JournalReader, Run, Stamp, Start, Trace
from mpirun_kit.farm.tasks.tasks import Task
from mpirun_kit.farm.upgrade import old_results
from mpirun_kit.farm.upgrade.old_results import NO_BASIS, WITH_FINGERPRINTS, WITH_TRACES, OldResult
from mpirun_kit.farm.wire import attachments, blobs
from mpirun_kit.observer.library import start_of
from mpirun_kit.shells import variables_in
from mpirun_kit.units import printable

_SYSTEM = ("/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/")
_SETUP = "what its file has set"
_REDIRECT = re.compile(r"(?<![>2])>\s*([^\s;&|<>()]+)")
_FILE = re.compile(r"the (program|script|file|module) (.+)")


class OldFiles:
    """For one batch of tasks. ``periods`` are those in which the old runs worked."""

    def __init__(self, words: Words, past: Past, periods: list[list[float]]) -> None:
        self._words, self._past, self._periods, self._reader = words, past, periods, StampReader()
        self._known: dict[object, Basis] = {}

    def basis(self, task: Task, stored: Stored) -> Basis:
        """The task's own, with each part of the record as it is now. Formats 1 and 2 gain their programs."""
        assert task.basis is not None
        old = self._past.bases.get(stored.basis, {})
        if stored.basis == NO_BASIS:
            words = re.findall(r"[\w./+-]+", text_of(task))
            old = {f"the program {word}": () for word in words if os.sep in word or word.endswith("sh")}
        alike = task.basis, task.spec, stored.basis, stored.basis == NO_BASIS and tuple(old)
        if alike not in self._known:
            self._known[alike] = Basis({**task.basis.parts, **self._words.anew(task, old), **self._files(task, old)})
        return self._known[alike]

    def _files(self, task: Task, old: Mapping[str, Stamp]) -> dict[str, Stamp]:
        scope = self._words.scope(task.spec)
        home, environ = scope.surroundings.home, {**scope.surroundings.environ, **scope.own}
        cwd = task.spec.options.cwd or home
        entered = [
            os.path.join(home, part.partition(f"{DIRECTORY} ")[2]) for part in old if part.startswith(f"{DIRECTORY} ")
        ]
        named = [(part, *found.groups()) for part in old if (found := _FILE.fullmatch(part))]
        scripts = [os.path.join(home, name) for _, kind, name in named if kind != "module"]
        folders = [*entered, cwd, *map(os.path.dirname, scripts), *environ.get("PYTHONPATH", "").split(os.pathsep)]
        parts = {part: stamp for part, stamp in old.items() if part.startswith(f"{DIRECTORY} ") or len(stamp) == 6}
        for part, kind, name in named:
            if old[part] == ("system",) and not task.line:  # an expression may have a PATH of its own
                continue
            paths = [os.path.join(home, name)]
            if kind == "program":
                paths = [locate(name, None, environ) or "", *(os.path.join(folder, name) for folder in folders)]
            elif kind == "module":
                ends = (".py", "/__init__.py", ".so")
                paths = [os.path.join(folder, name.replace(".", os.sep) + end) for folder in folders for end in ends]
            if path := next(filter(os.path.isfile, paths), None):
                parts[part] = self._stamp(path, old[part], name if kind == "module" else "__main__")
            elif kind in ("script", "file"):
                parts[part] = ("",)
        if (setup := task.spec.setup) is not None:  # it counted the variables that were named with a $, in scripts too
            texts = (
                text_of(task),
                *setup.functions.values(),
                *(os.fsdecode(start_of(path, 1 << 20)) for path in scripts),
            )
            of_consequence = setup.of_consequence(
                text_of(task), variables_in("\n".join(texts), ()), scope.surroundings.counts
            )
            if (digest := (scope.surroundings.digest(of_consequence),)) == old.get(_SETUP):
                parts[_SETUP] = digest
        for part, stamp in parts.items():  # a directory's inode tells one that was made again
            path = os.path.join(cwd if part == DIRECTORY else home, part.removeprefix(DIRECTORY).lstrip())
            if len(stamp) == 6 and _inode(scope.surroundings.state) == stamp[4] and _inode(path) != stamp[2]:
                parts[part] = ("", "")
        return parts

    def _stamp(self, path: str, old: Stamp, module: str) -> Stamp:
        """A file that last changed while that farm ran was written by one of its own lines."""
        if path.startswith(_SYSTEM):
            return ("system",)
        if old and any(start <= os.stat(path).st_mtime_ns / SECOND <= end for start, end in self._periods):
            return old
        if len(old) == 1 and old[0] not in ("", "system"):
            digests = [(OwnModule(name, path).digest,) for name in (module, "__main__")]  # as after python -m
            return old if old in digests else digests[0]
        return state.stamp if (state := self._reader.state(path)) else old


def _inode(path: str) -> int:
    return os.stat(path).st_ino if os.path.exists(path) else 0


def void_overwritten(past: Past, folder: str, kept: Mapping[str, int]) -> None:
    """Object to each old result whose file another task has since written, in a run that lacked its own."""
    journal, run = JournalReader(folder), 0
    begun: dict[int, dict[int, tuple[Add, Trace | None]]] = {}  # by the position of a run, and the id
    waited_for: dict[str, set[str]] = {}  # by the key of the task that writes them
    for position, (task, record) in enumerate(journal, 1):
        if isinstance(record, Run):
            run = position
        elif isinstance(record, Add) and record.until in journal.tasks:
            waited_for.setdefault(journal.tasks[record.until].key, set()).update(record.writes)
        elif task and (isinstance(record, (Begin, Start)) or (isinstance(record, End) and record.start)):
            begun.setdefault(run, {})[task.id] = task, getattr(record, "trace", None)

    def written_by(task: Add, trace: Trace | None) -> set[str]:
        if trace is not None:
            return {name for name, _ in past.files.entries(trace.left)}
        if task.line:
            return {os.path.normpath(name) for name in _REDIRECT.findall(task.key) if not name.startswith("/dev/")}
        return set() if task.until else {*task.writes, *waited_for.get(task.key, ())}

    for run, lacked in past.lacked.items():
        written = {name for each in begun.get(run, {}).values() for name in written_by(*each)}
        for key in lacked:
            if not isinstance(old := past.finished.get(key), OldResult) or max(old.position, kept.get(key, 0)) > run:
                continue
            if name := min(written & written_by(old.add, None), default=""):
                old.objection = old.objection or f"another task has since written {name}"


class Upgrade:
    """Brings ``past`` into today's form, and holds what only the earlier formats have."""

    def __init__(self, past: Past, folder: str) -> None:
        self.past, self.folder = past, folder
        self._periods: list[list[float]] = []  # in which the runs before format 4 worked
        self._items: dict[str, list[tuple[records.Add, records.Items]]] = {}  # of formats 1 and 2, by their map's key
        self._forgotten: dict[str, set[int]] = {}  # indexes of those
        self._kept: dict[str, int] = {}  # by key: where a later run last gave a result its own fingerprint
        self._read()
        for key, stored in past.finished.items():
            if stored.run.format < WITH_TRACES:
                past.finished[key] = self._translated(OldResult(*structs.astuple(stored)))
        if any(past.lacked.values()):
            void_overwritten(past, folder, self._kept)

    def _translated(self, old: OldResult) -> OldResult:
        if old.run.format < WITH_FINGERPRINTS and old.add.key not in self._kept:
            old.basis = NO_BASIS
            if old.add.key.startswith("wait_for("):  # nothing says which attempt at its producer it had followed
                old.since = math.inf
        if old.children is not None:
            with contextlib.suppress(Exception):  # they are refused by name when the task is to be reused
                added = attachments.unpack_tasks(records.fetch(self.folder, old.children))
                entries = [old_results.child_entry(each, old.run, self.past.home) for each in added.entries]
                old.children = blobs.as_bytes(attachments.pack_tasks(added._replace(entries=entries)))
        if not old.run.home:  # format 1 did not record it
            old.run = structs.replace(old.run, home=printable(self.past.home))
        return old

    def _read(self) -> None:
        run = records.Run(0, "", "", format=records.FORMAT_VERSION)
        homes = set()  # only these formats ran a task again for a path in the folder where the case had been
        for position, (task, record) in enumerate(records.JournalReader(self.folder), 1):
            if isinstance(record, records.Run):
                run = record
                self._periods += [[run.time, run.time]] if run.format < WITH_TRACES else []
                if run.format >= WITH_FINGERPRINTS:
                    homes.add(run.home)
            elif isinstance(record, records.End) and record.state == "done" and run.format < WITH_TRACES:
                self._periods[-1][1] = record.end
            elif isinstance(record, records.Keep) and task:
                self._kept[task.key] = position
            elif isinstance(record, records.Items) and task and run.format < WITH_FINGERPRINTS:
                self._items.setdefault(task.key, []).append((task, record))
            elif isinstance(record, records.Forget):
                for key in record.keys:
                    self._items.pop(key, None)
                for key, indexes in record.old_items.items():
                    self._forgotten.setdefault(key, set()).update(indexes)
        self.past.old_homes &= homes

    def commands(self, commands: Sequence[tuple[Task, Stored | None]], words: Words) -> None:
        """Give each old record of a command its parts as they are now."""
        files = OldFiles(words, self.past, self._periods)
        for task, stored in commands:
            if isinstance(stored, OldResult):
                stored.present = files.basis(task, stored)

    def maps_called(self, key: str) -> list[records.Add]:
        return [add for add, _ in self._items.get(key, ())]

    def items_by_index(self, key: str) -> dict[int, StoredItem]:
        """The finished items of a map of format 1 or 2."""
        found = {}
        for _, record in self._items.get(key, ()):
            made = ((at, index) for at, index in enumerate(record.indexes) if record.sizes[at])
            found.update({index: StoredItem(NO_BASIS, 0, 0, record, at) for at, index in made})
        for index in self._forgotten.get(key, ()):
            found.pop(index, None)
        return found
