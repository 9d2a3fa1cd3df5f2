"""Real OpenPBS, on three nodes with no ssh between them."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
from support import bad_nodes, launches, machines
from support.cards import HARD_TEXT, LAUNCHES, TABLE_JOBS, assert_card_fits, assert_table_card_fits, site_for
from support.farms import FARM, MPI_TASKS, SHORT_JOB, assert_each_ran, notes, wait_for, write_lines
from support.machines import assert_nothing_left, lines_of, until
from support.schedulers import PbsLab

from mpirun_kit import mpi, plan
from mpirun_kit.farm import status


@pytest.fixture(scope="session")
def pbs_cluster():
    with PbsLab() as lab:
        yield lab


@pytest.fixture
def pbs(pbs_cluster):
    pbs_cluster.up()
    yield pbs_cluster
    pbs_cluster.cancel_all()


@pytest.fixture
def inside(pbs, kit):
    """Starts a job that stays, and gives words that run a command on its first node, with its variables."""

    def enter(*card):
        pbs.qsub(kit, "export -p | grep -E ' (PBS_|NCPUS|TMPDIR)' > vars; uname -n > host; sleep 900", *card)
        [host] = until(lambda: lines_of("host"))
        return (*pbs.on(host), "bash", "-c", f'. {shlex.quote(os.path.abspath("vars"))}; exec "$@"', "bash")

    return enter


READ = """
import json
from mpirun_kit import *
layout = plan(mpi("a"), allranks=True, launcher="hydra").details.layout
hosts = {host.name: [host.cpus, host.tasks] for host in layout.allocation.hosts}
print(json.dumps([hosts, [[g.ranks, g.threads] for g in layout.groups], layout.allocation.hosts[0].memory]))
"""
WHOLE = {"n1": [8, 1], "n2": [8, 1], "n3": [8, 1]}
SHAPES = {
    "select=1": ({"n1": [1, 1]}, [[1, 1]]),
    "select=3:ncpus=8": (WHOLE, [[3, 8]]),
    "select=3:ncpus=8:mpiprocs=8": ({name: [8, 8] for name in WHOLE}, [[24, 1]]),
    "select=3:ncpus=8:mpiprocs=6": ({name: [8, 6] for name in WHOLE}, [[18, 1]]),
    "select=3:ncpus=8:mpiprocs=2:ompthreads=4": ({name: [8, 2] for name in WHOLE}, [[6, 4]]),
    "select=2:ncpus=8:ompthreads=4": ({"n1": [8, 1], "n2": [8, 1]}, [[2, 4]]),
    "select=1:ncpus=8:mpiprocs=8:ompthreads=1+2:ncpus=8:mpiprocs=2:ompthreads=4": (
        {"n1": [8, 8], "n2": [8, 2], "n3": [8, 2]},
        [[8, 1], [4, 4]],
    ),
    "select=1:ncpus=8:mpiprocs=0+2:ncpus=8:mpiprocs=4": ({"n2": [8, 4], "n3": [8, 4]}, [[8, 1]]),
    "select=2:ncpus=4:mpiprocs=2:mem=1gb,place=pack": ({"n1": [8, 4]}, [[4, 1]], 2 << 30),
    "select=3:ncpus=2:mpiprocs=2,place=scatter": ({name: [2, 2] for name in WHOLE}, [[6, 1]]),
    "select=2:ncpus=1,place=scatter:excl": ({"n1": [8, 1], "n2": [8, 1]}, [[2, 1]], 4 << 30),
    "select=1:ncpus=2:mem=1gb,place=excl": ({"n1": [8, 1]}, [[1, 2]], 1 << 30),
    "select=1:ncpus=2:mem=1gb,place=exclhost": ({"n1": [8, 1]}, [[1, 2]], 4 << 30),
    "select=1:ncpus=4:mpiprocs=1+1:ncpus=8:mpiprocs=2+1:ncpus=4:mpiprocs=1": (
        {"n1": [8, 2], "n2": [8, 2]},
        [[2, 4], [2, 1]],
    ),
    "select=12:ncpus=1": ({"n1": [8, 8], "n2": [4, 4]}, [[12, 1]]),
    "select=2:ncpus=3:mpiprocs=3:ngpus=1:mem=512mb+1:ncpus=5": (
        {"n1": [6, 6], "n2": [5, 1]},
        [[6, 1], [1, 5]],
        1 << 30,
    ),
    "select=2:ncpus=2:mpiprocs=2,place=pack:excl": ({"n1": [8, 4]}, [[4, 1]]),
    "nodes=2:ppn=4": ({"n1": [4, 4], "n2": [4, 4]}, [[8, 1]]),
}


def test_every_shape_of_select(pbs, kit):
    Path("read.py").write_text(READ)
    for shape, expected in SHAPES.items():
        found = json.loads(pbs.job(kit, f"{kit.python} read.py", "-l", shape))
        assert found[: len(expected)] == list(expected), shape
        pbs.cancel_all()


def test_the_server_is_asked_once_for_a_job_of_an_array(pbs, kit):
    Path("bin").mkdir()
    Path("bin/qstat").write_text('#!/bin/sh\necho >> asked.$PBS_ARRAY_INDEX\nPATH=${PATH#*:} exec qstat "$@"\n')
    Path("bin/qstat").chmod(0o755)
    Path("cmds").write_text("true\n")
    commands = "; ".join(f"{kit.tool('mpirun-kit')} {words}" for words in ("farm cmds", "plan a", "info"))
    card = "-J", "1-2", "-l", "select=1:ncpus=3,walltime=10:00"
    pbs.qsub(
        kit,
        f"PATH=$PWD/bin:$PATH; {{ {commands}; }} > new.$PBS_ARRAY_INDEX; mv new.$PBS_ARRAY_INDEX out.$PBS_ARRAY_INDEX",
        *card,
    )
    until(lambda: "3 CPUs" in "".join(lines_of("out.1") + lines_of("out.2")))
    assert {len(lines_of(path)) for path in Path().glob("asked.*")} == {1}


def test_a_server_that_does_not_answer_is_named(pbs, kit):
    log = pbs.job(kit, f"PBS_JOBID=999.login {kit.tool('mpirun-kit')} plan a", "-l", "select=1:ncpus=2")
    assert "qstat -f 999.login gave no answer, so each node is assumed" in log


def test_the_table_of_requests(mpi_install, inside):
    via = inside("-l", "select=3:ncpus=8")
    launches.assert_table(mpi_install, mpi_install.launcher, via, ["n1", "n2", "n3"])
    job = launches.coupled(launches.programs(mpi_install, "c"))
    launches.assert_coupled(launches.launch(mpi_install, job, via), launches.THREE_NODES)


def test_the_stand_in_for_pals_in_a_real_job(kit, inside):
    Path("bin").mkdir()
    shutil.copy(machines.SUPPORT / "pals/mpiexec", "bin")
    path = f"{os.path.abspath('bin')}:{kit.env()['PATH']}"
    launches.assert_table(
        kit, "pbs_cray_intel", inside("-l", "select=3:ncpus=8:mpiprocs=8"), ["n1", "n2", "n3"], PATH=path
    )


def test_a_first_chunk_with_no_ranks(mpi_install, pbs):
    Path("cmds").write_text("sleep 0.3; uname -n\n" * 4)
    kit = f"timeout 60 {mpi_install.tool('mpirun-kit')}"
    card = "-l", "select=1:ncpus=8:mpiprocs=0+2:ncpus=2:mpiprocs=2,place=scatter"
    log = pbs.job(mpi_install, f"({kit} run --allranks uname -n && {kit} farm cmds) 2> errors", *card)
    assert sorted(log.split()) == ["n2"] * 4 + ["n3"] * 4
    assert_nothing_left()


@pytest.mark.parametrize("route", ["pbs", "ssh"])
def test_other_nodes_have_their_tmpdir_and_their_own_gpus(mpi_install, pbs, route):
    agents = ("OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent", "HYDRA_LAUNCHER_EXEC")
    env = {**dict.fromkeys(agents, f"{pbs.folder}/rsh"), "HYDRA_LAUNCHER": "ssh"} if route == "ssh" else {}
    rank = "sh -c 'mktemp > /dev/null && echo $(uname -n):$CUDA_VISIBLE_DEVICES'"
    command = f"{mpi_install.tool('mpirun-kit')} run -n 4 --ppn 2 --gpus 1 {rank} 2> errors"
    log = pbs.job(mpi_install, command, env={**env, "CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"})
    assert sorted(log.split()) == ["n1:GPU-a", "n1:GPU-b", "n2:0", "n2:1"]


def test_the_threads_that_pbs_leaves_are_not_the_users(pbs, kit):
    code = "from mpirun_kit import *; print(plan(openmp(mpi('a')).rpn(4) * 8, launcher='hydra').env['OMP_NUM_THREADS'])"
    assert pbs.job(kit, f'{kit.python} -c "{code}"', "-l", "select=2:ncpus=8:mpiprocs=4") == "2\n"
    show = f"{kit.tool('mpirun-kit')} plan --launcher hydra a"
    log = pbs.job(kit, f"{show}; OMP_NUM_THREADS=3 {show}", "-l", "select=1:ncpus=8:mpiprocs=4")
    assert (log.count("is overruled"), "OMP_NUM_THREADS=3 is overruled" in log) == (1, True)


def qsub(install, pbs, script):
    """The script's own header is the whole request."""
    header = "".join(line for line in script.splitlines(keepends=True) if line.startswith("#"))
    job = pbs.qsub(install, script.removeprefix(header), header=header)
    return pbs.outcome(job)[1]


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_card_gives_a_job_that_fits(any_mpi, pbs, name):
    assert_card_fits(any_mpi, "pbs", LAUNCHES[name], lambda script: qsub(any_mpi, pbs, script))


@pytest.mark.parametrize("name", TABLE_JOBS)
def test_a_tables_card(any_mpi, pbs, name):
    assert_table_card_fits(any_mpi, "pbs", name, lambda script: qsub(any_mpi, pbs, script))


def test_a_card_takes_the_users_text_as_text(kit, pbs):
    site = site_for("pbs", "directives: [-P from-the-site, -q absent]")
    card = plan(mpi("a"), site=site).card("90m", account=HARD_TEXT, queue="workq", name="f-1.a")
    [job] = json.loads(qsub(kit, pbs, f"{card}qstat -f -F json $PBS_JOBID\n"))["Jobs"].values()
    found = [job[key] for key in ("Account_Name", "queue", "Job_Name", "project")]
    assert (found, job["Resource_List"]["walltime"]) == ([HARD_TEXT, "workq", "f-1.a", "from-the-site"], "01:30:00")


def farm_command(install):
    return f"{install.tool('mpirun-kit')} {' '.join(FARM)} -j 6"


def test_a_farm_with_mpi_tasks(mpi_install, inside):
    printed = mpi_install.script(MPI_TASKS, via=inside("-l", "select=3:ncpus=8")).stdout
    assert sorted(printed.split()) == ["10", "2", "5050"]


def test_a_forecast_survives_a_lost_node(mpi_install, pbs):
    card, run = bad_nodes.forecast(mpi_install, "pbs", mpi_install.launcher)
    job = pbs.qsub(mpi_install, run, header=card)
    bad_nodes.wait_for_steps()
    pbs.kill("n2")
    code, log = pbs.outcome(job)
    assert (code, "with n3 in place of n2" in log) == (0, True), log
    assert bad_nodes.products() == bad_nodes.undisturbed()


def test_a_farm_survives_a_lost_node(any_mpi, pbs):
    write_lines(18, 6)
    card = "-l", "select=3:ncpus=8", "-W", "tolerate_node_failures=all"
    job = pbs.qsub(any_mpi, farm_command(any_mpi), *card, env={"MPIRUN_KIT_SILENCE": 6})
    wait_for(6, 6)
    pbs.kill("n2")
    assert "n2" in until(lambda: notes("node_lost"), 90)[0]
    Path("go").touch()
    code, log = pbs.outcome(job)
    assert code == 0, log
    assert_each_ran(18, once=6)


@pytest.mark.parametrize("end", ["wall clock", "qdel"])
def test_a_farm_stops_with_75(any_mpi, pbs, end):
    write_lines(12, 3)
    limit = SHORT_JOB if end == "wall clock" else 600
    job = pbs.qsub(any_mpi, f"touch began; {farm_command(any_mpi)}", "-l", f"select=3:ncpus=8,walltime={limit}")
    if end == "qdel":
        wait_for(3, 6)
        any_mpi.run("qdel", job, via=pbs.login)
    code, log = pbs.outcome(job)
    assert (code, status("state")["failed"]) == (75, 0), log
    assert ("before the allocation ends" in log) == (end == "wall clock")
    assert end == "qdel" or os.path.getmtime(f"job.{job}.status") < os.path.getmtime("began") + limit
    assert_nothing_left()


def test_nodes_that_are_lost_at_the_start_are_in_the_summary(any_mpi, pbs):
    Path("refuse").write_text("#!/bin/sh\necho 'ssh: connect to host: Connection refused' >&2; exit 255\n")
    Path("refuse").chmod(0o755)
    Path("cmds").write_text("true\n")
    agents = ("OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent", "HYDRA_LAUNCHER_EXEC")
    env = {**dict.fromkeys(agents, os.path.abspath("refuse")), "HYDRA_LAUNCHER": "ssh"}
    *_, absent, counts = pbs.job(any_mpi, farm_command(any_mpi), env=env).splitlines()
    assert absent.startswith("n2,n3 could not be reached at the start")
    assert "Connection refused" in absent or "Launch proxy failed" in absent  # Hydra may end before it passes ssh's on
    assert counts.endswith("1 done, 0 failed.")


def test_a_node_that_is_always_exclusive_is_the_jobs_whole(kit):
    """ALCF sets this, and its cards say only select=N."""
    Path("read.py").write_text(READ)
    with PbsLab(SHARING="force_exclhost") as pbs:
        pbs.up()
        log = pbs.job(kit, f"{kit.python} read.py", "-l", "select=2", "-l", "place=scatter")
    assert json.loads(log) == [{"n1": [8, 1], "n2": [8, 1]}, [[16, 1]], 4 << 30]
