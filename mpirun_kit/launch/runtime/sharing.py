"""Finds a launch its place among the other launches and farms of the job."""

from __future__ import annotations

import collections
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from mpirun_kit.launch.allocation import Pool
from mpirun_kit.launch.layout import Layout
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.planning.beside import first_cores, place_on
from mpirun_kit.launch.runtime.account import Holding, Pools, account
from mpirun_kit.launch.runtime.claims import OwnClaim, claims_in


@dataclass(eq=False, repr=False)
class _LaunchHolding(Holding):
    unseen: bool = False  # by the scheduler, which would let another launch have the same cores


class Place(NamedTuple):
    """``layout`` is None where the usual plan stands. ``crowded`` says that it may meet other work on its cores.

    ``unpinned`` says that it must not keep to those cores, since others may be idle.
    """

    holding: Holding
    layout: Layout | None = None
    crowded: bool = False
    unpinned: bool = False
    claim: OwnClaim | None = None

    def release(self) -> None:
        account.release(self.holding)
        if self.claim is not None:
            self.claim.release()


def claim(usual: Plan, alone: bool, batch: bool, may_wait: bool) -> Place | None:
    """Hold a place for a launch, or return None if it is to wait for one.

    ``alone`` says that the script can start nothing else until it has ended.
    """
    details = usual.details
    assert details.layout is not None
    with account.changed, claims_in(details.layout.allocation) as claims:
        others = [each.pools for each in claims.of_others() if not (each.by_scheduler and details.waits_for_room)]
        meets_others = any(_overlap(_taken(usual, details.layout), pools) for pools in others)
        is_at_risk = meets_others or (others and not details.names_hosts)
        if is_at_risk and details.movable and (beside := _place(usual, batch, [], others)):
            place: Place | None = Place(_hold(beside), beside)
        elif place := _within_this_process(usual, alone, batch, may_wait):
            layout = place.layout or details.layout
            meets_others = any(_overlap(_taken(usual, layout), pools) for pools in others)
            place = place._replace(unpinned=details.movable and (place.unpinned or meets_others))
        if place is None or place.unpinned:
            return place
        by_scheduler = details.waits_for_room and place.layout is None
        return place._replace(claim=claims.make(_taken(usual, place.layout or details.layout), by_scheduler))


def _within_this_process(usual: Plan, alone: bool, batch: bool, may_wait: bool) -> Place | None:
    """A scheduler makes its own launcher wait for room, but knows nothing of the launches that the kit has placed.

    Behind those, the kit must do the waiting.
    """
    details = usual.details
    assert details.layout is not None
    layout = details.layout
    if alone and account.idle:
        return Place(_hold(layout))
    crowded = not _untouched(layout)
    nothing_to_gain = not crowded and _fills_its_nodes(layout) and not _scheduler_chooses(usual)
    if nothing_to_gain or not details.movable:
        return Place(_hold(layout), crowded=crowded)
    if beside := _place(usual, batch, besides=[]):
        return Place(_hold(beside), beside)
    launches = [holding for holding in account.holdings if isinstance(holding, _LaunchHolding)]
    if details.waits_for_room and may_wait and any(holding.unseen for holding in launches):
        farms = [holding for holding in account.holdings if holding not in launches]  # which may never end
        among_farms = _place(usual, batch, besides=farms)
        return Place(_hold(among_farms), among_farms, crowded=True) if among_farms else None
    return Place(_hold(layout), crowded=crowded, unpinned=crowded and not details.waits_for_room)


def _taken(usual: Plan, layout: Layout) -> Pools:
    """The cores that the ranks are pinned to, and their GPUs. Where the scheduler chooses, they may be any."""
    details, taken = usual.details, {}
    for node, runs in layout.shapes.items():
        host = layout.allocation.hosts[node]
        if host.pool is not None:
            cores, gpus = host.pool.cpus, host.pool.gpus
        elif details.waits_for_room or not details.movable:
            cores, gpus = tuple(range(host.cpus)), tuple(range(host.gpus or 0))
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
    free = {host.name: host.cpus for host in account.free(layout.allocation)}
    return all(free.get(host.name) == host.cpus for host, _ in layout.hosts)


def _fills_its_nodes(layout: Layout) -> bool:
    return all(used >= layout.allocation.hosts[node].core_count for node, (_, used) in layout.load.items())


def _scheduler_chooses(usual: Plan) -> bool:
    """Whether the scheduler picks the nodes, and might pick some that are in use without its knowing."""
    return not usual.details.names_hosts and bool(account.holdings)


def _place(usual: Plan, batch: bool, besides: list[Holding], others: Collection[Pools] = ()) -> Layout | None:
    details = usual.details
    assert details.layout is not None
    free = account.free(details.layout.allocation, besides, others)
    return place_on(free, details.layout, details.isolate, details.binding != "none", batch)


def _hold(layout: Layout) -> Holding:
    """Where the launcher chooses the cores, all of each node is held."""
    memory: collections.Counter[str] = collections.Counter()
    for group in layout.groups:
        for span in group.spans if group.memory else ():
            memory[layout.allocation.hosts[span.node].name] += span.ranks * group.memory

    def pools() -> dict[str, Pool]:
        return {
            host.name: host.pool or Pool(host.cpus, tuple(range(host.cpus)), tuple(range(host.gpus or 0)))
            for host, _ in layout.hosts
        }

    ranks = {host.name: count for host, count in layout.hosts}
    return account.add(_LaunchHolding(pools, ranks, memory, unseen=layout.reserved))
