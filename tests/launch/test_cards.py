"""Job cards made from plans. tests/schedulers submits them to PBS and Flux."""

from pathlib import Path

import pytest
from support import machines
from support.cards import HARD_TEXT, LAUNCHES, assert_card_fits, site_for

from mpirun_kit import InvalidValue, MpirunKitWarning, SiteError, Unsupported, exe, mpi, openmp, plan


@pytest.fixture(scope="module")
def gpu_lab():
    with machines.Lab(LAB_GPUS="1") as lab:
        lab.up()
        yield lab


def sbatch(install, lab, script):
    Path("job.sh").write_text(script + "echo > ended\n")
    install.run("sbatch", "--output=job.log", "job.sh", via=lab.login)
    machines.until(Path("ended").exists, 150)
    return Path("job.log").read_text()


@pytest.mark.parametrize("name", LAUNCHES)
def test_slurm_gives_a_job_that_fits(any_mpi, gpu_lab, name):
    assert_card_fits(any_mpi, "slurm", LAUNCHES[name], lambda script: sbatch(any_mpi, gpu_lab, script))


def test_slurm_takes_the_users_text_as_text(kit, gpu_lab):
    site = site_for("slurm", "directives: [--comment=from-the-site, --partition=absent]")
    words = "--site", site, "--time", "90m", "--name", HARD_TEXT, "--account", "a#b", "--queue", "lab", "-n", 10
    report = 'squeue -h -j $SLURM_JOB_ID -o "%j|%a|%P|%l|%k|$SLURM_NTASKS"\n'
    printed = sbatch(kit, gpu_lab, kit.cli("card", *words).stdout + report)
    assert printed == f"{HARD_TEXT}|a#b|lab|1:30:00|from-the-site|10\n"


def test_a_pbs_card_has_a_chunk_for_each_kind_of_node():
    job = openmp(mpi("atm"), 4) * 64 + mpi("post").rpn(8).memory("6G") * 8
    assert plan(job, site="derecho").card("1h", account="x", queue="main", name="fcst").splitlines() == [
        "#!/bin/bash",
        "#PBS -l select=2:ncpus=128:mpiprocs=32:ompthreads=4+1:ncpus=128:mpiprocs=8:ompthreads=1",
        "#PBS -l place=scatter:excl",
        "#PBS -l walltime=01:00:00",
        "#PBS -A x",
        "#PBS -q main",
        "#PBS -N fcst",
    ]


def test_gpu_nodes_have_directives_of_their_own():
    plain, gpus = (plan(rank * 4, site="perlmutter").card("1h") for rank in (mpi("a"), mpi("a").gpus(1)))
    assert ("--constraint=cpu" in plain, "--exclusive" in plain) == (True, False)
    assert ("--constraint=gpu" in gpus, "--constraint=cpu" in gpus) == (True, False)


def test_hardware_threads_are_asked_for_only_when_they_are_used():
    assert "--threads-per-core=1" in plan(mpi("a") * 256, site="perlmutter").card("1h")
    assert "--threads-per-core" not in plan(mpi("a") * 256, site="perlmutter", nodes=1).card("1h")


@pytest.mark.parametrize(
    ("scheduler", "directive"), [("slurm", "-N 2"), ("pbs", "-l walltime=1:00,select=2"), ("flux", "--nodes=2")]
)
def test_a_directive_cannot_contradict_the_layout(scheduler, directive):
    with pytest.raises(Unsupported, match="sets a count"):
        plan(mpi("a"), site=site_for(scheduler, f"directives: ['{directive}']")).card("1h")


def test_what_cannot_be_on_a_card_is_refused():
    with pytest.raises(InvalidValue, match="name cannot be"):
        plan(mpi("a"), site="hera").card("1h", name="a\nrm -r b")
    with pytest.raises(Unsupported, match="PBS cannot name"):
        plan(mpi("a"), site="wcoss2").card("1h", name="a b")
    with pytest.raises(Unsupported, match="no scheduler"):
        plan(mpi("a"), launcher="hydra").card("1h")
    with pytest.raises(Unsupported, match="Give ranks"):
        plan(exe("a"), site="hera").card("1h")
    with pytest.raises(SiteError, match="Leave out the scheduler's prefix"):
        plan(mpi("a"), site=site_for("slurm", "directives: ['#SBATCH --qos=x']"))


def test_what_a_card_assumes_is_named():
    with pytest.warns(MpirunKitWarning, match="assumed to have 128 CPUs"):
        plan(mpi("a"), launcher="srun").card("1h")
    with pytest.warns(MpirunKitWarning, match="taken as seconds"):
        assert "--time=00:00:30" in plan(mpi("a"), site="hera").card("30")


def test_a_time_with_days():
    assert "#SBATCH --time=36:00:00\n" in plan(mpi("a"), site="hera").card("1-12:00:00")


def test_a_bundled_site_knows_its_memory():
    planned = plan(mpi("upp").memory("6G") * 120, site="wcoss2")
    assert ([ranks for _, ranks in planned.details.layout.hosts], planned.warnings) == ([83, 37], ())
