"""Decides the counts that an expression leaves open: threads, CPUs, and the meaning of ``allranks``."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace

from mpirun_kit.errors import InvalidValue, MPIConfigError
from mpirun_kit.expr.ranks import MPIRank
from mpirun_kit.expr.runner import Stage
from mpirun_kit.expr.words import THREADS, without
from mpirun_kit.launch.allocation import Allocation, count_from
from mpirun_kit.launch.layout import Group, Layout, Span, lay_out, placed

MAX_GROUPS = 10_000


def thread_count(text: str) -> int:
    """The threads that a value of OMP_NUM_THREADS stands for. ``4,2`` is two nested levels."""
    if not re.fullmatch(r"\s*[1-9]\d{0,5}(\s*,\s*[1-9]\d{0,5})*\s*", text):
        raise InvalidValue(f"{THREADS}={text!r} is not a number of threads. Correct it, or give openmp() a count.")
    return math.prod(map(int, text.split(",")))


def serial_threads(stage: Stage, environ: Mapping[str, str], node_size: int) -> int | None:
    """The threads of a serial program, or None if it asks for none."""
    if stage.threads is None:
        return None
    if stated := dict(stage.environ).get(THREADS) or ("" if stage.threads else environ.get(THREADS)):
        return thread_count(stated)
    return stage.threads or max(1, node_size - 1)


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
    groups = [_group(rank, count, stage, environ) for rank, count in runs]
    if stage.job.allranks:
        groups = [_all_ranks(groups[0], runs[0][0], stage, allocation, environ)]
    return _share_out(groups, allocation)


def _group(rank: MPIRank, count: int, stage: Stage, environ: Mapping[str, str]) -> Group:
    """A group whose ``threads`` and ``cpus`` may still be 0, for an even share of the node."""
    own, outer = dict(rank.environ).get(THREADS), dict(stage.environ).get(THREADS)
    if own or (outer and not rank.openmp):
        threads, why = thread_count(own or outer or ""), f".env({THREADS}=...)"
    elif rank.openmp:
        threads, why = rank.openmp, "openmp()"
    elif rank.openmp is None:
        threads, why = 1, Group.why_threads
    elif environ.get(THREADS):
        threads, why = thread_count(environ[THREADS]), f"openmp() with no count takes the inherited {THREADS}"
    else:
        threads, why = rank.cpus_each, "openmp() with no count takes the rank's share of the node"
    nested = own or outer if why.startswith(".env") else None
    variables = without(rank.environ, THREADS) + (((THREADS, nested),) if nested and "," in nested else ())
    cwd = rank.cwd and os.path.join(os.path.abspath(stage.cwd or "."), rank.cwd)
    resources = threads, rank.cpus_each or threads, rank.gpus_each, rank.per_node
    return Group(rank.argv, count, *resources, variables, cwd, rank.fastest, rank.options, why)


def _all_ranks(group: Group, rank: MPIRank, stage: Stage, allocation: Allocation, environ: Mapping[str, str]) -> Group:
    hosts = allocation.hosts
    count = stage.target.total_tasks or count_from(environ, "TOTAL_TASKS") or allocation.tasks
    threads = allocation.threads or 1
    # Where a PBS card names no ompthreads, NCPUS is a whole chunk's CPUs, which the ranks cannot each have.
    plausible = allocation.scheduler != "pbs" or all(threads * host.tasks <= host.cpus for host in hosts)
    if group.why_threads == Group.why_threads and threads > 1 and plausible:
        group = replace(group, threads=threads, cpus=rank.cpus_each or threads, why_threads="the job card, by allranks")
    if not count and allocation.elastic:
        raise MPIConfigError("allranks=True takes its size from the job card. Outside a job, give nodes= (--nodes).")
    if not count:
        for host in hosts:
            gpus = host.gpus // group.gpus if group.gpus and host.gpus is not None else host.cpus
            count += group.per_node or min(host.cpus // (group.cpus or 1), gpus)
    return replace(group, ranks=max(count, 1))


def _share_out(groups: list[Group], allocation: Allocation) -> list[Group]:
    open_ = [group for group in groups if not group.threads and not group.per_node]
    size, nodes = min(host.cpus for host in allocation.hosts), len(allocation.hosts)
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
    group, hosts = groups[0], allocation.hosts
    as_card = stage.job and stage.job.allranks and group.ranks == allocation.tasks and not group.per_node
    if as_card and all(h.tasks * group.cpus <= h.cpus and h.tasks * group.gpus <= (h.gpus or 0) for h in hosts):
        return placed(groups, [[Span(node, host.tasks) for node, host in enumerate(hosts) if host.tasks]], allocation)
    return lay_out(groups, allocation, isolate)
