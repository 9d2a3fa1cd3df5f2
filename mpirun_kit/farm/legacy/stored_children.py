"""Brings the children that release 0.1.0 stored into today's form."""

import re
import shlex
from typing import Any

_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PIECE = rf"\.env\((?:{_TEXT}|[^'\")])*\)|{_TEXT}"
_VALUE = rf"(=|: )(?:{_TEXT})|{_TEXT}"


def options(stored: dict[str, Any]) -> dict[str, Any]:
    """It had one more field, and kept a watch's callable probe as a command that named a module of the kit."""
    current = {name: value for name, value in stored.items() if name != "reports"}
    probe = (current.get("watch") or {}).get("probe")
    if probe and "from mpirun_kit.farm.node.probe import main" in probe:
        current["watch"] = {**current["watch"], "probe": None, "pickled_probe": shlex.split(probe)[-1]}
    return current


def payload(stored: Any) -> Any:
    """It kept a command as a string, if that was ASCII."""
    return stored.encode() if isinstance(stored, str) else stored


def without_values(name: str) -> str:
    """A name from format 1, which held the values that were given to ``.env()``, with ``...`` in their place."""

    def hide_value(text: re.Match[str]) -> str:
        return text[1] + "..." if text[1] else text[0]

    def hide_call(piece: re.Match[str]) -> str:
        return re.sub(_VALUE, hide_value, piece[0]) if piece[0].startswith(".") else piece[0]

    return re.sub(_PIECE, hide_call, name) if ".env(" in name else name
