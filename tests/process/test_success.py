"""A launch succeeds only if every rank was seen to. tests/schedulers has the table for every launcher."""

import os
import re
from pathlib import Path

import pytest
from support import failures
from support.machines import assert_nothing_left, install

HERE = os.uname().nodename


@pytest.fixture
def mpich():
    failures.build_fortran(mpich := install("mpich"))
    return mpich


def test_each_way_in_which_a_fortran_model_stops(mpi_install):
    for cell in failures.table(mpi_install, mpi_install.launcher, (), failures.FORTRAN_CAUSES, "talk"):
        failures.assert_named(cell, host=HERE)
    assert_nothing_left()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stop_of_every_rank_fails_though_nobody_waits(mpi_install, lab, ranks):
    failures.build_fortran(mpi_install)
    said = mpi_install.cli("run", "-n", ranks, "./atm", "stop_text", -1, "talk", via=lab.salloc(), expect=1).stderr
    assert "left early" in said.splitlines()[-1]


@pytest.mark.parametrize("launcher", ["own", "slurm_srun"])
def test_a_rank_may_work_on_long_after_the_others_have_finalized(mpi_install, lab, launcher):
    failures.build_fortran(mpi_install)
    words = "--launcher", mpi_install.launcher if launcher == "own" else launcher, "--ppn", 2, "-n", 4
    assert "worked on" in mpi_install.cli("run", *words, "./atm", "healthy", 3, "talk", via=lab.salloc()).stdout


def test_a_silent_connection_to_the_wrapper_does_not_hold_mpi_init_up():
    failures.build_fortran(openmpi := install("openmpi4"))
    knock = "uri=$(env | grep -m1 ^PMIX_SERVER_URI); : <> /dev/tcp/127.0.0.1/${uri##*:}; sleep 0.3"
    words = "bash", "-c", f"{knock}; exec ./atm stop_text -1 talk"
    assert "left early" in openmpi.cli("run", "--timeout", 30, "-n", 1, *words, expect=1).stderr


def test_no_accepted_status_excuses_a_stop_or_an_abort(mpich):
    script = """
        from mpirun_kit import *
        for how in ("stop", "abort0"):
            try:
                checkrun(mpi("./atm")[how, 1, "talk"] * 2, ret=[0, 1], timeout=100)
            except ExitStatusException as error:
                print("FAILED", error.failure.cause)
    """
    printed = mpich.script(script).stdout.splitlines()
    assert [line for line in printed if "FAILED" in line] == ["FAILED left early", "FAILED MPI_Abort"]


def test_a_farm_does_not_record_such_a_task_as_done(mpich):
    script = """
        from mpirun_kit import mpi
        from mpirun_kit.farm import Farm, status
        with Farm(state="state", slots=2) as farm:
            for how in ("stop_text", "abort0"):
                print("FAILED", farm.add(mpi("./atm")[how, 1, "talk"] * 2).exception().failure[1::2])
        print("DONE", status("state")["done"])
    """
    printed = [line for line in mpich.script(script).stdout.splitlines() if line.startswith(("FAILED", "DONE"))]
    assert printed == ["FAILED (1, 'left early')", "FAILED (1, 'MPI_Abort')", "DONE 0"]


def with_launcher(text):
    Path("launcher").write_text(f"#!/bin/sh\n{text}\n")
    Path("launcher").chmod(0o755)
    Path("site.yaml").write_text(f"launchers:\n  hydra:\n    path: {Path('launcher').absolute()}\n")
    return "run", "--site", "site.yaml", "--launcher", "hydra"


def test_a_launcher_that_starts_no_rank_has_not_succeeded(kit):
    assert "2 ranks did not report an end" in kit.cli(*with_launcher("exit 0"), "-n", 2, "true", expect=1).stderr


def test_reports_do_not_need_standard_error(mpich):
    words = with_launcher(f'{mpich.tool("mpiexec")} "$@" 2> /dev/null; exit 0')
    assert mpich.cli(*words, "-n", 2, "true").stderr == ""
    assert "(rank 1, on" in mpich.cli(*words, "-n", 2, "./atm", "stop", 1, "talk", expect=1).stderr


def test_reports_do_not_need_a_folder(mpich):
    mpich.cli("run", "-n", 2, "true", env={"MPIRUN_KIT_SCRATCH": "/proc/absent"})
    mpich.cli("run", "-n", 1, "sh", "-c", "sleep 0.3; rm -r .mpirun_kit.*", ":", "true")


def test_a_plans_shell_text_fails_too(mpich):
    script = "from mpirun_kit import *; print(plan(mpi('./atm')['abort0', 0, 'talk']).to_shell())"
    done = mpich.run("sh", "-c", mpich.script(script).stdout, expect=None)
    assert (done.returncode != 0, "rank 0 of 1" in done.stdout) == (True, True)


def test_the_wrapper_can_be_left_out_for_a_debugger(mpich):
    words = "run", "-n", 1, "sh", "-c", "ps -o comm= -p $PPID"
    assert mpich.cli(*words).stdout == "perl\n"
    assert mpich.cli(*words, env={"MPIRUN_KIT_WRAPPER": "off"}).stdout.startswith("hydra")


def test_the_plan_the_log_and_the_error_show_what_runs(mpich):
    words = "--env", "TOKEN=made-up", "-n", 1, "sh", "-c", "ulimit -s; kill -SEGV $$"
    said = mpich.run(
        "sh", "-c", 'ulimit -Ss 8192; exec "$@"', "sh", mpich.tool("mpirun-kit"), "run", "-v", *words, expect=139
    )
    lines = said.stderr.splitlines()
    [folder] = Path().absolute().glob(".mpirun_kit.*")
    assert all(line.startswith("mpirun-kit: ") for line in lines) and "made-up" not in said.stderr
    assert lines[0] == lines[-3] and "rank_wrapper.pl" in lines[0] and lines[-2].endswith(str(folder))
    assert "SIGSEGV. Its stack limit was only 8M" in lines[-1]
    assert "rank_wrapper.pl" in mpich.cli("plan", *words).stdout


def test_a_stop_with_a_message_on_every_rank_before_init_fails(mpi_install):
    failures.build_fortran(mpi_install)
    said = mpi_install.cli("run", "-n", 2, "./atm", "no_namelist", 0, "talk", expect=1).stderr
    assert re.search(r"\./atm \(rank [01], on .*\) left early: it exited before MPI_Init", said)
    mpi_install.cli("run", "-n", 2, "sh", "-c", "echo STOP for lunch >&2")


def test_a_model_that_its_reader_cuts_short_has_not_succeeded(mpich):
    script = """
        from mpirun_kit import *
        model = mpi("sh")["-c", "while echo step; do sleep 0.1; done; ./atm stop 0 talk"]
        print(run(mpirun(model * 2) | exe("head")["-1"], timeout=60) != 0)
    """
    assert mpich.script(script).stdout == "step\nTrue\n"


def test_a_second_mpi_program_in_one_rank_fails_and_does_not_hang(mpich):
    twice = "./atm healthy 9 talk && ./atm healthy 9 talk"
    assert mpich.cli("run", "--timeout", 60, "-n", 2, "sh", "-c", twice, expect=None).returncode not in (0, 124)
