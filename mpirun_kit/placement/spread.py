"""Decides how full each node may be, and says with the arithmetic why a launch does not fit.

A launch keeps to cores and to the job card wherever it can.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mpirun_kit.errors import MPITooManyRanks
from mpirun_kit.placement.allocation import MAX_NODES, Allocation, Host, numbered
from mpirun_kit.placement.layout import Group, Layout, Need, Room, Span, fill, placed
from mpirun_kit.terms import term
from mpirun_kit.units import counted, size_text

_MAX_GROUPS_SHOWN = 12


def arithmetic(groups: Sequence[Group], allocation: Allocation, isolate: str) -> str:
    hosts = allocation.hosts
    largest = Host(
        "",
        max(host.cpus for host in hosts),
        max((host.gpus for host in hosts if host.gpus is not None), default=None),
        memory=max((host.memory for host in hosts if host.memory), default=None),
    )
    with_gpus = any(group.gpus for group in groups) and largest.gpus is not None
    with_memory = any(group.memory for group in groups) and largest.memory is not None

    def amounts(cpus: int, gpus: int | None, memory: int | None) -> str:
        parts = [counted(cpus, "CPU")]
        if with_gpus:
            parts.append(counted(gpus or 0, "GPU"))
        if with_memory:
            parts.append(f"{size_text(memory or 0)} of memory")
        return " and ".join(parts)

    alike = len({(host.cpus, host.gpus, host.memory) for host in hosts}) == 1
    size = ("" if alike else "up to ") + amounts(largest.cpus, largest.gpus, largest.memory)
    if allocation.elastic:
        lines = [f"The job does not fit on nodes of {size} ({allocation.source})."]
    else:
        in_all = amounts(*(sum(getattr(host, name) or 0 for host in hosts) for name in ("cpus", "gpus", "memory")))
        lines = [
            f"The job does not fit in {allocation.source}: {counted(len(hosts), 'node')} of {size}, {in_all} in all."
        ]
    for group in groups[:_MAX_GROUPS_SHOWN]:
        lines.append(
            f"  {group} = {amounts(group.ranks * group.cpus, group.ranks * group.gpus, group.ranks * group.memory)}"
        )
    if too_large := next(filter(None, (_beyond_a_node(group, largest) for group in groups)), None):
        return "\n".join([*lines, too_large])
    total = amounts(*(sum(g.ranks * getattr(g, name) for g in groups) for name in ("cpus", "gpus", "memory")))
    room = Room(largest.cpus, largest.gpus, largest.memory)
    spans = fill([group.need for group in groups], [room] * MAX_NODES, bool(isolate))
    needed = counted(spans[-1][-1].node + 1, "node") if spans else f"more than the limit of {MAX_NODES:,} nodes"
    apart = isolate
    if not apart and any(group.per_node for group in groups):
        apart = f"a group with {term('rpn')} has its nodes to itself"
    lines.append(f"It needs {total} on {needed}{'' if alike else ' like the largest'}{f' ({apart})' if apart else ''}.")
    lines.append(
        f"Ask the scheduler for more nodes{' or memory' if with_memory else ''}, or use fewer ranks or threads."
    )
    if not allocation.counted:
        lines.append("The size of a node is a guess: name a site, or set PRODUTIL_RUN_NODESIZE.")
    return "\n".join(lines)


def _beyond_a_node(group: Group, largest: Host) -> str | None:
    """Why the ranks of ``group`` that must be together fit on no node, if so."""
    together = min(group.ranks, group.per_node or 1)
    start = f"{group.argv[0]} needs {counted(together, 'rank')} x"
    cure = "Ask for less for each rank, for fewer ranks a node, or for larger nodes."
    for each, have, unit in ((group.cpus, largest.cpus, "CPU"), (group.gpus, largest.gpus, "GPU")):
        if have is not None and together * each > have:
            return f"{start} {counted(each, unit)} = {together * each} on one node, which has {have}. {cure}"
    if largest.memory and together * group.memory > largest.memory:
        each_text, wanted, have_text = map(size_text, (group.memory, together * group.memory, largest.memory))
        return f"{start} {each_text} = {wanted} of memory on one node, which has {have_text}. {cure}"
    return None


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
