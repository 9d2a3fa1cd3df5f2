"""The program that each rank of ``mpirun(mpiserial(...) + ...)`` runs. It takes a JSON list of commands."""

from __future__ import annotations

import json
import sys

from mpirun_kit.cli.common import guarded
from mpirun_kit.farm import serial
from mpirun_kit.farm.command_files import CommandFile


def _run() -> int:
    serial.world_size()
    with open(sys.argv[1]) as file:
        commands = json.load(file)
    batch = CommandFile("batch", numbers=list(range(1, len(commands) + 1)), commands=commands)
    summary, status = serial.run_serial([batch], slots=int(sys.argv[2]) if sys.argv[2:] else 1)
    if status:
        print(summary, file=sys.stderr)
    return status


def main() -> None:
    sys.exit(guarded("mpirun_kit", _run))
