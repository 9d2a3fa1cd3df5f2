"""Runs lines of shell text as jobs."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
from collections.abc import Callable, Sequence

from mpirun_kit.farm.messages import Fault, Usage
from mpirun_kit.farm.node.job import Job, Node
from mpirun_kit.farm.node.output import Output
from mpirun_kit.farm.node.shells import SH, Shells

DESCRIPTORS = 3  # that the agent holds for each
_ENDED_FROM_OUTSIDE = (-signal.SIGTERM, -signal.SIGKILL, 128 + signal.SIGTERM, 128 + signal.SIGKILL)


class Commands:
    def __init__(self, node: Node, finish: Callable[[Job, Fault | None, Usage], object]) -> None:
        self._node, self._finish = node, finish
        self._shells = Shells(node.environ)

    def start(self, job: Job) -> None:
        """Raises OSError if it cannot."""
        node, outputs, streams = self._node, [], []
        try:
            if not node.settings.inherit_streams:
                streams.append(node.null)
                for stream in (1, 2):
                    outputs.append(output := Output(stream, job))
                    streams.append(output.sink)
            job.pid = self._spawn(job, streams)
        finally:
            for output in outputs:
                output.listen()

        def ended(status: int, usage: Usage) -> None:
            for output in outputs:
                output.drain()
            fault = job.fault(status)
            if job.cut is None and status in _ENDED_FROM_OUTSIDE:
                # A scheduler signals every process of a job at once. If the agent is next, this was no failure.
                job.disarm()
                job.pid = 0
                node.loop.later(0.3, lambda: self._finish(job, fault, usage))
            else:
                job.after_stop(lambda: self._finish(job, fault, usage))

        node.children.adopt(job.pid, ended)
        job.arm()

    def _spawn(self, job: Job, streams: Sequence[int]) -> int:
        text, cwd, env = job.payload, job.options.cwd, job.variables()
        if isinstance(text, tuple):
            text, own = text
            env = {**env, **own}
        if isinstance(text, str):  # a command file's own bytes, whatever the locale
            text = text.encode("utf-8", "surrogateescape")
        if cwd is not None and cwd != _working_directory():
            text = os.fsencode(f"cd {shlex.quote(cwd)} || exit 126\n") + text
        if job.options.shell == SH and (call := self._shells.direct(text)):
            with contextlib.suppress(OSError):  # a shell has its own message, and runs scripts that have no #! line
                return job.spawn(*call, env, streams)
        return job.spawn(*self._shells.through(job.options.shell, text), env, streams)


def _working_directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None
