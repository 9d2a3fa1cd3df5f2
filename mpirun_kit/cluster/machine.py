"""Chooses the site, the allocation and the launcher. Precedence: argument, environment, site file, detection."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from mpirun_kit.cluster.facts import Facts, Program
from mpirun_kit.cluster.nesting import left_over
from mpirun_kit.cluster.plugin_api.launcher import Detection, Launcher
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.cluster.plugin_api.scheduler import Scheduler
from mpirun_kit.cluster.site import Site
from mpirun_kit.cluster.site_files import choose_site
from mpirun_kit.cluster.sizing import NodeShape, this_machine
from mpirun_kit.errors import InvalidValue, MPIDisabled, PluginError, SiteError
from mpirun_kit.expr.commands import Target
from mpirun_kit.placement.allocation import LOCAL, MAX_NODES, Allocation, numbered
from mpirun_kit.terms import term
from mpirun_kit.units import whole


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
        stale = tuple(left_over(environ))
        environ = {name: value for name, value in environ.items() if name not in stale} if stale else environ
        return cls(target, environ, site, why, job, Facts(environ, job.scheduler, job), stale)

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
