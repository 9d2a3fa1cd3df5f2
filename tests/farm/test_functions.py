"""``Farm`` as an executor."""

import concurrent.futures as cf
import ctypes
import itertools
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import psutil
import pytest
from support.machines import assert_nothing_left, lines_of, processes_here, until

from mpirun_kit import CommandTimeout, FarmError, InvalidRunArgument, InvalidValue, TaskFailed, Watch
from mpirun_kit.farm import Farm, current, status


def helpers():
    """Made here so that they travel by value: workers cannot import a test module."""

    def mark(*words, file="ran"):
        with open(file, "a") as out:
            out.write(" ".join(map(str, words)) + "\n")

    def wait_for(name):
        while not os.path.exists(name):
            time.sleep(0.01)

    return mark, wait_for


mark, wait_for = helpers()


def test_it_is_an_executor():
    offset = 10
    with Farm(slots=2) as farm:
        assert isinstance(farm, cf.Executor)
        futures = [farm.submit(lambda n, timeout: n + timeout + offset, n, timeout=1) for n in range(50)]
        assert sorted(future.result() for future in cf.as_completed(futures)) == list(range(11, 61))
        assert not cf.wait(futures, timeout=0).not_done
        assert list(farm.map(pow, range(5000), itertools.repeat(2))) == [n * n for n in range(5000)]
        assert list(farm.map(abs, [])) == []
        assert [len(each) for each in farm.map(bytes, [1, 5000, 2, 3_000_000])] == [1, 5000, 2, 3_000_000]
    with pytest.raises(RuntimeError, match="shut down"):
        farm.submit(abs, 1)
    assert_nothing_left(0.5)


def test_cancellation_reaches_tasks_that_an_agent_has_queued():
    with Farm(slots=1) as farm:
        cf.wait([farm.submit(abs, n) for n in range(50)])
        running, queued = farm.submit(wait_for, "go"), [farm.submit(mark, n) for n in range(3)]
        dependant = farm.add(mark, "dependant", after=queued[0])
        until(running.running)
        assert [future.cancel() for future in (running, queued[0], queued[2])] == [False, True, True]
        assert len(cf.wait([queued[0], queued[2], dependant], timeout=60).done) == 3
        Path("go").touch()
    assert lines_of("ran") == ["1"]
    assert "was cancelled" in str(dependant.exception())


def test_shutdown_can_cancel_what_has_not_started():
    farm = Farm(slots=1)
    running, rest, mapped = (
        farm.submit(wait_for, "go"),
        [farm.submit(mark, n) for n in range(5)],
        farm.map(mark, range(5)),
    )
    until(running.running)
    farm.shutdown(wait=False, cancel_futures=True)
    until(lambda: all(future.cancelled() for future in rest))
    Path("go").touch()
    farm.shutdown()
    assert (running.result(), lines_of("ran")) == (None, [])
    with pytest.raises(cf.CancelledError):
        next(mapped)


@pytest.mark.parametrize("buffersize", [None, 4])
def test_a_map_finishes_although_it_is_never_read(buffersize):
    with Farm(slots=2) as farm:
        farm.map(mark, (n for n in range(100)), buffersize=buffersize)
    assert sorted(map(int, lines_of("ran"))) == list(range(100))


def test_buffersize_bounds_the_reading_of_an_endless_input():
    source = itertools.count()
    with Farm(slots=2) as farm:
        assert list(itertools.islice(farm.map(abs, source, buffersize=16), 100)) == list(range(100))
    assert next(source) <= 116


def test_a_cancelled_map_does_not_end_as_if_its_input_had():
    with Farm() as farm:
        results = farm.map(abs, range(100), buffersize=1)
        assert next(results) == 0
        results.cancel()
        with pytest.raises(cf.CancelledError):
            list(results)


def test_a_slow_item_does_not_hold_its_batch():
    with Farm(slots=2, state="state") as farm:
        results = farm.map(lambda n: wait_for("go") if n == 5 else n, range(2000), timeout=100)
        until(lambda: status("state")["done"] == 1999)
        Path("go").touch()
        assert list(results)[4:7] == [4, None, 6]


def test_each_kind_of_failure_fails_one_task():
    def outcome(n):
        return {1: lambda: 1 / 0, 2: lambda: ctypes.string_at(0), 3: threading.Lock, 4: lambda: os._exit(0)}.get(
            n, lambda: n
        )()

    expected = [(ZeroDivisionError, "division"), (TaskFailed, "SIGSEGV"), (TaskFailed, "result that cannot be pickled")]
    expected += [(TaskFailed, "exited with status 0"), (TaskFailed, "cannot be pickled")]
    inputs = [0, 1, 2, 3, 4, threading.Lock(), 6]
    with Farm(slots=1) as farm:
        futures = [farm.submit(outcome, n) for n in inputs]
        for results in (map(cf.Future.result, futures), farm.map(outcome, inputs)):
            assert next(results) == 0
            for kind, message in expected:
                with pytest.raises(kind, match=message):
                    next(results)
            assert next(results) == 6
        assert "in <lambda>" in str(futures[1].exception().__cause__)
        assert all(future.exception() for future in futures[1:6])
        assert isinstance(farm.add(time.sleep, 300, timeout=0.2).exception(), CommandTimeout)
        assert farm.submit(abs, -1).result() == 1


def test_leaving_raises_for_failures_that_nobody_retrieved():
    with (
        pytest.raises(
            TaskFailed, match=r"(?s)3 tasks failed.*int\('x'\) raised ValueError.*map\(int\)#1\[0\]"
        ) as caught,
        Farm() as farm,
    ):
        farm.submit(int, "x")
        farm.map(int, "ab")
        late = farm.submit(time.sleep, 0.3)
    assert late.done()
    assert isinstance(caught.value.__cause__, ValueError)


def test_shared_setup_and_teardown():
    def setup(shared):
        mark("setup", os.getpid())
        return shared["base"] + 1

    with Farm(
        slots=2, shared={"base": 1}, setup=setup, teardown=lambda local: mark("teardown", os.getpid(), local)
    ) as farm:
        seen = set(farm.map(lambda _: (os.getpid(), current().shared["base"], current().local), range(300)))
    assert {values[1:] for values in seen} == {(1, 2)}
    pids = [line.split()[1] for line in lines_of("ran") if line.startswith("setup")]
    assert sorted(lines_of("ran")) == sorted(
        [f"setup {pid}" for pid in set(pids)] + [f"teardown {pid} 2" for pid in pids]
    )


@pytest.mark.parametrize("hook", ["setup", "teardown"])
def test_a_failing_hook_ends_the_farm_with_its_traceback(hook):
    with (
        pytest.raises(FarmError, match=rf"(?s){hook} raised KeyError.*Traceback.*<lambda>"),
        Farm(**{hook: lambda _: {}["k"]}) as farm,
    ):
        farm.submit(abs, 1)


def test_misuse_is_refused():
    with pytest.raises(FarmError, match="inside a farm's task"):
        current()
    with pytest.raises(InvalidValue, match="picklable"):
        Farm(shared=threading.Lock())
    with Farm() as farm:
        farm.add(abs, 1, key="k")
        for call in (
            lambda: farm.add(abs, 1, key="k"),
            lambda: farm.add(abs, 1, cpus=0),
            lambda: farm.map(abs, [], buffersize=0),
        ):
            with pytest.raises(InvalidValue):
                call()
        for call in (lambda: farm.add("ls"), lambda: farm.add(abs, 1, after=["k"])):
            with pytest.raises(InvalidRunArgument):
                call()


RESUMABLE = """
    import dataclasses, sys
    from mpirun_kit.farm import Farm, current

    @dataclasses.dataclass
    class Point:
        x: int

    def mark(name):
        with open("ran", "a") as file:
            print(name, file=file)

    def work(name, value):
        mark(name)
        return Point(len(value) + current().shared{edit})

    def use(point):
        mark("use")
        return isinstance(point, Point)

    with Farm(state="state", shared={shared}) as farm:
        first = farm.submit(work, "first", {{"a", "b", "c", "{letter}"}})
        keyed = farm.add(work, "keyed", "", key="vouched")
        used = farm.add(use, first, retries={retries})
        big = farm.submit(bytes, 100_000)
        items = list(farm.map(work, "xyz", ["1", "{letter}", "333"]))
        assert first.result() == Point(4 + {shared}) and used.result() and len(big.result()) == 100_000
        assert items == [Point(n + {shared}) for n in (1, 1, 3)]
"""


def test_a_rerun_does_only_what_changed(kit):
    settings, seeds = {"shared": 0, "letter": "d", "edit": "", "retries": 0}, itertools.count()

    def rerun(**changes):
        settings.update(changes)
        Path("ran").write_text("")
        said = kit.script(RESUMABLE.format(**settings), env={"PYTHONHASHSEED": next(seeds)}).stderr
        return " ".join(sorted(lines_of("ran"))), said

    assert rerun()[0] == "first keyed use x y z"
    assert rerun(retries=1) == ("", "")
    assert rerun(letter="e")[0] == "first use y"
    ran, said = rerun(edit=" + 0")
    assert (ran, "its code changed" in said) == ("first use x y z", True)
    assert rerun(shared=5)[0] == "first keyed use x y z"
    assert os.path.getsize("state/journal.jsonl") < 50_000
    os.unlink("state/results.bin")
    assert "results.bin is missing or damaged" in rerun()[1]


def test_a_closures_values_are_inputs():
    for factor in (2, 3):
        with Farm(state="state") as farm:
            assert farm.add(lambda: factor, key="k").result() == next(farm.map(lambda _: factor, [0])) == factor  # noqa: B023


SWEEP = """
    import os
    from mpirun_kit.farm import Farm, current
    for round in range(2):
        with Farm(shared=bytes(20_000_000)) as farm:
            place = lambda _: (__import__("time").sleep(0.05), os.uname().nodename, os.getppid())[1:]
            places = set(farm.map(place, range(60)))
            print(len({host for host, _ in places}), len(places), farm.submit(lambda: len(current().shared)).result())
"""


def test_the_same_script_under_mpiexec(mpi_install):
    via = (mpi_install.tool("mpiexec"), "-n", 3)
    assert mpi_install.script(SWEEP, via=via).stdout == "1 3 20000000\n" * 2


def test_the_same_script_under_sbatch(mpi_install, lab):
    import textwrap

    Path("script.py").write_text(textwrap.dedent(SWEEP))
    assert lab.outcome(lab.sbatch(mpi_install, f"{mpi_install.python} script.py", "-N3", "-n3")) == (
        0,
        "3 3 20000000\n" * 2,
    )


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 75), (signal.SIGINT, -signal.SIGINT)])
def test_an_interrupt_stops_everything(kit, number, code):
    script = "import signal, time; from mpirun_kit.farm import Farm; signal.signal(2, signal.default_int_handler)\n"
    script += "with Farm('state') as farm: farm.submit(abs, 1).result(); farm.submit(time.sleep, 300)"
    with kit.start(kit.python, "-c", script) as caller:
        until(lambda: os.path.exists("state/journal.jsonl") and (now := status("state"))["done"] == now["running"] == 1)
        caller.send_signal(number)
        assert caller.wait(60) == code
    assert (status("state")["outcome"], status("state")["pending"]) == ("stopped", 1)
    assert_nothing_left(0.5)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["submit", "map"])
@pytest.mark.filterwarnings("ignore:Oversubscribed")
def test_speculation_reruns_a_straggler_a_bounded_number_of_times(how):
    def slow_at_first(_):
        mark("try")
        while len(Path("ran").read_text().split()) < 3 or not os.path.exists("go"):
            time.sleep(0.02)
        return "won"

    with Farm(slots=4, speculate=2) as farm:
        results = (
            farm.map(slow_at_first, [0]) if how == "map" else map(cf.Future.result, [farm.submit(slow_at_first, 0)])
        )
        until(lambda: len(lines_of("ran")) == 3)
        time.sleep(1.6)
        Path("go").touch()
        assert list(results) == ["won"]
    assert len(lines_of("ran")) == 3


def test_the_first_result_wins_and_the_straggler_is_stopped():
    def stuck_once():
        first = not os.path.exists("ran")
        mark("try")
        time.sleep(300 * first)
        return first

    with Farm(slots=2, speculate=True) as farm:
        assert farm.submit(stuck_once).result(100) is False
    assert_nothing_left(0.5)


def test_a_function_takes_its_globals_as_they_are_at_each_submit(kit):
    script = """
        import math
        from mpirun_kit.farm import Farm
        def read(): return repr((VALUE, math.floor(1.5)))
        with Farm(slots=1) as farm:
            futures = []
            for VALUE in (1, 1, True, 0.0, -0.0):
                futures.append(farm.submit(read))
            VALUE = []
            for _ in range(2):
                VALUE.append(0)
                futures.append(farm.submit(read))
            print(*(future.result()[1:-4] for future in futures), sep=";")
    """
    assert kit.script(script).stdout == "1;1;True;0.0;-0.0;[0];[0, 0]\n"


@pytest.mark.parametrize(
    "waiting", ["sys.exit(run_files('cmds').returncode)", "Farm().add(exe('sh')['cmds']).result()"]
)
def test_sigterm_is_heard_whichever_thread_takes_it(kit, waiting):
    Path("cmds").write_text("touch started; exec sleep 300\n")
    script = f"""
        import os, signal, sys, threading, time
        from mpirun_kit import exe
        from mpirun_kit.farm import Farm, run_files
        def take():
            while not os.path.exists("started"):
                time.sleep(0.05)
            signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
        threading.Thread(target=take, daemon=True).start()
        {waiting}
    """
    kit.script(script, expect=75, timeout=60)


def test_workers_are_forked_and_share_no_random_state(kit):
    """The kit is imported once for a node. A sitecustomize that counts Pythons shows it."""
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import os; os.write(os.open('pythons', os.O_WRONLY | os.O_APPEND), b'.')")
    Path("pythons").touch()
    script = """
        import os, random, time
        from mpirun_kit.farm import Farm

        def draw(_):
            open(f"up.{os.getpid()}", "w").close()
            while sum(name.startswith("up.") for name in os.listdir()) < 6:
                time.sleep(0.01)
            return random.random()

        with Farm(slots=6) as farm:
            print(len({future.result() for future in [farm.submit(draw, n) for n in range(6)]}))
    """
    assert kit.script(script, env={"PYTHONPATH": "site"}).stdout == "6\n"
    assert Path("pythons").read_text() == "..."  # the script, the agent and the workers' parent


def test_the_death_of_the_workers_parent_costs_nothing():
    with Farm(slots=2) as farm:
        first = farm.submit(os.getpid).result()
        waiting = farm.submit(os.system, "until [ -e go ]; do sleep 0.05; done")
        [server] = [
            each
            for each in psutil.Process(first).parent().children()
            if each.pid != first and "fork_server" in " ".join(each.cmdline())
        ]
        server.kill()
        assert farm.add(os.getpid, cpus=1).result() != first
        Path("go").touch()
        assert waiting.result() == 0


@pytest.fixture
def leave_a_fork():
    def leave(work):
        """As a daemon does, it leaves its parent, its session and its descriptors."""
        if not os.fork():
            os.setsid()
            if not os.fork():
                os.closerange(0, 1000)
                Path("pid").write_text(str(os.getpid()))
                work()
            os._exit(0)

    return leave


def test_a_timeout_ends_a_fork_that_has_left_its_worker(leave_a_fork):
    def task():
        leave_a_fork(lambda: time.sleep(60))
        time.sleep(60)

    with Farm(slots=1) as farm:
        assert "timeout" in str(farm.add(task, timeout=4).exception())
        assert int(Path("pid").read_text()) not in [each.pid for each in processes_here()]


def test_a_timeout_spares_the_fork_of_another_worker(leave_a_fork):
    def task():
        leave_a_fork(lambda: (wait_for("go"), Path("spared").touch()))
        wait_for("spared")

    with Farm(slots=2) as farm:
        other = farm.add(task, timeout=60)
        until(Path("pid").exists)
        assert "timeout" in str(farm.add(time.sleep, 60, timeout=0.2).exception())
        Path("go").touch()
        other.result()


@pytest.mark.slow
def test_a_watch_sees_the_work_of_a_fork_that_has_left_its_worker(leave_a_fork):
    def compute():
        end = time.monotonic() + 6
        while time.monotonic() < end:
            pass

    def task():
        leave_a_fork(compute)
        time.sleep(6)

    with Farm(slots=2) as farm:
        working = farm.add(task, watch=Watch(2, on_hang="kill"))
        idle = farm.add(time.sleep, 6, watch=Watch(2, on_hang="kill"))
        assert (working.exception(), "was stopped" in str(idle.exception())) == (None, True)


SAVING = """
    trap 'sleep 0.5; seq 50000 && touch saved; exit' TERM
    until grep -q '^State:.S' /proc/$PPID/status; do sleep 0.05; done  # the function is waiting
    echo $PPID > pid; while :; do sleep 0.05; done
"""


@pytest.mark.parametrize("wait", [subprocess.check_output, subprocess.check_call])
def test_a_function_is_stopped_as_soon_as_its_program_has_saved_its_state(wait):
    def task():
        try:
            wait(["sh", "-c", SAVING])
            mark("went on")
        finally:
            mark("finally", os.path.exists("saved"))

    with Farm(slots=1) as farm:
        future = farm.submit(task)
        os.killpg(int(until(lambda: lines_of("pid"))[0]), signal.SIGTERM)
        assert "SIGTERM" in str(future.exception())
    assert lines_of("ran") == ["finally True"]


def test_a_program_in_the_background_does_not_keep_a_function_from_stopping():
    def task():
        helper = subprocess.Popen(["sh", "-c", "trap : TERM; echo $PPID > pid; while :; do sleep 0.05; done"])
        try:
            mark("began")
            time.sleep(300)
        finally:
            helper.kill()
            mark("finally")

    with Farm(slots=1) as farm:
        future = farm.submit(task)
        until(lambda: lines_of("ran"))
        os.killpg(int(until(lambda: lines_of("pid"))[0]), signal.SIGTERM)
        assert "SIGTERM" in str(future.exception(60))
    assert lines_of("ran") == ["began", "finally"]


def test_a_daemon_that_holds_a_programs_pipe_does_not_cost_a_stopped_function_its_finally():
    def task():
        try:
            subprocess.run("setsid sleep 60 & echo $PPID > pid; sleep 60", shell=True, capture_output=True, check=False)
        finally:
            Path("saved").touch()

    with Farm(slots=1) as farm:
        assert "timeout" in str(farm.add(task, timeout=2).exception())
    assert (os.path.exists("pid"), os.path.exists("saved")) == (True, True)
