"""Checks old results by the files that their records name. Nothing was observed before format 4."""

import os
import re
from collections.abc import Mapping

from mpirun_kit.cluster.libraries import locate
from mpirun_kit.farm.functions.own_modules import OwnModule
from mpirun_kit.farm.observing.stamps import StampReader
from mpirun_kit.farm.observing.states import SECOND
from mpirun_kit.farm.resume.words import Words, text_of
from mpirun_kit.farm.state.fingerprint import DIRECTORY, Basis
from mpirun_kit.farm.state.past import Past, Stored
from mpirun_kit.farm.state.records import Add, Begin, End, JournalReader, Run, Stamp, Start, Trace
from mpirun_kit.farm.tasks.tasks import Task
from mpirun_kit.farm.upgrade.old_results import NO_BASIS, OldResult
from mpirun_kit.observer.library import start_of
from mpirun_kit.shell_words import variables_in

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
