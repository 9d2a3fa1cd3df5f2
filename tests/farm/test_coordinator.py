"""The real coordinator, driven through the in-memory transport by random work, faults and restarts."""

import collections
import contextlib
import pickle
import random
import tempfile
from dataclasses import dataclass, field

from hypothesis import given, settings
from hypothesis import strategies as st
from support.in_memory import SILENCE, Cluster, Fate

from mpirun_kit import exe
from mpirun_kit.errors import FarmStopped
from mpirun_kit.expr.build import as_runner
from mpirun_kit.farm import status
from mpirun_kit.farm.core.coordinator import Policy
from mpirun_kit.farm.maps.map_items import ItemRun, MapCall
from mpirun_kit.farm.maps.stored_items import ItemFacts, ItemPool, StoredItems
from mpirun_kit.farm.state.fingerprint import Basis
from mpirun_kit.farm.state.journal import Journal
from mpirun_kit.farm.tasks import context
from mpirun_kit.farm.tasks.actions import HERE
from mpirun_kit.farm.tasks.tasks import NodeSize, Shape, Task, TaskSpec
from mpirun_kit.farm.wire.messages import CALL, CHUNK, LAUNCH, Fault, Options, Withheld
from mpirun_kit.placement.layout import Need

MB = 1 << 20
FAILURE = Fault("exit", "failed", 1)


@dataclass(eq=False)
class Work:
    name: str
    options: Options
    seconds: float
    fails: bool
    after: list = field(default_factory=list)
    children: list = field(default_factory=list)
    ranks: int = 0  # of an MPI job

    def subtree(self):
        return [self, *(below for child in self.children for below in child.subtree())]

    def follows_trouble(self):
        return any(each.fails or each.follows_trouble() for before in self.after for each in before.subtree())


def invent(chance):
    """The first node is the largest, and is never lost, so that all work can always fit."""
    first = NodeSize(chance.randint(1, 6), chance.randint(0, 2), memory=1000 * MB)
    others = [NodeSize(chance.randint(1, first.cpus), 0, memory=chance.randint(100, 1000) * MB) for _ in range(3)]
    mixed, ranked = chance.choice([0, 0.2, 0.6]), chance.random() < 0.3

    def work(name, depth):
        options = Options(retries=chance.randint(0, 1), priority=chance.randint(-1, 1) * ranked)
        if chance.random() < mixed:
            size = chance.randint(1, first.cpus), chance.randint(0, first.gpus), chance.randint(0, 1000) * MB
            options = options._replace(cpus=size[0], gpus=size[1], memory=size[2])
        made = Work(name, options, chance.choice([0.001, 0.001, 0.5, 3]), chance.random() < 0.05)
        if depth < 2 and not made.fails and chance.random() < 0.15:
            made.children = [work(f"{name}.{number}", depth + 1) for number in range(chance.randint(1, 4))]
        return made

    graph = []
    for number in range(chance.randint(1, 40)):
        made = work(f"task{number}", 0)
        made.after = chance.sample(graph, min(number, chance.choice([0, 0, 0, 1, 3])))
        made.options = made.options._replace(always=chance.random() < 0.1)
        if chance.random() < mixed / 2 and not made.children:
            made.ranks = chance.randint(1, first.cpus)
        graph.append(made)
    return [first, *others[: chance.randint(0, 3)]], graph, chance.choice([0, 0, 30, 300])


class Night(Cluster):
    """One run. ``heard`` holds the work that any run so far has announced as done."""

    def __init__(self, sizes, graph, items, journal, chance, heard):
        self.copies = chance.choice([0, 0, 1])
        super().__init__(sizes, journal, chance, Policy(speculate=self.copies))
        self.graph, self.heard, self.heard_before = graph, heard, set(heard)
        self.work = {each.name: each for top in graph for each in top.subtree()}
        self.active, self.memory = collections.Counter(), collections.Counter()
        self.tasks, self.settled, self.results, self.cancelled = {}, [], {}, set()
        for work in graph:
            self.tasks[work] = task = self._task(work)
            self.tell(self.coordinator.add, task, [self.tasks[each] for each in work.after])
        self.mapping = MapCall(TaskSpec(CHUNK, Options()), "map", b"", "map")
        self.mapping.record.key, self.mapping.basis = "map#1", Basis({})
        pool = ItemPool(journal.past, "map", journal.fetch)
        stored = StoredItems(journal.past, pool, self.mapping.basis, 1, False, lambda: (None, None))
        self.tell(self.coordinator.open_map, self.mapping)
        for first in range(0, items, 100):
            numbers = range(first, min(first + 100, items))
            digests = [b"%8d" % number for number in numbers]
            run, facts = ItemRun(first, [(number,) for number in numbers]), ItemFacts()
            facts.digests = digests
            self.tell(self.coordinator.maps.extend, self.mapping, run, facts, stored.find(first, digests))
        self.tell(self.coordinator.finish)

    def _task(self, work):
        if not work.ranks:
            payload = b"", pickle.dumps(((work.name,), {}))
            return Task(TaskSpec(CALL, work.options), payload, work.name, work.name, sink=work)
        shape = Shape(work.ranks, priority=work.options.priority, groups=(Need(work.ranks, 1),))
        return Task(
            TaskSpec(LAUNCH, work.options._replace(memory=0), shape),
            as_runner(exe(work.name), "add"),
            work.name,
            work.name,
            sink=work,
        )

    def _names(self, job):
        if job.kind == CHUNK:
            return [number for (number,) in job.payload[3]]
        return [job.payload[0].stages[0].argv[0] if job.kind == LAUNCH else pickle.loads(job.payload[2])[0][0]]

    def begin(self, job):
        names = self._names(job)
        self.memory[job.node] += job.options.memory
        assert job.node == HERE or self.memory[job.node] <= self.sizes[job.node].memory, "memory is overbooked"
        for name in names:
            self.active[name] += 1
            assert self.active[name] <= 1 + self.copies, "it runs in two places"
        if job.kind == CHUNK:
            assert not self.heard_before.intersection(names), "a finished item ran again"
            results = [pickle.dumps(-number) for number in names[: self.chance.randint(1, len(names))]]
            return Fate(self.chance.choice([0.0001, 0.0001, 0.1, 2]), value=results)
        work = self.work[names[0]]
        top = self.work[work.name.partition(".")[0]]
        assert work not in self.cancelled, "it ran though it was cancelled"
        assert work.name not in self.heard_before or top.follows_trouble(), "finished work ran again"
        assert all(self.tasks[each].settled and (work.options.always or self.tasks[each].ok) for each in work.after)
        if job.kind == LAUNCH:
            assert sum(len(pool.cpus) for pool in job.payload[1].values()) == work.ranks
        return Fate(work.seconds, FAILURE if work.fails else None, pickle.dumps(work.name), self._family(work))

    def _family(self, work):
        worker = context.WorkerContext([(6, 2, None)], print, None)
        worker.begin(work.name)
        for child in work.children:
            given = {name: getattr(child.options, name) for name in ("cpus", "gpus", "retries", "priority")}
            worker.current.options(**given, memory=child.options.memory or None).add_child(abs, child.name)
        return worker.end(None)[1]

    def ended(self, job, succeeded):
        self.memory[job.node] -= job.options.memory
        self.active.subtract(self._names(job))

    def notify(self, for_futures, for_console):
        for kind, sink, *rest in for_futures:
            if kind == "settled":
                self.settled.append(sink)
                self.heard.update(each.name for each in sink.subtree() if rest[0].ok)
            elif kind == "withdrawn" and rest[0]:
                self.cancelled.add(sink)
            elif kind == "items":
                for number, result in enumerate(rest[1], rest[0]):
                    assert number not in self.results, "an item came twice"
                    self.results[number] = result
                    self.heard.update([number] * isinstance(result, bytes))

    def disturb(self):
        chance, others = self.chance, [node for node in self.agents if node]
        event = chance.choice(["crash", "stall", "long stall", "death"])
        if event == "crash" and self.agents:
            self.kill_agent(chance.choice(list(self.agents)))
        elif event == "stall" and self.agents:
            chance.choice(list(self.agents.values())).stall(SILENCE / 2)
        elif event == "long stall" and others:
            self.agents[chance.choice(others)].stall(SILENCE + chance.uniform(0, 4))
        elif others:
            self.dead.add(node := chance.choice(others))
            self.agents[node].die()
            self.later(chance.uniform(0, 200), self.dead.discard, node)

    def share_the_job(self):
        """Other work takes some of the CPUs and memory, and may never give them back."""
        chance, withheld = self.chance, {}
        for node, size in enumerate(self.sizes):
            cpus = frozenset(chance.sample(range(size.cpus), chance.randint(0, size.cpus)))
            withheld[node] = Withheld(cpus, memory=chance.choice([0, size.memory // 2]))
        self.tell(self.coordinator.withhold, withheld)
        if chance.random() < 0.5:
            self.later(chance.uniform(0, 4), self.tell, self.coordinator.withhold, {})

    def cancel_something(self):
        work = self.chance.choice(self.graph)
        self.tell(self.coordinator.cancel, self.tasks[work], work)
        if self.chance.random() < 0.2:
            self.tell(self.coordinator.cancel_maps, [self.mapping])

    def assert_no_idle_slot(self):
        scheduler = self.coordinator._ready_queue
        plain = [shape for shape in scheduler._ready if shape._replace(early=False) == Shape()]
        if (
            plain
            and self.coordinator.agents.is_open
            and scheduler._reserved.task is None
            and self.coordinator.error is None
        ):
            assert not [node for node in scheduler.nodes.values() if node.alive and node.load < node.cpus]

    def play(self, seconds):
        """Return whether the farm came to its end."""
        until = self.now + seconds
        while not self.coordinator.over and self.now < until:
            self.turn()
            self.assert_no_idle_slot()
            self.advance(0)
        return self.coordinator.over


def expected_states(graph, cancelled):
    states, ok = {}, {}
    for work in graph:
        blocked = not work.options.always and not all(ok[each] for each in work.after)
        states[work] = (
            "cancelled" if work in cancelled else "skipped" if blocked else "failed" if work.fails else "done"
        )
        ok[work] = states[work] == "done" and not any(each.fails for each in work.subtree())
    return states


@settings(max_examples=80)
@given(st.integers(0, 10**9))
def test_nothing_is_overbooked_lost_early_doubled_or_starved(seed):
    chance = random.Random(seed)
    sizes, graph, items = invent(chance)
    heard = set()
    with tempfile.TemporaryDirectory() as folder:
        for ending in ("killed", "stopped", "finished"):
            with contextlib.closing(Journal(folder)) as journal:
                night = Night(sizes, graph, items, journal, chance, heard)
                for _ in range(chance.randint(0, 2)):
                    night.later(chance.uniform(0, 6), night.disturb)
                for _ in range(chance.choice([0, 0, 3]) if ending == "finished" else 0):
                    night.later(chance.uniform(0, 6), night.cancel_something)
                for _ in range(chance.choice([0, 0, 2])):
                    night.later(chance.uniform(0, 4), night.share_the_job)
                if ending == "stopped":
                    night.later(chance.uniform(0, 8), night.tell, night.coordinator.stop, FarmStopped("was stopped"))
                if ending == "killed":
                    night.play(chance.uniform(0, 8))
                    continue
                assert night.play(3000), "it never ended"
                night.coordinator.handle(night.coordinator.shut_down)
                journal.flush()
        counts = status(folder)
    outcome = night.coordinator.outcome()
    assert outcome.error is None
    assert {work: task.state for work, task in night.tasks.items()} == expected_states(graph, night.cancelled)
    assert collections.Counter(night.settled) == collections.Counter(graph)
    calls = [(work, task) for work, task in night.tasks.items() if task.state == "done" and not work.ranks]
    assert [pickle.loads(task.value) for _, task in calls] == [work.name for work, _ in calls]
    assert sorted(night.results) == list(range(items))
    for number, result in night.results.items():
        assert result == pickle.dumps(-number) or (night.mapping.cancelled and result.kind == "cancelled")
    assert {name: counts[name] for name in outcome.counts} == outcome.counts
