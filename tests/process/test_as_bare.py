"""A healthy program cannot tell the kit from the bare launcher. tests/hardware has srun with cgroups."""

import signal
from pathlib import Path

import pytest
from support import as_bare
from support.machines import assert_nothing_left, install

slow = pytest.mark.slow
LAUNCHERS = pytest.mark.parametrize(
    ("library", "launcher"),
    [
        ("mpich", "hydra"),
        pytest.param("mpich", "slurm_srun", marks=slow),
        pytest.param("openmpi4", "openmpi", marks=slow),
        pytest.param("openmpi5", "openmpi", marks=slow),
    ],
)
# By which each bare launcher's ranks get a signal, and go on.
PASSED_ON = {
    "hydra": (signal.SIGUSR1, signal.SIGTERM),
    "slurm_srun": (signal.SIGUSR1, signal.SIGUSR2),
    "openmpi": (signal.SIGUSR1, signal.SIGUSR2),
}
EVERY_KIND = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGURG, signal.SIGRTMIN + 3, signal.SIGTERM)


def run_table(request, library, launcher, *card, env=None, **table):
    as_bare.build(mpi := install(library))
    Path("table.sh").write_text(as_bare.script(mpi, launcher, **table))
    in_a_job = card or launcher == "slurm_srun"
    via = request.getfixturevalue("lab").salloc(*card or ("-N2", "-n2")) if in_a_job else ()
    mpi.run("bash", "table.sh", via=via, env={"LANG": "xx_XX.UTF-8", **(env or {})}, timeout=230)
    assert_nothing_left()


@pytest.mark.slow
@LAUNCHERS
def test_status_output_and_variables(request, library, launcher):
    rows = [row for row in as_bare.ENDINGS if launcher != "hydra" or row not in ("_exit", "exec")]
    rows = [row for row in rows if (library, row) != ("openmpi5", "input")]  # whose bare mpiexec may never close it
    rows += [] if launcher == "slurm_srun" else ["appnum", "spawn"]
    run_table(request, library, launcher, rows=rows)
    as_bare.assert_same(".", rows)


def test_ranks_that_leave_mpich_without_its_exit_handler_do_not_end_each_other(request):
    """The bare mpiexec may kill the rank that is slower to leave."""
    run_table(request, "mpich", "hydra", rows=["_exit", "exec"])
    assert [as_bare.seen(".", "kit", row)["status"] for row in ("_exit", "exec")] == [["0"], ["0"]]
    assert as_bare.seen(".", "kit", "exec")["out"] == ["post step"] * 2


@slow
@pytest.mark.parametrize("library", ["mpich", "openmpi4", "openmpi5"])
def test_a_program_spawns_in_a_job(lab, library):
    as_bare.build(mpi := install(library))
    words = "run", "--launcher", mpi.launcher, "-n", 1, "./as_bare", "spawn", "seen"
    mpi.cli(*words, via=lab.salloc("-N2", "-n4"))
    assert "size 1" in Path("seen.0").read_text()


@pytest.mark.slow
@LAUNCHERS
def test_each_signal_comes_once(request, library, launcher):
    signals = [("bare", "process", PASSED_ON[launcher]), ("kit", "process", EVERY_KIND)]
    signals += [(who, "group", PASSED_ON[launcher]) for who in ("bare", "kit")]
    if launcher == "slurm_srun":
        signals += [(who, "step", EVERY_KIND) for who in ("bare", "kit")]
    run_table(request, library, launcher, signals=signals)
    for row in signals:
        as_bare.assert_each_came_once(".", *row)
