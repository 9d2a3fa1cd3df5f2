"""Real launches: MPICH, Open MPI 4 and 5, and srun, on this machine and across the lab's nodes."""

import itertools
import os
import random
import signal
from pathlib import Path

import pytest
from support import machines
from support.launches import THREE_NODES, assert_coupled, assert_table, assert_words_arrive, coupled, launch, programs
from support.machines import SUPPORT, assert_nothing_left, lines_of, until

from mpirun_kit import mpi, mpirun, openmp


@pytest.mark.parametrize("language", ["c", "python"])
def test_coupled_forecast_on_a_workstation(mpi_install, language):
    ranks = launch(mpi_install, coupled(programs(mpi_install, language)), OMP_NUM_THREADS=128)
    assert_coupled(ranks, [os.uname().nodename] * 7)


@pytest.mark.parametrize(("language", "own_launcher"), [("c", False), ("python", False), ("c", True)])
def test_coupled_forecast_on_three_nodes(mpi_install, lab, language, own_launcher):
    job = mpirun(coupled(programs(mpi_install, language)), launcher=mpi_install.launcher if own_launcher else None)
    assert_coupled(launch(mpi_install, job, lab.salloc(), OMP_NUM_THREADS=128), THREE_NODES)


def test_coupled_forecast_in_a_heterogeneous_job(any_mpi, lab):
    card = lab.salloc("-N1", "--exclusive", ":", "-N2", "--exclusive")
    assert_coupled(launch(any_mpi, coupled(programs(any_mpi, "c")), card), THREE_NODES)


def test_any_words_reach_the_ranks(mpi_install):
    assert_words_arrive(mpi_install)


def test_any_words_reach_the_ranks_under_srun(kit, lab):
    assert_words_arrive(kit, lab.salloc())


def test_any_words_reach_the_ranks_under_pals(kit, pals):
    assert_words_arrive(kit)


def test_a_variable_does_not_leak_between_groups(mpi_install):
    report = mpi(mpi_install.python)[SUPPORT / "report.py"]
    ranks = launch(mpi_install, report.env(ONLY="first") + report, NO_MPI=1)
    assert [rank["env"].get("ONLY") for rank in ranks] == ["first", None]


@pytest.mark.parametrize(("ranks", "hosts"), [(9, "111122223"), (6, "112233"), (5, "11223"), (2, "11")])
def test_a_launch_keeps_to_the_card_and_a_larger_one_fills_by_cpus(kit, lab, ranks, hosts):
    job = openmp(mpi(kit.python)[SUPPORT / "report.py"], 2) * ranks
    seen = launch(kit, job, lab.salloc("-N3", "--exclusive", "--ntasks-per-node=2", "-c4"), NO_MPI=1)
    assert "".join(rank["host"][1] for rank in seen) == hosts


def test_allranks_follows_the_card(kit, lab):
    job = mpirun(mpi(kit.python)[SUPPORT / "report.py"], allranks=True)
    seen = launch(kit, job, lab.salloc("-N3", "--exclusive", "--ntasks-per-node=2", "-c3"), NO_MPI=1)
    assert [(rank["host"], rank["threads"]) for rank in seen] == [(f"n{n}", 3) for n in (1, 1, 2, 2, 3, 3)]


def test_ranks_are_pinned_and_given_their_own_gpus(mpi_install):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("it needs two CPUs")
    report = mpi(mpi_install.python)[SUPPORT / "report.py"]
    first, second = launch(mpi_install, report.gpus(2) + report.gpus(1), NO_MPI=1, CUDA_VISIBLE_DEVICES="4,5,7")
    assert [rank["env"]["CUDA_VISIBLE_DEVICES"] for rank in (first, second)] == ["4,5", "7"]
    assert not set(first["mask"]) & set(second["mask"])


@pytest.mark.slow
def test_ranks_are_really_bound_on_every_node(mpi_install):
    if os.sched_getaffinity(0) != {0, 1} or os.cpu_count() != 2:
        pytest.skip("this lab describes a machine of exactly two CPUs")
    report = mpi(mpi_install.python)["-S", SUPPORT / "report.py"]
    cases = [(report * 3, "n1:0 n1:1 n2:0"), (openmp(report, 2) * 2, "n1:01 n2:01")]
    cases += [(openmp(report, 2) + report * 3, "n1:01 n2:0 n2:1 n3:0")]
    with machines.Lab(LAB_CPUS="2", LAB_TASK_PLUGIN="task/affinity") as lab:
        lab.up()
        on_first_node = (*lab.salloc(), *lab.on("n1"))
        for (job, places), launcher in itertools.product(cases, ("slurm_srun", mpi_install.launcher)):
            ranks = launch(mpi_install, mpirun(job, launcher=launcher), on_first_node, NO_MPI=1)
            assert " ".join(f"{rank['host']}:{''.join(map(str, rank['mask']))}" for rank in ranks) == places, launcher


CRASH = "from mpi4py import MPI; import os; w = MPI.COMM_WORLD; w.Barrier(); w.rank == 2 and os._exit(7); w.recv()"


def test_a_crash_ends_the_job_and_a_missing_program_is_127(mpi_install):
    assert mpi_install.cli("run", "-n", 3, mpi_install.python, "-c", CRASH, expect=None).returncode not in (0, 2)
    assert "./absent: not found" in mpi_install.cli("run", "true", ":", "./absent", expect=127).stderr
    assert_nothing_left()


def test_a_crash_ends_the_job_under_srun(any_mpi, lab):
    done = any_mpi.cli("run", "-n", 3, "--ppn", 1, any_mpi.python, "-c", CRASH, via=lab.salloc(), expect=None)
    assert done.returncode != 0
    assert "exit code 7" in done.stderr
    any_mpi.cli("run", "-n", 2, "./absent", via=lab.salloc(), expect=127)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_rank_outlives_the_caller(mpi_install, number):
    with mpi_install.start(
        mpi_install.tool("mpirun-kit"), "run", "-n", 2, "sh", "-c", "echo >> up; sleep 300"
    ) as caller:
        until(lambda: len(lines_of("up")) == 2)
        caller.send_signal(number)
        assert caller.wait(60) == -number
    assert_nothing_left()


def test_a_timeout_leaves_no_rank_on_any_node(kit, lab):
    done = kit.cli("run", "--timeout", 2, "-n", 3, "--ppn", 1, "sleep", 300, via=lab.salloc(), expect=124)
    assert "timeout of 2 s" in done.stderr
    assert_nothing_left()


def test_shell_text_launches_the_same_job(any_mpi):
    code = "from mpirun_kit import *; print((mpirun(mpi('echo')[':', 'a b']*2) > 'out').to_shell())"
    any_mpi.run("sh", "-c", any_mpi.script(code).stdout)
    assert Path("out").read_text() == ": a b\n" * 2
    assert not list(Path().glob(".mpirun_kit.*"))


def test_check_passes_a_right_plan_and_fails_squeezed_threads(mpi_install):
    assert "OK: 2 ranks" in mpi_install.cli("check", "-n", 2).stdout
    if len(os.sched_getaffinity(0)) == os.cpu_count() == 2:
        assert (
            "Threads squeezed: rank 0 has 2 threads on 1 CPU"
            in mpi_install.cli("check", "-n", 1, "-t", 2, "--cpus", 1, expect=1).stdout
        )


def test_check_finds_shared_cores():
    Path("site.yaml").write_text("launchers: {hydra: {add: ['-bind-to user:0,0']}}")
    assert "Shared cores" in machines.install("mpich").cli("check", "--site", "site.yaml", "-n", 2, expect=1).stdout


def test_check_finds_another_mpis_launcher():
    Path("site.yaml").write_text(
        f"launcher: openmpi\nlaunchers: {{openmpi: {{path: {machines.install('openmpi4').tool('mpiexec')}}}}}"
    )
    assert (
        "mismatch"
        in machines.install("mpich").cli("check", "--site", "site.yaml", "-n", 2, "--timeout", 30, expect=1).stdout
    )


def test_check_under_srun(lab):
    mpich, words = machines.install("mpich"), ("check", "-n", 3, "-t", 4, ":", "-n", 2, "--ppn", 2)
    right = mpich.cli(*words, via=lab.salloc()).stdout
    assert "OK: 5 ranks" in right
    assert os.cpu_count() >= 8 or "Not checked: shared cores" in right
    wrong = mpich.cli(*words, via=lab.salloc(), env={"SLURM_MPI_TYPE": "none"}, expect=1).stdout
    assert "5 separate MPI worlds of size 1" in wrong
    assert "--mpi=" in wrong
    Path("site.yaml").write_text("launchers: {slurm_srun: {add: [--distribution=cyclic]}}")
    assert (
        "wrong node"
        in mpich.cli("check", "--site", "site.yaml", "-n", 4, "--ppn", 2, via=lab.salloc(), expect=1).stdout
    )


def test_host_lists_agree_with_scontrol(lab):
    from mpirun_kit.placement.allocation import expand_hosts

    chance = random.Random(1)

    def bracket():
        lows, width = sorted(chance.sample(range(120), chance.randint(1, 3))), chance.choice([0, 4])
        return (
            "["
            + ",".join(
                f"{low:0{width}}" + f"-{low + chance.randint(0, 11):0{width}}" * chance.randint(0, 1) for low in lows
            )
            + "]"
        )

    lists = [
        "nid[00001,00011-00012]",
        "b[1-3],d[1,3-5],e1",
        "rack[0-3]_blade[0-2]",
        "c5n-st-c5n18xlarge-1",
        "n",
        "n[8-11]",
        "z2,a1",
    ]
    lists += [
        ",".join(chance.choice(["n", "x1c-"]) + bracket() for _ in range(chance.randint(1, 3))) for _ in range(25)
    ]
    loop = 'for list; do scontrol show hostnames "$list" | tr "\\n" " "; echo; done'
    theirs = machines.execute([*lab.login, "sh", "-c", loop, "sh", *lists]).stdout.splitlines()
    assert [expand_hosts(text, "list") for text in lists] == [line.split() for line in theirs]


def test_the_table_of_requests_on_each_mpiexec(mpi_install, lab):
    assert_table(mpi_install, mpi_install.launcher, lab.salloc(), ["n1", "n2", "n3"])


def test_the_table_of_requests_on_srun(kit, lab):
    assert_table(kit, "slurm_srun", lab.salloc(), ["n1", "n2", "n3"])


@pytest.mark.slow
def test_the_table_of_requests_on_pals(kit, pals):
    assert_table(kit, "pbs_cray_intel", (), ["nid1", "nid2", "nid3"])
