"""What a site file may say. docs/sites.md describes each key."""

from __future__ import annotations

import re
from collections.abc import Mapping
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

    def directives_for(self, scheduler: str, gpus: bool) -> tuple[str, ...]:
        """What a job card adds. No other scheduler than the site's own could read it."""
        if self.scheduler not in (None, scheduler):
            return ()
        if gpus and self.gpu_nodes and self.gpu_nodes.directives is not None:
            return self.gpu_nodes.directives
        return self.directives

    @property
    def memory_bytes(self) -> int | None:
        return _bytes(self.memory)

    @property
    def unpinned_env(self) -> dict[str, str]:
        """``env`` for a process that has no CPUs of its own."""
        return {name: value for name, value in self.env.items() if name not in OPENMP_BINDING}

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
