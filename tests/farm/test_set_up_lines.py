"""The rule of command files: which lines are set-up, what they wait for, and what a dry run may do with them."""

import os
import warnings
from pathlib import Path

import pytest
from support.machines import lines_of

from mpirun_kit import InvalidValue, MpirunKitWarning
from mpirun_kit.farm import run_files

pytestmark = pytest.mark.filterwarnings("error")


def run(*lines, **options):
    Path("cmds").write_text("".join(line + "\n" for line in lines))
    return run_files("cmds", **options)


@pytest.mark.parametrize(
    "guard",
    [
        "cp only-copy no-archive/ || exit 1\nwait",
        "save() { cp only-copy no-archive/ || exit 1; }\nsave\nwait",
        "cp only-copy ${ARCHIVE:?}\nwait",
        "[ -f archived ] || exit 1",
        "[ -f archived ] || { echo missing >> log; exit 1; }",
        "die() { uname; exit 1; }\ntest -f archived || die",
        ": ${ARCHIVE:?}",
        "exit 3",
        "set -e\ncp only-copy no-archive/\nlisting=$(ls; rm only-copy)",
        "set -e\ncp only-copy no-archive/\nwait\nexport LISTING=$(rm only-copy)",
        "trap 'echo failed; exit 1' ERR\ncp only-copy no-archive/\nwait",
        "source helpers.sh\nmust cp only-copy no-archive/\nwait",
    ],
)
def test_a_guard_that_fails_stops_the_file(guard):
    Path("only-copy").touch()
    Path("helpers.sh").write_text('must() { "$@" || exit 1; }\n')
    summary = run(guard, "rm only-copy")
    assert (summary.returncode, summary.failed, summary.pending > 0, os.path.exists("only-copy")) == (1, 1, True, True)


def test_a_failure_that_is_no_guards_stops_nothing():
    summary = run("uname || exit 1", "cp absent there", "wait", "touch after")
    assert (summary.failed, os.path.exists("after")) == (1, True)


def test_the_work_behind_a_guard_runs_once_the_guard_passes():
    lines = "echo a >> ran", "cp data saved || exit 1", "wait", "echo b >> ran"
    assert run(*lines, state="state").pending == 1
    Path("data").touch()
    assert (run(*lines, state="state").returncode, lines_of("ran")) == (0, ["a", "b"])


@pytest.mark.parametrize("script", ["env.sh", "paths.sh"])
@pytest.mark.parametrize("line", ["/bin/true; source ./{}", "source ./{} intel", "use() {{ uname; . ./{}; }}\nuse"])
def test_a_script_that_one_line_of_work_sources_is_refused_whatever_its_name(line, script):
    Path(script).write_text("export A=1\n")
    for later in ("printenv A > got", "wait\nprintenv A > got", "source ./job.sh 1\nsource ./job.sh 2"):
        with pytest.raises(InvalidValue, match="sources a script as work"):
            run(line.format(script), later)


def test_a_script_that_several_lines_source_is_work():
    Path("job.sh").write_text("cd $1; echo $1 >> ../ran; touch product.$$\n")
    for name in "ab":
        os.mkdir(name)
    assert [run("source job.sh a", "source job.sh b", state="state", slots=1).reused for _ in range(2)] == [0, 2]
    assert (lines_of("ran"), os.listdir("a") != os.listdir("b")) == (["a", "b"], True)


@pytest.mark.parametrize(
    ("lines", "why"),
    [
        (["n=0", "n=$((n+1)); touch $n", "n=$((n+1)); touch $n"], "line 3 names n, which line 2 sets"),
        (["next() { n=$((n+1)); touch $n; }", "next", "next"], "line 3 names n"),
        (["source ./counter.sh", "touch ran", "next", "next"], "line 4 names n"),
        (['all="$all a"; touch $all', 'all="$all b"; touch $all'], "line 2 names all"),
        (["export A=1; touch ran", "sh -c 'echo $A'"], "line 2 names A"),
        (["trap 'rm -r $W/*' EXIT", "W=$(mktemp -d); touch ran"], "EXIT trap would not see it"),
        (["RANDOM=42", "echo $RANDOM > ran"], "has set going"),
        (["touch ran && exit 0", "wait", "touch never"], "line 1 does work and may end the file"),
        (["ls cmds && exit", "wait", "touch never"], "line 1 does work and may end the file"),
        (["end() { touch ran; exit $1; }", "[ -f cmds ] && end 0", "touch never"], "line 2 does work and may end"),
        (["source ./counter.sh; touch ran", "uname"], "line 1 sources a script as work"),
        (
            ["if [ -f r ]; then export A=1; cp r s; else export A=2; fi; ls", "uname"],
            "line 1 does work and has export A",
        ),
        (["umask 077; touch ran", "uname"], "line 1 does work and has umask 077"),
        (["touch ran", "exec > log"], "only before the first work"),
        (["exec 3> log", "touch ran"], "only for a farm's output"),
    ],
)
def test_a_line_that_needs_the_shell_of_another_is_refused(lines, why):
    Path("counter.sh").write_text("next() { n=$((n+1)); touch $n; }\n")
    with pytest.raises(InvalidValue, match=why):
        run(*lines)
    assert sorted(os.listdir()) == ["cmds", "counter.sh"]


def test_lines_that_each_set_what_they_need_are_accepted():
    line = "export MEM={0} PATH=/opt/{0}:$PATH; RES=${{RES:-C96}}; for h in 0 6; do echo $RES > f$MEM.$h; done"
    assert run(line.format(1), line.format(2), "MEM=3 printenv MEM > f3", "uname").done == 4
    assert lines_of("f2.6") + lines_of("f3") == ["C96", "3"]


def test_a_refusal_that_only_a_later_script_reveals_is_a_failure():
    Path("counter.sh").write_text("next() { n=$((n+1)); touch $n; }\n")
    summary = run("touch ran", "source ./counter.sh", "next", "next")
    assert (summary.returncode, summary.done, "line 4 names n" in summary.notes[0]) == (1, 2, True)


def test_a_variable_of_the_whole_job_is_refused_in_work_and_may_be_copied(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "2000")
    with pytest.raises(InvalidValue, match=r"names \$SLURM_MEM_PER_CPU, which describes the whole job"):
        run("touch $SLURM_MEM_PER_CPU")
    assert (run("MEMORY=$SLURM_MEM_PER_CPU", "touch $MEMORY").done, os.path.exists("2000")) == (1, True)


def test_a_file_finds_its_own_folder(monkeypatch):
    Path("case").mkdir()
    here = "here() { echo ${BASH_SOURCE[0]##*/} '$BASH_SOURCE' > $1; }"
    Path("case/cmds").write_text(f'cd "$(dirname "${{BASH_SOURCE[0]}}")"\n{here}\nhere a\necho $BASH_SOURCE > b\n')
    assert run_files("case/cmds").done == 2
    assert lines_of("case/a") + lines_of("case/b") == ["cmds $BASH_SOURCE", "case/cmds"]


def test_lines_know_their_numbers_and_run_again_when_those_change():
    assert run("export A=1", "", "echo a > out.$LINENO", "echo $$ > own.$LINENO", state="state").done == 2
    assert run("export A=1", "echo a > out.$LINENO", state="state").reused == 0
    assert sorted(os.listdir()) == ["cmds", "out.2", "out.3", "own.4", "state"]


def test_a_trap_for_errors_runs_for_work_and_for_set_up():
    summary = run("trap 'echo $? $LINENO >> errors' ERR", "", "(exit 4)", "wait", "cd absent", "touch never")
    assert (lines_of("errors"), summary.failed, summary.pending) == (["4 3", "1 5"], 2, 1)


@pytest.mark.parametrize("end", ["exit 0", "set -e; cd absent"])
def test_the_exit_trap_waits_for_the_work_when_the_file_ends_early(end):
    run("trap 'cp made seen' EXIT", "sleep 0.3; echo whole > made", end.replace("cd absent", "popd"), "touch never")
    assert (lines_of("seen"), os.path.exists("never")) == (["whole"], False)


@pytest.mark.parametrize(
    ("redirect", "log", "shown"),
    [
        ("exec > log", ["first", "out", "last"], ("", "err\n")),
        ("exec >> log 2>&1", ["first", "out", "err", "last"], ("", "")),
        ("exec > >(tee log)", ["first", "out", "last"], ("first\nout\nlast\n", "err\n")),
        ("source ./to-log.sh", ["first", "out", "last"], ("", "err\n")),
    ],
)
def test_a_file_may_redirect_its_output_before_the_first_work(redirect, log, shown, capfd):
    Path("to-log.sh").write_text("exec > log\n")
    assert run(redirect, "trap 'echo last' EXIT; echo first", "echo out", "sleep 0.2; echo err >&2").returncode == 0
    assert (lines_of("log"), capfd.readouterr()[:]) == (log, shown)


@pytest.mark.parametrize("sign", [">", ">>"])
def test_redirected_output_is_whole_after_a_resume(sign):
    for _ in range(2):
        run(f"exec {sign} table", "echo a; echo noise >&2", "cat later", state="state")
        Path("later").write_text("b\n")
    assert sorted(lines_of("table")) == ["a", "b"]


def test_a_lock_holds_at_a_resume():
    os.mkdir("lock")
    assert [run("mkdir lock || exit 1", "wait", "touch o", state="state").returncode for _ in range(2)] == [1, 1]


def test_a_variable_that_is_named_by_another_counts():
    for value in ("768", "384"):
        run(f"RES_gfs={value}", "name=RES_gfs", "echo ${!name} > o", state="state")
    assert lines_of("o") == ["384"]


def test_redirected_output_that_cannot_be_written_is_a_failure():
    summary = run("exec > /dev/full", "echo out")
    assert (summary.returncode, "could not be written" in summary.notes[0]) == (1, True)


@pytest.mark.parametrize("own_shell", ["", " $$"])
def test_tracing_shows_lines_and_not_the_state_that_they_get(own_shell, capfd):
    Path("token").write_text("hunter2")
    run("#!/bin/bash -x", "set +x", "export TOKEN=$(cat token)", "uname -s", "set -x", f"/bin/echo work{own_shell}")
    errors = capfd.readouterr().err
    assert (errors.count("\n"), "+ /bin/echo work" in errors, "hunter2" in errors) == (2, True, False), errors


def test_the_value_of_a_given_variable_is_not_stored(kit):
    Path("cmds").write_text("true\n")
    kit.cli("farm", "cmds", "--state", "state", "--env", "A=hunter2", "--env=B=hunter2 too")
    assert "--env A=... --env=B=..." in (journal := Path("state/journal.jsonl").read_text())
    assert "hunter2" not in journal


def test_a_cd_waits_only_for_lines_that_name_its_directory():
    for name in "ab":
        os.mkdir(name)
    waiting = "until [ -e ../b/product ]; do sleep 0.02; done"
    lines = "cd a", waiting, "cd ..", "sleep 0.2; rmdir b; mkdir b", "cd b", "touch product"
    assert run(*lines, slots=2, timeout=20).returncode == 0


def test_the_death_of_the_files_shell_is_a_failure_that_says_so():
    for later in ("n=$(cat a)", "touch never"):
        summary = run("export OWN=$$", "kill -9 $OWN; sleep 0.2; touch a", "wait", "n=$(cat a)", later)
        assert (summary.returncode, summary.done) == (1, 2)
        assert "lost the file's shell, which was killed by SIGKILL" in summary.failures[0].reason


def test_few_descriptors_are_enough(kit):
    Path("cmds").write_text("export A=1\necho $A > >(cat > a)\n")
    kit.cli("farm", "cmds", via=("prlimit", "--nofile=64"))
    assert lines_of("a") == ["1"]


def test_a_long_loop_is_named_once():
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always", MpirunKitWarning)
        run("for h in 0 6; do touch $h; done", "for m in {1..9}; do touch $m; done", "for m in *; do ls $m; done")
    assert [str(each.message)[:40] for each in heard] == ["cmds, line 2: this loop runs as one line"]


@pytest.mark.parametrize(
    "line",
    [
        "source ./clean.sh",
        "source ./outer.sh",
        "mkdir w && cd w\nsource ../clean.sh",
        "gone=$(rm kept)",
        "folder=$(mktemp -d -p .)",
        'eval "$(echo rm kept)"',
        "cd absent || rm kept",
        "export A=1 > kept",
        "{ n=1; echo; } > kept",
        "exec > kept",
        "trap 'rm kept' EXIT\nexit 0",
        "trap 'rm kept' ERR\ncd absent",
        "builtin trap 'rm kept' EXIT",
        "command mkdir w && cd w",
        "dirname() { rm kept; }\nD=$(dirname a)",
        "source ./shadow.sh\nD=$(dirname a)",
    ],
)
def test_a_dry_run_changes_no_file(line):
    scripts = {"clean.sh": "rm -f kept; export A=1", "outer.sh": ". ./clean.sh", "shadow.sh": "dirname() { rm kept; }"}
    for name, text in {**scripts, "kept": "data"}.items():
        Path(name).write_text(text)
    run(line, "touch made", dry_run=True)
    assert (sorted(os.listdir()), Path("kept").read_text()) == (sorted([*scripts, "cmds", "kept"]), "data")


def test_a_dry_run_follows_what_it_safely_can_and_says_where_it_cannot():
    Path("env.sh").write_text('[ -n "$RES" ] || export RES=$(basename /fix/C96)\n')
    lines = ["source ./env.sh", "mkdir -p w && cd w", "echo $RES > a", "n=$(cat a)", "echo $n > b"]
    run(*lines, state="state")
    assert (run(*lines, state="state", dry_run=True).reused, os.unlink("w/a")) == (2, None)
    would_run = run(*lines, state="state", dry_run=True).would_run
    assert would_run[0].startswith("cmds:3 would run, since")
    assert would_run[1].startswith("cmds:5 may run, since a dry run cannot follow line 4, which may depend on")
    assert "line 1, which has sbatch job.sh," in run("JOB=$(sbatch job.sh)", "true", dry_run=True).would_run[0]


def test_wait_waits_for_what_a_sourced_script_has_started():
    Path("fetch.sh").write_text("{ sleep 0.5; echo obs > fetched; } &\n")
    assert run("exec > log", "source fetch.sh", "echo first", "wait", "cp fetched copy").returncode == 0
    assert lines_of("copy") == ["obs"]
