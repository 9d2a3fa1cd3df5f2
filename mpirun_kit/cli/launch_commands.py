"""The commands ``run``, ``plan``, ``check``, ``card`` and ``info``, and how a launch is read from their words."""

from __future__ import annotations

import argparse
import functools
import os
from typing import TYPE_CHECKING, NamedTuple

import mpirun_kit
from mpirun_kit.cli import common
from mpirun_kit.cluster.launcher_options import options_problem
from mpirun_kit.cluster.libraries import mpi4py_library
from mpirun_kit.cluster.machine import Machine, WithOptions
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.cluster.site_files import known_sites
from mpirun_kit.errors import InvalidValue, MpirunKitError, warn
from mpirun_kit.expr.arguments import THREADS
from mpirun_kit.expr.build import mpi, mpirun, openmp
from mpirun_kit.expr.commands import Runner, Target
from mpirun_kit.expr.ranks import MPIRanks, side_by_side
from mpirun_kit.launch import api, resolve
from mpirun_kit.launch.plan import table
from mpirun_kit.launch.stages import LINE_LOGGER
from mpirun_kit.observer import library
from mpirun_kit.placement.allocation import summary
from mpirun_kit.placement.counts import AS_INHERITED
from mpirun_kit.units import counted, shell_status, size_text

if TYPE_CHECKING:
    from mpirun_kit.table.job import TableJob

_FROM_SHELL = "env"
_ON_A_CARD = "program"  # stands for one that is left out
_USAGE = "%(prog)s [OPTION...] -n RANKS [-t THREADS] PROG [ARG...] [: -n RANKS ... PROG [ARG...]]..."
_PLAN_FIELDS = ("launcher", "site", "argv", "env", "files", "nodes", "cwd", "warnings")


class ParsedLaunch(NamedTuple):
    """What a command line asks for. With ``--job``, ``programs`` has what the line itself says of each, by its name."""

    runner: Runner
    options: argparse.Namespace
    job: TableJob | None = None
    programs: dict[str, MPIRanks] | None = None


def _threads(text: str) -> int | str:
    try:
        return text if text == _FROM_SHELL else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor {_FROM_SHELL}") from None


def _add_group(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for each program", "A lone : starts the next program; write \\: for a colon.")
    group.add_argument("-n", "-np", "--ranks", type=int, metavar="RANKS", help="the number of ranks (default: 1)")
    group.add_argument("-t", "--threads", type=_threads, help="threads for each rank, or env for the shell's")
    group.add_argument("--ppn", type=int, metavar="P", help="ranks on each node")
    group.add_argument("--cpus", type=int, metavar="C", help="CPUs for each rank (default: its threads)")
    group.add_argument("--gpus", type=int, metavar="G", help="GPUs for each rank")
    group.add_argument("--memory", metavar="SIZE", help="memory for each rank, such as 6G; ranks are spread to fit")
    common.add_surroundings(group.add_argument, "these ranks")
    group.add_argument("--cd", metavar="DIR", help="the directory of these ranks")
    group.add_argument("--turbo", action="store_true", help="ask for the highest CPU frequency")
    group.add_argument("--trust-exit", action="store_true", help="judge these ranks by their exit status alone")
    group.add_argument("program", nargs=argparse.REMAINDER, metavar="PROG ARG")


def _launch_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = common.parser_for(command, description, _USAGE)
    common.add_machine(parser)
    common.add_exclude(parser)
    common.add_job(parser)
    parser.add_argument("--allranks", action="store_true", help="as many ranks as the job card says")
    parser.add_argument("--label", action="store_true", help="mark each line of output with its rank")
    parser.add_argument(
        "--add",
        action="append",
        default=[],
        nargs="?",  # argparse takes the option in "--add --unbuffered" for one of its own
        metavar="WORD",
        help="an option for the launcher, as in --add=--unbuffered",
    )
    return parser


def _ranks(group: argparse.Namespace, default: str | None) -> MPIRanks:
    words = group.program[1:] if group.program[:1] == ["--"] else group.program
    if not words and default is None:
        raise InvalidValue("A program is missing. For example: mpirun-kit run -n 4 ./atm : -n 2 ./ocn")
    ranks = mpi([":" if word == "\\:" else word for word in words] or [default])
    for name, text in common.variables_from(group.env).items():
        ranks = ranks.env(**{name: text})
        if group.threads and name == THREADS and text != str(group.threads):
            raise InvalidValue(f"--env {name}={text} contradicts -t {group.threads}. Give the threads with -t alone.")
    if group.threads == _FROM_SHELL:
        ranks = ranks.env(**{THREADS: AS_INHERITED})
    elif group.threads is not None:
        ranks = openmp(ranks, group.threads)
    settings = {"rpn": group.ppn, "cpus": group.cpus, "gpus": group.gpus, "memory": group.memory, "cd": group.cd}
    settings |= {"prefix": group.prefix or None, "modules": group.module or None}
    for method, value in settings.items():
        ranks = ranks if value is None else getattr(ranks, method)(value)
    ranks = ranks.turbo() if group.turbo else ranks
    ranks = ranks.trust_exit() if group.trust_exit else ranks
    return ranks if group.ranks is None else ranks * group.ranks


def _later_group(words: list[str]) -> argparse.Namespace:
    group, unknown = _later_parser().parse_known_args(words)
    if unknown:
        raise InvalidValue(
            f"{unknown[0]} cannot follow a colon. There each program takes -n, -t, --ppn, --cpus, --gpus, --memory, "
            "--env, --module, --prefix, --cd, --turbo and --trust-exit. "
            "Options of the whole launch go before the first program."
        )
    return group


@functools.cache
def _later_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mpirun-kit", _USAGE, allow_abbrev=False, add_help=False)
    _add_group(parser)
    return parser


def _parse(
    parser: argparse.ArgumentParser, words: list[str], default: str | None = None, all_by_default: bool = False
) -> ParsedLaunch:
    """Read a launch.

    ``default`` stands for a program that is left out. With ``--job``, the empty text stands for its name there.
    """
    segments: list[list[str]] = [[]]
    for word in words:
        if word == ":":
            segments.append([])
        else:
            segments[-1].append(word)
    _add_group(parser)
    first, unknown = parser.parse_known_args(segments[0])
    if None in first.add:
        raise InvalidValue("--add needs its word after an equals sign, as in --add=--unbuffered.")
    if unknown:
        raise InvalidValue(
            f"{unknown[0]} is not an option of {parser.prog}; --help lists those. "
            f"If it is the launcher's, write --add={unknown[0]}."
        )
    groups = [first]
    groups += map(_later_group, segments[1:])
    if problem := options_problem(tuple(first.add)):
        raise InvalidValue(f"--add: {problem}")
    job, target = common.job_from(
        first, WithOptions(first.launcher or None, first.site or None, added=tuple(first.add))
    )
    if job is None:
        parts = [_ranks(group, default if default != "" else None) for group in groups]
        is_unsized = len(groups) == 1 and first.ranks is None
        allranks = first.allranks or (all_by_default and is_unsized)
        runner = mpirun(side_by_side(parts), allranks=allranks, label_io=first.label, mpiimpl=target)
        return ParsedLaunch(runner, first)
    if job.launches and default == _ON_A_CARD:
        if len(groups) > 1 or _ranks(first, default) != mpi(default):
            raise InvalidValue(f"The launches of {job.name} get their sizes from the table. Leave out the programs.")
        return ParsedLaunch(job.launch, first, job)
    if default is not None and len(groups) == 1 and not first.program:
        groups += [_later_group([]) for _ in job.programs_in_use[1:]]
    names = job.names_for(len(groups))
    programs = {
        name: _ranks(group, default or (None if default is None else name))
        for name, group in zip(names, groups, strict=True)
    }
    job.require_order(names, [os.path.basename(group.program[0]) for group in groups if group.program])
    for name, group in zip(names, groups, strict=True):
        job.leave_out(name, *(key for key in ("gpus", "ppn") if getattr(group, key) == 0))
    if first.allranks:
        job.leave_out(names[0], "ranks", "fill_nodes")
        programs = {name: ranks * 1 for name, ranks in programs.items()}
    runner = mpirun(job.ranks_for(**programs), allranks=first.allranks, label_io=first.label, mpiimpl=target)
    return ParsedLaunch(runner, first, job, programs)


def run(words: list[str]) -> int:
    parser = _launch_parser("run", "Launch programs as one MPI world. The exit status is the launch's.")
    parser.add_argument("--timeout", metavar="T", help="stop it after T, and exit 124")
    parser.add_argument("--grace", metavar="T", help="when the kit stops it, from SIGTERM to SIGKILL (default: 5s)")
    parser.add_argument("-v", "--verbose", action="store_true", help="print the launcher's line before it runs")
    parser.add_argument("--usage", action="store_true", help="end with the time and memory that each program used")
    common.add_watch(parser)
    parser.add_argument("--screen", action=argparse.BooleanOptionalAction, help="probe the nodes, and avoid bad ones")
    parser.add_argument("--relaunch", type=int, metavar="N", help="launch again after a node's failure, up to N times")
    parser.add_argument("--prepare", metavar="TEXT", help="a shell command that gets ready for a relaunch, or refuses")
    parser.add_argument("--record", metavar="FILE", help="add a line of JSON for each attempt")
    job, given, from_table, _ = _parse(parser, words)
    if from_table:
        given.relaunch = given.relaunch or 0  # the table's 'prepare' may be for other jobs
    if given.verbose:
        _print_launch_lines()
    names = "timeout", "grace", "usage", "exclude", "screen", "relaunch", "prepare", "record"
    options = {name: getattr(given, name) for name in names}
    return shell_status(api.run(job, watch=common.watch_from(given), **options))


def _print_launch_lines() -> None:
    import logging

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("mpirun-kit: %(message)s"))
    logger = logging.getLogger(LINE_LOGGER)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


def _add_nodes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nodes", type=int, metavar="N", help="plan for N nodes (default: the job's, or as needed)")


def plan(words: list[str]) -> int:
    parser = _launch_parser(
        "plan", "Show how programs would be launched, and why. It works on any machine, for any site."
    )
    _add_nodes(parser)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    runner, given, job, programs = _parse(parser, words, default="")
    planned = resolve.plan(runner, nodes=given.nodes, exclude=given.exclude)
    if job is not None:
        from mpirun_kit.table.printing import explain, sources
    if given.json:
        import json

        fields = {name: getattr(planned, name) for name in _PLAN_FIELDS}
        if job is not None:
            fields["table"] = {
                key: {"value": value, "from": origin} for key, value, origin in sources(job, programs or {})
            }
        print(json.dumps(fields, indent=2))
    else:
        text = planned.explain() + (f"\n\n{explain(job, programs or {})}" if job else "")
        print(text.encode(errors="backslashreplace").decode())
    return 0


def card(words: list[str]) -> int:
    parser = _launch_parser("card", "Print the header of a job script that fits the launch. Programs may be left out.")
    _add_nodes(parser)
    parser.add_argument("--time", metavar="T", help="the job's time limit, such as 30m or 01:30:00")
    parser.add_argument("--account", metavar="A", help="the account or project to charge")
    parser.add_argument("--queue", metavar="Q", help="the queue or partition")
    parser.add_argument("--qos", metavar="Q", help="the quality of service")
    parser.add_argument("--name", metavar="N", help="the job's name")
    parser.add_argument("--node-memory", metavar="SIZE", help="memory to ask for on each node, or all")
    parser.add_argument("--spares", type=int, metavar="N", help="N more nodes, to take the place of bad ones")
    nodes = parser.add_mutually_exclusive_group()
    nodes.add_argument("--exclusive", action="store_const", const=True, help="ask for whole nodes")
    nodes.add_argument("--shared", action="store_const", const=False, dest="exclusive", help="share nodes with others")
    parser.add_argument(
        "--directive",
        action="append",
        default=[],
        metavar="TEXT",
        help="a line of the card, as in --directive=--no-kill",
    )
    runner, given, job, _ = _parse(parser, words, default=_ON_A_CARD)
    names = "time", "account", "queue", "qos", "name", "exclusive", "node_memory", "spares", "exclude"
    wishes = {"directives": given.directive, **{name: getattr(given, name) for name in names}}
    wishes = {name: value for name, value in wishes.items() if value is not None}
    if job is None and given.time is None:
        parser.error("the following arguments are required: --time")
    planned = job.plan_offline(runner) if job and given.nodes is None else resolve.plan(runner, nodes=given.nodes)
    text = job.card_for(planned, **wishes) if job else planned.card(**wishes)
    for warning in planned.warnings:
        warn(warning)
    print(text, end="")
    return 0


def check(words: list[str]) -> int:
    from mpirun_kit.launch.check import NO_PROGRAM, check

    parser = _launch_parser(
        "check", "Launch a probe in place of each program, which may be left out. Exit 1 on a problem."
    )
    parser.add_argument("--timeout", dest="wait", metavar="T", default="120", help="give up after T (default: 120)")
    job, given, *_ = _parse(parser, words, default=NO_PROGRAM, all_by_default=True)
    print(result := check(job, timeout=given.wait, exclude=given.exclude))
    return 0 if result.ok else 1


def info(words: list[str]) -> int:
    parser = common.parser_for("info", "Show what was detected, and each plugin's score.")
    common.add_machine(parser)
    given = parser.parse_args(words)
    machine = Machine.find(Target(given.launcher, given.site), os.environ)
    site, hosts = machine.site, machine.job.hosts
    try:
        choice = machine.choose()
        launcher = f"{choice.launcher.name} ({choice.why}){f'; not usable here: {choice.absent}' * bool(choice.absent)}"
    except MpirunKitError as error:
        launcher = f"none ({str(error).splitlines()[0]})"
    size = f"{counted(len(hosts), 'node')} ({summary(host.name for host in hosts)}), "
    size += counted(sum(host.cpus for host in hosts), "CPU")
    if (cores := sum(host.core_count for host in hosts)) < sum(host.cpus for host in hosts):
        size += f" on {counted(cores, 'core')}"
    print(f"mpirun_kit {mpirun_kit.__version__}")
    print(f"Site:        {site.name or 'none'} ({machine.why_site}){f', from {site.file}' * bool(site.file)}")
    size += f", {counted(sum(host.gpus or 0 for host in hosts), 'GPU')}"
    if all(host.memory for host in hosts):
        size += f", {size_text(sum(host.memory or 0 for host in hosts))} of memory"
    print(f"Allocation:  {machine.job.source}: {size}")
    if machine.job.assumed:
        print(f"Assumed:     {machine.job.assumed}")
    print(f"Launcher:    {launcher}")
    print(f"mpi4py uses: {mpi4py_library() or 'no MPI library'}")
    print(f"Observer:    {f'none: {why}' if (why := library.why_absent(os.environ, site.observe)) else library.PATH}")
    found = [(plugin.name, detection) for plugin, detection in machine.detections()]
    if batch := registry().call("batch_runner"):
        found.append((batch.name, batch.detect(machine.facts)))
    rows = [(name, f"{detection.score:3.0f}", detection.reason) for name, detection in found]
    rows += [(name, "  -", f"failed to load: {why}") for name, why in registry().broken.items()]
    print("\nPlugins, with score and reason", *table(rows), sep="\n")
    print("\nKnown sites:", ", ".join(known_sites(os.environ)))
    return 0
