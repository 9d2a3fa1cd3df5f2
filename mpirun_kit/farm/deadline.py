"""When the scheduler will end this job."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping

from mpirun_kit.errors import MPIEnvironmentInvalid
from mpirun_kit.launch.facts import output_of

MARGIN = 30.0


def _clock(text: str) -> float | None:
    """``[D-][HH:]MM:SS`` in seconds."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text.strip())):
        return None
    return float(sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True)))


def stated_end(environ: Mapping[str, str]) -> float | None:
    if not (text := environ.get("MPIRUN_KIT_END_TIME")):
        return None
    if not re.fullmatch(r"\d+(\.\d*)?", text):
        raise MPIEnvironmentInvalid(
            f"MPIRUN_KIT_END_TIME={text!r} is not a time in seconds since 1970, as from date +%s."
        )
    return float(text)


def end_time(scheduler: str, environ: Mapping[str, str]) -> float | None:
    """Seconds since 1970, or None if there is no limit or it cannot be learnt. It may ask the scheduler."""
    if (stated := stated_end(environ)) is not None:
        return stated
    if environ.get("SLURM_JOB_END_TIME", "").isdigit():  # from Slurm 23.02
        return float(environ["SLURM_JOB_END_TIME"])
    if scheduler == "slurm" and (job := environ.get("SLURM_JOB_ID")):
        left = _clock(output_of("squeue", "--noheader", "--jobs", job, "--format", "%L").partition("\n")[0])
        return None if left is None else time.time() + left
    if scheduler == "pbs" and (job := environ.get("PBS_JOBID")):
        times = dict(re.findall(r"(Resource_List|resources_used)\.walltime = (\S+)", output_of("qstat", "-f", job)))
        limit = _clock(times.get("Resource_List", ""))
        return None if limit is None else time.time() + limit - (_clock(times.get("resources_used", "")) or 0)
    return None


def stop_time(scheduler: str, environ: Mapping[str, str]) -> float | None:
    """When to stop: half a minute before the end or, in a short job, with a quarter of its time left."""
    end = end_time(scheduler, environ)
    return None if end is None else end - min(MARGIN, max(0.0, end - time.time()) / 4)
