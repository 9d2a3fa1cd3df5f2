"""Reads and validates one site file.

YAML's own guesses at types are never used: each scalar stays the text that was written, and the schema says what it
must be. So ``12:30:00``, ``no``, ``4.10`` and ``010`` reach a variable unchanged.
"""

from __future__ import annotations

import functools
import re
import shlex
from typing import Any

import msgspec
import yaml

from mpirun_kit.errors import InvalidValue, SiteError, choices
from mpirun_kit.launch.planning import flags
from mpirun_kit.launch.site import FORMAT_VERSION, GpuNodes, LauncherSettings, Recognise, Site
from mpirun_kit.units import size

MAX_BYTES = 256 * 1024
MAX_NESTING = 16
MAX_VALUES = 20_000

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_SECTIONS: dict[str, Any] = {"": Site, "recognise": Recognise, "gpu_nodes": GpuNodes, "launchers.*": LauncherSettings}
_WORDS = {"scheduler", "launcher", "binding", "serial_runner"}
_SWITCHES = {"batch_node", "sync", "count_hyperthreads", "spare_hyperthreads"}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LISTS = {"recognise.hosts", "recognise.paths", "launchers.*.add", "launchers.*.add_with_gpus", "launchers.*.remove"}
_LISTS |= {"directives", "gpu_nodes.directives"}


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
        if where in _SWITCHES:
            return _TRUTH.get(text.lower(), text)
        return [text] if where in _LISTS else text.lower() if where in _WORDS else text

    def mapping(self, node: yaml.MappingNode, keys: tuple[str, ...], where: str) -> dict[str, Any]:
        known = set(_SECTIONS[where].__struct_fields__) - {"name", "file"} if where in _SECTIONS else None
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


def _present(values: Any) -> Any:
    return {k: _present(v) for k, v in values.items() if v is not None} if isinstance(values, dict) else values


def validate(values: dict[str, Any], path: str) -> Site:
    """``values`` as a site."""
    for name, settings in values["launchers"].items() if isinstance(values.get("launchers"), dict) else ():
        _convert(settings or {}, LauncherSettings, path, f"launchers.{name}")
    for name, value in values["env"].items() if isinstance(values.get("env"), dict) else ():
        _convert(value, str, path, f"env.{name}")
    site: Site = _convert(values, Site, path, "")
    try:
        site.stack_bytes  # noqa: B018
    except ValueError as error:
        raise SiteError(f"{path}: stack: {error}.") from None
    for key, section in (("memory", site), ("gpu_nodes.memory", site.gpu_nodes)):
        if section and section.memory is not None:
            try:
                size(section.memory, f"{path}: {key}")
            except InvalidValue as error:
                raise SiteError(str(error)) from None
    for name, settings in site.launchers.items():
        for key in ("add", "add_with_gpus", "remove"):
            if problem := options_problem(getattr(settings, key)):
                raise SiteError(f"{path}: launchers.{name}.{key}: {problem}")
    gpu_directives = site.gpu_nodes.directives if site.gpu_nodes else None
    for key, directives in (("directives", site.directives), ("gpu_nodes.directives", gpu_directives or ())):
        for directive in directives:
            if not directive.startswith("-") or not directive.isprintable():
                raise SiteError(
                    f"{path}: {key}: {directive!r} is not one line that starts with a dash. Leave out the scheduler's "
                    "prefix, and inside [...] quote a directive that holds a comma."
                )
    return site


def options_problem(entries: tuple[str, ...]) -> str:
    """What is wrong with options that are to be given to a launcher, if anything."""
    try:
        words = option_words(entries)
    except ValueError as error:
        return f"{error}. Check the quotes."
    if words and not words[0].startswith("-"):
        return f"{words[0]!r} is not an option. Start it with a dash."
    if split := next((option for option in flags.split_options(words) if "=" in option[0] and option[1:]), None):
        return (
            f"{split[1]!r} follows the whole option {split[0]}. Inside [...] "
            f'YAML splits at commas, so quote it: "{",".join(split)}".'
        )
    if word := flags.count_option(words):
        return (
            f"{word} sets a count of ranks, nodes or CPUs, and those come from the expression. "
            "Remove it, and use *, .rpn() or .cpus(); on the command line, -n, --ppn or --cpus."
        )
    return ""


def option_words(entries: tuple[str, ...] | list[str]) -> list[str]:
    return [word for entry in entries for word in shlex.split(entry)]


def _convert(values: Any, kind: Any, path: str, prefix: str) -> Any:
    try:
        return msgspec.convert(_present(values), kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        key = (prefix + place.rstrip("`")).lstrip(".")
        given = values.get(key.rpartition(".")[2]) if isinstance(values, dict) else None
        if isinstance(given, str) and "Expected" in problem:
            problem = f"{problem.partition(', got')[0].replace(' | null', '')}, not {given[:80]!r}"
        hints = {
            "binding": "depth, core or none",
            "serial_runner": "farm, cfp or mpiserial",
        }
        hint = f"Use {hints[key]}." if key in hints else "template.yaml shows each key with a right value."
        raise SiteError(f"{path}: {key}: {problem}. {hint}") from None
