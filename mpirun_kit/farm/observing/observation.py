"""The files that one attempt has used and left, from the observer's log and a look at each, on the task's node.

observer/files.c describes the logs, which are in the node's memory.
"""

import contextlib
import functools
import itertools
import os
import re
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from mpirun_kit.farm.observing import stamps
from mpirun_kit.farm.observing.stamps import APPENDED, FOLDER, Contents, Places, holds, is_racy, kind_of
from mpirun_kit.farm.wire.messages import NOTHING_OBSERVED, ModuleSource, Observed, Stamp
from mpirun_kit.process import proc_table
from mpirun_kit.process.variables import SEARCH_PATHS
from mpirun_kit.shells import variables_in

HEADER = 8 * (2 + 2048)  # bytes: how many have been written, the epoch, and what is recent
EPOCH_AT = 8
END = b"\0\n"
MARK, KEPT = "e", "c"  # a worker's own records: those before belong to the item SIZE, and with KEPT to later ones too

# The acts of observer/files.c.
READS, SOURCES, PROBES = "r", "s", "p"  # it is opened for reading, opened by a shell, or only asked about
LISTS, WALKS, PACKAGE = "l", "t", "i"  # to walk is to list a folder on the way through a tree
LINKS = "k"  # the path leads to one of the system's files
UPDATES = "u"  # it is opened in a way that may change it, as Fortran opens a namelist
WRITES, MAKES, MOVES_IN = "w", "n", "m"  # it is made anew: by open, as a folder or a link, or by rename
APPENDS, REMOVES = "a", "x"
HIDES, LEADS = "h", "g"  # in place of a path: a program that cannot be observed, and a new process group
ASKS = "v"  # in place of a path: a variable that a compiled program has asked for
INCOMPLETE = "a task whose files could not all be recorded"  # in place of such a program
_FIRST_FILES = 1000

_SETUP = -1  # in place of the position of a map's item
_real = functools.lru_cache(maxsize=None)(os.path.realpath)

_SCRIPT = re.compile(r".*\.(\w{0,2}sh|py|pl|awk|[Rr]|ncl|jl|lua)")
_MOST_LINKS = 40  # on one path, as for the kernel
_MOST_REMEMBERED = 100_000


class FileLog:
    """Makes a log, or raises OSError, and reads it. It holds no descriptor."""

    def __init__(self, path: str, rules: str) -> None:
        self.path = path
        self.setting = os.fsencode(path + rules)
        self.has_lost = self.is_removed = False
        self._read = self._kept = HEADER
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", buffering=0) as file:
            try:
                os.posix_fallocate(file.fileno(), 0, HEADER)  # a program would die of a hole that cannot be filled
            except OSError:
                self.remove()
                raise

    def records(self) -> list[bytes]:
        """The records that are new since the last call."""
        try:
            status = os.stat(self.path)
            if not status.st_mode & 0o600:
                self.has_lost = True
                os.chmod(self.path, 0o600)
            if status.st_size <= self._read:
                return []
            with open(self.path, "rb", buffering=0) as file:
                *whole, rest = (data := os.pread(file.fileno(), status.st_size - self._read, self._read)).split(END)
        except OSError:  # the task has cleared the folder
            self.has_lost |= not self.is_removed
            return []
        self._read += len(data) - len(rest)
        return whole

    def keep(self) -> None:
        """Count what a resident shell used as it started for each of its lines, if that is more than folders."""
        self._read = HEADER
        if all(record.startswith(b"p d ") for record in self.records()):
            self.clear()
        self._kept, self._read = self._read, HEADER

    def clear(self, keeps: bool = True) -> None:
        """Empty it for another task. The header stays, since a worker's processes may have mapped it."""
        if self._read > HEADER or self.has_lost or not keeps:
            self._kept = self._kept if keeps else HEADER
            self._read, self.has_lost = HEADER, False
            with contextlib.suppress(OSError), open(self.path, "r+b", buffering=0) as file:
                file.truncate(self._kept)
                os.pwrite(file.fileno(), os.urandom(6), EPOCH_AT)

    def remove(self) -> None:
        self.is_removed = True
        with contextlib.suppress(OSError):
            os.unlink(self.path)


class Version(NamedTuple):
    """A file as the observer found it. ``type`` is f, d, l, or - if nothing was there."""

    type: str
    size: int = 0
    modified: int = 0
    changed: int = 0


class LogRecord(NamedTuple):
    """One act on one path. ``spelled`` is how the program named it, if that had a link in it."""

    act: str
    version: Version
    path: str
    spelled: str = ""


@functools.lru_cache(maxsize=8192)
def parsed(record: bytes) -> LogRecord:
    try:
        head, path, spelled = os.fsdecode(record).split("\0")
        act, kind, *numbers = head.split()
        return LogRecord(act, Version(kind, *map(int, numbers)), path, spelled)
    except (ValueError, TypeError):  # a full disk has torn it
        return LogRecord(HIDES, Version("-"), INCOMPLETE)


class Access:
    """All that a task did to one path."""

    found: Version | None = None  # before the task changed it, if that may have mattered
    is_read = False
    is_sourced = False
    may_change = False
    is_made = False
    is_folder_or_link = False  # that the task has made
    is_removed = False  # before the task had made it
    appended_at: int | None = None


class Accesses:
    """All that one task did to files."""

    def __init__(self) -> None:
        self.files: dict[str, Access] = {}
        self.listed: dict[str, Version] = {}
        self.walked: set[str] = set()
        self.spellings: set[tuple[str, str]] = set()  # each with the path that it led to
        self.moved: list[tuple[str, str]] = []  # folders, each from one path to another
        self.texts: dict[str, set[str]] = {PACKAGE: set(), HIDES: set(), LEADS: set(), ASKS: set()}
        self._last_removed = ""

    @property
    def is_empty(self) -> bool:
        """The shortest tasks touch none of the user's files, and must not pay for an examination."""
        return not (self.files or self.listed or self.spellings or any(self.texts.values()))

    def add(self, records: Iterable[LogRecord]) -> None:
        for act, version, path, spelled in records:
            if spelled:
                self.spellings.add((spelled, path))
            if act in self.texts:
                self.texts[act].add(path)
            elif act in (LISTS, WALKS) and version.type == "d":
                self.listed.setdefault(path, version)
                self.walked.update([path] if act == WALKS else [])
            elif act != LINKS:
                self._note(self.of(path), act, version, path)

    def give_up(self) -> None:
        """Note that records were lost. The first files still count, since the task's programs are among them."""
        self.texts[HIDES].add(INCOMPLETE)
        self.files = dict(itertools.islice(self.files.items(), _FIRST_FILES))
        self.listed, self.spellings, self.moved = {}, set(), []

    def of(self, path: str) -> Access:
        return self.files.get(path) or self.files.setdefault(path, Access())

    def _note(self, access: Access, act: str, version: Version, path: str) -> None:
        is_there = version.type != "-"
        is_new = act in (WRITES, MAKES, MOVES_IN) or (act == UPDATES and version.type == "f" and not version.size)
        if is_new or (act == REMOVES and not is_there):
            if not (access.is_read or access.may_change):  # what was there made no difference
                access.found = None
            access.is_removed |= not is_new and not access.is_made
            access.is_made |= is_new
            access.is_folder_or_link = act == MAKES
            if act == MOVES_IN and version.type == "d":
                self.moved.append((self._last_removed, path))
            self._last_removed = self._last_removed if is_new else path
        elif access.is_made or access.is_removed:
            access.is_made |= act in (UPDATES, APPENDS)
        else:
            if (access.found is None or access.found.type == "-") and (is_there or act != UPDATES):
                access.found = version  # of a file that it has waited for, the first that it saw
            if act == APPENDS and access.appended_at is None:
                access.appended_at = version.size
            access.may_change |= act == UPDATES
            access.is_read |= act in (READS, SOURCES)
            access.is_sourced |= act == SOURCES

    def appended(self) -> dict[str, int]:
        """The files that it has only appended to, each with the size that it had before."""
        only = ((path, each) for path, each in self.files.items() if not (each.is_made or each.is_read))
        return {path: each.appended_at for path, each in only if each.appended_at is not None}

    def made(self) -> list[str]:
        """The files that it has made without trying to read them first, as it would a file of its saved state."""
        made = ((path, each) for path, each in self.files.items() if each.is_made and not each.is_folder_or_link)
        return [path for path, each in made if not (each.is_read or each.found)]


@functools.lru_cache(maxsize=1)
def _being_written(_tenth_of_a_second: int) -> Callable[[Iterable[str]], list[str]]:
    """One look at the node's processes serves all the tasks that are stopped together."""
    return proc_table.being_written()


def version_of(path: str) -> Version:
    """What a path leads to now. A device, a pipe or a socket has no type."""
    try:
        found = os.stat(path)
    except OSError:
        return Version("-")
    kind = "d" if stat.S_ISDIR(found.st_mode) else "f" if stat.S_ISREG(found.st_mode) else ""
    return Version(kind, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


class Remembered:
    """A worker's log, and the files that it has loaded, which count for all its later calls."""

    def __init__(self, log: FileLog | None, modules: list[dict[str, ModuleSource]]) -> None:
        self.log = log
        self.observed = NOTHING_OBSERVED
        self._modules = modules

    def imported(self) -> set[str]:
        """The paths of the script's modules. They count by what a function reaches in them, and not as files."""
        return {_real(path) for sources in self._modules for path, _ in sources.values()}


class Observation:
    """The files of one attempt. For a batch of a map, ``accesses`` has those of the item that is running."""

    reported_items = 0
    reported: object = None  # of its appends
    open_files: Collection[str] | None = None  # those that it was writing when it was stopped

    def __init__(self, log: FileLog | None, remembered: Remembered | None = None, has_items: bool = False) -> None:
        self.log, self.remembered, self._has_items = log, remembered, has_items
        self.accesses = Accesses()
        self.items: dict[int, Accesses] = {}
        self.kept: list[LogRecord] = []
        self._unmarked: list[LogRecord] = []

    def read(self) -> bool:
        """Take in the log's new records. Return whether there were any."""
        if not (records := self.log.records() if self.log else ()):
            return False
        if self.remembered is None:
            self.accesses.add(map(parsed, records))
        for record in map(parsed, records) if self.remembered else ():
            if record.act in (MARK, KEPT):
                self._marked(record)
            elif record.act != PACKAGE:  # which count by what the function reaches
                self._unmarked.append(record)
                self.accesses.add([record])
        return True

    def _marked(self, mark: LogRecord) -> None:
        records, self._unmarked = self._unmarked, []
        if mark.act == KEPT and self.remembered is not None:
            imported = self.remembered.imported()
            records = [record for record in records if record.path not in imported]
            self.kept += records
            for path in imported:
                self.accesses.files.pop(path, None)
        if mark.version.size == _SETUP:
            self.accesses = Accesses()
        elif self._has_items:
            self.items.setdefault(mark.version.size, Accesses()).add(records)
            self.accesses = Accesses()

    def note_open_files(self) -> None:
        """Call it before the task is signalled."""
        self.read()
        made = self.accesses.made()
        self.open_files = _being_written(int(10 * time.monotonic()))(made) if made else []

    def name(self, act: str, paths: Iterable[str]) -> None:
        """Note files on behalf of a program that cannot be observed, before it starts."""
        for path in paths:
            if (version := version_of(path)).type:
                self.accesses.add([LogRecord(act, version, os.path.realpath(path), path)])


class Examiner:
    """Turns a task's accesses into stamps. ``variables`` are those that are set.

    Most tasks share most of their files, so each version is looked at once.
    """

    def __init__(self, places: Places, variables: Collection[str]) -> None:
        self._places = places
        self._variables = variables
        self._contents = Contents()
        self.name = functools.lru_cache(_MOST_REMEMBERED)(places.name)
        self._known = functools.lru_cache(_MOST_REMEMBERED)(self._look)
        self._links = functools.lru_cache(_MOST_REMEMBERED)(self._links_on)
        self._first_seen = functools.lru_cache(_MOST_REMEMBERED)(_time_of_change)

    def now(self, path: str) -> Stamp:
        return self._contents.stamp(path, self._places)

    def observed(self, accesses: Accesses) -> Observed:
        self._follow_moves(accesses)
        used: dict[str, Stamp] = {}
        left: dict[str, Stamp] = {}
        words = {name for name in accesses.texts[ASKS] if name.isidentifier() and name not in SEARCH_PATHS}
        inputs = []
        for path, access in accesses.files.items():
            if holds(path, self._places.home):
                continue
            before, after, names = self._judge(path, access)
            if before is not None:
                used[self.name(path)] = before
            if after is not None:
                left[self.name(path)] = after
            if names is not None:
                words |= names
            is_data = (access.is_read or access.may_change) and (names is None or access.is_sourced)
            if (before and is_data) or after == ():
                inputs.append(path)
        for spelled, path in accesses.spellings:
            used.update((name, stamp) for name, stamp in self._links(spelled, path) if name not in left)
        for path in accesses.texts[PACKAGE]:
            if "mpirun_kit" not in os.path.basename(path) and (stamp := self._known(path, Version("-"), False)[0]):
                used.update({self.name(path): stamp} if stamp[0] == stamps.PACKAGE else {})
        for folder, version in accesses.listed.items():
            if not (folder in accesses.files and accesses.files[folder].is_made):
                used[self.name(folder) + os.sep] = self._listing(folder, version, inputs, accesses)
        return Observed(used, left, tuple(words), tuple(sorted(map(stamps.as_text, accesses.texts[HIDES]))))

    def _follow_moves(self, accesses: Accesses) -> None:
        for old, new in reversed(accesses.moved):
            for folder, folders, files in os.walk(new):
                for path in (os.path.join(folder, name) for name in (*folders, *files)):
                    accesses.of(path).is_made = True
                    source = accesses.of(old + path[len(new) :])
                    source.is_removed = not source.is_made

    def _judge(self, path: str, access: Access) -> tuple[Stamp | None, Stamp | None, frozenset[str] | None]:
        """What the task found there, what it left there, and the variables that it names if it is a script."""
        found = access.found
        if not (access.is_made or access.is_removed or access.may_change or access.appended_at is not None):
            assert found is not None
            if found.type == "-":
                return (), None, None
            stamp, names = (self._look if is_racy(found.changed) else self._known)(path, found, access.is_sourced)
            return stamp, None, names
        if access.appended_at is not None and not (access.is_made or access.is_removed or access.is_read):
            return None, (APPENDED, access.appended_at, version_of(path).size, ""), None
        now = self.now(path)
        before = None if found is None or found.type in "-l" else _without_content(found)
        if not access.is_made and before is not None and now[:2] == before[:2]:
            return now, None, None
        return before, now if now or before or access.is_removed else None, None

    def _look(self, path: str, found: Version, is_sourced: bool) -> tuple[Stamp, frozenset[str] | None]:
        stamp = self.now(path)
        if found.type == "d":
            return FOLDER, None
        if found.type != "f":
            return stamp, None
        if stamp[:2] != (found.size, found.modified):  # somebody else has changed it since
            return _without_content(found), None
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if stamp[2] and (is_sourced or _SCRIPT.fullmatch(path) or file.peek(2).startswith(b"#!")):
                text = file.read()
                if b"\0" not in text:
                    return stamp, frozenset(variables_in(text.decode("latin-1"), self._variables))
        return stamp, None

    def _links_on(self, spelled: str, _real: str) -> list[tuple[str, Stamp]]:
        """The links on a path, but for those that only lead to the farm's directory, since a case may be moved."""
        links = (link for link in _links_on(spelled) if not holds(os.path.realpath(link), self._places.home))
        return [(self.name(link), self.now(link)) for link in links]

    def _listing(self, folder: str, listed: Version, inputs: list[str], accesses: Accesses) -> Stamp:
        """The kinds of name that the task used there, and then the names of those kinds. With no kind, all count."""
        start = os.path.join(folder, "")
        used = {stamps.as_text(path[len(start) :].partition(os.sep)[0]) for path in inputs if path.startswith(start)}
        names = stamps.names_in(folder)
        others = [name for name in names if name not in used and start + name not in accesses.files]
        kinds = {kind_of(name) for name in used}
        if kinds and folder in accesses.walked:  # it takes all that is there, or at least looks into each folder
            kinds = kinds | {""} if others else set()
        late = set()
        if _time_of_change(folder) != listed.changed:
            alike = (name for name in others if not kinds or kind_of(name) in kinds)
            late = {name for name in alike if self._first_seen(start + name) > listed.changed}
        counted = (name for name in names if name not in late and (not kinds or kind_of(name) in kinds))
        return "".join(f"{kind}/" for kind in sorted(kinds)), *counted


def _without_content(found: Version) -> Stamp:
    return FOLDER if found.type == "d" else (found.size, found.modified, "")


def _time_of_change(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.lstat(path).st_ctime_ns
    return 0


def _links_on(path: str) -> Iterator[str]:
    here, rest, count = os.sep, path.split(os.sep)[::-1], 0
    while rest and count < _MOST_LINKS:
        here = os.path.normpath(os.path.join(here, rest.pop()))
        with contextlib.suppress(OSError):
            target = os.readlink(here)
            yield here
            here, count = os.sep if os.path.isabs(target) else os.path.dirname(here), count + 1
            rest += target.split(os.sep)[::-1]
