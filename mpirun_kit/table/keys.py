"""What a job table may say, and how each value is read. docs/job-table.md describes each key.

Python parses its arithmetic, and runs none of it.
"""

import ast
import contextlib
import functools
import keyword
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mpirun_kit.cluster import schema
from mpirun_kit.cluster.schema import SWITCH, TEXT, ByName, ListOf, Scalar, Section, ValueKind
from mpirun_kit.cluster.site import DIRECTIVES, MEMORY
from mpirun_kit.errors import InvalidValue, TableError
from mpirun_kit.expr import arguments
from mpirun_kit.launch.cards import ALL_MEMORY, time_limit
from mpirun_kit.units import brief, seconds, size

MAX_LENGTH = 500  # characters
LARGEST = 10**18
FUNCTIONS: dict[str, Callable[[list[int]], int]] = {"min": min, "max": max}
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_TOKENS = re.compile(r"(?:[-+*/%(), ]|\b(?:[0-9]+|[A-Za-z_]\w*)\b)+", re.ASCII)
_ALLOWED = "Use whole numbers, names of values, + - * // %, min, max and parentheses."
FORMAT_VERSION = 1
_SECOND = "__second__"  # stands for the unit in arithmetic on times
_TIME = re.compile(r"\b([0-9]+)([smhd])\b", re.IGNORECASE)
SITE = "site"  # in a rule's condition, beside the choices


@dataclass(frozen=True, slots=True)
class Formula:
    """A number, or arithmetic that gives one. ``names`` are those of the values in it."""

    text: str
    tree: ast.expr
    names: tuple[str, ...]

    def value(self, value_of: Callable[[str], int]) -> int:
        try:
            return _evaluate(self.tree, lambda name: 1 if name == _SECOND else value_of(name))
        except ZeroDivisionError:
            raise InvalidValue(f"{brief(self.text, 80)} divides by 0.") from None
        except OverflowError:
            raise InvalidValue(f"{brief(self.text, 80)} gives a number of more than 18 digits.") from None


@functools.lru_cache(maxsize=4096)
def parse(typed: str) -> Formula:
    text = " ".join(typed.split())
    if len(text) > MAX_LENGTH:
        raise InvalidValue(f"arithmetic may have {MAX_LENGTH} characters. Give parts of it names under 'values'.")
    try:
        if not _TOKENS.fullmatch(text):
            raise SyntaxError
        tree = ast.parse(text, mode="eval").body
        names: dict[str, int] = {}
        _evaluate(tree, lambda name: names.setdefault(name, 0), is_trial=True)
        return Formula(text, tree, tuple(names))
    except (SyntaxError, RecursionError, MemoryError):
        raise InvalidValue(f"{brief(text, 80)!r} is neither a whole number nor arithmetic. {_advice(text)}") from None


def _advice(text: str) -> str:
    if text.count("(") > text.count(")"):
        return "Close each parenthesis. Inside {...}, put arithmetic that holds a comma in quotes."
    if re.search(r"(?<!/)/(?!/)", text):
        return "Divide with //, which rounds down."
    if re.search(r"\b0[0-9]", text):
        return "Leave out the leading 0."
    return _ALLOWED


def _evaluate(node: ast.expr, value_of: Callable[[str], int], is_trial: bool = False) -> int:
    """Raise SyntaxError for anything but arithmetic. In a trial every part gives 1, so nothing else can fail."""
    match node:
        case ast.Constant(value=value) if type(value) is int:
            result = value
        case ast.Name(id=name):
            result = value_of(name)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as op, operand=operand):
            result = _evaluate(operand, value_of, is_trial) * (-1 if isinstance(op, ast.USub) else 1)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_evaluate(left, value_of, is_trial), _evaluate(right, value_of, is_trial))
        case ast.Call(func=ast.Name(id=name), args=[_, *_] as arguments, keywords=[]) if name.lower() in FUNCTIONS:
            result = FUNCTIONS[name.lower()]([_evaluate(argument, value_of, is_trial) for argument in arguments])
        case _:
            raise SyntaxError
    if not is_trial and abs(result) >= LARGEST:
        raise OverflowError
    return 1 if is_trial else result


def _duration(plain: Callable[[str], float]) -> Scalar:
    """A time that ``plain`` reads, or arithmetic on times, which gives seconds."""

    def convert(text: str) -> float | Formula:
        if not (_TIME.search(text) and re.search(r"[-+*/%(]", text)):
            return plain(text)
        sizes = {"s": 1, "m": 60, "h": 3600, "d": 86400}
        with contextlib.suppress(InvalidValue):
            formula = parse(_TIME.sub(lambda time: f"({int(time[1]) * sizes[time[2].lower()]} * {_SECOND})", text))
            if _power_of_time(formula.tree) == 1:
                return Formula(text, formula.tree, tuple(name for name in formula.names if name != _SECOND))
        advice = "Use whole numbers, with one unit in each term, as in 10m + hours * 90s."
        raise InvalidValue(f"{brief(text, 80)} gives no time. {advice}")

    return Scalar("a time, such as 30m, 01:30:00, PT30M or 10m + hours * 90s", convert)


def _power_of_time(node: ast.expr) -> float:
    """1 for a time and 0 for a number. It is NaN where the two are added or compared."""
    match node:
        case ast.BinOp(left=left, op=ast.Mult() | ast.FloorDiv() as op, right=right):
            return _power_of_time(left) + _power_of_time(right) * (1 if isinstance(op, ast.Mult) else -1)
        case ast.Name(id=name):
            return name == _SECOND
    parts = node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
    powers = {_power_of_time(part) for part in parts if isinstance(part, ast.expr)} or {0}
    return powers.pop() if len(powers) == 1 else math.nan


def _node_memory(text: str) -> str:
    if text.lower() == ALL_MEMORY:
        return ALL_MEMORY
    size(text, "a node's memory")
    return text


def _identifier(text: str) -> str | None:
    is_taken = keyword.iskeyword(text) or text.lower() in (SITE, *FUNCTIONS)
    return text if text.isascii() and text.isidentifier() and not is_taken else None


def _not_empty(items: tuple[Any, ...]) -> str:
    return "" if items else "is an empty list. Name one or more."


def _repeated(items: tuple[str, ...]) -> str:
    if len({item.lower() for item in items}) < len(items):
        return "names one thing twice, or two that differ only in letter case. Keep one."
    return _not_empty(items)


FORMULA = Scalar("a whole number, or arithmetic on values", parse, {"type": ["integer", "string"]})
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
    "nodes": FORMULA,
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
    "time": _duration(time_limit),
    "queue": ONE_LINE,
    "qos": ONE_LINE,
    "account": ONE_LINE,
    "account_from": schema.VARIABLE,
    "spares": FORMULA,
    "exclusive": SWITCH,
    "node_memory": Scalar("a size, such as 96G, or all", _node_memory),
    "directives": DIRECTIVES,
}
_LIMIT = _duration(lambda text: seconds(text, "a limit"))
POLICY: dict[str, ValueKind] = {
    "watch": _LIMIT,
    "stall": _LIMIT,
    "on_hang": schema.one_of("warn", "kill"),
    "watch_file": ListOf(TEXT),
    "timeout": _LIMIT,
    "grace": _LIMIT,
    "screen": SWITCH,
    "relaunch": FORMULA,
    "prepare": TEXT,
}
# Each replaces the other.
RIVALS = {"ranks": "nodes", "nodes": "ranks", "account": "account_from", "account_from": "account"}
_SETTINGS = {**OF_A_PROGRAM, **OF_A_CARD, **POLICY, "values": VALUES}
_PROGRAMS = {"programs": ByName(NAME, Section(OF_A_PROGRAM))}
_CONDITION = {"if": ByName(schema.VARIABLE, ListOf(TEXT, _not_empty))}
_RULES = ListOf(Section({**_CONDITION, **_SETTINGS, **_PROGRAMS}))

TABLE = Section(
    {
        "version": schema.whole_number(FORMAT_VERSION, FORMAT_VERSION),
        "sites": ListOf(TEXT, _repeated),
        "choices": ByName(IDENTIFIER, ListOf(ONE_LINE, _repeated)),
        "values": VALUES,
        "defaults": Section({**_SETTINGS, "rules": ListOf(Section({**_CONDITION, **_SETTINGS}))}),
        "jobs": ByName(NAME, Section({**_SETTINGS, **_PROGRAMS, "launches": ListOf(NAME, _repeated), "rules": _RULES})),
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
