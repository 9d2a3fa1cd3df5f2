"""Runs a watch's callable probe in a process of its own."""

import sys

from mpirun_kit.farm.wire.blobs import loads


def main() -> None:
    sys.path[:], probe = loads(bytes.fromhex(sys.argv[1]))
    sys.exit(0 if loads(probe)() else 1)
