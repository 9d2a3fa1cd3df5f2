"""Turns a raw stack into what its program's author would recognise. Pure."""

import os.path
import re
from collections.abc import Sequence

from mpirun_kit.watch.stack_tools import Frame

_MPI_CALL = re.compile(r"(?i:p?mpi_([a-z]\w*?)(?:_c)?(?:_f08(?:ts)?)?_*)|ompi_([a-z]\w*)_f(?:08)?")
_MPI_LIBRARY = re.compile(r"lib(mpi|open-|pmi|fabric|uc[pst])|mca_")
_RUNTIME_LIBRARY = re.compile(
    r"(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|gfortran|gomp|i?omp\d*|ifcore\w*|ifport)[.-]|ld-|(lib)?python|\[)"
)
_RUNTIME_FUNCTION = re.compile(r"_gfortran_|for_|__libc_|__GI_|_IO_|_start$|start_thread|_*clone3?$")
_LIBRARY_FUNCTION = re.compile(r"(nf90|nf|nc|NC\d*|ncmpi|nf90mpi|pio)_|H5|h5\w+_f$")
_MODULE_PROCEDURE = re.compile(r"__\w+?_MOD_(\w+)|\w+?_mp_(\w+)_|(\w+)\$\w+_")  # gfortran, Intel and Cray
_START = ("_start", "__libc_start_")


def _is_fortran(frame: Frame) -> bool:
    return bool(re.search(r"(?i)\.f(or|tn|\d\d)?:\d+$", frame.source))


def readable(frame: Frame) -> str:
    name = frame.function.partition("@")[0]
    if procedure := _MODULE_PROCEDURE.fullmatch(name):
        return next(filter(None, procedure.groups()))
    if name in ("MAIN__", "MAIN_"):
        return "the main program"
    if _is_fortran(frame) or re.fullmatch(r"[a-z]\w*[a-z0-9]_", name):
        return name.rpartition("::")[2].removesuffix("_")
    name = name.replace("(anonymous namespace)::", "")
    for brackets in (r"<[^<>]*>", r"\([^()]*\)(?: const)?"):  # of C++
        while (shorter := re.sub(brackets, "", name)) != name:
            name = shorter
    return re.sub(r"^(__GI_)?_*(libc_)?", "", name.rpartition(" ")[2]) if name else ""


def _mpi_call(frame: Frame) -> str:
    found = None if _is_fortran(frame) and not _is_in(_MPI_LIBRARY, frame) else _MPI_CALL.fullmatch(frame.function)
    return f"MPI_{(found[1] or found[2]).capitalize()}" if found else ""


def _is_in(libraries: re.Pattern[str], frame: Frame) -> bool:
    return bool(libraries.match(os.path.basename(frame.library)))


def _is_runtime(frame: Frame) -> bool:
    is_glibc = frame.source.startswith(("../sysdeps", "./")) and not frame.library and frame.function.startswith("_")
    return is_glibc or _is_in(_RUNTIME_LIBRARY, frame) or bool(_RUNTIME_FUNCTION.match(frame.function))


def fold(native: Sequence[Frame], python: Sequence[Frame] = ()) -> tuple[Frame, ...]:
    """The call that it is in, and then its own callers. The inner frames of MPI and other libraries are left out.

    Python's frames, if there are any, take the place of the interpreter's.
    """
    frames = [frame for frame in native if not frame.function.startswith(_START)]
    inside_mpi = [at for at, frame in enumerate(frames) if _mpi_call(frame) or _is_in(_MPI_LIBRARY, frame)]
    if inside_mpi:
        names = [name for frame in frames if (name := _mpi_call(frame))]
        frames = [Frame(names[-1] if names else "MPI"), *frames[inside_mpi[-1] + 1 :]]
    own = _first_own(frames, start=int(bool(inside_mpi)))
    inner = frames if python or own is None else frames[:own]
    callers = python or [frame for frame in frames[len(inner) :] if not _is_runtime(frame)]
    if len(callers) > 1 and callers[-1].function == "main" and _is_fortran(callers[-1]):
        callers = callers[:-1]  # which the compiler wrote
    shown = [Frame(readable(frame) or "?", os.path.basename(frame.source)) for frame in callers]
    call = _call(inner[:1] if inside_mpi and (python or own is None) else inner, is_whole=bool(python) or own is None)
    return (Frame(call), *shown) if call else tuple(shown)


def _first_own(frames: Sequence[Frame], start: int) -> int | None:
    """The innermost frame of the user's program: one with a source line if there is any, or else in no library."""
    candidates = [
        at
        for at in range(start, len(frames))
        if frames[at].function and not _is_runtime(frames[at]) and not _LIBRARY_FUNCTION.match(readable(frames[at]))
    ]
    with_source = (at for at in candidates if frames[at].source)
    in_program = (at for at in candidates if ".so" not in os.path.basename(frames[at].library))
    return next(with_source, next(in_program, None))


def _call(inner: Sequence[Frame], is_whole: bool) -> str:
    """What the program called. A language's runtime has no telling names, so there it is the call that waits."""
    named = [frame for frame in inner if frame.function]
    if not named:
        return os.path.basename(inner[0].library) if inner else ""
    outermost = named[-1]
    if is_whole or _is_runtime(outermost):
        return readable(next((frame for frame in named if frame.function.startswith("MPI")), named[0]))
    return readable(outermost)
