"""Gives each of the caller's tasks the key and the digest by which a later run knows it."""

from __future__ import annotations

import collections
import os
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

from mpirun_kit.errors import InvalidValue
from mpirun_kit.farm import identity
from mpirun_kit.farm.protocol import CALL, Fault
from mpirun_kit.farm.requests import Request
from mpirun_kit.farm.task import Task

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]


class Naming:
    """``salt`` stands for the shared data and setup. It is None where nothing is stored, and no digest is needed."""

    def __init__(self, salt: str | None) -> None:
        self.salt = salt
        self._calls: collections.Counter[str] = collections.Counter()
        self._keys: set[str] = set()
        self._codes: dict[bytes, str] = {}
        self._home = os.getcwd()

    def moved(self, request: Request) -> list[str]:
        """The task's directory, if the script has left the one that it made the farm in."""
        cwd = request.options.cwd
        return [] if cwd is None or cwd == self._home else [os.path.relpath(cwd, self._home)]

    def key(self, name: str, own: str | None = None) -> str:
        if own is not None:
            if own in self._keys or not own:
                raise InvalidValue(f"key={own!r} is empty or already taken by another task. Give each task its own.")
            self._keys.add(own)
            return own.replace("#", "##")  # so that it cannot pass for a call number
        if len(name) > 200:
            name = name[:160] + blake2b(name.encode(errors="backslashreplace"), digest_size=16).hexdigest()
        self._calls[name] += 1
        return f"{name}#{self._calls[name]}"

    def digest(self, request: Request, call: Call, before: Sequence[Task], vouched: bool) -> str:
        """Code, arguments and shared data, each apart so that a rerun can say which changed."""
        if self.salt is None or isinstance(request.payload, Fault):
            return ""
        work, args, kwargs = call
        keys = (sorted(task.key for task in before) if before else []) + self.moved(request)
        if request.kind != CALL:
            return f":{identity.digest((request.name, keys)).hex()}:"
        if vouched:
            code = identity.digest(identity.bound_values(work)).hex()
        elif (code := self._codes.get(request.payload[0], "")) == "" or request.inputs:
            if len(self._codes) > 64:
                self._codes.clear()
            code = self._codes[request.payload[0]] = identity.function_digest(work)
        return f"{code}:{identity.digest((args, kwargs, keys) if kwargs or keys else args).hex()}:{self.salt}"
