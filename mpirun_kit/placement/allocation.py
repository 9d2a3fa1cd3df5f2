"""The hosts that a job may use, as a scheduler describes them, and the compressed lists in which it names them."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from mpirun_kit.errors import InvalidValue, MPIEnvironmentInvalid
from mpirun_kit.units import brief

MAX_NODES = 200_000


def _refuse(source: str, text: str, cause: str, example: str) -> MPIEnvironmentInvalid:
    return MPIEnvironmentInvalid(
        f"Cannot read {source}={brief(text, 80)!r}: {cause}. It should look like {example}. "
        "Was it changed after the job started? Unset it to run on this machine alone."
    )


def expand_hosts(text: str, source: str) -> list[str]:
    """The names in ``n[01-03,7],login``, in order and with their padding. ``source`` names the variable."""

    def refuse(cause: str) -> MPIEnvironmentInvalid:
        return _refuse(source, text, cause, "nid[0001-0004,0007],login1")

    if re.search(r"[\[\]]", re.sub(r"\[[^\[\]]*\]", "", text)):
        raise refuse("its brackets do not match")
    hosts: list[str] = []
    for pattern in re.findall(r"(?:[^,\s\[]|\[[^\]]*\])+", text):
        pieces: list[list[str]] = []
        for index, piece in enumerate(re.split(r"[\[\]]", pattern)):
            if index % 2 == 0 and not re.fullmatch(r"[\w.-]*", piece):
                raise refuse(f"{piece!r} is not part of a host name")
            pieces.append([] if index % 2 else [piece])
            if index % 2:
                for item in piece.split(","):
                    bounds = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", item)
                    if not bounds or (low := int(bounds[1])) > (high := int(bounds[2] or low)):
                        raise refuse(f"{item!r} is not a number or a rising range")
                    if len(pieces[-1]) + high - low >= MAX_NODES:
                        raise refuse(f"it names more than {MAX_NODES:,} hosts")
                    pieces[-1] += [str(number).zfill(len(bounds[1])) for number in range(low, high + 1)]
            if len(hosts) + math.prod(map(len, pieces)) > MAX_NODES:
                raise refuse(f"it names more than {MAX_NODES:,} hosts")
        hosts += map("".join, itertools.product(*pieces))
    if not hosts:
        raise refuse("it names no host")
    return hosts


def host_list(given: str | Iterable[str] | None, what: str) -> tuple[str, ...]:
    """The names that a user gives as one text or several, each of which may be a list such as ``n[1-3],n7``."""
    names: list[str] = []
    for text in given if isinstance(given, Iterable) and not isinstance(given, str) else [given or ""]:
        try:
            names += expand_hosts(text, what) if text.strip(", \t\r\n") else ()
        except (MPIEnvironmentInvalid, AttributeError, TypeError):
            raise InvalidValue(f"{what} takes hosts, as in n[01-04],n07, not {brief(repr(text), 80)}.") from None
    return tuple(names)


def expand_counts(text: str, source: str) -> list[int]:
    """The numbers in ``72(x2),36``."""
    counts: list[int] = []
    for item in text.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:\(x([1-9][0-9]{0,8})\))?", item.strip())
        if not match or len(counts) + int(match[2] or 1) > MAX_NODES:
            raise _refuse(source, text, f"{item!r} is not a count for up to {MAX_NODES:,} nodes", "72(x2),36")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def summary(names: Iterable[str]) -> str:
    """A few hosts in full, or the first and last of many."""
    hosts = list(names)
    return ",".join(hosts) if len(hosts) <= 3 else f"{hosts[0]} .. {hosts[-1]}"


LOCAL = "local"  # in place of a scheduler's name, outside any job


class Pool(NamedTuple):
    """The part of a node that is set aside for one launch. ``slots`` is 0 where nothing can be pinned."""

    slots: int  # how many the node is divided into
    cpus: tuple[int, ...]
    gpus: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Host:
    """One node's part in a job. What is None is not known."""

    name: str
    cpus: int
    gpus: int | None = None
    tasks: int = 0  # that the job card puts here
    component: int = 0  # the scheduler's own number for the node, or for the part of the job that it is in
    pool: Pool | None = None
    cores: int | None = None  # that ``cpus`` lie on
    memory: int | None = None  # bytes
    threads: tuple[int, ...] = ()  # of each of the card's tasks, where the card says that node by node

    @property
    def core_count(self) -> int:
        return min(self.cores or self.cpus, self.cpus)


@dataclass(frozen=True, slots=True)
class Allocation:
    """Hosts in the scheduler's order. ``source`` names the job in messages."""

    scheduler: str
    hosts: tuple[Host, ...]
    source: str
    threads: int | None = None  # the card's CPUs for each task
    counted: bool = True  # false when the scheduler gave no count of CPUs, so that a site's is better
    imagined: bool = False  # the hosts have made-up names, for a plan outside a job
    elastic: bool = False  # they are as many as the launch needs
    threads_per_core: int = 1  # how many CPUs the scheduler counts for a core
    by_threads: bool = False  # the user wants each hardware thread to count as a core
    whole_nodes: bool = False  # no other job runs on them
    overdraft: int = 0  # CPUs that a node really has, where the scheduler lets a job use more than it asked for
    interactive: bool = False  # this process is in a shell that holds some of the job's CPUs
    sets_threads: bool = False  # OMP_NUM_THREADS is the scheduler's, and not the user's
    assumed: str = ""  # what had to be guessed, and why
    default_tasks: bool = False  # the card gives no count of tasks, and the hosts have the scheduler's default

    @property
    def title(self) -> str:
        """The job's name, whatever part of it this is."""
        return self.source.partition(",")[0]

    @property
    def tasks(self) -> int:
        """The number of tasks on the job card, or 0."""
        return sum(host.tasks for host in self.hosts)

    @property
    def stated_tasks(self) -> int:
        return 0 if self.default_tasks else self.tasks

    def with_each_host_once(self) -> Allocation:
        """Add up the entries of each host, which a scheduler may name for each queue or chunk of the job there."""
        if not self.hosts:
            raise MPIEnvironmentInvalid(
                f"The scheduler {self.scheduler} gives no host for {self.source}. Check the job's variables."
            )
        merged: dict[tuple[str, int], Host] = {}
        for host in self.hosts:
            earlier = merged.get((host.name, host.component))
            merged[host.name, host.component] = _added(earlier, host) if earlier else host
        return self if len(merged) == len(self.hosts) else replace(self, hosts=tuple(merged.values()))

    @property
    def local(self) -> bool:
        """Whether it is just this machine, with no scheduler."""
        return self.scheduler == LOCAL and not self.imagined

    def this_host(self) -> Host | None:
        """The host that this process runs on, if it is one of them."""
        if self.local:
            return self.hosts[0]
        name = os.uname().nodename
        return next((host for host in self.hosts if same_host(host.name, name)), None)


def _added(one: Host, other: Host) -> Host:
    def total(name: str) -> int | None:
        amounts = getattr(one, name), getattr(other, name)
        return None if None in amounts else sum(amounts)

    return replace(
        one,
        cpus=one.cpus + other.cpus,
        gpus=total("gpus"),
        tasks=one.tasks + other.tasks,
        cores=total("cores"),
        memory=total("memory"),
        threads=one.threads + other.threads,
    )


def short_name(name: str) -> str:
    """A host's name in lower case, without its domain."""
    return name.partition(".")[0].lower()


def same_host(one: str, other: str) -> bool:
    return short_name(one) == short_name(other) or "localhost" in (one, other)


def count_from(environ: Mapping[str, str], name: str, least: int = 1) -> int | None:
    """A variable that holds a count, or None if it is unset or empty."""
    if not (text := environ.get(name, "").strip()):
        return None
    if not re.fullmatch(r"[0-9]{1,10}", text) or int(text) < least:
        raise MPIEnvironmentInvalid(f"{name}={text!r} is not a whole number of at least {least}. Correct or unset it.")
    return int(text)


def numbered(like: Host, count: int) -> tuple[Host, ...]:
    """So many imagined hosts of the same size."""
    shape = {field.name: getattr(like, field.name) for field in fields(like) if field.name != "name"}
    shape |= {"tasks": 0, "threads": ()}
    return tuple(Host(f"node{number}", **shape) for number in range(1, count + 1))
