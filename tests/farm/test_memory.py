"""Reservations of memory, what tasks used, and large values."""

import csv
import io
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support.machines import lines_of

from mpirun_kit import InvalidValue, MPITooManyRanks, TaskFailed, exe
from mpirun_kit.farm import Farm, run_files, status
from mpirun_kit.farm.wire import blobs

MB = 1 << 20


@pytest.fixture
def small_node():
    Path("site.yaml").write_text("version: 1\nmemory: 1G\n")
    return "site.yaml"


def test_tasks_that_do_not_fit_together_take_turns(kit, small_node):
    Path("cmds").write_text("echo in >> log; sleep 0.3; echo out >> log\n" * 3)
    kit.cli("farm", "cmds", "-j", 2, "--memory", "600M", "--site", small_node, "--state", "state")
    assert lines_of("log") == ["in", "out"] * 3
    kit.cli("report", "state", "-o", "report.html")
    assert "free memory" in Path("report.html").read_text()


def test_what_can_never_fit_is_refused_when_it_is_added(small_node):
    with Farm(site=small_node) as farm:
        with pytest.raises(MPITooManyRanks, match=r"2G of memory on one node.*1G of memory"):
            farm.options(memory="2G").add(exe("true"))
        with pytest.raises(InvalidValue, match="with its unit"):
            farm.options(memory=4)
    Path("cmds").write_text("true\n")
    with pytest.raises(MPITooManyRanks, match="Each line can never fit"):
        run_files("cmds", memory="2G", site=small_node)


def test_each_task_has_its_own_peak_and_cpu_time(kit):
    def uses(megabytes, seconds):
        held, until = b"x" * (megabytes * MB), time.process_time() + seconds
        while time.process_time() < until:
            pass
        return len(held)

    with Farm(state="state", slots=1) as farm:
        farm.submit(uses, 300, 0.5)
        farm.submit(abs, 1)
        farm.add(exe(kit.python)["-c", "b'x' * (200 << 20)"])
    rows = list(csv.DictReader(io.StringIO(kit.cli("status", "state", "--csv").stdout)))
    assert [int(row["peak_memory"]) // (100 * MB) for row in rows] == [3, 0, 2]
    assert [float(row["cpu_seconds"]) >= 0.49 for row in rows[:2]] == [True, False]
    [kind] = [each for each in status("state")["kinds"] if each["kind"] == "uses"]
    assert 1.2 * kind["peak_memory"] <= int(kind["suggested_memory"].rstrip("M")) * MB < 1.5 * kind["peak_memory"]
    assert f"ask for {kind['suggested_memory']}" in kit.cli("status", "state").stdout
    kit.cli("report", "state", "-o", "report.html")
    page = Path("report.html").read_text()
    assert (f"<td>{kind['suggested_memory']}</td>" in page, f">{Path(kit.python).name}#1</code>" in page) == (
        True,
        True,
    )


def test_a_subprocess_counts_though_its_worker_has_run_a_larger_one():
    def fill(megabytes):
        subprocess.run([sys.executable, "-c", f"b'x' * ({megabytes} << 20)"], check=True)

    with Farm(state="state", slots=1) as farm:
        farm.submit(fill, 250).result()
        farm.submit(lambda: fill(200)).result()
    assert min(kind["peak_memory"] for kind in status("state")["kinds"]) > 200 << 20


def test_an_mpi_task_knows_its_nodes_memory(any_mpi):
    script = """
        from mpirun_kit import mpi
        from mpirun_kit.farm import Farm
        with Farm() as farm:
            farm.add(mpi("true").memory("10M"))
    """
    assert "memory" not in any_mpi.script(script).stderr


def test_a_large_value_is_stored_once_and_seen_to_change():
    data = bytearray(os.urandom(5 * MB))
    for _ in range(2):
        with Farm(state="state") as farm:
            data[-1] = 1
            copies = [farm.submit(bytes, data) for _ in range(4)]
            data[-1] = 2
            last = farm.submit(lambda value: value[-1], data)
            chained = farm.submit(lambda value: value[-1], copies[0])
            assert [copy.result()[-1] for copy in copies] + [last.result(), chained.result()] == [1, 1, 1, 1, 2, 1]
            assert list(farm.map(lambda value: value[-2:], [data] * 2)) == [data[-2:]] * 2
        assert 5 * MB < os.path.getsize("state/results.bin") < 6 * MB
    assert status("state")["reused"] == 8


def test_queued_arguments_do_not_fill_the_callers_memory(monkeypatch):
    monkeypatch.setattr(blobs, "IN_MEMORY", 20 * MB)
    data, me = bytearray(5 * MB), psutil.Process()
    with Farm(slots=1) as farm:
        view, before, futures = farm.options(after=farm.wait_for("go")), me.memory_info().rss, []
        for number in range(40):
            data[0] = number
            futures.append(view.submit(lambda value: value[0], data))
        grown = me.memory_info().rss - before
        Path("go").touch()
        assert [future.result() for future in futures] == list(range(40))
    assert grown < 80 * MB


def test_arrays_cross_mpi_whole_and_writable(any_mpi):
    script = """
        from mpirun_kit.farm import Farm
        import array, os, time
        def doubled(values):
            values[0] += 1
            time.sleep(0.2)
            return values * 2, os.getpid()
        values = bytearray(os.urandom(20 << 20))
        values[0] = 0
        with Farm() as farm:
            results = [future.result() for future in [farm.submit(doubled, values) for _ in range(4)]]
        values[0] = 1
        print(all(result == values * 2 for result, _ in results), len({pid for _, pid in results}))
    """
    assert any_mpi.script(script, via=[any_mpi.tool("mpiexec"), "-n", 2]).stdout == "True 2\n"


@pytest.mark.skipif(not os.environ.get("MPIRUN_KIT_TEST_HUGE"), reason="it needs 10 GB: set MPIRUN_KIT_TEST_HUGE=1")
def test_a_result_over_two_gigabytes_crosses_mpi(any_mpi):
    script = """
        import os, time
        from mpirun_kit.farm import Farm
        def hold():
            while not os.path.exists("go"):
                time.sleep(0.1)
        with Farm(state="state") as farm:
            farm.submit(hold)  # rank 0
            result = farm.submit(lambda: b"ab" * (1100 << 20)).result()
            open("go", "w").close()
        print(len(result), result[-2:])
    """
    assert any_mpi.script(script, via=[any_mpi.tool("mpiexec"), "-n", 2]).stdout == f"{2200 << 20} b'ab'\n"


@pytest.mark.slow
def test_the_peak_is_that_of_all_a_tasks_processes_together():
    hold = f"{sys.executable} -c 'import time; block = b\"x\" * 50_000_000; time.sleep(6)'"
    with Farm(state="state") as farm:
        farm.add(exe("sh")["-c", f"for n in 1 2 3 4; do {hold} & done; wait"])
    assert 200_000_000 < status("state")["kinds"][0]["peak_memory"] < 300_000_000


def test_neither_a_worker_nor_the_caller_grows_with_an_optimisers_rounds(kit):
    script = """
        import functools, gc, os, psutil
        from mpirun_kit.farm import Farm
        def size(*_):
            return psutil.Process().memory_info().rss >> 20
        def step():
            return len(FIELD) and size()
        sizes = []
        with Farm(slots=1) as farm:
            for _ in range(35):
                FIELD = os.urandom(2 << 20)
                list(farm.map(functools.partial(size, bytearray(FIELD)), [1]))
                gc.collect()
                sizes.append((farm.submit(step).result(), size()))
        print(*(late - early for early, late in zip(sizes[4], sizes[-1])))
    """
    assert max(map(int, kit.script(script).stdout.split())) < 20


def test_an_item_that_kills_its_worker_on_arrival_fails():
    def limit(_):
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (8 << 20),) * 2)

    with Farm(slots=1, setup=limit) as farm, pytest.raises(TaskFailed):
        list(farm.map(len, [os.urandom(16 << 20)], timeout=60))
