"""The record of launches: a line of JSON for each attempt. docs/bad-nodes.md gives its keys."""

import collections
import contextlib
import datetime
import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

from mpirun_kit.errors import InvalidValue, warn
from mpirun_kit.launch.failure.outcome import OF_A_NODE, Outcome
from mpirun_kit.launch.plan import table
from mpirun_kit.launch.stages import StageRun
from mpirun_kit.units import TIMED_OUT, counted, shell_status

FORMAT_VERSION = 1
_RECURS = 2  # jobs in which a node has failed first, before it is named
Facts = dict[str, Any]


def facts_of(run: StageRun, ended: Outcome, seconds: float, attempt: int, was_cut: bool) -> Facts:
    """What one attempt was, and how it ended. ``was_cut``: by its timeout or its watch."""
    layout = run.layout
    programs: dict[str, Facts] = {}
    for group in layout.groups:
        unmeasured = {"ranks": 0, "threads": group.threads, "measured_ranks": 0, "cpu_seconds": 0, "peak_memory": 0}
        programs.setdefault(group.argv[0], unmeasured)["ranks"] += group.ranks
    for rank, (cpu_seconds, peak) in dict(run.usage).items():
        program = programs[layout.group_of(rank).argv[0]]
        program["measured_ranks"] += 1
        program["cpu_seconds"] = round(program["cpu_seconds"] + cpu_seconds, 3)
        program["peak_memory"] = max(program["peak_memory"], peak)
    began = datetime.datetime.now(datetime.timezone.utc) - datetime.timedelta(seconds=seconds)
    return {
        "version": FORMAT_VERSION,
        "job": layout.allocation.title,
        "attempt": attempt,
        "start": began.isoformat(timespec="seconds"),
        "seconds": round(seconds, 3),
        "status": TIMED_OUT if was_cut else shell_status(ended.status),
        "failure": ended.failure._asdict() if ended.status else None,
        "launcher": run.plan.launcher,
        "hosts": [host.name for host, _ in layout.hosts],
        "avoided": run.plan.details.avoided,
        "programs": programs,
    }


def require_writable(path: str) -> None:
    try:
        open(path, "ab").close()
    except OSError as error:
        raise InvalidValue(f"The launch cannot be recorded in {path}: {error.strerror}. Name another file.") from None


def append(path: str, facts: Facts) -> None:
    """Add a line. Jobs on several hosts may share the file, and one of them may have died in the middle of a line."""
    try:
        with open(path, "a+b", buffering=0) as file:
            is_torn = False
            with contextlib.suppress(OSError):  # Lustre may be mounted without locks
                fcntl.lockf(file, fcntl.LOCK_EX)
            with contextlib.suppress(OSError):  # it is empty, or a pipe
                file.seek(-1, os.SEEK_END)
                is_torn = file.read(1) != b"\n"
            file.write(b"\n" * is_torn + json.dumps(facts).encode() + b"\n")
    except OSError as error:
        warn(f"The launch could not be recorded in {path}: {error.strerror}.")


def _attempts(path: str) -> Iterator[tuple[str, list[str], str | None, str | None]]:
    """Each line's job and hosts, and the host and cause of its failure."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        lines = [(number, line) for number, line in enumerate(file, 1) if line.strip()]
    unreadable = []
    for number, line in lines:
        try:
            facts = json.loads(line)
            if facts["version"] != FORMAT_VERSION:
                warn(f"{path}, line {number}: this release reads records of version {FORMAT_VERSION}. It is left out.")
                continue
            failure = facts["failure"] or {"host": None, "cause": None}
            yield str(facts["job"]), list(map(str, facts["hosts"])), failure["host"], failure["cause"]
        except (ValueError, KeyError, TypeError, RecursionError):
            unreadable.append(number)
    if unreadable and len(unreadable) == len(lines):
        raise InvalidValue(f"{path} holds no record of a launch. Name a file that 'mpirun-kit run --record' wrote.")
    if unreadable:
        warn(f"{path}: {counted(len(unreadable), 'line')} cannot be read, the first being line {unreadable[0]}.")


def suspects(paths: Iterable[str]) -> Iterator[str]:
    """Lines that say which nodes failed first, and in how many jobs. A rank on a lone node does not count."""
    used, failed, causes = (collections.defaultdict[str, set[str]](set) for _ in range(3))
    for path in paths:
        for job, hosts, host, cause in _attempts(path):
            for name in hosts:
                used[name].add(job)
            if host in hosts and (len(hosts) > 1 or cause in OF_A_NODE):
                failed[host].add(job)
                causes[host].add(str(cause))
    ranked = sorted(failed, key=lambda host: (-len(failed[host]), len(used[host]), host))
    counts = {
        host: f"failed first in {len(failed[host]):,} of its {counted(len(used[host]), 'job')}" for host in ranked
    }
    yield from table([(host, counts[host], ", ".join(sorted(causes[host]))) for host in ranked])
    recurring = ",".join(host for host in ranked if len(failed[host]) >= _RECURS)
    if any(len(failed[host]) >= _RECURS and causes[host].isdisjoint(OF_A_NODE) for host in ranked):
        yield "A rank's failure may be the model's own. It is the node's if that rank succeeds on others."
    jobs = counted(len(set().union(*used.values())), "job")
    yield f"To leave out those that recur: --exclude {recurring}" if recurring else f"No node recurs in {jobs}."
