"""Lays a launch out, decides which ranks are pinned and observed, and has its launcher render it into a plan."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

from mpirun_kit.cluster.facts import has_mpi_inside, locate
from mpirun_kit.cluster.machine import RANKS, TASK, Choice, Machine, own_domains
from mpirun_kit.cluster.plugin_api.launcher import MOST_PROGRAMS, Details, Launcher, Part, Request
from mpirun_kit.cluster.plugin_api.line import BADLANG, STARTER, STDIN, WRAPPER, Line
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.cluster.plugin_api.scheduler import Reasoned
from mpirun_kit.errors import PluginError, Unsupported, term
from mpirun_kit.expr import arguments
from mpirun_kit.expr.arguments import THREADS
from mpirun_kit.expr.commands import Stage
from mpirun_kit.expr.ranks import distinct
from mpirun_kit.launch.bad_nodes import avoided
from mpirun_kit.launch.bad_nodes.avoided import Mark
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.sharing import ledger
from mpirun_kit.observer import library
from mpirun_kit.observer.library import is_switched_on
from mpirun_kit.placement.allocation import Allocation, Host
from mpirun_kit.placement.layout import (
    Group,
    Layout,
    groups_of,
    keeps_to_card,
    layout_of,
    stated_threads,
    without_spares,
)
from mpirun_kit.plugins import known_texts
from mpirun_kit.process import devices, topology
from mpirun_kit.process.topology import OPENMP_BINDING
from mpirun_kit.process.variables import GPU_AWARE_MPI, is_listed
from mpirun_kit.units import counted

UNSEEN = "whether a rank of"  # begins each note of ``unseen``

_WRAPPER_SWITCH = "MPIRUN_KIT_WRAPPER"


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


def why_unobserved(request: Request) -> str:
    """Why the ranks cannot load the observer. Nothing, if they can."""
    if why := library.why_absent(request.facts.environ, request.site.observe):
        return why
    if all(group.trusts_exit for group in request.layout.groups):
        return "their exit is trusted"
    for group in request.layout.programs[:MOST_PROGRAMS]:
        first = (group.prefix or group.argv)[0]
        path = locate(first, group.cwd or request.stage.cwd, request.variables(group))
        if path is not None and library.would_harm(path):
            return f"{first} cannot load it"
    return ""


def observe_unwrapped(line: Details, request: Request) -> None:
    """Have the launcher pass the observer on with its variables, where there is no wrapper to load it."""
    variable = request.launcher.rank_variable
    line.observed = line.observed and (line.wrapper.wanted or bool(variable))
    if line.observed and not line.wrapper.wanted:
        line.observer_env = {
            "LD_PRELOAD": library.preloaded(request.variables()),
            library.RANK: f"{0:010} 0 {int(request.layout.ranks > 1)} {variable} {request.folder}",
        }
        if variable in request.facts.environ:
            line.env[variable] = None, "the observer would take the launcher for a rank"


def clearing_option(layout: Layout) -> str:
    """The option by which some rank's container is kept from the launcher's variables."""
    found = (known_texts.clears_variables([*group.prefix, *group.argv[:64]]) for group in layout.programs)
    return next(filter(None, found), "")


def unseen(line: Details, request: Request) -> Iterator[str]:
    """A note for each program that could leave MPI early with status 0, and pass for a success."""
    mpi = request.likely_mpi()
    if line.wrapper.wanted and line.wrapper.follows_mpi and (mpi is None or mpi.protocol):
        return
    for group in request.layout.programs[:MOST_PROGRAMS]:
        if not group.trusts_exit and (why := _why_hidden(group, line, request)):
            yield (
                f"Nothing can see {UNSEEN} {group.argv[0]} leaves MPI early, as at a STOP: no wrapper can follow "
                f"its MPI here, and the observer is not loaded, since {why}."
            )


def _why_hidden(group: Group, line: Details, request: Request) -> str:
    if not line.observed:
        return request.why_unobserved or "the launcher's options keep it out"
    if any(word.rpartition("/")[2] in known_texts.CONTAINERS for word in request.words_of(group, 64)):
        return "it stays out of containers"
    path = locate(group.argv[0], group.cwd or request.stage.cwd, request.variables(group))
    is_linked_in = any(each.program == group.argv[0] and not each.files for each in request.libraries)
    if path is not None and (library.loader_of(path) == "" or (is_linked_in and has_mpi_inside(path))):
        return "the program, or its MPI, is linked statically"
    return ""


def _warnings(request: Request, machine: Machine) -> Iterator[str]:
    if request.agents:
        return
    stage, layout = request.stage, request.layout
    allocation, groups = layout.allocation, layout.groups
    yield allocation.assumed
    yield _overruled_threads(stage, machine) or _overruled_export(machine, layout)
    if layout.overdrawn:
        yield (
            f"The launch uses more CPUs than {allocation.source} asked for, and other jobs may be using them. "
            "Ask for more CPUs on the job card, or for whole nodes."
        )
    if any(group.memory for group in groups) and any(host.memory is None for host, _ in layout.hosts):
        yield f"The nodes' memory is not known, so {term('memory')} spreads nothing. Give 'memory' in a site file."
    by_card = keeps_to_card([group.need for group in groups], allocation.tasks)
    if by_card and (crowded := next(((host, ranks) for host, ranks in layout.hosts if ranks > host.tasks), None)):
        yield (
            f"{crowded[0].name} gets {counted(crowded[1], 'rank')}, and the job card puts {crowded[0].tasks} there: "
            f"the launch fits no other way. Give {term('rpn')} to choose for yourself."
        )
    asked = by_card or allocation.local or layout.reserved or any(group.per_node for group in groups)
    if not asked and not (stage.job and stage.job.allranks):
        yield _shared_cores(layout)
    if layout.ranks > 1 and not (request.batch or request.is_offline) and (option := clearing_option(layout)):
        yield f"With {option} the ranks cannot find their launcher, so each would be an MPI world of its own."


def _notes(request: Request, line: Details) -> Iterator[str]:
    if line.isolate:
        yield f"Each group has nodes of its own: {line.isolate}."
    if line.wrapper.wanted:
        yield f"Each rank runs under {os.path.basename(WRAPPER)}, which reports how it ended."
    if line.observed:
        yield "The ranks load the kit's observer through LD_PRELOAD. It sees one that leaves MPI early."
    if request.layout.allocation.local and not (request.layout.oversubscribed or request.agents):
        yield _shared_cores(request.layout)
    if not (request.agents or request.batch or request.is_offline or request.is_run):
        yield from unseen(line, request)


def _shared_cores(layout: Layout) -> str:
    for node, (_, cpus) in layout.load.items():
        host = layout.allocation.hosts[node]
        if cpus > host.core_count:
            cure = "Use fewer ranks or threads" + ("." if layout.allocation.local else ", or ask for more cores.")
            cores = counted(host.core_count, "core")
            return f"{cpus} threads share the {cores} of {host.name}, as hardware threads. {cure}"
    return ""


def _overruled_threads(stage: Stage, machine: Machine) -> str:
    """A warning if a value of OMP_NUM_THREADS for the whole launch does not reach some of its ranks."""
    assert stage.job is not None
    own, site = dict(stage.environ).get(THREADS), machine.site
    value, source = (own, term("env")) if own else (site.env.get(THREADS), f"the site {site.name}")
    is_exported = not own and THREADS in machine.environ
    if value and not is_exported:
        for rank in distinct(stage.job.ranks):
            lost = bool(rank.openmp) if own else rank.openmp is None and not stage.job.allranks
            if lost and not stated_threads(rank, stage) and str(rank.openmp or 1) != value:
                gets = f"{rank.argv[0]} gets {counted(rank.openmp or 1, 'thread')}"
                return f"{THREADS}={value} from {source} is overruled: {gets}. Give the count to {term('threads')}."
    return ""


def _overruled_export(machine: Machine, layout: Layout) -> str:
    """A warning if the user has exported a number of threads, and ranks that ask for none get one."""
    value = machine.environ.get(THREADS, "").strip()
    is_farms = TASK in machine.environ and value == str(machine.job.hosts[0].cpus)  # a task has one for each CPU
    if value in ("", "1") or machine.job.sets_threads or is_farms:
        return ""
    for group in layout.groups:
        if group.has_default_threads:
            return (
                f"The exported {THREADS}={value} is overruled: {group.argv[0]} gets 1 thread. "
                f"To use it, write {term('inherited threads')}. To say that one is meant, write {term('one thread')}."
            )
    return ""


def nodes_for(
    stage: Stage, machine: Machine, choice: Choice | None, request: Request
) -> tuple[Allocation, dict[str, Mark]]:
    """The nodes that a launch may plan on, and those to avoid. ``request.exclude`` has all that the user leaves out."""
    assert stage.job is not None
    if request.allocation:
        return request.allocation, {}
    gpus = any(rank.gpus_each for rank in distinct(stage.job.ranks))
    whole = machine.allocation(choice.launcher.scheduler if choice else "", request.nodes, gpus)
    lost = ledger.ask_scheduler(machine) if request.shares else ()
    return whole, avoided.marks_of(whole, request.exclude, lost if len(lost) < len(whole.hosts) else ())


def arrange(stage: Stage, machine: Machine, choice: Choice, request: Request) -> tuple[Layout, str, dict[str, Mark]]:
    """The layout, the reason if the launcher keeps its groups apart, and the nodes that were to be avoided."""
    assert stage.job is not None
    launcher, job = choice.launcher, stage.job
    whole, marks = nodes_for(stage, machine, choice, request)
    allocation = avoided.usable(whole, marks, any_order := "any_order" in launcher.offers)
    groups = groups_of(stage, without_spares(allocation, len(whole.hosts), machine.environ), machine.environ)
    asked = {"turbo": any(group.turbo for group in groups), "label_io": job.label_io}
    for name, wanted in {**asked, "scheduler_distribution": job.scheduler_distribution}.items():
        if wanted and name not in launcher.offers:
            able = [other.name for other in registry().launchers() if name in other.offers]
            raise Unsupported(
                f"The launcher {launcher.name} cannot do {term(name)}. Leave it out, or use {' or '.join(able)}."
            )
    isolate = launcher.isolation if len(groups) > 1 and any(group.per_node for group in groups) else ""
    if request.placed:
        return request.placed, isolate, marks
    layout = avoided.lay_out_around(
        allocation, marks, any_order, lambda nodes: layout_of(stage, groups, nodes, isolate)
    )
    pairs = zip(layout.hosts, machine.job.hosts, strict=False)
    if not allocation.imagined and any(host.name != first.name for (host, _), first in pairs):
        layout = replace(layout, skips_hosts=True)
    return layout, isolate, marks


def _tell_of_bad_nodes(line: Details, request: Request, marks: Mapping[str, Mark]) -> None:
    used = {host.name for host, _ in request.layout.hosts}
    for name, mark in marks.items():
        if name in used:
            line.warnings.append(f"The node {name} is used, for want of a spare, although {mark.why}.")
        else:
            line.avoided[name] = mark.why
            line.notes.append(f"The node {name} is left out: {mark.why}.")
    is_by_card = request.stage.job is not None and request.stage.job.allranks
    if is_by_card and any(mark.standing == "out" for mark in marks.values()):
        ranks, source = counted(request.layout.ranks, "rank"), request.layout.allocation.source
        line.warnings.append(f"{term('allranks')} gives {ranks} in {source}.")


def plan_launch(stage: Stage, machine: Machine, choice: Choice, asked: Request) -> Plan:
    """Complete a copy of the request, and have the launcher render it."""
    request, site, launcher = replace(asked), machine.site, choice.launcher
    request.stage, request.site, request.facts = stage, site, machine.facts
    request.scheduler, request.launcher, request.program = machine.scheduler, launcher, choice.program
    request.exclude = avoided.excluded(machine, launcher, asked.exclude)
    layout, isolate, marks = arrange(stage, machine, choice, request)
    request.layout = layout
    request.added = machine.added
    may_be_held = machine.scheduler.keeps_lost_launches and any(mark.was_lost for mark in marks.values())
    request.overlap = request.agents or layout.reserved or machine.job.interactive or may_be_held
    warning, note = bind(request, machine)
    are_users = not (request.agents or request.batch)
    request.wrapped = are_users and is_switched_on(_WRAPPER_SWITCH, machine.environ)
    env = _environment(request, machine)
    request.environ = {key: value for key, (value, _) in env.items() if value is not None}
    feeder, spools = _feeder(request)
    request.own_stdin = bool(feeder)
    request.prefixes = {} if request.agents else _prefixes(layout, site.name or None)
    if request.substitute:
        _ = request.libraries  # are looked for before a probe takes the programs' place
        request.layout = layout = replace(layout, groups=tuple(map(request.substitute, layout.groups)))
    if are_users:
        request.why_unobserved = why_unobserved(request)

    line = launcher.render(request)
    if not isinstance(line, Line):
        raise PluginError(f"render() of the launcher {launcher.name} returned {line!r}, and not its Line.")
    line.finish()
    binds = "binding" in launcher.offers or line.pins_ranks
    _require_offers(launcher, layout, line.names_hosts, binds)
    if line.unpinned or not binds:
        line.binding = "none"
        for name in (site.env.keys() & OPENMP_BINDING) - dict(stage.environ).keys():
            env.pop(name, None)
    if request.wrapped and not line.wrapper.wanted:
        env.pop(BADLANG, None)
    line.env = {**env, **line.env}
    observe_unwrapped(line, request)
    line.parts.insert(0, Part((*feeder, _program_word(choice, machine, line.env), *line.subcommand), "the launcher"))
    line.why_site = machine.why_site
    line.why_launcher = choice.why
    line.isolate = isolate
    line.excluded = request.exclude
    _tell_of_bad_nodes(line, request, marks)
    line.needs_folder = spools
    line.obstacle = _obstacle(choice, machine, layout, line)
    line.names_hosts = line.names_hosts or layout.allocation.local
    line.warnings = list(filter(None, (warning, *line.warnings, line.mismatch, *_warnings(request, machine))))
    line.notes = list(filter(None, (note, *line.notes, *_notes(request, line))))
    return Plan(
        launcher=launcher.name,
        site=site.name or None,
        argv=[word for part in line.parts for word in part.words],
        env={key: value for key, (value, _) in line.env.items() if value is not None},
        files=line.files,
        nodes=len(layout.load),
        cwd=stage.cwd,
        warnings=tuple(line.warnings),
        details=line,
    )


def _require_offers(launcher: Launcher, layout: Layout, names_hosts: bool, binds: bool) -> None:
    """Refuse a layout that the launcher would not keep to."""
    if len(layout.hosts) > 1 and not (names_hosts or "placement" in launcher.offers):
        raise Unsupported(
            f"The launch is planned for {len(layout.hosts)} nodes, and the launcher {launcher.name} does not say "
            f"which node each rank goes on: its plugin offers no 'placement'. Choose another with {term('launcher')}."
        )
    if not binds and any(group.cpus != group.threads for group in layout.groups):
        raise Unsupported(
            f"The launcher {launcher.name} cannot do {term('cpus')}: its plugin offers no 'binding'. "
            f"Leave that out, or choose another with {term('launcher')}."
        )


def _environment(request: Request, machine: Machine) -> Reasoned:
    """What the kit does to the launcher's variables."""
    stage, site, layout, exported = request.stage, request.site, request.layout, machine.environ
    env: Reasoned = dict.fromkeys(machine.left_over, (None, "another launch left it"))
    if stage.clear:
        of_job = (name for name in machine.environ if is_listed(name, machine.scheduler.job_variables))
        env.update({name: (machine.environ[name], "the launcher finds its job by it") for name in of_job})
        exported = {name: exported.get(name, "") for name in arguments.KEPT_BY_CLEARENV}
    from_site = site.variables(exported, pinned=request.binding != "none")
    env.update({key: (value, f"the site {site.name}") for key, value in from_site.items()})
    env.update({key: (value, term("env")) for key, value in stage.environ})
    if request.substitute and (GPU_AWARE_MPI in env or GPU_AWARE_MPI in machine.environ):
        env[GPU_AWARE_MPI] = "0", "Cray MPICH would abort the kit's probe, which uses no GPU"
    env.pop(arguments.THREADS, None)
    if (threads := layout.common_threads) and not request.agents:
        env[arguments.THREADS] = str(threads), layout.groups[0].why_threads
    request.hidden_gpus = _hidden_gpus(machine, layout, request.launcher, env)
    if request.hidden_gpus is not None:
        env[site.gpu_variable] = None, "it names this node's GPUs, and other nodes have their own"
    if not request.launcher.size_variable:
        env[RANKS] = str(layout.ranks), "the launcher does not tell its ranks how many they are"
    if request.wrapped and _may_lack_locale({**machine.environ, **dict(stage.environ)}):
        env[BADLANG] = "0", "on a node without this locale, each rank's wrapper would print a warning"
    return env


def _hidden_gpus(machine: Machine, layout: Layout, launcher: Launcher, env: Reasoned) -> str | None:
    """This host's value of the GPUs' variable, if the launcher would pass it to nodes on which it is wrong."""
    variable, here = machine.site.gpu_variable, layout.allocation.this_host()
    value = machine.environ.get(variable)
    if not value or variable in env or launcher.names_gpus or not launcher.rank_variable or layout.allocation.imagined:
        return None
    from_scheduler = any(host.gpus for host in machine.job.hosts)
    by_identity = not all(name.replace(".", "").isdigit() for name in devices.named(value))
    elsewhere = any(host is not here for host, _ in layout.hosts)
    return value if elsewhere and (from_scheduler or by_identity) else None


def _feeder(request: Request) -> tuple[tuple[str, ...], bool]:
    """Words in front of a launcher that cannot be trusted with this input, which hand it straight to rank 0.

    They come with whether they copy it to a file, since rank 0 cannot open it anew.
    """
    limit, stdin, layout = request.launcher.stdin_limit, request.stdin, request.layout
    if limit is None or (stdin.size is not None and stdin.size <= limit):
        return (), False
    start = (*STARTER, f"stdin={STDIN}")
    if stdin.reopens and layout.hosts[0][0] is layout.allocation.this_host():
        return (*start, "--"), False
    return ((*start, f"spool={os.path.join(request.folder, 'stdin')}", "--"), True) if stdin.finite else ((), False)


def _prefixes(layout: Layout, site: str | None) -> dict[int, tuple[str, ...]]:
    if not registry().has("rank_prefix"):
        return {}
    return {g.first: arguments.arguments(registry().call("rank_prefix", group=g, site=site)) for g in layout.groups}


def _may_lack_locale(environ: Mapping[str, str]) -> bool:
    locales = {value for name, value in environ.items() if name == "LANG" or name.startswith("LC_")}
    return BADLANG not in environ and not locales <= {"", "C", "POSIX", "C.UTF-8"}


def _program_word(choice: Choice, machine: Machine, env: Mapping[str, object]) -> str:
    """The launcher's bare name where PATH leads to it, as an operator would type it."""
    if choice.program is None:
        return choice.launcher.command
    name = os.path.basename(choice.program.path)
    on_path = machine.facts.on_path(name)
    return name if on_path == choice.program.path and "PATH" not in env else choice.program.path


def _obstacle(choice: Choice, machine: Machine, layout: Layout, line: Details) -> str:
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
    if line.wrapper.wanted and machine.facts.perl is None:
        return (
            "Each rank runs under a wrapper in Perl, which tells whether it succeeded, and there is no perl here. "
            f"Put one on PATH, or rely on the launcher's own status with {_WRAPPER_SWITCH}=off."
        )
    return line.mismatch
