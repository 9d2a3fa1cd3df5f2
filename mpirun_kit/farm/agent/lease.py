"""An agent's right to run tasks. It is kept by the agent's parent, which never waits for a disk."""

import mmap
import time

_SHARE = 0.75  # of the silence after which the coordinator drops a node


class Lease:
    """The time, on this node's monotonic clock, until which tasks may run. It is in memory that a fork shares."""

    def __init__(self, silence: float) -> None:
        self._length = _SHARE * silence
        self._until = memoryview(mmap.mmap(-1, 8)).cast("d")
        self.renew(time.monotonic())

    def holds(self) -> bool:
        return time.monotonic() < self._until[0]

    def renew(self, sent_at: float) -> None:
        """Count a beat that left at ``sent_at`` and has arrived. The time is this node's, so no clocks are compared."""
        self._until[0] = sent_at + self._length
