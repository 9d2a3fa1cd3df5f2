"""The rank that ``check`` launches: it prints what it can really use, and then which MPI world it is in."""

import json
import os
import sys
from typing import NamedTuple

from mpirun_kit.process import cgroups, devices, topology

MARK = "mpirun_kit-probe"


class ProbeReport(NamedTuple):
    """What one rank found. Sets of CPUs are in the form of ``topology.ranges``."""

    group: int  # the number of its group's first rank
    rank: int  # -1 if it does not know
    host: str
    threads: str | None  # OMP_NUM_THREADS
    mask: str
    cores: str  # that the mask touches, each by its first hardware thread
    domains: int  # that the mask touches
    node_cpus: int
    node_domains: list[int]  # the cores in each NUMA domain of the node
    gpus: str | None  # the variable
    openable: list[str] | None  # see ``devices.openable``
    memory: int
    gpu_cores: list[str | None]  # of each GPU's NUMA domain, if the node says which that is
    world: int | None = None
    library: str = ""


def _look(group: int, rank_variable: str, gpu_variable: str, gpu_tiles: int) -> ProbeReport:
    mask = topology.allowed()
    count = os.cpu_count() or 1
    return ProbeReport(
        group=group,
        rank=int(os.environ.get(rank_variable, -1)),
        host=os.uname().nodename,
        threads=os.environ.get("OMP_NUM_THREADS"),
        mask=topology.ranges(mask),
        cores=topology.ranges({topology.siblings(cpu)[0] for cpu in mask}),
        domains=len(topology.domains(mask)),
        node_cpus=count,
        node_domains=list(map(len, topology.domains(range(count)))),
        gpus=os.environ.get(gpu_variable),
        openable=devices.openable(gpu_variable),
        memory=cgroups.limit(),
        gpu_cores=[_cores_at(node) for node in devices.numa_nodes(gpu_variable, os.environ, gpu_tiles)],
    )


def _cores_at(node: int | None) -> str | None:
    own = [] if node is None else topology.of_numa_node(node)
    return topology.ranges({topology.siblings(cpu)[0] for cpu in own}) or None


def _say(seen: ProbeReport) -> None:
    os.write(1, f"{MARK} {seen.host}:{os.getpid()} {json.dumps(seen._asdict())}\n".encode())


def main() -> None:
    group, rank_variable, gpu_variable, gpu_tiles, use_mpi = sys.argv[1:]
    if use_mpi == "load":
        import mpi4py

        mpi4py.rc.initialize = False
        from mpi4py import MPI
    _say(seen := _look(int(group), rank_variable, gpu_variable, int(gpu_tiles)))
    if use_mpi == "mpi":
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        rank = world.rank if seen.rank < 0 and world.size > 1 else seen.rank
        _say(seen._replace(rank=rank, world=world.size, library=MPI.get_vendor()[0]))
        world.Barrier()  # a rank that left now could take away memory that a slower one is still connecting to
