"""Whether this process is already a rank of some launch, and which of its variables belong to no launch at all."""

from collections.abc import Mapping
from dataclasses import replace

from mpirun_kit.cluster.plugin_api.launcher import Enclosing, Launcher
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.process.variables import is_listed

RANKS = "MPIRUN_KIT_RANKS"  # the size of a launch whose launcher does not tell its ranks
TASK = "MPIRUN_KIT_TASK"  # set in a farm's tasks
DEPTH = "INSIDE_APRUN"  # produtil's count of the launches that a process is inside


def without_left_overs(environ: Mapping[str, str]) -> Mapping[str, str]:
    """Leave out the variables of the launch or task that submitted this job, or of its interactive shell."""
    marked = [launcher for launcher in registry().launchers() if launcher.enclosing(environ)]
    own = [name for name in (RANKS, TASK, DEPTH) if name in environ]
    scheduler = registry().job_scheduler(environ) if marked or own else None
    first = scheduler.first_environ(environ) if scheduler else None
    if first is None:
        return environ
    stale = [launcher for launcher in marked if _inherited(launcher, environ, first)]
    listed = (*own, *(entry for launcher in stale for entry in _marks(launcher)))
    return {
        name: value for name, value in environ.items() if not (is_listed(name, listed) and first.get(name) == value)
    }


def _inherited(launcher: Launcher, environ: Mapping[str, str], first: Mapping[str, str]) -> bool:
    now = launcher.enclosing(environ)
    return first is environ or (now is not None and not now.connected and now == launcher.enclosing(first))


def _marks(launcher: Launcher) -> tuple[str, ...]:
    return launcher.launch_variables or tuple(filter(None, (launcher.rank_variable, launcher.size_variable)))


def enclosing_rank(environ: Mapping[str, str]) -> Enclosing | None:
    """The launch that started this process, if one did."""
    environ = without_left_overs(environ)
    # A scheduler's launcher may have started the daemons of an mpiexec, whose word then counts.
    launchers = sorted(registry().launchers(), key=lambda launcher: bool(launcher.scheduler))
    found = [claim for launcher in launchers if (claim := launcher.enclosing(environ))]
    stated = int(environ[RANKS]) if environ.get(RANKS, "").isdigit() else None
    if not found:
        return None if stated is None else Enclosing(RANKS, 0, stated)
    size = stated or next((claim.size for claim in found if claim.size), None)
    return replace(found[0], size=size)


def enclosing_launch(environ: Mapping[str, str]) -> str | None:
    """The variable that shows that this process is inside a launch. produtil's count is proof too."""
    if rank := enclosing_rank(environ):
        return rank.variable
    return DEPTH if without_left_overs(environ).get(DEPTH, "0") not in ("", "0") else None
