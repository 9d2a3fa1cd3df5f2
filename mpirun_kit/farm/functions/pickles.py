"""Pickles calls, results and exceptions. A task's handle among the arguments becomes a place for its result."""

from __future__ import annotations

import functools
import importlib
import itertools
import pickle
import re
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from mpirun_kit.errors import CommandTimeout, ExitStatusException, Failure, JobHung, TaskFailed, TaskSkipped
from mpirun_kit.farm.functions import reach
from mpirun_kit.farm.functions.digests import ATOMS, CACHED, Named, imported, module_member
from mpirun_kit.farm.wire.blobs import LARGE, Packed, Writer, as_bytes, loads
from mpirun_kit.farm.wire.messages import Fault, Inputs, RemoteTraceback, Unopened
from mpirun_kit.units import brief

_local = threading.local()
_ABSENT = itertools.repeat("\0")  # in place of a global that the script does not have
_BY_STATUS = {"exit": ExitStatusException, "memory": ExitStatusException, "timeout": CommandTimeout, "hung": JobHung}


class EndOfDryRun(TaskSkipped, SystemExit):
    """The script needs what only real work would give. Unless it catches this, it ends quietly."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.code = 0


class Handle(Named):
    """Stands for a task in the arguments of another."""

    def __reduce__(self) -> tuple[Any, ...]:
        found: dict[int, tuple[int, Handle]] | None = getattr(_local, "found", None)
        if found is None:
            raise pickle.PicklingError(
                "a task's handle can only be an argument of add() or submit(), or returned by itself"
            )
        return _input, (found.setdefault(id(self), (len(found), self))[0],)


def _input(index: int) -> Any:
    return _local.inputs[index]


def _member(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _cached_property(function: Any, name: str | None) -> Any:
    member = functools.cached_property(function)
    member.attrname = name
    return member


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles as cloudpickle does, and also the script's cached functions, whose names no worker has."""

    def reducer_override(self, value: Any) -> Any:
        if (reached := getattr(_local, "reached", None)) is not None:
            _note_reach(value, reached)
        if names := module_member(value):
            return _member, names
        if type(value) is CACHED and not imported(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if type(value) is functools.cached_property:  # which holds a lock before Python 3.12
            return _cached_property, (value.func, value.attrname)
        return super().reducer_override(value)


def _note_reach(value: Any, reached: set[str]) -> None:
    kind = type(value)
    if kind is CodeType:
        reached |= reach.of_code(value)
    elif isinstance(value, ModuleType):
        reached.add(value.__name__)
        _local.modules.add(value.__name__)
    elif kind is FunctionType and not imported(value):
        reached |= reach.of_function(value)
        texts = (value.__globals__.get(name) for name in reach.globals_of(value.__code__))
        reached.update(reach.CAPITALS + name for text in texts if type(text) is str for name in reach.fields_of(text))
    elif isinstance(value, type) or kind in (FunctionType, BuiltinFunctionType, CACHED):
        reached.add(str(value.__module__))
        reached.add(reach.ATTRIBUTE + (name := value.__qualname__.partition(".")[0]))
        reached.add(reach.member(str(value.__module__), name))


def _dumps(value: Any, pickler: type[Pickler] = Pickler, borrow: bool = False) -> Packed:
    file = Writer(borrow)
    pickler(file, 5).dump(value)
    return file.result()


_NUMBERS = ATOMS - {str, bytes}
_FEW = 8  # values that a plain loop looks at more quickly than a set does


def small(values: Sequence[Any], limit: int = 256) -> bool:
    """Whether they are atoms, and none is longer than ``limit``."""
    if len(values) > _FEW and _NUMBERS.issuperset(map(type, values)):
        return True
    for value in values:
        if type(value) not in _NUMBERS and (type(value) not in ATOMS or len(value) > limit):
            return False
    return True


def pack_argument(value: Any) -> Packed:
    """Pickle a value on its way to a worker, which has no script to take classes from."""
    return pickle.dumps(value, 5) if small(value if type(value) is tuple else (value,)) else _dumps(value)


def with_reach(value: Any, pack: Callable[[Any], Packed] = pack_argument) -> tuple[Packed, reach.Reach]:
    """A value's pickle, and all that its code and its classes reach."""
    outer = getattr(_local, "reached", None), getattr(_local, "modules", None)
    reached = _local.reached = set()
    modules = _local.modules = set()
    try:
        packed = pack(value)
        named = {name[1:].partition(reach.MEMBER)[0] for name in reached if name[0] == reach.MEMBER} if modules else ()
        return packed, frozenset(reached).union(reach.member(module) for module in modules if module not in named)
    finally:
        _local.reached, _local.modules = outer


def pack_call(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Packed, Packed, list[Handle], reach.Reach]:
    """The pickles of a function and of its arguments, the handles in either, and what they reach."""
    found = _local.found = {}
    try:
        code, reached = fixed_pickle(function) or with_reach(function)
        if not kwargs and small(args):
            arguments: Packed = pack_atoms(args)
        else:
            arguments, more = with_reach((args, kwargs))
            reached = reached if more <= reached else reached | more
        if reach.ANY_MODULE in reached:  # an argument may be the name of the module
            given = (*args, *kwargs.values())
            reached |= {each for each in given if type(each) is str and all(map(str.isidentifier, each.split(".")))}
        return code, arguments, [handle for _, handle in found.values()], reached
    finally:
        _local.found = None


def pack_atoms(args: tuple[Any, ...]) -> bytes:
    return pickle.dumps((args, {}), 5)


def fixed_pickle(function: Any) -> tuple[Packed, reach.Reach] | None:
    """The pickle of a function that holds nothing mutable. It is the same object until a name is rebound."""
    if type(function) is FunctionType and not (function.__closure__ or function.__dict__ or function.__kwdefaults__):
        used = map(function.__globals__.get, reach.globals_of(function.__code__), _ABSENT)
        values = (*(function.__defaults__ or ()), *used)
        if not values or all(type(value) in ATOMS or value is function or _by_name(value) for value in values):
            return _fixed_function(function, function.__code__, values, tuple(map(id, values)), len(sys.modules))
    return None


def _by_name(value: Any) -> bool:
    """Whether it is a module, or a member of one, that a worker imports for itself."""
    if type(value) is ModuleType:
        return sys.modules.get(value.__name__) is value and not cloudpickle.list_registry_pickle_by_value()
    return (
        type(value) in (FunctionType, BuiltinFunctionType)
        and imported(value)
        and _by_name(sys.modules[value.__module__])
    )


@functools.lru_cache(maxsize=64)
def _fixed_function(function: FunctionType, *unchanged: object) -> tuple[Packed, reach.Reach]:
    return with_reach(function)


def unpicklable_global(function: Any, seen: set[int]) -> str:
    """The name of a global of the script that keeps a function from being pickled, if there is one."""
    while isinstance(function, functools.partial):
        function = function.func
    if type(function) is not FunctionType or imported(function) or id(function) in seen:
        return ""
    seen.add(id(function))
    for name in sorted(reach.globals_of(function.__code__) & function.__globals__.keys()):
        try:
            _dumps(value := function.__globals__[name])
        except Exception:
            if culprit := unpicklable_global(value, seen) if type(value) is FunctionType else name:
                return culprit
    return ""


def set_inputs(inputs: Inputs) -> None:
    """Give the handles of the next call their values. A task that did not succeed gives its exception."""
    _local.inputs = [exception_for(name, each) if isinstance(each, Fault) else loads(each) for name, each in inputs]


def main_class(name: str, definition: bytes) -> Any:
    """The script's class of this name. Stored results call this function, so its arguments must not change."""
    found = vars(sys.modules["__main__"]).get(name)
    return found if isinstance(found, type) else loads(definition)


def may_be_unreadable(result: Packed) -> bool:
    """Whether it may name a class, which may have moved since it was stored."""
    return not isinstance(result, bytes) or pickle.STACK_GLOBAL in result


def why_unreadable(result: Packed) -> str:
    try:
        if may_be_unreadable(result):
            loads(result)
    except (Exception, SystemExit) as error:
        return f"its stored result can no longer be unpickled: {brief(repr(error))}"
    return ""


def names_script_class(result: Packed) -> bool:
    """Whether a result holds a class of the script. It may say yes of one that merely holds those letters."""
    name = main_class.__name__.encode()
    return any(re.search(name, piece) for piece in ([result] if isinstance(result, bytes) else result.buffers()))


class _ResultPickler(Pickler):
    """Makes a result's class the script's own, also in a later run of the script."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__" and "." not in value.__qualname__:
            return main_class, (value.__qualname__, _definition(value))
        return super().reducer_override(value)


@functools.lru_cache(maxsize=256)
def _definition(kind: type) -> bytes:
    return as_bytes(_dumps(kind))


def pack_result(value: Any, borrow: bool = False) -> Packed:
    kind = type(value)
    if kind in _NUMBERS or (kind in ATOMS and len(value) < LARGE):
        return pickle.dumps(value, 5)
    if (kind is tuple or kind is list) and len(value) <= 256 and small(value):
        return pickle.dumps(value, 5)
    return _dumps(value, _ResultPickler, borrow)


def fault_of(error: BaseException, doing: str = "") -> Fault:
    """An exception as a fault. ``doing`` says what failed, if not the task's own code."""
    detail = "".join(
        traceback.format_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
    )
    lines = traceback.format_exception_only(type(error), error)  # a SyntaxError's place comes first, and notes last
    message = brief(next(line for line in lines if not line.startswith(" ")).strip(), 1000)
    try:
        exception = b"" if doing or not isinstance(error, Exception) else pack_result(error)
    except Exception:
        exception = b""
    return Fault("error", f"{doing}: {message}" if doing else f"raised {message}", None, "", exception, detail)


def opened(error: BaseException) -> BaseException:
    """An error from the coordinator, with the users' exceptions in it unpickled."""
    if isinstance(error.__cause__, Unopened):
        error.__cause__ = opened(error.__cause__)
    return exception_for(*error.args) if isinstance(error, Unopened) else error


def exception_for(name: str, fault: Fault, host: str = "") -> BaseException:
    """What to raise for a task that did not succeed."""
    message = f"{brief(name)} {fault.message}" + (f" (on {host})" if host else "")
    if fault.kind == "dry":
        return EndOfDryRun(message)
    if fault.kind == "skipped":
        return TaskSkipped(message)
    if fault.kind == "error":
        try:
            error: BaseException = loads(fault.exception)
        except BaseException:  # unpickling may even call sys.exit
            error = TaskFailed(message)
        error.__cause__ = RemoteTraceback(f"in {brief(name)}{f' on {host}' if host else ''}\n{fault.detail.rstrip()}")
        return error
    message += f"\n{fault.detail}" if fault.detail else ""
    message += f"\nIts output ended:\n{fault.tail}" if fault.tail else ""
    if fault.kind not in _BY_STATUS:
        return TaskFailed(message)
    failure = (
        Failure(*fault.first_failure) if fault.first_failure else Failure(host=host or None, cause=fault.cause or None)
    )
    stopped = _BY_STATUS[fault.kind](message, fault.status or -15, failure)
    stopped.stacks = fault.stacks
    return stopped
