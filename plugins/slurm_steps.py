"""How Slurm is set up here, and what a step must be told so that it gets what the job has."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mpirun_kit.plugin import Facts, Host, Reasoned

EXCLUDE = r"(?:--exclude[= ]|-x ?)(.*)"  # an option of sbatch and of srun
_MOST_FILES = 64
_KEYS = "mpidefault|taskplugin|slurmctldhost|proctracktype|signalchildrenprocesses"


def cluster_settings(facts: Facts, name: str = "slurm.conf") -> dict[str, str]:
    """The cluster-wide settings of one of Slurm's files, in lower case. Empty unless all of it can be read."""
    for path in (facts.environ.get("SLURM_CONF", ""), "/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf"):
        if os.path.isfile(path):
            return _read(path if name == "slurm.conf" else os.path.join(os.path.dirname(path), name))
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
            found.update(re.findall(rf"(?m)^\s*({_KEYS})=(\S*)", text.lower()))
    except OSError:
        return {}
    return found


def has_pmix(facts: Facts) -> bool:
    srun = next(facts.find("srun"), None)
    prefix = glob.escape(os.path.dirname(os.path.dirname(os.path.realpath(srun.path)))) if srun else ""
    return any(glob.glob(f"{prefix}/lib*/{folder}/mpi_pmix*.so") for folder in ("slurm*", "*/slurm*"))


# srun reads these as options. They hold the card's numbers, which are for the whole job and not for one step of it.
_LAYOUT = (
    "SLURM_DISTRIBUTION",
    "SLURM_HINT",
    "SLURM_HOSTFILE",
    "SLURM_NTASKS_PER_CORE",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_THREADS_PER_CORE",
)
_MEMORY = ("SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU", "SLURM_MEM_PER_NODE")
_GPUS = (
    "SLURM_CPUS_PER_GPU",
    "SLURM_GPUS",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_GPUS_PER_TASK",
    "SLURM_GPU_BIND",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_NTASKS_PER_TRES",
    "SLURM_TRES_BIND",
)


def job_defaults(environ: Mapping[str, str]) -> Reasoned:
    """Removes the variables by which the card, or another job's, would change a step."""
    names = [*_LAYOUT, *_MEMORY, *_GPUS]
    if "gres" in environ.get("SLURM_TRES_PER_TASK", ""):
        names.append("SLURM_TRES_PER_TASK")
    why = "the job's default would override the layout"
    changes: Reasoned = {name: (None, why) for name in names if name in environ}
    resources = environ.get("SLURM_GRES", "").split(",")
    if (others := [each for each in resources if not re.match(r"(gres[/:])?gpu(:|$)", each)]) != resources:
        changes["SLURM_GRES"] = ",".join(others) or None, why  # Slurm 26.05 refuses its GPUs beside --gpus-per-node
    return changes


def can_bind(facts: Facts) -> bool:
    """Whether Slurm can bind ranks. It is taken to, unless slurm.conf shows that it has no plugin for that."""
    config = cluster_settings(facts) if facts.scheduler == "slurm" else {}
    return not config or any(name in config.get("taskplugin", "") for name in ("affinity", "cgroup"))


def gpus_per_task(environ: Mapping[str, str]) -> int:
    """The card's ``--gpus-per-task``, or 0."""
    count = environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    return int(count) if count.isdigit() else 0


def refuses_per_task(facts: Facts, wanted: int) -> bool:
    """Whether that is more GPUs a task than the card's or, which Slurm 22.05 refuses, than the poorest node has."""
    granted = {host.gpus for host in facts.job.hosts if host.gpus} if facts.job else set()
    return 0 < gpus_per_task(facts.environ) < wanted or (len(granted) > 1 and min(granted) < wanted)


class AllGpus(NamedTuple):
    """How a step asks for all of the job's GPUs on its nodes: as so many on each, or as a total."""

    number: int
    per_node: bool
    counts_differ: bool

    @property
    def option(self) -> str:
        return f"--gpus-per-node={self.number}" if self.per_node else f"--gpus={self.number}"

    @property
    def variable(self) -> str:
        return "SLURM_GPUS_PER_NODE" if self.per_node else "SLURM_GPUS"


def all_gpus(facts: Facts, hosts: Sequence[Host], overlap: bool) -> AllGpus | None:
    """How a step asks for the job's GPUs on these hosts. None where Slurm has given the job no GPU there.

    A step that names no GPUs inherits the card's request, which fails or falls short on part of the nodes. Slurm 22.05
    divides a total wrongly for a step that overlaps others, and refuses more for each node than the job has on
    average. So in a job of unlike nodes such a step may get too few.
    """
    granted = {host.name: host.gpus or 0 for host in facts.job.hosts} if facts.job else {}
    counts = [granted.get(host.name, 0) for host in hosts]
    if not counts or not min(counts):
        return None
    differ = len(set(counts)) > 1
    fair_share = sum(granted.values()) // len(granted)
    if len(set(granted.values())) > 1 and (len(counts) == 1 or not overlap):
        return AllGpus(sum(counts), per_node=False, counts_differ=differ)
    return AllGpus(min(*counts, fair_share), per_node=True, counts_differ=differ or min(counts) > fair_share)


def for_daemons(facts: Facts, hosts: Sequence[Host], overlap: bool) -> Reasoned:
    """Variables for the srun by which an ``mpiexec`` starts one daemon on each of ``hosts``."""
    environ = facts.environ
    changes = job_defaults(environ)
    why = "the daemon on each node passes all of the job's resources on to its ranks"
    for name in ("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK"):
        changes |= {name: (None, why)} if name in environ else {}
    changes["SLURM_MEM_PER_NODE"] = "0", why
    changes["SLURM_CPU_BIND"] = "none" if can_bind(facts) else None, why
    if gpus := all_gpus(facts, hosts, overlap):
        changes[gpus.variable] = str(gpus.number), why
    if overlap:
        changes["SLURM_OVERLAP"] = "1", "other steps share these nodes"
    return changes
