"""A forecast cycle: prepare, a coupled forecast, and post-processing.

Run it as it is, or under sbatch. With a site's name as its argument, it shows the forecast's launch on that site.
"""

import logging
import sys
from pathlib import Path

from mpirun_kit import Watch, batchexe, checkrun, exe, mpi, mpirun, mpiserial, openmp, plan, runsync, symlink

model = mpi(sys.executable)[Path(__file__).resolve().with_name("model.py")].cd("work")
forecast = (
    model["cpl"]
    + openmp(model["atm"], threads=2) * 4
    + openmp(model["ocn"], threads=2).env(OMP_STACKSIZE="128M") * 2
    + model["wav"] * 0  # switched off
)
if sys.argv[1:]:
    print(plan(forecast, site=sys.argv[1]).explain())
    sys.exit()

logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
log = logging.getLogger("cycle")

checkrun(batchexe("mkdir")["-p", "work"], log)
checkrun((exe("cat") << "&run hours=6 /\n") > "work/cycle.nml", log)
symlink("cycle.nml", "work/input.nml", log)

checkrun(mpirun(forecast) > "work/forecast.log", log, timeout="1h", watch=Watch("10m", on_hang="kill"))
runsync(log)

post = [exe("grep")["-c", name, "work/forecast.log"] > f"work/{name}.count" for name in ("cpl", "atm", "ocn")]
checkrun(mpirun(sum(map(mpiserial, post))), log)
print("ranks:", *(Path(f"work/{name}.count").read_text().strip() for name in ("cpl", "atm", "ocn")))
