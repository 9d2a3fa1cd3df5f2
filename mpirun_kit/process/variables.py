"""Environment variables: lists of them, as plugins give them, and changes to them."""

import functools
from collections.abc import Mapping
from typing import AnyStr

Changes = tuple[tuple[str, str | None], ...]  # None for a variable that has been removed

SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH", "PATH")  # for a resume, these count by what is found on them

# With this set, Cray MPICH aborts a program that is not linked with its library for GPUs, as mpi4py's wheel is not.
GPU_AWARE_MPI = "MPICH_GPU_SUPPORT_ENABLED"


def is_listed(name: str, listed: tuple[str, ...]) -> bool:
    """Whether a list has this name. An entry that ends in ``_`` or ``*`` stands for every name that starts so."""
    return name in listed or name.startswith(_prefixes(listed))


@functools.lru_cache(maxsize=32)
def _prefixes(listed: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(entry.removesuffix("*") for entry in listed if entry.endswith(("_", "*")))


def changes_between(
    old: Mapping[AnyStr, AnyStr], new: Mapping[AnyStr, AnyStr]
) -> tuple[tuple[AnyStr, AnyStr | None], ...]:
    names = sorted({name for name, _ in old.items() ^ new.items()})
    return tuple((name, new.get(name)) for name in names)


def changed(environ: Mapping[str, str], changes: Changes) -> dict[str, str]:
    return {name: value for name, value in {**environ, **dict(changes)}.items() if value is not None}
