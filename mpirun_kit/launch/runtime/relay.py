"""Gets a signal to the ranks of a launch."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable
from dataclasses import replace

from mpirun_kit.errors import MpirunKitError, warn
from mpirun_kit.expr.build import mpi, mpirun
from mpirun_kit.expr.runner import Runner
from mpirun_kit.launch.allocation import Host, Pool
from mpirun_kit.launch.planning.options import PlanOptions
from mpirun_kit.launch.runtime import witness
from mpirun_kit.launch.runtime.stages import StageRun
from mpirun_kit.process import rank_signal, tree


def relay(number: int, run: StageRun, pid: int, token: str, launch: Callable[[Runner, PlanOptions], None]) -> None:
    """By way of the launcher, whose process is ``pid``, or else by a visit to each node, which ``launch`` makes."""
    inquiry, layout = run.inquiry, run.plan.details.layout
    assert inquiry is not None and layout is not None
    lost = f"{signal.Signals(number).name} did not reach the ranks"
    if number in inquiry.launcher.passes_on:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    elif not inquiry.witnessed:
        warn(f"{lost}: the launcher {inquiry.launcher.name} does not pass it on. Send it through the scheduler.")
    elif [host for host, _ in layout.hosts] == [layout.allocation.this_host()]:
        rank_signal.send(witness.mark(token), number)
    else:
        hosts = tuple(Host(host.name, 1, 0, 0, host.component, Pool(0, (0,), ())) for host, _ in layout.hosts)
        visitor = mpi(tree.python_call("process.rank_signal", witness.mark(token), str(number)))
        options = PlanOptions(allocation=replace(layout.allocation, hosts=hosts), agents=True)
        try:
            launch(mpirun(visitor * len(hosts), mpiimpl=run.stage.target), options)
        except (MpirunKitError, OSError) as error:
            warn(f"{lost} on every node. {error}")
