"""Gives a worker, which has not run the script, its functions and classes, its own modules, and their values."""

import contextlib
import functools
import gc
import importlib
import importlib.machinery
import importlib.util
import io
import opcode
import os
import pickle
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from multiprocessing.reduction import ForkingPickler
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from mpirun_kit.errors import FarmError
from mpirun_kit.farm.functions import pickles
from mpirun_kit.farm.functions.digests import ATOMS, CACHED, digest
from mpirun_kit.farm.wire import blobs
from mpirun_kit.farm.wire.blobs import LARGE, Packed, loads
from mpirun_kit.farm.wire.messages import WARNING_FILTERS, ModuleSource, ModuleValue, ModuleValues

Step = str | tuple[Any]
Place = tuple[str, tuple[Step, ...]]
# Steps that are no plain attribute: a cached function's result, a class's subclasses, and singledispatch's handlers.
RESULT, SUBCLASSES, REGISTRY = "()", "__subclasses_of_the_script__", "registry"
_GENERATORS = ("Random", "RandomState", "Generator")

_ABSENT = object()

_KEPT = 64
_REBINDS = {opcode.opmap["STORE_DEREF"], opcode.opmap["DELETE_DEREF"]}
_CONTAINERS = (dict, list, set)
Scope = dict[str, Any]  # a copy of the script's globals; each pickle brings its own


def value_at(owner: Any, step: Step) -> Any:
    """Take one step of a path. A class gives its own member, and not what that would bind to."""
    if isinstance(step, tuple):
        return owner[step[0]]
    if step == RESULT:
        return owner()
    return vars(owner)[step] if isinstance(owner, type) else getattr(owner, step)


def is_unseeded_generator(value: Any) -> bool:
    """Whether it is a generator that each worker needs its own of. Only numpy's newer kind can show a seed."""
    kind = type(value)
    if kind.__name__ not in _GENERATORS or not kind.__module__.startswith(("random", "numpy.")):
        return False
    entropy = getattr(getattr(getattr(value, "bit_generator", None), "seed_seq", None), "entropy", None)
    return entropy is None or (isinstance(entropy, int) and entropy >> 64 > 0)


def description(value: Any, is_exact: bool) -> str:
    """Describe what cannot be sent, to compare it with a worker's own."""
    shown = re.sub(r"(0x|handle )[0-9a-fA-F]+|(un)?locked", "", repr(value)) if is_exact else ""
    return f"{type(value).__qualname__} {shown}"


def stand_in(value: Any, is_exact: bool) -> tuple[str, Packed]:
    """Its description, and a pickle if a worker that has no such thing can be given a copy after all."""
    if is_unseeded_generator(value):
        return description(value, False), pickles.pack_argument(value)
    return description(value, is_exact), b""


def pack_value(homes: Mapping[int, Place], held: set[Place], value: Any) -> Packed:
    """Pickle a value. An object whose id is in ``homes`` is written as its place, which is also put in ``held``."""

    class Pickler(pickles.Pickler):
        """Writes a place for such an object."""

        def persistent_id(self, part: Any) -> Place | None:
            if (place := homes.get(id(part))) is not None:
                held.add(place)
            elif type(part).__name__ == "memmap" or type(part).__module__ == "ctypes" or is_unseeded_generator(part):
                raise pickle.PicklingError("it belongs to one process")
            return place

    file = blobs.Writer()
    Pickler(file, 5).dump(value)
    return file.result()


def unpack_value(packed: Packed, module: str) -> Any:
    class Unpickler(pickle.Unpickler):
        """Finds those objects again. Release 0.2.0 stored only a name, of the same module."""

        def persistent_load(self, place: Place | str) -> Any:
            home, (name,) = (module, (place,)) if isinstance(place, str) else place
            return value_at(importlib.import_module(home), name)

    return Unpickler(io.BytesIO(blobs.as_bytes(packed))).load()


class ScriptModules:
    """A finder for ``sys.meta_path``, which knows the script's copy of each source."""

    def __init__(self) -> None:
        self.sources: dict[str, ModuleSource] = {}
        self._given: dict[Place, ModuleValue] = {}
        self._from_setup: set[Place] = set()
        self._large: dict[bytes | str, Packed] = {}  # by digest

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in self.sources:
            return None
        path, text = self.sources[name]
        return importlib.util.spec_from_file_location(name, path, loader=_Loader(name, path, text))

    def completed(self, values: ModuleValues) -> ModuleValues:
        """Put back each large pickle that the agent has left out, since the last task had it too."""
        self._large = {
            each[2]: each[-1] or self._large.get(each[2], b"") for each in values if type(each[-1]) is not bytes
        }
        return tuple((*each[:3], self._large[each[2]]) if each[-1] is None else each for each in values)

    def use(self, values: ModuleValues) -> None:
        """Set those that are new, where its own import has not made the same. What tasks have since cached stays."""
        if any(self._given.get(each[:2], each)[2] != each[2] for each in values):
            self._clear_caches()
        for entry in values:
            if len(entry) == 3:  # a child task that release 0.2.0 stored
                entry = entry[0], tuple(entry[1].removesuffix("[]").split(".")), entry[2], entry[2]
            module, path, expected, data = entry
            if (given := self._given.get((module, path))) and given[2] == expected:
                continue
            is_from_setup = any((module, path[: at + 1]) in self._from_setup for at in range(len(path)))
            if not is_from_setup and _can_import(module) and _mark(_value(module, path), expected) != expected:
                _assign(module, path, expected, data)
            self._given[module, path] = entry

    def _clear_caches(self) -> None:
        """Empty the modules' cached functions, whose results may rest on values that the script has since changed."""
        for name in self.sources.keys() & sys.modules.keys():
            for value in list(vars(sys.modules[name]).values()):
                if type(value) is CACHED and value.__module__ == name:
                    value.cache_clear()
        self._given = {place: each for place, each in self._given.items() if place[1][-1] != RESULT}

    def keep_what_setup_changed(self, before: dict[Place, Any]) -> None:
        """Keep the script's values from replacing what has changed since ``before``, an earlier ``snapshot``."""
        self._from_setup = {place for place, mark in self.snapshot().items() if before.get(place, mark) != mark}
        self._from_setup |= {place for place in self.snapshot().keys() - before.keys() if (place[0], ()) in before}

    def snapshot(self) -> dict[Place, Any]:
        """The identity of each global of the user's modules, and the content of what the script has sent."""
        scopes = {name: vars(sys.modules[name]) for name in self.sources if name in sys.modules}
        marks: dict[Place, Any] = {(module, ()): None for module in scopes}
        marks |= {(module, (name,)): id(value) for module, scope in scopes.items() for name, value in scope.items()}
        return marks | {place: (marks.get(place), digest(_value(*place))) for place in self._given}


def _can_import(module: str) -> bool:
    """Whether it can be imported. A class or a closure that travels by value may do without its module."""
    with contextlib.suppress(ModuleNotFoundError):
        return bool(importlib.import_module(module))
    return False


def _value(module: str, path: tuple[Step, ...]) -> Any:
    with contextlib.suppress(LookupError, AttributeError, TypeError, ValueError):
        return functools.reduce(value_at, path, sys.modules[module])
    return _ABSENT


def _mark(value: Any, like: bytes | str) -> bytes | str | None:
    if value is _ABSENT:
        return None
    return digest(value) if isinstance(like, bytes) else description(value, not like.endswith(" "))


def _assign(module: str, path: tuple[Step, ...], expected: bytes | str, data: Any) -> None:
    owner, step = _value(module, path[:-1]), path[-1]
    if not data or owner is _ABSENT or isinstance(owner, tuple):
        name = module + "".join(f".{each}" if isinstance(each, str) else f"[{each[0]!r}]" for each in path)
        what = "holds something that cannot be pickled" if data else f"is a {str(expected).split()[0]}"
        raise FarmError(f"The script's {name} {what}, and importing {module} makes nothing like it. Set it in setup=.")
    value = unpack_value(data, module)
    if (module, path) == WARNING_FILTERS:
        warnings.resetwarnings()
        warnings.filters.extend(value)  # type: ignore[attr-defined]
    elif step == RESULT:
        old, new = (each if isinstance(each, dict) else vars(each) for each in (owner(), value))
        old.clear()
        old.update(new)
    elif step == REGISTRY and hasattr(owner, "dispatch"):
        for kind, handler in value.items():
            owner.register(kind, handler)
    elif isinstance(step, tuple):
        owner[step[0]] = value
    else:
        (type.__setattr__ if isinstance(owner, type) else object.__setattr__)(owner, step, value)


class _Loader(importlib.machinery.SourceFileLoader):
    """Runs the script's copy of a source, whatever its file holds by now."""

    def __init__(self, name: str, path: str, text: bytes) -> None:
        super().__init__(name, path)
        self._text = text

    def get_code(self, fullname: str) -> CodeType | None:
        if self._has_fresh_bytecode():
            return super().get_code(fullname)
        return compile(self._text, self.path, "exec", dont_inherit=True)

    def _has_fresh_bytecode(self) -> bool:
        """Whether the cached bytecode is this text's. Python would trust one from the same second as an edit."""
        try:
            age = os.path.getmtime(importlib.util.cache_from_source(self.path)) - os.path.getmtime(self.path)
            return age > 1 and self.get_data(self.path) == self._text
        except OSError:
            return False


modules = ScriptModules()  # of this process


class WithValues:
    """Unpickles as ``args``, once a worker's modules have these values."""

    def __init__(self, values: ModuleValues, args: tuple[Any, ...] | None = None) -> None:
        self._values, self._args = values, args

    def __reduce__(self) -> tuple[Any, ...]:
        return (_use, (self._values,)) if self._args is None else (_second, (WithValues(self._values), self._args))


def _use(values: ModuleValues) -> None:
    modules.use(values)


def _second(_: None, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return args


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
