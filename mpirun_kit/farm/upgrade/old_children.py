"""Brings the children, names and notes that earlier formats stored into today's form."""

import os.path
import re
import shlex
from collections.abc import Iterable
from typing import Any

from mpirun_kit.farm.state.records import Add, Note, Run
from mpirun_kit.farm.upgrade.old_results import WITH_FINGERPRINTS
from mpirun_kit.units import brief

_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PIECE = rf"\.env\((?:{_TEXT}|[^'\")])*\)|{_TEXT}"
_VALUE = rf"(=|: )(?:{_TEXT})|{_TEXT}"


def child_entry(stored: tuple[Any, ...], run: Run, home: str) -> tuple[Any, ...]:
    """The fields of an ``AddedTask``. Format 3 had one more. Before it, a command in ASCII was a string."""
    kind, name, payload, given, *rest = stored
    if run.format >= WITH_FINGERPRINTS:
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


def for_people(run: Run, tasks: Iterable[Add], notes: Iterable[Note]) -> None:
    """Fill in the fields that formats 1 and 2 had only within a name or a message."""
    if run.format >= WITH_FINGERPRINTS:
        return
    for add in (add for add in tasks if not add.line):
        add.name = without_values(add.name)
        stem, _, number = (add.name if add.parent else add.key).rpartition("#")
        add.kind = add.kind or stem or add.name
        if stem and (add.parent or number.isdecimal()) and re.search(r"(exe|mpi)\(", add.name):
            add.is_command, add.number = True, 0 if add.parent else int(number)
    for note in notes:
        if note.kind == "node_lost":
            note.host = note.host or note.message.partition(" ")[0]
        elif note.kind == "verdict":
            note.verdict = note.verdict or note.message.partition(":")[0]


def without_values(name: str) -> str:
    """A name from format 1, which held the values that were given to ``.env()``, with ``...`` in their place."""

    def hide_value(text: re.Match[str]) -> str:
        return text[1] + "..." if text[1] else text[0]

    def hide_call(piece: re.Match[str]) -> str:
        return re.sub(_VALUE, hide_value, piece[0]) if piece[0].startswith(".") else piece[0]

    return re.sub(_PIECE, hide_call, name) if ".env(" in name else name
