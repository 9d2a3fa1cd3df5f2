"""``mpirun-kit farm`` and ``status`` on one host."""

import contextlib
import json
import os
import pickle
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from support.machines import assert_nothing_left, install, lines_of, processes_here, until
from support.terminals import terminal

from mpirun_kit import InvalidValue
from mpirun_kit.farm import run_files, status
from mpirun_kit.farm.cmdfile import reader
from mpirun_kit.farm.wire import frames
from mpirun_kit.shells import default_shell


def write(*lines, name="cmds"):
    Path(name).write_text("".join(line + "\n" for line in lines))
    return name


def counts(state="state"):
    return tuple(map(status(state).get, ("done", "failed", "skipped", "running", "pending")))


WAIT = "until [ -e go ]; do sleep 0.02; done"


def test_the_shapes_of_real_command_files(kit):
    Path("buoy").mkdir()
    Path("member.sh").write_text("echo no-shebang\n")
    Path("member.sh").chmod(0o755)
    Path("cmds").write_bytes(
        b"\xef\xbb\xbf#!/bin/sh\r\n\r\n   # a comment\r\n"
        b"printf '%s\\n' \":500 mb:\\|:850 mb:\"\r\n"
        b"time echo timed > timed.log 2>&1\n"
        b"cd buoy && basename $PWD\n"
        b"3 echo numbered\n 4\techo indented\n"
        b"/bin/echo 22\n/bin/echo 22\n./member.sh\n"
        b"echo 25\xb0C\ncat\nprintf unterminated"
    )
    out = kit.cli("farm", "cmds", "-j", 1, "--state", "state", input="not for the tasks").stdout
    assert out.splitlines() == [
        ":500 mb:\\|:850 mb:",
        "buoy",
        "numbered",
        "indented",
        "22",
        "22",
        "no-shebang",
        "25\udcb0C",
        "unterminated",
    ]
    assert lines_of("timed.log")[0] == "timed"
    assert "11 done (11 by an earlier run)" in kit.cli("farm", "cmds", "--state", "state").stderr
    assert "0 lines" in kit.cli("farm", write(name="empty")).stderr
    assert kit.cli("farm", "-", input="echo piped").stdout == "piped\n"


@pytest.mark.parametrize(
    "line",
    [
        "echo a  b",
        "true",
        "false",
        "pwd",
        "cd /",
        "A=1 printenv A",
        "(exit 3)",
        "absent x",
        "ls -d /",
        "test a = b",
        "umask",
        "-x",
        "echo ~",
        "echo a#b #c",
        "./",
        "true --help",
    ],
)
def test_skipping_the_shell_changes_nothing(line, capfd):
    summary = run_files(write(line))
    shell = subprocess.run([default_shell(), "-c", " " + line], capture_output=True, text=True, timeout=30, check=False)
    assert (capfd.readouterr().out, [each.status for each in summary.failures] or [0]) == (
        shell.stdout,
        [shell.returncode],
    )


def test_long_lines_and_a_bash_shebang(capfd):
    long_line = f"X='{'x ' * 100_000}'; /bin/echo $# ${{#X}}"
    assert run_files(write("#!/bin/bash", "echo $# {1..2}", long_line), slots=1).returncode == 0
    assert capfd.readouterr().out == "0 1 2\n0 200000\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("echo a\n".encode("utf-16"), "UTF-16"),
        (b"ok\necho a\recho b\r", "line 2 holds a carriage return"),
        (b"x" * 600_000, "longer than"),
    ],
    ids=range(3),
)
def test_an_ambiguous_file_is_refused(data, message):
    Path("cmds").write_bytes(data)
    with pytest.raises(InvalidValue, match=message):
        reader.read("cmds")


@pytest.mark.parametrize(
    "words",
    [
        ("absent",),
        ("cmds", "absent"),
        ("cmds", "-j", 0),
        ("cmds", "--timeout", "soon"),
        ("cmds", "--retries", -1),
        ("cmds", "--cpus", 9999),
        ("cmds", "--state", "cmds"),
        ("cmds", "--launcher", "nope"),
        ("cmds", "--on-hang", "kill"),
        (".",),
    ],
    ids=str,
)
def test_bad_input_runs_nothing(kit, words):
    write("touch ran")
    assert "Traceback" not in kit.cli("farm", *words, expect=2).stderr
    assert not os.path.exists("ran")


def test_failures_are_named_and_output_is_stored(kit):
    write("echo fine", "# note", "echo early; echo why >&2; (exit 7)", "echo clean-up")
    done = kit.cli("farm", "cmds", "--state", "state", expect=1)
    assert f"FAILED cmds:3 exited with status 7 on {os.uname().nodename}: echo early" in done.stderr
    assert "    | why" in done.stderr
    assert json.loads(kit.cli("status", "state", "--json").stdout)["failures"][0]["line"] == 3
    kit.cli("farm", "cmds", "--state", "state", expect=1)
    assert kit.cli("status", "state", "--output", 1).stdout == "fine\n"
    assert sorted(kit.cli("status", "state", "--output", "cmds:3").stdout.split()) == ["early", "why"]
    assert "2 done, 1 failed" in kit.cli("status", "state").stdout
    assert len(os.listdir("state")) == 3
    kit.cli("status", "state", "--output", 99, expect=2)
    kit.cli("status", "absent", expect=2)


def test_output_comes_in_whole_lines(kit):
    lines = [f"for i in $(seq 300); do printf {c}; printf %s {c * 3000}; echo; done" for c in "abcd"]
    assert sorted(kit.cli("farm", write(*lines), "-j", 4).stdout.splitlines()) == [
        c * 3001 for c in "abcd" for _ in range(300)
    ]


def test_resuming_reruns_only_what_is_failed_new_or_edited():
    twice = "echo twice >> ran"
    assert (
        run_files(
            write("echo a >> ran", twice, twice, "echo f >> ran; [ -e ok ]", "echo old >> ran"), state="state"
        ).failed
        == 1
    )
    os.rename("ran", "ok")
    summary = run_files(
        write("0 echo new >> ran", "echo f >> ran; [ -e ok ]", twice, twice, twice, "7 echo a >> ran"),
        state="state",
        slots=1,
    )
    assert sorted(lines_of("ran")) == ["f", "new", "twice"]
    assert (summary.returncode, summary.reused, counts()) == (0, 3, (6, 0, 0, 0, 0))
    assert run_files("cmds").reused == 0


def test_retries_threads_and_fail_fast(capfd):
    assert run_files(write("echo >> tries; [ $(wc -l < tries) = 3 ]"), retries=2).returncode == 0
    run_files(write("echo $OMP_NUM_THREADS $(env -u OMP_NUM_THREADS nproc)"), threads=3, cpus=1)
    assert capfd.readouterr().out == "3 1\n"
    summary = run_files(write("sleep 300", "false", *["touch ran"] * 20), slots=2, fail_fast=True)
    assert (summary.returncode, summary.failed, summary.pending, os.path.exists("ran")) == (1, 1, 21, False)


@pytest.mark.slow
def test_a_timeout_ends_the_whole_group_by_term_and_then_kill():
    summary = run_files(
        write("trap 'touch termed; exit 0' TERM; (trap '' TERM; sleep 300) & setsid sleep 300 & wait"), timeout=4
    )
    assert "timeout of 4 s" in summary.failures[0].reason
    assert os.path.exists("termed")
    assert_nothing_left(0.5)


@pytest.mark.parametrize("line", ["source ./job.sh", "x=$(sh job.sh)"])
def test_a_timeout_ends_a_line_that_changes_the_shell(line):
    Path("job.sh").write_text("sleep 300\n")
    summary = run_files(write("export A=1", "echo $A > before", line, "touch after"), timeout=4)
    assert (summary.returncode, [failure.line for failure in summary.failures]) == (1, [3])
    assert "timeout of 4 s" in summary.failures[0].reason
    assert (os.path.exists("before"), os.path.exists("after")) == (True, False)
    assert_nothing_left(0.5)


def test_queued_work_is_not_stuck_behind_a_long_line():
    assert run_files(write(WAIT, *["true"] * 200, "touch go"), slots=2, timeout=100).returncode == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly_and_a_second_farm_is_refused(kit, number):
    write("true", "false", WAIT, "true # later")
    with kit.start(kit.tool("mpirun-kit"), "farm", "cmds", "-j", 1, "--state", "state") as farm:
        until(lambda: os.path.exists("state/journal.jsonl") and counts() == (1, 1, 0, 1, 1))
        assert f"in use by process {farm.pid}" in kit.cli("farm", "cmds", "--state", "state", expect=2).stderr
        farm.send_signal(number)
        assert farm.wait(60) == 75
    assert counts() == (1, 1, 0, 0, 2)
    assert_nothing_left(0.5)


def test_it_stops_before_the_allocation_ends(kit):
    done = kit.cli("farm", write("sleep 300"), env={"MPIRUN_KIT_END_TIME": time.time() + 3}, expect=75)
    assert "before the allocation ends" in done.stderr


def test_a_full_disk_stops_it_and_loses_nothing_recorded(kit):
    write(*(f"echo {n} >> ran" for n in range(300)))
    limited = ("prlimit", "--fsize=30000")
    assert "Cannot write the journal" in kit.cli("farm", "cmds", "--state", "state", via=limited, expect=75).stderr
    recorded = counts()[0]
    assert 0 < recorded < 300
    os.unlink("ran")
    kit.cli("farm", "cmds", "--state", "state")
    assert len(lines_of("ran")) == 300 - recorded


def test_a_line_that_keeps_killing_its_agent_fails_alone():
    summary = run_files(
        write("sleep 0.5", "sleep 0.1; kill -9 $PPID; sleep 300", *(f"echo {n}" for n in range(5))), slots=2
    )
    assert (summary.done, [(each.line, each.reason) for each in summary.failures]) == (
        6,
        [(2, "took its node or agent down 3 times")],
    )
    assert_nothing_left()


class Bomb:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_a_stranger_gets_nothing_unpickled(kit):
    """The stand-in for mpiexec holds the agents back, so that the gate is still open when the strangers come."""
    note = 'for word; do case $word in */socket) address=$word; esac; done; echo "$address" > address'
    Path("slow").write_text(f'#!/bin/sh\n[ "$1" = --version ] && exit\n{note}\n{WAIT}\nexec "$REAL" "$@"\n')
    Path("slow").chmod(0o755)
    mpich = install("mpich")
    Path("site.yaml").write_text("launchers: {hydra: {path: ./slow}}")
    words = ("farm", write("touch ran"), "--launcher", "hydra", "--site", "site.yaml")
    with mpich.start(mpich.tool("mpirun-kit"), *words, env={"REAL": mpich.tool("mpiexec")}) as farm:
        [address] = until(lambda: lines_of("address"))
        payload = pickle.dumps([Bomb()])
        with socket.socket(socket.AF_UNIX) as rude, socket.socket(socket.AF_UNIX) as mute:
            mute.connect(address)
            rude.connect(address)
            rude.settimeout(60)
            assert len(rude.recv(32)) == 32
            rude.sendall(((frames.HEADER.pack(0, len(payload)) + payload) * 20)[:1000])
            with contextlib.suppress(ConnectionResetError):
                assert rude.recv(32) == b""
            Path("go").touch()
            assert farm.wait(60) == 0
    assert (os.path.exists("ran"), os.path.exists("unpickled")) == (True, False)


def test_a_terminal_gets_a_progress_bar(kit):
    with terminal() as screen, kit.start(kit.tool("mpirun-kit"), "farm", write("true", WAIT), stderr=screen.fd) as farm:
        screen.wait_for(b"1/2")
        Path("go").touch()
        assert farm.wait(60) == 0


@pytest.mark.filterwarnings("ignore:.*left in the background")
def test_a_daemon_is_not_waited_for_nor_killed():
    assert run_files(write("sleep 300 & echo $! > daemon")).returncode == 0
    [daemon] = [each for each in processes_here() if each.pid == int(lines_of("daemon")[0])]
    daemon.kill()


def test_options_of_the_first_line_hold_for_every_line():
    summary = run_files(write("#!/bin/bash -eo pipefail", "false | cat; touch went-on", "[[ a == a ]]"))
    assert (summary.done, summary.failed, os.path.exists("went-on")) == (1, 1, False)


def test_a_first_line_that_names_another_language_is_refused():
    with pytest.raises(InvalidValue, match="line 1 has #!/bin/csh"):
        reader.read(write("#!/bin/csh", "true"))


def test_a_command_file_is_never_taken_for_an_output(kit):
    kit.cli("farm", write("true"), "--state", "state")
    assert "command file" in kit.cli("status", "state", "--csv", "cmds", expect=2).stderr
    assert "is a file" in kit.cli("farm", "cmds", "--state", "cmds", expect=2).stderr
    assert lines_of("cmds") == ["true"]
