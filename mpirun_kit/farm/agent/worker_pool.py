"""The agent's side of the Python processes that run functions and actors."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from mpirun_kit.farm.agent.running_task import LocalNode, OutputPipe, RunningTask
from mpirun_kit.farm.agent.worker_start import WorkerStarter
from mpirun_kit.farm.wire import frames, messages
from mpirun_kit.farm.wire.blobs import Buffer, Packed
from mpirun_kit.farm.wire.loop import Timer
from mpirun_kit.farm.wire.messages import ACTOR, CHUNK, NO_USAGE, Fault, Usage, unknown
from mpirun_kit.farm.worker import shared_buffer
from mpirun_kit.process import memory_files, proc_table
from mpirun_kit.process.variables import Changes

DESCRIPTORS = 6  # that the agent holds for each worker
SLICE = 0.02  # seconds that a batch of map items may run before the rest of it is given back


class WorkerKey(NamedTuple):
    """What libraries read once when they load, so that a worker can be reused only for the same."""

    threads: int
    gpus: tuple[int, ...]
    cpus: tuple[int, ...]  # if OpenMP binds its threads
    variables: Changes
    reloads: int
    is_observed: bool


def _key_of(job: RunningTask) -> WorkerKey:
    bound = job.pinned and (job.node.pin_all or job.node.pinned_variables)
    cpus, is_observed = tuple(job.cpus) if bound else (), job.observer is not None
    return WorkerKey(
        job.options.threads, tuple(job.gpus), cpus, job.options.variables, job.options.reloads, is_observed
    )


class WorkerPool:
    """An agent's workers.

    ``finish`` reports the end of a call or an actor. ``release`` frees a job's slots, and sends its last report.
    """

    def __init__(
        self,
        node: LocalNode,
        python: messages.WorkerSettings,
        modules: list[dict[str, messages.ModuleSource]],
        finish: Callable[[RunningTask, Fault | None, Usage, Packed | None, Packed | None], object],
        release: Callable[[RunningTask, messages.FromAgent], object],
    ) -> None:
        self.node, self.python, self.finish, self.release = node, python, finish, release
        self.modules = modules
        self.starter = WorkerStarter(node)
        self.workers: dict[int, Worker] = {}
        self.idle: list[Worker] = []

    def start(self, job: RunningTask) -> None:
        """Raises OSError if it needs a new worker and cannot start one."""
        key, idle = _key_of(job), self.idle
        for position in reversed(range(len(idle) if job.kind != ACTOR else 0)):
            if idle[position].key == key:
                idle.pop(position).take(job)
                return
        surplus = idle[: max(0, len(idle) - len(self.node.settings.slots))]
        for other in [each for each in idle if each in surplus or set(each.key.gpus) & set(job.gpus)]:
            idle.remove(other)
            other.retire()
        worker = Worker(self, job)
        self.workers[worker.number] = worker
        worker.take(job)

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.number]
        if worker in self.idle:
            self.idle.remove(worker)

    def retire_idle(self) -> None:
        while self.idle:
            self.idle.pop().retire()

    def tell_stop_time(self) -> None:
        for worker in self.workers.values():
            worker.tell_stop_time()

    def forget_masks(self) -> None:
        """Workers have been moved to other CPUs."""
        for worker in self.workers.values():
            worker.mask = None

    def take_back_items(self, job: RunningTask) -> None:
        for worker in self.workers.values():
            if worker.job is job:
                worker.give_back()


class Worker:
    """One process. Its ``number`` is that of its first attempt, so no later agent has a worker with the same."""

    def __init__(self, pool: WorkerPool, job: RunningTask) -> None:
        self._pool = pool
        self._node = pool.node
        self.number = job.attempt
        self.key = _key_of(job)
        self.job: RunningTask | None = None
        self._ready = self._retiring = self._begun = False
        self.mask = job.mask
        self._slice: Timer | None = None
        self._cpu = 0.0  # seconds that it has reported
        self._observer = job.observer if job.kind != ACTOR else None
        self._remembered = self._observer.for_worker(job, pool.modules) if self._observer else None
        jobs, mail = self._spawn(job)
        self._token = job.token
        self._printed = select.poll()
        for output in self._outputs:
            self._printed.register(output.source, select.POLLIN)
        self._jobs = frames.Channel(self._node.loop, jobs, self._from_worker, lambda: None)
        self.mail = frames.Channel(self._node.loop, mail, self._from_post, lambda: None)
        self._modules_sent = 0
        self._values: messages.ModuleValues = ()  # of its last task
        self._jobs.send(0, frames.encode([("start", pool.python, job.kind == ACTOR, self._new_modules())]))
        self._node.children.adopt(self.pid, self._ended)

    def _spawn(self, job: RunningTask) -> tuple[socket.socket, socket.socket]:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as on_failure:
            (jobs, far_jobs) = socket.socketpair()
            (mail, far_mail) = socket.socketpair()
            for ours, far in ((jobs, far_jobs), (mail, far_mail)):
                on_failure.enter_context(ours)
                theirs.enter_context(far)
            theirs.callback(os.close, memory := memory_files.new_file(shared_buffer.SIZE))
            self._buffer = shared_buffer.SharedBuffer(memory)
            self.tell_stop_time()
            self._outputs: list[OutputPipe] = []
            for stream in (1, 2):
                self._outputs.append(output := OutputPipe(stream, job))
                theirs.callback(output.listen)
            streams = [self._node.null, *(output.sink for output in self._outputs)]
            self.pid = self._pool.starter.start(job, [*streams, far_jobs.fileno(), far_mail.fileno(), memory])
            on_failure.pop_all()
        return jobs, mail

    def tell_stop_time(self) -> None:
        self._buffer.stop_at[0] = self._node.stop_at

    def _new_modules(self) -> dict[str, messages.ModuleSource]:
        """Sources that replace earlier ones are only for the tasks that were added after that reload."""
        known: dict[str, messages.ModuleSource] = {}
        reloads, self._modules_sent = 0, len(self._pool.modules)
        for sources in self._pool.modules:
            reloads += not known.keys().isdisjoint(sources)
            known |= sources if reloads <= self.key.reloads else sources | known
        return known

    def _new_values(self, job: RunningTask) -> tuple[tuple[Any, ...], ...] | None:
        before, self._values = self._values, job.options.module_settings
        if before is self._values or before == self._values:
            return None
        large = {each[2] for each in before if type(each[-1]) is not bytes}
        return tuple((*each[:3], None) if each[2] in large else each for each in self._values)

    def take(self, job: RunningTask) -> None:
        self.job, job.pid, job.token = job, self.pid, self._token
        self._begun = False
        if self._observer is not None:
            self._observer.begin(job, self._remembered)
        job.on_stop = self._buffer.close
        for output in self._outputs:
            output.owner = job
        if self._ready:
            self._begin(job)

    def _begin(self, job: RunningTask) -> None:
        if (mask := job.mask) is not self.mask and mask != self.mask and mask:
            self.mask = mask
            with contextlib.suppress(OSError):
                for thread in proc_table.threads(self.pid):
                    os.sched_setaffinity(thread, mask)
        if job.kind == CHUNK:
            self._buffer.open(len(job.payload[-1]))
            self._slice = self._node.loop.later(SLICE, self.give_back)
        if self._modules_sent < len(self._pool.modules):
            self._jobs.send(0, frames.encode([("modules", self._new_modules())]))
        self._jobs.send(0, frames.encode([(job.kind, job.options.cwd, self._new_values(job), *job.payload)]))
        job.payload, self._begun = None, True
        job.arm()

    def _from_post(self, _: int, payload: Buffer) -> None:
        attempt = self.job.attempt if self.job else 0
        self._node.outbox.tell(("mail", self.number, frames.decode(payload), attempt), len(payload), urgent=True)

    def _from_worker(self, _: int, payload: Buffer) -> None:
        outbox, job = self._node.outbox, self.job
        message: messages.FromWorker
        for message in frames.decode(payload):
            if message[0] == "done":
                if job is not None and job.cut is None:
                    self._done(job, *message[1:])
            elif message[0] == "item":
                self._buffer.sent[message[1]] = message[2]
            elif message[0] == "ready":
                self._ready = True
                if job is not None and job.cut is None:
                    self._begin(job)
            elif message[0] == "fatal" or message[0] == "teardown":
                self._drain()
                self._retiring = True
                outbox.tell(message, urgent=True)
            elif message[0] == "log":
                outbox.tell(("log", job.attempt if job else 0, message[1]))
            elif message[0] == "record":
                outbox.tell(message, len(payload))
            else:
                unknown(message)

    def _drain(self, mail: bool = False) -> None:
        while mail and self.mail.pump():
            pass
        printed = self._printed.poll(0)
        for output in self._outputs:
            output.drain() if printed else output.end_line()

    def _done(
        self, job: RunningTask, posted: bool, result: messages.Result | None, children: Packed | None, usage: Usage
    ) -> None:
        self._drain(posted)
        self.job = None
        self._cpu += usage[1]
        if job.kind == ACTOR:
            self._retiring = True
        else:
            self._pool.idle.append(self)
        if job.kind == CHUNK:
            self._last_report(job, self._buffer.collect(), usage)
        elif isinstance(result, Fault):
            self._pool.finish(job, job.with_tail(result), usage, None, None)
        else:
            self._pool.finish(job, None, usage, result, children)

    def give_back(self) -> None:
        """Leave the worker only the item that it is on."""
        if self.job is not None and self._begun and self._slice is not None:
            self._slice.cancel()
            self._buffer.counts[shared_buffer.LIMIT] = 1
            # It counts an item as begun and then reads the limit. A moment later, each has seen the other's number.
            self._slice = self._node.loop.later(0.001, self._report_so_far)

    def _report_so_far(self) -> None:
        if (job := self.job) is not None and job.cut is None:
            while self.mail.pump():
                pass
            begun = max(1, self._buffer.counts[shared_buffer.BEGUN])
            results = self._buffer.collect()
            self._node.outbox.tell(self._report(job, results, begun - self._buffer.collected, NO_USAGE), urgent=True)

    def _report(
        self, job: RunningTask, results: list[messages.Result], left: int | None, usage: Usage
    ) -> messages.FromAgent:
        start, now = job.start, time.time()
        if results:
            job.start, job.announced = now, False
        observed = self._observer.of_items(job, len(results), left is None) if self._observer else {}
        return (
            "items",
            job.attempt,
            job.cpus[0],
            start,
            now,
            results,
            left,
            (max(usage[0], job.peak), usage[1]),
            observed,
        )

    def _last_report(self, job: RunningTask, results: list[messages.Result], usage: Usage) -> None:
        if self._slice is not None:
            self._slice.cancel()
        self._pool.release(job, self._report(job, results, None, usage))

    def _ended(self, status: int, used: Usage) -> None:
        while self._jobs.pump():
            pass
        self._drain(mail=True)
        job, self.job = self.job, None
        self._pool.remove(self)
        self._jobs.close()
        self.mail.close()
        if self._observer is not None and self._remembered is not None:
            if job is not None and job.observation is not None:
                job.observation.read()
            self._observer.drop(self._remembered.log)
        if job is None:
            return
        fault = job.fault(status, crashed=True)
        usage = (used[0], round(max(0.0, used[1] - self._cpu), 3))
        assert fault is not None
        if not self._ready and job.cut is None and not self._retiring and status > 0:
            self._node.outbox.tell(("fatal", fault._replace(message=f"its process {fault.message}")))
        if job.kind != CHUNK:
            job.after_stop(lambda: self._pool.finish(job, fault, usage, None, None))
            return
        results = self._buffer.collect() if self._begun else []
        in_an_item = self._begun and self._buffer.counts[shared_buffer.BEGUN] > self._buffer.collected
        if fault.kind != "killed" and (in_an_item or not self._buffer.collected):  # it may die as it receives the first
            results.append(fault)
        job.after_stop(lambda: self._last_report(job, results, usage))

    def retire(self) -> None:
        self._retiring = True
        self._jobs.send(0, frames.encode([("finish",)]))
