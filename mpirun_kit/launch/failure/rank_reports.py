"""What the wrapper in front of each rank says of its end. process/rank_wrapper.pl writes these reports."""

from __future__ import annotations

import contextlib
import os
import re
from typing import NamedTuple

from mpirun_kit.cluster.plugin_api.causes import Sign

_FILES = ("failed.", "ended.", "outside.")  # each followed by a host's name


class RankReport(NamedTuple):
    """How one rank ended.

    ``end`` is one of:

    exit      it exited with ``code``
    outside   the same, and it never spoke to its launcher as MPI does
    signal    it was killed by the signal ``code``
    memory    it got SIGKILL, and its node's kernel had killed something for memory since it began
    early     it exited with 0 after MPI_Init, and before MPI_Finalize
    abort     it called MPI_Abort with ``code``
    stranded  it was ended by its wrapper, since it waited in MPI_Init for a rank that had gone
    """

    rank: int | None
    host: str | None
    end: str
    code: int
    stack: int | None  # its limit in bytes, if a signal killed it and it had one
    was_told: bool  # it had been told to end, and so is not the first failure

    @property
    def status(self) -> int:
        if self.end in ("signal", "memory"):
            return -self.code
        return self.code if self.end in ("exit", "outside") else self.code % 256 or 1

    @property
    def is_own_status(self) -> bool:
        """Whether ``status`` is the one that the rank ended with, which the caller may accept."""
        return self.end not in ("early", "abort", "stranded")

    @property
    def sign(self) -> Sign:
        if self.end == "abort":
            return Sign("MPI_Abort", self.rank, self.host, self.status, self.code)
        if self.end == "early":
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

    def lines_in(self, text: str) -> list[str]:
        return self._pattern.findall(text)

    def add(self, text: str) -> list[str]:
        """Take the reports in ``text``, and return the lines of those that are new."""
        fresh = [line for line in self.lines_in(text) if line not in self.by_line]
        self.by_line.update((line, _parsed(line)) for line in fresh)
        return fresh

    def read_files(self) -> list[str]:
        """Take the reports in the launch's folder, and return the lines of those that are new."""
        try:
            names = [name for name in sorted(os.listdir(self._folder)) if name.startswith(_FILES)]
        except OSError:
            self.are_whole = not self._had_folder
            return []
        fresh = []
        for name in names:
            with contextlib.suppress(OSError), open(os.path.join(self._folder, name), errors="replace") as file:
                fresh += self.add(file.read())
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
    )
