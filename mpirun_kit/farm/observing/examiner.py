"""Looks at the files of a task that has ended, and says what it used and what it left. It runs on the task's node."""

import contextlib
import functools
import os
import re
from collections.abc import Collection, Iterator

from mpirun_kit.farm.observing import states
from mpirun_kit.farm.observing.accesses import HIDES, PACKAGE, Access, Accesses, Version
from mpirun_kit.farm.observing.observation import version_of
from mpirun_kit.farm.observing.states import APPENDED, FOLDER, Contents, Places, holds, is_racy, kind_of
from mpirun_kit.farm.wire.messages import Observed, Stamp
from mpirun_kit.shell_words import variables_in

_SCRIPT = re.compile(r".*\.(\w{0,2}sh|py|pl|awk|[Rr]|ncl|jl|lua)")
_MOST_LINKS = 40  # on one path, as for the kernel
_MOST_REMEMBERED = 100_000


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
        words: set[str] = set()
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
                used.update({self.name(path): stamp} if stamp[0] == states.PACKAGE else {})
        for folder, version in accesses.listed.items():
            if not (folder in accesses.files and accesses.files[folder].is_made):
                used[self.name(folder) + os.sep] = self._listing(folder, version, inputs, accesses)
        return Observed(used, left, tuple(words), tuple(sorted(map(states.as_text, accesses.texts[HIDES]))))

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
        used = {states.as_text(path[len(start) :].partition(os.sep)[0]) for path in inputs if path.startswith(start)}
        names = states.names_in(folder)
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
