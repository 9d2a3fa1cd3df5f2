"""The names under which files are stored, and the stamps that say what is there. docs/journal.md lists the forms.

Reading a stamp may wait, so the engine's thread never does.
"""

import contextlib
import functools
import os
import re
import stat
import sys
import time
from collections.abc import Container, Iterator, Mapping
from hashlib import blake2b
from typing import Any, NamedTuple

from mpirun_kit.farm.wire.blobs import text_digest
from mpirun_kit.farm.wire.messages import Stamp

_STANDARD = os.path.join(os.path.dirname(os.__file__), "")
_NOT_COUNTED = ("mpirun_kit", "cloudpickle", "__main__", "__mp_main__")
_METADATA = re.compile(r"([^-]+)-([^-]+).*\.(dist|egg)-info")

FOLDER = ("folder",)
LINK, PACKAGE, APPENDED = "link", "package", "appended"
SCRATCH = "$TMPDIR"  # starts the name of a file that the next job will not have
SMALL = 4 << 20  # bytes, up to which a file counts by its content
SECOND = 10**9
SET_ASIDE = ".unfinished"  # ends the name of what an attempt left half made
_DIGEST = 8  # bytes
_MOST_REMEMBERED = 100_000
_COARSEST_TICK = 0.05  # seconds by which a file system with fractions may round a time
# JSON cannot hold a byte that is not UTF-8, so a private character stands for each.
_TO_TEXT = {0xDC00 + byte: 0x10FF00 + byte for byte in range(128, 256)}
_TO_BYTES = {private: escape for escape, private in _TO_TEXT.items()}


def is_ignored(name: str, path: str) -> bool:
    """Whether a module is one of Python's own, which count by its version, or one that only carries a task."""
    top = name.partition(".")[0]
    is_standard = top in sys.stdlib_module_names and path.startswith(_STANDARD)
    return is_standard or top in _NOT_COUNTED or top.startswith("_sysconfigdata")


def root_of(name: str, path: str) -> str:
    """The entry of ``sys.path`` under which a module's file lies."""
    is_package = os.path.basename(path).startswith("__init__.")
    return path.rsplit(os.sep, name.count(".") + 1 + is_package)[0]


def is_installed(name: str, path: str) -> bool:
    root = root_of(name, path)
    if root.endswith(("-packages", ".egg", ".zip")):
        return True
    return any(folder.endswith("dist-info") for folder, _ in _metadata(root).values()) and bool(
        package_version(name, path)
    )


def package_version(name: str, path: str) -> str:
    """The version of the distribution that owns a module, or nothing."""
    return _version(name.partition(".")[0], root_of(name, path))


@functools.cache
def _version(top: str, root: str) -> str:
    if known := _metadata(root).get(top.lower()):
        return known[1]
    return _owners(root).get(top, "")


@functools.cache
def _metadata(root: str) -> dict[str, tuple[str, str]]:
    """The folder and the version of each distribution, by its name. One listing spares ``importlib.metadata``."""
    try:
        found = filter(None, map(_METADATA.fullmatch, os.listdir(root)))
    except OSError:
        return {}
    return {match[1].lower(): (os.path.join(root, match[0]), match[2]) for match in found}


@functools.cache
def _owners(root: str) -> dict[str, str]:
    """The versions by top-level name, for names that differ from their distribution's, as yaml does from PyYAML."""
    versions: dict[str, str] = {}
    for folder, number in sorted(_metadata(root).values()):
        for listing in ("top_level.txt", "RECORD"):
            with contextlib.suppress(OSError), open(os.path.join(folder, listing), errors="replace") as file:
                for top in {re.split(r"[/.,\n]", line, maxsplit=1)[0] for line in file}:
                    versions[top] = f"{versions.get(top, '')} {number}".lstrip()
                break
    return versions


def as_text(path: str) -> str:
    return path if path.isascii() else path.translate(_TO_TEXT)


def holds(folder: str, path: str) -> bool:
    return (path + os.sep).startswith(os.path.join(folder, ""))


def is_the_kits(name: str) -> bool:
    return name == "__pycache__" or name.startswith(".mpirun_kit.") or (name[0] == "." and SET_ASIDE in name)


def kind_of(name: str) -> str:
    """A name's extension, with each number in it as 0. Names of one kind are taken to be alike."""
    return re.sub(r"\d+", "0", os.path.splitext(name)[1])


def is_racy(nanoseconds: int) -> bool:
    """Whether a file could change again and keep this time, as within one second on Lustre."""
    age = time.time() - nanoseconds / SECOND
    return -1 < age < (_COARSEST_TICK if nanoseconds % SECOND else 1 + _COARSEST_TICK)


class Places(NamedTuple):
    """Turns paths into names that move with the farm's directory and the job's scratch folder, and back.

    ``kept`` is the part of the scratch folder that holds the farm's directory, if any does.
    """

    home: str
    scratch: str
    kept: str

    @classmethod
    def of(cls, home: str, scratch: str) -> "Places":
        top = os.path.relpath(home, scratch).partition(os.sep)[0] if holds(scratch, home) else os.devnull
        return cls(home, scratch, os.path.normpath(os.path.join(scratch, top)))

    def name(self, path: str) -> str:
        if holds(self.scratch, path) and not holds(self.kept, path):
            return SCRATCH + as_text(path[len(self.scratch) :])
        return "." if path == self.home else as_text(path.removeprefix(self.home + os.sep))

    def path(self, name: str) -> str:
        spelled = name if name.isascii() else name.translate(_TO_BYTES)
        return self.scratch + spelled[len(SCRATCH) :] if holds(SCRATCH, name) else os.path.join(self.home, spelled)


class Contents:
    """Digests small files, each version once."""

    def __init__(self) -> None:
        self._digests: dict[tuple[int, ...], str] = {}

    def look(self, path: str, cached: os.stat_result, deep: bool = True) -> tuple[os.stat_result, str]:
        """A file's fresh status and its digest. NFS answers ``stat`` from memory, and asks its server at an open."""
        if not (stat.S_ISREG(cached.st_mode) or stat.S_ISDIR(cached.st_mode)):
            return cached, "special"
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except PermissionError:
            return cached, ""
        try:
            found = os.fstat(descriptor)
            is_read = deep and stat.S_ISREG(found.st_mode) and found.st_size <= SMALL
            return found, self._digest(descriptor, found) if is_read else ""
        finally:
            os.close(descriptor)

    def _digest(self, descriptor: int, found: os.stat_result) -> str:
        version = found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
        if known := self._digests.get(version):
            return known
        may_change_unseen = is_racy(found.st_ctime_ns)
        with open(descriptor, "rb", buffering=0, closefd=False) as file:
            digest = blake2b(file.readall(), digest_size=_DIGEST).hexdigest()
        if len(self._digests) >= _MOST_REMEMBERED:
            self._digests.clear()
        if not may_change_unseen:
            self._digests[version] = digest
        return digest

    def stamp(self, path: str, places: Places) -> Stamp:
        """The stamp of what is there now. A link is not followed, and an installed package counts by its version."""
        folder, name = os.path.split(path)
        if folder.endswith("-packages") and (version := package_version(name.partition(".")[0], path)):
            return PACKAGE, version
        with contextlib.suppress(OSError):
            entry = os.lstat(path)
            if stat.S_ISLNK(entry.st_mode):
                return LINK, places.name(os.readlink(path))
            if stat.S_ISDIR(entry.st_mode):
                return FOLDER
            found, digest = self.look(path, entry)
            return () if digest == "special" else (found.st_size, found.st_mtime_ns, digest)
        return ()


def names_in(folder: str) -> list[str]:
    try:
        return sorted(as_text(name) for name in os.listdir(folder) if not is_the_kits(name))
    except OSError:
        return []


class FileState(NamedTuple):
    """A file or a folder as it was at one look."""

    stamp: Stamp
    changed: int  # its inode's time of change, in nanoseconds
    members: Mapping[str, Any] | None = None  # of a folder: the state of each file in it, by its path
    skew: float = 0  # of a file that is waited for: seconds by which its times are ahead of the farm's clock


_EMPTY_FOLDER = FileState((0, 0, "folder"), 0)


class StampReader:
    """Gives the states of files and folders, and reads each version of a small file once."""

    def __init__(self) -> None:
        self._look = Contents().look

    def state(self, path: str, skipped: Container[str | None] = (), deep: bool = True) -> FileState | None:
        """Its state, or None if it is not there. Unless ``deep``, nothing is read and no folder is walked."""
        try:
            entry = os.lstat(path)
            found, content = self._look(path, os.stat(path) if stat.S_ISLNK(entry.st_mode) else entry, deep)
        except OSError:
            return None
        # A link that is made anew has changed, though its target has not.
        changed = max(entry.st_ctime_ns, found.st_ctime_ns) if stat.S_ISLNK(entry.st_mode) else found.st_ctime_ns
        if not stat.S_ISDIR(found.st_mode):
            return FileState((found.st_size, found.st_mtime_ns, content), changed)
        empty: list[str] = []
        members = dict(self._walk(path, skipped, {(found.st_dev, found.st_ino)}, empty)) if deep else {}
        summary = _summary({**members, **dict.fromkeys(empty, _EMPTY_FOLDER)}, len(path))
        return FileState((found.st_size, found.st_mtime_ns, *summary), changed, members)

    def _walk(
        self, top: str, skipped: Container[str | None], seen: set[tuple[int, int]], empty: list[str]
    ) -> Iterator[tuple[str, FileState]]:
        """The files in a folder, by their paths. The folders in it that hold nothing are added to ``empty``.

        Links are followed, and no folder is entered twice.
        """
        folders = [top]
        while folders:
            entries = _entries(folder := folders.pop())
            if not entries and folder != top:
                empty.append(folder)
            for entry in entries:
                if entry.path in skipped or is_the_kits(entry.name):
                    continue
                with contextlib.suppress(OSError):
                    found = entry.stat()
                    if not stat.S_ISDIR(found.st_mode):
                        found, content = self._look(entry.path, found, deep=True)
                        yield entry.path, FileState((found.st_size, found.st_mtime_ns, content), found.st_ctime_ns)
                    elif (found.st_dev, found.st_ino) not in seen:
                        seen.add((found.st_dev, found.st_ino))
                        folders.append(entry.path)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        return []


def _summary(members: dict[str, FileState], prefix: int) -> tuple[str, str, int]:
    """A digest of a folder's files, one with times in whole seconds, and whether the times have no fractions."""
    fine, coarse = [], []
    for path, state in sorted(members.items()):
        size, modified, content = state.stamp
        fine.append((path[prefix:], content or (size, modified)))
        coarse.append((path[prefix:], content or (size, int(modified) // SECOND)))
    is_coarse = not any(int(state.stamp[1]) % SECOND for state in members.values() if not state.stamp[2])
    return text_digest(repr(fine)), text_digest(repr(coarse)), int(is_coarse)
