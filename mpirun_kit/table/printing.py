"""Prints a table: every combination, which rule gave each number, and one job for a shell, Rocoto or Cylc."""

import re
import shlex
from collections.abc import Iterator
from typing import Any
from xml.sax.saxutils import escape

from mpirun_kit.errors import Unsupported
from mpirun_kit.table.job import TableJob
from mpirun_kit.table.keys import COMMAND_LINE, Formula, Setting
from mpirun_kit.units import brief, clock_text, counted

_OF_A_JOB = ("ranks", "threads", "ppn", "nodes", "time", "queue", "qos", "account", "exclusive", "node_memory")
_OF_A_PROGRAM = ("ranks", "threads", "cpus", "gpus", "ppn", "nodes", "first_rank")
_CYLC_KEY = re.compile(r"[\w+\-:.,!/()^$ ]+")


def lines_of(job: TableJob) -> Iterator[str]:
    """A job's lines in a listing: its size and its card, and then its other settings."""
    card = [clock_text(job.time) if job.time else "no time", "exclusive" if job.exclusive else "shared"]
    for key in ("node_memory", "queue", "qos", "account", "spares"):
        if text := getattr(job, key):
            card.append(f"{key.removeprefix('node_')} {text}")
    first, *others = job.programs.values()
    ranks = counted(job.ranks, "rank") if others else _ranks_text(first)
    yield f"{job.nodes:>4} {'node, ' if job.nodes == 1 else 'nodes,'} {ranks}; {', '.join(card)}"
    for name, program in job.programs.items():
        label = f"{name}: " if others else ""
        if others:
            yield f"     {label}{_ranks_text(program)}"
        yield from _listed(label, {key: program[key] for key in ("env", "modules", "prefix")})
    policy = {key: _text(value) for key, value in job.resolved.policy.items()}
    launches, values = [each.name for each in job.launches], job.resolved.own_values
    yield from _listed("", {"directives": job.directives, "launches": launches, "policy": policy, "values": values})


def _listed(label: str, settings: dict[str, Any]) -> Iterator[str]:
    """A line for each setting that has any words, or any names with values."""
    for key, given in settings.items():
        if words := [f"{name}={value}" for name, value in given.items()] if isinstance(given, dict) else given:
            quoted = (shlex.quote(word) if word.isprintable() else repr(word) for word in words)
            yield f"     {label}{key} {' '.join(quoted)}"


def _ranks_text(program: dict[str, Any]) -> str:
    if not program["ranks"]:
        return "off"
    each = [counted(program["threads"], "thread")]
    if program["cpus"] != program["threads"]:
        each.append(counted(program["cpus"], "CPU"))
    if program["gpus"]:
        each.append(counted(program["gpus"], "GPU"))
    if program["memory"]:
        each.append(program["memory"])
    return f"{counted(program['ranks'], 'rank')} of {' and '.join(each)}, {program['ppn']} a node" + (
        ", exit trusted" if program.get("trust_exit") else ""
    )


def sources(job: TableJob) -> Iterator[tuple[str, str, str]]:
    """Yield the key, value and origin of each setting of a command line's launch."""
    resolved = job.resolved
    replaced = {typed.lower() for typed in resolved.selection.values}
    for name, value in resolved.own_values.items():
        origin = "set on the command line" if name.lower() in replaced else _origin(resolved.value_sources[name])
        yield name, str(value), origin
    for name in job.given:
        yield from _of_program(job, name)
    card = {**resolved.settings, "time": job.time and clock_text(job.time)}
    for key, setting in resolved.card_sources.items():
        yield key, _text(card[key]), _origin(setting)


def _of_program(job: TableJob, name: str) -> Iterator[tuple[str, str, str]]:
    program = job.resolved.programs[name]._asdict()
    program["env"] = [variable for variable, _ in program["env"]]
    for key, setting in job.resolved.program_sources[name].items():
        label = key if len(job.resolved.programs) == 1 else f"{name}.{key}"
        if setting.source == COMMAND_LINE:
            yield label, _text(setting.value), f"{COMMAND_LINE}, over line {setting.line}"
        elif key == "fill_nodes" and program[key]:
            yield label, f"{job.count_of(name)} ranks", f"{_origin(setting)}: rounded up to whole nodes"
        else:
            yield label, _text(program[key]), _origin(setting)


def _text(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return brief(shlex.join(value), 100)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _origin(setting: Setting) -> str:
    is_arithmetic = isinstance(setting.value, Formula) and not setting.value.text.isdigit()
    return f"line {setting.line}, {setting.source}" + (f": {setting.value.text}" if is_arithmetic else "")


def for_shell(job: TableJob) -> str:
    """Assignments, named as the JSON's keys are."""
    numbers = job.as_dict()
    pairs = [(key, numbers[key]) for key in _OF_A_JOB if key in numbers]
    for name, program in job.programs.items():
        if name != job.name or len(job.programs) > 1:
            stem = re.sub(r"\W|^(?=\d)", "_", name)
            pairs += [(f"{stem}_{key}", program[key]) for key in _OF_A_PROGRAM]
    taken = {*_OF_A_JOB, *dict(pairs)}
    pairs += [(f"value_{name}" if name in taken else name, value) for name, value in job.values.items()]
    lines: dict[str, str] = {}
    for name, value in pairs:
        text = "" if value is None else _text(value)
        if lines.setdefault(name, line := f"{name}={shlex.quote(text)}\n") != line:
            raise Unsupported(f"Two numbers of {job.name} would both be ${name}. Rename the value or the program.")
    return "".join(lines.values())


def for_rocoto(job: TableJob) -> str:
    """Elements for inside a ``<task>``. Rocoto names the job."""
    _, scheduler, card = job.write_card(job.planned, job.wishes())
    elements = [f"<{tag}>{escape(text)}</{tag}>" for tag, text in scheduler.for_rocoto(card)]
    elements += [f"<envar><name>{name}</name><value>{escape(text)}</value></envar>" for name, text in card.variables]
    return "".join(f"{element}\n" for element in elements)


def for_cylc(job: TableJob) -> str:
    """A task's section, for under ``[runtime]``. Cylc names the job, and writes its time limit."""
    if "." in job.name:
        raise Unsupported(f"Cylc cannot name a task {job.name!r}. Rename the job, without a dot.")
    _, scheduler, card = job.write_card(job.planned, job.wishes())
    minutes, seconds = divmod(card.seconds, 60)
    parts = {"H": minutes // 60, "M": minutes % 60, "S": seconds}
    limit = "".join(f"{count}{unit}" for unit, count in parts.items() if count)
    lines = [f"[[{job.name}]]", f"    execution time limit = PT{limit}", "    [[[directives]]]"]
    seen = set()
    for key, value in scheduler.for_cylc(card):
        if key in seen or not _CYLC_KEY.fullmatch(key):
            why = "it keeps only the last of two" if key in seen else "it cannot read that name"
            raise Unsupported(f"Cylc cannot take the directive {key!r}, as {why}. Write one, as --name=value.")
        seen.add(key)
        lines.append(f"        {key} = {_cylc_value(value)}".rstrip())
    if card.variables:
        lines += ["    [[[environment]]]", *(f"        {name} = {_cylc_value(text)}" for name, text in card.variables)]
    return "".join(f"{line}\n" for line in lines)


def _cylc_value(text: str) -> str:
    """Quote a value.

    Cylc has no escapes. In triple quotes it takes any text, but Jinja2 may read the file first.
    """
    if re.fullmatch(r"[\w@%+=:,./&|-]*", text):
        return text
    quotes = [quote * 3 for quote in "'\"" if quote * 3 not in text and not text.endswith(quote)]
    if not quotes or re.search(r"\{[{%#]", text):
        raise Unsupported(f"Cylc cannot take {text!r} as plain text. Leave out its braces or its quotes.")
    return f"{quotes[0]}{text}{quotes[0]}"
