"""The order in which the scheduler starts tasks."""

from types import SimpleNamespace
from unittest import mock

import pytest

from mpirun_kit.farm.tasks.ready_queue import SMALL, ReadyQueue
from mpirun_kit.farm.tasks.tasks import NodeSize, Shape
from mpirun_kit.placement.layout import Need


class Item:
    order = 0


def queue_of(*sizes):
    scheduler = ReadyQueue(sizes)
    for node in range(len(sizes)):
        scheduler.revive(node)
    return scheduler


def test_a_members_post_step_starts_when_the_member_ends():
    scheduler, members = queue_of(NodeSize(4)), [Item() for _ in range(200)]
    for member in members:
        scheduler.push(member, Shape(4))
    for member in members:
        [(started, claims)] = scheduler.assign()
        scheduler.push(post := Item(), Shape(early=True))
        scheduler.release(claims)
        [(following, claims)] = scheduler.assign()
        scheduler.release(claims)
        assert (started, following) == (member, post)


@pytest.mark.parametrize("small", [SMALL, Shape(early=True)])
def test_small_tasks_fill_gaps_but_never_starve_a_large_one(small):
    scheduler, large, running, passed = queue_of(NodeSize(4), NodeSize(4)), Item(), [], 0
    scheduler.ahead = 0
    for _ in range(6):
        scheduler.push(Item(), SMALL)
    running += scheduler.assign()
    scheduler.push(large, Shape(6, groups=(Need(3, 2),)))
    while large not in dict(running):
        scheduler.push(Item(), small)
        scheduler.push(Item(), small)
        running += (placed := list(scheduler.assign()))
        passed += len(placed)
        assert passed < 20
        if large not in dict(running):
            scheduler.release(running.pop(0)[1])
    assert passed > 2
    assert sorted(claim.cpus for claim in dict(running)[large]) == [2, 4]


def test_a_task_that_must_wait_does_not_cost_a_search_of_the_nodes_for_each_one_that_passes():
    scheduler = queue_of(*[NodeSize(8)] * 100)
    for shape, count in ((Shape(), 100), (Shape(alone=1), 1), (Shape(), 500)):
        for _ in range(count):
            scheduler.push(SimpleNamespace(), shape)
    with mock.patch.object(scheduler, "_fit_empty", wraps=scheduler._fit_empty) as search:
        assert len(list(scheduler.assign())) == 600
    assert search.call_count <= 2


def test_a_stream_of_small_reservations_never_starves_a_large_one():
    scheduler, large, running = queue_of(NodeSize(4, memory=100)), Item(), []
    scheduler.push(Item(), Shape(memory=30))
    running += scheduler.assign()
    scheduler.push(large, Shape(memory=90))
    for _ in range(20):
        scheduler.push(Item(), Shape(memory=30))
        running += scheduler.assign()
        if large in dict(running):
            break
        assert sum(claims[0].memory for _, claims in running) <= 100
        if len(running) > 1 or scheduler._reserved.task is not None:
            scheduler.release(running.pop(0)[1])
    assert [task for task, _ in running] == [large]


def test_a_higher_priority_starts_first_and_has_room_kept_for_it():
    scheduler, urgent, wide = queue_of(NodeSize(2)), Item(), Item()
    for task, shape in ((Item(), SMALL), (Item(), SMALL), (urgent, Shape(priority=1))):
        scheduler.push(task, shape)
    (first, one), (_, other) = scheduler.assign()
    scheduler.push(wide, Shape(2, priority=1))
    scheduler.release(one)
    assert (first, list(scheduler.assign())) == (urgent, [])
    scheduler.release(other)
    assert [task for task, _ in scheduler.assign()] == [wide]
