#!/usr/bin/env python3
"""Stands in for a model in the other examples: model.py NAME. Rank 0 prints what every rank sees."""

import os
import sys

from mpi4py import MPI

world = MPI.COMM_WORLD
threads = os.environ["OMP_NUM_THREADS"]
line = f"rank {world.rank} of {world.size}: {sys.argv[1]}, threads={threads}, on {os.uname().nodename}"
for each in world.gather(line) or ():
    print(each)
