"""What the commands share: options, the parser, and errors without a traceback."""

from __future__ import annotations

import argparse
import io
import os
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from mpirun_kit.errors import (
    CommandTimeout,
    InvalidValue,
    JobHung,
    MpirunKitError,
    MpirunKitWarning,
    StateLost,
    on_command_line,
)
from mpirun_kit.units import TIMED_OUT

if TYPE_CHECKING:
    from mpirun_kit.expr.commands import Target
    from mpirun_kit.table.job import TableJob
    from mpirun_kit.watch.settings import Watch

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
    with warnings.catch_warnings(), on_command_line():
        warnings.simplefilter("default", MpirunKitWarning)
        warnings.showwarning = show
        try:
            status = action()
            sys.stdout.flush()
            return status
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains again at exit
            return 141
        except (MpirunKitError, OSError) as error:
            plain = isinstance(error, MpirunKitError) or not error.strerror
            text = error if plain else f"{error.strerror}{f': {error.filename}' if error.filename else ''}"  # type: ignore[union-attr]
            print(f"{name}: {text}", file=sys.stderr)
            if isinstance(error, StateLost):
                return os.EX_TEMPFAIL
            return TIMED_OUT if isinstance(error, (CommandTimeout, JobHung)) else BAD_INPUT
        except KeyboardInterrupt:
            print(f"{name}: interrupted", file=sys.stderr)
            return 130


def say_last(text: str, patient: bool) -> None:
    """Write to standard error. Unless ``patient``, a reader who has paused is waited for only a moment."""
    import contextlib
    import threading

    from mpirun_kit.farm.report.console import write

    def say() -> None:
        with contextlib.suppress(OSError):
            write(2, f"{text}\n".encode(sys.stderr.encoding or "utf-8", "backslashreplace"))

    thread = threading.Thread(target=say, daemon=True)
    thread.start()
    thread.join(None if patient else 2)


def parser_for(command: str, description: str, usage: str | None = None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(f"mpirun-kit {command}", usage, description, allow_abbrev=False)


def add_machine(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--launcher", metavar="L", help="a launcher's name, in place of detection")
    parser.add_argument("--site", metavar="S", help="a site's name or file, in place of detection")


def add_exclude(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--exclude", action="append", default=[], metavar="HOSTS", help="nodes to keep off, as n[1-3],n7"
    )


def add_table(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--table", metavar="FILE", help="the job table (default: $MPIRUN_KIT_TABLE)")
    parser.add_argument(
        "--set", action="append", default=[], metavar="NAME=VALUE", help="a choice or value of the table"
    )


def add_job(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--job", metavar="NAME", help="take all that no option gives from this job of the table")
    add_table(parser)


def add_surroundings(add: Callable[..., object], whose: str) -> None:
    add(
        "--env",
        action="append",
        default=[],
        metavar="K[=V]",
        help=f"a variable for {whose}; K alone has its exported value",
    )
    add("--module", action="append", default=[], metavar="NAME", help=f"an environment module for {whose}")
    add("--prefix", action="append", default=[], metavar="WORD", help=f"a word of a command in front of {whose}")


def _assignments(option: str, given: list[str]) -> dict[str, str]:
    if wrong := [each for each in given if "=" not in each]:
        raise InvalidValue(f"{option} {wrong[0]} has no value. Write {option} {wrong[0]}=VALUE.")
    return {name: value for name, _, value in (each.partition("=") for each in given)}


def variables_from(given: list[str]) -> dict[str, str]:
    """The variables of ``--env``. A name alone keeps a secret off the command line, which other users can read."""
    if unset := [each for each in given if "=" not in each and each not in os.environ]:
        raise InvalidValue(f"--env {unset[0]}: it is not exported. Export it, or write --env {unset[0]}=VALUE.")
    return _assignments("--env", [each if "=" in each else f"{each}={os.environ[each]}" for each in given])


def settings_from(options: argparse.Namespace) -> dict[str, str]:
    return _assignments("--set", options.set)


def job_from(options: argparse.Namespace, target: Target) -> tuple[TableJob | None, Target]:
    """The job that ``--job`` names. The target's site may be one of its table's files.

    The options that the command has and that were not given are filled in from the job's policy.
    """
    if options.job is None:
        if options.table or options.set:
            raise InvalidValue("--table and --set need --job NAME, the job to take from the table.")
        return None, target
    from mpirun_kit.table.table import load_table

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
    from mpirun_kit.watch.settings import Watch

    return Watch(options.watch, on_hang=options.on_hang or "warn", stall=options.stall, files=options.watch_file or ())
