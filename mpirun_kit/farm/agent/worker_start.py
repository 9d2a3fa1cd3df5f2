"""Starts a node's workers, as forks of the server in worker/fork_server.py."""

import contextlib
import ctypes
import os
import pickle
import socket
from collections.abc import Iterator, Sequence

from mpirun_kit.farm.agent import child_processes
from mpirun_kit.farm.agent.running_task import LocalNode, RunningTask, preload
from mpirun_kit.process import tree
from mpirun_kit.process.variables import changes_between

_PR_SET_CHILD_SUBREAPER = 36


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
