import json
import re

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
        ("run -t many true", "neither a number nor env"),
        ("run --add=-n4 true", "--add: -n4 sets a count"),
        ("run --add=verbose true", "Start it with a dash"),
        ("run --add --unbuffered true", "as in --add=--unbuffered"),
        ("run --unbuffered true", "write --add=--unbuffered"),
        ("run true : --site hera true", "--site cannot follow a colon"),
        ("card --site hera true", "--time"),
        ("card --site hera --time 30:00 true", "HH:MM:SS"),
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


def planned(capsys, *words):
    assert main(["plan", "--json", *words, "a"]) == 0
    return json.loads(capsys.readouterr().out)


def test_an_added_option_replaces_the_kits_and_the_sites_but_not_the_layout(capsys):
    added = "--add=--distribution=block:cyclic", "--add=--mem=1G", "--add=--comment 'a b'"
    argv = planned(capsys, "--site", "ursa", *added)["argv"]
    assert [word for word in argv if word.startswith(("--dist", "--mem"))] == [
        "--distribution=block:cyclic",
        "--mem=1G",
    ]
    assert argv[argv.index("--comment") + 1] == "a b"
    [warning] = planned(capsys, "--site", "hera", "--add=--distribution=cyclic", "-n", "41")["warnings"]
    assert "--distribution=cyclic gives way to --distribution=plane=40" in warning


def test_an_added_option_reaches_the_launcher(mpi_install):
    option = "-x ADDED=yes" if mpi_install.launcher == "openmpi" else "-genv ADDED yes"
    assert mpi_install.cli("run", f"--add={option}", "printenv", "ADDED").stdout == "yes\n"


@pytest.mark.parametrize(("exported", "seen"), [("2", "2"), ("2,1", "2,1"), (None, "unset")])
def test_threads_as_the_shell_has_them(any_mpi, exported, seen):
    env = {"OMP_NUM_THREADS": exported} if exported else {}
    show = "sh", "-c", "echo $0 ${OMP_NUM_THREADS-unset}"
    done = any_mpi.cli("run", "-t", "env", *show, "a", env=env)
    assert (done.stdout, done.stderr) == (f"a {seen}\n", "")
    printed = any_mpi.cli("run", "-t", "env", *show, "a", ":", "-t", 1, *show, "b", env=env).stdout
    assert sorted(printed.splitlines()) == [f"a {seen}", "b 1"]
    assert "OK" in any_mpi.cli("check", "-n", 1, "-t", "env", env=env).stdout


def test_an_exported_number_of_threads_is_not_overruled_in_silence(capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert "OMP_NUM_THREADS=4 is overruled: a gets 1 thread" in planned(capsys, "--site", "hera")["warnings"][0]
    assert planned(capsys, "--site", "hera", "-t", "1")["warnings"] == []
    assert "--cpus-per-task=4" in planned(capsys, "--site", "hera", "-t", "env")["argv"]


@pytest.mark.parametrize(
    "words",
    [
        "plan --site wcoss2 --ppn 4 --cpus 2 -n 8 --env A=b a : -t 2 b",
        "plan --site perlmutter --label --turbo --gpus 1 --memory 1G --cd x -n 8 a",
        "plan --site hera --nodes 1 --ppn 2 -n 8 a",
        "plan --site hera --allranks a",
        "plan --launcher hydra --turbo a",
        "plan --add=-n --add=3 a",
        "run --timeout 0.5 -n 1 sleep 100",
    ],
)
def test_the_command_line_is_answered_in_its_own_words(any_mpi, words):
    done = any_mpi.cli(*words.split(), expect=None)
    said = done.stdout + done.stderr
    assert said and re.findall(r"\.\w+\(|openmp\(|mpi\(|allranks=|label_io|mpirun_kit:", said) == []
