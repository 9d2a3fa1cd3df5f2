"""A scheduler's warning reaches a farm's tasks once, and costs none of them."""

import os
import signal
from pathlib import Path

import pytest
from support import farms, together
from support.farms import FARM
from support.machines import assert_nothing_left, lines_of, until


@pytest.mark.slow
@pytest.mark.parametrize("sender", ["process", "group"])
def test_a_warning_to_the_farm(kit, sender):
    Path("cmds").write_text(farms.LISTENING_LINE + "echo >> began; exec sleep 3\n")
    with kit.start(kit.tool("mpirun-kit"), *FARM, "-j", 2, start_new_session=True) as farm:
        until(lambda: len(lines_of("began")) == 2)
        (os.kill if sender == "process" else os.killpg)(farm.pid, signal.SIGUSR1)
        until(lambda: lines_of("heard"))
        Path("go").touch()
        assert farm.wait(60) == 0
    assert (len(lines_of("began")), lines_of("heard")) == (2, ["USR1"])


@pytest.mark.parametrize("launcher", ["slurm_srun", "hydra"])
def test_slurms_warning_to_the_steps(kit, lab, launcher):
    job = farms.warned_farm(kit, launcher)
    assert lab.outcome(lab.sbatch(kit, job, "-N2", "-n2"))[1].splitlines()[-1] == farms.EACH_HEARD_ONCE


TASKS = """
import os, signal, sys, time
from mpirun_kit import exe, mpi
from mpirun_kit.farm import Farm

def function(listens):
    if listens:
        signal.signal(signal.SIGUSR1, lambda *_: print("USR1", file=open("heard", "a")))
    print(file=open("began", "a"))
    while not os.path.exists("go"):
        time.sleep(0.1)

with Farm(slots=4) as farm:
    farm.map(function, [True, False])
    farm.add(exe("bash")["-c", sys.argv[1]])
    farm.add(mpi("bash")["-c", sys.argv[1]])
"""


def test_every_kind_of_task_hears_a_warning(any_mpi):
    with any_mpi.start(any_mpi.python, "-c", TASKS, farms.LISTENING_LINE) as script:
        until(lambda: len(lines_of("began")) == 4)
        script.send_signal(signal.SIGUSR1)
        until(lambda: len(lines_of("heard")) >= 3)
        Path("go").touch()
        assert script.wait(60) == 0
    assert (len(lines_of("began")), lines_of("heard")) == (4, ["USR1"] * 3)


@pytest.mark.parametrize("sender", ["process", "every process"])
def test_the_sender_of_sigterm_decides_how_long_a_line_may_save(kit, lab, sender):
    saves = (
        "trap 'echo >> told' TERM; echo >> began; until [ -e told ]; do sleep 0.1; done; sleep 4; sleep 4; touch saved"
    )
    Path("cmds").write_text(f"{saves}\ntrap '' TERM; echo >> began; sleep 300\n")
    command = f"sh -c '{together.NOTING_PID[2]}' sh {kit.tool('mpirun-kit')} {' '.join(FARM)} -j 2"
    job = lab.sbatch(kit, command, "-N1", "-n2")
    until(lambda: len(lines_of("began")) == 2)
    if sender == "process":
        os.kill(int(lines_of("caller")[0]), signal.SIGTERM)
    else:
        kit.run("scancel", "--signal=TERM", "--full", job, via=lab.login)
    assert (lab.outcome(job)[0], lines_of("told"), os.path.exists("saved")) == (75, [""], True)
    assert_nothing_left()
