"""One attempt at a task on this node: its output, its limits, and how it is stopped."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mpirun_kit.farm.protocol import Fault, Options
from mpirun_kit.process import tree
from mpirun_kit.units import ending, span

if TYPE_CHECKING:
    from mpirun_kit.farm.loop import Timer
    from mpirun_kit.farm.node.agent import Agent
    from mpirun_kit.process.watcher import Gauge, Watcher

TAIL = 2000
_LONGEST_LINE = 1 << 20
_RESET = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGTERM)


class Job:
    __slots__ = (
        "announced",
        "attempt",
        "cpus",
        "cut",
        "devices",
        "gpus",
        "kind",
        "options",
        "payload",
        "pid",
        "pinned",
        "start",
        "tail",
        "timer",
        "token",
        "watcher",
    )

    def __init__(self, attempt: int, kind: str, payload: Any, options: tuple[Any, ...]) -> None:
        self.attempt, self.kind, self.payload, self.options = attempt, kind, payload, Options._make(options)
        self.cpus: list[int] = []
        self.gpus: list[int] = []
        self.start, self.pid, self.tail, self.token = 0.0, 0, b"", ""
        self.announced = self.pinned = False
        self.devices = ""  # its GPUs, as their variable names them
        self.cut: Fault | None = None  # why it is being stopped
        self.timer: Timer | None = None
        self.watcher: Watcher | None = None

    def arm(self, agent: Agent) -> None:
        """Start the clock and the watch, now that the task's own code is about to run."""
        options = self.options
        if options.timeout is not None:
            fault = Fault("timeout", f"was stopped at its timeout of {span(options.timeout)}")
            self.timer = agent.loop.later(options.timeout, lambda: self.stop(agent, fault))
        if options.watch is not None:
            self._watch(agent, options.watch)

    def _watch(self, agent: Agent, settings: dict[str, Any]) -> None:
        from mpirun_kit.process.reporter import Reports
        from mpirun_kit.process.usage import Meter
        from mpirun_kit.process.watch import Watch
        from mpirun_kit.process.watcher import Watcher

        def hear(verdict: str, reason: str, evidence: str | None) -> None:
            if self.watcher is not None:
                agent.tell(("verdict", self.attempt, verdict, reason))
                if evidence is not None:
                    self.stop(agent, Fault("hung", f"was {verdict} and was stopped: {reason}", detail=evidence))

        watch, samplers = Watch(**settings), pickle.loads(agent.settings.samplers)
        gauge: Gauge = Meter(self.token, lambda: [self.pid], samplers)
        if self.options.reports:
            gauge = Reports(*self.options.reports)
        self.watcher = Watcher(
            watch, [gauge], lambda *heard: agent.loop.post(lambda: hear(*heard)), self.options.cwd or "."
        )
        self.watcher.start()

    def disarm(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
        if self.watcher is not None:
            self.watcher.finish()
        self.timer = self.watcher = None

    def stop(self, agent: Agent, why: Fault, first: signal.Signals = signal.SIGTERM) -> None:
        """Signal the process group, and kill it after the grace."""
        if self.cut is None and self.pid:
            self.cut = why
            self.disarm()
            signal_group(self.pid, first)
            signal_group(self.pid, signal.SIGCONT)
            self.timer = agent.loop.later(tree.GRACE, lambda: self._escalate(agent, first))

    def _escalate(self, agent: Agent, sent: signal.Signals) -> None:
        following = signal.SIGTERM if sent == signal.SIGINT else signal.SIGKILL
        signal_group(self.pid, following)
        self.timer = (
            agent.loop.later(tree.GRACE, lambda: self._escalate(agent, following)) if sent == signal.SIGINT else None
        )

    def after_stop(self, agent: Agent, then: Callable[[], object]) -> None:
        """Its leader has ended. If it was being stopped, call back only once the rest has gone too."""
        if self.cut is None:
            then()
        elif self.timer is not None and _group_lives(self.pid):
            agent.loop.later(0.05, lambda: self.after_stop(agent, then))
        else:
            agent.sweep(self.token, then)

    def fault(self, status: int, kind: str = "exit") -> Fault | None:
        """Why it failed, given its process's status, or None if it did not."""
        fault = self.cut or (Fault(kind, ending(status)) if status or kind != "exit" else None)
        return fault and self.with_tail(fault._replace(status=status))

    def with_tail(self, fault: Fault) -> Fault:
        return fault._replace(tail="\n".join(self.tail.decode(errors="replace").splitlines()[-10:]))


def signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def _group_lives(group: int) -> bool:
    """Whether the group has a member that is not a zombie."""
    import psutil

    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def spawn(argv: list[str], env: dict[bytes, bytes], actions: list[tuple[Any, ...]]) -> int:
    """Start a process in a group of its own."""
    return os.posix_spawnp(argv[0], argv, env, file_actions=actions, setpgroup=0, setsigdef=_RESET)


class Output:
    """A pipe from a child, relayed in whole lines as the output of whichever job ``owner`` now is."""

    __slots__ = ("_agent", "_partial", "_stream", "owner", "sink", "source")

    def __init__(self, agent: Agent, stream: int, owner: Job | None) -> None:
        self._agent, self._stream, self.owner, self._partial = agent, stream, owner, b""
        self.source, self.sink = os.pipe()
        os.set_blocking(self.source, False)

    def listen(self) -> None:
        """The child has its end."""
        os.close(self.sink)
        self._agent.loop.watch(self.source, self._ready)
        self._agent.outputs.add(self)

    def _ready(self) -> None:
        if self._agent.congested():  # the child then waits on its full pipe
            self._agent.loop.forget(self.source)
            self._agent.loop.later(0.01, self._resume)
        else:
            self._read()

    def _resume(self) -> None:
        if self.source >= 0:
            self._agent.loop.watch(self.source, self._ready)

    def _read(self) -> None:
        try:
            data = os.read(self.source, 1 << 16)
        except BlockingIOError:
            return
        if not data:
            self.close()
            return
        if (job := self.owner) is not None:
            job.tail = (job.tail + data[-TAIL:])[-TAIL:]
            if job.watcher is not None:
                job.watcher.progressed()
        data = self._partial + data
        end = data.rfind(b"\n") + 1 or (len(data) if len(data) > _LONGEST_LINE else 0)
        self._partial = data[end:]
        self._relay(data[:end])

    def _relay(self, data: bytes) -> None:
        if data:
            self._agent.tell(("output", self.owner.attempt if self.owner else 0, self._stream, data), len(data))

    def drain(self) -> None:
        """Take what the job has written. A daemon that it left may keep the pipe open."""
        for _ in range(2):  # a pipe holds one read's worth, and the second sees its end
            before = self._agent.told, len(self._partial)
            if self.source >= 0:
                self._read()
            if before == (self._agent.told, len(self._partial)):
                break
        self._end_line()

    def _end_line(self) -> None:
        if self._partial:
            partial, self._partial = self._partial, b""
            self._relay(partial + b"\n")

    def close(self) -> None:
        if self.source >= 0:
            self._end_line()
            self._agent.loop.forget(self.source)
            self._agent.outputs.discard(self)
            os.close(self.source)
            self.source = -1
