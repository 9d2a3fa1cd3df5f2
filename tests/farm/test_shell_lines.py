"""A line does what it does on a cluster, and what is written for another runner is honoured or named."""

import os
import shutil
import subprocess
import warnings
from pathlib import Path

import pytest
from support.machines import lines_of, needs, until

from mpirun_kit import InvalidValue, MpirunKitWarning
from mpirun_kit.farm import run_files


def run(text, **options):
    Path("cmds").write_text(text)
    with warnings.catch_warnings():
        warnings.simplefilter("error", MpirunKitWarning)
        return run_files("cmds", **options)


AS_ON_A_CLUSTER = [
    "sh -c 'sleep 0.1; echo out; echo err >&2; exit 3' &> @",
    "sh -c 'echo err >&2' |& cat > @",
    "echo f{000..002} {a,b}.nc > @",
    "[[ abc == a* ]] && echo match > @",
    "[ a == a ] && echo same > @",
    "test a == a && echo same > @",
    "echo 'x=1' > @.in; source ./@.in; echo $x > @",
    "cat <(echo piped) > @",
    "cat <<< here > @",
    "a=(x y); echo ${a[1]} > @",
    "name=gfs.t00z; echo ${name/t00z/t06z} ${name:0:3} > @",
    "x=a; x+=b; echo $x > @",
    "echo -e 'a\\tb' > @",
    "echo -n bare > @",
    "echo 'a\\tb' > @ # done!",
    "echo $'a\\x41' > @",
    "set -o pipefail; false | true; echo $? > @",
    "echo $((10#08 + 2**3)) > @",
    "(( 2 > 1 )) && echo larger > @",
    "echo $UID ${HOSTNAME} > @",
    'test -n "$RANDOM" && echo random > @',
    "printf '%q\\n' 'a b' > @",
    "sh -c 'echo both >&2' >& @",
    "function f { echo called; }; f > @",
    "echo plain > @ 2>&1",
]


def test_lines_do_what_they_do_in_bash():
    needs("bash")
    wanted = []
    for number, line in enumerate(AS_ON_A_CLUSTER):
        done = subprocess.run(["bash", "-c", line.replace("@", f"want{number}")])
        wanted.append((line, done.returncode, Path(f"want{number}").read_text()))
    summary = run("".join(line.replace("@", f"got{n}") + "\n" for n, line in enumerate(AS_ON_A_CLUSTER)))
    statuses = {failure.line - 1: failure.status for failure in summary.failures}
    assert [(line, statuses.get(n, 0), Path(f"got{n}").read_text()) for n, line in enumerate(AS_ON_A_CLUSTER)] == wanted


def test_an_exported_function_reaches_every_kind_of_line(monkeypatch):
    needs("bash")
    monkeypatch.setenv("BASH_FUNC_module%%", "() { echo $2 >> loaded; }")
    monkeypatch.setenv("BASH_FUNC_uname%%", "() { echo shadowed >> loaded; }")
    Path("post.sh").write_text("#!/bin/bash\nmodule load $1\n")
    os.chmod("post.sh", 0o755)
    assert not run("./post.sh plain\n./post.sh redirected > log\ntrue; module load inline\nuname\n").failures
    assert sorted(lines_of("loaded")) == ["inline", "plain", "redirected", "shadowed"]


def test_a_line_that_ends_in_an_ampersand_is_waited_for_and_wait_is_a_barrier():
    pieces = "(sleep 0.3; touch conus) &\n(sleep 0.1; exit 3) & # a comment\n"
    summary = run(f"#!/bin/bash\n{pieces}wait\nls conus > after\n", state="state")
    assert [(failure.line, failure.status) for failure in summary.failures] == [(3, 3)]
    assert lines_of("after") == ["conus"]
    assert run_files("cmds", state="state").reused == 3  # the line after the wait used nothing of the failed one's


def test_a_word_in_a_files_name_changes_nothing_and_a_wait_may_name_processes():
    summary = run("(sleep 0.3; touch made; exit 9) > nohup.out &\nwait $!\nls made > after\n")
    assert ([failure.status for failure in summary.failures], lines_of("after")) == ([9], ["made"])


def test_a_finished_line_after_a_wait_runs_again_when_a_file_that_it_lacked_is_made(capfd):
    assert run("cp source part\nwait\ncat part > merged || true\n", state="state").failed == 1
    Path("source").write_text("whole")
    assert (run_files("cmds", state="state").returncode, Path("merged").read_text()) == (0, "whole")
    assert "cmds:3 runs again: part has appeared" in capfd.readouterr().err
    assert run_files("cmds", state="state").reused == 3
    assert "ran again" not in capfd.readouterr().err


def test_a_here_document_may_end_with_a_sign():
    assert run("cat > deck <<!\n &namelist /\n!\n").done == 1
    assert lines_of("deck") == [" &namelist /"]


def test_a_command_of_several_lines_is_one_task():
    text = "echo a \\\n  b > joined\ncat > deck <<'END'\n touch $not_run\n\n# kept\nEND\necho c |\n  tr c d > piped\n"
    assert run(text + "echo $((1 << 2)) '<<x' > shifted\n").done == 4
    found = [Path(name).read_text() for name in ("joined", "deck", "piped", "shifted")]
    assert found == ["a b\n", " touch $not_run\n\n# kept\n", "d\n", "4 <<x\n"]


def test_a_multi_prog_file_is_expanded():
    assert run("0 touch out.%t\n2-3,7 touch out.%t.%o\n").done == 4
    assert sorted(name for name in os.listdir() if name != "cmds") == ["out.0", "out.2.0", "out.3.1", "out.7.2"]


def test_disbatch_directives_are_followed():
    run(
        "#DISBATCH PREFIX sleep 0.2; echo \n#DISBATCH SUFFIX  >> log\na\n#DISBATCH BARRIER\n#DISBATCH PREFIX echo \nb\n"
    )
    assert lines_of("log") == ["a", "b"]


@pytest.mark.parametrize("line", ["sleep 0 & echo $! > pid", "nohup true > /dev/null 2>&1 &"])
def test_a_daemon_is_named(line):
    with pytest.raises(MpirunKitWarning, match=r"cmds, line 2: .*background"):
        run(f"true\n{line}\n")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("echo $LAUNCHER_JID", "LAUNCHER_JID.*MPIRUN_KIT_LINE"),
        ('echo "${SLURM_PROCID:-0}"', "SLURM_PROCID"),
        ("sh -c 'echo $PMI_RANK'", "PMI_RANK"),
        ("echo {#}", "GNU parallel"),
        ("echo {1}", "GNU parallel"),
        ("echo {} ::: a b", "GNU parallel"),
        ("#DISBATCH REPEAT 3 start 1", "REPEAT 3 start 1, which cannot be followed"),
        ("for hour in 0 6; do", "unexpected end of file"),
        ("done", "unexpected token `done'"),
        ('python -c "', "looking for matching"),
        ("echo (if)", "does not start a whole command"),
        ("rc=$?", "may still be running"),
        ("if [ $? -ne 0 ]; then touch failed; fi", "may still be running"),
        ("kill $!", "shell of its own"),
        ("exec > log 2>&1", "--logs"),
        ("trap 'touch failed' TERM", "sets a trap"),
        ("setenv CASE C96", "written for csh"),
        ("set mem = 01", "written for csh"),
        ("#SWARM -t 2", "#SWARM -t 2, which is not followed"),
        ("OUT=f$MPIRUN_KIT_LINE", "has no MPIRUN_KIT_LINE"),
        ("wait $pid; cat parts", "a line of its own"),
        ("echo " + "$(echo " * 2000 + ")" * 2000, "nested too deeply|whole command"),
        ("* ./model", r"other ranks, \*"),
        ("5-2 ./model", "runs backwards"),
        ("cat <<END", "no line END ends it"),
        ("cat <<END\n deck\nEND ", "Remove the spaces around it on line 4"),
    ],
    ids=lambda text: text[:30],
)
def test_what_cannot_be_run_is_refused_before_anything_is(line, named):
    with pytest.raises(InvalidValue, match=f"line 2 .*{named}"):
        run(f"touch ran\n{line}\n")
    assert not os.path.exists("ran")


def test_lines_that_only_look_odd_pass_in_silence():
    lines = ["echo 'a & b' \"{#}\"", "find . -name none -exec echo {} +", "true 2>&1 && true", "true & true & wait"]
    lines += ["cd /tmp && uname", "A='x y' true", "A=$(true) true", "echo | awk '{print $1}'"]
    lines += ['echo "it\'s"', r"echo it\'s", "true # it's", 'echo "$(echo "it\'s")"', r"true $'it\'s'"]
    assert run("\n".join(lines)).done == len(lines)


def test_a_line_knows_its_number_and_its_slot():
    gate = "until [ $(ls slot* | wc -l) = 2 ]; do sleep 0.05; done"
    run(f"# first\necho $MPIRUN_KIT_LINE > slot$MPIRUN_KIT_SLOT; {gate}\n" * 2, slots=2, timeout=30)
    assert sorted(lines_of("slot0") + lines_of("slot1")) == ["2", "4"]


@pytest.mark.parametrize("locale", [{"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}, {"LC_ALL": "C.UTF-8"}])
def test_the_shell_gets_the_files_bytes_in_any_locale(kit, locale):
    text = "Z\u00fcrich \u2013".encode() + b"\xff"
    Path("cmds").write_bytes(b"printf %s '" + text + b"' > got\nfalse " + text + b"\n")
    assert "cmds:2 exited" in kit.cli("farm", "cmds", "--state", "state", env=locale, expect=1).stderr
    assert Path("got").read_bytes() == text
    assert "1 failed" in kit.cli("status", "state", env=locale).stdout


def test_plain_lines_follow_the_exported_path_and_not_the_sites(kit):
    Path("bin").mkdir()
    Path("bin/uname").write_text("#!/bin/sh\necho ours\n")
    os.chmod("bin/uname", 0o755)
    Path("site.yaml").write_text("version: 1\nenv:\n  PATH: /usr/bin:/bin\n")
    Path("cmds").write_text("uname\nuname;\n")
    path = f"{os.getcwd()}/bin:{os.environ['PATH']}"
    assert kit.cli("farm", "cmds", "--site", "site.yaml", env={"PATH": path}).stdout == "ours\nours\n"


def test_lines_on_a_pipe_start_as_they_come(kit):
    with kit.start(kit.tool("mpirun-kit"), "farm", "-", stdin=subprocess.PIPE, stderr=subprocess.PIPE) as farm:
        for name in ("first", "second"):
            print(f"touch {name}", file=farm.stdin, flush=True)
            until(Path(name).exists)
        errors = farm.communicate("sleep 0.3; touch third\nbad\0line\n", 60)[1]
    assert (farm.returncode, "stdin, line 4 holds a NUL" in errors, "3 done" in errors) == (1, True, True)


def test_output_is_labelled(kit):
    Path("cmds").write_text("\nprintf 'a\\nb'\necho c >&2\n")
    done = kit.cli("farm", "cmds", "--label")
    assert (done.stdout, done.stderr.splitlines()[0]) == ("2: a\n2: b\n", "3: c")


def test_each_line_gets_a_log(capfd):
    Path("logs").mkdir()
    Path("logs/001.log").write_text("an earlier run\n")
    run("echo out; sleep 0.1; echo err >&2\ntrue\necho try; false\n", logs="logs/{line:03}.log", retries=1)
    assert {name: lines_of(f"logs/{name}") for name in os.listdir("logs")} == {
        "001.log": ["out", "err"],
        "002.log": [],
        "003.log": ["try", "try"],
    }
    assert capfd.readouterr().out == ""
    with pytest.raises(InvalidValue, match=r"must hold \{line\}"):
        run_files("cmds", logs="all.log")
    with pytest.raises(InvalidValue, match=r"Put \{file\} in it"):
        run_files("cmds", shutil.copy("cmds", "more"), logs="{line}.log")
