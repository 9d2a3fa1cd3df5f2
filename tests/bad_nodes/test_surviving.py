"""A Fortran forecast in the Slurm lab outlives a node that crashes or freezes."""

import json
from pathlib import Path

import pytest
from support import machines
from support.bad_nodes import STEPS, freeze, products, submit_forecast, undisturbed
from support.machines import lines_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]
LAUNCHERS = [("srun", "mpich"), ("hydra", "mpich"), ("openmpi", "openmpi5")]
WATCH = "--watch 6s --on-hang kill --grace 1s"


def assert_survived(lab, job, cause):
    status, log = lab.outcome(job, 200)
    assert status == 0, log
    assert products() == undisturbed()
    assert lines_of("prepared") == [f"2,{cause},n2"], log
    assert "Attempt 2 of 3 starts with n3 in place of n2, since n2 " in log
    steps = [line for line in lines_of("steps") if line.startswith("step ")]
    assert (steps.count("step 1"), steps[-1]) == (1, f"step {STEPS}")
    first, second = map(json.loads, lines_of("launches.jsonl"))
    assert (first["hosts"], first["failure"]["host"], first["failure"]["cause"]) == (["n1", "n2"], "n2", cause)
    assert (second["hosts"], second["attempt"], second["status"], second["failure"]) == (["n1", "n3"], 2, 0, None)
    assert list(second["avoided"]) == ["n2"]
    assert not list(Path().glob("slurm_job_*"))


@pytest.mark.parametrize(("launcher", "mpi"), LAUNCHERS)
def test_a_node_crashes(lab, launcher, mpi):
    job = submit_forecast(lab, machines.install(mpi), launcher)
    lab.kill("n2")
    assert_survived(lab, job, "lost node")


@pytest.mark.parametrize(("launcher", "mpi"), LAUNCHERS)
def test_the_jobs_processes_on_a_node_freeze(lab, launcher, mpi):
    job = submit_forecast(lab, machines.install(mpi), launcher, WATCH)
    frozen = freeze(lab, "n2", with_daemons=False)
    models = [process for process in frozen if process.name() == "model"]
    assert_survived(lab, job, "frozen node")
    assert [process.is_running() and process.status() != "zombie" for process in models] == [False]


@pytest.mark.parametrize(("launcher", "mpi"), LAUNCHERS)
def test_a_whole_node_freezes_and_slurm_does_not_notice(launcher, mpi):
    with machines.Lab(LAB_NODE_TIMEOUT="300") as lab:
        lab.up()
        job = submit_forecast(lab, machines.install(mpi), launcher, WATCH)
        freeze(lab, "n2", with_daemons=True)
        assert_survived(lab, job, "frozen node")
