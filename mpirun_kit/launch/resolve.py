"""Turns an expression into a plan for a machine."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace

from mpirun_kit.cluster.machine import Machine
from mpirun_kit.cluster.nesting import DEPTH, TASK, enclosing_launch, without_left_overs
from mpirun_kit.cluster.plugin_api.launcher import Details, Request
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.cluster.site_files import choose_site
from mpirun_kit.errors import InvalidRunArgument, ModuleError, MPIDisabled, term
from mpirun_kit.expr import arguments
from mpirun_kit.expr.build import as_runner, rank_of
from mpirun_kit.expr.commands import Job, Runner, Stage
from mpirun_kit.expr.ranks import MPIRanks
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.render import plan_launch
from mpirun_kit.placement.allocation import count_from, host_list
from mpirun_kit.placement.counts import serial_threads
from mpirun_kit.process import modules, scratch, topology
from mpirun_kit.units import brief


def plan(
    job: Runner | MPIRanks,
    *,
    site: str | os.PathLike[str] | None = None,
    launcher: str | None = None,
    nodes: int | None = None,
    allranks: bool = False,
    exclude: str | Iterable[str] = (),
) -> Plan:
    """Work out how ``job`` would be started, and start nothing. It works on any machine, for any site or launcher."""
    runner = as_runner(job, "plan", site=site, launcher=launcher, allranks=allranks)
    stage = launch_stage(runner, "plan")
    planned = plan_stage(stage, Request(nodes, host_list(exclude, term("exclude"))))
    if runner.stages[1:] or runner.stdin is not None or runner.stdout or stage.stderr:
        note = "Redirects and pipes are no part of a plan. The expression's own to_shell() has them."
        planned.details.notes.append(note)
    return planned


def launch_stage(runner: Runner, caller: str) -> Stage:
    """The one stage of a pipeline that a plan is about."""
    stages = [stage for stage in runner.stages if stage.job] or list(runner.stages)
    if len(stages) > 1:
        raise InvalidRunArgument(f"{caller}() shows one launch, and this pipeline has {len(stages)}. Give each alone.")
    return stages[0]


def plan_stage(stage: Stage, request: Request, environ: Mapping[str, str] = os.environ) -> Plan:
    """Plan one stage. A plan that is only shown can be made where its modules are not to be had."""
    names = modules.names_in(stage)
    try:
        planned = _plan_loaded(modules.loaded_stage(stage, environ), request, environ)
    except ModuleError as error:
        if request.is_run or not names:
            raise
        planned = _plan_loaded(stage, request, environ)
        planned.details.lacks_modules = True
        planned.details.obstacle = str(error)
        planned.details.notes.append(f"The plan lacks the variables of its modules. {error}")
    else:
        if names:
            planned.details.notes.append(f"Its modules are loaded once, before it starts: {brief(' '.join(names))}.")
    return planned


def _plan_loaded(stage: Stage, request: Request, environ: Mapping[str, str]) -> Plan:
    if stage.job is None:
        return _serial(stage, request, environ)
    machine = Machine.find(stage.target, environ)
    request = _with_folder(request, stage.cwd, environ)
    if stage.job.ranks.check_serial()[0]:
        from mpirun_kit.launch.serial_batch import plan_batch

        return plan_batch(stage, machine, request)
    return plan_launch(stage, machine, machine.choose(), request)


def _with_folder(request: Request, cwd: str | None, environ: Mapping[str, str]) -> Request:
    """Give it a name for a launch's files, unless it has one, in a place that all nodes are likely to see."""
    base = environ.get("MPIRUN_KIT_SCRATCH") or cwd or "."
    if base == (cwd or ".") and os.path.isdir(base) and not os.access(base, os.W_OK):
        base = os.path.expanduser("~")
    return replace(request, folder=request.folder or scratch.new_name(base))


def _serial(stage: Stage, request: Request, environ: Mapping[str, str]) -> Plan:
    site, why = choose_site(stage.target.site, environ)
    named = stage.target.site or environ.get("MPIRUN_KIT_SITE")
    wrap = site.batch_node and stage.kind != "batchexe" and (named or registry().in_job(environ))
    if wrap and not enclosing_launch(environ) and TASK not in without_left_overs(environ):
        machine = Machine.find(stage.target, environ)
        threads = serial_threads(stage, environ, machine.allocation().hosts[0].cpus)
        job = Job(replace(rank_of(stage), openmp=threads))
        wrapped = replace(stage, job=job, argv=(), threads=None, prefix_words=(), module_names=())
        result = plan_launch(wrapped, machine, machine.choose(), _with_folder(request, stage.cwd, environ))
        result.env.setdefault(DEPTH, "1")
        return result
    env = {} if stage.clear else site.variables(environ, pinned=False)
    warnings = []
    if stage.threads is not None:
        threads = serial_threads(stage, environ, stage.threads or _node_size(stage, environ))
        env[arguments.THREADS] = str(threads)
        if threads and site.cores and threads > site.cores * site.hyperthreads:
            warnings.append(
                f"{stage.argv[0]} asks for {threads} threads, and {site.name} has {site.cores} cores a node."
            )
    env.update(stage.environ)
    details = Details(site, why, "a serial program runs where the script does", clear=stage.clear)
    return Plan(None, site.name or None, list(stage.words), env, {}, 1, stage.cwd, tuple(warnings), details)


def _node_size(stage: Stage, environ: Mapping[str, str]) -> int:
    allocation = Machine.find(stage.target, environ).allocation()
    named = allocation.imagined and (stage.target.site or environ.get("MPIRUN_KIT_SITE"))
    here = allocation.hosts[0] if named else allocation.this_host()
    return here.cpus if here else count_from(environ, "PRODUTIL_RUN_NODESIZE") or len(topology.allowed())


def require_runnable(planned: Plan) -> None:
    if planned.details.obstacle:
        raise (ModuleError if planned.details.lacks_modules else MPIDisabled)(planned.details.obstacle)
