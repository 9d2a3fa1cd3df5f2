"""What the commands share: options, the parser, and errors without a traceback."""

from __future__ import annotations

import argparse
import io
import os
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from mpirun_kit import errors
from mpirun_kit.errors import InvalidValue, MpirunKitError
from mpirun_kit.units import TIMED_OUT

if TYPE_CHECKING:
    from mpirun_kit.expr.commands import Target
    from mpirun_kit.table.job import TableJob
    from mpirun_kit.watch.watcher import Watch

BAD_INPUT = 2


def guarded(name: str, action: Callable[[], int]) -> int:
    """Run a command, and turn the kit's errors into a message and a status."""

    def show(message: Warning | str, *_: object, **__: object) -> None:
        print(f"{name}: warning: {message}", file=sys.stderr)

    for stream in ("stdout", "stderr"):
        if getattr(sys, stream) is None:  # it was closed, as wrappers of daemons do
            setattr(sys, stream, open(os.devnull, "w"))
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings(), errors.on_command_line():
        warnings.simplefilter("default", errors.MpirunKitWarning)
        warnings.showwarning = show
        try:
            status = action()
            sys.stdout.flush()
            return status
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains again at exit
            return 141
        except (MpirunKitError, OSError) as error:
            text = str(error)
            if isinstance(error, OSError) and error.strerror and not isinstance(error, MpirunKitError):
                text = error.strerror + (f": {error.filename}" if error.filename else "")
            print(f"{name}: {text}", file=sys.stderr)
            if isinstance(error, errors.StateLost):
                return os.EX_TEMPFAIL
            return TIMED_OUT if isinstance(error, (errors.CommandTimeout, errors.JobHung)) else BAD_INPUT
        except KeyboardInterrupt:
            print(f"{name}: interrupted", file=sys.stderr)
            return 130


def parser_for(command: str, description: str, usage: str | None = None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(f"mpirun-kit {command}", usage, description, allow_abbrev=False)


def add_repeated(add: Callable[..., object], option: str, metavar: str, text: str) -> None:
    """Declare an option that may be given many times. ``add`` is a parser's or a group's ``add_argument``."""
    add(option, action="append", default=[], metavar=metavar, help=text)


def add_machine(parser: argparse.ArgumentParser, exclude: bool = True) -> None:
    parser.add_argument("--launcher", metavar="L", help="a launcher's name, in place of detection")
    parser.add_argument("--site", metavar="S", help="a site's name or file, in place of detection")
    if exclude:
        add_repeated(parser.add_argument, "--exclude", "HOSTS", "nodes to keep off, as n[1-3],n7")


def add_job(
    parser: argparse.ArgumentParser, text: str = "take all that no option gives from this job of the table"
) -> None:
    parser.add_argument("--job", metavar="NAME", help=text)
    parser.add_argument("--table", metavar="FILE", help="the job table (default: $MPIRUN_KIT_TABLE)")
    add_repeated(parser.add_argument, "--set", "NAME=VALUE", "a choice or value of the table")


def add_needs(add: Callable[..., object], whose: str) -> None:
    """Declare what a rank of a launch and a line of a farm may both be given, under the job table's keys."""
    add("--cpus", type=int, metavar="C", help=f"CPUs for {whose} (default: its threads)")
    add("--gpus", type=int, metavar="G", help=f"GPUs for {whose}")
    add("--memory", metavar="SIZE", help=f"memory to reserve for {whose}, such as 6G")
    add_repeated(add, "--env", "K[=V]", f"a variable for {whose}; K alone has its exported value")
    add("--module", action="append", dest="modules", metavar="NAME", help=f"an environment module for {whose}")
    add("--prefix", action="append", metavar="WORD", help=f"a word of a command in front of {whose}")


def variables_from(given: list[str]) -> dict[str, str]:
    """The variables of ``--env``. A name alone keeps a secret off the command line, which other users can read."""
    if unset := [each for each in given if "=" not in each and each not in os.environ]:
        raise InvalidValue(f"--env {unset[0]}: it is not exported. Export it, or write --env {unset[0]}=VALUE.")
    parts = (each.partition("=") for each in given)
    return {name: value if has_value else os.environ[name] for name, has_value, value in parts}


def settings_from(options: argparse.Namespace) -> dict[str, str]:
    if wrong := [each for each in options.set if "=" not in each]:
        raise InvalidValue(f"--set {wrong[0]} has no value. Write --set {wrong[0]}=VALUE.")
    return dict(each.split("=", 1) for each in options.set)


def job_from(options: argparse.Namespace, target: Target) -> tuple[TableJob | None, Target]:
    """The job that ``--job`` names. The target's site may be one of its table's files.

    The options that the command has and that were not given are filled in from the job's policy.
    """
    if options.job is None:
        if options.table or options.set:
            raise InvalidValue("--table and --set need --job NAME, the job to take from the table.")
        return None, target
    from mpirun_kit.table.job import load_table

    table = load_table(options.table)
    target = table.target(target)
    job = table.job_for(options.job, target, settings_from(options))
    for key, value in job.resolved.policy.items():
        if getattr(options, key, False) is None:
            setattr(options, key, value)
    return job, target


def add_watch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--watch", metavar="T", help="judge the work after T without progress")
    parser.add_argument("--on-hang", choices=("warn", "kill"), help="what to do when it is hung (default: warn)")
    parser.add_argument("--stall", metavar="T", help="treat busy work as hung after T without progress")
    parser.add_argument("--watch-file", action="append", metavar="F", help="a file whose growth is progress")


def watch_from(options: argparse.Namespace) -> Watch | None:
    if options.watch is None:
        if options.on_hang or options.stall or options.watch_file:
            raise InvalidValue("--on-hang, --stall and --watch-file need --watch T, the time without progress.")
        return None
    from mpirun_kit.watch.watcher import Watch

    return Watch(options.watch, on_hang=options.on_hang or "warn", stall=options.stall, files=options.watch_file or ())
