"""The program that each rank of ``mpirun(mpiserial(...) + ...)`` runs. It takes a JSON list of commands."""

import contextlib
import itertools
import json
import os
import sys

from mpirun_kit.cli.common import guarded
from mpirun_kit.cluster import machine
from mpirun_kit.errors import FarmError
from mpirun_kit.farm.cmdfile import runner
from mpirun_kit.farm.cmdfile.reader import CommandFile
from mpirun_kit.farm.engine import under_launcher


def _claim(folder: str) -> int:
    """A number from 0 that no other copy of this program has."""
    for number in itertools.count():
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.join(folder, f"copy{number}"))
            break
    return number


def _run() -> int:
    first, step = 0, 1
    try:
        runner.world_size()
    except FarmError:  # without one MPI world the copies cannot share the list as they go, so each takes its part
        rank = machine.enclosing_rank(os.environ)
        if rank is None or rank.size is None:
            raise
        first, step = _claim(os.path.dirname(sys.argv[1])), rank.size
        under_launcher.stay_alone()
    with open(sys.argv[1]) as file:
        commands = json.load(file)
    numbers = list(range(1, len(commands) + 1))
    batch = CommandFile("batch", numbers=numbers[first::step], commands=commands[first::step])
    summary, status = runner.run_serial([batch], slots=int(sys.argv[2]) if sys.argv[2:] else 1)
    if status:
        print(summary, file=sys.stderr)
    return status


def main() -> None:
    sys.exit(guarded("mpirun-kit", _run))
