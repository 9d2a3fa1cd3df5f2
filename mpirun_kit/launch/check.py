"""Runs a probe through a job's own plan, and compares the hosts, cores, GPUs and memory that it sees with the plan."""

import collections
import json
import os
import re
import shlex
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mpirun_kit.cluster.facts import loaded_by, locate, mpi4py_library, mpi_of
from mpirun_kit.cluster.machine import Machine
from mpirun_kit.cluster.plugin_api.launcher import Request
from mpirun_kit.errors import CommandTimeout, InvalidRunArgument, term
from mpirun_kit.expr.build import as_runner
from mpirun_kit.expr.commands import Redirect, Runner, Stage
from mpirun_kit.expr.ranks import MPIRanks
from mpirun_kit.launch import probe, stages
from mpirun_kit.launch.probe import ProbeReport
from mpirun_kit.launch.render import UNSEEN
from mpirun_kit.launch.resolve import launch_stage, plan_stage
from mpirun_kit.launch.supervisor import Supervisor
from mpirun_kit.placement.allocation import Host, host_list, same_host
from mpirun_kit.placement.layout import Group, Layout, thread_count
from mpirun_kit.process import devices, topology, tree
from mpirun_kit.units import brief, counted, ending, seconds, size_text

NO_PROGRAM = "probe"  # stands for a program that the command line leaves out
_BINDING_CURE = "Look for a binding option in the site file or the local options, and for the launcher's variables."
_MEMORY_SLACK = 0.95  # a scheduler may keep a little of the job's memory back


_REPORT = re.compile(probe.MARK + r" (\S+) (\{[^{}\n]*\})")


@dataclass(frozen=True, slots=True)
class Check:
    """What ``check`` found. It is true when there are no problems."""

    ranks: int
    problems: tuple[str, ...]
    unchecked: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "as asked" if self.ok else f"with {counted(len(self.problems), 'problem')}"
        lines = [f"{'OK' if self.ok else 'FAILED'}: {counted(self.ranks, 'rank')} ran {verdict}."]
        lines += [f"Problem: {problem}" for problem in self.problems]
        return "\n".join(lines + [f"Not checked: {item}" for item in self.unchecked])


def check(
    job: Runner | MPIRanks,
    *,
    site: str | os.PathLike[str] | None = None,
    launcher: str | None = None,
    timeout: float | str = 120,
    exclude: str | Iterable[str] = (),
) -> Check:
    """Launch a probe in place of each program of ``job``, and report ranks that did not land as they were asked to."""
    stage = launch_stage(as_runner(job, "check", site=site, launcher=launcher), "check")
    if stage.job is None or stage.job.ranks.check_serial()[0]:
        raise InvalidRunArgument("check() proves an MPI launch. Give it ranks, such as openmp(mpi('prog'), 2)*4.")
    return _Checker(stage, seconds(timeout, "timeout"), host_list(exclude, term("exclude"))).check()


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


class _Checker:
    """One check of a launch, with the problems that it has found and what it could not check."""

    def __init__(self, stage: Stage, timeout: float, exclude: tuple[str, ...]) -> None:
        self._stage, self._timeout, self._exclude = stage, timeout, exclude
        self._machine = Machine.find(stage.target, os.environ)
        self._launcher = self._machine.choose().launcher
        self._planned = plan_stage(stage, Request(exclude=exclude))  # and then each launch of probes, as it ran
        self._problems: list[str] = []
        self._unchecked: list[str] = []

    @property
    def _layout(self) -> Layout:
        assert self._planned.details.layout is not None
        return self._planned.details.layout

    def check(self) -> Check:
        if mismatch := self._planned.details.mismatch:
            return Check(0, (mismatch,), ("where the ranks land, since they cannot be launched.",))
        theirs, ours = set(self._look_at_programs()), mpi4py_library()
        self._unchecked += [note for note in self._planned.details.notes if UNSEEN in note]
        outside = self._try_prefixes(uses_mpi := bool(ours) and theirs <= {ours})
        if not uses_mpi:
            cause = (
                f"the programs use {min(theirs - {ours})} and mpi4py {ours}" if ours else "mpi4py finds no MPI library"
            )
            self._unchecked.append(f"the size of the MPI world, since {cause}.")

        def substitute(group: Group) -> Group:
            words = self._probe(group, "mpi" if uses_mpi else "-")
            return replace(group, argv=words, prefix=() if group.first in outside else group.prefix)

        output, _, outcome = self._launch(substitute)
        latest = {process: ProbeReport(**json.loads(text)) for process, text in _REPORT.findall(output)}
        ranks = sorted(latest.values(), key=lambda seen: seen.rank)
        self._problems += self._world(ranks, outcome, _REPORT.sub("", output), uses_mpi)
        self._problems += self._hosts(ranks)
        kinds: dict[str, list[str]] = {}
        for fault in self._resources(ranks):
            (kinds.setdefault(fault.cure, []) if fault.cure else self._unchecked).append(fault.text)
        for cure, same in kinds.items():
            self._problems.append(f"{same[0]}{f' ({len(same)} like it in all)' if same[1:] else ''}. {cure}")
        return Check(len(ranks), tuple(dict.fromkeys(self._problems)), tuple(dict.fromkeys(self._unchecked)))

    def _look_at_programs(self) -> Iterator[str]:
        """See whether the user's own programs could be loaded, and yield the family of each one's MPI."""
        for group in self._layout.programs:
            name, cwd = group.argv[0], group.cwd or self._stage.cwd
            environ = {**self._machine.environ, **self._planned.env, **dict(group.environ)}
            if (path := locate(name, cwd, environ)) is None:
                if name != NO_PROGRAM:
                    self._unchecked.append(
                        f"the program {name}, since this host has none of that name that can be run."
                    )
                continue
            missing = ", ".join(loaded_by(path, cwd, environ).missing)
            if missing and group.prefix:
                self._unchecked.append(f"whether {name} finds {missing}, which its prefix may bring.")
            elif missing:
                self._problems.append(f"{name} cannot load {missing}. Load its module, or set LD_LIBRARY_PATH.")
            if library := mpi_of(group.argv, cwd, environ):
                yield library.family

    def _probe(self, group: Group, mpi: str) -> tuple[str, ...]:
        site = self._machine.site
        settings = self._launcher.rank_variable or "-", site.gpu_variable, str(site.tiles_shown(self._machine.environ))
        return tuple(tree.python_call("launch.probe", str(group.first), *settings, mpi))

    def _launch(self, substitute: Callable[[Group], Group]) -> tuple[str, int, str]:
        """Run probes. Return their output, the status, and how the launch failed if it did."""
        with tempfile.TemporaryFile() as output:
            runner = Runner((replace(self._stage, stderr="stdout"),), b"", Redirect(output))
            request = Request(exclude=self._exclude, substitute=substitute)
            supervisor = Supervisor(runner, None, self._timeout, None, request)
            try:
                status = supervisor.complete(None)
                outcome = ending(status) if status else ""
            except CommandTimeout:
                status, outcome = 1, "hung and was stopped"
            self._planned = supervisor.runs[0].plan
            supervisor.release(keep_files=False)
            output.seek(0)
            return output.read().decode(errors="replace"), status, outcome

    def _try_prefixes(self, uses_mpi: bool) -> set[int]:
        """The first ranks of the groups whose prefix the probe cannot run in, as when a container lacks this Python."""
        outside: set[int] = set()
        layout = self._layout
        for prefix in dict.fromkeys(group.prefix for group in layout.groups if group.prefix):
            groups = [group for group in layout.groups if group.prefix == prefix]

            def substitute(group: Group, prefix: tuple[str, ...] = prefix) -> Group:
                if group.prefix != prefix:
                    return replace(group, argv=("true",), prefix=())
                words = self._probe(group, "load" if uses_mpi else "-")
                return replace(group, argv=("sh", "-c", '"$@"; exit 0', "sh", *words))

            output, status, outcome = self._launch(substitute)
            if len(dict(_REPORT.findall(output))) == sum(group.ranks for group in groups):
                continue
            outside.update(group.first for group in groups)
            said = brief(" ".join(line for line in output.splitlines() if probe.MARK not in line).strip())
            what = f"the prefix of {groups[0].argv[0]} ({brief(shlex.join(prefix), 100)})"
            # 126 and 127 say that something inside it is missing.
            if stages.missing_program(self._planned) or status not in (0, 126, 127):
                self._problems.append(f"The launch {outcome} in {what}. {said}".rstrip())
            else:
                self._unchecked.append(
                    f"what ranks see inside {what}, since the kit's Python cannot run there. "
                    "They were probed outside it."
                )
        return outside

    def _world(self, ranks: list[ProbeReport], outcome: str, noise: str, uses_mpi: bool) -> Iterator[str]:
        size = self._layout.ranks
        library = next((seen.library for seen in ranks if seen.library), "the MPI library")
        cure = f"This is the usual sign of a mismatch between the launcher ({self._planned.argv[0]}) and {library}. "
        cure += self._launcher.mismatch_cure
        worlds = {seen.world for seen in ranks if seen.world}
        if worlds == {1} and size > 1:
            yield f"The ranks form {len(ranks)} separate MPI worlds of size 1, not one of size {size}. {cure}"
        elif worlds - {size}:
            yield f"The MPI world has size {min(worlds - {size})}, not {size}. {cure}"
        elif outcome or len(ranks) != size or (uses_mpi and not all(seen.world for seen in ranks)):
            tail = "".join(f"\n    {line}" for line in [line for line in noise.splitlines() if line.strip()][-8:])
            end = f" before they had all joined one MPI world. {cure}" if ranks and uses_mpi else "."
            yield f"{len(ranks)} of {size} ranks started, and the launch {outcome or 'ended'}{end}{tail}"

    def _hosts(self, ranks: list[ProbeReport]) -> list[str]:
        """Check each rank's node. Where the line names no hosts any will do, so long as the same ranks share one."""
        layout = self._layout
        if any(not 0 <= seen.rank < layout.ranks for seen in ranks):
            self._unchecked.append("which node each rank is on, since the ranks do not know their numbers.")
            return []
        # A scheduler's name for a node need not be the node's own.
        is_known = any(same_host(seen.host, host.name) for seen in ranks[:1] for host, _ in layout.hosts)
        pairs: dict[str, str] = {}
        taken: dict[str, str] = {}
        wrong = []
        for seen in ranks:
            name, host = layout.host_of(seen.rank).name, seen.host
            apart = pairs.setdefault(name, host) != host or taken.setdefault(host, name) != name
            if apart or (self._planned.details.names_hosts and is_known and not same_host(name, host)):
                wrong.append(f"rank {seen.rank} is on {host}, and was planned for {name}")
        cure = "Look for a distribution, mapping or host option in the site file, the local options or the environment."
        return [f"{counted(len(wrong), 'rank')} on the wrong node: {wrong[0]}. {cure}"] if wrong else []

    def _resources(self, ranks: list[ProbeReport]) -> Iterator[Problem]:
        layout, job = self._layout, self._machine.job
        granted = {} if job.local else {host.name: host.memory for host in job.hosts}
        by_node: dict[str, list[ProbedRank]] = collections.defaultdict(list)
        for seen in ranks:
            by_node[seen.host].append(ProbedRank(seen, layout.group_of(seen.group)))
        pinned = self._planned.details.binding != "none"
        for own in by_node.values():
            host = layout.host_of(max(0, own[0].seen.rank))
            yield from NodeCheck(layout, host, own, granted.get(host.name), pinned, self._launcher.names_gpus).faults()
