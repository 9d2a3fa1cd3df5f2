"""What earlier releases stored must open whole, and its finished work must be reused."""

import os
import pickle
import shutil
import sys
from pathlib import Path

import cloudpickle
import pytest
from support.machines import ROOT, lines_of

from mpirun_kit.farm import results, run_files, status
from mpirun_kit.farm.legacy import names
from mpirun_kit.farm.wire.blobs import loads

SAMPLES = ROOT / "tests/data"
SAME_PYTHON = sys.version_info[:2] == (3, 11)  # functions and children are stored for one version


@pytest.mark.parametrize(("old", "new"), names.NEW_PATHS.items(), ids=lambda path: path[1])
def test_each_old_path_leads_to_the_place_that_defines_it(old, new):
    found = names.find(*old)
    assert (found.__module__, found.__qualname__) == new
    assert names.digested_as(found) == old


def test_a_stored_function_may_list_a_module_that_has_gone():
    class Gone:
        def __reduce__(self):
            return cloudpickle.cloudpickle.subimport, ("mpirun_kit.farm.gone",)

    assert loads(pickle.dumps([Gone(), 7], 5)) == [None, 7]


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
    any_mpi.run(any_mpi.python, "script.py", env=env)
    assert sorted(lines_of("ran")) == late


def test_only_the_failed_line_of_version_2_runs_again():
    shutil.copytree(SAMPLES / "state_v2/commands", ".", dirs_exist_ok=True)
    Path("open").touch()
    assert run_files("cmds", state="state").reused == 7
    assert run_files("cmds", state="state").reused == 8
    assert lines_of("ran") == ["late"]


def test_lines_of_version_3_are_reused_until_their_script_changes(monkeypatch):
    shutil.copytree(SAMPLES / "state_v3/commands", ".", dirs_exist_ok=True)
    monkeypatch.setenv("PDY", "20261225")
    Path("open").touch()
    assert run_files("cmds", state="state").reused == 4
    assert lines_of("ran") == ["late"]
    Path("post.sh").write_text("#!/bin/sh\necho mended $1 >> ran\n")
    run_files("cmds", state="state")
    assert sorted(lines_of("ran")) == ["late", "late", "mended a", "mended b"]


@pytest.mark.skipif(not SAME_PYTHON, reason="the sample's functions were stored by Python 3.11")
def test_only_what_failed_in_version_3_runs_again(kit):
    shutil.copytree(SAMPLES / "state_v3/functions", ".", dirs_exist_ok=True)
    assert {each.name: each.value for each in results("state")}["member(kappa=2)"] == 4
    Path("open").touch()
    assert kit.run(kit.python, "script.py").stdout == "[2, 4] 70000 in.txt 6\n"
    assert lines_of("ran") == ["late"]
