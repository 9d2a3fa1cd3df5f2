"""One attempt at a task on this node: its CPUs and variables, its limits, and how it is stopped."""

from __future__ import annotations

import functools
import os
import pickle
import shlex
import signal
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from mpirun_kit.farm.agent import child_processes, environment
from mpirun_kit.farm.agent.outbox import Outbox
from mpirun_kit.farm.agent.slots import Slots
from mpirun_kit.farm.wire.loop import Loop, Timer
from mpirun_kit.farm.wire.messages import Fault, Options, Settings
from mpirun_kit.process import tree
from mpirun_kit.units import ending, span

if TYPE_CHECKING:
    from mpirun_kit.watch.verdict import Verdict
    from mpirun_kit.watch.watcher import Watcher

INTERRUPTED = Fault("killed", "was interrupted")
_MARK = tree.MARK.encode()
_shared_options = functools.lru_cache(maxsize=64)(Options._make)
_WATCH = Options._fields.index("watch")


class LocalNode:
    """What every job on this node needs."""

    def __init__(self, loop: Loop, outbox: Outbox, settings: Settings) -> None:
        self.loop, self.outbox, self.settings = loop, outbox, settings
        self.slots = Slots(settings)
        self.children = child_processes.ChildProcesses(loop, settings.token)
        self.null = os.open(os.devnull, os.O_RDONLY)
        self.environ = environment.for_tasks(os.environ, settings)
        self.variables = environment.encoded(self.environ.items())
        self.pinned_variables = environment.encoded(settings.pinned_env)
        self.pin_all = environment.binds_threads(self.environ)  # the user's own wish, which only pinning can honour
        self.pipes: set[int] = set()  # that children write their output to

    def close(self) -> None:
        self.children.close()
        for descriptor in (*self.pipes, self.null):
            os.close(descriptor)


class RunningTask:
    """One attempt at a task on this node."""

    cpus: Sequence[int] = ()
    gpus: Sequence[int] = ()
    devices = ""  # its GPUs, as their variable names them
    pinned = announced = False
    start = 0.0
    pid = 0
    token = ""  # by which its descendants can be found
    tail = b""  # the end of its output
    cut: Fault | None = None  # why it is being stopped
    watcher: Watcher | None = None
    _held = 0.0  # seconds that its timeout has yet to allow for
    _held_until = 0.0
    _timer: Timer | None = None
    _at_once = False

    def __init__(
        self, node: LocalNode, attempt: int, kind: str, payload: Any, options: tuple[Any, ...], line: int
    ) -> None:
        self.node, self.attempt, self.kind, self.payload, self.line = node, attempt, kind, payload, line
        self.options = Options._make(options) if options[_WATCH] else _shared_options(options)

    def variables(self) -> dict[bytes, bytes]:
        node, self.token = self.node, f"{self.node.settings.token}{self.attempt}."
        env = node.variables.copy()
        env[_MARK] += b" " + self.token.encode()
        if self.options.threads:
            env[b"OMP_NUM_THREADS"] = b"%d" % self.options.threads
        if self.line:
            env[b"MPIRUN_KIT_LINE"] = b"%d" % self.line
            env[b"MPIRUN_KIT_SLOT"] = b"%d" % node.settings.slots[self.cpus[0]]
        if self.gpus:
            env[node.settings.gpu_variable.encode()] = self.devices.encode()
        if self.pinned:
            env.update(node.pinned_variables)
        return env

    @property
    def mask(self) -> list[int] | None:
        """Its own CPUs if it is pinned, else those that tasks share. None where nothing can be pinned."""
        return self.node.slots.mask(self.cpus) if self.pinned else self.node.slots.shared

    def spawn(self, path: str | bytes, argv: Sequence[Any], env: dict[bytes, bytes], streams: Sequence[int]) -> int:
        """A child inherits the CPUs of the thread that starts it."""
        mask, allowed = self.mask, self.node.slots.allowed
        if mask is None or mask is allowed:
            return child_processes.spawn(path, argv, env, streams)
        os.sched_setaffinity(0, mask)
        try:
            return child_processes.spawn(path, argv, env, streams)
        finally:
            os.sched_setaffinity(0, allowed)

    def arm(self) -> None:
        """Start the clock and the watch, now that the task's own code is about to run."""
        options = self.options
        if options.timeout is not None:
            self._timer = self.node.loop.later(options.timeout, self._time_is_up)
        if options.watch is not None:
            self._watch(options.watch)

    def hold(self, since: float, until: float) -> None:
        """One of its streams has waited for the farm's output to be read. Its timeout does not count that time."""
        self._held += until - max(since, self._held_until)
        self._held_until = until

    def _time_is_up(self) -> None:
        if self._held:
            self._timer = self.node.loop.later(self._held, self._time_is_up)
            self._held = 0.0
        else:
            self.stop(Fault("timeout", f"was stopped at its timeout of {span(self.options.timeout or 0)}"))

    def _watch(self, settings: dict[str, Any]) -> None:
        from mpirun_kit.watch.meters import Meter
        from mpirun_kit.watch.settings import Watch
        from mpirun_kit.watch.watcher import Watcher

        def hear(verdict: Verdict, reason: str, evidence: str | None) -> None:
            if self.watcher is not None:
                node.outbox.tell(("verdict", self.attempt, verdict, reason))
                if evidence is not None:
                    self.stop(Fault("hung", f"was {verdict} and was stopped: {reason}", detail=evidence))

        node, folder = self.node, self.options.cwd or "."
        settings = dict(settings)
        if pickled := settings.pop("pickled_probe", None):
            settings["probe"] = shlex.join(tree.python_call("farm.worker.watch_probe", pickled))
        meter = Meter(self.token, lambda: [self.pid], pickle.loads(node.settings.samplers))
        self.watcher = Watcher(Watch(**settings), [meter], lambda *heard: node.loop.post(lambda: hear(*heard)), folder)
        self.watcher.start()

    def disarm(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self.watcher is not None:
            self.watcher.finish()
            self.watcher = None

    def stop(self, why: Fault, first: int = signal.SIGTERM) -> None:
        """Signal the process group, and kill it after the grace. After SIGKILL, nothing of it runs again."""
        if self.pid and (self.cut is None or first == signal.SIGKILL):
            self.cut, self._at_once = self.cut or why, first == signal.SIGKILL
            self.disarm()
            self._signal(first)
            child_processes.signal_group(self.pid, signal.SIGCONT)

    def _signal(self, number: int) -> None:
        child_processes.signal_group(self.pid, number)
        following = signal.SIGTERM if number == signal.SIGINT else signal.SIGKILL
        last = number == signal.SIGKILL
        self._timer = None if last else self.node.loop.later(tree.GRACE, lambda: self._signal(following))

    def after_stop(self, then: Callable[[], object]) -> None:
        """Its leader has ended. If it was being stopped, call back only once the rest has gone too."""
        if self.cut is None:
            then()
        elif self._timer is not None and child_processes.group_lives(self.pid):
            self.node.loop.later(0.05, lambda: self.after_stop(then))
        else:
            self.node.children.sweep(self.token, then, grace=0 if self._at_once else 1)

    def fault(self, status: int, crashed: bool = False) -> Fault | None:
        """Why it failed, given its process's status, or None if it did not."""
        if self.cut is not None:
            fault = self.cut
        elif not status and not crashed:
            return None
        elif self.node.children.killed_for_memory(status):
            fault = Fault("memory", "ran out of memory, and was killed")
        else:
            fault = Fault("crash" if crashed else "exit", ending(status))
        return self.with_tail(fault._replace(status=status))

    def with_tail(self, fault: Fault) -> Fault:
        return fault._replace(tail=last_lines(self.tail))


def last_lines(output: bytes) -> str:
    return "\n".join(output.decode(errors="replace").splitlines()[-10:])
