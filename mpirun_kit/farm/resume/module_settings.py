"""Finds the settings that a script has given its own modules, such as ``params.DT = 60``."""

import ast
import contextlib
import enum
import functools
import pickle
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from mpirun_kit.errors import InvalidValue
from mpirun_kit.farm.resume import digests, module_changes
from mpirun_kit.farm.resume.module_changes import Changed
from mpirun_kit.farm.resume.own_modules import OwnModule
from mpirun_kit.farm.resume.reach import Reach
from mpirun_kit.farm.state.records import Stamp
from mpirun_kit.farm.wire import pickles, setting_pickles
from mpirun_kit.farm.wire.messages import IN_PLACE, ModuleSettings

_CONTAINERS = (tuple, list, set, frozenset)
_MOST_COMPARED = 200  # items of a container that are compared at each call, where no source is seen to change it
_COMPUTED = object()  # in place of a default that the module works out
_CONSTANT_NODES = (ast.Constant, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.BinOp, ast.UnaryOp)
_CONSTANT_NODES += (ast.operator, ast.unaryop, ast.expr_context)  # type: ignore[assignment]


class FoundSettings(NamedTuple):
    """Settings as workers take them, and as parts of a fingerprint."""

    packed: ModuleSettings
    parts: dict[str, Stamp]


NO_SETTINGS = FoundSettings((), {})


class _Seen(NamedTuple):
    """A module at the last look. ``scope`` is kept so that no id is used again."""

    version: object
    scope: dict[str, Any]
    small: list[Any]  # the containers that are compared by their text
    mutable: list[Any]  # the values that the script may change in place, which are compared by their state
    given: dict[str, Any]
    changed: Changed


class SettingsFinder:
    """Compares each module's values with those that its source gives."""

    def __init__(self) -> None:
        self._last: dict[OwnModule, _Seen] = {}
        self._found: dict[tuple[tuple[OwnModule, ...], Reach], FoundSettings] = {}

    def of(self, modules: tuple[OwnModule, ...], start: Reach) -> FoundSettings:
        """As they are now, for code that reaches the modules from ``start``.

        The result is the same object for as long as they stay so.
        """
        if not modules:
            return NO_SETTINGS
        for module in modules:
            self._update(module)
        if (modules, start) not in self._found:
            self._found[modules, start] = self._pack(modules, start)
        return self._found[modules, start]

    def _update(self, module: OwnModule) -> None:
        scope = _scope(module)
        last = self._last.get(module)
        if last is None or last.version != _version(scope, last.small, last.mutable):
            changed = module_changes.changed_in(module, scope)
            shared = {name: value for name, value in scope.items() if name not in changed.caches}
            small = [value for name, value in shared.items() if name[:2] != "__" and _is_small_container(value)]
            given = dict(_changed(changed, shared))
            mutable = [value for value in given.values() if type(value) not in digests.ATOMS]
            given = dict(_with_attributes({**given, **dict(_unlike_source(module, shared))}))
            self._last[module] = _Seen(_version(scope, small, mutable), scope, small, mutable, given, changed)
            self._found.clear()

    def _pack(self, modules: Sequence[OwnModule], start: Reach) -> FoundSettings:
        """All the settings travel. Only those that the code may read count in its fingerprint."""
        with_settings = {module.name for module in modules if self._last[module].given}
        packed: list[tuple[str, str, bytes]] = []
        parts: dict[str, Stamp] = {}
        for module in modules:
            seen = self._last[module]
            values = dict(seen.given)
            if not with_settings.isdisjoint(module.reach):  # it may have worked values out before those were set
                values |= {name: each for name, each in _plain_values(seen.scope) if name not in seen.changed.caches}
            outside = start.union(*(other.reach for other in modules if other is not module))
            read = module_changes.read_in(module, {name.rpartition(".")[2] for name in outside})
            for name in seen.changed.assigned & values.keys():
                if problem := _problem(values[name]):
                    if read is None or name in read:
                        raise InvalidValue(
                            f"The script has set {module.name}.{name}, which {problem}. Set it in setup=."
                        )
                    del values[name]
            packed += ((module.name, name, data) for name, data in _pickles(values, seen))
            counting = None if read is None else read | seen.changed.assigned
            counted = [each for each in values.items() if counting is None or each[0].partition(".")[0] in counting]
            described = digests.digest(sorted(counted))
            parts[f"a setting of the module {module.name}"] = (described.hex() if described else "?",)
        return FoundSettings(tuple(packed), parts)


def _pickles(values: dict[str, Any], seen: _Seen) -> Iterator[tuple[str, bytes]]:
    """An object of the module that a setting holds stays that object, and has its own state sent."""
    in_place = seen.changed.in_place - seen.changed.assigned - seen.changed.rebound
    kept = {
        id(value): name
        for name, value in seen.scope.items()
        if name[:2] != "__" and (name in in_place or name not in values) and _has_identity(value)
    }
    names = sorted(values)
    for name in names:  # grows as it is walked
        value = values[name] if name in values else seen.scope[name]
        others = {number: other for number, other in kept.items() if other != name}
        data, held = setting_pickles.pack(value, others)
        yield name + (IN_PLACE if name in in_place or name not in values else ""), data
        with_state = (each for each in sorted(held) if setting_pickles.can_be_filled(seen.scope[each]))
        names += [each for each in with_state if each not in names and not _problem(seen.scope[each])]


def _has_identity(value: Any) -> bool:
    return not (type(value) in (*digests.ATOMS, tuple, frozenset) or isinstance(value, ModuleType) or callable(value))


def _scope(module: OwnModule) -> dict[str, Any]:
    return vars(sys.modules[module.name]).copy() if module.name in sys.modules else {}


def _version(scope: dict[str, Any], small: list[Any], mutable: list[Any]) -> object:
    states = [_attributes(value) if isinstance(value, type) else value for value in mutable]
    return list(map(id, scope.values())), repr(small) if small else "", _state_of(states) if states else None


def _state_of(values: list[Any]) -> bytes | None:
    """A pickle is much quicker than a digest, and serves within one process."""
    try:
        return pickle.dumps(values, 5)
    except Exception:
        return digests.digest(values)


def _problem(value: Any) -> str:
    """Why a worker cannot be given it. Nothing, if it can."""
    if type(value).__name__ == "memmap" or type(value).__module__ == "ctypes":
        return "cannot be copied to another process"
    try:
        pickles.pack_argument(value)
    except Exception as error:
        return f"cannot be pickled: {error}"
    return ""


def _changed(changed: Changed, scope: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """What a function has set and no worker can be given, such as an open file, is this process's own."""
    for name, value in scope.items():
        may_be_set = module_changes.ALL in changed.assigned and name[:2] != "__" and not callable(value)
        may_be_changed = may_be_set or name in changed.in_place or name in changed.rebound
        if not isinstance(value, ModuleType) and (name in changed.assigned or (may_be_changed and not _problem(value))):
            yield name, value


def _attributes(kind: type) -> dict[str, Any]:
    public = ((name, value) for name, value in vars(kind).items() if name[:1] != "_")
    return {name: value for name, value in public if not hasattr(value, "__get__") and not _problem(value)}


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
