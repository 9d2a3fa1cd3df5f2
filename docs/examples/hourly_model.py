"""Stands in for the forecast model of cycle.py: hourly_model.py HOURS.

Like a real one, it waits for each hour's boundary data if that is late, and restarts after the last hour that it wrote.
"""

import sys
import time
from pathlib import Path

from mpi4py import MPI

world, forcing = MPI.COMM_WORLD, Path("forcing.txt")
for hour in range(int(sys.argv[1])):
    history = Path(f"f{hour:03}.nc")
    while Path(f"f{hour:03}.late").exists():
        time.sleep(0.1)
    kelvin = world.reduce((float(forcing.read_text()) + hour) / world.size)
    if world.rank == 0 and not (history.exists() and history.stat().st_mtime >= forcing.stat().st_mtime):
        Path("partial.nc").write_text(str(kelvin))
        Path("partial.nc").rename(history)  # so that it appears whole
        print(f"wrote {history}", flush=True)
