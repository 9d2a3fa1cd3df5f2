"""Turns what a script asks of its farm into tasks and maps with their fingerprints, on the thread that asks."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from mpirun_kit.errors import FarmError, InvalidRunArgument, InvalidValue
from mpirun_kit.expr.arguments import shown
from mpirun_kit.farm.client.futures import FutureContext, TaskFuture, logger_levels
from mpirun_kit.farm.engine.event_thread import Engine
from mpirun_kit.farm.engine.farm_nodes import FarmNodes
from mpirun_kit.farm.files.waits import Awaited
from mpirun_kit.farm.functions import pickles, script_modules
from mpirun_kit.farm.functions.digests import Named
from mpirun_kit.farm.functions.module_values import Reached
from mpirun_kit.farm.functions.own_modules import Closure, ModuleIndex
from mpirun_kit.farm.functions.reach import ANY_MODULE, Reach
from mpirun_kit.farm.maps import map_items, map_results
from mpirun_kit.farm.maps.map_items import MapCall
from mpirun_kit.farm.maps.stored_items import ItemDescriber, ItemFacts, ItemPool, StoredItems, number_of
from mpirun_kit.farm.resume import keys
from mpirun_kit.farm.resume.keys import CallFingerprints, Keys
from mpirun_kit.farm.state.fingerprint import INCOMPARABLE
from mpirun_kit.farm.state.past import pool_of
from mpirun_kit.farm.state.records import Add
from mpirun_kit.farm.tasks import requests
from mpirun_kit.farm.tasks.requests import Call, TaskRequest
from mpirun_kit.farm.tasks.tasks import Task, TaskSpec, spec_of
from mpirun_kit.farm.wire import blobs
from mpirun_kit.farm.wire.blobs import Packed
from mpirun_kit.farm.wire.messages import ACTOR, CALL, CHUNK, LAUNCH, WAIT, WARNING_FILTERS, Fault, ModuleValues
from mpirun_kit.process import tree
from mpirun_kit.process.variables import Changes, changes_between
from mpirun_kit.units import brief, printable, whole

if TYPE_CHECKING:
    from mpirun_kit.farm.upgrade.old_script import OldScript


class ScriptCode:
    """The script's own modules, and their values. ``common`` is what ``setup`` and ``shared`` reach."""

    def __init__(self, common: Reach) -> None:
        self.with_common = functools.cache(common.union)
        self.lock = threading.RLock()  # held while a task is added
        self.index = ModuleIndex()
        self._packed: dict[Any, Any] = {}
        self._found: dict[Reach, tuple[Closure, Reached, Reach]] = {}  # with what the closure starts from

    def reached_by(self, start: Reach) -> tuple[Closure, Reached]:
        """Find the code and the values. They are the same objects for as long as nothing changes."""
        found = self._found.get(start)
        is_current = found is not None and found[1].is_current()
        self.index.refresh(is_thorough=not is_current)
        if found is None or not is_current or self.index.closure(found[2]) is not found[0]:
            found = self._found[start] = self._search(start)
        return found[:2]

    def _search(self, start: Reach) -> tuple[Closure, Reached, Reach]:
        """Widen the search while values lead to modules that no code imports, as a handler in a registry does."""
        wider = start
        while True:
            closure = self.index.closure(wider)
            reached = Reached(start, closure.modules, self._packed)
            if self.index.read_again(reached.replaced):
                self.index.refresh(is_thorough=True)
            elif (
                more := reached.modules & {each.name for each in self.index.own if each not in closure.modules} - wider
            ):
                wider |= more
            else:
                return closure, reached, wider

    def send_sources(self, engine: Engine) -> None:
        if self.index.unsent:
            engine.post(engine.coordinator.agents.add_modules, self.index.take_unsent())


class Identifier:
    """Gives tasks their keys. ``context`` is the shared data and the setup, or None without a state folder."""

    def __init__(self, engine: Engine, code: ScriptCode, context: tuple[Any, Any] | None, keep_done: bool) -> None:
        self._engine = engine
        self._code = code
        self._keep_done = keep_done
        self._keys = Keys()
        self._pools: dict[str, ItemPool] = {}
        self._calls = None if context is None else CallFingerprints(*context, engine.surroundings)
        self._old: OldScript | None = None
        if context is not None and engine.upgrade is not None:
            from mpirun_kit.farm.upgrade.old_script import OldScript

            self._old = OldScript(engine.upgrade, *context)
        self.upgrades = self._old is not None

    def position(self, name: str, own_key: str | None = None) -> str:
        """Which call of that name it is, as in ``member#3``, unless it has a key of its own."""
        return self._keys.numbered(name) if own_key is None else self._keys.own(own_key)

    def identify(
        self, task: Task, request: TaskRequest, call: Call, before: Sequence[Named], has_own_key: bool
    ) -> None:
        """Give the task its record, its basis, and its key in place of its position."""
        if self._calls is None:
            return
        position, kind = task.key, printable(request.stem or request.name)
        record = self._name(task, kind, self._calls.arguments(request, call), has_own_key)
        if before:
            task.digest += f":{keys.of_tasks_before([each.keys()[0] for each in before])}"
        if isinstance(request.payload, Fault):
            return
        if request.kind == CALL:
            task.basis = self._calls.basis(request, call.work, has_own_key)
        else:
            record.is_command = True
        if self._old is not None:
            self._old.identify(task, position, request, call, before)

    def _name(self, task: Task, kind: str, arguments: str, has_own_key: bool = False) -> Add:
        number = 0 if has_own_key else int(task.key.rpartition("#")[2])
        if has_own_key or arguments == INCOMPARABLE:
            task.digest = arguments
        else:
            task.key = self._keys.numbered(f"{kind}:{arguments}")
        task.record = Add(0, task.key, printable(task.name), kind=kind, number=number, has_own_key=has_own_key)
        return task.record

    def for_series(self, request: TaskRequest, function: Any) -> Callable[[Task, tuple[Any, ...]], None] | None:
        """Return what identifies more calls like this one, given their small arguments."""
        if self._calls is None:
            return None
        kind, basis = printable(request.name), self._calls.basis(request, function, is_vouched=False)
        given = self._calls.given_to_all(request, function)

        def identify(task: Task, args: tuple[Any, ...]) -> None:
            self._name(task, kind, keys.of_atoms(given, args))
            task.basis = basis

        return identify

    def identify_map(
        self, mapping: MapCall, request: TaskRequest, function: Any
    ) -> tuple[StoredItems | None, ItemDescriber | None]:
        """Return what earlier runs have of its items, and what describes those."""
        if self._calls is None or isinstance(request.payload, Fault):
            return None, None
        past, record = self._engine.past, mapping.record
        data = self._calls.arguments(request, Call(function, (), {}))
        record.name = mapping.name
        record.kind = printable(f"map({request.name})")
        record.key = self._keys.numbered(f"{record.kind}:{os.urandom(8).hex() if data == INCOMPARABLE else data}")
        mapping.basis = self._calls.basis(request, function, is_vouched=False)
        if (key := pool_of(record.key)) not in self._pools:
            self._pools[key] = ItemPool(past, key, self._engine.fetch)
        judge = functools.partial(self._engine.judge_items, mapping.spec)
        stored = StoredItems(past, self._pools[key], mapping.basis, number_of(record), self._keep_done, judge)
        listener = self._old.identify_map(mapping, request, function, stored) if self._old else None
        digest = functools.partial(self._item_digest, request.options.variables)
        describer = ItemDescriber(request.name, function, digest, stored.has_any)
        describer.listener = listener or describer.listener
        return stored, describer

    def _item_digest(self, changes: Changes, args: tuple[Any, ...], reach: Reach) -> bytes:
        """Digest an item, with those of the user's modules that it reaches. Its function may not reach them."""
        assert self._calls is not None
        with self._code.lock:
            closure, found = self._code.reached_by(reach)
            variables = self._calls.of_variables(closure, changes)
            if self._old and (key := self._old.item_digest(args, closure, found, variables, self._pools.values())):
                return key
            return keys.item_digest(args, [*sorted((found.of_code | found.of_values).items()), *variables])


class EnvironChanges:
    """Finds what the script has changed in ``os.environ`` since its farm opened. ``opening`` is what agents get."""

    def __init__(self, opening: Mapping[str, str]) -> None:
        self._opening = opening
        self._live = tree.raw_environ()
        self._latest: tuple[dict[bytes, bytes], Changes] = {}, ()

    def now(self) -> Changes:
        seen, changes = self._latest
        if self._live != seen:
            seen = self._live.copy()
            present = {os.fsdecode(name): os.fsdecode(value) for name, value in seen.items()}
            changes = changes_between(self._opening, present)
            self._latest = seen, changes
        return changes


class WarningFilters:
    """The script's, from the time that one of them makes a warning an error. Until then they change no result."""

    def __init__(self) -> None:
        self._seen: list[Any] = []
        self._values: ModuleValues = ()

    def now(self) -> ModuleValues:
        if warnings.filters != self._seen:
            self._seen = list(warnings.filters)
            if self._values or any(action == "error" for action, *_ in self._seen):
                data = pickles.pack_argument(
                    [each for each in self._seen if each[0] == "error" or each[2].__module__ == "builtins"]
                )
                self._values = ((*WARNING_FILTERS, blobs.as_bytes(data), data),)
        return self._values


T = TypeVar("T")
Settings = Mapping[str, Any]
_NOT_FOR_MAPS = ("after", "always", "inputs", "key", "outputs")


class ShutDown(FarmError, RuntimeError):
    """Work has come after ``shutdown``, for which executors raise RuntimeError."""


class _Series(NamedTuple):
    """What calls of one function with small arguments have in common, which is worked out once for them all."""

    function: Any
    pickled: object
    request: TaskRequest
    spec: TaskSpec
    filters: ModuleValues
    identify: Callable[[Task, tuple[Any, ...]], None] | None


class Submitter:
    """Makes tasks and maps of a script's calls, and posts them to the engine."""

    def __init__(
        self,
        home: FutureContext,
        resources: FarmNodes,
        code: ScriptCode,
        identifier: Identifier,
        log_levels: dict[str, int],
    ) -> None:
        self._home, self._engine, self._resources, self._sizes = home, home.engine, resources, resources.sizes
        self._code = code
        self._identifier = identifier
        self._log_levels: dict[str, int] | None = log_levels  # the workers', until the first task has filled them in
        self._changes = EnvironChanges(resources.environ)
        self._filters = WarningFilters()
        self._producers: dict[str, str] = {}  # the name of the task that makes each file
        self._sources: list[map_results.MapInput] = []
        self._series: _Series | None = None
        self._closed = False
        self.lock = code.lock

    def require_open(self) -> None:
        if self._log_levels is not None:
            self._log_levels.update(logger_levels())
            self._log_levels = None
        self._home.notifier.flush_mail()  # so that a task's messages come after the script's
        if (error := self._engine.error) is not None:
            raise pickles.opened(error)
        if self._closed:
            raise ShutDown(
                "The farm has been shut down. Add tasks, and read a map with buffersize=, inside its with block."
            )

    def add(self, work: Any, args: tuple[Any, ...], keywords: dict[str, Any], settings: Settings) -> TaskFuture:
        settings, kwargs = requests.split_keywords(keywords, settings)
        return self._enter(requests.make(work, args, kwargs, settings, self._sizes), Call(work, args, kwargs), settings)

    def submit(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], settings: Settings) -> TaskFuture:
        is_plain = not (kwargs or settings) and pickles.small(args)
        with self.lock:
            if is_plain and (series := self._series) and series.function is function and self._continues(series):
                return self._enter_next(series, args)
        request = self._call(function, args, kwargs, settings)
        return self._enter(request, Call(function, args, kwargs), settings, starts_series=is_plain)

    def _continues(self, series: _Series) -> bool:
        """Whether the function and all around it are as they were for the series' first call."""
        request, options = series.request, series.request.options
        assert request.reached is not None
        return (
            pickles.fixed_pickle(series.function) is series.pickled
            and os.getcwd() == options.cwd
            and self._changes.now() == options.variables
            and self._filters.now() is series.filters
            and self._code.reached_by(self._code.with_common(request.reach))[1] is request.reached[1]
            and self._code.index.reloads == options.reloads
            and not self._code.index.unsent
        )

    def _enter_next(self, series: _Series, args: tuple[Any, ...]) -> TaskFuture:
        self.require_open()
        request, future = series.request, TaskFuture(self._home)
        future.position = self._identifier.position(request.name)
        payload = request.payload[0], pickles.pack_atoms(args)
        name = requests.shown_call(request.name, series.function, args, {})
        future.task = task = Task(series.spec, payload, future.position, name, sink=future)
        if series.identify is not None:
            series.identify(task, args)
        self._engine.post(self._engine.coordinator.add, task)
        return future

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], settings: Settings) -> TaskRequest:
        if hasattr(function, "to_shell"):
            raise InvalidRunArgument(f"submit() and map() take functions. Give {brief(shown(function))} to add().")
        return requests.make(function, args, kwargs, settings, self._sizes, pin="cpus" in settings)

    def as_now(self, request: TaskRequest) -> TaskRequest:
        """Give it the script's variables as they now are, and the values that a call reaches in its modules."""
        values: ModuleValues = ()
        variables, reloads = self._changes.now(), 0
        if request.kind == CALL or request.kind == ACTOR:
            with self.lock:
                request.reached = self._code.reached_by(self._code.with_common(request.reach))
                self._code.send_sources(self._engine)
            values, reloads = request.reached[1].values + self._filters.now(), self._code.index.reloads
        if variables or values or reloads:
            request.options = request.options._replace(variables=variables, module_settings=values, reloads=reloads)
        return request

    def _packed_item(self, args: tuple[Any, ...]) -> tuple[Packed, Reach]:
        """Pickle an item, with the values of the modules that it reaches, since its function may not reach them."""
        packed, reach = pickles.with_reach(args)
        with self.lock:
            values = self._code.reached_by(reach)[1].values
            self._code.send_sources(self._engine)
        return pickles.pack_argument(script_modules.WithValues(values, args)) if values else packed, reach

    def _own_future(self, handle: object, user: str) -> TaskFuture:
        if not isinstance(handle, TaskFuture) or handle.home is not self._home:
            raise InvalidRunArgument(f"{user} depends on a task of another farm. Give it that task's result.")
        return handle

    def _enter(self, request: TaskRequest, call: Call, settings: Settings, starts_series: bool = False) -> TaskFuture:
        before = [self._own_future(handle, request.name) for handle in (*request.inputs, *request.after)]
        options = self.as_now(request).options
        own_key, watch = requests.own_key(settings.get("key")), settings.get("watch")
        if request.kind == LAUNCH:
            from mpirun_kit.farm.engine.mpi_tasks import shape_of

            spec = TaskSpec(LAUNCH, options, shape_of(request.payload, options, self._resources), watch=watch)
        else:
            spec = spec_of(request.kind, request.payload, options, watch)
        name = own_key or (requests.shown_call(request.name, *call) if request.kind == CALL else brief(request.name))
        future = TaskFuture(self._home)
        with self.lock:
            self.require_open()
            outputs = self._unclaimed(request) if options.outputs else ()
            future.position = self._identifier.position(request.stem or request.name, own_key)
            future.task = task = Task(spec, request.payload, future.position, name, sink=future)
            self._identifier.identify(task, request, call, before, own_key is not None)
            if (
                starts_series
                and ANY_MODULE not in request.reach
                and not (before or type(request.payload) is Fault or self._identifier.upgrades)
            ):
                pickled, identify = pickles.fixed_pickle(call.work), self._identifier.for_series(request, call.work)
                self._series = pickled and _Series(call.work, pickled, request, spec, self._filters.now(), identify)
            if outputs:
                self._producers.update(dict.fromkeys(outputs, name))
            if request.inputs:
                task.linked().inputs = [each.task for each in before[: len(request.inputs)]]
            self._engine.post(self._engine.coordinator.add, task, [each.task for each in before] if before else ())
            if options.inputs:
                self._home.may_hold.set()
        return future

    def _unclaimed(self, request: TaskRequest) -> list[str]:
        """Its outputs, with the links to their folders resolved."""
        split = map(os.path.split, request.options.outputs)
        outputs = [os.path.join(os.path.realpath(folder), name) for folder, name in split]
        if path := next((path for path in outputs if path in self._producers), None):
            raise InvalidValue(
                f"{request.name} cannot make {path}, since {self._producers[path]} does. Give each file one maker."
            )
        return outputs

    def wait_for(self, path: str | os.PathLike[str], timeout: float | str | None, until: object) -> TaskFuture:
        if not isinstance(path, (str, os.PathLike)):
            raise InvalidValue(f"wait_for() takes the name of one file, not {brief(repr(path))}.")
        [absolute] = requests.paths(path, "wait_for()")
        awaited = Awaited(absolute, os.path.realpath(absolute), given=os.fsdecode(path))
        if until is not None and not isinstance(until, TaskFuture):
            raise InvalidRunArgument(f"until= takes what add() or submit() returned, not {brief(repr(until))}.")
        producer = None if until is None else self._own_future(until, "wait_for()").task
        kind = TaskSpec(WAIT, requests.options_from({"timeout": timeout}))
        future, is_dry = TaskFuture(self._home), self._home.is_dry
        with self.lock:
            self.require_open()
            key = future.position = self._identifier.position(f"wait_for({os.fsdecode(path)})")
            future.task = Task(
                kind, None if is_dry else awaited, key, key, sink=future, record=Add(0, key, kind="wait_for")
            )
            after = [producer] if is_dry and producer else []  # it then waits for no file
            self._engine.post(self._engine.coordinator.add, future.task, after, None if is_dry else producer)
        return future

    def map(
        self,
        function: Callable[..., T],
        iterables: tuple[Iterable[Any], ...],
        timeout: float | None,
        buffersize: int | None,
        settings: Settings,
    ) -> Iterator[T]:
        ahead = None if buffersize is None else whole(buffersize, "buffersize")
        if unusable := next((name for name in _NOT_FOR_MAPS if settings.get(name)), None):
            raise InvalidRunArgument(f"map() takes no {unusable}=, which is for one task. Use add() for each item.")
        request = self.as_now(self._call(function, (), {}, settings))
        engine = self._engine
        inbox = map_results.Inbox()
        if request.inputs:
            raise InvalidRunArgument("map() cannot wait for other tasks. Use add(), or give it their results.")
        code = request.payload if isinstance(request.payload, Fault) else request.payload[0]

        def submit(items: list[Any], first: int, largest: int, known: ItemFacts) -> None:
            with self.lock:
                self.require_open()
                earlier = stored.find(first, known.digests) if stored else None
                run = map_items.ItemRun(first, items, largest)
                engine.post(engine.coordinator.maps.extend, mapping, run, known, earlier)

        with self.lock:
            self.require_open()
            name = self._identifier.position(f"map({request.name})")
            spec = spec_of(CHUNK, request.payload, request.options, settings.get("watch"))
            mapping = map_items.MapCall(spec, name, code, inbox)
            stored, describer = self._identifier.identify_map(mapping, request, function)
            source = map_results.MapInput(
                iterables,
                self._packed_item,
                describer,
                inbox,
                submit,
                partial(engine.post, engine.coordinator.maps.close, mapping),
            )
            engine.post(engine.coordinator.open_map, mapping)
        results = map_results.MapResults(
            name,
            source,
            inbox,
            partial(engine.post, engine.coordinator.cancel_maps, [mapping]),
            ahead,
            timeout,
            self._resources.slots,
        )
        source.feed(ahead or float("inf"))
        if not source.exhausted:
            self._sources.append(source)
        return results

    def close(self, finish_maps: bool, only_sized: bool = False) -> None:
        with contextlib.suppress(FarmError):
            if finish_maps and not self._closed:
                for source in self._sources:
                    source.finish(self._resources.slots, only_sized)
        with self.lock:
            self._closed = True


class View:
    """Adds work to a farm, with the settings from ``options``. A ``Farm`` is itself the view that has none."""

    def __init__(self, submitter: Submitter, settings: Settings) -> None:
        self._submitter, self._settings = submitter, settings

    def options(self, **settings: Any) -> View:
        """A view of the farm whose ``add``, ``submit`` and ``map`` use these settings too.

        It takes those of ``add``, and ``memory=`` to reserve, ``priority=`` (a higher one starts first), and the files
        that a task reads and makes, ``inputs=`` and ``outputs=``.
        """
        return View(self._submitter, {**self._settings, **requests.checked_settings(settings)})

    def add(self, work: Any, /, *args: Any, **options: Any) -> Future[Any]:
        """Run a function with its arguments, a command, or an MPI job.

        It starts once the tasks in ``after=``, and any among its arguments, have succeeded or, with ``always=True``,
        have ended. ``cpus=``, ``gpus=``, ``timeout=``, ``retries=`` and ``watch=`` say how it runs. ``key=`` names it,
        and vouches for a stored result although the function's code has changed. These go before the view's settings.
        Other keywords go to the function.
        """
        return self._submitter.add(work, args, options, self._settings)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Run ``fn(*args, **kwargs)``, by default on one CPU. All keywords go to ``fn``."""
        return self._submitter.submit(fn, args, kwargs, self._settings)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Like the built-in ``map``, in order. The work starts now, and finishes even if the results are never read.

        Items are batched automatically, so ``chunksize`` has no effect. ``buffersize`` bounds how far the input is
        read ahead of the results. The iterator's ``cancel()`` starts no more items. Settings hold for each item.
        """
        whole(chunksize, "chunksize")
        return self._submitter.map(fn, iterables, timeout, buffersize, self._settings)
