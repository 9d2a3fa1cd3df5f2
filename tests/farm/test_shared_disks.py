"""Farms on three Slurm nodes whose disk caches as NFS does, or keeps whole seconds as Lustre does."""

import contextlib
import os
import textwrap
import threading
from pathlib import Path

import pytest
from support.machines import SUPPORT, execute, install, lab_on_disk, lines_of, until

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def on_disk(kit, *disk):
    """Yield a function that runs shell text as a job, and returns its output."""

    def job(text, script):
        Path("job.py").write_text(textwrap.dedent(script))
        Path("job.sh").write_text(textwrap.dedent(text))
        card = lab.salloc("-N3", "--ntasks-per-node=1")
        return kit.run("bash", "-e", "job.sh", kit.python, via=card).stdout

    with lab_on_disk(*disk) as lab:
        yield job


def test_nfs_hides_neither_an_edit_nor_a_rewritten_output(kit):
    script = """
        from mpirun_kit import exe
        from mpirun_kit.farm import Farm

        with Farm(state="state") as farm:
            for name in ("out/1", "out/2", "out/3"):
                model = exe("sh")["-c", f"sleep 0.5; cat case/namelist > {name}"]
                farm.options(inputs="case/namelist", outputs=name).add(model)
    """
    text = """
        mkdir case out
        echo dt=60 > case/namelist
        $1 job.py
        srun -N1 -n1 -w n2 sh -c 'echo dt=120 > case/namelist'
        $1 job.py
        cat out/1 out/2 out/3
    """
    with on_disk(kit, "nfs", "actimeo=60") as job:
        assert job(text, script).split() == ["dt=120"] * 3


def test_a_node_finds_an_input_that_it_looked_for_too_early(kit):
    script = """
        from mpirun_kit import exe, mpi
        from mpirun_kit.farm import Farm

        with Farm() as farm:
            early = farm.add(mpi("sh")["-c", "! test -e in/restart"] * 3)
            farm.options(outputs="in/restart").add(exe("sh")["-c", "echo warm > in/restart"], after=[early])
            for _ in range(3):
                farm.options(inputs="in/restart").add(exe("sh")["-c", "sleep 1; cat in/restart"])
    """
    with on_disk(kit, "nfs", "actimeo=60") as job:
        assert job("mkdir in; $1 job.py", script).split() == ["warm"] * 3


def test_a_large_input_that_changes_within_its_second_counts_on_lustre(kit):
    script = """
        import time
        from pathlib import Path

        from mpirun_kit import exe
        from mpirun_kit.farm import Farm

        def add(farm):
            return farm.options(inputs="big", outputs="first").add(exe("head")["-c1", "big"] > "first")

        with Farm(state="state") as farm:
            farm.add(exe("true")).result()
            time.sleep(1.02 - time.time() % 1)
            Path("big").write_bytes(b"a" * 5_000_000)
            add(farm).result()
            Path("big").write_bytes(b"b" * 5_000_000)
        with Farm(state="state") as farm:
            add(farm)
    """
    with on_disk(kit, "lustre") as job:
        assert job("$1 job.py; cat first", script) == "b"


def stall_when(condition, seconds):
    """From another thread, whose own files are on the server."""

    def stall():
        until(condition)
        execute([SUPPORT / "disk-lab", "stall", lab_folder, seconds])
        Path("stalled").touch()

    lab_folder = os.path.dirname(os.getcwd())
    threading.Thread(target=stall, daemon=True).start()


@pytest.mark.parametrize("start", ["", "srun --mpi=pmi2"], ids=["launched", "under a launcher"])
def test_a_stall_of_three_times_the_silence_costs_no_line(start):
    """The short lines keep starting programs from the disk, and their timeout is shorter than the stall."""
    text = f"""
        printf '#!/bin/sh\\nsleep 0.3; echo $1 >> shorts.$(hostname)\\n' > short.sh; chmod +x short.sh
        for n in 1 2; do echo "touch began.$n.\\$\\$; until [ -e stalled ]; do sleep 0.2; done"; done > cmds
        seq -f './short.sh %g' 12 >> cmds
        MPIRUN_KIT_SILENCE=7 {start} $(dirname $1)/mpirun-kit farm cmds --state state --timeout 18 2>&1
    """
    with on_disk(install("mpich"), "lustre") as job:
        stall_when(lambda: list(Path().glob("shorts.*")), 21)
        said = job(text, "")
        shorts = [int(line) for path in Path().glob("shorts.*") for line in lines_of(path)]
        assert (len(list(Path().glob("began.*"))), sorted(shorts)) == (2, list(range(1, 13))), said
    assert "lost" not in said and "dropped" not in said


def test_a_watch_and_an_mpi_tasks_timeout_wait_a_stall_out(kit):
    script = """
        from mpirun_kit import Watch, mpi
        from mpirun_kit.farm import Farm

        model = "touch began.$(hostname); until cat stalled 2> /dev/null; do echo step; sleep 0.3; done; sleep 1"
        with Farm() as farm:
            farm.add(mpi("sh")["-c", model] * 3, watch=Watch(10, on_hang="kill"), timeout=25)
        print("finished")
    """
    with on_disk(kit, "lustre") as job:
        stall_when(lambda: len(list(Path().glob("began.*"))) == 3, 27)
        assert job("$1 job.py", script).endswith("finished\n")
