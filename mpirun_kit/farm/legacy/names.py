"""The paths that the kit's functions and classes had in earlier releases.

Stored pickles name them by those paths, and stored digests were made from them.
When you move or rename one that a task can use or return, change its row in ``_MOVED``, or add one.
"""

from __future__ import annotations

import importlib
from typing import Any

Path = tuple[str, str]  # a module, and a name in it

# The old module, the new module, and the names that moved. A renamed one is written Old=New.
_MOVED: tuple[tuple[str, str, str], ...] = ()


def _new_paths() -> dict[Path, Path]:
    paths = {}
    for old_module, new_module, names in _MOVED:
        for entry in names.split():
            old, _, new = entry.partition("=")
            paths[f"mpirun_kit.{old_module}", old] = f"mpirun_kit.{new_module}", new or old
    return paths


NEW_PATHS = _new_paths()  # for reading pickles
OLD_PATHS = {new: old for old, new in NEW_PATHS.items()}  # for making digests


def find(module: str, name: str) -> Any:
    """The object that a stored pickle means."""
    outer, *inner = name.split(".")
    module, outer = NEW_PATHS.get((module, outer), (module, outer))
    found = getattr(importlib.import_module(module), outer)
    for attribute in inner:
        found = getattr(found, attribute)
    return found


def digested_as(value: Any) -> Path:
    """The path under which a function or class went into stored digests."""
    outer, dot, inner = value.__qualname__.partition(".")
    module, outer = OLD_PATHS.get((value.__module__, outer), (value.__module__, outer))
    return module, outer + dot + inner
