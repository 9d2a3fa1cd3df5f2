"""A night's work on three nodes of eight CPUs: MPI members, serial posts of log-normal length, and a reduction.

All of it sleeps. The time is that of the whole process, and the lower bound is that of slots which are never idle.
"""

import os
import random
import sys
from pathlib import Path

from measure import Missing, Row, module, mpiexec, race

sys.path.append(str(Path(__file__).parent.parent))

NODES, CPUS = 3, 8
MEMBERS, RANKS, POSTS, REDUCTION = 18, 4, 12, 2.0


def graph():
    """Each member's seconds, with those of its posts."""
    chance = random.Random(1)
    return [
        (round(chance.uniform(9, 11), 2), [round(chance.lognormvariate(0.5, 0.6), 2) for _ in range(POSTS)])
        for _ in range(MEMBERS)
    ]


def lower_bound():
    return sum(RANKS * member + sum(posts) for member, posts in graph()) / (NODES * CPUS) + REDUCTION


def _on_the_farm(priority):
    from mpirun_kit import exe, mpi
    from mpirun_kit.farm import Farm

    with Farm("state") as farm:
        assert farm.slots == NODES * CPUS
        products = []
        for seconds, posts in graph():
            member = farm.options(priority=int(priority)).add(mpi("sleep")[seconds] * RANKS)
            products += [farm.add(exe("sleep")[post], after=[member]) for post in posts]
        farm.add(exe("sleep")[REDUCTION], after=products)


def _on_hyperqueue():
    """It has no Slurm: its three workers run on one host, and each member calls mpiexec."""
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig
    from hyperqueue.ffi.protocol import ResourceRequest

    with LocalCluster() as cluster:
        for _ in range(NODES):
            cluster.start_worker(WorkerConfig(cores=CPUS))
        client, job, products = cluster.client(), Job(), []
        quiet = {"stdout": None, "stderr": None}
        for seconds, posts in graph():
            words = [mpiexec(), "-n", str(RANKS), "sleep", str(seconds)]
            member = job.program(words, resources=ResourceRequest(cpus=RANKS), **quiet)
            products += [job.program(["sleep", str(post)], deps=[member], **quiet) for post in posts]
        job.program(["sleep", str(REDUCTION)], deps=products, **quiet)
        assert client.wait_for_jobs([client.submit(job)])


def night():
    from support.machines import Lab

    if os.geteuid():
        raise Missing("it needs root, for the Slurm lab")
    with Lab() as lab:
        lab.up()
        took, members_first = race(*([*lab.salloc(), sys.executable, __file__, "farm", priority] for priority in "01"))
    bound = lower_bound()
    for how, seconds in (("", took), (", with `priority=1` for the members", members_first)):
        what = f"A night's mix on three nodes{how}"
        yield Row(what, f"{seconds:.1f} s", f"the lower bound {bound:.1f} s", seconds / bound, most=1.1)
    module("hyperqueue")
    [peer] = race([sys.executable, __file__, "hyperqueue"])
    yield Row("A night's mix on three nodes", f"{took:.1f} s", f"HyperQueue {peer:.1f} s", took / peer)


BENCHMARKS = (night,)

if __name__ == "__main__":
    {"farm": _on_the_farm, "hyperqueue": _on_hyperqueue}[sys.argv[1]](*sys.argv[2:])
