"""The variables that tasks get: the caller's, without those that would tie them to the agents' launch."""

from __future__ import annotations

from collections.abc import Mapping

_MPI: tuple[str, ...] = (
    "OMPI_",
    "PMIX_",
    "PRTE_",
    "OPAL_",
    "ORTE_",
    "PMI_",
    "HYDRA_",
    "HYDI_",
    "MPI_LOCAL",
    "PALS_",
    "I_MPI_PIN",
)
_MPI += ("I_MPI_INFO_", "MPIR_CVAR_CH3_INTERFACE_HOSTNAME", "INSIDE_APRUN", "MPIRUN_KIT_SECRET")
# An mpiexec that sees these takes the whole job for its own, and may wait for ever for CPUs.
_JOB = ("SLURM_", "SRUN_", "PBS_NODEFILE", "PBS_ENVIRONMENT", "TOTAL_TASKS")
_KEPT: tuple[str, ...] = (
    "OMPI_ALLOW_RUN_AS_ROOT",
    "SLURM_CONF",
    "SLURM_JOB_ID",
    "SLURM_JOB_NAME",
    "SLURM_SUBMIT_",
    "SLURM_ARRAY_",
)
_KEPT += ("SLURM_CLUSTER_NAME", "SLURM_JOB_ACCOUNT", "SLURM_JOB_PARTITION")


def for_tasks(environ: Mapping[str, str]) -> dict[str, str]:
    kept = {key: value for key, value in environ.items() if key.startswith(_KEPT) or not key.startswith(_MPI + _JOB)}
    return {**kept, "MPIRUN_KIT_TASK": "1"}


def callers_settings(environ: Mapping[str, str]) -> dict[str, str]:
    """MPI settings of a caller that is not itself a rank. They are the user's own, so tasks get them back."""
    return {key: value for key, value in environ.items() if key.startswith(_MPI)}
