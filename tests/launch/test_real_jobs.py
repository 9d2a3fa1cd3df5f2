"""Slurm jobs as people really start them, and input as they really give it."""

import os
import shutil
from pathlib import Path

import pytest
from support import machines
from support.machines import lines_of

WORLD = "from mpi4py import MPI; import os; w = MPI.COMM_WORLD; print(w.allreduce(1), os.uname().nodename)"


def write_job(install):
    kit = install.tool("mpirun-kit")
    Path("cmds").write_text("sleep 0.3; uname -n\n" * 16)
    launch = f"{kit} run --allranks {install.python} -c '{WORLD}' > ranks"
    Path("job.sh").write_text(f"#!/bin/sh\n{launch}\n{kit} farm cmds > hosts\n")


@pytest.mark.parametrize(
    "outer",
    [
        ("python3", "-c", "import pty, sys; pty.spawn(sys.argv[1:])", "srun", "-n1", "-c3", "--pty"),
        ("srun", "-n1", "-c3", "--mpi=pmi2", "--cpu-freq=high"),
        ("sh", "-c", 'sbatch -W -n1 -c3 --mem=100 --wrap "$*"', "sh"),
    ],
    ids=["a terminal", "a rank", "a job"],
)
def test_a_job_submitted_from_inside_another(any_mpi, lab, outer):
    write_job(any_mpi)
    any_mpi.run(*outer, "sbatch", "-W", "-N2", "--exclusive", "--ntasks-per-node=2", "job.sh", via=lab.login)
    logs = [path.read_text() for path in Path().glob("slurm-*")]
    assert sorted(Path("ranks").read_text().replace("4", " ").split()) == ["n2", "n2", "n3", "n3"], logs
    assert sorted(lines_of("hosts")) == ["n2"] * 8 + ["n3"] * 8


def test_a_farm_of_one_rank_in_a_larger_job_says_so(any_mpi, lab):
    Path("cmds").write_text("true\n")
    done = any_mpi.run("srun", "-n1", "-N1", any_mpi.tool("mpirun-kit"), "farm", "cmds", via=lab.salloc())
    assert "one slot, since a launcher started it as one rank, but Slurm job" in done.stderr


def test_a_container_without_srun(mpi_install, lab):
    Path("bin").mkdir()
    for name in ("sh", "env", "mpiexec", "orted"):
        if found := shutil.which(name, path="/usr/bin:/bin"):
            os.symlink(found, f"bin/{name}")
    launch = f"PATH={os.path.abspath('bin')} {mpi_install.tool('mpirun-kit')} run -n 2 {mpi_install.python}"
    code, log = lab.outcome(lab.sbatch(mpi_install, f"{launch} -c '{WORLD}'", "-N1", "-n2"))
    assert (code, log.count("n1"), log.count("2")) == (0, 2, 2), log


def test_more_ranks_than_the_card_has_tasks(mpi_install, lab):
    card = lab.salloc("-N2", "--ntasks-per-node=2", "-c4")
    done = mpi_install.cli("run", "--launcher", mpi_install.launcher, "-n", 10, "uname", "-n", via=card)
    assert sorted(done.stdout.split()) == ["n1"] * 8 + ["n2"] * 2


SLOW_READER = """
    import subprocess, sys
    from mpirun_kit import *
    from mpirun_kit.farm import Farm

    open("deck", "w").write(text := "x" * 999_999 + "\\n")
    words = ["sh", "-c", '[ "$PMI_RANK" != 0 ] || { sleep 0.5; cat >> got; }']
    job = mpirun(mpi(words) * 2, launcher="hydra")
    for command in (job < "deck", job << text, exe("cat")["deck"] | job):
        checkrun(command, timeout=60)
    subprocess.run([sys.executable, "-m", "mpirun_kit", "run", "--launcher=hydra", *words], stdin=open("deck"))
    with Farm() as farm:
        farm.add(job < "deck")
    assert open("got").read() == text * 5
"""


@pytest.mark.slow
@pytest.mark.parametrize("rank_0", ["here", "elsewhere"])
def test_hydra_gets_a_large_input_to_a_slow_rank(rank_0, request):
    via = request.getfixturevalue("lab").salloc() if rank_0 == "elsewhere" else ()
    machines.install("mpich").script(SLOW_READER, via=via)
    assert not list(Path().glob(".mpirun_kit.*"))


@pytest.mark.slow
@pytest.mark.parametrize("card", ["-N2 -n9 --gpus=4", "-N2 -n3 --gpus-per-task=1", "-N2 --exclusive --gpus-per-node=2"])
def test_every_gpu_of_the_card_is_used_once(any_mpi, card):
    """The GPUs are only names here. tests/hardware opens them."""
    text = """
        import re, subprocess, sys
        from mpirun_kit import *
        from mpirun_kit.farm import Farm

        count = int(re.search(r"(\\d+) GPU", subprocess.getoutput(f"{sys.executable} -m mpirun_kit info"))[1])
        show = 'echo $(uname -n):$CUDA_VISIBLE_DEVICES >> $0; until [ $(wc -l < $0) = $1 ]; do sleep 0.1; done'
        checkrun(mpi("true"))
        checkrun(mpi("sh")["-c", show, "launch", count].gpus(1) * count, timeout=60)
        with Farm() as farm:
            tasks = [farm.add(exe("sh")["-c", show, "tasks", count], gpus=1, timeout=60) for _ in range(count)]
            farm.add(mpi("sh")["-c", show, "job", count].gpus(1) * count, after=tasks, timeout=60)
    """
    with machines.Lab(LAB_GPUS="1") as lab:
        lab.up()
        any_mpi.script(text, via=lab.salloc(*card.split()))
    expected = {"--gpus=4": 4, "--gpus-per-task=1": 3, "--gpus-per-node=2": 8}[card.split()[-1]]
    assert [len(set(lines_of(name))) for name in ("launch", "tasks", "job")] == [expected] * 3


def test_a_rank_has_more_gpus_than_another_node_of_the_job(any_mpi):
    show = "sh", "-c", "echo $(uname -n):$CUDA_VISIBLE_DEVICES"
    with machines.Lab(LAB_GPUS="1") as lab:
        lab.up()
        done = any_mpi.cli("run", "--gpus", 2, *show, via=lab.salloc("-N2", "-n9", "--gpus=4"))
    assert done.stdout == "n1:0,1\n"


def test_unpinned_lines_do_not_get_the_sites_openmp_binding(kit):
    Path("site.yaml").write_text("env: {OMP_PLACES: cores}")
    Path("cmds").write_text("echo ${OMP_PLACES-none} $(grep Cpus_allowed_list /proc/self/status | cut -f2)\n")
    free = kit.cli("farm", "cmds", "--site", "site.yaml").stdout.split()
    pinned = kit.cli("farm", "cmds", "--site", "site.yaml", "--cpus", 1).stdout.split()
    exported = kit.cli("farm", "cmds", env={"OMP_PLACES": "threads"}).stdout.split()
    assert [free[0], pinned[0], exported] == ["none", "cores", ["threads", pinned[1]]]


def test_a_sites_limit_of_launches_on_a_node(any_mpi):
    Path("site.yaml").write_text("launches_per_node: 1")
    text = """
        from mpirun_kit import mpi
        from mpirun_kit.farm import Farm
        with Farm(site="site.yaml", slots=2) as farm:
            for _ in range(2):
                farm.add(mpi("sh")["-c", "echo in >> log; sleep 1; echo out >> log"])
    """
    any_mpi.script(text)
    assert lines_of("log") == ["in", "out"] * 2
