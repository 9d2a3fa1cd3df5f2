"""What is kept of a launch to explain a failure: the telling lines of its output, and the wrappers' reports.

process/rank_wrapper.pl writes the reports, or observer/rank.c where there is no wrapper.
"""

import collections
import contextlib
import os
import re
import stat
from collections.abc import Callable, Iterable
from typing import NamedTuple

from mpirun_kit.cluster.plugin_api.launcher import Sign
from mpirun_kit.expr.commands import Redirect

_LONGEST_LINE = 4096
_KEPT_LINES = 2000  # at each end
_FOLLOWING_LINES = 2


class Tail:
    """The end of a stream."""

    SIZE = 1 << 15
    data = b""

    def add(self, data: bytes) -> None:
        self.data = (self.data + data[-self.SIZE :])[-self.SIZE :]


class FileEnd:
    """The end of what a command writes to a regular file. Make it before the command starts."""

    def __init__(self, redirect: Redirect) -> None:
        target = redirect.target
        self._path, self._start = "", 0
        with contextlib.suppress(OSError, ValueError):
            self._path = os.path.realpath(target if isinstance(target, str) else f"/dev/fd/{target.fileno()}")
            if redirect.append or not isinstance(target, str):
                self._start = os.stat(self._path).st_size

    def read(self) -> bytes:
        with contextlib.suppress(OSError):
            status = os.stat(self._path)
            if stat.S_ISREG(status.st_mode):
                with open(self._path, "rb") as file:
                    file.seek(max(self._start, status.st_size - Tail.SIZE))
                    return file.read(Tail.SIZE)
        return b""


class Transcript:
    """The lines of a stream that hold one of ``marks``, each with the two after it. ``on_line`` hears the former."""

    def __init__(self, marks: Iterable[str], on_line: Callable[[str], None]) -> None:
        self._marks = [mark.encode() for mark in marks]
        self._on_line = on_line
        self._unfinished = b""
        self._wanted = 0  # further lines
        self._first: list[str] = []
        self._last: collections.deque[str] = collections.deque(maxlen=_KEPT_LINES)

    def add(self, data: bytes) -> None:
        whole, newline, rest = (self._unfinished + data).rpartition(b"\n")
        self._unfinished = rest[-_LONGEST_LINE:]
        present = [mark for mark in self._marks if mark in whole]
        if not newline or not (present or self._wanted):
            return
        for line in whole.split(b"\n"):
            marked = any(mark in line for mark in present)
            if marked or self._wanted:
                self._wanted = _FOLLOWING_LINES if marked else self._wanted - 1
                text = line[-_LONGEST_LINE:].decode(errors="replace")
                (self._first if len(self._first) < _KEPT_LINES else self._last).append(text)
                if marked:
                    self._on_line(text)

    @property
    def text(self) -> str:
        return "\n".join([*self._first, *self._last, self._unfinished.decode(errors="replace")])


_FILES = ("failed.", "ended.", "outside.")  # each followed by a host's name


class RankReport(NamedTuple):
    """How one rank ended.

    ``end`` is one of:

    exit      it exited with ``code``
    outside   the same, and it never spoke to its launcher as MPI does
    signal    it was killed by the signal ``code``
    memory    it got SIGKILL, and its node's kernel had killed something for memory since it began
    early     it exited with 0 after MPI_Init, and before MPI_Finalize
    unstarted it exited with 0 before MPI_Init, and is one of several ranks
    stop      its exit is trusted, and it has ended the launch by MPI_Abort(0)
    abort     it called MPI_Abort with ``code``
    stranded  it was ended by its wrapper, since it waited in MPI_Init for a rank that had gone
    """

    rank: int | None
    host: str | None
    end: str
    code: int
    stack: int | None  # its limit in bytes, if a signal killed it and it had one
    was_told: bool  # it had been told to end, and so is not the first failure
    use: tuple[float, int] | None = None  # its seconds of CPU and its peak memory, if they were asked for
    # If it ended outside: the protocols by which it could have spoken, and the observer's notes.
    marks: frozenset[str] = frozenset()

    @property
    def status(self) -> int:
        if self.end in ("signal", "memory"):
            return -self.code
        return self.code if self.end in ("exit", "outside", "stop") else self.code % 256 or 1

    @property
    def is_own_status(self) -> bool:
        """Whether ``status`` is the one that the rank ended with, which the caller may accept."""
        return self.end not in ("early", "unstarted", "abort", "stranded")

    @property
    def sign(self) -> Sign:
        if self.end == "abort":
            return Sign("MPI_Abort", self.rank, self.host, self.status, self.code)
        if self.end in ("early", "unstarted"):
            return Sign("left early", self.rank, self.host, self.status)
        return Sign.of_rank(self.rank, self.host, self.status)


class RankReports:
    """The reports of one launch, by their lines and in the order in which they came."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.mark = f" launch={folder[-8:]}"
        self._pattern = re.compile(rf"rank=\S+ host=\S+ pid=\d+ end=\w+(?: \w+=-?\d+)*{self.mark}")
        self.by_line: dict[str, RankReport] = {}
        self._had_folder = os.path.isdir(folder)
        self.are_whole = True  # false if some may have been written and then removed

    def within(self, text: str) -> list[RankReport]:
        """The reports in a text."""
        return [self.by_line.get(line) or _parsed(line) for line in self._pattern.findall(text)]

    def add(self, text: str) -> dict[str, RankReport]:
        """Take the reports in ``text``, and return those that are new."""
        fresh = {line: _parsed(line) for line in self._pattern.findall(text) if line not in self.by_line}
        self.by_line |= fresh
        return fresh

    def read_files(self) -> dict[str, RankReport]:
        """Take the reports in the launch's folder, and return those that are new."""
        try:
            names = [name for name in sorted(os.listdir(self._folder)) if name.startswith(_FILES)]
        except OSError:
            self.are_whole = not self._had_folder
            return {}
        fresh: dict[str, RankReport] = {}
        for name in names:
            with contextlib.suppress(OSError), open(os.path.join(self._folder, name), errors="replace") as file:
                fresh |= self.add(file.read())
        return fresh


def _parsed(line: str) -> RankReport:
    fields = dict(word.split("=", 1) for word in line.split())
    return RankReport(
        rank=int(fields["rank"]) if fields["rank"].isdigit() else None,
        host=None if fields["host"] == "?" else fields["host"],
        end=fields["end"],
        code=int(fields.get("code", 0)),
        stack=int(fields["stack"]) if "stack" in fields else None,
        was_told="told" in fields,
        use=(int(fields["ms"]) / 1000, int(fields["kb"]) * 1024) if "ms" in fields else None,
        marks=frozenset(fields.keys() & {"pmi", "pmix", "unstarted", "finalized", "cleared"}),
    )
