"""Tells the user's own modules from installed ones, and finds the versions of those."""

import contextlib
import functools
import os
import re
import sys

_STANDARD = os.path.join(os.path.dirname(os.__file__), "")
_NOT_COUNTED = ("mpirun_kit", "cloudpickle", "__main__", "__mp_main__")
_METADATA = re.compile(r"([^-]+)-([^-]+).*\.(dist|egg)-info")


def is_ignored(name: str, path: str) -> bool:
    """Whether a module is one of Python's own, which count by its version, or one that only carries a task."""
    top = name.partition(".")[0]
    is_standard = top in sys.stdlib_module_names and path.startswith(_STANDARD)
    return is_standard or top in _NOT_COUNTED or top.startswith("_sysconfigdata")


def root_of(name: str, path: str) -> str:
    """The entry of ``sys.path`` under which a module's file lies."""
    is_package = os.path.basename(path).startswith("__init__.")
    return path.rsplit(os.sep, name.count(".") + 1 + is_package)[0]


def is_installed(name: str, path: str) -> bool:
    root = root_of(name, path)
    if root.endswith(("-packages", ".egg", ".zip")):
        return True
    return any(folder.endswith("dist-info") for folder, _ in _metadata(root).values()) and bool(
        package_version(name, path)
    )


def package_version(name: str, path: str) -> str:
    """The version of the distribution that owns a module, or nothing."""
    return _version(name.partition(".")[0], root_of(name, path))


@functools.cache
def _version(top: str, root: str) -> str:
    if known := _metadata(root).get(top.lower()):
        return known[1]
    return _owners(root).get(top, "")


@functools.cache
def _metadata(root: str) -> dict[str, tuple[str, str]]:
    """The folder and the version of each distribution, by its name. One listing spares ``importlib.metadata``."""
    try:
        found = filter(None, map(_METADATA.fullmatch, os.listdir(root)))
    except OSError:
        return {}
    return {match[1].lower(): (os.path.join(root, match[0]), match[2]) for match in found}


@functools.cache
def _owners(root: str) -> dict[str, str]:
    """The versions by top-level name, for names that differ from their distribution's, as yaml does from PyYAML."""
    versions: dict[str, str] = {}
    for folder, number in sorted(_metadata(root).values()):
        for listing in ("top_level.txt", "RECORD"):
            with contextlib.suppress(OSError), open(os.path.join(folder, listing), errors="replace") as file:
                for top in {re.split(r"[/.,\n]", line, maxsplit=1)[0] for line in file}:
                    versions[top] = f"{versions.get(top, '')} {number}".lstrip()
                break
    return versions
