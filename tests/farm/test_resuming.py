"""What makes finished work run again, what does not, and how the user overrules that."""

import os
import shutil
import stat
import tarfile
import time
from pathlib import Path

import pytest
from support.machines import lines_of

from mpirun_kit.farm import Farm, results, run_files, status


def ran():
    names = sorted(lines_of("ran"))
    Path("ran").unlink(missing_ok=True)
    return names


def posts():
    assert run_files("cmds", state="state").returncode == 0
    return ran()


@pytest.fixture
def case(clean, monkeypatch):
    Path("post.sh").write_text("#!/bin/sh\necho $1 $PDY >> ran\n")
    os.chmod("post.sh", 0o755)
    Path("cmds").write_text("./post.sh a\n./post.sh b\necho other >> ran\n")
    monkeypatch.setenv("PDY", "20261225")
    assert posts() == ["a 20261225", "b 20261225", "other"]


def mend():
    Path("post.sh").write_text("#!/bin/sh\necho $1 mended >> ran\n")


def test_a_variable_counts_only_for_the_lines_that_name_it(case, monkeypatch, capfd):
    monkeypatch.setenv("UNNAMED", "1")
    assert posts() == []
    monkeypatch.setenv("PDY", "20261226")
    assert (posts(), posts()) == (["a 20261226", "b 20261226"], [])
    assert capfd.readouterr().err.count("the variable PDY changed") == 1


def test_an_edited_script_runs_again_and_a_touched_one_does_not(case):
    os.utime("post.sh", (1, 1))
    assert posts() == []
    mend()
    assert (posts(), posts()) == (["a mended", "b mended"], [])


def test_a_dry_run_says_what_would_run_and_changes_nothing(case, kit):
    mend()
    before = {path: path.read_bytes() for path in Path("state").iterdir()}
    said = kit.cli("farm", "cmds", "--state", "state", "--dry-run", env={"PDY": "20261225"}).stdout
    assert ("./post.sh a" in said, "post.sh changed" in said, "echo other" in said) == (True, True, False)
    assert ({path: path.read_bytes() for path in Path("state").iterdir()}, ran()) == (before, [])


def test_a_dry_run_leaves_a_half_made_output_where_it_is():
    Path("cmds").write_text("echo half > out; false  # outputs: out\n")
    run_files("cmds", state="state")
    assert run_files("cmds", state="state", dry_run=True).pending == 1
    assert (lines_of("out"), os.path.exists(".out.unfinished")) == (["half"], False)


def test_a_dry_run_lists_the_reader_of_a_file_that_would_be_made():
    Path("cmds").write_text("echo 1 > a  # outputs: a\ncp a b  # inputs: a\n")
    summary = run_files("cmds", state="state", dry_run=True)
    assert (summary.returncode, len(summary.would_run)) == (0, 2)


def test_a_dry_run_counts_all_of_a_long_map(capfd):
    with Farm("state", dry_run=True) as farm:
        farm.map(abs, range(5000))
    assert "5,000 tasks would run" in "".join(capfd.readouterr())


def test_finished_work_can_be_kept_whatever_changed(case, kit):
    mend()
    kit.cli("farm", "cmds", "--state", "state", "--keep-done", env={"PDY": "20261225"})
    assert (ran(), posts()) == ([], [])


def test_a_case_that_has_been_through_tar_repeats_nothing(case, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    with tarfile.open(elsewhere / "case.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(".", "case")
    shutil.unpack_archive(elsewhere / "case.tar", elsewhere)
    os.chdir(elsewhere / "case")
    assert posts() == []


def test_the_state_is_closed_to_other_users_and_holds_no_variables_value(case):
    with Farm(state="calls") as farm:
        farm.submit(bytes, 100_000)
    for path in ("state/journal.jsonl", "calls/journal.jsonl", "calls/results.bin"):
        assert not os.stat(path).st_mode & stat.S_IRWXO, path
    assert b'20261225"' not in Path("state/journal.jsonl").read_bytes()


SWEEP = """
    import sys
    from concurrent.futures import as_completed

    import physics
    from mpirun_kit.farm import Farm

    def member(kappa):
        with open("ran", "a") as file:
            print(kappa, file=file)
        return physics.flux(kappa)

    physics.GRAVITY = int(sys.argv[1])
    values = list(map(int, sys.argv[2:]))
    with Farm(state="state") as farm:
        first = [farm.submit(member, kappa) for kappa in values]
        print(sorted(done.result() for done in as_completed(first)), list(farm.map(member, [-n for n in values])))
"""
PHYSICS = "GRAVITY = 0\n\n\ndef flux(kappa):\n    return kappa * GRAVITY\n"


@pytest.fixture
def sweep(kit):
    def run(*words):
        return kit.script(SWEEP, *words, env={"PYTHONDONTWRITEBYTECODE": 1}).stdout.strip(), ran()

    Path("physics.py").write_text(PHYSICS)
    assert run(10, 1, 2) == ("[10, 20] [-10, -20]", ["-1", "-2", "1", "2"])
    return run


def test_a_value_at_the_front_of_a_sweep_costs_only_itself(sweep):
    assert sweep(10, 3, 1, 2) == ("[10, 20, 30] [-30, -10, -20]", ["-3", "3"])


def test_a_modules_code_and_settings_count_and_its_comments_do_not(sweep):
    Path("physics.py").write_text(f"# The flux.\n{PHYSICS}")
    assert sweep(10, 1, 2)[1] == []
    assert sweep(9, 1, 2)[0] == "[9, 18] [-9, -18]"
    Path("physics.py").write_text(PHYSICS.replace("*", "+"))
    assert sweep(9, 1, 2)[0] == "[10, 11] [8, 7]"


def test_an_item_can_be_forgotten_and_results_read_by_name(sweep, kit):
    found = {each.name: each.value for each in results("state")}
    assert found == {f"member(kappa={kappa})": 10 * kappa for kappa in (1, 2, -1, -2)}
    kit.cli("forget", "state", "member(kappa=-2)")
    assert sweep(10, 1, 2)[1] == ["-2"]


def test_a_result_that_no_longer_unpickles_is_made_again(kit):
    script = """
        import importlib, sys
        from mpirun_kit.farm import Farm

        def make():
            return importlib.import_module(open("home").read()).Field()

        with Farm(state="state") as farm:
            print(type(farm.submit(make).result()).__module__)
    """
    for module in ("before", "after"):
        Path("before.py").unlink(missing_ok=True)
        Path(f"{module}.py").write_text("class Field:\n    pass\n")
        Path("home").write_text(module)
        assert kit.script(script).stdout == f"{module}\n"


def test_an_actor_hears_once_from_each_task_whether_it_is_reused_or_retried(kit):
    script = """
        import os
        from mpirun_kit.farm import Actor, Farm, current

        class Total(Actor):
            total = 0

            def handle(self, message):
                self.total += message
                return self.total

        def count(number):
            current().send("total", number)
            if number == 100 and not os.path.exists("tried"):
                os.mkdir("tried")
                raise OSError

        with Farm(state="state") as farm:
            total = farm.spawn(Total, name="total")
            list(farm.map(count, range(10)))
            farm.add(count, 100, retries=1).result()
            print(total.ask(0).result())
    """
    assert [kit.script(script).stdout for _ in range(2)] == ["145\n", "145\n"]
    assert status("state")["reused"] == 11


def test_a_retry_does_not_pass_with_half_an_output(monkeypatch):
    def model():
        if not os.path.exists("tried"):
            os.mkdir("tried")
            Path("out.nc").write_text("half")
            raise OSError

    monkeypatch.setenv("MPIRUN_KIT_FILE_LAG", "0.2")
    with Farm() as farm:
        assert "did not make its output" in str(farm.options(outputs="out.nc", retries=1).add(model).exception())
    assert Path(".out.nc.unfinished").read_text() == "half"


def test_a_wait_hands_over_neither_yesterdays_file_nor_half_of_todays():
    def model():
        time.sleep(0.3)
        with open("f000", "w") as file:
            print("first", file=file, flush=True)
            time.sleep(1)
            print("second", file=file)

    Path("f000").write_text("yesterday")
    with Farm(slots=2) as farm:
        hour = farm.wait_for("f000", until=farm.add(model))
        assert farm.add(lambda path: Path(path).read_text(), hour).result() == "first\nsecond\n"


def job_in_its_own_directory(home, monkeypatch):
    """As an operational job does, with its state folder outside its working directory."""
    with monkeypatch.context() as inside:
        inside.chdir(home / "data")
        (home / "cmds").write_text("touch of_line\n")
        reused = run_files(home / "cmds", state=home / "lines").reused
        with Farm(state=home / "calls") as farm:
            farm.submit(Path("of_call").touch)
            farm.map(Path.touch, [Path("of_item")])
    assert sorted(os.listdir(home / "data")) == ["of_call", "of_item", "of_line"]
    return reused + status(home / "calls")["reused"]


def test_work_runs_again_in_a_directory_that_was_removed_and_made_again(monkeypatch, capfd):
    home = Path.cwd()
    os.mkdir("data")
    assert [job_in_its_own_directory(home, monkeypatch) for _ in range(2)] == [0, 3]
    shutil.rmtree("data")
    os.mkdir("data")
    assert [job_in_its_own_directory(home, monkeypatch) for _ in range(2)] == [0, 3]
    assert "runs again: its output of_line is missing" in capfd.readouterr().err


def test_a_case_that_is_restored_in_its_old_place_is_reused(monkeypatch):
    home = Path("case").absolute()
    os.makedirs("case/data")
    job_in_its_own_directory(home, monkeypatch)
    shutil.copytree("case", "archive")
    shutil.rmtree("case")
    shutil.copytree("archive", "case")
    assert job_in_its_own_directory(home, monkeypatch) == 3
