"""Decides whether ranks can be pinned, and whether a launcher can be trusted to do it."""

import os
from typing import NamedTuple

from mpirun_kit.cluster.machine import Machine
from mpirun_kit.cluster.plugin_api.launcher import Launcher
from mpirun_kit.cluster.sizing import own_domains
from mpirun_kit.placement.layout import Layout
from mpirun_kit.process import devices, topology
from mpirun_kit.terms import term
from mpirun_kit.units import counted


class Binding(NamedTuple):
    """How a launch's ranks are pinned.

    ``style`` is the site's binding, or none. ``Request`` describes the three flags.
    """

    style: str
    plain_nodes: bool = False
    whole_domains: bool = True
    warning: str = ""
    note: str = ""
    near_gpus: bool = False


def binding_for(layout: Layout, machine: Machine, launcher: Launcher) -> Binding:
    allocation, style = layout.allocation, machine.site.binding
    if any(host.pool and not host.pool.slots for host, _ in layout.hosts):
        return Binding("none")
    if layout.oversubscribed:
        used, host = layout.load[0][1], allocation.hosts[0]
        cause = f"{counted(used, 'CPU')} are asked for, and this machine has {host.cpus}"
        cause = cause if used > host.cpus else f"{term('rpn')} asks for more nodes than this one machine"
        return Binding("none", warning=f"Oversubscribed: {cause}. All ranks run here, unpinned.")
    has_gpus = any(group.gpus for group in layout.groups)
    if layout.reserved:
        return Binding(style)
    if allocation.imagined or (here := allocation.this_host()) is None:
        return _by_site(layout, machine, has_gpus)
    mask = topology.allowed()
    installed = os.cpu_count() or 1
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
    fits = all(used <= len(topology.cores(machine_here)) for _, used in layout.load.values())
    whole_domains = not fits or _order_is_best(layout, machine_here)
    alike = all(host.cpus == here.cpus for host, _ in layout.hosts)
    gpu_nodes = devices.numa_nodes(machine.site.gpu_variable, machine.environ) if has_gpus and machine_here[1:] else []
    near_gpus = style != "none" and any(node is not None for node in gpu_nodes)
    plain_nodes = len(mask) == installed and alike and fits and whole_domains and not near_gpus
    return Binding(style, plain_nodes, whole_domains, near_gpus=near_gpus)


def _by_site(layout: Layout, machine: Machine, has_gpus: bool) -> Binding:
    """For nodes that cannot be looked at."""
    site, allocation = machine.site, layout.allocation
    count = (site.gpu_nodes if has_gpus and site.gpu_nodes else site).numa_domains
    cores = allocation.hosts[0].core_count
    domains = [[[core] for core in range(cores) if core * count // cores == index] for index in range(count)]
    whole_domains = count == 1 or not layout.on_cores or _order_is_best(layout, domains)
    near_gpus = has_gpus and count > 1 and site.binding != "none"
    plain_nodes = allocation.imagined and layout.on_cores and whole_domains and not near_gpus
    return Binding(site.binding, plain_nodes, whole_domains, near_gpus=near_gpus)


def shares_unconfined(machine: Machine) -> bool:
    """Whether other jobs may use the same CPUs. If each pinned its ranks, all would take the node's first cores."""
    job = machine.job
    if job.local or job.whole_nodes or not job.counted or (here := job.this_host()) is None:
        return False
    unconfined = len(topology.allowed()) == os.cpu_count()
    return unconfined and here.cpus < min(len(topology.cores(own_domains())), machine.site.cores or here.cpus + 1)


def _order_is_best(layout: Layout, machine: list[list[list[int]]]) -> bool:
    """Whether ranks that take cores in order are split over domains no more than they must be."""
    for runs in {tuple(runs) for runs in layout.shapes.values()}:
        sizes = [size for count, size, _ in runs for _ in range(count)]
        best = topology.share_out(sizes, machine) or []
        if topology.splits(topology.in_order(sizes, machine), machine) > topology.splits(best, machine):
            return False
    return True
