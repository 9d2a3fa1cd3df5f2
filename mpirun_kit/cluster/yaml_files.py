"""Reads a YAML file against its schema. Text stays as it was typed, and each error names the file and the line."""

import functools
import itertools
import shlex
from collections.abc import Iterator
from typing import Any

import yaml

from mpirun_kit.cluster.schema import ByName, ListOf, Scalar, Section, ValueKind, YamlFormat
from mpirun_kit.errors import InvalidValue, choices
from mpirun_kit.units import brief

MAX_NESTING = 16

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class WithLines(dict[str, Any]):
    """A mapping of a file. ``lines`` has the number of each key's line."""

    __slots__ = ("lines",)

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}

    def part(self, key: str) -> "WithLines":
        """The mapping under a key, which is empty if the file gives none."""
        return self.get(key) or WithLines()


def read(path: str, form: YamlFormat) -> WithLines:
    """The keys that a file sets, with their values converted. Sections are dicts, so that files can be merged."""
    try:
        with open(path, "rb") as file:
            data = file.read(form.max_bytes + 1)
    except OSError as error:
        raise form.error(f"Cannot read the {form.noun} {path}: {error.strerror}. Check the path.") from None
    if len(data) > form.max_bytes:
        raise form.error(f"The {form.noun} {path} is larger than {form.max_bytes // 1024:,} KiB. Is it the right file?")
    return _parse(data, path, form)


@functools.lru_cache(maxsize=256)
def _parse(data: bytes, path: str, form: YamlFormat) -> WithLines:
    root = _compose(data, path, form)
    if not isinstance(root, yaml.MappingNode):
        raise form.error(f"{path}: a {form.noun} holds 'key: value' lines, and this has none. {form.advice}")
    versions = [str(value.value) for key, value in root.value if key.value == "version"]
    if versions and versions[0] != str(form.version):
        raise form.error(
            f"{path}: version: this release reads {form.noun}s of version {form.version}, not {versions[0][:20]!r}. "
            "Correct it, or upgrade mpirun_kit."
        )
    result: WithLines = _Converter(path, form).value(root, form.schema, ())
    return result


def _compose(data: bytes, path: str, form: YamlFormat) -> yaml.Node | None:
    try:
        _check_size(data, path, form)
        root: yaml.Node | None = yaml.compose(data, _LOADER)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "Indent with spaces, not tabs." if b"\t" in data else "Check the indentation and quotes."
        raise form.error(f"{path}{line}: not valid YAML: {error.problem}. {hint}") from None
    except yaml.YAMLError as error:
        problem = str(error).splitlines()[0]
        raise form.error(f"{path}: not text that YAML can read ({problem}). Save it as UTF-8.") from None
    return root


def _check_size(data: bytes, path: str, form: YamlFormat) -> None:
    """Refuse a file that is too large or deep for ``compose``, which recurses and builds every node."""
    is_value: list[Iterator[bool]] = [itertools.repeat(True)]  # for each open collection. A key is none
    values = 0
    for event in yaml.parse(data, _LOADER):
        if isinstance(event, yaml.CollectionEndEvent):
            is_value.pop()
        elif isinstance(event, yaml.NodeEvent):
            values += next(is_value[-1])
            if values > form.max_values:
                raise form.error(f"{path}: {_too_many(form)}. Make it smaller.")
            if isinstance(event, yaml.CollectionStartEvent):
                if len(is_value) > MAX_NESTING:
                    raise form.error(f"{path}: values are nested more than {MAX_NESTING} deep. Is it a {form.noun}?")
                is_value.append(itertools.cycle((isinstance(event, yaml.SequenceStartEvent), True)))


def _too_many(form: YamlFormat) -> str:
    return f"a {form.noun} may hold {form.max_values:,} values, and this has more"


class _Converter:
    """Walks the nodes of one file beside the schema."""

    def __init__(self, path: str, form: YamlFormat) -> None:
        self._path = path
        self._form = form
        self._values_left = form.max_values

    def _refusal(self, node: yaml.Node, keys: tuple[str, ...], problem: str) -> Exception:
        return self._form.error(f"{self._path}, line {node.start_mark.line + 1}: {'.'.join(keys)}: {problem}")

    def _wrong(self, node: yaml.Node, keys: tuple[str, ...], wanted: str) -> Exception:
        if isinstance(node, yaml.ScalarNode):
            given = repr(brief(node.value, 80))
        else:
            given = "a list" if isinstance(node, yaml.SequenceNode) else "a section"
        return self._refusal(node, keys, f"takes {wanted}, not {given}. {self._form.advice}")

    def _count(self, values: int, node: yaml.Node, keys: tuple[str, ...]) -> None:
        self._values_left -= values
        if self._values_left < 0:
            problem = f"{_too_many(self._form)} once its aliases, merges and words are expanded. Make it smaller."
            raise self._refusal(node, keys[:2], problem)

    def value(self, node: yaml.Node, kind: ValueKind, keys: tuple[str, ...], may_be_empty: bool = False) -> Any:
        self._count(1, node, keys)
        if isinstance(node, yaml.ScalarNode):
            if node.tag != "tag:yaml.org,2002:str" or "\0" in node.value:
                raise self._refusal(node, keys, "tags and NUL characters are not allowed. Write it as plain text.")
            if not node.style and node.value.lower() in ("", "~", "null"):
                if may_be_empty:
                    return None
                raise self._refusal(node, keys, f"has no value. Put it in quotes if you mean the text '{node.value}'.")
        if isinstance(kind, Scalar):
            return self._scalar(node, kind, keys)
        if isinstance(kind, ListOf):
            return self._list(node, kind, keys)
        return self._mapping(node, kind, keys)

    def _scalar(self, node: yaml.Node, kind: Scalar, keys: tuple[str, ...]) -> Any:
        try:
            converted = kind.convert(node.value) if isinstance(node, yaml.ScalarNode) else None
        except InvalidValue as error:
            raise self._refusal(node, keys, str(error)) from None
        if converted is None:
            raise self._wrong(node, keys, kind.wanted)
        return converted

    def _list(self, node: yaml.Node, kind: ListOf, keys: tuple[str, ...]) -> list[Any]:
        nodes = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if kind.takes_words and isinstance(node, yaml.ScalarNode):
            nodes = self._words(node, keys)
        items = [self.value(item, kind.item, keys) for item in nodes]
        if problem := kind.problem(tuple(items)):
            raise self._refusal(node, keys, problem)
        return items

    def _words(self, node: yaml.ScalarNode, keys: tuple[str, ...]) -> list[yaml.ScalarNode]:
        try:
            return [yaml.ScalarNode(node.tag, word, node.start_mark, style="'") for word in shlex.split(node.value)]
        except ValueError as error:
            raise self._refusal(node, keys, f"cannot be split into words: {error}. Write it as a list.") from None

    def _pairs(self, node: yaml.Node, keys: tuple[str, ...], depth: int = 0) -> list[tuple[yaml.Node, yaml.Node]]:
        """A mapping's entries, with those that YAML's ``<<`` merges in. The first of each name holds."""
        if not isinstance(node, yaml.MappingNode):
            raise self._wrong(node, keys, "indented 'name: value' lines")
        pairs = [pair for pair in node.value if pair[0].value != "<<"]
        for merged in (value for key, value in node.value if key.value == "<<"):
            for other in merged.value if isinstance(merged, yaml.SequenceNode) else [merged]:
                self._count(1 + len(pairs), node, keys)
                if depth > MAX_NESTING:
                    raise self._refusal(node, keys, "merges go too deep, or in a circle. Write the values out.")
                names = {str(key.value) for key, _ in pairs}
                pairs += [pair for pair in self._pairs(other, keys, depth + 1) if str(pair[0].value) not in names]
        return pairs

    def _mapping(self, node: yaml.Node, kind: Section | ByName, keys: tuple[str, ...]) -> WithLines:
        result = WithLines()
        for key_node, value_node in self._pairs(node, keys):
            typed = str(key_node.value)[:200]
            if isinstance(kind, Section):
                key = typed.lower()
                if key not in kind.keys:
                    raise self._refusal(key_node, (*keys, key), f"is not a key. {choices(key, kind.keys)}")
                inner = kind.keys[key]
            else:
                key = kind.name.convert(typed)
                if key is None:
                    raise self._refusal(key_node, (*keys, typed), f"is not {kind.name.wanted}. Write NAME: value.")
                inner = kind.value
            if key in result:
                raise self._refusal(key_node, (*keys, key), "is given twice. Keep one.")
            may_be_empty = isinstance(kind, Section) or isinstance(inner, Section)
            result[key] = self.value(value_node, inner, (*keys, key), may_be_empty)
            result.lines[key] = key_node.start_mark.line + 1
        return result
