"""What a job table may say, and how each value is read. docs/job-table.md describes each key."""

import keyword
import re
from typing import Any

from mpirun_kit.cluster import schema
from mpirun_kit.cluster.schema import SWITCH, TEXT, ByName, ListOf, Scalar, Section, ValueKind
from mpirun_kit.cluster.site import DIRECTIVES, MEMORY
from mpirun_kit.errors import TableError
from mpirun_kit.expr import arguments
from mpirun_kit.launch.cards import ALL_MEMORY, time_limit
from mpirun_kit.table import arithmetic
from mpirun_kit.units import size

FORMAT_VERSION = 1
SITE = "site"  # in a rule's condition, beside the choices


def _node_memory(text: str) -> str:
    if text.lower() == ALL_MEMORY:
        return ALL_MEMORY
    size(text, "a node's memory")
    return text


def _identifier(text: str) -> str | None:
    is_taken = keyword.iskeyword(text) or text.lower() in (SITE, *arithmetic.FUNCTIONS)
    return text if text.isascii() and text.isidentifier() and not is_taken else None


def _not_empty(items: tuple[Any, ...]) -> str:
    return "" if items else "is an empty list. Name one or more."


def _repeated(items: tuple[str, ...]) -> str:
    if len({item.lower() for item in items}) < len(items):
        return "names one thing twice, or two that differ only in letter case. Keep one."
    return _not_empty(items)


FORMULA = Scalar("a whole number, or arithmetic on values", arithmetic.parse, {"type": ["integer", "string"]})
ONE_LINE = Scalar("one line of text", lambda text: text if text.strip() and text.isprintable() else None)
NAME = Scalar(
    "a name of letters, digits and _.+-",
    lambda text: text if re.fullmatch(r"\w[\w.+-]{0,199}", text, re.ASCII) else None,
)
IDENTIFIER = Scalar("a name of letters, digits and _, other than site, min, max and Python's own words", _identifier)
MODULE = Scalar("a module's name", lambda text: arguments.module_names(text)[0])
VALUES = ByName(IDENTIFIER, FORMULA)

OF_A_PROGRAM: dict[str, ValueKind] = {
    "ranks": FORMULA,
    "threads": FORMULA,
    "cpus": FORMULA,
    "gpus": FORMULA,
    "ppn": FORMULA,
    "memory": MEMORY,
    "env": ByName(schema.VARIABLE, TEXT),
    "prefix": ListOf(TEXT, takes_words=True),
    "modules": ListOf(MODULE, takes_words=True),
    "fill_nodes": SWITCH,
    "trust_exit": SWITCH,
}
OF_A_CARD: dict[str, ValueKind] = {
    "time": Scalar("a time, such as 30m, 01:30:00 or PT30M", time_limit),
    "queue": ONE_LINE,
    "qos": ONE_LINE,
    "account": ONE_LINE,
    "exclusive": SWITCH,
    "node_memory": Scalar("a size, such as 96G, or all", _node_memory),
    "directives": DIRECTIVES,
}
_SETTINGS = {**OF_A_PROGRAM, **OF_A_CARD, "values": VALUES}
_PROGRAMS = {"programs": ByName(NAME, Section(OF_A_PROGRAM))}
_CONDITION = {"if": ByName(schema.VARIABLE, ListOf(TEXT, _not_empty))}

TABLE = Section(
    {
        "version": schema.whole_number(FORMAT_VERSION, FORMAT_VERSION),
        "sites": ListOf(TEXT, _repeated),
        "choices": ByName(IDENTIFIER, ListOf(ONE_LINE, _repeated)),
        "values": VALUES,
        "defaults": Section({**_SETTINGS, "rules": ListOf(Section({**_CONDITION, **_SETTINGS}))}),
        "jobs": ByName(
            NAME,
            Section({**_SETTINGS, **_PROGRAMS, "rules": ListOf(Section({**_CONDITION, **_SETTINGS, **_PROGRAMS}))}),
        ),
    }
)
TABLE_FILE = schema.YamlFormat(
    "job table",
    FORMAT_VERSION,
    TABLE,
    TableError,
    "The manual's page on the job table shows each key.",
    max_bytes=8 << 20,
    max_values=1_000_000,
)
