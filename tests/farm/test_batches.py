"""Short calls reach a worker in batches, and each still has its own result, output, files and fate."""

import contextlib
import os
import signal
import time
from concurrent.futures import CancelledError
from pathlib import Path

import pytest
from support.farms import agents
from support.machines import lines_of, until

from mpirun_kit import TaskFailed
from mpirun_kit.farm import Actor, Farm, current, results, status
from mpirun_kit.farm.report.history import replay

MANY = 1500
ODD = range(701, MANY, 97)  # by then the batches are long


def test_a_crash_fails_only_its_own_call_and_no_other_runs_twice():
    def call(number):
        os.write(current().local, b"%d\n" % number)
        if number in ODD:
            os._exit(3)
        return number

    with Farm(slots=2, setup=lambda _: os.open("ran", os.O_WRONLY | os.O_CREAT | os.O_APPEND)) as farm:
        futures = [farm.submit(call, number) for number in range(MANY)]
        failed = [number for number, each in enumerate(futures) if isinstance(each.exception(), TaskFailed)]
    assert failed == list(ODD)
    assert sorted(map(int, lines_of("ran"))) == list(range(MANY))


def test_output_and_logs_belong_to_the_call_that_made_them():
    def call(number):
        if number in ODD:
            print(number, end="") if number % 2 else os.write(2, b"%d\n" % number)
        if number - 1 in ODD:
            current().log(number)

    with Farm("state", slots=2) as farm:
        for number in range(MANY):
            farm.submit(call, number)
    history, output = replay("state"), Path("state/output.log").read_bytes()
    printed = {row.name: output[at : at + size] for row in history.rows.values() for at, size, _ in row.output or ()}
    assert printed == {f"call(number={number})": b"%d\n" % number for number in ODD}
    logged = {history.rows[note.id].name: note.message for note in history.notes if note.kind == "log"}
    assert logged == {f"call(number={number + 1})": str(number + 1) for number in ODD}


def test_a_file_counts_only_for_the_call_that_read_it():
    def call(number):
        return Path("input").read_text() if number in ODD else number

    for text in ("old", "newer"):
        Path("input").write_text(text)
        with Farm("state", slots=2) as farm:
            futures = [farm.submit(call, number) for number in range(MANY)]
        assert [each.result() for each in futures] == [text if number in ODD else number for number in range(MANY)]
    assert [row.add.number - 1 for row in replay("state").rows.values() if not row.reused] == list(ODD)


def test_large_results_children_and_mail_among_small_ones():
    class Total(Actor):
        heard = 0

        def handle(self, message):
            self.heard += message
            return self.heard

    def call(number):
        if number - 1 in ODD:
            current().send("Total", 1)
        return bytes(100_000) if number in ODD else current().add_child(abs, -number) if number % 3 else number

    with Farm("state", slots=2) as farm:
        total = farm.spawn(Total)
        futures = [farm.submit(call, number) for number in range(MANY)]
        assert [each.result() for each in futures] == [bytes(100_000) if n in ODD else n for n in range(MANY)]
        assert total.ask(0).result() == len(ODD)


@pytest.fixture
def held_at():
    def call(number, last):
        while number == last and not os.path.exists("go"):
            Path("held").touch()
            time.sleep(0.02)
        return number

    return call


def test_short_calls_do_not_wait_behind_a_long_one(held_at):
    with Farm(slots=2) as farm:
        futures = [farm.submit(held_at, number, ODD[0]) for number in range(MANY)]
        until(lambda: sum(each.done() for each in futures) == MANY - 1)
        assert futures[ODD[0]].running()
        Path("go").touch()


def test_a_call_behind_a_running_one_can_be_cancelled(held_at):
    with Farm(slots=1) as farm:
        futures = [farm.submit(held_at, number, ODD[0]) for number in range(MANY)]
        until(lambda: os.path.exists("held"))
        assert [each.cancel() for each in futures[ODD[0] - 1 : ODD[0] + 2]] == [False, False, True]
        Path("go").touch()
    with pytest.raises(CancelledError):
        futures[ODD[0] + 1].result()


def test_a_stop_keeps_the_calls_that_had_ended(held_at):
    with pytest.raises(KeyboardInterrupt), Farm("state", slots=1) as farm:
        for number in range(MANY):
            farm.submit(held_at, number, ODD[0])
        until(lambda: os.path.exists("held"))
        raise KeyboardInterrupt
    assert [each.value for each in results("state")] == list(range(ODD[0]))


@pytest.mark.slow
@pytest.mark.parametrize("item", [1, -0.0, float("nan"), 10**30, 1j, "text", "\udc80", "long" * 20, b"\0", None, True])
def test_an_item_of_any_atom_is_resumed_and_a_long_text_is_not_stored(item):
    for items in ([item], [2, item]):
        with Farm("state", slots=1) as farm:
            assert list(farm.map(lambda each: type(each).__name__, items))[-1] == type(item).__name__
    assert replay("state").maps[0].items.reused == 1
    assert all(b"long" * 20 not in path.read_bytes() for path in Path("state").iterdir())


@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.parametrize("end", ["raise", "crash"])
def test_what_a_failed_item_wrote_is_set_aside_but_not_from_a_shared_file(retries, end):
    def item(number):
        for name in (f"product{number}", "shared"):
            print(number, file=open(name, "a"), flush=True)
        if number == 1 and not os.path.isdir("tried"):
            os.mkdir("tried")
            os._exit(3) if end == "crash" else 1 / 0

    for _ in range(2 - retries):
        with contextlib.suppress(TaskFailed), Farm("state", slots=1) as farm:
            farm.options(retries=retries).map(item, range(3))
    assert [lines_of(f"product{number}") for number in range(3)] == [["0"], ["1"], ["2"]]
    assert (lines_of(".product1.unfinished"), set(lines_of("shared"))) == (["1"], {"0", "1", "2"})


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_what_an_item_had_appended_when_its_farm_ended_is_set_aside(kit, number):
    Path("job.py").write_text(
        "import os, time; from mpirun_kit.farm import Farm\n"
        "def item(name):\n"
        "    print(name, file=open(name, 'a'), flush=True)\n"
        "    time.sleep(60 * (name == 'b' and 'stop' in os.getenv('MPIRUN_KIT_WAY', '')))\n"
        "with Farm('state', slots=1) as farm: farm.map(item, 'abc')"
    )
    with kit.start(kit.python, "job.py", env={"MPIRUN_KIT_WAY": "stop"}) as script:
        until(lambda: lines_of("b") and '"item":1' in Path("state/journal.jsonl").read_text())
        script.send_signal(number)
        script.wait(30)
    kit.run(kit.python, "job.py")
    assert [lines_of(name) for name in "abc"] == [["a"], ["b"], ["c"]]


def test_a_map_that_is_stopped_keeps_its_finished_items(kit):
    text = """
        import os, signal
        from mpirun_kit.farm import Farm, current
        script = os.getpid() if not os.path.exists("state") else 0
        def item(number):
            os.write(current().local, b"%d\\n" % number)
            if number == 5000 and script:
                os.kill(script, signal.SIGTERM)
        with Farm("state", slots=1, setup=lambda _: os.open("ran", os.O_WRONLY | os.O_CREAT | os.O_APPEND)) as farm:
            farm.map(item, range(1_000_000))
    """
    kit.script(text, expect=75)
    assert 0 <= len(lines_of("ran")) - status("state")["done"] <= 1


def test_a_call_among_like_ones_gets_what_has_changed_and_is_known_in_any_order(kit):
    text = """
        import os, sys, warnings
        from mpirun_kit.farm import Farm
        SCALE = 1
        def call(number):
            warnings.warn("cold", RuntimeWarning) if number == 9 else None
            return SCALE * number, os.path.basename(os.getcwd()) == "inner", os.getenv("PDY")
        os.makedirs("inner", exist_ok=True)
        with Farm("state", slots=1) as farm:
            for change in "", "SCALE = 2", "os.chdir('inner')", "os.environ['PDY'] = '1'":
                exec(change)
                for number in map(int, sys.argv[1]):
                    assert farm.submit(call, number).result() == call(number)
            warnings.simplefilter("error", RuntimeWarning)
            assert isinstance(farm.submit(call, 9).exception(), RuntimeWarning)
    """
    kit.script(text, "123")
    kit.script(text, "321")
    assert status("state")["reused"] == 12


def test_what_an_item_had_appended_when_its_agent_died_is_set_aside():
    def item(name):
        print(name, file=open(name, "a"), flush=True)
        if name == "b" and not os.path.isdir("tried"):
            os.mkdir("tried")  # which is no saved state
            time.sleep(60)

    with Farm("state", slots=1) as farm:
        farm.map(item, "abc")
        until(lambda: '"item":1' in Path("state/journal.jsonl").read_text())
        [agent] = agents()
        os.kill(agent.pid, signal.SIGKILL)
    assert [lines_of(name) for name in "abc"] == [["a"], ["b"], ["c"]]
