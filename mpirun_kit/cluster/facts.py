"""What is installed on this machine, and which MPI a program loads. Each fact is probed when first needed, and once."""

import contextlib
import functools
import mmap
import os
import re
import shutil
import string
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mpirun_kit.observer.library import loader_of, start_of
from mpirun_kit.placement.allocation import Allocation
from mpirun_kit.plugins import known_texts

_INTERPRETER = re.compile(r"python[\d.]*|env|(ba|da|k|z|t?c)?sh|perl|ruby|julia|R|Rscript|java")
_LOADER_VARIABLES = ("LD_LIBRARY_PATH", "LD_PRELOAD")
_OPEN_MPI = re.compile(r"libopen-(pal|rte)\b|libmpi_(mpifh|usempi\w*)\b|libmpi\.so\.[24]0")
_MPICH = re.compile(r"libmpi(ch\w*|fort\w*|cxx|_abi|_(cray|gnu|intel|nvidia|amd|aocc)\w*)\b|libmpi\.so\.12")
_MPI_INIT = (b"MPI_Init\0", b"MPI_Init_thread\0", b"mpi_init_\0", b"mpi_init_thread_\0", b"mpi_init_f08_\0")
_LINKED_IN = {b"ompi_mpi_comm_world": "openmpi", b"MPIR_CVAR_": "mpich"}
_SPAWN = (b"MPI_Comm_spawn", b"mpi_comm_spawn")
_WRAPPER = re.compile(r"chrt|env|ionice|nice|nohup|numactl|stdbuf|taskset|time|timeout")
_LAUNCHER = re.compile(r"\b(srun|aprun|mpirun|mpiexec|apptainer|singularity|conda|module|LD_\w+)\b")
_PATH = re.compile(r"[\w.+-]*/[\w./+-]+")
_RUN = re.compile(rf"(?m)(?:^|\bexec )({_PATH.pattern})")
_OWN_FOLDER = re.compile(r"(\w+)=\S*\$\(dirname \S*\$0")
_MOST_WORDS = 64  # of a command or a script, among which its program is looked for
_MOST_SCRIPT_BYTES = 1 << 20

_MOST_BYTES = 1 << 26  # that are searched in one file
_FREQUENCIES = "/sys/devices/system/cpu/cpu0/cpufreq/scaling_available_frequencies"


class MpiLibrary(NamedTuple):
    """The MPI of one program. ``family`` is openmpi, or mpich for MPICH and its relatives."""

    program: str
    family: str
    protocol: str  # by which it best reaches a launcher: pmi or pmix. Empty where it has a PMI library of the site's
    only_protocol: bool = False  # it is known to have no other
    files: tuple[str, ...] = ()  # the compiled program and its other libraries. Empty where its MPI is a guess

    def __str__(self) -> str:
        return f"{self.program} is built with {'Open MPI' if self.family == 'openmpi' else 'MPICH or a relative'}"

    @property
    def is_called(self) -> bool:
        """Whether it is known to call MPI_Init. A serial tool may load MPI only because netCDF does."""
        return any(first_marker(path, _MPI_INIT) for path in self.files)


class Loaded(NamedTuple):
    """What the loader says of a compiled program."""

    paths: Mapping[str, str]  # of its libraries, by name
    missing: tuple[str, ...]


def locate(program: str, cwd: str | None, environ: Mapping[str, str]) -> str | None:
    """The file that a rank would run, if this host has it."""
    folders = [""] if os.sep in program else environ.get("PATH", os.defpath).split(os.pathsep)
    paths = (os.path.join(cwd or ".", folder, program) for folder in folders)
    return next((os.path.abspath(path) for path in paths if os.access(path, os.X_OK) and os.path.isfile(path)), None)


def is_compiled(path: str) -> bool:
    return loader_of(path) is not None


def loaded_by(path: str, cwd: str | None, environ: Mapping[str, str]) -> Loaded:
    """Ask the loader for a program's libraries. None of the program's own code is run."""
    settings = tuple((name, environ[name]) for name in _LOADER_VARIABLES if name in environ)
    return _ask_loader(path, os.stat(path).st_mtime_ns, os.path.abspath(cwd or "."), settings)


@functools.lru_cache(maxsize=256)
def _ask_loader(path: str, changed: int, cwd: str, settings: tuple[tuple[str, str], ...]) -> Loaded:
    listing = ""
    if loader := loader_of(path):
        env = {**dict(settings), "LD_TRACE_LOADED_OBJECTS": "1"}
        listing = output_of(loader, os.path.realpath(path), timeout=60, env=env, cwd=cwd)
    found = re.findall(r"(?m)^\t(?:\S+ => )?(.*/.*) \(0x", listing)
    missing = tuple(dict.fromkeys(re.findall(r"(?m)^\t(\S+) => not found", listing)))
    return Loaded({os.path.basename(file): os.path.join(cwd, file) for file in found}, missing)


def mpi_of(argv: Sequence[str], cwd: str | None, environ: Mapping[str, str]) -> MpiLibrary | None:
    """The MPI of a rank's command. Behind a script, or a tool such as numactl, that of the program that it runs."""
    if (path := locate(argv[0], cwd, environ)) is None:
        return None
    if library := _linked_with(argv[0], path, cwd, environ):
        return library
    for word, is_run in _named_after(path, argv, cwd, environ):
        if (other := locate(word, cwd, environ)) and (library := _linked_with(word, other, cwd, environ)):
            is_certain = is_run and library.is_called and not loaded_by(other, cwd, environ).missing
            return library._replace(program=os.path.basename(word)) if is_certain else library._replace(files=())
    return None


def _named_after(
    path: str, argv: Sequence[str], cwd: str | None, environ: Mapping[str, str]
) -> Iterator[tuple[str, bool]]:
    """The command's arguments, and the paths in its scripts. Each comes with whether it is known to be run."""
    is_wrapper = bool(_WRAPPER.fullmatch(os.path.basename(path)))
    yield from ((word, is_wrapper and not any(map(_LAUNCHER.search, argv))) for word in argv[1:_MOST_WORDS])
    for script in (path, *(os.path.join(cwd or ".", word) for word in argv[1:2])):
        if os.path.isfile(script) and not is_compiled(script):
            text = os.fsdecode(start_of(script, _MOST_SCRIPT_BYTES)).partition("\n")[2]
            own = dict.fromkeys(_OWN_FOLDER.findall(text), os.path.dirname(os.path.abspath(script)))
            text = string.Template(text).safe_substitute({**environ, **own}).replace('"', "")
            run = list(dict.fromkeys(_RUN.findall(text)))
            yield from ((word, len(run) == 1 and not _LAUNCHER.search(text)) for word in run[-_MOST_WORDS:])
            yield from ((word, False) for word in list(dict.fromkeys(_PATH.findall(text)))[-_MOST_WORDS:])


def _linked_with(program: str, path: str, cwd: str | None, environ: Mapping[str, str]) -> MpiLibrary | None:
    loaded = loaded_by(path, cwd, environ)
    names = [*loaded.paths, *loaded.missing]
    files = (path, *(file for name, file in loaded.paths.items() if not name.startswith(("libmpi", "libopen-"))))

    def loads(*prefixes: str) -> bool:
        return any(name.startswith(prefixes) for name in names)

    if any(map(_OPEN_MPI.match, names)):
        is_version_5 = loads("libopen-pal") and not loads("libopen-rte")
        return MpiLibrary(program, "openmpi", "pmix", is_version_5, files)
    if any(map(_MPICH.match, names)):
        named = os.path.basename(environ.get("I_MPI_PMI_LIBRARY", ""))
        if loads("libpmi.") or (named and not named.startswith(("libpmi2.", "libpmix."))):  # Cray's, or Slurm's oldest
            return MpiLibrary(program, "mpich", "", False, files)
        if named or loads("libpmi2."):
            return MpiLibrary(program, "mpich", "pmix" if named.startswith("libpmix.") else "pmi", False, files)
        return MpiLibrary(program, "mpich", "pmix" if loads("libpmix.") else "pmi", not loads("libpmix."), files)
    marker = first_marker(path, _LINKED_IN)
    return guessed(program, _LINKED_IN[marker]) if marker else None


def is_interpreted(argv: Sequence[str], cwd: str | None, environ: Mapping[str, str]) -> bool:
    """Whether the command is a script, or names an interpreter."""
    if any(_INTERPRETER.fullmatch(os.path.basename(word)) for word in argv[:_MOST_WORDS]):
        return True
    path = locate(argv[0], cwd, environ)
    return path is not None and not is_compiled(path)


def has_mpi_inside(path: str) -> bool:
    """Whether MPI is linked into a program statically, and so cannot be asked how far it has come."""
    return first_marker(path, _LINKED_IN) is not None


def may_spawn(argv: Sequence[str], library: MpiLibrary | None) -> bool:
    """Whether a command may call MPI_Comm_spawn. What Python or Julia will call cannot be told."""
    if library is not None and library.files:
        return first_marker(library.files[0], _SPAWN) is not None
    return any(
        os.path.basename(word).startswith(("python", "julia")) or word.endswith(".py") for word in argv[:_MOST_WORDS]
    )


def runs_from_anywhere(program: str, cwd: str | None, environ: Mapping[str, str]) -> bool:
    """Whether it is a compiled MPI program that finds no library by its own place. One that is not here is taken to be.

    Scripts, interpreters and tools may all look beside themselves for what they need.
    """
    if _INTERPRETER.fullmatch(os.path.basename(program)):
        return False
    if (path := locate(program, cwd, environ)) is None:
        return True
    return _linked_with(program, path, cwd, environ) is not None and not first_marker(path, (b"$ORIGIN", b"${ORIGIN}"))


def guessed(program: str, family: str) -> MpiLibrary:
    """An MPI of which only the family is known."""
    return MpiLibrary(program, family, "pmix" if family == "openmpi" else "pmi")


@functools.cache
def mpi4py_library() -> str:
    """``openmpi``, ``mpich`` (its relatives too), or nothing if mpi4py finds no MPI. MPI is not initialised."""
    if not os.environ.get("MPI4PY_MPIABI") and not os.environ.get("MPI4PY_LIBMPI"):
        for name, family in (("libmpi.so.40", "openmpi"), ("libmpi.so.12", "mpich")):
            if os.path.exists(os.path.join(sys.prefix, "lib", name)):
                return family
    code = "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(MPI.get_vendor()[0])"
    vendor = output_of(sys.executable, "-c", code, timeout=60)
    return "openmpi" if "Open MPI" in vendor else "mpich" if vendor else ""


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
