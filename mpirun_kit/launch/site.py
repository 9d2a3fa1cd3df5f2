"""What a site file may say. docs/sites.md describes each key."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping
from typing import Literal, NamedTuple

from mpirun_kit.process.cpus import OPENMP_BINDING
from mpirun_kit.units import size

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
