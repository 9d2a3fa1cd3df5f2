"""MPI jobs as tasks: their size, and their launch on the slots that the agents have set aside."""

from __future__ import annotations

import functools
import os
from dataclasses import replace
from typing import Any, cast

from mpirun_kit.errors import InvalidRunArgument, MPITooManyRanks, NestedLaunch
from mpirun_kit.expr.runner import Runner, Stage
from mpirun_kit.farm import protocol
from mpirun_kit.farm.scheduler import Node, Shape, fit
from mpirun_kit.farm.task import Kind, Pools, Task
from mpirun_kit.farm.territory import Territory
from mpirun_kit.launch import planner
from mpirun_kit.launch.allocation import Host, Pool
from mpirun_kit.launch.machine.choice import Machine
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.planning.options import PlanOptions
from mpirun_kit.launch.planning.rendering import arrange
from mpirun_kit.launch.planning.spread import keeps_to_card
from mpirun_kit.launch.registry import registry
from mpirun_kit.launch.runtime import scratch
from mpirun_kit.launch.runtime.gauges import gauge_for, reporting_hosts
from mpirun_kit.launch.runtime.stdin import input_of
from mpirun_kit.launch.runtime.supervisor import missing_program
from mpirun_kit.process import tree
from mpirun_kit.process.watch import Watch


@functools.lru_cache(maxsize=256)
def _plain_kind(kind: str, options: protocol.Options) -> Kind:
    return Kind(kind, options)


class Launches:
    def __init__(self, territory: Territory) -> None:
        self._territory = territory
        self._plans: dict[int, Plan] = {}

    def _stage(self, runner: Runner, cwd: str | None) -> Stage:
        """The launch, for the farm's own site and launcher unless it names others."""
        stage, farm = planner.launch_stage(runner, "Farm.add"), self._territory.machine.target
        target = replace(
            stage.target, launcher=stage.target.launcher or farm.launcher, site=stage.target.site or farm.site
        )
        return replace(stage, target=target, cwd=os.path.normpath(os.path.join(cwd or ".", stage.cwd or ".")))

    def kind_of(self, kind: str, payload: Any, options: protocol.Options) -> Kind:
        """Size a task, and refuse an MPI job that could never run."""
        if kind != protocol.LAUNCH:
            return Kind(kind, options) if options.watch else _plain_kind(kind, cast("Any", options))
        territory, stage = self._territory, self._stage(payload, options.cwd)
        if territory.way == "joined":
            raise NestedLaunch(
                "An MPI job cannot be a task of a farm that is itself running under a launcher. "
                "Start the script with plain python, and the farm launches its own agents."
            )
        if stage.job is None or stage.job.ranks.check_serial()[0]:
            raise InvalidRunArgument("An mpiserial batch cannot be one task. Add each of its commands to the farm.")
        machine = Machine.find(stage.target, territory.machine.environ)
        sizes = zip(territory.allocation.hosts, territory.slots, territory.gpus, strict=True)
        hosts = tuple(replace(host, cpus=cpus, gpus=gpus) for host, cpus, gpus in sizes)
        whole = PlanOptions(
            allocation=replace(territory.allocation, hosts=hosts, source="the farm's slots", overdraft=0)
        )
        planned = planner.plan_stage(stage, whole, machine.environ)
        planner.require_runnable(planned)
        layout, isolate = arrange(stage, machine, machine.choose(), whole)
        needs = tuple(group.need for group in layout.groups)
        shape = Shape(
            cpus=sum(need.ranks * need.cpus for need in needs),
            gpus=sum(need.ranks * need.gpus for need in needs),
            groups=needs,
            isolate=bool(isolate),
            by_card=keeps_to_card(needs, layout.allocation.tasks) and all(n <= h.tasks for h, n in layout.hosts),
        )
        nodes = [Node(index, territory.size_of(index)) for index in range(len(hosts))]
        if fit(shape, [(node, node.room()) for node in nodes]) is None:
            raise MPITooManyRanks(
                f"The job can never fit: it needs {shape.cpus} CPUs on the nodes of its layout "
                f"({'; '.join(map(str, layout.groups[:5]))}), and the farm has {sum(territory.slots)} slots on "
                f"{len(hosts)}. Ask for less, or give the farm more slots."
            )
        return Kind(kind, options, shape)

    def command(self, attempt: int, task: Task, pools: Pools) -> tuple[str, protocol.Options]:
        """Shell text that runs the task on these slots."""
        territory, options, runner = self._territory, task.kind.options, task.payload
        hosts = []
        for node, (size, cpus, gpus) in sorted(pools.items()):
            host = territory.allocation.hosts[node]
            hosts.append(Host(host.name, len(cpus), len(gpus), 0, host.component, Pool(size, tuple(cpus), tuple(gpus))))
        stdin = input_of(runner, [bool(stage.job) for stage in runner.stages].index(True), options.cwd or ".")
        token = tree.new_token() if options.watch else ""
        share = PlanOptions(
            allocation=replace(territory.allocation, hosts=tuple(hosts)), watch_token=token, stdin=stdin
        )
        planned = self._plans[attempt] = planner.plan_stage(
            self._stage(runner, options.cwd), share, territory.machine.environ
        )
        if territory.allocation.this_host() and (refusal := missing_program(planned)):
            argv: tuple[str, ...] = ("/bin/sh", "-c", f'echo "$0" >&2; exit {refusal[0]}', refusal[1])
        else:
            scratch.prepare(planned)
            argv = (
                "/bin/sh",
                "-c",
                replace(planned, files={}, details=replace(planned.details, before=(), needs_folder=False)).to_shell(),
            )
        reports = None
        if options.watch and gauge_for(planned, Watch(**options.watch), registry().samplers()):
            reports = planned.details.folder, reporting_hosts(planned)
        stages = tuple(Stage("batchexe", argv, stderr=stage.stderr) if stage.job else stage for stage in runner.stages)
        text = Runner(stages, runner.stdin, runner.stdout).to_shell()
        return text, options._replace(cpus=0, gpus=0, threads=0, pin=False, reports=reports)

    def ended(self, attempt: int) -> None:
        if planned := self._plans.pop(attempt, None):
            scratch.remove(planned)

    def close(self) -> None:
        for attempt in list(self._plans):
            self.ended(attempt)
