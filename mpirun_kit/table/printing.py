"""Prints a table: every combination, which rule gave each number, and one job for a shell, Rocoto or Cylc."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from xml.sax.saxutils import escape

from mpirun_kit.errors import MpirunKitError, Unsupported
from mpirun_kit.expr.arguments import THREADS
from mpirun_kit.expr.ranks import MPIRank, MPIRanks, distinct
from mpirun_kit.launch.plan import table
from mpirun_kit.placement.counts import AS_INHERITED
from mpirun_kit.table.job import SitePlanner, TableJob
from mpirun_kit.table.keys import Formula
from mpirun_kit.table.resolve import Selection
from mpirun_kit.table.rules import JobRules, Setting
from mpirun_kit.table.table import Table
from mpirun_kit.units import brief, clock_text, counted, size_text

_OF_A_JOB = ("ranks", "threads", "ppn", "nodes", "time", "queue", "qos", "account", "exclusive", "node_memory")
_OF_A_PROGRAM = ("ranks", "threads", "cpus", "gpus", "ppn", "nodes", "first_rank")
_CYLC_KEY = re.compile(r"[\w+\-:.,!/()^$ ]+")


class Surveyed(NamedTuple):
    """One combination. It has a ``problem`` if it cannot fit, or if its site would refuse its card."""

    name: str
    selection: Selection
    job: TableJob | None
    problem: str

    @property
    def title(self) -> str:
        """Its name, site and choices. No width depends on other lines, so an edit changes only its own."""
        made = " ".join(f"{name}={value}" for name, value in self.selection.choices.items())
        return f"{self.name:<15} {self.selection.site:<10} {made:<10}"


def survey(table: Table, combinations: Iterable[tuple[JobRules, Selection, SitePlanner]]) -> Iterator[Surveyed]:
    for rules, selection, planner in combinations:
        try:
            job = table.sized(rules, selection, planner)
            layout = job.planned.details.layout
            _ = job.policy
            if layout is not None and not layout.allocation.local and not table.needs_no_card(job):
                job.card()
        except MpirunKitError as error:
            yield Surveyed(rules.name, selection, None, str(error))
        else:
            yield Surveyed(rules.name, selection, job, "")


def lines_of(surveyed: Surveyed) -> Iterator[str]:
    """Each names its combination, so that it can be read alone in a diff."""
    title, job = surveyed.title, surveyed.job
    if job is None:
        first, *rest = surveyed.problem.splitlines()
        yield f"{title} FAILS: {first}"
        yield from (f"    {line}" for line in rest)
        return
    card = [clock_text(job.time) if job.time else "no time", "exclusive" if job.exclusive else "shared"]
    texts = {
        "memory": job.node_memory,
        "queue": job.queue,
        "qos": job.qos,
        "account": job.account,
        "spares": job.spares,
    }
    card += [f"{key} {text}" for key, text in texts.items() if text]
    size = f"{job.nodes:>4} {'node, ' if job.nodes == 1 else 'nodes,'}"
    if len(job.programs) == 1:
        [program] = job.programs.values()
        yield f"{title} {size} {_ranks_text(program)}; {', '.join(card)}"
    else:
        yield f"{title} {size} {counted(job.ranks, 'rank')}; {', '.join(card)}"
    for name, program in job.programs.items():
        label = f"{name}: " if len(job.programs) > 1 else ""
        if label:
            yield f"{title}      {label}{_ranks_text(program)}"
        variables = [f"{key}={value}" for key, value in program["env"].items()]
        for key, words in {"env": variables, "modules": program["modules"], "prefix": program["prefix"]}.items():
            if words:
                yield f"{title}      {label}{key} {_one_line(words)}"
    if job.directives:
        yield f"{title}      directives {_one_line(job.directives)}"
    if job.launches:
        yield f"{title}      launches {' '.join(each.name for each in job.launches)}"
    if policy := job.resolved.policy:
        yield f"{title}      policy {_one_line([f'{key}={_text(value)}' for key, value in policy.items()])}"
    if values := job.resolved.own_values:
        yield f"{title}      values {' '.join(f'{name}={value}' for name, value in values.items())}"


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


def _one_line(words: list[str]) -> str:
    return " ".join(shlex.quote(word) if word.isprintable() else repr(word) for word in words)


def sources(job: TableJob, given: Mapping[str, MPIRanks]) -> Iterator[tuple[str, str, str]]:
    """Yield each setting's key, value and origin. ``given`` is what the command line says of each program."""
    resolved = job.resolved
    replaced = {typed.lower() for typed in resolved.selection.values}
    for name, value in resolved.own_values.items():
        origin = "set on the command line" if name.lower() in replaced else _origin(resolved.value_sources[name])
        yield name, str(value), origin
    for name, ranks in given.items():
        yield from _of_program(job, name, ranks)
    card = {**resolved.settings, "time": job.time and clock_text(job.time)}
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
    """What the command line says of a program, by the table's keys."""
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
        text = "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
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
