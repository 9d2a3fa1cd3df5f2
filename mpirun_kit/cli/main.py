"""``mpirun-kit``. Each command imports only what it needs."""

import gc
import importlib
import sys
from collections.abc import Callable

import mpirun_kit
from mpirun_kit.cli.common import BAD_INPUT, guarded
from mpirun_kit.errors import choices

_COMMANDS = {
    "run": ("launch_commands", "launch a program, or several as one MPI world"),
    "plan": ("launch_commands", "show and explain a launch without starting it"),
    "check": ("launch_commands", "prove that ranks land where they were asked to"),
    "card": ("launch_commands", "print the header of a job script that fits a launch"),
    "screen": ("node_commands", "probe the job's nodes, so that later launches avoid a bad one"),
    "suspects": ("node_commands", "say which nodes keep failing first, from the records of many jobs"),
    "table": ("table_commands", "show or check a table of jobs, or print one job's numbers"),
    "schema": ("table_commands", "print the JSON Schema of job tables or of site files"),
    "info": ("launch_commands", "show the site, allocation and launchers that were detected"),
    "farm": ("farm_commands", "run the lines of command files across the allocation"),
    "status": ("farm_commands", "show what a state folder's farm has done"),
    "forget": ("farm_commands", "make a farm's next run repeat some tasks"),
    "report": ("farm_commands", "draw a farm's run as one HTML file"),
}
_USAGE = "usage: mpirun-kit COMMAND [OPTION...]   (mpirun-kit COMMAND --help shows the options)\n\n" + "\n".join(
    f"  {name:10}{text}" for name, (_, text) in _COMMANDS.items()
)


def main(argv: list[str] | None = None) -> int:
    name, *words = (sys.argv[1:] if argv is None else argv) or [""]
    if name in ("-h", "--help", "help", "--version"):
        print(f"mpirun-kit {mpirun_kit.__version__}" if name == "--version" else _USAGE)
        return 0
    if name not in _COMMANDS:
        print(
            f"mpirun-kit: there is no command {name!r}. {choices(name, _COMMANDS)}" if name else _USAGE, file=sys.stderr
        )
        return BAD_INPUT
    status = guarded("mpirun-kit", lambda: _load(name, owns_process=argv is None)(words))
    if argv is None:
        gc.freeze()
    return status


def _load(name: str, owns_process: bool) -> Callable[[list[str]], int]:
    """Import a command. Modules hold no garbage, so the collector is kept from them, now and at the process's end."""
    if owns_process:
        gc.disable()
    command: Callable[[list[str]], int] = getattr(importlib.import_module(f"mpirun_kit.cli.{_COMMANDS[name][0]}"), name)
    if owns_process:
        gc.freeze()
        gc.enable()
    return command
