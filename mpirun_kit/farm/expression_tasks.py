"""Commands and MPI jobs as tasks."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from mpirun_kit.errors import InvalidValue
from mpirun_kit.expr.arguments import THREADS, shown
from mpirun_kit.expr.build import as_runner
from mpirun_kit.expr.commands import Redirect, Runner, Stage
from mpirun_kit.expr.ranks import distinct
from mpirun_kit.expr.shell_text import private_command
from mpirun_kit.farm.wire.messages import CommandPayload, Options, Programs
from mpirun_kit.process import modules
from mpirun_kit.watch.settings import Watch, patterns


class Described(NamedTuple):
    """An expression in the form in which a farm runs it."""

    name: str
    stem: str
    launches: bool
    payload: Runner | CommandPayload  # the former for an MPI job
    options: Options
    programs: Programs
    writes: tuple[str, ...]


def describe(work: Any, options: Options, cpus: int | None, watch: Watch | None) -> Described:
    runner = as_runner(work, "add")
    if watch is not None and options.watch is not None:
        options.watch["files"] = patterns(watch, runner)
    stem = " | ".join(map(_stem, runner.stages))
    loaded = modules.loaded(runner, os.environ)
    programs = tuple(dict.fromkeys(_programs(loaded))), _file(runner.stdin)
    output = _file(runner.stdout) if runner.stdout and not runner.stdout.append else ""
    writes = (os.path.abspath(output),) if output and not output.startswith("/dev/") else ()
    if any(stage.job for stage in runner.stages):
        if cpus or options.gpus or options.memory:
            raise InvalidValue(
                "An MPI job takes its size from the expression. Use .cpus(), .gpus() and .memory() on its ranks."
            )
        stand_ins = tuple(replace(stage, job=None, argv=("true",), threads=None) for stage in loaded.stages)
        replace(runner, stages=stand_ins).to_shell()  # refuses open files
        return Described(shown(work), stem, True, runner, options, programs, writes)
    own = [dict(stage.environ).get(THREADS, "") for stage in runner.stages if stage.threads is not None]
    threads = max([*(stage.threads or 1 for stage in runner.stages), *(int(n) for n in own if n.isdigit())])
    stages = tuple(replace(stage, threads=stage.threads or None) for stage in loaded.stages)
    text, variables = private_command(Runner(stages, runner.stdin, runner.stdout))
    payload: CommandPayload = os.fsencode(text)  # a node's locale may not be this one
    if variables:
        payload = os.fsencode(text), {name.encode(): os.fsencode(value) for name, value in variables.items()}
    return Described(shown(work), stem, False, payload, options._replace(cpus=cpus or threads), programs, writes)


def _file(redirect: Redirect | bytes | None) -> str:
    return redirect.target if isinstance(redirect, Redirect) and isinstance(redirect.target, str) else ""


def _programs(runner: Runner) -> Iterator[tuple[tuple[str, ...], str, tuple[tuple[str, str], ...]]]:
    for stage in runner.stages:
        if stage.job is None:
            for words in filter(None, (stage.prefix_words, stage.argv)):
                yield words, stage.cwd or ".", stage.environ
            continue
        for rank in distinct(stage.job.ranks):
            for words in filter(None, (rank.prefix_words, rank.argv)):
                yield words, os.path.join(stage.cwd or ".", rank.cwd or "."), (*stage.environ, *rank.environ)


def _stem(stage: Stage) -> str:
    if stage.job is None:
        return f"exe({stage.argv[0]})"
    return f"mpi({next((word for rank in distinct(stage.job.ranks) for word in rank.argv), '')})"
