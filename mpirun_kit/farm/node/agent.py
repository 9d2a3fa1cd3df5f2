"""A node's agent: it queues the coordinator's tasks, gives them CPUs and GPUs, and reports how they end."""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from mpirun_kit.farm import wire
from mpirun_kit.farm.loop import Loop, Timer
from mpirun_kit.farm.node import commands, environment
from mpirun_kit.farm.node.job import Job, Output, signal_group
from mpirun_kit.farm.node.slots import Slots
from mpirun_kit.farm.protocol import HOLD, SHELL, Fault, Settings
from mpirun_kit.process import devices, tree
from mpirun_kit.process.guardian import Guardian

if TYPE_CHECKING:
    from mpirun_kit.farm.node.workers import Pool

GATHER = 0.015  # seconds that reports may wait for company
_LONGEST_DOUBT, _SHORTEST_DOUBT = 0.3, 0.01
_KILLED = Fault("killed", "was interrupted")
_MARK = tree.MARK.encode()


class Agent:
    """``send`` takes a list of messages to the coordinator; ``backlog`` is how many bytes have yet to leave.

    With ``as_caller`` it runs inside the coordinator, and its commands get that process's environment untouched.
    """

    def __init__(
        self,
        loop: Loop,
        send: Callable[[list[wire.Message]], object],
        backlog: Callable[[], int],
        as_caller: bool = False,
    ) -> None:
        self.loop, self._send, self._backlog, self._as_caller = loop, send, backlog, as_caller
        self.settings = Settings()
        self.python: tuple[object, ...] = ()  # for workers: sys.path, shared, setup and teardown, the nodes' sizes
        self.cwd = os.getcwd()
        self.null = os.open(os.devnull, os.O_RDONLY)
        self.outputs: set[Output] = set()
        self.told = 0
        self._token = tree.new_token()
        self._guardian: Guardian | None = None
        self._pool: Pool | None = None
        self._queue: deque[Job] = deque()
        self._running: dict[int, Job] = {}
        self._unannounced: list[Job] = []
        self._children: set[int] = set()
        self._doubted: dict[int, wire.Message] = {}
        self._slots = Slots(0, 0, 1 << 30)
        self._pin_all = self.binds_threads = False
        self._env: dict[bytes, bytes] = {}
        self._outbox: list[wire.Message] = []
        self._bytes = self._ends = 0
        self._urgent = self._closing = self._said_bye = False
        self._gather: Timer | None = None

    def receive(self, messages: list[wire.Message]) -> None:
        for kind, *rest in messages:
            if kind == "run":
                job = Job(*rest)
                (self._queue.append if job.options.cpus else self._queue.appendleft)(job)
            else:
                getattr(self, f"_on_{kind}")(*rest)
        self._advance()

    def _on_setup(self, settings: Settings) -> None:
        self.settings = settings
        self._slots = Slots(settings.slots, settings.gpus, settings.capacity)
        env = environment.for_tasks(os.environ, settings)
        env.update(settings.env)
        self._pin_all = environment.binds_threads(env)  # the user's own wish, which only pinning can honour
        self.binds_threads = self._pin_all or bool(settings.pinned_env)
        if settings.in_job and "TMPDIR" in env:  # the scheduler may have made it on the first node only
            with contextlib.suppress(OSError):
                os.makedirs(env["TMPDIR"], 0o700, exist_ok=True)
        env[tree.MARK] = tree.marked(env, self._token)
        self._env = {os.fsencode(key): os.fsencode(value) for key, value in env.items()}
        self._guardian = Guardian(self._token)
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if not self._as_caller and 0 <= soft < (wanted := 256 + 24 * settings.slots):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
        if settings.stack is not None:
            try:
                resource.setrlimit(
                    resource.RLIMIT_STACK, (settings.stack, resource.getrlimit(resource.RLIMIT_STACK)[1])
                )
            except (ValueError, OSError):
                self.tell(("fatal", Fault("refused", "the site's stack limit is above the hard limit")), urgent=True)

    def _on_python(self, *python: object) -> None:
        self.python = python

    def _on_ping(self, attempt: int) -> None:
        self.tell(("pong", attempt), urgent=True)

    def _on_recall(self, count: int) -> None:
        small = [job for job in self._queue if job.kind != HOLD and job.options[:2] == (1, 0)]
        self._give_back(small[-count:], answers_recall=True)

    def _on_withdraw(self, attempt: int) -> None:
        self._give_back([job for job in self._queue if job.attempt == attempt])

    def _give_back(self, jobs: list[Job], answers_recall: bool = False) -> None:
        leaving = set(jobs)
        self._queue = deque(job for job in self._queue if job not in leaving)
        self._announce()
        self.tell(("back", [job.attempt for job in jobs], answers_recall), urgent=True)

    def _on_kill(self, attempt: int) -> None:
        if (job := self._running.get(attempt)) is None:
            self._on_withdraw(attempt)
        elif job.kind == HOLD:
            self.release(job, None)
        else:
            job.stop(self, _KILLED)

    def _on_pause(self, attempt: int, paused: bool) -> None:
        if (job := self._running.get(attempt)) and job.watcher:
            job.watcher.watch.paused = paused

    def _on_mail(self, number: int, message: wire.Message) -> None:
        if self._pool and (worker := self._pool.workers.get(number)):
            worker.mail.send(0, wire.encode([message]))

    def _on_finish(self) -> None:
        self._closing = True

    def _on_abort(self, first: int = signal.SIGTERM) -> None:
        """Start nothing more, and stop what runs. Idle workers still get their teardown, for as long as the grace."""
        self._closing = True
        self._queue.clear()
        while self._doubted:
            self._report_end((*self._doubted.popitem()[1][:5], _KILLED, None, None))
        for job in list(self._running.values()):
            if job.pid:
                job.stop(self, _KILLED, signal.Signals(first))
            else:
                self.release(job, None)
        delay = tree.GRACE * (2 if first == signal.SIGINT else 1)
        self.loop.later(delay, self._kill_all)

    def _kill_all(self) -> None:
        for pid in self._children:
            signal_group(pid, signal.SIGKILL)

    def _advance(self) -> None:
        queue, slots = self._queue, self._slots
        while queue and len(slots.free_cpus) >= (options := queue[0].options).cpus:
            if len(slots.free_gpus) < options.gpus:
                break
            job = queue.popleft()
            job.pinned = (options.pin or self._pin_all) and slots.pinnable and options.cpus > 0
            job.cpus = slots.take_cpus(options.cpus, job.pinned, options.threads if job.kind == HOLD else options.cpus)
            job.gpus = slots.take_gpus(options.gpus) if options.gpus else []
            job.start = time.time()
            self._running[job.attempt] = job
            if job.kind == HOLD:
                self.tell(
                    ("held", job.attempt, self.settings.slots if slots.pinnable else 0, job.cpus, job.gpus), urgent=True
                )
                continue
            self._unannounced.append(job)
            self._report_soon()
            if job.gpus and (fault := self._name_gpus(job)):
                self.loop.later(0, functools.partial(self.finish, job, fault))
            elif job.kind == SHELL:
                commands.start(self, job)
            else:
                self._workers().start(job)

    def _name_gpus(self, job: Job) -> Fault | None:
        try:
            job.devices = devices.select(job.gpus, self.settings.gpu_variable, os.environ)
        except LookupError as error:
            return Fault("refused", f"could not be started: {error}")
        return None

    def _workers(self) -> Pool:
        if self._pool is None:
            from mpirun_kit.farm.node.workers import Pool

            self._pool = Pool(self)
        return self._pool

    def environment(self, job: Job) -> tuple[dict[bytes, bytes], str]:
        """A child's variables, and the token that its descendants can be found by."""
        env, token = self._env.copy(), f"{self._token}.{job.attempt}."
        env[_MARK] += b" " + token.encode()
        if job.options.threads:
            env[b"OMP_NUM_THREADS"] = b"%d" % job.options.threads
        if job.gpus:
            env[self.settings.gpu_variable.encode()] = job.devices.encode()
        if job.pinned:
            env.update((os.fsencode(name), os.fsencode(value)) for name, value in self.settings.pinned_env)
        return env, token

    def mask(self, job: Job) -> list[int] | None:
        """The job's own CPUs if it is pinned, else all. None where nothing can be pinned."""
        if not self._slots.pinnable:
            return None
        return self._slots.mask(job.cpus) if job.pinned else self._slots.allowed

    @contextlib.contextmanager
    def pinned(self, job: Job) -> Iterator[None]:
        """A child inherits the CPUs of the thread that starts it."""
        if job.pinned:
            os.sched_setaffinity(0, self._slots.mask(job.cpus))
        try:
            yield
        finally:
            if job.pinned:
                os.sched_setaffinity(0, self._slots.allowed)

    def adopt(self, pid: int, ended: Callable[[int], object]) -> None:
        def reaped(status: int) -> None:
            self._children.discard(pid)
            self._track()
            ended(status)

        self._children.add(pid)
        self._track()
        self.loop.on_exit(pid, reaped)

    def _track(self) -> None:
        if self._guardian is not None:
            self._guardian.track(self._children)

    def sweep(self, token: str, then: Callable[[], object]) -> None:
        """Stop what a stopped job started outside its process group, such as the ranks of its own mpiexec."""

        def work() -> None:
            try:
                tree.stop(token, grace=1.0)
            finally:
                self.loop.post(then)

        threading.Thread(target=work, daemon=True).start()

    def finish(self, job: Job, fault: Fault | None, value: bytes | None = None, family: bytes | None = None) -> None:
        """A scheduler ends a job by signalling its processes one by one, and a script whose child went first may still
        exit 0. So there a command's success counts only if the agent lives a little longer. Its slot is free at once.
        """
        end = time.time()
        report = "ended", job.attempt, job.cpus, job.start, end, fault, value, family
        doubt = min((end - job.start) / 5, _LONGEST_DOUBT)
        if fault is None and self.settings.in_job and job.kind == SHELL and doubt > _SHORTEST_DOUBT:
            self._doubted[job.attempt] = report
            self.loop.later(doubt, lambda: self._report_end(self._doubted.pop(job.attempt, None)))
            self.release(job, None)
        else:
            self.release(job, report)

    def release(self, job: Job, report: wire.Message | None) -> None:
        if self._running.pop(job.attempt, None) is None:
            return
        job.disarm()
        self._slots.give_back(job.cpus, job.gpus)
        self._report_end(report)
        self._advance()

    def _report_end(self, report: wire.Message | None) -> None:
        if report is not None:
            self._ends += 1
            self.tell(report, urgent=self._ends >= len(self._queue))  # so that the queue is refilled in time

    def tell(self, message: wire.Message, size: int = 0, urgent: bool = False) -> None:
        self._outbox.append(message)
        self.told += 1
        self._bytes += size
        self._urgent |= urgent or self._bytes > 1 << 18
        self._report_soon()

    def _report_soon(self) -> None:
        if self._gather is None:
            self._gather = self.loop.later(GATHER, self._report)

    def _announce(self) -> None:
        """Report the starts of jobs that still run. A short job is reported only when it ends."""
        for job in self._running.values() if self._pool else self._unannounced:
            if not job.announced and job.kind != HOLD and job.attempt in self._running:
                job.announced = True
                self._outbox.append(("started", job.attempt, job.cpus, job.start))
        self._unannounced.clear()

    def _report(self) -> None:
        self._announce()
        self._gather, self._urgent = None, True

    def congested(self) -> bool:
        return self._backlog() > wire.BACKLOG

    def flush(self) -> None:
        """Call after each step of the loop."""
        if self._closing and self._pool:
            self._pool.retire_idle()
        if self.finished and not self._said_bye:
            self._said_bye = True
            self.tell(("bye",), urgent=True)
        if self._urgent:
            outbox, self._outbox = self._outbox, []
            self._urgent, self._bytes, self._ends = False, 0, 0
            if outbox:
                self._send(outbox)

    @property
    def busy(self) -> bool:
        return bool(self._running or self._children or self._doubted)

    @property
    def finished(self) -> bool:
        return self._closing and not self.busy

    def close(self) -> None:
        """Anything that still runs is stopped. Daemons that finished tasks left are not."""
        if self._children:
            tree.stop(self._token, self._children, grace=1.0)
        for job in self._running.values():
            job.disarm()
        for output in list(self.outputs):
            output.close()
        if self._guardian is not None:
            self._guardian.dismiss()
        os.close(self.null)
