"""Times whole processes, and holds the rows of the table."""

import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from dataclasses import dataclass
from pathlib import Path

ROUNDS = 3
TIMEOUT = 900
BIN = Path(sys.executable).parent
KIT = str(BIN / "mpirun-kit")


class Missing(Exception):
    """A peer is not installed. The message says how to get it."""


@dataclass
class Row:
    """``figure`` must be at least ``least`` and at most ``most``, where they are given."""

    what: str
    ours: str
    peer: str = ""
    figure: float | None = None
    unit: str = "x"
    least: float | None = None
    most: float | None = None

    def __str__(self):
        target = ""
        if (bound := self.least or self.most) is not None:
            met = self.figure >= bound if self.least else self.figure <= bound
            target = (
                f"{'at least' if self.least else 'at most'} {bound:,g}{self.unit}: {'met' if met else '**missed**'}"
            )
        digits = 0 if (self.figure or 0) >= 100 else 1 if (self.figure or 0) >= 10 else 2
        figure = "" if self.figure is None else f"{self.figure:,.{digits}f}{self.unit}"
        return f"| {self.what} | {self.ours} | {self.peer} | {figure} | {target} |"


def rates(what, count, ours, peer_name, peer, least=None):
    """A row for two times that the same ``count`` of things took."""
    return Row(what, f"{count / ours:,.0f}/s", f"{peer_name} {count / peer:,.0f}/s", peer / ours, least=least)


def program(name, how):
    if not (path := shutil.which(name, path=f"{BIN}{os.pathsep}{os.environ['PATH']}")):
        raise Missing(f"{name} is not installed: {how}")
    return path


def module(name):
    if not importlib.util.find_spec(name):
        raise Missing(f"{name} is not installed: pip install {name}")


def mpiexec():
    return program("mpiexec", "pip install mpich")


def launcher():
    from mpirun_kit import mpi, plan

    mpiexec()
    return plan(mpi("true")).launcher


def python(code, *args):
    return [sys.executable, "-c", textwrap.dedent(code), *args]


@dataclass
class Timing:
    seconds: float
    megabytes: float  # the peak of its largest process
    output: str
    cpu_seconds: float


def timed(argv):
    """Run a command in a new folder."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as out:
        with open(errors := Path(folder, "errors"), "w") as err:
            began = time.perf_counter()
            process = subprocess.Popen(
                list(map(str, argv)), cwd=folder, stdin=subprocess.DEVNULL, stdout=out, stderr=err
            )
            (limit := threading.Timer(TIMEOUT, process.kill)).start()
            _, process.returncode, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - began
            limit.cancel()
        if process.returncode:
            raise RuntimeError(f"{argv} failed:\n{errors.read_text()[-3000:]}")
        out.seek(0)
        return Timing(seconds, usage.ru_maxrss / 1024, out.read(), usage.ru_utime + usage.ru_stime)


def race(*commands, rounds=ROUNDS, printed=False):
    """The median time of each command, taking them in turn. With ``printed``, each prints its own time last."""
    runs = [[timed(argv) for argv in commands] for _ in range(rounds)]
    return [
        statistics.median(float(run.output.split()[-1]) if printed else run.seconds for run in own)
        for own in zip(*runs, strict=True)
    ]
