"""A line that its slot's bash forks cannot tell that from a shell of its own."""

import csv
import os
import sys
from pathlib import Path

import pytest
from support.machines import assert_nothing_left, lines_of, needs

from mpirun_kit.farm import run_files


def run(*lines, slots=1, **options):
    needs("bash")
    Path("cmds").write_text("".join(line + "\n" for line in lines))
    return run_files("cmds", slots=slots, **options)


def test_one_shell_forks_the_lines_of_a_slot_while_the_file_exports():
    run(*(line for n in range(20) for line in (f"export N={n}", "sh -c 'echo $N $PPID' >> seen")))
    numbers, parents = zip(*map(str.split, lines_of("seen")), strict=True)
    assert (numbers, len(set(parents)) < 10) == (tuple(map(str, range(20))), True)


def test_each_line_gets_the_state_of_its_place_in_the_file_even_when_it_is_retried():
    lines = ["A=1", "echo $A ${B-} > first; [ -e again ] || { touch again; sleep 0.2; false; }", "A=2 B=new"]
    lines += [line for n in range(70) for line in (f"V{n}={n}", f"echo $A $V{n} $V0 ${{V69-}} >> later")]
    assert run(*lines, "unset A", "echo ${A-unset} > last", retries=1).returncode == 0
    assert (lines_of("first"), lines_of("last")) == (["1"], ["unset"])
    assert sorted(lines_of("later")) == sorted([f"2 {n} 0" for n in range(69)] + ["2 69 0 69"])


def test_a_line_leaves_nothing_for_the_next_and_sees_nothing_of_the_driver():
    Path("w").mkdir()
    show = "{ pwd; umask; ls /proc/self/fd; grep -E 'Sig(Ign|Blk)' /proc/self/status; env | grep -c _mk; echo $A; } >"
    run(f"{show} before", "(cd w; A=1; umask 0; exec 7> f; trap '' TERM); uname", f"{show} after", f": $$; {show} own")
    assert lines_of("before") == lines_of("after") == lines_of("own")


def test_statuses_and_signals_are_told_apart():
    kills = "sh -c 'kill -SEGV $''$' > /dev/null"
    summary = run("(exit 139)", kills, "absent > /dev/null", "true")
    assert [failure.reason for failure in summary.failures] == [
        "exited with status 139",
        "was killed by SIGSEGV",
        "exited with status 127",
    ]
    assert "cmds: line 3: absent: " in summary.failures[2].tail


def test_each_line_has_its_own_peak_and_cpu_time(kit):
    hungry = f"{sys.executable} -c 'b = b\"x\" * (300 << 20)' > /dev/null"
    run("true", hungry, "sleep 0.1 > /dev/null", state="state")
    rows = list(csv.DictReader(kit.cli("status", "state", "--csv").stdout.splitlines()))
    assert [0 < int(row["peak_memory"]) < 100 << 20 for row in rows] == [True, False, True]
    assert int(rows[1]["peak_memory"]) > 300 << 20
    assert float(rows[1]["cpu_seconds"]) > 0.01 > float(rows[2]["cpu_seconds"] or 0)


def test_a_timeout_stops_its_own_line_and_spares_the_daemon_of_an_earlier_one():
    summary = run("(sleep 60 & echo $! > daemon)", "while :; do sleep 0.1; done", "touch after", timeout=1)
    os.kill(int(lines_of("daemon")[0]), 9)
    assert ([failure.line for failure in summary.failures], os.path.exists("after")) == ([2], True)
    assert_nothing_left()


def test_what_a_failed_line_leaves_is_stopped():
    assert run("( (while :; do :; done) & ); false", "true").failed == 1
    assert_nothing_left(0.5)


def test_the_output_of_a_daemon_is_not_taken_for_a_later_lines():
    run("( (sleep 0.2; echo daemon) & )", "sleep 0.5; echo own", logs="{line}.log")
    assert lines_of("2.log") == ["own"]


def test_a_line_whose_shell_is_killed_fails_and_is_stopped():
    summary = run("sh -c 'kill -9 $PPID; sleep 60' > /dev/null", "touch after")
    assert ([failure.reason for failure in summary.failures], os.path.exists("after")) == (
        ["was killed by SIGKILL"],
        True,
    )
    assert_nothing_left(0.5)


@pytest.mark.parametrize("name", ["USR1", "TERM"])
def test_a_signal_to_the_shell_changes_no_status(name):
    assert run(f"sh -c 'kill -{name} $PPID; sleep 0.2; exit 7' > /dev/null").failures[0].status == 7


@pytest.mark.slow
def test_a_signal_that_comes_as_a_line_ends_loses_no_status():
    summary = run(*["sh -c 'kill -USR1 $PPID; exit 7' > /dev/null"] * 600)
    assert {failure.status for failure in summary.failures} == {7}


def test_a_line_that_is_suspended_has_not_ended():
    line = "sh -c '(sleep 0.3; kill -CONT $''$) & kill -STOP $''$; wait; echo whole' > product"
    assert (run(line).returncode, lines_of("product")) == (0, ["whole"])


def test_what_the_shell_reads_as_it_starts_counts_for_every_line(monkeypatch):
    monkeypatch.setenv("BASH_ENV", os.path.abspath("start.sh"))
    Path("start.sh").write_text(f". {os.path.abspath('values.sh')}\n")
    for value in "12":
        Path("values.sh").write_text(f"V={value}\n")
        run("echo $V > a", "echo $V > b", "echo $V > c", state="state")
    assert lines_of("a") + lines_of("b") + lines_of("c") == ["2"] * 3


def test_a_script_with_exported_options_stays_in_its_lines_group():
    run("export SHELLOPTS", "bash -c 'echo $SHELLOPTS' > options")
    assert "monitor" not in Path("options").read_text()


def test_a_line_that_calls_mpiexec_keeps_to_its_own_cpus(mpi_install):
    show = "sh -c 'sleep 0.3; grep Cpus_allowed_list /proc/self/status'"  # Hydra may die if its rank ends at once
    line = f"{show} > own.@; {mpi_install.tool('mpiexec')} -n 1 {show} > rank.@"
    Path("cmds").write_text(line.replace("@", "1") + "\n" + line.replace("@", "2") + "\n")
    mpi_install.cli("farm", "cmds", "--cpus", 1)
    assert lines_of("rank.1") + lines_of("rank.2") == lines_of("own.1") + lines_of("own.2")
