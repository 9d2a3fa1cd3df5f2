"""Decides which ready task goes to which node. A pure state machine, with no clock and no I/O."""

from __future__ import annotations

import functools
import itertools
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, Protocol, TypeVar

from mpirun_kit.launch.layout import Need, Room
from mpirun_kit.launch.planning.spread import spread

Claims = tuple[tuple[int, int, int], ...]  # a node, and the CPUs and GPUs taken on it


class Shape(NamedTuple):
    """What a task takes: CPUs and GPUs on one node, or with ``groups`` the layout of an MPI job.

    ``alone`` is 1 for a node to itself and 2 for the whole farm. An ``early`` task has waited for others already.
    """

    cpus: int = 1
    gpus: int = 0
    node: int | None = None
    groups: tuple[Need, ...] = ()
    isolate: bool = False
    alone: int = 0
    early: bool = False
    by_card: bool = False  # an MPI job that keeps to the job card's tasks on each node


class NodeSize(NamedTuple):
    """The farm's share of a node. None sets no limit."""

    cpus: int
    gpus: int = 0
    cores: int | None = None  # that the CPUs lie on
    memory: int | None = None
    tasks: int = 0  # of the job card
    launches: int | None = None  # MPI jobs at a time


SMALL = Shape()
_QUEUED_AHEAD = (Shape(early=True), SMALL)


@functools.lru_cache(maxsize=256)
def early(shape: Shape) -> Shape:
    return shape._replace(early=True)


class Ordered(Protocol):
    order: int


T = TypeVar("T", bound=Ordered)


class Node:
    """``load`` exceeds ``cpus`` by the tasks that its agent has queued ahead."""

    __slots__ = ("alive", "cpus", "gpu_load", "gpus", "index", "launches", "load", "one", "recalled", "size", "threads")

    def __init__(self, index: int, size: NodeSize) -> None:
        self.index, self.size = index, size
        self.cpus, self.gpus = size.cpus, size.gpus
        self.threads = max(0, size.cpus - (size.cores or size.cpus))  # CPUs that share a core with another
        self.load = self.gpu_load = self.launches = 0
        self.alive, self.recalled = True, False
        self.one: Claims = ((index, 1, 0),)

    def room(self, cpus_taken: int = 0, gpus_taken: int = 0) -> Room:
        free = self.cpus - cpus_taken
        threads = max(0, min(free, self.threads))
        return Room(free - threads, max(0, self.gpus - gpus_taken), self.size.memory, self.size.tasks, threads)


def fit(shape: Shape, room: Iterable[tuple[Node, Room]]) -> Claims | None:
    """Where ``shape`` goes, given the room on each node in order of preference. Idle cores come before threads."""
    if shape.groups:
        usable = [(node, free) for node, free in room if free.cpus + free.threads > 0]
        return _fit_launch(shape, sorted(usable, key=lambda entry: entry[0].index))
    on_threads: Claims | None = None
    for node, free in room:
        if (
            free.cpus + free.threads >= shape.cpus
            and (free.gpus or 0) >= shape.gpus
            and shape.node in (None, node.index)
        ):
            if free.cpus >= shape.cpus:
                return ((node.index, shape.cpus, shape.gpus),)
            on_threads = on_threads or ((node.index, shape.cpus, shape.gpus),)
    return on_threads


def _fit_launch(shape: Shape, nodes: list[tuple[Node, Room]]) -> Claims | None:
    """The tightest single node is best. Failing that, the fewest nodes; launchers want them in the job's order."""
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
            taken: dict[int, tuple[int, int]] = {}
            for need, own in zip(shape.groups, spans, strict=True):
                for span in own:
                    taken[span.node] = span.cpu + span.ranks * need.cpus, span.gpu + span.ranks * need.gpus
            used = [choice[position] for position in taken]
            if not shape.gpus or len(used) == 1 or len({node.size.gpus for node, _ in nodes}) == 1:
                return tuple((choice[position][0].index, *counts) for position, counts in taken.items())
            # On unlike nodes, a launcher may be able to reach only each node's first GPUs. So all must be free.
            if all(free.gpus == node.gpus for node, free in used):
                return tuple((choice[at][0].index, cpus, choice[at][0].gpus) for at, (cpus, _) in taken.items())
    return None


class Scheduler(Generic[T]):
    """Tasks start in the order that they became ready, early ones first, and smaller ones fill the gaps.

    Once a farm's worth of later tasks has passed the oldest, room is reserved for it. While only one-CPU tasks are
    ready, each agent is given ``ahead`` more for each slot than it can run.
    """

    def __init__(self) -> None:
        self.nodes: dict[int, Node] = {}
        self.ahead = 1
        self._ready: dict[Shape, deque[T]] = {}
        self._open: OrderedDict[int, Node] = OrderedDict()  # with a free CPU, the longest unused first
        self._cool: OrderedDict[int, Node] = OrderedDict()  # with hardware threads, and a core that is wholly idle
        self._hungry: dict[int, Node] = {}  # whose queue may have room
        self._queued: dict[int, Node] = {}  # with a queue
        self._order, self._turn = itertools.count(1), itertools.count()
        self._newest = self._cpus = 0
        self._overtaken = 0  # how many early tasks have started since the oldest last did
        self._reserved: tuple[T | None, dict[int, tuple[int, int]]] = None, {}

    def set_nodes(self, sizes: dict[int, NodeSize]) -> None:
        """Start again with these nodes, all empty. Ready tasks are kept."""
        self.nodes = {index: Node(index, size) for index, size in sizes.items()}
        self._open, self._hungry, self._queued = OrderedDict(self.nodes), dict(self.nodes), {}
        self._cool = OrderedDict((index, node) for index, node in self.nodes.items() if node.threads)
        self._cpus, self._reserved = sum(node.cpus for node in self.nodes.values()), (None, {})

    def suspend(self) -> None:
        """Hand out nothing until ``set_nodes``."""
        for index in self.nodes:
            self.drop(index)

    def drop(self, index: int) -> None:
        self.nodes[index].alive = False
        self._reserved = None, {}
        for table in (self._open, self._cool, self._hungry, self._queued):
            table.pop(index, None)

    def resize(self, claims: Claims, sign: int) -> None:
        """Take claimed CPUs out of the farm for good, as for an actor, or with ``sign`` 1 give them back."""
        for index, cpus, gpus in claims:
            node = self.nodes[index]
            node.cpus, node.gpus = node.cpus + sign * cpus, node.gpus + sign * gpus
            self._book(node, sign * cpus, sign * gpus)
        self._reserved = None, {}

    @property
    def waiting(self) -> bool:
        return bool(self._ready)

    def idle_nodes(self) -> list[int]:
        """Nodes with a free CPU, when there is nothing left to hand out."""
        return [] if self._ready or self._queued else list(self._open)

    def push(self, task: T, shape: Shape, again: bool = False) -> None:
        """A task is ready. One that comes back ``again`` goes to the front."""
        queue = self._ready.get(shape)
        if queue is None:
            queue = self._ready[shape] = deque()
        if again:
            queue.appendleft(task)
        else:
            task.order = next(self._order)
            queue.append(task)

    def release(self, claims: Claims, launch: bool = False) -> None:
        for index, cpus, gpus in claims:
            self.nodes[index].launches -= launch
            self._book(self.nodes[index], -cpus, -gpus)

    def _book(self, node: Node, cpus: int, gpus: int) -> None:
        node.load += cpus
        node.gpu_load += gpus
        if node.alive:
            index = node.index
            if cpus <= 0:
                self._hungry[index] = node
            if node.load < node.cpus:
                self._open[index] = node
                self._open.move_to_end(index)
            else:
                self._open.pop(index, None)
            if node.threads:
                self._cool.pop(index, None)
                if node.load < node.cpus - node.threads:
                    self._cool[index] = node
            if node.load > node.cpus:
                self._queued[index] = node
            else:
                self._queued.pop(index, None)

    def assign(self) -> Iterator[tuple[T, Claims]]:
        """Hand out what can start. The caller may ``release`` a task's claims at once, but must read to the end."""
        blocked: set[Shape] = set()  # room only shrinks here, so the nodes are searched once for what does not fit
        while self._ready:
            if all(shape in _QUEUED_AHEAD for shape in self._ready):
                for shape in filter(self._ready.__contains__, _QUEUED_AHEAD):
                    yield from self._assign_small(shape)
                return
            if (placed := self._assign_one(blocked)) is None:
                return
            yield placed

    def _assign_small(self, shape: Shape) -> Iterator[tuple[T, Claims]]:
        queue = self._ready[shape]
        while queue and self._open:
            node = next(iter((self._cool or self._open).values()))
            self._book(node, 1, 0)
            yield queue.popleft(), node.one
        while queue and self._hungry and self.ahead:
            share = -(-len(queue) // len(self._hungry))
            node = self._hungry.popitem()[1]
            room = node.cpus * (1 + self.ahead) - node.load
            if room > 0:
                self._book(node, count := min(room, share), 0)
                for task in [queue.popleft() for _ in range(count)]:
                    yield task, node.one
                if count < room and not queue:
                    self._hungry[node.index] = node
        if not queue:
            del self._ready[shape]
        elif self._open:  # some claims were released at once
            yield from self._assign_small(shape)

    def _assign_one(self, blocked: set[Shape]) -> tuple[T, Claims] | None:
        shapes = sorted(self._ready, key=lambda shape: self._ready[shape][0].order)
        oldest, passed = self._ready[shapes[0]][0], self._overtaken >= self._cpus
        for shape in shapes if passed else sorted(shapes, key=lambda shape: not shape.early):
            queue = self._ready[shape]
            held = self._reserved[1] if self._reserved[0] is oldest and queue[0] is not oldest else {}
            if shape not in blocked and (claims := self._fit(shape, held)):
                task = queue.popleft()
                if task is self._reserved[0]:
                    blocked.clear()
                if not queue:
                    del self._ready[shape]
                self._overtaken = 0 if task is oldest else self._overtaken + shape.early
                self._newest = max(self._newest, 0 if shape.early else task.order)
                for index, cpus, gpus in claims:
                    self.nodes[index].launches += bool(shape.groups)
                    self._book(self.nodes[index], cpus, gpus)
                return task, claims
            blocked.add(shape)
            passed = passed or self._newest >= oldest.order + self._cpus
            if passed and queue[0] is oldest and self._reserved[0] is not oldest:
                wanted = self._fit_empty(shape) or ()
                self._reserved = oldest, {index: (cpus, gpus) for index, cpus, gpus in wanted}
        return None

    def _fit(self, shape: Shape, held: dict[int, tuple[int, int]]) -> Claims | None:
        if shape.alone:
            claims = self._fit_empty(shape) or ()
            return None if any(self.nodes[index].load or index in held for index, _, _ in claims) else claims or None
        nodes: Iterable[Node] = self._open.values()
        if not shape.cpus:  # an actor that holds no slot; they take the nodes in turn
            alive = [node.index for node in self.nodes.values() if node.alive]
            return ((alive[next(self._turn) % len(alive)], 0, 0),) if alive else None
        if shape.node is not None:
            nodes = [self._open[shape.node]] if shape.node in self._open else []
        if shape.groups:
            nodes = [node for node in nodes if node.size.launches is None or node.launches < node.size.launches]
        return fit(shape, ((node, _room(node, *held.get(node.index, (0, 0)))) for node in nodes))

    def _fit_empty(self, shape: Shape) -> Claims | None:
        """Where ``shape`` would go if nothing were running, preferring the nodes that are nearest to that."""
        nodes = sorted((node for node in self.nodes.values() if node.alive), key=lambda node: node.load - node.cpus)
        claims = fit(shape, [(node, node.room()) for node in nodes])
        if claims is None or not shape.alone:
            return claims
        first = self.nodes[claims[0][0]]
        others = [node for node in nodes if node is not first] if shape.alone > 1 else []
        return tuple((node.index, node.cpus, node.gpus) for node in (first, *others))

    def misfits(self) -> list[T]:
        """Remove and return the ready tasks that the nodes, as they now are, can never hold."""
        shapes = [shape for shape in self._ready if self._fit_empty(shape) is None]
        return [task for shape in shapes for task in self._ready.pop(shape)]

    def recalls(self) -> list[tuple[int, int]]:
        """Nodes to ask for queued tasks back, and how many, because others have run dry."""
        if not self._open or not self._queued or any(shape in self._ready for shape in _QUEUED_AHEAD):
            return []
        wanted = []
        for node in itertools.islice(self._queued.values(), len(self._open)):
            if not node.recalled:
                node.recalled = True
                wanted.append((node.index, (node.load - node.cpus + 1) // 2))
        return wanted


def _room(node: Node, held_cpus: int, held_gpus: int) -> Room:
    return node.room(node.load + held_cpus, node.gpu_load + held_gpus)
