"""A launch that hangs says where its ranks are, and any launch can say what it used."""

import contextlib
import os
import re
import shutil
import sys
import time
from pathlib import Path

import pytest
from support import hangs
from support.machines import assert_nothing_left, lines_of, missing, needs, started, until

from mpirun_kit import CommandTimeout, InvalidRunArgument, checkrun, exe, mpi
from mpirun_kit.farm import Farm, status
from mpirun_kit.watch import stack_tools
from mpirun_kit.watch.stack_groups import StackReport
from mpirun_kit.watch.stack_tools import Frame

STARTED = 12  # seconds by which a launch has reached its hang, even on a busy machine


@pytest.mark.parametrize("how", ["message", "read"])
@pytest.mark.parametrize("own_launcher", [False, True], ids=["srun", "mpiexec"])
def test_a_fortran_hang_on_three_nodes(mpi_install, lab, own_launcher, how):
    launcher = mpi_install.launcher if own_launcher else "slurm_srun"
    hangs.assert_the_odd_rank_is_named(mpi_install, launcher, lab.salloc(), how)
    assert_nothing_left()


def only_these_on_path(*tools):
    Path("bin").mkdir()
    for tool in ("perl", "sh", "sleep", "rm", *tools):
        os.symlink(shutil.which(tool), f"bin/{tool}")
    return {"PATH": os.path.abspath("bin")}


@pytest.mark.slow
def test_gdb_will_do(any_mpi):
    needs("gdb")
    hangs.build(any_mpi)
    words = "run", "--timeout", STARTED, "-n", 2, "./atm", "message", 1
    said = any_mpi.cli(*words, env=only_these_on_path("gdb"), expect=124).stderr
    assert f"is in MPI_Recv, from exchange (hanging.f90:{hangs.line_of('exchange')})" in said


@pytest.mark.slow
def test_without_a_tool_each_rank_has_its_state_and_one_that_has_left_is_listed(any_mpi):
    words = "run", "--timeout", STARTED, "sleep", 300, ":", "sleep", 0
    said = any_mpi.cli(*words, env=only_these_on_path(), expect=124).stderr
    assert "there are no stacks, since neither eu-stack, from elfutils, nor gdb is installed" in said
    assert re.search(r"rank 0 \(sleep, on \S+\): pid \d+: sleeping.*: sleep 300", said)
    assert re.search(r"rank 1 \(sleep, on \S+\) has already left", said)


@pytest.mark.slow
def test_a_tool_that_hangs_delays_the_stop_only_by_the_bound(any_mpi):
    env = only_these_on_path()
    Path("bin/eu-stack").write_text("#!/bin/sh\nexec sleep 300\n")
    Path("bin/eu-stack").chmod(0o755)
    assert (
        "eu-stack did not finish in time"
        in any_mpi.cli("run", "--timeout", 6, "sleep", 300, env=env, expect=124).stderr
    )
    assert_nothing_left()


@pytest.mark.slow
def test_under_the_stand_in_for_pals(kit, pals):
    needs("eu-stack")
    said = kit.cli("run", "--timeout", STARTED, "-n", 3, "--ppn", 1, "/bin/sleep", 300, expect=124).stderr
    assert re.search(r"3 ranks \(0-2; /bin/sleep, on nid1, nid2, nid3\) are in \w*sleep", said), said


@pytest.mark.slow
def test_a_python_rank_has_pythons_frames(any_mpi):
    needs("eu-stack")
    if not any_mpi.tool("py-spy"):
        missing("py-spy is not installed")
    Path("model.py").write_text(
        "from mpi4py import MPI\ndef exchange():\n    MPI.COMM_WORLD.Recv(bytearray(1))\nexchange()\n"
    )
    said = any_mpi.cli("run", "--timeout", STARTED, "-n", 2, any_mpi.python, "model.py", expect=124).stderr
    assert "are in MPI_Recv, from exchange (model.py:3)" in said


@contextlib.contextmanager
def running_until_go(install, options, script="", env=None):
    """Gives a function that reads the launch's standard error so far."""
    words = "run", *options, "sh", "-c", f"{script}\nuntil [ -e go ]; do sleep 1; done"
    with open("said", "w") as log, install.start(install.tool("mpirun-kit"), *words, stderr=log, env=env or {}) as job:
        yield Path("said").read_text
        Path("go").touch()
        assert job.wait(60) == 0


def test_warning_gives_the_report_once_and_the_job_goes_on(any_mpi):
    script = "until [ -e wake ]; do sleep 1; done; for _ in $(seq 15); do echo awake; sleep 0.2; done"
    with running_until_go(any_mpi, ["--watch", 0.5], script) as said:
        until(lambda: "Its ranks:" in said())
        Path("wake").touch()
        until(lambda: said().count(" is hung: ") >= 2)
    assert said().count("Its ranks:") == 1


def test_a_busy_job_with_no_progress_is_said_once(any_mpi):
    script = "for round in 1 2; do timeout 2 sh -c 'while :; do :; done'; echo; sleep 0.1; echo; done"
    assert any_mpi.cli("run", "--watch", 0.8, "sh", "-c", script).stderr.count(" is busy: no progress") == 1


@pytest.mark.slow
def test_stacks_are_taken_shortly_before_the_jobs_end(any_mpi):
    with running_until_go(any_mpi, [], env={"MPIRUN_KIT_END_TIME": time.time() + 2 * STARTED}) as said:
        until(lambda: "Its ranks:" in said())
    assert re.search(r"is still running, and its job ends in .*Its ranks:\n +(there|rank 0)", said())


@pytest.mark.slow
def test_an_mpi_tasks_stacks_are_in_the_state_folder_and_the_report(any_mpi):
    hangs.build(any_mpi)
    with Farm(state="state", slots=2) as farm:
        error = farm.add(mpi("./atm")["message", 1] * 2, timeout=STARTED).exception()
    assert isinstance(error, CommandTimeout)
    assert [group.frames[0].function for group in error.stacks] == ["MPI_Allreduce", "MPI_Recv"]
    assert len(list(Path("state").glob("stacks-*.txt"))) == 1
    assert "is in MPI_Recv, from exchange" in status("state")["failures"][0]["tail"]
    any_mpi.cli("report", "state", "-o", "report.html")
    assert "is in MPI_Recv, from exchange" in Path("report.html").read_text()


LIBC, NETCDF = "/lib/libc.so.6", "/opt/libnetcdff.so.7"


@pytest.mark.parametrize(
    ("raw", "folded"),
    [
        (
            [("write", "", LIBC), ("H5FD_write", "", "/opt/libhdf5.so"), ("__netcdf_MOD_nf90_put_var", "", NETCDF),
             ("__io_MOD_write_history", "/src/io.f90:88", "/atm"), ("MAIN__", "", "/atm")],
            [("nf90_put_var", ""), ("write_history", "io.f90:88"), ("the main program", "")],
        ),
        (
            [("", "", "/opt/libmpi_intel.so"), ("PMPI_Comm_split", "", "/opt/libmpi_intel.so"),
             ("dyn_mp_halo_", "", "/atm")],
            [("MPI_Comm_split", ""), ("halo", "")],
        ),
        (
            [("pmpi_barrier__", "", ""), ("void ocean::Grid<std::vector<int> >::step(int) const", "grid.cc:7", "/ocn")],
            [("MPI_Barrier", ""), ("ocean::Grid::step", "grid.cc:7")],
        ),
        ([("solve_", "solve.f:12", "/atm"), ("_start", "", "/atm")], [("solve", "solve.f:12")]),
        ([("mpi_setup_", "own.f90:3", "/atm")], [("mpi_setup", "own.f90:3")]),
    ],
)  # fmt: skip
def test_names_are_readable_and_inner_frames_are_folded(raw, folded):
    assert [frame[:2] for frame in stack_tools.fold([Frame(*each) for each in raw])] == folded


def test_a_refusal_of_ptrace_is_named():
    needs("eu-stack", "strace")
    with started(["strace", "-o", os.devnull, "sh", "-c", "echo $$ > pid; exec sleep 300"]):  # one tracer is the most
        pid = int(until(lambda: lines_of("pid"))[0])
        with pytest.raises(stack_tools.NoStack, match="ptrace is refused"):
            stack_tools.native_stack(pid, time.monotonic() + 60)


def test_the_message_stays_under_a_screen_and_keeps_the_odd_ones():
    report = StackReport([(f"n{node}", range(100 * node, 100 * node + 100)) for node in range(100)], lambda _: "./atm")
    for node in range(99):
        ranks = list(range(100 * node, 100 * node + 100))
        groups = [
            (ranks[1:], [("MPI_Wait", ""), ("halo", "halo.f90:3")]),
            (ranks[:1], [("solve", f"solve.f90:{node}")]),
        ]
        report.add(node, {"groups": groups, "states": [], "why": ""})
    lines = report.summary()
    assert len(lines) < 24 and max(map(len, lines)) < 160
    assert lines[0].startswith("9,801 ranks (1-99, 101-199,") and lines[0].endswith("from halo (halo.f90:3)")
    assert lines[-2:] == ["rank 9800 (./atm, on n98) is in solve (solve.f90:98)", "no answer came from n99"]


TAKES = "import os, sys, time; block = b'x' * (int(sys.argv[1]) << 20); del block; time.sleep(float(sys.argv[2]))"


def peaks(said):
    found = re.findall(r"Peak memory: ([\d.]+)M in the largest rank \((\d+), .* and ([\d.]+)M on the fullest", said)
    return [
        (pytest.approx(float(rank), rel=0.1), int(number), pytest.approx(float(node), rel=0.1))
        for rank, number, node in found
    ]


def test_usage_has_each_programs_peak_however_brief(any_mpi):
    os.symlink(sys._base_executable, "atm")
    os.symlink(sys._base_executable, "ocn")
    words = "-n", 2, "./atm", "-c", TAKES, 200, 0, ":", "./ocn", "-c", TAKES, 300, 0
    said = any_mpi.cli("run", "--usage", *words).stderr
    [atm, ocn] = peaks(said)
    assert (atm[0], atm[2], ocn) == (208, 416, (308, 2, 308)), said
    assert re.search(r"\./atm: 2 ranks for .*, using \d+% of 2 CPUs", said)
    assert "Ask for a time of 1m. Ranks that wait in MPI spin" in said


@pytest.mark.slow
def test_usage_where_ranks_have_no_wrapper(kit, pals):
    said = kit.cli("run", "--usage", "-n", 2, "--ppn", 1, sys.executable, "-c", TAKES, 200, 12).stderr
    [(rank, _, node)] = peaks(said)
    assert (rank, node) == (208, 208), said


def test_usage_is_for_a_launch():
    with pytest.raises(InvalidRunArgument, match="is for a launch"):
        checkrun(exe("true"), usage=True)
