"""Run on a node whose agent is lost: kills what is left of its tasks."""

import sys

from mpirun_kit.process import tree


def main() -> None:
    tree.kill(sys.argv[1])
