"""Compares a script's calls and maps, as they are added, with the records of earlier formats.

Formats 1 and 2 knew a task by its position. Format 3 counted a module by its whole source and by a digest of the
values that the script had given it. It did not record which, so the likely choices are tried until one matches.
"""

import ast
import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from hashlib import blake2b
from types import ModuleType
from typing import Any

from mpirun_kit.farm.functions import digests, pickles
from mpirun_kit.farm.functions.digests import SIZE, Named, bound_values
from mpirun_kit.farm.functions.module_values import Reached
from mpirun_kit.farm.functions.own_modules import Closure, OwnModule, main_script
from mpirun_kit.farm.maps.map_items import MapCall
from mpirun_kit.farm.maps.stored_items import ItemPool, StoredItem, StoredItems
from mpirun_kit.farm.resume import keys
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.fingerprint import Basis
from mpirun_kit.farm.state.records import Items, Stamp
from mpirun_kit.farm.tasks.requests import Call, TaskRequest, keywords_of
from mpirun_kit.farm.tasks.tasks import Task
from mpirun_kit.farm.upgrade import old_digests
from mpirun_kit.farm.upgrade.old_digests import Digest
from mpirun_kit.farm.upgrade.old_results import NO_BASIS, OldResult
from mpirun_kit.farm.upgrade.step import Upgrade
from mpirun_kit.farm.wire import blobs
from mpirun_kit.farm.wire.blobs import Packed, Parts
from mpirun_kit.farm.wire.messages import CALL

_BY_CONTENT = "v"  # in front of a digest of arguments: large data went into it by its key
_WHY = (
    "its code changed",
    "its arguments changed",
    "the shared data or setup changed",
    "the order of a dict's keys, or some code that it uses, changed",
)

PART = "a setting of the module "
_MOST_TRIES = 3000


class OldItems:
    """The items of one such map. Those that hold are put in ``holding``. Format 1 ignored the order of dicts."""

    def __init__(self, upgrade: Upgrade, key: str, salt: Digest, holding: dict[int, StoredItem]) -> None:
        self._is_plain = any(add.digest != _BY_CONTENT for add in upgrade.maps_called(key))
        self._salt = self._joined(salt)
        self._entries, self._holding = upgrade.items_by_index(key), holding
        self._fetch = functools.partial(records.fetch, upgrade.folder)
        self._last: tuple[Items | None, bytes] = None, b""
        self._indexes = itertools.count()

    def _joined(self, digest: Digest) -> bytes:
        if self._is_plain or not digest.order:
            return digest.value
        return blake2b(b"".join(digest), digest_size=8).digest()

    def compare(self, rows: Sequence[tuple[Any, ...]]) -> None:
        """Take the next items. One digest covered the code and the arguments, so each is the same work or another."""
        for args, index in zip(rows, self._indexes, strict=False):
            if (entry := self._entries.pop(index, None)) is not None:
                record, at = entry.record, entry.position
                digest = self._joined(old_digests.digest(args, self._salt, not (self._is_plain or pickles.small(args))))
                with contextlib.suppress(ValueError):
                    if self._last[0] is not record:
                        self._last = record, blobs.as_bytes(self._fetch(record.digests))
                    if self._last[1][at * SIZE : (at + 1) * SIZE] == digest:
                        self._holding[index] = entry


class OldDigests:
    """Makes the digests that those formats stored."""

    def __init__(self, shared: Any, setup: Any) -> None:
        code = setup and old_digests.function_digest(setup)
        farm = old_digests.digest((shared, code and code.value.hex()))
        self._salt = farm.value.hex()
        self._order = old_digests.joint_order([farm.order, code.order if code else b""])
        self._codes: dict[Packed, Digest] = {}
        self._home = os.getcwd()

    def _moved(self, request: TaskRequest) -> list[str]:
        """The task's directory, if the script has left the one that it made the farm in."""
        cwd = request.options.cwd
        return [] if cwd is None or cwd == self._home else [os.path.relpath(cwd, self._home)]

    def salt_of_map(self, request: TaskRequest, function: Any) -> Digest:
        code = old_digests.function_digest(function)
        salt = old_digests.digest((code.value.hex(), self._salt, *self._moved(request)))
        return Digest(salt.value, old_digests.joint_order([code.order, self._order]))

    def compare(
        self, old: str, request: TaskRequest, call: Call, before: Sequence[Named], is_vouched: bool
    ) -> str | None:
        """Why the record with the digest ``old`` does not hold, if it does not. None if it is another call's."""
        new = self._of_task(request, call, [each.keys()[1] for each in before], is_vouched, _BY_CONTENT in old)
        if old == new or (old.count(":") == 2 and new.startswith(old + ":")):  # format 1 had no fourth part
            return ""
        if not is_vouched and old.split(":")[1:2] != new.split(":")[1:2]:
            return None
        parts = zip(_WHY, old.split(":"), new.split(":"), strict=False)
        return next((why for why, then, now in parts if then != now), _WHY[-1])

    def _of_task(self, request: TaskRequest, call: Call, before: Sequence[str], vouched: bool, was_large: bool) -> str:
        context = sorted(before) + self._moved(request)
        if request.kind != CALL:
            return f":{old_digests.digest((request.text, context)).value.hex()}:"
        carried = bound_values(call.work, lambda owner: getattr(owner, "__dict__", None))
        code = old_digests.digest(carried) if vouched else self._code(request, call.work)
        by_content = isinstance(request.payload[1], Parts) and was_large
        given = (call.args, keywords_of(call), context) if call.kwargs or context else call.args
        arguments = old_digests.digest(given, by_content=by_content)
        text = f"{code.value.hex()}:{_BY_CONTENT if by_content else ''}{arguments.value.hex()}:{self._salt}"
        order = old_digests.joint_order([code.order, arguments.order, self._order])
        return f"{text}:{order.hex()}" if order else text

    def _code(self, request: TaskRequest, function: Any) -> Digest:
        if request.inputs or request.payload[0] not in self._codes:
            if len(self._codes) > 64:
                self._codes.clear()
            self._codes[request.payload[0]] = old_digests.function_digest(function)
        return self._codes[request.payload[0]]


class OldSettings:
    """``bases`` are all that a folder holds."""

    def __init__(self, bases: Mapping[int, Mapping[str, Stamp]]) -> None:
        self._stored = {(name, stamp) for parts in bases.values() for name, stamp in parts.items() if PART in name}

    def accepted(self, closure: Closure, reached: Reached) -> dict[str, set[Stamp]]:
        """The stamps that the parts of that format may have, if nothing has changed."""
        found = {name: {stamp} for name, stamp in closure.sources.items()}
        for module in closure.modules:
            stored = {stamp for name, stamp in self._stored if name == PART + module.name}
            found[PART + module.name] = set()
            for stamp in itertools.islice(_stamps(module, reached), _MOST_TRIES if stored else 0):
                found[PART + module.name] |= {stamp} & stored
                if found[PART + module.name] == stored:
                    break
        return found

    def of_items(self, closure: Closure, reached: Reached) -> Iterator[list[object]]:
        """What the objects in an item of a map may have brought with them."""
        sources = sorted((module.name, module.digest) for module in closure.modules)
        choices = [
            [(PART + each.name, stamp) for stamp in itertools.islice(_stamps(each, reached), 4)]
            for each in closure.modules
        ]
        return ([*sources, *sorted(parts)] for parts in itertools.islice(itertools.product(*choices), 16))


def _stamps(module: OwnModule, reached: Reached) -> Iterator[Stamp]:
    """A value that the call reaches, and that is not the constant of the source, must be among those that counted."""
    scope = vars(sys.modules[module.name]).copy() if module.name in sys.modules else {}
    script = script.text.decode(errors="replace") if (script := main_script()) else ""
    groups: dict[str, dict[str, Any]] = {}
    for name, value in scope.items():
        if isinstance(value, type) and name in script:
            members = {
                f"{name}.{key}": each
                for key, each in vars(value).items()
                if key[0] != "_" and not hasattr(each, "__get__")
            }
            groups[name] = {name: value} | {key: each for key, each in members.items() if digests.digest(each)}
        elif name[:2] != "__" and not (callable(value) or isinstance(value, ModuleType)) and digests.digest(value):
            groups[name] = {name: value}
    used = {path[0] for home, path, *_ in reached.values if home == module.name}
    certain = {
        name
        for name, value in _constants(module).items()
        if name in used & groups.keys() and repr(scope[name]) != repr(value)
    }
    likely = sorted(groups.keys() - certain, key=lambda name: (name not in script, name not in used))
    describer = digests.Describer()
    fewest_first = (
        each for size in range(len(likely) + 1) for each in itertools.combinations(likely[: 100 // max(size, 1)], size)
    )
    for names in itertools.chain(itertools.islice(fewest_first, 2), [used & groups.keys(), likely], fewest_first):
        counted = sorted(item for name in {*certain, *names} for item in groups[name].items())
        yield ((digests.digest(counted, describer) or b"").hex(),)


@functools.cache
def _constants(module: OwnModule) -> dict[str, Any]:
    """Those with a public name. The others may be caches, which did not count."""
    found = {}
    for step in module.tree.body:
        if isinstance(step, ast.Assign) and (name := getattr(step.targets[0], "id", "_"))[0] != "_":
            with contextlib.suppress(ValueError, TypeError):
                found[name] = ast.literal_eval(step.value)
    return found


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
