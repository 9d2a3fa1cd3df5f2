"""The agent's side of the Python processes that run functions and actors."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import socket
import struct
import time
from typing import TYPE_CHECKING

from mpirun_kit.farm import wire
from mpirun_kit.farm.node.job import Job, Output, spawn
from mpirun_kit.farm.protocol import ACTOR, CHUNK, Fault
from mpirun_kit.process import tree

if TYPE_CHECKING:
    from mpirun_kit.farm.loop import Timer
    from mpirun_kit.farm.node.agent import Agent

ITEM = struct.Struct("<H")
SLICE = 0.02  # seconds that a batch of map items may run before the rest of it is given back


def _flavour(agent: Agent, job: Job) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    return job.options.threads, tuple(job.gpus), tuple(job.cpus) if agent.binds_threads and job.pinned else ()


class Worker:
    """One process.

    For each map item it takes a byte from the tickets pipe, so the agent can take back those not begun by reading the
    rest. It writes each result to the items pipe at once, which wakes nobody and survives a crash in the next item.
    """

    def __init__(self, pool: Pool, number: int, job: Job) -> None:
        self._pool, self._agent, self.number = pool, (agent := pool.agent), number
        self.flavour = _flavour(agent, job)
        self.job: Job | None = None
        self._ready = self.retiring = False
        self._mask: list[int] | None = None
        self._results: list[bytes | Fault] = []
        self._left = 0
        self._slice: Timer | None = None
        with contextlib.ExitStack() as theirs:
            (jobs, far_jobs), (mail, far_mail) = socket.socketpair(), socket.socketpair()
            (self._tickets, self._issue), (self._items, far_items) = os.pipe(), os.pipe()
            theirs.callback(os.close, far_items)
            for descriptor in (self._tickets, self._items, far_items):
                os.set_blocking(descriptor, False)
            self._outputs = [Output(agent, 1, job), Output(agent, 2, job)]
            ends = [agent.null, self._outputs[0].sink, self._outputs[1].sink]
            for descriptor in (
                theirs.enter_context(far_jobs).fileno(),
                theirs.enter_context(far_mail).fileno(),
                self._tickets,
                far_items,
            ):
                ends.append(high := fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 8))  # clear of the targets
                theirs.callback(os.close, high)
            for output in self._outputs:
                theirs.callback(output.listen)
            env, self._token = agent.environment(job)
            actions = [(os.POSIX_SPAWN_DUP2, source, target) for target, source in enumerate(ends)]
            with agent.pinned(job):
                self.pid = spawn(tree.python_call("farm.node.worker"), env, actions)
        self._jobs = wire.Channel(agent.loop, jobs, self._from_worker, lambda: None)
        self.mail = wire.Channel(agent.loop, mail, self._from_post, lambda: None)
        self._jobs.send(0, wire.encode([("start", job.kind == ACTOR, *agent.python)]))
        agent.adopt(self.pid, self._ended)

    def take(self, job: Job) -> None:
        self.job, job.pid, job.token = job, self.pid, self._token
        for output in self._outputs:
            output.owner = job
        if self._ready:
            self._begin(job)

    def _begin(self, job: Job) -> None:
        if (mask := self._agent.mask(job)) != self._mask and mask:
            self._mask = mask
            with contextlib.suppress(OSError):
                for thread in os.listdir(f"/proc/{self.pid}/task"):
                    os.sched_setaffinity(int(thread), mask)
        if job.kind == CHUNK:
            self._left = os.write(self._issue, bytes(len(job.payload[1])))
            self._slice = self._agent.loop.later(SLICE, self._give_back)
        self._jobs.send(0, wire.encode([(job.kind, job.options.cwd, *job.payload)]))
        job.payload = None
        job.arm(self._agent)

    def _from_post(self, _: int, payload: bytes) -> None:
        self._agent.tell(("mail", self.number, wire.decode(payload)), len(payload), urgent=True)

    def _from_worker(self, _: int, payload: bytes) -> None:
        agent, job = self._agent, self.job
        for kind, *rest in wire.decode(payload):
            if kind == "ready":
                self._ready = True
                if job is not None and job.cut is None:
                    self._begin(job)
            elif kind in ("fatal", "teardown"):
                self._drain()
                self.retiring = True
                agent.tell((kind, *rest), urgent=True)
            elif kind == "log":
                agent.tell(("log", job.attempt if job else 0, *rest))
            elif kind == "item":
                self._collect()
                self._results.append(rest[0])
            elif job is not None and job.cut is None:
                self._done(job, *rest)

    def _drain(self, mail: bool = False) -> None:
        while mail and self.mail.pump():
            pass
        for output in self._outputs:
            output.drain()

    def _done(self, job: Job, posted: bool, result: bytes | Fault | None, family: bytes | None) -> None:
        self._drain(posted)
        self.job = None
        if job.kind == ACTOR:
            self.retiring = True
        else:
            self._pool.idle.append(self)
        if job.kind == CHUNK:
            self._collect()
            self._report(job, last=True)
        elif isinstance(result, Fault):
            self._agent.finish(job, job.with_tail(result))
        else:
            self._agent.finish(job, None, result, family)

    def _collect(self) -> None:
        try:
            data, at = os.read(self._items, 1 << 20), 0
        except BlockingIOError:
            return
        while at < len(data):
            end = at + ITEM.size + ITEM.unpack_from(data, at)[0]
            self._results.append(data[at + ITEM.size : end])
            at = end

    def _take_tickets(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._left -= len(os.read(self._tickets, 1 << 16))

    def _give_back(self) -> None:
        """The batch has run for a while: report what is done, and leave the worker only the item that it is on."""
        if self.job is not None:
            self._take_tickets()
            while self.mail.pump():
                pass
            self._collect()
            self._report(self.job, last=False)

    def _report(self, job: Job, last: bool) -> None:
        results, self._results = self._results, []
        self._left -= len(results)
        start, job.start = job.start, time.time() if results else job.start
        job.announced = job.announced and not results
        message = "items", job.attempt, job.cpus[0], start, time.time(), results, None if last else self._left
        if last:
            if self._slice is not None:
                self._slice.cancel()
            self._agent.release(job, message)
        else:
            self._agent.tell(message, urgent=True)

    def _ended(self, status: int) -> None:
        while self._jobs.pump():
            pass
        self._drain(mail=True)
        job, self.job = self.job, None
        self._pool.remove(self)
        if job is not None and not self._ready and job.cut is None and not self.retiring and status > 0:
            fault = job.fault(status, "crash")
            self._agent.tell(("fatal", fault and fault._replace(message=f"its process {fault.message}")))
        if job is not None and job.kind == CHUNK:
            self._take_tickets()
            self._collect()
            if (
                (fault := job.fault(status, "crash"))
                and job.cut is None
                and (len(self._results) < self._left or not self._ready)
            ):
                self._results.append(fault)
            job.after_stop(self._agent, lambda: self._report(job, last=True))
        elif job is not None:
            job.after_stop(self._agent, lambda: self._agent.finish(job, job.fault(status, "crash")))
        self._jobs.close()
        self.mail.close()
        for descriptor in (self._tickets, self._issue, self._items):
            os.close(descriptor)

    def retire(self) -> None:
        self.retiring = True
        self._jobs.send(0, wire.encode([("finish",)]))


class Pool:
    """A worker is reused only for the same threads and GPUs, which libraries read once when they load."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.workers: dict[int, Worker] = {}
        self.idle: list[Worker] = []
        self._numbers = itertools.count(1)

    def start(self, job: Job) -> None:
        flavour = _flavour(self.agent, job)
        worker = next((w for w in reversed(self.idle) if w.flavour == flavour and job.kind != ACTOR), None)
        if worker is not None:
            self.idle.remove(worker)
        else:
            surplus = self.idle[: max(0, len(self.idle) - self.agent.settings.slots)]
            for other in [w for w in self.idle if w in surplus or set(w.flavour[1]) & set(job.gpus)]:
                self.idle.remove(other)
                other.retire()
            try:
                worker = Worker(self, next(self._numbers), job)
            except OSError as error:
                self.agent.tell(("fatal", Fault("crash", f"a worker could not be started: {error}")), urgent=True)
                return
            self.workers[worker.number] = worker
        worker.take(job)

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.number]
        if worker in self.idle:
            self.idle.remove(worker)

    def retire_idle(self) -> None:
        while self.idle:
            self.idle.pop().retire()
