"""The screen blames a node only on evidence."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import machines
from support.machines import lines_of

from mpirun_kit.launch.bad_nodes import screen
from mpirun_kit.placement.allocation import Host

HEALTHY = {"CPU": 8, "GPU": 4, "memory": 250 << 30, "sums": ["right"], "seconds": 1.0, "faults": {}}
HOSTS = [Host(f"n{number}", 8, 4, memory=256 << 30) for number in range(4)]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"CPU": 7}, "it has 7 CPUs, not 8"),
        ({"GPU": 3}, "it has 3 GPUs, not 4"),
        ({"memory": 187 << 30}, "it has 187G of memory, not 250G"),
        ({"sums": ["right", "wrong"]}, "it got a calculation wrong"),
        ({"faults": {"folder": "it cannot use the folder"}}, "it cannot use the folder"),
    ],
)
def test_a_fault_is_a_nodes_unless_most_have_it(change, why):
    one = screen._judge(HOSTS, {node: HEALTHY | (change if node == 2 else {}) for node in range(4)}, "", 1)
    assert one == {"n0": ("good", ""), "n1": ("good", ""), "n2": ("bad", why), "n3": ("good", "")}
    every = screen._judge(HOSTS, dict.fromkeys(range(4), HEALTHY | change), "", 1)
    assert "bad" not in {each.verdict for each in every.values()}


def test_a_full_disk_and_a_probe_that_did_not_run_blame_nobody():
    answers = {0: HEALTHY, 1: HEALTHY, 2: HEALTHY | {"faults": {"space": "its disk is full"}}}
    verdicts = screen._judge(HOSTS, answers, "no srun", 1)
    assert [each.verdict for each in verdicts.values()] == ["good", "good", "unknown", "unknown"]


def test_a_node_is_slow_only_beside_three_like_ones():
    answers = {0: HEALTHY | {"seconds": 2.5}, 1: HEALTHY, 2: HEALTHY, 3: HEALTHY | {"seconds": 1.9}}
    assert screen._slow(HOSTS, {node: answers[node] for node in (0, 1, 2)}) == {0: 2.5}
    assert screen._slow(HOSTS, {node: answers[node] for node in (1, 2, 3)}) == {}
    assert screen._slow([HOSTS[0], HOSTS[1], Host("n2", 64), Host("n3", 64)], answers) == {}


def test_this_machine_is_screened_with_no_launcher(kit):
    assert kit.cli("screen").stdout == "1 of 1 node passed.\n"
    Path("site.yaml").write_text("node_test: echo no link; exit 3")
    [verdict] = json.loads(kit.cli("screen", "--site=site.yaml", "--json", expect=2).stdout).values()
    assert verdict["verdict"] == "unknown"
    assert verdict["why"].startswith("the site's node_test exited with status 3: no link")
    assert not list(Path().glob(".mpirun_kit*"))


@pytest.mark.parametrize("launcher", ["srun", "hydra"])
def test_later_commands_of_the_job_avoid_a_node_that_failed(lab, launcher):
    mpich = machines.install("mpich")
    Path("site.yaml").write_text(f'launcher: {launcher}\nnode_test: test "$(uname -n)" != n1\n')
    Path("lines").write_text("sleep 0.3; hostname >> farmed\n" * 16)
    commands = """
        KIT screen > first; echo $? >> statuses
        KIT screen --json > second; echo $? >> statuses
        KIT run -n 2 --ppn 1 hostname > hosts
        KIT farm lines
        KIT run -n 3 --ppn 1 hostname"""
    job = lab.sbatch(mpich, commands.replace("KIT", mpich.tool("mpirun-kit")), env={"MPIRUN_KIT_SITE": "site.yaml"})
    status, log = lab.outcome(job)
    assert (status, "without n1 (the site's node_test exited with status 1)" in log) == (2, True), log
    assert lines_of("first") == ["n1: bad: the site's node_test exited with status 1.", "2 of 3 nodes passed."]
    assert [each["verdict"] for each in json.loads(Path("second").read_text()).values()] == ["bad", "good", "good"]
    assert (lines_of("statuses"), sorted(lines_of("hosts"))) == (["1", "1"], ["n2", "n3"])
    assert set(lines_of("farmed")) == {"n2", "n3"}


def test_a_program_that_is_nowhere_is_refused(kit):
    assert "./nosuch: not found" in kit.cli("screen", "./nosuch", expect=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "why"), [("bin", "read {}/model: No such file"), ("work", "use the folder {}: it is not the one")]
)
def test_a_node_that_has_lost_a_mount_is_left_out_of_a_screened_launch(kit, folder, why):
    os.mkdir("work")
    os.mkdir("bin")
    shutil.copy(shutil.which("hostname"), "bin/model")
    with machines.Lab() as lab:
        os.mkdir(f"{lab.folder}/n2")
        Path(lab.folder, "n2/mounts").write_text(f"mount -t tmpfs lost {os.path.abspath(folder)}")
        lab.up()
        status, log = lab.outcome(
            lab.sbatch(kit, f"{kit.tool('mpirun-kit')} run --screen -n 2 --ppn 1 --cd work ../bin/model > hosts")
        )
    assert (status, sorted(lines_of("hosts"))) == (0, ["n1", "n3"]), log
    assert f"Screen: n2: bad: it cannot {why.format(os.path.abspath(folder))}" in log


def test_a_dead_node_holds_up_no_other(lab, mpi_install):
    kit = mpi_install.tool("mpirun-kit")
    job = lab.sbatch(
        mpi_install,
        f"touch up; until [ -e go ]; do sleep 0.1; done; {kit} screen --launcher {mpi_install.launcher} --json > said",
    )
    machines.until(Path("up").exists)
    lab.kill("n2")
    Path("go").touch()
    status, log = lab.outcome(job)
    verdicts = [each["verdict"] for each in json.loads(Path("said").read_text()).values()]
    assert (status, verdicts) in [(2, ["good", "unknown", "good"]), (1, ["good", "bad", "good"])], log


def test_a_launcher_that_cannot_start_blames_no_node(pals, kit):
    (pals / "mpiexec").write_text("#!/bin/sh\necho mpiexec version 1.8.0\necho no daemon >&2\nexit 1\n")
    said = kit.cli("screen", "--launcher=pbs_cray_intel", expect=2).stdout
    assert said == "nid1 .. nid4: unknown: the probe did not run there: no daemon.\n0 of 4 nodes passed.\n"
    assert os.listdir(os.environ["MPIRUN_KIT_CLAIMS"]) == []
