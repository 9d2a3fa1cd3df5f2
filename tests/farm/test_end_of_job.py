"""A farm that its job's end stops, or whose script fails."""

import os
import time
from pathlib import Path

import pytest
from support.farms import FARM, long_lines
from support.machines import assert_nothing_left, lines_of, until

from mpirun_kit.farm import Farm, current, status

PRELUDE = "import itertools, time\nfrom mpirun_kit import *\nfrom mpirun_kit.farm import Farm, current\n"


def ending_in(seconds):
    return {"MPIRUN_KIT_END_TIME": time.time() + seconds}


@pytest.mark.parametrize(
    "body",
    [
        "with Farm() as farm: farm.submit(time.sleep, 300)",
        "with Farm() as farm: farm.submit(time.sleep, 300).result()",
        "with Farm() as farm: list(farm.map(time.sleep, [300]))",
        "farm = Farm(); farm.submit(time.sleep, 300); farm.shutdown()",
        "Farm().submit(time.sleep, 300); log = open('log', 'w'); log.write('buffered')",
    ],
)
def test_a_script_that_the_clock_stops_exits_75(kit, body):
    said = kit.script(PRELUDE + body, env=ending_in(3), expect=75).stderr
    assert "before the allocation ends" in said and "Traceback" not in said
    assert "buffered" not in body or lines_of("log") == ["buffered"]


def test_a_failure_that_only_the_exit_finds_is_in_the_status(kit):
    assert "ValueError" in kit.script(PRELUDE + "Farm().submit(int, 'x')", expect=1).stderr


SAVING = """
def model():
    print(current().time_left, file=open("left", "w"))
    try:
        time.sleep(300)
    finally:
        time.sleep(6)
        open("function", "w").close()
def swallows(_):
    try:
        time.sleep(300)
    except BaseException:
        return "half a result"
script = "trap 'sleep 6; touch $0; exit 0' TERM; while :; do sleep 0.1; done"
with Farm("state", slots=4, grace="1m") as farm:
    farm.submit(model)
    farm.map(swallows, [1])
    farm.add(exe("sh")["-c", script, "command"])
    farm.add(mpi("sh")["-c", script, "rank"])
"""


@pytest.mark.slow
def test_grace_gives_every_kind_of_task_time_to_save_its_state(any_mpi):
    said = any_mpi.script(PRELUDE + SAVING, env=ending_in(85), expect=75).stderr
    assert {"function", "command", "rank"} <= set(os.listdir())
    assert 0 < float(lines_of("left")[0]) < 25
    assert "4 tasks were cut off after" in said
    assert (status("state")["done"], status("state")["failed"], status("state")["cut_off"]) == (0, 0, 4)
    any_mpi.cli("report", "state", "-o", "report.html")
    assert "<b>4</b>cut off, after" in Path("report.html").read_text()
    assert_nothing_left()


@pytest.mark.slow
def test_the_summary_says_how_much_was_cut_off(kit):
    Path("cmds").write_text("trap 'touch saved' TERM; sleep 300 & wait\n")
    said = kit.cli(*FARM, "--grace", "10m", env=ending_in(615), expect=75).stderr
    assert ("1 line was cut off after" in said, os.path.exists("saved")) == (True, True)


def test_with_no_end_there_is_no_time_left():
    with Farm() as farm:
        assert farm.submit(lambda: current().time_left).result() is None


def test_a_job_that_was_suspended_asks_for_its_end_again(kit, lab):
    long_lines(2)
    job = lab.sbatch(kit, f"{kit.tool('mpirun-kit')} {' '.join(FARM)} --grace 30", "-t1", "-N2", "-n2")
    until(lambda: len(lines_of("began")) == 2)
    kit.run("scontrol", "suspend", job, via=lab.login)
    time.sleep(32)
    kit.run("scontrol", "resume", job, via=lab.login)
    time.sleep(1)
    Path("go").touch()
    code, log = lab.outcome(job)
    assert (code, len(lines_of("began"))) == (0, 2), log


@pytest.mark.parametrize("line", ["farm.wait_for('never')", "farm.map(abs, itertools.count(), buffersize=4)"])
def test_an_exception_comes_out_past_work_that_would_never_end(kit, line):
    body = f"""
with Farm() as farm:
    endless = {line}
    farm.add(exe("touch")["read"], after=[farm.wait_for("made")])
    farm.add(exe("sh")["-c", "sleep 0.5; touch made"])
    raise ValueError("a slip")
"""
    assert "a slip" in kit.script(PRELUDE + body, expect=1).stderr
    assert os.path.exists("read")
