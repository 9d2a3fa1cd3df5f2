"""What an agent sends to the coordinator: its reports, in batches."""

from collections.abc import Callable

from mpirun_kit.farm.wire.frames import BACKLOG
from mpirun_kit.farm.wire.loop import Loop
from mpirun_kit.farm.wire.messages import FromAgent

GATHER = 0.015  # seconds


class Outbox:
    """Gathers an agent's reports for a moment, and sends them together.

    ``backlog`` gives the bytes that have yet to leave the node. ``on_gather`` is called as a wait ends.
    """

    def __init__(
        self,
        loop: Loop,
        send: Callable[[list[FromAgent]], object],
        backlog: Callable[[], int],
        on_gather: Callable[[], object],
    ) -> None:
        self._loop, self._send, self._backlog, self._on_gather = loop, send, backlog, on_gather
        self._messages: list[FromAgent] = []
        self._bytes = self._ends = 0
        self._urgent = self._gathering = False
        self.holding = False  # nobody reads the output

    @property
    def congested(self) -> bool:
        return self.holding or self._backlog() > BACKLOG

    def tell(self, message: FromAgent, size: int = 0, urgent: bool = False) -> None:
        self._messages.append(message)
        self._bytes += size
        self._urgent |= urgent or self._bytes > 1 << 18
        if not self._gathering:
            self.gather()

    def tell_end(self, message: FromAgent, queued: int) -> None:
        """Report a task's end, soon enough for the agent's queue to be refilled in time."""
        self._ends += 1
        self.tell(message, urgent=self._ends >= queued)

    def gather(self) -> None:
        if not self._gathering:
            self._gathering = True
            self._loop.later(GATHER, self._gathered)

    def _gathered(self) -> None:
        self._on_gather()
        self._gathering, self._urgent = False, True

    def flush(self) -> None:
        if self._urgent:
            messages, self._messages = self._messages, []
            self._urgent, self._bytes, self._ends = False, 0, 0
            if messages:
                self._send(messages)
