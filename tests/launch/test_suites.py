"""The suites of ``mpirun_kit.testing``, on the built-in plugins and on some that have faults."""

import os
from pathlib import Path

import pytest
from support.machines import THIS, install

from mpirun_kit import testing

SUITE = """
from mpirun_kit.testing import LauncherSuite
class TestIt(LauncherSuite):
    launcher = {!r}
"""


def run_suite(via, text, expect=0):
    Path("test_it.py").write_text(text)
    words = "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={os.getcwd()}/base", "test_it.py"
    return THIS.run(THIS.python, *words, via=via, expect=expect, timeout=230).stdout


class TestHydra(testing.LauncherSuite):
    launcher = "hydra"


@pytest.mark.slow
class TestOpenMpi(testing.LauncherSuite):
    launcher = "openmpi"

    @pytest.fixture(autouse=True)
    def installed(self, monkeypatch):
        monkeypatch.setenv("PATH", install("openmpi4").env()["PATH"])


@pytest.mark.usefixtures("pals")
class TestPals(testing.LauncherSuite):
    launcher = "pbs_cray_intel"


def test_srun(lab):
    assert "skipped" not in run_suite(lab.salloc(), SUITE.format("slurm_srun"))


class TestSlurm(testing.SchedulerSuite):
    scheduler = "slurm"
    hosts = ("n1", "n2")

    @pytest.fixture
    def job(self):
        return {"SLURM_JOB_NODELIST": "n[1-2]", "SLURM_JOB_CPUS_PER_NODE": "8(x2)"}


class TestPbs(testing.SchedulerSuite):
    scheduler = "pbs"
    hosts = ("n1", "n2")

    @pytest.fixture
    def job(self, tmp_path):
        (tmp_path / "nodes").write_text("n1\nn1\nn2\n")
        return {"PBS_NODEFILE": str(tmp_path / "nodes")}


FALSE_CLAIMS = """
import pytest
from mpirun_kit import testing
from mpirun_kit.plugin import *

class Careless(Launcher):
    name = "careless"
    offers = ("placement", "label_io")
    def detect(self, facts):
        return Detection(0, "it is not installed")
    def render(self, request):
        line = Line(request)
        for group in request.layout.groups:
            line.option("-n", group.ranks, why="ranks")
            line.program(group, gpus=False)
        return line

class Greedy(Scheduler):
    name = "greedy"
    offers = CARD_REQUESTS
    job_variables = ("PE*",)
    def read(self, environ):
        return Allocation(self.name, (Host("n1", 8),), "the job") if "PE" in environ else None
    def card(self, card):
        return [f"#$ {len(card.nodes)} {card.clock} {card.queue} {card.name} {card.qos} {card.directives} {card.nodes}",
                f"#$ {card.whole_nodes}"]

class Plugin:
    @hookimpl
    def mpirun_kit_launchers(self):
        return [Careless()]
    @hookimpl
    def mpirun_kit_schedulers(self):
        return [Greedy()]
register(Plugin())

class TestCareless(testing.LauncherSuite):
    launcher = "careless"

class TestGreedy(testing.SchedulerSuite):
    scheduler, hosts = "greedy", ["n1"]
    @pytest.fixture
    def job(self):
        return {"PE": "mpi"}
"""


def test_the_suites_find_what_a_plugin_declares_and_drops():
    lines = run_suite((), FALSE_CLAIMS, expect=1).splitlines()
    failed = {line.partition("[")[2].partition("]")[0] for line in lines if line.startswith("FAILED")}
    assert failed == {"ranks on each node", "GPUs", "memory", "labels", "account", "PETSC_DIR", "PE_ENV"}
