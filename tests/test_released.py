"""What release 0.1.0 offered, and what it stored, must keep working."""

import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
from support import surface
from support.machines import ROOT, lines_of

from mpirun_kit.farm import run_files, status
from mpirun_kit.farm.node import probe

SAMPLES = ROOT / "tests/data"
RELEASED = json.loads((SAMPLES / "released_surface.json").read_text())
SAME_PYTHON = sys.version_info[:2] == (3, 11)  # functions and children are stored for one version


@pytest.fixture(scope="module")
def present():
    return surface.describe()


def test_every_public_name_is_defined_where_it_was(present):
    """A function's digest holds the module of each name that it uses, so a move would rerun finished work."""
    assert {name: present["homes"].get(name) for name in RELEASED["homes"]} == RELEASED["homes"]


def test_every_call_takes_what_it_took(present):
    def positional(parameters):
        return [parameter.rstrip("=") for parameter in parameters if "POSITIONAL" in parameter]

    for name, old in RELEASED["signatures"].items():
        new = present["signatures"][name]
        assert positional(new)[: len(positional(old))] == positional(old), name
        assert [each for each in old if each not in new and each + "=" not in new] == [], name
        assert [each for each in new if each not in old and each[-1] != "=" and ":VAR_" not in each] == [], name


def test_every_flag_is_still_there(present):
    for command, flags in RELEASED["flags"].items():
        assert set(flags) <= set(present["flags"][command]), command


def test_version_1_of_a_command_farm_opens_whole(kit):
    shutil.copytree(SAMPLES / "state_v1/commands", ".", dirs_exist_ok=True)
    assert [status("state")[name] for name in ("done", "failed", "pending")] == [3, 1, 0]
    assert kit.cli("status", "state", "--output", 1).stdout == "first\n"
    assert run_files("cmds", state="state").reused == 3


def test_version_1_of_a_function_farm_opens_whole(kit, monkeypatch):
    shutil.copytree(SAMPLES / "state_v1/functions", ".", dirs_exist_ok=True)
    with monkeypatch.context() as patch:
        patch.delattr(pickle, "loads")
        assert [status("state")[name] for name in ("done", "failed", "skipped")] == [8, 1, 1]
    kit.cli("report", "state", "-o", "report.html")
    assert kit.run(kit.python, "script.py").stdout == "3 2000 [1, 2, 3] 3\n"
    assert status("state")["reused"] == (8 if SAME_PYTHON else 5)


@pytest.mark.skipif(not SAME_PYTHON, reason="the sample's functions were stored by Python 3.11")
def test_only_what_failed_in_a_stored_graph_runs_again(any_mpi):
    shutil.copytree(SAMPLES / "state_v1/rich", ".", dirs_exist_ok=True)
    Path("open").touch()
    env = {"CASE": os.getcwd(), "MPIRUN_KIT_SCRATCH": os.getcwd()}
    printed = any_mpi.run(any_mpi.python, "script.py", env=env).stdout
    assert printed == "[0, 1, 4] [Point(x=1, y=4), ('shell#1', 1), 0, 10]\n"
    assert sorted(lines_of("ran")) == ["late", "late mpi"]
    assert [status("state")[name] for name in ("reused", "done", "failed")] == [10, 13, 0]
    assert f"from {probe.__name__} import {probe.main.__name__}".encode() in Path("state/results.bin").read_bytes()


@pytest.mark.skipif(not SAME_PYTHON, reason="the sample's functions were stored by Python 3.11")
def test_only_what_was_forgotten_in_version_2_runs_again(kit):
    shutil.copytree(SAMPLES / "state_v2/functions", ".", dirs_exist_ok=True)
    os.utime("in.txt", (1_700_000_000, 1_700_000_000))  # git keeps no times
    printed = kit.run(kit.python, "script.py").stdout
    assert printed == "[70000, 70000] [{'b': 2, 'a': 1}, None, 'in.txt', 1, 0] [{'y': 1, 'x': 2}, 3]\n"
    assert lines_of("ran") == ["forgotten"]
    assert [status("state")[name] for name in ("reused", "done", "run")] == [10, 11, 3]


@pytest.mark.skipif(not SAME_PYTHON, reason="the sample's functions were stored by Python 3.11")
def test_every_public_name_in_version_2_is_read_and_only_what_failed_runs_again(any_mpi):
    shutil.copytree(SAMPLES / "state_v2/rich", ".", dirs_exist_ok=True)
    for name, nanoseconds in (("in.txt", 1_700_000_000 * 10**9), ("out.txt", 1_798_539_641_882_831_028)):
        os.utime(name, ns=(nanoseconds, nanoseconds))
    Path("open").touch()
    env = {"CASE": os.getcwd(), "MPIRUN_KIT_SCRATCH": os.getcwd()}
    assert any_mpi.run(any_mpi.python, "script.py", env=env).stdout.splitlines() == [
        "[] [Point(x=0, y=0), Point(x=2, y=1)] [70000] 70000 7",
        "True True",
        "1 exit status 3600.0 unknown hydra 4 log",
        "pbs_cray_intel 2 ['mpiexec', '--hostfile', '/tmp/case/.mpirun_kit.aabec901149740c9/hosts'] True True",
        "True True",
    ]
    late = ["late command", "late follow-on", "late job", "late large", "late mpi", "late names"]
    assert sorted(lines_of("ran")) == late
    assert [status("state")[name] for name in ("reused", "done", "failed")] == [15, 21, 0]


def test_only_the_failed_line_of_version_2_runs_again():
    shutil.copytree(SAMPLES / "state_v2/commands", ".", dirs_exist_ok=True)
    Path("open").touch()
    assert run_files("cmds", state="state").reused == 7
    assert lines_of("ran") == ["late"]
