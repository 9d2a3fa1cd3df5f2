"""Reduces a task's records to one entry for each file. Pure."""

import functools
import itertools
import os
from collections.abc import Iterable
from typing import NamedTuple

# The acts of observer/files.c.
READS, SOURCES, PROBES = "r", "s", "p"  # it is opened for reading, opened by a shell, or only asked about
LISTS, WALKS, PACKAGE = "l", "t", "i"  # to walk is to list a folder on the way through a tree
LINKS = "k"  # the path leads to one of the system's files
UPDATES = "u"  # it is opened in a way that may change it, as Fortran opens a namelist
WRITES, MAKES, MOVES_IN = "w", "n", "m"  # it is made anew: by open, as a folder or a link, or by rename
APPENDS, REMOVES = "a", "x"
HIDES, LEADS = "h", "g"  # in place of a path: a program that cannot be observed, and a new process group
INCOMPLETE = "a task whose files could not all be recorded"  # in place of such a program
_FIRST_FILES = 1000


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
        self.texts: dict[str, set[str]] = {PACKAGE: set(), HIDES: set(), LEADS: set()}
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
