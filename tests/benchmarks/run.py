"""Runs the benchmarks and prints the table of docs/performance.md. It installs nothing.

Usage: python tests/benchmarks/run.py [GROUP|BENCHMARK]...
"""

import importlib
import os
import sys

from measure import Missing

GROUPS = ("launching", "commands", "functions", "large_values", "helpers", "scale")


def main(wanted):
    known = [(group, each) for group in GROUPS for each in importlib.import_module(group).BENCHMARKS]
    names = [*GROUPS, *(each.__name__ for _, each in known)]
    if unknown := set(wanted) - set(names):
        sys.exit(f"There is no benchmark {min(unknown)}. Choose from: {', '.join(names)}")
    os.environ["MPIRUN_KIT_SITE"] = "none"
    print("| What | mpirun_kit | Beside | Result | Target |\n|---|---|---|--:|---|", flush=True)
    for group, benchmark in known:
        try:
            for row in benchmark() if not wanted or {group, benchmark.__name__} & set(wanted) else ():
                print(row, flush=True)
        except Missing as reason:
            print(f"| {benchmark.__name__} | not run | {reason} | | |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
