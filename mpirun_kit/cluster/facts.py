"""What is installed on this machine. Each fact is probed when it is first needed, and once."""

import contextlib
import functools
import mmap
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from mpirun_kit.placement.allocation import Allocation
from mpirun_kit.plugins import known_texts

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
    for part, flavour in known_texts.FLAVOUR_IN_PATH.items():
        if part in path:
            return flavour
    if marker := first_marker(path, known_texts.FLAVOUR_IN_FILE):
        return known_texts.FLAVOUR_IN_FILE[marker]
    banner = output_of(path, "--version")
    return next((flavour for text, flavour in known_texts.FLAVOUR_IN_BANNER.items() if text in banner), "")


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
        found = self.find(*known_texts.MPIEXEC_NAMES)
        return next((program for program in found if program.flavour in flavours), None)

    @property
    def mpiexec_family(self) -> str:
        """``openmpi`` or ``mpich``, by the best ``mpiexec``. Nothing, if there is none."""
        program = self.mpiexec(*known_texts.MPI_FAMILIES)
        return "" if program is None else known_texts.MPI_FAMILIES[program.flavour]

    @property
    def perl(self) -> str | None:
        """The path of a Perl. The system's own comes first, since it is on each node's disk."""
        return "/usr/bin/perl" if os.access("/usr/bin/perl", os.X_OK) else self.on_path("perl")

    @property
    def highest_khz(self) -> int | None:
        with contextlib.suppress(OSError, ValueError), open(_FREQUENCIES) as file:
            return max(map(int, file.read().split()))
        return None
