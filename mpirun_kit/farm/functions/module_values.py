"""Finds the values and the code that a call reaches in the user's own modules, as they are now.

A place is a module and a path in it. Each step of a path is an attribute's name, or a key in a tuple of its own.
"""

from __future__ import annotations

import enum
import functools
import inspect
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sized
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle

from mpirun_kit.farm.functions import digests, pickles, reach, script_modules
from mpirun_kit.farm.functions.own_modules import OwnModule, main_script
from mpirun_kit.farm.functions.script_modules import Place, Step
from mpirun_kit.farm.wire import blobs
from mpirun_kit.farm.wire.blobs import text_digest
from mpirun_kit.farm.wire.messages import ModuleValue, ModuleValues, Stamp

_DEEPEST = 6  # steps into a value that cannot be sent whole
_UNPICKLERS = ("pickle", "_pickle", "shelve")
_NEVER_CALL_BACK = {"", "__main__", "mpirun_kit", "cloudpickle", *sys.stdlib_module_names}
_HOLDS_CODE = ("py_func", "__func__", "__wrapped__", "fget", "fset", "fdel", "func")


class _Sent(NamedTuple):
    """One place's value at the last look. ``state`` is None for one that cannot change."""

    value: Any
    state: object
    entry: ModuleValue
    reach: reach.Reach
    holds: tuple[Place, ...]  # other places' objects


class Reached:
    """What one call reaches. ``values`` are for the worker. ``of_values`` and ``of_code`` are parts of a fingerprint.

    ``earlier`` holds what was packed before, and serves for whatever is still the same.
    """

    def __init__(self, start: reach.Reach, modules: tuple[OwnModule, ...], earlier: dict[Place, _Sent]) -> None:
        self._own = {module.name: module for module in modules}
        imported = self._own.keys() - cloudpickle.list_registry_pickle_by_value()
        self._loaded = [name for name in sys.modules.copy() if name in imported]  # in the order of their imports
        self._earlier = earlier
        self._names = set(start)
        self._pending = sorted(start)
        self._visited: set[Place] = set()
        self._watched: list[tuple[Callable[[], Any], Any]] = []
        self._sent: dict[Place, _Sent] = {}
        self._holders: set[Place] = set()  # that are being visited. What leads back to one of them holds a copy
        self._unsendable: dict[Place, Any] = {}
        self._whole: set[str] = set()  # the modules of which everything counts
        self._vague: set[Place] = set()  # which no code names
        self._definitions: dict[str, set[int | str]] = {name: set() for name in self._own}  # by a line, or by name
        self._assigned: list[frozenset[str]] = []  # the names that each function can set
        self.replaced: list[tuple[OwnModule, CodeType]] = []  # code that is not that of its module's source
        self._classes: dict[Place, type] = {}
        self._is_doubtful = False  # whether the call reaches what is now being visited
        self._follow_all()
        if reach.ATTRIBUTE + "__subclasses__" in self._names:
            for (module, path), kind in list(self._classes.items()):
                self._send((module, (*path, script_modules.SUBCLASSES)), type.__subclasses__(kind))
            self._follow_all()
        self._is_doubtful = True
        for module in self._loaded if any(map(self._may_call_back, self._names)) else ():
            self._definitions[module].update(self._own[module].findable)
            self._visit_vaguely(module, self._own[module].findable)
        self._follow_all()
        self.modules = frozenset(name for name in self._names if name in sys.modules)  # that it has come upon
        self.values = self._entries()
        self.of_values, self.of_code = self._parts()

    def is_current(self) -> bool:
        if not self._watched:
            return True
        try:
            if not all(read() is value for read, value in self._watched):
                return False
            return all(each.state is None or each.state == _state(each.value) for each in self._sent.values())
        except (LookupError, AttributeError, ValueError):
            return False

    def _watch_size(self, members: Sized) -> None:
        size = len(members)
        self._watched.append((lambda: len(members) == size, True))

    def _add(self, names: reach.Reach) -> None:
        self._pending += sorted(names - self._names)
        self._names |= names

    def _may_call_back(self, name: str) -> bool:
        """Whether it names a member of a library, which may find the user's code by a pickle or a registry."""
        top = name[1:].partition(reach.MEMBER)[0].partition(".")[0] if name.startswith(reach.MEMBER) else ""
        is_own = any(top == each.partition(".")[0] for each in self._own)
        return top in _UNPICKLERS or not (top in _NEVER_CALL_BACK or is_own)

    def _follow_all(self) -> None:
        while self._pending:
            self._follow(self._pending.pop())

    def _follow(self, name: str) -> None:
        if name == reach.ANY_MODULE:
            self._add(frozenset(reach.member(each) for each in self._own))
        elif name == reach.COMMAND_LINE:
            self._visit("sys", ("argv",), sys)
        elif name.startswith(reach.MEMBER):
            module, _, member = name[1:].partition(reach.MEMBER)
            if module in self._own and (module not in self._loaded or not member):
                self._take_whole(module)
            elif module in self._own and self._is_doubtful:
                self._visit_vaguely(module, [member])
            elif module in self._own and member in vars(sys.modules[module]):
                self._vague.discard((module, (member,)))
                self._visit(module, (member,), sys.modules[module])
            elif module in self._own and not member.startswith("__") and hasattr(sys.modules[module], "__getattr__"):
                self._take_whole(module)

    def _take_whole(self, module: str) -> None:
        """Visit all of a module, and of what it imports if a worker must make anything of it by running its source."""
        if module not in self._loaded:
            self._count_source(module)
            return
        self._whole.add(module)
        scope = vars(sys.modules[module])
        self._watch_size(scope)
        self._visit_vaguely(module, [name for name in scope if name[:2] != "__"])
        self._add(frozenset(reach.member(each) for each in self._own if each.rpartition(".")[0] == module))

    def _visit_vaguely(self, module: str, names: list[str]) -> None:
        for name in names:
            if name in vars(sys.modules[module]) and (module, (name,)) not in self._visited:
                self._vague.add((module, (name,)))
                self._visit(module, (name,), sys.modules[module])

    def _count_source(self, module: str) -> None:
        self._whole.add(module)
        self._add(frozenset(reach.member(each) for each in self._own[module].reach if each in self._own))

    def _visit(self, module: str, path: tuple[Step, ...], owner: Any) -> None:
        if (module, path) in self._visited:
            return
        self._visited.add((module, path))
        read = functools.partial(script_modules.value_at, owner, path[-1])
        self._watched.append((read, value := read()))
        if isinstance(value, type) and _is_at_home(value, module, path):
            self._class(module, path, value)
        elif any(_is_at_home(each, module, path) for _, each in _functions_in(value, path)):
            for inner, function in _functions_in(value, path):
                self._function(module, inner, function)
            if type(value) is digests.CACHED and not inspect.signature(value).parameters:
                self._cached(module, path, value)
        elif not self._send((module, path), value):
            self._take_apart(module, path, value)

    def _cached(self, module: str, path: tuple[Step, ...], function: Any) -> None:
        """Send the cached result of a function with no arguments: it may be a configuration that the script changed."""
        is_filled = function.cache_info().currsize > 0
        self._watched.append((lambda: function.cache_info().currsize > 0, is_filled))
        if is_filled and (
            type(held := function()) is dict or (type(held).__module__ in self._own and hasattr(held, "__dict__"))
        ):
            self._watched.append((function, held))
            self._send((module, (*path, script_modules.RESULT)), held)

    def _class(self, module: str, path: tuple[Step, ...], kind: type) -> None:
        self._definitions[module].add(str(path[0]))
        self._classes[module, path] = kind
        self._add(pickles.with_reach((kind.__bases__, type(kind)))[1])
        self._watch_size(vars(kind))
        for name, member in vars(kind).copy().items():
            if isinstance(member, enum.Enum) and isinstance(member, kind):
                for attribute in ("_value_", *(each for each in vars(member) if each[0] != "_")):
                    self._visit(module, (*path, name, attribute), member)
            elif isinstance(member, digests.METHODS):
                if _is_written_here(member, self._own):
                    self._visit(module, (*path, name), kind)
            elif digests.is_own(name, member) and not (issubclass(kind, enum.Enum) and name[0] == "_"):
                self._visit(module, (*path, name), kind)

    def _function(self, module: str, path: tuple[Step, ...], function: FunctionType) -> None:
        if (home := function.__globals__.get("__name__")) not in self._own:  # a library's wrapper
            if hasattr(function, "dispatch"):
                self._visit(module, (*path, script_modules.REGISTRY), function)
            return
        self._definitions[home].add(function.__code__.co_firstlineno)
        self._assigned.append(reach.assigned_by(function.__code__))
        self._add(reach.of_function(function))
        self._watched.append((lambda: function.__code__, code := function.__code__))
        is_generated = code.co_filename.startswith("<") and code.co_name.startswith("__")  # as by dataclass
        if is_replaced := not (is_generated or self._own[home].defines(code)):
            self.replaced.append((self._own[home], code))
        if is_replaced or (module, (*path, "__code__")) in self._earlier:
            self._visit(module, (*path, "__code__"), function)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._visit(module, (*path, name), function)
        for name in vars(function).keys() - {"__wrapped__"}:
            self._visit(module, (*path, name), function)
        for index, cell in enumerate(function.__closure__ or ()):
            if len(path) < 3 * _DEEPEST and not repr(cell).endswith("empty>") and cell.cell_contents is not function:
                self._visit(module, (*path, "__closure__", (index,), "cell_contents"), cell)

    @functools.cached_property
    def _homes(self) -> dict[int, Place]:
        """The first name of each object that has an identity. Other values that hold it refer to it by that name."""
        scopes = ((module, vars(sys.modules[module]).copy()) for module in reversed(self._loaded))
        named = ((module, *each) for module, scope in scopes for each in reversed(scope.items()))
        return {
            id(value): (module, (name,)) for module, name, value in named if name[:2] != "__" and _has_identity(value)
        }

    def _send(self, place: Place, value: Any) -> bool:
        """Pack a value for the worker, and return whether it can go whole."""
        known = self._earlier.get(place)
        try:
            is_same = known and known.value is value and (known.state is None or known.state == _state(value))
            if known is None or not is_same or not self._holders.isdisjoint(known.holds):
                known = self._earlier[place] = self._packed(place, value)
        except Exception:
            return False
        self._holders.add(place)
        for module, path in known.holds:  # which a worker must have first
            self._visit(module, path, sys.modules[module])
        self._holders.remove(place)
        self._sent[place] = known
        self._add(frozenset() if isinstance(value, ModuleType) else known.reach)
        if type(value).__name__ == "ndarray":
            self._watched.append((lambda: value.flags.writeable, value.flags.writeable))
        return True

    def _packed(self, place: Place, value: Any) -> _Sent:
        others = {number: home for number, home in self._homes.items() if home != place and home not in self._holders}
        holds: set[Place] = set()
        data, reached = pickles.with_reach(value, functools.partial(script_modules.pack_value, others, holds))
        digest = digests.digest(value)
        if id(value) in others:  # it is only another name for that
            digest = digests.digest((others[id(value)], digest))
        if digest is None:
            raise ValueError(place)
        return _Sent(
            value, None if _is_constant(value) else _state(value), (*place, digest, data), reached, tuple(holds)
        )

    def _take_apart(self, module: str, path: tuple[Step, ...], value: Any) -> None:
        """Send the parts of what cannot go whole. A worker keeps its own lock or open file, and gets the rest."""
        is_record = type(value).__module__ in self._own or type(value) is SimpleNamespace
        steps: list[Step] = []
        if type(value) is dict and digests.ATOMS.issuperset(map(type, value)):
            steps = [(key,) for key in value]
        elif type(value) in (list, tuple):
            steps = [(index,) for index in range(len(value))]
        elif is_record:
            steps = list(getattr(value, "__dict__", ()))
        if is_record:
            self._add(pickles.with_reach(type(value))[1])
        if not steps or len(path) > _DEEPEST:
            self._unsendable[module, path] = value
            if (module, path[:1]) not in self._vague:
                self._count_source(module)
            return
        self._watch_size(value if isinstance(value, (dict, list, tuple)) else vars(value))
        for step in steps:
            self._visit(module, (*path, step), value)

    def _entries(self) -> ModuleValues:
        """List what a worker gets. A function that can make what cannot be sent does so there, and sets its flags."""
        entries = {place: each.entry for place, each in self._sent.items()}
        script = script.text if (script := main_script()) else b""
        for (module, path), value in self._unsendable.items():
            if makers := [names for names in self._assigned if not names.isdisjoint(path)]:
                for place in [place for place, each in self._sent.items() if type(each.value) is bool]:
                    if place[0] == module and any(place[1][-1] in names for names in makers):
                        entries.pop(place, None)
            elif (module, path[:1]) not in self._vague:
                is_exact = str(path[-1]).encode() in script
                entries[module, path] = module, path, *script_modules.stand_in(value, is_exact)
        plain = {place for place, each in self._sent.items() if not (each.holds or each.reach)}
        order = {name: at for at, name in enumerate(self._loaded)}
        # Plain values go first, since a later import may use them and a function's digest includes its globals.
        return tuple(
            sorted(entries.values(), key=lambda each: order.get(each[0], 0) if each[:2] in plain else len(order))
        )

    def _parts(self) -> tuple[dict[str, Stamp], dict[str, Stamp]]:
        counted: dict[str, list[str]] = {name: [] for name in self._own}
        for module, path, digest, _ in self.values:
            if module in counted:
                counted[module].append(repr((path, digest if isinstance(digest, bytes) else digest.partition(" ")[0])))
        values = {
            f"a value of the module {name}": (text_digest("".join(sorted(each))),) for name, each in counted.items()
        }
        if reach.COMMAND_LINE in self._names:
            values["the command line"] = (text_digest(repr(sys.argv[1:])),)
        code: dict[str, Stamp] = {}
        for name, own in self._own.items():
            is_whole = name in self._whole or name not in self._loaded
            code[f"the code of the module {name}"] = (
                own.digest if is_whole else own.digest_of(self._definitions[name]),
            )
        return dict(values), code


def _functions_in(value: Any, path: tuple[Step, ...], depth: int = _DEEPEST) -> Iterator[tuple[tuple[Step, ...], Any]]:
    """A function, and those that decorators have wrapped in it."""
    if type(value) is FunctionType:
        yield path, value
    if depth and (isinstance(value, digests.METHODS) or (callable(value) and hasattr(value, "__wrapped__"))):
        inner = {id(each): (name, each) for name in _HOLDS_CODE if (each := getattr(value, name, None)) is not None}
        for name, each in inner.values():
            yield from _functions_in(each, (*path, name), depth - 1)


def _is_at_home(value: Any, module: str, path: tuple[Step, ...]) -> bool:
    """Whether a function or class stands where its module's source defines it, as it does in a worker."""
    parts = tuple(value.__qualname__.split("."))
    is_inside = path[: len(parts)] == parts and (
        len(path) == len(parts) or path[len(parts)] in (*_HOLDS_CODE, "__closure__")
    )
    return bool(value.__module__ == module and is_inside and (len(path) == len(parts) or not isinstance(value, type)))


def _is_written_here(method: Any, own: Mapping[str, OwnModule]) -> bool:
    """Whether the user wrote a method, as opposed to a library that has put it in the class."""
    homes = (function.__globals__.get("__name__") for _, function in _functions_in(method, ()))
    return any(home in own or home == "__main__" for home in homes)


def _has_identity(value: Any) -> bool:
    return not (type(value) in (*digests.ATOMS, tuple, frozenset) or isinstance(value, ModuleType) or callable(value))


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_constant, value))
    if type(value).__name__ == "ndarray":
        return not value.flags.writeable and not value.dtype.hasobject and isinstance(value.base, (bytes, type(None)))
    return type(value) in digests.ATOMS or isinstance(value, ModuleType)


def _state(value: Any) -> object:
    """Enough to tell within one process that it has changed. That is much quicker than a digest."""
    large: list[pickle.PickleBuffer] = []
    try:
        return pickle.dumps(value, 5, buffer_callback=large.append), [blobs.key_of(each.raw()) for each in large]
    except Exception:
        return digests.digest(value)
