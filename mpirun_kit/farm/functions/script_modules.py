"""Makes a worker import the user's own modules as the script did, and gives them the script's values."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import sys
import warnings
from types import CodeType
from typing import Any

from mpirun_kit.errors import FarmError
from mpirun_kit.farm.functions import value_pickles
from mpirun_kit.farm.functions.digests import CACHED, digest
from mpirun_kit.farm.functions.value_pickles import Place, Step
from mpirun_kit.farm.wire.blobs import Packed
from mpirun_kit.farm.wire.messages import WARNING_FILTERS, ModuleSource, ModuleValue, ModuleValues

_ABSENT = object()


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
        self._given = {place: each for place, each in self._given.items() if place[1][-1] != value_pickles.RESULT}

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
        return functools.reduce(value_pickles.value_at, path, sys.modules[module])
    return _ABSENT


def _mark(value: Any, like: bytes | str) -> bytes | str | None:
    if value is _ABSENT:
        return None
    return digest(value) if isinstance(like, bytes) else value_pickles.description(value, not like.endswith(" "))


def _assign(module: str, path: tuple[Step, ...], expected: bytes | str, data: Any) -> None:
    owner, step = _value(module, path[:-1]), path[-1]
    if not data or owner is _ABSENT or isinstance(owner, tuple):
        name = module + "".join(f".{each}" if isinstance(each, str) else f"[{each[0]!r}]" for each in path)
        what = "holds something that cannot be pickled" if data else f"is a {str(expected).split()[0]}"
        raise FarmError(f"The script's {name} {what}, and importing {module} makes nothing like it. Set it in setup=.")
    value = value_pickles.unpack_value(data, module)
    if (module, path) == WARNING_FILTERS:
        warnings.resetwarnings()
        warnings.filters.extend(value)  # type: ignore[attr-defined]
    elif step == value_pickles.RESULT:
        old, new = (each if isinstance(each, dict) else vars(each) for each in (owner(), value))
        old.clear()
        old.update(new)
    elif step == value_pickles.REGISTRY and hasattr(owner, "dispatch"):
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
