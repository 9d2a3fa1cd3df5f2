"""Finds the settings that a script has given its own modules, such as ``params.DT = 60``."""

import ast
import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from mpirun_kit.errors import InvalidValue
from mpirun_kit.farm.resume import digests
from mpirun_kit.farm.resume.own_modules import OwnModule
from mpirun_kit.farm.state.records import Stamp
from mpirun_kit.farm.wire import pickles
from mpirun_kit.farm.wire.messages import ModuleSettings

_CONTAINERS = (tuple, list, set, frozenset)
_MOST_COMPARED = 200  # items of a container that are compared at each call. A larger one is taken as it first was
_COMPUTED = object()  # in place of a default that the module works out
_CONSTANT_NODES = (ast.Constant, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.BinOp, ast.UnaryOp)
_CONSTANT_NODES += (ast.operator, ast.unaryop, ast.expr_context)  # type: ignore[assignment]


class FoundSettings(NamedTuple):
    """Settings as workers take them, and as parts of a fingerprint."""

    packed: ModuleSettings
    parts: dict[str, Stamp]


NO_SETTINGS = FoundSettings((), {})


class SettingsFinder:
    """Compares each module's values with those that its source gives."""

    def __init__(self) -> None:
        self._last: dict[OwnModule, tuple[object, list[Any], dict[str, Any]]] = {}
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
        if last is None or last[0] != _version(values, last[1]):
            small = [value for name, value in scope.items() if name[:2] != "__" and _is_small_container(value)]
            # The values are kept, so that no id is used again.
            self._last[module] = _version(values, small), small, {"": values, **dict(_given(module, scope))}
            self._found.clear()

    def _pack(self, modules: Sequence[OwnModule]) -> FoundSettings:
        given = {module: {name: value for name, value in self._last[module][2].items() if name} for module in modules}
        with_settings = {module.name for module, values in given.items() if values}
        packed = []
        parts: dict[str, Stamp] = {}
        for module, values in given.items():
            if not with_settings.isdisjoint(module.reach):  # it may have worked values out before those were set
                values = {**dict(_plain_values(_scope(module))), **values}
            for name, value in sorted(values.items()):
                packed.append((module.name, name, _pickled(value, f"{module.name}.{name}")))
            described = digests.digest(sorted(values.items()))
            parts[f"a setting of the module {module.name}"] = (described.hex() if described else "?",)
        return FoundSettings(tuple(packed), parts)


def _scope(module: OwnModule) -> dict[str, Any]:
    return vars(sys.modules[module.name]).copy() if module.name in sys.modules else {}


def _version(values: list[Any], small: list[Any]) -> object:
    return list(map(id, values)), repr(small) if small else ""


def _pickled(value: Any, name: str) -> bytes:
    try:
        return pickles.as_bytes(pickles.pack_argument(value))
    except Exception as error:
        raise InvalidValue(f"The script has set {name}, which cannot be pickled: {error}. Set it in setup=.") from None


def _given(module: OwnModule, scope: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    defaults = _defaults(module)
    assigned = _assigned_by_script().get(module.name, set())
    for name, value in scope.items():
        if name in assigned and not isinstance(value, ModuleType):
            yield name, value
    for name, value in _plain_values(scope):
        default = defaults.get(name, _COMPUTED if "*" in defaults else None)
        if default is _COMPUTED:
            if "*" in assigned:
                yield name, value
        elif name not in defaults or type(value) is not type(default) or value != default:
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


@functools.cache
def _script_stores() -> list[tuple[str, str]]:
    """Each ``a.b = ...`` of the script, as ``a`` and ``b``. With ``setattr(a, ...)``, ``b`` is a star."""
    try:
        tree = OwnModule("__main__", vars(sys.modules["__main__"]).get("__file__") or "").tree
    except OSError:
        return []
    stores = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            stores.append((ast.unparse(node.value), node.attr))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "vars") and node.args:
            stores.append((ast.unparse(node.args[0]), "*"))
    return stores


def _assigned_by_script() -> dict[str, set[str]]:
    assigned: dict[str, set[str]] = {}
    for owner, name in _script_stores():
        found: Any = sys.modules["__main__"]
        for part in owner.split("."):
            found = vars(found).get(part) if isinstance(found, ModuleType) else None
        assigned.setdefault(found.__name__ if isinstance(found, ModuleType) else owner, set()).add(name)
    return assigned
