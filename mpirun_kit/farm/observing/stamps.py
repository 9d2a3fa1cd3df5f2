"""Reads the state of declared files and folders. It may wait, so the engine's thread never calls it."""

import contextlib
import os
import stat
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

from mpirun_kit.farm.observing.states import SECOND, Contents, is_the_kits
from mpirun_kit.farm.wire.blobs import text_digest
from mpirun_kit.farm.wire.messages import Stamp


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
