"""The PBS plugin against what a real OpenPBS printed. tests/schedulers runs the real one, where it is installed."""

import calendar
import os
import time
from pathlib import Path

import pytest
from support.machines import ROOT, assert_nothing_left, execute, lines_of

from mpirun_kit import mpi, plan
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.plugin import Facts
from mpirun_kit.plugins import pbs
from mpirun_kit.plugins.pbs import Pbs

JOBS = dict(job.split("\n", 1) for job in (ROOT / "tests/data/pbs_jobs.txt").read_text().split("\n\n")[1:])
NODE = """\
n1
     Mom = n1
     state = free
     pcpus = 2
     resources_available.mem = 4gb
     resources_available.ncpus = 8
     resources_available.ngpus = 4
     resources_assigned.mem = 1048576kb
     resources_assigned.ncpus = 6
     resources_assigned.ngpus = 2
     sharing = default_shared
"""
QSTAT = """\
echo "$*" >> asked
test "$*" = "-f $(sed -n 's/^Job Id: //p' record)" && exec cat record
echo "qstat: Unknown Job Id $2" >&2
exit 153
"""
WHOLE = "select=3:ncpus=8"
G = 1 << 30


def stand_in(name, text):
    Path("bin", name).write_text(f"#!/bin/sh\n{text}")
    Path("bin", name).chmod(0o755)


def edit(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new))


@pytest.fixture
def enter(monkeypatch):
    """Puts this process in one of the recorded jobs."""
    os.mkdir("bin")
    stand_in("qstat", QSTAT)
    stand_in("pbsnodes", "cat node")
    Path("node").write_text(NODE)
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=os.pathsep)
    monkeypatch.setenv("TMPDIR", os.getcwd())
    monkeypatch.setenv("PBS_CONF_FILE", os.path.abspath("pbs.conf"))
    monkeypatch.setenv("PBS_NODEFILE", os.path.abspath("nodefile"))

    def enter(shape):
        variables, hosts, record = JOBS[shape].split("\n", 2)
        for pair in variables.split():
            monkeypatch.setenv(*pair.split("="))
        Path("nodefile").write_text(hosts.replace(" ", "\n") + "\n")
        Path("record").write_text(record + "\n")

    return enter


def layout():
    return plan(mpi("a"), allranks=True, launcher="hydra").details.layout


def each(cpus, tasks, hosts=("n1", "n2", "n3")):
    return [(name, cpus, tasks) for name in hosts]


# Each host's CPUs and tasks, and then the ranks and threads of each group that fills the job.
SHAPES = {
    "no select": ([("n1", 1, 1)], [(1, 1)]),
    "select=3:ncpus=8": (each(8, 1), [(3, 8)]),
    "select=3:ncpus=8:mpiprocs=8": (each(8, 8), [(24, 1)]),
    "select=3:ncpus=8:mpiprocs=6": (each(8, 6), [(18, 1)]),
    "select=3:ncpus=8:mpiprocs=2:ompthreads=4": (each(8, 2), [(6, 4)]),
    "select=2:ncpus=8:ompthreads=4": (each(8, 1, ["n1", "n2"]), [(2, 4)]),
    "select=1:ncpus=8:mpiprocs=8:ompthreads=1+2:ncpus=8:mpiprocs=2:ompthreads=4": (
        [("n1", 8, 8), ("n2", 8, 2), ("n3", 8, 2)],
        [(8, 1), (4, 4)],
    ),
    "select=1:ncpus=8:mpiprocs=0+2:ncpus=8:mpiprocs=4": (each(8, 4, ["n2", "n3"]), [(8, 1)]),
    "select=2:ncpus=4:mpiprocs=2,place=pack": ([("n1", 8, 4)], [(4, 1)]),
    "select=3:ncpus=2:mpiprocs=2,place=scatter": (each(2, 2), [(6, 1)]),
    "select=2:ncpus=1,place=scatter:excl": (each(8, 1, ["n1", "n2"]), [(2, 1)]),
    "select=1:ncpus=4:mpiprocs=1+1:ncpus=8:mpiprocs=2+1:ncpus=4:mpiprocs=1": (
        each(8, 2, ["n1", "n2"]),
        [(2, 4), (2, 1)],
    ),
    "select=12:ncpus=1": ([("n1", 8, 8), ("n2", 4, 4)], [(12, 1)]),
    "nodes=2:ppn=4": (each(4, 4, ["n1", "n2"]), [(8, 1)]),
    "select=2:ncpus=4:mpiprocs=2:mem=1gb,place=pack": ([("n1", 8, 4)], [(4, 1)]),
    "select=1:ncpus=2:mem=1gb,place=excl": ([("n1", 8, 1)], [(1, 2)]),
    "select=1:ncpus=2:mem=1gb,place=exclhost": ([("n1", 8, 1)], [(1, 2)]),
    "select=2:ncpus=3:mpiprocs=3:ngpus=1:mem=512mb+1:ncpus=5": ([("n1", 6, 6), ("n2", 5, 1)], [(6, 1), (1, 5)]),
}


@pytest.mark.parametrize("shape", {**JOBS, **SHAPES})
def test_hosts_ranks_and_threads(enter, shape):
    enter(shape)
    found = layout()
    hosts = [(host.name, host.cpus, host.tasks) for host in found.allocation.hosts]
    assert (hosts, [(group.ranks, group.threads) for group in found.groups]) == SHAPES[shape]
    assert not found.allocation.assumed


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (WHOLE, [(None, None)] * 3),
        ("select=2:ncpus=4:mpiprocs=2:mem=1gb,place=pack", [(2 * G, None)]),
        ("select=2:ncpus=1,place=scatter:excl", [(4 * G, 4)] * 2),
        ("select=1:ncpus=2:mem=1gb,place=excl", [(G, 4)]),
        ("select=1:ncpus=2:mem=1gb,place=exclhost", [(4 * G, 4)]),
        ("select=2:ncpus=3:mpiprocs=3:ngpus=1:mem=512mb+1:ncpus=5", [(G, 2), (None, None)]),
    ],
)
def test_memory_and_gpus(enter, shape, expected):
    enter(shape)
    assert [(host.memory, host.gpus) for host in Pbs().read(os.environ).hosts] == expected


def test_a_node_that_is_always_exclusive_is_the_jobs_whole(enter):
    enter("no select")
    edit("node", "default_shared", "force_exclhost")
    found = layout()
    assert [(host.cpus, host.memory) for host in found.allocation.hosts] == [(8, 4 * G)]
    assert found.ranks == 8


def test_the_threads_that_pbs_leaves_are_not_the_users(enter, monkeypatch):
    enter("select=3:ncpus=8:mpiprocs=8")
    planned = plan(mpi("a") * 24, launcher="hydra")
    assert (planned.env["OMP_NUM_THREADS"], Pbs().read(os.environ).sets_threads) == ("1", True)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert not Pbs().read(os.environ).sets_threads


def test_the_end_is_the_start_in_local_time_plus_the_limit(enter, kit):
    enter("select=3:ncpus=8:mpiprocs=8")
    code = "import os; from mpirun_kit.plugins.pbs import Pbs; print(Pbs().end_time(os.environ))"
    assert float(kit.script(code, env={"TZ": "EST5"}).stdout) == calendar.timegm((2026, 12, 26, 15, 53, 46))


def test_a_job_with_no_limit_has_no_end(enter):
    enter("select=1:ncpus=2:mem=1gb,place=excl")
    assert Pbs().end_time(os.environ) is None


def test_the_server_is_asked_again_near_the_end_and_may_then_be_silent(enter, monkeypatch):
    enter(WHOLE)
    end = Pbs().end_time(os.environ)
    edit("record", "walltime = 00:10:00", "walltime = 01:10:00")
    monkeypatch.setattr(pbs.of_job(os.environ), "time", end - 600)
    with monkeypatch.context() as clock:
        clock.setattr(time, "time", lambda: end - 590)
        assert Pbs().end_time(os.environ) == end
        clock.setattr(time, "time", lambda: end - 60)
        assert Pbs().end_time(os.environ) == end + 3600
        stand_in("qstat", "exit 1")
        clock.setattr(time, "time", lambda: end + 3590)
        assert Pbs().end_time(os.environ) == end + 3600


def test_the_server_is_asked_once_for_each_run_of_a_job(enter, kit):
    enter(WHOLE)
    for _ in range(2):
        assert "24 CPUs" in kit.cli("info").stdout
    assert lines_of("asked") == ["-f 2.login"]
    kit.cli("info", env={"PBS_JOBCOOKIE": "REQUEUED"})
    assert len(lines_of("asked")) == 2


def test_a_server_that_does_not_answer_is_named(enter, monkeypatch):
    enter("select=3:ncpus=8:mpiprocs=6")
    monkeypatch.setenv("PBS_JOBID", "999.login")
    job = Pbs().read(os.environ)
    assert [(host.name, host.tasks) for host in job.hosts] == [("n1", 6), ("n2", 6), ("n3", 6)]
    assert Pbs().end_time(os.environ) is None
    warnings = plan(mpi("a"), launcher="hydra").warnings
    assert "qstat -f 999.login gave no answer, so each node is assumed" in "".join(warnings)


def test_whole_nodes_of_unknown_size_are_named(enter):
    enter("select=2:ncpus=1,place=scatter:excl")
    stand_in("pbsnodes", "exit 1")
    assert Pbs().read(os.environ).assumed.startswith("PBS does not say how large the job's nodes are")


def test_qstat_is_found_through_pbs_conf(enter):
    enter(WHOLE)
    os.renames("bin", "pbs/bin")
    Path("pbs.conf").write_text(f"PBS_EXEC={os.path.abspath('pbs')}\nPBS_SERVER=login\n")
    assert pbs.program("qstat", {**os.environ, "PATH": "bin"}) == os.path.abspath("pbs/bin/qstat")


def route():
    job = registry().read_job(os.environ)
    return Pbs().route(Facts(os.environ, "pbs", job), job.hosts, False)


def remote_shell(*words, **options):
    Path("rsh").write_text(route().remote_shell)
    return execute(["sh", "-c", 'bash rsh "$@"; exit', "launcher", *words], **options)


@pytest.fixture
def on_n1(monkeypatch):
    """pbs_tmrsh runs no shell, and starts its task with a fresh environment."""
    real = os.uname()
    monkeypatch.setattr(os, "uname", lambda: os.uname_result((real[0], "n1", *real[2:])))
    stand_in("pbs_tmrsh", 'host=$1; shift; exec env -i ON="$host" "$@"')


def test_an_mpiexec_reaches_other_nodes_through_pbs(enter, on_n1):
    enter(WHOLE)
    assert remote_shell("-x", "n2", "echo", "$ON", "'a  b';", "exit 3", expect=3).stdout == "n2 a  b\n"
    planned = plan(mpi("a") * 24, launcher="hydra")
    assert route().remote_shell in planned.files.values()


def test_a_first_chunk_with_no_ranks_does_not_wait_for_pbs_tmrsh(enter, on_n1):
    enter("select=1:ncpus=8:mpiprocs=0+2:ncpus=8:mpiprocs=4")
    stand_in("pbs_tmrsh", "exec sleep 100")
    remote_shell("n2", "true", timeout=30)
    assert_nothing_left()
    stand_in("pbs_tmrsh", "echo refused >&2; exit 255")
    assert remote_shell("n2", "true", expect=255).stderr == "refused\n"


def test_outside_the_jobs_own_processes_the_route_is_ssh_and_ranks_make_their_tmpdir(enter, on_n1, monkeypatch):
    enter(WHOLE)
    monkeypatch.delenv("PBS_JOBCOOKIE")
    assert not route().remote_shell
    execute(["sh", "-c", *route().over_ssh], env={**os.environ, "TMPDIR": "pbs.2.login"})
    assert os.stat("pbs.2.login").st_mode & 0o777 == 0o700
