"""Checks and packs what ``add``, ``add_child`` and ``add_follow_on`` are given."""

from __future__ import annotations

import functools
import inspect
import itertools
import numbers
import operator
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from mpirun_kit.errors import InvalidRunArgument, InvalidValue, MPITooManyRanks, choices
from mpirun_kit.expr.arguments import THREADS, shown
from mpirun_kit.farm.functions import pickles
from mpirun_kit.farm.functions.reach import Reach
from mpirun_kit.farm.wire import blobs
from mpirun_kit.farm.wire.blobs import Packed
from mpirun_kit.farm.wire.messages import CALL, LAUNCH, SHELL, CommandPayload, Options
from mpirun_kit.process import shared_disk
from mpirun_kit.units import brief, counted, seconds, size, size_text, whole

if TYPE_CHECKING:
    from mpirun_kit.expr.commands import Stage
    from mpirun_kit.farm.functions.module_values import Reached
    from mpirun_kit.farm.functions.own_modules import Closure
    from mpirun_kit.watch.watcher import Watch

Sizes = Sequence[tuple[int, int, int | None]]  # the CPUs, GPUs and memory of each kind of node
# ``add`` gives any other keyword to the function, so newer settings come only through ``options()``.
KEYWORDS = ("after", "always", "cpus", "gpus", "key", "retries", "timeout", "watch")
SHORT = 32  # characters of an argument that a task's name shows
_MOST_SHOWN = 6
_NO_LABELS = ("",) * _MOST_SHOWN
SETTINGS = (*KEYWORDS, "inputs", "memory", "outputs", "priority")


@dataclass(slots=True)
class TaskRequest:
    """A task before it has a key. ``payload`` is a Fault if it could not be packed."""

    kind: str
    name: str
    payload: Any
    options: Options
    inputs: Sequence[pickles.Handle] = ()
    after: Sequence[pickles.Handle] = ()
    stem: str = ""  # of an expression: its program, which stands in its key as a function's name does
    text: str = ""  # of an expression: all of it, with the values of its variables
    reach: Reach = frozenset()  # of a call
    reached: tuple[Closure, Reached] | None = None  # what the script has found there


class Call(NamedTuple):
    """What the script gave to ``add``."""

    work: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def keywords_of(call: Call) -> dict[str, Any]:
    """The keywords, in an order of their own unless the function could tell theirs."""
    is_blind = inspect.isfunction(call.work) and not call.work.__code__.co_flags & inspect.CO_VARKEYWORDS
    return dict(sorted(call.kwargs.items())) if is_blind else call.kwargs


def checked_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of ``options()``, with iterators read, so that the view can be used again."""
    if unknown := settings.keys() - SETTINGS:
        raise InvalidRunArgument(f"options() has no setting {min(unknown)}=. {choices(min(unknown), SETTINGS)}")
    read = {name: list(value) for name, value in settings.items() if hasattr(value, "__next__")}
    options_from({**settings, **read})
    return {**settings, **read}


def split_keywords(keywords: dict[str, Any], settings: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, Any]]:
    """The farm's settings, and the function's keywords."""
    if not keywords:
        return settings, keywords
    own = {name: keywords[name] for name in KEYWORDS if name in keywords}
    return {**settings, **own}, {name: value for name, value in keywords.items() if name not in own}


def options_from(settings: Mapping[str, Any], pin: bool = True) -> Options:
    if not settings:
        return Options(pin=pin, cwd=os.getcwd())
    get = settings.get
    cpus = 1 if get("cpus") is None else whole(get("cpus"), "cpus")
    if not hasattr(priority := get("priority", 0), "__index__"):
        raise InvalidValue(f"priority must be a whole number, not {priority!r}. A higher one starts first.")
    outputs = paths(get("outputs"), "outputs")
    return Options(
        cpus=cpus,
        gpus=whole(get("gpus", 0), "gpus", 0),
        threads=cpus,
        pin=pin,
        timeout=None if get("timeout") is None else seconds(settings["timeout"], "timeout"),
        retries=whole(get("retries", 0), "retries", 0),
        always=bool(get("always")),
        watch=watch_settings(get("watch")),
        cwd=os.getcwd(),
        memory=0 if get("memory") is None else size(settings["memory"], "memory"),
        priority=int(priority),
        inputs=paths(get("inputs"), "inputs"),
        outputs=outputs,
        real_outputs=tuple((path, real) for path in outputs for real in shared_disk.other_spellings(path)),
    )


def paths(given: Any, what: str) -> tuple[str, ...]:
    if given is None:
        return ()
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, (str, bytes)) else [given]
    for name in names:
        if not isinstance(name, (str, os.PathLike)) or not os.fspath(name) or "\0" in os.fsdecode(name):
            raise InvalidValue(f"{what} takes names of files, not {brief(repr(name))}. Give a task in after=.")
    return tuple(dict.fromkeys(absolute(os.fsdecode(name)) for name in names))


def absolute(name: str) -> str:
    """One spelling for a file, whether it is named from the working directory or through a link on the way to that."""
    folder, file = os.path.split(os.path.abspath(name))
    return os.path.join(_beside(folder, os.getcwd()), file)


@functools.lru_cache(maxsize=4096)
def _beside(folder: str, here: str) -> str:
    """Resolve the folder's links that lead towards ``here``. Others stay, since a task may make or move them."""
    head, tail = folder, ""
    while not _holds(head, here):
        if _holds(real := os.path.realpath(head), here):
            return os.path.normpath(os.path.join(real, tail))
        head, last = os.path.split(head)
        tail = os.path.join(last, tail)
    return folder


def _holds(folder: str, path: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def _handles(after: Any) -> list[pickles.Handle]:
    before = list(after) if isinstance(after, Iterable) else [after]
    if wrong := [handle for handle in before if not isinstance(handle, pickles.Handle)]:
        raise InvalidRunArgument(f"after= takes what add() or submit() returned, not {brief(repr(wrong[0]))}.")
    return before


def intern(code: Packed) -> Packed:
    """One copy of a pickled function, for all the tasks that run it."""
    return _first_copy(code) if isinstance(code, bytes) else code


_first_copy: Callable[[bytes], bytes] = functools.lru_cache(maxsize=64)(lambda code: code)


def name_of(function: Any) -> str:
    inner = getattr(function, "func", function)  # of a partial
    return str(getattr(inner, "__qualname__", type(inner).__qualname__)).rpartition("<locals>.")[2]


@functools.lru_cache(maxsize=256)
def _labels(code: Any) -> tuple[str, ...]:
    """What stands in front of each positional argument in a task's name."""
    return (*(f"{name}=" for name in code.co_varnames[: code.co_argcount]), *_NO_LABELS)[:_MOST_SHOWN]


def shown_call(name: str, function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    """A call's name, as in ``member(kappa=0.1)``. An argument that is not short is ``...``."""
    if isinstance(function, functools.partial):
        return shown_call(name, function.func, (*function.args, *args), {**function.keywords, **kwargs})
    labels = _labels(function.__code__) if type(function) is FunctionType else _NO_LABELS
    words = list(map(operator.add, labels, map(_short, args)))
    if kwargs:
        words += [f"{key}={_short(value)}" for key, value in itertools.islice(kwargs.items(), _MOST_SHOWN)]
    if len(args) + len(kwargs) > _MOST_SHOWN:
        words[_MOST_SHOWN:] = ["..."]
    return f"{name}({', '.join(words)})"


def _short(value: Any) -> str:
    kind = type(value)
    if (kind is int and value.bit_length() < 64) or kind is float or value is None or kind is bool:
        return repr(value)
    if kind is str or isinstance(value, os.PathLike):
        text = repr(os.fspath(value)[:SHORT])
    elif kind in (tuple, list) and len(value) <= _MOST_SHOWN and pickles.small(value, SHORT):
        text = "[" + ", ".join(map(_short, value)) + "]"
    else:
        text = str(value) if isinstance(value, numbers.Number) and kind is not int else "..."
    return text if len(text) <= SHORT else "..."


def _call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> TaskRequest:
    if not callable(function):
        raise InvalidRunArgument(
            f"A task is a callable or an expression, not {brief(repr(function))}. "
            "Give fn and its arguments apart, or a command such as exe('prog')['arg']."
        )
    try:
        code, arguments, inputs, reach = pickles.pack_call(function, args, kwargs)
    except Exception as error:
        doing = "cannot be pickled with its arguments"
        if name := pickles.unpicklable_global(function, set()):
            doing = f"uses the global {name}, which cannot be pickled. Assign it in the farm's setup="
        fault = pickles.fault_of(error, doing)
        return TaskRequest(CALL, name_of(function), fault, options)
    return TaskRequest(CALL, name_of(function), (intern(code), arguments), options, inputs, reach=reach)


def _expression(work: Any, options: Options, cpus: int | None, watch: Watch | None) -> TaskRequest:
    """Pack an MPI job as its Runner, or a command as text for a shell. Most workers need none of these imports."""
    from mpirun_kit.expr.build import as_runner
    from mpirun_kit.expr.commands import Runner, private_command
    from mpirun_kit.process import modules
    from mpirun_kit.watch.watcher import patterns

    runner = as_runner(work, "add")
    if watch is not None and options.watch is not None:
        options.watch["files"] = patterns(watch, runner)
    request = functools.partial(TaskRequest, stem=" | ".join(map(_stem, runner.stages)), text=repr(work))
    loaded = modules.loaded(runner, os.environ)
    if any(stage.job for stage in runner.stages):
        if cpus or options.gpus or options.memory:
            raise InvalidValue(
                "An MPI job takes its size from the expression. Use .cpus(), .gpus() and .memory() on its ranks."
            )
        stand_ins = tuple(replace(stage, job=None, argv=("true",), threads=None) for stage in loaded.stages)
        replace(runner, stages=stand_ins).to_shell()  # refuses open files
        return request(LAUNCH, shown(work), runner, options)
    own = [dict(stage.environ).get(THREADS, "") for stage in runner.stages if stage.threads is not None]
    threads = max([*(stage.threads or 1 for stage in runner.stages), *(int(n) for n in own if n.isdigit())])
    stages = tuple(replace(stage, threads=stage.threads or None) for stage in loaded.stages)
    text, variables = private_command(Runner(stages, runner.stdin, runner.stdout))
    payload: CommandPayload = os.fsencode(text)  # a node's locale may not be this one
    if variables:
        payload = os.fsencode(text), {name.encode(): os.fsencode(value) for name, value in variables.items()}
    return request(SHELL, shown(work), payload, options._replace(cpus=cpus or threads))


def _stem(stage: Stage) -> str:
    from mpirun_kit.expr.ranks import distinct

    if stage.job is None:
        return f"exe({stage.argv[0]})"
    return f"mpi({next((word for rank in distinct(stage.job.ranks) for word in rank.argv), '')})"


def make(
    work: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    settings: Mapping[str, Any],
    sizes: Sizes,
    pin: bool = True,
) -> TaskRequest:
    """Check and pack one task. ``sizes`` are those of the nodes, on one of which it must fit."""
    before = _handles(settings["after"]) if "after" in settings else ()
    options = options_from(settings, pin)
    if not hasattr(work, "to_shell"):
        request = _call(work, args, kwargs, options)
    elif args or kwargs:
        given = next(iter(kwargs), "")
        if given in SETTINGS:
            raise InvalidRunArgument(f"add() takes no {given}=. Write farm.options({given}=...).add(...).")
        given = f"{given}=" if given else "arguments"
        raise InvalidRunArgument(f"An expression takes no {given} here. Put its arguments in it: exe('prog')['arg'].")
    else:
        request = _expression(work, options, settings.get("cpus"), settings.get("watch"))
    if request.kind != LAUNCH:
        require_room(request.name, request.options, sizes)
    request.after = before
    return request


def require_room(name: str, options: Options, sizes: Sizes) -> None:
    for cpus, gpus, memory in sizes:
        if cpus >= options.cpus and gpus >= options.gpus and options.memory <= (memory or options.memory):
            return

    def amounts(cpus: int, gpus: int, memory: int | None) -> str:
        text = f"{counted(cpus, 'CPU')} and {counted(gpus, 'GPU')}"
        return f"{text} and {size_text(memory)} of memory" if options.memory and memory else text

    largest = max(sizes, key=lambda node: (node[2] or 0, node[:2]) if options.memory else (0, node[:2]))
    raise MPITooManyRanks(
        f"{name} can never fit: it needs {amounts(options.cpus, options.gpus, options.memory)} on one node, and the "
        f"farm's largest has {amounts(*largest)}. Ask for less, or give the farm more."
    )


def watch_settings(watch: Watch | None) -> dict[str, Any] | None:
    """A watch as agents take it. They run no user code, so a callable probe is pickled for another process."""
    if watch is None:
        return None
    from mpirun_kit.watch.watcher import Watch, lend

    if not isinstance(watch, Watch):
        raise InvalidValue(f"watch= takes a Watch, such as Watch('10m'), not {watch!r}.")
    settings = lend(watch)
    if callable(watch.probe):
        try:
            probe = blobs.as_bytes(pickles.pack_argument(watch.probe))
            code = blobs.as_bytes(pickles.pack_argument((sys.path, probe))).hex()
        except Exception as error:
            raise InvalidValue(f"The watch's probe must be picklable to run on another node: {error}") from None
        if len(code) > 100_000:
            raise InvalidValue("The watch's probe is larger than 50 kB when pickled. Let it read its data from a file.")
        settings |= {"probe": None, "pickled_probe": code}
    return settings


def samplers() -> bytes:
    """The plugins' samplers, for watches on the nodes."""
    from mpirun_kit.cluster.plugin_api.registry import registry

    return blobs.as_bytes(pickles.pack_argument(registry().samplers()))


def is_dry(asked: object) -> bool:
    from mpirun_kit.cluster.schema import SWITCH

    if (wanted := SWITCH.convert(text := os.environ.get("MPIRUN_KIT_DRY_RUN") or "0")) is None:
        raise InvalidValue(f"MPIRUN_KIT_DRY_RUN={text!r} is not understood. Write 1 or 0.")
    return bool(asked or wanted)


def own_key(key: object) -> str | None:
    if callable(key):
        raise InvalidValue("key= names the task, and cannot be a function. For the function's own key=, use a partial.")
    return None if key is None else str(key)
