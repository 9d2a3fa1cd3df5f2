"""What a site file may say, and how each value is checked. docs/sites.md describes each key."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Mapping
from typing import Any, Literal, NamedTuple

from mpirun_kit.cluster.launcher_options import options_problem
from mpirun_kit.errors import InvalidValue, SiteError
from mpirun_kit.process.topology import OPENMP_BINDING
from mpirun_kit.units import brief, size

FORMAT_VERSION = 1


class Recognise(NamedTuple):
    variables: Mapping[str, str] = {}
    hosts: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()


def _bytes(text: str | None) -> int | None:
    return None if text is None else size(text, "memory")


class GpuNodes(NamedTuple):
    cores: int
    gpus: int
    memory: str | None = None
    directives: tuple[str, ...] | None = None
    card_needs: tuple[str, ...] | None = None
    numa_domains: int = 1

    @property
    def memory_bytes(self) -> int | None:
        return _bytes(self.memory)


class LauncherSettings(NamedTuple):
    path: str | None = None
    add: tuple[str, ...] = ()
    add_with_gpus: tuple[str, ...] = ()
    remove: tuple[str, ...] = ()


class Site(NamedTuple):
    """A site's settings, with those that it extends folded in. ``name`` and ``file`` come from the file's path."""

    version: int = FORMAT_VERSION
    extends: str | None = None
    recognise: Recognise = Recognise()
    scheduler: str | None = None
    launcher: str | None = None
    cores: int | None = None
    hyperthreads: int = 1
    count_hyperthreads: bool = False
    gpus: int | None = None
    gpu_nodes: GpuNodes | None = None
    gpu_variable: str = "CUDA_VISIBLE_DEVICES"
    binding: Literal["depth", "core", "none"] = "depth"
    launchers: Mapping[str, LauncherSettings] = {}
    env: Mapping[str, str] = {}
    stack: str | None = None
    batch_node: bool = False
    sync: bool = True
    turbo_khz: int | None = None
    serial_runner: Literal["farm", "cfp", "mpiserial"] = "farm"
    name: str = ""
    file: str = ""
    spare_hyperthreads: bool = False
    memory: str | None = None
    gpu_tiles: int = 1
    launches_per_node: int | None = None
    directives: tuple[str, ...] = ()
    card_needs: tuple[str, ...] = ()
    numa_domains: int = 1

    def directives_for(self, scheduler: str, gpus: bool) -> tuple[str, ...]:
        """What a job card adds. No other scheduler than the site's own could read it."""
        if self.scheduler not in (None, scheduler):
            return ()
        if gpus and self.gpu_nodes and self.gpu_nodes.directives is not None:
            return self.gpu_nodes.directives
        return self.directives

    def card_needs_for(self, scheduler: str, gpus: bool) -> tuple[str, ...]:
        """The options without which the site takes no job card."""
        if self.scheduler not in (None, scheduler):
            return ()
        if gpus and self.gpu_nodes and self.gpu_nodes.card_needs is not None:
            return self.gpu_nodes.card_needs
        return self.card_needs

    @property
    def memory_bytes(self) -> int | None:
        return _bytes(self.memory)

    def variables(self, exported: Container[str], pinned: bool) -> dict[str, str]:
        """``env``, without what the user has exported, nor OpenMP's binding for a process with no CPUs of its own."""
        left_out = () if pinned else OPENMP_BINDING
        return {name: value for name, value in self.env.items() if name not in exported and name not in left_out}

    def tiles_shown(self, environ: Mapping[str, str]) -> int:
        """How many devices one GPU is."""
        name = "ZE_FLAT_DEVICE_HIERARCHY"
        return self.gpu_tiles if environ.get(name, self.env.get(name)) == "FLAT" else 1

    @property
    def stack_bytes(self) -> int | None:
        """The stack limit: -1 for unlimited, None to leave it alone."""
        if self.stack is None:
            return None
        if self.stack.lower() == "unlimited":
            return -1
        if not (match := re.fullmatch(r"([1-9]\d{0,8}) ?([KMG])(i?B)?", self.stack, re.IGNORECASE)):
            raise ValueError(f"{self.stack!r} is not a size. Write unlimited, or a number with K, M or G")
        return int(match[1]) << 10 * (1 + "KMG".index(match[2].upper()))


NO_SITE = Site()


Kind = Callable[[Any, str], Any]  # takes what was written and the name of its key

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def _wrong(key: str, value: Any, wanted: str) -> InvalidValue:
    given = repr(brief(value, 80)) if isinstance(value, str) else "a list" if isinstance(value, list) else "a section"
    return InvalidValue(f"{key}: takes {wanted}, not {given}. template.yaml shows each key with a right value.")


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise _wrong(key, value, "text")
    return value


def _name(value: Any, key: str) -> str:
    return _text(value, key).lower()


def _texts(value: Any, key: str) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise _wrong(key, value, "a list")
    return tuple(_text(item, key) for item in value)


def _switch(value: Any, key: str) -> bool:
    if str(value).lower() not in _TRUTH:
        raise _wrong(key, value, "true or false")
    return _TRUTH[value.lower()]


def _whole(least: int, most: int) -> Kind:
    def convert(value: Any, key: str) -> int:
        # 2.601e6 is a whole number. 010 is eight to some readers of YAML, and ten to others.
        is_number = re.fullmatch(r"(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?", str(value))
        if not (is_number and float(value).is_integer() and least <= float(value) <= most):
            raise _wrong(key, value, f"a whole number from {least} to {most:,}")
        return int(float(value))

    return convert


def _one_of(*names: str) -> Kind:
    def convert(value: Any, key: str) -> str:
        if str(value).lower() not in names:
            raise _wrong(key, value, f"{', '.join(names[:-1])} or {names[-1]}")
        return _name(value, key)

    return convert


def _memory(value: Any, key: str) -> str:
    size(text := _text(value, key), key)
    return text


def _stack(value: Any, key: str) -> str:
    try:
        Site(stack=(text := _text(value, key))).stack_bytes  # noqa: B018
    except ValueError as error:
        raise InvalidValue(str(error) if isinstance(error, InvalidValue) else f"{key}: {error}.") from None
    return text


def _options(value: Any, key: str) -> tuple[str, ...]:
    if problem := options_problem(entries := _texts(value, key)):
        raise InvalidValue(f"{key}: {problem}")
    return entries


def _directives(value: Any, key: str) -> tuple[str, ...]:
    for directive in (directives := _texts(value, key)):
        if not directive.startswith("-") or not directive.isprintable():
            raise InvalidValue(
                f"{key}: {directive!r} is not one line that starts with a dash. Leave out the scheduler's prefix, "
                "and inside [...] quote a directive that holds a comma."
            )
    return directives


def _entries(value: Any, key: str) -> dict[str, Any]:
    """Those that have a value."""
    if not isinstance(value, dict):
        raise _wrong(key, value, "indented 'name: value' lines")
    return {name: entry for name, entry in value.items() if entry is not None}


def _by_name(kind: Kind) -> Kind:
    return lambda value, key: {name: kind(entry, f"{key}.{name}") for name, entry in _entries(value, key).items()}


def _section(section: Any, kinds: Mapping[str, Kind]) -> Kind:
    def convert(value: Any, key: str) -> Any:
        entries = _entries(value, key)
        if missing := [name for name in section._fields if name not in {**section._field_defaults, **entries}]:
            raise InvalidValue(f"{key}: needs {' and '.join(missing)}. template.yaml shows how.")
        return section(**{name: kinds[name](entry, f"{key}.{name}".lstrip(".")) for name, entry in entries.items()})

    return convert


_COUNT = _whole(1, 1_000_000)
_NODE = {
    "cores": _COUNT,
    "numa_domains": _whole(1, 1024),
    "gpus": _whole(0, 1024),
    "memory": _memory,
    "directives": _directives,
    "card_needs": _directives,
}
_LAUNCHER = {"path": _text, "add": _options, "add_with_gpus": _options, "remove": _options}
_SITE = {
    **_NODE,
    "version": _COUNT,
    "extends": _text,
    "recognise": _section(Recognise, {"variables": _by_name(_text), "hosts": _texts, "paths": _texts}),
    "scheduler": _name,
    "launcher": _name,
    "hyperthreads": _COUNT,
    "count_hyperthreads": _switch,
    "spare_hyperthreads": _switch,
    "gpu_nodes": _section(GpuNodes, _NODE),
    "gpu_variable": _text,
    "gpu_tiles": _COUNT,
    "launches_per_node": _COUNT,
    "binding": _one_of("depth", "core", "none"),
    "launchers": _by_name(_section(LauncherSettings, _LAUNCHER)),
    "env": _by_name(_text),
    "stack": _stack,
    "batch_node": _switch,
    "sync": _switch,
    "turbo_khz": _whole(100_000, 10**12),
    "serial_runner": _one_of("farm", "cfp", "mpiserial"),
}


def site_from(values: dict[str, Any], path: str) -> Site:
    """``values`` are what ``parse.read`` gave for the file ``path``, or several such merged."""
    try:
        site: Site = _section(Site, _SITE)(values, "")
    except InvalidValue as error:
        raise SiteError(f"{path}: {error}") from None
    return site
