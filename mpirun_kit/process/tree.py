"""Finds and stops everything that a command started, even if its owner dies without the chance to, as under SIGKILL.

Children stay in the caller's process group and session, where the terminal and the scheduler expect them. They are
found again by descent and, once orphaned, by a token in their environment.
"""

import contextlib
import math
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from threading import Event
from typing import Any, cast

from mpirun_kit.process import descriptors, proc_table
from mpirun_kit.process.proc_table import Process

MARK = "MPIRUN_KIT_RUN"
GRACE = 5.0  # seconds between SIGTERM and SIGKILL

# A shell costs a millisecond and little memory. Python starts only if the pipe closes without a line.
_SCRIPT = "trap '' HUP INT QUIT TERM USR1 USR2 ALRM XCPU; read -r _ || exec \"$@\""


def new_token() -> str:
    return os.urandom(8).hex()


def raw_environ() -> dict[bytes, bytes]:
    """The live dict behind ``os.environ``, which is a hundred times quicker to copy or compare. Do not change it."""
    return cast("dict[bytes, bytes]", vars(os.environb)["_data"])


def marked(environ: Mapping[str, str], token: str) -> str:
    """The value of the mark variable for a child. Outer runs keep their claim on it."""
    return f"{environ.get(MARK, '')} {token}".lstrip()


def members(token: str, roots: Iterable[int] = ()) -> list[Process]:
    """The living processes that carry ``token``, are in ``roots``, or descend from one that is."""
    living = proc_table.living()
    living.pop(os.getpid(), None)
    wanted = set(roots)
    found = [pid for pid in living if pid in wanted or token in proc_table.variable(pid, MARK)]
    return [living[pid] for pid in proc_table.Ancestry(living.values()).family(found)]


def pipe_name(descriptor: int) -> str:
    return f"pipe:[{os.fstat(descriptor).st_ino}]"


def holders(pipes: Mapping[int, str]) -> list[int]:
    """The other processes that have one of these pipes as the descriptor of that number."""
    others = [pid for pid in proc_table.pids() if pid != os.getpid()] if pipes else []
    return [pid for pid in others for number, name in pipes.items() if proc_table.descriptor(pid, number) == name]


def stop(
    token: str, roots: Iterable[int] = (), grace: float = GRACE, hurry: Event | None = None, is_patient: bool = False
) -> None:
    """Send SIGTERM to a tree, and SIGKILL to what is left of it after ``grace`` seconds, or once ``hurry`` is set.

    If ``is_patient``, processes that handle the signal take as long as they need first.
    """
    tree = members(token, roots)
    saving = [process for process in tree if is_patient and process.handles(signal.SIGTERM)]
    try:
        for process in tree:
            process.send(signal.SIGTERM)
            process.send(signal.SIGCONT)
        wait(saving, math.inf, hurry)
        wait(tree, grace, hurry)
    finally:  # a second Ctrl-C cuts the grace short
        kill(token, wait(tree, 0))


def kill(token: str, roots: Iterable[int] = (), is_ours: Callable[[int], bool] = bool) -> int:
    """Send SIGKILL to a tree and nothing else, so that a stopped process never runs again. Return how many are left."""
    for _ in range(10):  # the tree may fork while it is killed
        if not (tree := [process for process in members(token, roots) if is_ours(process.pid)]):
            break
        for process in tree:
            process.send(signal.SIGKILL)
        roots = wait(tree, 0.5)
    return len(tree)


def run_within(text: str, timeout: float, environ: Mapping[str, str], **options: Any) -> int | None:
    """Run shell text and return its status, or else kill its tree and return None. ``options`` are for ``Popen``."""
    token = new_token()
    env = {**environ, MARK: marked(environ, token)}
    process = subprocess.Popen(["/bin/sh", "-c", text], stdin=subprocess.DEVNULL, env=env, **options)
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        kill(token, [process.pid])
        process.poll()
        return None


def wait(processes: list[Process], timeout: float, hurry: Event | None = None) -> list[int]:
    """Wait so long for processes to end, and return the ids of those that are left."""
    began = time.monotonic()
    while left := [process.pid for process in processes if process.is_alive]:
        if (waited := time.monotonic() - began) >= timeout or (hurry is not None and hurry.is_set()):
            break
        time.sleep(0.005 if waited < 1 else 0.05)
    return left


def describe(processes: Iterable[Process]) -> str:
    """What each process is doing: its state, the kernel function it waits in, its CPU time and its command."""
    lines = []
    for process in processes:
        where = proc_table.read(process.pid, "wchan").decode()
        waits = "" if where in ("", "0") else f" in {where}"
        command = " ".join(proc_table.words(process.pid))[:200]
        used = process.own_ticks / proc_table.TICKS_A_SECOND
        lines.append(f"pid {process.pid}: {process.state}{waits}, {used:.1f} s of CPU: {command}")
    return "\n".join(lines)


def python_call(module: str, *args: str) -> list[str]:
    """Words that run ``main()`` of one of the kit's modules, whatever files lie in the working directory."""
    root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    # Python puts "" first, for the working directory, unless PYTHONSAFEPATH is set.
    first = [] if os.path.basename(root).endswith("-packages") else [root]
    path = f"sys.path[:not sys.path[0]] = {first!r}"
    return [sys.executable, "-c", f"import sys; {path}; from mpirun_kit.{module} import main; main()", *args]


class Guardian:
    """A small process that waits for its owner's pipe to close. ``commands`` are run once it has stopped the tree."""

    def __init__(self, token: str, commands: Sequence[Sequence[str]] = ()) -> None:
        self._roots = open(descriptors.memory_file(), "wb")
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "guardian", *python_call("process.tree", token, *map(shlex.join, commands))],
            stdin=subprocess.PIPE,
            stdout=self._roots,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            env={key: value for key, value in os.environ.items() if key != MARK},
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
    stop(sys.argv[1], map(int, roots.split()), grace=1.0)
    for command in sys.argv[2:]:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(shlex.split(command), stdout=subprocess.DEVNULL, timeout=60, check=False)
