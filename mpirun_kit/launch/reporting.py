"""What a running command tells its logger or, with none, the user."""

from __future__ import annotations

import contextlib
import shlex
import sys
from typing import TYPE_CHECKING

from mpirun_kit.expr.arguments import shown
from mpirun_kit.expr.commands import Runner, Stage
from mpirun_kit.expr.ranks import distinct
from mpirun_kit.launch.plan import Plan
from mpirun_kit.terms import is_on_command_line
from mpirun_kit.units import brief

if TYPE_CHECKING:
    from logging import Logger

LINE_LOGGER = "mpi_impl"


def subject(command: Runner | Stage, limit: int = 300) -> str:
    """What a message calls a command. On the command line there is no expression to show."""
    stages = command.stages if isinstance(command, Runner) else (command,)
    if is_on_command_line() and (job := stages[0].job):
        programs = dict.fromkeys(rank.argv[0] for rank in distinct(job.ranks) if rank.argv)
        return brief(f"the launch of {' and '.join(programs)}", limit)
    return brief(shown(command), limit)


def log_launch_line(planned: Plan, logger: Logger | None) -> None:
    """With no logger it goes to the one that produtil uses, if the script logs at all."""
    if logger is None and (logging := sys.modules.get("logging")):
        logger = logging.getLogger(LINE_LOGGER)
    if logger is not None:
        logger.info("Launch line: %s", brief(shlex.join(planned.argv), 20_000))


def tell_user(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # the stream may be closed
        print(f"mpirun-kit: {message}", file=sys.stderr, flush=True)


def flush_own_streams() -> None:
    """What the script has printed comes before a command's output in the log."""
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()
