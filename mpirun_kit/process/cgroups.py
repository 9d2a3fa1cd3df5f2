"""How much memory this process may use."""

import contextlib
import os
from collections.abc import Iterator

_ROOT = "/sys/fs/cgroup"


def cgroup_folders() -> Iterator[str]:
    """The folder of this process's memory cgroup, of either version, and then those above it."""
    try:
        with open("/proc/self/cgroup") as file:
            entries = [line.rstrip("\n").split(":", 2) for line in file]
    except OSError:
        return
    paths = {kind: path for _, kinds, path in entries for kind in kinds.split(",")}
    root, path = (f"{_ROOT}/memory", paths["memory"]) if "memory" in paths else (_ROOT, paths.get("", "/"))
    steps = [step for step in path.split("/") if step]
    for depth in range(len(steps), -1, -1):
        yield os.path.join(root, *steps[:depth])


def limit() -> int:
    """The bytes that this process may use: the machine's memory, or less where a cgroup says so."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in cgroup_folders():
        for name in ("memory.max", "memory.limit_in_bytes"):
            try:
                with open(os.path.join(folder, name)) as file:
                    limits.append(int(file.read()))
            except (OSError, ValueError):  # the other version's name, or "max"
                continue
    return min(limits)


def kills() -> int:
    """How many processes the kernel has killed for memory: in this cgroup or, if that is not told, on this machine."""
    names = "memory.events", "memory.oom_control"
    return kills_on_node(*(os.path.join(folder, name) for folder in cgroup_folders() for name in names))


def kills_on_node(*nearer: str) -> int:
    """How many processes this machine has killed for memory, unless one of the ``nearer`` files has a count."""
    for path in (*nearer, "/proc/vmstat"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if count := (b"\n" + file.read()).partition(b"\noom_kill ")[2].partition(b"\n")[0]:
                return int(count)
    return 0
