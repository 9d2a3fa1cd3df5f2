"""Lays a launch out, has its launcher render it, and makes a plan of the result."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

from mpirun_kit.errors import Unsupported
from mpirun_kit.expr import words
from mpirun_kit.expr.ranks import distinct
from mpirun_kit.expr.runner import Stage
from mpirun_kit.launch.allocation import Allocation
from mpirun_kit.launch.facts import mpi4py_library
from mpirun_kit.launch.launcher import Launcher, Request
from mpirun_kit.launch.layout import Layout
from mpirun_kit.launch.machine import nesting
from mpirun_kit.launch.machine.choice import Choice, Machine
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.planning import cautions, rank_words
from mpirun_kit.launch.planning.binding import Binding, binding_for
from mpirun_kit.launch.planning.details import Details
from mpirun_kit.launch.planning.draft import Draft, Part
from mpirun_kit.launch.planning.groups import groups_of, layout_of
from mpirun_kit.launch.planning.options import Input, PlanOptions
from mpirun_kit.launch.registry import registry
from mpirun_kit.process import devices
from mpirun_kit.units import brief

Settings = dict[str, tuple[str | None, str]]  # each variable's value, or None to remove it, and the reason


def allocation_for(stage: Stage, machine: Machine, choice: Choice | None, options: PlanOptions) -> Allocation:
    assert stage.job is not None
    gpus = any(rank.gpus_each for rank in distinct(stage.job.ranks))
    if options.allocation:
        return options.allocation
    whole = machine.allocation(choice.launcher.scheduler if choice else "", options.nodes, gpus)
    lost = options.lost_hosts(machine) if options.lost_hosts else ()
    left = tuple(host for host in whole.hosts if host.name not in lost)
    if len(left) in (0, len(whole.hosts)):
        return whole
    return replace(whole, hosts=left, source=f"{whole.source}, which has lost {brief(', '.join(sorted(lost)), 60)}")


def arrange(stage: Stage, machine: Machine, choice: Choice, options: PlanOptions) -> tuple[Layout, str]:
    """The layout, and the reason if the launcher keeps its groups apart."""
    assert stage.job is not None
    launcher, job = choice.launcher, stage.job
    allocation = allocation_for(stage, machine, choice, options)
    groups = groups_of(stage, allocation, machine.environ)
    asked = {"turbo": any(group.turbo for group in groups), "label_io": job.label_io}
    for name, wanted in {**asked, "scheduler_distribution": job.scheduler_distribution}.items():
        if wanted and name not in launcher.offers:
            able = [other.name for other in registry().launchers() if name in other.offers]
            raise Unsupported(
                f"The launcher {launcher.name} cannot do {name}. Leave it out, or use {' or '.join(able)}."
            )
    isolate = launcher.isolation if len(groups) > 1 and any(group.per_node for group in groups) else ""
    return options.layout or layout_of(stage, groups, allocation, isolate), isolate


def plan_launch(stage: Stage, machine: Machine, choice: Choice, options: PlanOptions, folder: str) -> Plan:
    assert stage.job is not None
    site, launcher = machine.site, choice.launcher
    layout, isolate = arrange(stage, machine, choice, options)
    binding = Binding("none") if options.agents else binding_for(layout, machine, launcher)
    env = _environment(stage, machine, layout, binding, options)
    hidden_gpus = _hidden_gpus(machine, layout, launcher, env)
    if hidden_gpus is not None:
        env[site.gpu_variable] = None, "it names this node's GPUs, and other nodes have their own"
    if not launcher.size_variable:
        env[nesting.RANKS] = str(layout.ranks), "the launcher does not tell its ranks how many they are"
    feeder = _feeder(launcher, layout, options.stdin, folder)
    prefixes = {} if options.agents else _prefixes(layout, site.name or None)
    library = mpi4py_library if options.agents else functools.partial(_library, layout, machine, stage.cwd)
    if options.substitute:
        layout = replace(layout, groups=tuple(replace(g, argv=options.substitute(g)) for g in layout.groups))
        library = functools.partial(lambda real: real() or mpi4py_library(), library)
    request = Request(
        layout=layout,
        facts=machine.facts,
        launcher=launcher,
        program=choice.program,
        site=site,
        folder=folder,
        environ={key: value for key, (value, _) in env.items() if value is not None},
        binding=binding.style,
        plain_nodes=binding.plain_nodes,
        whole_domains=binding.whole_domains,
        overlap=options.agents or layout.reserved or machine.job.interactive,
        label=stage.job.label_io,
        distribution=stage.job.scheduler_distribution,
        library=library,
        prefixes=prefixes,
        watch_token="" if layout.allocation.local else options.watch_token,
        scheduler=machine.scheduler,
        hidden_gpus=hidden_gpus,
        own_stdin=bool(feeder),
        agents=options.agents,
        added=machine.added,
    )
    line = launcher.render(request)
    line.finish()
    if line.unpinned:
        binding = binding._replace(style="none")
        for name in site.env.keys() - site.unpinned_env.keys() - dict(stage.environ).keys():
            env.pop(name, None)
    env.update(line.env)
    warnings = [binding.warning, *line.warnings]
    notes = [binding.note, *line.notes, isolate and f"Each group has nodes of its own: {isolate}."]
    if not options.agents:
        warnings += cautions.warnings(stage, machine, layout)
        notes += cautions.notes(layout)
    parts = (Part((*feeder, _program_word(choice, machine, env), *line.subcommand), "the launcher"), *line.parts)
    details = Details(
        why_site=machine.why_site,
        why_launcher=choice.why,
        parts=parts,
        why_env={key: why for key, (_, why) in env.items()},
        notes=tuple(filter(None, notes)),
        layout=layout,
        unset=tuple(key for key, (value, _) in env.items() if value is None),
        clear=stage.clear,
        stack=site.stack_bytes,
        folder=folder,
        obstacle=_obstacle(choice, layout, line),
        binding=binding.style,
        names_hosts=line.names_hosts or layout.allocation.local,
        needs_folder=any(word.startswith("spool=") for word in feeder),
        before=line.before,
        cancel=line.cancel,
        witness=line.witness,
        movable=line.movable,
        waits_for_room=line.waits_for_room,
        isolate=isolate,
        in_order=(stage.job.scheduler_distribution or "block").startswith("block") and not line.redirected,
        site=site,
    )
    return Plan(
        launcher=launcher.name,
        site=site.name or None,
        argv=[word for part in parts for word in part.words],
        env={key: value for key, (value, _) in env.items() if value is not None},
        files=line.files,
        nodes=len(layout.load),
        cwd=stage.cwd,
        warnings=tuple(filter(None, warnings)),
        details=details,
    )


def _environment(stage: Stage, machine: Machine, layout: Layout, binding: Binding, options: PlanOptions) -> Settings:
    site = machine.site
    env: Settings = dict.fromkeys(machine.left_over, (None, "another launch left it"))
    from_site = site.unpinned_env if binding.style == "none" else site.env
    env.update({key: (value, f"the site {site.name}") for key, value in from_site.items()})
    env.update({key: (value, ".env()") for key, value in stage.environ})
    env.pop(words.THREADS, None)
    if (threads := layout.common_threads) and not options.agents:
        env[words.THREADS] = str(threads), layout.groups[0].why_threads
    return env


def _hidden_gpus(machine: Machine, layout: Layout, launcher: Launcher, env: Settings) -> str | None:
    """This host's value of the GPUs' variable, if the launcher would pass it to nodes on which it is wrong."""
    variable, here = machine.site.gpu_variable, layout.allocation.this_host()
    value = machine.environ.get(variable)
    if not value or variable in env or launcher.names_gpus or not launcher.rank_variable or layout.allocation.imagined:
        return None
    from_scheduler = any(host.gpus for host in machine.job.hosts)
    by_identity = not all(name.replace(".", "").isdigit() for name in devices.named(value))
    elsewhere = any(host is not here for host, _ in layout.hosts)
    return value if elsewhere and (from_scheduler or by_identity) else None


def _feeder(launcher: Launcher, layout: Layout, stdin: Input, folder: str) -> tuple[str, ...]:
    """Words in front of a launcher that cannot be trusted with this input, which hand it straight to rank 0."""
    if launcher.stdin_limit is None or (stdin.size is not None and stdin.size <= launcher.stdin_limit):
        return ()
    start = (*rank_words.STARTER, f"stdin={rank_words.STDIN}")
    if stdin.reopens and layout.hosts[0][0] is layout.allocation.this_host():
        return (*start, "--")
    return (*start, f"spool={os.path.join(folder, 'stdin')}", "--") if stdin.finite else ()


def _prefixes(layout: Layout, site: str | None) -> dict[int, tuple[str, ...]]:
    if not registry().has("rank_prefix"):
        return {}
    return {g.first: words.arguments(registry().call("rank_prefix", group=g, site=site)) for g in layout.groups}


def _library(layout: Layout, machine: Machine, cwd: str | None) -> str:
    programs = dict.fromkeys((group.argv[0], group.cwd or cwd) for group in layout.groups)
    libraries: Iterator[str] = (machine.facts.mpi_library(*program) for program in programs)
    return next(filter(None, libraries), "")


def _program_word(choice: Choice, machine: Machine, env: Mapping[str, object]) -> str:
    """The launcher's bare name where PATH leads to it, as an operator would type it."""
    if choice.program is None:
        return choice.launcher.command
    name = os.path.basename(choice.program.path)
    on_path = machine.facts.on_path(name)
    return name if on_path == choice.program.path and "PATH" not in env else choice.program.path


def _obstacle(choice: Choice, layout: Layout, line: Draft) -> str:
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
