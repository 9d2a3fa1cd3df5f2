"""Places a launch on what the job's other launches and farms leave free, and reserves those cores and GPUs."""

import collections
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from mpirun_kit.cluster.plugin_api.launcher import Details
from mpirun_kit.cluster.sizing import own_domains
from mpirun_kit.errors import MPITooManyRanks
from mpirun_kit.launch.ledger import Holding, Pools, ledger
from mpirun_kit.placement.allocation import Host, Pool
from mpirun_kit.placement.counts import ranks_that_fit
from mpirun_kit.placement.layout import Group, Layout
from mpirun_kit.placement.spread import lay_out
from mpirun_kit.process import topology


@dataclass(eq=False, repr=False)
class Reservation(Holding):
    """What one launch holds, and where it is to run."""

    moved: Layout | None = None  # where the kit has put it, unknown to the scheduler. None if the usual plan stands
    crowded: bool = False  # it may meet other work on its cores
    unpinned: bool = False  # it must not keep to those cores, since others may be idle


def reserve(usual: Details, alone: bool, batch: bool, may_wait: bool) -> Reservation | None:
    """Hold a place for a launch, or return None if it is to wait for one.

    ``alone`` says that the script can start nothing else until it has ended. A ``batch`` makes do with fewer ranks.
    """
    layout = usual.layout
    assert layout is not None
    with ledger.other_processes(layout.allocation) as holdings:
        others = [each for each in holdings if not (each.by_scheduler and usual.waits_for_room)]
        is_at_risk = others and (not usual.names_hosts or _meets(others, _taken(usual, layout)))
        if is_at_risk and usual.movable and (beside := _place(usual, batch, others=others)):
            place = _reservation(beside)
        elif own := _within_this_process(usual, layout, alone, batch, may_wait):
            place = own
            meets_others = bool(others) and _meets(others, _taken(usual, place.moved or layout))
            place.unpinned = usual.movable and (place.unpinned or meets_others)
        else:
            return None
        if not place.unpinned:
            by_scheduler = usual.waits_for_room and not place.moved
            place.claim = ledger.claim(layout.allocation, _taken(usual, place.moved or layout), by_scheduler)
        ledger.add(place)
        return place


def _within_this_process(
    usual: Details, layout: Layout, alone: bool, batch: bool, may_wait: bool
) -> Reservation | None:
    """Find a place beside this script's own launches and farms.

    A scheduler makes its own launcher wait for room, but knows nothing of the launches that the kit has moved.
    Behind those, the kit must do the waiting.
    """
    if alone and ledger.idle:
        return _reservation(layout)
    free = {host.name: host.cpus for host in ledger.free(layout.allocation)}
    crowded = any(free.get(host.name) != host.cpus for host, _ in layout.hosts)
    fills_its_nodes = all(used >= layout.allocation.hosts[node].core_count for node, (_, used) in layout.load.items())
    may_get_busy_nodes = not usual.names_hosts and bool(ledger.holdings)  # from a scheduler that takes them for free
    if not usual.movable or (fills_its_nodes and not crowded and not may_get_busy_nodes):
        return _reservation(layout, crowded)
    if beside := _place(usual, batch):
        return _reservation(beside)
    if usual.waits_for_room and may_wait and any(isinstance(h, Reservation) and h.moved for h in ledger.holdings):
        farms = [holding for holding in ledger.holdings if not isinstance(holding, Reservation)]  # which may never end
        among_farms = _place(usual, batch, besides=farms)
        return _reservation(among_farms, crowded=True) if among_farms else None
    return _reservation(layout, crowded, unpinned=crowded and not usual.waits_for_room)


def _reservation(layout: Layout, crowded: bool = False, unpinned: bool = False) -> Reservation:
    """Hold a layout's place, which is all of each node where the launcher chooses the cores."""
    memory: collections.Counter[str] = collections.Counter()
    for group in layout.groups:
        for span in group.spans if group.memory else ():
            memory[layout.allocation.hosts[span.node].name] += span.ranks * group.memory
    return Reservation(
        pools=lambda: {host.name: host.pool or _all_of(host) for host, _ in layout.hosts},
        ranks={host.name: count for host, count in layout.hosts},
        memory=memory,
        moved=layout if layout.reserved else None,
        crowded=crowded,
        unpinned=unpinned,
    )


def _all_of(host: Host) -> Pool:
    return Pool(host.cpus, tuple(range(host.cpus)), tuple(range(host.gpus or 0)))


def _taken(usual: Details, layout: Layout) -> Pools:
    """The cores that the ranks are pinned to, and their GPUs. Where the scheduler chooses, they may be any."""
    taken = {}
    for node, runs in layout.shapes.items():
        host = layout.allocation.hosts[node]
        if host.pool is not None or usual.waits_for_room or not usual.movable:
            _, cores, gpus = host.pool or _all_of(host)
        else:
            cores = _first_cores(tuple(runs), host.core_count)
            gpus = tuple(range(sum(count * each for count, _, each in runs)))
        taken[host.name] = Pool(host.cpus, () if usual.binding == "none" else cores, gpus)
    return taken


def _meets(others: Collection[Holding], ours: Pools) -> bool:
    pairs = ((ours[name], pool) for holding in others for name, pool in holding.pools().items() if name in ours)
    return any(set(one.cpus) & set(other.cpus) or set(one.gpus) & set(other.gpus) for one, other in pairs)


def _place(
    usual: Details, batch: bool, besides: Collection[Holding] = (), others: Collection[Holding] = ()
) -> Layout | None:
    """The launch on free hosts, each with a Pool of just what its ranks take. None if they do not fit."""
    layout, pinned = usual.layout, usual.binding != "none"
    assert layout is not None
    free = ledger.free(layout.allocation, besides, others)
    if any(group.per_node for group in layout.groups):  # which people ask for to have a node's memory
        unused = tuple(host for host in free if host.pool and host.cpus == host.pool.slots)
        if found := _place_on(unused, layout, usual.isolate, pinned, batch):
            return found
    return _place_on(tuple(host for host in free if host.cpus), layout, usual.isolate, pinned, batch)


def _place_on(hosts: tuple[Host, ...], usual: Layout, isolate: str, pinned: bool, batch: bool) -> Layout | None:
    groups = [_as_many_as_fit(usual.groups[0], hosts)] if batch else usual.groups
    if not hosts or not groups[0].ranks:
        return None
    try:
        layout = lay_out(groups, replace(usual.allocation, hosts=hosts, overdraft=0), isolate)
    except MPITooManyRanks:
        return None
    if layout.oversubscribed or (usual.on_cores and not layout.on_cores):
        return None
    whole = {host.name: host for host in usual.allocation.hosts}
    narrowed = tuple(_narrowed(host, whole[host.name], layout, node, pinned) for node, host in enumerate(hosts))
    return replace(layout, allocation=replace(layout.allocation, hosts=narrowed))


def _as_many_as_fit(group: Group, hosts: Sequence[Host]) -> Group:
    each = [ranks_that_fit(replace(h, cpus=h.core_count), group.cpus, group.gpus, group.memory) for h in hosts]
    room = sum(group.per_node for fit in each if fit >= group.per_node) if group.per_node else sum(each)
    return replace(group, ranks=min(group.ranks, room))


def _narrowed(free: Host, whole: Host, layout: Layout, node: int, pinned: bool) -> Host:
    assert free.pool is not None
    if node not in layout.load:
        return replace(free, tasks=0)
    sizes = [size for count, size, _ in layout.shapes[node] for _ in range(count)]
    cores = _best_cores([slot for slot in free.pool.cpus if slot < whole.core_count], sizes, whole.core_count)
    slots = tuple(slot for slot in free.pool.cpus if slot % whole.core_count in cores)
    count = sum(span.ranks * group.gpus for group in layout.groups for span in group.spans if span.node == node)
    gpus = tuple(range(count)) if free.gpus is None else free.pool.gpus[:count]
    pool = Pool(whole.cpus if pinned else 0, slots, gpus)
    return replace(free, cpus=len(slots), cores=len(cores), gpus=count, tasks=0, pool=pool)


@functools.lru_cache(maxsize=16)
def _first_cores(runs: tuple[tuple[int, int, int], ...], core_count: int) -> tuple[int, ...]:
    """The cores that such ranks take of a node that is free. Those with GPUs go wherever their GPUs are."""
    every = list(range(core_count))
    if any(gpus for _, _, gpus in runs) and len(own_domains()) > 1:
        return tuple(every)
    return tuple(sorted(_best_cores(every, [size for count, size, _ in runs for _ in range(count)], core_count)))


def _best_cores(free: list[int], sizes: list[int], core_count: int) -> set[int]:
    """Where the node is like this one, ranks are kept within NUMA domains."""
    every = topology.cores(own_domains())
    if len(every) != core_count or sum(sizes) >= len(free):
        return set(free[: sum(sizes)])
    number = {every[index][0]: index for index in free}
    return {number[core] for core in topology.choose_cores(sizes, own_domains(), number)}
