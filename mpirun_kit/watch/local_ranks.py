"""Finds the ranks of one launch among this node's processes."""

import os
from typing import NamedTuple

from mpirun_kit.process import proc_table, tree
from mpirun_kit.process.proc_table import Process


class LaunchMarks(NamedTuple):
    """What tells a launch's ranks from other processes."""

    token: str
    folder: str  # that its wrappers report to. Empty if it has none
    rank_variable: str
    launcher: str  # the name of its program, which may have that variable too
    counts: list[tuple[int, int]]  # runs of nodes in order: the ranks on each, and how many nodes

    def planned_for(self, node: int) -> range:
        first = 0
        for ranks, nodes in self.counts:
            if node < nodes:
                return range(first + node * ranks, first + (node + 1) * ranks)
            first += ranks * nodes
            node -= nodes
        return range(0)


class LocalRank(NamedTuple):
    """``processes`` are its own, the first of them at the top. Its wrapper is not among them."""

    number: int
    processes: list[Process]
    wrapper: Process | None


def is_on_this_host(pid: int) -> bool:
    """Nodes that are containers may see one another's processes."""
    try:
        return os.readlink(f"/proc/{pid}/ns/uts") == os.readlink("/proc/self/ns/uts")
    except OSError:
        return True


class RankFinder:
    """``node`` is this node's position in the launch. What each process is gets looked up once."""

    def __init__(self, marks: LaunchMarks, node: int) -> None:
        self._marks = marks
        self._planned = marks.planned_for(node)
        self._numbers: dict[tuple[int, int, bytes], int | None] = {}

    def find(self) -> list[LocalRank]:
        living = proc_table.living()
        ancestry = proc_table.Ancestry(living.values())
        known, self._numbers = self._numbers, {}
        marked: dict[int, tuple[Process, int]] = {}
        for process in living.values():
            identity = process.pid, process.birth, process.name
            number = self._numbers[identity] = known[identity] if identity in known else self._number_of(process)
            if number is not None:
                marked[process.pid] = process, number
        ranks = []
        for process, number in marked.values():
            if process.parent not in marked:
                family = [living[pid] for pid in ancestry.family([process.pid])]
                ranks.append(
                    LocalRank(number, family[1:], process) if self._marks.folder else LocalRank(number, family, None)
                )
        if len(ranks) > len(self._planned):  # several nodes of the plan are this one machine
            ranks = [rank for rank in ranks if rank.number in self._planned]
        return sorted(ranks, key=lambda rank: rank.number)

    def _number_of(self, process: Process) -> int | None:
        marks = self._marks
        if marks.folder:
            words = proc_table.words(process.pid)
            is_ours = len(words) > 3 and words[3].endswith(f",reports={marks.folder}")
        else:
            is_launcher = process.name == os.fsencode(marks.launcher)[:15]
            is_ours = not is_launcher and marks.token in proc_table.variable(process.pid, tree.MARK)
        if not is_ours or not is_on_this_host(process.pid):
            return None
        number = proc_table.variable(process.pid, marks.rank_variable)
        return int(number) if number.isdigit() else None
