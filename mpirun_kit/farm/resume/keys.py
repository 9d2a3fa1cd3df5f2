"""Gives each of a script's tasks the key by which a later run knows it, and the start of its fingerprint."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from mpirun_kit.errors import InvalidValue
from mpirun_kit.farm.functions import digests, pickles
from mpirun_kit.farm.functions.own_modules import Closure, main_script
from mpirun_kit.farm.resume.surroundings import Surroundings
from mpirun_kit.farm.state.fingerprint import CODE, INCOMPARABLE, SHARED, VOUCHED, Basis
from mpirun_kit.farm.tasks.requests import Call, TaskRequest, keywords_of
from mpirun_kit.farm.wire.blobs import text_digest
from mpirun_kit.farm.wire.messages import CALL, Fault
from mpirun_kit.process.variables import Changes
from mpirun_kit.units import printable

_MAX_KEY = 200
_MOST_REMEMBERED = 64


class Keys:
    """Numbers the tasks that would have the same key, and refuses a ``key=`` that is taken."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._taken: set[str] = set()

    def own(self, key: str) -> str:
        if key in self._taken or not key:
            raise InvalidValue(f"key={key!r} is empty or already taken by another task. Give each task its own.")
        self._taken.add(key)
        return printable(key).replace("#", "##")  # so that it cannot pass for a number

    def numbered(self, name: str) -> str:
        name = printable(name)
        if len(name) > _MAX_KEY:
            name = name[:160] + blake2b(name.encode(), digest_size=16).hexdigest()
        count = self._counts[name] = self._counts.get(name, 0) + 1
        return f"{name}#{count}"


class _Function(NamedTuple):
    """The digests of a callable's code, and of the data that it carries."""

    code: str
    data: str


class CallFingerprints:
    """Makes the fingerprints of calls. It works on the thread that adds one, to see the values as they then are."""

    def __init__(self, shared: Any, setup: Any, surroundings: Callable[[], Surroundings]) -> None:
        self._shared = _hex((shared, setup))
        self._surroundings = surroundings
        self._last_changes: tuple[Changes, str] = (), ""  # with their digest
        self._functions: dict[object, _Function] = {}
        self._bases: dict[object, tuple[object, Basis]] = {}

    def _function(self, request: TaskRequest, function: Any) -> _Function:
        known = None if request.inputs else self._functions.get(request.payload[0])
        if known is None:
            if len(self._functions) > _MOST_REMEMBERED:
                self._functions.clear()
            known = _Function(_hex(function), _hex(digests.bound_values(function)))
            self._functions[request.payload[0]] = known
        return known

    def _where(self, request: TaskRequest) -> str:
        """The task's directory, and the variables that the script has set for it."""
        cwd, home = request.options.cwd, self._surroundings().home
        where = "" if cwd in (None, home) else os.path.relpath(cwd or home, home)
        if request.options.variables:
            if request.options.variables != self._last_changes[0]:
                self._last_changes = request.options.variables, self._set_by_script(request.options.variables)
            where += self._last_changes[1]
        return where

    def given_to_all(self, request: TaskRequest, function: Any) -> tuple[str, str]:
        return self._function(request, function).data, self._where(request)

    def arguments(self, request: TaskRequest, call: Call) -> str:
        """A digest of all that a task is given."""
        if isinstance(request.payload, Fault):
            return INCOMPARABLE
        if request.kind != CALL:
            return text_digest(request.text + self._where(request))
        given = self.given_to_all(request, call.work)
        if given[0] == INCOMPARABLE or (not call.kwargs and pickles.small(call.args)):
            return of_atoms(given, call.args)
        return _hex((*given, call.args, keywords_of(call)))

    def _set_by_script(self, changes: Changes) -> str:
        """A digest of the variables that the script names and has set. One that a library sets does not count."""
        text = script.text if (script := main_script()) else b""
        counts = self._surroundings().counts
        named = [(name, value) for name, value in changes if re.search(rb"\b%b\b" % re.escape(os.fsencode(name)), text)]
        return self._surroundings().digest(f"{name}={value}" for name, value in named if counts(name, value or ""))

    def of_variables(self, closure: Closure, changes: Changes) -> list[object]:
        """The parts for the variables that some code names."""
        parts = self._surroundings().after(changes).of_variables(closure.variables) if closure.variables else {}
        return list(parts.items())

    def basis(self, request: TaskRequest, function: Any, is_vouched: bool) -> Basis:
        """The basis of a call. A ``key=`` vouches for its code."""
        assert request.reached is not None
        code, (closure, reached) = self._function(request, function).code, request.reached
        alike = code, is_vouched, id(closure), id(reached), request.options.cwd, request.options.variables
        if alike not in self._bases:
            if len(self._bases) > _MOST_REMEMBERED:
                self._bases.clear()
            parts = {SHARED: (self._shared,), **reached.of_values}
            surroundings = self._surroundings().after(request.options.variables)
            parts |= surroundings.parts(request.options.cwd or surroundings.home, {*closure.variables, "TZ"})
            if is_vouched:
                parts[VOUCHED] = (text_digest(code),)
            else:
                parts = {CODE: (code,), **closure.parts, **reached.of_code, **parts}
            self._bases[alike] = (closure, reached), Basis(parts)  # which keeps their ids from being used again
        return self._bases[alike][1]


def of_atoms(given: tuple[str, str], args: tuple[Any, ...]) -> str:
    return INCOMPARABLE if given[0] == INCOMPARABLE else digests.atoms_digest((*given, args)).hex()


def of_tasks_before(keys: Sequence[str]) -> str:
    return text_digest("\n".join(sorted(set(keys)))) if keys else ""


def item_digest(args: tuple[Any, ...], modules: list[object]) -> bytes:
    """The digest of an item that is not all small atoms. One that cannot be described is never the same."""
    return digests.digest((args, modules)) or os.urandom(digests.SIZE)


def _hex(value: Any) -> str:
    found = digests.digest(value)
    return INCOMPARABLE if found is None else found.hex()
