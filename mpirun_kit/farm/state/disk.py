"""Looks at the files that finished tasks used and left. It may wait for the file system."""

import itertools
from collections.abc import Iterable

from mpirun_kit.farm.observing.states import APPENDED, Contents, Places, names_in
from mpirun_kit.farm.state.file_index import FileIndex, is_listing
from mpirun_kit.farm.state.fingerprint import same_state
from mpirun_kit.farm.state.records import Stamp, Trace
from mpirun_kit.process import shared_disk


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
