"""What attempts that did not succeed have left, and how that is set aside before the next."""

import contextlib
import itertools
import math
import os
import shutil
from collections.abc import Iterator

from mpirun_kit.farm.observing.states import SET_ASIDE, Contents, Places
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.fingerprint import same_state
from mpirun_kit.farm.state.records import Stamps


class LeftoverIndex:
    """The leftovers of attempts, by the key of their task."""

    def __init__(self) -> None:
        self.of: dict[str, records.Leftovers] = {}
        self._writers: dict[str, dict[str, float]] = {}  # of each file: when each task had last written there

    def add(self, key: str, record: records.Leftovers) -> None:
        self.of[key] = record
        for name in record.files:
            self.wrote(name, key, record.end or math.inf)

    def wrote(self, name: str, key: str, end: float) -> None:
        self._writers.setdefault(name, {})[key] = end

    def take(self, key: str) -> tuple[Stamps, list[str]]:
        """The files to set aside, and those in which another task's bytes lie among its own."""
        record = self.of.pop(key)
        others = {name: (end for by, end in self._writers[name].items() if by != key) for name in record.files}
        shared = [name for name, ends in others.items() if max(ends, default=0) > record.start]
        own = {name: stamp for name, stamp in record.files.items() if name not in shared}
        return {} if record.has_saved else own, [name for name in shared if record.files[name][0] != -1]


def item_key(key: str, index: int | None) -> str:
    """What the leftovers of a task, or of an item of a map, go by."""
    return key if index is None else f"{key}[{index}]"


def name_aside(path: str) -> str:
    folder, name = os.path.split(path)
    names = (os.path.join(folder, f".{name}{SET_ASIDE}{number or ''}") for number in itertools.count())
    return next(each for each in names if not os.path.lexists(each))


def set_aside(files: Stamps, places: Places) -> Iterator[str]:
    """Move leftovers away, and say what was done. A file that somebody has changed since is left as it is."""
    for name, (before, *stamp) in files.items():
        now = Contents().stamp(path := places.path(name), places)
        if len(now) != 3 or int(now[0]) <= int(before) or (stamp and not same_state(tuple(stamp), now)):
            continue
        with contextlib.suppress(OSError):
            aside = name_aside(path)
            if before == -1:
                os.rename(path, aside)
                yield f"left {name} half made, which is now {places.name(aside)}"
                continue
            with open(path, "r+b") as file, open(aside, "xb") as copy:
                shutil.copymode(path, aside)
                file.seek(int(before))
                shutil.copyfileobj(file, copy)
                copy.close()
                file.truncate(int(before))
            yield f"had appended to {name}, and those bytes are now in {places.name(aside)}"
