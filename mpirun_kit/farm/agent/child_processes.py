"""The processes that an agent has started, each the leader of a group."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from resource import struct_rusage
from typing import Any

from mpirun_kit.farm.wire.loop import Loop
from mpirun_kit.farm.wire.messages import Usage
from mpirun_kit.process import cgroups, proc_table, signals, tree
from mpirun_kit.process.tree import Guardian

_RESET = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGTERM)
_BY_TWO_WAYS = 2.0  # seconds within which a signal that was sent to the whole job has come by both ways
KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)


def spawn(path: str | bytes, argv: Sequence[Any], env: dict[bytes, bytes], streams: Sequence[int]) -> int:
    """Start a process in a group of its own, with ``streams`` as its first descriptors."""
    actions: list[tuple[int, ...]] = []
    spare = max(len(streams), *streams) + 1 if len(streams) > 3 else 0
    if spare:  # by way of higher numbers, since one stream may have the number that another is to get
        actions += [(os.POSIX_SPAWN_DUP2, source, spare + at) for at, source in enumerate(streams)]
        streams = range(spare, spare + len(streams))
    actions += [(os.POSIX_SPAWN_DUP2, source, target) for target, source in enumerate(streams)]
    actions += [(os.POSIX_SPAWN_CLOSE, each) for each in streams if spare]
    return os.posix_spawn(path, list(argv), env, file_actions=actions, setpgroup=0, setsigdef=_RESET)


def usage_of(used: struct_rusage) -> Usage:
    return used.ru_maxrss * 1024, round(used.ru_utime + used.ru_stime, 3)


def signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def has_members(group: int) -> bool:
    """Whether the group has any member, be it a zombie. It takes one system call."""
    try:
        os.killpg(group, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def group_lives(group: int) -> bool:
    """Whether the group has a member that is not a zombie."""
    return has_members(group) and any(process.group == group for process in proc_table.living().values())


def handlers_of(number: int, groups: set[int]) -> list[proc_table.Process]:
    """The members of these groups that handle a signal."""
    return [each for each in proc_table.living().values() if each.group in groups and each.handles(number)]


class ChildProcesses:
    """An agent's child processes.

    ``token`` marks them and their descendants, so that a guardian can stop them if the agent is killed.
    It then also removes the observer's logs, whose paths start with ``logs``.
    """

    def __init__(self, loop: Loop, token: str, logs: str | None) -> None:
        self._loop, self._token = loop, token
        self._guardian = Guardian(token, [["sh", "-c", 'rm -f "$0"*', logs + token]] if logs else [])
        self._memory_kills = cgroups.kills()
        self._witness = signals.Witness(is_apart=True)
        self._heard: dict[int, tuple[float, str]] = {}  # when each signal last came, and from whom
        self.pids: set[int] = set()  # of workers and commands
        self.shells: set[int] = set()  # the resident ones, which no signal is passed to

    def adopt(self, pid: int, ended: Callable[[int, Usage], object]) -> None:
        def reaped(status: int, used: struct_rusage) -> None:
            self.pids.discard(pid)
            ended(status, usage_of(used))

        self.pids.add(pid)
        self.track()
        self._loop.on_exit(pid, reaped)

    def track(self) -> None:
        """Tell the guardian which they are now."""
        self._guardian.track(self.pids)

    def killed_for_memory(self, status: int) -> bool:
        """Whether the kernel has counted such a kill that no other child has been blamed on."""
        if status not in KILLED or cgroups.kills() <= self._memory_kills:
            return False
        self._memory_kills += 1
        return True

    def kill_all_but(self, spared: set[int]) -> None:
        for pid in self.pids - spared:
            signal_group(pid, signal.SIGKILL)

    def have_had(self, number: int) -> bool:
        """Whether a scheduler has itself sent them this signal, as one that signals every process does."""
        return self._witness.has_seen(number)

    def pass_on(self, number: int, source: str) -> None:
        """Send a signal to those processes that handle it. It is a warning, and must not end the work of the others."""
        when, last_source = self._heard.get(number, (-math.inf, ""))
        if time.monotonic() - when < (signals.SENDING if source == last_source else _BY_TWO_WAYS):
            return
        self._heard[number] = time.monotonic(), source

        def send() -> None:
            for process in () if self.have_had(number) else handlers_of(number, self.pids):
                process.send(number)

        self._loop.later(signals.SENDING, send)

    def sweep(
        self, token: str, then: Callable[[], object], group: int, grace: float, forks: Callable[[], list[int]] = list
    ) -> None:
        """Stop what is left of a task, in its process group or, like the ranks of its own mpiexec, outside.

        ``forks`` finds those of its processes that do not show its token.
        """

        def work() -> None:
            try:
                roots = [each.pid for each in proc_table.processes() if group and each.group == group] + forks()
                tree.stop(token, roots, grace) if grace else tree.kill(token, roots)
                if late := forks():
                    tree.kill(token, late)
            finally:
                self._loop.post(then)

        threading.Thread(target=work, daemon=True).start()

    def close(self) -> None:
        """Stop anything that still runs, but for the daemons that finished tasks left."""
        if self.pids:
            tree.stop(self._token, self.pids, grace=1.0)
        self._guardian.dismiss()
        self._witness.close()
