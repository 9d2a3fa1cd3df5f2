"""When the scheduler will end this job."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping

from mpirun_kit.errors import MPIEnvironmentInvalid

MARGIN = 30.0


def stated_end(environ: Mapping[str, str]) -> float | None:
    if not (text := environ.get("MPIRUN_KIT_END_TIME")):
        return None
    if not re.fullmatch(r"\d+(\.\d*)?", text):
        raise MPIEnvironmentInvalid(
            f"MPIRUN_KIT_END_TIME={text!r} is not a time in seconds since 1970, as from date +%s."
        )
    return float(text)


def stop_time(end: float | None) -> float | None:
    """When to stop: half a minute before the end or, in a short job, with a quarter of its time left."""
    return None if end is None else end - min(MARGIN, max(0.0, end - time.time()) / 4)
