"""Runs a probe through a job's own plan, and compares what each rank sees with what was asked."""

from __future__ import annotations

import collections
import json
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from mpirun_kit.errors import CommandTimeout, InvalidRunArgument
from mpirun_kit.expr.build import as_runner
from mpirun_kit.expr.ranks import MPIRanks
from mpirun_kit.expr.runner import Redirect, Runner
from mpirun_kit.launch.allocation import same_host
from mpirun_kit.launch.execution import Execution
from mpirun_kit.launch.facts import mpi4py_library
from mpirun_kit.launch.layout import Group, Layout
from mpirun_kit.launch.machine.choice import Machine
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.planner import Options, launch_stage, plan_stage
from mpirun_kit.launch.planning.groups import thread_count
from mpirun_kit.launch.proof import probe
from mpirun_kit.launch.running import complete
from mpirun_kit.process import tree
from mpirun_kit.units import counted, ending, seconds

Seen = dict[str, Any]
_BINDING_CURE = "Look for a binding option in the site file or the local options, and for the launcher's variables."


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
) -> Check:
    """Launch a probe in place of each program of ``job``, and report ranks that did not land as they were asked to."""
    stage = launch_stage(as_runner(job, "check", site=site, launcher=launcher), "check")
    if stage.job is None or stage.job.ranks.check_serial()[0]:
        raise InvalidRunArgument("check() proves an MPI launch. Give it ranks, such as openmp(mpi('prog'), 2)*4.")
    machine = Machine.find(stage.target, os.environ)
    layout = plan_stage(stage, Options())._details.layout
    assert layout is not None
    ours, unchecked = mpi4py_library(), []
    theirs = {machine.facts.mpi_library(group.argv[0], group.cwd or stage.cwd) for group in layout.groups} - {""}
    if not ours or theirs - {ours}:
        cause = f"the programs use {min(theirs - {ours})} and mpi4py {ours}" if ours else "mpi4py finds no MPI library"
        unchecked.append(f"the size of the MPI world, since {cause}.")
    settings = machine.choose().launcher.rank_variable or "-", machine.site.gpu_variable, "-" if unchecked else "mpi"

    def substitute(group: Group) -> tuple[str, ...]:
        return tuple(tree.python_call("launch.proof.probe", str(group.first), *settings))

    with tempfile.TemporaryFile() as output:
        runner = Runner((replace(stage, stderr="stdout"),), b"", Redirect(output))
        execution = Execution(runner, None, seconds(timeout, "timeout"), None, Options(substitute=substitute))
        try:
            outcome = ending(status) if (status := complete(execution, None)) else ""
        except CommandTimeout:
            outcome = "hung and was stopped"
        execution._plans[0]._remove_files()
        output.seek(0)
        text = output.read().decode(errors="replace")
    return compare(execution._plans[0], text, outcome, unchecked)


def compare(planned: Plan, output: str, outcome: str, unchecked: list[str]) -> Check:
    """Judge the probes' output. ``outcome`` says how the launch failed, if it did."""
    layout = planned._details.layout
    assert layout is not None
    merged: dict[str, Seen] = collections.defaultdict(dict)
    pattern = probe.MARK + r" (\{[^{}\n]*\})"
    for record in map(json.loads, re.findall(pattern, output)):
        merged[record["me"]].update(record)
    ranks = [seen for seen in merged.values() if "host" in seen]
    for seen in ranks:
        seen["rank"] = seen["rank"] if seen["rank"] >= 0 else seen.get("mpi_rank", -1) if seen.get("world") != 1 else -1
    ranks.sort(key=lambda seen: seen["rank"])
    problems = list(_world(planned, layout, ranks, outcome, re.sub(pattern, "", output), not unchecked))
    problems += _hosts(planned, layout, ranks, unchecked)
    groups = {group.first: group for group in layout.groups}
    problems += _summed(_resources(planned, layout, [(seen, groups[seen["group"]]) for seen in ranks], unchecked))
    return Check(len(ranks), tuple(problems), tuple(dict.fromkeys(unchecked)))


def _world(planned: Plan, layout: Layout, ranks: list[Seen], outcome: str, noise: str, mpi: bool) -> Iterator[str]:
    library = next((seen["library"] for seen in ranks if "library" in seen), "the MPI library")
    if planned.launcher == "slurm_srun":
        cure = "Give the right --mpi= (pmix for Open MPI, pmi2 for MPICH and Intel) in SLURM_MPI_TYPE or the site."
    else:
        cure = "Use the mpiexec that came with that library: load its module, or choose with --launcher."
    cure = f"This is the usual sign of a mismatch between the launcher ({planned.argv[0]}) and {library}. {cure}"
    worlds = {seen["world"] for seen in ranks if "world" in seen}
    if worlds == {1} and layout.ranks > 1:
        yield f"The ranks form {len(ranks)} separate MPI worlds of size 1, not one of size {layout.ranks}. {cure}"
    elif worlds - {layout.ranks}:
        yield f"The MPI world has size {min(worlds - {layout.ranks})}, not {layout.ranks}. {cure}"
    elif outcome or len(ranks) != layout.ranks or (mpi and not all("world" in seen for seen in ranks)):
        tail = "".join(f"\n    {line}" for line in [line for line in noise.splitlines() if line.strip()][-8:])
        started = f"{len(ranks)} of {layout.ranks} ranks started, and the launch {outcome or 'ended'}"
        yield (
            f"{started} before they had all joined one MPI world. {cure}{tail}"
            if ranks and mpi
            else f"{started}.{tail}"
        )


def _hosts(planned: Plan, layout: Layout, ranks: list[Seen], unchecked: list[str]) -> list[str]:
    """Where the line names no hosts any will do, so long as the same ranks share one."""
    if any(not 0 <= seen["rank"] < layout.ranks for seen in ranks):
        unchecked.append("which node each rank is on, since the ranks do not know their numbers.")
        return []
    expected = [host.name for host, count in layout.hosts for _ in range(count)]
    # A scheduler's name for a node need not be the node's own.
    by_name = planned._details.names_hosts and all(
        any(same_host(s["host"], n) for n in set(expected)) for s in ranks[:1]
    )
    pairs: dict[str, str] = {}
    taken: dict[str, str] = {}
    wrong = []
    for seen in ranks:
        name, host = expected[seen["rank"]], seen["host"]
        apart = pairs.setdefault(name, host) != host or taken.setdefault(host, name) != name
        if apart or (by_name and not same_host(name, host)):
            wrong.append(f"rank {seen['rank']} is on {host}, and was planned for {name}")
    cure = "Look for a distribution, mapping or host option in the site file, the local options or the environment."
    return [f"{counted(len(wrong), 'rank')} on the wrong node: {wrong[0]}. {cure}"] if wrong else []


def _resources(
    planned: Plan, layout: Layout, ranks: list[tuple[Seen, Group]], unchecked: list[str]
) -> Iterator[tuple[str, str]]:
    """Pairs of a cure and one rank's fault."""
    owners: dict[tuple[str, object], int] = {}
    counted_cpus = min(host.cpus for host, _ in layout.hosts)
    for seen, group in ranks:
        rank, host = f"rank {seen['rank']}", seen["host"]
        if not seen["threads"] or thread_count(seen["threads"]) != group.threads:
            fault = f"Wrong threads: {rank} has OMP_NUM_THREADS={seen['threads']}, not {group.threads}"
            yield "Look for a rank prefix or a start-up file that sets it.", fault
        devices = [name for name in (seen["gpus"] or "").split(",") if name]
        if group.gpus and len(devices) != group.gpus:
            fault = f"Wrong GPUs: {rank} sees {counted(len(devices), 'GPU')}, not {group.gpus}"
            yield "Ask for GPUs on the job card, and check 'gpu_variable' in the site file.", fault
        elif group.gpus and planned.launcher == "slurm_srun":
            unchecked.append("whether ranks share a GPU, since Slurm may number each rank's from 0.")
        elif group.gpus and any(owners.setdefault((host, name), id(seen)) != id(seen) for name in devices):
            yield "Look for a rank prefix that sets the visible devices.", f"Shared GPUs: {rank} shares one on {host}"
        if seen["mask"] is None:
            unchecked.append("CPU binding, since this system has no CPU masks.")
            continue
        bounds = [list(map(int, piece.split("-"))) for piece in seen["mask"].split(",")]
        mask = [cpu for piece in bounds for cpu in range(piece[0], piece[-1] + 1)]
        crowded = layout.oversubscribed or seen["online"] < counted_cpus
        if len(mask) < (min(group.threads, seen["online"]) if crowded else group.threads):
            fault = (
                f"Threads squeezed: {rank} has {group.threads} threads on {counted(len(mask), 'CPU')} ({seen['mask']})"
            )
            yield f"Give it as many CPUs as threads: leave out .cpus(), or raise it. {_BINDING_CURE}", fault
        if crowded:
            unchecked.append("shared cores, since there are fewer real CPUs than planned and the ranks run unpinned.")
        elif planned._details.binding == "none" and len(mask) >= max(cpus for _, cpus in layout.load.values()):
            unchecked.append("shared cores, since the plan leaves the ranks unpinned.")
        elif [cpu for cpu in mask if owners.setdefault((host, cpu), id(seen)) != id(seen)]:
            yield (
                _BINDING_CURE,
                f"Shared cores: {rank} may run on CPUs {seen['mask']} of {host}, and so may another rank",
            )


def _summed(faults: Iterator[tuple[str, str]]) -> list[str]:
    """One message for each kind of fault."""
    kinds: dict[str, list[str]] = {}
    for cure, fault in faults:
        kinds.setdefault(cure, []).append(fault)
    return [f"{same[0]}{f' ({len(same)} ranks in all)' if same[1:] else ''}. {cure}" for cure, same in kinds.items()]
