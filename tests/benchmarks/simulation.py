"""The real coordinator, journal and encoding, with the simulated agents and clock of the tests' in-memory transport.

The clock advances by the CPU time that the coordinator really takes, so a slow coordinator leaves slots idle.
Usage: simulation.py lines|tree|map TASKS MEAN_SECONDS DEATHS [NODES]. It prints JSON, and leaves the folder state.
"""

import functools
import gc
import json
import os
import pickle
import random
import resource
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.in_memory import LATENCY, Cluster, Fate

from mpirun_kit.farm.cmdfile.line_tasks import LineTasks
from mpirun_kit.farm.cmdfile.reader import CommandFile
from mpirun_kit.farm.engine.transports import gathering_time
from mpirun_kit.farm.functions import pickles
from mpirun_kit.farm.maps.map_items import ItemRun, MapCall
from mpirun_kit.farm.maps.stored_items import ItemDescriber, ItemFacts, ItemPool, StoredItems
from mpirun_kit.farm.resume.results import NONE
from mpirun_kit.farm.state.fingerprint import Basis
from mpirun_kit.farm.state.journal import Journal
from mpirun_kit.farm.tasks import context
from mpirun_kit.farm.tasks.tasks import NodeSize, Task, TaskSpec
from mpirun_kit.farm.wire.messages import CALL, CHUNK, MAX_CHUNK, Options

CORES, FAN_OUT = 128, 10


@functools.cache
def children(size):
    """What a task adds if its subtree is to have ``size`` tasks."""
    worker, (share, more) = context.WorkerContext([(CORES, 0, None)], print, None), divmod(size - 1, FAN_OUT)
    worker.begin("parent")
    for child in filter(None, (share + (number < more) for number in range(FAN_OUT))):
        worker.current.add_child(abs, child)
    return worker.end(None)[1]


class Simulation(Cluster):
    def __init__(self, nodes, mean, journal):
        super().__init__([NodeSize(CORES)] * nodes, journal, random.Random(1))
        self.mean, self.begun = mean, 0

    def begin(self, job):
        """Uneven: one task in ten is under a third of the mean, and one in ten about twice it or more."""
        self.begun += 1
        seconds = self.mean * self.chance.lognormvariate(-0.245, 0.7)
        if job.kind == CHUNK:
            return Fate(seconds * len(job.payload[-1]), value=[NONE] * len(job.payload[-1]))
        if job.kind != CALL:
            return Fate(seconds)
        _, _, arguments, _ = job.payload
        [size], _ = pickle.loads(arguments)
        return Fate(seconds, value=NONE, children=children(size))

    def kill_one(self):
        self.chance.choice([agent for node, agent in self.agents.items() if node and agent.alive]).die()

    def until_idle(self, count):
        """Return the share of the slots that was busy, from the first time it passed half until the last task began."""
        slots, pause = CORES * len(self.sizes), gathering_time(len(self.sizes))
        used = window = 0.0
        self.turn()
        while not self.coordinator.idle:
            took, before = self.turn(), self.now
            self.advance(max(took + pause, LATENCY))
            gc.freeze()  # or the coordinator would pay for walking the objects of a thousand agents
            if (window or self.busy > slots / 2) and self.begun < count - slots:
                used += (self.now - before) * self.busy
                window += self.now - before
        return used / (window * slots or 1)


def map_calls(coordinator, journal, count):
    """What a script's thread does for a map. The coordinator's turn reads these, so their time counts."""
    mapping = MapCall(TaskSpec(CHUNK, Options()), "map(abs)#1", NONE, None)
    mapping.basis = Basis({})
    pool = ItemPool(journal.past, "map(abs)", journal.fetch)
    stored = StoredItems(journal.past, pool, mapping.basis, 1, False, lambda: (None, None))
    describer = ItemDescriber("abs", abs, None, stored.has_any)
    yield coordinator.open_map, mapping
    for first in range(0, count, MAX_CHUNK):
        describer.finish(rows := list(zip(range(first, min(first + MAX_CHUNK, count)))), facts := ItemFacts())
        yield coordinator.maps.extend, mapping, ItemRun(first, rows), facts, stored.find(first, facts.digests)


def main(shape, count, mean, deaths, nodes=1000):
    count, resumed = int(count), os.path.exists("state")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if shape == "lines":
        commands = [f"./post.sh 2026122500 member{number % 80:03} f{number // 80:05}" for number in range(count)]
        files = [CommandFile("cmdfile", numbers=list(range(1, count + 1)), commands=commands)]
        entries = LineTasks(Options()).of_files(files)
        del commands
    elif shape == "tree":
        code, arguments, *_ = pickles.pack_call(abs, (count,), {})
        entries = [(Task(TaskSpec(CALL, Options()), (code, arguments), "root", "root"), ())]
    began = time.thread_time()
    journal = Journal("state")
    opening = time.thread_time() - began
    cluster = Simulation(int(nodes), float(mean), journal)
    if shape == "map":
        cluster.tell_all(map_calls(cluster.coordinator, journal, count))
    else:
        cluster.tell_all((cluster.coordinator.add, task, after) for task, after in entries)
    for _ in range(int(deaths)):
        cluster.later(cluster.chance.uniform(0.1, 1) * cluster.mean, cluster.kill_one)
    busy = cluster.until_idle(count)
    cluster.coordinator.handle(cluster.coordinator.shut_down)
    journal.flush()
    journal.close()
    counts = cluster.coordinator.outcome().counts
    assert (counts["done"], counts["reused"]) == (count, count * resumed)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
    figures = {"seconds": opening + cluster.spent, "bytes": grown / count, "frames": cluster.frames / count}
    print(json.dumps({**figures, "busy": busy}), flush=True)
    os._exit(0)  # freeing a million tasks is no part of it


if __name__ == "__main__":
    main(*sys.argv[1:])
