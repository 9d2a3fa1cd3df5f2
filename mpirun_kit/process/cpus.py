"""Which CPUs and GPUs a slot stands for on this node. Every pinned rank imports this, so it imports next to nothing."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping


def allowed() -> list[int]:
    """The CPUs that this process may run on."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def cores(cpus: Iterable[int]) -> list[list[int]]:
    """``cpus`` grouped by the physical core that they belong to."""
    grouped: dict[str, list[int]] = {}
    for cpu in cpus:
        try:
            with open(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") as file:
                siblings = file.read()
        except OSError:
            siblings = str(cpu)
        grouped.setdefault(siblings, []).append(cpu)
    return list(grouped.values())


def slots(count: int, by_core: list[list[int]] | None = None) -> list[list[int]] | None:
    """The CPUs of each of ``count`` slots: whole cores while they last. None if there are too few to pin."""
    if not hasattr(os, "sched_setaffinity"):
        return None
    by_core = cores(allowed()) if by_core is None else by_core
    if count <= len(by_core):
        return by_core[:count]
    threads = [[cpu] for core in by_core for cpu in core]
    return threads[:count] if count <= len(threads) else None


def devices(indexes: Iterable[int], variable: str, environ: Mapping[str, str]) -> str:
    """The value of ``variable`` that shows these of the job's GPUs."""
    visible = [name for name in environ.get(variable, "").split(",") if name]
    return ",".join(visible[index] if index < len(visible) else str(index) for index in indexes)


def ranges(numbers: Iterable[int]) -> str:
    """``0-3,8``."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)
