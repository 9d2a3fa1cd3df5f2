"""The values that the coordinator and the agents exchange."""

from __future__ import annotations

from typing import Any, NamedTuple

SHELL, CALL, CHUNK, LAUNCH, HOLD, ACTOR = "shell", "call", "chunk", "launch", "hold", "actor"


class Options(NamedTuple):
    """How a task is run. ``threads`` is its OMP_NUM_THREADS, or 0 to leave that alone."""

    cpus: int = 1
    gpus: int = 0
    threads: int = 1
    pin: bool = False
    timeout: float | None = None
    retries: int = 0
    always: bool = False
    watch: dict[str, Any] | None = None
    shell: str = "/bin/sh"
    cwd: str | None = None
    reports: tuple[str, list[str]] | None = None  # the folder and hosts of a watched launch's reporters


class Fault(NamedTuple):
    """Why an attempt did not succeed.

    ``kind`` is exit, error, crash, timeout, hung, killed, refused or skipped. For an error, ``exception`` is its
    pickle and ``detail`` its traceback; for hung, ``detail`` is what the processes were doing.
    """

    kind: str
    message: str
    status: int | None = None
    tail: str = ""
    exception: bytes = b""
    detail: str = ""


class Settings(NamedTuple):
    """What an agent needs before its first task. ``capacity`` is the node's CPUs, ``slots`` the farm's share."""

    slots: int = 1
    capacity: int = 1
    gpus: int = 0
    gpu_variable: str = "CUDA_VISIBLE_DEVICES"
    env: tuple[tuple[str, str], ...] = ()
    stack: int | None = None
    inherit_streams: bool = False
    samplers: bytes = b""
    pinned_env: tuple[tuple[str, str], ...] = ()  # more variables, for tasks that have CPUs of their own
    hidden_variables: tuple[str, ...] = ()  # prefixes of those that tasks do not inherit
    kept_variables: tuple[str, ...] = ()  # prefixes of those among them that they do
    in_job: bool = False
