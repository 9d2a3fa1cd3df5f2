"""The digests of formats 1 and 2. They are made only to compare with a record of those, and must never change."""

import contextlib
import copyreg
import functools
import marshal
import os
import pickle
import re
import types
from collections.abc import Iterable
from hashlib import blake2b
from typing import Any, NamedTuple

from mpirun_kit.farm.functions.digests import ATOMS, CACHED, Named, imported
from mpirun_kit.farm.wire import blobs
from mpirun_kit.farm.wire.old_names import NEW_PATHS

_OLD_PATHS = {new: old for old, new in NEW_PATHS.items()}
_METHODS = (types.FunctionType, classmethod, staticmethod, property)
_MACHINERY = re.compile(r"_.*_|_abc_impl")  # what Python itself keeps in a class
_BUFFERS = frozenset({bytes, pickle.PickleBuffer})
_WRAPPERS = (CACHED, functools.partialmethod, functools.cached_property)


class Digest(NamedTuple):
    """A digest of format 1, and one of what that left out, chiefly the order of dicts."""

    value: bytes
    order: bytes = b""


UNKNOWN = b"unknown!"  # as an order: the value could not be described, and never counts as unchanged


def digest(value: Any, salt: bytes = b"", by_content: bool = False) -> Digest:
    """Eight bytes for ``value``. ``by_content`` gives other bytes, and is far quicker for large data."""
    describer = _OldDescriber(by_content)
    try:
        described = blake2b(describer.describe(value), digest_size=8, salt=salt).digest()
    except Exception:
        return Digest(os.urandom(8), UNKNOWN)
    return Digest(described, joint_order(describer.left_out()))


def joint_order(orders: Iterable[bytes]) -> bytes:
    known = sorted(filter(None, orders))
    if UNKNOWN in known:
        return UNKNOWN
    return blake2b(b"".join(known), digest_size=8).digest() if known else b""


def function_digest(function: Any) -> Digest:
    """Covers the function's own code, defaults and closure, even when it is imported."""
    own = getattr(function, "__func__", function)
    describer = _OldDescriber(by_content=False)
    try:
        code = describer.body(own) if isinstance(own, types.FunctionType) else b""
    except Exception:  # an imported function may close over things that cannot be described
        code = digest(own.__code__).value
    whole = digest((code, function))
    return Digest(whole.value, joint_order([whole.order, *describer.left_out()]))


class _OldDescriber:
    """Describes one value."""

    def __init__(self, by_content: bool) -> None:
        self._orders: list[bytes] = []  # of the keys of each dict whose order a task could depend on
        self._passed_over: list[Any] = []
        self._by_content = by_content
        self._unordered: list[Any] = []  # the members of classes
        self._open: dict[int, int] = {}
        self._done: dict[int, tuple[Any, bytes]] = {}

    def describe(self, value: Any, ordered: bool = True) -> bytes:
        kind = type(value)
        if self._by_content and kind in _BUFFERS:
            return b"buffer" + blobs.key_of(value.raw() if kind is pickle.PickleBuffer else memoryview(value))
        if kind in ATOMS or (kind in (tuple, list) and self._is_flat(value)):
            return marshal.dumps(value, 2)  # version 2 does not record which objects are shared
        if id(value) in self._done:
            return self._done[id(value)][1]
        if id(value) in self._open:
            return b"cycle %d" % (len(self._open) - self._open[id(value)])
        self._open[id(value)] = len(self._open)
        result = blake2b(marshal.dumps([_name_of(kind), self._parts(value, ordered)], 2), digest_size=16).digest()
        del self._open[id(value)]
        self._done[id(value)] = value, result
        return result

    def left_out(self) -> list[bytes]:
        """Digests of the rest. Ask last, since the order in which a cycle is met shows in its description."""
        more = []
        for value in self._passed_over:  # grows as it is walked
            with contextlib.suppress(Exception):
                more.append(blake2b(self.describe(value, ordered=False), digest_size=8).digest())
        return self._orders + more

    def _is_flat(self, items: Any) -> bool:
        kinds = set(map(type, items))
        return kinds <= ATOMS and not (self._by_content and bytes in kinds)

    def body(self, function: types.FunctionType) -> bytes:
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        return self.describe((function.__code__, function.__defaults__, function.__kwdefaults__, cells))

    def _parts(self, value: Any, ordered: bool) -> Any:
        describe, kind = self.describe, type(value)
        if kind in (tuple, list):
            return [describe(item) for item in value]
        if kind in (dict, types.MappingProxyType):
            pairs = [[describe(key), describe(item)] for key, item in value.items()]
            if ordered and len(pairs) > 1 and not any(value is other for other in self._unordered):
                self._orders.append(blake2b(marshal.dumps(pairs, 2), digest_size=8).digest())
            return sorted(pairs)
        if isinstance(value, (set, frozenset)):
            self._passed_over += [vars(value)] if getattr(value, "__dict__", None) else []
            return sorted(map(describe, value))
        if kind is types.CodeType:  # not its line numbers, so that an edit above it changes nothing
            names = value.co_names, value.co_varnames, value.co_argcount, value.co_kwonlyargcount
            return [value.co_code, getattr(value, "co_exceptiontable", b""), describe(names), describe(value.co_consts)]
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, (type, types.FunctionType)):
            return [*digested_as(value), b"" if imported(value) else self._definition(value)]
        if kind in (classmethod, staticmethod, property):
            if kind is property and (value.fset or value.fdel):
                self._passed_over.append((value.fset, value.fdel))
            return describe(value.fget if kind is property else value.__func__)
        if kind is CACHED and not imported(value):
            return describe(value.__wrapped__)
        if isinstance(value, Named):
            return value.keys()[1]
        reducer = copyreg.dispatch_table.get(kind)
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(5 if self._by_content else 4)
        if isinstance(reduced, str):
            return reduced
        parts = [part if part is None or index < 3 else list(part) for index, part in enumerate(reduced[:5])]
        return [describe(part, ordered=False) for part in parts]  # an object's attributes have no order

    def _definition(self, value: type | types.FunctionType) -> bytes:
        """What travels with a function or class that cannot be imported."""
        if isinstance(value, type):
            members = {k: v for k, v in vars(value).items() if isinstance(v, _METHODS) or not _MACHINERY.fullmatch(k)}
            plain = {k: v for k, v in members.items() if not hasattr(v, "__get__") or isinstance(v, _METHODS)}
            generated = ("__repr__", "__replace__", "__annotate_func__")
            own = {k: v for k, v in plain.items() if k not in generated}
            self._unordered.append(own)
            self._passed_over += [(k, _wrapped(v)) for k, v in members.items() if isinstance(v, _WRAPPERS)]
            return self.describe((value.__bases__, own))
        used = global_names(value.__code__) & value.__globals__.keys()
        if value.__module__ != "__main__":
            if used and value.__globals__.get("__name__") == "__main__":  # functools.wraps has given it another's name
                self._passed_over.append({name: value.__globals__[name] for name in used})
            used = frozenset()
        attributes = self.describe(vars(value), ordered=False) if vars(value) else b""
        return (
            self.body(value)
            + self.describe({name: value.__globals__[name] for name in used}, ordered=False)
            + attributes
        )


def _wrapped(member: Any) -> Any:
    if isinstance(member, functools.partialmethod):
        return member.func, member.args, member.keywords
    return member.func if isinstance(member, functools.cached_property) else member


def digested_as(value: Any) -> tuple[str, str]:
    """The path under which a function or class went into stored digests."""
    outer, dot, inner = value.__qualname__.partition(".")
    module, outer = _OLD_PATHS.get((value.__module__, outer), (value.__module__, outer))
    return module, outer + dot + inner


def _name_of(kind: type) -> str:
    return digested_as(kind)[1] if str(kind.__module__).startswith("mpirun_kit.") else kind.__name__


@functools.lru_cache(maxsize=256)
def global_names(code: types.CodeType) -> frozenset[str]:
    """Every name that the code may look up among its globals, and some more."""
    inner = (global_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(code.co_names).union(*inner)
