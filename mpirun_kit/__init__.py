"""Write a parallel job once, and launch it on any machine.

Names are loaded on first use, since every rank on a parallel file system pays for each import.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from mpirun_kit import mpiprog as mpiprog
    from mpirun_kit import prog as prog
    from mpirun_kit.compat import stand_in_for_produtil as stand_in_for_produtil
    from mpirun_kit.errors import *  # noqa: F403
    from mpirun_kit.expr.build import alias as alias
    from mpirun_kit.expr.build import batchexe as batchexe
    from mpirun_kit.expr.build import bigexe as bigexe
    from mpirun_kit.expr.build import exe as exe
    from mpirun_kit.expr.build import mpi as mpi
    from mpirun_kit.expr.build import mpirun as mpirun
    from mpirun_kit.expr.build import mpiserial as mpiserial
    from mpirun_kit.expr.build import openmp as openmp
    from mpirun_kit.expr.commands import Runner as Runner
    from mpirun_kit.expr.ranks import MPIRanks as MPIRanks
    from mpirun_kit.launch.api import checkrun as checkrun
    from mpirun_kit.launch.api import detect_mpi as detect_mpi
    from mpirun_kit.launch.api import make_mpi as make_mpi
    from mpirun_kit.launch.api import run as run
    from mpirun_kit.launch.api import runbg as runbg
    from mpirun_kit.launch.api import runstr as runstr
    from mpirun_kit.launch.api import runsync as runsync
    from mpirun_kit.launch.api import symlink as symlink
    from mpirun_kit.launch.api import waitprocs as waitprocs
    from mpirun_kit.launch.check import check as check
    from mpirun_kit.launch.resolve import plan as plan
    from mpirun_kit.table.job import load_table as load_table
    from mpirun_kit.watch.watcher import Watch as Watch

__version__ = "0.2.0"

_MODULES = {
    "expr.build": "alias batchexe bigexe exe mpi mpirun mpiserial openmp",
    "expr.ranks": "MPIRanks",
    "expr.commands": "Runner",
    "launch.api": "checkrun detect_mpi make_mpi run runbg runstr runsync symlink waitprocs",
    "launch.resolve": "plan",
    "launch.check": "check",
    "table.job": "load_table",
    "watch.watcher": "Watch",
    "compat": "stand_in_for_produtil",
    "errors": """MpirunKitError MpirunKitWarning InvalidValue ProgSyntaxError InvalidRunArgument InvalidPipeline
        OverspecifiedStream MultipleStdin MultipleStdout MultipleStderr NotValidPosixSh MPIProgSyntaxError
        ComplexProgInput NotSerialProg MPIConfigError MPIMixed MPIAllRanksError MPIDisabled MPITooManyRanks
        MPIEnvironmentInvalid Unsupported NestedLaunch PluginError SiteError WrongSymlink ExitStatusException
        CommandTimeout JobHung FarmError FarmStopped StateError TaskFailed TaskSkipped ActorError
        TableError ModuleError""",
}
_HOME = {name: module for module, names in _MODULES.items() for name in names.split()}


def _undo_locale_coercion() -> None:
    """Take back the LC_CTYPE that Python exports with no locale set. It would change what grep and sed produce."""
    if os.environ.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8") and os.path.exists("/proc/self/environ"):
        with open("/proc/self/environ", "rb") as file:
            first = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
        if b"LC_CTYPE" in first:
            os.environb[b"LC_CTYPE"] = first[b"LC_CTYPE"]
        else:
            del os.environ["LC_CTYPE"]


_undo_locale_coercion()


def _load(name: str) -> Any:
    from importlib import import_module

    if name in ("prog", "mpiprog"):
        return import_module(f"{__name__}.{name}")
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOME[name]}"), name)
    return value


if not TYPE_CHECKING:
    __all__ = [*_HOME, "prog", "mpiprog"]
    __getattr__ = _load

    def __dir__():
        return sorted({*globals(), *__all__})
