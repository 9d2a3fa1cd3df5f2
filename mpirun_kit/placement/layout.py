"""Which rank goes on which node. One pure rule serves every launcher.

Groups keep their order and fill nodes in blocks. A group with ranks per node has its nodes to itself.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from mpirun_kit.expr.arguments import Variables
from mpirun_kit.placement.allocation import Allocation, Host
from mpirun_kit.units import brief, counted, size_text


class Need(NamedTuple):
    """What a group asks for. ``per_node`` is 0 for as many as fit."""

    ranks: int
    cpus: int
    gpus: int = 0
    per_node: int = 0
    memory: int = 0


class Room(NamedTuple):
    """What a node offers. None sets no limit. ``threads`` are further CPUs, which share a core with others."""

    cpus: int
    gpus: int | None = None
    memory: int | None = None
    tasks: int | None = None
    threads: int = 0

    def with_threads(self, count: int) -> Room:
        """The room when any rank may have up to ``count`` of the hardware threads."""
        opened = min(count, self.threads)
        return self._replace(cpus=self.cpus + opened, threads=self.threads - opened)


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
    why_threads: str = ""
    first: int = 0
    spans: tuple[Span, ...] = ()
    memory: int = 0  # bytes for each rank
    sets_threads: bool = True  # false leaves OMP_NUM_THREADS unset, and OpenMP takes a thread for each CPU
    has_default_threads: bool = False  # nobody has asked for a number of threads
    prefix: tuple[str, ...] = ()  # words in front of ``argv``
    trusts_exit: bool = False  # its ranks are judged by their exit status alone

    @property
    def need(self) -> Need:
        return Need(self.ranks, self.cpus, self.gpus, self.per_node, self.memory)

    @property
    def block(self) -> int | None:
        """Ranks on each of its nodes, if that is one number but for a short last node."""
        counts = [span.ranks for span in self.spans]
        return counts[0] if all(count == counts[0] for count in counts[:-1]) and counts[-1] <= counts[0] else None

    def __str__(self) -> str:
        text = f"{brief(self.argv[0], 60)}: {counted(self.ranks, 'rank')} x {counted(self.cpus, 'CPU')}"
        text += f" and {counted(self.gpus, 'GPU')}" if self.gpus else ""
        text += f" and {size_text(self.memory)}" if self.memory else ""
        return text + (f" at {self.per_node} a node" if self.per_node else "")


@dataclass(frozen=True)
class Layout:
    """Groups with their spans, which index the allocation's hosts."""

    allocation: Allocation
    groups: tuple[Group, ...]
    oversubscribed: bool = False  # it has more threads than this machine, which has no scheduler, has CPUs
    overdrawn: bool = False  # it uses CPUs that the job did not ask for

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

    @cached_property
    def rank_ranges(self) -> list[tuple[str, range]]:
        """The name of each host in use, with the numbers of its ranks."""
        ends = itertools.accumulate(ranks for _, ranks in self.hosts)
        return [(host.name, range(end - ranks, end)) for (host, ranks), end in zip(self.hosts, ends, strict=True)]

    def host_of(self, rank: int) -> Host:
        return self.hosts[bisect.bisect(self.rank_ranges, rank, key=lambda pair: pair[1].start) - 1][0]

    def group_of(self, rank: int) -> Group:
        return self.groups[bisect.bisect(self.groups, rank, key=lambda group: group.first) - 1]

    @cached_property
    def shapes(self) -> dict[int, list[tuple[int, int, int]]]:
        """For each node in use, runs of its ranks: how many, and the CPUs and GPUs of each."""
        shapes: dict[int, list[tuple[int, int, int]]] = {}
        for group in self.groups:
            for span in group.spans:
                runs = shapes.setdefault(span.node, [])
                earlier = runs.pop()[0] if runs and runs[-1][1:] == (group.cpus, group.gpus) else 0
                runs.append((earlier + span.ranks, group.cpus, group.gpus))
        return shapes

    @cached_property
    def programs(self) -> list[Group]:
        """One group for each program, as it is found and started."""
        return list({(g.prefix, g.argv[0], g.cwd, g.environ): g for g in self.groups}.values())

    @property
    def on_cores(self) -> bool:
        """Whether every CPU in use is a core of its own."""
        return all(cpus <= self.allocation.hosts[node].core_count for node, (_, cpus) in self.load.items())

    @property
    def from_start(self) -> bool:
        """Whether the hosts in use are the job's first ones, so that a launcher need not be told their names."""
        return max(self.load) == len(self.load) - 1 and not self.reserved

    @property
    def reserved(self) -> bool:
        """Whether particular CPUs are set aside for it, with other work running beside them."""
        return self.allocation.hosts[0].pool is not None

    @property
    def common_threads(self) -> int | None:
        """The value of OMP_NUM_THREADS, if one serves the whole launch."""
        return self.common("threads") if all(group.sets_threads for group in self.groups) else None

    def common(self, attribute: str) -> int | None:
        """The groups' ``cpus``, ``gpus`` or ``threads``, if they all have the same."""
        values: set[int] = {getattr(group, attribute) for group in self.groups}
        return values.pop() if len(values) == 1 else None


def fill(needs: Sequence[Need], room: Sequence[Room], isolate: bool = False) -> list[list[Span]] | None:
    """Spans for each need on nodes with this much room, or None if they do not fit."""
    result: list[list[Span]] = []
    node = cpu = gpu = memory = ranks = 0  # the node being filled, and what is taken of it
    for need in needs:
        alone = isolate or need.per_node
        if alone and ranks:
            node += 1
            cpu = gpu = memory = ranks = 0
        left, spans = need.ranks, []
        while left:
            if node >= len(room):
                return None
            free = room[node]
            cpus = free.cpus + (free.threads if need.per_node else 0)
            count = min(left, (cpus - cpu) // need.cpus)
            if need.gpus and free.gpus is not None:
                count = min(count, (free.gpus - gpu) // need.gpus)
            if need.memory and free.memory is not None:
                count = min(count, (free.memory - memory) // need.memory)
            if free.tasks is not None:
                count = min(count, free.tasks - ranks)
            if need.per_node:
                count = wanted if count >= (wanted := min(left, need.per_node)) else 0
            if count > 0:
                spans.append(Span(node, count, cpu, gpu))
                left -= count
                ranks += count
                cpu += count * need.cpus
                gpu += count * need.gpus
                memory += count * need.memory
            if left or alone:
                node += 1
                cpu = gpu = memory = ranks = 0
        result.append(spans)
    return result


def placed(
    groups: Sequence[Group], spans: Sequence[Sequence[Span]], allocation: Allocation, oversubscribed: bool = False
) -> Layout:
    result, first = [], 0
    for group, own in zip(groups, spans, strict=True):
        result.append(replace(group, first=first, spans=tuple(own)))
        first += group.ranks
    return Layout(allocation, tuple(result), oversubscribed)
