"""A program's own prefix and modules, with real Lmod."""

import os
import pickle
import subprocess
from pathlib import Path

import pytest
from support.machines import execute, lines_of, missing

from mpirun_kit import ExitStatusException, ModuleError, checkrun, exe, mpi, mpirun, mpiserial, plan, runstr
from mpirun_kit.farm import Farm, run_files

LMOD = "/usr/share/lmod/lmod/init/bash"
SHOW = 'echo "$(model)-$FLAVOUR-${OLD-unset}-$OMP_NUM_THREADS"'


def script(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"#!/bin/sh\n{text}\n")
    Path(path).chmod(0o755)


@pytest.fixture
def lmod(monkeypatch):
    """The modules air and sea each bring a program ``model``. ``loads`` has a line for each load."""
    if not os.path.exists(LMOD):
        missing("Lmod is not installed")
    here = Path.cwd()
    for name in ("air", "sea"):
        script(f"{name}/model", f'echo {name}; exit "${{1-0}}"')
        (here / "modules" / name).mkdir(parents=True)
        (here / "modules" / name / "1.lua").write_text(
            f'prepend_path("PATH", "{here / name}")\nsetenv("FLAVOUR", "{name} $x")\nsetenv("OMP_NUM_THREADS", "9")\n'
            f'execute{{cmd="echo {name} >> {here}/loads", modeA={{"load"}}}}\n' + 'unsetenv("OLD")\n' * (name == "sea")
        )
    environ = {**os.environ, "MODULEPATH": str(here / "modules"), "HOME": str(here), "OLD": "old"}
    listing = execute(["bash", "-c", f". {LMOD}; env -0"], env=environ).stdout
    for name, _, value in (entry.partition("=") for entry in listing.split("\0") if entry):
        if os.environ.get(name) != value:
            monkeypatch.setenv(name, value)


def test_they_are_part_of_the_expression():
    rank = mpi(exe("ocn").prefix("perf", "stat").modules("a", ["b"])).prefix("nice")
    assert repr(rank) == "mpi('ocn').modules('a', 'b').prefix('nice', 'perf', 'stat')"
    assert rank != mpi("ocn")
    for expression in (rank, mpirun(mpi("ocn") * 2).prefix("nice"), exe("ocn").modules("a"), exe("ocn")):
        assert pickle.loads(pickle.dumps(expression)) == expression
    assert plan(mpi("ocn").prefix("nice") * 2, site="hera").argv[-2:] == ["nice", "ocn"]


def test_two_programs_in_one_world(lmod, mpi_install):
    world = "from mpi4py import MPI; import os; os.system('''%s''' + str(MPI.COMM_WORLD.size))" % (SHOW + "-")
    program = mpi_install.python, "-c", world
    words = "-n", 2, "--module", "air", *program, ":", "-n", 2, "--module", "sea/1", "--env", "FLAVOUR=mine", *program
    said = mpi_install.cli("run", *words).stdout
    assert sorted(said.splitlines()) == ["air-air $x-old-1-4"] * 2 + ["sea-mine-unset-1-4"] * 2
    assert lines_of("loads") == ["air", "sea"]


def test_under_srun(lmod, kit, lab):
    words = "-n", 2, "--ppn", 1, "--module", "air", "model", ":", "--module", "sea", "--prefix=nice", "model"
    assert sorted(kit.cli("run", *words, via=lab.salloc()).stdout.split()) == ["air", "air", "sea"]
    assert lines_of("loads") == ["air", "sea"]


def test_serial_commands_batches_and_tasks(lmod, any_mpi):
    command = exe("sh")["-c", SHOW].modules("sea").prefix("env", "OMP_NUM_THREADS=7")
    expected = "sea-sea $x-unset-7\n"
    assert runstr(command) == runstr(mpirun(mpiserial(command))) == expected
    assert subprocess.check_output(["sh", "-c", command.to_shell()], text=True) == expected
    Path("cmds").write_text(f"{SHOW} > line")
    assert run_files("cmds", modules=["sea"], prefix=["env", "OMP_NUM_THREADS=7"]).returncode == 0
    with Farm() as farm:
        farm.add(command > "task")
        farm.add(mpirun(mpi(command)) > "launch")
    assert {Path(name).read_text() for name in ("line", "task", "launch")} == {expected}


def test_another_module_runs_finished_work_again(lmod):
    Path("cmds").write_text("model >> lines")
    for name in ("air", "air", "sea"):
        assert run_files("cmds", modules=[name], state="lines.state").returncode == 0
        with Farm(state="tasks.state") as farm:
            farm.add(exe("model").modules(name) >> "tasks", key="one")
    assert lines_of("lines") == lines_of("tasks") == ["air", "sea"]


def test_module_need_not_be_exported(lmod, monkeypatch):
    for name in [name for name in os.environ if name.startswith("BASH_")]:
        monkeypatch.delenv(name)
    assert runstr(exe("model").modules("air").env(PATH="/usr/bin:/bin")) == "air\n"


@pytest.mark.parametrize(
    ("said", "listed", "loads"),
    [
        ("ERROR: this version is old", "sea/2:air/1", True),
        ("air(3):ERROR:105: Unable to locate a modulefile for sea", "air/1", False),
        ("ERROR: Unable to locate a modulefile for air", "airy/1", False),
    ],
)
def test_an_error_beside_status_0(monkeypatch, said, listed, loads):
    monkeypatch.setenv("BASH_FUNC_module%%", f"() {{ echo '{said}'; export LOADEDMODULES={listed}; }}")
    command = exe("printenv")["LOADEDMODULES"].modules("air")
    if loads:
        assert runstr(command) == f"{listed}\n"
    else:
        with pytest.raises(ModuleError, match="Unable to locate"):
            runstr(command)


def test_an_unknown_module_starts_nothing(lmod, any_mpi):
    with pytest.raises(ModuleError, match=r"Cannot load air ice. The module command says: .*unknown.*ice"):
        checkrun(exe("touch")["ran"].modules("air", "ice"))
    assert "Cannot load ice" in any_mpi.cli("run", "touch", "ran", ":", "--module", "ice", "true", expect=2).stderr
    assert not Path("ran").exists()
    planned = plan(mpi("atm").modules("ice"), site="hera")
    assert "The plan lacks the variables of its modules" in planned.explain()
    with pytest.raises(ModuleError):
        planned.to_shell()


def test_a_failure_names_the_model(any_mpi):
    script("ocn", "exit 3")
    with pytest.raises(ExitStatusException) as caught:
        checkrun(exe("./ocn").prefix("nice"))
    assert caught.value.failure.program == "./ocn"
    said = any_mpi.cli("run", "true", ":", "--prefix=nice", "--prefix=-n1", "./ocn", expect=3).stderr
    assert "./ocn (rank 1" in said


@pytest.mark.parametrize(
    ("text", "status", "expected"),
    [
        ('exec "$@"', 0, "OK: 2 ranks ran as asked.\n"),
        ('OMP_NUM_THREADS=5 exec "$@"', 1, "OMP_NUM_THREADS"),
        ('exec "$1" "$2" "$3" "$4" /no/python', 0, "Not checked: what ranks see inside the prefix of true (./box)"),
        ("echo no such image; exit 255", 1, "in the prefix of true (./box). no such image"),
    ],
)
def test_check_probes_inside_the_prefix_where_it_can(any_mpi, text, status, expected):
    script("box", text)
    said = any_mpi.cli("check", "true", ":", "--prefix=./box", "true", expect=status).stdout
    assert expected in said
    assert ("Not checked: what ranks" in said) == ("Not checked" in expected)
