"""Arithmetic on whole numbers, as a job table writes it. Python parses it, and runs none of it."""

import ast
import functools
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass

from mpirun_kit.errors import InvalidValue
from mpirun_kit.units import brief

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


@dataclass(frozen=True, slots=True)
class Formula:
    """A number, or arithmetic that gives one. ``names`` are those of the values in it."""

    text: str
    tree: ast.expr
    names: tuple[str, ...]

    def value(self, value_of: Callable[[str], int]) -> int:
        try:
            return _evaluate(self.tree, value_of)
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
