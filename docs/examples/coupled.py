"""Three programs in one MPI world, on whichever launcher this machine has."""

import sys
from pathlib import Path

from mpirun_kit import checkrun, mpi, mpirun, openmp

model = mpi(sys.executable)[Path(__file__).with_name("model.py")]
coupled = model["cpl"] + model["atm"] * 2 + openmp(model["ocn"], threads=2) * 2
checkrun(mpirun(coupled), timeout="2m")
