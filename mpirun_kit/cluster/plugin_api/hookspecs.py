"""The hooks. Each hands over objects, and their methods do the work."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from mpirun_kit.cluster.plugin_api.launcher import BatchRunner, Launcher
    from mpirun_kit.cluster.plugin_api.scheduler import Scheduler
    from mpirun_kit.placement.allocation import Allocation
    from mpirun_kit.placement.layout import Group
    from mpirun_kit.watch.meters import Sampler

hookspec = pluggy.HookspecMarker("mpirun_kit")
hookimpl = pluggy.HookimplMarker("mpirun_kit")


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened to ``subject``, a command or task.

    ``kind`` is start, exit, verdict, log, retry, failed, skipped, rerun, relaunch, node_lost or stopped. The exit of a
    launch has its record in ``facts``.
    """

    kind: str
    subject: str
    message: str
    facts: Mapping[str, Any] = field(default_factory=dict, compare=False)


@hookspec
def mpirun_kit_launchers() -> Iterable[Launcher] | None:
    """Offer launchers. Called once."""


@hookspec
def mpirun_kit_schedulers() -> Iterable[Scheduler] | None:
    """Offer schedulers. Called once. Those of other packages are asked before the built-in ones."""


@hookspec(firstresult=True)
def mpirun_kit_batch_runner() -> BatchRunner | None:
    """Offer what runs a batch of ``mpiserial`` ranks. The plugin registered last wins."""


@hookspec(firstresult=True)
def mpirun_kit_allocation(environ: Mapping[str, str]) -> Allocation | None:
    """Give the hosts to use, or None. Called for each plan, before any scheduler is asked."""


@hookspec
def mpirun_kit_site_folders() -> Iterable[str | os.PathLike[str]] | None:
    """Name folders of site files. They rank below the user's folder and above the bundled sites. Called once."""


@hookspec
def mpirun_kit_rank_prefix(group: Group, site: str | None) -> Sequence[str] | None:
    """Give words to put in front of each rank of ``group``, such as a profiler or a container."""


@hookspec
def mpirun_kit_event(event: Event) -> None:
    """Hear of an event. It may be called from any thread, and should return quickly."""


@hookspec
def mpirun_kit_actor_types() -> Mapping[str, type] | None:
    """Offer actor classes that ``farm.spawn`` can start by name."""


@hookspec
def mpirun_kit_samplers() -> Iterable[Sampler] | None:
    """Offer readers of other devices' utilisation, for watches."""
