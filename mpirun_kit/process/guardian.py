"""Stops a tree of processes when its owner dies without the chance to, as under SIGKILL."""

import contextlib
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence

from mpirun_kit.process import descriptors, tree

# A shell costs a millisecond and little memory. Python starts only if the pipe closes without a line.
_SCRIPT = "trap '' HUP INT QUIT TERM USR1 USR2 ALRM XCPU; read -r _ || exec \"$@\""


class Guardian:
    """A small process that waits for its owner's pipe to close. ``commands`` are run once it has stopped the tree."""

    def __init__(self, token: str, commands: Sequence[Sequence[str]] = ()) -> None:
        self._roots = open(descriptors.memory_file(), "wb")
        self._process = subprocess.Popen(
            [
                "/bin/sh",
                "-c",
                _SCRIPT,
                "guardian",
                *tree.python_call("process.guardian", token, *map(shlex.join, commands)),
            ],
            stdin=subprocess.PIPE,
            stdout=self._roots,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            env={key: value for key, value in os.environ.items() if key != tree.MARK},
        )
        assert self._process.stdin is not None
        self._pipe = descriptors.private(self._process.stdin.fileno())

    def track(self, pids: Iterable[int]) -> None:
        """Name the living children, which may have cleared the token from their environment."""
        os.pwrite(self._roots.fileno(), " ".join(map(str, pids)).encode() + b"\n", 0)

    def dismiss(self) -> None:
        descriptors.release(self._pipe)
        self._process.communicate(b"\n")
        self._roots.close()


def main() -> None:
    roots = os.pread(1, 1 << 20, 0).partition(b"\n")[0]
    tree.stop(sys.argv[1], map(int, roots.split()), grace=1.0)
    for command in sys.argv[2:]:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(shlex.split(command), stdout=subprocess.DEVNULL, timeout=60, check=False)
