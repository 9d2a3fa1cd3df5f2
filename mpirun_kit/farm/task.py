"""A task, as the coordinator holds it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from mpirun_kit.farm.protocol import Fault, Options
from mpirun_kit.farm.scheduler import SMALL, Shape

if TYPE_CHECKING:
    from mpirun_kit.process.watch import Watch

WAITING, READY, DONE, FAILED, SKIPPED, CANCELLED = "waiting", "ready", "done", "failed", "skipped", "cancelled"
NOW = 1 << 62  # the stamp of work done in this run, which is later than any record


class Sink(Protocol):
    """Whoever waits for a task."""

    def began(self) -> None: ...
    def settled(self, task: Task) -> None: ...
    def abandoned(self, error: BaseException) -> None: ...


class Kind:
    """What many tasks have in common."""

    __slots__ = ("file", "kind", "options", "shape", "watch")

    def __init__(self, kind: str, options: Options, shape: Shape | None = None, file: str = "") -> None:
        self.kind, self.options, self.file = kind, options, file
        self.watch: Watch | None = None  # the caller's, to pause the agents' copies and hear their verdicts
        self.shape = shape or (SMALL if (options.cpus, options.gpus) == (1, 0) else Shape(options.cpus, options.gpus))


class Links:
    """A task's place in a graph. Plain tasks have none, to save memory."""

    __slots__ = (
        "causes",
        "children",
        "dependants",
        "early",
        "follow_ons",
        "forward",
        "inputs",
        "open",
        "parent",
        "waits",
    )

    def __init__(self) -> None:
        self.waits = 0  # tasks before it that have not settled
        self.early = False  # it had to wait for one, so it goes ahead of work that has not begun
        self.inputs: list[Task] = []  # those whose results are its arguments
        self.dependants: list[Task] = []
        self.causes: list[Task] = []  # tasks before or below it that did not succeed
        self.parent: Task | None = None
        self.children = self.open = 0  # unsettled children; those and follow-ons
        self.follow_ons: list[Task] = []
        self.forward: Task | None = None  # the task whose result it returned as its own


class Trouble:
    """What has gone wrong with a task. Most have none."""

    __slots__ = ("copies", "fault", "host", "retrieved", "strikes", "tries")

    def __init__(self) -> None:
        self.tries = self.strikes = self.copies = 0
        self.fault: Fault | None = None
        self.host = ""
        self.retrieved = False


class Task:
    """``key`` is its identity across runs. ``stamp`` is the journal position of the newest work that it rests on."""

    __slots__ = (
        "attempts",
        "digest",
        "id",
        "key",
        "kind",
        "line",
        "links",
        "name",
        "order",
        "payload",
        "settled",
        "sink",
        "stamp",
        "state",
        "trouble",
        "value",
    )

    def __init__(self, kind: Kind, payload: Any, key: str, name: str, digest: str = "", line: int = 0) -> None:
        self.kind, self.payload, self.key, self.name, self.digest, self.line = kind, payload, key, name, digest, line
        self.id = self.order = self.stamp = 0
        self.state, self.settled = WAITING, False
        self.attempts: tuple[int, ...] = ()
        self.value: bytes | None = None
        self.sink: Sink | None = None
        self.links: Links | None = None
        self.trouble: Trouble | None = None

    def linked(self) -> Links:
        if self.links is None:
            self.links = Links()
        return self.links

    def troubled(self) -> Trouble:
        if self.trouble is None:
            self.trouble = Trouble()
        return self.trouble

    @property
    def ok(self) -> bool:
        """Whether it and all that it added succeeded."""
        return self.state == DONE and not (self.links and self.links.causes)

    @property
    def source(self) -> Task:
        """The task that holds this one's result."""
        return self.links.forward if self.links and self.links.forward else self

    def __str__(self) -> str:
        return f"{self.kind.file}:{self.line}" if self.line else self.name
