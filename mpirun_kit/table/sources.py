"""Says which rule of a table gave each of a job's numbers."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from mpirun_kit.expr.arguments import THREADS
from mpirun_kit.expr.ranks import MPIRank, MPIRanks, distinct
from mpirun_kit.launch.plan import table
from mpirun_kit.placement.counts import AS_INHERITED
from mpirun_kit.table.arithmetic import Formula
from mpirun_kit.table.job import TableJob
from mpirun_kit.table.rules import Setting
from mpirun_kit.units import brief, clock_text, size_text


def sources(job: TableJob, given: Mapping[str, MPIRanks]) -> Iterator[tuple[str, str, str]]:
    """Yield each setting's key, value and origin. ``given`` is what the command line says of each program."""
    resolved = job.resolved
    replaced = {typed.lower() for typed in resolved.selection.values}
    for name, value in resolved.own_values.items():
        origin = "set on the command line" if name.lower() in replaced else _origin(resolved.value_sources[name])
        yield name, str(value), origin
    for name, ranks in given.items():
        yield from _of_program(job, name, ranks)
    card = {**resolved.card._asdict(), "time": job.time and clock_text(job.time)}
    for key, setting in resolved.card_sources.items():
        yield key, _text(card[key]), _origin(setting)


def explain(job: TableJob, given: Mapping[str, MPIRanks]) -> str:
    rows = list(sources(job, given))
    return "\n".join([f"Table {job.path}, for {job.resolved}", *table(rows, most=len(rows))])


def _of_program(job: TableJob, name: str, given: MPIRanks) -> Iterator[tuple[str, str, str]]:
    program = job.resolved.programs[name]._asdict()
    program["env"] = [variable for variable, _ in program["env"]]
    options = _options_in(given)
    for key, setting in job.resolved.program_sources[name].items():
        label = key if len(job.resolved.programs) == 1 else f"{name}.{key}"
        if key in options:
            yield label, _text(options[key]), f"the command line, over line {setting.line}"
        elif key == "fill_nodes" and program[key]:
            yield label, f"{job.count_of(name, given)} ranks", f"{_origin(setting)}: rounded up to whole nodes"
        else:
            yield label, _text(program[key]), _origin(setting)


def _options_in(given: MPIRanks) -> dict[str, Any]:
    """By the table's keys."""
    counts = {} if isinstance(given, MPIRank) else {"ranks": given.nranks(), "fill_nodes": False}
    if (rank := next(distinct(given), None)) is None:
        return counts
    stated = dict(rank.environ).get(THREADS)
    options = {
        "threads": "env" if stated == AS_INHERITED else stated or rank.openmp,
        "cpus": rank.cpus_each,
        "gpus": rank.gpus_each,
        "ppn": rank.per_node,
        "memory": rank.memory_each and size_text(rank.memory_each),
        "prefix": rank.prefix_words,
        "modules": rank.module_names,
        "trust_exit": rank.trusts_exit,
    }
    return {key: value for key, value in options.items() if value} | counts


def _text(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return brief(shlex.join(value), 100)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _origin(setting: Setting) -> str:
    is_arithmetic = isinstance(setting.value, Formula) and not setting.value.text.isdigit()
    return f"line {setting.line}, {setting.source}" + (f": {setting.value.text}" if is_arithmetic else "")
