"""Runs a watch's callable probe in a process of its own."""

import pickle
import sys


def main() -> None:
    sys.path[:], probe = pickle.loads(bytes.fromhex(sys.argv[1]))
    sys.exit(0 if pickle.loads(probe)() else 1)
