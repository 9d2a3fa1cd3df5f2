"""A command runs again when a script that it reaches has changed, however the scripts on the way name it."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from support.machines import lines_of

from mpirun_kit import exe
from mpirun_kit.farm import Farm, run_files, status


def script(path, text, first="#!/bin/bash"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f"{first}\n{text}\n")
    Path(path).chmod(0o755)


def reruns(**options):
    summary = run_files("cmds", state="state", **options)
    assert summary.returncode == 0, summary
    return summary.done - summary.reused


def assert_follows(edit, **options):
    assert [reruns(**options), reruns(**options)] == [1, 0]
    edit()
    assert [reruns(**options), reruns(**options)] == [1, 0]


WAYS = {
    "its own folder": 'HERE=$(cd "$(dirname "$0")" && pwd)\n"$HERE/step.sh"',
    "BASH_SOURCE": 'HERE="$( cd -- "$( dirname -- "${BASH_SOURCE[0]}" )" &> /dev/null && pwd )"; $HERE/step.sh',
    "readlink": "here=`dirname $(readlink -f $0)`; bash $here/step.sh",
    "a trimmed name": "${0%/*}/step.sh",
    "a sourced setting": ". ./settings; $USH/step.sh",
    "a quoted default": 'export STEP=${STEP:-"${PWD}/ush/step.sh"}; $STEP',
    "an assigned default": ": ${STEP:=ush/step.sh}; $STEP",
    "either branch": "if false; then S=ush/none.sh; elif true; then S=ush/step.sh; else S=none; fi; $S",
    "after a subshell": "(cd ush && true); ush/step.sh",
    "pushd": "pushd ush; ./step.sh; popd",
    "after a here-document": "cat <<END\ndon't\nEND\nush/step.sh",
    "PATH": "export PATH=$PWD/ush:$PATH; step.sh",
    "a copy": "cp ush/step.sh .; ./step.sh",
    "a link with another name": 'pgm=model.x; ln -sf ush/step.sh $pgm; "./$pgm"',
    "a loop": "for name in ush/s*.sh; do $name; done",
    "a loop of relative names": "for name in ush/s*.sh; do ./$name; done",
    "a long loop": f"for name in {' '.join(f'x{n}' for n in range(40))} step; do ush/$name.sh 2> /dev/null; done",
    "a log of the same name": "mkdir -p logs; time -p ush/step.sh > logs/step.sh",
    "after a comment": "# as in: job.sh \\\nush/step.sh",
    "an array": 'steps=(true ush/step.sh); "${steps[1]}"',
    "an argument": 'shift; exec "$@"',
    "a function": 'attempt() { timeout 60 "$@" || exit; }; attempt ush/step.sh',
    "an unset launcher": "$APRUN ush/step.sh",
    "a variable of the caller": "export USH=ush; ush/middle.sh",
    "eval": 'line="ush/step.sh 1"; eval "$line"',
    "a substitution": 'echo "$(ush/step.sh)"',
    "Python's subprocess": f"{sys.executable} ush/driver.py",
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_script_that_a_script_runs(way):
    script("ush/job.sh", WAYS[way])
    script("ush/middle.sh", "$USH/step.sh")
    script("ush/driver.py", "import subprocess\nsubprocess.run(['ush/step.sh', str(1)], check=True)", first="")
    script("ush/step.sh", "echo old > product")
    Path("settings").write_text("export USH=$PWD/ush\n")
    Path("cmds").write_text("ush/job.sh first ush/step.sh\n")
    assert_follows(lambda: script("ush/step.sh", "echo new > product"))
    assert [path.read_text() for path in Path().rglob("product")] == ["new\n"]


@pytest.mark.parametrize("wrapper", ["./wrap.sh", "time"])
def test_lines_that_hand_one_wrapper_different_scripts(wrapper):
    script("wrap.sh", 'exec "$@"')
    for name in "ab":
        script(f"{name}.sh", f"echo {name} >> ran")
    Path("cmds").write_text(f"{wrapper} ./a.sh\n{wrapper} ./b.sh\n")
    reruns(slots=1)
    script("b.sh", "echo new >> ran")
    assert (reruns(), lines_of("ran")) == (1, ["a", "b", "new"])


def test_a_script_that_is_made_by_its_caller_is_no_change():
    script("job.sh", "echo 'echo '$1 > made.sh; bash made.sh")
    Path("cmds").write_text("./job.sh a\nwait\n./job.sh b\n")
    reruns()
    assert reruns() == 0


def test_a_file_that_is_sourced_if_it_is_there():
    Path("cmds").write_text("if [ -f local.sh ]; then . ./local.sh; fi; echo $DT > product\n")
    assert_follows(lambda: Path("local.sh").write_text("DT=7\n"))
    os.remove("local.sh")
    assert (reruns(), lines_of("product")) == (1, [""])


def test_a_prefix():
    script("wrap.sh", 'exec "$@"')
    Path("cmds").write_text("true\n")
    assert_follows(lambda: script("wrap.sh", 'export DT=2; exec "$@"'), prefix=["./wrap.sh"])


@pytest.mark.parametrize(
    ("line", "name", "values"),
    [
        ("post", "BASH_FUNC_post%%", ["() { echo 1; }", "() { echo 2; }"]),
        ("echo $TEMP", "TEMP", ["280", "290"]),
        ("bash -c 'A=(x y); echo ${A[at]}'", "at", ["0", "1"]),
        ("./card.sh", "QUEUE", ["dev", "prod"]),
    ],
)
def test_a_variable(line, name, values, monkeypatch):
    script("card.sh", "cat <<END\n#PBS -q $QUEUE\nEND")
    Path("cmds").write_text(f"{line}\n")
    monkeypatch.setenv(name, values[0])
    assert_follows(lambda: monkeypatch.setenv(name, values[1]))


@pytest.mark.parametrize("line", ["cat < f006 > f006.out", "echo $(< f006)"])
def test_a_file_that_is_read_by_a_redirect(line):
    Path("f006").write_text("1")
    Path("cmds").write_text(f"{line}\n")
    assert_follows(lambda: Path("f006").write_text("2"))


def test_threads_count_for_a_line_that_names_them_and_tracing_does_not():
    Path("cmds").write_text("echo $OMP_NUM_THREADS\n")
    assert reruns(threads=1, slots=2) == 1
    Path("cmds").write_text("#!/bin/bash -x\necho $OMP_NUM_THREADS\n")
    assert [reruns(threads=1, slots=2), reruns(threads=2, slots=2)] == [0, 1]


def test_a_directory_that_a_command_enters_is_made_again():
    def make_again():
        shutil.rmtree("m1")
        os.mkdir("m1")

    def reused():
        with Farm(state="calls") as farm:
            farm.add(exe("touch")["of_call"].cd("m1"))
        return status("calls")["reused"]

    os.mkdir("m1")
    Path("cmds").write_text("cd m1 && touch of_line\n")
    assert [reused(), reused()] == [0, 1]
    assert_follows(make_again)
    assert (reused(), sorted(os.listdir("m1"))) == (0, ["of_call", "of_line"])


@pytest.mark.parametrize(
    ("line", "edited"),
    [
        ("python -m post", "post.py"),
        ("python -O post.py", "post.py"),
        ("python added.py", "lib/helper.py"),
        ("PYTHONPATH=lib python plain.py", "lib/helper.py"),
        ("env/bin/python plain.py", "lib/helper.py"),
    ],
)
def test_a_python_module(line, edited, kit, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    kit.run(kit.python, "-m", "venv", "--without-pip", "env")
    Path(next(Path().glob("env/lib/*/site-packages")), "editable.pth").write_text(os.path.abspath("lib"))
    script("post.py", "if __name__ == '__main__':\n    print(1)", first="")
    script("lib/helper.py", "print(1)", first="")
    script("added.py", "import os, sys\nsys.path.append(os.path.join(os.getcwd(), 'lib'))\nimport helper", first="")
    script("plain.py", "import helper", first="")
    Path("cmds").write_text(f"{line}\n")
    assert_follows(lambda: Path(edited).write_text(Path(edited).read_text().replace("1", "22")))


@pytest.mark.parametrize(
    "text",
    [
        "echo 1 > nml\nwait\ncat < nml > out1\nwait\necho 2 > nml\nwait\ncat < nml > out2",
        "echo true > run.sh\nwait\nsh run.sh a\nwait\necho : > run.sh\nwait\nsh run.sh b",
        "./prepare.sh && cd m1 && touch product",
        "./configure.sh",
    ],
)
def test_what_the_lines_themselves_make_is_no_change(text):
    os.mkdir("m1")
    Path("default").write_text("DT=1\n")
    script("prepare.sh", "rm -rf m1; mkdir m1")
    script("configure.sh", "cp default config; [ -f config ] && . ./config")
    Path("cmds").write_text(f"{text}\n")
    assert (reruns() > 0, reruns(), reruns()) == (True, 0, 0)


def test_a_program_that_an_earlier_line_copies():
    script("exec/model.x", "echo old > product")
    Path("cmds").write_text("cp exec/model.x .\nwait\n./model.x\n")
    reruns()
    script("exec/model.x", "echo new > product")
    assert (reruns(), lines_of("product"), reruns()) == (2, ["new"], 0)


@pytest.mark.parametrize(("text", "counts"), [("./inner.sh", True), ("true || ./inner.sh", False)])
def test_a_variable_counts_if_a_script_that_really_ran_names_it(text, counts, monkeypatch):
    script("inner.sh", "echo $DATA")
    script("job.sh", text)
    Path("cmds").write_text("./job.sh\n")
    monkeypatch.setenv("DATA", "job1")
    reruns()
    monkeypatch.setenv("DATA", "job2")
    assert reruns() == counts
