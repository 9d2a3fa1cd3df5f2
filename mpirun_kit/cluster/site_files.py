"""Finds and reads site files, follows ``extends``, and recognises the machine."""

from __future__ import annotations

import fnmatch
import functools
import os
import re
import shlex
from collections.abc import Mapping
from typing import Any

import yaml

from mpirun_kit import site_configs
from mpirun_kit.cluster import launcher_options
from mpirun_kit.cluster.launcher_options import option_words
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.cluster.site import FORMAT_VERSION, NO_SITE, GpuNodes, LauncherSettings, Recognise, Site
from mpirun_kit.errors import SiteError, choices
from mpirun_kit.placement.allocation import LOCAL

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


MAX_EXTENDS = 32
_SUFFIXES = (".yaml", ".yml")

Folders = tuple[tuple[str, int], ...]


def choose_site(named: str | None, environ: Mapping[str, str]) -> tuple[Site, str]:
    """The site that applies, and why. ``NO_SITE`` stands for none."""
    why = "it was asked for"
    if not named:
        named, why = environ.get("MPIRUN_KIT_SITE"), "MPIRUN_KIT_SITE names it"
    if named:
        return (NO_SITE, why) if named.lower() == "none" else (load_site(named, environ), why)
    folders = _folders(environ)
    values = tuple(map(environ.get, _rules(folders)[1]))
    submitter = next(filter(None, (each.submit_host(environ) for each in registry().schedulers())), None)
    return _recognise(folders, values, os.uname().nodename, submitter)


def known_sites(environ: Mapping[str, str]) -> list[str]:
    return sorted({name for name, _ in _files(_folders(environ))})


def load_site(name: str, environ: Mapping[str, str]) -> Site:
    files = _files(_folders(environ))
    return _load(_locate(name, ".", files, ""), files)


def _folders(environ: Mapping[str, str]) -> Folders:
    """Folders in order of precedence, each with its time of change, so that a new file is noticed."""
    config = environ.get("XDG_CONFIG_HOME") or environ.get("HOME", "/nonexistent") + "/.config"
    result = []
    for folder in (config + "/mpirun_kit/sites", *registry().site_folders):
        if os.access(folder, os.R_OK):
            result.append((folder, os.stat(folder).st_mtime_ns))
    return (*result, (site_configs.__path__[0], 0))


@functools.lru_cache(maxsize=8)
def _files(folders: Folders) -> tuple[tuple[str, str], ...]:
    found = [(folder, entry) for folder, _ in folders for entry in sorted(os.listdir(folder))]
    return tuple(
        (_name(entry), os.path.join(folder, entry))
        for folder, entry in found
        if entry.lower().endswith(_SUFFIXES) and entry != "template.yaml" and not entry.startswith(".")
    )


def _name(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0].lower()


def _locate(name: str, base: str, files: tuple[tuple[str, str], ...], extended_by: str) -> str:
    context = f"{extended_by}: extends: " if extended_by else ""
    if os.sep in name or name.lower().endswith(_SUFFIXES):
        path = os.path.abspath(os.path.join(base, os.path.expanduser(name)))
        if not os.path.exists(path):
            raise SiteError(f"{context}The site file {path} does not exist. Check the path.")
        return path
    wanted = site_configs.ALIASES.get(name.lower(), name.lower())
    paths = [path for known, path in files if known == wanted]
    if extended_by in paths:  # a user's hera.yaml that extends hera means the next one down
        paths = paths[paths.index(extended_by) + 1 :] or [extended_by]
    if not paths:
        raise SiteError(f"{context}There is no site {name!r}. {choices(name, dict(files))} Or give a file's path.")
    return paths[0]


def _load(path: str, files: tuple[tuple[str, str], ...]) -> Site:
    pass
    from mpirun_kit.cluster.site import site_from

    chain, layers = [path], []
    while True:
        layers.append(read(chain[-1]))
        parent = layers[-1].get("extends")
        # A section may be partial until it is merged, but every value must have its type.
        site_from({key: value for key, value in layers[-1].items() if key != "gpu_nodes"}, chain[-1])
        if not parent:
            break
        chain.append(_locate(parent, os.path.dirname(chain[-1]), files, chain[-1]))
        if os.path.realpath(chain[-1]) in map(os.path.realpath, chain[:-1]) or len(chain) > MAX_EXTENDS:
            kind = f"a chain of more than {MAX_EXTENDS}" if len(chain) > MAX_EXTENDS else "a cycle"
            raise SiteError(f"{chain[-2]}: extends: makes {kind}: {' -> '.join(chain)}. Remove one 'extends'.")
    merged = functools.reduce(_merge, reversed(layers))
    site = site_from(merged, path)._replace(name=_name(path), file=path)
    known = [LOCAL, *(scheduler.name for scheduler in registry().schedulers())]
    if site.scheduler not in (None, *known):
        raise SiteError(
            f"{path}: scheduler: there is no scheduler {site.scheduler!r}. "
            f"{choices(str(site.scheduler), known)}{registry().failures()}"
        )
    return site


def _merge(parent: dict[str, Any], child: dict[str, Any]) -> dict[str, Any]:
    result = dict(parent)
    for key, value in child.items():
        old = parent.get(key)
        if key == "launchers" and value and old:
            result[key] = {
                **old,
                **{name: _merge_launcher(old.get(name) or {}, own or {}) for name, own in value.items()},
            }
        else:
            result[key] = {**old, **value} if isinstance(old, dict) and isinstance(value, dict) else value
    return result


def _merge_launcher(parent: dict[str, Any], child: dict[str, Any]) -> dict[str, Any]:
    """Options add up. A child's ``remove``, or its own ``--name=value``, takes out the parent's of that name."""
    remove = child.get("remove") or []
    result = {**parent, **child, "remove": (parent.get("remove") or []) + remove}
    for key in ("add", "add_with_gpus"):
        own = child.get(key) or []
        replaced = [word for word in option_words(own) if word.startswith("--") and "=" in word]
        gone = {launcher_options.option_name(word) for word in (*replaced, *option_words(remove)) if word[:1] == "-"}
        inherited = launcher_options.split_options(option_words(parent.get(key) or []))
        result[key] = [
            shlex.join(option) for option in inherited if launcher_options.option_name(option[0]) not in gone
        ] + own
    return result


@functools.lru_cache(maxsize=8)
def _rules(folders: Folders) -> tuple[dict[str, Recognise], tuple[str, ...]]:
    """How each site is recognised, and every variable that has a say."""
    rules: dict[str, Recognise] = {}
    for name, path in _files(folders):
        if name not in rules and (rule := _rule_in(path)):
            rules[name] = rule
    return rules, tuple(sorted({variable for rule in rules.values() for variable in rule.variables}))


def _rule_in(path: str) -> Recognise | None:
    if os.path.dirname(path) == site_configs.__path__[0] and _name(path) in site_configs.RECOGNISED_BY:
        return Recognise(**site_configs.RECOGNISED_BY[_name(path)])
    pass
    from mpirun_kit.cluster.site import site_from

    values = read(path).get("recognise")
    return site_from({"recognise": values}, path).recognise if values else None


@functools.lru_cache(maxsize=8)
def _recognise(folders: Folders, values: tuple[str | None, ...], host: str, submitter: str | None) -> tuple[Site, str]:
    """A site's own variable beats this host's name, then the name of the job's submit host, then a path."""
    rules, names = _rules(folders)
    environ = {name: (value or "").lower() for name, value in zip(names, values, strict=True)}

    def by_variable(rule: Recognise) -> str | None:
        return next((f"{k} is {environ[k]}" for k, v in rule.variables.items() if v and environ[k] == v.lower()), None)

    def by_host(name: str, rule: Recognise) -> str | None:
        forms = name.lower(), name.lower().partition(".")[0]
        hits = (p for p in rule.hosts if any(_glob(form, p.lower()) for form in forms))
        return next((f"the host {name} matches {pattern}" for pattern in hits), None)

    def by_full_name(rule: Recognise) -> str | None:
        # The name service can be slow, so it is asked only in a job, where compute nodes have short names.
        if "." not in host and submitter and any("." in pattern for pattern in rule.hosts):
            return by_host(_full_name(host), rule)
        return None

    def by_path(rule: Recognise) -> str | None:
        return " and ".join(rule.paths) + " exists" if rule.paths and all(map(os.path.exists, rule.paths)) else None

    by_names = functools.partial(by_host, host), by_full_name, functools.partial(by_host, submitter or host)
    for test in (by_variable, *by_names, by_path):
        matches = {name: reason for name, rule in rules.items() if (reason := test(rule))}
        if len(matches) > 1:
            reasons = "; ".join(f"{name}, as {reason}" for name, reason in matches.items())
            raise SiteError(f"This machine looks like several sites: {reasons}. Choose with MPIRUN_KIT_SITE.")
        for name, reason in matches.items():
            files = _files(folders)
            return _load(_locate(name, ".", files, ""), files), reason
    return NO_SITE, f"no site file recognises {host}"


def _glob(name: str, pattern: str) -> bool:
    # Compiling a pattern costs more than all the rest of recognition, and the first letter rules out most.
    return (pattern[:1] in "*?[" or pattern[:1] == name[:1]) and fnmatch.fnmatchcase(name, pattern)


@functools.cache
def _full_name(host: str) -> str:
    import socket

    return socket.getfqdn(host)
