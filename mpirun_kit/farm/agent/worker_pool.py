"""The agent's side of the Python processes that run functions and actors. They are forks of worker/fork_server.py."""

from __future__ import annotations

import contextlib
import ctypes
import marshal
import os
import pickle
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from mpirun_kit.farm.agent import child_processes
from mpirun_kit.farm.agent.running_task import LocalNode, OutputPipe, RunningTask, preload
from mpirun_kit.farm.wire import frames, messages
from mpirun_kit.farm.wire.blobs import Buffer, Packed
from mpirun_kit.farm.wire.loop import Timer
from mpirun_kit.farm.wire.messages import ACTOR, BATCH_SECONDS, CALL, CHUNK, NO_USAGE, Fault, Usage, unknown
from mpirun_kit.farm.worker import shared_buffer
from mpirun_kit.process import descriptors, proc_table, tree
from mpirun_kit.process.variables import Changes, changes_between

if TYPE_CHECKING:
    from mpirun_kit.farm.agent.observation import Observer

_PR_SET_CHILD_SUBREAPER = 36

DESCRIPTORS = 6  # that the agent holds for each worker
SLICE = 0.02  # seconds that a batch may run before the rest of it is given back
# A worker counts an item as begun and then reads the limit. So many seconds later, each has seen the other's number.
_MOMENT = 0.001

# Ends a task, given its fault, its usage, its value and the tasks that it added.
Finish = Callable[[RunningTask, Fault | None, Usage, Packed | None, Packed | None], object]


@contextlib.contextmanager
def _adopting_orphans() -> Iterator[None]:
    """Become the parent of orphans, for a moment only: nothing here would wait for the daemons that tasks leave."""
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_CHILD_SUBREAPER) is refused")
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0), 0, 0, 0)


class WorkerStarter:
    """Has the server fork workers. It starts with the first one, and again if it has died, and ends with the agent."""

    def __init__(self, node: LocalNode) -> None:
        self._node = node
        self._server: socket.socket | None = None
        self._variables = node.variables.copy()
        if node.settings.observing is not None and not node.settings.observing.why_absent:
            preload(self._variables)  # it does nothing in a worker that has no log

    def start(self, job: RunningTask, streams: Sequence[int]) -> int:
        """Return the pid of a child of this process. A server that cannot start stands for it, with its last words."""
        if self._server is not None and (pid := self._fork(self._server, job, streams)):
            return pid
        server, pid = self._start_server(streams)
        if not server.recv(16):
            server.close()
            return pid
        self._server = server
        self._node.loop.on_exit(pid, lambda *_: None)
        if not (pid := self._fork(server, job, streams)):
            raise ChildProcessError(0, "the process that forks the workers has died")
        return pid

    def _start_server(self, streams: Sequence[int]) -> tuple[socket.socket, int]:
        argv = tree.python_call("farm.worker.fork_server")
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as on_failure:
            ours, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
            on_failure.enter_context(ours)
            theirs.enter_context(far)
            with _adopting_orphans():  # before Linux 4.11, that holds only for children that start under it
                pid = child_processes.spawn(argv[0], argv, self._variables, [*streams[:3], far.fileno()])
            on_failure.pop_all()
        return ours, pid

    def _fork(self, server: socket.socket, job: RunningTask, streams: Sequence[int]) -> int:
        """Return a new worker's pid, or 0 if the server has died."""
        request = pickle.dumps((changes_between(self._variables, job.variables()), job.mask))
        answer = b""
        with _adopting_orphans(), contextlib.suppress(ConnectionError):
            socket.send_fds(server, [request], streams)
            answer = server.recv(32)
        if not answer:
            server.close()
            self._server = None
        elif (error := -int(answer)) > 0:
            raise OSError(error, os.strerror(error))
        return int(answer or 0)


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
    cpus = tuple(job.cpus) if bound else ()
    return WorkerKey(
        job.options.threads, tuple(job.gpus), cpus, job.options.variables, job.options.reloads, job.is_observed
    )


class WorkerPool:
    """An agent's workers. They take calls from the front of the node's queue, and put back those not begun."""

    def __init__(self, node: LocalNode, python: messages.WorkerSettings, finish: Finish) -> None:
        self.node, self.python, self.finish = node, python, finish
        self.starter = WorkerStarter(node)
        self.workers: dict[int, Worker] = {}
        self.idle: list[Worker] = []

    def start(self, job: RunningTask, observer: Observer | None) -> None:
        """Give a task to an idle worker that suits it, or to a new one. Raises OSError if that cannot start."""
        key, idle = _key_of(job), self.idle
        for position in reversed(range(len(idle) if job.kind != ACTOR else 0)):
            if idle[position].key == key:
                idle.pop(position).take(job)
                return
        surplus = idle[: max(0, len(idle) - len(self.node.settings.slots))]
        for other in [each for each in idle if each in surplus or set(each.key.gpus) & set(job.gpus)]:
            idle.remove(other)
            other.retire()
        worker = Worker(self, job, key, observer)
        self.workers[worker.number] = worker
        worker.take(job)

    def retire_idle(self) -> None:
        while self.idle:
            self.idle.pop().retire()

    def take_back_calls(self) -> None:
        """Put back in the queue every call but those that the workers are on."""
        if busy := [worker for worker in self.workers.values() if worker.following]:
            for worker in busy:
                worker.give_back()
            time.sleep(_MOMENT)
            for worker in busy:
                worker.keep_what_has_begun()


class Worker:
    """One process. Its ``number`` is that of its first attempt, so no later agent has a worker with the same."""

    def __init__(self, pool: WorkerPool, job: RunningTask, key: WorkerKey, observer: Observer | None) -> None:
        self._pool = pool
        self._node = pool.node
        self.number = job.attempt
        self.key = key
        self.job: RunningTask | None = None
        self.following: deque[RunningTask] = deque()  # the later calls of its batch
        self._affordable = 1  # calls in one batch
        self._batch_began = 0.0
        self._ready = self._has_failed = self._was_cut_short = False
        self.mask = job.mask
        self._slice: Timer | None = None
        self._cpu = 0.0  # seconds that it has reported
        self._observer = observer
        self._remembered = observer.for_worker(job) if observer else None
        jobs, mail = self._spawn(job)
        self._token = job.token
        self._jobs = frames.Channel(self._node.loop, jobs, self._from_worker, lambda: None)
        self.mail = frames.Channel(self._node.loop, mail, self._from_post, lambda: None)
        self._modules_sent = 0
        self._values: messages.ModuleValues = ()  # of its last task
        self._send("start", pool.python, job.kind == ACTOR, self._new_modules())
        self._node.children.adopt(self.pid, self._ended)

    def _spawn(self, job: RunningTask) -> tuple[socket.socket, socket.socket]:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as on_failure:
            (jobs, far_jobs) = socket.socketpair()
            (mail, far_mail) = socket.socketpair()
            for ours, far in ((jobs, far_jobs), (mail, far_mail)):
                on_failure.enter_context(ours)
                theirs.enter_context(far)
            theirs.callback(os.close, memory := descriptors.memory_file(shared_buffer.SIZE))
            self._buffer = shared_buffer.SharedBuffer(memory)
            self.tell_stop_time()
            self._outputs, streams = OutputPipe.both(job, theirs, self._will_speak)
            self.pid = self._pool.starter.start(job, [*streams, far_jobs.fileno(), far_mail.fileno(), memory])
            on_failure.pop_all()
        return jobs, mail

    def _send(self, *message: object) -> None:
        self._jobs.send(0, frames.encode([message]))

    def tell_stop_time(self) -> None:
        self._buffer.stop_at[0] = self._node.stop_at

    def _new_modules(self) -> dict[str, messages.ModuleSource]:
        """The sources of the user's modules, if any have come since it was last sent them.

        Those that replace earlier ones are only for the tasks that were added after that reload.
        """
        if self._modules_sent == len(self._node.modules):
            return {}
        known: dict[str, messages.ModuleSource] = {}
        reloads, self._modules_sent = 0, len(self._node.modules)
        for sources in self._node.modules:
            reloads += not known.keys().isdisjoint(sources)
            known |= sources if reloads <= self.key.reloads else sources | known
        return known

    def _new_values(self, job: RunningTask) -> tuple[tuple[Any, ...], ...] | None:
        """The modules' values, or None if they are the last task's. A large one that it has is left out."""
        before, self._values = self._values, job.options.module_settings
        if before is self._values or before == self._values:
            return None
        large = {each[2] for each in before if type(each[-1]) is not bytes}
        return tuple((*each[:3], None) if each[2] in large else each for each in self._values)

    def take(self, job: RunningTask) -> None:
        if self._observer is not None:
            self._observer.begin(job, self._remembered)
        self._turn_to(job)
        if self._ready:
            self._begin(job)

    def _turn_to(self, job: RunningTask) -> None:
        self.job, job.pid, job.token = job, self.pid, self._token
        job.following, job.buffer = self.following, self._buffer
        for output in self._outputs:
            output.owner = job

    def _begin(self, job: RunningTask) -> None:
        if (mask := job.mask) is not self.mask and mask != self.mask and mask:
            self.mask = mask
            with contextlib.suppress(OSError):
                for thread in proc_table.threads(self.pid):
                    os.sched_setaffinity(thread, mask)
        work = job.payload if job.kind == ACTOR else self._batch_from(job)
        kind = job.kind if job.kind == ACTOR else "batch"
        self._send(kind, self._new_modules(), self._new_values(job), job.options.cwd, *work)
        job.payload = None
        job.arm()

    def _batch_from(self, job: RunningTask) -> tuple[Any, ...]:
        """Begin a batch. If the last calls were short, a call takes along its slot's share of those behind it."""
        if job.kind == CHUNK:
            (name, code, first, items), inputs = job.payload, ()
        else:
            (name, code, arguments, inputs), first, queue = job.payload, None, self._node.queue
            is_alone = inputs or job.options.timeout or job.options.watch or job.options.inputs
            for _ in range(0 if is_alone else min(self._affordable - 1, len(queue) // len(self._node.settings.slots))):
                if (other := queue[0]).kind != CALL or other.options is not job.options or other.payload[3]:
                    break
                if other.payload[1] != code or type(other.payload[2]) is not bytes:
                    break
                self.following.append(queue.popleft())
            items = [(name, arguments), *[(each.payload[0], each.payload[2]) for each in self.following]]
        self._buffer.open(len(items))
        self._batch_began = time.monotonic()
        if job.kind == CHUNK or self.following:
            self._slice = self._node.loop.later(SLICE, self.give_back)
        return name, code, first, items, inputs

    def _catch_up(self) -> None:
        """Report the calls before the one that it is on. They have succeeded, and have left no other trace."""
        if not self.following or (job := self.job) is None or job.cut is not None:
            return
        observed = self._observer.of_quiet_calls(job) if self._observer else None
        for report in self._buffer.collect(max(0, self._buffer.counts[shared_buffer.ENTERED] - 1)):
            end, result, children, usage = marshal.loads(report)
            self._cpu += usage[1]
            ended = "ended", job.attempt, list(job.cpus), job.start, end, None, result, children, usage, observed
            self._node.outbox.tell_end(ended, len(self._node.queue))  # type: ignore[arg-type]
            last, job = self._node.running.pop(job.attempt), self.following.popleft()
            job.cpus, job.gpus, job.pinned, job.observation = last.cpus, last.gpus, last.pinned, last.observation
            job.start = end
            self._node.running[job.attempt] = job
        self._turn_to(job)

    def _will_speak(self) -> None:
        """Make the call that it is on the last of its batch. What is about to be read belongs to that call."""
        if self.following:
            self._buffer.counts[shared_buffer.LIMIT] = 1
            self._catch_up()

    def _from_post(self, _: int, payload: Buffer) -> None:
        self._will_speak()
        attempt = self.job.attempt if self.job else 0
        self._node.outbox.tell(("mail", self.number, frames.decode(payload), attempt), len(payload), urgent=True)

    def _from_worker(self, _: int, payload: Buffer) -> None:
        self._will_speak()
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
                self._has_failed = True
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
        for output in self._outputs:
            output.drain()

    def _done(self, job: RunningTask, posted: bool, fault: Fault | None, usage: Usage) -> None:
        self._drain(posted)
        self._end_batch()
        self._cpu += usage[1]
        if job.kind == ACTOR:
            self._pool.finish(job, fault and job.with_tail(fault), usage, None, None)
            return
        self._pool.idle.append(self)
        if job.kind == CHUNK:
            self._node.release(job, self._report(job, self._buffer.collect(), None, usage))
        else:
            self._finish_call(job, *self._buffer.collect())

    def _finish_call(self, job: RunningTask, report: bytes | messages.CallReport) -> None:
        _, result, children, usage = marshal.loads(report) if isinstance(report, bytes) else report
        count, self._cpu = self._buffer.collected, self._cpu + usage[1]
        self._affordable = min(int(BATCH_SECONDS * count / (time.monotonic() - self._batch_began)), 4 * count)
        if self._was_cut_short:  # as the next may be
            self._affordable = min(self._affordable, count)
        if isinstance(result, Fault):
            self._pool.finish(job, job.with_tail(result), usage, None, None)
        else:
            self._pool.finish(job, None, usage, result, children)

    def _end_batch(self) -> None:
        self.job, self._was_cut_short = None, bool(self.following)
        self._put_back(len(self.following))
        if self._slice is not None:
            self._slice.cancel()
            self._slice = None

    def _put_back(self, count: int) -> None:
        self._node.queue.extendleft(self.following.pop() for _ in range(count))

    def give_back(self) -> None:
        """Leave the worker only the item that it is on."""
        if self._slice is not None:
            self._slice.cancel()
            self._buffer.counts[shared_buffer.LIMIT] = 1
            self._slice = self._node.loop.later(_MOMENT, self.keep_what_has_begun)

    def keep_what_has_begun(self) -> None:
        if (job := self.job) is None or job.cut is not None:
            return
        begun = max(1, self._buffer.counts[shared_buffer.BEGUN])
        if job.kind == CHUNK:
            while self.mail.pump():
                pass
            results = self._buffer.collect()
            self._node.outbox.tell(self._report(job, results, begun - self._buffer.collected, NO_USAGE), urgent=True)
            return
        self._catch_up()
        self._put_back(len(self.following) - max(0, begun - 1 - self._buffer.collected))
        if self.following:  # it has yet to show whether the next has begun
            self.give_back()

    def _report(
        self, job: RunningTask, results: list[messages.Result], left: int | None, usage: Usage
    ) -> messages.FromAgent:
        start, now = job.start, time.time()
        if results:
            job.start, job.announced = now, False
        observed = self._observer.of_items(job, results, left is None) if self._observer else {}
        usage = max(usage[0], job.peak), usage[1]
        return "items", job.attempt, job.cpus[0], start, now, results, left, usage, observed

    def _ended(self, status: int, used: Usage) -> None:
        while self._jobs.pump():
            pass
        self._will_speak()
        self._drain(mail=True)
        job = self.job
        self._end_batch()
        del self._pool.workers[self.number]
        if self in self._pool.idle:
            self._pool.idle.remove(self)
        self._jobs.close()
        self.mail.close()
        if self._remembered is not None and self._remembered.log is not None:
            if job is not None and job.observation is not None:
                job.observation.read()
            self._remembered.log.remove()
        if job is None:
            return
        fault = job.fault(status, crashed=True)
        usage = (used[0], round(max(0.0, used[1] - self._cpu), 3))
        assert fault is not None
        if not self._ready and job.cut is None and not self._has_failed and status > 0:
            self._node.outbox.tell(("fatal", fault._replace(message=f"its process {fault.message}")))
        if job.kind == CALL and job.cut is None and (reports := self._buffer.collect()):
            job.after_stop(lambda: self._finish_call(job, *reports))
            return
        if job.kind != CHUNK:
            job.after_stop(lambda: self._pool.finish(job, fault, usage, None, None))
            return
        results = self._buffer.collect()
        in_an_item = self._buffer.counts[shared_buffer.BEGUN] > self._buffer.collected
        if fault.kind != "killed" and (in_an_item or not self._buffer.collected):  # it may die as it receives the first
            results.append(fault)
        job.after_stop(lambda: self._node.release(job, self._report(job, results, None, usage)))

    def retire(self) -> None:
        self._send("finish")
