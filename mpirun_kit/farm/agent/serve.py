"""The program that runs on each of a farm's nodes. It forks the agent, and beats for it."""

import contextlib
import math
import os
import signal
import socket
import sys

from mpirun_kit.farm.agent.dispatch import Agent
from mpirun_kit.farm.agent.heartbeat import AgentRoute, Heartbeat, Lease
from mpirun_kit.farm.wire import frames
from mpirun_kit.farm.wire.blobs import Buffer
from mpirun_kit.farm.wire.loop import Loop
from mpirun_kit.farm.wire.messages import FromAgent, ToAgent
from mpirun_kit.process import descriptors, proc_table, signals, tree


class _Server:
    """Joins an ``Agent`` to a socket. The first message makes the agent."""

    def __init__(self, sock: socket.socket, lease: Lease) -> None:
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


def _serve(sock: socket.socket, lease: Lease) -> int:
    """Be the agent, and return the exit status."""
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


def _connect(address: str, launch: str, rank_variable: str) -> list[socket.socket]:
    """Make a launched agent's connections, for its beats and for its messages."""
    from mpirun_kit.farm.wire import auth

    rank, host = os.environ.get(rank_variable, ""), os.uname().nodename
    hello = auth.Hello(int(launch), int(rank) if rank.isdigit() else -1, os.getpid(), host)
    try:
        return [auth.enter(address, os.environ[auth.SECRET], hello) for _ in range(2)]
    except OSError as error:
        sys.exit(
            f"{host} cannot connect to the farm at {address}: {error.strerror or error}. "
            "Behind a firewall, set MPIRUN_KIT_PORTS. Where nodes have no TCP, start the farm under the launcher."
        )


def main() -> None:
    """The arguments are the route, the silence, and either where to connect or the descriptors of the connections.

    It exits with 0 however the agent ends, or an mpiexec would end the agents of other nodes.
    """
    route, silence, place = AgentRoute[sys.argv[1]], float(sys.argv[2]), sys.argv[3:]
    signal.signal(signal.SIGINT, lambda *_: None)  # the coordinator hears Ctrl-C too, and says what to do
    signals.take_notices(lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # where it is ignored, no child has a status
    hide_descriptors()
    beats, messages = (
        _connect(*place) if route is AgentRoute.LAUNCHED else (socket.socket(fileno=int(n)) for n in place)
    )
    lease = Lease(math.inf if route is AgentRoute.CHILD else silence)  # a coordinator can always kill its own child
    os.environ[tree.MARK] = tree.marked(os.environ, token := tree.new_token())
    descriptors.private(beats.fileno())
    if not (agent := os.fork()):
        os._exit(_serve(messages, lease))
    messages.close()
    process = proc_table.find(agent)

    def pass_on(number: int, _: object) -> None:
        """A launcher may signal only the process that it started. Other senders reach the agent too."""
        if route is AgentRoute.LAUNCHED and process is not None:
            process.send(number)

    signals.take_notices(pass_on)
    for number in signals.ENDING:
        signal.signal(number, pass_on)
    Heartbeat(beats, route, agent, token, lease).run(interval=min(1.0, silence / 8))
    os._exit(0)
