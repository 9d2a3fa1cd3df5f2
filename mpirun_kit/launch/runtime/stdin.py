"""Finds out what each stage of a command will have on its standard input."""

from __future__ import annotations

import contextlib
import os
import stat

from mpirun_kit.expr.runner import Runner
from mpirun_kit.launch.planning.options import Input


def input_of(runner: Runner, stage: int, cwd: str | None = None) -> Input:
    """``cwd`` is given for a farm's task, which runs there and inherits no input."""
    source = runner.stdin
    if stage:
        return Input(None, reopens=True)
    if isinstance(source, bytes):
        return Input(len(source), reopens=True)
    if source is None and cwd:
        return Input()
    with contextlib.suppress(OSError):
        if source is not None and isinstance(source.target, str):
            status = os.stat(os.path.join(cwd or "", source.target))
            return Input(status.st_size, reopens=True) if stat.S_ISREG(status.st_mode) else Input()
        descriptor = 0 if source is None else source.target.fileno()  # type: ignore[union-attr]
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            return Input(status.st_size, reopens=source is None and os.lseek(descriptor, 0, os.SEEK_CUR) == 0)
        if stat.S_ISFIFO(status.st_mode):
            # A named pipe whose writer has gone would never open again.
            return Input(None, os.readlink(f"/proc/self/fd/{descriptor}").startswith("pipe:"), finite=False)
    return Input()
