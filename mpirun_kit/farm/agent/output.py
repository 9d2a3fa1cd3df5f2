"""Children's output, passed on in whole lines."""

from __future__ import annotations

import functools
import os
import time

from mpirun_kit.farm.agent.running_task import LocalNode, RunningTask

TAIL = 2000  # bytes kept for a failure's message
_LONGEST_LINE = 1 << 20
_READ = 1 << 16
_PAUSE = 0.02  # seconds


def whole_lines(data: bytes) -> tuple[bytes, bytes]:
    """What can be passed on, and what must wait for the end of its line."""
    end = data.rfind(b"\n") + 1 or (len(data) if len(data) > _LONGEST_LINE else 0)
    return data[:end], data[end:]


class OutputPipe:
    """A pipe from a child. What comes is the output of whichever job ``owner`` now is."""

    __slots__ = ("_node", "_partial", "_stream", "owner", "sink", "source")

    def __init__(self, stream: int, owner: RunningTask) -> None:
        self._node: LocalNode = owner.node
        self._stream, self.owner, self._partial = stream, owner, b""
        self.source, self.sink = os.pipe()
        os.set_blocking(self.source, False)

    def listen(self) -> None:
        """The child has its end, or could not be started."""
        os.close(self.sink)
        self._node.loop.watch(self.source, self._ready)
        self._node.pipes.add(self.source)

    def _ready(self) -> None:
        if not self._node.outbox.congested:
            self._read()
            return
        self._node.loop.forget(self.source)  # the child then waits on its full pipe, which is no sign of a hang
        self._node.loop.later(_PAUSE, functools.partial(self._resume, time.monotonic()))
        if self.owner.watcher is not None:
            self.owner.watcher.progressed()

    def _resume(self, paused_at: float) -> None:
        self.owner.hold(paused_at, time.monotonic())
        if self.source >= 0:
            self._node.loop.watch(self.source, self._ready)

    def _read(self) -> bool:
        """Return whether anything came."""
        try:
            data = os.read(self.source, _READ)
        except BlockingIOError:
            return False
        if not data:
            self._close()
            return False
        job = self.owner
        job.tail = (job.tail + data[-TAIL:])[-TAIL:]
        if job.watcher is not None:
            job.watcher.progressed()
        lines, self._partial = whole_lines(self._partial + data)
        if lines:
            self._relay(lines)
        return True

    def _relay(self, data: bytes) -> None:
        self._node.outbox.tell(("output", self.owner.attempt, self._stream, data), len(data))

    def drain(self) -> None:
        """Take what the job has written. A daemon that it left may keep the pipe open, and go on writing."""
        for _ in range(17):  # a pipe holds at most 1 MiB
            if self.source < 0 or not self._read():
                break
        self.end_line()

    def end_line(self) -> None:
        if self._partial:
            partial, self._partial = self._partial, b""
            self._relay(partial + b"\n")

    def _close(self) -> None:
        self.end_line()
        self._node.loop.forget(self.source)
        self._node.pipes.discard(self.source)
        os.close(self.source)
        self.source = -1
