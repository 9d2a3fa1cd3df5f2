"""Limits of the machine, and harm to the state folder, fail no healthy task and never give a false success."""

import os
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from support.farms import FARM, SILENCE, copies, wait_for, write_lines
from support.machines import assert_nothing_left, lines_of, needs_root, processes_here, signal_tree, until

from mpirun_kit import InvalidValue, exe, mpi
from mpirun_kit.farm import Farm, run_files, status


def in_shell(kit, before, words, after="", via=(), **options):
    return kit.run(*via, "sh", "-c", f"{before} {shlex.join([kit.tool('mpirun-kit'), *words])} {after}", **options)


def test_more_slots_than_descriptors_run_fewer_at_a_time(kit):
    Path("cmds").write_text("sleep 0.3; true\n" * 80)
    done = in_shell(kit, "ulimit -n 160;", [*FARM, "-j", "80"])
    assert ("80 done" in done.stderr, "limit of open files" in done.stderr) == (True, True)


@pytest.mark.parametrize("closed", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_streams_stop_nothing_and_spoil_no_journal(kit, closed):
    Path("cmds").write_text("echo out\necho err >&2\n")
    in_shell(kit, "", FARM, closed)
    assert (status("state")["done"], kit.cli("status", "state", "--output", 1).stdout) == (2, "out\n")


def test_output_that_cannot_be_written_is_a_failure(kit):
    Path("cmds").write_text("echo out\n")
    assert "No space left" in in_shell(kit, "", FARM, "> /dev/full", expect=1).stderr


def test_a_non_blocking_stream_loses_no_output(kit):
    Path("cmds").write_text("seq 100000\n")
    read, write = os.pipe()
    os.set_blocking(write, False)
    with kit.start(kit.tool("mpirun-kit"), *FARM, stdout=write) as farm, open(read) as reader:
        os.close(write)
        wait_for(done=1, running=0)
        assert (len(reader.readlines()), farm.wait(60)) == (100000, 0)


def test_statuses_are_right_where_the_caller_ignores_sigchld(kit):
    script = """
        import signal
        from mpirun_kit.farm import run_files
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        print([failure.status for failure in run_files("cmds").failures])
    """
    Path("cmds").write_text("true\nexit 3\n")
    assert kit.script(script).stdout == "[3]\n"


def test_a_full_disk_asks_for_a_rerun_until_there_is_room(kit):
    needs_root("a small file system")
    Path("cmds").write_text("".join(f"printf %01000d {n}\n" for n in range(100)))
    farm = f"{kit.tool('mpirun-kit')} farm cmds --state small/state > /dev/null; echo $?"
    script = f"mkdir small; mount -t tmpfs -o size=32k t small; {farm}; {farm}; mount -o remount,size=5m small; {farm}"
    assert kit.run("unshare", "-m", "sh", "-c", script).stdout.split() == ["75", "75", "0"]


def replace(path):
    shutil.copy(path, "copy")
    os.rename("copy", path)


def take_over(path):
    shutil.rmtree("state")
    Path("other").write_text("true\n")
    run_files("other", state="state")


@pytest.mark.parametrize(
    ("harm", "name"),
    [
        (replace, "journal.jsonl"),
        (os.unlink, "journal.jsonl"),
        (lambda path: os.truncate(path, 40), "journal.jsonl"),
        (lambda path: os.truncate(path, 0), "output.log"),
        (take_over, ""),
    ],
)
def test_harm_to_the_state_folder_is_noticed(kit, harm, name):
    Path("cmds").write_text("echo first\nuntil [ -e go ]; do sleep 0.05; done\n")
    with kit.start(kit.tool("mpirun-kit"), *FARM, stderr=subprocess.PIPE) as farm:
        wait_for(done=1, running=1)
        harm(f"state/{name}")
        Path("go").touch()
        errors = farm.communicate(timeout=60)[1]
    assert (farm.returncode, f"state/{name}".rstrip("/") in errors) == (75, True), errors


def test_an_empty_name_for_the_state_folder_is_refused():
    with pytest.raises(InvalidValue, match="name is empty"):
        Farm(state="")
    assert os.listdir() == []


def test_resuming_does_not_grow_the_journal():
    Path("cmds").write_text("".join(f"true {n}\n" for n in range(300)))
    sizes = [run_files("cmds", state="state").done and os.path.getsize("state/journal.jsonl") for _ in range(11)]
    assert (sizes[-1] < 1.2 * sizes[0], status("state")["reused"]) == (True, 300)


def test_a_fork_of_the_caller_keeps_nothing_alive(kit):
    Path("script.py").write_text(
        "import multiprocessing, time\n"
        "from mpirun_kit import exe\n"
        "from mpirun_kit.farm import Farm\n"
        "with Farm(state='state') as farm:\n"
        "    farm.submit(abs, 1).result()\n"
        "    (helper := multiprocessing.get_context('fork').Process(target=time.sleep, args=[200])).start()\n"
        "    farm.add(exe('sh')['-c', f'echo {helper.pid} > helper; exec sleep 200']).result()\n"
    )
    with kit.start(kit.python, "script.py") as caller:
        helper = psutil.Process(int(until(lambda: lines_of("helper"))[0]))
        caller.kill()
        until(lambda: processes_here() == [helper], explain=lambda: str([p.words for p in processes_here()]))
        helper.terminate()
    assert_nothing_left()


def test_an_agent_that_is_killed_as_it_starts_is_replaced(any_mpi):
    Path("cmds").write_text("true\n")
    words = any_mpi.tool("mpirun-kit"), *FARM, "--launcher", any_mpi.launcher
    Path("slow").mkdir()
    Path("slow/sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'agent.serve' in ' '.join(sys.orig_argv) and not os.path.exists('killed'):\n"
        "    open('killed', 'w').write(os.environ['MPIRUN_KIT_SECRET'])\n"
        "    os.kill(os.getpid(), 9)\n"
    )
    done = any_mpi.run(*words, env={"PYTHONPATH": os.path.abspath("slow")})
    assert "1 done" in done.stderr
    assert Path("killed").read_text()[:8] not in done.stderr + Path("state/journal.jsonl").read_text()


def test_the_values_of_variables_are_neither_stored_nor_shown(any_mpi):
    with pytest.raises(Exception, match="TOKEN") as caught, Farm(state="state") as farm:
        farm.add(exe("false").env(TOKEN="hunter2"))
        farm.add(mpi("false").env(TOKEN="hunter2"))
    any_mpi.cli("report", "state", "-o", "report.html")
    shown = str(caught.value) + str(caught.value.__cause__) + any_mpi.cli("status", "state", "--csv").stdout
    assert "hunter2" not in shown + Path("report.html").read_text() + Path("state/journal.jsonl").read_text()


@pytest.mark.slow
def test_a_dropped_node_that_wakes_spoils_nothing(any_mpi):
    write = "rm -f f{0}; echo $PPID >> runs{0}; for k in 1 2 3 4 5; do echo $k >> f{0}; sleep 0.2; done"
    Path("cmds").write_text("".join(write.format(n) + "\n" for n in range(9)) + "until [ -e go ]; do sleep 0.1; done\n")
    words = any_mpi.tool("mpiexec"), "-n", 3, any_mpi.tool("mpirun-kit"), *FARM
    with any_mpi.start(*words, env={"MPIRUN_KIT_SILENCE": SILENCE}) as farm:
        until(lambda: len(list(Path().glob("runs*"))) >= 3)
        rank = {"PMI_RANK": "2", "OMPI_COMM_WORLD_RANK": "2"}.items()
        [agent] = [p for p in copies() if rank & p.variables.items()]
        signal_tree(agent, signal.SIGSTOP)
        wait_for(done=9, running=1)
        recorded = {path: path.read_text() for path in Path().glob("[fr]*")}
        signal_tree(agent, signal.SIGCONT)
        Path("go").touch()
        assert farm.wait(100) == 0
    assert {path: path.read_text() for path in Path().glob("[fr]*")} == recorded
    assert {recorded[Path(f"f{n}")] for n in range(9)} == {"1\n2\n3\n4\n5\n"}


@pytest.mark.slow
def test_a_caller_that_is_suspended_for_long_loses_no_task(kit):
    write_lines(1, gate_from=0)
    with kit.start(kit.tool("mpirun-kit"), *FARM, env={"MPIRUN_KIT_SILENCE": 3}) as farm:
        wait_for(done=0, running=1)
        farm.send_signal(signal.SIGSTOP)
        time.sleep(7)
        Path("go").touch()
        until(Path("ran").exists)
        farm.send_signal(signal.SIGCONT)
        assert farm.wait(60) == 0
    assert "interrupted" not in Path("state/journal.jsonl").read_text()


def test_a_failed_batch_shows_no_value_either(any_mpi):
    script = """
        from mpirun_kit import exe, mpirun, mpiserial, run
        failing = exe("false")["dt=3"].env(TOKEN="hunter2 it's", KEY="hunter2")
        run(mpirun(mpiserial(failing) + mpiserial(exe("false").clearenv().env(KEY="hunter2"))))
    """
    said = any_mpi.script(script).stderr
    assert "KEY=... TOKEN=... false dt=3" in said and "hunter2" not in said


def test_stored_output_that_was_cut_short_is_not_passed_off_as_whole(kit):
    Path("cmds").write_text("seq 100\n")
    kit.cli(*FARM)
    os.truncate("state/output.log", 10)
    assert "has been cut short" in kit.cli("status", "state", "--output", 1, expect=2).stderr
