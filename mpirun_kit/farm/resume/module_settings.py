"""Finds the settings that a script has given its own modules, such as ``params.DT = 60``."""

import ast
import contextlib
import enum
import functools
import math
import pickle
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from mpirun_kit.errors import InvalidValue
from mpirun_kit.farm.resume import digests, module_changes
from mpirun_kit.farm.resume.module_changes import Changed
from mpirun_kit.farm.resume.own_modules import OwnModule
from mpirun_kit.farm.state.records import Stamp
from mpirun_kit.farm.wire import pickles
from mpirun_kit.farm.wire.messages import IN_PLACE, ModuleSettings

_CONTAINERS = (tuple, list, set, frozenset)
_MOST_COMPARED = 200  # items of a container that are compared at each call, where no source is seen to change it
_LARGEST_CACHE = 1 << 20  # bytes
_COMPUTED = object()  # in place of a default that the module works out
_CONSTANT_NODES = (ast.Constant, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.BinOp, ast.UnaryOp)
_CONSTANT_NODES += (ast.operator, ast.unaryop, ast.expr_context)  # type: ignore[assignment]


class FoundSettings(NamedTuple):
    """Settings as workers take them, and as parts of a fingerprint."""

    packed: ModuleSettings
    parts: dict[str, Stamp]


NO_SETTINGS = FoundSettings((), {})


class _Seen(NamedTuple):
    """A module at the last look. ``values`` are kept so that no id is used again."""

    version: object
    values: list[Any]
    small: list[Any]  # the containers that are compared by their text
    changed: list[Any]  # the values that the script may change in place, which are compared by their state
    given: dict[str, Any]
    in_place: set[str]  # the names among those that keep their object


class SettingsFinder:
    """Compares each module's values with those that its source gives."""

    def __init__(self) -> None:
        self._last: dict[OwnModule, _Seen] = {}
        self._found: dict[tuple[OwnModule, ...], FoundSettings] = {}

    def of(self, modules: tuple[OwnModule, ...]) -> FoundSettings:
        """As they are now. The result is the same object for as long as they stay so."""
        if not modules:
            return NO_SETTINGS
        for module in modules:
            self._update(module)
        if modules not in self._found:
            self._found[modules] = self._pack(modules)
        return self._found[modules]

    def _update(self, module: OwnModule) -> None:
        scope = _scope(module)
        values = list(scope.values())
        last = self._last.get(module)
        if last is None or last.version != _version(values, last.small, last.changed):
            small = [value for name, value in scope.items() if name[:2] != "__" and _is_small_container(value)]
            names = module_changes.changed_in(module, scope)
            changed = dict(_changed(names, scope))
            mutable = [value for value in changed.values() if type(value) not in digests.ATOMS]
            given = dict(_with_attributes({**changed, **dict(_unlike_source(module, scope))}))
            in_place = names.in_place - names.assigned - names.rebound
            self._last[module] = _Seen(_version(values, small, mutable), values, small, mutable, given, in_place)
            self._found.clear()

    def _pack(self, modules: Sequence[OwnModule]) -> FoundSettings:
        given = {module: self._last[module].given for module in modules}
        with_settings = {module.name for module, values in given.items() if values}
        packed = []
        parts: dict[str, Stamp] = {}
        for module, values in given.items():
            if not with_settings.isdisjoint(module.reach):  # it may have worked values out before those were set
                values = {**dict(_plain_values(_scope(module))), **values}
            for name, value in sorted(values.items()):
                mark = IN_PLACE if name in self._last[module].in_place else ""
                packed.append((module.name, name + mark, _pickled(value, f"{module.name}.{name}")))
            described = digests.digest(sorted(values.items()))
            parts[f"a setting of the module {module.name}"] = (described.hex() if described else "?",)
        return FoundSettings(tuple(packed), parts)


def _scope(module: OwnModule) -> dict[str, Any]:
    return vars(sys.modules[module.name]).copy() if module.name in sys.modules else {}


def _version(values: list[Any], small: list[Any], changed: list[Any]) -> object:
    states = [_attributes(value) if isinstance(value, type) else value for value in changed]
    return list(map(id, values)), repr(small) if small else "", _state_of(states) if states else None


def _state_of(values: list[Any]) -> bytes | None:
    """A pickle is much quicker than a digest, and serves within one process."""
    try:
        return pickle.dumps(values, 5)
    except Exception:
        return digests.digest(values)


def _pickled(value: Any, name: str) -> bytes:
    try:
        return pickles.as_bytes(pickles.pack_argument(value))
    except Exception as error:
        raise InvalidValue(f"The script has set {name}, which cannot be pickled: {error}. Set it in setup=.") from None


def _changed(changed: Changed, scope: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """What has no pickle may be an open file, and what is large may be a cache. A worker makes those for itself."""
    for name, value in scope.items():
        if isinstance(value, ModuleType):
            continue
        may_be_set = module_changes.ALL in changed.assigned and name[:2] != "__" and not callable(value)
        if name in changed.assigned:
            is_setting = True
        elif name in changed.maybe_cached:
            is_setting = _size(value) <= _LARGEST_CACHE
        else:
            is_setting = (may_be_set or name in changed.in_place or name in changed.rebound) and _size(value) < math.inf
        if is_setting:
            yield name, value


def _size(value: Any) -> float:
    """Of its pickle, which is infinite if it has none."""
    try:
        return len(pickles.as_bytes(pickles.pack_argument(value)))
    except Exception:
        return math.inf


def _attributes(kind: type) -> dict[str, Any]:
    return {name: value for name, value in vars(kind).items() if name[:1] != "_" and not hasattr(value, "__get__")}


def _with_attributes(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """A class travels by its name, so each of its attributes is a setting, as ``Config.dt``."""
    for name, value in values.items():
        yield name, value
        if isinstance(value, type) and value.__name__ == name and not issubclass(value, enum.Enum):
            yield from ((f"{name}.{attribute}", each) for attribute, each in _attributes(value).items())


def _unlike_source(module: OwnModule, scope: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The plain values that are not the constants of its source, whoever has changed them."""
    defaults = _defaults(module)
    for name, value in _plain_values(scope):
        default = defaults.get(name, _COMPUTED if "*" in defaults else None)
        if default is not _COMPUTED and (name not in defaults or type(value) is not type(default) or value != default):
            yield name, value


def _plain_values(scope: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in scope.items() if name[:2] != "__" and _is_plain(value))


def _is_plain(value: Any, depth: int = 8) -> bool:
    if type(value) in digests.ATOMS:
        return True
    if type(value) is dict:
        value = [*value, *value.values()]
    return depth > 0 and type(value) in _CONTAINERS and all(_is_plain(item, depth - 1) for item in value)


def _is_small_container(value: Any) -> bool:
    if type(value) not in (dict, list, set) or len(value) > _MOST_COMPARED:
        return False
    return _is_plain(value) and len(repr(value)) < 20 * _MOST_COMPARED


@functools.lru_cache(maxsize=4096)
def _defaults(module: OwnModule) -> dict[str, Any]:
    """Each name that the module binds as it is imported, with its value if that is a constant."""
    defaults: dict[str, Any] = {}
    for step in module.tree.body:
        value = _constant(step)
        for name in _bound(step):
            defaults[name] = _COMPUTED if name in defaults else value
    return defaults


def _bound(node: ast.AST) -> Iterator[str]:
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not (isinstance(node, ast.AnnAssign) and node.value is None):
        for child in ast.iter_child_nodes(node):
            yield from _bound(child)


def _constant(step: ast.stmt) -> Any:
    if not isinstance(step, (ast.Assign, ast.AnnAssign)) or step.value is None:
        return _COMPUTED
    targets = step.targets if isinstance(step, ast.Assign) else [step.target]
    is_simple = all(isinstance(target, ast.Name) for target in targets)
    if is_simple and all(isinstance(node, _CONSTANT_NODES) for node in ast.walk(step.value)):
        with contextlib.suppress(Exception):
            return eval(compile(ast.Expression(step.value), "", "eval"), {})
    return _COMPUTED
