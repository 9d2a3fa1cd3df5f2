"""What an agent sends to the coordinator: its reports, in batches, and the heartbeats that renew its lease."""

import time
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
        """It goes soon enough for the agent's queue to be refilled in time."""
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


def beat_interval(silence: float) -> float:
    return min(1.0, silence / 8)


class Lease:
    """An agent's right to run tasks, which its heartbeats renew.

    Each beat carries the agent's own time, and the answer makes the lease good from then. So no clocks are compared.

    ``freeze`` is told when the lease lapses and when it is renewed. ``give_up`` is called if it stays lapsed.
    """

    def __init__(
        self,
        loop: Loop,
        outbox: Outbox,
        silence: float,
        freeze: Callable[[bool], object],
        give_up: Callable[[], object],
    ) -> None:
        self._loop, self._outbox, self._silence = loop, outbox, silence
        self._freeze, self._give_up = freeze, give_up
        self._until = 0.0
        self._lapsed_at: float | None = None
        self.beating = True
        self._beat()

    def _beat(self) -> None:
        if self.beating:
            now = time.monotonic()
            self._outbox.tell(("beat", now), urgent=True)
            self._loop.later(beat_interval(self._silence), self._beat)
            if not self.holds() and self._lapsed_at is not None and now - self._lapsed_at > self._silence / 2:
                self._give_up()

    def holds(self) -> bool:
        if (now := time.monotonic()) < self._until:
            return True
        if self._lapsed_at is None:
            self._lapsed_at = now
            self._freeze(True)
        return False

    def renew(self, asked_at: float) -> None:
        self._until = max(self._until, asked_at + 0.75 * self._silence)
        if self._lapsed_at is not None and self.holds():
            self._lapsed_at = None
            self._freeze(False)

    def extend(self) -> None:
        """The relay's word is enough to keep a lease, but not to bring one back."""
        if self.holds():
            self._until = max(self._until, time.monotonic() + self._silence / 2)
