"""Finds installed plugins. ``importlib.metadata`` loads some fifty files, so it is asked only if there may be one."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


def entry_points(group: str) -> Iterable[EntryPoint]:
    has_other_finders = any(hasattr(each, "find_distributions") for each in sys.meta_path if each is not PathFinder)
    if not has_other_finders and not any(_may_offer(folder or ".", group) for folder in sys.path):
        return ()
    from importlib import metadata

    return metadata.entry_points(group=group)


def _may_offer(folder: str, group: str) -> bool:
    try:
        names = os.listdir(folder)
    except OSError as error:
        return isinstance(error, NotADirectoryError)  # an archive
    records = (name for name in names if name.lower().endswith((".dist-info", "egg-info")))
    return any(_has_group(os.path.join(folder, record, "entry_points.txt"), group) for record in records)


def _has_group(path: str, group: str) -> bool:
    try:
        with open(path, "rb", buffering=0) as file:
            return f"[{group}]".encode() in file.read()
    except OSError:
        return False
