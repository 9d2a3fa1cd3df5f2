"""A node's agent: it queues the coordinator's tasks, gives them CPUs and GPUs, and reports how they end."""

from __future__ import annotations

import errno
import functools
import os
import resource
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from mpirun_kit.farm.agent import running_task, shell_tasks
from mpirun_kit.farm.agent.heartbeat import Lease
from mpirun_kit.farm.agent.running_task import INTERRUPTED, LocalNode, RunningTask
from mpirun_kit.farm.wire import frames
from mpirun_kit.farm.wire.blobs import Blob, Packed
from mpirun_kit.farm.wire.frames import Outbox
from mpirun_kit.farm.wire.loop import Loop
from mpirun_kit.farm.wire.messages import (
    ACTOR,
    CHUNK,
    HOLD,
    NO_USAGE,
    SHELL,
    Ended,
    Fault,
    FromAgent,
    Items,
    Observed,
    Settings,
    ToAgent,
    Usage,
    Withheld,
    WorkerSettings,
    kill_delay,
    unknown,
)
from mpirun_kit.process import descriptors, devices, proc_table, shared_disk, tree
from mpirun_kit.units import counted

if TYPE_CHECKING:
    from mpirun_kit.farm.agent.observation import Observer
    from mpirun_kit.farm.agent.worker_pool import Worker, WorkerPool

_LONGEST_SETTLE, _SHORTEST_SETTLE = 0.3, 0.01
_LEASE_POLL = 0.1
_SPARE_DESCRIPTORS = 48  # for the agent itself, and for a start that is under way
_CROWDED = (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM)


def _as_interrupted(report: Ended) -> Ended:
    return (*report[:5], INTERRUPTED, None, None, *report[8:])


class Agent:
    """Runs the coordinator's tasks on one node.

    ``send`` takes a list of messages to the coordinator; ``backlog`` is how many bytes have yet to leave.
    """

    def __init__(
        self,
        loop: Loop,
        settings: Settings,
        lease: Lease,
        send: Callable[[list[FromAgent]], object],
        backlog: Callable[[], int],
    ) -> None:
        self._loop, self._settings = loop, settings
        self._outbox = Outbox(loop, send, backlog, self._announce)
        self._node = LocalNode(loop, self._outbox, settings)
        self._commands = shell_tasks.Commands(self._node, self._finish)
        self._python: WorkerSettings | None = None
        self._pool: WorkerPool | None = None
        self._workers: dict[int, Worker] = {}  # the pool's, once there is one
        self._blobs: dict[bytes, Blob] = {}
        self._running = self._node.running
        self._settling: dict[int, Ended] = {}
        self._descriptors = descriptors.allow_open_files(24 * len(settings.slots)) - _SPARE_DESCRIPTORS
        self._most_jobs = max(1, self._descriptors // shell_tasks.DESCRIPTORS)
        self._closing = self._said_bye = self._said_crowded = False
        self._lease = lease
        self._is_aborting = False
        threading.Thread(target=running_task.measure_forever, args=[self._running], daemon=True).start()
        if settings.dead_runs_token:  # its tasks have been told to stop, and may still be saving their state
            tree.stop(settings.dead_runs_token)
            self._node.remove_logs(settings.dead_runs_token)
        if settings.earlier_token:
            tree.kill(settings.earlier_token)
        self._outbox.tell(("ready",), urgent=True)
        try:
            if settings.stack is not None:
                _, hard = resource.getrlimit(resource.RLIMIT_STACK)
                resource.setrlimit(resource.RLIMIT_STACK, (settings.stack, hard))
        except (ValueError, OSError):
            self._outbox.tell(
                ("fatal", Fault("refused", "the site's stack limit is above the hard limit")), urgent=True
            )
        names = devices.visible(settings.gpu_variable, os.environ) if settings.gpus else None
        if names is not None and len(names) <= max(settings.gpus):
            self._outbox.tell(("gpus", sum(index < len(names) for index in settings.gpus)), urgent=True)

    @functools.cached_property
    def _observer(self) -> Observer:
        from mpirun_kit.farm.agent.observation import Observer

        return Observer(self._node)

    def receive(self, messages: Iterable[ToAgent]) -> None:
        for message in messages:
            if message[0] == "run":
                job = RunningTask(self._node, *message[1:])
                (self._node.queue.append if job.options.cpus else self._node.queue.appendleft)(job)
            elif message[0] == "stop_at":
                self._node.stop_at = message[1]
                for each in self._workers.values():
                    each.tell_stop_time()
            elif message[0] == "mail":
                if worker := self._workers.get(message[1]):
                    worker.mail.send(0, frames.encode([message[2]]))
            elif message[0] == "keep":
                self._blobs.update((blob.key, blob) for blob in message[1])
                for key in message[2]:
                    del self._blobs[key]
            elif message[0] == "recall":
                self._recall(message[1])
            elif message[0] == "withdraw":
                self._withdraw(message[1])
            elif message[0] == "kill":
                self._kill(message[1])
            elif message[0] == "pause":
                if (running := self._running.get(message[1])) and running.watcher:
                    running.watcher.watch.paused = message[2]
            elif message[0] == "ping":
                self._pong(message[1])
            elif message[0] == "hold":
                self._outbox.holding = message[1]
            elif message[0] == "withhold":
                self._withhold(message[1])
            elif message[0] == "python":
                self._python = message[1]
            elif message[0] == "modules":
                self._node.modules.append(message[1])
            elif message[0] == "writers":
                threading.Thread(target=self._find_writers, args=message[1:], daemon=True).start()
            elif message[0] == "finish":
                self._closing = True
            elif message[0] == "abort":
                self.abort(*message[1:])
            elif message[0] == "signal":
                self.pass_on(message[1], "the coordinator")
            elif message[0] != "setup":  # which made this agent
                unknown(message)

    def _pong(self, attempt: int) -> None:
        def tell(observed: Observed | None) -> None:
            self._outbox.tell(("pong", attempt, observed), urgent=True)

        job = self._running.get(attempt)
        self._observer.end(job, None, tell) if job and job.observation else tell(None)

    def _find_writers(self, query: int, paths: list[str]) -> None:
        found = proc_table.being_written()(paths)
        self._loop.post(lambda: self._outbox.tell(("writers", query, found), urgent=True))

    def _take_back_calls(self) -> None:
        if self._pool is not None:
            self._pool.take_back_calls()

    def _recall(self, count: int) -> None:
        small = [job for job in self._node.queue if job.kind != HOLD and job.options.cpus == 1 and not job.options.gpus]
        self._give_back(small[-count:], answers_recall=True)

    def _withdraw(self, attempt: int) -> None:
        self._take_back_calls()
        if (job := self._running.get(attempt)) is None:
            self._give_back([job for job in self._node.queue if job.attempt == attempt])
        elif job.kind == CHUNK:
            for worker in self._workers.values():
                if worker.job is job:
                    worker.give_back()
        else:
            self._announce()

    def _give_back(self, jobs: list[RunningTask], answers_recall: bool = False) -> None:
        leaving = set(jobs)
        self._node.queue = deque(job for job in self._node.queue if job not in leaving)
        self._announce()
        self._outbox.tell(("back", [job.attempt for job in jobs], answers_recall), urgent=True)

    def _kill(self, attempt: int) -> None:
        self._take_back_calls()
        if (job := self._running.get(attempt)) is None:
            self._withdraw(attempt)
        elif job.kind == HOLD:
            self._node.release(job)
        else:
            job.stop(INTERRUPTED)

    def _withhold(self, withheld: Withheld | None) -> None:
        """Leave some slots to other work.

        What was handed out for the slots as they were is started or given back, and then moved out of the way.
        """
        slots = self._node.slots
        self._take_back_calls()
        if not self._is_aborting and any(job.kind == HOLD for job in self._node.queue):
            self._advance()
            self._take_back_calls()
        slots.withhold(withheld)
        if withheld is None:
            return
        self._give_back([job for job in self._node.queue if job.kind != HOLD])
        for job in self._running.values():
            if job.pid and slots.shared and (not job.pinned or withheld.cpus.intersection(job.cpus)):
                job.move(slots.shared)
        for worker in self._workers.values():
            worker.mask = None

    def abort(self, first: int = signal.SIGTERM, is_graceful: bool = False, is_from_outside: bool = False) -> None:
        """Start nothing more, and stop what runs. Idle workers still get their teardown, until the others are killed.

        ``is_graceful`` gives the tasks the time that the user has asked for.
        """
        self._node.has_no_clock = is_from_outside and self._settings.grace is None
        self._closing = self._is_aborting = True
        self._outbox.holding = False
        self._take_back_calls()
        if not self._lease.holds():  # its tasks may be running elsewhere by now, so they get no last word
            first = signal.SIGKILL
        patience = kill_delay(self._settings.grace if is_graceful else None)
        while self._settling:
            self._outbox.tell_end(_as_interrupted(self._settling.popitem()[1]), 0)
        have_it = functools.cache(lambda: self._node.children.have_had(first))
        for job in list(self._running.values()):
            if job.pid:
                job.stop(INTERRUPTED, first, patience, have_it if is_from_outside else None)
            elif not job.is_being_examined:
                self._node.release(job)
        delay = 0 if first == signal.SIGKILL else patience * (2 if first == signal.SIGINT else 1)
        self._loop.later(delay, lambda: self._node.children.kill_all_but({job.pid for job in self._running.values()}))

    def pass_on(self, number: int, source: str) -> None:
        """Give a signal to the running tasks. One that is sent to the whole job comes by both ways."""
        self._node.children.pass_on(number, source)

    def _advance(self) -> None:
        queue, node, slots = self._node.queue, self._node, self._node.slots
        while queue and len(slots.free_cpus) >= (options := queue[0].options).cpus:
            if len(slots.free_gpus) < options.gpus or not self._lease.holds():
                break
            if len(self._running) >= self._most_jobs and options.cpus:
                self._say_crowded()
                break
            job = queue.popleft()
            job.pinned = (options.pin or node.pin_all) and slots.pinnable and options.cpus > 0
            job.cpus = slots.take_cpus(options.cpus, job.pinned, options.threads if job.kind == HOLD else options.cpus)
            if options.gpus:
                job.gpus = slots.take_gpus(options.gpus)
            job.start = time.time()
            self._running[job.attempt] = job
            for path in options.inputs:  # a task on this node may have looked for it too early
                shared_disk.exists(path)
            if job.kind == HOLD:
                self._hold(job)
            elif not self._start(job):
                break

    def _hold(self, job: RunningTask) -> None:
        if job.is_observed:
            self._observer.begin(job)
        settings, slots = self._settings, list(job.cpus)
        divisions = settings.divisions if self._node.slots.pinnable else 0
        cpus = [settings.slots[slot] for slot in slots]
        gpus = [settings.gpus[slot] for slot in job.gpus]
        self._outbox.tell(("held", job.attempt, slots, divisions, cpus, gpus), urgent=True)

    def _start(self, job: RunningTask) -> bool:
        """Start a task that has its slots. Return False if it must wait for others to end."""
        self._outbox.gather()
        try:
            if job.gpus:
                indexes = [self._settings.gpus[slot] for slot in job.gpus]
                job.devices = devices.select(indexes, self._settings.gpu_variable, os.environ)
            if job.kind == SHELL:
                if job.is_observed:
                    self._observer.begin(job)
                self._commands.start(job)
            else:
                self._worker_pool().start(job, self._observer if job.is_observed and job.kind != ACTOR else None)
        except LookupError as error:
            self._fail(job, Fault("refused", f"could not be started: {error}"))
        except OSError as error:
            if error.errno in _CROWDED and (others := sum(bool(each.pid) for each in self._running.values())):
                self._most_jobs = others
                self._node.release(job)
                self._node.queue.appendleft(job)
                return False
            if job.kind == SHELL:
                self._fail(job, Fault("exit", f"could not be started: {error}", 126))
            else:
                self._outbox.tell(("fatal", Fault("crash", f"a worker could not be started: {error}")), urgent=True)
        return True

    def _fail(self, job: RunningTask, fault: Fault) -> None:
        if job.kind == CHUNK:
            report: Items = "items", job.attempt, job.cpus[0], job.start, job.start, [fault], None, NO_USAGE, {}
            self._node.release(job, report)
        else:
            self._finish(job, fault, NO_USAGE)

    def _say_crowded(self) -> None:
        if not self._said_crowded:
            self._said_crowded = True
            tasks = counted(self._most_jobs, "task")
            why = "its limit of open files or processes is reached"
            text = f"runs only {tasks} at a time on {os.uname().nodename}, since {why}. See ulimit -a"
            self._outbox.tell(("warning", 0, text))

    def _worker_pool(self) -> WorkerPool:
        if self._pool is None:
            from mpirun_kit.farm.agent import worker_pool

            assert self._python is not None
            self._pool = worker_pool.WorkerPool(self._node, self._python, self._finish)
            self._workers = self._pool.workers
            affordable = self._descriptors // (2 * worker_pool.DESCRIPTORS)  # as many again may be idle
            self._most_jobs = min(self._most_jobs, max(1, affordable))
        return self._pool

    def _finish(
        self,
        job: RunningTask,
        fault: Fault | None,
        usage: Usage,
        value: Packed | None = None,
        children: Packed | None = None,
    ) -> None:
        """Examine the files of a task that has ended, and then report it."""
        end, usage = time.time(), (max(usage[0], job.peak), usage[1])

        def report(observed: Observed | None) -> None:
            self._settle(
                job, ("ended", job.attempt, list(job.cpus), job.start, end, fault, value, children, usage, observed)
            )

        self._observer.end(job, fault, report) if job.observation else report(None)

    def _settle(self, job: RunningTask, report: Ended) -> None:
        """Free a task's slots, and send its report once that is sure.

        A scheduler ends a job by signalling its processes one by one, and a script whose child went first may still
        exit 0. So there a command's success counts only if the agent lives a little longer.
        """
        end, fault = report[4:6]
        delay = min((end - job.start) / 5, _LONGEST_SETTLE)
        is_in_doubt = delay > _SHORTEST_SETTLE and fault is None and self._settings.in_job and job.kind == SHELL
        if is_in_doubt and self._is_aborting:
            self._node.release(job, _as_interrupted(report))
        elif is_in_doubt:
            self._settling[job.attempt] = report
            self._loop.later(delay, lambda: self._settled(job.attempt))
            self._node.release(job)
        else:
            self._node.release(job, report)

    def _settled(self, attempt: int) -> None:
        if report := self._settling.pop(attempt, None):
            self._outbox.tell_end(report, len(self._node.queue))

    def _announce(self) -> None:
        """Report the starts of jobs that still run. A short job is reported only when it ends."""
        for job in self._running.values():
            if not job.announced and job.kind != HOLD:
                job.announced = True
                if job.locate is not None:
                    job.locate(False)
                self._outbox.tell(("started", job.attempt, list(job.cpus), job.start))
        self._node.children.track()

    def act(self) -> None:
        """Start what can start, and send reports. Call it after each step of the loop, once all that came is read."""
        if self._is_aborting:
            self._node.queue.clear()
        elif self._node.queue and self._lease.holds():
            self._advance()
        elif self._node.queue:
            self._loop.later(_LEASE_POLL, lambda: None)
        if self._closing:
            if self._pool:
                self._pool.retire_idle()
            if not self._running:
                self._commands.retire_all()
            if self.finished and not self._said_bye:
                self._said_bye = True
                self._outbox.tell(("bye",), urgent=True)
        self._outbox.flush()

    @property
    def finished(self) -> bool:
        children = self._node.children
        return self._closing and not (self._running or self._settling or children.pids or children.shells)

    def close(self) -> None:
        self._node.close()
