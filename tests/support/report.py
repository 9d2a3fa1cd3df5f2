"""Writes what this rank sees to $REPORTS/RANK.json. With NO_MPI set, the launcher's variable gives the rank."""

import json
import os
import sys

seen = {"program": sys.argv[0], "args": sys.argv[1:], "cwd": os.getcwd(), "env": dict(os.environ)}
seen |= {"threads": int(os.environ["OMP_NUM_THREADS"]), "stack": os.environ.get("OMP_STACKSIZE", "")}
seen |= {"host": os.environ.get("PALS_STAND_IN_HOST", os.uname().nodename), "mask": sorted(os.sched_getaffinity(0))}
if os.environ.get("NO_MPI"):
    names = ("PALS_RANKID", "OMPI_COMM_WORLD_RANK", "FLUX_TASK_RANK", "PMI_RANK", "SLURM_PROCID")
    rank = next(os.environ[name] for name in names if name in os.environ)
else:
    from mpi4py import MPI

    rank = MPI.COMM_WORLD.rank
    seen |= {"size": MPI.COMM_WORLD.size, "sum": MPI.COMM_WORLD.allreduce(rank)}
with open(f"{os.environ['REPORTS']}/{rank}.json", "w") as file:
    json.dump(seen, file)
