"""The process from which a node's workers are forked, so that the node reads Python and the kit from disk only once.

It never runs users' code. It forks twice, and the agent becomes the worker's parent, so its own death costs nothing.
"""

import errno
import fcntl
import gc
import os
import pickle
import signal
import socket
import sys

from mpirun_kit.farm.worker import calls
from mpirun_kit.process import tree

_AGENT = 3  # the descriptor of its socket
_STREAMS = 6  # that a worker starts with
_LONGEST_REQUEST = 1 << 20  # bytes, which is more than the socket takes


def _fork_worker() -> int:
    """Return 0 in the worker. In this process, return its pid once it is an orphan, or minus an errno."""
    source, sink = os.pipe()
    try:
        if between := os.fork():
            os.waitpid(between, 0)
            os.set_blocking(source, False)
            return int(os.read(source, 32))
        try:
            if not (worker := os.fork()):
                os.setpgid(0, 0)
                return 0
            os.setpgid(worker, worker)
        except OSError as error:
            worker = -(error.errno or errno.EAGAIN)
        os.write(sink, b"%d" % worker)
        os._exit(0)
    except OSError as error:
        return -(error.errno or errno.EAGAIN)
    finally:
        os.close(source)
        os.close(sink)


def _become_worker(changes: list[tuple[bytes, bytes | None]], mask: list[int] | None, streams: list[int]) -> None:
    clear_of_targets = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, 2 * _STREAMS) for each in streams]
    for descriptor in streams:
        os.close(descriptor)
    for target, descriptor in enumerate(clear_of_targets):
        os.dup2(descriptor, target)
        os.close(descriptor)
    if mask:
        os.sched_setaffinity(0, mask)
    for name, value in changes:
        if value is None:
            del os.environb[name]
        else:
            os.environb[name] = value
    if "numpy" in sys.modules:  # a sitecustomize has loaded it, with its threads and its random generator
        os.execv(sys.executable, tree.python_call("farm.worker.calls"))


def main() -> None:
    agent = socket.socket(fileno=_AGENT)
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # a scheduler's warning must not end a function that has no handler
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda *_: None)
            signal.siginterrupt(number, False)
    gc.freeze()  # or each worker's collector would copy the pages that they share
    with open(os.devnull, "w") as null:
        for stream in (sys.stdout, sys.stderr):  # they were the first worker's
            stream.flush()
            os.dup2(null.fileno(), stream.fileno())
    agent.send(b"ready")
    while True:
        request, streams, _, _ = socket.recv_fds(agent, _LONGEST_REQUEST, _STREAMS)
        if not request:
            os._exit(0)
        if not (worker := _fork_worker()):
            break
        agent.send(b"%d" % worker)
        for descriptor in streams:
            os.close(descriptor)
    agent.close()
    changes, mask = pickle.loads(request)
    _become_worker(changes, mask, streams)
    calls.main()
