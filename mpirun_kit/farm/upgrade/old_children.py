"""Brings the children, names and notes that earlier formats stored into today's form."""

import os.path
import re
import shlex
from collections.abc import Iterable
from typing import Any

from mpirun_kit.farm.state.records import Add, Note, Run
from mpirun_kit.units import brief

_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PIECE = rf"\.env\((?:{_TEXT}|[^'\")])*\)|{_TEXT}"
_VALUE = rf"(=|: )(?:{_TEXT})|{_TEXT}"


def entry(stored: tuple[Any, ...], run: Run, home: str) -> tuple[Any, ...]:
    """The fields of an ``AddedTask``. Format 3 had one more. Before it, a command in ASCII was a string."""
    kind, name, payload, given, *rest = stored
    if run.has_fingerprints:
        return kind, name, payload, {key: value for key, value in given.items() if key != "writes"}, *rest[:5]
    name = name if kind == "call" else without_values(name)
    payload = payload.encode() if isinstance(payload, str) else payload
    options = _options(given)
    # Format 1 did not record the farm's directory. A child runs where its parent does, unless it chose a place in here.
    if not run.home and not f"{options.get('cwd')}{os.sep}".startswith(os.path.join(home, "")):
        options.pop("cwd", None)
    return kind, name, payload, options, *rest, name if len(name) < 300 else brief(name)


def _options(stored: dict[str, Any]) -> dict[str, Any]:
    """It had one more field, and kept a watch's callable probe as a command that named a module of the kit."""
    current = {name: value for name, value in stored.items() if name != "reports"}
    probe = (current.get("watch") or {}).get("probe")
    if probe and "from mpirun_kit.farm.node.probe import main" in probe:
        current["watch"] = {**current["watch"], "probe": None, "pickled_probe": shlex.split(probe)[-1]}
    return current


def for_people(tasks: Iterable[Add], notes: Iterable[Note]) -> None:
    """Format 1 showed the values of variables in names, and had a note's host only in its message."""
    for add in tasks:
        add.name = without_values(add.name)
    for note in notes:
        note.host = note.host or (note.message.partition(" ")[0] if note.kind == "node_lost" else "")


def without_values(name: str) -> str:
    """A name from format 1, which held the values that were given to ``.env()``, with ``...`` in their place."""

    def hide_value(text: re.Match[str]) -> str:
        return text[1] + "..." if text[1] else text[0]

    def hide_call(piece: re.Match[str]) -> str:
        return re.sub(_VALUE, hide_value, piece[0]) if piece[0].startswith(".") else piece[0]

    return re.sub(_PIECE, hide_call, name) if ".env(" in name else name
