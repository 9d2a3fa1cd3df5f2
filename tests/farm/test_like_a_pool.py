"""What runs under ProcessPoolExecutor runs on a farm, with the same answer."""

import contextlib
import fractions
import logging
import os
import time
from concurrent.futures import BrokenExecutor, CancelledError
from pathlib import Path

import pytest
from support.machines import SUPPORT, lines_of, until
from support.terminals import terminal

from mpirun_kit import FarmError, InvalidRunArgument, TaskFailed
from mpirun_kit.farm import Farm, current, status


def test_generated_programs_give_the_same_answers(kit):
    farm, pool = (kit.run(kit.python, SUPPORT / "programs.py", kind, 40).stdout for kind in ("farm", "processes"))
    assert farm.splitlines() == pool.splitlines()
    assert len(set(pool.splitlines())) == 40


def test_a_map_starts_its_earliest_items_first():
    def note(number):
        time.sleep(0.002)
        with open("order", "a") as file:
            print(number, file=file)

    with Farm(slots=2) as farm:
        list(farm.map(note, range(480)))
    order = list(map(int, lines_of("order")))
    assert sorted(order) == list(range(480))
    assert len(set(order[:360]) & set(range(120))) >= 100  # a worker that is held up has a few


def test_results_stream_while_a_later_item_waits():
    def last_waits(number):
        while number == 99 and not os.path.exists("go"):
            time.sleep(0.01)
        return number

    with Farm(slots=1) as farm:
        results = farm.map(last_waits, range(100), timeout=60)
        assert [next(results) for _ in range(99)] == list(range(99))
        Path("go").touch()


def test_a_closure_keeps_no_state_between_calls():
    count, seen = 0, []

    def rebinds(_=None):
        nonlocal count
        count += 1
        return count

    def appends(_=None):
        seen.append(1)
        return len(seen)

    with Farm(slots=1) as farm:
        for function in (rebinds, appends):
            assert [farm.submit(function).result() for _ in range(3)] == list(farm.map(function, range(3))) == [1] * 3


def test_the_order_of_a_dict_is_part_of_its_value():
    for given in ({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"b": 2, "a": 1}):
        with Farm(state="state", shared=given) as farm:
            answers = farm.submit(list, given), farm.submit(dict, **given), farm.submit(lambda: current().shared)
            assert [list(future.result()) for future in answers] == [list(given)] * 3
            assert list(farm.map(list, [given])) == [list(given)]
    assert status("state")["reused"] == 4


def test_an_items_change_of_directory_ends_with_it():
    os.mkdir("below")
    with Farm(slots=1) as farm:
        seen = farm.map(lambda _: (os.getcwd(), os.chdir("below"))[0], range(200))
        assert set(seen) == {os.getcwd()}


def test_a_run_in_another_directory_makes_its_files_there(tmp_path):
    def parent():
        current().add_child(lambda: Path("out").write_text(Path("in").read_text()))

    for job in ("first", "second"):
        (tmp_path / job).mkdir()
        os.chdir(tmp_path / job)
        if job == "second":
            Path("in").write_text(job)
        ending = pytest.raises(TaskFailed, match="FileNotFoundError") if job == "first" else contextlib.nullcontext()
        with ending, Farm(state=tmp_path / "state") as farm:
            farm.add(parent)
    assert (lines_of("out"), status(tmp_path / "state")["reused"]) == (["second"], 0)


def test_tasks_may_use_processes_threads_and_pickle(kit):
    script = """
        import concurrent.futures, dataclasses, multiprocessing, pickle, subprocess
        from mpirun_kit.farm import Farm
        @dataclasses.dataclass
        class Point:
            x: int
        def moved(point):
            return Point(point.x + 1)
        def with_pool(method):
            with multiprocessing.get_context(method).Pool(2) as pool:
                return pool.map(moved, [Point(1)]) == [Point(2)]
        def with_executors():
            with concurrent.futures.ProcessPoolExecutor(1) as one, concurrent.futures.ThreadPoolExecutor(2) as other:
                return one.submit(moved, Point(0)).result() == other.submit(moved, Point(0)).result()
        def with_pickle():
            function, point = pickle.loads(pickle.dumps((moved, Point(1))))
            return function(point) == Point(2) and subprocess.run(["cat"]).returncode == 0
        with Farm() as farm:
            print(*farm.map(with_pool, ["fork", "spawn", "forkserver"]))
            print(farm.submit(with_executors).result(), farm.submit(with_pickle).result())
    """
    assert kit.script(script).stdout.split() == ["True"] * 5


def test_what_an_initializer_does_to_the_scripts_globals_holds(kit):
    script = """
        import multiprocessing, sys
        from mpirun_kit.farm import Farm
        SCALE, OFFSETS, LARGE = 1, {}, bytes(1 << 20)
        def start(scale):
            global SCALE
            SCALE, OFFSETS["first"] = scale, 1
        def work(x):
            return x * SCALE + OFFSETS["first"]
        def with_pool(method):
            with multiprocessing.get_context(method).Pool(1, start, (10,)) as pool:
                return pool.map(work, [2])[0]
        with Farm(slots=1) as farm:
            print(*farm.map(with_pool, ["spawn", "forkserver", "fork"]))
            print(farm.submit(lambda: LARGE and with_pool("fork")).result())
        with Farm(slots=1, shared=10, setup=start) as farm:
            print(farm.submit(work, 2).result(), farm.submit(lambda: sys.argv[1]).result())
    """
    assert kit.script(script, 21).stdout.split() == ["21"] * 6


def test_the_size_is_told_as_dask_reads_it():
    with Farm(slots=2) as farm:
        assert farm.slots == farm._max_workers == 2


def test_a_failed_setup_breaks_the_executor():
    with pytest.raises(BrokenExecutor, match="ZeroDivisionError") as caught, Farm(setup=lambda _: 1 / 0) as farm:
        farm.submit(abs, 1).result()
    assert isinstance(caught.value, FarmError)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_map_takes_settings():
    def second_time(number):
        first = not os.path.exists(f"tried{number}")
        Path(f"tried{number}").touch()
        return 1 / 0 if first and number % 2 else os.environ["OMP_NUM_THREADS"]

    with Farm(slots=2) as farm:
        assert list(farm.options(retries=1, cpus=2, memory="10M").map(second_time, range(6))) == ["2"] * 6
        assert farm.options(cpus=2).submit(os.getenv, "OMP_NUM_THREADS").result() == "2"
        limited = farm.options(timeout=4).map(time.sleep, [100, 0])
        with pytest.raises(TimeoutError):
            next(limited)
        assert list(limited) == [None]
        with pytest.raises(InvalidRunArgument, match="takes no outputs="):
            farm.options(outputs="a").map(abs, [1])
        with pytest.raises(InvalidRunArgument, match="Did you mean 'memory'"):
            farm.options(memroy="1G")
        assert farm.add(dict, memory=1, inputs=2).result() == {"memory": 1, "inputs": 2}


def test_a_cancelled_map_starts_no_more_items():
    def gated(number):
        Path(f"began{number}").touch()
        while not os.path.exists("go"):
            time.sleep(0.01)
        return number

    with Farm(slots=1, state="state") as farm:
        results = farm.map(gated, range(1000))
        until(Path("began0").exists)
        results.cancel()
        until(lambda: status("state")["cancelled"] == 999)
        Path("go").touch()
        assert next(results) == 0
        with pytest.raises(CancelledError):
            next(results)
    assert [path.name for path in Path().glob("began*")] == ["began0"]


@pytest.mark.parametrize("is_read", [False, True])
def test_a_failure_may_be_read_after_shutdown_but_not_never(kit, is_read):
    script = f"""
        from mpirun_kit.farm import Farm
        farm = Farm(slots=1)
        failed = farm.submit(int, "x")
        farm.shutdown()
        {"failed.exception()" * is_read}
    """
    assert ("ValueError" in kit.script(script, expect=0 if is_read else 1).stderr) != is_read


def test_a_higher_priority_starts_first():
    with Farm(slots=1) as farm:
        listener = farm.wait_for("go")
        for priority in (0, -1, 5, 1):
            farm.options(priority=priority, after=listener).submit(os.system, f"echo {priority} >> order")
        Path("go").touch()
    assert lines_of("order") == ["5", "1", "0", "-1"]


def test_records_reach_the_scripts_handlers_once(kit):
    Path("library.py").write_text(
        "import logging\nlog = logging.getLogger('library')\nlog.addHandler(logging.FileHandler('library.log'))\n"
    )
    script = """
        import logging, library
        from mpirun_kit.farm import Farm
        log = logging.getLogger("post")
        def post(hour):
            log.debug("hidden")
            log.info("f%03d", hour, extra={"unpicklable": (n for n in ())})
            library.log.warning("from the library")
            try:
                1 / 0
            except ZeroDivisionError:
                log.exception("caught")
        with Farm() as farm:
            logging.basicConfig(level=logging.INFO, filename="run.log", format="%(name)s %(levelname)s %(message)s")
            farm.submit(post, 6).result()
            print(open("run.log").read())
    """
    done = kit.script(script)
    assert done.stdout.splitlines()[:3] == ["post INFO f006", "library WARNING from the library", "post ERROR caught"]
    assert ("ZeroDivisionError" in done.stdout, done.stderr) == (True, "")
    assert lines_of("library.log") == ["from the library"]


def test_a_number_in_a_record_stays_one(caplog):
    def score():
        logging.getLogger("score").warning("done", extra={"error": fractions.Fraction(1, 4)})

    with Farm() as farm:
        farm.submit(score)
    assert logging.Formatter("%(error).2f").format(caplog.records[0]) == "0.25"


def test_progress_is_shown_on_a_terminal_only(kit):
    Path("job.py").write_text(
        "import time\nfrom mpirun_kit.farm import Farm\nwith Farm(slots=1) as f: list(f.map(time.sleep, [0.3] * 5))"
    )
    with terminal() as screen, kit.start(kit.python, "job.py", stderr=screen.fd) as job:
        screen.wait_for(b"/5 [")
        assert job.wait(60) == 0
    assert kit.run(kit.python, "job.py").stderr == ""
