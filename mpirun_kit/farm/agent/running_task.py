"""One attempt at a task on this node: its slots, variables and limits, its output and memory, and how it is stopped."""

from __future__ import annotations

import contextlib
import functools
import glob
import heapq
import math
import os
import pickle
import shlex
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mpirun_kit.farm.agent import child_processes
from mpirun_kit.farm.wire.frames import Outbox
from mpirun_kit.farm.wire.loop import Loop, Timer
from mpirun_kit.farm.wire.messages import HOLD, SHELL, Fault, FromAgent, ModuleSource, Options, Settings, Withheld
from mpirun_kit.observer import library
from mpirun_kit.process import proc_table, topology, tree
from mpirun_kit.process.shared_disk import WorkingClock
from mpirun_kit.process.signals import SENDING
from mpirun_kit.process.topology import OPENMP_BINDING
from mpirun_kit.units import ending, span

if TYPE_CHECKING:
    from mpirun_kit.farm.observing.observation import Observation
    from mpirun_kit.farm.worker.shared_buffer import SharedBuffer
    from mpirun_kit.watch.watcher import Verdict, Watcher

INTERRUPTED = Fault("killed", "was interrupted")
_MARK = tree.MARK.encode()
_FILES, _OBSERVER = library.FILES.encode(), os.fsencode(library.PATH)
_shared_options = functools.lru_cache(maxsize=64)(Options._make)
_WATCH = Options._fields.index("watch")
_MOST_PROCESSES = 4096  # of which a watch remembers whose they are

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
_COST_SHARE = 0.02  # of one CPU


class Slots:
    """Hands out a node's CPUs and GPUs to its tasks.

    A slot is a position in the settings' list. None can be pinned to unless this process has the node's CPUs.
    """

    def __init__(self, settings: Settings) -> None:
        self.allowed = topology.allowed()
        self.free_cpus, self.free_gpus = list(range(len(settings.slots))), list(range(len(settings.gpus)))  # heaps
        self.withheld = Withheld()
        self._idle_cpus: list[int] = []  # that are withheld
        self._idle_gpus: list[int] = []
        machine = (
            topology.domains(self.allowed) if settings.pinnable and len(self.allowed) >= settings.divisions else []
        )
        whole = topology.slots(settings.divisions, machine) if machine else None
        self._table = whole and [whole[slot] for slot in settings.slots]
        self.shared = self.allowed if self._table else None  # the CPUs of tasks that are not pinned
        core_of = {cpu: core[0] for core in topology.cores(machine) for cpu in core}
        self._machine = machine
        self._core = [core_of[slot[0]] for slot in self._table or ()]
        self._has_siblings = len(set(self._core)) < len(self._core)

    @property
    def pinnable(self) -> bool:
        return self._table is not None

    def withhold(self, withheld: Withheld | None) -> None:
        """While other work is on the node, unpinned tasks keep to the slots that are left to the farm."""
        self.withheld = withheld or Withheld()
        idle_cpus, idle_gpus = [*self.free_cpus, *self._idle_cpus], [*self.free_gpus, *self._idle_gpus]
        self.free_cpus, self.free_gpus, self._idle_cpus, self._idle_gpus = [], [], [], []
        self.give_back(idle_cpus, idle_gpus)
        if self._table:
            left = [slot for slot in range(len(self._table)) if slot not in self.withheld.cpus]
            self.shared = self.mask(left) if withheld is not None and left else self.allowed

    def mask(self, slots: Sequence[int]) -> list[int]:
        assert self._table is not None
        return [cpu for slot in slots for cpu in self._table[slot]]

    def take_gpus(self, count: int) -> list[int]:
        return [heapq.heappop(self.free_gpus) for _ in range(count)]

    def take_cpus(self, count: int, pinned: bool, together: int) -> list[int]:
        """Slots on idle cores while there are any. Each ``together`` of them keep to a NUMA domain if they can."""
        if not pinned or not (self._has_siblings or (len(self._machine) > 1 and together > 1)):
            return [heapq.heappop(self.free_cpus) for _ in range(count)]
        free = set(self.free_cpus)
        busy = {core for slot, core in enumerate(self._core) if slot not in free}
        idle = {self._core[slot]: slot for slot in sorted(free, reverse=True) if self._core[slot] not in busy}
        whole, rest = divmod(count, together or 1)
        sizes = [together] * whole + ([rest] if rest else [])
        taken = [idle[core] for core in topology.choose_cores(sizes, self._machine, idle)]
        own = {self._core[slot] for slot in taken}
        siblings = sorted(free.difference(taken), key=lambda slot: (self._core[slot] not in own, slot))
        taken += siblings[: count - len(taken)]
        self.free_cpus[:] = sorted(free.difference(taken))
        return taken

    def give_back(self, cpu_slots: Sequence[int], gpu_slots: Sequence[int]) -> None:
        for slot in cpu_slots:
            heapq.heappush(self._idle_cpus if slot in self.withheld.cpus else self.free_cpus, slot)
        for slot in gpu_slots:
            heapq.heappush(self._idle_gpus if slot in self.withheld.gpus else self.free_gpus, slot)


def _for_tasks(environ: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """The variables that all of this node's tasks get."""
    hidden = {*settings.hidden_among(environ), settings.cpus_variable}
    env = {name: value for name, value in environ.items() if name not in hidden}
    env.update(settings.env)
    for name in settings.removed_variables:
        env.pop(name, None)
    env[tree.MARK] = tree.marked(env, settings.token)
    if settings.in_job and "TMPDIR" in env:  # the scheduler may have made it on the first node only
        with contextlib.suppress(OSError):
            os.makedirs(env["TMPDIR"], 0o700, exist_ok=True)
    return env


def _encoded(variables: Iterable[tuple[str, str]]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in variables}


def preload(env: dict[bytes, bytes]) -> None:
    """Add the observer to LD_PRELOAD."""
    if _OBSERVER not in (others := env.get(b"LD_PRELOAD", b"")):
        env[b"LD_PRELOAD"] = others + b":" + _OBSERVER if others else _OBSERVER


def _binds_threads(environ: Mapping[str, str]) -> bool:
    """Whether OpenMP would bind its threads, starting from the first CPU that it may use."""
    return any(environ.get(name, "").lower() not in ("", "false", "none", "disabled") for name in OPENMP_BINDING)


class LocalNode:
    """This node's tasks, and what they all need."""

    def __init__(self, loop: Loop, outbox: Outbox, settings: Settings) -> None:
        self.loop, self.outbox, self.settings = loop, outbox, settings
        self.queue: deque[RunningTask] = deque()
        self.running: dict[int, RunningTask] = {}  # those that have slots, by attempt
        self.modules: list[dict[str, ModuleSource]] = []  # the user's, as they came
        self.slots = Slots(settings)
        self.children = child_processes.ChildProcesses(
            loop, settings.token, settings.observing and settings.observing.logs
        )
        self.null = os.open(os.devnull, os.O_RDONLY)
        self.environ = _for_tasks(os.environ, settings)
        self.variables = _encoded(self.environ.items())
        self.pinned_variables = _encoded(settings.pinned_env)
        self.pin_all = _binds_threads(self.environ)  # the user's own wish, which only pinning can honour
        self.stop_at = math.inf  # when the farm will stop its tasks, in seconds since 1970
        self.has_no_clock = False  # a signal from outside is ending the tasks, and its sender decides how long to wait

    def release(self, job: RunningTask, report: FromAgent | None = None) -> None:
        """Free a task's slots and send its last report, unless it has been released already."""
        if self.running.pop(job.attempt, None) is None:
            return
        job.disarm()
        if job.kind == HOLD and job.observation is not None and job.observation.log is not None:
            job.observation.log.remove()
        self.slots.give_back(job.cpus, job.gpus)
        if report is not None:
            self.outbox.tell_end(report, len(self.queue))

    def remove_logs(self, token: str) -> None:
        """Remove the observer's logs of an agent, or of a whole run."""
        observing = self.settings.observing
        for path in glob.glob(f"{glob.escape(observing.logs + token)}*") if observing else ():
            with contextlib.suppress(OSError):
                os.unlink(path)

    def close(self) -> None:
        """Remove what would outlive the agent's process, which is about to end."""
        for job in list(self.running.values()):
            self.release(job)
        self.remove_logs(self.settings.token)
        self.children.close()


class RunningTask:
    """One attempt at a task on this node."""

    cpus: Sequence[int] = ()
    gpus: Sequence[int] = ()
    devices = ""  # its GPUs, as their variable names them
    pinned = announced = False
    start = 0.0
    pid = 0
    locate: Callable[[bool], object] | None = None  # while its pid is that of the shell that forks it
    tail = b""  # the end of its output
    cut: Fault | None = None  # why it is being stopped
    watcher: Watcher | None = None
    observation: Observation | None = None  # until its files are examined
    buffer: SharedBuffer | None = None  # of its worker
    following: Sequence[RunningTask] = ()  # the later calls of its batch
    is_being_examined = False  # it has ended, and its files are being looked at
    peak = 0  # bytes that all its processes were seen to hold at once
    _held = 0.0  # seconds for which its output has waited for a reader
    _held_until = 0.0
    _clock: WorkingClock | None = None
    _timer: Timer | None = None
    _at_once = False

    def __init__(
        self, node: LocalNode, attempt: int, kind: str, payload: Any, options: tuple[Any, ...], line: int
    ) -> None:
        self.node, self.attempt, self.kind, self.payload, self.line = node, attempt, kind, payload, line
        self.options = Options._make(options) if options[_WATCH] else _shared_options(options)
        observing = node.settings.observing
        self.is_observed = observing is not None and bool(observing.has_state or self.options.retries)
        self.token = f"{node.settings.token}{attempt}."  # by which its descendants can be found
        text = (payload[0] if isinstance(payload, tuple) else payload) if kind == SHELL else b""
        # A line of a file is in its own bytes, whatever the locale.
        self.text: bytes = text.encode("utf-8", "surrogateescape") if isinstance(text, str) else text

    def variables(self) -> dict[bytes, bytes]:
        node = self.node
        env = node.variables.copy()
        for name, value in self.options.variables:
            if value is None:
                env.pop(os.fsencode(name), None)
            else:
                env[os.fsencode(name)] = os.fsencode(value)
        env[_MARK] = node.variables[_MARK] + b" " + self.token.encode()
        if self.options.threads:
            env[b"OMP_NUM_THREADS"] = b"%d" % self.options.threads
        if self.line:
            env |= _encoded(node.settings.cpu_variables(self.options.cpus).items())
            env[b"MPIRUN_KIT_LINE"] = b"%d" % self.line
            env[b"MPIRUN_KIT_SLOT"] = b"%d" % node.settings.slots[self.cpus[0]]
        if self.gpus:
            env[node.settings.gpu_variable.encode()] = self.devices.encode()
        if self.pinned:
            env.update(node.pinned_variables)
        if self.observation is not None and self.observation.log is not None:
            env[_FILES] = self.observation.log.setting
            preload(env)
        return env

    @property
    def mask(self) -> list[int] | None:
        """Its own CPUs if it is pinned, else those that tasks share. None where nothing can be pinned."""
        return self.node.slots.mask(self.cpus) if self.pinned else self.node.slots.shared

    def spawn(self, path: str | bytes, argv: Sequence[Any], env: dict[bytes, bytes], streams: Sequence[int]) -> int:
        """Start a process on its CPUs. A child inherits those of the thread that starts it."""
        mask, allowed = self.mask, self.node.slots.allowed
        if mask is None or mask is allowed:
            return child_processes.spawn(path, argv, env, streams)
        os.sched_setaffinity(0, mask)
        try:
            return child_processes.spawn(path, argv, env, streams)
        finally:
            os.sched_setaffinity(0, allowed)

    def _is_from_its_worker(self, pid: int) -> bool:
        """Whether a process is a program that its worker has started, or a fork of that worker.

        /proc shows the variables that a program began with, so a fork shows only the agent's token. It is known by the
        worker's buffer, which it keeps though it leaves its parent and its group, and closes its descriptors.
        """
        mark = proc_table.variable(pid, tree.MARK)
        may_be_a_fork = self.node.settings.token in mark and pid not in self.node.children.pids
        return self.token in mark or (may_be_a_fork and self.buffer is not None and self.buffer.is_mapped_by(pid))

    def _forks(self) -> list[int]:
        return list(filter(self._is_from_its_worker, proc_table.pids())) if self.buffer else []

    def _processes(self) -> list[proc_table.Process]:
        return tree.members(self.token, [self.pid, *self._forks()])

    def move(self, mask: list[int]) -> None:
        """Put it on CPUs that it shares, with every thread of all that it has started."""
        self.pinned = False
        for process in self._processes():
            with contextlib.suppress(OSError):
                for thread in proc_table.threads(process.pid):
                    os.sched_setaffinity(thread, mask)

    def arm(self) -> None:
        """Start the clock and the watch, now that the task's own code is about to run."""
        options = self.options
        if options.timeout is not None:
            self._clock = WorkingClock(options.cwd or os.sep, options.timeout)
            self._timer = self.node.loop.later(options.timeout, self._time_is_up)
        if options.watch is not None:
            self._watch(options.watch)

    def hold(self, since: float, until: float) -> None:
        """Leave out of its timeout a time in which one of its streams waited for the farm's output to be read."""
        self._held += until - max(since, self._held_until)
        self._held_until = until

    def _time_is_up(self) -> None:
        assert self._clock is not None and self.options.timeout is not None
        left = self.options.timeout + self._held - self._clock.elapsed()
        if left > 0.01:
            self._timer = self.node.loop.later(max(left, 0.1), self._time_is_up)
        else:
            self.stop(Fault("timeout", f"was stopped at its timeout of {span(self.options.timeout or 0)}"))

    def _watch(self, settings: dict[str, Any]) -> None:
        from mpirun_kit.watch.meters import Meter
        from mpirun_kit.watch.watcher import Watch, Watcher

        def hear(verdict: Verdict, reason: str, kills: bool) -> None:
            if self.watcher is None:
                return
            self.node.outbox.tell(("verdict", self.attempt, verdict, reason))
            if kills:
                detail = f"Its processes were:\n{tree.describe(self._processes())}"
                self.stop(Fault("hung", f"was {verdict} and was stopped: {reason}", detail=detail))

        def post(verdict: Verdict, reason: str, kills: bool) -> None:
            self.node.loop.post(lambda: hear(verdict, reason, kills))

        samplers = pickle.loads(self.node.settings.samplers)
        if self.buffer is None:
            meter = Meter(self.token, lambda: [self.pid], samplers)
        else:
            is_ours = functools.lru_cache(_MOST_PROCESSES)(self._is_from_its_worker)
            meter = Meter(self.node.settings.token, lambda: [self.pid], samplers, is_ours)
        self.watcher = Watcher(Watch(**watch_arguments(settings)), [meter], post, self.options.cwd or ".")
        self.watcher.start()

    def disarm(self) -> None:
        if self._clock is not None:
            self._clock.close()
            self._clock = None
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self.watcher is not None:
            self.watcher.finish()
            self.watcher = None

    def stop(
        self,
        why: Fault,
        first: int = signal.SIGTERM,
        patience: float = tree.GRACE,
        has_it: Callable[[], bool] | None = None,
    ) -> None:
        """Signal the process group, and kill it ``patience`` seconds later. After SIGKILL, nothing of it runs again.

        ``has_it`` is given for a signal from outside, and says a moment later whether that has reached the task itself.
        """
        if self.locate is not None:
            self.locate(True)
        if self.pid and (self.cut is None or first == signal.SIGKILL):
            if self.cut is None and self.buffer is not None:
                self.buffer.close()
            if self.cut is None and self.observation is not None:
                self.observation.note_open_files()
            self.cut, self._at_once = self.cut or why, first == signal.SIGKILL
            self.disarm()
            if has_it is None or self._at_once:
                self._signal(first, patience)
            else:
                self._timer = self.node.loop.later(SENDING, lambda: self._signal(0 if has_it() else first, patience))
            child_processes.signal_group(self.pid, signal.SIGCONT)

    def _signal(self, number: int, patience: float) -> None:
        may_be_saving = number == signal.SIGKILL and self.node.has_no_clock and self.kind == SHELL and not self._at_once
        if may_be_saving and child_processes.handlers_of(signal.SIGTERM, {self.pid}):
            number = 0
        child_processes.signal_group(self.pid, number)
        following = signal.SIGTERM if number == signal.SIGINT else signal.SIGKILL
        last = number == signal.SIGKILL
        self._timer = None if last else self.node.loop.later(patience, lambda: self._signal(following, patience))

    def after_stop(self, then: Callable[[], object], has_failed: bool = True) -> None:
        """Call ``then`` once the task has gone. Its leader has ended.

        Unless it succeeded, the rest must go too, or would work beside the next attempt.
        """
        if self.cut is None and not (has_failed and child_processes.has_members(self.pid)):
            then()
        elif self.cut is not None and self._timer is not None and child_processes.group_lives(self.pid):
            self.node.loop.later(0.05, lambda: self.after_stop(then))
        else:
            self.disarm()
            self.node.children.sweep(self.token, then, self.pid, 0 if self._at_once else 1, self._forks)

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


def watch_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    """A task's watch as ``Watch`` takes it. A pickled probe becomes a command."""
    arguments = dict(settings)
    if pickled := arguments.pop("pickled_probe", None):
        arguments["probe"] = shlex.join(tree.python_call("farm.worker.watch_probe", pickled))
    return arguments


def last_lines(output: bytes) -> str:
    return "\n".join(output.decode(errors="replace").splitlines()[-10:])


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

    __slots__ = ("_before_reading", "_node", "_partial", "_stream", "owner", "sink", "source")

    def __init__(self, stream: int, owner: RunningTask, before_reading: Callable[[], object] | None) -> None:
        self._node: LocalNode = owner.node
        self._before_reading = before_reading
        self._stream, self.owner, self._partial = stream, owner, b""
        self.source, self.sink = os.pipe()
        os.set_blocking(self.source, False)

    @classmethod
    def both(
        cls, job: RunningTask, started: contextlib.ExitStack, before_reading: Callable[[], object] | None = None
    ) -> tuple[list[OutputPipe], list[int]]:
        """A child's two pipes and its three streams. There are none for a command that inherits the agent's."""
        if job.kind == SHELL and job.node.settings.inherit_streams:
            return [], []
        outputs = []
        for stream in (1, 2):
            outputs.append(output := cls(stream, job, before_reading))
            started.callback(output._listen)
        return outputs, [job.node.null, *(each.sink for each in outputs)]

    def _listen(self) -> None:
        """Start to read. The child has its end, or could not be started."""
        os.close(self.sink)
        self._node.loop.watch(self.source, self._ready)

    def _ready(self) -> None:
        if self._before_reading is not None:
            self._before_reading()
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
        self._end_line()

    def _end_line(self) -> None:
        if self._partial:
            partial, self._partial = self._partial, b""
            self._relay(partial + b"\n")

    def _close(self) -> None:
        self._end_line()
        self._node.loop.forget(self.source)
        os.close(self.source)
        self.source = -1


def measure_forever(running: dict[int, RunningTask]) -> None:
    """Raise the ``peak`` of each running task. It needs a thread of its own."""
    pause = _SHORTEST_PAUSE
    while True:
        time.sleep(pause)
        now = time.time()
        jobs = [job for job in list(running.values()) if job.pid]
        began = time.thread_time()
        if old := [job for job in jobs if now - job.start > _SHORTEST_PAUSE / 2]:
            _sample(old)
        youngest = min((now - job.start for job in jobs), default=0)
        usual = min(max(youngest / 20, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        pause = max(usual, (time.thread_time() - began) / _COST_SHARE)


def _sample(jobs: list[RunningTask]) -> None:
    ancestry = proc_table.Ancestry(proc_table.processes())
    for job in jobs:
        family = ancestry.family([job.pid])
        if len(family) > 1 and sum(proc_table.memory(pid, "status", b"VmRSS") for pid in family) > job.peak:
            job.peak = max(job.peak, proc_table.memory_of_all(family))
