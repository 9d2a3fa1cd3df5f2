"""Signals reach the ranks once, and only the kit's own stop has a clock. test_as_bare.py has each kind of signal."""

import os
import signal
import time
from pathlib import Path

import pytest
from support import together
from support.machines import assert_nothing_left, install, lines_of, until

from mpirun_kit import CommandTimeout, exe, mpi, run

slow = pytest.mark.slow


def test_on_one_machine(mpi_install):
    together.assert_signals_arrive(mpi_install, mpi_install.launcher, ranks=("-n", 4))


def test_through_srun(kit, lab):
    together.assert_signals_arrive(kit, "slurm_srun", lab.salloc())


def test_across_nodes_under_hydra_which_sigusr2_would_kill(lab):
    together.assert_signals_arrive(install("mpich"), "hydra", lab.salloc())


@slow
@pytest.mark.parametrize("launcher", ["own", "slurm_srun"])
def test_a_coupled_model_checkpoints(mpi_install, lab, launcher):
    launcher = mpi_install.launcher if launcher == "own" else launcher
    together.assert_a_coupled_model_checkpoints(mpi_install, launcher, lab.salloc("-N3", "-n3"))


@slow
def test_a_coupled_model_checkpoints_under_pals(pals):
    together.assert_a_coupled_model_checkpoints(install("mpich"), "pals", env={"PALS_STAND_IN_PMI": 1})


def saving(seconds, name="model"):
    """Shell text that notes each SIGTERM, and saves its state so long after the first."""
    wait = f"for _ in $(seq {round(seconds * 10)}); do sleep 0.1; done"
    idle = f"echo >> up; until [ -e {name}.told ]; do sleep 0.1; done"
    return f"trap 'echo >> {name}.told' TERM; {idle}; {wait}; touch {name}.saved"


@pytest.mark.slow
@pytest.mark.parametrize("kind", [exe, mpi])
@pytest.mark.parametrize(("grace", "seconds", "is_saved"), [("1m", 0.5, True), (0.5, 200, False)])
def test_grace_is_the_time_from_sigterm_to_sigkill(hydra, kind, grace, seconds, is_saved):
    with pytest.raises(CommandTimeout):
        run(kind("bash")["-c", saving(seconds)], timeout=2, grace=grace)
    assert (lines_of("model.told"), os.path.exists("model.saved")) == ([""], is_saved)
    assert_nothing_left()


@slow
@pytest.mark.parametrize("launcher", ["own", "slurm_srun"])
def test_a_timeout_gives_ranks_on_other_nodes_their_grace(mpi_install, lab, launcher):
    words = "run", "--launcher", mpi_install.launcher if launcher == "own" else launcher, "--timeout", 5, "--grace", 12
    ranks = "--ppn", 1, "bash", "-c", saving(3, "a"), ":", "--ppn", 1, "bash", "-c", saving(200, "b")
    mpi_install.cli(*words, *ranks, via=lab.salloc(), expect=124)
    assert (lines_of("a.told"), lines_of("b.told")) == ([""], [""])
    assert [path.name for path in Path().glob("*.saved")] == ["a.saved"]
    assert_nothing_left()


@slow
def test_a_rank_that_has_saved_its_state_and_failed_does_not_end_the_others(kit, lab):
    quick = "trap 'exit 143' TERM; echo >> up; while :; do sleep 0.1; done"
    words = kit.tool("mpirun-kit"), "run", "bash", "-c", quick, ":", "bash", "-c", saving(4)
    with kit.start(*together.NOTING_PID, *words, via=lab.salloc()) as caller:
        until(lambda: len(lines_of("up")) == 2)
        os.kill(int(lines_of("caller")[0]), signal.SIGTERM)
        assert caller.wait(100) != 0
    assert (lines_of("model.told"), os.path.exists("model.saved")) == ([""], True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        "checkrun(exe('bash')[words], grace=0.1)",
        "checkrun(mpirun(mpi('bash')[words]) | exe('cat'), grace=0.1)",
        "runbg(mpi('bash')[words], grace=0.1).wait(100)",
        "runbg(mpi('bash')[words], grace=0.1); time.sleep(100)",
        "with Farm(slots=1): checkrun(mpi('bash')[words], grace=0.1)",
    ],
)
def test_the_sender_of_sigterm_decides_how_long_to_wait(body):
    mpich = install("mpich")
    prelude = "import sys, time; from mpirun_kit import *; from mpirun_kit.farm import Farm; words = '-c', sys.argv[1]"
    with mpich.start(mpich.python, "-c", f"{prelude}\n{body}\nopen('went on', 'w')", saving(2)) as script:
        until(lambda: lines_of("up"))
        time.sleep(0.2)
        script.terminate()
        assert script.wait(100) == (75 if "Farm" in body else -signal.SIGTERM)
    assert (lines_of("model.told"), os.path.exists("model.saved"), os.path.exists("went on")) == ([""], True, False)
    assert_nothing_left()


def test_sigterm_in_a_call_of_the_logger_ends_a_script_with_a_launch_in_the_background():
    script = """
        import logging, signal
        from mpirun_kit import mpi, runbg

        class Interrupted:
            def __str__(self):
                signal.raise_signal(signal.SIGTERM)

        logging.basicConfig(filename="log", level=logging.INFO)
        runbg(mpi("sleep")[100], logger=logging.getLogger())
        logging.info("%s", Interrupted())
    """
    install("mpich").script(script, expect=-signal.SIGTERM, timeout=30)
    assert_nothing_left()


def test_a_second_ctrl_c_ends_the_launch_at_once(mpi_install):
    rank = "trap 'echo >> told' INT; echo >> up; while :; do sleep 0.1; done"
    with mpi_install.start(mpi_install.tool("mpirun-kit"), "run", "--grace", "1h", "bash", "-c", rank) as caller:
        until(lambda: lines_of("up"))
        caller.send_signal(signal.SIGINT)
        until(lambda: lines_of("told"))
        assert caller.poll() is None
        caller.send_signal(signal.SIGINT)
        assert caller.wait(60) == 130
    assert lines_of("told") == [""]
    assert_nothing_left()
