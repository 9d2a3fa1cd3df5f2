"""Works out what each of a script's tasks is: its key, its fingerprint so far, and what its worker must be given."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from mpirun_kit.farm.engine.event_thread import Engine
from mpirun_kit.farm.functions.digests import Named
from mpirun_kit.farm.functions.module_values import Reached
from mpirun_kit.farm.functions.own_modules import Closure, ModuleIndex
from mpirun_kit.farm.functions.reach import Reach
from mpirun_kit.farm.maps.item_facts import ItemDescriber
from mpirun_kit.farm.maps.map_items import MapCall
from mpirun_kit.farm.maps.stored_items import ItemPool, StoredItems, number_of
from mpirun_kit.farm.resume import keys
from mpirun_kit.farm.resume.keys import CallFingerprints, Keys
from mpirun_kit.farm.state.fingerprint import INCOMPARABLE
from mpirun_kit.farm.state.past import pool_of
from mpirun_kit.farm.state.records import Add
from mpirun_kit.farm.tasks.requests import Call, TaskRequest
from mpirun_kit.farm.tasks.tasks import Task
from mpirun_kit.farm.wire.messages import CALL, Fault
from mpirun_kit.process.variables import Changes
from mpirun_kit.units import printable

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
