"""Judges the cores, GPUs and memory that the ranks of one node really have."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mpirun_kit.launch.check.probe import ProbeReport
from mpirun_kit.placement.allocation import Host
from mpirun_kit.placement.counts import thread_count
from mpirun_kit.placement.layout import Group, Layout
from mpirun_kit.process import devices, topology
from mpirun_kit.terms import term
from mpirun_kit.units import counted, size_text

_BINDING_CURE = "Look for a binding option in the site file or the local options, and for the launcher's variables."
_MEMORY_SLACK = 0.95  # a scheduler may keep a little of the job's memory back


class Problem(NamedTuple):
    """Faults with the same cure are of one kind. With no cure, it says what could not be checked."""

    text: str
    cure: str = ""


class ProbedRank(NamedTuple):
    """A rank, and what its probe saw."""

    seen: ProbeReport
    group: Group

    def __str__(self) -> str:
        return f"rank {self.seen.rank}"

    @property
    def mask(self) -> list[int]:
        return topology.numbers(self.seen.mask)

    @property
    def cores(self) -> list[int]:
        return topology.numbers(self.seen.cores)


@dataclass(frozen=True, slots=True)
class NodeCheck:
    """The checks of one node's ranks.

    ``granted`` is the memory that the scheduler has given the job there, if it says.
    """

    layout: Layout
    host: Host
    ranks: Sequence[ProbedRank]
    granted: int | None
    pinned: bool
    renumbers_gpus: bool

    def faults(self) -> Iterator[Problem]:
        yield from self._threads()
        yield from self._cpus()
        yield from self._gpus()
        yield from self._far_gpus()
        yield from self._memory()

    @property
    def name(self) -> str:
        return self.ranks[0].seen.host

    def _threads(self) -> Iterator[Problem]:
        for rank in self.ranks:
            if not rank.group.sets_threads and not rank.seen.threads:
                continue
            if not rank.seen.threads or thread_count(rank.seen.threads) != rank.group.threads:
                yield Problem(
                    f"Wrong threads: {rank} has OMP_NUM_THREADS={rank.seen.threads}, not {rank.group.threads}",
                    "Look for a rank prefix or a start-up file that sets it.",
                )

    def _cpus(self) -> Iterator[Problem]:
        first = self.ranks[0].seen
        wanted = sum(rank.group.cpus for rank in self.ranks)
        crowded = self.layout.oversubscribed or first.node_cpus < self.host.cpus
        for rank in self.ranks:
            if len(rank.mask) < min(rank.group.threads, first.node_cpus if crowded else rank.group.threads):
                yield Problem(
                    f"Threads squeezed: {rank} has {rank.group.threads} threads on {counted(len(rank.mask), 'CPU')} "
                    f"({rank.seen.mask})",
                    f"Give it as many CPUs as threads: leave out {term('cpus')}, or raise it. {_BINDING_CURE}",
                )
        if crowded:
            yield Problem("shared cores, since there are fewer real CPUs than planned and the ranks run unpinned.")
        elif not self.pinned and all(len(rank.mask) >= wanted for rank in self.ranks):
            yield Problem("shared cores, since the plan leaves the ranks unpinned.")
        else:
            yield from self._sharing(wanted)

    def _sharing(self, wanted: int) -> Iterator[Problem]:
        domains = self.ranks[0].seen.node_domains
        available = min(self.host.core_count, sum(domains))
        used = {core for rank in self.ranks for core in rank.cores}
        by_threads = self.layout.allocation.by_threads
        if not by_threads and len(used) < min(wanted, available):
            yield Problem(
                f"Shared cores beside idle ones: on {self.name}, {counted(wanted, 'thread')} have "
                f"{counted(len(used), 'physical core')} of the job's {available}",
                f"Are hardware threads taken for cores? {_BINDING_CURE}",
            )
            return
        on_cores = wanted <= available and not by_threads
        users = collections.Counter(unit for rank in self.ranks for unit in (rank.cores if on_cores else rank.mask))
        for rank in self.ranks:
            if any(users[unit] > 1 for unit in (rank.cores if on_cores else rank.mask)):
                text = f"Shared cores: {rank} may run on CPUs {rank.seen.mask} of {self.name}, and so may another rank"
                yield Problem(text, _BINDING_CURE)
            elif on_cores and len(rank.cores) < min(rank.group.cpus, len(rank.mask)):
                text = f"Shared cores: {rank} has CPUs {rank.seen.mask}, on {counted(len(rank.cores), 'physical core')}"
                yield Problem(text, _BINDING_CURE)
        if on_cores and max(users.values()) == 1:
            yield from self._domains(domains)

    def _domains(self, domains: list[int]) -> Iterator[Problem]:
        split = [rank for rank in self.ranks if rank.seen.domains > 1]
        if split and self.host.core_count < sum(domains):
            yield Problem("whether a rank must span NUMA domains, since the job has only part of the node.")
        elif split:
            numbers = iter(range(sum(domains)))
            machine = [[[next(numbers)] for _ in range(size)] for size in domains]
            best = topology.share_out([rank.group.cpus for rank in self.ranks], machine) or []
            if len(split) > topology.splits(best, machine):
                yield Problem(
                    f"Split over NUMA domains: {split[0]} has CPUs {split[0].seen.mask} of {self.name}, though the "
                    "ranks can be placed with fewer split",
                    f"Look for a distribution option. {_BINDING_CURE}",
                )

    def _gpus(self) -> Iterator[Problem]:
        cure = "Ask for GPUs on the job card, and look for a GPU option or 'gpu_variable' in the site file."
        owners: dict[str, ProbedRank] = {}
        for rank in self.ranks:
            names, files = devices.named(rank.seen.gpus or ""), rank.seen.openable
            indexes = [int(name) for name in names if name.isdigit()]
            if rank.group.gpus and len(names) != rank.group.gpus:
                yield Problem(f"Wrong GPUs: {rank} sees {counted(len(names), 'GPU')}, not {rank.group.gpus}", cure)
            elif files is not None and max([len(names), *(index + 1 for index in indexes)]) > len(files):
                yield Problem(f"Wrong GPUs: {rank} is told of GPUs {rank.seen.gpus}, and can open {len(files)}", cure)
            elif rank.group.gpus:
                if files is None:
                    yield Problem(
                        "whether the GPUs can be opened, since the node has no device file that the kit knows."
                    )
                if files is None and self.renumbers_gpus and names[0] == "0":
                    yield Problem("whether ranks share a GPU, since the launcher may number each rank's from 0.")
                    continue
                real = [files[index] for index in indexes] if files and indexes else names
                if [device for device in real if owners.setdefault(device, rank) is not rank]:
                    text = f"Shared GPUs: {rank} shares one on {self.name}"
                    yield Problem(text, "Look for a rank prefix that sets the visible devices.")

    def _far_gpus(self) -> Iterator[Problem]:
        with_gpus = [rank for rank in self.ranks if rank.group.gpus and rank.seen.gpu_cores]
        if len(self.ranks[0].seen.node_domains) < 2:
            return
        wanted: collections.Counter[str | None] = collections.Counter()
        for rank in with_gpus:
            wanted[rank.seen.gpu_cores[0]] += rank.group.cpus
        for rank in with_gpus:
            nearest = rank.seen.gpu_cores[0]
            if nearest is None:
                yield Problem("whether each rank is near its GPU, since the node does not say where its GPUs are.")
            elif set(rank.cores).isdisjoint(topology.numbers(nearest)):
                has_whole_node = self.host.core_count >= sum(rank.seen.node_domains)
                if has_whole_node and wanted[nearest] <= len(topology.numbers(nearest)):
                    text = f"Far GPU: {rank} has CPUs {rank.seen.mask} of {self.name}, and its GPU is by {nearest}"
                    yield Problem(
                        text, f"Look for a GPU option, or a rank prefix that sets the devices. {_BINDING_CURE}"
                    )
                else:
                    yield Problem("whether each rank could be near its GPU, since the job has too few cores there.")

    def _memory(self) -> Iterator[Problem]:
        for rank in self.ranks:
            limit = f"Too little memory: {rank} may use {size_text(rank.seen.memory)}"
            if self.granted and rank.seen.memory < self.granted * _MEMORY_SLACK:
                text = f"{limit} of the job's {size_text(self.granted)} on {self.name}"
                yield Problem(text, "Look for a memory option in the site file or the local options.")
            elif rank.seen.memory < rank.group.memory:
                text = f"{limit}, and needs {size_text(rank.group.memory)}"
                yield Problem(text, "Ask for more on the job card, and correct 'memory' in the site file.")
