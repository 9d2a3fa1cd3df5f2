"""Decides from one round of observations whether a job is working. Pure."""

from dataclasses import dataclass
from typing import Literal

from mpirun_kit.units import span

Verdict = Literal["progressing", "busy", "hung", "stalled", "unknown"]


@dataclass(frozen=True, slots=True)
class Round:
    """What was seen. ``utilisation`` is the window's highest, where 1 is one CPU or device fully used."""

    quiet: float  # seconds since the last sign of progress
    utilisation: float
    busiest: str = "CPU"
    blind: str = ""  # why some node or device could not be read
    probe: Literal["passed", "failed", "timed out", "skipped", ""] = ""


def judge(seen: Round, patience: float, threshold: float, stall: float | None) -> tuple[Verdict, str]:
    """The verdict and its reason."""
    if seen.probe == "passed":
        return "progressing", "the probe passed"
    if seen.quiet < patience:
        return "progressing", f"last progress {span(seen.quiet)} ago"
    facts = f"no progress for {span(seen.quiet)}"
    if seen.probe:
        facts += f", the probe {'was skipped' if seen.probe == 'skipped' else seen.probe}"
    use = f"{seen.busiest} at {seen.utilisation:.0%}"
    busy = seen.utilisation > threshold
    overdue = stall is not None and seen.quiet >= stall and seen.probe != "skipped"
    if busy and not overdue:
        return "busy", f"{facts}, but {use}"
    if seen.blind:
        return "unknown", f"{facts}, and {seen.blind}"
    if busy:
        return "stalled", f"{facts}, although {use}"
    return "hung", f"{facts}, and {use}"
