"""Lists of environment variables, as plugins give them."""

import functools

# With this set, Cray MPICH aborts a program that is not linked with its library for GPUs, as mpi4py's wheel is not.
GPU_AWARE_MPI = "MPICH_GPU_SUPPORT_ENABLED"


def is_listed(name: str, listed: tuple[str, ...]) -> bool:
    """An entry that ends in ``_`` or ``*`` stands for every name that starts so. Any other is a whole name."""
    return name in listed or name.startswith(_prefixes(listed))


@functools.lru_cache(maxsize=32)
def _prefixes(listed: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(entry.removesuffix("*") for entry in listed if entry.endswith(("_", "*")))
