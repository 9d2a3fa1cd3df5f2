"""A task and its attempts, as the coordinator holds them.

The garbage collector would walk a million of them again and again, so they are hidden from it. A task's cycles (through
its sink, parent and dependants) must therefore be broken when it settles, or when the farm ends before it has.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from msgspec import Struct

from mpirun_kit.farm.protocol import Fault, Options
from mpirun_kit.farm.scheduler import SMALL, Claims, Shape

if TYPE_CHECKING:
    from mpirun_kit.process.watch import Watch

WAITING, READY, DONE, FAILED, SKIPPED, CANCELLED = "waiting", "ready", "done", "failed", "skipped", "cancelled"
NOW = 1 << 62  # the stamp of work done in this run, which is later than any record

Pools = dict[int, tuple[int, list[int], list[int]]]  # for each node: its slots in all, and the CPUs and GPUs set aside


class Sink(Protocol):
    """Whoever waits for a task."""

    def began(self) -> None: ...
    def settled(self, task: Task) -> None: ...
    def abandoned(self, error: BaseException) -> None: ...


class Kind:
    """What many tasks have in common."""

    __slots__ = ("file", "kind", "options", "plain_options", "shape", "watch")

    def __init__(self, kind: str, options: Options, shape: Shape | None = None, file: str = "") -> None:
        self.kind, self.options, self.file = kind, options, file
        self.plain_options = tuple(options)  # which pickles faster
        self.watch: Watch | None = None  # the caller's, to pause the agents' copies and hear their verdicts
        self.shape = shape or (SMALL if (options.cpus, options.gpus) == (1, 0) else Shape(options.cpus, options.gpus))


class Links(Struct, eq=False, gc=False):
    """A task's place in a graph. To save memory, plain tasks have none, and no empty list is made."""

    waits: int = 0  # tasks before it that have not settled
    early: bool = False  # it had to wait for one, so it goes ahead of work that has not begun
    inputs: Sequence[Task] = ()  # those whose results are its arguments
    dependants: Sequence[Task] = ()
    causes: Sequence[Task] = ()  # tasks before or below it that did not succeed
    parent: Task | None = None
    children: int = 0  # that have not settled
    open: int = 0  # those and follow-ons
    follow_ons: Sequence[Task] = ()
    forward: Task | None = None  # the task whose result it returned as its own


class Trouble(Struct, eq=False):
    """What has gone wrong with a task. Most have none."""

    tries: int = 0
    strikes: int = 0
    copies: int = 0
    fault: Fault | None = None
    host: str = ""
    retrieved: bool = False


class Task(Struct, eq=False, gc=False):
    """``key`` is its identity across runs. ``stamp`` is the journal position of the newest work that it rests on."""

    kind: Kind
    payload: Any
    key: str
    name: str
    digest: str = ""
    line: int = 0
    id: int = 0
    order: int = 0
    stamp: int = 0
    state: str = WAITING
    settled: bool = False
    attempts: tuple[int, ...] = ()
    value: bytes | None = None
    sink: Sink | None = None
    links: Links | None = None
    trouble: Trouble | None = None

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

    def __repr__(self) -> str:
        return f"<task {self}: {self.state}>"

    def __str__(self) -> str:
        return f"{self.kind.file}:{self.line}" if self.line else self.name


class Place(NamedTuple):
    """Where and when an attempt ran."""

    end: float
    start: float = 0
    node: str = ""
    slot: int = 0
    places: dict[str, list[int]] | None = None


class Attempt(Struct, eq=False, gc=False):
    task: Task
    claims: Claims
    place: Place | None = None  # once it is known to have started
    pools: Pools | None = None  # of an MPI task: the slots that each node has set aside
    doubt: tuple[set[int], Place, Fault] | None = None  # a failure that may be a dead node's doing
    verdict: str = "progressing"
