"""One run of a command, from its plans to its status."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from mpirun_kit.cluster.plugin_api.launcher import OWN_STATUS, Request, Sign
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.errors import CommandTimeout, ExitStatusException, Failure, JobHung
from mpirun_kit.expr.arguments import shown
from mpirun_kit.expr.build import mpi, mpirun
from mpirun_kit.expr.commands import Redirect, Runner, Target
from mpirun_kit.launch import signalling, wall_clock
from mpirun_kit.launch.bad_nodes import avoided
from mpirun_kit.launch.failure import outcome
from mpirun_kit.launch.failure.diagnosis import FileEnd, Tail
from mpirun_kit.launch.failure.outcome import OF_A_NODE, Outcome
from mpirun_kit.launch.sharing import ledger
from mpirun_kit.launch.signalling import Signaller
from mpirun_kit.launch.stages import (
    Embedding,
    StageRun,
    flush_own_streams,
    input_of,
    missing_program,
    subject,
    tell_user,
)
from mpirun_kit.placement.allocation import Allocation, Host, Pool
from mpirun_kit.process import signals, tree
from mpirun_kit.process.pipeline import Pipeline, deciding_stage
from mpirun_kit.process.shared_disk import WorkingClock
from mpirun_kit.process.tree import Guardian
from mpirun_kit.units import ending, seconds, span

if TYPE_CHECKING:
    from logging import Logger

    from mpirun_kit.launch.monitoring import Monitor
    from mpirun_kit.watch.stack_tools import StackGroup
    from mpirun_kit.watch.watcher import Watch


class Stop(NamedTuple):
    """Why a command was stopped. ``reason`` ends a sentence about it, and is empty if its owner asked for that."""

    error: type[ExitStatusException] = ExitStatusException
    reason: str = ""
    failure: Failure = Failure()
    whereabouts: str = ""  # of its ranks or processes, after a hang or at a launch's timeout
    stacks: tuple[StackGroup, ...] = ()
    cause: Exception | None = None  # from a start that had to wait


class Supervisor:
    """Plans a command when it is made, and runs it from ``start`` on."""

    def __init__(
        self,
        runner: Runner,
        logger: Logger | None,
        timeout: float | None,
        watch: Watch | None,
        request: Request,
        embedding: Embedding | None = None,
        grace: float = tree.GRACE,
        record: str = "",
    ) -> None:
        self.runner = runner
        self.attempt = 0  # counted from 1, if it may be launched again
        self.guards_nodes = False  # it is ended for a node that stops answering, since a spare can take over
        self._record = record
        self._usage = request.usage
        request.usage = request.usage or bool(record)
        self._logger = logger
        self._timeout = timeout
        self._watch = watch
        self._embedding = embedding
        environ = embedding.environ if embedding else os.environ
        if embedding and runner.stdin is None:
            runner = Runner(runner.stages, Redirect(os.devnull), runner.stdout)
        request.is_run = True
        request.shares = not (embedding or request.allocation or request.substitute)
        self.runs = [
            StageRun(stage, replace(request, stdin=input_of(runner, index)) if stage.job else request, environ)
            for index, stage in enumerate(runner.stages)
        ]
        self.diverted = Tail()  # of both streams, where an embedding takes them
        divert = self._divert if embedding and embedding.on_output else None
        self.pipeline = Pipeline(tree.new_token(), runner, environ, divert)
        self.signaller = Signaller(self.runs, self.pipeline, grace, self._signal_ranks, lambda: self._cut(Stop()))
        self.done = self.signaller.is_done
        self.terminate = self.signaller.terminate
        self._file: FileEnd | None = None
        self._guardian: Guardian | None = None
        self._monitor: Monitor | None = None
        self._alarm: wall_clock.Alarm | None = None
        self._thread: threading.Thread | None = None
        self._reapers: dict[StageRun, threading.Timer] = {}  # for the launches in which a rank has failed
        self._stopping = threading.RLock()
        self._queued = False
        self.stop: Stop | None = None
        self._accepted: frozenset[int] | None = None
        self.outcome = Outcome(0)
        self._output_ends: Mapping[str, bytes] = {}
        self._keeps_files = False  # since they may explain its failure
        self._began = self._launched = 0.0
        self.returncode: int | None = None

    def start(self, capture: bool, background: bool) -> None:
        """Start it, or queue it until the job has room. With ``capture`` the pipeline keeps its output."""
        self._began = self._launched = time.monotonic()
        if self._logger is not None:
            self._logger.info("Starting: %s", shown(self.runner))
        if self._embedding is None:
            registry().emit("start", self.runner, "started")
        in_main_thread = threading.current_thread() is threading.main_thread()
        launches = [run for run in self.runs if run.plan.launcher]
        if background or launches or not in_main_thread:
            clean_up = [command for run in launches for command in run.clean_up_commands()]
            self._guardian = Guardian(self.pipeline.token, clean_up)
        if not capture and self._embedding is None:
            flush_own_streams()
        if launches and self.runner.stdout:
            self._file = FileEnd(self.runner.stdout)
        only_launch = len(launches) == 1  # stages of one pipeline must not wait for each other
        alone = only_launch and in_main_thread and not background
        if all(run.claim(alone, may_wait=only_launch) for run in self.runs):
            self._launch(capture)
        else:
            launches[0].say_crowded("It waits for room.")
            self._queue(capture)
        # The main thread must not block in a system call while another thread could take a signal meant for it.
        if background or self._queued or self._timeout is not None or signals.other_threads():
            self._thread = threading.Thread(target=self._supervise, name="mpirun_kit wait", daemon=True)
            self._thread.start()

    def _queue(self, capture: bool) -> None:
        """Keep the script's files, directory and variables as they are now, for a later start."""
        self.pipeline.open(capture)
        self.pipeline.environ = environ = dict(os.environ)
        for run in self.runs:
            run.freeze(environ)
        self._queued = True

    def _launch_when_there_is_room(self) -> None:
        def has_room() -> bool:
            return all(run.claim(alone=False, may_wait=True) for run in self.runs)

        with ledger.changed:
            ledger.changed.wait_for(lambda: self.stop or has_room())
        if self.stop:
            return
        try:
            self._launch(capture=False)
        except Exception as error:
            self._cut(Stop(reason=f"could not be started: {error}", cause=error))

    def _launch(self, capture: bool) -> None:
        commands = [run.prepare(self._logger, self._rank_failed) for run in self.runs]
        self._launched = time.monotonic()
        if self._watch is not None or self._usage or self.guards_nodes:
            on_loss = self._end_other_ranks if self.guards_nodes else None
            self.monitor().start(self._watch, self._usage, self._cut_hung, on_loss)
        if self.signaller.has_ranks and self._embedding is None:
            environ = self.pipeline.environ
            self._alarm = wall_clock.shortly_before_the_end(registry().job_scheduler(environ), environ, self._near_end)
        self.signaller.begin()
        self.pipeline.start(commands, capture)
        if self._guardian is not None:
            self._guardian.track(self.pipeline.pids)
        if self.stop:  # by another thread, meanwhile
            self.signaller.stop()

    def _divert(self, number: int, data: bytes) -> None:
        assert self._embedding is not None and self._embedding.on_output is not None
        self.diverted.add(data)
        self._embedding.on_output(number, data)

    def monitor(self) -> Monitor:
        """What looks at its ranks. A command that never needs one does not load its modules."""
        from mpirun_kit.launch.monitoring import Monitor

        if self._monitor is None:
            self._monitor = Monitor(self.runs, self.pipeline, self._logger, self._embedding, run_helpers)
        return self._monitor

    def _near_end(self, left: float) -> None:
        if self.pipeline.pids:
            monitor = self.monitor()
            monitor.say(f"is still running, and its job ends in {span(left)}. {monitor.whereabouts()[0]}")

    def _rank_failed(self, run: StageRun, sign: Sign) -> None:
        patience = run.plan.details.wrapper.patience
        is_accepted = sign.cause in OWN_STATUS and sign.status in (self._accepted or ())
        if patience is not None and run not in self._reapers and not is_accepted:
            reaper = self._reapers[run] = threading.Timer(patience, self._end_other_ranks, [run])
            reaper.daemon = True
            reaper.start()

    def _end_other_ranks(self, run: StageRun) -> None:
        with self._stopping:
            if run.diagnosis is not None and self.stop is None and not self.signaller.is_told_to_end:
                run.diagnosis.stop_listening()
                self.signaller.end_launcher(run)

    def _signal_ranks(self, run: StageRun, number: int) -> str:
        return self.monitor().signal_ranks(run, number)

    def _cut_hung(self, reason: str, failure: Failure) -> None:
        self._cut(Stop(JobHung, reason, failure, *self.monitor().whereabouts()))

    def _cut(self, stop: Stop) -> None:
        with self._stopping:
            if self.returncode is None and self.stop is None:
                self.stop = stop
                self.signaller.stop()
        if self._queued:
            with ledger.changed:
                ledger.changed.notify_all()

    def _supervise(self) -> None:
        if self._timeout is not None:
            threading.Thread(target=self._time, args=[self._timeout], name="mpirun_kit timeout", daemon=True).start()
        try:
            if self._queued:
                self._launch_when_there_is_room()
            self._collect()
        finally:
            self.signaller.has_ended.set()
            self.done.set()

    def _time(self, timeout: float) -> None:
        if self._embedding and self._embedding.waits_out_stalls:
            with contextlib.closing(WorkingClock(self.runs[0].stage.cwd or os.sep, timeout)) as clock:
                while (left := timeout - clock.elapsed()) > 0 and not self.done.wait(max(left, 0.1)):
                    pass
        else:
            self.done.wait(timeout)
        if not self.done.is_set():
            where = self.monitor().whereabouts() if self.signaller.has_ranks and self.pipeline.pids else ("", ())
            reason = f"was stopped at its timeout of {span(timeout)}"
            self._cut(Stop(CommandTimeout, reason, Failure(cause="wall clock"), *where))

    def _collect(self) -> None:
        statuses = self.pipeline.collect()
        seconds = time.monotonic() - self._launched
        for reaper in self._reapers.values():
            reaper.cancel()
        self.signaller.finish()
        with self._stopping:  # a stop that is under way ends first
            if self.signaller.is_told_to_end:
                self.stop = self.stop or Stop()
            self.outcome = ended = self._judge(statuses)
            if ended.sentence or (self.stop and self.stop.error is CommandTimeout and self.signaller.has_ranks):
                self._output_ends = self._ends_of_output()
            self._note_bad_node(ended.failure)
            if self.stop or self._reapers or min(statuses) < 0:
                self._cancel()
            self._keeps_files = ended.status != 0 and not self.stop and not self.pipeline.complaints
            self.release(self._keeps_files)
            self.returncode = ended.status
        if self._usage and self._monitor:
            for line in self._monitor.usage(seconds, is_complete=not ended.status):
                tell_user(line) if self._logger is None else self._logger.info("%s", line)
        self._announce_end(ended, seconds)

    def _note_bad_node(self, failure: Failure) -> None:
        """Keep later work off a node that was lost or froze. The scheduler may take minutes to notice."""
        if failure.host and failure.cause in OF_A_NODE:
            ledger.mark_dead(failure.host)
            job = next(run.layout.allocation for run in self.runs if run.plan.details.layout)
            avoided.add(job, {failure.host: avoided.Mark("lost", f"an earlier launch failed by a {failure.cause}")})

    def _recorded(self, ended: Outcome, seconds: float) -> Mapping[str, object]:
        """The facts of a launch, if anybody wants them."""
        run = next((run for run in self.runs if run.plan.details.layout), None)
        if run is None or not (self._record or registry().has("event")):
            return {}
        from mpirun_kit.launch.bad_nodes import records

        facts = records.facts_of(run, ended, seconds, self.attempt or 1, bool(self.stop and self.stop.failure.cause))
        if self._record:
            records.append(self._record, facts)
        return facts

    def _announce_end(self, ended: Outcome, seconds: float) -> None:
        took = f"{ending(ended.status)} after {span(time.monotonic() - self._began)}"
        if self._embedding is None:
            registry().emit("exit", self.runner, took, self._recorded(ended, seconds))
        will_raise = self._accepted is not None and not ended.is_among(self._accepted)
        is_accepted = self._accepted is not None and not will_raise
        if ended.sentence and not is_accepted:
            if self._logger is not None:
                self._logger.error("%s", ended.sentence)
            elif not will_raise and self._embedding is None:
                for line in (*outcome.about_launches(self.runs, self._keeps_files), ended.sentence):
                    tell_user(line)
        if self._logger is not None:
            self._logger.info("%s %s", shown(self.runner), took)

    def _judge(self, statuses: Sequence[int]) -> Outcome:
        for run in self.runs:
            diagnosis = run.diagnosis if any(statuses) and not (self.stop or self._embedding) else None
            # Before a relaunch the nodes are always asked, since ranks that have lost a peer may be the first to fail.
            if diagnosis and (diagnosis.lost_a_daemon or self.attempt) and not diagnosis.names_a_lost_node:
                diagnosis.silent_hosts = self.monitor().silent_hosts(run)
            run.read_reports()
        if self.stop:
            status = statuses[deciding_stage(statuses)] if statuses else 0
            return Outcome(status or -signal.SIGTERM, self.stop.failure)
        judged = outcome.judge(self.runs, statuses, (self._accepted or frozenset()) - {0})
        if not judged.status or not any(run.plan.launcher for run in self.runs):
            return judged
        self.pipeline.stop(self.signaller.grace)  # a launcher that was killed may have left ranks
        ledger.recheck_hosts()
        for run in self.runs:
            if refusal := missing_program(run.plan, run.environ):
                self.pipeline.complain(refusal[1], None)
                return Outcome(refusal[0])
        return judged

    def _ends_of_output(self) -> dict[str, bytes]:
        output = self._file.read() if self._file else self.pipeline.output[-Tail.SIZE :] or self.diverted.data
        merged = bool(output) and self.runs[-1].stage.stderr == "stdout"
        diagnoses = [run.diagnosis for run in (self.runs[:-1] if merged else self.runs) if run.diagnosis]
        return {"output": output, "standard error": b"".join(diagnosis.errors.data for diagnosis in diagnoses)}

    def _cancel(self) -> None:
        for run in self.runs:
            run.cancel()

    def release(self, keep_files: bool) -> None:
        """End all that runs beside it, and give up its place in the job. It may be called again."""
        if self._alarm is not None:
            self._alarm.close()
        if self._monitor is not None:
            self._monitor.finish()
        guardian, self._guardian = self._guardian, None
        if guardian is not None:
            guardian.dismiss()
        for run in self.runs:
            run.release(keep_files)
        self.signaller.close()

    def abandon(self) -> None:
        """Clean up after an exception in the caller."""
        if self._thread is not None:
            self.terminate()
        elif self.returncode is None:
            self.pipeline.abandon(self.signaller.stop)
            self._cancel()
            self.release(keep_files=False)
            self.done.set()

    def failure(self, accepted: frozenset[int] | None) -> ExitStatusException | None:
        """The exception to raise, if any. With ``accepted`` None, any status of the command's own will do."""
        assert self.returncode is not None
        stop, ended, complaints = self.stop or Stop(), self.outcome, self.pipeline.complaints
        if stop.reason:
            lines = [f"{subject(self.runner)} {'. '.join(filter(None, (stop.reason, stop.whereabouts)))}"]
        elif accepted is None or ended.is_among(accepted):
            return None
        else:
            lines = [*filter(None, [ended.sentence]), f"{subject(self.runner)} {ending(ended.status)}.", *complaints]
            if accepted != {0} and ended.status not in accepted:
                lines.append(f"Accepted statuses: {sorted(accepted)}.")
        if stop.reason or not complaints:
            lines += outcome.about_launches(self.runs, self._keeps_files)
        error = stop.error("\n".join([*lines, *outcome.ends_of(self._output_ends)]), ended.status, ended.failure)
        if stop.reason:
            error.__cause__, error.stacks = stop.cause, stop.stacks
        return error

    def end_within(self, patience: float) -> None:
        """Wait so long for a command in the background, stop it if need be, and keep none of its files."""
        if self._thread is None:
            self.abandon()
        elif not self.done.wait(patience):
            self.terminate()
        with self._stopping:
            self.release(keep_files=False)

    def complete(self, accepted: frozenset[int] | None, capture: bool = False) -> int:
        """Run it to its end, and return its status."""
        self._accepted = accepted
        with signalling.relaying([self.signaller]):
            try:
                self.start(capture, background=False)
                if self._thread is None:
                    self._collect()
                    self.done.set()
                signals.wait(self.done)
            except BaseException:
                self.abandon()
                raise
        if failure := self.failure(accepted):
            raise failure
        return self.outcome.status


def on_each_host(
    words: Sequence[str],
    hosts: Sequence[Host],
    job: Allocation,
    target: Target,
    embedding: Embedding,
    grace: float = tree.GRACE,
) -> Supervisor:
    """Plan a launch of the kit's own, with one unpinned rank on each host, beside whatever else is there."""
    share = tuple(Host(host.name, 1, None, 0, host.component, Pool(0, (), ())) for host in hosts)
    request = Request(allocation=replace(job, hosts=share), agents=True, is_independent=True)
    ranks = mpirun(mpi(list(words)) * len(hosts), mpiimpl=target)
    return Supervisor(ranks, None, None, None, request, embedding, grace)


def run_helpers(
    words: list[str],
    hosts: Sequence[Host],
    job: Allocation,
    target: Target,
    embedding: Embedding,
    until: threading.Event,
) -> bool:
    """Run a helper on each host, until they end or are unwanted. Return whether they failed."""
    helpers = on_each_host(words, hosts, job, target, embedding, grace=1)
    helpers.start(capture=False, background=True)
    while not helpers.done.wait(0.05) and not until.is_set():
        pass
    have_failed = bool(helpers.returncode)
    helpers.end_within(0)
    return have_failed


def wait_for_all(supervisors: Sequence[Supervisor], timeout: float | str | None) -> bool:
    """Wait for commands in the background. Return whether all ended in time. An exception here stops them."""
    deadline = None if timeout is None else time.monotonic() + (seconds(timeout, "timeout") if timeout else 0)
    with signalling.relaying([each.signaller for each in supervisors]):
        try:
            have_ended = all(signals.wait(each.done, deadline) for each in supervisors)
        except BaseException:
            for supervisor in supervisors:
                supervisor.terminate()
            raise
    signalling.stand_by()
    return have_ended
