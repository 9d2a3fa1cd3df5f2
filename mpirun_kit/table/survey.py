"""Goes through every combination of a table, to show it or to check it."""

import shlex
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from mpirun_kit.errors import MpirunKitError
from mpirun_kit.table.job import TableJob
from mpirun_kit.table.offline import SitePlanner
from mpirun_kit.table.resolve import Selection
from mpirun_kit.table.rules import JobRules
from mpirun_kit.table.table import Table
from mpirun_kit.units import clock_text, counted


class Surveyed(NamedTuple):
    """One combination. It has a ``problem`` if it cannot fit, or if its site would refuse its card."""

    name: str
    selection: Selection
    job: TableJob | None
    problem: str

    @property
    def title(self) -> str:
        """Its columns do not depend on other lines, so that an edit changes no line but its own."""
        made = " ".join(f"{name}={value}" for name, value in self.selection.choices.items())
        return f"{self.name:<15} {self.selection.site:<10} {made:<10}"


def survey(table: Table, combinations: Iterable[tuple[JobRules, Selection, SitePlanner]]) -> Iterator[Surveyed]:
    for rules, selection, planner in combinations:
        try:
            job = table.sized(rules, selection, planner)
            layout = job.planned.details.layout
            if layout is not None and not layout.allocation.local:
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
    texts = {"memory": job.node_memory, "queue": job.queue, "qos": job.qos, "account": job.account}
    card += [f"{key} {text}" for key, text in texts.items() if text]
    size = f"{job.nodes:>4} {'node, ' if job.nodes == 1 else 'nodes,'}"
    if len(job.programs) == 1:
        [program] = job.programs.values()
        yield f"{title} {size} {_ranks(program)}; {', '.join(card)}"
    else:
        yield f"{title} {size} {counted(job.ranks, 'rank')}; {', '.join(card)}"
    for name, program in job.programs.items():
        label = f"{name}: " if len(job.programs) > 1 else ""
        if label:
            yield f"{title}      {label}{_ranks(program)}"
        variables = [f"{key}={value}" for key, value in program["env"].items()]
        for key, words in {"env": variables, "modules": program["modules"], "prefix": program["prefix"]}.items():
            if words:
                yield f"{title}      {label}{key} {_one_line(words)}"
    if job.directives:
        yield f"{title}      directives {_one_line(job.directives)}"
    if values := job.resolved.own_values:
        yield f"{title}      values {' '.join(f'{name}={value}' for name, value in values.items())}"


def _ranks(program: dict[str, Any]) -> str:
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
