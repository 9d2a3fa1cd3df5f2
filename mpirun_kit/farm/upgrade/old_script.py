"""Compares a script's calls and maps, as they are added, with the records of earlier formats."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from mpirun_kit.farm.functions.digests import Named
from mpirun_kit.farm.functions.module_values import Reached
from mpirun_kit.farm.functions.own_modules import Closure
from mpirun_kit.farm.maps.map_items import MapCall
from mpirun_kit.farm.maps.stored_items import ItemPool, StoredItems
from mpirun_kit.farm.resume import keys
from mpirun_kit.farm.state.fingerprint import Basis
from mpirun_kit.farm.state.records import Stamp
from mpirun_kit.farm.tasks.requests import Call, TaskRequest
from mpirun_kit.farm.tasks.tasks import Task
from mpirun_kit.farm.upgrade.old_calls import OldDigests, OldItems
from mpirun_kit.farm.upgrade.old_results import NO_BASIS, OldResult
from mpirun_kit.farm.upgrade.old_settings import OldSettings
from mpirun_kit.farm.upgrade.step import Upgrade


class OldScript:
    """Compares each task on the thread that adds it, once it has its key and its fingerprint."""

    def __init__(self, upgrade: Upgrade, shared: Any, setup: Any) -> None:
        self._upgrade, self._past = upgrade, upgrade.past
        self._digests = OldDigests(shared, setup)
        self._settings = OldSettings(self._past.bases)
        self._accepted: dict[Basis, dict[str, set[Stamp]]] = {}

    def _difference(self, number: int, request: TaskRequest, basis: Basis, is_vouched: bool) -> str:
        """The first part that only format 3 has, and that has changed."""
        assert request.reached is not None
        old, sources = self._past.bases.get(number, {}), request.reached[0].sources
        if basis not in self._accepted:
            self._accepted[basis] = self._settings.accepted(*request.reached)
        for name, accepted in self._accepted[basis].items():
            is_own = name in old and name not in basis.parts and not (is_vouched and name in sources)
            if is_own and old[name] not in accepted:
                return f"{name} changed"
        return ""

    def identify(self, task: Task, position: str, request: TaskRequest, call: Call, before: Sequence[Named]) -> None:
        """Compare a task with its old result. One that was known by its position is put under the task's key."""
        assert task.record is not None
        finished, is_vouched = self._past.finished, task.record.has_own_key
        if task.basis is not None and isinstance(stored := finished.get(task.key), OldResult):
            stored.differs = self._difference(stored.basis, request, task.basis, is_vouched)
        if isinstance(stored := finished.get(position), OldResult) and stored.basis == NO_BASIS:
            why = self._digests.compare(stored.add.digest, request, call, before, is_vouched)
            if why is not None:
                task.record.was, stored.differs = position, why
                finished.setdefault(task.key, finished.pop(position))
            elif task.key == position:  # as it is if its arguments cannot be compared
                stored.differs = "its arguments changed"

    def identify_map(
        self, mapping: MapCall, request: TaskRequest, function: Any, stored: StoredItems
    ) -> Callable[[Sequence[tuple[Any, ...]]], None] | None:
        """Return what is to hear its items, if format 1 or 2 has some."""
        assert mapping.basis is not None
        for number in list(self._past.bases):
            if why := self._difference(number, request, mapping.basis, is_vouched=False):
                stored.differences[number] = why
        if not self._upgrade.maps_called(mapping.name):
            return None
        mapping.record.was, stored.has_any = mapping.name, True
        salt = self._digests.salt_of_map(request, function)
        return OldItems(self._upgrade, mapping.name, salt, stored.by_index).compare

    def item_digest(
        self,
        args: tuple[Any, ...],
        closure: Closure,
        reached: Reached,
        variables: list[object],
        pools: Collection[ItemPool],
    ) -> bytes | None:
        """The digest by which format 3 knew an item that holds objects of the user's modules, if it has that item."""
        choices = self._settings.of_items(closure, reached) if closure.modules else ()
        digests = (keys.item_digest(args, modules + variables) for modules in choices)
        return next((key for key in digests if any(pool.first(key) for pool in pools)), None)
