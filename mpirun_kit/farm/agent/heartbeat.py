"""The process that a launcher starts on each node. It forks the agent, and beats for it.

A beat counts once the coordinator's kernel has acknowledged it. The coordinator reads all that has come before it calls
a node silent, so it needs to answer nothing, and may itself be suspended or waiting for a disk.
"""

import array
import contextlib
import fcntl
import os
import select
import signal
import socket
import sys
import termios
import time

from mpirun_kit.farm.agent import lease as leases
from mpirun_kit.farm.agent import serve
from mpirun_kit.farm.agent.lease import Lease, LeaseKeeper
from mpirun_kit.farm.wire import auth
from mpirun_kit.farm.wire.auth import ALIVE, IN_DISK_WAIT, LAST_WORDS, Hello
from mpirun_kit.process import descriptors, proc_table, signals, tree
from mpirun_kit.units import ending

_ACKNOWLEDGED_WITHIN = 0.02  # seconds, usually


class Heartbeat:
    """Beats on ``sock`` until the agent has ended."""

    def __init__(self, sock: socket.socket, agent: int, keeper: LeaseKeeper, silence: float) -> None:
        self._socket = sock
        self._agent = agent
        self._keeper = keeper
        self._interval = leases.beat_interval(silence)
        self._sent_at: float | None = None  # of the beat that is on its way
        sock.setblocking(False)
        self._signals, sink = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(sink)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self) -> int:
        """Return the agent's status."""
        due = 0.0
        while not (ended := os.waitpid(self._agent, os.WNOHANG))[0]:
            self._confirm()
            if time.monotonic() >= due:
                due = time.monotonic() + self._interval
                self._beat()
            self._keeper.enforce()
            pause = due - time.monotonic() if self._sent_at is None else _ACKNOWLEDGED_WITHIN
            if self._has_closed(pause):
                self._keeper.revoke()
                ended = os.waitpid(self._agent, 0)
                break
        return os.waitstatus_to_exitcode(ended[1])

    def _beat(self) -> None:
        state = self._keeper.agent_state
        if self._sent_at is None and state != "stopped":
            now = time.monotonic()
            with contextlib.suppress(BlockingIOError):  # a Unix socket fills while the coordinator is suspended
                self._sent_at = now
                self._send(IN_DISK_WAIT if state == "disk-sleep" else ALIVE)
            self._confirm()

    def _send(self, data: bytes) -> None:
        try:
            self._socket.send(data)
        except (ConnectionError, TimeoutError):  # which _has_closed finds next
            self._sent_at = None

    def _confirm(self) -> None:
        if self._sent_at is None:
            return
        unacknowledged = array.array("i", [0])
        if self._socket.family != socket.AF_UNIX:
            fcntl.ioctl(self._socket, termios.TIOCOUTQ, unacknowledged)
        if not unacknowledged[0] and not self._has_closed(0):  # a reset empties the queue too
            self._keeper.renew(self._sent_at)
            self._sent_at = None

    def _has_closed(self, timeout: float) -> bool:
        """The coordinator never writes here. SIGCHLD cuts the wait short."""
        ready = select.select([self._socket.fileno(), self._signals], [], [], max(timeout, 0))[0]
        if self._signals in ready and timeout:
            os.read(self._signals, 4096)
        return self._socket.fileno() in ready

    def say_last(self, words: str) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(LAST_WORDS + words.encode())


def _keep_agent(address: str, hello: Hello, silence: float, token: str) -> None:
    secret = os.environ[auth.SECRET]
    beats = auth.enter(address, secret, hello._replace(is_beats=True))
    sock = auth.enter(address, secret, hello)
    lease = Lease()
    lease.extend_to(time.monotonic() + leases.SHARE * silence)
    os.environ[tree.MARK] = tree.marked(os.environ, token)
    descriptors.private(beats.fileno())
    if not (agent := os.fork()):
        os._exit(serve.serve(sock, lease))
    sock.close()
    process = proc_table.find(agent)
    assert process is not None
    signals.take_notices(lambda number, _: process.send(number))
    for number in signals.ENDING:
        signal.signal(number, lambda number, _: process.send(number))
    heartbeat = Heartbeat(beats, agent, LeaseKeeper(lease, agent, token, silence), silence)
    heartbeat.say_last(f"its process {ending(heartbeat.run())}")


def main() -> None:
    """It exits with 0 however the agent ends, or an mpiexec would end the agents of other nodes."""
    address, launch, rank_variable, silence = sys.argv[1:]
    rank = os.environ.get(rank_variable, "")
    hello = Hello(int(launch), int(rank) if rank.isdigit() else -1, os.getpid(), False, os.uname().nodename)
    serve.prepare_process()
    try:
        _keep_agent(address, hello, float(silence), tree.new_token())
    except OSError as error:
        sys.exit(
            f"{hello.host} cannot connect to the farm at {address}: {error.strerror or error}. "
            "Behind a firewall, set MPIRUN_KIT_PORTS. Where nodes have no TCP, start the farm under the launcher."
        )
    os._exit(0)
