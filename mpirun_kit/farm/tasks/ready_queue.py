"""Decides which tasks may start, given how the others ended, and on which node. It is free of recursion.

A task *settles* when it and everything that it added have ended. Its dependants wait for that.
"""

import functools
import heapq
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from mpirun_kit.farm.tasks.tasks import (
    DONE,
    WAITING,
    Links,
    NodeLoad,
    NodeShare,
    NodeShares,
    NodeSize,
    Shape,
    Task,
    fit,
)
from mpirun_kit.farm.wire.messages import Withheld
from mpirun_kit.placement.layout import Room

T = TypeVar("T")

SMALL = Shape()
_QUEUED_AHEAD = (Shape(early=True), SMALL)


class Graph:
    """The dependencies between tasks.

    Calls ``ready`` for a task that may run, ``skip`` for one that may not, and ``settled`` last.
    """

    def __init__(
        self, ready: Callable[[Task], None], skip: Callable[[Task], None], settled: Callable[[Task], None]
    ) -> None:
        self._ready, self._skip, self._settled = ready, skip, settled
        self._steps: deque[tuple[Callable[[Task], None], Task]] = deque()
        self._busy = False

    def add(self, task: Task, after: Sequence[Task] = ()) -> None:
        """Enter a waiting task, or give it more to wait for."""
        if after:
            self._link(task, after)
        if (links := task.links) is None or not (links.waits or links.causes):
            self._ready(task)
        elif not links.waits:
            self._do(self._release, task)

    def _link(self, task: Task, after: Sequence[Task]) -> None:
        for before in after:
            if before.settled:
                self._inherit(task, before)
            else:
                own = task.linked()
                other = before.linked()
                own.waits += 1
                own.early = True
                own.before = _with(own.before, before)
                other.dependants = _with(other.dependants, task)

    def adopt(self, parent: Task, children: Sequence[tuple[Task, Sequence[Task], bool]]) -> None:
        """Add a parent's children and follow-ons, each with what it waits for. ``ended(parent)`` must follow."""
        links = parent.linked()
        links.open += len(children) + 1  # so that it cannot settle before ``ended``
        links.children += 1 + sum(not follows for _, _, follows in children)
        stamp = parent.stamp  # it rises as children settle
        steps, release, ready = self._steps, self._release, self._ready
        for task, after, follows in children:
            own = task.links or task.linked()
            task.stamp, own.parent = stamp, parent
            if follows:
                own.waits += 1
                links.follow_ons = _with(links.follow_ons, task)
            if after:
                self._link(task, after)
            if not own.waits:  # it is only a step, since a child that is reused adopts its own in turn
                steps.append((release if after else ready, task))
        self._take_steps()

    def ended(self, task: Task) -> None:
        """Settle a task whose own work has ended, unless it waits for those that it added."""
        if task.links is None:
            task.settled = True
            self._settled(task)
        elif task.links.open:
            self._child_ended(task, task.links, follows=False)
        elif not task.links.dependants:
            self._settle(task)
        else:
            self._do(self._settle, task)

    def _do(self, step: Callable[[Task], None], task: Task) -> None:
        self._steps.append((step, task))
        self._take_steps()

    def _take_steps(self) -> None:
        if not self._busy:
            self._busy = True
            try:
                while self._steps:
                    step, task = self._steps.popleft()
                    step(task)
            finally:
                self._busy = False

    def _inherit(self, task: Task, other: Task) -> None:
        if other.stamp > task.stamp:
            task.stamp = other.stamp
        if not other.ok:
            task.linked().causes = _with(task.linked().causes, other)

    def _one_less(self, task: Task) -> None:
        task.linked().waits -= 1
        if not task.linked().waits:
            self._do(self._release, task)

    def _release(self, task: Task) -> None:
        links = task.linked()
        if task.state != WAITING:  # it was cancelled
            return
        if links.causes and not task.spec.options.always:
            self._skip(task)
            return
        if links.causes:
            retrieve(links.causes)
            links.causes = ()
        self._ready(task)

    def _settle(self, task: Task) -> None:
        links = task.links
        assert links is not None
        task.settled = True
        if links.forward is not None:
            links.forward = links.forward.source
        self._settled(task)
        dependants, parent = links.dependants, links.parent
        links.before = links.dependants = links.inputs = ()
        links.parent = None
        for dependant in dependants:
            if dependant.state == WAITING:
                self._inherit(dependant, task)
                self._one_less(dependant)
        if parent is not None and (parent_links := parent.links) is not None:
            self._inherit(parent, task)
            self._child_ended(parent, parent_links, follows=not parent_links.children)

    def _child_ended(self, parent: Task, links: Links, follows: bool) -> None:
        links.open -= 1
        if not links.open:
            self._do(self._settle, parent)
            return
        if not follows:
            links.children -= 1
        if not follows and not links.children:
            follow_ons, links.follow_ons = links.follow_ons, ()
            causes, stamp = list(links.causes), parent.stamp
            if follow_ons and all(task.spec.options.always for task in follow_ons):
                links.causes = ()  # the follow-ons answer for what failed
            for task in follow_ons:
                task.stamp = max(task.stamp, stamp)
                task.linked().causes = [*task.linked().causes, *causes]
                self._one_less(task)


def _with(tasks: Sequence[Task], task: Task) -> list[Task]:
    grown = tasks if isinstance(tasks, list) else []
    grown.append(task)
    return grown


def retrieve(tasks: Iterable[Task]) -> None:
    """Mark these tasks' failures, and those that led to them, as seen by somebody."""
    todo = list(tasks)
    while todo:
        task = todo.pop()
        if not task.failure_state().retrieved:
            task.failure_state().retrieved = True
            todo += task.links.causes if task.links else ()


def first_cause(task: Task) -> Task:
    """The nearest task before or below this one that did not itself succeed."""
    while task.links and task.links.causes and task.state in (DONE, WAITING):
        task = task.links.causes[-1]
    return task


def waits_for(task: Task, other: Task) -> bool:
    """Whether ``task`` cannot settle before ``other`` has.

    It searches from both ends in turn, so that a long chain on one side costs nothing.
    """
    later, earlier = reached([other], _later), reached([task], _earlier)
    is_whole = True  # a task does not know its children, so the search from that end may miss some
    for after in later:
        if after is task:
            return True
        if is_whole:
            if (before := next(earlier, None)) is None or before is other:
                return before is other
            is_whole = not _has_unlisted_waits(before)
    return False


def _has_unlisted_waits(task: Task) -> bool:
    links = task.links
    return links is not None and bool(links.open or links.waits > sum(not each.settled for each in links.before))


def reached(starts: Iterable[T], step: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """These tasks, and each that any number of steps lead to, once."""
    todo = list(seen := set(starts))
    while todo:
        yield (task := todo.pop())
        for found in step(task):
            if found not in seen:
                seen.add(found)
                todo.append(found)


def _earlier(task: Task) -> Iterable[Task]:
    return task.links.before if task.links else ()


def _later(task: Task) -> Iterator[Task]:
    if (links := task.links) is not None:
        yield from links.dependants
        if (parent := links.parent) is not None:
            yield parent
            follow_ons = parent.linked().follow_ons
            yield from () if task in follow_ons else follow_ons


@functools.lru_cache(maxsize=256)
def early(shape: Shape) -> Shape:
    return shape._replace(early=True)


class _Queue:
    """Ready tasks of about one shape, the highest priority first and then the oldest."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.plain: deque[Task] = deque()  # those of exactly that shape
        self.ranked: list[tuple[int, int, int, Task, Shape]] = []  # a heap of the others
        self.short_of_memory = 0  # tasks up to this order have had to wait for memory

    def __len__(self) -> int:
        return len(self.plain) + len(self.ranked)

    def _ranked_first(self) -> bool:
        return bool(self.ranked) and (not self.plain or self.ranked[0][:2] < (0, self.plain[0].order))

    def head(self) -> tuple[Task, Shape]:
        return self.ranked[0][3:] if self._ranked_first() else (self.plain[0], self.shape)

    def pop(self) -> Task:
        return heapq.heappop(self.ranked)[3] if self._ranked_first() else self.plain.popleft()


class _HeldRoom(NamedTuple):
    """Room that is kept idle for a large task."""

    task: object
    claims: dict[int, NodeShare]


_NO_RESERVATION = _HeldRoom(None, {})


def _queue_for(shape: Shape) -> Shape:
    """The shape of its queue. Sizes of memory within a quarter of each other share one, so that there are few."""
    coarse = max(0, shape.memory.bit_length() - 3)
    return shape._replace(priority=0, memory=shape.memory >> coarse << coarse)


class ReadyQueue:
    """The ready tasks, and the room on each node.

    Tasks start by priority, then early ones first, then in the order that they became ready. Small ones fill gaps.

    Room is reserved for the first in line once a farm's worth of later tasks has passed it, and at once against a lower
    priority. While only one-CPU tasks are ready, each agent is given ``ahead`` more for each slot than it can run.
    A node takes no task until it is revived.
    """

    def __init__(self, sizes: Iterable[NodeSize]) -> None:
        self.nodes = {index: NodeLoad(index, size) for index, size in enumerate(sizes)}
        self.cpus = sum(node.cpus for node in self.nodes.values())
        self.ahead = 1
        self.waited_for_memory = False  # of the task that ``assign`` gave last
        self._ready: dict[Shape, _Queue] = {}
        self._open: OrderedDict[int, NodeLoad] = OrderedDict()  # with a free CPU, the longest unused first
        self._with_idle_core: OrderedDict[int, NodeLoad] = OrderedDict()  # of those that have hardware threads
        self._with_queue_room: OrderedDict[int, NodeLoad] = OrderedDict()  # whose queue may have room
        self._queued: dict[int, NodeLoad] = {}  # with a queue
        self._serial = itertools.count()
        self._turn = itertools.count()
        self._last_order = self._newest = 0
        self._overtaken = 0  # how many early tasks have started since the first in line last did
        self._reserved = _NO_RESERVATION
        self._prioritised = False  # then nothing is queued ahead, where a higher priority could not pass it

    def drop(self, index: int) -> None:
        self.nodes[index].alive = False
        self._reserved = _NO_RESERVATION
        for table in (self._open, self._with_idle_core, self._with_queue_room, self._queued):
            table.pop(index, None)

    def reorder(self) -> None:
        """Take the nodes in their own order, whichever was up first."""
        for table in (self._open, self._with_idle_core, self._with_queue_room):
            for index in sorted(table):
                table.move_to_end(index)

    def revive(self, index: int) -> None:
        node = self.nodes[index]
        node.alive = True
        node.recalled = False
        self._book(node, 0)
        self._reserved = _NO_RESERVATION

    def resize(self, claims: NodeShares, sign: int) -> None:
        """Take claimed CPUs out of the farm for good, as for an actor, or with ``sign`` 1 give them back."""
        for claim in claims:
            node = self.nodes[claim.node]
            node.cpus += sign * claim.cpus
            node.gpus += sign * claim.gpus
            node.gpu_load += sign * claim.gpus
            self._book(node, sign * claim.cpus)
        self._reserved = _NO_RESERVATION

    def withhold(self, index: int, withheld: Withheld) -> None:
        """Leave that much of a node to other work. Nothing is then queued ahead there."""
        node = self.nodes[index]
        node.withhold(withheld)
        self._with_idle_core.pop(index, None)
        self._book(node, 0)
        self._reserved = _NO_RESERVATION

    def set_gpus(self, index: int, count: int) -> None:
        """Take note that a node has fewer GPUs than was thought."""
        node = self.nodes[index]
        node.gpus = count - len(node.withheld.gpus)

    def recall_answered(self, index: int) -> None:
        self.nodes[index].recalled = False

    @property
    def waiting(self) -> bool:
        return bool(self._ready)

    def idle_nodes(self) -> list[int]:
        """Nodes with a free CPU, when there is nothing left to hand out."""
        return [] if self._ready or self._queued else list(self._open)

    def push(self, task: Task, shape: Shape, again: bool = False) -> None:
        """Enter a ready task. One that comes back ``again`` keeps its place in the line."""
        if not again:
            task.order = self._last_order = self._last_order + 1
        key = _queue_for(shape) if shape.priority or shape.memory else shape
        if (queue := self._ready.get(key)) is None:
            queue = self._ready[key] = _Queue(key)
        if key is not shape:
            self._prioritised |= bool(shape.priority)
            heapq.heappush(queue.ranked, (-shape.priority, task.order, next(self._serial), task, shape))
        elif again:
            queue.plain.appendleft(task)
        else:
            queue.plain.append(task)

    def release(self, claims: NodeShares, launches: int = 0) -> None:
        for index, cpus, gpus, memory in claims:
            node = self.nodes[index]
            node.launches -= launches
            node.gpu_load -= gpus
            node.memory_load -= memory
            self._book(node, -cpus)

    def _book(self, node: NodeLoad, cpus: int) -> None:
        node.load += cpus
        if node.alive:
            index = node.index
            if cpus <= 0:
                self._with_queue_room[index] = node
            if node.load < node.cpus:
                self._open[index] = node
                self._open.move_to_end(index)
            else:
                self._open.pop(index, None)
            if node.threads:
                self._with_idle_core.pop(index, None)
                if node.load < node.cpus - node.threads:
                    self._with_idle_core[index] = node
            if node.load > node.cpus and not node.withheld.cpus:
                self._queued[index] = node
            else:
                self._queued.pop(index, None)

    def assign(self) -> Iterator[tuple[Task, NodeShares]]:
        """Hand out what can start. Meanwhile the caller may ``release`` and ``push``, but must read to the end."""
        blocked: set[Shape] = set()  # room only shrinks here, so the nodes are searched once for what does not fit
        while self._ready:
            if not self._prioritised and all(shape in _QUEUED_AHEAD for shape in self._ready):
                self.waited_for_memory = False
                for shape in filter(self._ready.__contains__, _QUEUED_AHEAD):
                    yield from self._assign_small(shape)
                return
            if (placed := self._assign_one(blocked)) is None:
                return
            yield placed

    def _assign_small(self, shape: Shape) -> Iterator[tuple[Task, NodeShares]]:
        queue, with_room = self._ready[shape].plain, self._with_queue_room
        while queue and self._open:
            node = next(iter((self._with_idle_core or self._open).values()))
            self._book(node, 1)
            yield queue.popleft(), node.one
        while queue and with_room and self.ahead:
            share = -(-len(queue) // len(with_room))
            node = with_room.popitem(last=False)[1]
            room = node.cpus * (1 + self.ahead) - node.load
            if room > 0 and not node.withheld.cpus:
                self._book(node, count := min(room, share))
                for task in [queue.popleft() for _ in range(count)]:
                    yield task, node.one
                if count < room:
                    with_room[node.index] = node
        if not queue:
            del self._ready[shape]
        elif self._open:  # some claims were released at once
            yield from self._assign_small(shape)

    def _assign_one(self, blocked: set[Shape]) -> tuple[Task, NodeShares] | None:
        line = [(*queue.head(), queue) for queue in self._ready.values()]
        line.sort(key=lambda entry: (-entry[1].priority, entry[0].order))
        first, first_shape, _ = line[0]
        passed = self._overtaken >= self.cpus
        if not passed:
            line.sort(key=lambda entry: (-entry[1].priority, not entry[1].early))
        for task, shape, queue in line:
            passed = passed or self._newest >= first.order + self.cpus
            outranked = shape.priority < first_shape.priority
            if first_shape in blocked and (passed or outranked) and self._reserved.task is not first:
                self._reserved = _HeldRoom(first, {each.node: each for each in self._fit_empty(first_shape) or ()})
            held = self._reserved.claims if self._reserved.task is first and task is not first else {}
            if shape not in blocked and (claims := self._fit(shape, held)):
                self._take(queue, shape, claims)
                if task is self._reserved.task:
                    self._reserved = _NO_RESERVATION
                    blocked.clear()
                self._overtaken = 0 if task is first else self._overtaken + shape.early
                self._newest = max(self._newest, 0 if shape.early else task.order)
                return task, claims
            if shape not in blocked and self._lacks_only_memory(shape, held):
                queue.short_of_memory = self._last_order
            blocked.add(shape)
        return None

    def _take(self, queue: _Queue, shape: Shape, claims: NodeShares) -> None:
        self.waited_for_memory = queue.pop().order <= queue.short_of_memory
        if not queue:
            del self._ready[queue.shape]
        for claim in claims:
            node = self.nodes[claim.node]
            node.launches += shape.launches
            node.gpu_load += claim.gpus
            node.memory_load += claim.memory
            self._book(node, claim.cpus)

    def _lacks_only_memory(self, shape: Shape, held: dict[int, NodeShare]) -> bool:
        if not shape.memory:
            return False
        groups = tuple(need._replace(memory=0) for need in shape.groups)
        return bool(self._fit(shape._replace(memory=0, groups=groups), held))

    def _fit(self, shape: Shape, held: dict[int, NodeShare]) -> NodeShares | None:
        if shape.alone:
            claims = self._fit_empty(shape) or ()
            return None if any(self.nodes[each.node].load or each.node in held for each in claims) else claims or None
        nodes: Iterable[NodeLoad] = self._open.values()
        if not shape.cpus:  # an actor that holds no slot; they take the nodes in turn
            alive = [node.index for node in self.nodes.values() if node.alive]
            return (NodeShare(alive[next(self._turn) % len(alive)], 0),) if alive else None
        if shape.node is not None:
            nodes = [self._open[shape.node]] if shape.node in self._open else []
        if shape.groups:
            nodes = [node for node in nodes if node.can_launch(shape.launches)]
        return fit(shape, ((node, _room(node, held.get(node.index))) for node in nodes))

    def _fit_empty(self, shape: Shape) -> NodeShares | None:
        """Where ``shape`` would go if nothing were running, preferring the nodes that are nearest to that."""
        nodes = sorted((node for node in self.nodes.values() if node.alive), key=lambda node: node.load - node.cpus)
        claims = fit(shape, [(node, node.room()) for node in nodes])
        if claims is None or not shape.alone:
            return claims
        first = self.nodes[claims[0].node]
        return (NodeShare(first.index, first.cpus, first.gpus),)

    def _could_fit(self, shape: Shape) -> bool:
        return bool(fit(shape, ((node, node.room()) for node in self.nodes.values() if node.alive)))

    @property
    def has_unschedulable(self) -> bool:
        """Whether ``take_unschedulable`` would find any."""
        return not all(self._could_fit(queue.head()[1]) for queue in self._ready.values())

    def take_unschedulable(self) -> list[Task]:
        """Remove and return ready tasks, from the heads of their lines, that the nodes as they are can never hold."""
        found = []
        for queue in list(self._ready.values()):
            fits = functools.cache(self._could_fit)
            while queue and not fits(queue.head()[1]):
                found.append(queue.pop())
            if not queue:
                del self._ready[queue.shape]
        return found

    def recalls(self) -> list[tuple[int, int]]:
        """Nodes to ask for queued tasks back, and how many: others have run dry, or priorities must be kept."""
        if not self._queued:
            return []
        if not self._prioritised and (not self._open or any(shape in self._ready for shape in _QUEUED_AHEAD)):
            return []
        wanted = []
        for node in itertools.islice(self._queued.values(), None if self._prioritised else len(self._open)):
            if not node.recalled:
                node.recalled = True
                queued = node.load - node.cpus
                wanted.append((node.index, queued if self._prioritised else (queued + 1) // 2))
        return wanted


def _room(node: NodeLoad, held: NodeShare | None) -> Room:
    if held is None:
        return node.room(node.load, node.gpu_load, node.memory_load)
    return node.room(node.load + held.cpus, node.gpu_load + held.gpus, node.memory_load + held.memory)
