"""Runs commands as NOAA's mpiserial does: they inherit the streams, and the status is the highest of theirs."""

import os
import signal
from collections.abc import Mapping

from mpirun_kit.errors import InvalidValue
from mpirun_kit.farm.client.console import Console
from mpirun_kit.farm.cmdfile import runner
from mpirun_kit.farm.cmdfile.reader import CommandFile
from mpirun_kit.farm.cmdfile.runner import LineTasks
from mpirun_kit.farm.core.coordinator import Policy
from mpirun_kit.farm.core.shapes import Shape
from mpirun_kit.farm.core.tasks import TaskSpec
from mpirun_kit.farm.engine import under_launcher
from mpirun_kit.farm.engine.farm_nodes import nodes_in_place
from mpirun_kit.farm.wire.messages import Options
from mpirun_kit.units import counted


def world_size() -> int:
    """How many copies the launcher started. Only the first returns from here."""
    world = under_launcher.join()
    return len(world.names) if world else 1


def run_serial(
    files: list[CommandFile],
    *,
    slots: int = 1,
    by_rank: bool = False,
    abort: bool = False,
    env: Mapping[str, str] | None = None,
) -> tuple[runner.Summary, int]:
    """``slots`` counts only without a launcher. With ``by_rank``, command i runs on rank i."""
    resources = nodes_in_place(slots)
    size = world_size()
    tasks = list(LineTasks(Options(threads=0)).of_files(files))
    if by_rank and len(tasks) != size:
        raise InvalidValue(
            f"-M runs line i on rank i, but there are {counted(len(tasks), 'command')} for {counted(size, 'rank')}. "
            "Start one rank for each command, or use -m."
        )
    if by_rank:
        for rank, (task, _) in enumerate(tasks):
            task.kind = TaskSpec(task.kind.kind, task.kind.options, Shape(node=rank), task.kind.file)

    def node_env(rank: int) -> dict[str, str]:
        return {**(env or {}), "SCR_COMM_RANK": str(rank), "SCR_COMM_SIZE": str(size)}

    members = resources.members(node_variables=node_env)
    console = Console(prefix="mpiserial")
    summary = runner.run_tasks(resources, members, tasks, console, None, Policy(signal.SIGINT * abort))
    highest = max((failure.status for failure in summary.failures), default=0)
    return summary, max(highest, 128 + signal.SIGTERM) if summary.returncode == os.EX_TEMPFAIL else highest
