"""The rank that ``check`` launches: it prints what it sees, first without MPI and then with it."""

from __future__ import annotations

import json
import os
import sys

from mpirun_kit.process import cpus

MARK = "mpirun_kit-probe"


def _say(**seen: object) -> None:
    os.write(1, f"{MARK} {json.dumps(seen)}\n".encode())


def main() -> None:
    group, rank_variable, gpu_variable, use_mpi = sys.argv[1:]
    me = f"{os.uname().nodename}:{os.getpid()}"
    mask = cpus.allowed()
    _say(
        me=me,
        group=int(group),
        rank=int(os.environ.get(rank_variable, -1)),
        host=os.uname().nodename,
        mask=cpus.ranges(mask) if hasattr(os, "sched_getaffinity") else None,
        online=os.cpu_count(),
        threads=os.environ.get("OMP_NUM_THREADS"),
        gpus=os.environ.get(gpu_variable),
    )
    if use_mpi == "mpi":
        from mpi4py import MPI

        _say(me=me, world=MPI.COMM_WORLD.size, mpi_rank=MPI.COMM_WORLD.rank, library=MPI.get_vendor()[0])
