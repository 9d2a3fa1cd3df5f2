"""Which rank goes on which node. One pure rule serves every launcher.

Groups keep their order and fill nodes in blocks. A group with ranks per node has its nodes to itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from mpirun_kit.errors import MPITooManyRanks
from mpirun_kit.expr.words import Variables
from mpirun_kit.launch.allocation import Allocation, Host
from mpirun_kit.launch.machine.hostlist import MAX_NODES
from mpirun_kit.units import brief, counted


class Need(NamedTuple):
    """What a group asks for. ``per_node`` is 0 for as many as fit."""

    ranks: int
    cpus: int
    gpus: int = 0
    per_node: int = 0


class Span(NamedTuple):
    """A group's ranks on one node, and the first CPU and GPU slots that they take there."""

    node: int
    ranks: int
    cpu: int = 0
    gpu: int = 0


@dataclass(frozen=True)
class Group:
    """Consecutive ranks of one program, with every count decided."""

    argv: tuple[str, ...]
    ranks: int
    threads: int = 1
    cpus: int = 1
    gpus: int = 0
    per_node: int = 0
    environ: Variables = ()
    cwd: str | None = None
    turbo: bool = False
    options: tuple[str, ...] = ()
    why_threads: str = "ranks without openmp() have one thread"
    first: int = 0
    spans: tuple[Span, ...] = ()

    @property
    def need(self) -> Need:
        return Need(self.ranks, self.cpus, self.gpus, self.per_node)

    @property
    def block(self) -> int | None:
        """Ranks on each of its nodes, if that is one number but for a short last node."""
        return block_size([span.ranks for span in self.spans])

    def __str__(self) -> str:
        text = f"{brief(self.argv[0], 60)}: {counted(self.ranks, 'rank')} x {counted(self.cpus, 'CPU')}"
        text += f" and {counted(self.gpus, 'GPU')}" if self.gpus else ""
        return text + (f" at {self.per_node} a node" if self.per_node else "")


@dataclass(frozen=True)
class Layout:
    """Groups with their spans, which index the allocation's hosts."""

    allocation: Allocation
    groups: tuple[Group, ...]
    oversubscribed: bool = False

    @property
    def ranks(self) -> int:
        return sum(group.ranks for group in self.groups)

    @cached_property
    def load(self) -> dict[int, tuple[int, int]]:
        """Ranks and CPUs in use on each node that has any."""
        load: dict[int, tuple[int, int]] = {}
        for group in self.groups:
            for span in group.spans:
                ranks, cpus = load.get(span.node, (0, 0))
                load[span.node] = ranks + span.ranks, cpus + span.ranks * group.cpus
        return load

    @cached_property
    def hosts(self) -> list[tuple[Host, int]]:
        """Each host in use with its number of ranks, in the order of the ranks."""
        return [(self.allocation.hosts[node], ranks) for node, (ranks, _) in self.load.items()]

    @property
    def from_start(self) -> bool:
        """Whether the hosts in use are the job's first ones, so that a launcher need not be told their names."""
        return max(self.load) == len(self.load) - 1 and not self.reserved

    @property
    def reserved(self) -> bool:
        """Whether a farm has set aside particular CPUs, with other tasks running beside them."""
        return self.allocation.hosts[0].pool is not None

    def common(self, attribute: str) -> int | None:
        """The groups' ``cpus``, ``gpus`` or ``threads``, if they all have the same."""
        values: set[int] = {getattr(group, attribute) for group in self.groups}
        return values.pop() if len(values) == 1 else None


def block_size(counts: Sequence[int]) -> int | None:
    """The ranks on each node, if that is one number but for a short last node."""
    return counts[0] if all(count == counts[0] for count in counts[:-1]) and counts[-1] <= counts[0] else None


def fill(
    needs: Sequence[Need], room: Sequence[tuple[int, int | None]], isolate: bool = False
) -> list[list[Span]] | None:
    """Spans for each need on nodes with this many CPUs and GPUs free, or None if they do not fit."""
    result: list[list[Span]] = []
    node = cpu = gpu = 0
    for need in needs:
        alone = isolate or need.per_node
        if alone and cpu:
            node, cpu, gpu = node + 1, 0, 0
        left, spans = need.ranks, []
        while left:
            if node >= len(room):
                return None
            cpus, gpus = room[node]
            count = min(left, (cpus - cpu) // need.cpus)
            if need.gpus and gpus is not None:
                count = min(count, (gpus - gpu) // need.gpus)
            if need.per_node:
                count = wanted if count >= (wanted := min(left, need.per_node)) else 0
            if count > 0:
                spans.append(Span(node, count, cpu, gpu))
                left, cpu, gpu = left - count, cpu + count * need.cpus, gpu + count * need.gpus
            if left or alone:
                node, cpu, gpu = node + 1, 0, 0
        result.append(spans)
    return result


def lay_out(groups: Sequence[Group], allocation: Allocation, isolate: str = "") -> Layout:
    """Place ``groups``, or refuse with the arithmetic. ``isolate`` is a reason to keep all groups apart."""
    needs, hosts = [group.need for group in groups], allocation.hosts
    room = [(host.cpus, host.gpus) for host in hosts]
    spans = fill(needs, room * MAX_NODES if allocation.elastic else room, bool(isolate))
    oversubscribed = spans is None and allocation.scheduler == "local" and not allocation.imagined
    if oversubscribed:
        unbounded = sum(need.ranks * need.cpus for need in needs), hosts[0].gpus
        spans = fill([need._replace(per_node=0) for need in needs], [unbounded])
    if spans is None:
        raise MPITooManyRanks(_arithmetic(groups, allocation, isolate))
    if allocation.elastic:
        allocation = replace(allocation, hosts=imagine(hosts[0], spans[-1][-1].node + 1))
    return placed(groups, spans, allocation, oversubscribed)


def placed(
    groups: Sequence[Group], spans: Sequence[Sequence[Span]], allocation: Allocation, oversubscribed: bool = False
) -> Layout:
    result, first = [], 0
    for group, own in zip(groups, spans, strict=True):
        result.append(replace(group, first=first, spans=tuple(own)))
        first += group.ranks
    return Layout(allocation, tuple(result), oversubscribed)


def imagine(like: Host, count: int) -> tuple[Host, ...]:
    return tuple(Host(f"node{number}", like.cpus, like.gpus) for number in range(1, count + 1))


def _arithmetic(groups: Sequence[Group], allocation: Allocation, isolate: str) -> str:
    hosts = allocation.hosts
    largest = max(hosts, key=lambda host: host.cpus)
    nodes = f"{counted(len(hosts), 'node')} of {'up to ' * (len({h.cpus for h in hosts}) > 1)}{largest.cpus} CPUs"
    wants_gpus = any(group.gpus for group in groups) and largest.gpus is not None
    nodes += f" and {counted(largest.gpus or 0, 'GPU')}" if wants_gpus else ""
    lines = [f"The job does not fit in {allocation.source}: {nodes}, {sum(h.cpus for h in hosts):,} CPUs in all."]
    if allocation.elastic:
        lines = [f"The job does not fit on nodes of {nodes.partition(' of ')[2]} ({allocation.source})."]
    lines += [f"  {group} = {counted(group.ranks * group.cpus, 'CPU')}" for group in groups[:12]]
    total = f"{sum(group.ranks * group.cpus for group in groups):,} CPUs"
    total += f" and {counted(sum(group.ranks * group.gpus for group in groups), 'GPU')}" if wants_gpus else ""
    for group in groups:
        together = min(group.ranks, group.per_node or 1)
        for each, have, unit in ((group.cpus, largest.cpus, "CPU"), (group.gpus, largest.gpus, "GPU")):
            if have is not None and together * each > have:
                sum_ = f"{counted(together, 'rank')} x {counted(each, unit)} = {together * each} on one node"
                cure = "Ask for fewer threads, CPUs, GPUs or ranks a node, or for larger nodes."
                return "\n".join([*lines, f"{group.argv[0]} needs {sum_}, which has {have}. {cure}"])
    spans = fill([group.need for group in groups], [(largest.cpus, largest.gpus)] * MAX_NODES, bool(isolate))
    needed = counted(spans[-1][-1].node + 1, "node") if spans else f"more than the limit of {MAX_NODES:,} nodes"
    apart = isolate or ("a group with .rpn() has its nodes to itself" if any(g.per_node for g in groups) else "")
    lines.append(f"It needs {total} on {needed}{f' ({apart})' if apart else ''}.")
    lines.append("Ask the scheduler for more nodes, or use fewer ranks or threads.")
    if not allocation.counted:
        lines.append("The size of a node is a guess: name a site, or set PRODUTIL_RUN_NODESIZE.")
    return "\n".join(lines)
