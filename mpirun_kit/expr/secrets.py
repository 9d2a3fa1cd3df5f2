"""Expressions as they may be shown and stored: with the names of their variables, and not the values."""

from __future__ import annotations

import re

_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PIECE = rf"\.env\((?:{_TEXT}|[^'\")])*\)|{_TEXT}"
_VALUE = rf"(=|: )(?:{_TEXT})|{_TEXT}"


def shown(expression: object) -> str:
    """The ``repr`` of an expression, with ``...`` for each value that was given to ``.env()``."""
    return without_values(repr(expression))


def without_values(text: str) -> str:
    def hide(call: re.Match[str]) -> str:
        return re.sub(_VALUE, lambda text: text[1] + "..." if text[1] else text[0], call[0])

    return (
        re.sub(_PIECE, lambda piece: hide(piece) if piece[0][0] == "." else piece[0], text) if ".env(" in text else text
    )
