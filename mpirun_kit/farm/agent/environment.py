"""What tasks inherit: the caller's variables, without those that would tie them to the agents' launch, and limits."""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Iterable, Mapping

from mpirun_kit.farm.wire.messages import Settings
from mpirun_kit.process import tree
from mpirun_kit.process.topology import OPENMP_BINDING
from mpirun_kit.process.variables import is_listed

_SPARE_DESCRIPTORS = 48  # for the agent itself, and for a start that is under way


def for_tasks(environ: Mapping[str, str], settings: Settings) -> dict[str, str]:
    hidden, kept = settings.hidden_variables, settings.kept_variables
    env = {name: value for name, value in environ.items() if is_listed(name, kept) or not is_listed(name, hidden)}
    env.update(settings.env)
    env[tree.MARK] = tree.marked(env, settings.token)
    if settings.in_job and "TMPDIR" in env:  # the scheduler may have made it on the first node only
        with contextlib.suppress(OSError):
            os.makedirs(env["TMPDIR"], 0o700, exist_ok=True)
    return env


def encoded(variables: Iterable[tuple[str, str]]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in variables}


def binds_threads(environ: Mapping[str, str]) -> bool:
    """Whether OpenMP would bind its threads, starting from the first CPU that it may use."""
    return any(environ.get(name, "").lower() not in ("", "false", "none", "disabled") for name in OPENMP_BINDING)


def descriptors_for(slots: int) -> int:
    """Raise the limit of open files as far as so many slots could need, and return how many are left for tasks."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := 256 + 24 * slots):
        soft = wanted if hard < 0 else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return (wanted if soft < 0 else soft) - len(os.listdir("/dev/fd")) - _SPARE_DESCRIPTORS


def set_stack(limit: int) -> bool:
    try:
        resource.setrlimit(resource.RLIMIT_STACK, (limit, resource.getrlimit(resource.RLIMIT_STACK)[1]))
    except (ValueError, OSError):
        return False
    return True
