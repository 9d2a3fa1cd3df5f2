"""What a user should know of a launch that can run, but not quite as they may expect."""

from __future__ import annotations

from collections.abc import Iterator

from mpirun_kit.cluster.machine import Machine
from mpirun_kit.expr.arguments import THREADS
from mpirun_kit.expr.commands import Stage
from mpirun_kit.expr.ranks import distinct
from mpirun_kit.placement.counts import stated_threads
from mpirun_kit.placement.layout import Layout
from mpirun_kit.placement.spread import keeps_to_card
from mpirun_kit.terms import term
from mpirun_kit.units import counted


def warnings(stage: Stage, machine: Machine, layout: Layout) -> Iterator[str]:
    allocation, groups = layout.allocation, layout.groups
    yield allocation.assumed
    yield _overruled_threads(stage, machine) or _overruled_export(machine, layout)
    if layout.overdrawn:
        yield (
            f"The launch uses more CPUs than {allocation.source} asked for, and other jobs may be using them. "
            "Ask for more CPUs on the job card, or for whole nodes."
        )
    if any(group.memory for group in groups) and any(host.memory is None for host, _ in layout.hosts):
        yield f"The nodes' memory is not known, so {term('memory')} spreads nothing. Give 'memory' in a site file."
    by_card = keeps_to_card([group.need for group in groups], allocation.tasks)
    if by_card and (crowded := next(((host, ranks) for host, ranks in layout.hosts if ranks > host.tasks), None)):
        yield (
            f"{crowded[0].name} gets {counted(crowded[1], 'rank')}, and the job card puts {crowded[0].tasks} there: "
            f"the launch fits no other way. Give {term('rpn')} to choose for yourself."
        )
    asked = by_card or allocation.local or layout.reserved or any(group.per_node for group in groups)
    if not asked and not (stage.job and stage.job.allranks):
        yield _shared_cores(layout)


def notes(layout: Layout) -> Iterator[str]:
    if layout.allocation.local and not layout.oversubscribed:
        yield _shared_cores(layout)


def _shared_cores(layout: Layout) -> str:
    for node, (_, cpus) in layout.load.items():
        host = layout.allocation.hosts[node]
        if cpus > host.core_count:
            cure = "Use fewer ranks or threads" + ("." if layout.allocation.local else ", or ask for more cores.")
            cores = counted(host.core_count, "core")
            return f"{cpus} threads share the {cores} of {host.name}, as hardware threads. {cure}"
    return ""


def _overruled_threads(stage: Stage, machine: Machine) -> str:
    """A warning if a value of OMP_NUM_THREADS for the whole launch does not reach some of its ranks."""
    assert stage.job is not None
    own, site = dict(stage.environ).get(THREADS), machine.site
    value, source = (own, term("env")) if own else (site.env.get(THREADS), f"the site {site.name}")
    is_exported = not own and THREADS in machine.environ
    if value and not is_exported:
        for rank in distinct(stage.job.ranks):
            lost = bool(rank.openmp) if own else rank.openmp is None and not stage.job.allranks
            if lost and not stated_threads(rank, stage) and str(rank.openmp or 1) != value:
                gets = f"{rank.argv[0]} gets {counted(rank.openmp or 1, 'thread')}"
                return f"{THREADS}={value} from {source} is overruled: {gets}. Give the count to {term('threads')}."
    return ""


def _overruled_export(machine: Machine, layout: Layout) -> str:
    """A warning if the user has exported a number of threads, and ranks that ask for none get one."""
    value = machine.environ.get(THREADS, "").strip()
    if value in ("", "1") or machine.job.sets_threads:
        return ""
    for group in layout.groups:
        if group.has_default_threads:
            return (
                f"The exported {THREADS}={value} is overruled: {group.argv[0]} gets 1 thread. "
                f"To use it, write {term('inherited threads')}. To say that one is meant, write {term('one thread')}."
            )
    return ""
