"""Finds site files, follows ``extends``, and recognises the machine."""

import fnmatch
import functools
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mpirun_kit import site_configs
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.cluster.site import (
    NO_SITE,
    SITE_FILE,
    Recognise,
    Site,
    option_name,
    option_names,
    option_words,
    site_from,
    split_options,
)
from mpirun_kit.errors import SiteError, choices
from mpirun_kit.placement.allocation import LOCAL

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
    return _recognised(_folders(environ), environ)


def recognised_among(paths: Sequence[str], environ: Mapping[str, str]) -> str | None:
    """That one of these site files which describes this machine."""
    site, _ = _recognised((*((path, os.stat(path).st_mtime_ns) for path in paths), *_folders(environ)), environ)
    return site.file if site.file in paths else None


def _recognised(folders: Folders, environ: Mapping[str, str]) -> tuple[Site, str]:
    values = tuple(map(environ.get, _rules(folders)[1]))
    submitter = next(filter(None, (each.submit_host(environ) for each in registry().schedulers())), None)
    return _recognise(folders, values, os.uname().nodename, submitter)


def known_sites(environ: Mapping[str, str]) -> list[str]:
    return sorted({name for name, _ in _files(_folders(environ))})


def load_site(name: str, environ: Mapping[str, str]) -> Site:
    return _load(name, _files(_folders(environ)))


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
    found = [pair for folder, _ in folders for pair in _entries(folder)]
    return tuple(
        (name_of(entry), os.path.join(folder, entry))
        for folder, entry in found
        if entry.lower().endswith(_SUFFIXES) and entry != "template.yaml" and not entry.startswith(".")
    )


def _entries(folder: str) -> list[tuple[str, str]]:
    """The files of a folder, each with that folder. A single file may stand in a folder's place."""
    try:
        return [(folder, entry) for entry in sorted(os.listdir(folder))]
    except NotADirectoryError:
        return [os.path.split(folder)]


def is_path(name: str) -> bool:
    return os.sep in name or name.lower().endswith(_SUFFIXES)


def name_of(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0].lower()


def _locate(name: str, files: tuple[tuple[str, str], ...], extended_by: str = "") -> str:
    context = f"{extended_by}: extends: " if extended_by else ""
    if is_path(name):
        path = os.path.abspath(os.path.join(os.path.dirname(extended_by), os.path.expanduser(name)))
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


def _load(name: str, files: tuple[tuple[str, str], ...]) -> Site:
    """The site of a name or a path, with all that it extends."""
    from mpirun_kit.cluster import yaml_files

    path = _locate(name, files)
    chain, layers = [path], []
    while True:
        layers.append(yaml_files.read(chain[-1], SITE_FILE))
        parent = layers[-1].get("extends")
        if not parent:
            break
        chain.append(_locate(parent, files, extended_by=chain[-1]))
        if os.path.realpath(chain[-1]) in map(os.path.realpath, chain[:-1]) or len(chain) > MAX_EXTENDS:
            kind = f"a chain of more than {MAX_EXTENDS}" if len(chain) > MAX_EXTENDS else "a cycle"
            raise SiteError(f"{chain[-2]}: extends: makes {kind}: {' -> '.join(chain)}. Remove one 'extends'.")
    merged: dict[str, Any] = functools.reduce(_merge, reversed(layers), {})
    site = site_from(merged, path)._replace(name=name_of(path), file=path)
    known = [LOCAL, *(scheduler.name for scheduler in registry().schedulers())]
    if site.scheduler not in (None, *known):
        raise SiteError(
            f"{path}: scheduler: there is no scheduler {site.scheduler!r}. "
            f"{choices(str(site.scheduler), known)}{registry().failures()}"
        )
    return site


def _merge(parent: dict[str, Any], child: dict[str, Any]) -> dict[str, Any]:
    """Merge mappings, and replace anything else."""
    result = {**parent, **child}
    for key, own in child.items():
        if isinstance(old := parent.get(key), dict) and isinstance(own, dict):
            if key == "launchers" and old:
                own = {name: _merge_launcher(old.get(name) or {}, each or {}) for name, each in own.items()}
            result[key] = {**old, **own}
    return result


def _merge_launcher(parent: dict[str, Any], child: dict[str, Any]) -> dict[str, Any]:
    """Add options up. A child's ``remove``, or its own ``--name=value``, takes out the parent's of that name."""
    remove = child.get("remove") or []
    result = {**parent, **child, "remove": (parent.get("remove") or []) + remove}
    for key in ("add", "add_with_gpus"):
        own = child.get(key) or []
        replaced = [word for word in option_words(own) if word.startswith("--") and "=" in word]
        gone = option_names((*replaced, *option_words(remove)))
        inherited = split_options(option_words(parent.get(key) or []))
        result[key] = [shlex.join(option) for option in inherited if option_name(option[0]) not in gone] + own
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
    if os.path.dirname(path) == site_configs.__path__[0] and name_of(path) in site_configs.RECOGNISED_BY:
        return Recognise(**site_configs.RECOGNISED_BY[name_of(path)])
    from mpirun_kit.cluster import yaml_files

    values = yaml_files.read(path, SITE_FILE).get("recognise")
    return site_from({"recognise": values}, path).recognise if values else None


@functools.lru_cache(maxsize=8)
def _recognise(folders: Folders, values: tuple[str | None, ...], host: str, submitter: str | None) -> tuple[Site, str]:
    """Find the site at the first step at which any matches. ``values`` are those of the variables that have a say."""
    rules, names = _rules(folders)
    environ = {name: (value or "").lower() for name, value in zip(names, values, strict=True)}
    for reasons in zip(*(_evidence(rule, environ, host, submitter) for rule in rules.values()), strict=True):
        matches = {name: reason for name, reason in zip(rules, reasons, strict=True) if reason}
        if len(matches) > 1:
            listed = "; ".join(f"{name}, as {reason}" for name, reason in matches.items())
            raise SiteError(f"This machine looks like several sites: {listed}. Choose with MPIRUN_KIT_SITE.")
        for name, reason in matches.items():
            return _load(name, _files(folders)), reason
    return NO_SITE, f"no site file recognises {host}"


def _evidence(rule: Recognise, environ: Mapping[str, str], host: str, submitter: str | None) -> Iterator[str]:
    """At each step of recognition, why this machine is the site's, or nothing."""

    def by_host(name: str) -> str:
        forms = name.lower(), name.lower().partition(".")[0]
        hits = (pattern for pattern in rule.hosts if any(_glob(form, pattern.lower()) for form in forms))
        return next((f"the host {name} matches {pattern}" for pattern in hits), "")

    yield next((f"{k} is {environ[k]}" for k, v in rule.variables.items() if v and environ[k] == v.lower()), "")
    yield by_host(host)
    # The name service can be slow, so it is asked only in a job, where compute nodes have short names.
    needs_full_name = "." not in host and submitter and any("." in pattern for pattern in rule.hosts)
    yield by_host(_full_name(host)) if needs_full_name else ""
    yield by_host(submitter or host)
    yield " and ".join(rule.paths) + " exists" if rule.paths and all(map(os.path.exists, rule.paths)) else ""


def _glob(name: str, pattern: str) -> bool:
    # Compiling a pattern costs more than all the rest of recognition, and the first letter rules out most.
    return (pattern[:1] in "*?[" or pattern[:1] == name[:1]) and fnmatch.fnmatchcase(name, pattern)


@functools.cache
def _full_name(host: str) -> str:
    import socket

    return socket.getfqdn(host)
