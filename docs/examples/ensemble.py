"""Twenty MPI members share one allocation. Each has its own post step, and the mean needs any 18 of them."""

import sys
from pathlib import Path

from mpirun_kit import mpi, mpirun
from mpirun_kit.farm import Farm

model = mpi(sys.executable)[Path(__file__).resolve().with_name("model.py"), "member"]


def post(folder):
    return len(Path(folder, "log").read_text().splitlines())


def mean(results):
    good = [result for result in results if not isinstance(result, Exception)]
    if len(good) < 18:
        raise RuntimeError(f"only {len(good)} members succeeded")
    return f"mean of {len(good)} members: {sum(good) / len(good)}"


with Farm(state="ensemble.state") as farm:
    posts = []
    for folder in (f"m{number:02}" for number in range(1, 21)):
        Path(folder).mkdir(exist_ok=True)
        member = farm.add(mpirun(model.cd(folder) * 2) > f"{folder}/log", key=folder, retries=1, timeout="10m")
        posts.append(farm.add(post, folder, after=[member]))
    print(farm.add(mean, posts, always=True).result())
