"""A Fortran forecast in the Slurm lab outlives a node that crashes or freezes."""

import json
import time
from pathlib import Path

import pytest
from support import machines
from support.bad_nodes import STEPS, freeze, products, submit_forecast, undisturbed
from support.machines import lines_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]
LAUNCHERS = [("srun", "mpich"), ("hydra", "mpich"), ("openmpi", "openmpi5")]
WATCH = "--watch 6s --on-hang kill --grace 1s"


@pytest.fixture
def patient_lab():
    """As by default, its Slurm takes 300 s to notice a dead node."""
    with machines.Lab(LAB_NODE_TIMEOUT="300") as lab:
        lab.up()
        yield lab


def assert_survived(lab, job, cause):
    status, log = lab.outcome(job, 200)
    assert status == 0, log
    assert products() == undisturbed()
    assert lines_of("prepared") == [f"2,{cause},n2"], log
    assert "Relaunching ./model with n3 in place of n2, since n2 " in log
    steps = [line for line in lines_of("steps") if line.startswith("step ")]
    assert (steps.count("step 1"), steps[-1]) == (1, f"step {STEPS}")
    first, second = map(json.loads, lines_of("launches.jsonl"))
    assert (first["hosts"], first["failure"]["host"], first["failure"]["cause"]) == (["n1", "n2"], "n2", cause)
    assert (second["hosts"], second["attempt"], second["status"], second["failure"]) == (["n1", "n3"], 2, 0, None)
    assert list(second["avoided"]) == ["n2"]
    assert not list(Path().glob("slurm_job_*"))


@pytest.mark.parametrize(("launcher", "mpi"), LAUNCHERS)
def test_a_node_crashes(patient_lab, launcher, mpi):
    job = submit_forecast(lab := patient_lab, machines.install(mpi), launcher)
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
def test_a_whole_node_freezes(patient_lab, launcher, mpi):
    job = submit_forecast(lab := patient_lab, machines.install(mpi), launcher)
    freeze(lab, "n2", with_daemons=True)
    assert_survived(lab, job, "lost node")


@pytest.mark.parametrize("launcher", ["srun", "hydra"])
def test_a_launch_on_one_node_survives_it(patient_lab, launcher):
    mpich = machines.install("mpich")
    model = "sh", "-c", "hostname >> hosts; sleep 3; [ -e prepared ] || { touch up; sleep 200; }"
    words = "run", f"--launcher={launcher}", "--relaunch=1", "--prepare=touch prepared", *model
    with mpich.start(
        mpich.tool("mpirun-kit"), *words, via=patient_lab.salloc("-N2", "--exclusive", "--no-kill")
    ) as job:
        machines.until(Path("up").exists)
        patient_lab.kill("n1")
        assert job.wait(100) == 0
    assert lines_of("hosts") == ["n1", "n2"]


def test_a_watch_names_a_whole_node_that_freezes(patient_lab, kit):
    Path("model").write_text("for _ in 1 2 3; do echo .; sleep 1; done; touch up.$SLURM_PROCID; while :; do :; done")
    job = patient_lab.sbatch(kit, f"{kit.tool('mpirun-kit')} run {WATCH} -n 2 --ppn 1 sh model")
    machines.until(Path("up.1").exists)
    freeze(patient_lab, "n2", with_daemons=True)
    status, log = patient_lab.outcome(job)
    assert (status, "the node n2 is silent while the others answer" in log) == (124, True), log


def test_a_suspended_job_is_waited_out(lab, kit):
    Path("model").write_text("touch up.$SLURM_PROCID; until [ -e go ]; do echo .; sleep 0.5; done")
    policy = f"{WATCH} --relaunch 1 --prepare 'touch prepared'"
    job = lab.sbatch(kit, f"{kit.tool('mpirun-kit')} run {policy} -n 2 --ppn 1 sh model")
    machines.until(Path("up.1").exists)
    time.sleep(2)
    kit.run("scontrol", "suspend", job, via=lab.login)
    time.sleep(20)
    kit.run("scontrol", "resume", job, via=lab.login)
    time.sleep(3)
    Path("go").touch()
    status, log = lab.outcome(job)
    assert (status, Path("prepared").exists()) == (0, False), log
