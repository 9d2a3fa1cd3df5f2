"""Reads one site file.

YAML's own guesses at types are never used: each scalar stays the text that was written, and the schema says what it
must be. So ``12:30:00``, ``no``, ``4.10`` and ``010`` reach a variable unchanged.
"""

from __future__ import annotations

import functools
import re
from typing import Any

import yaml

from mpirun_kit.errors import SiteError, choices
from mpirun_kit.launch.site import FORMAT_VERSION, GpuNodes, LauncherSettings, Recognise, Site

MAX_BYTES = 256 * 1024
MAX_NESTING = 16
MAX_VALUES = 20_000

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_SECTIONS: dict[str, Any] = {"": Site, "recognise": Recognise, "gpu_nodes": GpuNodes, "launchers.*": LauncherSettings}
_LISTS = {"recognise.hosts", "recognise.paths", "launchers.*.add", "launchers.*.add_with_gpus", "launchers.*.remove"}
_LISTS |= {"directives", "gpu_nodes.directives", "card_needs", "gpu_nodes.card_needs"}


def read(path: str) -> dict[str, Any]:
    """The keys that a file sets, with their names checked."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SiteError(f"Cannot read the site file {path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise SiteError(f"The site file {path} is larger than {MAX_BYTES // 1024} KiB. Is it the right file?")
    return _parse(data, path)


@functools.lru_cache(maxsize=256)
def _parse(data: bytes, path: str) -> dict[str, Any]:
    try:
        depth = 0
        for event in yaml.parse(data, _LOADER):  # compose() recurses, so the depth is checked first
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise SiteError(f"{path}: values are nested more than {MAX_NESTING} deep. Is it a site file?")
        root = yaml.compose(data, _LOADER)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "Indent with spaces, not tabs." if b"\t" in data else "Check the indentation and quotes."
        raise SiteError(f"{path}{line}: not valid YAML: {error.problem}. {hint}") from None
    except yaml.YAMLError as error:
        raise SiteError(
            f"{path}: not text that YAML can read ({str(error).splitlines()[0]}). Save it as UTF-8."
        ) from None
    if not isinstance(root, yaml.MappingNode):
        raise SiteError(f"{path}: a site file holds 'key: value' lines, and this has none. Start from template.yaml.")
    versions = [str(value.value) for key, value in root.value if key.value == "version"]
    if versions and versions[0] != str(FORMAT_VERSION):
        raise SiteError(
            f"{path}: version: this release reads site files of version {FORMAT_VERSION}, not {versions[0][:20]!r}. "
            "Correct it, or upgrade mpirun_kit."
        )
    result: dict[str, Any] = _Reader(path).value(root, ())
    return result


class _Reader:
    def __init__(self, path: str) -> None:
        self._path, self._left = path, MAX_VALUES

    def refuse(self, node: yaml.Node, keys: tuple[str, ...], problem: str) -> SiteError:
        return SiteError(f"{self._path}, line {node.start_mark.line + 1}: {'.'.join(keys)}: {problem}")

    def value(self, node: yaml.Node, keys: tuple[str, ...]) -> Any:
        self._left -= 1
        if self._left < 0 or len(keys) > MAX_NESTING:
            raise self.refuse(node, keys[:2], "aliases expand without end or to too many values. Write them out.")
        where = ".".join(("launchers", "*", *keys[2:]) if len(keys) > 1 and keys[0] == "launchers" else keys)
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, keys, where)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, (*keys, str(index))) for index, item in enumerate(node.value)]
        text = str(node.value)
        if node.tag != "tag:yaml.org,2002:str" or "\0" in text:
            raise self.refuse(node, keys, "tags and NUL characters are not allowed. Write the value as plain text.")
        if not getattr(node, "style", None) and text.lower() in ("", "~", "null"):
            if len(keys) > 1 and keys[0] != "launchers":
                raise self.refuse(node, keys, f"has no value. Put it in quotes if you mean the text '{text}'.")
            return None
        return [text] if where in _LISTS else text

    def mapping(self, node: yaml.MappingNode, keys: tuple[str, ...], where: str) -> dict[str, Any]:
        known = set(_SECTIONS[where]._fields) - {"name", "file"} if where in _SECTIONS else None
        result: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = str(key_node.value)[:200]
            key = key.lower() if known or where == "launchers" else key
            if key in result:
                raise self.refuse(key_node, (*keys, key), "is given twice. Keep one.")
            if known and key not in known:
                raise self.refuse(key_node, (*keys, key), f"is not a key. {choices(key, known)}")
            if where == "env" and not re.fullmatch(r"[A-Za-z_]\w*", key, re.ASCII):
                raise self.refuse(key_node, (*keys, key), "is not a variable's name. Write NAME: value.")
            result[key] = self.value(value_node, (*keys, key))
        return result
