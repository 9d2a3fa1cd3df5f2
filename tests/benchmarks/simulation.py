"""The real engine, scheduler, journal, socket and encoding, with simulated agents and a simulated clock.

The clock advances by the CPU time that the coordinator really takes, so a slow coordinator leaves slots idle.
Usage: simulation.py lines|tree TASKS MEAN_SECONDS DEATHS [NODES]. It prints JSON, and leaves the folder state.
"""

import collections
import functools
import heapq
import json
import os
import pickle
import random
import resource
import socket
import sys
import time
from unittest import mock

from mpirun_kit.expr.runner import Target
from mpirun_kit.farm import context, wire
from mpirun_kit.farm.command_files import CommandFile
from mpirun_kit.farm.coordinator import Policy
from mpirun_kit.farm.engine import TICK, Engine
from mpirun_kit.farm.fleet import Fleet
from mpirun_kit.farm.ledger import NONE, Listener
from mpirun_kit.farm.lines import tasks_of
from mpirun_kit.farm.loop import Loop
from mpirun_kit.farm.node.agent import GATHER
from mpirun_kit.farm.node.relay import BEAT
from mpirun_kit.farm.protocol import CALL, Options
from mpirun_kit.farm.task import Kind, Task
from mpirun_kit.farm.territory import Territory
from mpirun_kit.launch.allocation import Allocation, Host
from mpirun_kit.launch.machine.choice import Machine

CORES, FAN_OUT, LATENCY = 128, 10, 0.001


@functools.cache
def family(size):
    """What a task adds if its subtree is to have ``size`` tasks."""
    me, (share, more) = context.Current([(CORES, 0)], print, None), divmod(size - 1, FAN_OUT)
    me._family = []
    for child in filter(None, (share + (number < more) for number in range(FAN_OUT))):
        me.add_child(abs, child)
    return pickle.dumps((sys.version_info[:2], None, me._family), 5) if me._family else None


class Agent:
    """It queues, gives back and gathers its reports as the real one does."""

    def __init__(self, cluster, rank):
        self.cluster, self.rank, self.alive = cluster, rank, True
        self.queue, self.free = collections.deque(), list(range(CORES))
        self.outbox, self.fresh, self.ends, self.gathering = [], {}, 0, False
        cluster.later(cluster.chance.random() * BEAT, self.beat)

    def beat(self):
        self.send(("beat",))
        self.cluster.later(BEAT, self.beat)

    def send(self, *messages):
        if self.alive and (messages := [*self.outbox, *messages]):
            self.cluster.channel.queue(self.rank, wire.encode(messages))
            self.cluster.frames += 1
        self.outbox, self.ends = [], 0

    def receive(self, messages):
        for message in messages if self.alive else ():
            if message[0] == "run":
                self.queue.append((message[1], pickle.loads(message[3][2])[0][0] if message[2] == CALL else 0))
            elif message[0] == "recall":
                self.send(("back", [self.queue.pop()[0] for _ in range(min(message[1], len(self.queue)))], True))
        self.advance()

    def advance(self):
        cluster = self.cluster
        while self.queue and self.free:
            (attempt, size), slot = self.queue.popleft(), self.free.pop()
            self.fresh[attempt] = "started", attempt, [slot], cluster.now
            cluster.later(cluster.duration(), self.end, attempt, slot, cluster.now, size)
            cluster.busy += 1
        if (self.fresh or self.outbox) and not self.gathering:
            self.gathering = True
            cluster.later(GATHER, self.report)

    def report(self):
        self.send(*self.fresh.values())
        self.fresh, self.gathering = {}, False

    def end(self, attempt, slot, start, size):
        self.cluster.busy -= 1
        if self.alive:
            self.fresh.pop(attempt, None)
            result = (NONE, family(size)) if size else (None, None)
            self.outbox.append(("ended", attempt, [slot], start, self.cluster.now, None, *result))
            self.free.append(slot)
            self.ends += 1
            urgent = self.ends >= len(self.queue)
            self.advance()
            if urgent:
                self.send()


class Cluster:
    def __init__(self, nodes, mean):
        self.chance, self.mean, self.now = random.Random(1), mean, time.time()
        self.events, self.order, self.busy, self.frames, self.spent = [], 0, 0, 0, 0.0
        hosts = tuple(Host(f"nid{number:04}", CORES, 0) for number in range(nodes))
        machine, allocation = Machine.find(Target(site="none"), {}), Allocation("local", hosts, "a simulation")
        territory = Territory(machine, allocation, (CORES,) * nodes, (0,) * nodes, "launched")
        self.engine, self.loop = Engine(territory, "state", Listener(), Policy()), Loop()
        self.engine.loop.later = lambda delay, callback: self.later(delay, self.charge, callback)
        self.channel, self.agents = None, []

    def start(self, fleet):
        ours, theirs = socket.socketpair()
        fleet._connected(theirs)
        self.agents = [Agent(self, rank) for rank in range(len(fleet.nodes))]
        self.channel = wire.Channel(self.loop, ours, self.deliver, lambda: None)
        self.channel.send(wire.WORLD, wire.encode([("hello", fleet.nodes)]))

    def deliver(self, rank, payload):
        self.later(LATENCY, self.agents[rank].receive, wire.decode(payload))
        self.frames += 1

    def duration(self):
        """Uneven: one task in ten is under a third of the mean, and one in ten about twice it or more."""
        return self.mean * self.chance.lognormvariate(-0.245, 0.7)

    def later(self, delay, action, *args):
        self.order += 1
        heapq.heappush(self.events, (self.now + delay, self.order, action, args))

    def charge(self, action, *args):
        began = time.thread_time()
        action(*args)
        self.spent += time.thread_time() - began

    def kill_one(self):
        self.chance.choice([agent for agent in self.agents[1:] if agent.alive]).alive = False

    def run(self):
        """Return the share of the slots that was busy, from the first time it passed half until none was left over."""
        engine, slots = self.engine, sum(self.engine._territory.slots)
        self.later(TICK, self.charge, engine._tick)
        self.charge(engine._step)
        charged, used, window = self.spent, 0.0, 0.0
        while not engine.coordinator.idle:
            self.charge(lambda: (engine.loop.step(0), engine._step()))
            while self.loop.step(0) and not self.channel.backlog:
                pass
            step, charged = max(self.spent - charged + engine._agents.pause, LATENCY), self.spent
            if (window or self.busy > slots / 2) and engine.coordinator.scheduler.waiting:
                used, window = used + step * self.busy, window + step
            until = self.now + step
            while self.events[0][0] <= until:
                self.now, _, action, args = heapq.heappop(self.events)
                action(*args)
            self.now = until
            self.channel.flush()
        return used / (window * slots or 1)


def main(shape, count, mean, deaths, nodes=1000):
    count, resumed = int(count), os.path.exists("state")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if shape == "lines":
        commands = [f"./post.sh 2026122500 member{number % 80:03} f{number // 80:05}" for number in range(count)]
        tasks = tasks_of([CommandFile("cmdfile", numbers=list(range(1, count + 1)), commands=commands)], Options())
    else:
        tasks = [Task(Kind(CALL, Options()), (b"", pickle.dumps(((count,), {}))), "root", "root")]
    began = time.perf_counter()
    cluster = Cluster(int(nodes), float(mean))
    cluster.charge(cluster.engine._enter, tasks)
    for _ in range(int(deaths)):
        cluster.later(cluster.chance.uniform(0.1, 1) * cluster.mean, cluster.kill_one)
    with mock.patch.object(Fleet, "start", lambda fleet, keep_stdin: cluster.start(fleet)):
        busy = cluster.run()
    counts = cluster.engine.ledger.counts
    assert (counts["done"], counts["reused"]) == (count, count * resumed)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
    figures = {"rate": count / cluster.spent, "bytes": grown / count, "busy": busy, "frames": cluster.frames / count}
    print(json.dumps({**figures, "seconds": time.perf_counter() - began}))
    cluster.engine._journal.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
