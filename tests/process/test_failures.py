"""A failed launch names its culprit. tests/schedulers has the rest of the table."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
from support import failures
from support.machines import assert_nothing_left, install

from mpirun_kit import CommandTimeout, ExitStatusException, checkrun, exe, mpi, mpirun, plan, run, runstr
from mpirun_kit.cluster.plugin_api.launcher import Request
from mpirun_kit.launch.failure.diagnosis import Diagnosis, Transcript
from mpirun_kit.launch.failure.first_failure import sentence
from mpirun_kit.launch.stages import Embedding
from mpirun_kit.launch.supervisor import Supervisor

HERE = os.uname().nodename


@pytest.mark.parametrize(
    ("library", "launcher", "ways"),
    [
        ("mpich", "slurm_srun", ("exit", "segfault", "abort", "library")),
        ("mpich", "hydra", ("_exit", "exit139", "segfault", "abort", "mistake", "library")),
        ("openmpi4", "openmpi", ("abort",)),
        ("openmpi5", "openmpi", ("segfault",)),
    ],
)
def test_the_table_across_nodes(lab, library, launcher, ways):
    for cell in failures.table(install(library), launcher, lab.salloc(), ways):
        failures.assert_named(cell)
    assert_nothing_left()


def one_fails(status=7):
    """Neither rank uses MPI, so Hydra alone would wait for the first."""
    return mpirun(mpi("sleep")[200] + mpi("sh")["-c", f"echo my last words; echo my complaint >&2; exit {status}"])


def test_the_error_has_the_end_of_this_runs_output_and_survives_pickling(hydra):
    Path("log").write_text("an earlier run\n")
    with pytest.raises(ExitStatusException) as raised:
        checkrun(one_fails().out("log", append=True).err("errors"), timeout=100)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.status, error.failure) == (7, ("sh", 1, HERE, "exit status"))
    assert "The end of its output:\n  my last words\n" in str(error)
    assert "The end of its standard error:\n  my complaint\n" in str(error)
    assert "an earlier run" not in str(error)
    assert "my complaint" in Path("errors").read_text()


def test_run_says_who_failed_and_the_rest_of_a_pipeline_finishes(hydra, capfd):
    assert run(one_fails() | exe("sh")["-c", "cat > log; touch finished"], timeout=100) == 7
    assert f"mpirun-kit: sh (rank 1, on {HERE}) exited with status 7.\n" in capfd.readouterr().err
    assert Path("finished").exists()


@pytest.mark.parametrize("ending", ["exit 0", "kill -PIPE $$"])
def test_a_failed_rank_counts_though_its_launcher_ends_as_if_none_had_failed(hydra, monkeypatch, ending):
    """Hydra sometimes ends in these ways when it is stopped. Upstream in a pipeline, neither is a failure of itself."""
    mpiexec = Path("mpiexec").absolute()
    mpiexec.write_text(f'#!/bin/sh\n{install("mpich").tool("mpiexec")} "$@" && exit\n{ending}\n')
    mpiexec.chmod(0o755)
    site = Path("site.yaml").absolute()
    site.write_text(f"launchers:\n  hydra:\n    path: {mpiexec}\n")
    monkeypatch.setenv("MPIRUN_KIT_SITE", str(site))
    launch = mpirun(mpi("sh")["-c", "exit 7"])
    assert plan(launch).argv[0] == str(mpiexec)
    assert run(launch, timeout=100) == 7
    assert run(launch | exe("cat"), timeout=100) == 7


def test_a_launch_whose_reader_has_had_enough_has_not_failed(hydra):
    assert runstr(mpirun(mpi("yes")) | exe("head")["-1"], timeout=100) == "y\n"


def test_a_lost_daemon_is_not_taken_for_a_rank(hydra):
    daemon = "$(ps -o ppid= -p $PPID)"  # the parent of the rank's wrapper
    with pytest.raises(ExitStatusException, match="The launcher lost one of its daemons"):
        checkrun(mpi("sh")["-c", f"kill -KILL {daemon}"], timeout=100)


def test_an_accepted_status_ends_no_other_rank(hydra):
    ranks = mpi("sh")["-c", "exit 7"] + mpi("sh")["-c", "sleep 1.5; touch finished"]
    assert checkrun(ranks, ret=[0, 7], timeout=100) == 7
    assert Path("finished").exists()


def test_an_accepted_status_hides_no_other_failure(hydra):
    ranks = mpi("sh")["-c", "exit 3"] + mpi("sh")["-c", "sleep 0.5; exit 1"]
    with pytest.raises(ExitStatusException, match=r"^sh \(rank 1, .* exited with status 1"):
        checkrun(ranks, ret=[0, 3], timeout=100)


def test_srun_ends_no_rank_for_an_accepted_status(any_mpi, lab):
    job = "mpi('sh')['-c', 'exit 3'] + mpi('sh')['-c', 'sleep 1; echo finished']"
    script = f"from mpirun_kit import *; print(checkrun({job}, ret=[0, 3]))"
    assert any_mpi.script(script, via=lab.salloc()).stdout == "finished\n3\n"


def test_a_rank_gets_the_shell_options_that_were_exported(hydra, monkeypatch):
    monkeypatch.setenv("SHELLOPTS", "errexit:nounset")
    monkeypatch.setenv("BASH_FUNC_module%%", "() { :; }")
    with pytest.raises(ExitStatusException, match=r"^bash \(rank 0, .* exited with status 1"):
        checkrun(mpi("bash")["-c", "module; false; true"], timeout=100)


@pytest.mark.parametrize(("command", "words"), [("exit 130", "exited with status 130."), ("kill -INT $$", "SIGINT.")])
def test_an_exit_is_told_from_a_signal_in_any_language(hydra, monkeypatch, capfd, command, words):
    monkeypatch.setenv("LANG", "xx_XX.UTF-8")
    monkeypatch.setenv("PERL5OPT", "-MAbsent")
    with pytest.raises(ExitStatusException) as raised:
        checkrun(mpi("sh")["-c", command], timeout=100)
    assert str(raised.value).splitlines()[0].endswith(words)
    assert "perl:" not in capfd.readouterr().err


def test_open_mpi_5_sees_the_end_of_ranks_that_are_over_at_once(lab):
    script = "from mpirun_kit import *\nfor _ in range(8): checkrun(mpi('true') * 24, timeout=100)"
    install("openmpi5").script(script, via=lab.salloc(), env={"MPIRUN_KIT_LAUNCHER": "openmpi"}, timeout=200)


def test_an_embedded_launch_has_its_culprit_and_prints_nothing(hydra, capfd):
    embedding = Embedding(dict(os.environ), on_output=lambda *_: None)
    supervisor = Supervisor(one_fails(), None, 100, None, Request(), embedding)
    supervisor.start(capture=False, background=True)
    assert supervisor.done.wait(200)
    outcome = supervisor.outcome
    assert (outcome.status, outcome.failure) == (7, ("sh", 1, HERE, "exit status"))
    assert outcome.sentence == f"sh (rank 1, on {HERE}) exited with status 7."
    assert "my last words\n" in str(supervisor.failure(frozenset({0})))
    assert capfd.readouterr() == ("", "")


def test_a_timeout_is_the_wall_clock_and_a_serial_program_has_no_rank():
    with pytest.raises(CommandTimeout) as late:
        run(exe("sleep")[100], timeout=0.05)
    with pytest.raises(ExitStatusException) as killed:
        checkrun(exe("sh")["-c", "kill -SEGV $$"])
    assert late.value.failure == (None, None, None, "wall clock")
    assert killed.value.failure == ("sh", None, HERE, "signal")


def test_a_healthy_launch_loads_nothing_that_explains_failures(any_mpi):
    loaded = any_mpi.script("import sys; from mpirun_kit import *; checkrun(mpi('true')); print(*sys.modules)").stdout
    ours = {name.rpartition(".")[2] for name in loaded.split() if name.startswith("mpirun_kit.launch.")}
    assert "supervisor" in ours and ours.isdisjoint({"first_failure", "monitoring"})
    assert "psutil" not in loaded.split()


def test_the_first_report_outlasts_a_flood_and_may_come_in_pieces():
    transcript = Transcript(["srun: "], lambda _: None)
    for piece in (b"noise\nsr", b"un: first", b"\n", b"srun: more\n" * 50_000, b"srun: last\n"):
        transcript.add(piece)
    lines = transcript.text.splitlines()
    assert (lines[0], lines[-1]) == ("srun: first", "srun: last") and len(lines) <= 4000


# Where no launcher is at hand, or the event takes minutes: its words, for atm * 8 on the first node and ocn * 8 on the
# second. PALS's are in the form that its client prints and that users of Aurora have reported.
RECORDED = [
    (
        "pbs_cray_intel",
        "nid2.hsn.example: rank 9 died from signal 11 and dumped core\nnid1.hsn.example: rank 0 died from signal 15\n",
        "ocn (rank 9, on nid2) was killed by SIGSEGV.",
    ),
    (
        "pbs_cray_intel",
        "nid1: rank 0 died from signal 15\nnid2: rank 9 exited with code 17\n",
        "ocn (rank 9, on nid2) exited with status 17.",
    ),
    (
        "pbs_cray_intel",
        "MPICH ERROR [Rank 9] [job id 1] [nid2] - Abort(19) (rank 9 in comm 0): application called "
        "MPI_Abort(MPI_COMM_WORLD, 19) - process 9\n\nnid2: rank 9 exited with code 255\n",
        "ocn (rank 9, on nid2) called MPI_Abort(19).",
    ),
    (
        "pbs_cray_intel",
        "ocn: error while loading shared libraries: libnetcdf.so.19: cannot open shared object file\n"
        "nid2: rank 8 exited with code 127\n",
        "ocn (rank 8, on nid2) could not load the library libnetcdf.so.19.",
    ),
    ("pbs_cray_intel", "nid2: shepherd died from signal 9\nnid1: rank 1 died from signal 15\n", "The node nid2 was"),
    (
        "pbs_cray_intel",
        "ping failed on nid1: Couldn't forward RPC ping(24c9-3434) to child nid2.hostmgmt.example: Resource "
        "temporarily unavailable\n",
        "The node nid2 was lost.",
    ),
    ("pbs_cray_intel", "ping RPC timeout from nid2.hostmgmt.example after 120s\n", "The node nid2 was lost."),
    ("pbs_cray_intel", "nid1: rank 0 died from signal 15\n", None),
    (
        "slurm_srun",
        "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***\n"
        "srun: error: n1: tasks 0-7: Terminated\n",
        "The launch reached its time limit.",
    ),
    (
        "slurm_srun",
        "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***\n"
        "srun: Job step aborted: Waiting up to 32 seconds for job step to finish.\n"
        "srun: error: n1: task 0: Exited with exit code 1\nsrun: error: n2: tasks 8-15: Terminated\n",
        None,  # scancel, and a rank that handles SIGTERM
    ),
    (
        "slurm_srun",
        "Abort(15) on node 0 (rank 0 in comm 0): Fatal error in internal_Barrier: Other MPI error\n"
        "srun: error: n1: task 0: Exited with exit code 15\n"
        "srun: error: n2: task 9: Segmentation fault (core dumped)\n",
        "ocn (rank 9, on n2) was killed by SIGSEGV.",
    ),
    (
        "slurm_srun",
        "[n1:00000] *** An error occurred in Socket closed\n[n1:00000] *** reported by process [1368784897,1]\n"
        "srun: error: n1: task 0: Exited with exit code 14\nsrun: error: n2: task 9: Segmentation fault\n",
        "ocn (rank 9, on n2) was killed by SIGSEGV.",
    ),
    (
        "slurm_srun",
        "slurmstepd-n2: error: Detected 1 oom-kill event(s) in StepId=7.0.\nsrun: error: n2: task 9: Out Of Memory\n"
        "srun: launch/slurm: _step_signal: Terminating StepId=7.0\nsrun: error: n1: tasks 0-7: Terminated\n",
        "ocn (rank 9, on n2) ran out of memory",
    ),
    (
        "slurm_srun",  # the last task to end on the node gets the blame
        "srun: error: n2: task 9: Killed\nsrun: launch/slurm: _step_signal: Terminating StepId=7.0\n"
        "slurmstepd-n2: error: Detected 1 oom-kill event(s) in StepId=7.0.\nsrun: error: n2: task 8: Out Of Memory\n",
        "ocn (rank 9, on n2) ran out of memory",
    ),
]


@pytest.mark.parametrize(("launcher", "text", "expected"), RECORDED)
def test_recorded_messages(request, launcher, text, expected):
    request.getfixturevalue("slurm_job" if launcher == "slurm_srun" else "pals")
    diagnosis = Diagnosis(plan(mpi("atm") * 8 + mpi("ocn") * 8, launcher=launcher), {}, lambda _: None)
    diagnosis.hear(text.encode())
    finding = diagnosis.conclude()
    said = finding and sentence(diagnosis.identify(finding.sign), finding)
    assert said.startswith(expected) if expected else said is None


ABORT = "Abort(9) on node 1 (rank 1 in comm 0): application called MPI_Abort(MPI_COMM_WORLD, 9) - process 1\n"
STEP_ABORTED = "srun: Job step aborted: Waiting up to 32 seconds for job step to finish.\n"


@pytest.mark.parametrize(("text", "failed"), [(ABORT + STEP_ABORTED, True), (ABORT, False), (STEP_ABORTED, False)])
def test_srun_may_exit_with_0_after_an_abort_that_no_wrapper_sees(slurm_job, text, failed):
    diagnosis = Diagnosis(planned := plan(mpi("atm") * 2), {}, lambda _: None)
    ended = "".join(f"rank={rank} host=n1 pid=9 end=outside launch={planned.details.folder[-8:]}\n" for rank in (0, 1))
    diagnosis.hear((text + ended).encode())
    assert bool(diagnosis.true_status(0)) == failed


@pytest.mark.parametrize(("error", "culprit"), [("Invalid rank", 1), ("Message truncated", 1), ("Other MPI error", 0)])
def test_a_mistaken_call_is_blamed_before_a_rank_whose_wrapper_outlived_the_abort(slurm_job, error, culprit):
    diagnosis = Diagnosis(planned := plan(mpi("atm") * 2), {}, lambda _: None)
    killed = f"rank=0 host=n1 pid=9 end=signal code=9 launch={planned.details.folder[-8:]}\n"
    aborted = f"Abort(6) on node 1 (rank 1 in comm 0): Fatal error in internal_Recv: {error}, error stack:\n"
    diagnosis.hear((STEP_ABORTED + killed + aborted).encode())
    assert diagnosis.conclude().sign.rank == culprit


@pytest.mark.parametrize(("added", "host"), [("--unbuffered", "n1"), ("--exclude=n1", "n4"), ("--relative=1", None)])
def test_a_host_is_not_guessed_where_an_option_may_have_moved_the_ranks(slurm_job, added, host):
    Path("site.yaml").write_text(f"launchers:\n  slurm_srun:\n    add: [{added}]\n")
    diagnosis = Diagnosis(plan(mpi("atm") * 2, site="site.yaml"), {}, lambda _: None)
    diagnosis.hear(ABORT.encode())
    assert diagnosis.identify(diagnosis.conclude().sign) == ("atm", 1, host, "MPI_Abort")


def test_what_is_not_known_is_said_to_be_unknown(pals):
    (pals / "mpiexec").write_text("#!/bin/sh\necho mpiexec version 1.8.0\nexit 1\n")
    shutil.copy("/bin/false", "atm")
    with pytest.raises(ExitStatusException, match="Which rank failed first, and why, is unknown") as raised:
        checkrun(mpi("./atm") * 2, timeout=100)
    assert (raised.value.status, raised.value.failure) == (1, (None, None, None, None))
