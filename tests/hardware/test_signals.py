"""With cgroups, Slurm signals only the process that it started."""

import signal

import pytest
from support import as_bare, farms
from support.hardware import on
from support.machines import install


@pytest.mark.essential
@on("apart")
def test_a_rank_cannot_tell_the_kit_from_srun(machine):
    as_bare.build(mpich := install("mpich"), machine.work)
    (folder := machine.work / "as_bare.d").mkdir()
    rows = "variables", "status"
    numbers = signal.SIGUSR1, signal.SIGURG, signal.SIGRTMIN + 3, signal.SIGTERM
    signals = [("bare", "step", numbers), ("kit", "step", numbers), ("kit", "process", numbers[::3])]
    text = as_bare.script(mpich, "slurm_srun", rows, signals)
    output = machine.job("-N1 -n2 --mem=1000", f"(cd {folder}; cp ../as_bare .\n{text})")
    assert (folder / "kit.process.status").exists(), output
    as_bare.assert_same(folder, rows)
    for row in signals:
        as_bare.assert_each_came_once(folder, *row)


@pytest.mark.essential
@on("apart")
def test_a_farms_lines_hear_a_warning_once(machine):
    assert farms.EACH_HEARD_ONCE in machine.job("-N2 -n2 --mem=1000", farms.warned_farm(install("mpich"), "slurm_srun"))
