"""Turns an expression into a plan for a machine. A batch of ``mpiserial`` commands becomes one program."""

import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace

from mpirun_kit.cluster.machine import DEPTH, TASK, Machine, enclosing_launch, without_left_overs
from mpirun_kit.cluster.plugin_api.launcher import Batch, BatchRunner, Details, Request
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.cluster.site_files import choose_site
from mpirun_kit.errors import (
    InvalidRunArgument,
    ModuleError,
    MPIConfigError,
    MPIDisabled,
    PluginError,
    Unsupported,
    term,
)
from mpirun_kit.expr import arguments
from mpirun_kit.expr.arguments import THREADS, exports
from mpirun_kit.expr.build import as_runner, rank_of
from mpirun_kit.expr.commands import Job, PrivateCommand, Runner, Stage, private_command, serial_text, shell_text
from mpirun_kit.expr.ranks import MPIRank, MPIRanks, distinct
from mpirun_kit.launch.bad_nodes import avoided
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.render import nodes_for, plan_launch
from mpirun_kit.placement.allocation import Allocation, count_from, host_list
from mpirun_kit.placement.layout import Group, lay_out, ranks_that_fit, serial_threads, thread_count
from mpirun_kit.process import modules, scratch, topology
from mpirun_kit.units import brief

MAX_COMMANDS = 10_000_000
_CASES_IN_A_FILE = 256


def plan_batch(stage: Stage, machine: Machine, request: Request) -> Plan:
    """Plan a few ranks that share a list of serial commands. On a workstation no launcher is needed."""
    runner = registry().call("batch_runner")
    if runner is None:
        raise PluginError(f"No plugin runs mpiserial batches. Is 'mpiserial' disabled?{registry().failures()}")
    if (named := machine.named_launcher) and named[0].lower() == runner.name:
        environ = {key: value for key, value in machine.environ.items() if key != "MPIRUN_KIT_LAUNCHER"}
        machine = replace(machine, target=replace(machine.target, launcher=None), environ=environ)
    own = machine.site.serial_runner == "farm"
    hosts = machine.allocation(nodes=request.nodes)
    alone = own and not machine.named_launcher and hosts.local
    choice = None if alone and not _needs_launcher(stage) else machine.choose()
    request = replace(request, exclude=avoided.excluded(machine, choice and choice.launcher, request.exclude))
    allocation = avoided.for_a_farm(*nodes_for(stage, machine, choice, request))
    rank, count, files = _render(stage, runner, machine, allocation, request.folder, alone=choice is None)
    if choice is None:
        env = {**machine.site.variables(machine.environ, pinned=False), **dict(stage.environ), **dict(rank.environ)}
        why = "a batch on one host needs no launcher"
        details = Details(machine.site, machine.why_site, why, clear=stage.clear, folder=request.folder)
        return Plan(runner.name, machine.site.name or None, list(rank.argv), env, files, 1, stage.cwd, (), details)
    assert stage.job is not None
    job = replace(stage.job, ranks=replace(rank, environ=()) * count, allranks=False)
    stage = replace(stage, job=job, environ=arguments.variables(stage.environ, dict(rank.environ)))
    result = plan_launch(stage, machine, choice, replace(request, allocation=allocation, batch=True))
    result.files.update(files)
    return result


def _needs_launcher(stage: Stage) -> bool:
    """Whether the batch asks for something that only a launcher gives."""
    assert stage.job is not None
    special = any(rank.gpus_each or rank.fastest or rank.options for rank in distinct(stage.job.ranks))
    return special or stage.job.label_io or bool(stage.job.scheduler_distribution)


def _render(
    stage: Stage, runner: BatchRunner, machine: Machine, allocation: Allocation, folder: str, alone: bool
) -> tuple[MPIRank, int, dict[str, str]]:
    """The rank that works through the list, how many of it to start, and the generated files."""
    assert stage.job is not None
    ranks, environ = stage.job.ranks, machine.environ
    if ranks.nranks() > MAX_COMMANDS:
        raise MPIConfigError(f"The batch has more than {MAX_COMMANDS:,} commands. Split it.")
    settings = {(rank.per_node, rank.fastest, rank.options) for rank in distinct(ranks)}
    if len(settings) > 1:
        raise Unsupported(
            "Any rank may take any command of an mpiserial batch, so .rpn(), .turbo() and local options must be the "
            "same for all. Apply them to the whole sum, or run two batches."
        )
    per_node, turbo, options = settings.pop()
    size = min(host.core_count for host in allocation.hosts)
    share = max(1, size // (per_node or -(-ranks.nranks() // len(allocation.hosts))))
    files: dict[str, str] = {}

    def file(name: str, text: str) -> str:
        files[path := os.path.join(folder, name)] = text
        return path

    commands: list[str] = []
    cases: list[str] = []  # that give commands their variables
    cpus, gpus, memory = 1, 0, 0
    for rank, count in ranks.groups():
        assert rank.runner is not None
        command, threads = _command(rank.runner, {**environ, **dict(stage.environ)}, dict(stage.environ), share)
        text = command.text
        if not command.variables and " || exit" in text:  # it checks its files first
            text = f": {_label(rank.runner)}; {text}"
        if command.variables:
            source = shlex.quote(os.path.join(folder, f"values{len(cases) // _CASES_IN_A_FILE}.sh"))
            text = f": {_label(rank.runner)}; set -- {len(cases)}; . {source} || exit 126; {text}"
            cases.append(f"{len(cases)}) {exports(command.variables)} ;;\n")
        commands += [text] * count
        cpus = max(cpus, rank.cpus_each or threads)
        gpus = max(gpus, rank.gpus_each)
        memory = max(memory, rank.memory_each)
    room = sum(per_node or ranks_that_fit(host, cpus, gpus, memory) for host in allocation.hosts)
    if not room and memory:
        lay_out([Group(("a command of the batch",), 1, cpus=cpus, gpus=gpus, memory=memory)], allocation)  # refuses
    if stage.job.allranks:
        commands *= stage.target.total_tasks or count_from(environ, "TOTAL_TASKS") or allocation.stated_tasks or room
    count = len(commands) if allocation.elastic else max(1, min(len(commands), room))
    for number, start in enumerate(range(0, len(cases), _CASES_IN_A_FILE)):
        file(f"values{number}.sh", "".join(["case $1 in\n", *cases[start : start + _CASES_IN_A_FILE], "esac\n"]))
    argv, env = runner.render(Batch(commands, machine.site.serial_runner, file, count if alone else None))
    if alone and THREADS not in dict(stage.environ):
        env = {**env, THREADS: "1"}
    rank = MPIRank(
        tuple(argv),
        environ=tuple(env.items()),
        openmp=None if THREADS in {**machine.site.env, **dict(stage.environ)} else 1,  # an export is not for this rank
        per_node=per_node,
        cpus_each=cpus,
        gpus_each=gpus,
        memory_each=memory,
        fastest=turbo,
        options=options,
    )
    return rank, count, files


def _command(runner: Runner, environ: dict[str, str], outer: dict[str, str], share: int) -> tuple[PrivateCommand, int]:
    """A command for a shell, with its threads decided here, and the most threads that a stage of it has."""
    stages, most = [], 1
    for stage in modules.loaded(runner, environ).stages:
        threads = serial_threads(stage, environ, share + 1)
        stated = dict(stage.environ).get(THREADS) or outer.get(THREADS, "1")
        most = max(most, threads or thread_count(stated))
        stages.append(replace(stage, threads=threads))
    return private_command(Runner(tuple(stages), runner.stdin, runner.stdout)), most


def _label(runner: Runner) -> str:
    """The command without its values, as one word. It comes first, since a runner shows the start of a failed line."""
    stages = tuple(
        replace(stage, environ=tuple((name, "...") for name, _ in stage.environ), module_names=())
        for stage in runner.stages
    )
    return shlex.quote(brief(shell_text(Runner(stages), serial_text), 200))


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
