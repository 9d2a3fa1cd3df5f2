"""Commands and MPI jobs as tasks."""

import os
from dataclasses import replace
from typing import Any, NamedTuple

from mpirun_kit.errors import InvalidValue
from mpirun_kit.expr.arguments import THREADS, shown
from mpirun_kit.expr.build import as_runner
from mpirun_kit.expr.commands import Runner, Stage, private_command
from mpirun_kit.expr.ranks import distinct
from mpirun_kit.farm.wire.messages import CommandPayload, Options
from mpirun_kit.process import modules
from mpirun_kit.watch.settings import Watch, patterns


class Described(NamedTuple):
    """An expression in the form in which a farm runs it."""

    name: str
    stem: str
    launches: bool
    payload: Runner | CommandPayload  # the former for an MPI job
    options: Options


def describe(work: Any, options: Options, cpus: int | None, watch: Watch | None) -> Described:
    runner = as_runner(work, "add")
    if watch is not None and options.watch is not None:
        options.watch["files"] = patterns(watch, runner)
    stem = " | ".join(map(_stem, runner.stages))
    loaded = modules.loaded(runner, os.environ)
    if any(stage.job for stage in runner.stages):
        if cpus or options.gpus or options.memory:
            raise InvalidValue(
                "An MPI job takes its size from the expression. Use .cpus(), .gpus() and .memory() on its ranks."
            )
        stand_ins = tuple(replace(stage, job=None, argv=("true",), threads=None) for stage in loaded.stages)
        replace(runner, stages=stand_ins).to_shell()  # refuses open files
        return Described(shown(work), stem, True, runner, options)
    own = [dict(stage.environ).get(THREADS, "") for stage in runner.stages if stage.threads is not None]
    threads = max([*(stage.threads or 1 for stage in runner.stages), *(int(n) for n in own if n.isdigit())])
    stages = tuple(replace(stage, threads=stage.threads or None) for stage in loaded.stages)
    text, variables = private_command(Runner(stages, runner.stdin, runner.stdout))
    payload: CommandPayload = os.fsencode(text)  # a node's locale may not be this one
    if variables:
        payload = os.fsencode(text), {name.encode(): os.fsencode(value) for name, value in variables.items()}
    return Described(shown(work), stem, False, payload, options._replace(cpus=cpus or threads))


def _stem(stage: Stage) -> str:
    if stage.job is None:
        return f"exe({stage.argv[0]})"
    return f"mpi({next((word for rank in distinct(stage.job.ranks) for word in rank.argv), '')})"
