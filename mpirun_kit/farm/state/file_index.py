"""The files that the journal knows, and how they are on the disk now. Each version has a number, which tasks share."""

import itertools
import os
from collections.abc import Iterable, Iterator

from mpirun_kit.farm.observing.stamps import APPENDED, Contents, Places, holds, kind_of, names_in
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.fingerprint import same_state
from mpirun_kit.farm.state.records import Stamp, Trace
from mpirun_kit.process import shared_disk

LOST = "", ("lost",)  # in place of a file whose record was deleted from the journal


class FileIndex:
    """Numbers the versions of files, and knows who left each. ``home`` is the farm's directory now."""

    def __init__(self, home: str = "") -> None:
        self._home = home
        self._move = "", ""  # of the folder that holds the case, since the run that is being read
        self._files: dict[int, tuple[str, Stamp]] = {}
        self._numbers: dict[tuple[str, Stamp], int] = {}
        self._next = 0
        self.versions: dict[str, list[int]] = {}
        self.whole: set[str] = set()  # the files that a task has made or read, and not only appended to
        self.listed: dict[str, dict[str, int]] = {}  # the names that have been seen in each folder, in that order
        self.left_by: dict[int, str] = {}  # the key of the task that first left each version
        self.last_left: dict[str, tuple[Trace, Stamp]] = {}  # by the last task that changed each file

    def __getitem__(self, number: int) -> tuple[str, Stamp]:
        return self._files.get(number, LOST)

    def entries(self, numbers: tuple[int, ...]) -> Iterator[tuple[str, Stamp]]:
        return map(self.__getitem__, numbers)

    def begin_run(self, home: str) -> None:
        """Take the files beside a case to have moved with it, from the first folder whose name differs."""
        old, new = home, self._home or home
        while old != new and os.path.basename(old) == os.path.basename(new):
            old, new = os.path.dirname(old), os.path.dirname(new)
        self._move = ("", "") if old == new or holds(old, new) or holds(new, old) else (old, new)

    def _moved(self, name: str) -> str:
        old, new = self._move
        return new + name[len(old) :] if old and holds(old, name) else name

    def add(self, record: records.Files) -> None:
        for number, (name, stamp) in enumerate(record.files, record.first):
            self._enter(number, (self._moved(name), stamp))
        for folder, names in record.listed.items():
            self._enter_names(self._moved(folder), names)

    def _enter(self, number: int, file: tuple[str, Stamp]) -> int:
        self._files[number], self._numbers[file], self._next = file, number, number + 1
        self.versions.setdefault(file[0], []).append(number)
        if len(file[1]) == 3:
            self.whole.add(file[0])
        return number

    def _enter_names(self, folder: str, names: list[str]) -> None:
        known = self.listed.setdefault(folder, {})
        known.update(zip(names, range(len(known), len(known) + len(names)), strict=True))

    def numbers(self, files: dict[str, Stamp], new: records.Files) -> tuple[int, ...]:
        """The number of each version. Those that the journal lacks are added to ``new``."""
        numbers = tuple(map(self._numbers.get, files.items()))
        if None not in numbers:
            return numbers  # type: ignore[return-value]
        return tuple(self._number(name, stamp, new) for name, stamp in files.items())

    def _number(self, name: str, stamp: Stamp, new: records.Files) -> int:
        file = name, self._short_listing(name, stamp, new) if is_listing(name) else stamp
        if (number := self._numbers.get(file)) is None:
            new.first = new.first if new.files else self._next
            new.files.append(file)
            number = self._enter(self._next, file)
        return number

    def _short_listing(self, folder: str, stamp: Stamp, new: records.Files) -> Stamp:
        """Its kinds, how many of the folder's names were known by then, and those of them that were not there."""
        kinds, *names = map(str, stamp)
        if fresh := [name for name in names if name not in self.listed.get(folder, ())]:
            new.listed[folder] = fresh
        self._enter_names(folder, fresh)
        gone = self.listed[folder].keys() - names
        return kinds, "", len(self.listed[folder]), *sorted(name for name in gone if is_alike(name, kinds))


def is_listing(name: str) -> bool:
    return name.endswith(os.sep)


def is_alike(name: str, kinds: str) -> bool:
    return not kinds or f"/{kind_of(name)}/" in f"/{kinds}"


def inside(listing: str, name: str) -> str:
    return (listing + name).removeprefix("./")


class Disk:
    """What was there, by name. Each file is asked about once. ``differing`` has the versions that were not there."""

    def __init__(self, index: FileIndex, places: Places, contents: Contents) -> None:
        self._index, self._places, self._contents = index, places, contents
        self._examined: set[int] = set()
        self.stamps: dict[str, Stamp] = {}
        self.differing: set[int] = set()

    def look(self, traces: Iterable[Trace]) -> None:
        numbers = set(itertools.chain.from_iterable(trace.used + trace.left for trace in traces)) - self._examined
        for number in sorted(numbers):
            name, stamp = self._index[number]
            if name not in self.stamps:
                self.stamps[name] = self._stamp(name, stamp)
            if is_listing(name) or stamp[:1] == (APPENDED,) or not same_state(stamp, self.stamps[name]):
                self.differing.add(number)
        self._examined |= numbers

    def _stamp(self, name: str, stored: Stamp) -> Stamp:
        path = self._places.path(name)
        if is_listing(name):
            return tuple(names_in(path))
        stamp = self._contents.stamp(path, self._places)
        return self._contents.stamp(path, self._places) if stored and not stamp and shared_disk.exists(path) else stamp
