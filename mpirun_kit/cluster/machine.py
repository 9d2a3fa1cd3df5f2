"""Chooses the site, the allocation and the launcher, sizes the nodes, and tells if this process is already a rank.

Precedence: argument, environment, site file, detection.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from mpirun_kit.cluster.facts import Facts, Program
from mpirun_kit.cluster.plugin_api.launcher import Detection, Enclosing, Launcher
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.cluster.plugin_api.scheduler import Scheduler
from mpirun_kit.cluster.site import Site
from mpirun_kit.cluster.site_files import choose_site
from mpirun_kit.errors import InvalidValue, MPIDisabled, PluginError, SiteError, term
from mpirun_kit.expr.commands import Target
from mpirun_kit.placement.allocation import LOCAL, MAX_NODES, Allocation, Host, count_from, numbered
from mpirun_kit.process import cgroups, devices, topology
from mpirun_kit.process.variables import is_listed
from mpirun_kit.units import size, whole

RANKS = "MPIRUN_KIT_RANKS"  # the size of a launch whose launcher does not tell its ranks
TASK = "MPIRUN_KIT_TASK"  # set in a farm's tasks
DEPTH = "INSIDE_APRUN"  # produtil's count of the launches that a process is inside

ASSUMED_CPUS = 128


def without_left_overs(environ: Mapping[str, str]) -> Mapping[str, str]:
    """Leave out the variables of the launch or task that submitted this job, or of its interactive shell."""
    marked = [launcher for launcher in registry().launchers() if launcher.enclosing(environ)]
    own = [name for name in (RANKS, TASK, DEPTH) if name in environ]
    scheduler = registry().job_scheduler(environ) if marked or own else None
    first = scheduler.first_environ(environ) if scheduler else None
    if first is None:
        return environ
    stale = [launcher for launcher in marked if _inherited(launcher, environ, first)]
    listed = (*own, *(entry for launcher in stale for entry in _marks(launcher)))
    return {
        name: value for name, value in environ.items() if not (is_listed(name, listed) and first.get(name) == value)
    }


def _inherited(launcher: Launcher, environ: Mapping[str, str], first: Mapping[str, str]) -> bool:
    now = launcher.enclosing(environ)
    return first is environ or (now is not None and not now.connected and now == launcher.enclosing(first))


def _marks(launcher: Launcher) -> tuple[str, ...]:
    return launcher.launch_variables or tuple(filter(None, (launcher.rank_variable, launcher.size_variable)))


def enclosing_rank(environ: Mapping[str, str]) -> Enclosing | None:
    """The launch that started this process, if one did."""
    environ = without_left_overs(environ)
    # A scheduler's launcher may have started the daemons of an mpiexec, whose word then counts.
    launchers = sorted(registry().launchers(), key=lambda launcher: bool(launcher.scheduler))
    found = [claim for launcher in launchers if (claim := launcher.enclosing(environ))]
    stated = int(environ[RANKS]) if environ.get(RANKS, "").isdigit() else None
    if not found:
        return None if stated is None else Enclosing(RANKS, 0, stated)
    size = stated or next((claim.size for claim in found if claim.size), None)
    return replace(found[0], size=size)


def enclosing_launch(environ: Mapping[str, str]) -> str | None:
    """The variable that shows that this process is inside a launch. produtil's count is proof too."""
    if rank := enclosing_rank(environ):
        return rank.variable
    return DEPTH if without_left_overs(environ).get(DEPTH, "0") not in ("", "0") else None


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
            memory=size(kind.memory, "memory") if kind.memory else None,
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
        usable = self.cores * self.usable_threads
        if self.stated or (usable and not job.counted):
            return usable
        count = host.cpus * (self.threads or 1)
        includes_threads = self.site.hyperthreads > 1 and usable
        return min(count, max(usable, host.tasks)) if includes_threads else count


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


class Choice(NamedTuple):
    """A launcher and why it was chosen. Without a ``program`` it can plan but not run."""

    launcher: Launcher
    why: str
    program: Program | None
    absent: str = ""


@dataclass(frozen=True, slots=True)
class WithOptions(Target):
    """A target with options for whichever launcher is chosen, as ``--add`` gives them."""

    added: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Machine:
    """Where a job is planned. ``job`` is the real allocation, as its scheduler describes it."""

    target: Target
    environ: Mapping[str, str]
    site: Site
    why_site: str
    job: Allocation
    facts: Facts
    left_over: tuple[str, ...]  # variables of another launch, which ``environ`` lacks

    @classmethod
    def find(cls, target: Target, environ: Mapping[str, str]) -> Machine:
        site, why = choose_site(target.site, environ)
        job = registry().read_job(environ) or this_machine(environ)
        own = without_left_overs(environ)
        stale = tuple(name for name in environ if name not in own) if own is not environ else ()
        return cls(target, own, site, why, job, Facts(own, job.scheduler, job), stale)

    @property
    def scheduler(self) -> Scheduler:
        """The plugin that answers for the job. Where none does, one that knows nothing."""
        return registry().scheduler(self.job.scheduler) or Scheduler()

    @property
    def added(self) -> tuple[str, ...]:
        return self.target.added if isinstance(self.target, WithOptions) else ()

    @property
    def named_launcher(self) -> tuple[str, str] | None:
        """The launcher that somebody asked for, and who."""
        for name, source in (
            (self.target.launcher, "it was asked for"),
            (self.environ.get("MPIRUN_KIT_LAUNCHER"), "MPIRUN_KIT_LAUNCHER names it"),
            (self.site.launcher, f"'launcher' in {self.site.file} names it"),
        ):
            if name:
                return name, source
        return None

    def detections(self) -> list[tuple[Launcher, Detection]]:
        """Every launcher with its score, the best first."""
        found = [(launcher, self._detect(launcher)) for launcher in registry().launchers()]
        return sorted(found, key=lambda pair: -pair[1].score)

    def _detect(self, launcher: Launcher) -> Detection:
        try:
            return launcher.detect(self.facts)
        except Exception as error:
            return Detection(0, f"its detect() raised {error!r}")

    def choose(self) -> Choice:
        for name in self.site.launchers:
            try:
                known = registry().launcher(name).name
            except PluginError as error:
                raise SiteError(f"{self.site.file}: launchers.{name}: {error}") from None
            if known != name:
                raise SiteError(f"{self.site.file}: launchers.{name}: use the launcher's full name, {known}.")
        if named := self.named_launcher:
            launcher, why = registry().launcher(*named), named[1]
            detection = self._detect(launcher)
        else:
            launcher, detection = self._best()
            why = detection.reason
        if (settings := self.site.launchers.get(launcher.name)) and (path := settings.path):
            program = Program(path) if os.sep in path else next(self.facts.find(path), Program(path))
            missing = f"{path}, named in {self.site.file}, is not an executable file"
            return Choice(launcher, why, program, "" if os.access(program.path, os.X_OK) else missing)
        return Choice(
            launcher, why, detection.program, "" if detection.program or detection.score else detection.reason
        )

    def _best(self) -> tuple[Launcher, Detection]:
        ranked = self.detections()
        if not ranked or ranked[0][1].score <= 0:
            reasons = "".join(f"\n  {launcher.name}: {found.reason}" for launcher, found in ranked)
            raise MPIDisabled(
                f"No MPI launcher was found.{reasons}{registry().failures()}\nLoad your MPI's module, or install one "
                "with: pip install mpich. To see a plan without one, name a site or a launcher."
            )
        if len(ranked) > 1 and ranked[0][1].score == ranked[1][1].score:
            both = " and ".join(f"{launcher.name} ({found.reason})" for launcher, found in ranked[:2])
            raise PluginError(f"{both} suit equally. Choose with {term('launcher')} or MPIRUN_KIT_LAUNCHER.")
        return registry().launcher(ranked[0][0].name), ranked[0][1]

    def allocation(self, scheduler: str = "", nodes: int | None = None, gpus: bool = False) -> Allocation:
        """The hosts to plan for: the job's, or imagined ones where the site or launcher needs another scheduler."""
        job = self.job
        if nodes is not None and whole(nodes, "nodes") > MAX_NODES:
            raise InvalidValue(f"nodes={nodes:,} is more than the limit of {MAX_NODES:,}.")
        on_gpu_nodes = gpus or (not job.local and any(host.gpus for host in job.hosts))
        shape = NodeShape.of(self.site, self.target, self.environ, on_gpu_nodes)
        scheduler = scheduler or self.site.scheduler or job.scheduler
        if job.local and (nodes is not None or scheduler != LOCAL):
            return shape.imagine(scheduler, nodes)
        sized = shape.fit(job)
        if nodes is None or (nodes <= len(sized.hosts) and scheduler == job.scheduler):
            return replace(sized, hosts=sized.hosts[:nodes])
        imagined = replace(shape.imagine(scheduler, nodes), source="the nodes asked for", counted=True)
        if shape.cores:
            return imagined
        return replace(imagined, hosts=numbered(sized.hosts[0], nodes), threads_per_core=sized.threads_per_core)
