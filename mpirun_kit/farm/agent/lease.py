"""An agent's right to run tasks. It ends before the coordinator would give the node up and run them elsewhere."""

from __future__ import annotations

import time
from collections.abc import Callable

from mpirun_kit.farm.agent.outbox import Outbox
from mpirun_kit.farm.wire.loop import Loop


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
