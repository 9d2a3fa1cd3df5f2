"""What is installed on this machine. Each fact is probed when it is first needed, and once."""

from __future__ import annotations

import contextlib
import functools
import glob
import mmap
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from mpirun_kit.placement.allocation import Allocation

# Three different launchers are called mpiexec. The file tells them apart in a millisecond; --version takes a hundred.
_IN_FILE = {b"I_MPI_": "intel", b"HYDRA_": "hydra", b"libopen-rte": "openmpi", b"OPAL_PREFIX": "openmpi"}
_IN_BANNER = {"Intel(R) MPI": "intel", "HYDRA": "hydra", "Open MPI": "openmpi", "OpenRTE": "openmpi"}
_IN_BANNER |= {"mpiexec version": "pals"}
_MOST_BYTES = 1 << 26  # that are searched in one file
_FREQUENCIES = "/sys/devices/system/cpu/cpu0/cpufreq/scaling_available_frequencies"


def output_of(*argv: str, timeout: float = 10, env: Mapping[str, str] | None = None, cwd: str | None = None) -> str:
    """What a program prints, or nothing if it cannot be asked."""
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout, env=env, cwd=cwd)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")


def first_marker(path: str, markers: Iterable[bytes]) -> bytes | None:
    """The first of the markers that a compiled file holds."""
    with (
        contextlib.suppress(OSError, ValueError),
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        if data[:4] == b"\x7fELF":
            return next((marker for marker in markers if data.find(marker, 0, _MOST_BYTES) >= 0), None)
    return None


@functools.lru_cache(maxsize=64)
def _flavour(path: str, changed: int) -> str:
    if "/pals/" in path:
        return "pals"
    if marker := first_marker(path, _IN_FILE):
        return _IN_FILE[marker]
    banner = output_of(path, "--version")
    return next((flavour for text, flavour in _IN_BANNER.items() if text in banner), "")


@dataclass(frozen=True, slots=True)
class Program:
    """An installed program. ``score`` is 60 beside the interpreter, and under 50 on PATH, falling along it."""

    path: str
    score: float = 0
    place: str = ""

    @property
    def flavour(self) -> str:
        """Which ``mpiexec`` this is: pals, openmpi, hydra, intel, or nothing. Never ask it of srun."""
        try:
            return _flavour(os.path.realpath(self.path), os.stat(self.path).st_mtime_ns)
        except OSError:
            return ""


@dataclass(frozen=True)
class Facts:
    """The machine, as a launcher's ``detect`` and ``render`` see it. ``scheduler`` is local outside a job.

    ``job`` is all of the job, as its scheduler describes it, whatever part of it a launch uses.
    """

    environ: Mapping[str, str]
    scheduler: str
    job: Allocation | None = None

    @property
    def root(self) -> bool:
        return os.geteuid() == 0

    def find(self, *names: str) -> Iterator[Program]:
        """Programs of these names, the best first. One beside the interpreter is the MPI that mpi4py loads."""
        beside = os.path.dirname(sys.executable)
        folders = [(beside, 60.0, "beside the interpreter")] if beside not in ("/usr/bin", "/bin") else []
        path = self.environ.get("PATH", os.defpath).split(os.pathsep)
        folders += [(folder, 49 - index / len(path), "on PATH") for index, folder in enumerate(path) if folder]
        for folder, score, place in folders:
            for index, name in enumerate(names):
                if os.access(file := os.path.join(folder, name), os.X_OK) and os.path.isfile(file):
                    yield Program(os.path.abspath(file), score - index / 1e4, place)

    def on_path(self, name: str) -> str | None:
        """The file that a bare ``name`` would run."""
        path = shutil.which(name, path=self.environ.get("PATH", os.defpath))
        return path and os.path.abspath(path)

    def mpiexec(self, *flavours: str) -> Program | None:
        """The best ``mpiexec`` of one of these flavours."""
        found = self.find("mpiexec", "mpirun", "mpiexec.hydra", "mpiexec.openmpi")
        return next((program for program in found if program.flavour in flavours), None)

    @property
    def mpiexec_family(self) -> str:
        """``openmpi`` or ``mpich``, by the best ``mpiexec``. Nothing, if there is none."""
        program = self.mpiexec("openmpi", "hydra", "intel")
        return "" if program is None else "openmpi" if program.flavour == "openmpi" else "mpich"

    @property
    def perl(self) -> str | None:
        """The system's own comes first, since it is on each node's disk."""
        return "/usr/bin/perl" if os.access("/usr/bin/perl", os.X_OK) else self.on_path("perl")

    @functools.cached_property
    def slurm_config(self) -> dict[str, str]:
        """The cluster-wide settings of slurm.conf, in lower case. Empty unless all of it can be read."""
        paths = [self.environ.get("SLURM_CONF", ""), "/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf"]
        todo = [path for path in paths if os.path.isfile(path)][:1]
        settings: dict[str, str] = {}
        try:
            for path in todo:
                with open(path, errors="replace") as file:
                    text = file.read()
                included = re.findall(r"(?im)^\s*include\s+(\S+)", text) if len(todo) < 64 else []
                todo += [os.path.join(os.path.dirname(path), name) for name in included]
                settings.update(re.findall(r"(?m)^\s*(mpidefault|taskplugin|slurmctldhost)=(\S*)", text.lower()))
        except OSError:
            return {}
        return settings

    def slurm_has_pmix(self) -> bool:
        srun = next(self.find("srun"), None)
        prefix = glob.escape(os.path.dirname(os.path.dirname(os.path.realpath(srun.path)))) if srun else ""
        return any(glob.glob(f"{prefix}/lib*/{folder}/mpi_pmix*.so") for folder in ("slurm*", "*/slurm*"))

    @property
    def highest_khz(self) -> int | None:
        with contextlib.suppress(OSError, ValueError), open(_FREQUENCIES) as file:
            return max(map(int, file.read().split()))
        return None
