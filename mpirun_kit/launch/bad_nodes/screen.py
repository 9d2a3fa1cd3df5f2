"""Probes all of a job's nodes at once, and blames those that fail where the others pass."""

import collections
import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from logging import Logger
from typing import Literal, NamedTuple

from mpirun_kit.cluster import facts
from mpirun_kit.cluster.machine import Machine
from mpirun_kit.errors import MPIDisabled, term
from mpirun_kit.expr.commands import Target
from mpirun_kit.launch.bad_nodes import avoided
from mpirun_kit.launch.bad_nodes.avoided import Mark
from mpirun_kit.launch.monitoring import NodeHelpers
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.sharing import ledger
from mpirun_kit.launch.stages import StageRun, tell_user
from mpirun_kit.launch.supervisor import run_helpers
from mpirun_kit.placement.allocation import Host, host_list, summary
from mpirun_kit.units import counted, size_text
from mpirun_kit.watch.node_helper import Answer, LaunchMarks, examine

_WITHIN = 16.5  # seconds for all of it, beside the start and the end of this process
_SLOW = 2.0  # times what the middle one of like nodes takes
_FEWEST_TIMED = 3  # like nodes, without which none is called slow
_MEMORY_KEPT = 0.9  # of a node's nominal memory, since the kernel takes some


class NodeVerdict(NamedTuple):
    """What the screen says of one node. ``why`` is a clause about it."""

    verdict: Literal["good", "slow", "bad", "unknown"]
    why: str = ""


def screen(target: Target, exclude: Iterable[str], planned: Plan | None = None) -> dict[str, NodeVerdict]:
    """Judge each node that is not excluded, and put the findings on the job's list. ``planned`` gives the programs."""
    deadline = time.monotonic() + _WITHIN
    machine = Machine.find(target, os.environ)
    choice = None if machine.job.local else machine.choose()
    if choice and choice.absent:
        raise MPIDisabled(
            f"The nodes cannot be screened with {choice.launcher.name}: {choice.absent}. Load its module."
        )
    layout = planned.details.layout if planned else None
    has_gpus = layout is not None and any(group.gpus for group in layout.groups)
    job = machine.allocation(gpus=has_gpus) if choice else machine.job
    left_out = avoided.excluded(machine, choice and choice.launcher, exclude)
    marks = avoided.marks_of(job, left_out, ledger.ask_scheduler(machine))
    out = {name: mark for name, mark in marks.items() if mark.standing == "out"}
    hosts = [host for host in job.hosts if host.name not in out]
    rank_variable = choice.launcher.rank_variable if choice else ""
    helpers = NodeHelpers(hosts, job, target, LaunchMarks(rank_variable), os.environ, run_helpers)
    site = machine.site
    probe = partial(examine, gpu_variable=site.gpu_variable, node_test="", folders={}, files=())
    with contextlib.ExitStack() as markers:
        folders, files = _paths(planned, markers)
        answers = helpers.ask_all(
            partial(probe, node_test=site.node_test or "", folders=folders, files=files), deadline
        )
    silence = next((each.problem for each in reversed(helpers.inquiries) if each.problem), "it gave no answer")
    verdicts = _judge(hosts, answers, silence, site.tiles_shown(os.environ))
    if slow := _slow(hosts, answers):
        again = _slow(hosts, helpers.ask_all(probe, deadline, answers))
        for node in slow.keys() & again.keys():
            if verdicts[hosts[node].name].verdict == "good":
                why = f"it takes {min(slow[node], again[node]):.1f} times as long as like nodes"
                verdicts[hosts[node].name] = NodeVerdict("slow", why)
    _remember(machine, verdicts, marks)
    verdicts |= {
        name: NodeVerdict("bad", f"{mark.why}, as was found earlier")
        for name, mark in out.items()
        if mark != avoided.EXCLUDED
    }
    return {host.name: verdicts[host.name] for host in job.hosts if host.name in verdicts}


def _paths(planned: Plan | None, markers: contextlib.ExitStack) -> tuple[dict[str, str], list[str]]:
    """The run folders, each with a new file if it takes one, and the programs and libraries that this host finds."""
    cwd = os.path.abspath((planned and planned.cwd) or ".")
    folders, files = [cwd], []
    for group in planned.details.layout.programs if planned and planned.details.layout else ():
        environ = {**os.environ, **(planned.env if planned else {}), **dict(group.environ)}
        folders.append(folder := group.cwd or cwd)
        if program := facts.locate((group.prefix or group.argv)[0], folder, environ):
            files += [program, *facts.loaded_by(program, folder, environ).paths.values()]
    readable = [path for path in dict.fromkeys(files) if os.access(path, os.R_OK)]
    marked = dict.fromkeys(folders, "")
    for folder in marked:
        with contextlib.suppress(OSError):
            marked[folder] = markers.enter_context(tempfile.NamedTemporaryFile(prefix=".mpirun_kit.", dir=folder)).name
    return marked, readable


def _alike(hosts: Sequence[Host], answers: Mapping[int, Answer]) -> Iterable[dict[int, Answer]]:
    """The whole answers, in groups of nodes that the scheduler describes alike."""
    groups: dict[object, dict[int, Answer]] = {}
    for node, answer in answers.items():
        if "seconds" in answer:
            groups.setdefault((hosts[node].cpus, hosts[node].gpus, hosts[node].memory), {})[node] = answer
    return groups.values()


def _shortages(hosts: Sequence[Host], answers: Mapping[int, Answer], tiles: int) -> Iterator[tuple[int, str, str]]:
    """Each node that has less of something than the job was given there, and than like nodes have."""
    for group in _alike(hosts, answers):
        host = hosts[next(iter(group))]
        promised = {"CPU": host.cpus, "GPU": (host.gpus or 0) // tiles, "memory": host.memory or 0}
        for what, amount in promised.items():
            expected = min(amount, statistics.median_high(answer[what] for answer in group.values()))
            for node, answer in group.items():
                if what == "memory" and answer[what] < expected * _MEMORY_KEPT:
                    yield node, what, f"it has {size_text(answer[what])} of memory, not {size_text(expected)}"
                elif what != "memory" and answer[what] < expected:
                    yield node, what, f"it has {counted(answer[what], what)}, not {expected}"


def _judge(hosts: Sequence[Host], answers: Mapping[int, Answer], silence: str, tiles: int) -> dict[str, NodeVerdict]:
    """Blame a node for a check that it fails, unless most nodes fail that check."""
    faults = {node: dict(answer["faults"]) for node, answer in answers.items()}
    for node, what, why in _shortages(hosts, answers, tiles):
        faults[node][what] = why
    sums = collections.Counter(each for answer in answers.values() for each in answer.get("sums", ()))
    for node, answer in answers.items():
        if any(sums[each] * 2 <= sums.total() for each in answer.get("sums", ())):
            faults[node]["sum"] = "it got a calculation wrong"
    failing = collections.Counter(check for own in faults.values() for check in own)
    verdicts = {host.name: NodeVerdict("unknown", f"the probe did not run there: {silence}") for host in hosts}
    for node, own in faults.items():
        rare = [why for check, why in own.items() if failing[check] * 2 <= len(faults) and check != "space"]
        if rare:
            verdicts[hosts[node].name] = NodeVerdict("bad", "; ".join(rare))
        elif own:
            verdicts[hosts[node].name] = NodeVerdict(
                "unknown", f"{'; '.join(own.values())}, which may be no node's fault"
            )
        else:
            verdicts[hosts[node].name] = NodeVerdict("good")
    return verdicts


def _slow(hosts: Sequence[Host], answers: Mapping[int, Answer]) -> dict[int, float]:
    """The slow nodes, each with how many times as long it took."""
    ratios: dict[int, float] = {}
    for group in _alike(hosts, answers):
        if len(group) >= _FEWEST_TIMED:
            usual = statistics.median(answer["seconds"] for answer in group.values())
            ratios |= {node: answer["seconds"] / usual for node, answer in group.items()}
    return {node: ratio for node, ratio in ratios.items() if ratio > _SLOW}


def _remember(machine: Machine, verdicts: Mapping[str, NodeVerdict], known: Collection[str]) -> None:
    """Put the verdicts on the job's list. A node of which nothing is known gives way to a spare, if most passed."""
    is_telling = sum(each.verdict == "unknown" for each in verdicts.values()) * 2 <= len(verdicts)
    marks: dict[str, Mark | None] = {}
    for name, (verdict, why) in verdicts.items():
        if verdict == "bad":
            marks[name] = Mark("out", why)
        elif verdict == "slow" or (verdict == "unknown" and is_telling and name not in known):
            marks[name] = Mark("doubtful", why)
        elif verdict == "good" and name in known:
            marks[name] = None
            ledger.mark_dead(name, dead=False)
    if marks:
        avoided.add(machine.job, marks)


def screen_and_tell(
    target: Target, exclude: Iterable[str], planned: Plan | None = None, logger: Logger | None = None
) -> dict[str, NodeVerdict]:
    """``screen``, with a line for the operator on each finding."""
    verdicts = screen(target, host_list(exclude, term("exclude")), planned)
    for line in findings(verdicts):
        tell_user(f"Screen: {line}", logger)
    return verdicts


def screen_for(runs: Iterable[StageRun], exclude: Iterable[str], logger: Logger | None) -> bool:
    """Screen the nodes for a command's launches. Return whether that has changed what their plans must avoid."""
    before = avoided.entries(), ledger.dead
    for run in runs:
        if run.stage.job:
            screen_and_tell(run.stage.target, exclude, run.plan, logger)
    return (avoided.entries(), ledger.dead) != before


def findings(verdicts: Mapping[str, NodeVerdict]) -> list[str]:
    """A sentence for each thing that was found, with the nodes of which it holds."""
    hosts: dict[NodeVerdict, list[str]] = {}
    for name, verdict in verdicts.items():
        hosts.setdefault(verdict, []).append(name)
    return [
        f"{','.join(names) if verdict == 'bad' else summary(names)}: {verdict}: {why}."
        for (verdict, why), names in hosts.items()
        if verdict != "good"
    ]
