"""The script's functions and classes in a worker, which has not run the script."""

import functools
import gc
import opcode
import pickle
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from mpirun_kit.farm.functions import pickles
from mpirun_kit.farm.functions.digests import ATOMS, CACHED, digest
from mpirun_kit.farm.wire import blobs
from mpirun_kit.farm.wire.blobs import LARGE, Packed, loads

_KEPT = 64
_REBINDS = {opcode.opmap["STORE_DEREF"], opcode.opmap["DELETE_DEREF"]}
_CONTAINERS = (dict, list, set)
Scope = dict[str, Any]  # a copy of the script's globals; each pickle brings its own


class _Running(NamedTuple):
    """The callable that this process runs, or that the task runs which started this process."""

    function: Any = None
    code: Packed = b""


_running = _Running()


class Functions:
    """Unpickles callables. Each call gets its own copy of one that has state, as it would from ProcessPoolExecutor.

    It also lets ``pickle`` and ``multiprocessing`` find what the script defined.
    """

    def __init__(self) -> None:
        self._kept: dict[Packed, _Running] = {}
        self.ever_kept = 0
        self._from_setup: Scope = {}
        vars(sys.modules["__main__"])["__getattr__"] = _by_name
        _send_by_value()

    def set_up(self, setup: Callable[[Any], Any], shared: Any) -> Any:
        """Call ``setup``. The globals that it assigns or fills hold for every callable, as in a pool."""
        scope = _scope_of(setup)
        before = dict(scope)
        contents = {name: digest(value) for name, value in scope.items() if _is_data(name, value)}
        local = setup(shared)
        for name, value in scope.items():
            assigned = name not in before or before[name] is not value
            if assigned or (name in contents and contents[name] != digest(value)):
                self._from_setup[name] = value
        return local

    def load(self, code: Packed, reusable: bool = True) -> tuple[Any, bool]:
        """The callable, and whether it may be called again."""
        global _running
        if not reusable or (loaded := self._kept.get(code)) is None:
            function = loads(code)
            loaded = _Running(function, code if reusable else b"")
            if self._from_setup:
                _scope_of(function).update(self._from_setup)
            reusable = reusable and _stateless(function, depth=8)
            if reusable:
                self._keep(code, loaded)
        _running = loaded
        return loaded.function, reusable

    def _keep(self, code: Packed, loaded: _Running) -> None:
        """Keep a callable for later calls. A large one that comes with other globals replaces its earlier self."""
        name = _name_of(loaded.function)
        for old in [old for old, each in self._kept.items() if len(old) >= LARGE and _name_of(each.function) == name]:
            del self._kept[old]
            gc.collect()  # a function and its globals refer to each other
        if len(self._kept) >= _KEPT:
            del self._kept[next(iter(self._kept))]
        self._kept[code] = loaded
        self.ever_kept += 1

    def lasting(self) -> list[Any]:
        """All that one call may leave something in for another."""
        functions = [each.function for each in self._kept.values()]
        return [self._from_setup, *functions, *map(_scope_of, functions)]


def _name_of(function: Any) -> tuple[str, int]:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__qualname__", ""), getattr(getattr(function, "__code__", None), "co_firstlineno", 0)


def _is_data(name: str, value: Any) -> bool:
    return isinstance(value, _CONTAINERS) and not name.startswith("__")


def _scope_of(function: Any) -> Scope:
    """A callable's copy of the script's globals. It is empty for what the script did not define."""
    while isinstance(function, functools.partial):
        function = function.func
    function = function.__wrapped__ if type(function) is CACHED else function
    scope = getattr(function, "__globals__", None) or getattr(type(function).__call__, "__globals__", {})
    return scope if scope.get("__name__") == "__main__" else {}


def _in_scope(name: str, function: Any) -> Any:
    """The script's function or class of that name, if it is ``function`` or came with it."""
    scope = _scope_of(function)
    found = scope.get(name, getattr(function, "func", function)) if scope else None
    return found if getattr(found, "__name__", None) == name else None


def _by_name(name: str) -> Any:
    if (found := _in_scope(name, _running.function)) is not None:
        return found
    classes: list[type] = [] if name.startswith("__") else [object]
    for kind in classes:  # grows as it is walked
        if kind.__qualname__ == name and kind.__module__ == "__main__":
            return kind
        classes += type.__subclasses__(kind)
    raise AttributeError(f"the script's {name!r} is not in this worker, since the task does not name it")


def _send_by_value() -> None:
    """Make ``multiprocessing`` send the script's definitions whole, since its processes have not run the script."""
    ForkingPickler.reducer_override = _by_value  # type: ignore[method-assign]


def _by_value(pickler: object, value: Any) -> Any:
    if not isinstance(value, (type, FunctionType)) or value.__module__ != "__main__":
        return NotImplemented
    copy = blobs.as_bytes(pickles.pack_argument(value))
    if _in_scope(value.__qualname__, _running.function) is not value:
        return _received, (copy,)
    code = _running.code if isinstance(_running.code, bytes) else b""
    return _found, (value.__qualname__, id(_running.function), code, copy)


def _received(copy: bytes) -> Any:
    _send_by_value()  # so that it can answer with the script's classes
    return pickle.loads(copy)


def _found(name: str, address: int, code: bytes, copy: bytes) -> Any:
    """Find a definition by way of the task's callable, so that a pool's initializer and its work share globals.

    A fork has that callable at ``address``. A spawned process loads it from ``code``, which is empty if it is large.
    """
    global _running
    if _running.function is None and code:
        _running = _Running(_received(code), code)
    same_task = id(_running.function) == address or (code and _running.code == code)
    found = _in_scope(name, _running.function) if same_task else None
    return _received(copy) if found is None else found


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
