"""produtil's way to choose a launcher: an object from ``make_mpi``, given to other calls as ``mpiimpl=``."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mpirun_kit.cluster.machine import Machine
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.errors import MPIDisabled
from mpirun_kit.expr.commands import Target
from mpirun_kit.plugins import known_texts
from mpirun_kit.units import whole

if TYPE_CHECKING:
    from logging import Logger


@dataclass(frozen=True, slots=True)
class Implementation(Target):
    """A choice of launcher and counts."""

    forced: bool = False

    def name(self) -> str:
        """The launcher's name, or ``no_mpi``."""
        try:
            return Machine.find(self, os.environ).choose().launcher.name
        except MPIDisabled:
            return "no_mpi"

    def can_run_mpi(self) -> bool:
        """Whether the launcher is here, or was forced."""
        try:
            return not Machine.find(self, os.environ).choose().absent or self.forced
        except MPIDisabled:
            return False


def make_mpi(
    mpi_name: str | None = None,
    force: bool = False,
    silent: bool = False,
    total_tasks: int | None = None,
    nodesize: int | None = None,
    hyperthreads: int | None = None,
    *,
    name: str | None = None,
    logger: Logger | None = None,
) -> Implementation:
    """Choose a launcher by name, or leave it to detection. Unless ``force`` is set, a named one must be installed.

    The counts stand in for TOTAL_TASKS, PRODUTIL_RUN_NODESIZE and PRODUTIL_RUN_HYPERTHREADS.
    """
    wanted = mpi_name or name or ""
    launcher = known_texts.PRODUTIL_NAMES.get(wanted, wanted) or None
    counts = {"total_tasks": total_tasks, "nodesize": nodesize, "hyperthreads": hyperthreads}
    tasks, size, threads = (None if value is None else whole(value, key) for key, value in counts.items())
    result = Implementation(launcher and registry().launcher(launcher).name, None, tasks, size, threads, force)
    if launcher and not force and (absent := Machine.find(result, os.environ).choose().absent):
        raise MPIDisabled(f"The launcher {wanted} cannot run here: {absent}. Give force=True to plan for it anyway.")
    if logger is not None and not silent:
        logger.info("The launcher is %s", result.name())
    return result


def detect_mpi() -> Implementation:
    """The launcher that detection finds, as ``make_mpi`` with no name gives it."""
    return make_mpi()
