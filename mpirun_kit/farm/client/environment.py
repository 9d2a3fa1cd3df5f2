"""Agents take the variables once, with the first task, so a later change must not pass in silence."""

from __future__ import annotations

import contextlib
import os
import re
import sys

from mpirun_kit.errors import warn
from mpirun_kit.process import tree
from mpirun_kit.units import brief

_SETS = re.compile(rb"""environ\[\s*["'](\w+)["']\s*\]\s*=(?!=)|(?:environ\.setdefault|putenv)\(\s*["'](\w+)["']""")


class Environment:
    def __init__(self) -> None:
        self._now = tree.raw_environ()
        self._known = dict(self._now)
        self._modules = len(sys.modules)

    def check(self) -> None:
        if self._now != self._known:
            names = self._not_set_by_imports({name for name, _ in self._now.items() ^ self._known.items()})
            self._known = dict(self._now)
            if names:
                warn(
                    f"{brief(', '.join(sorted(map(os.fsdecode, names))))} changed in os.environ after the farm's first "
                    "task, and tasks will not see that. Use .env() on a command, or give a function an argument."
                )
        self._modules = len(sys.modules)

    def _not_set_by_imports(self, names: set[bytes]) -> set[bytes]:
        """A library that sets a variable as it is imported does the same in a task that imports it."""
        for module in reversed(list(sys.modules.values())[self._modules :]):
            path = getattr(module, "__dict__", {}).get("__file__")
            if names and isinstance(path, str) and path.endswith(".py"):
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    names -= {b"".join(found) for found in _SETS.findall(file.read())}
        return names
