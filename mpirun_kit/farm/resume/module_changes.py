"""Finds, from their source, which names of the user's modules the script may have changed, and which tasks may read."""

import ast
import functools
import sys
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from mpirun_kit.farm.resume.own_modules import OwnModule, main_script

ALL = "*"  # in place of a name, after setattr(module, ...)
_CHANGING = frozenset("add append clear extend fill insert pop read remove setdefault sort update".split())  # noqa: SIM905
_BY_COMPUTED_NAME = frozenset({"getattr", "vars", "globals", "eval", "getmembers", "__dict__"})
_ITEM = "[]"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Changed(NamedTuple):
    """The names of one module that the script may have changed, by its own text or by the module's functions."""

    assigned: set[str]  # by the script's own text, as in params.DT = 60
    in_place: set[str]  # as in params.CONFIG["dt"] = 60
    rebound: set[str]  # by a function, after ``global``
    caches: set[str]  # that the module fills when it first needs them, in each process for itself


def _targets(tree: ast.AST) -> Iterator[list[str]]:
    """What some code assigns to or changes in place, each as a dotted name's parts. A plain name is left out."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            yield _dotted(node)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _CHANGING:
            yield [*_dotted(node.func.value), _ITEM]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("setattr", "vars") and node.args:
            yield [*_dotted(node.args[0]), ALL]


def _dotted(node: ast.expr) -> list[str]:
    if isinstance(node, ast.Subscript):
        return [*_dotted(node.value), _ITEM]
    if isinstance(node, ast.Attribute):
        return [*_dotted(node.value), node.attr]
    return [node.id if isinstance(node, ast.Name) else ""]


def _names_in(*trees: ast.AST, context: type = ast.Load) -> set[str]:
    nodes = (node for tree in trees for node in ast.walk(tree))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, context)}


def _imported_in(tree: ast.AST) -> set[str]:
    return {node.asname or node.name.partition(".")[0] for node in ast.walk(tree) if isinstance(node, ast.alias)}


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
            held = (name for name, value in scope.items() if value is found)
            yield from ((name, False) for name in held if name not in _imports_of(module))
        for count, part in enumerate(rest, 1):
            if not isinstance(found, ModuleType):
                break
            if found.__name__ == module.name:
                yield part, count == len(rest)
            found = vars(found).get(part)


@functools.lru_cache(maxsize=4096)
def _imports_of(module: OwnModule) -> set[str]:
    return _imported_in(module.tree)


class _Changes(NamedTuple):
    """The globals that a function changes, itself or by the module's functions that it names."""

    in_place: set[str]
    rebound: set[str]


def _changes_of(first: _Function, functions: dict[str, _Function]) -> _Changes:
    changes = _Changes(set(), set())
    called = [first]
    for function in called:  # grows as it is walked
        nodes = list(ast.walk(function))
        declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        stored = _names_in(function, context=ast.Store) | _imported_in(function)
        local = (stored - declared).union(node.arg for node in nodes if isinstance(node, ast.arg))
        changes.in_place.update({target[0] for target in _targets(function)} - local)
        changes.rebound.update(declared & stored)
        named = (functions[name] for name in _names_in(function) & functions.keys())
        called += [each for each in named if each not in called]
    return changes


def _has_parameters(function: _Function) -> bool:
    return any(isinstance(node, ast.arg) and node.arg != "self" for node in ast.walk(function.args))


def _fills_cache(function: _Function, changes: _Changes) -> bool:
    """It first asks whether it has work to do. That work needs no argument, or is to remember a result."""
    nodes = list(ast.walk(function))
    questions = [node.test for node in nodes if isinstance(node, (ast.If, ast.IfExp))]
    tried = [step for node in nodes if isinstance(node, ast.Try) for step in node.body if isinstance(step, ast.Return)]
    asks = not _names_in(*questions, *tried).isdisjoint(changes.in_place | changes.rebound)
    remembers = not changes.rebound and any(isinstance(node, ast.Return) and node.value for node in nodes)
    return asks and (remembers or not _has_parameters(function) or _prepares_alone(function, changes))


def _prepares_alone(function: _Function, changes: _Changes) -> bool:
    """All its changes are in an ``if`` that uses no argument, as when it opens a log before the first message."""
    stored = _names_in(function, context=ast.Store)
    local = (stored - changes.rebound).union(node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg))
    others = [step for step in function.body if not isinstance(step, ast.If) or _names_in(step) & local]
    return not changes.in_place and changes.rebound <= stored - _names_in(*others, context=ast.Store)


@functools.lru_cache(maxsize=4096)
def _by_calls(module: OwnModule) -> Changed:
    functions = {step.name: step for step in module.tree.body if isinstance(step, _FUNCTIONS)}
    found = Changed(set(), set(), set(), set())
    from_arguments: set[str] = set()
    for function in (node for node in ast.walk(module.tree) if isinstance(node, _FUNCTIONS)):
        changes = _changes_of(function, functions)
        if _fills_cache(function, changes):
            found.caches.update(*changes)
        elif function.name in _script().words and function.name in functions:
            found.in_place.update(changes.in_place)
            found.rebound.update(changes.rebound)
            if _has_parameters(function):
                from_arguments.update(*_changes_of(function, {}))
    found.caches.difference_update(from_arguments)
    return found


def changed_in(module: OwnModule, scope: dict[str, Any]) -> Changed:
    """``scope`` holds the module's names."""
    by_script = set(_by_script(module, scope))
    assigned = {name for name, is_assigned in by_script if is_assigned}
    in_place = {name for name, is_assigned in by_script if not is_assigned}
    calls = _by_calls(module)
    caches = calls.caches - assigned - in_place
    return Changed(assigned, (in_place | calls.in_place) - caches, calls.rebound - caches, caches)


def read_in(module: OwnModule, words: Collection[str]) -> set[str] | None:
    """The module's names that code outside it may read, if that has these names and attributes. None for any."""
    definitions, others = _definitions(module)
    found = set(words) | others
    todo = list(found & definitions.keys())
    while todo:
        fresh = definitions[todo.pop()] - found
        found |= fresh
        todo += fresh & definitions.keys()
    return found if found.isdisjoint(_BY_COMPUTED_NAME) else None


@functools.lru_cache(maxsize=4096)
def _definitions(module: OwnModule) -> tuple[dict[str, set[str]], set[str]]:
    """What each function and class names, and what the rest of the module does. A decorator may call a function."""
    definitions: dict[str, set[str]] = {}
    others: set[str] = set()
    for step in module.tree.body:
        words = _names_in(step).union(node.attr for node in ast.walk(step) if isinstance(node, ast.Attribute))
        if isinstance(step, (*_FUNCTIONS, ast.ClassDef)) and not step.decorator_list and step.name[:2] != "__":
            definitions.setdefault(step.name, set()).update(words)
        else:
            others |= words
    return definitions, others
