"""The one list of a job's nodes to avoid, and how a launch is laid out around them.

What the screen and a lost node add is kept in a file beside the claims, so that the job's later commands know of it.
An entry lasts as long as the job's script, since a scheduler may use a job's id again.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

from mpirun_kit.cluster.machine import Machine
from mpirun_kit.cluster.plugin_api.launcher import Launcher
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.cluster.site import LauncherSettings, option_words, split_options
from mpirun_kit.errors import MPITooManyRanks, term, warn
from mpirun_kit.launch.sharing import claims_folder, locked_folder
from mpirun_kit.placement.allocation import Allocation, host_list, short_name
from mpirun_kit.placement.layout import Layout
from mpirun_kit.process import proc_table
from mpirun_kit.units import brief

EXCLUDE_VARIABLE = "MPIRUN_KIT_EXCLUDE"
_FILE = "avoided.json"
# A node that is out is never used. A lost one is if the work fits no other way, and a doubtful one if it has no spare.
Standing = Literal["out", "lost", "doubtful"]


class Mark(NamedTuple):
    """How far a node is avoided. ``why`` is a clause about it."""

    standing: Standing
    why: str
    was_lost: bool = False


EXCLUDED = Mark("out", "it is excluded")
GIVEN_UP = Mark("out", "the job has lost it", was_lost=True)


def entries() -> list[list[str]]:
    """The lists of the jobs that still run. An entry has the script's process and birth, the job, a host and a mark."""
    with contextlib.suppress(OSError, ValueError), open(os.path.join(claims_folder(), _FILE)) as file:
        import json

        if os.fstat(file.fileno()).st_uid == os.geteuid():
            return [entry for entry in json.load(file) if proc_table.birth(int(entry[0])) == entry[1]]
    return []


def _script() -> int:
    """This process's earliest ancestor in its job."""
    pid = os.getpid()
    while (process := proc_table.find(pid)) and registry().in_job(proc_table.environ(process.parent)):
        pid = process.parent
    return pid


def add(job: Allocation, marks: Mapping[str, Mark | None]) -> None:
    """Put nodes on the job's list. None takes one off."""
    import json

    script = _script()
    with locked_folder() as folder, contextlib.suppress(OSError):
        if folder:
            kept = [entry for entry in entries() if entry[2] != job.title or entry[3] not in marks]
            owner = [str(script), proc_table.birth(script) or "", job.title]
            kept += [[*owner, host, *mark[:2]] for host, mark in marks.items() if mark]
            with open(path := os.path.join(folder, f"{_FILE}.new"), "w") as file:
                json.dump(kept, file)
            os.replace(path, os.path.join(folder, _FILE))
            return
    warn(f"The job's later launches will not know of its bad nodes, since {claims_folder()} cannot be written.")


def excluded(machine: Machine, launcher: Launcher | None, given: Iterable[str]) -> tuple[str, ...]:
    """The hosts that the user leaves out: by name, by the variable, and by the launcher's own option."""
    names = [*given, *host_list(machine.environ.get(EXCLUDE_VARIABLE, ""), EXCLUDE_VARIABLE)]
    if launcher is not None:
        words = option_words(machine.site.launchers.get(launcher.name, LauncherSettings()).add + machine.added)
        for option in split_options(words):
            names += host_list(launcher.excluded_by(option) or "", option[0].partition("=")[0])
    return tuple(dict.fromkeys(names))


def marks_of(job: Allocation, left_out: Iterable[str], given_up: Iterable[str] = ()) -> dict[str, Mark]:
    """The nodes to avoid, in the order in which they were found, so that a spare keeps the ranks that it has taken."""
    if job.imagined:
        return {}
    names = {short_name(host.name): host.name for host in job.hosts}
    marks = {names[short]: EXCLUDED for short in map(short_name, left_out) if short in names}
    for _, _, title, host, standing, why in entries():
        if title == job.title and short_name(host) in names:
            marks[host] = Mark("out" if host in marks else standing, why, standing == "lost")  # type: ignore[arg-type]
    return marks | dict.fromkeys(sorted(given_up), GIVEN_UP)


def _without(job: Allocation, name: str, any_order: bool) -> Allocation:
    """The job without a node. If they are alike, the last takes its place and its tasks, or the later ones move up."""
    index = next(index for index, host in enumerate(job.hosts) if host.name == name)
    places, later = job.hosts[index:], job.hosts[index + 1 :]
    hosts = list(job.hosts[:index])
    for place, host in zip(places, (*later[-1:], *later[:-1]) if any_order else later, strict=False):
        if place is not host and place != replace(host, name=place.name, tasks=place.tasks, threads=place.threads):
            hosts = list(job.hosts)
            break
        hosts.append(place if place is host else replace(place, name=host.name))
    return replace(job, hosts=tuple(host for host in hosts if host.name != name))


def usable(job: Allocation, marks: Mapping[str, Mark], any_order: bool = False) -> Allocation:
    """The job without the nodes that are out. With ``any_order`` the launcher takes hosts in the order given."""
    if not (out := [name for name, mark in marks.items() if mark.standing == "out"]):
        return job
    reasons = brief(", ".join(f"{name} ({marks[name].why})" for name in out), 200)
    if all(host.name in out for host in job.hosts):
        cure = f"Give less to {term('exclude')} or {EXCLUDE_VARIABLE}."
        raise MPITooManyRanks(f"No node of {job.source} is left without {reasons}. {cure}")
    for name in out:
        job = _without(job, name, any_order)
    are_lost = all(marks[name] == GIVEN_UP for name in out)
    ending = f"which has lost {brief(', '.join(out), 60)}" if are_lost else f"without {reasons}"
    return replace(job, source=f"{job.source}, {ending}")


def for_a_farm(job: Allocation, marks: Mapping[str, Mark], cpus: int = 1) -> Allocation:
    """The nodes for work that takes any number of them. Those that were lost are tried again if too few are left."""
    job = usable(job, marks)
    alive = tuple(host for host in job.hosts if host.name not in marks or marks[host.name].standing != "lost")
    return replace(job, hosts=alive) if sum(host.cpus for host in alive) >= cpus else job


def lay_out_around(
    job: Allocation, marks: Mapping[str, Mark], any_order: bool, lay_out: Callable[[Allocation], Layout]
) -> Layout:
    """Lay a launch out on the ``usable`` nodes, without as many of the marked ones as it can spare."""
    layout = lay_out(job)
    for standing in ("lost", "doubtful"):
        for name in [name for name, mark in marks.items() if mark.standing == standing]:
            with contextlib.suppress(MPITooManyRanks):
                rest = _without(job, name, any_order)
                other = lay_out(rest) if rest.hosts else None
                if other and (standing == "lost" or len(other.load) >= len(layout.load)):
                    job, layout = rest, other
    return layout
