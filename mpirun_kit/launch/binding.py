"""Decides whether ranks can be pinned, and whether a launcher can be trusted to do it."""

import os

from mpirun_kit.cluster.machine import Machine, own_domains
from mpirun_kit.cluster.plugin_api.launcher import Request
from mpirun_kit.errors import term
from mpirun_kit.placement.allocation import Host
from mpirun_kit.placement.layout import Layout
from mpirun_kit.process import devices, topology
from mpirun_kit.units import counted


def bind(request: Request, machine: Machine) -> tuple[str, str]:
    """Set the request's ``binding`` and the three flags after it. Return a warning and a note, which may be empty."""
    layout, site = request.layout, request.site
    allocation = layout.allocation
    if request.agents or request.unpinned or any(host.pool and not host.pool.slots for host, _ in layout.hosts):
        return "", ""
    if layout.oversubscribed:
        used, host = layout.load[0][1], allocation.hosts[0]
        cause = f"{counted(used, 'CPU')} are asked for, and this machine has {host.cpus}"
        cause = cause if used > host.cpus else f"{term('rpn')} asks for more nodes than this one machine"
        return f"Oversubscribed: {cause}. All ranks run here, unpinned.", ""
    here = None if allocation.imagined or layout.reserved else allocation.this_host()
    if here is not None:
        # In a job, this process may have less than the ranks will.
        usable = len(topology.allowed()) if allocation.local else os.cpu_count() or 1
        if usable < here.cpus:
            cause = f"{here.cpus} CPUs are counted on {here.name}, but only {usable} can be used. Ranks run unpinned."
            return "" if site.binding == "none" else cause, ""
        if not request.launcher.scheduler and _shares_unconfined(machine):
            note = "The job has only part of each node, and the scheduler does not say which CPUs. Ranks run unpinned."
            return "", note
        _by_this_node(request, here)
    elif not layout.reserved:
        _by_site(request)
    request.binding = site.binding
    request.near_gpus &= site.binding != "none"
    request.plain_nodes &= request.whole_domains and not request.near_gpus
    return "", ""


def _by_this_node(request: Request, here: Host) -> None:
    layout, domains = request.layout, own_domains()
    fits = all(used <= len(topology.cores(domains)) for _, used in layout.load.values())
    request.whole_domains = not fits or _order_is_best(layout, domains)
    if domains[1:] and any(group.gpus for group in layout.groups):
        gpu_nodes = devices.numa_nodes(request.site.gpu_variable, request.facts.environ)
        request.near_gpus = any(node is not None for node in gpu_nodes)
    alike = all(host.cpus == here.cpus for host, _ in layout.hosts)
    request.plain_nodes = len(topology.allowed()) == (os.cpu_count() or 1) and alike and fits


def _by_site(request: Request) -> None:
    """Set the flags for nodes that cannot be looked at."""
    layout, site = request.layout, request.site
    has_gpus = any(group.gpus for group in layout.groups)
    count = (site.gpu_nodes if has_gpus and site.gpu_nodes else site).numa_domains
    cores = layout.allocation.hosts[0].core_count
    domains = [[[core] for core in range(cores) if core * count // cores == index] for index in range(count)]
    request.whole_domains = count == 1 or not layout.on_cores or _order_is_best(layout, domains)
    request.near_gpus = has_gpus and count > 1
    request.plain_nodes = layout.allocation.imagined and layout.on_cores


def _shares_unconfined(machine: Machine) -> bool:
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
