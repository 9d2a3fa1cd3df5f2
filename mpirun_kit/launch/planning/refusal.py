"""Says, with the arithmetic, why a launch does not fit."""

from __future__ import annotations

from collections.abc import Sequence

from mpirun_kit.launch.allocation import Allocation, Host
from mpirun_kit.launch.layout import Group, Room, fill
from mpirun_kit.launch.machine.hostlist import MAX_NODES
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
