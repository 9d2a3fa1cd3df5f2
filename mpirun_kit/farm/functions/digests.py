"""Digests that are equal for equal values in any process, which a pickle's bytes are not.

Stored keys are made from these. A change to what any value gives needs a new version of the journal.
"""

import copyreg
import functools
import marshal
import os
import pickle
import re
import sys
import types
from collections.abc import Callable
from hashlib import blake2b
from typing import Any

from mpirun_kit.expr.discarded import Tracked
from mpirun_kit.farm.functions import reach
from mpirun_kit.farm.wire import blobs

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
CACHED = type(functools.cache(abs))
SIZE = 8  # bytes of a digest

_SLOT = types.MemberDescriptorType
_FLAT = ATOMS - {bytes}
METHODS = (types.FunctionType, classmethod, staticmethod, property, CACHED)
METHODS += (functools.partialmethod, functools.cached_property)  # type: ignore[assignment]
_MACHINERY = re.compile(r"_.*_|_abc_impl")  # what Python itself keeps in a class
_GENERATED = ("__repr__", "__replace__", "__annotate_func__")
_NO_PART_OF_THE_VALUE = {"xarray": ("_close", "_cache"), "pandas": ("_cache",)}  # an open file, or a cache


class Named:
    """Stands for a task among the arguments of another."""

    def keys(self) -> tuple[str, str]:
        """The task's key, and the one that it had in formats 1 and 2."""
        raise NotImplementedError


def digest(value: Any, describer: "Describer | None" = None) -> bytes | None:
    """A value's digest, or None if it cannot be described."""
    try:
        return blake2b((describer or Describer()).describe(value), digest_size=SIZE).digest()
    except Exception:
        return None


def atoms_digest(row: tuple[Any, ...]) -> bytes:
    return blake2b(marshal.dumps(row, 2), digest_size=SIZE).digest()


def _state(owner: Any) -> Any:
    if isinstance(owner, tuple):
        return tuple(owner)
    if hasattr(owner, "__dict__") or not hasattr(owner, "__slots__"):
        return getattr(owner, "__dict__", None)
    slots = (name for kind in type(owner).__mro__ for name, member in vars(kind).items() if type(member) is _SLOT)
    return {name: getattr(owner, name, None) for name in slots}


def bound_values(function: Any, state_of: Callable[[Any], Any] = _state) -> Any:
    """The data that a callable carries, which counts among its arguments."""
    if isinstance(function, functools.partial):
        return bound_values(function.func, state_of), function.args, function.keywords
    if isinstance(function, types.FunctionType):
        data = [value for value in _closure(function) if not callable(value)]
        return function.__defaults__, function.__kwdefaults__, data
    owner = getattr(function, "__self__", function)
    return None if isinstance(owner, (type, types.ModuleType)) else state_of(owner)


def imported(value: Any) -> bool:
    """Whether a function or class travels by name."""
    found = None if value.__module__ == "__main__" else sys.modules.get(value.__module__ or "")
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def module_member(value: Any) -> tuple[str, str] | None:
    """The names of what belongs to each process, as ``os.environ`` and the generator behind ``random.gauss`` do."""
    if value is os.environ:
        return "os", "environ"
    if not callable(value) or not isinstance(name := getattr(value, "__name__", None), str) or isinstance(value, type):
        return None
    module = type(getattr(value, "__self__", None)).__module__
    is_random = module == "random" or module.startswith("numpy.random")
    return (module, name) if is_random and getattr(sys.modules[module], name, None) is value else None


def _closure(function: types.FunctionType) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]


class Describer:
    """Describes one value. What is imported goes in by its name, since its module counts apart."""

    def __init__(self) -> None:
        self._open: dict[int, int] = {}
        self._done: dict[int, tuple[Any, bytes]] = {}

    def describe(self, value: Any) -> bytes:
        kind = type(value)
        if kind is bytes or kind is pickle.PickleBuffer:
            return b"buffer" + blobs.key_of(memoryview(value) if kind is bytes else value.raw())
        if kind in _FLAT or (kind in (tuple, list) and _FLAT.issuperset(map(type, value))):
            return marshal.dumps(value, 2)  # version 2 does not record which objects are shared
        if id(value) in self._done:
            return self._done[id(value)][1]
        if id(value) in self._open:
            return b"cycle %d" % (len(self._open) - self._open[id(value)])
        self._open[id(value)] = len(self._open)
        result = blake2b(marshal.dumps(self._parts(value), 2), digest_size=16).digest()
        del self._open[id(value)]
        self._done[id(value)] = value, result
        return result

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, Named):
            return "task", value.keys()[0]
        if isinstance(value, Tracked):
            return "expression", repr(value)
        if kind in (tuple, list):
            return kind.__name__, [self.describe(item) for item in value]
        if kind in (dict, types.MappingProxyType):
            return "dict", [(self.describe(key), self.describe(item)) for key, item in value.items()]
        if isinstance(value, (set, frozenset)):
            return self.describe(kind), sorted(map(self.describe, value)), self._members(getattr(value, "__dict__", {}))
        if kind is types.CodeType:
            signature = value.co_varnames, value.co_argcount, value.co_kwonlyargcount
            return signature, self.describe(reach.listing(value))
        if isinstance(value, types.ModuleType):
            is_known_by_name = sys.modules.get(value.__name__) is value
            return "module", value.__name__, *(() if is_known_by_name else [self._loaded_by_hand(value)])
        if isinstance(value, (type, types.FunctionType)):
            if str(value.__module__).startswith("mpirun_kit."):  # whose modules may move
                return "mpirun_kit", value.__qualname__
            return value.__module__, value.__qualname__, None if imported(value) else self._definition(value)
        if names := module_member(value):
            return names
        if (wrapped := _wrapped_by(value)) is not None:
            return kind.__name__, self.describe(wrapped)
        return self._reduced(value)

    def _loaded_by_hand(self, module: types.ModuleType) -> Any:
        """Describe a module that travels by value, as one from ``spec_from_file_location`` does."""
        return self._members({name: value for name, value in vars(module).items() if not name.startswith("__")})

    def _reduced(self, value: Any) -> Any:
        kind = type(value)
        reducer = copyreg.dispatch_table.get(kind)
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(5)
        if isinstance(reduced, str):
            return getattr(value, "__module__", None), reduced
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        ignored = _NO_PART_OF_THE_VALUE.get(str(kind.__module__).partition(".")[0], ())
        parts = state if type(state) is tuple else (state,)  # a class with slots has two dicts
        states = [self._members(part, ignored) if type(part) is dict else self.describe(part) for part in parts]
        if ignored:  # an object may have a dict only once it has a cache
            states = [each for each in states if each]
        return self.describe((make, arguments, list(items or ()), list(pairs or ()))), states

    def _members(self, members: dict[Any, Any], ignored: tuple[str, ...] = ()) -> list[tuple[bytes, bytes]]:
        """Describe attributes or globals, whose order says nothing."""
        names = sorted((self.describe(name), name) for name in members if name not in ignored)
        return [(described, self.describe(members[name])) for described, name in names]

    def _definition(self, value: type | types.FunctionType) -> Any:
        """What travels with a function or class that cannot be imported."""
        if isinstance(value, type):
            members = {name: member for name, member in vars(value).items() if is_own(name, member)}
            return self.describe(value.__bases__), self._members(members)
        names = reach.globals_of(value.__code__) & value.__globals__.keys()
        used = {name: value.__globals__[name] for name in names}
        body = value.__code__, value.__defaults__, value.__kwdefaults__, _closure(value)
        return self.describe(body), self._members(used), self._members(vars(value))


def is_own(name: str, member: Any) -> bool:
    """Whether a class's author wrote this member."""
    if isinstance(member, METHODS):
        return name not in _GENERATED
    return not _MACHINERY.fullmatch(name) and not hasattr(member, "__get__")


def _wrapped_by(value: Any) -> Any:
    """What a decorator holds, or a lazy array's own account of itself. None for any other value."""
    kind = type(value)
    if callable(value) and type(getattr(value, "py_func", None)) is types.FunctionType:  # numba's pickle has a new id
        return value.py_func, getattr(value, "targetoptions", None)
    if kind.__module__.startswith("dask.") and hasattr(kind, "__dask_tokenize__"):
        return value.__dask_tokenize__()
    if kind.__name__ == "CachingFileManager":  # xarray's, for a dataset that is still in its file
        return value.__getstate__()[:4]
    if kind.__name__ in ("SerializableLock", "CombinedLock"):
        return kind.__name__
    if kind in (classmethod, staticmethod):
        return value.__func__
    if kind is property:
        return value.fget, value.fset, value.fdel
    if kind is functools.partialmethod:
        return value.func, value.args, value.keywords
    if kind is functools.cached_property:
        return value.func
    return value.__wrapped__ if kind is CACHED else None
