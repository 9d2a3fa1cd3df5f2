"""Tasks that name their files, waits for a file, and forgetting."""

import os
import threading
import time
from pathlib import Path

import pytest
from support.file_tasks import copy
from support.machines import lines_of, until

from mpirun_kit import InvalidValue, TaskFailed, TaskSkipped, exe
from mpirun_kit.farm import Farm, current, run_files, status


@pytest.fixture(autouse=True)
def short_lag(clean, monkeypatch):
    monkeypatch.setenv("MPIRUN_KIT_FILE_LAG", "0.5")


def step(farm, source, target):
    return farm.options(inputs=[source], outputs=[target]).add(copy, source, target)


def ran():
    names = sorted(lines_of("ran"))
    Path("ran").unlink(missing_ok=True)
    return names


def night():
    with Farm(state="state") as farm:
        step(farm, "forcing", "member")
        step(farm, "member", "mean")
        step(farm, "terrain", "grid")
    return ran()


def test_exactly_what_a_changed_or_missing_file_touches_runs_again(capfd):
    for name in ("forcing", "terrain"):
        Path(name).write_text("old")
    assert (night(), night()) == (["grid", "mean", "member"], [])
    Path("forcing").write_text("new!")
    assert (night(), Path("mean").read_text()) == (["mean", "member"], "new!")
    assert "its input forcing changed" in capfd.readouterr().err
    os.unlink("grid")
    assert night() == ["grid"]
    assert "its output grid is missing" in capfd.readouterr().err
    os.utime("terrain", (1, 1))
    assert night() == []
    Path("grid").write_text("edited")
    assert (night(), night()) == (["grid"], [])


def test_a_reader_that_is_added_just_before_its_maker_still_runs_after_it(monkeypatch):
    monkeypatch.setenv("MPIRUN_KIT_FILE_LAG", "60")
    Path("forcing").write_text("new")
    with Farm() as farm:
        step(farm, "member", "mean")
        step(farm, "forcing", "member")
    assert lines_of("ran") == ["member", "mean"]


def test_children_name_files_too():
    def parent():
        for source, target in (("member", "mean"), ("forcing", "member")):
            current().options(inputs=source, outputs=target).add_child(copy, source, target)

    for text, expected in (("a", ["mean", "member"]), (None, []), ("bb", ["mean", "member"])):
        if text:
            Path("forcing").write_text(text)
        with Farm(state="state") as farm:
            farm.add(parent)
        assert ran() == expected
    assert Path("mean").read_text() == "bb"


def test_files_that_are_not_as_declared_fail_by_name():
    Path("stale").touch()
    with Farm() as farm:
        idle = farm.options(outputs=["out.nc"]).add(exe("true"))
        with pytest.raises(InvalidValue, match=r"cannot make .*out\.nc, since exe\('true'\) does"):
            farm.options(outputs=["./out.nc"]).add(abs, 1)
        cases = [
            (idle, TaskFailed, "did not make its output out.nc"),
            (step(farm, "out.nc", "later"), TaskSkipped, "did not make"),
            (farm.options(outputs="stale").add(abs, 1), TaskFailed, "stale, of which only an older version is there"),
            (step(farm, "typo.nml", "never"), TaskFailed, "lacks its input typo.nml"),
        ]
        for future, kind, message in cases:
            with pytest.raises(kind, match=message):
                future.result()


def test_an_output_may_show_late(monkeypatch):
    monkeypatch.setenv("MPIRUN_KIT_FILE_LAG", "60")
    with Farm() as farm:
        made = farm.options(outputs="late").add(exe("touch")["ended"])
        until(Path("ended").exists)
        farm.submit(abs, 1).result()
        Path("late").touch()
        assert made.result(60) == 0


def test_a_thousand_waits_hold_no_slot_and_cost_a_listing_a_round(monkeypatch):
    calls = []
    for name, real in (("stat", os.stat), ("listdir", os.listdir)):

        def counting(path, *more, name=name, real=real, **keywords):
            calls.extend([(name, threading.current_thread().name)] * ("hours" in str(path) and "f999" not in str(path)))
            return real(path, *more, **keywords)

        monkeypatch.setattr(os, name, counting)
    os.mkdir("hours")
    with Farm(slots=1) as farm:
        waits = [farm.wait_for(f"hours/f{hour:03}") for hour in range(1000)]
        assert farm.submit(abs, -1).result(60) == 1
        Path("hours/f999").touch()
        assert waits.pop().result(60) == "hours/f999"
        calls.clear()
        until(lambda: len(calls) >= 3)
        idle = list(calls)
        farm.shutdown(cancel_futures=True)
    assert set(idle) == {("listdir", "mpirun_kit files")}
    assert len(idle) < 100
    assert all(wait.cancelled() for wait in waits)


def test_a_wait_fails_at_its_timeout_or_when_its_maker_ends():
    with Farm() as farm:
        forecast = farm.add(exe("touch")["f000"])
        assert farm.wait_for("f000", until=forecast).result() == "f000"
        with pytest.raises(TaskFailed, match="ended, and made no f006"):
            farm.wait_for("f006", until=forecast).result()
        late = farm.wait_for("f012", timeout=0.2)
        with pytest.raises(TaskSkipped, match="f012 did not appear within 200 ms"):
            farm.add(abs, 1, after=late).result()
        assert isinstance(late.exception(), TimeoutError)


def cycle():
    def forecast():
        time.sleep(0.5)
        copy("forcing", "f000")

    with Farm(state="state", slots=2) as farm:
        model = farm.options(inputs="forcing").add(forecast)
        farm.add(copy, farm.wait_for("f000", until=model), "product")
    return ran()


def test_a_file_of_the_last_forecast_is_not_taken_for_the_new_one(kit):
    Path("forcing").write_text("old")
    assert (cycle(), cycle()) == (["f000", "product"], [])
    Path("forcing").write_text("new!")
    assert (cycle(), Path("product").read_text()) == (["f000", "product"], "new!")
    kit.cli("forget", "state", "forecast")
    assert (cycle(), cycle()) == (["f000", "product"], [])
    kit.cli("report", "state", "--run", 1, "-o", "report.html")
    assert "a file: wait_for(f000)#1" in Path("report.html").read_text()


def hours(command, count=2):
    """What the products hold, or why there is none."""
    with Farm(state="state", slots=2) as farm:
        model = farm.options(inputs="forcing").add(exe("sh")["-c", command])
        waits = [farm.wait_for(f"f{hour}", until=model) for hour in range(count)]
        products = [farm.add(lambda path: Path(path).read_text(), wait) for wait in waits]
        model.exception()
        return [str(product.exception() or product.result()) for product in products]


EACH_HOUR = "sleep 0.5; for h in $(cat forcing); do cp forcing new; mv new f$h || exit; done"


def test_a_forecast_that_restarts_need_not_write_its_first_hours_again():
    Path("forcing").touch()
    restarts = "if test -e f0; then printf b > f1; else printf a > f0; false; fi"
    assert "did not succeed, and made no f1" in hours(restarts)[1]
    assert hours(restarts) == ["a", "b"]


def test_a_file_from_other_inputs_never_counts_until_it_is_touched():
    Path("forcing").write_text("0 1")
    hours(EACH_HOUR)
    Path("forcing").write_text("0")
    for _ in range(2):
        first, second = hours(EACH_HOUR)
        assert first == "0" and "ended, and made no new f1. The one that is there is older" in second
    Path("f1").touch()
    assert hours(EACH_HOUR) == ["0", "0 1"]


def test_a_file_from_another_command_does_not_count():
    Path("forcing").touch()
    hours("printf a > new; mv new f0", count=1)
    time.sleep(0.1)
    first, second = hours("printf b > new; mv new f1")
    assert "made no new f0" in first and second == "b"


def test_a_wait_lasts_until_the_maker_of_its_file_ends():
    def run():
        with Farm(state="state", slots=2) as farm:
            slowly = exe("sh")["-c", "sleep 0.5; cp forcing new; mv new f0"]
            farm.options(inputs="forcing", outputs="f0").add(slowly).add_done_callback(lambda made: made.exception())
            read = farm.add(lambda path: Path(path).read_text(), farm.wait_for("f0", timeout=100))
            return str(read.exception() or read.result())

    for text in ("old", "new!"):
        Path("forcing").write_text(text)
        assert run() == text
    os.unlink("forcing")
    os.unlink("f0")
    assert "did not succeed, and made no f0" in run()


def test_a_file_is_the_same_through_a_link_to_the_working_directory(tmp_path):
    os.makedirs("lustre/case")
    os.symlink("lustre", "scratch")
    os.chdir("scratch/case")
    with Farm() as farm:
        farm.options(outputs="out/f0").add(exe("mkdir")["-p", "out/f0"])
        with pytest.raises(InvalidValue, match="Give each file one maker"):
            farm.options(outputs=tmp_path / "scratch/case/out/f0").add(abs, 1)


@pytest.mark.parametrize(("named", "late"), [("folder/file", False), ("folder", True)])
def test_a_reader_runs_again_after_the_maker_of_its_folder(named, late):
    for text in ("old", "new!"):
        Path("forcing").write_text(text)
        with Farm(state="state") as farm:
            slowly = exe("sh")["-c", "sleep 0.5; mkdir -p folder; cp forcing folder/file"]
            producer = farm.options(inputs="forcing", outputs="folder").add(slowly)
            if late:
                producer.result()
            assert farm.options(inputs=named).add(Path("folder/file").read_text).result() == text


def test_a_change_in_place_is_made_once_though_an_earlier_task_reads_the_file():
    Path("analysis").write_text("1")
    for _ in range(2):
        with Farm(state="state") as farm:
            farm.options(inputs="analysis").add(exe("true")).result()
            farm.options(inputs="analysis", outputs="analysis").add(exe("printf")["+1"] >> "analysis")
    assert (Path("analysis").read_text(), status("state")["reused"]) == ("1+1", 2)


def test_a_link_that_is_made_again_is_a_new_output():
    Path("terrain").touch()
    for _ in range(2):
        with Farm() as farm:
            assert farm.options(outputs="fort.11").add(exe("ln")["-sf", "terrain", "fort.11"]).result() == 0


def test_forget_repeats_a_task_and_what_came_after_it(kit):
    for name in ("forcing", "terrain"):
        Path(name).touch()
    night()
    assert "no task 'cpy', so nothing was forgotten" in kit.cli("forget", "state", "copy#3", "cpy", expect=2).stderr
    assert kit.cli("forget", "state", "copy#1").stdout == (
        "The next run repeats 2 tasks: copy(source='forcing', target='member'), copy(source='member', target='mean')\n"
    )
    assert "forgotten since" in kit.cli("status", "state").stdout
    assert (night(), night()) == (["mean", "member"], [])


def test_forget_takes_lines_and_maps(kit):
    Path("cmds").write_text("echo 1 >> ran\necho 2 >> ran\nwait\necho 4 >> ran\n")
    for expected in (["1", "2", "4"], ["2", "4"]):
        run_files("cmds", state="lines")
        assert ran() == expected
        kit.cli("forget", "lines", 2)
    for _ in range(2):
        with Farm(state="state") as farm:
            list(farm.map(abs, range(5)))
        assert status("state")["reused"] == 0
        kit.cli("forget", "state", "map(abs)#1")
