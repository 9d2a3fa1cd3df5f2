"""A transport with simulated agents and a simulated clock, for the real coordinator and driver.

Messages are encoded as they are for a socket. A subclass of ``Cluster`` says what each task does.
"""

import collections
import functools
import heapq
import itertools
import os
import time
from typing import NamedTuple

from mpirun_kit.farm.core.coordinator import Coordinator, Policy
from mpirun_kit.farm.core.nodes import Member
from mpirun_kit.farm.engine.event_thread import TICK, Driver
from mpirun_kit.farm.observing.stamps import Places
from mpirun_kit.farm.tasks.actions import HERE, Examine
from mpirun_kit.farm.wire import frames
from mpirun_kit.farm.wire.frames import GATHER
from mpirun_kit.farm.wire.messages import CHUNK, HOLD, NO_USAGE, Fault, Options, Settings

LATENCY, SILENCE = 0.001, 30.0
KILLED = Fault("killed", "was interrupted")


class Fate(NamedTuple):
    """What an attempt will do. For a chunk, ``value`` is the list of its items' results."""

    seconds: float
    fault: Fault | None = None
    value: object = None
    children: object = None


class Job:
    __slots__ = ("attempt", "fate", "kind", "name", "node", "options", "payload", "slots", "start")

    def __init__(self, node, attempt, kind, payload, options):
        self.node, self.attempt, self.kind, self.payload = node, attempt, kind, payload
        self.options = Options._make(options)


class Agent:
    """It queues, gives back and gathers its reports as the real one does. A stalled one does nothing until it wakes."""

    def __init__(self, cluster, node, size):
        self.cluster, self.node = cluster, node
        self.queue, self.running = collections.deque(), {}
        self.free, self.gpus = list(range(size.cpus)), size.gpus
        self.withheld = frozenset()
        self.outbox, self.fresh, self.ends = [], {}, 0
        self.alive, self.gathering, self.closing = True, False, False
        self.held_up = None  # while it is stalled: what it has yet to do
        self.later(cluster.chance.random(), self.beat)

    def later(self, delay, action, *args):
        self.cluster.later(delay, self.do, action, args)

    def do(self, action, args):
        if self.held_up is not None:
            self.held_up.append((action, args))
        elif self.alive:
            action(*args)

    def stall(self, seconds):
        if self.held_up is None:
            self.held_up = []
            self.cluster.later(seconds, self.wake)

    def wake(self):
        steps, self.held_up = self.held_up, None
        for action, args in sorted(steps, key=lambda step: step[0] != self.receive):  # its lease makes it listen first
            self.do(action, args)

    def die(self):
        self.alive = False
        self.queue.clear()
        for job in list(self.running.values()):
            self.release(job, succeeded=False)

    def beat(self):
        self.send(("beat", False))
        self.later(1, self.beat)

    def send(self, *messages):
        if (messages := [*self.outbox, *messages]) and self.cluster.agents.get(self.node) is self:
            self.cluster.report(self.node, messages)
        self.outbox, self.ends = [], 0

    def receive(self, payload):
        for kind, *rest in frames.decode(payload):
            if kind == "setup":
                if earlier := self.cluster.earlier.pop(self.node, None):
                    earlier.die()
                self.send(("ready",))
            elif kind == "run":
                self.queue.append(Job(self.node, *rest[:4]))
            elif kind == "recall":
                small = [job for job in self.queue if job.kind != HOLD and job.options[:2] == (1, 0)]
                self.give_back(small[-rest[0] :], True)
            elif kind == "kill" and rest[0] in self.running:
                self.end(self.running[rest[0]], KILLED)
            elif kind in ("kill", "withdraw"):
                self.give_back([job for job in self.queue if job.attempt == rest[0]], False)
            elif kind == "withhold":
                self.advance()
                self.withheld = rest[0].cpus if rest[0] else frozenset()
                self.give_back([job for job in self.queue if job.kind != HOLD], False)
            elif kind == "writers":
                self.send(("writers", rest[0], self.cluster.being_written(rest[1])))
            elif kind == "ping":
                self.send(("pong", rest[0], None))
            elif kind in ("finish", "abort"):
                self.queue.clear()
                for job in list(self.running.values()):
                    self.end(job, KILLED)
                self.send(("bye",))
                self.alive = False
        self.advance()

    def give_back(self, jobs, answers_recall):
        self.queue = collections.deque(job for job in self.queue if job not in jobs)
        self.announce()
        self.send(("back", [job.attempt for job in jobs], answers_recall))

    def advance(self):
        cluster = self.cluster
        usable = len(self.free)
        if self.withheld:
            self.free.sort(key=lambda slot: slot not in self.withheld)
            usable -= len(self.withheld.intersection(self.free))
        while self.queue and usable >= (options := self.queue[0].options).cpus and self.gpus >= options.gpus:
            usable -= options.cpus
            job = self.queue.popleft()
            job.slots, job.start = [self.free.pop() for _ in range(options.cpus)], cluster.now
            self.gpus -= options.gpus
            self.running[job.attempt] = job
            cluster.busy += options.cpus
            if job.kind == HOLD:
                self.send(("held", job.attempt, job.slots, 0, job.slots, list(range(options.gpus))))
                continue
            job.fate = cluster.begin(job)
            self.fresh[job.attempt] = "started", job.attempt, job.slots, job.start
            self.later(job.fate.seconds, self.end, job, job.fate.fault)
        if (self.fresh or self.outbox) and not self.gathering:
            self.gathering = True
            self.later(GATHER, self.announce)

    def announce(self):
        fresh, self.fresh, self.gathering = self.fresh, {}, False
        self.send(*fresh.values())

    def release(self, job, succeeded):
        del self.running[job.attempt]
        self.fresh.pop(job.attempt, None)
        self.free += job.slots
        self.gpus += job.options.gpus
        self.cluster.busy -= len(job.slots)
        if job.kind != HOLD:
            self.cluster.ended(job, succeeded)

    def end(self, job, fault):
        if job.attempt not in self.running:
            return
        self.release(job, succeeded=fault is None)
        now = self.cluster.now
        if job.kind == CHUNK:  # it may have been given too many, and then reports those that it got through
            results = [] if fault else job.fate.value
            self.outbox.append(("items", job.attempt, job.slots[0], job.start, now, results, None, NO_USAGE, {}))
        elif job.kind != HOLD:
            result = (None, None) if fault else job.fate[2:]
            self.outbox.append(("ended", job.attempt, job.slots, job.start, now, fault, *result, NO_USAGE, None))
        self.ends += 1
        urgent = self.ends >= len(self.queue)
        self.advance()
        if urgent:
            self.send()


def _decoded(payload):
    """Only when it is read, so that this counts as the coordinator's time."""
    yield from frames.decode(payload)


class Cluster:
    """The transport, and the launcher of MPI tasks. ``spent`` is the CPU time of the coordinator and its journal."""

    def __init__(self, sizes, journal, chance, policy=Policy()):  # noqa: B008
        self.sizes, self.chance, self.now = sizes, chance, time.time()
        blank = Settings._make([None] * len(Settings._fields))._replace(token="", silence=SILENCE)
        members = [Member(f"n{node}", size, blank) for node, size in enumerate(sizes)]
        self.coordinator = Coordinator(members, journal, policy, None, Places.of(os.getcwd(), "/tmp"), None)
        self.driver = Driver(self.coordinator, self, self, self.notify)
        self.agents, self.launches, self.dead = {}, {}, set()
        self.earlier = {}  # agents that were hung up on, and may still be at work
        self.busy = self.frames = 0
        self.spent = 0.0
        self._events, self._order, self._inbox, self._sent = [], itertools.count(), [], []
        self.later(TICK, self._tick)

    def begin(self, job):
        """Return the attempt's ``Fate``."""
        raise NotImplementedError

    def ended(self, job, succeeded):
        pass

    def being_written(self, paths):
        return []

    def notify(self, for_futures, for_console):
        pass

    def later(self, delay, action, *args):
        heapq.heappush(self._events, (self.now + delay, next(self._order), action, args))

    def tell(self, call, *args, **keywords):
        """Post a call for the coordinator's next turn."""
        self.tell_all([(functools.partial(call, **keywords) if keywords else call, *args)])

    def tell_all(self, some):
        self._inbox.append(some)

    def report(self, node, messages):
        self.frames += 1
        self.tell(self.coordinator.receive, node, _decoded(frames.encode(messages)[0]))

    def _tick(self):
        self.tell(self.coordinator.tick, TICK)
        self.later(TICK, self._tick)

    def turn(self):
        """One turn of the engine. Return the CPU time that it took."""
        inbox, self._inbox, began = self._inbox, [], time.thread_time()
        self.coordinator.handle(self.coordinator.actions.set_time, self.now)
        for call in itertools.chain.from_iterable(inbox):
            self.coordinator.handle(*call)
        self.driver.act()
        took = time.thread_time() - began
        self.spent += took
        for agent, payload in self._sent:
            self.frames += 1
            agent.later(LATENCY, agent.receive, payload)
        self._sent = []
        return took

    def advance(self, seconds):
        """Let so much time pass, or more until there is something for the coordinator."""
        until = self.now + seconds
        while self._events[0][0] <= until or not self._inbox:
            self.now, _, action, args = heapq.heappop(self._events)
            action(*args)
        self.now = max(self.now, until)

    def kill_agent(self, node):
        self.agents[node].die()
        self.tell(self.coordinator.agent_gone, node, "it crashed")

    # As a transport.

    def start(self, nodes):
        for node in nodes:
            if node in self.dead:
                self.later(1, self.tell, self.coordinator.agents.start_failed, [node], "it cannot be reached", True)
            else:
                self.agents[node] = Agent(self, node, self.sizes[node])
                self.tell(self.coordinator.agent_connected, node)

    def send(self, node, messages):
        if node in self.agents:
            self._sent.append((self.agents[node], frames.encode(messages)[0]))

    def flush(self):
        return 0

    def hang_up(self, node):
        if agent := self.agents.pop(node, None):
            self.earlier[node] = agent
            agent.later(LATENCY, agent.die)

    # As the driver's helpers.

    def run(self, request):
        if isinstance(request, Examine):
            self.tell(self.coordinator.results.examined, [""] * len(request.values), None)
            return
        raise AssertionError(f"no errand is simulated: {request}")

    def launch(self, messages):
        for kind, *rest in messages:
            if kind == "run":
                job = self.launches[rest[0]] = Job(HERE, *rest[:4])
                job.start, job.fate = self.now, self.begin(job)
                self.report(HERE, [("started", job.attempt, [], self.now)])
                self.later(job.fate.seconds, self._end_launch, job.attempt, job.fate.fault)
            elif kind in ("kill", "abort"):
                for attempt in rest if kind == "kill" else list(self.launches):
                    self.later(0.1, self._end_launch, attempt, KILLED)

    def _end_launch(self, attempt, fault):
        if job := self.launches.pop(attempt, None):
            if fault is None and self.dead.intersection(job.payload[1]):
                fault = Fault("exit", "lost a rank", 1)
            self.ended(job, fault is None)
            self.report(HERE, [("ended", attempt, [], job.start, self.now, fault, None, None, NO_USAGE, None)])
