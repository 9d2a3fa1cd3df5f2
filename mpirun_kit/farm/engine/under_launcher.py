"""A farm in a script that a launcher started: rank 0 coordinates, and every rank is an agent with one slot."""

import atexit
import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from mpirun_kit.cluster import machine
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.errors import FarmError
from mpirun_kit.farm.agent.relay import Hub, Spoke
from mpirun_kit.process import signals
from mpirun_kit.process.variables import GPU_AWARE_MPI

WRONG_WORLD = (
    "That happens when the launcher and mpi4py's MPI library do not match. Under srun, give the right --mpi= or "
    "SLURM_MPI_TYPE (pmix for Open MPI, pmi2 for MPICH); otherwise use the mpiexec that came with the library."
)


@dataclass
class World:
    """Rank 0's hold on the others. They serve one farm after another until its script ends."""

    names: list[str]  # of each rank's host
    hub: Hub | None = None  # unless it is the only rank
    environ: dict[str, str] = field(default_factory=os.environ.copy)  # where the other ranks stay in the script
    in_use: bool = False


def stay_alone() -> None:
    """After ``join`` has failed: let this rank run a farm of one slot by itself."""
    os.environ[machine.RANKS] = "1"


@contextlib.contextmanager
def _without_gpu_aware_mpi() -> Iterator[None]:
    """Turn it off while MPI starts, which is when the variable is read. Tasks get the user's value."""
    if (value := os.environ.get(GPU_AWARE_MPI)) is not None:
        os.environ[GPU_AWARE_MPI] = "0"
    try:
        yield
    finally:
        if value is not None:
            os.environ[GPU_AWARE_MPI] = value


@functools.cache
def join() -> World | None:
    """Join the launch that started this process, if one did. Ranks other than 0 serve, and then exit."""
    if not (rank := machine.enclosing_rank(os.environ)):
        return None
    from mpirun_kit.farm.agent.serve import hide_descriptors

    expected = rank.size
    if expected == 1:
        hide_descriptors()
        return World([os.uname().nodename])
    try:
        with _without_gpu_aware_mpi():
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise FarmError(
            f"This process is a rank ({rank.variable} is set), but mpi4py cannot load MPI: {error}"
        ) from None
    world = MPI.COMM_WORLD
    one_of_several = rank.rank > 0 or rank.several
    if world.size != (expected or world.size) or (world.size == 1 and one_of_several):
        raise FarmError(
            f"The launcher started {expected or 'several'} ranks, but the MPI world has size {world.size}, so nothing "
            f"was run: every copy would have run everything. {WRONG_WORLD}"
        )
    comm = world.Dup()
    hide_descriptors()
    if names := comm.gather(os.uname().nodename):
        atexit.register((hub := Hub(comm)).dismiss)
        return World(names, hub)
    import ctypes

    _serve(Spoke(comm))
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    MPI.Finalize()
    # The rest of the script, its finally blocks too, is rank 0's to run. But C's exit handlers must run: without
    # them MPICH's launcher takes this for a crash, kills rank 0 and may report success.
    ctypes.PyDLL(None).exit(0)
    raise AssertionError("exit() returned")


def _serve(spoke: Spoke) -> None:
    if threading.current_thread() is threading.main_thread():
        scheduler = registry().job_scheduler(os.environ)
        signals.take_notices(lambda *_: None)  # rank 0 gets them too, and has every agent pass them on
        for number in (signal.SIGTERM, signal.SIGINT, *(scheduler.ending_signals if scheduler else ())):
            signal.signal(number, spoke.on_signal)
    spoke.serve()
