"""What a job must be given for a launch to fit in it. A scheduler's plugin writes it as a job script's header."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from mpirun_kit.errors import InvalidValue, Unsupported, warn
from mpirun_kit.launch.allocation import LOCAL
from mpirun_kit.launch.layout import Group, Layout
from mpirun_kit.launch.planning.details import Details
from mpirun_kit.launch.registry import registry
from mpirun_kit.launch.scheduler import Card, NodeUse
from mpirun_kit.launch.site import Site
from mpirun_kit.units import clock_seconds, seconds, span

_MEGABYTE = 1 << 20


@dataclass(frozen=True, slots=True)
class Ranks:
    """A group's ranks on one node."""

    group: Group
    count: int


def header(details: Details, time: float | str, account: str | None, queue: str | None, name: str | None) -> str:
    layout = details.layout
    if layout is None:
        raise Unsupported("A card is for a launch, and this runs where the script does. Give ranks, as in mpi('prog').")
    scheduler = next((each for each in registry().schedulers() if each.name == layout.allocation.scheduler), None)
    if scheduler is None:
        which = "no scheduler" if layout.allocation.scheduler == LOCAL else "a scheduler that no plugin offers"
        raise Unsupported(
            f"A card is for a scheduler, and this plan is for a machine with {which}. Name a site (site=, --site), "
            "or write a site file that gives 'scheduler' and 'cores'."
        )
    if not layout.allocation.counted:
        warn(f"The card is for {layout.allocation.source}. Give 'cores' in a site file, or set PRODUTIL_RUN_NODESIZE.")
    gpus = any(group.gpus for group in layout.groups)
    card = Card(
        nodes=_nodes(layout, details.site),
        whole_nodes=_needs_whole_nodes(layout),
        on_cores=layout.on_cores and not layout.allocation.by_threads,
        seconds=_time_limit(time),
        account=_one_line(account, "account"),
        queue=_one_line(queue, "queue"),
        name=_one_line(name, "name"),
        directives=details.site.directives_for(scheduler.name, gpus),
    )
    return "".join(f"{line}\n" for line in ("#!/bin/bash", *scheduler.card(card)))


def _needs_whole_nodes(layout: Layout) -> bool:
    """Only a launch that uses part of one node, and whose needs are all known, shares it with other jobs."""
    if len(layout.load) > 1 or any(group.per_node for group in layout.groups):
        return True
    [(host, _)] = layout.hosts
    [(_, cpus)] = layout.load.values()
    return cpus >= host.core_count or len({bool(group.memory) for group in layout.groups}) > 1


def _nodes(layout: Layout, site: Site) -> tuple[NodeUse, ...]:
    by_node: dict[int, list[Ranks]] = {}
    for group in layout.groups:
        for part in group.spans:
            by_node.setdefault(part.node, []).append(Ranks(group, part.ranks))
    memory_is_known = all(group.memory for group in layout.groups)
    uses = []
    for node, own in by_node.items():
        host = layout.allocation.hosts[node]
        devices = sum(ranks.count * ranks.group.gpus for ranks in own)
        tiles = site.gpu_tiles if site.gpus and host.gpus == site.gpus * site.gpu_tiles else 1
        memory = sum(ranks.count * ranks.group.memory for ranks in own) if memory_is_known else 0
        sizes = {ranks.group.cpus for ranks in own}
        use = NodeUse(
            ranks=sum(ranks.count for ranks in own),
            cpus=sum(ranks.count * ranks.group.cpus for ranks in own),
            cpus_per_rank=sizes.pop() if len(sizes) == 1 else None,
            threads=min(ranks.group.threads for ranks in own),
            gpus=math.ceil(devices / tiles),
            megabytes=math.ceil(memory / _MEGABYTE),
            needs_memory=any(ranks.group.memory for ranks in own),
            cores=host.core_count if layout.allocation.counted else None,
        )
        uses.append(use)
    return tuple(uses)


def _time_limit(time: float | str) -> int:
    if isinstance(time, str) and re.fullmatch(r"\d+-\d+:\d\d:\d\d", time):  # Slurm's way to write days
        time = clock_seconds(time) or time
    limit = math.ceil(seconds(time, "time"))
    if isinstance(time, str) and time.strip().isdigit():  # which sbatch and flux would read as minutes
        warn(f"The time {time} is taken as seconds: {span(limit)}. For minutes, write {time}m.")
    return limit


def _one_line(text: str | None, what: str) -> str | None:
    if text is not None and not (isinstance(text, str) and text.strip() and text.isprintable()):
        raise InvalidValue(f"The card's {what} cannot be {text!r}. Give one line of text, or leave it out.")
    return text
