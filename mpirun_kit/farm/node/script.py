"""The script's functions and classes in a worker, which has not run the script."""

from __future__ import annotations

import functools
import opcode
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from mpirun_kit.farm import packing
from mpirun_kit.farm.describe.digests import ATOMS, CACHED
from mpirun_kit.farm.values import Packed, loads

_KEPT = 64
_REBINDS = {opcode.opmap["STORE_DEREF"], opcode.opmap["DELETE_DEREF"]}


class Functions:
    """Unpickles callables. Each call gets its own copy of one that has state, as it would from ProcessPoolExecutor.

    It also lets ``pickle`` and ``multiprocessing`` find what the script defined.
    """

    def __init__(self) -> None:
        self._kept: dict[Packed, Any] = {}
        self._latest: Any = None
        vars(sys.modules["__main__"])["__getattr__"] = self._by_name
        _send_by_value()

    def load(self, code: Packed, reusable: bool = True) -> tuple[Any, bool]:
        """The callable, and whether it may be called again."""
        if not reusable or (function := self._kept.get(code)) is None:
            function = loads(code)
            reusable = reusable and _stateless(function, depth=8)
            if reusable:
                if len(self._kept) >= _KEPT:
                    del self._kept[next(iter(self._kept))]
                self._kept[code] = function
        self._latest = function
        return function, reusable

    def _by_name(self, name: str) -> Any:
        function = getattr(self._latest, "func", self._latest)
        scope = getattr(function, "__globals__", {})
        found = scope.get(name, function) if scope.get("__name__") == "__main__" else None
        if getattr(found, "__name__", None) == name:
            return found
        classes: list[type] = [] if name.startswith("__") else [object]
        for kind in classes:  # grows as it is walked
            if kind.__qualname__ == name and kind.__module__ == "__main__":
                return kind
            classes += type.__subclasses__(kind)
        raise AttributeError(f"the script's {name!r} is not in this worker, since the task does not name it")


def _send_by_value() -> None:
    """A process that a task starts has not run the script either."""
    ForkingPickler.reducer_override = _by_value  # type: ignore[method-assign]


def _by_value(pickler: object, value: Any) -> Any:
    if isinstance(value, (type, FunctionType)) and value.__module__ == "__main__":
        return _received, (packing.as_bytes(packing.pack_argument(value)),)
    return NotImplemented


def _received(data: bytes) -> Any:
    _send_by_value()  # so that it can answer with the script's classes
    return pickle.loads(data)


def _stateless(value: Any, depth: int) -> bool:
    """Whether a call cannot change it. A function's globals and defaults belong to the process, as in any pool."""
    kind = type(value)
    if kind in ATOMS or kind is ModuleType or isinstance(value, type) or kind.__name__ == "ufunc":
        return True
    if kind is BuiltinFunctionType:
        parts = [value.__self__]
    elif kind is FunctionType:
        if value.__closure__ and _rebinds(value.__code__):
            return False
        try:
            parts = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # an empty cell
            return False
        parts = [part for part in parts if part is not value]
    elif kind is functools.partial:
        parts = [value.func, *value.args, *value.keywords.values()]
    elif kind is tuple or kind is frozenset:
        parts = list(value)
    else:
        return kind is CACHED
    return depth > 0 and all(_stateless(part, depth - 1) for part in parts)


def _rebinds(code: CodeType) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return not _REBINDS.isdisjoint(code.co_code[::2]) or any(map(_rebinds, inner))
