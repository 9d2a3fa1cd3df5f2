"""The variables that tasks get: the caller's, without those that would tie them to the agents' launch."""

from __future__ import annotations

from collections.abc import Mapping

from mpirun_kit.farm.protocol import Settings
from mpirun_kit.process.cpus import OPENMP_BINDING


def for_tasks(environ: Mapping[str, str], settings: Settings) -> dict[str, str]:
    hidden, kept = settings.hidden_variables, settings.kept_variables
    return {name: value for name, value in environ.items() if name.startswith(kept) or not name.startswith(hidden)}


def binds_threads(environ: Mapping[str, str]) -> bool:
    """Whether OpenMP would bind its threads, starting from the first CPU that it may use."""
    return any(environ.get(name, "").lower() not in ("", "false", "none", "disabled") for name in OPENMP_BINDING)
