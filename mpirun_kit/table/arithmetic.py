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
        return Formula(text, tree, tuple(dict.fromkeys(_names_in(tree))))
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


def _names_in(node: ast.expr) -> list[str]:
    """Raises SyntaxError for anything but arithmetic."""
    match node:
        case ast.Constant(value=value) if type(value) is int:
            return []
        case ast.Name(id=name):
            return [name]
        case ast.UnaryOp(op=ast.USub() | ast.UAdd(), operand=operand):
            return _names_in(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _names_in(left) + _names_in(right)
        case ast.Call(func=ast.Name(id=name), args=[_, *_] as arguments, keywords=[]) if name.lower() in FUNCTIONS:
            return [name for argument in arguments for name in _names_in(argument)]
    raise SyntaxError


def _evaluate(node: ast.expr, value_of: Callable[[str], int]) -> int:
    match node:
        case ast.Constant(value=int(value)):
            result = value
        case ast.Name(id=name):
            result = value_of(name)
        case ast.UnaryOp(op=op, operand=operand):
            result = _evaluate(operand, value_of) * (-1 if isinstance(op, ast.USub) else 1)
        case ast.BinOp(left=left, op=op, right=right):
            result = _OPERATORS[type(op)](_evaluate(left, value_of), _evaluate(right, value_of))
        case ast.Call(func=ast.Name(id=name), args=arguments):
            result = FUNCTIONS[name.lower()]([_evaluate(argument, value_of) for argument in arguments])
        case _:
            raise AssertionError(ast.dump(node))
    if abs(result) >= LARGEST:
        raise OverflowError
    return result
