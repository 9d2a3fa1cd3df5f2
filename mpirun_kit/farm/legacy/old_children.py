"""Brings the children that release 0.1.0 stored into today's form."""

import os.path
import re
import shlex
from typing import Any

from mpirun_kit.units import brief

_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PIECE = rf"\.env\((?:{_TEXT}|[^'\")])*\)|{_TEXT}"
_VALUE = rf"(=|: )(?:{_TEXT})|{_TEXT}"


def entry(stored: tuple[Any, ...]) -> tuple[Any, ...]:
    """The fields of an ``AddedTask``. A command in ASCII was a string."""
    kind, name, payload, given, *rest = stored
    name = name if kind == "call" else without_values(name)
    payload = payload.encode() if isinstance(payload, str) else payload
    return kind, name, payload, _options(given), *rest, name if len(name) < 300 else brief(name)


def directory(stored: str | None, parents: str | None, home: str) -> str | None:
    """Where a child runs that format 1 stored, which did not record the farm's own directory.

    It runs where its parent now would, unless it had chosen a place in this run's directory.
    """
    return stored if stored is not None and (stored + os.sep).startswith(os.path.join(home, "")) else parents


def _options(stored: dict[str, Any]) -> dict[str, Any]:
    """It had one more field, and kept a watch's callable probe as a command that named a module of the kit."""
    current = {name: value for name, value in stored.items() if name != "reports"}
    probe = (current.get("watch") or {}).get("probe")
    if probe and "from mpirun_kit.farm.node.probe import main" in probe:
        current["watch"] = {**current["watch"], "probe": None, "pickled_probe": shlex.split(probe)[-1]}
    return current


def without_values(name: str) -> str:
    """A name from format 1, which held the values that were given to ``.env()``, with ``...`` in their place."""

    def hide_value(text: re.Match[str]) -> str:
        return text[1] + "..." if text[1] else text[0]

    def hide_call(piece: re.Match[str]) -> str:
        return re.sub(_VALUE, hide_value, piece[0]) if piece[0].startswith(".") else piece[0]

    return re.sub(_PIECE, hide_call, name) if ".env(" in name else name
