"""Finds a launch its place among the others of this process."""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import NamedTuple

from mpirun_kit.launch.allocation import Pool
from mpirun_kit.launch.layout import Layout
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.runtime.account import Holding, account


@dataclass(eq=False, slots=True)
class _LaunchHolding(Holding):
    unseen: bool = False  # by the scheduler, which would let another launch have the same cores


class Place(NamedTuple):
    """``layout`` is None where the usual plan stands. ``crowded`` says that it may meet other work on its cores."""

    holding: Holding
    layout: Layout | None = None
    crowded: bool = False


def claim(usual: Plan, alone: bool, batch: bool, may_wait: bool) -> Place | None:
    """Hold a place for a launch, or return None if it is to wait for one.

    ``alone`` says that the script can start nothing else until it has ended.

    A scheduler makes its own launcher wait for room, but knows nothing of the launches that the kit has placed. Behind
    those, the kit must do the waiting.
    """
    details = usual.details
    assert details.layout is not None
    layout = details.layout
    with account.changed:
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
        return Place(_hold(layout), crowded=crowded)


def _untouched(layout: Layout) -> bool:
    """Whether all of each of its nodes is free."""
    free = {host.name: host.cpus for host in account.free(layout.allocation)}
    return all(free.get(host.name) == host.cpus for host, _ in layout.hosts)


def _fills_its_nodes(layout: Layout) -> bool:
    return all(used >= layout.allocation.hosts[node].core_count for node, (_, used) in layout.load.items())


def _scheduler_chooses(usual: Plan) -> bool:
    """Whether the scheduler picks the nodes, and might pick some that are in use without its knowing."""
    return not usual.details.names_hosts and bool(account.holdings)


def _place(usual: Plan, batch: bool, besides: list[Holding]) -> Layout | None:
    from mpirun_kit.launch.planning.beside import place_on

    details = usual.details
    assert details.layout is not None
    free = account.free(details.layout.allocation, besides)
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
