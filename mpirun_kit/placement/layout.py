"""How many threads, CPUs and ranks a launch has, and which rank goes on which node, or why it does not fit.

Groups keep their order and fill nodes in blocks. A group with ranks per node has its nodes to itself. A launch keeps
to cores and to the job card wherever it can.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from mpirun_kit.errors import InvalidValue, MPIConfigError, MPITooManyRanks, term
from mpirun_kit.expr.arguments import THREADS, Variables, without
from mpirun_kit.expr.commands import Stage
from mpirun_kit.expr.ranks import MPIRank
from mpirun_kit.placement.allocation import MAX_NODES, Allocation, Host, count_from, numbered
from mpirun_kit.units import brief, counted, size_text

_MAX_GROUPS_SHOWN = 12

MAX_GROUPS = 10_000
AS_INHERITED = "(as inherited)"  # a rank's OMP_NUM_THREADS under -t env
SPARES = "MPIRUN_KIT_SPARES"  # which a card with spares exports, as spares:1,nodes:3,ranks:16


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

    argv: tuple[str, ...]  # for messages. ``Line.program`` writes the real words
    ranks: int
    threads: int = 1  # this and the next two are for each rank
    cpus: int = 1
    gpus: int = 0
    per_node: int = 0  # the user's ``.rpn()``, if any
    environ: Variables = ()
    cwd: str | None = None
    turbo: bool = False
    options: tuple[str, ...] = ()
    why_threads: str = ""
    first: int = 0  # the number of its first rank
    spans: tuple[Span, ...] = ()  # one for each of its nodes
    memory: int = 0  # bytes for each rank
    sets_threads: bool = True  # false leaves OMP_NUM_THREADS unset, and OpenMP takes a thread for each CPU
    has_default_threads: bool = False  # nobody has asked for a number of threads
    prefix: tuple[str, ...] = ()  # words in front of ``argv``
    trusts_exit: bool = False  # its ranks are judged by their exit status alone

    @property
    def need(self) -> Need:
        return Need(self.ranks, self.cpus, self.gpus, self.per_node, self.memory)

    @property
    def why_cpus(self) -> str:
        return term("cpus") if self.cpus != self.threads else f"a CPU for each thread; {self.why_threads}"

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
    skips_hosts: bool = False  # its allocation is not the job's first hosts in their order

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
        return max(self.load) == len(self.load) - 1 and not (self.reserved or self.skips_hosts)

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


Spans = list[list[Span]]  # for each group


def fill(needs: Sequence[Need], room: Sequence[Room], isolate: bool = False) -> Spans | None:
    """Spans for each need on nodes with this much room, or None if they do not fit."""
    result: Spans = []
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


def placed(groups: Sequence[Group], spans: Spans, allocation: Allocation) -> Layout:
    """The layout in which each group has its spans."""
    result, first = [], 0
    for group, own in zip(groups, spans, strict=True):
        result.append(replace(group, first=first, spans=tuple(own)))
        first += group.ranks
    return Layout(allocation, tuple(result))


def arithmetic(groups: Sequence[Group], allocation: Allocation, isolate: str) -> str:
    """The sums that show why a launch does not fit."""
    hosts = allocation.hosts
    most_gpus = max((host.gpus for host in hosts if host.gpus is not None), default=None)
    most_memory = max((host.memory for host in hosts if host.memory), default=None)
    largest = Room(max(host.cpus for host in hosts), most_gpus, most_memory)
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
    room = f"on nodes of {size} ({allocation.source})"
    if not allocation.elastic:
        in_all = amounts(*(sum(getattr(host, name) or 0 for host in hosts) for name in ("cpus", "gpus", "memory")))
        room = f"in {allocation.source}: {counted(len(hosts), 'node')} of {size}, {in_all} in all"
    lines = [f"The job does not fit {room}."]
    needs = [(group.ranks * group.cpus, group.ranks * group.gpus, group.ranks * group.memory) for group in groups]
    lines += [f"  {group} = {amounts(*need)}" for group, need in zip(groups[:_MAX_GROUPS_SHOWN], needs, strict=False)]
    if too_large := next(filter(None, (_beyond_a_node(group, largest) for group in groups)), None):
        return "\n".join([*lines, too_large])
    total = amounts(*map(sum, zip(*needs, strict=True)))
    spans = fill([group.need for group in groups], [largest] * MAX_NODES, bool(isolate))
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


def _beyond_a_node(group: Group, largest: Room) -> str | None:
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
            return replace(placed(groups, spans, allocation), oversubscribed=True)
    raise MPITooManyRanks(arithmetic(groups, allocation, isolate))


def _sizes(allocation: Allocation) -> Iterator[Allocation]:
    yield allocation
    size = allocation.overdraft
    if any(host.cpus < size and not host.pool for host in allocation.hosts):
        hosts = tuple(replace(host, cpus=size, cores=size) if host.cpus < size else host for host in allocation.hosts)
        yield replace(allocation, hosts=hosts)


def thread_count(text: str) -> int:
    """The threads that a value of OMP_NUM_THREADS stands for. ``4,2`` is two nested levels."""
    if not re.fullmatch(r"\s*[1-9]\d{0,5}(\s*,\s*[1-9]\d{0,5})*\s*", text):
        raise InvalidValue(
            f"{THREADS}={text!r} is not a number of threads. Correct it, or give {term('threads')} a count."
        )
    return math.prod(map(int, text.split(",")))


def serial_threads(stage: Stage, environ: Mapping[str, str], node_size: int) -> int | None:
    """The threads of a serial program, or None if it asks for none."""
    if stage.threads is None:
        return None
    if stated := dict(stage.environ).get(THREADS) or ("" if stage.threads else environ.get(THREADS)):
        return thread_count(stated)
    return stage.threads or max(1, node_size - 1)


def without_spares(allocation: Allocation, nodes: int, environ: Mapping[str, str]) -> Allocation:
    """The job as its card would be with no spares, from which open counts are decided.

    A job inherits the variable from the one that submits it, so it holds only for a job of so many ``nodes``.
    """
    if not (text := environ.get(SPARES, "").strip()):
        return allocation
    if (card := re.fullmatch(r"(?:spares:)?(\d{1,9})(?:,nodes:(\d{1,9}),ranks:(\d{1,9}))?", text)) is None:
        raise InvalidValue(f"{SPARES}={text!r} is not a number of nodes, nor what a card exports. Correct or unset it.")
    if not int(card[1]) < int(card[2] or nodes) == nodes:
        return allocation
    hosts, left = [], int(card[3] or allocation.tasks)
    for host in allocation.hosts[: nodes - int(card[1])]:
        hosts.append(replace(host, tasks=min(host.tasks, left), threads=host.threads[:left]))
        left -= hosts[-1].tasks
    return replace(allocation, hosts=tuple(hosts))


def groups_of(stage: Stage, allocation: Allocation, environ: Mapping[str, str]) -> list[Group]:
    """The launch's groups, not yet placed."""
    assert stage.job is not None
    runs = list(itertools.islice(stage.job.ranks.groups(), MAX_GROUPS + 1))
    if not runs:
        raise MPIConfigError("The launch has no ranks: every group was multiplied by 0.")
    if len(runs) > MAX_GROUPS:
        raise MPIConfigError(
            f"The launch has more than {MAX_GROUPS:,} groups of ranks. Keep equal ranks together, "
            "as in a*n + b*n rather than (a + b)*n, or use a Farm."
        )
    inherited = environ.get(THREADS)
    if allocation.sets_threads:  # a default for a whole chunk, which its ranks cannot each have
        environ = {name: value for name, value in environ.items() if name != THREADS}
        environ |= {THREADS: str(allocation.threads)} if allocation.threads else {}
    groups = [_group(rank, count, stage, environ, inherited) for rank, count in runs]
    if stage.job.allranks:
        groups = _all_ranks(groups[0], runs[0][0], stage, allocation, environ)
    return _share_out(groups, allocation)


def stated_threads(rank: MPIRank, stage: Stage) -> str | None:
    """The value of OMP_NUM_THREADS from ``.env()`` that holds for a rank."""
    return dict(rank.environ).get(THREADS) or (None if rank.openmp else dict(stage.environ).get(THREADS))


def _group(rank: MPIRank, count: int, stage: Stage, environ: Mapping[str, str], inherited: str | None) -> Group:
    """A group whose ``threads`` and ``cpus`` may still be 0, for an even share of the node."""
    stated = stated_threads(rank, stage)
    left_unset = stated == AS_INHERITED and not inherited
    if left_unset:
        threads, why = rank.cpus_each or 1, f"-t env leaves {THREADS} unset"
    elif stated == AS_INHERITED and inherited:
        stated = inherited
        threads, why = thread_count(inherited), f"-t env takes the inherited {THREADS}"
    elif stated:
        threads = thread_count(stated)
        why = f"{THREADS} in {term('env')}"
    elif rank.openmp:
        threads, why = rank.openmp, term("threads")
    elif rank.openmp is None:
        threads, why = 1, f"ranks without {term('threads')} have one thread"
    elif environ.get(THREADS):
        threads, why = thread_count(environ[THREADS]), f"openmp() with no count takes the inherited {THREADS}"
    else:
        threads, why = rank.cpus_each, "openmp() with no count takes the rank's share of the node"
    nested = ((THREADS, stated),) if stated and "," in stated else ()
    return Group(
        argv=rank.argv,
        prefix=rank.prefix_words,
        ranks=count,
        threads=threads,
        cpus=rank.cpus_each or threads,
        gpus=rank.gpus_each,
        memory=rank.memory_each,
        per_node=rank.per_node,
        environ=without(rank.environ, THREADS) + nested,
        cwd=rank.cwd and os.path.join(os.path.abspath(stage.cwd or "."), rank.cwd),
        turbo=rank.fastest,
        options=rank.options,
        trusts_exit=rank.trusts_exit,
        why_threads=why,
        sets_threads=not left_unset,
        has_default_threads=not stated and rank.openmp is None,
    )


def ranks_that_fit(host: Host, cpus: int, gpus: int, memory: int) -> int:
    limits = [host.cpus // cpus]
    if gpus and host.gpus is not None:
        limits.append(host.gpus // gpus)
    if memory and host.memory is not None:
        limits.append(host.memory // memory)
    return min(limits)


def _all_ranks(
    group: Group, rank: MPIRank, stage: Stage, allocation: Allocation, environ: Mapping[str, str]
) -> list[Group]:
    """One group, or one for each run of the card's tasks that have the same threads."""
    hosts = allocation.hosts
    count = stage.target.total_tasks or count_from(environ, "TOTAL_TASKS") or allocation.stated_tasks
    if not count and allocation.elastic:
        raise MPIConfigError(
            f"{term('allranks')} takes its size from the job card. Outside a job, give {term('nodes')}."
        )

    def with_threads(threads: int) -> Group:
        decided = rank.openmp is not None or stated_threads(rank, stage) if group.sets_threads else rank.cpus_each
        if decided or threads == 1:
            return group
        why = f"the job card, by {term('allranks')}"
        cpus = rank.cpus_each or threads
        return replace(group, threads=threads, cpus=cpus, why_threads=why, has_default_threads=False)

    each = [threads for host in hosts for threads in host.threads]
    if each and len(each) == count:
        runs = itertools.groupby(map(functools.cache(with_threads), each))
        return [replace(alike, ranks=len(list(run))) for alike, run in runs]
    group = with_threads(allocation.threads or (min(each, default=1) if count < len(each) else 1))
    room = (group.per_node or ranks_that_fit(host, group.cpus or 1, group.gpus, group.memory) for host in hosts)
    return [replace(group, ranks=count or max(1, sum(room)))]


def _share_out(groups: list[Group], allocation: Allocation) -> list[Group]:
    open_ = [group for group in groups if not group.threads and not group.per_node]
    size = min(host.core_count for host in allocation.hosts)
    nodes = len(allocation.hosts)
    nodes = max(1, nodes - sum(math.ceil(group.ranks / group.per_node) for group in groups if group.per_node))
    taken = sum(group.ranks * group.cpus for group in groups if not group.per_node)
    crowd = max(1, math.ceil(sum(group.ranks for group in open_) / nodes))
    spare = size - math.ceil(taken / nodes)

    def shared(group: Group) -> Group:
        threads = max(1, size // group.per_node if group.per_node else spare // crowd)
        return replace(group, threads=threads, cpus=threads)

    return [group if group.threads else shared(group) for group in groups]


def layout_of(stage: Stage, groups: list[Group], allocation: Allocation, isolate: str) -> Layout:
    """Place the groups. ``allranks`` keeps the card's ranks per node where it has the card's count."""
    whole_card = sum(group.ranks for group in groups) == allocation.tasks and not groups[0].per_node
    if stage.job and stage.job.allranks and whole_card:
        # The card's own tasks may use all of their node, hardware threads too.
        room = [room_of(host).with_threads(host.cpus) for host in allocation.hosts]
        if spans := fill([group.need for group in groups], room):
            return placed(groups, spans, allocation)
    return lay_out(groups, allocation, isolate)
