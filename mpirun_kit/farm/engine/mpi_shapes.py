"""How large an MPI job is as a task. Any thread but the engine's may ask, since planning can take time."""

from __future__ import annotations

import os
from dataclasses import replace

from mpirun_kit.cluster.machine import Machine
from mpirun_kit.errors import InvalidRunArgument, MPITooManyRanks, NestedLaunch
from mpirun_kit.expr.commands import Redirect, Runner, Stage, Target
from mpirun_kit.farm.core.shapes import NodeLoad, Shape, fit
from mpirun_kit.farm.engine.farm_nodes import AgentStart, FarmNodes
from mpirun_kit.farm.wire.messages import Options
from mpirun_kit.launch import resolve
from mpirun_kit.launch.plan import PlanOptions
from mpirun_kit.launch.render import arrange
from mpirun_kit.placement.spread import keeps_to_card


def anchored(runner: Runner, folder: str, farm: Target) -> Runner:
    """The command as it would be in ``folder``, with the farm's site and launcher unless it names others."""

    def redirect(stream: Redirect) -> Redirect:
        return replace(stream, target=os.path.join(folder, stream.target)) if isinstance(stream.target, str) else stream

    def stage(old: Stage) -> Stage:
        target = replace(old.target, launcher=old.target.launcher or farm.launcher, site=old.target.site or farm.site)
        stderr = redirect(old.stderr) if isinstance(old.stderr, Redirect) else old.stderr
        return replace(old, target=target, cwd=os.path.normpath(os.path.join(folder, old.cwd or ".")), stderr=stderr)

    stdin = redirect(runner.stdin) if isinstance(runner.stdin, Redirect) else runner.stdin
    return Runner(tuple(map(stage, runner.stages)), stdin, runner.stdout and redirect(runner.stdout))


def shape_of(runner: Runner, options: Options, resources: FarmNodes) -> Shape:
    """Refuses a job that could never run."""
    if resources.agent_start is AgentStart.UNDER_LAUNCHER:
        raise NestedLaunch(
            "An MPI job cannot be a task of a farm that is itself running under a launcher. "
            "Start the script with plain python, and the farm launches its own agents."
        )
    stage = resolve.launch_stage(anchored(runner, options.cwd or ".", resources.machine.target), "Farm.add")
    if stage.job is None or stage.job.ranks.check_serial()[0]:
        raise InvalidRunArgument("An mpiserial batch cannot be one task. Add each of its commands to the farm.")
    machine = Machine.find(stage.target, resources.machine.environ)
    shares = zip(resources.allocation.hosts, resources.pools, strict=True)
    hosts = tuple(replace(host, cpus=len(pool.cpus), gpus=len(pool.gpus)) for host, pool in shares)
    whole = PlanOptions(allocation=replace(resources.allocation, hosts=hosts, source="the farm's slots", overdraft=0))
    resolve.require_runnable(resolve.plan_stage(stage, whole, machine.environ))
    layout, isolate = arrange(stage, machine, machine.choose(), whole)
    needs = tuple(group.need for group in layout.groups)
    shape = Shape(
        cpus=sum(need.ranks * need.cpus for need in needs),
        gpus=sum(need.ranks * need.gpus for need in needs),
        memory=max(need.memory for need in needs),
        priority=options.priority,
        groups=needs,
        isolate=bool(isolate),
        by_card=keeps_to_card(needs, layout.allocation.tasks) and all(n <= h.tasks for h, n in layout.hosts),
    )
    nodes = [NodeLoad(index, resources.size_of(index)) for index in range(len(hosts))]
    if fit(shape, [(node, node.room()) for node in nodes]) is None:
        raise MPITooManyRanks(
            f"The job can never fit: it needs {shape.cpus} CPUs on the nodes of its layout "
            f"({'; '.join(map(str, layout.groups[:5]))}), and the farm has {resources.slots} slots on "
            f"{len(hosts)}. Ask for less, or give the farm more slots."
        )
    return shape
