"""Decides the counts that an expression leaves open: threads, CPUs, and the meaning of ``allranks``."""

import functools
import itertools
import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace

from mpirun_kit.errors import InvalidValue, MPIConfigError, term
from mpirun_kit.expr.arguments import THREADS, without
from mpirun_kit.expr.commands import Stage
from mpirun_kit.expr.ranks import MPIRank
from mpirun_kit.placement.allocation import Allocation, Host, count_from
from mpirun_kit.placement.layout import Group, Layout, fill, lay_out, placed, room_of

MAX_GROUPS = 10_000
AS_INHERITED = "(as inherited)"  # a rank's OMP_NUM_THREADS under -t env
SPARES = "MPIRUN_KIT_SPARES"  # which a card with spares exports, as spares:1,nodes:3,ranks:16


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
