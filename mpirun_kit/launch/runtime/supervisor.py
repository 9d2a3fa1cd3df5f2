"""One run of a command, from its plans to its status."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from mpirun_kit.errors import CommandTimeout, ExitStatusException, InvalidValue, JobHung, NestedLaunch, warn
from mpirun_kit.expr.runner import Redirect, Runner, Stage
from mpirun_kit.expr.secrets import shown
from mpirun_kit.launch.facts import output_of
from mpirun_kit.launch.machine.nesting import enclosing_launch
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.planner import plan_stage, require_runnable
from mpirun_kit.launch.planning.options import PlanOptions
from mpirun_kit.launch.registry import registry
from mpirun_kit.launch.runtime import scratch
from mpirun_kit.launch.runtime.embedding import Embedding
from mpirun_kit.launch.runtime.stdin import input_of
from mpirun_kit.process import signals, tree
from mpirun_kit.process.guardian import Guardian
from mpirun_kit.process.pipeline import Command, Pipeline, cannot_run
from mpirun_kit.process.streams import require_directory
from mpirun_kit.units import brief, ending, seconds, span

if TYPE_CHECKING:
    from logging import Logger

    from mpirun_kit.process.verdict import Verdict
    from mpirun_kit.process.watch import Watch
    from mpirun_kit.process.watcher import Gauge, Watcher


def missing_program(planned: Plan, environ: Mapping[str, str] = os.environ) -> tuple[int, str] | None:
    """The status and message for a rank's program that cannot be run from this host."""
    layout = planned.details.layout
    if layout is None or registry().has("rank_prefix"):  # a container has files of its own
        return None
    for group in layout.groups:
        program, cwd = group.argv[0], group.cwd or planned.cwd or "."
        path = dict(group.environ).get("PATH") or planned.env.get("PATH") or environ.get("PATH", os.defpath)
        folders = [""] if os.sep in program else path.split(os.pathsep)
        found = [file for folder in folders if os.path.exists(file := os.path.join(cwd, folder, program))]
        if not any(map(shutil.which, found)):
            return cannot_run(program, 13 if found else 2)
    return None


def command_for(stage: Stage, planned: Plan, environ: Mapping[str, str], agents: bool) -> Command:
    """A plan as a command, once it is known to be runnable here."""
    details, refusal = planned.details, None
    if details.layout is not None:
        if not agents and (variable := enclosing_launch(environ)):
            raise NestedLaunch(
                f"Cannot launch {brief(shown(stage))}: this process is itself a rank of a launch ({variable} is set), "
                "and a nested launch would hang or fail. Start the script without srun or mpiexec, or use a Farm."
            )
        require_runnable(planned)
        if details.layout.allocation.this_host():  # elsewhere the nodes may have programs that this host lacks
            refusal = missing_program(planned, environ)
            for group in details.layout.groups:
                require_directory(group.cwd or ".")
    for warning in planned.warnings:
        warn(warning)
    env = {**planned.env, **dict.fromkeys(details.unset)}
    return Command(planned.argv, env, details.clear, planned.cwd, stage.stderr, details.stack, refusal)


def _line_without_values(planned: Plan) -> str:
    groups = planned.details.layout.groups if planned.details.layout else ()
    hidden = {f"{name}={value}": f"{name}=..." for group in groups for name, value in group.environ}
    return shlex.join(hidden.get(word, word) for word in planned.argv)


def _log_launch_line(planned: Plan, logger: Logger | None) -> None:
    """With no logger it goes to the one that produtil uses, if the script logs at all."""
    if logger is not None:
        logger.info("Launch line: %s", brief(planned.to_shell(), 2000))
    elif logging := sys.modules.get("logging"):
        logging.getLogger("mpi_impl").info("Launch line: %s", brief(_line_without_values(planned), 2000))


class Supervisor:
    """Plans a command when it is made, and runs it from ``start`` on. ``done`` is set only if it has a thread."""

    def __init__(
        self,
        runner: Runner,
        logger: Logger | None,
        timeout: float | None,
        watch: Watch | None,
        options: PlanOptions,
        embedding: Embedding | None = None,
    ) -> None:
        self.runner, self._logger, self._timeout, self._watch = runner, logger, timeout, watch
        self._token = tree.new_token()
        self._embedding = embedding
        self._environ = environ = embedding.environ if embedding else os.environ
        if embedding and runner.stdin is None:
            runner = Runner(runner.stages, Redirect(os.devnull), runner.stdout)
        self._stdin = runner.stdin
        if watch is not None:
            from mpirun_kit.process.watch import Watch

            if not isinstance(watch, Watch):
                raise InvalidValue(f"watch= takes a Watch, such as Watch('10m'), not {watch!r}.")
            options = replace(options, watch_token=self._token)
        self.plans = [
            plan_stage(stage, replace(options, stdin=input_of(runner, index)) if stage.job else options, environ)
            for index, stage in enumerate(runner.stages)
        ]
        self._commands = [
            command_for(stage, planned, environ, options.agents)
            for stage, planned in zip(runner.stages, self.plans, strict=True)
        ]
        self._pipeline = Pipeline(self._token, environ, embedding.on_output if embedding else None)
        self._killed = False
        self._guardian: Guardian | None = None
        self._watcher: Watcher | None = None
        self._thread: threading.Thread | None = None
        self.done = threading.Event()
        self._stopping = threading.Lock()
        self._cut_short: tuple[type[ExitStatusException], str] | None = None
        self._verdict: Verdict = "progressing"
        self._began = time.monotonic()
        self.returncode: int | None = None

    def start(self, capture: bool, background: bool) -> None:
        if self._logger is not None:
            self._logger.info("Starting: %s", self.runner)
        for planned in self.plans:
            if planned.launcher:
                _log_launch_line(planned, self._logger)
        if self._embedding is None:
            registry().emit("start", self.runner, "started")
        launches = any(planned.launcher for planned in self.plans)
        if background or launches or threading.current_thread() is not threading.main_thread():
            self._guardian = Guardian(
                self._token, [planned.details.cancel for planned in self.plans if planned.details.cancel]
            )
        for planned in self.plans:
            scratch.prepare(planned)
        if self._watch is not None:
            self._prepare_watch(self._watch)
        if not capture and self._embedding is None:
            for stream in (sys.stdout, sys.stderr):  # what the script has printed comes first in the log
                if stream is not None and not stream.closed:
                    stream.flush()
        self._pipeline.start(self._commands, self._stdin, self.runner.stdout, capture)
        if self._killed:  # by another thread, meanwhile
            self.kill()
        elif self._cut_short:
            self._pipeline.stop()
        if self._guardian is not None:
            self._guardian.track(self._pipeline.pids)
        if self._watcher is not None:
            self._watcher.start()
        # The main thread must not block in a system call while another thread could take a signal meant for it.
        if background or self._timeout is not None or signals.other_threads():
            self._thread = threading.Thread(target=self._supervise, name="mpirun_kit wait", daemon=True)
            self._thread.start()

    def _prepare_watch(self, watch: Watch) -> None:
        from mpirun_kit.launch.runtime.gauges import gauge_for
        from mpirun_kit.process.usage import Meter
        from mpirun_kit.process.watch import patterns
        from mpirun_kit.process.watcher import Watcher

        samplers = registry().samplers()
        remote = [gauge_for(planned, watch, samplers) for planned in self.plans]
        gauges: list[Gauge] = [gauge for gauge in remote if gauge is not None]
        if None in remote:
            gauges.append(Meter(self._token, lambda: self._pipeline.pids, samplers))
        self._watcher = watcher = Watcher(watch, gauges, self._hear, files=patterns(watch, self.runner))
        self._pipeline.listeners.append(lambda _: watcher.progressed())

    def _hear(self, verdict: Verdict, reason: str, evidence: str | None) -> None:
        from mpirun_kit.process.watch import record

        assert self._watch is not None
        changed, self._verdict = verdict != self._verdict, verdict
        record(self._watch, verdict, reason)
        if self._embedding and self._embedding.on_verdict:
            self._embedding.on_verdict(verdict, reason)
        elif changed or evidence is not None:
            message = f"{brief(shown(self.runner), 120)} is {verdict}: {reason}"
            registry().emit("verdict", self.runner, f"{verdict}: {reason}")
            alarming = verdict in ("hung", "stalled", "unknown")
            if self._logger is not None:
                (self._logger.warning if alarming else self._logger.info)("%s", message)
            elif alarming and evidence is None:
                print(f"mpirun_kit: {message}", file=sys.stderr, flush=True)
        if evidence is not None:
            self._cut(JobHung, f"was {verdict} and was stopped: {reason}. Its processes were:\n{evidence}")

    def _cut(self, kind: type[ExitStatusException], message: str) -> None:
        with self._stopping:
            if self.returncode is None and self._cut_short is None:
                self._cut_short = kind, message
                self._pipeline.stop()

    def _supervise(self) -> None:
        timer = None
        if self._timeout is not None:
            message = f"was stopped at its timeout of {span(self._timeout)}"
            timer = threading.Timer(self._timeout, self._cut, (CommandTimeout, message))
            timer.daemon = True
            timer.start()
        try:
            self._collect()
        finally:
            if timer is not None:
                timer.cancel()
            self.done.set()

    def _collect(self) -> None:
        status = self._pipeline.collect()
        with self._stopping:  # a stop that is under way ends first
            if status and any(planned.launcher for planned in self.plans) and not self._cut_short:
                self._pipeline.stop()  # a launcher that was killed may have left ranks
                refusals = (missing_program(planned, self._environ) for planned in self.plans)
                if refusal := next(filter(None, refusals), None):
                    status = refusal[0]
                    self._pipeline.complain(refusal[1], None)
            if status < 0 or self._cut_short:
                self._cancel()
            self.release(keep_files=bool(status) and not self._pipeline.complaints)
            self.returncode = -15 if self._cut_short and not status else status
        took = f"{ending(self.returncode)} after {span(time.monotonic() - self._began)}"
        if self._embedding is None:
            registry().emit("exit", self.runner, took)
        if self._logger is not None:
            self._logger.info("%s %s", self.runner, took)

    def _cancel(self) -> None:
        """Have the scheduler end ranks that have outlived their launcher."""
        for planned in self.plans:
            if planned.details.cancel:
                output_of(*planned.details.cancel)

    def release(self, keep_files: bool) -> None:
        if self._watcher is not None:
            self._watcher.finish()
        guardian, self._guardian = self._guardian, None
        if guardian is not None:
            guardian.dismiss()
        for planned in () if keep_files else self.plans:
            scratch.remove(planned)

    def finish(self) -> int:
        if self._thread is None:
            self._collect()
        else:
            signals.wait(self.done)
        assert self.returncode is not None
        return self.returncode

    def abandon(self) -> None:
        """Clean up after an exception in the caller."""
        if self._thread is not None:
            self.terminate()
        elif self.returncode is None:
            self._pipeline.abandon()
            self._cancel()
            self.release(keep_files=False)

    def failure(self, accepted: frozenset[int] | None) -> ExitStatusException | None:
        """The exception to raise, if any. With ``accepted`` None, any status of the command's own will do."""
        assert self.returncode is not None
        if self._cut_short and self._cut_short[1]:
            return self._cut_short[0](f"{brief(shown(self.runner))} {self._cut_short[1]}", self.returncode)
        if accepted is None or self.returncode in accepted:
            return None
        lines = [f"{brief(shown(self.runner))} {ending(self.returncode)}.", *self._pipeline.complaints]
        if accepted != {0}:
            lines.append(f"Accepted statuses: {sorted(accepted)}.")
        for planned in self.plans:
            if planned.launcher and not self._pipeline.complaints:
                lines.append(f"Launch line: {brief(_line_without_values(planned), 600)}")
                lines += [f"Its generated files are kept in {planned.details.folder}"] if planned.files else []
        return ExitStatusException("\n".join(lines), self.returncode)

    @property
    def output(self) -> bytes:
        """What was captured."""
        return self._pipeline.output

    def terminate(self) -> None:
        self._cut(ExitStatusException, "")
        self.done.wait(tree.GRACE)

    def kill(self) -> None:
        """Send SIGKILL to all that it started, with no warning, and have the scheduler end the ranks elsewhere."""
        self._killed = True
        if self.returncode is None:
            self._cut_short = self._cut_short or (ExitStatusException, "")
            self._pipeline.kill()
            self._cancel()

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
        with signals.cleanup_first():
            try:
                self.start(capture, background=False)
                status = self.finish()
            except BaseException:
                self.abandon()
                raise
        if failure := self.failure(accepted):
            raise failure
        return status


def wait_for_all(supervisors: Sequence[Supervisor], timeout: float | str | None) -> bool:
    """Wait for commands in the background. Return whether all ended in time. An exception here stops them."""
    deadline = None if timeout is None else time.monotonic() + (seconds(timeout, "timeout") if timeout else 0)
    with signals.cleanup_first():
        try:
            return all(signals.wait(each.done, deadline) for each in supervisors)
        except BaseException:
            for supervisor in supervisors:
                supervisor.terminate()
            raise
