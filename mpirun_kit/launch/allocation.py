"""The hosts that a job may use, read from Slurm, PBS or this machine."""

from __future__ import annotations

import collections
import glob
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from mpirun_kit.errors import MPIEnvironmentInvalid
from mpirun_kit.launch.machine.hostlist import MAX_NODES, expand_counts, expand_hosts
from mpirun_kit.process import cpus


@dataclass(frozen=True, slots=True)
class Host:
    """One node. ``gpus`` is None when unknown; ``tasks`` is what the job card puts on it, or 0."""

    name: str
    cpus: int
    gpus: int | None = None
    tasks: int = 0
    component: int = 0  # of a heterogeneous Slurm job
    pool: tuple[int, tuple[int, ...], tuple[int, ...]] | None = None  # in a farm: all slots, our CPU and GPU slots


@dataclass(frozen=True, slots=True)
class Allocation:
    """Hosts in the scheduler's order.

    ``threads`` is the card's CPUs per task. ``counted`` is false when the scheduler gave no CPU count, so that a
    site's is better. ``imagined`` hosts have made-up names, for a plan outside a job; ``elastic`` ones are as many
    as the job needs.
    """

    scheduler: str
    hosts: tuple[Host, ...]
    source: str
    threads: int | None = None
    counted: bool = True
    imagined: bool = False
    elastic: bool = False

    @property
    def tasks(self) -> int:
        """The number of tasks on the job card, or 0."""
        return sum(host.tasks for host in self.hosts)

    def this_host(self) -> Host | None:
        """The host that this process runs on, if it is one of them."""
        if self.scheduler == "local" and not self.imagined:
            return self.hosts[0]
        return next((host for host in self.hosts if same_host(host.name, os.uname().nodename)), None)


def same_host(one: str, other: str) -> bool:
    return one.partition(".")[0].lower() == other.partition(".")[0].lower() or "localhost" in (one, other)


def count_from(environ: Mapping[str, str], name: str, least: int = 1) -> int | None:
    """A variable that holds a count, or None if it is unset or empty."""
    if not (text := environ.get(name, "").strip()):
        return None
    if not re.fullmatch(r"[0-9]{1,10}", text) or int(text) < least:
        raise MPIEnvironmentInvalid(f"{name}={text!r} is not a whole number of at least {least}. Correct or unset it.")
    return int(text)


def in_job(environ: Mapping[str, str]) -> bool:
    """Whether Slurm or PBS has given this process hosts."""
    return any(map(environ.get, ("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURM_HET_SIZE", "PBS_NODEFILE")))


def read_allocation(environ: Mapping[str, str]) -> Allocation:
    return read_slurm(environ) or read_pbs(environ) or read_local(environ)


def read_slurm(environ: Mapping[str, str]) -> Allocation | None:
    if size := count_from(environ, "SLURM_HET_SIZE"):
        suffixes = [f"_HET_GROUP_{index}" for index in range(min(size, 1000))]
    elif environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST"):
        suffixes = [""]
    else:
        return None
    hosts = [host for index, suffix in enumerate(suffixes) for host in _component(environ, suffix, index)]
    threads = count_from(environ, "SLURM_CPUS_PER_TASK" + suffixes[0])
    job = f"Slurm job {environ.get('SLURM_JOB_ID', '')}".strip()
    return Allocation("slurm", tuple(hosts), job, threads, "SLURM_JOB_CPUS_PER_NODE" + suffixes[0] in environ)


def _component(environ: Mapping[str, str], suffix: str, index: int) -> list[Host]:
    source = "SLURM_JOB_NODELIST" + suffix
    if not environ.get(source) and environ.get("SLURM_NODELIST" + suffix):
        source = "SLURM_NODELIST" + suffix
    names = expand_hosts(environ.get(source, ""), source)

    def counts(name: str) -> list[int]:
        values = expand_counts(environ[name + suffix], name + suffix) if name + suffix in environ else []
        if values and len(values) != len(names):
            raise MPIEnvironmentInvalid(
                f"{name}{suffix} describes {len(values)} nodes, but {source} names {len(names)}. "
                "Was one of them changed after the job started? Restore it."
            )
        return values

    sizes = counts("SLURM_JOB_CPUS_PER_NODE") or [count_from(environ, "SLURM_CPUS_ON_NODE") or len(cpus.allowed())]
    total = count_from(environ, "SLURM_NTASKS" + suffix)
    tasks = [0] * len(names)
    if (listed := environ.get("SLURM_TASKS_PER_NODE" + suffix)) is not None:
        tasks = expand_counts(listed, "SLURM_TASKS_PER_NODE" + suffix)
    if total is None:  # with no count on the card, SLURM_TASKS_PER_NODE only repeats the CPUs
        tasks = [count_from(environ, "SLURM_NTASKS_PER_NODE" + suffix) or 0] * len(names)
    elif sum(tasks) != total or len(tasks) != len(names):
        tasks = [total // len(names) + (node < total % len(names)) for node in range(len(names))]
    gpus = count_from(environ, "SLURM_GPUS_ON_NODE", 0) if index == 0 else None
    if gpus is None and (each := environ.get("SLURM_GPUS_PER_NODE" + suffix, "").rpartition(":")[2]).isdigit():
        gpus = int(each)
    return [Host(name, sizes[node % len(sizes)], gpus, tasks[node], index) for node, name in enumerate(names)]


def read_pbs(environ: Mapping[str, str]) -> Allocation | None:
    if not (path := environ.get("PBS_NODEFILE")):
        return None
    try:
        with open(path, encoding="utf-8-sig") as file:
            lines = collections.Counter(filter(None, map(str.strip, file)))
        cause = next((f"{line[:80]!r} is not a host name" for line in lines if not re.fullmatch(r"[\w.-]+", line)), "")
    except (OSError, UnicodeError) as error:
        lines, cause = collections.Counter(), getattr(error, "strerror", None) or "it is not UTF-8 text"
    if cause or not 0 < len(lines) <= MAX_NODES:
        raise MPIEnvironmentInvalid(
            f"Cannot read the hosts in PBS_NODEFILE={path}: {cause or f'it names {len(lines)} hosts'}. PBS writes it, "
            "one host a line, on the job's first node only. Unset the variable to run on this machine alone."
        )
    threads, source = count_from(environ, "NCPUS"), f"PBS job {environ.get('PBS_JOBID', '')}".strip()
    if len(chunks := _chunks(environ.get("PBS_SELECT", ""))) == len(lines):
        hosts = [Host(name, *chunk, tasks) for (name, tasks), chunk in zip(lines.items(), chunks, strict=True)]
        return Allocation("pbs", tuple(hosts), source, threads)
    # NCPUS is the card's threads per rank, not the size of a node. This node's CPUs are the better guide.
    size, most = len(cpus.allowed()), max(lines.values())
    size = size if size >= max(most, threads or 1) * 2 or size == most else max(size, most * (threads or 1))
    hosts = [Host(name, size, None, tasks) for name, tasks in lines.items()]
    return Allocation("pbs", tuple(hosts), source, threads, counted=False)


def _chunks(select: str) -> list[tuple[int, int | None]]:
    """CPUs and GPUs of each chunk of ``2:ncpus=128:ngpus=4+1:ncpus=64``."""
    chunks: list[tuple[int, int | None]] = []
    for chunk in select.split("+"):
        values = dict(re.findall(r"(\w+)=(\d{1,6})(?=:|$)", chunk))
        if "ncpus" not in values:
            return []
        repeat = re.match(r"(\d{1,5}):", chunk)
        gpus = int(values["ngpus"]) if "ngpus" in values else None
        chunks += [(int(values["ncpus"]), gpus)] * (int(repeat[1]) if repeat else 1)
    return chunks


def local_gpus(environ: Mapping[str, str]) -> int:
    for variable in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if variable in environ:
            return sum(name not in ("", "-1", "NoDevFiles") for name in environ[variable].split(","))
    return len(glob.glob("/dev/nvidia[0-9]*"))


def read_local(environ: Mapping[str, str]) -> Allocation:
    return Allocation("local", (Host(os.uname().nodename, len(cpus.allowed()), local_gpus(environ)),), "this machine")
