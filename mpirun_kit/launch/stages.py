"""One stage of a running command: its input, plan, files, place in the job and process, and what is said of it."""

from __future__ import annotations

import contextlib
import functools
import os
import shlex
import shutil
import stat
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from mpirun_kit.cluster.facts import output_of
from mpirun_kit.cluster.machine import enclosing_launch
from mpirun_kit.cluster.plugin_api.launcher import Input, Request, Sign
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.errors import MPIConfigError, NestedLaunch, SiteError, is_on_command_line, warn
from mpirun_kit.expr.arguments import shown
from mpirun_kit.expr.commands import Runner, Stage
from mpirun_kit.expr.ranks import distinct
from mpirun_kit.launch.failure.diagnosis import Diagnosis
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.resolve import plan_stage, require_runnable
from mpirun_kit.launch.sharing import Reservation, ledger, reserve
from mpirun_kit.placement.layout import Layout
from mpirun_kit.process import scratch, shared_disk
from mpirun_kit.process.pipeline import ReadyStage, cannot_run, require_directory
from mpirun_kit.units import brief

if TYPE_CHECKING:
    from logging import Logger

    from mpirun_kit.watch.watcher import Verdict

HELPERS_AT_ONCE = 32  # launches of the kit's own
LINE_LOGGER = "mpi_impl"
_run_once = functools.cache(output_of)


@dataclass(eq=False, repr=False)
class Embedding:
    """Takes the place of the process's own environment and streams.

    The command reads no input but its own redirect, plugins hear nothing of it, and it holds nothing in the ledger.
    The callbacks run on threads of the command's own. ``on_output`` gets 1 or 2 and what was not redirected, and the
    command waits while it blocks. Where a callback is None, the process's streams serve.
    """

    environ: Mapping[str, str]
    on_output: Callable[[int, bytes], None] | None = None
    on_verdict: Callable[[Verdict, str], None] | None = None
    stacks_folder: str | None = None
    waits_out_stalls: bool = False  # its timeout does not count the time in which its directory's disk is silent


def input_of(runner: Runner, stage: int, cwd: str | None = None) -> Input:
    """What a stage has on its input. ``cwd`` is given for a farm's task, which runs there and inherits none."""
    source = runner.stdin
    if stage:
        return Input(None, reopens=True)
    if isinstance(source, bytes):
        return Input(len(source), reopens=True)
    if source is None and cwd:
        return Input()
    with contextlib.suppress(OSError):
        if source is not None and isinstance(source.target, str):
            status = os.stat(os.path.join(cwd or "", source.target))
            return Input(status.st_size, reopens=True) if stat.S_ISREG(status.st_mode) else Input()
        descriptor = 0 if source is None else source.target.fileno()  # type: ignore[union-attr]
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            return Input(status.st_size, reopens=source is None and os.lseek(descriptor, 0, os.SEEK_CUR) == 0)
        if stat.S_ISFIFO(status.st_mode):
            # A named pipe whose writer has gone would never open again.
            return Input(None, os.readlink(f"/proc/self/fd/{descriptor}").startswith("pipe:"), finite=False)
    return Input()


def missing_program(planned: Plan, environ: Mapping[str, str] = os.environ) -> tuple[int, str] | None:
    """The status and message for a rank's program that cannot be run from this host."""
    layout = planned.details.layout
    if layout is None or registry().has("rank_prefix"):  # a container has files of its own
        return None
    for group in layout.groups:
        program, cwd = (group.prefix or group.argv)[0], group.cwd or planned.cwd or "."
        path = dict(group.environ).get("PATH") or planned.env.get("PATH") or environ.get("PATH", os.defpath)
        folders = [""] if os.sep in program else path.split(os.pathsep)
        exists = shared_disk.exists if os.sep in program else os.path.exists  # another node may have just built it
        found = [file for folder in folders if exists(file := os.path.join(cwd, folder, program))]
        if not any(map(shutil.which, found)):
            return cannot_run(program, 13 if found else 2)
    return None


class StageRun:
    """One stage of a running command.

    It is planned as if it had the job to itself. If its request ``shares`` the job, ``claim`` may then move it.
    """

    def __init__(self, stage: Stage, request: Request, environ: Mapping[str, str]) -> None:
        self.stage = stage
        self.environ = environ
        self._request = request
        self.plan = plan_stage(stage, request, environ)
        if layout := self.plan.details.layout:
            self._require_startable()
        self._batch = stage.job is not None and stage.job.ranks.check_serial()[0]
        self._shares = request.shares and layout is not None and not layout.allocation.imagined
        self.runs_users_ranks = layout is not None and not (self._batch or request.agents)
        self.diagnosis: Diagnosis | None = None
        self.usage: dict[int, tuple[float, int]] = {}  # by rank: seconds of CPU, and peak memory
        self._place: Reservation | None = None

    @property
    def layout(self) -> Layout:
        """The layout of a stage that is a launch."""
        assert self.plan.details.layout is not None
        return self.plan.details.layout

    def _require_startable(self) -> None:
        if not self._request.agents and (variable := enclosing_launch(self.environ)):
            raise NestedLaunch(
                f"Cannot launch {subject(self.stage)}: this process is itself a rank of a launch ({variable} is set), "
                "and a nested launch would hang or fail. Start the script without srun or mpiexec, or use a Farm."
            )
        require_runnable(self.plan)
        for group in self.layout.groups if self.layout.allocation.this_host() else ():
            require_directory(group.cwd or ".")

    def freeze(self, environ: Mapping[str, str]) -> None:
        """Fix its directory and variables for a later start, when the script may have changed its own."""
        self.environ = environ
        self.stage = replace(self.stage, cwd=os.path.abspath(self.stage.cwd or "."))
        self.plan = replace(self.plan, cwd=self.stage.cwd)

    def claim(self, alone: bool, may_wait: bool) -> bool:
        """Hold its place in the ledger, if it needs one. False if it has to wait for room."""
        if self._shares:
            self._place = reserve(self.plan.details, alone, self._batch, may_wait)
        return not self._shares or self._place is not None

    def prepare(self, logger: Logger | None, on_failure: Callable[[StageRun, Sign], None]) -> ReadyStage:
        """Plan it for the place that ``claim`` found, give the plan's warnings, and write its files."""
        if self._place and (self._place.moved or (self._place.unpinned and self.plan.details.binding != "none")):
            self._move(self._place.moved or self.layout, self._place.unpinned)
        if self._place and self._place.crowded:
            self.say_crowded("It starts as it would alone, and may share their cores or wait for them.")
        planned, details = self.plan, self.plan.details
        for warning in planned.warnings:
            warn(warning)
        if planned.launcher:
            _log_launch_line(planned, logger)
            self._write_files()
        here = details.layout and details.layout.allocation.this_host()  # other nodes may have programs that it lacks
        refusal = missing_program(planned, self.environ) if here else None
        if self.runs_users_ranks and refusal is None:
            self.diagnosis = Diagnosis(planned, self.environ, lambda sign: on_failure(self, sign))
        return ReadyStage(
            argv=planned.argv,
            env={**planned.env, **details.observer_env, **dict.fromkeys(details.unset)},
            clear=details.clear,
            stack=details.site.stack_bytes,
            cwd=planned.cwd,
            refusal=refusal,
            on_errors=self.diagnosis.hear if self.diagnosis else None,
        )

    def say_crowded(self, outcome: str) -> None:
        warn(
            f"Too little of the job is free for {subject(self.stage, 120)} beside the other launches and farms "
            f"of this script. {outcome} Let those end first, or ask for a larger job."
        )

    def _move(self, layout: Layout, unpinned: bool) -> None:
        request = replace(self._request, placed=layout, unpinned=unpinned, folder=self.plan.details.folder)
        try:
            moved = plan_stage(self.stage, request, self.environ)
        except (MPIConfigError, SiteError) as error:
            warn(f"{subject(self.stage, 120)} cannot be kept apart from other work in the job. {error}")
        else:
            earlier = self.plan.warnings if self.plan.details.binding == "none" else ()
            self.plan = replace(moved, warnings=tuple(dict.fromkeys((*earlier, *moved.warnings))))

    def _write_files(self) -> None:
        details = self.plan.details
        if details.before:
            _run_once(*details.before)
        is_needed = self.plan.files or details.needs_folder
        try:
            if is_needed or details.wrapper.wanted or details.observed:
                scratch.make(details.folder)
            for path, text in self.plan.files.items():
                mode = 0o777 if text.startswith("#!") else 0o666
                with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
                    file.write(os.fsencode(text))
        except OSError as error:
            if is_needed:  # otherwise the ranks report by standard error
                scratch.remove(details.folder)
                raise MPIConfigError(
                    f"Cannot write the launch's files in {details.folder}: {error.strerror}. "
                    "Set MPIRUN_KIT_SCRATCH to a folder that you can write and all nodes see."
                ) from None

    def note_usage(self, rank: int, cpu_seconds: float, peak: int) -> None:
        """Keep the most that has been heard of a rank, from the samples and from its wrapper."""
        cpu_before, peak_before = self.usage.get(rank, (0.0, 0))
        self.usage[rank] = max(cpu_seconds, cpu_before), max(peak, peak_before)

    def read_reports(self) -> None:
        """Read how its ranks ended and what they used, once the launcher has ended."""
        for report in self.diagnosis.read_reports() if self.diagnosis else ():
            if report.rank is not None and report.use is not None:
                self.note_usage(report.rank, *report.use)

    def clean_up_commands(self) -> list[Sequence[str]]:
        """The commands for a guardian to run if this process is killed."""
        cancel, folder = self.plan.details.cancel, self.plan.details.folder
        return [command for command in (cancel, folder and ("rm", "-rf", folder)) if command]

    def cancel(self) -> None:
        """Have the scheduler end ranks that have outlived their launcher."""
        if self.plan.details.cancel:
            output_of(*self.plan.details.cancel)

    def release(self, keep_files: bool) -> None:
        """Give up its place, and its folder unless that has files that are to be kept."""
        if self._place is not None:
            ledger.release(self._place)
        if keep_files and self.plan.files:
            scratch.keep(self.plan.details.folder)
        elif self.plan.details.folder:
            scratch.remove(self.plan.details.folder)


def subject(command: Runner | Stage, limit: int = 300) -> str:
    """What a message calls a command. On the command line there is no expression to show."""
    stages = command.stages if isinstance(command, Runner) else (command,)
    if is_on_command_line() and (job := stages[0].job):
        programs = dict.fromkeys(rank.argv[0] for rank in distinct(job.ranks) if rank.argv)
        return brief(f"the launch of {' and '.join(programs)}", limit)
    return brief(shown(command), limit)


def _log_launch_line(planned: Plan, logger: Logger | None) -> None:
    """Log a launch's line. With no logger it goes to the one that produtil uses, if the script logs at all."""
    if logger is None and (logging := sys.modules.get("logging")):
        logger = logging.getLogger(LINE_LOGGER)
    if logger is not None:
        logger.info("Launch line: %s", brief(shlex.join(planned.argv), 20_000))


def tell_user(message: str, logger: Logger | None = None) -> None:
    """Give the logger a warning or, with none, print it."""
    if logger is not None:
        logger.warning("%s", message)
        return
    with contextlib.suppress(OSError, ValueError):  # the stream may be closed
        print(f"mpirun-kit: {message}", file=sys.stderr, flush=True)


def flush_own_streams() -> None:
    """Flush what the script has printed, so that it comes before a command's output in the log."""
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()
