"""Which tasks may start, given how the others ended. Pure, and free of recursion.

A task *settles* when it and everything that it added have ended. Its dependants wait for that.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from mpirun_kit.farm.tasks.tasks import DONE, WAITING, Links, Task

T = TypeVar("T")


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
