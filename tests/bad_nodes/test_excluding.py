"""Launches, farms and cards keep off the nodes that are excluded or on the job's list."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import machines

from mpirun_kit import checkrun, mpi, openmp, plan
from mpirun_kit.cli.main import main
from mpirun_kit.errors import InvalidValue, MPITooManyRanks, Unsupported
from mpirun_kit.launch.bad_nodes import avoided
from mpirun_kit.launch.bad_nodes.avoided import Mark

ONE_EACH = mpi("atm").rpn(1)


def hosts_of(job, **options):
    return [host.name for host, _ in plan(job, **options).details.layout.hosts]


def mark(**marks):
    avoided.add(
        plan(ONE_EACH).details.layout.allocation, {name: Mark(each, "of a test") for name, each in marks.items()}
    )


@pytest.mark.parametrize(
    ("exclude", "nodes", "expected"),
    [
        ("n2", 3, "n1 n4 n3"),
        ("n4", 3, "n1 n2 n3"),
        ("N1.cluster", 2, "n4 n2"),
        (["n2", "n1"], 2, "n3 n4"),
        ("n[1-2], elsewhere", 2, "n4 n3"),
        ("", 4, "n1 n2 n3 n4"),
    ],
)
def test_a_spare_takes_the_ranks_of_an_excluded_node(slurm_job, monkeypatch, exclude, nodes, expected):
    assert hosts_of(ONE_EACH * nodes, exclude=exclude) == expected.split()
    monkeypatch.setenv("MPIRUN_KIT_EXCLUDE", exclude if isinstance(exclude, str) else " ".join(exclude))
    assert hosts_of(ONE_EACH * nodes) == expected.split()


@pytest.mark.parametrize("launcher", ["slurm_srun", "hydra", "openmpi", "pbs_cray_intel"])
def test_every_launcher_is_told_the_hosts(request, launcher):
    request.getfixturevalue("pals" if launcher == "pbs_cray_intel" else "slurm_job")
    first, second, *_ = hosts_of(ONE_EACH * 4, launcher=launcher)
    planned = plan(mpi("atm") * 8 + mpi("ocn") * 2, launcher=launcher, exclude=first)
    said = " ".join([*planned.argv, *planned.files.values()]).replace(os.getcwd(), "")
    assert (second in said, f"{first}:" in said, f"{first}*" in said, f"{first}\n" in said) == (
        True,
        False,
        False,
        False,
    )


@pytest.mark.parametrize("added", ["--exclude=n1", "--exclude n1", "-x n1", "-xn1", "--exclude=./bad"])
def test_the_launchers_own_option_means_the_same(slurm_job, capsys, added):
    Path("bad").write_text("\ufeffn1\r\n\r\n")
    launch = ["-n", "1", "-t", "8", "atm", ":", "-n", "2", "ocn"]
    assert main(["plan", f"--add={added}", *launch]) == 0
    said = capsys.readouterr().out
    assert (
        "1 on n4" in said,
        "2 on n2" in said,
        "n1 is left out" in said,
        "xclude" in said.replace("excluded", ""),
    ) == (True, True, True, False)


@pytest.mark.parametrize(
    ("exclude", "error", "text"),
    [
        ("n[1-4]", MPITooManyRanks, "No node of Slurm job is left without n1"),
        ("n2", MPITooManyRanks, r"does not fit in Slurm job, without n2 \(it is excluded\)"),
        ("n[2", InvalidValue, "exclude= takes hosts"),
        (7, InvalidValue, "exclude= takes hosts"),
    ],
)
def test_what_cannot_be_excluded_is_refused(slurm_job, exclude, error, text):
    with pytest.raises(error, match=text):
        plan(ONE_EACH * 4, exclude=exclude)


def test_this_machine_cannot_be_excluded_from_itself(hydra):
    with pytest.raises(MPITooManyRanks, match="No node of this machine is left"):
        checkrun(mpi("true"), exclude=os.uname().nodename)


def test_a_doubtful_node_is_used_only_for_want_of_a_spare(slurm_job):
    mark(n1="doubtful", n2="doubtful")
    assert hosts_of(ONE_EACH * 2) == ["n4", "n3"]
    assert hosts_of(ONE_EACH * 3) == ["n4", "n2", "n3"]
    assert plan(ONE_EACH * 3).warnings == ("The node n2 is used, for want of a spare, although of a test.",)
    assert hosts_of(ONE_EACH * 4) == ["n1", "n2", "n3", "n4"]


def test_a_spare_keeps_its_ranks_when_another_node_is_lost(slurm_job):
    mark(n2="out")
    assert hosts_of(ONE_EACH * 2) == ["n1", "n4"]
    mark(n1="lost")
    assert hosts_of(ONE_EACH * 2) == ["n3", "n4"]


def test_the_list_ends_with_the_jobs_script(slurm_job):
    """A later job may have the same id."""
    code = "from test_excluding import *; mark(n1='out'); print(*hosts_of(ONE_EACH))"
    show = "from test_excluding import *; print(*hosts_of(ONE_EACH))"
    env = {**os.environ, "PYTHONPATH": f"{Path(__file__).parent}:{Path(__file__).parents[1]}"}
    script = ["sh", "-c", '"$0" -c "$1" && "$0" -c "$2"; :', sys.executable, code, show]
    assert subprocess.run(script, env=env, capture_output=True, text=True, check=True, timeout=50).stdout == "n4\nn4\n"
    assert hosts_of(ONE_EACH) == ["n1"]


CARDS = {
    "hera": ["--nodes=4", "--no-kill", "--exclude=h1,h2"],
    "wcoss2": ["select=1:", "-W tolerate_node_failures=all", "export MPIRUN_KIT_EXCLUDE=h1,h2"],
    "flux.yaml": ["--nodes=4", "--setopt=exit-timeout=none", "--conf=tbon.topo=kary:0", "--requires=-host:h1,h2"],
}


@pytest.mark.parametrize(("site", "expected"), CARDS.items())
def test_a_card_has_spares_and_outlives_a_node(site, expected):
    Path("flux.yaml").write_text("scheduler: flux\ncores: 40")
    card = plan(ONE_EACH + mpi("ocn").rpn(2) * 2, site=site).card("1h", account="a", spares=2, exclude="h[1-2]")
    assert [text for text in expected if text not in card] == []
    assert "export MPIRUN_KIT_SPARES=spares:2,nodes:4,ranks:3" in card.splitlines()


def test_a_card_joins_all_that_is_excluded(capsys):
    words = "--exclude=h1", "--add=--exclude=h2", "--directive=--exclude=h3"
    assert main(["card", "--site=hera", "--time=1h", "--account=a", *words, "-n", "4"]) == 0
    said = capsys.readouterr()
    assert ([line for line in said.out.splitlines() if "--exclude" in line], said.err) == (
        ["#SBATCH --exclude=h3,h2,h1"],
        "",
    )


def test_pbs_cannot_exclude_without_a_spare():
    with pytest.raises(Unsupported, match="pbs cannot exclude h1"):
        plan(ONE_EACH, site="wcoss2").card("1h", account="a", exclude="h1")


def test_open_counts_leave_the_spares_out(slurm_job, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS_PER_NODE", "4")
    monkeypatch.setenv("MPIRUN_KIT_SPARES", "spares:1,nodes:4,ranks:10")
    for exclude in ("", "n2"):
        assert [ranks for _, ranks in plan(mpi("atm"), allranks=True, exclude=exclude).details.layout.hosts] == [
            4,
            4,
            2,
        ]
        assert plan(openmp(mpi("atm")) * 12, exclude=exclude).env["OMP_NUM_THREADS"] == "2"
    monkeypatch.setenv("MPIRUN_KIT_SPARES", "1")
    assert plan(mpi("atm"), allranks=True).details.layout.ranks == 12
    monkeypatch.setenv("MPIRUN_KIT_SPARES", "spares:1,nodes:9,ranks:10")  # from the job that submitted this one
    assert plan(mpi("atm"), allranks=True).details.layout.ranks == 16


@pytest.mark.parametrize("by_srun", [True, False])
def test_launches_their_helpers_and_farms_keep_off_a_node(lab, mpi_install, by_srun):
    launcher = "srun" if by_srun else mpi_install.launcher
    kit = f"{mpi_install.tool('mpirun-kit')} %s --launcher {launcher} --exclude n1"
    Path("lines").write_text("sleep 0.3; hostname >> farmed\n" * 16)
    watched = (
        "--watch 3s --on-hang kill --grace 1s -n 1 -t 8 sh -c 'hostname; sleep 99' : -n 2 sh -c 'hostname; sleep 99'"
    )
    job = lab.sbatch(mpi_install, f"{kit % 'farm'} lines && {kit % 'check'} -n 9 && {kit % 'run'} {watched} > hosts")
    status, log = lab.outcome(job)
    assert (status, "was hung" in log, "no answer" in log) == (124, True, False), log
    expected = ["n2", "n2", "n3"] if by_srun else ["n2", "n3", "n3"]
    assert sorted(line for line in machines.lines_of("hosts") if len(line) == 2) == expected
    assert set(machines.lines_of("farmed")) == {"n2", "n3"}
