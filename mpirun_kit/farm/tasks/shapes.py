"""What tasks take and what nodes offer, and where the one fits into the other."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from mpirun_kit.farm.wire.messages import Withheld
from mpirun_kit.placement.layout import Need, Room, spread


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
