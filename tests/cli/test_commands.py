import json

import pytest

from mpirun_kit import mpi, openmp, plan
from mpirun_kit.cli.main import main


def test_the_json_of_a_plan_is_the_plan(capsys):
    assert main(["plan", "--json", "--site", "wcoss2", "--nodes", "4", "-n", "96", "-t", "4", "./atm", "a b"]) == 0
    printed, planned = json.loads(capsys.readouterr().out), plan(openmp(mpi("./atm")["a b"], 4) * 96, site="wcoss2")
    names = ("launcher", "site", "argv", "env", "files", "nodes")
    assert [printed[name] for name in names] == [getattr(planned, name) for name in names]
    assert (printed["launcher"], printed["nodes"]) == ("pbs_cray_intel", 3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "usage"),
        ("fram", "Did you mean 'farm'"),
        ("run -n 2", "A program is missing"),
        ("run -n 2 true :", "A program is missing"),
        ("run -n -1 true", "cannot be multiplied by -1"),
        ("run -n two true", "invalid int"),
        ("run -t 0 true", "threads"),
        ("run --env A true", "--env A=VALUE"),
        ("run --timeout soon true", "soon"),
        ("run --on-hang kill true", "need --watch"),
        ("run --launcher hydar true", "Did you mean 'hydra'"),
        ("plan --site herra true", "Did you mean 'hera'"),
        ("plan --site hera --nodes 1 -n 41 true", "41"),
        ("info --site absent.yaml", "does not exist"),
        ("farm absent", "Cannot read the command file"),
        ("farm . ", "Is a directory"),
        ("farm /dev/null -j 0", "slots"),
        ("farm /dev/null --state /dev/null/state", "Cannot write the journal"),
        ("status absent", "Is that a farm's state folder?"),
        ("report absent -o report.html", "Is that a farm's state folder?"),
    ],
)
def test_bad_input_gets_a_message(kit, words, message):
    done = kit.cli(*words.split(), expect=2)
    assert (message in done.stderr, "Traceback" in done.stderr, done.stdout) == (True, False, ""), done.stderr


def test_run_exits_as_the_launch_does(any_mpi):
    any_mpi.cli("run", "sh", "-c", "exit 7", expect=7)
    any_mpi.cli("run", "--timeout", 1, "sleep", 60, expect=124)
    assert "not found" in any_mpi.cli("run", "./absent", expect=127).stderr
    assert any_mpi.cli("run", "echo", "\\:", "-n", "3").stdout == ": -n 3\n"


def test_info_names_each_plugin(any_mpi):
    printed = any_mpi.cli("info").stdout
    assert f"Launcher:    {any_mpi.launcher}" in printed
    assert all(name in printed for name in ("slurm_srun", "pbs_cray_intel", "openmpi", "hydra", "mpiserial", "wcoss2"))
