"""What Slurm's controller says of a job. Its variables describe only the first node, and may be another job's."""

import functools
import re
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from mpirun_kit.plugin import Host, expand_hosts, output_of

_JUST_NOW = 0.25  # seconds
_GPUS = re.compile(r"(?:^|,)gpu(?::[^:(,]+)*(?::|\(CNT:)(\d+)")


class Share(NamedTuple):
    """What a job has of one node."""

    gpus: int
    megabytes: int


class Hardware(NamedTuple):
    """The size of a node, as Slurm knows it."""

    threads_per_core: int  # that Slurm counts as CPUs
    megabytes: int
    has_gpus: bool


class SlurmRecord(NamedTuple):
    """One job, or one component of a heterogeneous job."""

    fields: Mapping[str, str]
    shares: Mapping[str, Share]
    hardware: Mapping[str, Hardware]
    asked: float  # on the monotonic clock

    def _number(self, name: str, part: int = 0) -> int:
        text = self.fields.get(name, "").split(":")[part]
        return int(text) if text.isdigit() else 0

    def threads_per_core(self, host: str) -> int | None:
        if host not in self.hardware:
            return None
        threads = self.hardware[host].threads_per_core
        return min(threads, self._number("ReqB:S:C:T", -1) or threads)

    def describe(self, host: Host) -> Host:
        if (share := self.shares.get(host.name)) is None:
            return host
        hardware = self.hardware.get(host.name, Hardware(1, 0, False))
        gpus = share.gpus or (0 if hardware.has_gpus else None)  # Slurm may not know of a node's GPUs at all
        return replace(host, gpus=gpus, memory=(share.megabytes or hardware.megabytes) << 20 or None)

    def card_variables(self, environ: Mapping[str, str]) -> dict[str, int]:
        """The values that this job's own card gives some variables. 0 stands for unset."""
        tasks, each, cpus = (self._number(name) for name in ("NumTasks", "NtasksPerN:B:S:C", "CPUs/Task"))
        # A card with no count of tasks is recorded with one for each node.
        counted = each or tasks > len(self.shares) or environ.get("SLURM_NTASKS") == str(tasks)
        return {
            "SLURM_NTASKS": tasks if counted else 0,
            "SLURM_NTASKS_PER_NODE": each,
            "SLURM_CPUS_PER_TASK": cpus if cpus > 1 else 0,
            "SLURM_HET_SIZE": 0,
        }


@functools.cache
def records_of(job: str) -> tuple[SlurmRecord, ...]:
    """The job's components in order, or none if the controller does not answer."""
    return _ask(job, "--details")


def nodes_now(job: str) -> set[str]:
    """The job's nodes, from which Slurm takes those that die. Empty if the controller does not answer."""
    records = records_of(job)
    if records and time.monotonic() - records[0].asked > _JUST_NOW:
        records = _ask(job)
    lists = (record.fields.get("NodeList", "").replace("(null)", "") for record in records)
    return {name for names in lists if names for name in expand_hosts(names, "the job's nodes")}


def _ask(job: str, *options: str) -> tuple[SlurmRecord, ...]:
    texts = re.split(r"(?m)^(?=JobId=)", output_of("scontrol", "show", "job", *options, job))[1:]
    records = [_record(text) for text in texts]
    # The id of an array's last task is also that of the whole array.
    return tuple(each for each in records if job in (each.fields.get("JobId"), each.fields.get("HetJobId")))


def _record(text: str) -> SlurmRecord:
    fields = dict(reversed(re.findall(r"(?<!\S)([\w:/]+)=(\S*)", text)))
    shares = {}
    for names, megabytes, gres in re.findall(r"(?m)^\s+Nodes=(\S+) CPU_IDs=\S* Mem=(\d+) GRES(?:_IDX)?=(\S*)", text):
        share = Share(sum(map(int, _GPUS.findall(gres))), int(megabytes))
        shares.update(dict.fromkeys(expand_hosts(names, "the job's nodes"), share))
    return SlurmRecord(fields, shares, _hardware(fields["NodeList"]) if shares else {}, time.monotonic())


def _hardware(nodes: str) -> dict[str, Hardware]:
    listing = output_of("sinfo", "--noheader", "--all", "--exact", f"--nodes={nodes}", "--format=%N|%c|%X|%Y|%m|%G")
    result = {}
    for names, *numbers, gres in re.findall(r"(?m)^(\S+)\|(\d+)\|([1-9]\d*)\|([1-9]\d*)\|(\d+)\|(.*)$", listing):
        cpus, sockets, cores, megabytes = map(int, numbers)
        hardware = Hardware(max(1, cpus // (sockets * cores)), megabytes, "gpu" in gres)
        result.update(dict.fromkeys(expand_hosts(names, "the job's nodes"), hardware))
    return result
