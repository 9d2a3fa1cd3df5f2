"""An expression does the same under checkrun, as a farm's task and in a batch."""

import os
import shutil
from pathlib import Path

import pytest

from mpirun_kit import MpirunKitError, checkrun, exe, mpirun, mpiserial, openmp
from mpirun_kit.farm import Farm

sh = exe("sh")["-c"]
both = sh["echo out; echo err >&2; echo more"]
COMMANDS = {
    "input and output": (exe("sort") < "data") > "sorted",
    "one file both ways": (exe("sort") < "data") > "data",
    "one file by two names": (exe("sort") < "data") > "link",
    "input as errors": (exe("sort") < "data").err("./data"),
    "through a pipe": ((exe("cat") < "data") | exe("sort")) > "data",
    "appended to its input": (exe("head")["-n1"] < "data") >> "data",
    "a device both ways": (exe("cat") < "/dev/null") > "/dev/null",
    "no input": (exe("sort") < "absent") > "data",
    "no input for a pipe": ((exe("cat") < "absent") | exe("sort")) > "data",
    "no directory": exe("ls").cd("absent") > "data",
    "no program": exe("./absent") > "new",
    "a directory and a file": exe("ls").cd("folder") > "listed",
    "merged": both >= "log",
    "both streams to one name": (both > "log").err("log"),
    "both streams by two names": (both > "data").err("link"),
    "both stages' errors to one file": (sh["echo one >&2"].err("log") | sh["cat; echo two >&2"].err("log")) > "out",
    "a stage's errors with the output": (sh["echo one >&2"].err("log") | sh["cat; echo 2"]) > "log",
    "a failure upstream": (exe("false") | exe("cat")) > "new",
    "a reader that has had enough": (exe("yes") | exe("head")["-n1"]) > "new",
    "text": (exe("cat") << "a\\tb %s\n") > "new",
    "a builtin's name": exe("echo")["-n", "a\\tb", "$HOME", "*"] > "new",
    "variables": sh['echo "$A"'].env(A="it's $x") > "new",
    "no variables": exe("printenv")["A"].clearenv().env(A="1") > "new",
    "threads": openmp(exe("printenv")["OMP_NUM_THREADS"], 1) > "new",
    "an odd name": exe("echo") > "-a b~",
}


def in_a_farm(command):
    with Farm(slots=1) as farm:
        farm.add(command).result()


def outcome(run, command):
    os.makedirs("here/folder")
    os.chdir("here")
    Path("data").write_text("b\na\n")
    os.symlink("data", "link")
    try:
        run(command)
        succeeded = True
    except (MpirunKitError, OSError):
        succeeded = False
    files = {path.name: path.read_text() for path in Path().iterdir() if path.is_file()}
    os.chdir("..")
    shutil.rmtree("here")
    return succeeded, files


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_the_three_ways_agree(name):
    wanted = outcome(checkrun, COMMANDS[name])
    assert outcome(in_a_farm, COMMANDS[name]) == wanted
    assert outcome(lambda command: checkrun(mpirun(mpiserial(command))), COMMANDS[name]) == wanted
