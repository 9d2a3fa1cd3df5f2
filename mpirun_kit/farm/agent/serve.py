"""The main loop of an agent's process, which has one socket to its coordinator."""

import contextlib
import os
import signal
import socket
import sys

from mpirun_kit.farm.agent.dispatch import Agent
from mpirun_kit.farm.agent.lease import Lease
from mpirun_kit.farm.wire import frames
from mpirun_kit.farm.wire.blobs import Buffer
from mpirun_kit.farm.wire.loop import Loop
from mpirun_kit.farm.wire.messages import FromAgent, ToAgent
from mpirun_kit.process import signals


class _Server:
    """Joins an ``Agent`` to a socket. The first message makes the agent."""

    def __init__(self, sock: socket.socket, lease: Lease | None) -> None:
        self._loop = Loop()
        self._lease = lease
        self._channel = frames.Channel(self._loop, sock, self._receive, self._hung_up)
        self._agent: Agent | None = None
        self._is_ending = False
        self.signalled = 0

    def _send(self, messages: list[FromAgent]) -> None:
        self._channel.queue(0, frames.encode(messages))

    def _receive(self, _: int, payload: Buffer) -> None:
        messages: list[ToAgent] = frames.decode(payload)
        if messages and messages[0][0] == "setup":
            self._agent = Agent(self._loop, messages[0][1], self._lease, self._send, lambda: self._channel.backlog)
        if self._agent is not None:
            self._agent.receive(messages)

    def _hung_up(self) -> None:
        self._is_ending = True
        if self._agent is not None:
            self._agent.abort()

    def on_signal(self, number: int, _: object) -> None:
        """A scheduler that ends a job signals every process. The tasks still get their grace."""
        self.signalled = number
        self._loop.post(self._stop)

    def _stop(self) -> None:
        self._is_ending = True
        if self._agent is not None:
            self._agent.abort(is_graceful=True, is_from_outside=True)

    def on_notice(self, number: int, _: object) -> None:
        self._loop.post(lambda: self._agent.pass_on(number, "the launcher") if self._agent else None)

    def run(self) -> None:
        try:
            while not self._is_ending or (self._agent is not None and not self._agent.finished):
                self._loop.step(60)
                if self._agent is not None:
                    self._agent.act()
                if self._channel.backlog:
                    self._channel.flush()
        finally:
            if self._agent is not None:
                self._agent.close()


def serve(sock: socket.socket, lease: Lease | None) -> int:
    """Return the exit status. An agent that is its coordinator's child needs no lease."""
    try:
        server = _Server(sock, lease)
        signals.take_notices(server.on_notice)
        for number in signals.ENDING:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, server.on_signal)
        server.run()
    except BaseException:
        import traceback

        print(f"mpirun-kit: the agent on {os.uname().nodename} failed:", traceback.format_exc(), file=sys.stderr)
        sys.stderr.flush()
        return os.EX_SOFTWARE
    return server.signalled and 128 + server.signalled


def hide_descriptors() -> None:
    """Keep the launcher's and MPI's descriptors from tasks: a daemon that held one would keep the launch waiting."""
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            if int(name) > 2:
                os.set_inheritable(int(name), False)


def prepare_process() -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # the coordinator hears Ctrl-C too, and says what to do
    signals.take_notices(lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # where it is ignored, no child has a status
    hide_descriptors()


def main() -> None:
    """The arguments are the descriptors of its socket and, if it has one, of its lease."""
    prepare_process()
    lease = Lease(int(sys.argv[2])) if sys.argv[2:] else None
    os._exit(serve(socket.socket(fileno=int(sys.argv[1])), lease))
