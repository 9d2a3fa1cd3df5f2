"""This node's cores, and which of them each rank gets. Every pinned rank imports this, so it imports next to nothing.

A *core* is the list of its hardware threads, and a *domain* the list of the cores that share a NUMA node.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterable, Sequence

    Core = list[int]
    Domain = list[Core]

# With one of these, OpenMP starts at the first CPU of its mask. Unpinned processes would all take the same one.
OPENMP_BINDING = ("OMP_PLACES", "OMP_PROC_BIND", "KMP_AFFINITY", "GOMP_CPU_AFFINITY")
_SYSTEM = "/sys/devices/system"


def allowed() -> list[int]:
    """The CPUs that this process may run on."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def _listed(path: str) -> list[int]:
    try:
        with open(path, "rb", buffering=0) as file:
            return numbers(file.read().decode())
    except OSError:
        return []


def siblings(cpu: int) -> list[int]:
    """All hardware threads of the core that ``cpu`` is on."""
    return _listed(f"{_SYSTEM}/cpu/cpu{cpu}/topology/thread_siblings_list") or [cpu]


def of_numa_node(node: int) -> list[int]:
    return _listed(f"{_SYSTEM}/node/node{node}/cpulist")


def domain_at(node: int | None, machine: Sequence[Domain]) -> int | None:
    """Which of the machine's domains is that NUMA node, if any is."""
    own = set() if node is None else set(of_numa_node(node))
    return next((index for index, domain in enumerate(machine) if domain[0][0] in own), None)


def domains(cpus: Iterable[int]) -> list[Domain]:
    """``cpus`` grouped into cores, and those into domains."""
    nodes = _listed(f"{_SYSTEM}/node/online")
    node_of = {cpu: node for node in nodes[1:] for cpu in of_numa_node(node)}
    found: dict[int, Domain] = {}
    left = set(cpus)
    for cpu in sorted(left):
        if cpu in left:
            core = [thread for thread in siblings(cpu) if thread in left]
            left.difference_update(core)
            found.setdefault(node_of.get(cpu, -1), []).append(core)
    return list(found.values())


def cores(machine: Iterable[Domain]) -> list[Core]:
    return [core for domain in machine for core in domain]


def slots(count: int, machine: Sequence[Domain]) -> list[list[int]] | None:
    """The CPUs of each of ``count`` slots, or None if there are too few.

    A slot is a whole core while there are enough. Past that it is one thread, and every core's first comes first.
    """
    every = cores(machine)
    if count <= len(every):
        return every[:count]
    threads = [[core[depth]] for depth in range(max(map(len, every))) for core in every if depth < len(core)]
    return threads[:count] if count <= len(threads) else None


def share_out(
    sizes: Sequence[int], machine: Sequence[Domain], wishes: Sequence[int | None] = ()
) -> list[list[int]] | None:
    """The CPUs of ranks that want this many each, or None if there are too few.

    No core is shared while another is idle. Within that, as few ranks as can be are split over domains.
    Within that, each is in the domain that it ``wishes`` for, if it names one.
    """
    every = cores(machine)
    if sum(sizes) <= len(every):
        in_order = range(len(sizes))
        largest_first = sorted(in_order, key=lambda rank: -sizes[rank])
        wished = {rank: domain for rank, domain in enumerate(wishes) if domain is not None}
        tries = [_whole_cores(sizes, largest_first, machine, wished)] if wished else []
        tries += [_whole_cores(sizes, order, machine, {}) for order in (in_order, largest_first)]
        return min(tries, key=lambda masks: splits(masks, machine))
    if sum(sizes) > sum(map(len, every)):
        return None
    return _threads_by_domain(sizes, machine) or _threads(sizes, every)


def choose_cores(sizes: Sequence[int], machine: Sequence[Domain], free: Container[int]) -> list[int]:
    """Whole cores for ranks or tasks of these sizes, or all that are free if they are too few.

    A core is named by its first CPU, here and in ``free``.
    """
    idle = [[[core[0]] for core in domain if core[0] in free] for domain in machine]
    count = min(sum(sizes), len(cores(idle)))
    masks = share_out(sizes if count == sum(sizes) else [count], idle)
    return [cpu for mask in masks or () for cpu in mask]


def in_order(sizes: Sequence[int], machine: Sequence[Domain]) -> list[list[int]]:
    """The CPUs of ranks that simply take the next cores, as launchers give them."""
    return _whole_cores(sizes, range(len(sizes)), [cores(machine)], {})


def splits(masks: Iterable[Iterable[int]], machine: Sequence[Domain]) -> int:
    """How many of the masks reach into more than one domain."""
    domain_of = {cpu: index for index, domain in enumerate(machine) for core in domain for cpu in core}
    return sum(len({domain_of.get(cpu) for cpu in mask}) > 1 for mask in masks)


def _whole_cores(
    sizes: Sequence[int], order: Iterable[int], machine: Sequence[Domain], wished: dict[int, int]
) -> list[list[int]]:
    """Each rank takes cores of the domain that it wishes for, or else of the first that has enough.

    Those that fit in none then share what is left, each beginning with the domain that it wishes for.
    """
    free = [list(domain) for domain in machine]
    taken: list[list[Core]] = [[] for _ in sizes]

    def take(rank: int, source: list[Core]) -> None:
        count = sizes[rank] - len(taken[rank])
        taken[rank] += source[:count]
        del source[:count]

    for rank, domain in wished.items():
        if len(free[domain]) >= sizes[rank]:
            take(rank, free[domain])
    too_large = []
    for rank in [rank for rank in order if not taken[rank]]:
        if home := next((domain for domain in free if len(domain) >= sizes[rank]), None):
            take(rank, home)
        else:
            too_large.append(rank)
    for rank in filter(wished.__contains__, too_large):
        take(rank, free[wished[rank]])
    rest = cores(free)
    for rank in too_large:
        take(rank, rest)
    return [[cpu for core in own for cpu in core] for own in taken]


def _threads_by_domain(sizes: Sequence[int], machine: Sequence[Domain]) -> list[list[int]] | None:
    """Keep every rank in one domain, if that can be done with no core left idle."""
    room = [sum(map(len, domain)) for domain in machine]
    members: list[list[int]] = [[] for _ in machine]
    for rank in sorted(range(len(sizes)), key=lambda rank: -sizes[rank]):
        home = room.index(max(room))
        members[home].append(rank)
        room[home] -= sizes[rank]
    masks: list[list[int]] = [[] for _ in sizes]
    for domain, ranks, spare in zip(machine, members, room, strict=True):
        own = [sizes[rank] for rank in sorted(ranks)]
        if spare < 0 or sum(own) < len(domain):
            return None
        for rank, mask in zip(sorted(ranks), _threads(own, domain), strict=True):
            masks[rank] = mask
    return masks


def _threads(sizes: Sequence[int], every: Domain) -> list[list[int]]:
    """Load the cores evenly, and keep the threads of a core together."""
    used = {cpu for slot in slots(sum(sizes), [every]) or () for cpu in slot}
    if sum(sizes) == len(every):
        return in_order(sizes, [every])
    threads = iter([cpu for core in every for cpu in core if cpu in used])
    return [[next(threads) for _ in range(size)] for size in sizes]


def numbers(text: str) -> list[int]:
    """The numbers in ``0-3,8``."""
    bounds = [piece.split("-") for piece in text.strip().split(",") if piece]
    return [number for piece in bounds for number in range(int(piece[0]), int(piece[-1]) + 1)]


def ranges(values: Iterable[int]) -> str:
    """The numbers as text, such as ``0-3,8``."""
    runs: list[list[int]] = []
    for number in sorted(values):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)
