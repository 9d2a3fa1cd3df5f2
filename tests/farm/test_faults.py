"""The farm on real launchers, with things killed under it."""

import collections
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from support.farms import (
    FARM,
    SILENCE,
    agents,
    assert_each_ran,
    assert_only_these_began_again,
    copies,
    long_lines,
    notes,
    wait_for,
    write_lines,
)
from support.machines import assert_nothing_left, install, lines_of, processes_here, signal_tree, until

from mpirun_kit.farm import status


@pytest.mark.parametrize("victim", ["coordinator", "agent"])
def test_sigkill_on_one_host(mpi_install, victim):
    write_lines(12, 6)
    words = (*FARM, "-j", 2, "--launcher", mpi_install.launcher)
    with mpi_install.start(mpi_install.tool("mpirun-kit"), *words) as farm:
        wait_for(6, 2)
        if victim == "coordinator":
            farm.kill()
            assert_nothing_left()
            assert status("state")["outcome"] == "died"
            Path("go").touch()
            mpi_install.cli(*words)
        else:
            [agent] = agents()
            its_lines = set(agent.children(recursive=True))
            agent.kill()
            until(lambda: notes("relaunch") and its_lines.isdisjoint(processes_here()))
            Path("go").touch()
            assert farm.wait(90) == 0
    assert_each_ran(12, once=12)


@pytest.mark.parametrize("own_launcher", [False, True], ids=["srun", "mpiexec"])
def test_an_agent_and_then_a_node_die(mpi_install, lab, own_launcher):
    long_lines(6)
    launcher = f" --launcher {mpi_install.launcher}" * own_launcher
    command = f"{mpi_install.tool('mpirun-kit')} {' '.join(FARM)} -j 6{launcher}"
    job = lab.sbatch(mpi_install, command, env={"MPIRUN_KIT_SILENCE": SILENCE})
    until(lambda: len(lines_of("began")) == 6, 90)
    agents("n3")[0].kill()
    until(lambda: len(lines_of("began")) == 8, 90)
    lab.kill("n2")
    assert "n2" in until(lambda: notes("node_lost"), 90)[0]
    Path("go").touch()
    code, log = lab.outcome(job)
    assert code == 0, log
    assert_only_these_began_again(6, "n2", "n3")


def test_under_one_mpiexec_a_dead_agent_takes_no_other_with_it(mpi_install, lab):
    """As with more nodes than launches."""
    long_lines(3)
    Path("script.py").write_text(
        "import sys\n"
        "from mpirun_kit.farm import run_files\n"
        "from mpirun_kit.plugin import Launcher\n"
        "Launcher.agent_launches = 1\n"
        "sys.exit(run_files('cmds', slots=3, state='state', launcher=sys.argv[1]).returncode)\n"
    )
    with mpi_install.start(mpi_install.python, "script.py", mpi_install.launcher, via=lab.salloc()) as farm:
        until(lambda: len(lines_of("began")) == 3, 90)
        agents("n2")[0].kill()
        until(lambda: len(lines_of("began")) == 4, 90)
        Path("go").touch()
        assert farm.wait(90) == 0
    assert_only_these_began_again(3, "n2")


def set_links(kit, lab, hosts, state):
    kit.run("ip", "-batch", "-", via=lab.login, input="".join(f"link set {host} {state}\n" for host in hosts))


@pytest.mark.parametrize("hosts", [["n3"], ["n2", "n3"]], ids=["one node", "most nodes"])
def test_nodes_that_are_cut_off_freeze_their_lines(kit, lab, hosts):
    """One node is dropped, and used again when it is back. When most are silent, the farm waits for the network."""
    long_lines(3)
    env = {"MPIRUN_KIT_SILENCE": SILENCE}
    with kit.start(kit.tool("mpirun-kit"), *FARM, "-j", 3, via=lab.salloc("-N3", "--no-kill"), env=env) as farm:
        until(lambda: len(lines_of("began")) == 3, 90)
        cut_off = [agents(host)[0].children()[-1] for host in hosts]
        try:
            set_links(kit, lab, hosts, "down")
            until(lambda: all(line.status() == psutil.STATUS_STOPPED for line in cut_off))
            until(lambda: notes("node_lost")) if len(hosts) == 1 else time.sleep(SILENCE / 2)
        finally:
            set_links(kit, lab, hosts, "up")
        if len(hosts) == 1:
            until(lambda: "uses n3 again" in notes("relaunch"), 90)
        until(lambda: all(p.state != psutil.STATUS_STOPPED for p in processes_here()))
        Path("go").touch()
        assert farm.wait(90) == 0
    assert_only_these_began_again(3, *(hosts if len(hosts) == 1 else ()))


def test_a_farm_under_srun_needs_no_mpi(kit, lab):
    Path("no_mpi/mpi4py").mkdir(parents=True)
    Path("no_mpi/mpi4py/__init__.py").write_text("raise ImportError('there is no MPI library')")
    Path("cmds").write_text("hostname; sleep 1\n" * 3)
    done = kit.cli("farm", "cmds", "-j", 3, via=lab.salloc(), env={"PYTHONPATH": os.path.abspath("no_mpi")})
    assert sorted(done.stdout.split()) == ["n1", "n2", "n3"]


@pytest.mark.slow
def test_under_a_launcher_a_dead_agent_costs_only_its_own_line(any_mpi):
    long_lines(3)
    words = any_mpi.tool("mpiexec"), "-n", 3, any_mpi.tool("mpirun-kit"), *FARM
    with any_mpi.start(*words, env={"MPIRUN_KIT_SILENCE": SILENCE}) as launcher:
        until(lambda: len(lines_of("began")) == 3)
        agents()[-1].kill()
        until(lambda: notes("node_lost"))
        Path("go").touch()
        assert launcher.wait(60) == 0
    assert (len(lines_of("began")), sorted(lines_of("ran"))) == (4, ["0", "1", "2"])


def test_sigkill_of_the_coordinator_under_srun_from_the_login_host(any_mpi, lab):
    write_lines(20, 8)
    with any_mpi.start(any_mpi.tool("mpirun-kit"), *FARM, "-j", 6, via=lab.salloc()):
        wait_for(8, 6)
        [coordinator] = copies()
        coordinator.kill()
        assert_nothing_left()
    Path("go").touch()
    any_mpi.cli(*FARM, via=lab.salloc("-N2", "--exclusive"))
    assert_each_ran(20, once=20)


@pytest.mark.parametrize("host", ["n1", "n3"], ids=["the first", "another"])
def test_a_node_that_stops_answering_is_dropped_and_used_again(any_mpi, lab, host):
    write_lines(12, 3)
    env = {"MPIRUN_KIT_SILENCE": SILENCE}
    with any_mpi.start(any_mpi.tool("mpirun-kit"), *FARM, "-j", 3, via=lab.salloc(), env=env) as farm:
        wait_for(3, 3)
        signal_tree(agents(host)[0].parent(), signal.SIGSTOP)
        assert host in until(lambda: notes("node_lost"))[0]
        until(lambda: f"uses {host} again" in notes("relaunch"))
        wait_for(3, 3)
        Path("go").touch()
        assert farm.wait(120) == 0
    assert_each_ran(12, once=12)


def test_post_processing_cut_off_by_the_scheduler(any_mpi, lab):
    """400 lines on 24 slots. One input is corrupt and one line hangs; the job is cancelled and submitted again."""
    lines = [f"{'[ -e go ] || sleep 300 && ' * (n >= 260)}echo product {n // 2} | tee -a ran" for n in range(398)]
    lines = ["echo corrupt input; (exit 9)", *lines, "sleep 300"]
    Path("cmds").write_text("\n".join(lines))
    command = f"{any_mpi.tool('mpirun-kit')} {' '.join(FARM)}"
    first = lab.sbatch(any_mpi, command)
    wait_for(260, 24)
    any_mpi.run("scancel", first, via=lab.login)
    code, log = lab.outcome(first)
    assert (code, "139 left" in log) == (75, True), log
    assert_nothing_left()
    Path("go").touch()
    lines[5] += " # edited"
    Path("cmds").write_text("\n".join(reversed(lines)))
    code, log = lab.outcome(lab.sbatch(any_mpi, command + " -j 9 --timeout 8"))
    assert code == 1, log
    for text in (
        "cmds:1 was stopped at its timeout",
        "cmds:400 exited with status 9",
        "| corrupt input",
        "398 done (259 by",
    ):
        assert text in log
    assert collections.Counter(lines_of("ran")) == {f"product {n}": 2 + (n == 2) for n in range(199)}
    assert any_mpi.cli("status", "state", "--output", 399).stdout == "product 0\n"


def test_the_time_limit_is_learnt_from_slurm(kit, lab):
    code = "from mpirun_kit.plugins.slurm import *; print(Slurm().end_time(os.environ) - time.time())"
    stale = {"SLURM_JOB_END_TIME": int(time.time()) + 60}  # as after an extension
    assert 270 < float(kit.script(code, via=lab.salloc("-N1", "--time=5"), env=stale).stdout) <= 301


HELLO = (
    "-c 'from mpi4py import MPI; import os; os.write(1, f\"{MPI.COMM_WORLD.size} {os.uname().nodename} \".encode())'"
)


@pytest.mark.parametrize("place", ["here", "srun", "mpiexec in a job"])
@pytest.mark.slow
def test_a_line_may_call_mpiexec_or_leave_a_daemon(mpi_install, place, request):
    via = () if place == "here" else request.getfixturevalue("lab").salloc()
    own = f"{mpi_install.tool('mpiexec')} -n 2 {mpi_install.python} {HELLO} > own"
    kit = f"{mpi_install.tool('mpirun-kit')} run -n 2 {mpi_install.python} {HELLO} > kit"
    Path("cmds").write_text(f"hostname > host; {own} && {kit}\nsetsid sleep 300 & echo $! > daemon\n")
    launcher = ("--launcher", mpi_install.launcher) * (place != "srun")
    try:
        mpi_install.cli("farm", "cmds", *launcher, via=via, timeout=100)
    finally:
        subprocess.run(["kill", "-9", *lines_of("daemon")], check=False)
    assert Path("own").read_text().split() == Path("kit").read_text().split() == ["2", *lines_of("host")] * 2


def test_a_wrong_pmi_runs_nothing(lab):
    mpich = install("mpich")
    Path("cmds").write_text("touch ran\n")
    env = {"SLURM_MPI_TYPE": "none"}
    done = mpich.run("srun", "-n2", mpich.tool("mpiserial"), "-m", "cmds", via=lab.salloc(), env=env, expect=2)
    assert "nothing was run" in done.stderr
    assert not os.path.exists("ran")


def test_under_a_launcher_sigterm_records_and_resumes(mpi_install):
    write_lines(10, 4)
    words = (mpi_install.tool("mpiexec"), "-n", 3, mpi_install.tool("mpirun-kit"), *FARM)
    with mpi_install.start(*words) as launcher:
        wait_for(4, 3)
        copies()[-1].send_signal(signal.SIGTERM)
        assert launcher.wait(60) == 75
    Path("go").touch()
    mpi_install.run(*words)
    assert_each_ran(10, once=10)


def test_a_script_that_outlives_its_child_at_the_end_of_a_job_is_not_done(kit, lab):
    """The order in which Slurm may signal: a line's child first, and the agent once the line has exited 0.

    The agent is held meanwhile, so that it learns of both at once however slow this test is.
    """
    Path("cmds").write_text("sleep 300; rm -f scratch\n")
    with kit.start(kit.tool("mpirun-kit"), *FARM, via=lab.salloc("-N1")) as farm:
        wait_for(0, 1)
        time.sleep(1.5)  # for the longest doubt
        [child] = [p for p in processes_here() if p.words == ["sleep", "300"]]
        [agent], [coordinator] = agents(), copies()
        line = child.parent()
        agent.suspend()
        child.terminate()
        until(lambda: not line.is_running())
        coordinator.terminate()
        until(lambda: notes("stopped"))
        agent.resume()
        assert farm.wait(60) == 75
    assert status("state")["done"] == 0


def test_under_a_launcher_farms_follow_each_other_with_few_descriptors(any_mpi):
    """Rank 0 needs no descriptor for each rank, and no farm gets what was meant for the one before."""
    script = """
        import os
        from mpirun_kit.farm import Farm
        for slots in (4, 2, 4):
            with Farm(slots=slots) as farm:
                assert list(farm.map(abs, range(-50, 0))) == list(range(50, 0, -1))
                print(len(os.listdir("/dev/fd")))
    """
    done = any_mpi.script(script, via=[any_mpi.tool("mpiexec"), "-n", 4])
    assert (len(set(done.stdout.split())), done.stderr) == (1, "")


def test_under_a_launcher_no_line_runs_on_a_node_to_avoid(lab):
    """Rank 0 is on the first, and coordinates all the same."""
    mpich = install("mpich")
    Path("cmds").write_text("hostname\n" * 6)
    Path("mark.py").write_text(
        "import os\n"
        "from mpirun_kit.cluster.machine import Machine\n"
        "from mpirun_kit.expr.commands import Target\n"
        "from mpirun_kit.launch.bad_nodes import avoided\n"
        "avoided.add(Machine.find(Target(), dict(os.environ)).job, {'n3': avoided.Mark('out', 'it is bad')})\n"
    )
    farm = f"srun --mpi=pmi2 -N3 -n3 {mpich.tool('mpirun-kit')} farm cmds"
    script = f"{mpich.python} mark.py; MPIRUN_KIT_EXCLUDE=n1 {farm}; {farm} --exclude n2"
    assert mpich.run("sh", "-ec", script, via=lab.salloc()).stdout.split() == ["n2"] * 6 + ["n1"] * 6


@pytest.mark.parametrize(
    ("words", "why"),
    [(["mpirun-kit", "farm"], "No node of"), (["mpiserial", "-m"], "mpiserial uses every rank")],
    ids=["farm", "mpiserial"],
)
def test_under_a_launcher_a_node_that_cannot_be_avoided_is_refused_by_name(any_mpi, words, why):
    Path("cmds").write_text("touch ran\n")
    here = os.uname().nodename
    words = any_mpi.tool("mpiexec"), "-n", 2, any_mpi.tool(words[0]), words[1], "cmds"
    said = any_mpi.run(*words, env={"MPIRUN_KIT_EXCLUDE": here}, expect=2).stderr
    assert why in said and f"{here} (it is excluded)" in said and not os.path.exists("ran")
