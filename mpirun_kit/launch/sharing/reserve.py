"""Places a launch on what the job's other launches and farms leave free, and reserves those cores and GPUs."""

import collections
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mpirun_kit.cluster.sizing import own_domains
from mpirun_kit.errors import MPITooManyRanks
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.sharing.claims import OwnClaim, claims_in
from mpirun_kit.launch.sharing.ledger import Holding, Pools, ledger
from mpirun_kit.placement.allocation import Host, Pool
from mpirun_kit.placement.counts import ranks_that_fit
from mpirun_kit.placement.layout import Group, Layout
from mpirun_kit.placement.spread import lay_out
from mpirun_kit.process import topology


def place_on(free: Sequence[Host], usual: Layout, isolate: str, pinned: bool, batch: bool) -> Layout | None:
    """``usual``'s groups on these hosts, each with a Pool of just what its ranks take. None if they do not fit.

    A ``batch`` makes do with fewer ranks.
    """
    if any(group.per_node for group in usual.groups):  # which people ask for to have a node's memory
        unused = tuple(host for host in free if host.pool and host.cpus == host.pool.slots)
        if layout := _place_on(unused, usual, isolate, pinned, batch):
            return layout
    return _place_on(tuple(host for host in free if host.cpus), usual, isolate, pinned, batch)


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
def first_cores(runs: tuple[tuple[int, int, int], ...], core_count: int) -> tuple[int, ...]:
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


@dataclass(eq=False, repr=False)
class _LaunchHolding(Holding):
    """What one launch holds in the ledger."""

    unseen: bool = False  # by the scheduler, which would let another launch have the same cores


class Reservation(NamedTuple):
    """A launch's place in the job.

    ``layout`` is None where the usual plan stands. ``crowded`` says that it may meet other work on its cores.

    ``unpinned`` says that it must not keep to those cores, since others may be idle.
    """

    holding: Holding
    layout: Layout | None = None
    crowded: bool = False
    unpinned: bool = False
    claim: OwnClaim | None = None

    def release(self) -> None:
        ledger.release(self.holding)
        if self.claim is not None:
            self.claim.release()


def claim(usual: Plan, alone: bool, batch: bool, may_wait: bool) -> Reservation | None:
    """Hold a place for a launch, or return None if it is to wait for one.

    ``alone`` says that the script can start nothing else until it has ended.
    """
    details = usual.details
    assert details.layout is not None
    with ledger.changed, claims_in(details.layout.allocation) as claims:
        others = [each.pools for each in claims.of_others() if not (each.by_scheduler and details.waits_for_room)]
        meets_others = any(_overlap(_taken(usual, details.layout), pools) for pools in others)
        is_at_risk = meets_others or (others and not details.names_hosts)
        if is_at_risk and details.movable and (beside := _place(usual, batch, [], others)):
            place: Reservation | None = Reservation(_hold(beside), beside)
        elif place := _within_this_process(usual, alone, batch, may_wait):
            layout = place.layout or details.layout
            meets_others = any(_overlap(_taken(usual, layout), pools) for pools in others)
            place = place._replace(unpinned=details.movable and (place.unpinned or meets_others))
        if place is None or place.unpinned:
            return place
        by_scheduler = details.waits_for_room and place.layout is None
        return place._replace(claim=claims.make(_taken(usual, place.layout or details.layout), by_scheduler))


def _within_this_process(usual: Plan, alone: bool, batch: bool, may_wait: bool) -> Reservation | None:
    """A scheduler makes its own launcher wait for room, but knows nothing of the launches that the kit has placed.

    Behind those, the kit must do the waiting.
    """
    details = usual.details
    assert details.layout is not None
    layout = details.layout
    if alone and ledger.idle:
        return Reservation(_hold(layout))
    crowded = not _untouched(layout)
    nothing_to_gain = not crowded and _fills_its_nodes(layout) and not _scheduler_chooses(usual)
    if nothing_to_gain or not details.movable:
        return Reservation(_hold(layout), crowded=crowded)
    if beside := _place(usual, batch, besides=[]):
        return Reservation(_hold(beside), beside)
    launches = [holding for holding in ledger.holdings if isinstance(holding, _LaunchHolding)]
    if details.waits_for_room and may_wait and any(holding.unseen for holding in launches):
        farms = [holding for holding in ledger.holdings if holding not in launches]  # which may never end
        among_farms = _place(usual, batch, besides=farms)
        return Reservation(_hold(among_farms), among_farms, crowded=True) if among_farms else None
    return Reservation(_hold(layout), crowded=crowded, unpinned=crowded and not details.waits_for_room)


def _taken(usual: Plan, layout: Layout) -> Pools:
    """The cores that the ranks are pinned to, and their GPUs. Where the scheduler chooses, they may be any."""
    details, taken = usual.details, {}
    for node, runs in layout.shapes.items():
        host = layout.allocation.hosts[node]
        if host.pool is not None:
            cores, gpus = host.pool.cpus, host.pool.gpus
        elif details.waits_for_room or not details.movable:
            cores = tuple(range(host.cpus))
            gpus = tuple(range(host.gpus or 0))
        else:
            cores = first_cores(tuple(runs), host.core_count)
            gpus = tuple(range(sum(count * each for count, _, each in runs)))
        taken[host.name] = Pool(host.cpus, () if details.binding == "none" else cores, gpus)
    return taken


def _overlap(ours: Pools, theirs: Pools) -> bool:
    pairs = ((pool, theirs[name]) for name, pool in ours.items() if name in theirs)
    return any(set(one.cpus) & set(other.cpus) or set(one.gpus) & set(other.gpus) for one, other in pairs)


def _untouched(layout: Layout) -> bool:
    """Whether all of each of its nodes is free."""
    free = {host.name: host.cpus for host in ledger.free(layout.allocation)}
    return all(free.get(host.name) == host.cpus for host, _ in layout.hosts)


def _fills_its_nodes(layout: Layout) -> bool:
    return all(used >= layout.allocation.hosts[node].core_count for node, (_, used) in layout.load.items())


def _scheduler_chooses(usual: Plan) -> bool:
    """Whether the scheduler picks the nodes, and might pick some that are in use without its knowing."""
    return not usual.details.names_hosts and bool(ledger.holdings)


def _place(usual: Plan, batch: bool, besides: list[Holding], others: Collection[Pools] = ()) -> Layout | None:
    details = usual.details
    assert details.layout is not None
    free = ledger.free(details.layout.allocation, besides, others)
    return place_on(free, details.layout, details.isolate, details.binding != "none", batch)


def _hold(layout: Layout) -> Holding:
    """Where the launcher chooses the cores, all of each node is held."""
    memory: collections.Counter[str] = collections.Counter()
    for group in layout.groups:
        if group.memory:
            for span in group.spans:
                memory[layout.allocation.hosts[span.node].name] += span.ranks * group.memory

    def pools() -> dict[str, Pool]:
        return {
            host.name: host.pool or Pool(host.cpus, tuple(range(host.cpus)), tuple(range(host.gpus or 0)))
            for host, _ in layout.hosts
        }

    ranks = {host.name: count for host, count in layout.hosts}
    return ledger.add(_LaunchHolding(pools, ranks, memory, unseen=layout.reserved))
