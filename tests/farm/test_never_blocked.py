"""Readers, callbacks and plugins may wait for as long as they like. The journal, signals and the deadline go on."""

import os
import subprocess
import threading
import time
from concurrent.futures import CancelledError
from pathlib import Path

import psutil
import pytest
from support.farms import FARM, wait_for
from support.machines import assert_nothing_left, until

from mpirun_kit import FarmError, TaskFailed, exe
from mpirun_kit.farm import Actor, Farm, status
from mpirun_kit.farm.engine import transports
from mpirun_kit.plugin import hookimpl, register


@pytest.mark.parametrize("how", ["signal", "deadline"])
@pytest.mark.slow
def test_a_reader_who_has_paused_holds_back_only_the_lines_that_print(kit, how):
    Path("cmds").write_text("yes\n" + "sleep 0.5\n" * 3)
    env = {"MPIRUN_KIT_END_TIME": time.time() + 50} if how == "deadline" else {}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with kit.start(kit.tool("mpirun-kit"), *FARM, "-j", 2, env=env, **streams) as farm:
        wait_for(done=3, running=1)
        assert psutil.Process(farm.pid).memory_info().rss < 200 << 20
        if how == "signal":
            farm.terminate()
        assert farm.wait(60) == 75
    assert_nothing_left()


def test_a_slow_reader_gets_all_the_output(kit):
    Path("cmds").write_text("seq 3000000\n")
    with kit.start(kit.tool("mpirun-kit"), *FARM, stdout=subprocess.PIPE) as farm:
        until(lambda: os.path.exists("state/output.log") and os.path.getsize("state/output.log") > 8 << 20)
        assert farm.communicate(timeout=100)[0] == "".join(f"{n + 1}\n" for n in range(3000000))


def test_output_that_a_paused_reader_never_got_is_a_failure(kit):
    Path("cmds").write_text("seq 100000\n")
    with kit.start(kit.tool("mpirun-kit"), *FARM, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as farm:
        wait_for(done=1, running=0)
        farm.terminate()
        assert farm.wait(60) == 1
        assert "ended before all of its tasks' output had been read" in farm.stderr.read()


@pytest.mark.slow
def test_a_timeout_does_not_count_the_wait_for_a_reader(kit):
    Path("cmds").write_text("head -c 60000000 /dev/zero\n")
    with kit.start(kit.tool("mpirun-kit"), *FARM, "--timeout", 15, stdout=subprocess.PIPE) as farm:
        wait_for(done=0, running=1)
        time.sleep(17)
        assert farm.communicate(timeout=100)[0].count("\0") == 60_000_000
        assert farm.returncode == 0


def test_a_callback_may_wait_for_other_work_and_for_actors():
    class Echo(Actor):
        def handle(self, message):
            return message

    heard, called = [], threading.Event()

    def callback(future):
        heard.extend([future.result(), farm.submit(abs, -2).result(60), farm.ask("Echo", 3).result(60)])
        called.set()

    with Farm(state="state") as farm:
        farm.spawn(Echo)
        first = farm.add(abs, -1, after=[farm.wait_for("go")])
        first.add_done_callback(callback)
        Path("go").touch()
        assert called.wait(100)
    assert heard == [1, 2, 3]


def test_callbacks_have_run_by_the_end_and_one_that_exits_spoils_nothing():
    seen = []
    with Farm() as farm:
        future = farm.wait_for("go")
        future.add_done_callback(lambda _: exit(3))
        future.add_done_callback(lambda _: (time.sleep(0.3), seen.append("slow")))
        Path("go").touch()
    assert seen == ["slow"]


def test_a_plugins_hook_that_waits_holds_up_no_result(own_plugins):
    release = threading.Event()

    class Slow:
        @hookimpl
        def mpirun_kit_event(self, event):
            if event.kind == "failed":
                release.wait(100)

    register(Slow())
    with Farm(state="state") as farm:
        assert farm.add(exe("false")).exception(60)
        assert (farm.submit(abs, -1).result(60), status("state")["done"]) == (1, 1)
        release.set()


def test_a_result_that_cannot_be_unpickled_fails_only_its_own_task_and_those_that_take_it(kit):
    script = """
        import sys
        from mpirun_kit.farm import Farm
        class Leaves:
            def __reduce__(self):
                return sys.exit, (3,)
        class Picky(Exception):
            def __init__(self, a, b):
                super().__init__(a)
        def raises():
            raise ValueError(Leaves())
        with Farm() as farm:
            picky = farm.submit(Picky, 1, 2)
            futures = [farm.submit(Leaves), farm.submit(raises), picky, farm.submit(repr, picky)]
            print(*(type(future.exception()).__name__ for future in futures), farm.submit(abs, -1).result())
            try:
                list(farm.map(lambda _: Leaves(), [0]))
            except Exception as error:
                print(type(error).__name__)
    """
    assert kit.script(script).stdout.split() == ["TaskFailed"] * 4 + ["1", "TaskFailed"]


def test_cancelling_ends_a_task_that_waits_for_its_retry():
    farm = Farm(slots=1)
    first = farm.add(exe("sh")["-c", "until [ -e go ]; do sleep 0.05; done; false"], retries=1)
    until(first.running)
    second = farm.options(priority=1).add(exe("sh")["-c", "touch second; until [ -e end ]; do sleep 0.05; done"])
    Path("go").touch()
    until(Path("second").exists)
    farm.shutdown(wait=False, cancel_futures=True)
    with pytest.raises(CancelledError):
        first.result(60)
    Path("end").touch()
    farm.shutdown()
    assert second.result() == 0


def test_an_error_while_agents_are_replaced_stops_the_farm(monkeypatch):
    def no_fork(*_):
        raise BlockingIOError(11, "Resource temporarily unavailable")

    monkeypatch.setattr(transports.tree, "kill", no_fork)
    with pytest.raises(FarmError, match="temporarily unavailable") as caught, Farm() as farm:
        farm.submit(lambda: os.kill(os.getppid(), 9)).exception(100)
    assert not isinstance(caught.value, TaskFailed)
