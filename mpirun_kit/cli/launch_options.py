"""Reads a launch from a command line: its programs, their options, and the job of a table that sizes them."""

from __future__ import annotations

import argparse
import functools
import os
from typing import TYPE_CHECKING, NamedTuple

from mpirun_kit.cli import common
from mpirun_kit.cluster.launcher_options import options_problem
from mpirun_kit.cluster.machine import WithOptions
from mpirun_kit.errors import InvalidValue
from mpirun_kit.expr.arguments import THREADS
from mpirun_kit.expr.build import mpi, mpirun, openmp
from mpirun_kit.expr.commands import Runner
from mpirun_kit.expr.ranks import MPIRanks, side_by_side
from mpirun_kit.placement.counts import AS_INHERITED

if TYPE_CHECKING:
    from mpirun_kit.table.job import TableJob

_FROM_SHELL = "env"
_USAGE = "%(prog)s [OPTION...] -n RANKS [-t THREADS] PROG [ARG...] [: -n RANKS ... PROG [ARG...]]..."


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


def parser_for(command: str, description: str) -> argparse.ArgumentParser:
    parser = common.parser_for(command, description, _USAGE)
    common.add_machine(parser)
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


def parse(
    parser: argparse.ArgumentParser, words: list[str], default: str | None = None, all_by_default: bool = False
) -> ParsedLaunch:
    """``default`` stands for a program that is left out. With ``--job``, the empty text stands for its name there."""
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
