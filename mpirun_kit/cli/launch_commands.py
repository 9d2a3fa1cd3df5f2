"""The commands ``run``, ``plan``, ``check``, ``card`` and ``info``, and how a launch is read from their words."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import mpirun_kit
from mpirun_kit.cli import common
from mpirun_kit.cluster.facts import mpi4py_library
from mpirun_kit.cluster.machine import Machine, WithOptions
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.cluster.site import options_problem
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
from mpirun_kit.placement.layout import AS_INHERITED
from mpirun_kit.units import counted, shell_status, size_text

if TYPE_CHECKING:
    from mpirun_kit.table.job import TableJob

_FROM_SHELL = "env"
_ON_A_CARD = "program"  # stands for one that is left out
_USAGE = "%(prog)s [OPTION...] -n RANKS [-t THREADS] PROG [ARG...] [: -n RANKS ... PROG [ARG...]]..."
_NODES = "plan for N nodes (default: the job's, or as needed)"
_PLAN_FIELDS = ("launcher", "site", "argv", "env", "files", "nodes", "cwd", "warnings")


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
    common.add_needs(group.add_argument, "each rank")
    group.add_argument("--cd", metavar="DIR", help="the directory of these ranks")
    group.add_argument("--turbo", action="store_true", help="ask for the highest CPU frequency")
    group.add_argument("--trust-exit", action="store_true", help="judge these ranks by their exit status alone")
    group.add_argument("program", nargs=argparse.REMAINDER, metavar="PROG ARG")


def _launch_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = common.parser_for(command, description, _USAGE)
    common.add_machine(parser)
    common.add_job(parser)
    parser.add_argument("--allranks", action="store_true", help="as many ranks as the job card says")
    parser.add_argument("--label", action="store_true", help="mark each line of output with its rank")
    # With no nargs, argparse would take the option in "--add --unbuffered" for one of its own.
    text = "an option for the launcher, as in --add=--unbuffered"
    parser.add_argument("--add", action="append", default=[], nargs="?", metavar="WORD", help=text)
    return parser


def ranks_from(options: argparse.Namespace, words: list[str]) -> MPIRanks:
    """The ranks of a program, with all that its options say. A farm has only some of those options."""
    given = {key: value for key, value in vars(options).items() if value is not None}
    variables, threads = common.variables_from(options.env), options.threads
    if threads and variables.get(THREADS, str(threads)) != str(threads):
        raise InvalidValue(
            f"--env {THREADS}={variables[THREADS]} contradicts -t {threads}. Give the threads with -t alone."
        )
    ranks = mpi(words).env(**variables)
    if threads is not None:
        ranks = ranks.env(**{THREADS: AS_INHERITED}) if threads == _FROM_SHELL else openmp(ranks, threads)
    for key in filter(given.__contains__, ("ppn", "cpus", "gpus", "memory", "cd", "prefix", "modules")):
        ranks = getattr(ranks, "rpn" if key == "ppn" else key)(given[key])
    for key in filter(given.get, ("turbo", "trust_exit")):
        ranks = getattr(ranks, key)()
    return ranks * options.ranks if "ranks" in given else ranks


def _ranks(group: argparse.Namespace, default: str | None) -> MPIRanks:
    words = group.program[1:] if group.program[:1] == ["--"] else group.program
    if words:
        return ranks_from(group, [":" if word == "\\:" else word for word in words])
    if not default:
        raise InvalidValue("A program is missing. For example: mpirun-kit run -n 4 ./atm : -n 2 ./ocn")
    return ranks_from(group, [default])


def _later_groups(segments: list[list[str]]) -> Iterator[argparse.Namespace]:
    """The options of each program that follows a colon."""
    parser = argparse.ArgumentParser("mpirun-kit", _USAGE, allow_abbrev=False, add_help=False)
    _add_group(parser)
    for group, unknown in map(parser.parse_known_args, segments):
        if unknown:
            raise InvalidValue(
                f"{unknown[0]} cannot follow a colon. There each program takes -n, -t, --ppn, --cpus, --gpus, "
                "--memory, --env, --module, --prefix, --cd, --turbo and --trust-exit. "
                "Options of the whole launch go before the first program."
            )
        yield group


def _parse(
    parser: argparse.ArgumentParser, words: list[str], default: str | None = None, all_by_default: bool = False
) -> tuple[Runner, argparse.Namespace, TableJob | None]:
    """Read a launch, with the options of its first program and of the whole, and the job that it names.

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
    groups = [first, *_later_groups(segments[1:])]
    if problem := options_problem(tuple(first.add)):
        raise InvalidValue(f"--add: {problem}")
    asked = WithOptions(first.launcher or None, first.site or None, added=tuple(first.add))
    job, target = common.job_from(first, asked)
    if job is None:
        ranks = side_by_side([_ranks(group, default) for group in groups])
        first.allranks |= all_by_default and len(groups) == 1 and first.ranks is None
    elif job.launches and default == _ON_A_CARD:
        if len(groups) > 1 or first.allranks or _ranks(first, default) != mpi(default):
            raise InvalidValue(f"The launches of {job.name} get their sizes from the table. Leave out the programs.")
        return job.launch, first, job
    else:
        ranks = _ranks_of_job(job, groups, default)
    return mpirun(ranks, allranks=first.allranks, label_io=first.label, mpiimpl=target), first, job


def _ranks_of_job(job: TableJob, groups: list[argparse.Namespace], default: str | None) -> MPIRanks:
    """The table's ranks for the programs of a command line, which may leave out those that are switched off."""
    first, in_use = groups[0], job.programs_in_use
    if default is not None and len(groups) == 1 and not first.program:
        groups += _later_groups([[] for _ in in_use[1:]])
    names = list(job.resolved.programs) if len(groups) == len(job.resolved.programs) else in_use
    if len(groups) != len(names):
        raise InvalidValue(
            f"The job {job.name} has {counted(len(names), 'program')} ({', '.join(names)}), and the command line "
            f"has {len(groups)}. Give them in that order, with a lone : between them."
        )
    stems = [os.path.basename(group.program[0]).partition(".")[0].lower() for group in groups if group.program]
    if stems != (wanted := [name.lower() for name in names]) and sorted(stems) == sorted(wanted):
        # They would get each other's settings.
        raise InvalidValue(f"The job {job.name} has its programs in the order {' : '.join(names)}. Give them so.")
    for name, group in zip(names, groups, strict=True):
        ranks = _ranks(group, name if default == "" else default)
        options = vars(group) | {"threads": group.threads or common.variables_from(group.env).get(THREADS)}
        if first.allranks:
            ranks, options["ranks"] = ranks * 1, options["ranks"] or "all"  # a count beats the table's
        job.overrule(name, ranks, options)
    return job.ranks_for(**job.given)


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
    job, given, from_table = _parse(parser, words)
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


def plan(words: list[str]) -> int:
    parser = _launch_parser(
        "plan", "Show how programs would be launched, and why. It works on any machine, for any site."
    )
    parser.add_argument("--nodes", type=int, metavar="N", help=_NODES)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    runner, given, job = _parse(parser, words, default="")
    planned = resolve.plan(runner, nodes=given.nodes, exclude=given.exclude)
    if job is not None:
        from mpirun_kit.table.printing import sources

        rows = list(sources(job))
    if given.json:
        import json

        fields = {name: getattr(planned, name) for name in _PLAN_FIELDS}
        if job is not None:
            fields["table"] = {key: {"value": value, "from": origin} for key, value, origin in rows}
        print(json.dumps(fields, indent=2))
    else:
        lines = [planned.explain()]
        if job is not None:
            lines += ["", f"Table {job.path}, for {job.resolved}", *table(rows, most=len(rows))]
        print("\n".join(lines).encode(errors="backslashreplace").decode())
    return 0


def card(words: list[str]) -> int:
    parser = _launch_parser("card", "Print the header of a job script that fits the launch. Programs may be left out.")
    parser.add_argument("--nodes", type=int, metavar="N", help=_NODES)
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
    common.add_repeated(parser.add_argument, "--directive", "TEXT", "a line of the card, as in --directive=--no-kill")
    runner, given, job = _parse(parser, words, default=_ON_A_CARD)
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
    job, given, _ = _parse(parser, words, default=NO_PROGRAM, all_by_default=True)
    print(result := check(job, timeout=given.wait, exclude=given.exclude))
    return 0 if result.ok else 1


def info(words: list[str]) -> int:
    parser = common.parser_for("info", "Show what was detected, and each plugin's score.")
    common.add_machine(parser, exclude=False)
    given = parser.parse_args(words)
    machine = Machine.find(Target(given.launcher, given.site), os.environ)
    site, hosts = machine.site, machine.job.hosts
    try:
        choice = machine.choose()
        launcher = f"{choice.launcher.name} ({choice.why}){f'; not usable here: {choice.absent}' * bool(choice.absent)}"
    except MpirunKitError as error:
        launcher = f"none ({str(error).splitlines()[0]})"
    cpus, cores = sum(host.cpus for host in hosts), sum(host.core_count for host in hosts)
    size = f"{counted(len(hosts), 'node')} ({summary(host.name for host in hosts)}), {counted(cpus, 'CPU')}"
    if cores < cpus:
        size += f" on {counted(cores, 'core')}"
    size += f", {counted(sum(host.gpus or 0 for host in hosts), 'GPU')}"
    if all(host.memory for host in hosts):
        size += f", {size_text(sum(host.memory or 0 for host in hosts))} of memory"
    print(f"mpirun_kit {mpirun_kit.__version__}")
    print(f"Site:        {site.name or 'none'} ({machine.why_site}){f', from {site.file}' * bool(site.file)}")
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
