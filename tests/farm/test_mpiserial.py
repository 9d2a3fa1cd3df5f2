"""The ``mpiserial`` command, and batches of ``mpiserial()`` ranks."""

import os
from pathlib import Path

import pytest
from support.machines import assert_nothing_left, lines_of

from mpirun_kit import ExitStatusException, checkrun, exe, mpirun, mpiserial, plan


def serial(install, *words, ranks=0, **options):
    launcher = (install.tool("mpiexec"), "-n", ranks) if ranks else ()
    return install.run(*launcher, install.tool("mpiserial"), *words, **options)


def test_the_copies_share_one_list_and_return_the_highest_status(mpi_install):
    Path("a").write_text("#!/bin/sh\n" + "".join(f"echo {n} $SCR_COMM_SIZE $SCR_PGMMODEL >> ran\n" for n in range(20)))
    Path("b").write_text("true\nexit 7\nexit 3\n")
    assert "b:2 exited with status 7" in serial(mpi_install, "-q", "-m", "a", "b", ranks=3, expect=7).stderr
    assert sorted(lines_of("ran")) == sorted(f"{n} 3 MPMD" for n in range(20))


def test_by_rank_and_on_every_rank(any_mpi):
    Path("cmds").write_text("".join(f"echo {n} $SCR_COMM_RANK\n" for n in range(3)))
    assert sorted(serial(any_mpi, "-M", "cmds", ranks=3).stdout.splitlines()) == ["0 0", "1 1", "2 2"]
    assert "3 commands for 2 ranks" in serial(any_mpi, "-M", "cmds", ranks=2, expect=2).stderr
    assert sorted(serial(any_mpi, "echo", "rank", "$SCR_COMM_RANK", ranks=2).stdout.splitlines()) == [
        "rank 0",
        "rank 1",
    ]
    serial(any_mpi, "-m", "absent", ranks=2, expect=2)


def test_enough_copies_for_their_reports_to_be_gathered(any_mpi):
    Path("cmds").write_text("".join(f"echo {n} >> ran\n" for n in range(200)))
    serial(any_mpi, "-m", "cmds", ranks=16)
    assert sorted(map(int, lines_of("ran"))) == list(range(200))


def test_under_srun(mpi_install, lab):
    Path("cmds").write_text("hostname\n" * 3)
    pmi = "pmi2" if mpi_install.launcher == "hydra" else "pmix"
    done = mpi_install.run(
        "srun", f"--mpi={pmi}", "-N3", "-n3", mpi_install.tool("mpiserial"), "-m", "cmds", via=lab.salloc()
    )
    assert sorted(done.stdout.split()) == ["n1", "n2", "n3"]


@pytest.mark.parametrize(
    ("words", "env", "status", "out"),
    [
        (["-j", "a", "b"], {}, 0, "a\nb\n"),
        ([], {"SCR_CMDFILE": "a"}, 0, "a\n"),
        (["-m", "b", "-S", "0.1", "-c", "-v"], {"SCR_CMDFILE": "a"}, 0, "a\nb\n"),
        (["a"], {"SCR_PGMMODEL": "mpmd"}, 0, "a\n"),
        (["a"], {"SCR_PGMMODEL": "both"}, 2, ""),
        (["a"], {}, 127, ""),
        ([], {}, 1, ""),
        (["-h"], {}, 1, ""),
        (["ls", "-l"], {}, 1, ""),
        (["--", "ls", "-d", "a"], {}, 0, "a\n"),
        (["-m", "empty"], {}, 0, ""),
        (["-m", "failing"], {}, 137, "later\n"),
        (["-a", "-m", "failing"], {}, 137, ""),
        (["-m", "failing"], {"SCR_IMMEDIATE_EXIT": "Yes"}, 137, ""),
        (["cat"], {}, 0, "input"),
        (
            ["env | grep ^SCR_ | sort | cut -d= -f2 | xargs"],
            {"SCR_VERBOSITY": "debug"},
            0,
            "0 1 1000000 0 3.0 SPMD 3\n",
        ),
    ],
    ids=str,
)
def test_alone(kit, words, env, status, out):
    for name, text in {"a": "echo a", "b": "echo b", "empty": "", "failing": "kill -9 $$\necho later"}.items():
        Path(name).write_text(text)
    assert serial(kit, *words, env=env, input="input", expect=status).stdout == out


def test_abort_interrupts_the_other_ranks(any_mpi):
    Path("cmds").write_text(
        "trap 'touch interrupted; exit 99' INT; touch up; sleep 300\n"
        "until [ -e up ]; do sleep 0.02; done; exit 4\ntouch ran\n"
    )
    serial(any_mpi, "-a", "-m", "cmds", ranks=2, expect=4)
    assert (os.path.exists("interrupted"), os.path.exists("ran")) == (True, False)
    assert_nothing_left()


BATCH = """
    import os, sys
    from mpirun_kit import *
    show = exe("sh")["-c", "echo $(basename $PWD) $X $OMP_NUM_THREADS $(cat)"]
    ranks = []
    for n in range(30):
        os.makedirs(f"m{n}", exist_ok=True)
        command = (show.cd(f"m{n}").env(X=f"x {n}") << "a\\nb") > f"out{n}"
        ranks.append(mpiserial(openmp(command, 2) if n % 2 else command))
    ranks += [mpiserial(exe("sh")["-c", "exit 7"] | exe("cat")), mpiserial(exe("false")) * 2]
    job = mpirun(sum(ranks), launcher=sys.argv[1] or None)
    print(plan(job).launcher, run(job, timeout=100))
"""


def assert_batch(install, launcher, expected, via=()):
    done = install.script(BATCH, launcher, via=via)
    assert done.stdout.split() == [expected, "7"]
    assert "batch:31 exited with status 7" in done.stderr
    assert [lines_of(f"out{n}") for n in range(30)] == [[f"m{n} x {n} {1 + n % 2} a b"] for n in range(30)]


def test_a_batch_needs_no_launcher_on_a_workstation(kit):
    assert_batch(kit, "", "mpiserial")


def test_a_batch_through_mpiexec(mpi_install):
    assert_batch(mpi_install, mpi_install.launcher, mpi_install.launcher)


def test_a_batch_through_srun(any_mpi, lab):
    assert_batch(any_mpi, "", "slurm_srun", lab.salloc())
    code = "from mpirun_kit import *; checkrun(mpiserial(exe('echo')['once']))"
    assert any_mpi.script(code, via=lab.salloc("-n4")).stdout == "once\n"


CFP = """#!/bin/sh
mkdir -p ended
awk -v r=$PALS_RANKID "(NR - 1) % 24 == r" "$1" | while read -r line; do
    sh -c "$line" || { echo "FAILED. USER COMMAND: $line"; touch failed; }
done
touch ended/$PALS_RANKID
until set -- ended/*; [ $# = 24 ]; do sleep 0.1; done
[ ! -e failed ]
"""


def test_a_site_may_name_cfp(pals, monkeypatch, capfd):
    """The stand-in deals the lines round-robin and ends once all have run, as cfp does."""
    (pals / "cfp").write_text(CFP)
    (pals / "cfp").chmod(0o755)
    Path("site.yaml").write_text("extends: wcoss2\nserial_runner: cfp")
    monkeypatch.setenv("MPIRUN_KIT_SITE", "site.yaml")
    batch = sum(mpiserial(exe("echo")[n] >> "ran") for n in range(22)) + mpiserial(exe("echo")["x" * 2000] >> "ran")
    job = mpirun(batch + mpiserial(exe("sh")["-c", "exit 7"]))
    planned = plan(job)
    assert (planned.argv[planned.argv.index("-n") + 1], planned.argv[-2], planned.env["CFP_DOALL"]) == (
        "24",
        "cfp",
        "1",
    )
    assert planned.files[planned.argv[-1]].startswith("env echo 0 >> ran\n")
    with pytest.raises(ExitStatusException):
        checkrun(job)
    assert sorted(lines_of("ran")) == sorted([*map(str, range(22)), "x" * 2000])
    assert "exit 7" in capfd.readouterr().out
    Path("site.yaml").write_text("extends: wcoss2\nserial_runner: mpiserial")
    assert plan(job).argv[-3:-1] == ["mpiserial", "-m"]


def test_a_filler_and_a_sourced_job_have_shells_of_their_own(kit):
    Path("post.sh").write_text("mkdir $1; cd $1; touch product\n")
    Path("cmdfile").write_text(". ./post.sh m1\nexit 0\n. ./post.sh m2\n")
    kit.run(kit.tool("mpiserial"), "-m", "cmdfile")
    assert sorted(map(str, Path().glob("*/product"))) == ["m1/product", "m2/product"]
