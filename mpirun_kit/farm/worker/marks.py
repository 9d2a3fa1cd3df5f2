"""Marks in a worker's log where each call's records end, and whether the call kept something for later ones.

After a call that opened files, the user's globals and caches are walked. If any has changed, those files count for all
the worker's later calls. A cache inside an installed library is not walked.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import sys
from collections.abc import Callable, Container, Iterable
from types import FunctionType, ModuleType
from typing import Any

from mpirun_kit.farm.functions.digests import ATOMS, CACHED
from mpirun_kit.farm.observing import stamps
from mpirun_kit.farm.observing.observation import HEADER, KEPT, MARK
from mpirun_kit.observer import library

_MOST_OBJECTS = 20_000  # that are looked at for one call
_MOST_MEMBERS = 200  # of one of those


class Marks:
    """Writes a worker's marks. ``roots`` gives what lasts from call to call, beside the user's modules."""

    def __init__(self, setting: bytes, roots: Callable[[], Iterable[Any]]) -> None:
        observer = ctypes.PyDLL(library.PATH)
        self._note_libraries = observer.mpirun_kit_note_libraries
        self._path = setting.partition(b":")[0]
        with open(self._path, "r+b") as file:
            self.counts = memoryview(mmap.mmap(file.fileno(), HEADER)).cast("Q")  # of bytes written, and the epoch
        self.marked = 0  # the first of those, at the last mark
        self._has_grown = False
        self._roots = roots
        self._state: list[object] = []
        self._examined = set(sys.modules)
        self._own: dict[str, dict[str, Any]] = {"__main__": {}}  # the globals of the user's modules
        self._note_libraries()  # Python's own, which count by its version
        observer.mpirun_kit_observe_files(setting)
        if not hasattr(ctypes.PyDLL(None), "mpirun_kit_observe_files"):  # it was not preloaded, and so sees nothing
            os.chmod(self._path, 0)

    def loaded(self, position: int) -> None:
        """Mark what was read to load a function and its modules as counting for later calls too."""
        if self.counts[0] != self.marked:
            self._mark(KEPT, position)
        self._state = self._state_now()

    def ended(self, position: int) -> bool:
        """Mark the end of a call. Return whether the log has grown since the one before it did.

        In doubt, what it read is in whatever has changed. A library stays loaded.
        """
        if self.counts[0] != self.marked:
            before, self._state = self._state, self._state_now()
            self._mark(MARK if self._state == before else KEPT, position)
        self._note_libraries()
        if self.counts[0] != self.marked:
            self._mark(KEPT, position)
        has_grown, self._has_grown = self._has_grown, False
        return has_grown

    def _mark(self, act: str, position: int) -> None:
        self.counts[1] += 1  # so that the next call's records are written, though they are the same
        with contextlib.suppress(OSError), open(self._path, "ab", buffering=0) as file:
            file.write(f"{act} - {position}\0\0\0\n".encode())
        self.marked, self._has_grown = self.counts[0], True

    def _state_now(self) -> list[object]:
        for name in sys.modules.keys() - self._examined if len(sys.modules) != len(self._examined) else ():
            self._examined.add(name)
            path = _attributes(sys.modules[name]).get("__file__")
            if isinstance(path, str) and not (stamps.is_ignored(name, path) or "-packages/" in path):
                self._own[name] = _attributes(sys.modules[name])
        return _state_of([*self._own.values(), *self._roots()], self._own)


def _attributes(value: object) -> Any:
    """An object's ``__dict__``, without asking it: a lazy one would load itself."""
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(value, "__dict__")
    return {}


def _state_of(objects: list[Any], own_modules: Container[str]) -> list[object]:
    """Enough of these objects to tell that one was assigned or filled."""
    state: list[object] = []
    seen: set[int] = set()
    for each in objects:  # grows as it is walked
        kind = type(each)
        if kind in ATOMS or kind is ModuleType or id(each) in seen or len(seen) > _MOST_OBJECTS:
            continue
        seen.add(id(each))
        members: Iterable[Any] = ()
        if kind is CACHED:
            state.append(each.cache_info().misses)
        elif kind.__name__ == "ndarray":
            state.append(each.flat[:: each.size // _MOST_MEMBERS + 1].tobytes())
        elif kind is dict and "__builtins__" in each:
            members = [value for name, value in each.items() if not name.startswith("__")]
        elif issubclass(kind, (dict, list, set, tuple)):
            members = list(itertools.islice(each.values() if isinstance(each, dict) else each, _MOST_MEMBERS))
            state.append(len(each))
        elif kind is FunctionType and each.__module__ in own_modules:
            cells = (cell.cell_contents for cell in each.__closure__ or () if not repr(cell).endswith("empty>"))
            members = [*cells, *(each.__defaults__ or ()), *vars(each).values()]
        elif not issubclass(kind, type) or each.__module__ in own_modules:
            members = list(itertools.islice(_attributes(each).values(), _MOST_MEMBERS))
        state += map(id, members)
        objects += members
    return state
