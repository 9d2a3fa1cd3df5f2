"""Launches again after a failure that is a node's, once the old ranks are gone and the user's command has prepared."""

import functools
import inspect
import os
import select
import stat
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from logging import Logger
from typing import Any

from mpirun_kit.cluster.machine import this_machine
from mpirun_kit.cluster.plugin_api.launcher import Request
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.errors import CommandTimeout, ExitStatusException, InvalidRunArgument, MpirunKitError, term
from mpirun_kit.expr.build import batchexe
from mpirun_kit.expr.commands import Redirect, Runner
from mpirun_kit.launch import wall_clock
from mpirun_kit.launch.bad_nodes import avoided
from mpirun_kit.launch.bad_nodes.screen import screen_and_tell
from mpirun_kit.launch.failure.outcome import OF_A_NODE
from mpirun_kit.launch.resolve import plan_stage
from mpirun_kit.launch.sharing import ledger
from mpirun_kit.launch.stages import tell_user
from mpirun_kit.launch.supervisor import Supervisor
from mpirun_kit.placement.allocation import Allocation, summary
from mpirun_kit.placement.layout import Layout
from mpirun_kit.units import brief, ending, span, whole

_LEAST_LEFT = 60.0  # seconds of the job, without which nothing is launched again
_FOR_SCHEDULER = 360.0  # seconds for it to take a node out of the job. Slurm notices a dead one within 300 by default
_FOR_INPUT = 5.0  # seconds for which a pipe may be silent before it is refused
_MOST_INPUT = 1 << 28  # bytes
_NO_NODES_FAULT = ("wall clock", "out of memory")
Prepare = str | Runner | Callable[[], object]


class _NotAgain(Exception):
    """Why there is no further attempt, as a clause."""


class Relauncher:
    """The attempts of one launch."""

    def __init__(
        self, runner: Runner, most: int, prepare: Prepare | None, logger: Logger | None, exclude: tuple[str, ...]
    ) -> None:
        self._most = whole(most, term("relaunch"), 0)
        if not prepare:
            raise InvalidRunArgument(
                f"{term('relaunch')} needs {term('prepare')}, since a model that is simply started again may begin at "
                "hour 0. Give a command that points it at its newest restart files, or 'true' if it finds them itself."
            )
        if not (isinstance(prepare, (str, Runner)) or _takes_no_argument(prepare)):
            raise InvalidRunArgument(
                f"prepare= takes shell text, a command or a function of no argument, not {prepare!r}."
            )
        self._stage, *others = runner.stages
        if others or self._stage.job is None or self._stage.job.ranks.check_serial()[0]:
            raise InvalidRunArgument(
                f"{term('relaunch')} is for one MPI launch, with no pipe. A farm retries commands."
            )
        self._runner, self._prepare, self._logger, self._exclude = runner, prepare, logger, exclude
        self._bad: list[str] = []
        self._has_hung = False
        self._deadline: float | None = None

    def complete(
        self, plan: Callable[..., Supervisor], accepted: frozenset[int] | None, capture: bool, timeout: float | None
    ) -> tuple[int, bytes]:
        """Return the last attempt's status, and what was captured of them all. ``timeout`` is for them all too."""
        runner, rewind = _with_lasting_input(self._runner)
        supervisor = plan(runner)
        self._deadline = timeout and time.monotonic() + timeout
        output, attempt = b"", 1
        while True:
            supervisor.attempt, layout = attempt, supervisor.runs[0].layout
            supervisor.guards_nodes = attempt <= self._most and len(layout.allocation.hosts) > len(layout.hosts)
            error = None
            try:
                supervisor.complete(accepted, capture)
            except ExitStatusException as raised:
                error = raised
            output += supervisor.pipeline.output
            has_failed = error or (accepted is None and supervisor.outcome.status)
            if not (has_failed and self._goes_on(supervisor, error)):
                if error:
                    raise error
                return supervisor.outcome.status, output
            runner, attempt = _appending(runner), attempt + 1
            rewind()
            supervisor = plan(runner, screen=False, timeout=self._left(), exclude=(*self._exclude, *self._bad))

    def _left(self) -> float | None:
        return self._deadline and max(self._deadline - time.monotonic(), 0.001)

    def _goes_on(self, failed: Supervisor, error: Exception | None) -> bool:
        """Get ready for another attempt if one is called for, and tell the operator either way."""
        attempt = failed.attempt + 1
        when = time.time()
        try:
            if attempt > self._most + 1:
                raise _NotAgain(f"{term('relaunch')} allows no more than {self._most}")
            self._require_time()
            hosts, why = self._blame(failed)
            unclear = self._clear(failed, hosts)
            if silent := [name for name in unclear if name not in hosts]:
                hosts, why = [*hosts, *silent], f"{why}, and {','.join(silent)} does not answer"
            self._bad += hosts
            change = self._new_place(failed)
            self._give_up(unclear)
            cause, host = failed.outcome.failure.cause or "unknown", ",".join(hosts)
            self._run_prepare({"ATTEMPT": str(attempt), "CAUSE": cause, "HOST": host, "FAILED_AT": f"{when:.0f}"})
            self._require_time()
        except _NotAgain as reason:
            tell_user(f"Not relaunched: {reason}.", self._logger)
            return False
        if error:
            tell_user(str(error), self._logger)
        names = brief(" and ".join(dict.fromkeys(group.argv[0] for group in failed.runs[0].layout.groups)), 120)
        message = f"Relaunching {names} {change}, since {why}. This is attempt {attempt} of {self._most + 1}."
        tell_user(message, self._logger)
        registry().emit("relaunch", self._runner, message)
        return True

    def _require_time(self) -> None:
        if self._deadline and time.monotonic() >= self._deadline:
            raise _NotAgain("its timeout has passed")
        end = wall_clock.end_of_job(registry().job_scheduler(os.environ), os.environ)
        if end is not None and end - time.time() < _LEAST_LEFT:
            raise _NotAgain(f"too little time is left, as the job ends in {span(max(0, end - time.time()))}")

    def _blame(self, failed: Supervisor) -> tuple[list[str], str]:
        """The nodes to replace, and the reason to launch again."""
        _, _, host, cause = failed.outcome.failure
        [run] = failed.runs
        if host and cause in OF_A_NODE:
            hosts = list(dict.fromkeys([host, *(run.diagnosis.silent_hosts if run.diagnosis else ())]))
            return hosts, f"{host} {'was lost' if cause == 'lost node' else 'froze'}"
        if cause in _NO_NODES_FAULT or not (failed.outcome.sentence or cause == "hang"):
            raise _NotAgain("no node is to blame")
        verdicts = screen_and_tell(self._stage.target, self._exclude, run.plan, self._logger)
        suspects = [host] if host and cause != "signal" else [name for name, _ in run.layout.rank_ranges]
        if bad := [name for name in suspects if name in verdicts and verdicts[name].verdict == "bad"]:
            return bad, f"{','.join(bad)} failed the screen: {verdicts[bad[0]].why}"
        if cause != "hang" or self._has_hung:
            raise _NotAgain(f"{'it has hung twice, and ' * (cause == 'hang')}the screen blames none of the nodes")
        self._has_hung = True
        return [], "it hung"

    def _new_place(self, failed: Supervisor) -> str:
        """Say where the same ranks will run."""
        ledger.recheck_hosts()
        before = failed.runs[0].layout
        try:
            after = plan_stage(self._stage, Request(exclude=(*self._exclude, *self._bad), shares=True)).details.layout
        except MpirunKitError:
            after = None
        if after is None or _sizes(after) != _sizes(before):
            raise _NotAgain(f"the job has no spare for {','.join(self._bad)}. Give its card {term('spares')}")
        old, new = ([name for name, _ in layout.rank_ranges] for layout in (before, after))
        added, dropped = (",".join(sorted(set(one) - set(other))) for one, other in ((new, old), (old, new)))
        if added:
            return f"with {added} in place of {dropped}"
        return f"without {dropped}" if dropped else "on the same nodes"

    def _clear(self, failed: Supervisor, blamed: list[str]) -> list[str]:
        """Kill what is left of an attempt. Return the nodes that cannot say that they have done so."""
        names = [name for name, _ in failed.runs[0].layout.rank_ranges]
        left = failed.monitor().clear(failed.runs[0], _still_in_job(names), blamed)
        if len(set(left) - set(blamed)) * 2 > len(set(names) - set(blamed)):  # the launcher may be at fault
            raise _NotAgain(f"the old ranks on {summary(left)} cannot be ended, and may still write")
        return left

    def _give_up(self, hosts: list[str]) -> None:
        """Have the scheduler take nodes out of the job, and wait for that."""
        began = time.monotonic()
        if hosts and (scheduler := registry().job_scheduler(os.environ)):
            avoided.add(_job(), dict.fromkeys(hosts, avoided.Mark("lost", "it stopped answering")))
            scheduler.give_up(os.environ, hosts)
            time.sleep(0.3)
            if hosts := _still_in_job(hosts):
                tell_user(f"Waiting for the scheduler to take {','.join(hosts)} out of the job.", self._logger)
            while hosts and time.monotonic() - began < _FOR_SCHEDULER:
                self._require_time()
                time.sleep(2)
                hosts = _still_in_job(hosts)
        if hosts:
            raise _NotAgain(f"the old ranks on {','.join(hosts)} cannot be ended, and may still write")

    def _run_prepare(self, facts: Mapping[str, str]) -> None:
        variables = {f"MPIRUN_KIT_{name}": value for name, value in facts.items()}
        command = batchexe("/bin/sh")["-c", self._prepare] if isinstance(self._prepare, str) else self._prepare
        os.environ.update(variables)
        try:
            if isinstance(command, Runner):
                if command.stdin is None:
                    command = Runner(command.stages, Redirect(os.devnull), command.stdout)
                status = Supervisor(command, self._logger, self._left(), None, Request()).complete(None)
                refusal = status and ending(status)
            else:
                answer = getattr(result := command(), "returncode", result)
                refusal = f"returned {answer}" if answer is False or (type(answer) is int and answer) else ""
        except CommandTimeout:
            refusal = "was stopped at the launch's timeout"
        except Exception as error:
            refusal = f"raised {error!r}"
        finally:
            for name in variables:
                os.environ.pop(name, None)
        if refusal:
            raise _NotAgain(f"{term('prepare')} {refusal}")


def _job() -> Allocation:
    return registry().read_job(os.environ) or this_machine(os.environ)


def _still_in_job(names: list[str]) -> list[str]:
    scheduler = registry().job_scheduler(os.environ)
    left = {host.name for host in _job().hosts}.difference(scheduler.lost_hosts(os.environ) if scheduler else ())
    return [name for name in names if name in left]


def _takes_no_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    return True


def _sizes(layout: Layout) -> list[tuple[int, int]]:
    return [(group.ranks, group.threads) for group in layout.groups]


def _appending(runner: Runner) -> Runner:
    """The command, with redirects that keep what an earlier attempt wrote."""
    [stage] = runner.stages
    if isinstance(stage.stderr, Redirect):
        stage = replace(stage, stderr=replace(stage.stderr, append=True))
    return Runner((stage,), runner.stdin, runner.stdout and replace(runner.stdout, append=True))


def _with_lasting_input(runner: Runner) -> tuple[Runner, Callable[[], object]]:
    """The command with an input that each attempt can read whole, and a function that rewinds that."""
    source = runner.stdin
    target = source.target if isinstance(source, Redirect) else source
    if isinstance(target, (bytes, str)):
        return runner, lambda: None
    try:
        file = target or open(0, "rb", buffering=0, closefd=False)
        mode = os.fstat(descriptor := file.fileno()).st_mode
    except OSError:
        return runner, lambda: None
    if stat.S_ISREG(mode):
        return runner, functools.partial(file.seek, file.tell())
    if stat.S_ISCHR(mode):  # a terminal, or /dev/null
        return runner, lambda: None
    data = bytearray()
    while len(data) <= _MOST_INPUT and select.select([descriptor], [], [], _FOR_INPUT)[0]:
        if not (piece := os.read(descriptor, 1 << 20)):
            return Runner(runner.stages, bytes(data), runner.stdout), lambda: None
        data += piece
    raise InvalidRunArgument(
        f"With {term('relaunch')} each attempt needs the whole standard input, and this is a pipe that does not end. "
        "Give it a file, or /dev/null."
    )
