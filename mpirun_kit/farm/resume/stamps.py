"""Reads the state of files and folders. It may wait for the file system, so the engine's thread never calls it."""

import contextlib
import os
import stat
import time
from collections.abc import Container, Iterator
from hashlib import blake2b

from mpirun_kit.farm.core.actions import FileState
from mpirun_kit.farm.resume.digests import SIZE, text_digest

SMALL = 4 << 20  # bytes, up to which a file counts by its content
SECOND = 10**9
SET_ASIDE = ".unfinished"  # ends the name of what an attempt left half made
_EMPTY_FOLDER = FileState((0, 0, "folder"), 0)
_MOST_REMEMBERED = 100_000
_COARSEST_TICK = 0.05  # seconds by which a file system with fractions may round a time


def is_racy(nanoseconds: int) -> bool:
    """Whether a file could change again and keep this time, as within one second on Lustre."""
    age = time.time() - nanoseconds / SECOND
    return -1 < age < (_COARSEST_TICK if nanoseconds % SECOND else 1 + _COARSEST_TICK)


class StampReader:
    """Reads each version of a small file once."""

    def __init__(self) -> None:
        self._contents: dict[tuple[int, ...], str] = {}

    def state(self, path: str, skipped: Container[str | None] = (), deep: bool = True) -> FileState | None:
        """None if it is not there. Unless ``deep``, nothing is read and no folder is walked."""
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

    def _look(self, path: str, cached: os.stat_result, deep: bool) -> tuple[os.stat_result, str]:
        """NFS answers ``stat`` from memory, and asks its server when a file is opened."""
        if not (stat.S_ISREG(cached.st_mode) or stat.S_ISDIR(cached.st_mode)):
            return cached, "special"
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except PermissionError:
            return cached, ""
        try:
            found = os.fstat(descriptor)
            is_read = deep and stat.S_ISREG(found.st_mode) and found.st_size <= SMALL
            return found, self._content(descriptor, found) if is_read else ""
        finally:
            os.close(descriptor)

    def _content(self, descriptor: int, found: os.stat_result) -> str:
        version = found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
        if version in self._contents:
            return self._contents[version]
        may_change_unseen = is_racy(found.st_ctime_ns)
        with open(descriptor, "rb", buffering=0, closefd=False) as file:
            content = blake2b(file.readall(), digest_size=SIZE).hexdigest()
        if len(self._contents) >= _MOST_REMEMBERED:
            self._contents.clear()
        if not may_change_unseen:
            self._contents[version] = content
        return content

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
                if entry.path in skipped or _is_the_kits(entry.name):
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


def _is_the_kits(name: str) -> bool:
    return name == "__pycache__" or name.startswith(".mpirun_kit.") or (name[0] == "." and SET_ASIDE in name)


def _summary(members: dict[str, FileState], prefix: int) -> tuple[str, str, int]:
    """A digest of a folder's files, one with times in whole seconds, and whether the times have no fractions."""
    fine, coarse = [], []
    for path, state in sorted(members.items()):
        size, modified, content = state.stamp
        fine.append((path[prefix:], content or (size, modified)))
        coarse.append((path[prefix:], content or (size, int(modified) // SECOND)))
    is_coarse = not any(int(state.stamp[1]) % SECOND for state in members.values() if not state.stamp[2])
    return text_digest(repr(fine)), text_digest(repr(coarse)), int(is_coarse)
