"""How long a bad node costs, in the Slurm lab. Its Slurm takes the default 300 s to notice a dead node."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import KIT, Missing, Row

sys.path.append(str(Path(__file__).parent.parent))

SCREENS = 50


@contextlib.contextmanager
def _lab():
    from support.machines import Lab

    if os.geteuid():
        raise Missing("it needs root, for the Slurm lab")
    with tempfile.TemporaryDirectory() as folder, Lab(LAB_NODE_TIMEOUT="300") as lab:
        home = os.getcwd()
        os.chdir(folder)
        try:
            lab.up()
            yield lab
        finally:
            os.chdir(home)


def crash():
    import pytest
    from support.bad_nodes import submit_forecast
    from support.machines import install, lines_of, until

    for launcher, mpi in (("srun", "mpich"), ("hydra", "mpich"), ("openmpi", "openmpi5")):
        with _lab() as lab:
            try:
                submit_forecast(lab, install(mpi), launcher)
            except pytest.skip.Exception as reason:
                raise Missing(reason.msg) from None
            began = time.monotonic()
            lab.kill("n2")
            until(Path("prepared").exists, 400)
            steps = len(lines_of("steps"))
            until(lambda: len(lines_of("steps")) > steps)  # noqa: B023
            yield Row(
                "From a node's crash to the first new step", launcher, "", time.monotonic() - began, " s", most=30
            )


def screens():
    """Two loops keep the machine busy."""
    from support.machines import execute, started

    verdicts, longest = [], 0
    spin = ["sh", "-c", "while :; do :; done"]
    with _lab() as lab, started(spin, stdout=subprocess.DEVNULL), started(spin, stdout=subprocess.DEVNULL):
        for _ in range(SCREENS):
            began = time.monotonic()
            said = execute([*lab.salloc(), KIT, "screen", "--json"], expect=None).stdout
            longest = max(longest, time.monotonic() - began)
            verdicts += [each["verdict"] for each in json.loads(said).values()]
    what = f"{SCREENS} screens of three healthy nodes on a busy machine"
    yield Row(what, "the longest", "", longest, " s", most=20)
    yield Row(what, "verdicts other than good", "", len(verdicts) - verdicts.count("good"), "")


BENCHMARKS = (crash, screens)
