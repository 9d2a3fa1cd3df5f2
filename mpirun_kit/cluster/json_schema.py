"""A YAML format's schema as JSON Schema, with which an editor completes and checks a file."""

from typing import Any

from mpirun_kit.cluster.schema import ByName, ListOf, Scalar, Section, ValueKind, YamlFormat


def json_schema(form: YamlFormat) -> dict[str, Any]:
    result = _of(form.schema)
    result["properties"]["version"] = {"const": form.version}
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": f"A {form.noun} of mpirun_kit", **result}


def _of(kind: ValueKind) -> dict[str, Any]:
    if isinstance(kind, Scalar):
        return {"description": kind.wanted, **kind.json}
    if isinstance(kind, ListOf):
        item = _of(kind.item)
        return {"anyOf": [{"type": "array", "items": item}, item]}
    if isinstance(kind, ByName):
        value = _or_empty(kind.value) if isinstance(kind.value, Section) else _of(kind.value)
        return {"type": "object", "additionalProperties": value}
    properties = {key: _or_empty(inner) for key, inner in kind.keys.items()}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _or_empty(kind: ValueKind) -> dict[str, Any]:
    result = _of(kind)
    if "anyOf" in result:
        return {**result, "anyOf": [*result["anyOf"], {"type": "null"}]}
    if "enum" in result:
        return {**result, "enum": [*result["enum"], None]}
    types = result["type"]
    return {**result, "type": [*([types] if isinstance(types, str) else types), "null"]}
