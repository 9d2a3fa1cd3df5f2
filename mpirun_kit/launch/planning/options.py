"""How the kit's own callers vary a plan."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

from mpirun_kit.launch.allocation import Allocation
from mpirun_kit.launch.layout import Group, Layout
from mpirun_kit.launch.machine.choice import Machine


class Input(NamedTuple):
    """What a launch has on its standard input."""

    size: int | None = 0  # None for a pipe
    reopens: bool = False  # opening it anew through /proc gives the same bytes
    finite: bool = True


class PlanOptions(NamedTuple):
    nodes: int | None = None
    allocation: Allocation | None = None  # a farm's share of the job
    agents: bool = False  # the ranks are a farm's agents: unbound, beside other steps, with no prefix
    substitute: Callable[[Group], tuple[str, ...]] | None = None  # a probe in place of each program
    watch_token: str = ""
    stdin: Input = Input()
    lost_hosts: Callable[[Machine], Collection[str]] | None = None  # which are left out of the job
    layout: Layout | None = None  # to plan a launch again, for the place that it has been given
    folder: str = ""  # that it was first planned with
    unpinned: bool = False  # other work may be pinned to its cores
    batch: bool = False  # the ranks work through a list of serial commands
    is_run: bool = False  # the kit will run the plan, and read its ranks' reports
    accepted: frozenset[int] = frozenset()  # statuses that are no failure
