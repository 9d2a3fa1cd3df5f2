"""Decides whether ranks can be pinned, and whether a launcher can be trusted to do it."""

from __future__ import annotations

import os
from typing import NamedTuple

from mpirun_kit.launch.launcher import Launcher
from mpirun_kit.launch.layout import Layout
from mpirun_kit.launch.machine.choice import Machine
from mpirun_kit.launch.machine.sizing import own_domains
from mpirun_kit.process import cpus
from mpirun_kit.units import counted


class Binding(NamedTuple):
    """``style`` is the site's binding, or none. ``Request`` describes the two flags."""

    style: str
    plain_nodes: bool = False
    whole_domains: bool = True
    warning: str = ""
    note: str = ""


def binding_for(layout: Layout, machine: Machine, launcher: Launcher) -> Binding:
    allocation, style = layout.allocation, machine.site.binding
    if any(host.pool and not host.pool.slots for host, _ in layout.hosts):
        return Binding("none")
    if layout.oversubscribed:
        used, host = layout.load[0][1], allocation.hosts[0]
        cause = f"{counted(used, 'CPU')} are asked for, and this machine has {host.cpus}"
        cause = cause if used > host.cpus else ".rpn() asks for more nodes than this one machine"
        return Binding("none", warning=f"Oversubscribed: {cause}. All ranks run here, unpinned.")
    if allocation.imagined or layout.reserved or (here := allocation.this_host()) is None:
        return Binding(style, plain_nodes=allocation.imagined and layout.on_cores)
    mask, installed = cpus.allowed(), os.cpu_count() or 1
    usable = len(mask) if allocation.local else installed  # in a job, this process may have less than the ranks will
    if usable < here.cpus:
        cause = f"{here.cpus} CPUs are counted on {here.name}, but only {usable} can be used. Ranks run unpinned."
        return Binding("none", warning="" if style == "none" else cause)
    if not hasattr(os, "sched_setaffinity"):
        return Binding("none")
    if not launcher.scheduler and shares_unconfined(machine):
        note = "The job has only part of each node, and the scheduler does not say which CPUs. Ranks run unpinned."
        return Binding("none", note=note)
    machine_here = own_domains()
    shapes = {tuple(runs) for runs in layout.sizes.values()}
    nodes = [[size for count, size in runs for _ in range(count)] for runs in shapes]
    fits = all(sum(sizes) <= len(cpus.cores(machine_here)) for sizes in nodes)
    whole_domains = not fits or all(_order_is_best(sizes, machine_here) for sizes in nodes)
    alike = all(host.cpus == here.cpus for host, _ in layout.hosts)
    return Binding(style, len(mask) == installed and alike and fits and whole_domains, whole_domains)


def shares_unconfined(machine: Machine) -> bool:
    """Whether other jobs may use the same CPUs. If each pinned its ranks, all would take the node's first cores."""
    job = machine.job
    if job.local or job.whole_nodes or not job.counted or (here := job.this_host()) is None:
        return False
    unconfined = len(cpus.allowed()) == os.cpu_count()
    return unconfined and here.cpus < min(len(cpus.cores(own_domains())), machine.site.cores or here.cpus + 1)


def _order_is_best(sizes: list[int], machine: list[list[list[int]]]) -> bool:
    best = cpus.share_out(sizes, machine) or []
    return cpus.splits(cpus.in_order(sizes, machine), machine) <= cpus.splits(best, machine)
