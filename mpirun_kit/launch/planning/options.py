"""How the kit's own callers vary a plan."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from mpirun_kit.launch.allocation import Allocation
from mpirun_kit.launch.layout import Group


@dataclass(frozen=True, slots=True)
class Input:
    """What a launch has on its standard input."""

    size: int | None = 0  # None for a pipe
    reopens: bool = False  # opening it anew through /proc gives the same bytes
    finite: bool = True


@dataclass(frozen=True, slots=True)
class PlanOptions:
    nodes: int | None = None
    allocation: Allocation | None = None  # a farm's share of the job
    agents: bool = False  # the ranks are a farm's agents: unbound, beside other steps, with no prefix
    substitute: Callable[[Group], tuple[str, ...]] | None = None  # a probe in place of each program
    watch_token: str = ""
    stdin: Input = Input()
