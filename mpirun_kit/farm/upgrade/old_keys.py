"""Compares a script's tasks with the records of formats 1 and 2, which knew a task by its position."""

import os
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any

from mpirun_kit.farm.functions import pickles
from mpirun_kit.farm.functions.digests import SIZE, Named, bound_values
from mpirun_kit.farm.state.past import Past
from mpirun_kit.farm.state.records import Data, Items
from mpirun_kit.farm.tasks.requests import Call, TaskRequest, keywords_of
from mpirun_kit.farm.upgrade import old_digests
from mpirun_kit.farm.upgrade.old_digests import Digest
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


def old_items_by_index(past: Past, key: str) -> dict[int, tuple[Items, int]]:
    """The record of each finished item, and its position there."""
    found = {}
    for _, record in past.old_items.get(key, ()):
        found.update({index: (record, at) for at, index in enumerate(record.indexes) if record.sizes[at]})
    for index in past.old_forgotten.get(key, ()):
        found.pop(index, None)
    return found


class OldItems:
    """The items of one such map. One that format 1 began ignores the order of dicts."""

    def __init__(self, past: Past, key: str, salt: Digest, fetch: Callable[[Data], Packed]) -> None:
        self._is_plain = any(add.digest != _BY_CONTENT for add, _ in past.old_items[key])
        self._salt = self._joined(salt)
        self._entries = old_items_by_index(past, key)
        self._fetch = fetch
        self._last: tuple[Items | None, bytes] = None, b""

    def _joined(self, digest: Digest) -> bytes:
        if self._is_plain or not digest.order:
            return digest.value
        return blake2b(b"".join(digest), digest_size=8).digest()

    def digest(self, args: tuple[Any, ...]) -> bytes:
        by_content = not self._is_plain and not pickles.small(args)
        return self._joined(old_digests.digest(args, self._salt, by_content))

    def take(self, index: int, digest: bytes) -> tuple[Items, int] | None:
        """Its one digest covers the code and the arguments together, so it is the same work or another item."""
        if (entry := self._entries.pop(index, None)) is None:
            return None
        record, at = entry
        if self._last[0] is not record:
            try:
                self._last = record, blobs.as_bytes(self._fetch(record.digests))
            except ValueError:
                return None
        return entry if self._last[1][at * SIZE : (at + 1) * SIZE] == digest else None


class OldDigests:
    """Makes the digests that those formats stored."""

    def __init__(self, shared: Any, setup: Any, past: Past) -> None:
        code = setup and old_digests.function_digest(setup)
        farm = old_digests.digest((shared, code and code.value.hex()))
        self._salt = farm.value.hex()
        self._order = old_digests.joint_order([farm.order, code.order if code else b""])
        self._past = past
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
        self, key: str, request: TaskRequest, call: Call, before: Sequence[Named], is_vouched: bool
    ) -> tuple[str, str] | None:
        """The key of the record that may be this task's, and why it does not hold, if it does not."""
        stored = self._past.finished.get(key)
        if stored is None or not stored.is_legacy:
            return None
        old = stored.add.digest
        new = self._of_task(request, call, [each.keys()[1] for each in before], is_vouched, _BY_CONTENT in old)
        if old == new or (old.count(":") == 2 and new.startswith(old + ":")):  # format 1 had no fourth part
            return key, ""
        if not is_vouched and old.split(":")[1:2] != new.split(":")[1:2]:
            return None  # another call has its position
        parts = zip(_WHY, old.split(":"), new.split(":"), strict=False)
        return key, next((why for why, then, now in parts if then != now), _WHY[-1])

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
