"""Gets a signal to the ranks of a launch."""

import contextlib
import os
import signal
from collections.abc import Callable

from mpirun_kit.errors import MpirunKitError, warn
from mpirun_kit.launch.helper_launches import HelperLaunch, on_each_host
from mpirun_kit.launch.stages import StageRun
from mpirun_kit.process import rank_signal, tree


def relay(number: int, run: StageRun, pid: int, launch: Callable[[HelperLaunch], None]) -> None:
    """By way of the launcher, whose process is ``pid``, or else by a helper launch, which ``launch`` makes."""
    diagnosis, layout = run.diagnosis, run.plan.details.layout
    assert diagnosis is not None and layout is not None
    lost = f"{signal.Signals(number).name} did not reach the ranks"
    if number in diagnosis.launcher.passes_on:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    elif not diagnosis.is_wrapped:
        warn(f"{lost}: the launcher {diagnosis.launcher.name} does not pass it on. Send it through the scheduler.")
    elif [host for host, _ in layout.hosts] == [layout.allocation.this_host()]:
        rank_signal.send(run.plan.details.folder, number)
    else:
        words = tree.python_call("process.rank_signal", run.plan.details.folder, str(number))
        try:
            launch(on_each_host(words, [host for host, _ in layout.hosts], layout.allocation, run.stage.target))
        except (MpirunKitError, OSError) as error:
            warn(f"{lost} on every node. {error}")
