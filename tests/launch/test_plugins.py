import shutil
import sys
import time
from pathlib import Path

import pytest
from support import machines
from support.farms import SHORT_JOB

from mpirun_kit import MpirunKitWarning, PluginError, exe, mpi, plan, run, runstr
from mpirun_kit.plugin import Allocation, Host, hookimpl, register


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Variables that make the third party's package visible."""
    folder = tmp_path_factory.mktemp("plugin")
    shutil.copytree(machines.SUPPORT / "extra_plugin", folder / "source")
    pip = ("install", "--quiet", "--no-index", "--no-build-isolation", "--no-deps", "--target", "installed", "./source")
    machines.execute([sys.executable, "-m", "pip", *pip], cwd=folder)
    return {"PYTHONPATH": folder / "installed"}


@pytest.mark.slow
def test_a_third_partys_scheduler(any_mpi, lab, installed):
    """It borrows the lab's hosts, and nothing of its Slurm."""
    env = {**installed, "ROSTER": "n1:2,n3:1", "ROSTER_SHELL": f"{lab.folder}/rsh"}
    Path("site.yaml").write_text("scheduler: roster\nenv: {FROM_SITE: site}")
    options = {"via": lab.on("n1"), "env": env}
    ranks = any_mpi.cli("run", "--site", "site.yaml", "-n", 3, "sh", "-c", "echo $(uname -n)$FROM_SITE", **options)
    assert sorted(ranks.stdout.split()) == ["n1site", "n1site", "n3site"]
    Path("cmds").write_text("echo $(uname -n)$ROSTER; sleep 300\n" * 3)
    env["ROSTER_END"] = time.time() + SHORT_JOB
    stopped = any_mpi.cli("farm", "cmds", expect=75, **options)
    assert sorted(stopped.stdout.split()) == ["n1", "n1", "n3"]
    assert "before the allocation ends" in stopped.stderr
    assert "no scheduler 'roster'" in any_mpi.cli("plan", "--site", "site.yaml", "a", expect=2).stderr


def test_a_batch_runs_once_under_a_launcher_that_makes_no_mpi_world(kit, installed):
    text = "from mpirun_kit import *; checkrun(mpirun(mpiserial(exe('echo')['a']) + mpiserial(exe('echo')['b'])))"
    env = {**installed, "REPEAT_SCORE": 200, "MPIRUN_KIT_LAUNCHER": "repeat", "PRODUTIL_RUN_NODESIZE": 2}
    assert kit.script(text, env=env).stdout == "a\nb\n"


def test_a_third_partys_package(kit, installed):
    env = {**installed, "REPEAT_SCORE": 200}
    assert kit.cli("run", "-n", 3, "--env", "A=x", "printenv", "A", env=env).stdout == "x\n" * 3
    info = kit.cli("info", env=env).stdout
    for text in ("repeat (REPEAT_SCORE says so)", "failed to load: ModuleNotFoundError", "mpirun_kit_lanchers"):
        assert text in info
    assert "No module named" in kit.cli("plan", "--launcher", "unimportable", "a", env=env, expect=2).stderr
    assert "suit equally. Choose with" in kit.cli("plan", "a", env={**env, "RIVAL_SCORE": 200}, expect=2).stderr
    assert "repeat" not in kit.cli("info", env={**env, "MPIRUN_KIT_DISABLE_PLUGINS": "extra"}).stdout
    Path("plugin_sites").mkdir()
    Path("plugin_sites/campus.yaml").write_text("extends: hera\ncores: 7")
    assert "needs 2 nodes" in kit.cli("plan", "--site", "campus", "-n", 8, "a", env=env).stdout


def test_a_package_in_an_archive(kit, installed):
    archive = shutil.make_archive("plugin", "zip", installed["PYTHONPATH"])
    assert "REPEAT_SCORE says so" in kit.cli("info", env={"PYTHONPATH": archive}).stdout


def test_a_rank_prefix_goes_in_front_of_each_rank(own_plugins, pals):
    class Prefix:
        @hookimpl
        def mpirun_kit_rank_prefix(self, group):
            return ["echo", f"before {group.first}:", ":"]

    register(Prefix())
    assert sorted(runstr(mpi("a") + mpi("b")["x"]).splitlines()) == ["before 0: : a", "before 1: : b x"]


def test_another_schedulers_allocation(own_plugins):
    class Reader:
        @hookimpl
        def mpirun_kit_allocation(self, environ):
            return Allocation("lsf", (Host("left", 2), Host("right", 4)), "an LSF job")

    register(Reader())
    assert "left:2,right:3" in plan(mpi("a") * 5, launcher="hydra").argv


def test_events_are_heard_and_a_failing_hook_is_named(own_plugins):
    heard = []

    class Deaf:
        @hookimpl
        def mpirun_kit_event(self, event):
            raise OSError("no mail server")

        @hookimpl
        def mpirun_kit_rank_prefix(self):
            raise KeyError("IMAGE")

    class Hearing:
        @hookimpl
        def mpirun_kit_event(self, event):
            heard.append((event.kind, event.subject))

    register(Deaf())
    register(Hearing())
    with pytest.warns(MpirunKitWarning, match="Deaf raised"):
        assert run(exe("true")) == 0
    assert heard == [("start", "exe('true')"), ("exit", "exe('true')")]
    with pytest.raises(PluginError, match=r"of Deaf.*IMAGE"):
        plan(mpi("a"), site="hera")
