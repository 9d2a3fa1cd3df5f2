"""Turns an expression into a plan for a machine."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from mpirun_kit.errors import InvalidRunArgument, MPIDisabled, PluginError, Unsupported
from mpirun_kit.expr import words
from mpirun_kit.expr.build import as_runner
from mpirun_kit.expr.ranks import MPIRank, MPIRanks
from mpirun_kit.expr.runner import Job, Runner, Stage
from mpirun_kit.launch.allocation import Allocation, count_from, in_job
from mpirun_kit.launch.facts import mpi4py_library
from mpirun_kit.launch.launcher import Request
from mpirun_kit.launch.layout import Group, Layout
from mpirun_kit.launch.line import Line, Part
from mpirun_kit.launch.machine.choice import Choice, Machine
from mpirun_kit.launch.machine.nesting import enclosing_launch, interactive_step
from mpirun_kit.launch.plan import Details, Plan
from mpirun_kit.launch.planning import batch
from mpirun_kit.launch.planning.groups import groups_of, layout_of, serial_threads
from mpirun_kit.launch.registry import registry
from mpirun_kit.launch.sites.find import choose_site
from mpirun_kit.process import cpus, tree
from mpirun_kit.units import counted


@dataclass(frozen=True, slots=True)
class Options:
    """How the kit's own callers vary a plan."""

    nodes: int | None = None
    allocation: Allocation | None = None  # a farm's share of the job
    agents: bool = False  # the ranks are a farm's agents: unbound, beside other steps, with no prefix
    substitute: Callable[[Group], tuple[str, ...]] | None = None  # a probe in place of each program
    watch_token: str = ""


def plan(
    job: Runner | MPIRanks,
    *,
    site: str | os.PathLike[str] | None = None,
    launcher: str | None = None,
    nodes: int | None = None,
    allranks: bool = False,
) -> Plan:
    """Work out how ``job`` would be started, and start nothing. It works on any machine, for any site or launcher."""
    runner = as_runner(job, "plan", site=site, launcher=launcher, allranks=allranks)
    stage = launch_stage(runner, "plan")
    planned = plan_stage(stage, Options(nodes))
    if runner.stages[1:] or runner.stdin is not None or runner.stdout or stage.stderr:
        note = "Redirects and pipes are no part of a plan. The expression's own to_shell() has them."
        planned = replace(planned, _details=replace(planned._details, notes=(*planned._details.notes, note)))
    return planned


def launch_stage(runner: Runner, caller: str) -> Stage:
    """The one stage of a pipeline that a plan is about."""
    stages = [stage for stage in runner.stages if stage.job] or list(runner.stages)
    if len(stages) > 1:
        raise InvalidRunArgument(f"{caller}() shows one launch, and this pipeline has {len(stages)}. Give each alone.")
    return stages[0]


def plan_stage(stage: Stage, options: Options, environ: Mapping[str, str] = os.environ) -> Plan:
    if stage.job is None:
        return _serial(stage, options, environ)
    machine = Machine.find(stage.target, environ)
    folder = scratch_folder(stage.cwd, environ)
    if stage.job.ranks.check_serial()[0]:
        return _batch(stage, machine, options, folder)
    return _launch(stage, machine, machine.choose(), options, folder)


def scratch_folder(cwd: str | None, environ: Mapping[str, str]) -> str:
    """A new name for a launch's files, in a place that all nodes are likely to see."""
    base = environ.get("MPIRUN_KIT_SCRATCH") or cwd or "."
    if base == (cwd or ".") and os.path.isdir(base) and not os.access(base, os.W_OK):
        base = os.path.expanduser("~")
    return os.path.join(os.path.abspath(base), f".mpirun_kit.{tree.new_token()}")


def _serial(stage: Stage, options: Options, environ: Mapping[str, str]) -> Plan:
    site, why = choose_site(stage.target.site, environ)
    named = stage.target.site or environ.get("MPIRUN_KIT_SITE")
    wrap = site.batch_node and stage.kind != "batchexe" and (named or in_job(environ))
    if wrap and not enclosing_launch(environ) and "MPIRUN_KIT_TASK" not in environ:
        machine = Machine.find(stage.target, environ)
        threads = serial_threads(stage, environ, machine.allocation().hosts[0].cpus)
        wrapped = replace(stage, job=Job(MPIRank(stage.argv, openmp=threads)), argv=(), threads=None)
        result = _launch(wrapped, machine, machine.choose(), options, scratch_folder(stage.cwd, environ))
        result.env.setdefault("INSIDE_APRUN", "1")
        return result
    env = {} if stage.clear else dict(site.env)
    warnings = []
    if stage.threads is not None:
        threads = serial_threads(stage, environ, stage.threads or _node_size(stage, environ))
        env[words.THREADS] = str(threads)
        if threads and site.cores and threads > site.cores * site.hyperthreads:
            warnings.append(
                f"{stage.argv[0]} asks for {threads} threads, and {site.name} has {site.cores} cores a node."
            )
    env.update(stage.environ)
    details = Details(why, "a serial program runs where the script does", clear=stage.clear, stack=site.stack_bytes)
    return Plan(None, site.name or None, list(stage.argv), env, {}, 1, stage.cwd, tuple(warnings), details)


def _node_size(stage: Stage, environ: Mapping[str, str]) -> int:
    allocation = Machine.find(stage.target, environ).allocation()
    named = allocation.imagined and (stage.target.site or environ.get("MPIRUN_KIT_SITE"))
    here = allocation.hosts[0] if named else allocation.this_host()
    return here.cpus if here else count_from(environ, "PRODUTIL_RUN_NODESIZE") or len(cpus.allowed())


def _batch(stage: Stage, machine: Machine, options: Options, folder: str) -> Plan:
    """Serial commands: a few ranks share the list. On a workstation no launcher is needed."""
    runner = registry().call("batch_runner")
    if runner is None:
        raise PluginError(f"No plugin runs mpiserial batches. Is 'mpiserial' disabled?{registry().failures()}")
    if (named := machine.named_launcher) and named[0].lower() == runner.name:
        environ = {key: value for key, value in machine.environ.items() if key != "MPIRUN_KIT_LAUNCHER"}
        machine = replace(machine, target=replace(machine.target, launcher=None), environ=environ)
    own = machine.site.serial_runner == "farm"
    local = machine.allocation(nodes=options.nodes)
    alone = own and not machine.named_launcher and local.scheduler == "local" and not local.imagined
    choice = None if alone and not batch.needs_launcher(stage) else machine.choose()
    allocation = _allocation(stage, machine, choice, options)
    rank, count, files = batch.render(stage, runner, machine, allocation, folder, alone=choice is None)
    if choice is None:
        env = {**machine.site.env, **dict(stage.environ), **dict(rank.environ)}
        why = "a batch on one host needs no launcher"
        details = Details(machine.why_site, why, clear=stage.clear, stack=machine.site.stack_bytes, folder=folder)
        return Plan(runner.name, machine.site.name or None, list(rank.argv), env, files, 1, stage.cwd, (), details)
    assert stage.job is not None
    job = replace(stage.job, ranks=replace(rank, environ=()) * count, allranks=False)
    stage = replace(stage, job=job, environ=words.variables(stage.environ, dict(rank.environ)))
    result = _launch(stage, machine, choice, replace(options, allocation=allocation), folder)
    result.files.update(files)
    return result


def _allocation(stage: Stage, machine: Machine, choice: Choice | None, options: Options) -> Allocation:
    assert stage.job is not None
    gpus = any(rank.gpus_each for rank in stage.job.ranks._distinct())
    return options.allocation or machine.allocation(choice.launcher.scheduler if choice else "", options.nodes, gpus)


def arrange(stage: Stage, machine: Machine, choice: Choice, options: Options) -> tuple[Layout, str]:
    """The layout, and the reason if the launcher keeps its groups apart."""
    assert stage.job is not None
    launcher, job = choice.launcher, stage.job
    allocation = _allocation(stage, machine, choice, options)
    groups = groups_of(stage, allocation, machine.environ)
    asked = {"turbo": any(group.turbo for group in groups), "label_io": job.label_io}
    for name, wanted in {**asked, "scheduler_distribution": job.scheduler_distribution}.items():
        if wanted and name not in launcher.offers:
            able = [other.name for other in registry().launchers() if name in other.offers]
            raise Unsupported(
                f"The launcher {launcher.name} cannot do {name}. Leave it out, or use {' or '.join(able)}."
            )
    isolate = launcher.isolation if len(groups) > 1 and any(group.per_node for group in groups) else ""
    return layout_of(stage, groups, allocation, isolate), isolate


def _binding(layout: Layout, machine: Machine, options: Options) -> tuple[str, bool, list[str]]:
    """How to bind, whether the launcher's numbering of cores is ours, and what to warn of."""
    allocation, binding = layout.allocation, machine.site.binding
    if options.agents or any(host.pool and not host.pool[0] for host, _ in layout.hosts):
        return "none", False, []
    if layout.oversubscribed:
        used, host = layout.load[0][1], allocation.hosts[0]
        cause = f"{counted(used, 'CPU')} are asked for, and this machine has {host.cpus}"
        cause = cause if used > host.cpus else ".rpn() asks for more nodes than this one machine"
        return "none", False, [f"Oversubscribed: {cause}. All ranks run here, unpinned."]
    if allocation.imagined or layout.reserved or (here := allocation.this_host()) is None:
        return binding, allocation.imagined, []
    mask = cpus.allowed()
    if len(mask) < here.cpus:
        cause = f"{here.cpus} CPUs are counted on {here.name}, but only {len(mask)} can be used"
        return "none", False, [f"{cause}. Ranks run unpinned."] if binding != "none" else []
    if not hasattr(os, "sched_setaffinity"):
        return "none", False, []
    busiest = max(used for _, used in layout.load.values())
    return binding, len(mask) == os.cpu_count() and busiest <= len(cpus.cores(mask)), []


def _launch(stage: Stage, machine: Machine, choice: Choice, options: Options, folder: str) -> Plan:
    assert stage.job is not None
    site, launcher = machine.site, choice.launcher
    layout, isolate = arrange(stage, machine, choice, options)
    binding, plain_nodes, warnings = _binding(layout, machine, options)
    env = {key: (value, f"the site {site.name}") for key, value in site.env.items()}
    env.update({key: (value, ".env()") for key, value in stage.environ})
    if (stated := env.pop(words.THREADS, None)) and not options.agents:
        warnings += _overruled(*stated, layout)
    if (threads := layout.common("threads")) and not options.agents:
        env[words.THREADS] = str(threads), layout.groups[0].why_threads
    prefixes = {} if options.agents else _prefixes(layout, site.name or None)
    library = mpi4py_library if options.agents else functools.partial(_library, layout, machine, stage.cwd)
    if options.substitute:
        layout = replace(layout, groups=tuple(replace(g, argv=options.substitute(g)) for g in layout.groups))
        library = functools.partial(lambda real: real() or mpi4py_library(), library)
    request = Request(
        layout,
        machine.facts,
        launcher,
        choice.program,
        site,
        folder,
        {key: value for key, (value, _) in env.items()},
        binding,
        plain_nodes,
        overlap=options.agents or layout.reserved or interactive_step(machine.environ),
        label=stage.job.label_io,
        distribution=stage.job.scheduler_distribution,
        library=library,
        prefixes=prefixes,
        watch_token=options.watch_token if layout.allocation.scheduler != "local" else "",
    )
    line: Line = launcher.render(request)
    line.finish()
    changes = {**env, **line.env}
    parts = (Part((_program_word(choice, machine, env),), "the launcher"), *line.parts)
    notes = line.notes + ([f"Each group has nodes of its own: {isolate}."] if isolate else [])
    details = Details(
        machine.why_site,
        choice.why,
        parts,
        {key: why for key, (_, why) in changes.items()},
        tuple(notes),
        layout,
        tuple(key for key, (value, _) in changes.items() if value is None),
        stage.clear,
        site.stack_bytes,
        folder,
        _obstacle(choice, layout, line),
        "none" if line.warnings else binding,
        line.names_hosts or layout.allocation.scheduler == "local",
    )
    argv = [word for part in parts for word in part.words]
    variables = {key: value for key, (value, _) in changes.items() if value is not None}
    warned = tuple(warnings + line.warnings)
    return Plan(
        launcher.name, site.name or None, argv, variables, line.files, len(layout.load), stage.cwd, warned, details
    )


def _overruled(value: str, source: str, layout: Layout) -> list[str]:
    """A warning if a value of OMP_NUM_THREADS for the whole launch does not reach some of its ranks."""
    for group in layout.groups:
        lost = group.why_threads == ("openmp()" if source == ".env()" else Group.why_threads)
        if lost and str(group.threads) != value:
            gets = f"{group.argv[0]} gets {counted(group.threads, 'thread')}"
            return [f"{words.THREADS}={value} from {source} is overruled: {gets}. Give the count to openmp()."]
    return []


def _prefixes(layout: Layout, site: str | None) -> dict[int, tuple[str, ...]]:
    if not registry().has("rank_prefix"):
        return {}
    return {g.first: words.arguments(registry().call("rank_prefix", group=g, site=site)) for g in layout.groups}


def _library(layout: Layout, machine: Machine, cwd: str | None) -> str:
    programs = dict.fromkeys((group.argv[0], group.cwd or cwd) for group in layout.groups)
    return next(filter(None, (machine.facts.mpi_library(*program) for program in programs)), "")


def _program_word(choice: Choice, machine: Machine, env: Mapping[str, object]) -> str:
    """The launcher's bare name where PATH leads to it, as an operator would type it."""
    if choice.program is None:
        return choice.launcher.command
    name = os.path.basename(choice.program.path)
    first = next((found for found in machine.facts.find(name) if found.place == "on PATH"), None)
    return name if first and first.path == choice.program.path and "PATH" not in env else choice.program.path


def _obstacle(choice: Choice, layout: Layout, line: Line) -> str:
    name = choice.launcher.name
    if choice.absent:
        return (
            f"The launcher {name} was chosen because {choice.why}, but it cannot run here: {choice.absent}. "
            "Load its module, or choose another; 'mpirun-kit info' lists them."
        )
    if layout.allocation.imagined and line.names_hosts:
        return (
            f"This launch must name its hosts, and this is not a {layout.allocation.scheduler} job. Submit it as one."
        )
    return ""


def require_runnable(planned: Plan) -> None:
    if planned._details.obstacle:
        raise MPIDisabled(planned._details.obstacle)
