"""How large the nodes are, given what the scheduler, the site and this machine each say."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.cluster.site import Site
from mpirun_kit.expr.commands import Target
from mpirun_kit.placement.allocation import LOCAL, Allocation, Host, count_from, numbered
from mpirun_kit.process import cgroups, devices, topology

ASSUMED_CPUS = 128


@functools.lru_cache(maxsize=4)
def _domains(mask: tuple[int, ...]) -> list[list[list[int]]]:
    return topology.domains(mask)


def own_domains() -> list[list[list[int]]]:
    """The CPUs that this process may use, by NUMA domain and core."""
    return _domains(tuple(topology.allowed()))


def this_machine(environ: Mapping[str, str]) -> Allocation:
    cores = topology.cores(own_domains())
    count = sum(map(len, cores))
    host = Host(os.uname().nodename, count, devices.count(environ), cores=len(cores), memory=cgroups.limit())
    return Allocation(LOCAL, (host,), "this machine")


class NodeShape(NamedTuple):
    """What the site and produtil's variables say of a node."""

    site: Site
    cores: int  # 0 if nobody says
    stated: bool  # ``cores`` is the user's, and beats the scheduler's count
    threads: int  # that the user wants on each core, or 0
    gpus: int | None
    gpu_tiles: int
    memory: int | None

    @classmethod
    def of(cls, site: Site, target: Target, environ: Mapping[str, str], gpu_nodes: bool) -> NodeShape:
        kind = site.gpu_nodes if gpu_nodes and site.gpu_nodes else site
        stated = target.nodesize or count_from(environ, "PRODUTIL_RUN_NODESIZE")
        return cls(
            site=site,
            cores=stated or kind.cores or 0,
            stated=bool(stated),
            threads=target.hyperthreads or count_from(environ, "PRODUTIL_RUN_HYPERTHREADS") or 0,
            gpus=kind.gpus if kind.gpus is not None or not site.gpu_nodes else 0,
            gpu_tiles=site.tiles_shown(environ),
            memory=kind.memory_bytes,
        )

    @property
    def counted_threads(self) -> int:
        """How many hardware threads of a core count as cores."""
        return self.threads or (self.site.hyperthreads if self.site.count_hyperthreads else 1)

    @property
    def usable_threads(self) -> int:
        """How many a launch may use, once all cores are taken."""
        return self.threads or (self.site.hyperthreads if self.site.spare_hyperthreads else self.counted_threads)

    def imagine(self, scheduler: str, nodes: int | None) -> Allocation:
        """Nodes with made-up names: ``nodes`` of them, or as many as a launch needs."""
        origin = "PRODUTIL_RUN_NODESIZE" if self.stated else f"the site {self.site.name}"
        cores = self.cores or ASSUMED_CPUS
        gpus = self.gpus and self.gpus * self.gpu_tiles
        like = Host("", cores * self.usable_threads, gpus, cores=cores * self.counted_threads, memory=self.memory)
        return Allocation(
            scheduler,
            numbered(like, nodes or 1),
            f"nodes as {origin} describes them" if self.cores else f"nodes assumed to have {ASSUMED_CPUS} CPUs",
            counted=bool(self.cores),
            imagined=True,
            elastic=nodes is None,
            threads_per_core=self.site.hyperthreads if _counts_threads(scheduler) else 1,
            by_threads=self.counted_threads > 1,
        )

    def fit(self, job: Allocation) -> Allocation:
        """``job`` with every host's CPUs, cores, GPUs and memory decided."""
        here = job.this_host()
        threaded = _counts_threads(job.scheduler)
        own_memory = cgroups.limit() if here and any(host.memory is None for host in job.hosts) else None
        per_core = self._threads_per_core(job, here) if threaded and job.counted else 1

        @functools.cache
        def sized(host: Host) -> Host:
            if job.local:
                count = self.cores * self.usable_threads or host.cpus
                cores = self.cores or host.core_count
            elif threaded and job.counted:
                cores = host.cores or -(-host.cpus // per_core)
                count = self._of_threads(host, cores)
            else:
                count = self._of_cores(job, host)
                cores = min(self.cores, count) if self.cores else host.cores or _cores_by_this_node(count, here)
            known = self.gpus if host.gpus is None or (job.local and self.gpus is not None) else host.gpus
            return replace(
                host,
                cpus=count,
                cores=count if self.counted_threads > 1 else min(cores, count),
                gpus=known and known * self.gpu_tiles,
                memory=(self.memory if job.local else None) or host.memory or self.memory or own_memory,
            )

        hosts = tuple(replace(sized(replace(host, name="")), name=host.name) for host in job.hosts)
        return replace(
            job,
            hosts=hosts,
            counted=job.counted or bool(self.cores),
            threads_per_core=per_core,
            by_threads=self.counted_threads > 1,
            overdraft=0 if self.stated or not job.overdraft else self.cores or job.overdraft,
            assumed="" if self.stated else job.assumed,
        )

    def _threads_per_core(self, job: Allocation, here: Host | None) -> int:
        if job.hosts[0].cores:
            return job.threads_per_core
        if self.site.hyperthreads > 1 or here is None:
            return self.site.hyperthreads
        return len(topology.siblings(topology.allowed()[0]))

    def _of_threads(self, host: Host, cores: int) -> int:
        """The CPUs to use, where the scheduler counts hardware threads."""
        if self.stated:
            return min(host.cpus, self.cores * self.usable_threads)
        if not self.site.cores or self.site.hyperthreads == 1:
            return host.cpus
        return min(host.cpus, max(max(cores, self.site.cores) * self.usable_threads, host.tasks))

    def _of_cores(self, job: Allocation, host: Host) -> int:
        """The CPUs to use, where the scheduler's count is whatever the centre has set."""
        size = self.cores * self.usable_threads
        if self.stated or (size and not job.counted):
            return size
        count = host.cpus * (self.threads or 1)
        includes_threads = self.site.hyperthreads > 1 and size
        return min(count, max(size, host.tasks)) if includes_threads else count


def _counts_threads(name: str) -> bool:
    return bool((scheduler := registry().scheduler(name)) and scheduler.counts_threads)


def _cores_by_this_node(count: int, here: Host | None) -> int:
    """The cores that ``count`` CPUs lie on, if the job's nodes are like this one."""
    cores = topology.cores(own_domains())
    threads = sum(map(len, cores))
    if here is None or threads == len(cores):
        return count
    confined = threads < (os.cpu_count() or 1)
    return -(-count * len(cores) // threads) if confined or count > threads else min(count, len(cores))
