"""Texts of the launchers and MPI libraries that the kit must know whichever launcher is in use."""

import os
import re
from collections.abc import Mapping, Sequence

# Three different launchers are called mpiexec. The file tells them apart in a millisecond; --version takes a hundred.
FLAVOUR_IN_FILE = {b"I_MPI_": "intel", b"HYDRA_": "hydra", b"libopen-rte": "openmpi", b"OPAL_PREFIX": "openmpi"}
FLAVOUR_IN_BANNER = {"Intel(R) MPI": "intel", "HYDRA": "hydra", "Open MPI": "openmpi", "OpenRTE": "openmpi"}
FLAVOUR_IN_BANNER |= {"mpiexec version": "pals"}
FLAVOUR_IN_PATH = {"/pals/": "pals"}
MPI_FAMILIES = {"openmpi": "openmpi", "hydra": "mpich", "intel": "mpich"}  # by flavour
MPIEXEC_NAMES = ("mpiexec", "mpirun", "mpiexec.hydra", "mpiexec.openmpi")

PRODUTIL_NAMES = {"srun_shell": "slurm_srun", "srun_pack_groups": "slurm_srun", "mpiexec": None}  # for make_mpi

# These would contradict the layout, which comes from the expression alone.
COUNT_OPTIONS = re.compile(
    r"-[nNcd]\d*|--?(n|np|ntasks|nodes|ppn|perhost|npernode|ntasks-per-node|cpus-per-task|depth|multi-prog)|:"
)
OPTION_ALIASES = {"K": "kill-on-bad-exit", "K0": "kill-on-bad-exit", "K1": "kill-on-bad-exit", "m": "distribution"}
OPTION_ALIASES |= {"l": "label", "cpu_bind": "cpu-bind"}

# Open MPI scans the whole line for these, the program's arguments included. Flux expands {{...}}.
TAKEN_WORDS = re.compile(
    r":|--|--?(\w*mca|am|tune|app|prefix|no-?prefix|(bind|map|rank)-?(to|by)|runtime-options|rtos"
    r"|allow-run-as-root|personality|schizo)(=.*)?|.*\{\{.*"
)

# observer/programs.c has these too.
CONTAINERS = ("apptainer", "singularity", "podman", "podman-hpc", "docker", "shifter", "sarus", "enroot", "ch-run")

SINGLETONS = "singletons will be started"  # Open MPI 5, when each rank takes itself for the whole world
STOPPED = r"(?m)^(?:\S*\d\S* +)?STOP [^\d\s].*"  # gfortran, for STOP 'text'. A launcher may put the rank in front

# What MPI prints when it ends a program. Each such line holds one of the marks.
LIBRARY_MARKS = (
    SINGLETONS,
    "MPI_Abort(",
    "MPI_ABORT was",
    "Fatal error in",
    "An error occurred in",
    "loading shared libraries",
)
PEER_LOST = 14  # the status of a rank which Open MPI 5 aborts when a connection breaks
_MPICH_RANK = r"(?:Abort\(-?\d+\) on node |\[Rank )(?P<rank>\d+)\b"
ABORTS = (
    _MPICH_RANK + r".*application called MPI_Abort\(.*, (?P<code>-?\d+)\)",
    r"application called MPI_Abort\(MPI_COMM_WORLD, (?P<code>-?\d+)\) - process (?P<rank>\d+)",
    r"MPI_ABORT was invoked.*\n.*Proc: \[\[\d+,\d+\],(?P<rank>\d+)\]\n.*Errorcode: (?P<code>-?\d+)",
    r"MPI_ABORT was invoked on rank (?P<rank>\d+) in communicator MPI_COMM_WORLD.*\n.*errorcode (?P<code>-?\d+)",
    r"MPI_ABORT was invoked.*\n.*errorcode (?P<code>-?\d+)",  # the rank is one of another communicator
)
FAILED_CALLS = (
    _MPICH_RANK + r".*Fatal error in (?P<call>\w+)",
    r"An error occurred in (?P<call>.+)\n.*reported by process \[\d+,(?P<rank>\d+)\]",
)
MISTAKE = FAILED_CALLS[0] + r": (?:Invalid|Message truncated)"  # in a call's arguments, which no peer's death causes


def joins_by_parent(words: Sequence[str], variables: Mapping[str, str]) -> str:
    """The word or variable by which a container tool finds the ranks of a node through their parent."""
    names = set(map(os.path.basename, words))
    if "ch-run" in names and "--join" in words:
        return "ch-run --join"
    by_variable = [name for name in ("APPTAINER_SHARENS",) if variables.get(name)]
    return next(iter([*sorted(names & {"podman-hpc", "--sharens"}), *by_variable]), "")


def clears_variables(words: Sequence[str]) -> str:
    """The option that keeps the launcher's variables out of a container."""
    options = ["--cleanenv", "--containall", "--unset-env=*"]
    if not {"apptainer", "singularity"}.isdisjoint(map(os.path.basename, words)):
        image = next((index for index, word in enumerate(words) if word.endswith(".sif") or "://" in word), 0)
        options += [word for word in words[:image] if re.fullmatch(r"-[a-zA-Z]*[eC][a-zA-Z]*", word)]
    return next((word for word in words if word in options), "")
