"""Runs the benchmarks and prints the table of docs/performance.md. It installs nothing.

Usage: python tests/benchmarks/run.py [GROUP|BENCHMARK]...
"""

import importlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import scale
from measure import Missing

GROUPS = (
    "launching",
    "commands",
    "functions",
    "observing",
    "large_values",
    "helpers",
    "night",
    "surviving",
    "disk_calls",
    "scale",
)


def rows_of(benchmark):
    rows = []
    try:
        rows.extend(benchmark())
    except Missing as reason:
        return [*rows, f"| {benchmark.__name__} | not run | {reason} | | |"]
    return rows


def run_group(benchmarks):
    """The tree takes as long as the other simulations together, so it has a core of its own beside them."""
    with ThreadPoolExecutor(1) as other_core:
        aside = {each: other_core.submit(rows_of, each) for each in benchmarks if each is scale.large_tree}
        for benchmark in benchmarks:
            print(*(aside[benchmark].result() if benchmark in aside else rows_of(benchmark)), sep="\n", flush=True)


def main(wanted):
    groups = {name: importlib.import_module(name).BENCHMARKS for name in GROUPS}
    names = [*groups, *(each.__name__ for benchmarks in groups.values() for each in benchmarks)]
    if unknown := set(wanted) - set(names):
        sys.exit(f"There is no benchmark {min(unknown)}. Choose from: {', '.join(names)}")
    os.environ["MPIRUN_KIT_SITE"] = "none"
    print("| What | mpirun_kit | Beside | Result | Target |\n|---|---|---|--:|---|", flush=True)
    for group, benchmarks in groups.items():
        run_group([each for each in benchmarks if not wanted or {group, each.__name__} & set(wanted)])


if __name__ == "__main__":
    main(sys.argv[1:])
