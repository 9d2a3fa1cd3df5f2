"""Puts Python's profiler in front of each rank. The words of a container go in the same way."""

import sys
from pathlib import Path

from mpirun_kit import checkrun, mpi
from mpirun_kit.plugin import hookimpl, register


class Profile:
    @hookimpl
    def mpirun_kit_rank_prefix(self, group, site):
        # The shell's own process number gives each rank a file to itself.
        return ["sh", "-c", 'exec "$0" -m cProfile -o "rank.$$.prof" "$@"', sys.executable]


register(Profile())
checkrun(mpi(Path(__file__).resolve().with_name("model.py"))["atm"] * 2, timeout="2m")
print(len(list(Path().glob("rank.*.prof"))), "profiles")
