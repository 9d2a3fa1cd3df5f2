"""The real coordinator, driven by simulated agents through random graphs, failures and restarts."""

import itertools
import pickle
import random
import tempfile
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpirun_kit.farm import recovery
from mpirun_kit.farm.coordinator import Coordinator, Policy
from mpirun_kit.farm.ledger import Listener
from mpirun_kit.farm.protocol import SHELL, Fault, Options
from mpirun_kit.farm.scheduler import SMALL, NodeSize, Scheduler, Shape
from mpirun_kit.farm.state.journal import Journal
from mpirun_kit.farm.task import Kind, Task
from mpirun_kit.launch.layout import Need


class Simulation:
    """One run. Each agent starts its queue in order as room allows, as the real one does."""

    def __init__(self, folder, sizes, graph, chance, succeeded):
        self.sizes, self.graph, self.chance, self.succeeded = sizes, graph, chance, succeeded
        self.journal = Journal(folder)
        self.farm = Coordinator(
            self.journal, Listener(), Policy(), lambda kind, _, options: Kind(kind, options), None, None
        )
        self.tasks = []
        for number, (options, after, _) in enumerate(graph):
            self.tasks.append(Task(Kind(SHELL, options), number, f"task{number}", f"task{number}"))
            self.farm.ledger.add(self.tasks[-1], [self.tasks[each] for each in after])
        self.start_agents()

    def start_agents(self):
        self.queued, self.running = {n: [] for n in self.sizes}, {n: [] for n in self.sizes}
        self.farm.nodes_up({n: f"n{n}" for n in self.sizes}, self.sizes)

    def free(self, node):
        return [self.sizes[node][i] - sum(options[i] for _, _, options in self.running[node]) for i in (0, 1)]

    def exchange(self):
        while True:
            self.farm.dispatch()
            for node, queue in self.queued.items():
                self.advance(node, queue)
            if not self.farm.outbox:
                return
            for node, messages in [self.farm.outbox.popitem() for _ in list(self.farm.outbox)]:
                queue = self.queued[node]
                for message in messages:
                    if message[0] == "run":
                        queue.append((message[1], message[3], message[4]))
                        self.advance(node, queue)
                        assert not queue or message[4][:2] == (1, 0), "only one-CPU tasks may be queued ahead"
                    else:
                        back = [queue.pop()[0] for _ in range(min(message[1], len(queue)))]
                        self.farm.receive(node, [("back", back, True)])

    def advance(self, node, queue):
        while queue and all(have >= need for have, need in zip(self.free(node), queue[0][2], strict=False)):
            self.running[node].append(entry := queue.pop(0))
            options, after, _ = self.graph[entry[1]]
            assert all(self.tasks[each].settled and (options.always or each in self.succeeded) for each in after), (
                "early"
            )
            if entry[1] in self.succeeded:  # only a task that follows a failure may find that one has run again
                assert any(map(self.follows_a_failure, after)), "finished work ran again"

    def follows_a_failure(self, number):
        _, after, fails = self.graph[number]
        return fails or any(map(self.follows_a_failure, after))

    def assert_no_idle_slot(self):
        scheduler = self.farm.scheduler
        for node in self.sizes if scheduler._reserved[0] is None else ():
            cpus, gpus = self.free(node)
            assert not any(shape.cpus <= cpus and shape.gpus <= gpus for shape in scheduler._ready if not shape.alone)
            assert not cpus or not any(self.queued.values())

    def step(self):
        self.exchange()
        self.assert_no_idle_slot()
        if self.farm.idle:
            return False
        if self.chance.random() < 0.03:
            recovery.lose_all(self.farm, None)
            self.start_agents()
            return True
        node = self.chance.choice([node for node in self.sizes if self.running[node]])  # none would be a deadlock
        attempt, number, _ = self.running[node].pop(self.chance.randrange(len(self.running[node])))
        fault = Fault("exit", "failed", 1) if self.graph[number][2] else None
        self.succeeded.update(() if fault else [number])
        self.advance(node, self.queued[node])
        end, value = 1.0 + self.chance.choice([0.001, 5]), pickle.dumps(number)
        self.farm.receive(node, [("ended", attempt, [0], 1.0, end, fault, value, None)])
        self.journal.flush()
        return True


@settings(max_examples=150)
@given(st.integers(0, 10**9))
def test_nothing_is_overbooked_lost_early_or_idle(seed):
    chance = random.Random(seed)
    sizes = {node: NodeSize(chance.randint(1, 6), chance.randint(0, 2)) for node in range(chance.randint(1, 4))}
    graph, expected = [], []
    for number in range(chance.randint(1, 60)):
        cpus, gpus = chance.choice(list(sizes.values()))[:2] if chance.random() < seed % 3 / 4 else (1, 0)
        options = Options(
            chance.randint(1, cpus), chance.randint(0, gpus), retries=chance.randint(0, 1), always=chance.random() < 0.1
        )
        after, fails = chance.sample(range(number), min(number, chance.choice([0, 0, 0, 1, 3]))), chance.random() < 0.08
        graph.append((options, after, fails))
        blocked = not options.always and any(expected[each] != "done" for each in after)
        expected.append("skipped" if blocked else "failed" if fails else "done")
    succeeded = set()
    with tempfile.TemporaryDirectory() as folder:
        for limit in (chance.randint(0, 30), chance.randint(0, 30), None):  # two runs are cut short
            run = Simulation(folder, sizes, graph, chance, succeeded)
            try:
                for _ in itertools.islice(iter(run.step, False), limit):
                    pass
            finally:
                run.journal.close()
    assert [task.state for task in run.tasks] == expected
    results = {number: pickle.loads(task.value) for number, task in enumerate(run.tasks) if task.value}
    assert results == {number: number for number, state in enumerate(expected) if state == "done"}


class Item:
    order = 0


def test_a_members_post_step_starts_when_the_member_ends():
    scheduler, members = Scheduler(), [Item() for _ in range(200)]
    scheduler.set_nodes({0: NodeSize(4)})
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
    scheduler, large, running, passed = Scheduler(), Item(), [], 0
    scheduler.set_nodes({0: NodeSize(4), 1: NodeSize(4)})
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
    assert sorted(cpus for _, cpus, _ in dict(running)[large]) == [2, 4]


def test_a_task_that_must_wait_does_not_cost_a_search_of_the_nodes_for_each_one_that_passes():
    scheduler = Scheduler()
    scheduler.set_nodes(dict.fromkeys(range(100), NodeSize(8)))
    for shape, count in ((Shape(), 100), (Shape(alone=1), 1), (Shape(), 500)):
        for _ in range(count):
            scheduler.push(SimpleNamespace(), shape)
    with mock.patch.object(scheduler, "_fit_empty", wraps=scheduler._fit_empty) as search:
        assert len(list(scheduler.assign())) == 600
    assert search.call_count <= 2
