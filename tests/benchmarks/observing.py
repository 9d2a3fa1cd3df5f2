"""What observing costs, and what a resume costs beside the run."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from commands import PLAIN, SHELL, farm, lines
from measure import TIMEOUT, Row, python, race

ROUNDS, COUNT = 5, 4_000
MANY = int(os.environ.get("MPIRUN_KIT_BENCHMARK_LINES", 100_000))
CALLS = """
    import sys
    from mpirun_kit.farm import Farm
    with Farm(slots=2) as farm:
        view = farm.options(retries=int(sys.argv[1]))
        for future in [view.submit(abs, number) for number in range(20_000)]:
            future.result()
"""


def _with_and_without(path):
    return [[*farm(path)[:-2], "--retries", retries] for retries in "10"]


def overhead():
    """A retry switches the observer on, and changes nothing else."""
    for what, pattern, count, most in (
        ("the shortest line", PLAIN, COUNT, 1.1),
        ("a line with a redirect", SHELL, COUNT // 2, 1.1),
        ("a second of computing", "awk 'BEGIN {{ for (i = 0; i < 3e7; i++) sum += i }}' # {}", 4, 1.02),
    ):
        with lines(pattern, count) as path:
            observed, plain = race(*_with_and_without(path), rounds=ROUNDS)
        yield Row(f"Observing {what}", f"{observed:.2f} s", f"unobserved {plain:.2f} s", observed / plain, most=most)
    observed, plain = race(python(CALLS, 1), python(CALLS, 0), rounds=ROUNDS)
    yield Row("Observing a call", f"{observed:.2f} s", f"unobserved {plain:.2f} s", observed / plain, most=1.1)


def resuming():
    """Each line reads 28 files that all share and one of its own, and makes one."""
    with tempfile.TemporaryDirectory() as folder:
        shared = " ".join(f"fix{number}" for number in range(28))
        for name in (*shared.split(), *(f"in{number}" for number in range(MANY))):
            Path(folder, name).write_text(name)
        Path(folder, "cmds").write_text("".join(f"sort {shared} in{n} -o out{n}\n" for n in range(MANY)))
        times = []
        for _ in range(2):
            began = time.perf_counter()
            subprocess.run(farm("cmds"), cwd=folder, check=True, capture_output=True, timeout=TIMEOUT)
            times.append(time.perf_counter() - began)
    what = f"Resume {MANY:,} lines of 30 files each"
    yield Row(what, f"{times[1]:.1f} s", f"their run {times[0]:.1f} s", times[1] / times[0], most=0.2)


BENCHMARKS = overhead, resuming
