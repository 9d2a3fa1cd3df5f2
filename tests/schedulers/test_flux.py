"""Real Flux, with three nodes on this machine, and inside a Slurm job."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from support import bad_nodes, launches, machines
from support.cards import HARD_TEXT, LAUNCHES, TABLE_JOBS, assert_card_fits, assert_table_card_fits, site_for
from support.farms import (
    FARM,
    MPI_TASKS,
    SHORT_JOB,
    SILENCE,
    agents,
    assert_only_these_began_again,
    copies,
    long_lines,
    notes,
    wait_for,
    write_lines,
)
from support.machines import assert_nothing_left, lines_of, signal_tree, until
from support.schedulers import built, flux_instance

from mpirun_kit import mpi, plan
from mpirun_kit.farm import status

HOSTS = ["n1", "n2", "n3"]
# The cores are made up, so a job's own instance must neither bind to them nor look for them.
BATCH = "flux", "batch", "-ocpu-affinity=off", "--conf=resource.noverify=true"


@pytest.fixture
def flux(kit, request):
    """Words that run a command on the first node of an instance that lasts for the test."""
    stay = 'export -p | grep -E " (FLUX_|PATH|LD_LIB|OMPI_MCA_btl)" > $0/vars; echo $$ > $0/pid; read _'
    words = flux_instance("bash", "-c", stay, os.getcwd(), gpus=getattr(request, "param", "") == "with GPUs")
    with kit.start(*words, stdin=subprocess.PIPE, cwd="/") as instance:
        [pid] = until(lambda: lines_of("pid"))
        enter = f'path=$PATH; . {os.path.abspath("vars")}; PATH=${{PATH%%:*}}:$path; exec "$@"'
        yield "nsenter", f"--uts=/proc/{pid}/ns/uts", "bash", "-c", enter, "bash"
        instance.communicate("\n", 60)


@pytest.fixture
def mpich():
    return machines.install("mpich")


def test_the_table_of_requests(mpich, flux):
    launches.assert_table(mpich, "flux", flux, HOSTS)


def test_any_words_reach_the_ranks(mpich, flux):
    launches.assert_words_arrive(mpich, flux)
    assert mpich.cli("run", "echo", "{{id}}", via=flux).stdout == "{{id}}\n"


def test_a_coupled_forecast_is_one_world(mpi_install, flux):
    job = launches.coupled(launches.programs(mpi_install, "c"))
    launches.assert_coupled(launches.launch(mpi_install, job, flux), launches.THREE_NODES)
    assert "OK: 12 ranks" in mpi_install.cli("check", "-n", 12, "--ppn", 4, via=flux).stdout


def test_open_mpi_5_is_refused_where_flux_would_make_worlds_of_one(flux):
    install = machines.install("openmpi5")
    done = install.cli("run", "--launcher", "flux", "-n", 2, install.python, "-c", "", via=flux, expect=2)
    assert "flux-pmix" in done.stderr


def test_a_rank_may_end_early_and_well(mpich, flux):
    argv = mpich.cli("plan", "--json", "-n", 2, "true", via=flux).stdout
    assert "exit-timeout=none" in argv  # which Flux would enforce only after 30 s
    assert mpich.cli("run", "true", ":", "sh", "-c", "sleep 1; echo late", via=flux).stdout == "late\n"


def test_no_job_outlives_a_killed_caller(mpich, flux):
    """The ranks hide the kit's mark and ignore SIGTERM, as if they were on nodes that the caller cannot see."""
    rank = "env", "-u", "MPIRUN_KIT_RUN", "sh", "-c", "trap '' TERM; echo >> up; sleep 300"
    with mpich.start(mpich.tool("mpirun-kit"), "run", "-n", 2, *rank, via=flux) as caller:
        until(lambda: len(lines_of("up")) == 2)
        caller.kill()
        caller.wait()
    assert_nothing_left()


def batch(install, flux, script):
    Path("job.sh").write_text(script)
    Path("job.log").unlink(missing_ok=True)
    job = install.run(*BATCH, "--output=job.log", "job.sh", via=flux).stdout.strip()
    install.run("flux", "job", "wait-event", job, "clean", via=flux)
    return job


@pytest.mark.parametrize("flux", ["with GPUs"], indirect=True)
def test_a_card_gives_a_job_that_fits(mpich, flux):
    def submit(script):
        batch(mpich, flux, script)
        return Path("job.log").read_text()

    for job in LAUNCHES.values():
        assert_card_fits(mpich, "flux", job, submit)
    for name in TABLE_JOBS:
        assert_table_card_fits(mpich, "flux", name, submit)


def test_a_card_takes_the_users_text_as_text(kit, flux):
    card = plan(mpi("a"), site=site_for("flux", "directives: [--setattr=user.site=yes]")).card
    job = batch(kit, flux, card("90m", account="a b", name=HARD_TEXT) + "true\n")
    found = json.loads(kit.run("flux", "job", "info", job, "jobspec", via=flux).stdout)["attributes"]
    system = found["system"]
    assert (system["job"]["name"], system["bank"], system["duration"]) == (HARD_TEXT, "a b", 5400)
    assert found["user"] == {"site": "yes"}


def test_a_farm_with_mpi_tasks(mpich, flux):
    assert sorted(mpich.script(MPI_TASKS, via=flux).stdout.split()) == ["10", "2", "5050"]


def crash(install, flux, rank):
    broker = psutil.Process(
        int(install.run("flux", "exec", f"-r{rank}", "flux", "getattr", "broker.pid", via=flux).stdout)
    )
    signal_tree(broker, signal.SIGKILL)


def test_a_dead_agent_and_a_lost_node_cost_only_their_own_lines(mpich, flux):
    long_lines(6)
    with mpich.start(mpich.tool("mpirun-kit"), *FARM, "-j", 6, via=flux, env={"MPIRUN_KIT_SILENCE": SILENCE}) as farm:
        until(lambda: len(lines_of("began")) == 6, 90)
        agents("n2")[0].kill()
        until(lambda: len(lines_of("began")) == 8, 90)
        crash(mpich, flux, 2)
        assert "n3" in until(lambda: notes("node_lost"), 90)[0]
        Path("go").touch()
        assert farm.wait(90) == 0
    assert_only_these_began_again(6, "n2", "n3")


def test_a_forecast_survives_a_lost_node(mpich, flux):
    _, run = bad_nodes.forecast(mpich, "flux", "flux", "--add=--requires=-host:n9")
    with mpich.start("sh", "-c", f"{run} 2> log", via=flux) as process:
        bad_nodes.wait_for_steps()
        crash(mpich, flux, 1)
        assert process.wait(150) == 0, Path("log").read_text()
    assert bad_nodes.products() == bad_nodes.undisturbed()


def test_a_card_has_its_spare_and_leaves_a_node_out(mpich, flux):
    Path("site.yaml").write_text("scheduler: flux\ncores: 8\n")
    card = mpich.cli("card", "--site=site.yaml", "--time=5m", "--spares=1", "--exclude=n2", "-n1").stdout
    Path("job.sh").write_text(f"{card}flux getattr hostlist > tmp; flux getattr tbon.topo >> tmp; mv tmp said\n")
    mpich.run(*BATCH, "job.sh", via=flux)
    assert until(lambda: lines_of("said")) == ["n[1,3]", "kary:0"]


def test_a_node_that_is_lost_before_the_farm_is_in_the_summary(mpich, flux):
    crash(mpich, flux, 2)
    until(lambda: mpich.run("flux", "resource", "list", "-sup", "-no{ranks}", via=flux).stdout.strip() == "0-1")
    assert set(mpich.cli("run", "--ppn", 1, "-n", 2, "hostname", via=flux).stdout.split()) == {"n1", "n2"}
    assert "has lost n3" in mpich.cli("run", "-n", 24, "true", via=flux, expect=2).stderr
    Path("cmds").write_text("true\n")
    *_, absent, counts = mpich.cli(*FARM, via=flux).stderr.splitlines()
    assert absent.startswith("n3 could not be reached at the start: ")
    assert counts.endswith("1 done, 0 failed.")


@pytest.mark.parametrize("end", ["time limit", "SIGALRM", "cancel"])
def test_a_farm_stops_with_75(mpich, flux, end):
    write_lines(12, 3)
    command = f"trap : TERM HUP ALRM; {mpich.tool('mpirun-kit')} {' '.join(FARM)} -j 6 2> log; echo $? > status"
    limit = SHORT_JOB if end == "time limit" else 600
    job = mpich.run(*BATCH, "-N3", "-x", f"-t{limit}s", "--wrap", command, via=flux).stdout.strip()
    if end != "time limit":
        wait_for(3, 6)
    if end == "cancel":
        mpich.run("flux", "cancel", job, via=flux)
    elif end == "SIGALRM":
        [farm] = copies()
        farm.send_signal(signal.SIGALRM)
    assert until(lambda: lines_of("status")) == ["75"]
    assert ("before the allocation ends" in Path("log").read_text()) == (end == "time limit")
    assert (status("state")["outcome"], status("state")["failed"]) == ("stopped", 0)
    assert_nothing_left()


def test_flux_inside_a_slurm_job(mpich, lab):
    programs = built("flux", "bin/flux") / "bin"
    start = "srun", "-N3", "--mpi=pmi2", "env", "-u", "SLURM_JOB_ID", "HWLOC_SYNTHETIC=core:8 pu:1", programs / "flux"
    via = (*lab.salloc(), *start, "start", "env", "-u", "HWLOC_SYNTHETIC")
    job = launches.coupled(launches.programs(mpich, "c"))
    ranks = launches.launch(mpich, job, via, PATH=f"{programs}:{mpich.env()['PATH']}")
    launches.assert_coupled(ranks, launches.THREE_NODES)
    assert "FLUX" not in mpich.cli("info", via=lab.salloc()).stdout


SUITES = """
import os, pytest
from mpirun_kit import testing
class TestLauncher(testing.LauncherSuite):
    launcher = "flux"
class TestScheduler(testing.SchedulerSuite):
    scheduler, hosts = "flux", ["n1", "n2", "n3"]
    @pytest.fixture
    def job(self):
        return dict(os.environ)
"""


def test_the_suites_for_plugins(kit):
    Path("test_it.py").write_text(SUITES)
    words = "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={Path.cwd()}/base", "test_it.py"
    assert "skipped" not in kit.run(kit.python, *words, via=flux_instance(), timeout=230).stdout
