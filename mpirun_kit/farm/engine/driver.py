"""Carries out what a coordinator wants done, in the one order that loses nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from mpirun_kit.farm.core.actions import (
    HERE,
    Fence,
    ForConsole,
    ForFutures,
    LoadInputs,
    Look,
    Size,
    StartAgents,
    Survey,
)
from mpirun_kit.farm.core.coordinator import Coordinator
from mpirun_kit.farm.engine.transports import Transport
from mpirun_kit.farm.wire.messages import ToAgent

if TYPE_CHECKING:
    from mpirun_kit.farm.state.journal import Journal

Notify = Callable[[list[ForFutures], list[ForConsole]], object]


class Helpers(Protocol):
    def run(self, errand: Size | LoadInputs | Look) -> None: ...
    def launch(self, messages: list[ToAgent]) -> None: ...


class Driver:
    def __init__(
        self, coordinator: Coordinator, journal: Journal | None, transport: Transport, helpers: Helpers, notify: Notify
    ) -> None:
        self._coordinator, self._journal, self._transport = coordinator, journal, transport
        self._helpers, self._notify = helpers, notify

    def act(self) -> float:
        """Agents get their work first. Nobody hears of a result before it is written. Return the transport's pause."""
        actions = self._coordinator.advance()
        for node, messages in actions.messages.items():
            if node == HERE:
                self._helpers.launch(messages)
            else:
                self._transport.send(node, messages)
        actions.messages.clear()
        pause = self._transport.flush()
        if self._journal is not None:
            self._journal.flush()
        self.announce()
        errands, actions.errands = actions.errands, []
        for errand in errands:
            if isinstance(errand, StartAgents):
                self._transport.start(errand.nodes)
            elif isinstance(errand, Survey):
                self._transport.survey(errand.nodes, errand.token)
            elif isinstance(errand, Fence):
                self._transport.fence(errand.node, errand.token)
            else:
                self._helpers.run(errand)
        return pause

    def announce(self) -> None:
        for_futures, for_console = self._coordinator.take_notices()
        if for_futures or for_console:
            self._notify(for_futures, for_console)
