"""An attempt that is cut short leaves no result, and nothing that would spoil the next."""

import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support.farms import FARM
from support.machines import assert_nothing_left, lines_of, until

from mpirun_kit import ActorError, FarmError, TaskFailed, exe
from mpirun_kit.farm import Actor, Farm, current, status


def test_an_item_that_returns_early_at_its_own_handlers_word_has_no_result():
    def integrate(_):
        told = []
        signal.signal(signal.SIGTERM, lambda *_: told.append(True))
        Path("pid.new").write_text(str(os.getpid()))
        os.rename("pid.new", "pid")
        while not told:
            time.sleep(0.01)
        return "half"

    with Farm("state", slots=1) as farm:
        with pytest.raises(TimeoutError):
            list(farm.options(timeout=2).map(integrate, [1]))
        for start in (lambda: farm.submit(integrate, 2).result, lambda: farm.map(integrate, [3]).__next__):
            Path("pid").unlink(missing_ok=True)
            result = start()
            os.kill(int(until(lambda: lines_of("pid"))[0]), signal.SIGTERM)  # as a scheduler does
            with pytest.raises(TaskFailed, match="SIGTERM"):
                result()
    assert status("state")["done"] == 0


def test_a_handler_that_a_task_leaves_is_not_the_next_tasks():
    with Farm(slots=1) as farm:
        farm.submit(lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN) and None).result()
        assert farm.submit(lambda: callable(signal.getsignal(signal.SIGTERM))).result()


def test_a_program_that_a_function_waits_for_gets_its_grace():
    model = "trap 'sleep 0.5; touch saved; exit' TERM; echo $PPID > pid; while :; do sleep 0.05; done"
    with Farm(slots=1) as farm:
        future = farm.submit(subprocess.run, ["sh", "-c", model])
        os.killpg(int(until(lambda: lines_of("pid"))[0]), signal.SIGTERM)
        assert future.exception()
    assert Path("saved").exists()


@pytest.mark.parametrize("kind", ["command", "function"])
def test_what_a_dead_attempt_left_is_stopped_before_the_retry(kind):
    first = "sleep 300 & echo $! > orphan; kill -9 $0"
    text = f"if pid=$(cat orphan); then ! grep -qs '(sleep) [^Z]' /proc/$pid/stat; else {first}; fi"
    with Farm(slots=1) as farm:
        if kind == "command":
            farm.add(exe("sh")["-c", text.replace("$0", "$$")], retries=1)
        else:
            farm.add(lambda: subprocess.check_call(["sh", "-c", text, str(os.getpid())]), retries=1)
    assert_nothing_left(5)


def test_a_resume_waits_for_the_lines_of_a_run_that_was_killed(kit):
    saving = "trap 'sleep 2; echo stopped > product; exit 1' TERM; touch began; while :; do sleep 0.05; done"
    Path("cmds").write_text(f"if [ -e began ]; then echo whole > product; else {saving}; fi\n")
    with kit.start(kit.tool("mpirun-kit"), *FARM) as farm:
        until(Path("began").exists)
        until(lambda: '"nodes"' in Path("state/journal.jsonl").read_text())
        farm.kill()
    kit.cli(*FARM)
    assert_nothing_left()
    assert lines_of("product") == ["whole"]


def test_half_an_output_behind_a_link_is_put_aside():
    os.mkdir("com")
    os.symlink("com/f006", "f006")
    model = exe("sh")["-c", "sleep 0.1; echo record >> f006; [ -e tried ] || { touch tried; exit 1; }"]
    with Farm() as farm:
        farm.options(outputs="f006").add(model, retries=1)
    assert (lines_of("com/f006"), os.path.islink("f006")) == (["record"], True)


def test_the_reader_of_a_marker_that_a_retry_writes_again_runs_again():
    bad = "echo bad > f0; touch f0.done; until [ -e post ]; do sleep 0.05; done; exit 1"
    model = exe("sh")["-c", f"if [ -e post ]; then echo good > f0; touch f0.done; else {bad}; fi"]

    def run():
        with Farm("state", slots=2) as farm:
            marker = farm.wait_for("f0.done", until=farm.add(model, retries=1))
            farm.add(exe("cp")["f0", "post"], after=[marker])

    with pytest.raises(TaskFailed, match=r"f0\.done changed after"):
        run()
    run()
    assert (lines_of("post"), status("state")["reused"]) == (["good"], 1)


def test_a_file_that_grows_after_its_reader_has_ended_fails_the_run():
    Path("f0").write_text("1")
    with pytest.raises(TaskFailed, match="f0 changed after"), Farm() as farm:
        farm.add(lambda path: Path(path).read_text(), farm.wait_for("f0")).result()
        time.sleep(1)
        Path("f0").write_text("12")


def test_a_fork_of_a_task_is_refused_what_it_cannot_do():
    def in_a_fork(how):
        def attempt():
            try:
                current().add_child(abs, 1) if how == "add" else current().send("anyone", 1)
            except FarmError as error:
                Path(how).write_text(str(error))

        process = multiprocessing.get_context("fork").Process(target=attempt)
        process.start()
        process.join()

    with Farm() as farm:
        for how in ("add", "send"):
            farm.submit(in_a_fork, how)
    assert all("that a task has forked" in Path(how).read_text() for how in ("add", "send"))


def test_a_failed_ask_that_nobody_reads_fails_the_farm():
    class Writer(Actor):
        def handle(self, message):
            return os._exit(3) if message == "die" else 1 / 0

    with pytest.raises(ZeroDivisionError), Farm() as farm:
        farm.spawn(Writer).ask("divide")
    with pytest.raises(ActorError, match="is dead"), Farm() as farm:
        farm.spawn(Writer).ask("die")


def test_what_the_script_has_sent_comes_before_the_messages_of_a_later_task():
    class Table(Actor):
        rows = ()

        def handle(self, message):
            self.rows += (message,)
            return self.rows

    for _ in range(3):
        with Farm("state") as farm:
            table = farm.spawn(Table)
            table.send("header")
            farm.submit(lambda: current().send("Table", "row")).result()
            assert table.ask("end").result() == ("header", "row", "end")
