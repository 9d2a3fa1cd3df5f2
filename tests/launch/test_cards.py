"""Job cards made from plans. tests/schedulers submits them to PBS and Flux."""

from pathlib import Path

import pytest
from support import machines
from support.cards import HARD_TEXT, LAUNCHES, TABLE_JOBS, assert_card_fits, assert_table_card_fits, site_for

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


@pytest.mark.parametrize("name", TABLE_JOBS)
def test_slurm_takes_a_tables_card(any_mpi, gpu_lab, name):
    assert_table_card_fits(any_mpi, "slurm", name, lambda script: sbatch(any_mpi, gpu_lab, script))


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
        "#PBS -l place=scatter:exclhost",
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


def test_a_time_in_text_needs_its_unit(kit):
    Path("jobs.yaml").write_text("jobs: {a: {ranks: 2, time: 1h}}\n")
    for launch in (("-n", 2), ("--job", "a", "--table", "jobs.yaml")):
        assert "Write 30m for minutes" in kit.cli("card", "--site", "hera", "--time", 30, *launch, expect=2).stderr
    for text in ("30", " 1.5\n"):
        with pytest.raises(InvalidValue, match="has no unit"):
            plan(mpi("a"), site="hera").card(text)
    assert "--time=00:30:00" in plan(mpi("a"), site="hera").card(1800)


def test_a_time_with_days():
    assert "#SBATCH --time=36:00:00\n" in plan(mpi("a"), site="hera").card("1-12:00:00")


def test_a_bundled_site_knows_its_memory():
    planned = plan(mpi("upp").memory("6G") * 120, site="wcoss2")
    assert ([ranks for _, ranks in planned.details.layout.hosts], planned.warnings) == ([83, 37], ())


def directives(site, job=None, **options):
    return plan(job or mpi("a"), site=site).card("1h", **options).splitlines()[1:]


def test_slurm_takes_a_qos_whole_nodes_and_directives(kit, gpu_lab):
    words = "--site", site_for("slurm"), "--time", "5m", "--exclusive", "--directive=--comment=mine", "--qos", "normal"
    card = kit.cli("card", *words).stdout
    assert "#SBATCH --qos=normal\n" in card
    assert sbatch(kit, gpu_lab, card + 'squeue -h -j $SLURM_JOB_ID -o "%k|%C"\n') == "mine|8\n"


@pytest.mark.parametrize(
    ("scheduler", "of_site", "whole", "shared"),
    [
        ("slurm", "--exclusive", "#SBATCH --exclusive", None),
        ("pbs", "-l place=free:excl", "#PBS -l place=scatter:exclhost", "#PBS -l place=scatter:shared"),
        ("flux", "--exclusive", "#flux: --exclusive", None),
    ],
)
def test_exclusive_and_shared_beat_the_launch_and_the_site(scheduler, of_site, whole, shared):
    def sharing(site, job, exclusive):
        return [line for line in directives(site, job, exclusive=exclusive) if "excl" in line or "shared" in line]

    assert sharing(site_for(scheduler), mpi("a"), True) == [whole]
    assert sharing(site_for(scheduler, f"directives: [{of_site}]"), mpi("a") * 16, False) == [shared] * bool(shared)


@pytest.mark.parametrize(
    ("site", "job", "options", "message"),
    [
        ("wcoss2", mpi("a"), {"qos": "debug"}, "PBS has no quality of service"),
        ("hera", mpi("a"), {"directives": ["--time=5"]}, "sets what another option"),
        ("hera", mpi("a"), {"directives": ["--nodes=3"]}, "sets a count"),
        ("hera", mpi("a").memory("1G") + mpi("b"), {"exclusive": False}, "every rank needs"),
    ],
    ids=range(4),
)
def test_an_option_that_cannot_be_honoured_is_refused(site, job, options, message):
    with pytest.raises(Unsupported, match=message):
        directives(site, job, **options)
    with pytest.raises(InvalidValue, match="starts with a dash"):
        directives(site, directives=["--comment=a\nrm -r b"])


def test_the_centres_get_what_they_require():
    assert "#PBS -l filesystems=home:flare" in directives("aurora")
    own = directives("polaris", directives=["-l filesystems=grand"])
    assert [line for line in own if "filesystems" in line] == ["#PBS -l filesystems=grand"]
    on_gpus = directives("ursa", mpi("a").gpus(1), qos="gpuwf")
    assert [line for line in on_gpus if "qos" in line or "part" in line] == [
        "#SBATCH --partition=u1-h100",
        "#SBATCH --qos=gpuwf",
    ]
    Path("mine.yaml").write_text("extends: polaris\ndirectives: [-k doe]\n")
    with pytest.raises(Unsupported, match="no job card without '-l filesystems='"):
        directives("mine.yaml")


def test_options_of_the_launch_reach_the_card_or_are_named(kit):
    words = "card", "--site", "hera", "--time", "10m", "-n", 8
    added = kit.cli(*words, "--add=--constraint=big", "--add=--unbuffered")
    assert "#SBATCH --constraint=big\n" in added.stdout and "--add=--unbuffered is for the launcher" in added.stderr
    assert "--nodes asks for 2 nodes" in kit.cli(*words, "--nodes", 2, expect=2).stderr
    assert "--nodes=2" in kit.cli(*words, "--nodes", 2, "--ppn", 4).stdout


def test_a_time_among_the_resources_of_a_pbs_directive_is_refused():
    with pytest.raises(Unsupported, match="sets the time"):
        plan(mpi("a"), site="derecho").card(time="30m", account="a", directives=["-l job_priority=x,walltime=9:00:00"])
