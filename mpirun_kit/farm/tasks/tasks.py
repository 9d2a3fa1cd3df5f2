"""A task as the coordinator holds it: its states, its attempts, and what it takes of a node.

The garbage collector would walk a million of them again and again, so they are hidden from it. A task's cycles (through
its sink, parent and dependants) must therefore be broken when it settles, or when the farm ends before it has.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct

from mpirun_kit.farm.state.fingerprint import Basis
from mpirun_kit.farm.state.records import Add, Data, Stamps, Trace
from mpirun_kit.farm.tasks.shell_setup import ShellSetup
from mpirun_kit.farm.wire.blobs import Packed
from mpirun_kit.farm.wire.messages import CHUNK, LAUNCH, WAIT, Fault, Observed, Options, Withheld
from mpirun_kit.placement.allocation import Pool
from mpirun_kit.placement.layout import Need, Room, spread

if TYPE_CHECKING:
    from mpirun_kit.farm.state.file_index import Disk
    from mpirun_kit.watch.watcher import Watch

WAITING = "waiting"  # for other tasks
CHECKING = "checking"  # for a blocking request: its files are looked at, its inputs loaded, or its size worked out
READY = "ready"  # for room
RUNNING = "running"  # an agent has it
DONE, FAILED, SKIPPED, CANCELLED = "done", "failed", "skipped", "cancelled"
UNSTARTED = (WAITING, CHECKING, READY)

_MOVES = {
    WAITING: {CHECKING, READY, DONE, FAILED, SKIPPED, CANCELLED},
    CHECKING: {WAITING, CHECKING, READY, DONE, FAILED, CANCELLED},
    READY: {RUNNING, FAILED, CANCELLED},
    RUNNING: {CHECKING, READY, DONE, FAILED, CANCELLED},
}
NOW = 1 << 62  # the stamp of work done in this run, which is later than any record


class NodeShare(NamedTuple):
    """What a task takes of one node."""

    node: int
    cpus: int
    gpus: int = 0
    memory: int = 0


NodeShares = tuple[NodeShare, ...]


class Shape(NamedTuple):
    """What a task takes: CPUs, GPUs and memory on one node, or with ``groups`` the layout of an MPI job."""

    cpus: int = 1
    gpus: int = 0
    memory: int = 0
    priority: int = 0
    node: int | None = None
    groups: tuple[Need, ...] = ()
    isolate: bool = False
    alone: bool = False  # it has a node to itself
    early: bool = False  # it has waited for other tasks already
    by_card: bool = False  # an MPI job that keeps to the job card's tasks on each node
    bulky: bool = False  # its arguments are too large to wait in an agent's queue
    is_watched: bool = False  # an MPI job that has the watch's helpers beside it

    @property
    def launches(self) -> int:
        """How many it makes on each of its nodes."""
        return 1 + self.is_watched if self.groups else 0


class NodeSize(NamedTuple):
    """The farm's share of a node. None sets no limit."""

    cpus: int
    gpus: int = 0
    cores: int | None = None  # that the CPUs lie on
    memory: int | None = None
    tasks: int = 0  # of the job card
    launches: int | None = None  # MPI jobs at a time


class InUse(NamedTuple):
    """What a node's attempts have claimed. ``slots`` are those that its agent has named so far."""

    slots: frozenset[int] = frozenset()
    cpus: int = 0
    gpus: int = 0
    memory: int = 0


class NodeLoad:
    """A node's size, and what is taken of it.

    ``load`` exceeds ``cpus`` by the tasks that its agent has queued ahead.
    """

    def __init__(self, index: int, size: NodeSize) -> None:
        self.index, self.size = index, size
        self.cpus, self.gpus = size.cpus, size.gpus
        self.threads = self._threads_without(frozenset())  # CPUs that share a core with another
        self.load = self.gpu_load = self.memory_load = self.launches = 0
        self.withheld = Withheld()  # taken off ``cpus`` and ``gpus`` already
        self.alive = False
        self.recalled = False
        self.one: NodeShares = (NodeShare(index, 1),)

    def _threads_without(self, slots: frozenset[int]) -> int:
        cores = self.size.cores or self.size.cpus
        return max(0, self.size.cpus - cores) - sum(slot >= cores for slot in slots)

    def withhold(self, withheld: Withheld) -> None:
        """Leave that much to other work, in place of what was withheld before."""
        self.cpus += len(self.withheld.cpus) - len(withheld.cpus)
        self.gpus += len(self.withheld.gpus) - len(withheld.gpus)
        self.threads = self._threads_without(withheld.cpus)
        self.withheld = withheld

    def room(self, cpus_taken: int = 0, gpus_taken: int = 0, memory_taken: int = 0) -> Room:
        free = self.cpus - cpus_taken
        threads = max(0, min(free, self.threads))
        memory = self.size.memory and max(0, self.size.memory - self.withheld.memory - memory_taken)
        return Room(free - threads, max(0, self.gpus - gpus_taken), memory, self.size.tasks, threads)

    def can_launch(self, count: int) -> bool:
        return self.size.launches is None or not self.launches or self.launches + count <= self.size.launches

    def has_room_for(self, shape: Shape) -> bool:
        return bool(fit(shape, [(self, self.room(self.load, self.gpu_load, self.memory_load))]))


def fit(shape: Shape, room: Iterable[tuple[NodeLoad, Room]]) -> NodeShares | None:
    """Where ``shape`` goes, given the room on each node in order of preference. Idle cores come before threads."""
    if shape.groups:
        usable = [(node, free) for node, free in room if free.cpus + free.threads > 0]
        return _fit_launch(shape, sorted(usable, key=lambda entry: entry[0].index))
    on_threads: NodeShares | None = None
    for node, free in room:
        if (
            free.cpus + free.threads >= shape.cpus
            and (free.gpus or 0) >= shape.gpus
            and (free.memory is None or free.memory >= shape.memory)
            and shape.node in (None, node.index)
        ):
            claims = (NodeShare(node.index, shape.cpus, shape.gpus, shape.memory),)
            if free.cpus >= shape.cpus:
                return claims
            on_threads = on_threads or claims
    return on_threads


def _fit_launch(shape: Shape, nodes: list[tuple[NodeLoad, Room]]) -> NodeShares | None:
    """Place an MPI job on the tightest single node, or else on the fewest, in the job's order as launchers want."""
    if sum(free.cpus + free.threads for _, free in nodes) < shape.cpus:
        return None
    on_cores = [(node, free._replace(threads=0)) for node, free in nodes]
    tightest = sorted((entry for entry in on_cores if entry[1].cpus >= shape.cpus), key=lambda entry: entry[1].cpus)
    roomy = sorted(on_cores, key=lambda entry: -entry[1].cpus)
    totals = itertools.accumulate(free.cpus for _, free in roomy)
    enough = next((count for count, total in enumerate(totals, 1) if total >= shape.cpus), len(roomy))
    fewest = sorted(roomy[:enough], key=lambda entry: entry[0].index)
    for choice in (*([entry] for entry in tightest[:8]), fewest, nodes):
        if spans := spread(shape.groups, [free for _, free in choice], shape.isolate, shape.by_card):
            taken: dict[int, NodeShare] = {}
            for need, own in zip(shape.groups, spans, strict=True):
                for span in own:
                    taken[span.node] = NodeShare(
                        node=choice[span.node][0].index,
                        cpus=span.cpu + span.ranks * need.cpus,
                        gpus=span.gpu + span.ranks * need.gpus,
                        memory=span.ranks * need.memory + (taken[span.node].memory if span.node in taken else 0),
                    )
            used = [choice[position] for position in taken]
            if not shape.gpus or len(used) == 1 or len({node.size.gpus for node, _ in nodes}) == 1:
                return tuple(taken.values())
            # On unlike nodes, a launcher may be able to reach only each node's first GPUs. So all must be free.
            if all(free.gpus == node.gpus for node, free in used):
                return tuple(claim._replace(gpus=choice[position][0].gpus) for position, claim in taken.items())
    return None


class TaskSpec:
    """What many tasks have in common. ``shape`` is None for an MPI job that has yet to be sized."""

    __slots__ = ("file", "has_blobs", "kind", "needs_preparing", "options", "plain_options", "setup", "shape", "watch")

    def __init__(
        self,
        kind: str,
        options: Options,
        shape: Shape | None = None,
        file: str = "",
        watch: Watch | None = None,
        setup: ShellSetup | None = None,
    ) -> None:
        self.setup = setup
        self.kind, self.options, self.file = kind, options, file
        self.plain_options = tuple(options)  # which pickles faster
        self.has_blobs = any(type(each[-1]) is not bytes for each in options.module_settings)
        self.watch = watch  # the caller's, to pause the agents' copies and hear their verdicts
        self.shape = shape or (None if kind == LAUNCH else shape_of(options))
        self.needs_preparing = bool(options.inputs or options.outputs or kind == WAIT or self.shape is None)


def shape_of(options: Options, bulky: bool = False) -> Shape:
    return Shape(options.cpus, options.gpus, options.memory, options.priority, bulky=bulky)


@functools.lru_cache(maxsize=256)
def _shared_spec(kind: str, options: Options, bulky: bool) -> TaskSpec:
    return TaskSpec(kind, options, None if kind == LAUNCH else shape_of(options, bulky))


def spec_of(kind: str, payload: Any, options: Options, watch: Watch | None = None) -> TaskSpec:
    bulky = type(payload) is tuple and not (type(payload[0]) is type(payload[1]) is bytes)
    if options.watch:
        return TaskSpec(kind, options, None if kind == LAUNCH else shape_of(options, bulky), watch=watch)
    return _shared_spec(kind, options, bulky)  # type: ignore[arg-type]  # without a watch it has a hash


class OnDisk(NamedTuple):
    """A large result, which only the state folder holds."""

    data: Data


class Links(Struct, eq=False, gc=False):
    """A task's place in a graph. To save memory, plain tasks have none, and no empty list is made."""

    waits: int = 0  # tasks before it that have not settled
    early: bool = False  # it had to wait for one, so it goes ahead of work that has not begun
    inputs: Sequence[Task] = ()  # those whose results are its arguments
    before: Sequence[Task] = ()  # those that it has had to wait for
    dependants: Sequence[Task] = ()
    causes: Sequence[Task] = ()  # tasks before or below it that did not succeed
    parent: Task | None = None
    children: int = 0  # that have not settled
    open: int = 0  # those and follow-ons
    follow_ons: Sequence[Task] = ()
    forward: Task | None = None  # the task whose result it returned as its own
    files: Stamps | None = None  # its input files, as they were when it became ready
    outputs: Stamps | None = None  # the same, and once it has succeeded as it left them
    since: float = 0  # when the first attempt at this same work began, in this run or an earlier one


class FailureState(Struct, eq=False):
    """What has gone wrong with a task. Most have none."""

    tries: int = 0
    crashes: int = 0  # deaths of a node or agent that it was present at
    free_retries: int = 0  # kills for memory that were another task's doing
    copies: int = 0
    early_starts: int = 0  # attempts that lacked a file whose maker had to run again
    fault: Fault | None = None
    host: str = ""
    retrieved: bool = False


class Task(Struct, eq=False, gc=False):
    """One unit of a farm's work.

    ``key`` is its identity across runs. ``stamp`` is the journal position of the newest work that it rests on.
    """

    spec: TaskSpec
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
    value: Packed | OnDisk | None = None
    sink: Any = None  # whoever waits for it. The core only hands it back in notifications
    links: Links | None = None
    failure: FailureState | None = None
    record: Add | None = None  # for the journal, where it has more to say than of a line
    basis: Basis | None = None  # of its fingerprint. ``digest`` is the part that is its own
    disk: Disk | None = None  # with the files of its stored result
    trace: Trace | None = None  # of its last attempt, or of the result that no longer holds
    began: float = 0  # when its last attempt was handed out. If it is reused, when that work first began
    is_unexamined: bool = False  # it is in line for the rest of its fingerprint
    is_reused: bool = False
    is_read: bool = False  # the script has asked for its result

    def move(self, state: str) -> None:
        """The one place where a task changes state."""
        if state not in _MOVES.get(self.state, ()):
            raise AssertionError(f"{self!r} cannot become {state}")
        self.state = state

    def linked(self) -> Links:
        if self.links is None:
            self.links = Links()
        return self.links

    def failure_state(self) -> FailureState:
        if self.failure is None:
            self.failure = FailureState()
        return self.failure

    @property
    def ok(self) -> bool:
        """Whether it and all that it added succeeded."""
        return self.state == DONE and not (self.links and self.links.causes)

    @property
    def source(self) -> Task:
        """The task that holds this one's result."""
        return self.links.forward if self.links and self.links.forward else self

    @property
    def is_chunk(self) -> bool:
        return self.spec.kind == CHUNK

    def __repr__(self) -> str:
        return f"<task {self}: {self.state}>"

    def __str__(self) -> str:
        return f"{self.spec.file}:{self.line}" if self.line else self.name


class Place(Struct, gc=False):
    """Where and when an attempt ran, and what it used."""

    end: float
    start: float = 0
    node: str = ""
    slot: int = 0
    places: dict[str, list[int]] | None = None
    peak: int = 0
    cpu: float = 0
    waited: str = ""


class MpiAttempt(Struct, eq=False):
    """An attempt at an MPI task. It holds slots, then runs, and then waits to hear from its nodes."""

    pools: dict[int, Pool] = {}
    slots: dict[int, list[int]] = {}
    unheard: set[int] = set()
    end: tuple[Place, Fault | None] | None = None
    observed: Observed | None = None
    lost_node: int | None = None


class Attempt(Struct, eq=False, gc=False):
    """One handing of a task to an agent."""

    task: Task
    claims: NodeShares
    waited: str = ""
    place: Place | None = None  # once it is known to have started
    launch: MpiAttempt | None = None
    verdict: str = "progressing"
