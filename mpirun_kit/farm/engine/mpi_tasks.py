"""Sizes MPI tasks, and launches each from this process on the slots that the agents have set aside.

To the coordinator, what launches them is one more agent.
"""

import glob
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from mpirun_kit import errors
from mpirun_kit.cluster.facts import locate
from mpirun_kit.cluster.machine import Machine
from mpirun_kit.cluster.plugin_api.launcher import Request
from mpirun_kit.errors import ExitStatusException
from mpirun_kit.expr.commands import Redirect, Runner, Stage, Target
from mpirun_kit.farm.agent.running_task import INTERRUPTED, TAIL, last_lines, watch_arguments, whole_lines
from mpirun_kit.farm.engine.farm_nodes import FarmNodes
from mpirun_kit.farm.resume.attempt_files import commands_of
from mpirun_kit.farm.state.records import CULPRIT
from mpirun_kit.farm.tasks.tasks import NodeLoad, Shape, fit
from mpirun_kit.farm.wire.messages import NO_USAGE, Fault, FromAgent, Observed, Options, Settings, ToAgent, kill_delay
from mpirun_kit.launch import resolve
from mpirun_kit.launch.render import arrange
from mpirun_kit.launch.stages import Embedding
from mpirun_kit.launch.supervisor import Supervisor
from mpirun_kit.observer import library
from mpirun_kit.placement.allocation import Host, Pool
from mpirun_kit.placement.layout import keeps_to_card
from mpirun_kit.process import tree
from mpirun_kit.process.variables import changed
from mpirun_kit.units import ending
from mpirun_kit.watch.watcher import Verdict, Watch


def anchored(runner: Runner, folder: str, farm: Target) -> Runner:
    """The command as it would be in ``folder``, with the farm's site and launcher unless it names others."""

    def redirect(stream: Redirect) -> Redirect:
        return replace(stream, target=os.path.join(folder, stream.target)) if isinstance(stream.target, str) else stream

    def stage(old: Stage) -> Stage:
        target = replace(old.target, launcher=old.target.launcher or farm.launcher, site=old.target.site or farm.site)
        stderr = redirect(old.stderr) if isinstance(old.stderr, Redirect) else old.stderr
        return replace(old, target=target, cwd=os.path.normpath(os.path.join(folder, old.cwd or ".")), stderr=stderr)

    stdin = redirect(runner.stdin) if isinstance(runner.stdin, Redirect) else runner.stdin
    return Runner(tuple(map(stage, runner.stages)), stdin, runner.stdout and redirect(runner.stdout))


def shape_of(runner: Runner, options: Options, resources: FarmNodes) -> Shape:
    """Lay an MPI job out on the farm's slots. One that could never run is refused."""
    if resources.ranks:
        raise errors.NestedLaunch(
            "An MPI job cannot be a task of a farm that is itself running under a launcher. "
            "Start the script with plain python, and the farm launches its own agents."
        )
    stage = resolve.launch_stage(anchored(runner, options.cwd or ".", resources.machine.target), "Farm.add")
    if stage.job is None or stage.job.ranks.check_serial()[0]:
        raise errors.InvalidRunArgument("An mpiserial batch cannot be one task. Add each of its commands to the farm.")
    machine = Machine.find(stage.target, resources.machine.environ)
    shares = zip(resources.allocation.hosts, resources.pools, strict=True)
    hosts = tuple(replace(host, cpus=len(pool.cpus), gpus=len(pool.gpus)) for host, pool in shares)
    whole = Request(allocation=replace(resources.allocation, hosts=hosts, source="the farm's slots", overdraft=0))
    resolve.require_runnable(resolve.plan_stage(stage, whole, machine.environ))
    layout, isolate, _ = arrange(stage, machine, machine.choose(), whole)
    needs = tuple(group.need for group in layout.groups)
    shape = Shape(
        cpus=sum(need.ranks * need.cpus for need in needs),
        gpus=sum(need.ranks * need.gpus for need in needs),
        memory=max(need.memory for need in needs),
        priority=options.priority,
        is_watched=options.watch is not None,
        groups=needs,
        isolate=bool(isolate),
        by_card=keeps_to_card(needs, layout.allocation.tasks) and all(n <= h.tasks for h, n in layout.hosts),
    )
    nodes = [NodeLoad(index, resources.size_of(index)) for index in range(len(hosts))]
    if fit(shape, [(node, node.room()) for node in nodes]) is None:
        raise errors.MPITooManyRanks(
            f"The job can never fit: it needs {shape.cpus} CPUs on the nodes of its layout "
            f"({'; '.join(map(str, layout.groups[:5]))}), and the farm has {resources.slots} slots on "
            f"{len(hosts)}. Ask for less, or give the farm more slots."
        )
    return shape


class MpiTasks:
    """Runs a farm's MPI tasks. ``report`` may be called from any thread."""

    def __init__(
        self, resources: FarmNodes, state: str | None, settings: Settings, report: Callable[[FromAgent], object]
    ) -> None:
        self.resources = resources
        self.state = state
        self._grace = settings.grace
        self.observing = settings.observing
        self.report = report
        self.kill_delay = tree.GRACE
        self.has_no_clock = False  # a signal from outside is ending them
        self.readable = threading.Event()  # clear while nobody reads the farm's output
        self.readable.set()
        self._launches: dict[int, _MpiTask] = {}

    def receive(self, messages: list[ToAgent]) -> None:
        for message in messages:
            if message[0] == "run":
                _, attempt, _, (runner, pools), options, _ = message
                self._launches = {number: each for number, each in self._launches.items() if each.thread.is_alive()}
                self._launches[attempt] = _MpiTask(self, attempt, runner, pools, Options._make(options))
            elif message[0] == "kill":
                if launch := self._launches.get(message[1]):
                    launch.interrupted.set()
            elif message[0] == "pause":
                if (launch := self._launches.get(message[1])) and launch.watch:
                    launch.watch.paused = message[2]
            elif message[0] == "hold":
                self.readable.clear() if message[1] else self.readable.set()
            elif message[0] == "abort":
                self.kill_delay = kill_delay(self._grace if message[2] else None)
                self.has_no_clock = message[3] and self._grace is None
                self._interrupt_all()
            elif message[0] == "signal":
                for launch in self._launches.values():
                    launch.signals.append(message[1])
            else:
                raise AssertionError(f"a message that is not for an MPI task: {message[0]}")

    def _interrupt_all(self) -> None:
        for launch in self._launches.values():
            launch.interrupted.set()

    def close(self) -> None:
        self.has_no_clock = False
        self._interrupt_all()
        leave_by = time.monotonic() + tree.GRACE + 2
        for launch in self._launches.values():
            launch.thread.join(max(0, leave_by - time.monotonic()))


class _MpiTask:
    """One attempt at an MPI task, on its own thread."""

    def __init__(self, tasks: MpiTasks, attempt: int, runner: Runner, pools: dict[int, Pool], options: Options) -> None:
        self._tasks, self._attempt, self._pools, self._options = tasks, attempt, pools, options
        folder = options.cwd or os.getcwd()
        self._runner = anchored(runner, folder, tasks.resources.machine.target)
        observing = tasks.observing
        self._is_observed = observing is not None and (observing.has_state or options.retries > 0)
        if observing is not None and self._is_observed and not observing.why_absent:
            setting = (library.FILES, observing.launch_log(attempt) + observing.rules)
            stages = (replace(stage, environ=(*stage.environ, setting)) for stage in self._runner.stages)
            self._runner = replace(self._runner, stages=tuple(stages))
        self._partial = {1: b"", 2: b""}
        self.watch: Watch | None = None
        if options.watch is not None:
            files = [os.path.join(glob.escape(folder), pattern) for pattern in options.watch["files"]]
            self.watch = Watch(**{**watch_arguments(options.watch), "files": files})
        self.interrupted = threading.Event()
        self.signals: list[int] = []  # that are yet to be passed on
        self.thread = threading.Thread(target=self._main, name="mpirun_kit MPI task", daemon=True)
        self.thread.start()

    def _main(self) -> None:
        start = time.time()
        self._tasks.report(("started", self._attempt, [], start))
        try:
            fault = self._run()
        except Exception as error:
            fault = Fault("exit", f"could not be started: {error}", 126)
        for stream, partial in self._partial.items():
            if partial:
                self._tasks.report(("output", self._attempt, stream, partial + b"\n"))
        observed = Observed({}, {}, unobserved=tuple(self._unobserved())) if self._is_observed else None
        self._tasks.report(("ended", self._attempt, [], start, time.time(), fault, None, None, NO_USAGE, observed))

    def _unobserved(self) -> Iterator[str]:
        for words, folder, environ, is_watched in commands_of(self._runner, "."):
            path = locate(words[0], folder, {**self._tasks.resources.environ, **dict(environ)})
            if not is_watched or (path is not None and not library.can_observe(path)):
                yield os.path.basename(words[0])

    def _share(self) -> Request:
        allocation, hosts = self._tasks.resources.allocation, []
        for node, pool in sorted(self._pools.items()):
            host = allocation.hosts[node]
            pool = pool if self._tasks.resources.pinned else pool._replace(slots=0)
            hosts.append(
                Host(host.name, len(pool.cpus), len(pool.gpus), component=host.component, pool=pool, memory=host.memory)
            )
        return Request(allocation=replace(allocation, hosts=tuple(hosts)))

    def _run(self) -> Fault | None:
        environ = changed(self._tasks.resources.environ, self._options.variables)
        embedding = Embedding(environ, self._output, self._hear, self._tasks.state, waits_out_stalls=True)
        supervisor = Supervisor(self._runner, None, self._options.timeout, self.watch, self._share(), embedding)
        try:
            supervisor.start(capture=False, background=True)
            while not supervisor.done.wait(0.05):
                self._steer(supervisor)
        except BaseException:
            supervisor.abandon()
            raise
        failure = supervisor.failure(frozenset({0}))
        supervisor.release(keep_files=False)
        if failure and self.interrupted.is_set():
            return INTERRUPTED
        return self._fault(failure, supervisor) if failure else None

    def _steer(self, supervisor: Supervisor) -> None:
        signaller = supervisor.signaller
        while self.signals:
            signaller.hear(self.signals.pop(0))
        if self.interrupted.is_set() and not self._tasks.has_no_clock:
            signaller.grace = self._tasks.kill_delay
            supervisor.terminate()
        elif self.interrupted.is_set() and not signaller.is_told_to_end:
            signaller.hear(signal.SIGTERM)

    def _fault(self, failure: ExitStatusException, supervisor: Supervisor) -> Fault:
        status, tail = failure.status, last_lines(supervisor.diverted.data[-TAIL:])
        if (stop := supervisor.stop) and stop.reason:
            fault = Fault("hung", stop.reason, status, tail, detail=stop.whereabouts, stacks=stop.stacks)
            return fault._replace(kind="timeout") if stop.error is errors.CommandTimeout else fault
        if not failure.failure.cause and failure.failure.rank is None:
            return Fault("exit", ending(status), status, tail)
        message = CULPRIT + (supervisor.outcome.sentence or str(failure).partition("\n")[0]).removesuffix(".")
        return Fault("exit", message, status, tail, first_failure=tuple(failure.failure))

    def _output(self, stream: int, data: bytes) -> None:
        while not self._tasks.readable.wait(0.1) and not self.interrupted.is_set():
            pass
        lines, self._partial[stream] = whole_lines(self._partial[stream] + data)
        if lines:
            self._tasks.report(("output", self._attempt, stream, lines))

    def _hear(self, verdict: Verdict, reason: str) -> None:
        self._tasks.report(("verdict", self._attempt, verdict, reason))
