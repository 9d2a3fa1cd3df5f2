"""What a running command tells its logger or, with none, the user."""

from __future__ import annotations

import contextlib
import sys
from typing import TYPE_CHECKING

from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.runtime.commands import line_without_values
from mpirun_kit.units import brief

if TYPE_CHECKING:
    from logging import Logger


def log_launch_line(planned: Plan, logger: Logger | None) -> None:
    """With no logger it goes to the one that produtil uses, if the script logs at all."""
    if logger is not None:
        logger.info("Launch line: %s", brief(planned.to_shell(), 2000))
    elif logging := sys.modules.get("logging"):
        logging.getLogger("mpi_impl").info("Launch line: %s", brief(line_without_values(planned), 2000))


def tell_user(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # the stream may be closed
        print(f"mpirun_kit: {message}", file=sys.stderr, flush=True)


def flush_own_streams() -> None:
    """What the script has printed comes before a command's output in the log."""
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()
