"""Memory that a worker shares with its agent, for the results of a batch and the time of the farm's stop.

The worker writes each small result here at once, which costs no system call and survives a crash in the next item.
The agent lowers the limit to take back the items that have not begun.
"""

import itertools
import mmap
import os
import re
from typing import Any

from mpirun_kit.farm.wire.messages import MAX_CHUNK
from mpirun_kit.process import proc_table

LIMIT, BEGUN, ENTERED, ENDED = range(4)  # counts of items: that may begin, may have, surely have, and have ended
_TIME = 8  # bytes
FIRST = _TIME + 4 * (4 + MAX_CHUNK)  # where the results start
SIZE = 4 << 20


class SharedBuffer:
    """Memory in which a worker leaves the results of a batch for its agent.

    ``ends`` holds where each result ends. One of no length has gone by the worker's socket.
    """

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, SIZE)
        self._inode = os.fstat(descriptor).st_ino
        self.stop_at = memoryview(self.memory)[:_TIME].cast("d")
        numbers = memoryview(self.memory)[_TIME:FIRST].cast("I")
        self.counts, self.ends = numbers[:4], numbers[4:]
        self.sent: dict[int, Any] = {}  # those that came by the socket, by position
        self.collected = 0
        self._most = MAX_CHUNK  # results that count

    def is_mapped_by(self, pid: int) -> bool:
        """Whether a process has this memory, as every fork of the worker has until it starts another program."""
        return bool(re.search(rb" %d +\S*mpirun_kit" % self._inode, proc_table.read(pid, "maps")))

    def open(self, items: int) -> None:
        self.counts[BEGUN] = self.counts[ENTERED] = self.counts[ENDED] = self.collected = 0
        self.counts[LIMIT] = items

    def close(self) -> None:
        """Let a worker that is to be stopped begin no more items. None that ends from now on has a result."""
        self.counts[LIMIT] = 1
        self._most = self.counts[ENDED]

    def collect(self, most: int = MAX_CHUNK) -> list[Any]:
        """The results that are new since the last call, among the first ``most``."""
        first, last, memory = self.collected, min(self.counts[ENDED], self._most, most), self.memory
        edges = [self.ends[first - 1] if first else FIRST, *self.ends[first:last].tolist()]
        results: list[Any] = [memory[start:stop] for start, stop in itertools.pairwise(edges)]
        for offset in range(0 if all(results) else len(results)):
            if not results[offset]:
                if first + offset not in self.sent:  # it is on its way
                    del results[offset:]
                    break
                results[offset] = self.sent.pop(first + offset)
        self.collected += len(results)
        return results
