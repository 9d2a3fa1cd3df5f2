"""A program's own MPI decides how it is launched."""

import os
from pathlib import Path

import pytest
from support import failures
from support.machines import install

WORLD = ["rank 0 of 2", "rank 1 of 2"]


def test_a_fortran_program_is_one_world_under_srun(mpi_install, lab):
    """It names only the library for Fortran, and the cluster has no default. Its MPI is not that of mpi4py."""
    failures.build_fortran(mpi_install)
    other = install("openmpi4" if mpi_install.name == "mpich" else "mpich")
    Path("run.sh").write_text('#!/bin/sh\nexec ./atm "$@"\n')
    Path("run.sh").chmod(0o755)
    words = "healthy", 9, "talk"
    for launch in (("-n", 1, "./atm", *words, ":", "./ocn"), ("-n", 2, "nice", "./atm"), ("-n", 2, "./run.sh")):
        assert sorted(other.cli("run", *launch, *words, via=lab.salloc()).stdout.splitlines()) == WORLD


@pytest.mark.parametrize(
    ("built_with", "launcher", "said"), [("mpich", "openmpi4", "MPICH"), ("openmpi4", "mpich", "Open MPI")]
)
def test_a_launcher_that_would_make_separate_worlds_is_refused(built_with, launcher, said):
    failures.build_fortran(install(built_with))
    words = "-n", 2, "./atm", "healthy", 9, "talk"
    assert f"./atm is built with {said}" in install(launcher).cli("run", *words, expect=2).stderr
    assert f"Problem: ./atm is built with {said}" in install(launcher).cli("check", *words, expect=1).stdout


def test_so_is_a_wrong_mpi_type_that_the_user_gives_srun(lab):
    failures.build_fortran(mpich := install("mpich"))
    said = mpich.cli("run", "--add=--mpi=none", "-n", 2, "./atm", via=lab.salloc(), expect=2).stderr
    assert "It has --mpi=none" in said


def test_a_serial_tool_that_only_loads_another_mpi_still_runs():
    other = install("openmpi4")
    source = '#include <stdio.h>\nint main(void) { return puts("ran") < 0; }'
    other.run(other.tool("mpicc"), "-Wl,--no-as-needed", "-xc", "-", "-o", "tool", input=source)
    assert install("mpich").cli("run", "-n", 2, "./tool").stdout == "ran\nran\n"


def test_check_names_a_library_that_cannot_be_loaded(any_mpi):
    failures.build(any_mpi)
    assert "./unloadable cannot load libgone.so" in any_mpi.cli("check", "-n", 1, "./unloadable", expect=1).stdout


def behind_a_script(text):
    Path("run.sh").write_text(f"#!/bin/bash\n# once ./old/atm\n{text}\n")
    Path("run.sh").chmod(0o755)
    return "./run.sh"


def test_the_wrong_mpi_is_refused_behind_a_script_or_a_tool():
    failures.build_fortran(install("openmpi4"))
    for words in ([behind_a_script('EXEC=$(dirname "$0"); exec $EXEC/atm "$@"')], ["nice", "./atm"]):
        assert "atm is built with Open MPI" in install("mpich").cli("run", "-n", 2, *words, expect=2).stderr


def test_a_script_that_only_mentions_such_a_program_still_runs():
    failures.build_fortran(install("openmpi4"))
    assert install("mpich").cli("run", "-n", 2, behind_a_script("ls ./atm")).stdout == "./atm\n" * 2


def test_srun_gets_the_right_type_for_a_program_that_a_variable_names(lab):
    failures.build_fortran(install("openmpi5"))
    words = "run", "-n", 2, behind_a_script("exec $EXECdir/atm healthy 9 talk")
    done = install("mpich").cli(*words, via=lab.salloc(), env={"EXECdir": os.getcwd()})
    assert sorted(done.stdout.splitlines()) == WORLD


def test_and_in_a_line_of_a_farm(lab):
    failures.build_fortran(mpich := install("mpich"))
    Path("cmds").write_text(f"{mpich.tool('mpirun-kit')} run --launcher slurm_srun -n 2 ./atm healthy 9 talk\n")
    assert sorted(mpich.cli("farm", "cmds", "-j", 1, via=lab.salloc("-N1", "--exclusive")).stdout.splitlines()) == WORLD


def test_separate_worlds_that_could_not_be_foreseen_fail_the_launch():
    failures.build_fortran(install("openmpi5"))
    words = "run", "-n", 2, behind_a_script("$(echo mta/. | rev) healthy 9 talk")
    assert "Each rank ran as an MPI world of its own" in install("mpich").cli(*words, expect=1).stderr


def test_a_launch_with_a_cleared_environment_stays_in_its_job(kit, lab):
    script = """
        import os
        from mpirun_kit import mpi, mpirun, runstr
        seen = runstr(mpirun(mpi("sh")["-c", "echo $SLURM_JOB_ID ${PDY-none}"]).clearenv(), timeout=60)
        print(seen.split() == [os.environ["SLURM_JOB_ID"], "none"])
    """
    assert kit.script(script, via=lab.salloc(), env={"PDY": 20261225}).stdout == "True\n"
