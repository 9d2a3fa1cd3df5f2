"""The commands ``run``, ``plan``, ``check``, ``card`` and ``info``."""

import argparse
import functools
import os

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
from mpirun_kit.expr.ranks import MPIRanks
from mpirun_kit.launch import api, resolve
from mpirun_kit.launch.plan import table
from mpirun_kit.launch.reporting import LINE_LOGGER
from mpirun_kit.placement.allocation import summary
from mpirun_kit.placement.counts import AS_INHERITED
from mpirun_kit.units import counted, shell_status, size_text

_PLAN_FIELDS = ("launcher", "site", "argv", "env", "files", "nodes", "cwd", "warnings")
_FROM_SHELL = "env"
_USAGE = "%(prog)s [OPTION...] -n RANKS [-t THREADS] PROG [ARG...] [: -n RANKS ... PROG [ARG...]]..."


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
    group.add_argument("--env", action="append", default=[], metavar="K=V", help="a variable for these ranks")
    group.add_argument("--cd", metavar="DIR", help="the directory of these ranks")
    group.add_argument("--turbo", action="store_true", help="ask for the highest CPU frequency")
    group.add_argument("program", nargs=argparse.REMAINDER, metavar="PROG ARG")


def _parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = common.parser_for(command, description, _USAGE)
    common.add_machine(parser)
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
    for assignment in group.env:
        if "=" not in assignment:
            raise InvalidValue(f"--env {assignment} has no value. Write --env {assignment}=VALUE.")
        name, text = assignment.split("=", 1)
        ranks = ranks.env(**{name: text})
        if group.threads and name == THREADS and text != str(group.threads):
            raise InvalidValue(f"--env {assignment} contradicts -t {group.threads}. Give the threads with -t alone.")
    if group.threads == _FROM_SHELL:
        ranks = ranks.env(**{THREADS: AS_INHERITED})
    elif group.threads is not None:
        ranks = openmp(ranks, group.threads)
    settings = {"rpn": group.ppn, "cpus": group.cpus, "gpus": group.gpus, "memory": group.memory, "cd": group.cd}
    for method, value in settings.items():
        ranks = ranks if value is None else getattr(ranks, method)(value)
    return (ranks.turbo() if group.turbo else ranks) * (1 if group.ranks is None else group.ranks)


def _later_group(words: list[str]) -> argparse.Namespace:
    group, unknown = _later_parser().parse_known_args(words)
    if unknown:
        raise InvalidValue(
            f"{unknown[0]} cannot follow a colon. There each program takes -n, -t, --ppn, --cpus, --gpus, --memory, "
            "--env, --cd and --turbo. Options of the whole launch go before the first program."
        )
    return group


@functools.cache
def _later_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mpirun-kit", _USAGE, allow_abbrev=False, add_help=False)
    _add_group(parser)
    return parser


def _parse(
    parser: argparse.ArgumentParser, words: list[str], default: str | None = None, all_by_default: bool = False
) -> tuple[Runner, argparse.Namespace]:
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
    ranks = sum((_ranks(group, default) for group in groups[1:]), _ranks(first, default))
    unsized = len(groups) == 1 and first.ranks is None
    allranks = first.allranks or (all_by_default and unsized)
    if problem := options_problem(tuple(first.add)):
        raise InvalidValue(f"--add: {problem}")
    target = WithOptions(first.launcher or None, first.site or None, added=tuple(first.add))
    return mpirun(ranks, allranks=allranks, label_io=first.label, mpiimpl=target), first


def run(words: list[str]) -> int:
    parser = _parser("run", "Launch programs as one MPI world. The exit status is the launch's.")
    parser.add_argument("--timeout", metavar="T", help="stop it after T, and exit 124")
    parser.add_argument("-v", "--verbose", action="store_true", help="print the launcher's line before it runs")
    parser.add_argument("--usage", action="store_true", help="end with the time and memory that each program used")
    common.add_watch(parser)
    job, given = _parse(parser, words)
    if given.verbose:
        _print_launch_lines()
    return shell_status(api.run(job, timeout=given.timeout, watch=common.watch_from(given), usage=given.usage))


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
    parser = _parser("plan", "Show how programs would be launched, and why. It works on any machine, for any site.")
    _add_nodes(parser)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    job, given = _parse(parser, words)
    planned = resolve.plan(job, nodes=given.nodes)
    if given.json:
        import json

        print(json.dumps({name: getattr(planned, name) for name in _PLAN_FIELDS}, indent=2))
    else:
        print(planned.explain().encode(errors="backslashreplace").decode())
    return 0


def card(words: list[str]) -> int:
    parser = _parser("card", "Print the header of a job script that fits the launch. Programs may be left out.")
    _add_nodes(parser)
    parser.add_argument("--time", metavar="T", required=True, help="the job's time limit, such as 30m or 01:30:00")
    parser.add_argument("--account", metavar="A", help="the account or project to charge")
    parser.add_argument("--queue", metavar="Q", help="the queue or partition")
    parser.add_argument("--qos", metavar="Q", help="the quality of service")
    parser.add_argument("--name", metavar="N", help="the job's name")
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
    job, given = _parse(parser, words, default="program")
    planned = resolve.plan(job, nodes=given.nodes)
    texts = {name: getattr(given, name) for name in ("account", "queue", "qos", "name", "exclusive")}
    text = planned.card(given.time, directives=given.directive, **texts)
    for warning in planned.warnings:
        warn(warning)
    print(text, end="")
    return 0


def check(words: list[str]) -> int:
    from mpirun_kit.launch.check import run_check

    parser = _parser("check", "Launch a probe in place of each program, which may be left out. Exit 1 on a problem.")
    parser.add_argument("--timeout", metavar="T", default="120", help="give up after T (default: 120)")
    job, given = _parse(parser, words, default=run_check.NO_PROGRAM, all_by_default=True)
    print(result := run_check.check(job, timeout=given.timeout))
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
    found = [(plugin.name, detection) for plugin, detection in machine.detections()]
    if batch := registry().call("batch_runner"):
        found.append((batch.name, batch.detect(machine.facts)))
    rows = [(name, f"{detection.score:3.0f}", detection.reason) for name, detection in found]
    rows += [(name, "  -", f"failed to load: {why}") for name, why in registry().broken.items()]
    print("\nPlugins, with score and reason", *table(rows), sep="\n")
    print("\nKnown sites:", ", ".join(known_sites(os.environ)))
    return 0
