"""Gives each of the caller's tasks the key and the digest by which a later run knows it."""

import collections
import inspect
import os
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from mpirun_kit.errors import InvalidValue
from mpirun_kit.farm.requests import TaskRequest
from mpirun_kit.farm.resume import digests
from mpirun_kit.farm.resume.digests import Digest
from mpirun_kit.farm.resume.earlier_runs import BY_CONTENT, INCOMPARABLE
from mpirun_kit.farm.wire.blobs import Packed, Parts
from mpirun_kit.farm.wire.messages import CALL, Fault
from mpirun_kit.units import printable

_MAX_KEY = 200


class Call(NamedTuple):
    work: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Keys:
    """A task is known by its own key, or else by its name and which call of that name it is."""

    def __init__(self) -> None:
        self._calls: collections.Counter[str] = collections.Counter()
        self._taken: set[str] = set()

    def next(self, name: str, own: str | None = None) -> str:
        if own is not None:
            if own in self._taken or not own:
                raise InvalidValue(f"key={own!r} is empty or already taken by another task. Give each task its own.")
            self._taken.add(own)
            return printable(own).replace("#", "##")  # so that it cannot pass for a call number
        name = printable(name)
        if len(name) > _MAX_KEY:
            name = name[:160] + blake2b(name.encode(), digest_size=16).hexdigest()
        self._calls[name] += 1
        return f"{name}#{self._calls[name]}"


class ItemDigests:
    """Eight bytes for each item of a map. A ``plain`` map, which release 0.1.0 began, ignores the order of dicts."""

    def __init__(self, salt: Digest, plain: bool) -> None:
        self._plain = plain
        self._salt = self._joined(salt)

    def _joined(self, digest: Digest) -> bytes:
        return digest.value if self._plain or not digest.order else blake2b(b"".join(digest), digest_size=8).digest()

    def of(self, args: tuple[Any, ...]) -> bytes:
        return self._joined(digests.digest(args, self._salt, by_content=not self._plain))

    def of_atoms(self, rows: list[tuple[Any, ...]]) -> list[bytes]:
        return digests.atoms_digests(rows, self._salt)


class Digests:
    """``stored_digest`` gives what an earlier run recorded for a key, so that the two can be compared."""

    def __init__(self, shared: Any, setup: Any, stored_digest: Callable[[str], str | None]) -> None:
        code = setup and digests.function_digest(setup)
        farm = digests.digest((shared, code and code.value.hex()))
        self._salt = farm.value.hex()
        self._order = digests.joint_order([farm.order, code.order if code else b""])
        self._stored_digest = stored_digest
        self._codes: dict[Packed, Digest] = {}
        self._home = os.getcwd()

    def _moved(self, request: TaskRequest) -> list[str]:
        """The task's directory, if the script has left the one that it made the farm in."""
        cwd = request.options.cwd
        return [] if cwd is None or cwd == self._home else [os.path.relpath(cwd, self._home)]

    def of_map(self, request: TaskRequest, function: Any, plain: bool) -> ItemDigests:
        code = digests.function_digest(function)
        salt = digests.digest((code.value.hex(), self._salt, *self._moved(request)))
        return ItemDigests(Digest(salt.value, digests.joint_order([code.order, self._order])), plain)

    def of_task(self, key: str, request: TaskRequest, call: Call, before: Sequence[str], vouched: bool) -> str:
        """Code, arguments, shared data and the order of dicts, each apart so that a rerun can say which changed."""
        if isinstance(request.payload, Fault):
            return ""
        context = sorted(before) + self._moved(request)
        if request.kind != CALL:
            return f":{digests.digest((request.text, context)).value.hex()}:"
        code = self._code(request, call.work, vouched)
        by_content = isinstance(request.payload[1], Parts) and BY_CONTENT in (self._stored_digest(key) or BY_CONTENT)
        given = (call.args, _keywords(call), context) if call.kwargs or context else call.args
        arguments = digests.digest(given, by_content=by_content)
        text = f"{code.value.hex()}:{BY_CONTENT if by_content else ''}{arguments.value.hex()}:{self._salt}"
        if not (order := digests.joint_order([code.order, arguments.order, self._order])):
            return text
        return f"{text}:{INCOMPARABLE if order == digests.UNKNOWN else order.hex()}"

    def _code(self, request: TaskRequest, function: Any, vouched: bool) -> Digest:
        if vouched:
            return digests.digest(digests.bound_values(function))
        if (code := self._codes.get(request.payload[0])) is None or request.inputs:
            if len(self._codes) > 64:
                self._codes.clear()
            code = self._codes[request.payload[0]] = digests.function_digest(function)
        return code


def _keywords(call: Call) -> dict[str, Any]:
    """The keywords, in an order of their own unless the function could tell theirs."""
    blind = inspect.isfunction(call.work) and not call.work.__code__.co_flags & inspect.CO_VARKEYWORDS
    return dict(sorted(call.kwargs.items())) if blind else call.kwargs
