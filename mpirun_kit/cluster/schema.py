"""The kinds of value that a YAML file of the kit's may hold. A file's schema is a ``Section`` of them.

It can be written as JSON Schema, with which an editor completes and checks a file.
"""

from __future__ import annotations

import functools
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class Scalar(NamedTuple):
    """One value. ``convert`` takes its text. It returns None if that is not ``wanted``, or raises with a reason.

    ``json`` is what JSON Schema says of it. An editor reads unquoted text as a number or a truth value where it can.
    """

    wanted: str
    convert: Callable[[str], Any]
    json: Mapping[str, Any] = {"type": ["string", "number", "boolean"]}


class ListOf(NamedTuple):
    """A list of values, or one alone. ``problem`` says what is wrong with them as a whole, if anything."""

    item: ValueKind
    problem: Callable[[tuple[Any, ...]], str] = lambda _: ""
    takes_words: bool = False  # one text in place of the list is split as a shell would


class ByName(NamedTuple):
    """Values under names that the user chooses. ``name`` converts each of those."""

    name: Scalar
    value: ValueKind


class Section:
    """Values under fixed keys: those of a mapping, or the fields of a NamedTuple that are ``Annotated`` with a kind."""

    def __init__(self, record: Any) -> None:
        self.record = record

    @functools.cached_property
    def keys(self) -> dict[str, ValueKind]:
        if isinstance(self.record, Mapping):
            return dict(self.record)
        hints = typing.get_type_hints(self.record, include_extras=True)
        return {key: hint.__metadata__[0] for key, hint in hints.items() if hasattr(hint, "__metadata__")}


ValueKind = Scalar | ListOf | ByName | Section


@dataclass(frozen=True, eq=False, repr=False)
class YamlFormat:
    """A kind of file. ``advice`` is a sentence that says where right values are shown."""

    noun: str
    version: int
    schema: Section
    error: type[Exception]
    advice: str
    max_bytes: int = 256 << 10
    max_values: int = 20_000


TEXT = Scalar("text", str)
NAME = Scalar("text", str.lower)
SWITCH = Scalar(
    "true or false", lambda text: _TRUTH.get(text.lower()), {"enum": [True, False, "yes", "no", "on", "off", 0, 1]}
)
VARIABLE = Scalar("a variable's name", lambda text: text if text.isascii() and text.isidentifier() else None)


def whole_number(least: int, most: int) -> Scalar:
    def convert(text: str) -> int | None:
        # 2.601e6 is a whole number. 010 is eight to some readers of YAML, and ten to others.
        if not re.fullmatch(r"(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?", text):
            return None
        number = float(text)
        return int(number) if number.is_integer() and least <= number <= most else None

    return Scalar(
        f"a whole number from {least} to {most:,}", convert, {"type": "integer", "minimum": least, "maximum": most}
    )


def one_of(*names: str) -> Scalar:
    wanted = f"{', '.join(names[:-1])} or {names[-1]}"
    return Scalar(wanted, lambda text: text.lower() if text.lower() in names else None, {"enum": list(names)})


def json_schema(form: YamlFormat) -> dict[str, Any]:
    result = _json_of(form.schema)
    result["properties"]["version"] = {"const": form.version}
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": f"A {form.noun} of mpirun_kit", **result}


def _json_of(kind: ValueKind) -> dict[str, Any]:
    if isinstance(kind, Scalar):
        return {"description": kind.wanted, **kind.json}
    if isinstance(kind, ListOf):
        item = _json_of(kind.item)
        return {"anyOf": [{"type": "array", "items": item}, item]}
    if isinstance(kind, ByName):
        value = _or_empty(kind.value) if isinstance(kind.value, Section) else _json_of(kind.value)
        return {"type": "object", "additionalProperties": value}
    properties = {key: _or_empty(inner) for key, inner in kind.keys.items()}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _or_empty(kind: ValueKind) -> dict[str, Any]:
    return {"anyOf": [_json_of(kind), {"type": "null"}]}
