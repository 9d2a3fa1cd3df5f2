"""Takes a process's stack, and folds it into what the program's author would recognise.

The tool is one that the node has: eu-stack or gdb, and py-spy for Python's own frames.
"""

import json
import os
import os.path
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mpirun_kit.process import proc_table

_DEEPEST = 200  # frames
_EU_FRAME = re.compile(r"(?m)^#\d+ +0x\w+(?: (?!- )(.*?))?(?: - (.*))?$(?:\n +(.+?:\d+)(?::\d+)?$)?")
_GDB_FRAME = re.compile(r"(?m)^#\d+ +(?:0x\w+ in )?(.*?) \([^()]*\)(?: at (.+:\d+)| from (.+))?$")
_MPI_CALL = re.compile(r"(?i:p?mpi_([a-z]\w*?)(?:_c)?(?:_f08(?:ts)?)?_*)|ompi_([a-z]\w*)_f(?:08)?")
_MPI_LIBRARY = re.compile(r"lib(mpi|open-|pmi|fabric|uc[pst])|mca_")
_RUNTIME_LIBRARY = re.compile(
    r"(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|gfortran|gomp|i?omp\d*|ifcore\w*|ifport)[.-]|ld-|(lib)?python|\[)"
)
_RUNTIME_FUNCTION = re.compile(r"_gfortran_|for_|__libc_|__GI_|_IO_|_start$|start_thread|_*clone3?$")
_LIBRARY_FUNCTION = re.compile(r"(nf90|nf|nc|NC\d*|ncmpi|nf90mpi|pio)_|H5|h5\w+_f$")
_MODULE_PROCEDURE = re.compile(r"__\w+?_MOD_(\w+)|\w+?_mp_(\w+)_|(\w+)\$\w+_")  # gfortran, Intel and Cray
_START = ("_start", "__libc_start_")


class Frame(NamedTuple):
    """One call. ``source`` is a file and a line, and ``library`` the path of its binary, where they are known."""

    function: str
    source: str = ""
    library: str = ""

    def __str__(self) -> str:
        return f"{self.function} ({self.source})" if self.source else self.function


@dataclass(frozen=True, slots=True)
class StackGroup:
    """Ranks of one program that are in the same place. ``frames`` starts with the innermost."""

    program: str
    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    frames: tuple[Frame, ...]

    @property
    def place(self) -> str:
        return ", from ".join(map(str, self.frames[:2])) or "code that has no names"


class NoStack(Exception):
    """Why a stack could not be taken."""


def _find(tool: str) -> str | None:
    return shutil.which(tool) or shutil.which(tool, path=os.path.dirname(sys.executable))


def _run(words: list[str], deadline: float) -> subprocess.CompletedProcess[str]:
    env = {**os.environ, "DEBUGINFOD_URLS": "", "LC_ALL": "C"}  # no tool is to fetch symbols from a server
    try:
        if (left := deadline - time.monotonic()) > 0:
            return subprocess.run(
                words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", env=env, timeout=left
            )
    except subprocess.TimeoutExpired:
        pass
    except OSError as error:
        raise NoStack(f"{words[0]} cannot be run: {error.strerror}") from None
    raise NoStack(f"{os.path.basename(words[0])} did not finish in time")


def parse_eu_stack(text: str) -> list[Frame]:
    return [Frame(function, source, library) for function, library, source in _EU_FRAME.findall(text)]


def parse_gdb(text: str) -> list[Frame]:
    return [Frame(name.strip("?"), source, library) for name, source, library in _GDB_FRAME.findall(text)]


def native_stack(pid: int, deadline: float) -> list[Frame]:
    """The frames of a process's main thread, the innermost first."""
    if tool := _find("eu-stack"):
        done = _run([tool, "-1", "-s", "-m", "-i", "-n", str(_DEEPEST), "-p", str(pid)], deadline)
        frames = parse_eu_stack(done.stdout)
    elif tool := _find("gdb"):
        settings = "set print frame-arguments none", "set width 0", "set auto-load off"
        options = [word for setting in settings for word in ("-iex", setting)]
        done = _run([tool, "-nx", "-batch", *options, "-ex", f"bt {_DEEPEST}", "-p", str(pid)], deadline)
        frames = parse_gdb(done.stdout)
    else:
        raise NoStack("neither eu-stack, from elfutils, nor gdb is installed")
    if frames:
        return frames
    if "Operation not permitted" in done.stderr:
        raise NoStack("ptrace is refused; see /proc/sys/kernel/yama/ptrace_scope")
    raise NoStack(done.stderr.strip().rpartition("\n")[2] or f"{os.path.basename(tool)} found no frame")


def python_stack(pid: int, deadline: float) -> list[Frame]:
    """The Python frames of a process, if it is a Python and py-spy can read it."""
    maps = proc_table.read(pid, "maps")
    if not re.search(rb"/(lib)?python[\d.]*(\.so[\d.]*)?\n", maps) or not (tool := _find("py-spy")):
        return []
    try:
        threads = json.loads(_run([tool, "dump", "--json", "-p", str(pid)], deadline).stdout)
    except (NoStack, ValueError):
        return []
    main = [thread for thread in threads if thread["os_thread_id"] == pid] or threads[-1:]
    frames = [frame for thread in main for frame in thread["frames"][:_DEEPEST]]
    return [Frame(frame["name"], f"{frame['filename']}:{frame['line']}") for frame in frames]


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
