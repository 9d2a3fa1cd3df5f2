"""One run of a command, from its plans to its status."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
import threading
import time
from typing import TYPE_CHECKING

from mpirun_kit.errors import CommandTimeout, ExitStatusException, InvalidValue, JobHung, NestedLaunch, warn
from mpirun_kit.expr.runner import Runner, Stage
from mpirun_kit.launch.machine.nesting import enclosing_launch
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.planner import Options, plan_stage, require_runnable
from mpirun_kit.launch.registry import registry
from mpirun_kit.process import signals, tree
from mpirun_kit.process.guardian import Guardian
from mpirun_kit.process.pipeline import Command, Pipeline, cannot_run
from mpirun_kit.process.streams import require_directory
from mpirun_kit.units import brief, ending, span

if TYPE_CHECKING:
    from logging import Logger

    from mpirun_kit.process.tap import Taps
    from mpirun_kit.process.verdict import Verdict
    from mpirun_kit.process.watch import Watch
    from mpirun_kit.process.watcher import Gauge, Watcher


def missing_program(planned: Plan) -> tuple[int, str] | None:
    """The status and message for a rank's program that cannot be run from this host."""
    layout = planned._details.layout
    if layout is None or registry().has("rank_prefix"):  # a container has files of its own
        return None
    for group in layout.groups:
        program, cwd = group.argv[0], group.cwd or planned.cwd or "."
        path = dict(group.environ).get("PATH") or planned.env.get("PATH") or os.environ.get("PATH", os.defpath)
        folders = [""] if os.sep in program else path.split(os.pathsep)
        found = [file for folder in folders if os.path.exists(file := os.path.join(cwd, folder, program))]
        if not any(map(shutil.which, found)):
            return cannot_run(program, 13 if found else 2)
    return None


def command_for(stage: Stage, planned: Plan) -> Command:
    """A plan as a command, once it is known to be runnable here."""
    details, refusal = planned._details, None
    if details.layout is not None:
        if variable := enclosing_launch(os.environ):
            raise NestedLaunch(
                f"Cannot launch {brief(repr(stage))}: this process is itself a rank of a launch ({variable} is set), "
                "and a nested launch would hang or fail. Start the script without srun or mpiexec, or use a Farm."
            )
        require_runnable(planned)
        if details.layout.allocation.this_host():  # elsewhere the nodes may have programs that this host lacks
            refusal = missing_program(planned)
            for group in details.layout.groups:
                require_directory(group.cwd or ".")
    for warning in planned.warnings:
        warn(warning)
    env = {**planned.env, **dict.fromkeys(details.unset)}
    return Command(planned.argv, env, details.clear, planned.cwd, stage.stderr, details.stack, refusal)


class Execution:
    """A started command. ``runbg`` returns one."""

    def __init__(
        self, runner: Runner, logger: Logger | None, timeout: float | None, watch: Watch | None, options: Options
    ) -> None:
        self._runner, self._logger, self._timeout, self._watch = runner, logger, timeout, watch
        self._token = tree.new_token()
        self._taps: Taps | None = None
        if watch is not None:
            from mpirun_kit.process.watch import Watch

            if not isinstance(watch, Watch):
                raise InvalidValue(f"watch= takes a Watch, such as Watch('10m'), not {watch!r}.")
            options = Options(watch_token=self._token)
        self._plans = [plan_stage(stage, options) for stage in runner.stages]
        self._commands = list(map(command_for, runner.stages, self._plans))
        self._pipeline = Pipeline(self._token)
        self._guardian: Guardian | None = None
        self._watcher: Watcher | None = None
        self._thread: threading.Thread | None = None
        self._done = threading.Event()
        self._stopping = threading.Lock()
        self._cut_short: tuple[type[ExitStatusException], str] | None = None
        self._verdict: Verdict = "progressing"
        self._began = time.monotonic()
        self.returncode: int | None = None

    def _start(self, capture: bool, background: bool) -> None:
        if self._logger is not None:
            self._logger.info("Starting: %s", self._runner)
            for planned in self._plans:
                if planned.launcher:
                    self._logger.info("Launch line: %s", brief(planned.to_shell(), 2000))
        registry().emit("start", self._runner, "started")
        launches = any(planned.launcher for planned in self._plans)
        if background or launches or threading.current_thread() is not threading.main_thread():
            self._guardian = Guardian(self._token)
        for planned in self._plans:
            planned._write_files()
        if self._watch is not None:
            self._prepare_watch(self._watch)
        if not capture:
            for stream in (sys.stdout, sys.stderr):  # what the script has printed comes first in the log
                if stream is not None and not stream.closed:
                    stream.flush()
        self._pipeline.start(self._commands, self._runner.stdin, self._runner.stdout, capture)
        if self._guardian is not None:
            self._guardian.track(self._pipeline.pids)
        if self._watcher is not None:
            self._watcher.start()
        if background or self._timeout is not None:
            self._thread = threading.Thread(target=self._supervise, name="mpirun_kit wait", daemon=True)
            self._thread.start()

    def _prepare_watch(self, watch: Watch) -> None:
        from mpirun_kit.launch.runtime.gauges import gauge_for
        from mpirun_kit.process.tap import Taps
        from mpirun_kit.process.usage import Meter
        from mpirun_kit.process.watcher import Watcher

        samplers = registry().samplers()
        remote = [gauge_for(planned, watch, samplers) for planned in self._plans]
        gauges: list[Gauge] = [gauge for gauge in remote if gauge is not None]
        if None in remote:
            gauges.append(Meter(self._token, lambda: self._pipeline.pids, samplers))
        self._watcher, self._taps = Watcher(watch, gauges, self._hear, files=watch._patterns(self._runner)), Taps()
        self._taps.on_output = self._watcher.progressed
        self._pipeline = Pipeline(self._token, self._taps)

    def _hear(self, verdict: Verdict, reason: str, evidence: str | None) -> None:
        assert self._watch is not None
        changed, self._verdict = verdict != self._verdict, verdict
        self._watch._record(verdict, reason)
        if changed or evidence is not None:
            message = f"{brief(repr(self._runner), 120)} is {verdict}: {reason}"
            registry().emit("verdict", self._runner, f"{verdict}: {reason}")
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
            self._done.set()

    def _collect(self) -> None:
        if self._taps is not None and self._pipeline.captures:
            reader = threading.Thread(target=self._pipeline.read, daemon=True)
            reader.start()
            status = self._pipeline.wait()
            self._release_taps()
            reader.join()
        else:
            self._pipeline.read()
            status = self._pipeline.wait()
        with self._stopping:  # a stop that is under way ends first
            if status and any(planned.launcher for planned in self._plans) and not self._cut_short:
                self._pipeline.stop()  # a launcher that was killed may have left ranks
                if refusal := next(filter(None, map(missing_program, self._plans)), None):
                    status = refusal[0]
                    self._pipeline.complain(refusal[1], None)
            self._release(keep_files=bool(status) and not self._pipeline.complaints)
            self.returncode = -15 if self._cut_short and not status else status
        took = f"{ending(self.returncode)} after {span(time.monotonic() - self._began)}"
        registry().emit("exit", self._runner, took)
        if self._logger is not None:
            self._logger.info("%s %s", self._runner, took)

    def _release_taps(self) -> None:
        taps, self._taps = self._taps, None
        if taps is not None:
            taps.close()

    def _release(self, keep_files: bool) -> None:
        if self._watcher is not None:
            self._watcher.finish()
        self._release_taps()
        guardian, self._guardian = self._guardian, None
        if guardian is not None:
            guardian.dismiss()
        for planned in () if keep_files else self._plans:
            planned._remove_files()

    def _finish(self) -> int:
        if self._thread is None:
            self._collect()
        else:
            signals.wait(self._done)
        assert self.returncode is not None
        return self.returncode

    def _abandon(self) -> None:
        """Clean up after an exception in the caller."""
        if self._thread is not None:
            self.terminate()
        elif self.returncode is None:
            self._pipeline.abandon()
            self._release(keep_files=False)

    def _failure(self, accepted: frozenset[int] | None) -> ExitStatusException | None:
        """The exception to raise, if any. With ``accepted`` None, any status of the command's own will do."""
        assert self.returncode is not None
        if self._cut_short and self._cut_short[1]:
            return self._cut_short[0](f"{brief(repr(self._runner))} {self._cut_short[1]}", self.returncode)
        if accepted is None or self.returncode in accepted:
            return None
        lines = [f"{brief(repr(self._runner))} {ending(self.returncode)}.", *self._pipeline.complaints]
        if accepted != {0}:
            lines.append(f"Accepted statuses: {sorted(accepted)}.")
        for planned in self._plans:
            if planned.launcher and not self._pipeline.complaints:
                lines.append(f"Launch line: {brief(shlex.join(planned.argv), 600)}")
                lines += [f"Its generated files are kept in {planned._details.folder}"] if planned.files else []
        return ExitStatusException("\n".join(lines), self.returncode)

    def poll(self) -> int | None:
        """The status, or None while it runs."""
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        """Wait for the end and return the status, or None if ``timeout`` seconds pass first.

        Raises ``CommandTimeout`` or ``JobHung`` if the command's own limit or watch stopped it.
        """
        from mpirun_kit.launch.running import waitprocs

        if waitprocs([self], timeout=timeout) and (failure := self._failure(None)):
            raise failure
        return self.returncode

    def terminate(self) -> None:
        """Stop the command and all that it started, and wait until they are gone."""
        self._cut(ExitStatusException, "")
        self._done.wait(tree.GRACE)

    def __enter__(self) -> Execution:
        return self

    def __exit__(self, *exception: object) -> None:
        self.terminate()

    def __repr__(self) -> str:
        return f"<{brief(repr(self._runner))}: {'running' if self.returncode is None else ending(self.returncode)}>"
