"""Cray PALS, by the stand-in that does what its sources say. tests/schedulers runs that inside real PBS jobs."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from support.machines import assert_nothing_left

from mpirun_kit import ExitStatusException, checkrun, mpi, openmp, plan, runstr


def test_a_venvs_python_runs_where_it_lies(pals):
    printed = runstr(mpi(sys.executable)["-c", "import mpirun_kit, sys; print(sys.executable)"])
    assert printed == f"{sys.executable}\n"


def test_a_script_finds_what_is_beside_it(pals):
    Path("model.sh").write_text('#!/bin/sh\ncat "$(dirname "$0")/beside"\n')
    Path("model.sh").chmod(0o755)
    Path("beside").write_text("found\n")
    assert runstr(mpi("./model.sh")) == "found\n"


def test_only_compiled_models_with_names_of_their_own_are_copied(pals, any_mpi):
    for path in ("atm/model", "ocn/model"):
        Path(path).parent.mkdir()
        shutil.copy(any_mpi.compiled(), path)
    atm, ocn = mpi("atm/model"), mpi("ocn/model")
    assert "--no-transfer" not in plan(atm * 2).argv
    assert plan(atm + ocn).argv[1] == "--no-transfer"
    assert plan(atm.cd(".")).argv[1] == "--no-transfer"


def test_groups_that_share_a_node_are_not_dealt_over_the_others(pals):
    host = mpi("printenv")["PALS_STAND_IN_HOST"]
    assert runstr(host * 4 + host.cpus(2) * 2).split() == ["nid1"] * 6


def test_ranks_that_depth_would_split_over_sockets_pin_themselves():
    split = plan(openmp(mpi("a"), 8).rpn(12) * 12, site="aurora")
    assert split.argv[split.argv.index("--cpu-bind") + 1] == "none" and "cpus=8" in "".join(split.files.values())
    assert plan(openmp(mpi("a"), 17).rpn(6) * 6, site="aurora").argv[-2:] == ["depth", "a"]
    assert "cpus=1" in "".join(plan(mpi("a").gpus(1) * 4, site="polaris").files.values())


@pytest.mark.slow
def test_a_launch_that_hangs_for_a_lost_node_is_ended(kit, pals):
    said = kit.cli("run", "-n", 16, "sleep", 200, env={"PALS_STAND_IN_LOSES": "nid2"}, expect=None)
    assert said.returncode != 0 and said.stderr.endswith("mpirun-kit: The node nid2 was lost.\n")
    assert_nothing_left()


def test_an_abort_with_0_fails_by_its_message(pals):
    message = "MPICH ERROR [Rank 0] - Abort(0) (rank 0 in comm 0): application called MPI_Abort(MPI_COMM_WORLD, 0)"
    with pytest.raises(ExitStatusException, match=r"rank 0, on nid1\) called MPI_Abort\(0\)"):
        checkrun(mpi("sh")["-c", 'echo "$0" >&2', message])


TASK = """
import json, os
from mpirun_kit.farm import Farm

def look():
    with open(f"/proc/{os.getppid()}/environ") as file:
        agent = dict(entry.split("=", 1) for entry in file.read().split("\\0") if entry)
    return [[each.get(name) for name in ("TMPDIR", "MPICH_GPU_SUPPORT_ENABLED")] for each in (os.environ, agent)]

with Farm(slots=1, launcher="pals") as farm:
    print(json.dumps(farm.submit(look).result()))
"""


def test_tasks_get_the_users_variables_and_not_the_agents(any_mpi, pals):
    printed = any_mpi.script(TASK, env={"TMPDIR": os.getcwd(), "MPICH_GPU_SUPPORT_ENABLED": 1}).stdout
    task, agent = json.loads(printed)
    assert task == [os.getcwd(), "1"]
    assert "palsd" in agent[0]
