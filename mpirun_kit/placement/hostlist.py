"""Compressed lists of hosts and counts, as Slurm and Flux write them."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable

from mpirun_kit.errors import MPIEnvironmentInvalid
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
