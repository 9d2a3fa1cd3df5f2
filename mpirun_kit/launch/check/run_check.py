"""Runs a probe through a job's own plan, and compares what each rank sees with what was asked."""

import collections
import json
import os
import re
import shlex
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from mpirun_kit.cluster.libraries import loaded_by, locate, mpi4py_library, mpi_of
from mpirun_kit.cluster.machine import Machine
from mpirun_kit.cluster.plugin_api.launcher import Launcher, Request
from mpirun_kit.errors import CommandTimeout, InvalidRunArgument
from mpirun_kit.expr.build import as_runner
from mpirun_kit.expr.commands import Redirect, Runner, Stage
from mpirun_kit.expr.ranks import MPIRanks
from mpirun_kit.launch import stages
from mpirun_kit.launch.check import probe
from mpirun_kit.launch.check.node_checks import NodeCheck, ProbedRank, Problem
from mpirun_kit.launch.check.probe import Seen
from mpirun_kit.launch.oversight import UNSEEN
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.resolve import launch_stage, plan_stage
from mpirun_kit.launch.supervisor import Supervisor
from mpirun_kit.placement.allocation import same_host
from mpirun_kit.placement.layout import Group, Layout
from mpirun_kit.process import tree
from mpirun_kit.units import brief, counted, ending, seconds

NO_PROGRAM = "probe"  # stands for a program that the command line leaves out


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
    planned = plan_stage(stage, Request())
    details = planned.details
    assert details.layout is not None
    if details.mismatch:
        return Check(0, (details.mismatch,), ("where the ranks land, since they cannot be launched.",))
    programs = _programs(planned, machine, details.layout)
    programs.unchecked.extend(note for note in details.notes if UNSEEN in note)
    ours = mpi4py_library()
    theirs = programs.families
    unchecked = []
    if not ours or theirs - {ours}:
        cause = f"the programs use {min(theirs - {ours})} and mpi4py {ours}" if ours else "mpi4py finds no MPI library"
        unchecked.append(f"the size of the MPI world, since {cause}.")
    gpus = machine.site.gpu_variable, str(machine.site.tiles_shown(machine.environ))
    settings = machine.choose().launcher.rank_variable or "-", *gpus
    uses_mpi = not unchecked
    limit = seconds(timeout, "timeout")

    def probe_words(group: Group, mpi: str) -> tuple[str, ...]:
        return tuple(tree.python_call("launch.check.probe", str(group.first), *settings, mpi if uses_mpi else "-"))

    outside = _try_prefixes(stage, details.layout, lambda group: probe_words(group, "load"), limit, programs)

    def substitute(group: Group) -> Group:
        return replace(group, argv=probe_words(group, "mpi"), prefix=() if group.first in outside else group.prefix)

    ran = _launch(stage, substitute, limit)
    found = _compare(ran.plan, machine, ran.output, ran.outcome, unchecked)
    return Check(found.ranks, (*programs.problems, *found.problems), (*programs.unchecked, *found.unchecked))


class _Ran(NamedTuple):
    """A launch of probes. ``outcome`` says how it failed, if it did."""

    plan: Plan
    output: str
    status: int
    outcome: str


def _launch(stage: Stage, substitute: Callable[[Group], Group], timeout: float) -> _Ran:
    with tempfile.TemporaryFile() as output:
        runner = Runner((replace(stage, stderr="stdout"),), b"", Redirect(output))
        supervisor = Supervisor(runner, None, timeout, None, Request(substitute=substitute))
        try:
            status = supervisor.complete(None)
            outcome = ending(status) if status else ""
        except CommandTimeout:
            status, outcome = 1, "hung and was stopped"
        stages.remove(supervisor.plans[0])
        output.seek(0)
        return _Ran(supervisor.plans[0], output.read().decode(errors="replace"), status, outcome)


def _try_prefixes(
    stage: Stage, layout: Layout, probe_words: Callable[[Group], tuple[str, ...]], timeout: float, found: "_Programs"
) -> set[int]:
    """The first ranks of the groups whose prefix the probe cannot run in, as when a container lacks this Python."""
    outside: set[int] = set()
    for prefix in dict.fromkeys(group.prefix for group in layout.groups if group.prefix):
        groups = [group for group in layout.groups if group.prefix == prefix]

        def substitute(group: Group, prefix: tuple[str, ...] = prefix) -> Group:
            if group.prefix != prefix:
                return replace(group, argv=("true",), prefix=())
            return replace(group, argv=("sh", "-c", '"$@"; exit 0', "sh", *probe_words(group)))

        ran = _launch(stage, substitute, timeout)
        if len(set(re.findall(probe.MARK + r" (\S+) ", ran.output))) == sum(group.ranks for group in groups):
            continue
        outside.update(group.first for group in groups)
        said = brief(" ".join(line for line in ran.output.splitlines() if probe.MARK not in line).strip())
        what = f"the prefix of {groups[0].argv[0]} ({brief(shlex.join(prefix), 100)})"
        is_missing = stages.missing_program(ran.plan) is not None
        if is_missing or ran.status not in (0, 126, 127):  # the last two say that something inside it is missing
            found.problems.append(f"The launch {ran.outcome} in {what}. {said}".rstrip())
        else:
            found.unchecked.append(
                f"what ranks see inside {what}, since the kit's Python cannot run there. They were probed outside it."
            )
    return outside


class _Programs(NamedTuple):
    """What is known of the user's own programs, which are looked at and not run."""

    families: set[str]  # of their MPIs
    problems: list[str]
    unchecked: list[str]


def _programs(planned: Plan, machine: Machine, layout: Layout) -> _Programs:
    found = _Programs(set(), [], [])
    for group in {(group.argv[0], group.cwd, group.environ): group for group in layout.groups}.values():
        name = group.argv[0]
        cwd = group.cwd or planned.cwd
        environ = {**machine.environ, **planned.env, **dict(group.environ)}
        if (path := locate(name, cwd, environ)) is None:
            if name != NO_PROGRAM:
                found.unchecked.append(f"the program {name}, since this host has none of that name that can be run.")
            continue
        missing = loaded_by(path, cwd, environ).missing
        if missing and group.prefix:
            found.unchecked.append(f"whether {name} finds {', '.join(missing)}, which its prefix may bring.")
        elif missing:
            found.problems.append(f"{name} cannot load {', '.join(missing)}. Load its module, or set LD_LIBRARY_PATH.")
        if library := mpi_of(group.argv, cwd, environ):
            found.families.add(library.family)
    return found


def _compare(planned: Plan, machine: Machine, output: str, outcome: str, unchecked: list[str]) -> Check:
    """Judge the probes' output. ``outcome`` says how the launch failed, if it did."""
    layout, launcher = planned.details.layout, machine.choose().launcher
    assert layout is not None
    pattern = probe.MARK + r" (\S+) (\{[^{}\n]*\})"
    latest = {process: Seen(**json.loads(text)) for process, text in re.findall(pattern, output)}
    ranks = sorted(latest.values(), key=lambda seen: seen.rank)
    noise = re.sub(pattern, "", output)
    problems = list(_world(planned, launcher, ranks, outcome, noise, not unchecked))
    problems += _hosts(planned, layout, ranks, unchecked)
    kinds: dict[str, list[str]] = {}
    for fault in _resources(planned, machine, ranks):
        (kinds.setdefault(fault.cure, []) if fault.cure else unchecked).append(fault.text)
    for cure, same in kinds.items():
        problems.append(f"{same[0]}{f' ({len(same)} like it in all)' if same[1:] else ''}. {cure}")
    return Check(len(ranks), tuple(problems), tuple(dict.fromkeys(unchecked)))


def _world(planned: Plan, launcher: Launcher, ranks: list[Seen], outcome: str, noise: str, mpi: bool) -> Iterator[str]:
    layout = planned.details.layout
    assert layout is not None
    library = next((seen.library for seen in ranks if seen.library), "the MPI library")
    cure = f"This is the usual sign of a mismatch between the launcher ({planned.argv[0]}) and {library}. "
    cure += launcher.mismatch_cure
    worlds = {seen.world for seen in ranks if seen.world}
    if worlds == {1} and layout.ranks > 1:
        yield f"The ranks form {len(ranks)} separate MPI worlds of size 1, not one of size {layout.ranks}. {cure}"
    elif worlds - {layout.ranks}:
        yield f"The MPI world has size {min(worlds - {layout.ranks})}, not {layout.ranks}. {cure}"
    elif outcome or len(ranks) != layout.ranks or (mpi and not all(seen.world for seen in ranks)):
        tail = "".join(f"\n    {line}" for line in [line for line in noise.splitlines() if line.strip()][-8:])
        started = f"{len(ranks)} of {layout.ranks} ranks started, and the launch {outcome or 'ended'}"
        yield (
            f"{started} before they had all joined one MPI world. {cure}{tail}"
            if ranks and mpi
            else f"{started}.{tail}"
        )


def _hosts(planned: Plan, layout: Layout, ranks: list[Seen], unchecked: list[str]) -> list[str]:
    """Where the line names no hosts any will do, so long as the same ranks share one."""
    if any(not 0 <= seen.rank < layout.ranks for seen in ranks):
        unchecked.append("which node each rank is on, since the ranks do not know their numbers.")
        return []
    expected = [host.name for host, count in layout.hosts for _ in range(count)]
    # A scheduler's name for a node need not be the node's own.
    by_name = planned.details.names_hosts and all(any(same_host(s.host, n) for n in set(expected)) for s in ranks[:1])
    pairs: dict[str, str] = {}
    taken: dict[str, str] = {}
    wrong = []
    for seen in ranks:
        name, host = expected[seen.rank], seen.host
        apart = pairs.setdefault(name, host) != host or taken.setdefault(host, name) != name
        if apart or (by_name and not same_host(name, host)):
            wrong.append(f"rank {seen.rank} is on {host}, and was planned for {name}")
    cure = "Look for a distribution, mapping or host option in the site file, the local options or the environment."
    return [f"{counted(len(wrong), 'rank')} on the wrong node: {wrong[0]}. {cure}"] if wrong else []


def _resources(planned: Plan, machine: Machine, ranks: list[Seen]) -> Iterator[Problem]:
    layout = planned.details.layout
    assert layout is not None
    groups = {group.first: group for group in layout.groups}
    hosts = [host for host, count in layout.hosts for _ in range(count)]
    granted = {} if machine.job.local else {host.name: host.memory for host in machine.job.hosts}
    by_node: dict[str, list[ProbedRank]] = collections.defaultdict(list)
    for seen in ranks:
        by_node[seen.host].append(ProbedRank(seen, groups[seen.group]))
    pinned, renumbers = planned.details.binding != "none", machine.choose().launcher.names_gpus
    for own in by_node.values():
        host = hosts[own[0].seen.rank if 0 <= own[0].seen.rank < len(hosts) else 0]
        yield from NodeCheck(layout, host, own, granted.get(host.name), pinned, renumbers).faults()
