"""Makes the lines of command files into tasks, runs them on a farm, and sums up how they ended."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from mpirun_kit.errors import FarmStopped, InvalidValue, StateLost
from mpirun_kit.expr.arguments import THREADS
from mpirun_kit.farm.client.futures import Notifier
from mpirun_kit.farm.cmdfile import reader
from mpirun_kit.farm.cmdfile.line_tasks import LineSurroundings, LineTasks, command_of
from mpirun_kit.farm.cmdfile.reader import CommandFile
from mpirun_kit.farm.core.coordinator import FarmOutcome, Policy
from mpirun_kit.farm.core.nodes import Member
from mpirun_kit.farm.engine import under_launcher
from mpirun_kit.farm.engine.event_thread import Engine, Entry
from mpirun_kit.farm.engine.farm_nodes import FarmNodes, find_nodes, nodes_in_place
from mpirun_kit.farm.functions import pickles
from mpirun_kit.farm.report.console import Console, Logs
from mpirun_kit.farm.resume.results import evidence
from mpirun_kit.farm.tasks import requests
from mpirun_kit.farm.tasks.tasks import DONE, SKIPPED, Shape, Task, TaskSpec
from mpirun_kit.farm.wire.messages import Options
from mpirun_kit.placement.layout import thread_count
from mpirun_kit.process import signals
from mpirun_kit.process.variables import changes_between
from mpirun_kit.units import brief, counted, printable, shell_status, span, whole

if TYPE_CHECKING:
    from mpirun_kit.watch.watcher import Watch


_MAX_LISTED = 50
FileName = str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class LineFailure:
    """A line that failed. ``status`` is as a shell gives it; ``tail`` is the end of its output."""

    file: str
    line: int
    command: str
    status: int
    reason: str
    host: str
    tail: str

    def __str__(self) -> str:
        host = f" on {self.host}" if self.host else ""
        head = f"{self.file}:{self.line} {self.reason}{host}: {brief(printable(self.command), 200)}"
        return "\n".join([head, *(f"    | {line}" for line in self.tail.splitlines())])


@dataclass(frozen=True, slots=True)
class Summary:
    """How a run of command files ended. ``done`` includes the ``reused`` lines, which an earlier run had finished."""

    done: int
    reused: int
    failures: tuple[LineFailure, ...]
    pending: int
    stopped: str
    seconds: float
    returncode: int
    notes: tuple[str, ...] = ()  # nodes that took no part, output that could not be written, and work that was cut off
    would_run: tuple[str, ...] = ()  # of a dry run: each line, with the reason

    @property
    def failed(self) -> int:
        return len(self.failures)

    def __str__(self) -> str:
        lines = [f"FAILED {failure}" for failure in self.failures[:_MAX_LISTED]]
        if rest := self.failures[_MAX_LISTED:]:
            lines.append("Also FAILED: " + brief(" ".join(f"{each.file}:{each.line}" for each in rest), 20_000))
        lines += self.notes
        counts = f"{self.done:,} done" + (f" ({self.reused:,} by an earlier run)" if self.reused else "")
        counts += f", {self.failed:,} failed" + (f", {self.pending:,} left" if self.pending else "")
        total = counted(self.done + self.failed + self.pending, "line")
        return "\n".join(
            [
                *lines,
                f"{total} in {span(self.seconds)}: {counts}." + (f" The farm {self.stopped}." if self.stopped else ""),
            ]
        )


def run_files(
    *files: FileName,
    slots: int | None = None,
    state: FileName | None = None,
    launcher: str | None = None,
    site: FileName | None = None,
    retries: int = 0,
    timeout: float | str | None = None,
    fail_fast: bool = False,
    threads: int | None = None,
    cpus: int | None = None,
    gpus: int = 0,
    watch: Watch | None = None,
    memory: int | str | None = None,
    label: bool = False,
    logs: FileName | None = None,
    keep_done: bool = False,
    dry_run: bool = False,
    grace: float | str | None = None,
    env: Mapping[str, object] | None = None,
    modules: Iterable[str] = (),
    prefix: Iterable[str] = (),
    exclude: str | Iterable[str] = (),
) -> Summary:
    """Run every line of ``files``, as ``mpirun-kit farm`` does. Failures are in the summary, and are not raised.

    ``threads``, ``cpus`` and ``memory`` are for each line; the first two default to each other. ``label`` marks output
    with its line's number, and ``logs``, such as ``"logs/{line}.log"``, sends it to files. ``keep_done`` reuses
    finished lines whatever has changed. ``dry_run`` changes nothing, and the summary lists what would run.
    ``grace`` is how long before the end of the job the lines are told to stop. ``env``, ``modules`` and ``prefix``
    are for each line, as an expression's methods of those names are. ``exclude`` names hosts to leave out.
    """
    resources, dry_run = find_nodes(slots, launcher, site, exclude), requests.is_dry(dry_run)
    if not files:
        raise InvalidValue("No command file was given. Name one or more, or - for standard input.")
    environ = {**os.environ, **resources.machine.site.variables(os.environ, pinned=False)}
    around = LineSurroundings.of(env or {}, modules, prefix, environ)
    if threads is None and env and THREADS in env:
        threads = thread_count(str(env[THREADS]))
    count = None if threads is None else whole(threads, "threads")
    settings: dict[str, object] = {"cpus": count if cpus is None else cpus, "gpus": gpus, "memory": memory}
    settings |= {"timeout": timeout, "retries": retries}
    options = requests.options_from({**settings, "watch": watch}, pin=cpus is not None or threads is not None)
    options = options._replace(threads=count or options.cpus, variables=changes_between(resources.environ, os.environ))
    requests.require_room("Each line", options, resources.sizes)
    names = [os.fspath(file) for file in files]
    members = [
        each._replace(settings=around.applied_to(each.settings))
        for each in resources.members(requests.samplers() if watch else b"", grace=grace)
    ]
    environ |= members[0].settings.cpu_variables(options.cpus)
    hidden = members[0].settings.hidden_among(environ)
    command_files = [reader.read_or_follow(name, hidden) for name in names]
    is_resumed = state is not None and os.path.isdir(state)
    tasks = LineTasks(options, watch, around.over(environ), dry_run, is_resumed, around)
    streamed = any(file.needs_a_thread for file in command_files)
    mark = "{file}:{line}: " if len(files) > 1 else "{line}: "
    files_of_output = None if logs is None or dry_run else Logs(os.fspath(logs), names)
    console = Console(("rerun",), "line", label=mark if label else "", logs=files_of_output, streams=tasks.streams)
    first_signal = signal.SIGTERM if fail_fast else 0
    policy = Policy(first_signal, marks_ends=logs is not None, keep_done=bool(keep_done), dry_run=dry_run)
    with contextlib.closing(tasks):
        summary = _run(resources, members, tasks.of_files(command_files), console, state, policy, streamed)
        if state is not None and summary.reused and not dry_run:
            (tasks.repeat_output if files_of_output is None else files_of_output.restore)(os.fspath(state))
        return _finished(summary, tasks)


def _finished(summary: Summary, tasks: LineTasks) -> Summary:
    """Run the files' EXIT traps, which may make a success a failure, and add the lines that a dry run cannot judge."""
    failures = tasks.close(summary.returncode)
    return replace(
        summary,
        returncode=summary.returncode or int(bool(failures)),
        notes=(*summary.notes, *failures),
        pending=summary.pending + len(tasks.may_run),
        would_run=(*summary.would_run, *tasks.may_run),
    )


def _run(
    resources: FarmNodes,
    members: list[Member],
    entries: Iterable[Entry],
    console: Console,
    state: FileName | None,
    policy: Policy,
    streamed: bool,
) -> Summary:
    """Run the entries on a new farm. If they are ``streamed`` they may be slow to come, and each starts as it does."""
    began = time.monotonic()
    engine = Engine(resources, members, state, Notifier(console), policy)
    unreadable: list[Exception] = []
    all_read = threading.Event()

    def read() -> None:
        try:
            for entry in entries:
                engine.post(engine.coordinator.add, *entry)
            if engine.error is None:
                all_read.set()
        except Exception as error:  # the lines before it still finish
            if not engine.closed.is_set():
                unreadable.append(error)
        engine.post(engine.coordinator.finish)

    def stop(number: int, _: object) -> None:
        engine.stop(FarmStopped(f"was stopped by {signal.Signals(number).name}"), number != signal.SIGINT)

    ending = signal.SIGINT, *resources.ending_signals
    with signals.handling(stop, *ending), signals.handling(engine.pass_on, *signals.NOTICES):
        try:
            if streamed:
                threading.Thread(target=read, name="mpirun_kit lines", daemon=True).start()
            else:
                all_read.set()
                engine.add_all(entries)
                engine.post(engine.coordinator.finish)
            signals.wait(engine.ended)
        except BaseException as error:
            engine.stop(FarmStopped(f"was stopped by {type(error).__name__}"))
            signals.wait(engine.ended)
            raise
    summary = _summary(engine.outcome, all_read.is_set(), console.lost, time.monotonic() - began)
    if unreadable and summary.done + summary.failed == summary.reused:
        raise unreadable[0]
    return replace(
        summary, returncode=summary.returncode or len(unreadable), notes=(*summary.notes, *map(str, unreadable))
    )


def _summary(outcome: FarmOutcome, all_read: bool, lost_output: str, took: float) -> Summary:
    error = outcome.error
    failures = _failures(outcome.failures)
    done = outcome.counts[DONE] - len(outcome.would_run)
    orderly = isinstance(error, FarmStopped) and not isinstance(error, StateLost)
    if error is not None and not isinstance(error, FarmStopped) and not (done or failures or outcome.had_agents):
        raise pickles.opened(error)
    unfinished = error is not None and (outcome.pending or not all_read or not orderly) and not outcome.failed_fast
    notes = [
        (f"{outcome.absent.rstrip('.')}." if outcome.absent else ""),
        (f"The farm {lost_output}." if lost_output else ""),
        outcome.cut_off.sentence("line"),
    ]
    return Summary(
        done=done,
        reused=outcome.counts["reused"],
        failures=failures,
        pending=outcome.pending + outcome.counts[SKIPPED] + len(outcome.would_run),
        stopped=("" if error is None else str(error) if orderly else f"stopped: {error}").rstrip("."),
        seconds=took,
        returncode=os.EX_TEMPFAIL if unfinished else int(bool(failures or lost_output)),
        notes=tuple(filter(None, notes)),
        would_run=tuple(_would_run(task, why) for task, why in sorted(outcome.would_run, key=lambda each: each[0].id)),
    )


def _would_run(task: Task, why: str) -> str:
    return f"{task} would run, since {why or 'no run has finished it'}: {brief(command_of(task.key), 200)}"


def _failures(tasks: Sequence[Task]) -> tuple[LineFailure, ...]:
    failures = []
    for task in sorted(tasks, key=lambda task: task.id):
        failure = task.failure_state()
        assert failure.fault is not None
        fault, command = failure.fault, command_of(task.key)
        status = shell_status(fault.status or 1)
        failures.append(
            LineFailure(task.spec.file, task.line, command, status, fault.message, failure.host, evidence(fault))
        )
    return tuple(failures)


def world_size() -> int:
    """How many copies the launcher started. Only the first returns from here."""
    world = under_launcher.join()
    return len(world.names) if world else 1


def run_serial(
    files: list[CommandFile],
    *,
    slots: int = 1,
    by_rank: bool = False,
    abort: bool = False,
    env: Mapping[str, str] | None = None,
) -> tuple[Summary, int]:
    """Run the files as mpiserial does, and return the summary and the highest status.

    ``slots`` counts only without a launcher. With ``by_rank``, command i runs on rank i.
    """
    resources = nodes_in_place(slots)
    size = world_size()
    streamed = any(file.needs_a_thread for file in files)
    lines = LineTasks(Options(threads=0), environ={**os.environ, **(env or {})})
    tasks = [] if streamed else list(lines.of_files(files))
    if by_rank and len(tasks) != size:
        raise InvalidValue(
            f"-M runs line i on rank i, but there are {counted(len(tasks), 'command')} for {counted(size, 'rank')}. "
            "Start one rank for each command, or use -m."
        )
    if by_rank:
        for rank, (task, _) in enumerate(tasks):
            task.spec = TaskSpec(task.spec.kind, task.spec.options, Shape(node=rank), task.spec.file)

    def node_env(rank: int) -> dict[str, str]:
        return {**(env or {}), "SCR_COMM_RANK": str(rank), "SCR_COMM_SIZE": str(size)}

    members = resources.members(node_variables=node_env)
    console = Console(prefix="mpiserial")
    entries = lines.of_files(files) if streamed else tasks
    policy = Policy(signal.SIGINT * abort)
    with contextlib.closing(lines):
        summary = _finished(_run(resources, members, entries, console, None, policy, streamed), lines)
    highest = max((failure.status for failure in summary.failures), default=summary.returncode)
    return summary, max(highest, 128 + signal.SIGTERM) if summary.returncode == os.EX_TEMPFAIL else highest
