"""How Slurm is set up on this cluster."""

from __future__ import annotations

import glob
import os
import re

from mpirun_kit.plugin import Facts

_MOST_FILES = 64


def settings(facts: Facts) -> dict[str, str]:
    """The cluster-wide settings of slurm.conf that the kit needs, in lower case. Empty unless all of it can be read."""
    for path in (facts.environ.get("SLURM_CONF", ""), "/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf"):
        if os.path.isfile(path):
            return _read(path)
    return {}


def _read(first: str) -> dict[str, str]:
    paths = [first]
    found: dict[str, str] = {}
    try:
        for path in paths:  # grows as it is walked
            with open(path, errors="replace") as file:
                text = file.read()
            if len(paths) < _MOST_FILES:
                included = re.findall(r"(?im)^\s*include\s+(\S+)", text)
                paths += [os.path.join(os.path.dirname(path), name) for name in included]
            found.update(re.findall(r"(?m)^\s*(mpidefault|taskplugin|slurmctldhost)=(\S*)", text.lower()))
    except OSError:
        return {}
    return found


def has_pmix(facts: Facts) -> bool:
    srun = next(facts.find("srun"), None)
    prefix = glob.escape(os.path.dirname(os.path.dirname(os.path.realpath(srun.path)))) if srun else ""
    return any(glob.glob(f"{prefix}/lib*/{folder}/mpi_pmix*.so") for folder in ("slurm*", "*/slurm*"))
