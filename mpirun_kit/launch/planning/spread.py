"""Decides how full each node may be, so that a launch keeps to cores and to the job card wherever it can."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mpirun_kit.errors import MPITooManyRanks
from mpirun_kit.launch.allocation import Allocation, Host, numbered
from mpirun_kit.launch.layout import Group, Layout, Need, Room, Span, fill, placed
from mpirun_kit.launch.machine.hostlist import MAX_NODES
from mpirun_kit.launch.planning.refusal import arithmetic

Spans = list[list[Span]]


def room_of(host: Host) -> Room:
    return Room(host.core_count, host.gpus, host.memory, host.tasks, host.cpus - host.core_count)


def keeps_to_card(needs: Sequence[Need], tasks: int) -> bool:
    """Whether the card's tasks on each node bind a launch: people spread ranks that way for memory."""
    return sum(need.ranks for need in needs) <= tasks and not any(need.per_node for need in needs)


def spread(needs: Sequence[Need], room: Sequence[Room], isolate: bool, by_card: bool) -> Spans | None:
    """Spans on cores alone if that can be. If not, the nodes take on hardware threads as evenly as can be."""
    if not by_card:
        room = [node._replace(tasks=None) for node in room]

    def attempt(step: int) -> Spans | None:
        """At each step one more node, in turn, opens one more thread."""
        level, ahead = divmod(step, len(room))
        opened = [node.with_threads(level + (index < ahead)) for index, node in enumerate(room)]
        return fill(needs, opened, isolate)

    if spans := fill(needs, room, isolate):
        return spans
    last = len(room) * max((node.threads for node in room), default=0)
    if not last or attempt(last) is None:
        return None
    return attempt(bisect.bisect_left(range(last), True, key=lambda step: attempt(step) is not None))


def lay_out(groups: Sequence[Group], allocation: Allocation, isolate: str = "") -> Layout:
    """Place ``groups``, or refuse with the arithmetic. ``isolate`` is a reason to keep all groups apart."""
    needs, hosts = [group.need for group in groups], allocation.hosts
    if allocation.elastic:
        node = room_of(hosts[0])._replace(tasks=None)
        for size in (node, node.with_threads(node.threads)):
            if spans := fill(needs, [size] * MAX_NODES, bool(isolate)):
                return placed(groups, spans, replace(allocation, hosts=numbered(hosts[0], spans[-1][-1].node + 1)))
        raise MPITooManyRanks(arithmetic(groups, allocation, isolate))
    for candidate in _sizes(allocation):
        room = list(map(room_of, candidate.hosts))
        for by_card in (True, False) if keeps_to_card(needs, allocation.tasks) else (False,):
            if spans := spread(needs, room, bool(isolate), by_card):
                return replace(placed(groups, spans, candidate), overdrawn=candidate is not allocation)
    if allocation.local:
        unbounded = Room(sum(need.ranks * need.cpus for need in needs), hosts[0].gpus, hosts[0].memory)
        if spans := fill([need._replace(per_node=0) for need in needs], [unbounded]):
            return placed(groups, spans, allocation, oversubscribed=True)
    raise MPITooManyRanks(arithmetic(groups, allocation, isolate))


def _sizes(allocation: Allocation) -> Iterator[Allocation]:
    yield allocation
    size = allocation.overdraft
    if any(host.cpus < size and not host.pool for host in allocation.hosts):
        hosts = tuple(replace(host, cpus=size, cores=size) if host.cpus < size else host for host in allocation.hosts)
        yield replace(allocation, hosts=hosts)
