"""soak.py SECONDS: one farm that runs rounds of mixed work until then, and prints what it holds after each round."""

import gc
import json
import os
import sys
import time

import psutil

from mpirun_kit import exe, mpi
from mpirun_kit.farm import Farm, current


def square(number):
    time.sleep(0.01 * (number % 4))
    return number * number


def count(depth):
    if not depth:
        return 1
    me = current()
    return me.add_follow_on(sum, [me.add_child(count, depth - 1) for _ in range(3)])


def one_round(farm, number):
    note = 'sleep 0.2; echo "$0" >> ran'
    make = f"echo begun > products/$0; {note}; echo ended >> products/$0"
    commands = [farm.add(exe("sh")["-c", make, f"command-{number}-{n}"], retries=5) for n in range(20)]
    jobs = [farm.add(mpi("sh")["-c", note, f"job-{number}-{ranks}"] * ranks, retries=5) for ranks in (2, 4)]
    calls = [farm.add(square, n, retries=5, after=[commands[n]]) for n in range(20)]
    tree = farm.add(count, 3, retries=5)
    assert list(farm.map(abs, range(-200, 0))) == list(range(200, 0, -1))
    assert [call.result() for call in calls] == [n * n for n in range(20)]
    assert [job.result() for job in jobs] == [0, 0]
    assert tree.result() == 27


def main(seconds):
    me, end, number = psutil.Process(), time.monotonic() + float(seconds), 0
    os.mkdir("products")
    with Farm("state", slots=6) as farm:
        while time.monotonic() < end:
            one_round(farm, number)
            gc.collect()
            held = {"descriptors": me.num_fds(), "threads": me.num_threads(), "bytes": me.memory_info().rss}
            print(json.dumps({**held, "children": len(me.children()), "files": len(os.listdir())}), flush=True)
            number += 1


if __name__ == "__main__":
    main(sys.argv[1])
