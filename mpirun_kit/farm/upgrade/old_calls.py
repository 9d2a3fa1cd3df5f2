"""Compares a script's tasks with the records of formats 1 and 2, which knew a task by its position."""

import contextlib
import functools
import itertools
import os
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

from mpirun_kit.farm.functions import pickles
from mpirun_kit.farm.functions.digests import SIZE, Named, bound_values
from mpirun_kit.farm.maps.stored_items import StoredItem
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.records import Items
from mpirun_kit.farm.tasks.requests import Call, TaskRequest, keywords_of
from mpirun_kit.farm.upgrade import old_digests
from mpirun_kit.farm.upgrade.old_digests import Digest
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
