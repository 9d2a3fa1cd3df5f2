"""The names under which files are stored, and the stamps that say what is there. docs/journal.md lists the forms."""

import contextlib
import os
import re
import stat
import time
from hashlib import blake2b
from typing import NamedTuple

from mpirun_kit.farm.observing import packages
from mpirun_kit.farm.wire.messages import Stamp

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
        if folder.endswith("-packages") and (version := packages.package_version(name.partition(".")[0], path)):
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
