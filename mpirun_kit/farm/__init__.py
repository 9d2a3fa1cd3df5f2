"""Runs command files, Python functions, task graphs and actors across an allocation, and resumes after a crash.

Names are loaded on first use, so that agents and workers import only what they need.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from mpirun_kit.farm.actors import Actor as Actor
    from mpirun_kit.farm.cmdfile.runner import run_files as run_files
    from mpirun_kit.farm.executor import Farm as Farm
    from mpirun_kit.farm.report.status import status as status
    from mpirun_kit.farm.report.stored_results import results as results
    from mpirun_kit.farm.tasks.context import current as current
else:
    _HOME = {
        "Actor": "actors",
        "current": "tasks.context",
        "Farm": "executor",
        "results": "report.stored_results",
        "run_files": "cmdfile.runner",
        "status": "report.status",
    }
    __all__ = list(_HOME)

    def __getattr__(name):
        from importlib import import_module

        if name not in _HOME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOME[name]}"), name)
        return value
