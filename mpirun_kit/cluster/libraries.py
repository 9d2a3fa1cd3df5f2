"""Which MPI a program uses, by the libraries that the dynamic loader really gives it."""

import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mpirun_kit.cluster.facts import first_marker, output_of
from mpirun_kit.observer.library import loader_of, start_of

_INTERPRETER = re.compile(r"python[\d.]*|env|(ba|da|k|z|t?c)?sh|perl|ruby|julia|R|Rscript|java")
_LOADER_VARIABLES = ("LD_LIBRARY_PATH", "LD_PRELOAD")
_OPEN_MPI = re.compile(r"libopen-(pal|rte)\b|libmpi_(mpifh|usempi\w*)\b|libmpi\.so\.[24]0")
_MPICH = re.compile(r"libmpi(ch\w*|fort\w*|cxx|_abi|_(cray|gnu|intel|nvidia|amd|aocc)\w*)\b|libmpi\.so\.12")
_MPI_INIT = (b"MPI_Init\0", b"MPI_Init_thread\0", b"mpi_init_\0", b"mpi_init_thread_\0", b"mpi_init_f08_\0")
_LINKED_IN = {b"ompi_mpi_comm_world": "openmpi", b"MPIR_CVAR_": "mpich"}
_SPAWN = (b"MPI_Comm_spawn", b"mpi_comm_spawn")
_MOST_WORDS = 64  # of a command or a script, among which its program is looked for
_MOST_SCRIPT_BYTES = 1 << 20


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
    """None of the program's own code is run."""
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
    if (argv[1:] or not is_compiled(path)) and (library := _run_by(argv, cwd, environ)):
        return library
    for word in _named_after(path, argv, cwd):
        if (other := locate(word, cwd, environ)) and (library := _linked_with(word, other, cwd, environ)):
            return library._replace(files=())
    return None


def _run_by(argv: Sequence[str], cwd: str | None, environ: Mapping[str, str]) -> MpiLibrary | None:
    """A guess, if the programs differ in their MPI, or may get a launch, a container or libraries of their own."""
    from mpirun_kit.shell import uses

    @functools.cache
    def look(lookup: uses.Lookup) -> uses.Found | None:
        if lookup.kind not in (uses.PROGRAM, uses.SHELL, uses.OPTIONAL) or (path := uses.locate(lookup)) is None:
            return None
        text = start_of(path, _MOST_SCRIPT_BYTES)
        is_shell = lookup.kind != uses.PROGRAM or uses.language_of(uses.interpreter_in(text)) == uses.SHELL
        return uses.Found(path, os.fsdecode(text) if is_shell and not path.startswith(uses.SYSTEM) else "")

    reader = uses.UsesFinder(look, environ).start(os.path.abspath(cwd or "."), {})
    reader.command(argv)
    found = reader.finish()
    paths = dict.fromkeys(each.path for each in found.lookups.values() if each is not None and not each.text)
    programs = [path for path in paths if not path.startswith(uses.SYSTEM) or first_marker(path, (b"libmpi",))]
    linked = (_linked_with(os.path.basename(path), path, cwd, environ) for path in programs[-_MOST_WORDS:])
    libraries = sorted(filter(None, linked), key=lambda library: not library.is_called)
    if not libraries:
        return None
    families = {library.family for library in libraries if library.is_called}
    first = libraries[0]
    is_certain = len(families) == 1 and not found.has_launcher and not loaded_by(first.files[0], cwd, environ).missing
    return first if is_certain else first._replace(files=())


def _named_after(path: str, argv: Sequence[str], cwd: str | None) -> Iterator[str]:
    """The command's arguments, and the paths in its scripts. One may be run by a tool that is not known."""
    yield from argv[1:_MOST_WORDS]
    for script in (path, *(os.path.join(cwd or ".", word) for word in argv[1:2])):
        if os.path.isfile(script) and not is_compiled(script):
            text = os.fsdecode(start_of(script, _MOST_SCRIPT_BYTES)).partition("\n")[2]
            yield from list(dict.fromkeys(re.findall(r"[\w.+-]*/[\w./+-]+", text)))[-_MOST_WORDS:]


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
