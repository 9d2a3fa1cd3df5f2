"""The files of one attempt, as its log has them so far, and those that its worker remembers."""

import functools
import os
import stat
import time
from collections.abc import Callable, Collection, Iterable

from mpirun_kit.farm.observing.accesses import PACKAGE, Accesses, LogRecord, Version, parsed
from mpirun_kit.farm.observing.logs import KEPT, MARK, FileLog
from mpirun_kit.farm.wire.messages import NOTHING_OBSERVED, ModuleSource
from mpirun_kit.process import proc_table

_SETUP = -1  # in place of the position of a map's item
_real = functools.lru_cache(maxsize=None)(os.path.realpath)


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
