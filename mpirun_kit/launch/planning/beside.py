"""Places a launch on what is free of a job, and names the cores and GPUs that it then has."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from mpirun_kit.errors import MPITooManyRanks
from mpirun_kit.launch.allocation import Host, Pool
from mpirun_kit.launch.layout import Group, Layout
from mpirun_kit.launch.machine.sizing import own_domains
from mpirun_kit.launch.planning.groups import ranks_that_fit
from mpirun_kit.launch.planning.spread import lay_out
from mpirun_kit.process import cpus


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
    every = cpus.cores(own_domains())
    if len(every) != core_count or sum(sizes) >= len(free):
        return set(free[: sum(sizes)])
    number = {cpu: index for index in free for cpu in every[index]}
    machine = [[core for core in domain if core[0] in number] for domain in own_domains()]
    return {number[cpu] for mask in cpus.share_out(sizes, machine) or () for cpu in mask}
