"""Turns a plan into a command, once it is known to be runnable here."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping

from mpirun_kit.errors import NestedLaunch
from mpirun_kit.expr.runner import Stage
from mpirun_kit.launch.machine.nesting import enclosing_launch
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.planner import require_runnable
from mpirun_kit.launch.registry import registry
from mpirun_kit.launch.runtime.notices import subject
from mpirun_kit.process.pipeline import Command, cannot_run
from mpirun_kit.process.streams import require_directory


def missing_program(planned: Plan, environ: Mapping[str, str] = os.environ) -> tuple[int, str] | None:
    """The status and message for a rank's program that cannot be run from this host."""
    layout = planned.details.layout
    if layout is None or registry().has("rank_prefix"):  # a container has files of its own
        return None
    for group in layout.groups:
        program, cwd = group.argv[0], group.cwd or planned.cwd or "."
        path = dict(group.environ).get("PATH") or planned.env.get("PATH") or environ.get("PATH", os.defpath)
        folders = [""] if os.sep in program else path.split(os.pathsep)
        found = [file for folder in folders if os.path.exists(file := os.path.join(cwd, folder, program))]
        if not any(map(shutil.which, found)):
            return cannot_run(program, 13 if found else 2)
    return None


def require_startable(stage: Stage, planned: Plan, environ: Mapping[str, str], agents: bool) -> None:
    layout = planned.details.layout
    if layout is None:
        return
    if not agents and (variable := enclosing_launch(environ)):
        raise NestedLaunch(
            f"Cannot launch {subject(stage)}: this process is itself a rank of a launch ({variable} is set), "
            "and a nested launch would hang or fail. Start the script without srun or mpiexec, or use a Farm."
        )
    require_runnable(planned)
    for group in layout.groups if layout.allocation.this_host() else ():
        require_directory(group.cwd or ".")


def command_for(stage: Stage, planned: Plan, environ: Mapping[str, str]) -> Command:
    details = planned.details
    here = details.layout and details.layout.allocation.this_host()  # other nodes may have programs that this one lacks
    refusal = missing_program(planned, environ) if here else None
    env = {**planned.env, **dict.fromkeys(details.unset)}
    return Command(planned.argv, env, details.clear, planned.cwd, stage.stderr, details.stack, refusal)
