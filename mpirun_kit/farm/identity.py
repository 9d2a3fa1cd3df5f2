"""Digests that are equal for equal values in any process, which a pickle's bytes are not."""

from __future__ import annotations

import copyreg
import functools
import marshal
import os
import re
import sys
import types
from hashlib import blake2b
from typing import Any

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_WHY = ("its code changed", "its arguments changed", "the shared data or setup changed")
_METHODS = (types.FunctionType, classmethod, staticmethod, property)
_MACHINERY = re.compile(r"_.*_|_abc_impl")  # what Python itself keeps in a class
CACHED = type(functools.cache(abs))


def digest(value: Any, salt: bytes = b"") -> bytes:
    """Eight bytes for ``value``. What cannot be described gets random ones, and so is never taken as unchanged."""
    try:
        return blake2b(_Describer().describe(value), digest_size=8, salt=salt).digest()
    except Exception:
        return os.urandom(8)


def atoms_digest(values: tuple[Any, ...], salt: bytes) -> bytes:
    """``digest`` of a tuple of atoms, quickly."""
    return blake2b(marshal.dumps(values, 2), digest_size=8, salt=salt).digest()


def function_digest(function: Any) -> str:
    """Covers the function's own code, defaults and closure, even when it is imported."""
    own = getattr(function, "__func__", function)
    try:
        code = _Describer().body(own) if isinstance(own, types.FunctionType) else b""
    except Exception:  # an imported function may close over things that cannot be described
        code = digest(own.__code__)
    return digest((code, function)).hex()


def bound_values(function: Any) -> Any:
    """The data that a callable carries, which is input rather than code."""
    if isinstance(function, functools.partial):
        return bound_values(function.func), function.args, function.keywords
    if isinstance(function, types.FunctionType):
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        return function.__defaults__, function.__kwdefaults__, [value for value in cells if not callable(value)]
    owner = getattr(function, "__self__", function)
    return None if isinstance(owner, (type, types.ModuleType)) else getattr(owner, "__dict__", None)


def difference(old: str, new: str) -> str:
    """Why two of a task's digests differ, in words."""
    parts = zip(_WHY, old.split(":"), new.split(":"), strict=False)
    return next((why for why, before, now in parts if before != now), "it changed")


def imported(value: Any) -> bool:
    """Whether a function or class travels by name."""
    found = None if value.__module__ == "__main__" else sys.modules.get(value.__module__ or "")
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


@functools.lru_cache(maxsize=256)
def global_names(code: types.CodeType) -> frozenset[str]:
    """Every name that the code may look up among its globals, and some more."""
    return frozenset(code.co_names).union(
        *(global_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType))
    )


class _Describer:
    def __init__(self) -> None:
        self._open: dict[int, int] = {}
        self._done: dict[int, tuple[Any, bytes]] = {}

    def describe(self, value: Any) -> bytes:
        kind = type(value)
        if kind in ATOMS or (kind in (tuple, list) and ATOMS.issuperset(map(type, value))):
            return marshal.dumps(value, 2)  # version 2 does not record which objects are shared
        if id(value) in self._done:
            return self._done[id(value)][1]
        if id(value) in self._open:
            return b"cycle %d" % (len(self._open) - self._open[id(value)])
        self._open[id(value)] = len(self._open)
        result = blake2b(marshal.dumps([kind.__name__, self._parts(value)], 2), digest_size=16).digest()
        del self._open[id(value)]
        self._done[id(value)] = value, result
        return result

    def body(self, function: types.FunctionType) -> bytes:
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        return self.describe((function.__code__, function.__defaults__, function.__kwdefaults__, cells))

    def _parts(self, value: Any) -> Any:
        describe, kind = self.describe, type(value)
        if kind in (tuple, list):
            return [describe(item) for item in value]
        if kind in (dict, types.MappingProxyType):
            return sorted([describe(key), describe(item)] for key, item in value.items())
        if isinstance(value, (set, frozenset)):
            return sorted(map(describe, value))
        if kind is types.CodeType:  # not its line numbers, so that an edit above it changes nothing
            names = value.co_names, value.co_varnames, value.co_argcount, value.co_kwonlyargcount
            return [value.co_code, getattr(value, "co_exceptiontable", b""), describe(names), describe(value.co_consts)]
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, (type, types.FunctionType)):
            return [value.__module__, value.__qualname__, b"" if imported(value) else self._definition(value)]
        if kind in (classmethod, staticmethod, property):
            return describe(value.fget if kind is property else value.__func__)
        if kind is CACHED and not imported(value):
            return describe(value.__wrapped__)
        if hasattr(kind, "_identity"):  # a task's handle
            return value._identity()
        reduced: Any = copyreg.dispatch_table[kind](value) if kind in copyreg.dispatch_table else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced
        return [describe(part if part is None or index < 3 else list(part)) for index, part in enumerate(reduced[:5])]

    def _definition(self, value: type | types.FunctionType) -> bytes:
        """What travels with a function or class that cannot be imported."""
        if isinstance(value, type):
            members = {k: v for k, v in vars(value).items() if isinstance(v, _METHODS) or not _MACHINERY.fullmatch(k)}
            plain = {k: v for k, v in members.items() if not hasattr(v, "__get__") or isinstance(v, _METHODS)}
            generated = ("__repr__", "__replace__", "__annotate_func__")
            return self.describe((value.__bases__, {k: v for k, v in plain.items() if k not in generated}))
        used = global_names(value.__code__) & value.__globals__.keys() if value.__module__ == "__main__" else ()
        attributes = self.describe(vars(value)) if vars(value) else b""
        return self.body(value) + self.describe({name: value.__globals__[name] for name in used}) + attributes
