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
    """What does the blocking requests, and launches MPI tasks."""

    def run(self, request: Size | LoadInputs | Look) -> None: ...
    def launch(self, messages: list[ToAgent]) -> None: ...


class Driver:
    """Takes a coordinator's actions to the transport, the journal, the listener and the helpers."""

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
        requests, actions.requests = actions.requests, []
        for request in requests:
            if isinstance(request, StartAgents):
                self._transport.start(request.nodes)
            elif isinstance(request, Survey):
                self._transport.survey(request.nodes, request.token)
            elif isinstance(request, Fence):
                self._transport.fence(request.node, request.token)
            else:
                self._helpers.run(request)
        return pause

    def announce(self) -> None:
        for_futures, for_console = self._coordinator.take_notifications()
        if for_futures or for_console:
            self._notify(for_futures, for_console)
