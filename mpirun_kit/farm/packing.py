"""Pickles calls, results and exceptions. A task's handle among the arguments becomes a place for its result."""

from __future__ import annotations

import functools
import io
import pickle
import sys
import threading
import traceback
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from mpirun_kit.errors import CommandTimeout, ExitStatusException, JobHung, TaskFailed, TaskSkipped
from mpirun_kit.farm.identity import ATOMS, CACHED, global_names, imported
from mpirun_kit.farm.protocol import Fault
from mpirun_kit.units import brief

_local = threading.local()


class Handle:
    """Stands for a task in the arguments of another."""

    def _identity(self) -> str:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        found: dict[int, tuple[int, Handle]] | None = getattr(_local, "found", None)
        if found is None:
            raise pickle.PicklingError(
                "a task's handle can only be an argument of add() or submit(), or returned by itself"
            )
        return _input, (found.setdefault(id(self), (len(found), self))[0],)


def _input(index: int) -> Any:
    return _local.inputs[index]


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also carries the script's cached functions, which would go by a name that no worker has."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CACHED and not imported(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _dumps(value: Any, protocol: int = 5, pickler: type[_Pickler] = _Pickler) -> bytes:
    with io.BytesIO() as file:
        pickler(file, protocol).dump(value)
        return file.getvalue()


def plain(values: Sequence[Any]) -> bool:
    return ATOMS.issuperset(map(type, values))


def pack_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[bytes, bytes, list[Handle]]:
    """The function, its arguments, and the handles in either."""
    found = _local.found = {}
    try:
        dump = pickle.dumps if not kwargs and plain(args) else _dumps
        return _pack_function(function), dump((args, kwargs), 5), [handle for _, handle in found.values()]
    finally:
        _local.found = None


def _pack_function(function: Any) -> bytes:
    """Pickling is slow, so the pickle of a function that holds nothing mutable is reused until a name is rebound."""
    if type(function) is FunctionType and not (function.__closure__ or function.__dict__ or function.__kwdefaults__):
        scope = function.__globals__
        used = [scope[name] for name in global_names(function.__code__) if name in scope]
        values = (*(function.__defaults__ or ()), *used)
        if all(type(value) in ATOMS or value is function or _by_name(value) for value in values):
            return _fixed_function(function, function.__code__, values, tuple(map(id, values)), len(sys.modules))
    return _dumps(function, 5)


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
def _fixed_function(function: FunctionType, *unchanged: object) -> bytes:
    return _dumps(function, 5)


def set_inputs(inputs: Sequence[tuple[str, bytes | Fault]]) -> None:
    """Give the handles of the next call their values. A task that did not succeed gives its exception."""
    _local.inputs = [pickle.loads(v) if isinstance(v, bytes) else exception_for(name, v) for name, v in inputs]


def main_class(name: str, definition: bytes) -> Any:
    """The script's class of this name. Stored results call this function, so it must never move or change."""
    found = getattr(sys.modules["__main__"], name, None)
    return found if isinstance(found, type) else pickle.loads(definition)


class _ResultPickler(_Pickler):
    """Makes a result's class the script's own, also in a later run of the script."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__" and "." not in value.__qualname__:
            return main_class, (value.__qualname__, _definition(value))
        return super().reducer_override(value)


_definition = functools.lru_cache(maxsize=256)(_dumps)


def pack_result(value: Any) -> bytes:
    if type(value) in ATOMS or (type(value) in (tuple, list) and plain(value)):
        return pickle.dumps(value, 5)
    return _dumps(value, 5, _ResultPickler)


def pack_argument(value: Any) -> bytes:
    """A value on its way to a worker, which has no script to take classes from."""
    return pickle.dumps(value, 5) if type(value) in ATOMS else _dumps(value, 5)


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


class RemoteTraceback(Exception):
    """The traceback of an exception in another process."""


def exception_for(name: str, fault: Fault, host: str = "") -> BaseException:
    """What to raise for a task that did not succeed."""
    message = f"{brief(name)} {fault.message}" + (f" (on {host})" if host else "")
    if fault.kind == "skipped":
        return TaskSkipped(message)
    if fault.kind == "error":
        try:
            error: BaseException = pickle.loads(fault.exception)
        except Exception:
            error = TaskFailed(message)
        error.__cause__ = RemoteTraceback(f"in {brief(name)}{f' on {host}' if host else ''}\n{fault.detail.rstrip()}")
        return error
    message += f"\nIts processes were:\n{fault.detail}" if fault.detail else ""
    message += f"\nIts output ended:\n{fault.tail}" if fault.tail else ""
    kinds = {"exit": ExitStatusException, "timeout": CommandTimeout, "hung": JobHung}
    return kinds[fault.kind](message, fault.status or -15) if fault.kind in kinds else TaskFailed(message)
