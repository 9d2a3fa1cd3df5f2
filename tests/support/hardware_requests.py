"""Runs inside the emulated machine: ``hardware_requests.py PROBE LAUNCHER NAME...`` launches each named request."""

import sys

from mpirun_kit import MPITooManyRanks, mpi, openmp, run

REQUESTS = {
    "four": lambda rank: rank * 4,
    "hybrid": lambda rank: openmp(rank, 4) * 2,
    "odd": lambda rank: openmp(rank, 3) * 5,
    "threes": lambda rank: openmp(rank, 3) * 2,
    "spread": lambda rank: rank.rpn(1) * 1,
    "gpus": lambda rank: rank.gpus(1) * 3,
    "coupled": lambda rank: rank.gpus(2) + openmp(rank, 2) + rank,
    "memory": lambda rank: rank.memory("200M") * 6,
}

if __name__ == "__main__":
    probe, launcher, *names = sys.argv[1:]
    for name in names or REQUESTS:
        try:
            status = run(REQUESTS[name](mpi(probe)[name]), launcher=launcher, timeout=150)
        except MPITooManyRanks:
            status = "refused"
        print(f"OUTCOME {name} {status}", flush=True)
