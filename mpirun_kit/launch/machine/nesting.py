"""Whether this process is already a rank of some launch."""

from __future__ import annotations

import os
from collections.abc import Mapping

_RANK = ("OMPI_COMM_WORLD_RANK", "PALS_RANKID", "PMI_RANK", "PMIX_RANK", "SLURM_STEP_ID")
_SIZE = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_SPECIAL_STEPS = 0xFFFFFFF0  # Slurm numbers its batch, extern and interactive steps above this


def interactive_step(environ: Mapping[str, str]) -> bool:
    """Whether this is the shell of ``srun --pty``, or started from it. Ranks have no terminal."""
    if "SLURM_PTY_PORT" not in environ or "OMPI_COMM_WORLD_RANK" in environ or "MPI_LOCALRANKID" in environ:
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def rank_variable(environ: Mapping[str, str]) -> str | None:
    """The variable that shows that a launcher started this process."""
    step = environ.get("SLURM_STEP_ID", "")
    special = not step.isdigit() or int(step) >= _SPECIAL_STEPS
    found = next((name for name in _RANK if name in environ and not (name == "SLURM_STEP_ID" and special)), None)
    return None if found is None or interactive_step(environ) else found


def enclosing_launch(environ: Mapping[str, str]) -> str | None:
    """Like ``rank_variable``, but produtil's nesting count is proof too."""
    return rank_variable(environ) or ("INSIDE_APRUN" if environ.get("INSIDE_APRUN", "0") not in ("", "0") else None)


def launched_size(environ: Mapping[str, str]) -> int | None:
    """How many ranks the enclosing launcher says that it started. PALS may not say."""
    return next((int(environ[name]) for name in _SIZE if environ.get(name, "").isdigit()), None)
