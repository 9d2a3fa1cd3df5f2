"""All that can happen to a coordinator. ``Coordinator.handle`` takes these."""

import signal
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from mpirun_kit.farm.core.actions import Seen
from mpirun_kit.farm.core.map_items import ItemRun, MapCall
from mpirun_kit.farm.core.shapes import Shape
from mpirun_kit.farm.core.tasks import Task
from mpirun_kit.farm.resume.disk import Disk
from mpirun_kit.farm.resume.stored_items import EarlierItems
from mpirun_kit.farm.wire.messages import Fault, FromAgent, Inputs, ModuleSource, ToMailboxes, Withheld


class FarmEvent(Struct, gc=False):
    """The base of all events."""


# From the caller.


class AddTask(FarmEvent):
    """A task that comes ``after`` others. A wait for a file lasts ``until`` that task ends."""

    task: Task
    after: Sequence[Task] = ()
    until: Task | None = None


class AddModules(FarmEvent):
    """Sources of the user's own modules, for the workers."""

    sources: dict[str, ModuleSource]


class ScriptWaits(FarmEvent):
    """The script is waiting for a result, so it is not about to add a task."""


class CancelTask(FarmEvent):
    """Cancel a task unless it has started, and tell ``sink`` whether that was done."""

    task: Task
    sink: Any


class CancelPending(FarmEvent):
    """Cancel the caller's tasks, and the items of its maps, that have not started."""


class OpenMap(FarmEvent):
    """A call of ``map``, before its items."""

    mapping: MapCall


class ExtendMap(FarmEvent):
    """More items of a map."""

    mapping: MapCall
    run: ItemRun
    names: bytes = b""  # as the journal holds them
    earlier: EarlierItems | None = None


class CloseMap(FarmEvent):
    """A map has no more items."""

    mapping: MapCall


class CancelMap(FarmEvent):
    """Start no more items of a map."""

    mapping: MapCall


class SpawnActor(FarmEvent):
    """Start an actor. Each sender may have ``mailbox`` messages waiting for it."""

    actor: Task
    mailbox: int


class SendMail(FarmEvent):
    """The caller's mail for actors."""

    messages: list[ToMailboxes]


class Withhold(FarmEvent):
    """Other work of this process now has this much of these nodes, and nothing of the others."""

    withheld: dict[int, Withheld]


class OutputUnread(FarmEvent):
    """So many bytes of output wait for their reader."""

    size: int


class Finish(FarmEvent):
    """End once all work has. ``abandons_waits``: the script has failed, so a file that no task makes will not come."""

    abandons_waits: bool = False


class Stop(FarmEvent):
    """End now. Tasks get the signal ``first`` and, if it ``is_graceful``, the time that the user has asked for."""

    error: BaseException
    first: int = signal.SIGTERM
    is_graceful: bool = False
    is_from_outside: bool = False  # a signal asks for it, which may have reached the tasks too


class PassOn(FarmEvent):
    """A signal has come that is meant for the tasks."""

    number: int


# From the transport.


class Reports(FarmEvent):
    """What an agent says."""

    node: int
    messages: Iterable[FromAgent]


class AgentConnected(FarmEvent):
    """An agent that was asked for waits for its settings."""

    node: int


class StartFailed(FarmEvent):
    """No agent has come from these nodes. ``is_alone``: no other node can be the cause."""

    nodes: list[int]
    why: str
    is_alone: bool


class AgentGone(FarmEvent):
    """An agent has ended, or its connection has."""

    node: int
    why: str


# The answers to other blocking requests.


class Sized(FarmEvent):
    """The answer to ``Size``."""

    task: Task
    shape: Shape | Fault


class InputsLoaded(FarmEvent):
    """The answer to ``LoadInputs``."""

    task: Task
    inputs: Inputs | Fault


class Examined(FarmEvent):
    """The answer to ``Examine``: why each result cannot be read, if so, and the files. Commands have their bases."""

    problems: list[str]
    disk: Disk | None = None


class WereSetAside(FarmEvent):
    """The answer to ``SetAside``: what was done."""

    task: Task
    sentences: list[str]


class Looked(FarmEvent):
    """The answer to ``Look``."""

    ticket: int
    seen: Seen


# From the engine.


class Clock(FarmEvent):
    """The time of the events that follow."""

    now: float


class StopTime(FarmEvent):
    """When the farm will be stopped for the end of its job, in seconds since 1970."""

    time: float


class Tick(FarmEvent):
    """Comes a few times a second. ``passed`` is how much of an agent's silence it counts for."""

    passed: float


class Shutdown(FarmEvent):
    """The last event. ``error`` is what has gone wrong outside."""

    error: BaseException | None = None
