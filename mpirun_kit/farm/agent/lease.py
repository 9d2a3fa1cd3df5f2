"""An agent's right to run tasks. It is kept by the agent's parent, which never waits for a disk."""

import mmap
import os
import signal
import time
from collections.abc import Mapping

from mpirun_kit.process import descriptors, proc_table, tree
from mpirun_kit.units import seconds

SHARE = 0.75  # of the silence after which the coordinator drops a node
_SIZE = 8


def silence_of(environ: Mapping[str, str]) -> float:
    return seconds(environ.get("MPIRUN_KIT_SILENCE") or 30, "MPIRUN_KIT_SILENCE")


def beat_interval(silence: float) -> float:
    return min(1.0, silence / 8)


class Lease:
    """The time, on this node's monotonic clock, until which tasks may run. It is in memory that two processes share."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = descriptors.memory_file(_SIZE) if descriptor is None else descriptor
        self._until = memoryview(mmap.mmap(self.descriptor, _SIZE)).cast("d")

    def holds(self) -> bool:
        return time.monotonic() < self._until[0]

    def extend_to(self, until: float) -> None:
        self._until[0] = max(self._until[0], until)

    def close(self) -> None:
        os.close(self.descriptor)


class LeaseKeeper:
    """Freezes an agent, and all that it has started, while its lease has lapsed.

    ``token`` marks the agent's tasks.
    """

    def __init__(self, lease: Lease, agent: int, token: str, silence: float) -> None:
        self._lease = lease
        self._agent = agent
        self._token = token
        self._silence = silence
        self._frozen: list[proc_table.Process] = []

    @property
    def agent_state(self) -> str:
        """As in ``proc_table``. One that is frozen here counts as sleeping."""
        process = proc_table.find(self._agent)
        return "sleeping" if process is None or self._frozen else process.state

    def renew(self, sent_at: float) -> None:
        """The beat that left at ``sent_at`` has arrived. Both times are this node's, so no clocks are compared."""
        self._lease.extend_to(sent_at + SHARE * self._silence)
        if self._frozen and self._lease.holds():
            frozen, self._frozen = self._frozen, []
            for process in frozen:
                process.send(signal.SIGCONT)

    def enforce(self) -> None:
        if self._lease.holds():
            return
        for _ in range(10):  # the tree may fork while it is stopped
            known = {process.pid for process in self._frozen}
            fresh = [process for process in tree.members(self._token, [self._agent]) if process.pid not in known]
            if not fresh:
                break
            for process in fresh:
                process.send(signal.SIGSTOP)
            self._frozen += fresh

    def revoke(self) -> None:
        """The coordinator has hung up. Without a lease the tasks may be running elsewhere, and get no last word."""
        if not self._lease.holds() or self.agent_state == "stopped":
            tree.kill(self._token, [self._agent])
