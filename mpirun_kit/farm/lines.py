"""Runs command files on a farm."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mpirun_kit.errors import FarmStopped, InvalidValue
from mpirun_kit.farm import command_files, requests
from mpirun_kit.farm.command_files import CommandFile
from mpirun_kit.farm.console import Console
from mpirun_kit.farm.coordinator import Policy
from mpirun_kit.farm.engine import Engine
from mpirun_kit.farm.ledger import evidence
from mpirun_kit.farm.protocol import SHELL, Options
from mpirun_kit.farm.state.journal import printable
from mpirun_kit.farm.task import Kind, Task
from mpirun_kit.farm.territory import Territory, survey
from mpirun_kit.process import signals
from mpirun_kit.units import brief, counted, seconds, shell_status, span, whole

if TYPE_CHECKING:
    from mpirun_kit.process.watch import Watch

SHOWN = ("verdict", "retry", "relaunch", "node_lost")
_MAX_LISTED = 50
FileName = str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class Failure:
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
    failures: tuple[Failure, ...]
    pending: int
    stopped: str
    seconds: float
    returncode: int

    @property
    def failed(self) -> int:
        return len(self.failures)

    def __str__(self) -> str:
        lines = [f"FAILED {failure}" for failure in self.failures[:_MAX_LISTED]]
        if rest := self.failures[_MAX_LISTED:]:
            lines.append("Also FAILED: " + brief(" ".join(f"{each.file}:{each.line}" for each in rest), 20_000))
        counts = f"{self.done:,} done" + f" ({self.reused:,} by an earlier run)" * bool(self.reused)
        counts += f", {self.failed:,} failed" + f", {self.pending:,} left" * bool(self.pending)
        total = counted(self.done + self.failed + self.pending, "line")
        return "\n".join(
            [*lines, f"{total} in {span(self.seconds)}: {counts}." + f" The farm {self.stopped}." * bool(self.stopped)]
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
) -> Summary:
    """Run every line of ``files``, as ``mpirun-kit farm`` does. Failures are in the summary, and are not raised.

    ``threads`` and ``cpus`` are for each line, and each defaults to the other.
    """
    territory = survey(slots, launcher, site)
    if not files:
        raise InvalidValue("No command file was given. Name one or more, or - for standard input.")
    size = 1 if cpus is None and threads is None else whole(threads if cpus is None else cpus, "cpus")
    limit = None if timeout is None else seconds(timeout, "timeout")
    count, pin = size if threads is None else whole(threads, "threads"), cpus is not None or threads is not None
    options = Options(size, whole(gpus, "gpus", 0), count, pin, limit, whole(retries, "retries", 0))
    options = options._replace(watch=requests.watch_settings(watch))
    requests.require_room("Each line", options, territory.sizes)
    read = [command_files.read(file) for file in files]
    console = Console(SHOWN, sum(len(file.commands) for file in read))
    return run_tasks(territory, tasks_of(read, options, watch), console, state, Policy(signal.SIGTERM * fail_fast))


def tasks_of(files: list[CommandFile], options: Options, watch: Watch | None = None) -> Iterator[Task]:
    """A line is known by its text and by which occurrence of that text it is. This empties ``files``."""
    seen: dict[str, int] = {}
    while files:
        file = files.pop(0)
        kind = Kind(SHELL, options._replace(shell=file.shell, cwd=os.getcwd()), file=file.name)
        kind.watch = watch
        for number, text in zip(file.numbers, file.commands, strict=True):
            key = text if text.isascii() or (shown := printable(text)) == text else shown + "\nbytes"
            seen[key] = occurrence = seen.get(key, 0) + 1
            key = key if occurrence == 1 else f"{key}\n{occurrence}"
            yield Task(kind, text, key, key, "", number)


def run_tasks(
    territory: Territory,
    tasks: Iterable[Task],
    console: Console,
    state: FileName | None = None,
    policy: Policy = Policy(),  # noqa: B008
    node_env: Callable[[int], dict[str, str]] | None = None,
) -> Summary:
    """With ``node_env``, which gives each node's variables, the commands inherit their agent's streams."""
    began, engine = time.monotonic(), Engine(territory, state, console, policy, node_env=node_env)

    def stop(number: int, _: object) -> None:
        engine.stop(FarmStopped(f"was stopped by {signal.Signals(number).name}"))

    with signals.handling(stop, signal.SIGINT, *signals.ENDING):
        try:
            engine.load(tasks)
            engine.finish()
            signals.wait(engine.ended)
        except BaseException as error:
            engine.stop(FarmStopped(f"was stopped by {type(error).__name__}"))
            signals.wait(engine.ended)
            raise
        finally:
            console.close()
    ledger = engine.ledger
    if engine.error is not None and not ledger.counts["done"] + ledger.counts["failed"] and not engine.had_agents:  # noqa: SIM102
        if not isinstance(engine.error, FarmStopped):
            raise engine.error
    failures = _failures(ledger.failures)
    stopped = (
        str(engine.error or "")
        if isinstance(engine.error, FarmStopped) or not engine.error
        else f"stopped: {engine.error}"
    )
    early = (
        (ledger.open or not isinstance(engine.error, FarmStopped))
        and engine.error
        and not engine.coordinator.failed_fast
    )
    status = os.EX_TEMPFAIL if early else int(bool(failures))
    counts = ledger.counts["done"], ledger.counts["reused"], failures, len(ledger.open)
    return Summary(*counts, stopped.rstrip("."), time.monotonic() - began, status)


def _failures(tasks: Sequence[Task]) -> tuple[Failure, ...]:
    failures = []
    for task in sorted(tasks, key=lambda task: task.id):
        trouble = task.troubled()
        assert trouble.fault is not None
        fault, command = trouble.fault, task.key.partition("\n")[0]
        status = shell_status(fault.status or 1)
        failures.append(
            Failure(task.kind.file, task.line, command, status, fault.message, trouble.host, evidence(fault))
        )
    return tuple(failures)
