"""How a command runs as a part of something larger, such as a farm."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mpirun_kit.watch.verdict import Verdict


@dataclass(eq=False, repr=False)
class Embedding:
    """Takes the place of the process's own environment and streams.

    The command reads no input but its own redirect, plugins hear nothing of it, and it holds nothing in the ledger.
    The callbacks run on threads of the command's own. ``on_output`` gets 1 or 2 and what was not redirected, and the
    command waits while it blocks. Where a callback is None, the process's streams serve.
    """

    environ: Mapping[str, str]
    on_output: Callable[[int, bytes], None] | None = None
    on_verdict: Callable[[Verdict, str], None] | None = None
