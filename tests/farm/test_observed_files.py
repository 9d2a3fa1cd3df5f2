"""Each row of the table in docs/resuming.md, and the rules below it."""

import os
import shutil
from pathlib import Path

import pytest
from support.farms import FARM, files_of
from support.machines import execute, lines_of, needs, until

from mpirun_kit import InvalidValue, TaskFailed, exe
from mpirun_kit.farm import Farm, run_files
from mpirun_kit.farm.report.history import replay


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")


def ran(text=None, **options):
    """The numbers of the lines that really ran."""
    if text is not None:
        write({"cmds": text})
    assert (summary := run_files("cmds", state="state", **options)).returncode == 0, summary
    return [row.add.line for row in replay("state").rows.values() if not row.reused and row.name != "wait"]


def test_after_a_wait_only_a_changed_file_counts(capfd):
    write({"a": "one", "b": "two"})
    assert ran("wc -l < a > a.n\nwc -l < b > b.n\nwait\ncp a.n a.out\ncp b.n b.out") == [1, 2, 4, 5]
    write({"a": "same length", "b": "two\nlines"})
    assert (ran(), ran(), lines_of("b.out")) == ([1, 2, 5], [], ["2"])
    assert "its input b.n changed" in capfd.readouterr().err


def test_products_that_were_removed_are_made_again():
    ran("mkdir -p products\nwait\necho 1 > products/a\necho 2 > elsewhere")
    shutil.rmtree("products")
    assert (ran(), lines_of("products/a")) == ([1, 3], ["1"])


def test_an_option_that_is_tried_and_taken_back():
    for option in ("old", "trial", "old"):
        assert ran(f"echo {option} | tee product\nwait\ncp product copy") == [1, 3]
        assert lines_of("copy") == [option]


def test_lines_with_no_wait_between_them_follow_each_other_in_one_slot():
    write({"a": 1})
    ran("cp a b\ncp b c\ncp c d\necho other > e", slots=1)
    write({"a": 2})
    assert (ran(slots=1), lines_of("d")) == ([1, 2, 3], ["2"])


@pytest.mark.parametrize(
    ("line", "new", "counts"),
    [
        ("cat obs/*.grb > out", "obs/c.grb", True),
        ("cat obs/*.grb > out", "obs/notes.txt", False),
        ("cat obs/* > out", "obs/LICENCE", True),
        ("tar cf out obs", "obs/notes.txt", True),
        ("find obs -name '*.grb' | xargs cat > out", "obs/late/c.grb", True),
        ("cat obs/*/*.grb > out || true", "obs/late/c.grb", True),
        ("ls obs > out", "obs/notes.txt", True),
        ("ls > out", "slurm-77.out", False),
        ("[ -e obs/late ] || true", "obs/late", True),
    ],
)
def test_a_new_name(line, new, counts):
    write({"obs/a.grb": 1, "obs/b.grb": 2, "obs/README": ""})
    ran(line)
    write({new: 3})
    assert (ran(), ran()) == ([1] * counts, [])


def test_a_file_that_arrives_while_a_pattern_is_being_worked_on_is_new():
    write({"obs/a.grb": 1, "cmds": "cat obs/*.grb > out; touch began; until [ -e arrived ]; do sleep 0.05; done"})
    with Farm(slots=1) as other:
        other.add(
            exe("sh")["-c", "until [ -e began ]; do sleep 0.05; done; sleep 0.05; echo 2 > obs/b.grb; touch arrived"]
        )
        ran()
    assert (ran(), lines_of("out")) == ([1], ["1", "2"])


MEMBERS = "cp a a.mid\ncp b b.mid\nwait\ncp a.mid a.out\ncp b.mid b.out\nwait\nrm -f *.mid"


def test_only_the_makers_that_a_line_needs_run_before_it(capfd):
    write({"a": 1, "b": 2})
    assert (ran(MEMBERS), ran()) == ([1, 2, 4, 5, 7], [])
    os.remove("b.out")
    assert (ran(), ran(), lines_of("b.out"), list(Path().glob("*.mid"))) == ([2, 5, 7], [], ["2"], [])
    assert "cmds:5 needs b.mid" in capfd.readouterr().err


def test_a_new_line_gets_a_file_that_a_later_one_had_removed():
    write({"a": 1, "b": 2})
    ran(MEMBERS)
    ran(MEMBERS.replace("wait\nrm", "cat *.mid > all 2> /dev/null || true\nwait\nrm"))
    assert (lines_of("all"), ran()) == (["1", "2"], [])


def test_the_files_come_back_when_the_line_that_removed_them_is_taken_out():
    write({"a": 1, "b": 2})
    ran(MEMBERS)
    assert (ran(MEMBERS.rpartition("\nwait")[0]), lines_of("a.mid"), ran()) == ([1, 2], ["1"], [])


def test_a_member_that_is_taken_out_leaves_the_product():
    write({"a": 1, "b": 2})
    text = "cp a a.mid\ncp b b.mid\nwait\ncat *.mid > all\nwait\nrm *.mid"
    ran(text)
    ran(text.replace("cp b b.mid\n", ""))
    assert (lines_of("all"), ran()) == (["1"], [])


def test_a_work_folder_that_was_cleared_away_is_made_again_for_its_files():
    write({"a": 1})
    ran("mkdir w\nwait\ncp a w/t\nwait\ncp w/t out\nwait\nrm -r w")
    os.remove("out")
    assert (ran(), lines_of("out"), os.path.exists("w"), ran()) == ([1, 3, 5, 7], ["1"], False, [])


def test_a_shared_log_repeats_no_line_when_a_maker_runs_again():
    write({"a": 1, "b": 2})
    lines = "cp a a.mid", "cp b b.mid", "cp b other", "wait", "cat *.mid > all", "wait", "rm *.mid"
    ran("\n".join(line if line == "wait" else f"{line}; echo {at} >> log" for at, line in enumerate(lines, 1)))
    os.remove("log")
    write({"a": 3})
    assert (ran(), sorted(lines_of("log")), lines_of("all")) == ([1, 2, 5, 7], ["1", "2", "5", "7"], ["3", "2"])


def test_a_line_that_appends_to_a_product_replaces_its_earlier_bytes():
    write({"a": 1, "b": 2})
    ran("cat a > all\nwait\ncat b >> all")
    write({"b": 3})
    assert (ran(), lines_of("all"), ran()) == ([3], ["1", "3"], [])


def test_a_reader_gets_a_deleted_file_that_was_made_by_appends():
    ran("echo 1 >> all\necho 2 >> all\nwait\nsort all > sorted")
    os.remove("all")
    assert (ran(), lines_of("sorted"), ran()) == ([1, 2, 4], ["1", "2"], [])


def test_a_shared_log_is_no_reason_to_run_and_is_whole_after_it_is_begun_again():
    write({"title": "old"})
    ran("cat title > log\nwait\necho a >> log\necho b >> log")
    with open("log", "a") as log:
        print("checked", file=log)
    assert ran() == []
    write({"title": "new"})
    assert (ran(), sorted(lines_of("log")), ran()) == ([1, 3, 4], ["a", "b", "new"], [])


HALF = "[ -e out ] || { echo half > out; [ -e mended ] || { touch mended; exit 1; }; echo whole >> out; }"


@pytest.mark.parametrize("retries", [0, 1])
def test_a_half_made_file_is_set_aside_before_the_next_attempt(retries):
    write({"cmds": f"( {HALF} )"})
    if not retries:
        assert (run_files("cmds", state="state").failed, lines_of("out")) == (1, ["half"])
    ran(retries=retries)
    assert (lines_of("out"), lines_of(".out.unfinished")) == (["half", "whole"], ["half"])


def test_a_file_that_a_task_tries_to_read_first_is_its_saved_state():
    ran("hour=$(cat restart 2> /dev/null || echo 0); echo $((hour + 6)) > restart; [ $hour = 12 ]", retries=2)
    assert lines_of("restart") == ["18"]


def test_a_checkpoint_outlives_a_stop(kit):
    line = "[ -e saved ] && cp saved out || { trap 'echo 6 > saved; exit 1' TERM; touch began; sleep 60 & wait; }"
    write({"model.sh": line, "cmds": "bash model.sh"})
    with kit.start(kit.tool("mpirun-kit"), *FARM) as farm:
        until(Path("began").exists)
        farm.terminate()
        assert farm.wait(60) == 75
    assert (ran(), lines_of("out")) == ([1], ["6"])


def test_the_bytes_that_a_killed_farm_had_appended_are_set_aside(kit):
    write({"out": "header", "cmds": "echo row >> out; [ -e again ] || sleep 60"})
    with kit.start(kit.tool("mpirun-kit"), *FARM) as farm:
        until(
            lambda: os.path.exists("state/journal.jsonl") and '"leftovers"' in Path("state/journal.jsonl").read_text()
        )
        farm.kill()
    write({"again": ""})
    assert (ran(), lines_of("out"), lines_of(".out.unfinished")) == ([1], ["header", "row"], ["row"])


def test_another_lines_bytes_are_never_cut_off(capfd):
    flaky = "echo a >> log; until [ -e b ]; do sleep 0.05; done; mkdir tried && exit 1; touch a"
    write({"a.sh": flaky, "b.sh": "sleep 0.2; echo b >> log; touch b; until [ -e a ]; do sleep 0.05; done"})
    ran("sh a.sh\nsh b.sh", retries=1, slots=2)
    assert (sorted(lines_of("log")), "its earlier bytes stay" in capfd.readouterr().err) == (["a", "a", "b"], True)


def test_a_race_is_named_and_neither_line_is_reused(capfd):
    write({"nml": "old", "read.sh": "cp nml used; touch has_read; until [ -e has_written ]; do sleep 0.05; done"})
    write({"write.sh": "until [ -e has_read ]; do sleep 0.05; done; echo new > nml; touch has_written"})
    ran("sh read.sh\nsh write.sh", slots=2)
    assert "used nml while one was changing it" in capfd.readouterr().err
    assert ran(slots=2) == [1, 2]


@pytest.mark.parametrize("start", ["", "setsid"])
def test_a_line_that_leaves_a_process_is_not_reused(start):
    write({"start.sh": f"{start} sleep 60 > /dev/null 2>&1 & echo $! >> pids"})
    runs = ran("sh start.sh"), ran()
    execute(["kill", *lines_of("pids")])
    assert runs == ([1], [1])


def test_a_shared_library_counts():
    needs("gcc")
    for value in (1, 2):
        execute(["gcc", "-shared", "-xc", "-", "-o", "libphys.so"], input=f"int g(void) {{ return {value}; }}")
        if value == 1:
            program = '#include <stdio.h>\nint g(void); int main(void) { printf("%d\\n", g()); }'
            execute(["gcc", "-xc", "-", "-o", "m.x", "-L.", "-lphys", "-Wl,-rpath,$ORIGIN"], input=program)
        assert (ran("./m.x > out"), lines_of("out"), ran()) == ([1], [str(value)], [])


def test_another_program_of_the_same_name_on_path_counts(monkeypatch):
    write({"job.sh": "tool > from_script"})
    for version in ("1.0", "2.0"):
        write({f"{version}/tool": f"#!/bin/sh\necho {version}"})
        os.chmod(f"{version}/tool", 0o755)
        monkeypatch.setenv("PATH", os.path.abspath(version), prepend=os.pathsep)
        assert (ran("tool\nsh job.sh"), lines_of("from_script")) == ([1, 2], [version])
    monkeypatch.setenv("PATH", "/nowhere", prepend=os.pathsep)
    assert ran() == []


def test_a_new_jobs_scratch_folder_repeats_nothing_until_a_file_there_is_needed(monkeypatch):
    write({"a": 1, "b": 2})
    for job, expected in enumerate(([1, 3], [], [1, 3])):
        os.mkdir(scratch := os.path.abspath(f"tmp.{job}"))
        monkeypatch.setenv("TMPDIR", scratch)
        write({"b": job // 2})
        assert ran("cp a $TMPDIR/a\nwait\ncat $TMPDIR/a b > out") == expected
    assert lines_of("out") == ["1", "1"]


def test_files_beside_a_case_move_with_it():
    write({"one/parm/nml": 1, "one/run/cmds": "cp ../parm/nml out"})
    os.chdir("one/run")
    ran()
    shutil.copytree("..", "../../two")
    os.chdir("../../two/run")
    assert ran() == []
    write({"../parm/nml": 2})
    assert (ran(), lines_of("out")) == ([1], ["2"])


def test_names_that_are_not_utf_8():
    name = os.fsdecode(b"obs/caf\xe9 \n1.dat")
    write({name: 1})
    assert (ran("cat obs/*.dat > out"), ran()) == ([1], [])
    write({name: 2})
    assert (ran(), lines_of("out")) == ([1], ["2"])


def test_a_sites_own_system_folders_do_not_count():
    write(
        {
            "apps/table": 1,
            "run/cmds": "cp ../apps/table out",
            "site.yaml": f"version: 1\nsystem_folders: [{os.getcwd()}/apps]",
        }
    )
    os.chdir("run")
    ran(site="../site.yaml")
    write({"../apps/table": 2})
    assert ran(site="../site.yaml") == []


def test_kept_work_is_not_repeated_later():
    write({"obs/a.dat": 1})
    ran("cat obs/*.dat > out")
    write({"obs/a.dat": 2, "obs/b.dat": 3, "out": "edited"})
    assert (ran(keep_done=True), ran()) == ([], [])
    write({"obs/b.dat": 4, "obs/c.dat": 5})
    assert ran() == [1]


def test_a_dry_run_follows_a_change_past_a_wait():
    write({"a": 1})
    ran("cp a b\nwait\ncp b c\necho > d")
    write({"a": 2})
    first, second = run_files("cmds", state="state", dry_run=True).would_run
    assert "its input a changed" in first and "its input b may change when cmds:1 runs" in second


def test_declarations_order_lines_and_name_what_cannot_be_seen():
    write({"fix/a.dat": 1})
    text = "D=fix\nsleep 0.3; echo 1 > mid  # outputs: mid\ncp mid out  # Inputs: mid, $D/*.dat  outputs: out"
    assert (ran(f"{text}\necho '# inputs: no' > quoted", slots=2), ran(slots=2)) == ([2, 3, 4], [])
    for name in ("fix/a.dat", "fix/b.dat"):
        write({name: 2})
        assert ran(slots=2) == [3]


@pytest.mark.parametrize(("comment", "words"), [("inputs: $UNSET/a", "UNSET is not set"), ("outputs: *.nc", "pattern")])
def test_a_declaration_that_names_no_file_is_refused(comment, words):
    write({"cmds": f"touch ran  # {comment}"})
    with pytest.raises(InvalidValue, match=f"line 1 .*{words}"):
        run_files("cmds")
    assert not os.path.exists("ran")


def test_a_folder_that_a_task_leaves_untouched_is_not_its_output(monkeypatch):
    monkeypatch.setenv("MPIRUN_KIT_FILE_LAG", "0.2")
    write({"com/old": 1})
    with Farm() as farm, pytest.raises(TaskFailed, match="com, of which only an older version is there"):
        farm.options(outputs="com").add(exe("true")).result()


def test_status_and_the_report_say_what_happened(kit):
    write({"obs/a.dat": 1, "old": 1})
    ran("cat obs/*.dat > out; [ -e no ] || rm old && echo >> log\necho 1 > other")
    assert files_of(1) == {
        **{"obs/": "listed", "obs/a.dat": "read", "no": "looked for"},
        **{"out": "made", "old": "removed", "log": "appended to"},
    }
    write({"obs/a.dat": 2})
    kit.cli(*FARM, expect=1)
    kit.cli("report", "state", "-o", "report.html")
    page = Path("report.html").read_text()
    assert "failed in 1 task" in page.partition("</h1>")[0]
    assert "its input obs/a.dat changed" in page and "nothing that it depends on has changed" in page
    assert "made        other" in kit.cli("status", "state", "--files", 2).stdout


STUDY = """
    import functools, os, subprocess, sys
    from pathlib import Path
    from mpirun_kit.farm import Farm, current

    @functools.cache
    def table():
        return Path("table").read_text()

    def work(how, name):
        with open("ran", "a") as file:
            print(name, file=file)
        if how == "import":
            sys.path.append("lib")
            extra = __import__("".join("helper")).VALUE
        else:
            extra = {"cache": table, "setup": lambda: current().local, "none": str}[how]()
        return Path(name).read_text().strip() + extra.strip()

    how, form = sys.argv[1:]
    with Farm(state="state", slots=1, setup=lambda _: Path("table").read_text() if "setup" in sys.argv else 0) as farm:
        if form == "map":
            print(*farm.map(functools.partial(work, how), "abc"))
        else:
            print(*[each.result() for each in [farm.submit(work, how, name) for name in "abc"]])
"""


@pytest.mark.parametrize("form", ["map", "submit"])
@pytest.mark.parametrize(
    "how", ["cache", *(pytest.param(how, marks=pytest.mark.slow) for how in ("none", "setup", "import"))]
)
def test_a_function_counts_by_its_own_files_and_by_those_that_its_worker_remembers(kit, how, form):
    def study():
        Path("ran").unlink(missing_ok=True)
        return kit.script(STUDY, how, form, env={"PYTHONDONTWRITEBYTECODE": 1}).stdout.split(), lines_of("ran")

    write({"a": 1, "b": 2, "c": 3, "table": "x", "lib/helper.py": "VALUE = 'x'"})
    study()
    write({"b": 5})
    assert study()[1] == ["b"]
    write({"table": "y", "lib/helper.py": "VALUE = 'y'"})
    assert study() == ((["1", "5", "3"], []) if how == "none" else (["1y", "5y", "3y"], ["a", "b", "c"]))


def test_a_call_runs_again_for_a_later_one_that_needs_its_file():
    def night(factor):
        with Farm(state="state") as farm:
            made = farm.add(exe("sh")["-c", "echo 2 > mid"])
            first = farm.add(lambda: Path("first").write_text(Path("mid").read_text()), after=made)
            second = farm.add(lambda n: n * int(Path("mid").read_text()), factor, after=made)
            farm.add(os.remove, "mid", after=[first, second])
        return second.result(), sum(not row.reused for row in replay("state").rows.values())

    assert [night(1), night(1), night(3), night(3), os.path.exists("mid")] == [(2, 4), (2, 0), (6, 3), (6, 0), False]


def test_the_hours_of_a_finished_forecast_may_be_cleared_away():
    def cycle():
        with Farm(state="state", slots=2) as farm:
            model = farm.add(exe("sh")["-c", "echo 1 > new; mv new f000"])
            farm.add(lambda path: Path(path).read_text(), farm.wait_for("f000", until=model))
        return sum(not row.reused for row in replay("state").rows.values())

    assert cycle() == 3
    os.remove("f000")
    assert cycle() == 0


def test_the_ranks_on_every_node_are_observed(kit, lab):
    script = """
        from mpirun_kit import mpi, mpirun
        from mpirun_kit.farm import Farm, status
        with Farm(state="state") as farm:
            farm.add(mpirun(mpi("sh")["rank.sh"] * 12) < "deck")
        print(status("state")["reused"])
    """
    write({"rank.sh": "cat in.$(hostname) > out.$(hostname)", "in.n1": 1, "in.n2": 1, "deck": ""})
    reused = []
    for edit in ({}, {}, {"in.n2": 2}, {"deck": 2}):
        write(edit)
        reused.append(int(kit.script(script, via=lab.salloc("-N2", "--exclusive")).stdout))
    assert (reused, lines_of("out.n2")) == ([0, 1, 0, 0], ["2"])


@pytest.mark.slow
def test_a_real_mpi_program_repeats_nothing(any_mpi):
    script = """
        import sys
        from mpirun_kit import mpi
        from mpirun_kit.farm import Farm, status
        with Farm(state="state", slots=2) as farm:
            farm.add(mpi(sys.executable)["-c", "from mpi4py import MPI; open('nml').read()"] * 2)
        print(status("state")["reused"])
    """
    reused = []
    for text in "aab":
        write({"nml": text})
        reused.append(int(any_mpi.script(script).stdout))
    assert reused == [0, 1, 0]
