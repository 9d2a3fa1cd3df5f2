"""Finds, from their source, which names of the user's modules the script may have changed."""

import ast
import functools
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from mpirun_kit.farm.resume.own_modules import OwnModule, main_script

ALL = "*"  # in place of a name, after setattr(module, ...)
_CHANGING = frozenset("add append clear extend fill insert pop read remove setdefault sort update".split())  # noqa: SIM905
_ITEM = "[]"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Changed(NamedTuple):
    """The names of one module that the script may have changed, by its own text or by the module's functions."""

    assigned: set[str]  # by the script's own text, as in params.DT = 60
    in_place: set[str]  # as in params.CONFIG["dt"] = 60
    rebound: set[str]  # by a function, after ``global``
    maybe_cached: set[str]  # those that only functions with a result change, as one that fills a cache does


def _targets(tree: ast.AST) -> Iterator[list[str]]:
    """What some code assigns to or changes in place, each as a dotted name's parts. A plain name is left out."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            yield _dotted(node)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _CHANGING:
            yield [*_dotted(node.func.value), _ITEM]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "vars") and node.args:
            yield [*_dotted(node.args[0]), ALL]


def _dotted(node: ast.expr) -> list[str]:
    if isinstance(node, ast.Subscript):
        return [*_dotted(node.value), _ITEM]
    if isinstance(node, ast.Attribute):
        return [*_dotted(node.value), node.attr]
    return [node.id if isinstance(node, ast.Name) else ""]


class _Script(NamedTuple):
    """What the script changes, and every name and attribute in it."""

    targets: list[list[str]]
    words: set[str]


@functools.cache
def _script() -> _Script:
    tree = script.tree if (script := main_script()) else ast.Module([], [])
    words = {getattr(node, field, "") for node in ast.walk(tree) for field in ("id", "attr")}
    words.update(node.name for node in ast.walk(tree) if isinstance(node, ast.alias))
    return _Script(list(_targets(tree)), words)


def _by_script(module: OwnModule, scope: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    """Each name, and whether it is itself assigned."""
    for first, *rest in _script().targets:
        found = vars(sys.modules["__main__"]).get(first, sys.modules.get(first))
        if found is not None and not isinstance(found, ModuleType):  # as after ``from params import CONFIG``
            yield from ((name, False) for name, value in scope.items() if value is found)
        for count, part in enumerate(rest, 1):
            if not isinstance(found, ModuleType):
                break
            if found.__name__ == module.name:
                yield part, count == len(rest)
            found = vars(found).get(part)


@functools.lru_cache(maxsize=4096)
def _by_calls(module: OwnModule) -> Changed:
    """By those of the module's functions that the script names, and those that they name."""
    functions = {step.name: step for step in module.tree.body if isinstance(step, _FUNCTIONS)}
    called = [name for name in functions if name in _script().words]
    found = Changed(set(), set(), set(), set())
    by_setters: set[str] = set()
    for name in called:  # grows as it is walked
        nodes = list(ast.walk(functions[name]))
        declared = {each for node in nodes if isinstance(node, ast.Global) for each in node.names}
        stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        local = (stored - declared).union(node.arg for node in nodes if isinstance(node, ast.arg))
        in_place = {target[0] for target in _targets(functions[name])} - local
        found.in_place.update(in_place)
        found.rebound.update(declared & stored)
        if not any(isinstance(node, ast.Return) and node.value for node in nodes):
            by_setters |= in_place | declared
        named = {node.id for node in nodes if isinstance(node, ast.Name)}
        called += sorted((named & functions.keys()).difference(called))
    found.maybe_cached.update((found.in_place | found.rebound) - by_setters)
    return found


def changed_in(module: OwnModule, scope: dict[str, Any]) -> Changed:
    """``scope`` holds the module's names."""
    by_script = set(_by_script(module, scope))
    assigned = {name for name, is_assigned in by_script if is_assigned}
    in_place = {name for name, is_assigned in by_script if not is_assigned}
    calls = _by_calls(module)
    return Changed(assigned, in_place | calls.in_place, calls.rebound, calls.maybe_cached - assigned - in_place)
