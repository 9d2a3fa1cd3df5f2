"""Ten launches, and the test that a real scheduler gives each of them a job that fits."""

import json
import pickle
from pathlib import Path

from mpirun_kit import mpi, openmp, plan

RANK = mpi("true")
LAUNCHES = {
    "part of a node": RANK * 3,
    "a short last node": RANK * 10,
    "threads": openmp(RANK, 4) * 4,
    "threads that leave cores over": openmp(RANK, 3) * 5,
    "coupled on one node": RANK + openmp(RANK, 2) * 2,
    "coupled": RANK + openmp(RANK, 2) * 4 + openmp(RANK, 3) * 2,
    "spread writers": openmp(RANK, 2) * 2 + RANK.rpn(2) * 3,
    "memory": RANK.memory("1500M") * 5,
    "memory for some": RANK.memory("2500M") * 2 + RANK,
    "GPUs": RANK.gpus(2) * 3 + RANK * 2,
}
HARD_TEXT = """a "b" '''c''' #d $HOME `id` \\ ; é"""

_INSIDE = """
import json, pickle, sys
from mpirun_kit import check, plan
job = pickle.load(open("launch", "rb"))
planned, result = plan(job), check(job)
layout = planned.details.layout
found = {"nodes": len(layout.allocation.hosts), "ranks": [ranks for _, ranks in layout.hosts]}
print("FOUND", json.dumps({**found, "problems": result.problems, "warnings": planned.warnings}))
"""


def site_for(scheduler, more=""):
    Path("lab.yaml").write_text(f"scheduler: {scheduler}\ncores: 8\ngpus: 4\nmemory: 4000M\n{more}")
    return "lab.yaml"


def assert_card_fits(install, scheduler, job, submit):
    """``submit`` runs the text of a job script in this folder, and returns what it printed."""
    planned = plan(job, site=site_for(scheduler))
    Path("launch").write_bytes(pickle.dumps(job))
    Path("inside.py").write_text(_INSIDE)
    card = planned.card(time="5m")
    output = submit(f"{card}cd {Path.cwd()}\nMPIRUN_KIT_SITE=lab.yaml {install.python} inside.py\n")
    assert "FOUND " in output, card + output
    found = json.loads(output.partition("FOUND ")[2].splitlines()[0])
    assert (found["nodes"], found["problems"]) == (planned.nodes, []), card
    expected = [ranks for _, ranks in planned.details.layout.hosts]
    evened_out = scheduler == "slurm" and max(found["ranks"]) <= max(expected)  # as 24.11 does to a short last node
    assert found["ranks"] == expected or evened_out, card
    assert [warning for warning in found["warnings"] if "unpinned" not in warning] == [], card


TABLE_JOBS = {
    "coupled": {"programs": {"atm": {"ranks": 3, "threads": 2, "fill_nodes": True}, "ocn": {"ranks": "1 + 1"}}},
    "post": {"ranks": 2, "node_memory": "all"},
    "small": {"ranks": 2, "exclusive": False},
}


def assert_table_card_fits(install, scheduler, name, submit):
    table = {"sites": [site_for(scheduler)], "defaults": {"time": "PT5M"}, "jobs": TABLE_JOBS}
    Path("jobs.yaml").write_text(json.dumps(table))
    words = f"--table jobs.yaml --site lab --job {name}"
    card = install.cli("card", *words.split()).stdout
    output = submit(f"{card}cd {Path.cwd()}\n{install.tool('mpirun-kit')} check {words}\n")
    assert f"OK: {6 if name == 'coupled' else 2} ranks ran as asked" in output, card + output
