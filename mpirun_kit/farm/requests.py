"""Checks and packs what ``add``, ``add_child`` and ``add_follow_on`` are given."""

from __future__ import annotations

import functools
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from mpirun_kit.errors import InvalidRunArgument, InvalidValue, MPITooManyRanks, warn
from mpirun_kit.expr.ranks import distinct
from mpirun_kit.farm import packing
from mpirun_kit.farm.protocol import CALL, LAUNCH, SHELL, Fault, Options
from mpirun_kit.process import tree
from mpirun_kit.process.watch import lend, patterns
from mpirun_kit.units import brief, counted, seconds, whole

if TYPE_CHECKING:
    from mpirun_kit.expr.runner import Runner, Stage
    from mpirun_kit.process.watch import Watch


class Request(NamedTuple):
    """A task before it has a key. ``payload`` is a Fault if it could not be packed."""

    kind: str
    name: str
    payload: Any
    options: Options
    inputs: Sequence[packing.Handle] = ()
    after: Sequence[packing.Handle] = ()
    stem: str = ""  # of an expression: its program, which stands in its key as a function's name does


KEYWORDS = frozenset({"after", "cpus", "gpus", "timeout", "retries", "always"})


def intern(code: bytes) -> bytes:
    """One copy of a pickled function, for all the tasks that run it."""
    return _first_copy(code) if len(code) < 1 << 24 else code


_first_copy: Callable[[bytes], bytes] = functools.lru_cache(maxsize=64)(lambda code: code)


def name_of(function: Any) -> str:
    inner = getattr(function, "func", function)  # of a partial
    return str(getattr(inner, "__qualname__", type(inner).__qualname__)).rpartition("<locals>.")[2]


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> Request:
    if hasattr(function, "to_shell"):
        raise InvalidRunArgument(f"submit() and map() take functions. Give {brief(repr(function))} to add().")
    if not callable(function):
        raise InvalidRunArgument(
            f"A task is a callable or an expression, not {brief(repr(function))}. "
            "Give fn and its arguments apart, or a command such as exe('prog')['arg']."
        )
    try:
        code, arguments, inputs = packing.pack_call(function, args, kwargs)
    except Exception as error:
        return Request(
            CALL, name_of(function), packing.fault_of(error, "cannot be pickled with its arguments"), options
        )
    return Request(CALL, name_of(function), (code, arguments), options, inputs)


def make(
    work: Any,
    args: tuple[Any, ...],
    sizes: Iterable[tuple[int, int]],
    /,
    *,
    after: Iterable[Any] | packing.Handle = (),
    cpus: int | None = None,
    gpus: int = 0,
    timeout: float | str | None = None,
    retries: int = 0,
    always: bool = False,
    watch: Watch | None = None,
    **kwargs: Any,
) -> Request:
    """``sizes`` are the CPUs and GPUs of each kind of node. Keywords that are not the farm's go to the function."""
    before = list(after) if isinstance(after, Iterable) else [after]
    if wrong := [handle for handle in before if not isinstance(handle, packing.Handle)]:
        raise InvalidRunArgument(f"after= takes what add() or submit() returned, not {brief(repr(wrong[0]))}.")
    count = 1 if cpus is None else whole(cpus, "cpus")
    limit = None if timeout is None else seconds(timeout, "timeout")
    options = Options(count, whole(gpus, "gpus", 0), count, True, limit, whole(retries, "retries", 0), bool(always))
    options = options._replace(watch=watch_settings(watch), cwd=os.getcwd())
    if not hasattr(work, "to_shell"):
        request = call(work, args, kwargs, options)
    elif args or kwargs:
        given = f"{next(iter(kwargs))}=" if kwargs else "arguments"
        raise InvalidRunArgument(f"An expression takes no {given} here. Put its arguments in it: exe('prog')['arg'].")
    else:
        request = _expression(work, options, cpus, watch)
    if request.kind != LAUNCH:
        require_room(request.name, request.options, sizes)
    return request._replace(after=before)


def require_room(name: str, options: Options, sizes: Iterable[tuple[int, int]]) -> None:
    nodes = list(sizes)
    if not any(cpus >= options.cpus and gpus >= options.gpus for cpus, gpus in nodes):
        asked, has = (f"{counted(c, 'CPU')} and {counted(g, 'GPU')}" for c, g in (options[:2], max(nodes)))
        raise MPITooManyRanks(
            f"{name} can never fit: it needs {asked} on one node, and the farm's largest has {has}. "
            "Ask for less, or give the farm more slots."
        )


def _expression(work: Any, options: Options, cpus: int | None, watch: Watch | None) -> Request:
    from dataclasses import replace

    from mpirun_kit.expr.build import as_runner
    from mpirun_kit.expr.runner import Runner
    from mpirun_kit.expr.words import THREADS

    runner, name = as_runner(work, "add"), repr(work)
    if watch is not None and options.watch is not None:
        options.watch["files"] = patterns(watch, runner)
    programs = " | ".join(map(_programs, runner.stages))
    if any(stage.job for stage in runner.stages):
        if cpus or options.gpus:
            raise InvalidValue("An MPI job takes its size from the expression. Use .cpus() and .gpus() on its ranks.")
        _plain(runner).to_shell()  # refuses open files
        return Request(LAUNCH, name, runner, options, stem=programs)
    own = [dict(stage.environ).get(THREADS, "") for stage in runner.stages if stage.threads is not None]
    threads = max([*(stage.threads or 1 for stage in runner.stages), *(int(n) for n in own if n.isdigit())])
    stages = tuple(replace(stage, threads=stage.threads or None) for stage in runner.stages)
    text = Runner(stages, runner.stdin, runner.stdout).to_shell()
    return Request(SHELL, name, text, options._replace(cpus=cpus or threads), stem=programs)


def _programs(stage: Stage) -> str:
    if stage.job is None:
        return f"exe({stage.argv[0]})"
    return f"mpi({next((word for rank in distinct(stage.job.ranks) for word in rank.argv), '')})"


def _plain(runner: Runner) -> Runner:
    from dataclasses import replace

    return replace(
        runner, stages=tuple(replace(stage, job=None, argv=("true",), threads=None) for stage in runner.stages)
    )


def watch_settings(watch: Watch | None) -> dict[str, Any] | None:
    """A watch as agents take it. They run no user code, so a callable probe becomes a command."""
    if watch is None:
        return None
    if not hasattr(watch, "patience"):
        raise InvalidValue(f"watch= takes a Watch, such as Watch('10m'), not {watch!r}.")
    settings = lend(watch)
    if callable(watch.probe):
        try:
            code = packing.pack_argument((sys.path, packing.pack_argument(watch.probe))).hex()
        except Exception as error:
            raise InvalidValue(f"The watch's probe must be picklable to run on another node: {error}") from None
        if len(code) > 100_000:
            raise InvalidValue("The watch's probe is larger than 50 kB when pickled. Let it read its data from a file.")
        settings["probe"] = shlex.join(tree.python_call("farm.node.probe", code))
    return settings


def own_key(key: object) -> str | None:
    if callable(key):
        raise InvalidValue("key= names the task, and cannot be a function. For the function's own key=, use a partial.")
    return None if key is None else str(key)


def refusal(error: Exception) -> Fault:
    return Fault("refused", f"was refused: {error}")


class Environment:
    """Agents take the variables once, with the first task, so a later change must not pass in silence."""

    def __init__(self) -> None:
        self._first: dict[bytes, bytes] | None = None

    def check(self) -> None:
        now = tree.raw_environ()
        if self._first is None:
            self._first = dict(now)
        elif now != self._first:
            names = sorted({os.fsdecode(name) for name, _ in now.items() ^ self._first.items()})
            self._first = dict(now)
            warn(
                f"{brief(', '.join(names))} changed in os.environ after the farm's first task, and tasks will not see "
                "that. Use .env() on a command, or give a function an argument."
            )
