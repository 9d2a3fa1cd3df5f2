"""Keeps as much of a launch's output as it takes to explain a failure, at the cost of a few searches."""

from __future__ import annotations

import collections
import contextlib
import os
import stat
from collections.abc import Callable, Iterable

from mpirun_kit.expr.commands import Redirect

_LONGEST_LINE = 4096
_KEPT_LINES = 2000  # at each end
_FOLLOWING_LINES = 2


class Tail:
    """The end of a stream."""

    SIZE = 1 << 15

    def __init__(self) -> None:
        self._earlier = self._latest = b""

    def add(self, data: bytes) -> None:
        if len(self._latest) + len(data) > self.SIZE:
            self._earlier, self._latest = self._latest, data
        else:
            self._latest += data

    @property
    def data(self) -> bytes:
        return self._earlier + self._latest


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
