import shutil
import sys
import time
from pathlib import Path

import pytest
from support import machines
from support.farms import SHORT_JOB

from mpirun_kit import MPIEnvironmentInvalid, MpirunKitWarning, PluginError, Unsupported, exe, mpi, plan, run, runstr
from mpirun_kit.farm import Farm
from mpirun_kit.plugin import Allocation, Detection, Host, Launcher, Line, Scheduler, hookimpl, register


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Variables that make the third party's package visible."""
    folder = tmp_path_factory.mktemp("plugin")
    shutil.copytree(machines.SUPPORT / "extra_plugin", folder / "source")
    pip = ("install", "--quiet", "--no-index", "--no-build-isolation", "--no-deps", "--target", "installed", "./source")
    machines.execute([sys.executable, "-m", "pip", *pip], cwd=folder)
    return {"PYTHONPATH": folder / "installed"}


def test_a_third_partys_scheduler(any_mpi, lab, installed):
    """It borrows the lab's hosts, and nothing of its Slurm."""
    env = {**installed, "ROSTER": "n1:2,n3:1", "ROSTER_SHELL": f"{lab.folder}/rsh"}
    Path("site.yaml").write_text("scheduler: roster\nenv: {FROM_SITE: site}")
    options = {"via": lab.on("n1"), "env": env}
    ranks = any_mpi.cli("run", "--site", "site.yaml", "-n", 3, "sh", "-c", "echo $(uname -n)$FROM_SITE", **options)
    assert sorted(ranks.stdout.split()) == ["n1site", "n1site", "n3site"]
    Path("cmds").write_text("echo $(uname -n)$(printenv ROSTER); sleep 300\n" * 3)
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


class Unplaced(Launcher):
    """It declares nothing, and renders only the number of ranks."""

    name = command = "unplaced"

    def detect(self, facts):
        return Detection(0, "it is not installed")

    def render(self, request):
        line = Line(request)
        for group in request.layout.groups:
            line.option("-n", group.ranks, why="the number of ranks")
            self.place(line, group)
            line.option(*line.words(group), why="the program", kind="program")
        return line

    def place(self, line, group):
        pass


class Placed(Unplaced):
    name = "placed"
    offers = ("placement", "binding")

    def place(self, line, group):
        line.option("--per-node", group.block, "--cpus", group.cpus, why="the layout")


class Roster(Scheduler):
    name = "roster"
    offers = ("queue",)
    job_variables = ("PE", "ROSTER_")

    def read(self, environ):
        if "ROSTER" not in environ:
            return None
        return Allocation(self.name, tuple(Host(name, 4) for name in environ["ROSTER"].split()), "the roster")

    def card(self, card):
        return [f"#ROSTER nodes={len(card.nodes)} time={card.clock} queue={card.queue}"]


@pytest.fixture
def undeclared(own_plugins):
    class Plugin:
        @hookimpl
        def mpirun_kit_launchers(self):
            return [Unplaced(), Placed()]

        @hookimpl
        def mpirun_kit_schedulers(self):
            return [Roster()]

    register(Plugin())


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (mpi("a").rpn(2) * 8, "does not say which node"),
        (mpi("a") * 41, "does not say which node"),
        (mpi("a").cpus(2), r"cannot do \.cpus"),
        (mpi("a").addlocalopts("--own"), "local options"),
    ],
    ids=range(4),
)
def test_what_a_launcher_does_not_render_is_refused(undeclared, job, message):
    with pytest.raises(Unsupported, match=message):
        plan(job, site="hera", launcher="unplaced")


def test_a_launcher_is_given_what_it_offers_and_no_more(undeclared, monkeypatch):
    job = mpi("a").rpn(2).cpus(2) * 8
    assert plan(job, site="hera", launcher="placed").nodes == 4
    monkeypatch.setattr(Placed, "offers", ())
    with pytest.raises(Unsupported, match="offers no 'placement'"):
        plan(job, site="hera", launcher="placed")
    assert "OMP_PLACES" not in plan(mpi("a") * 8, site="wcoss2", launcher="unplaced").env  # its ranks are unpinned


def test_what_a_scheduler_does_not_put_on_a_card_is_refused(undeclared):
    Path("uni.yaml").write_text("scheduler: roster\ncores: 4\ngpus: 2\n")
    assert "queue=fast" in plan(mpi("a") * 6, site="uni.yaml", launcher="hydra").card("30m", queue="fast")
    with pytest.raises(Unsupported, match="on a card: account, directives, gpus, exclusive"):
        planned = plan(mpi("a").gpus(1), site="uni.yaml", launcher="hydra")
        planned.card("30m", account="physics", directives=["-cwd"], exclusive=True)


def test_a_host_that_is_named_twice_is_one_and_no_host_is_refused(undeclared, monkeypatch):
    monkeypatch.setenv("ROSTER", "left right left")
    assert "left:8,right:1" in plan(mpi("a") * 9, launcher="hydra").argv
    monkeypatch.setenv("ROSTER", "")
    with pytest.raises(MPIEnvironmentInvalid, match="roster gives no host"):
        plan(mpi("a"), launcher="hydra")


def test_a_jobs_variables_are_whole_names_or_prefixes(undeclared, monkeypatch):
    for name in ("PE", "PETSC_DIR", "ROSTER_END"):
        monkeypatch.setenv(name, "set")
    with Farm(slots=1) as farm:
        farm.add(exe("sh")["-c", "echo $PE:$PETSC_DIR:$ROSTER_END"] > "seen").result()
    assert Path("seen").read_text() == ":set:\n"
