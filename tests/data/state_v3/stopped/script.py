"""Until there is a file open, it cancels some tasks and is stopped in the middle of another."""

import os
import signal
import time

from mpirun_kit.farm import Farm


def mark(name):
    with open("ran", "a") as file:
        print(name, file=file)


def slow():
    mark("slow")
    while not os.path.exists("open"):
        time.sleep(0.1)


with Farm(state="state", slots=1) as farm:
    farm.add(mark, "early").result()
    running = farm.add(slow)
    task, items = farm.add(mark, "task", after=[running]), farm.options(priority=-1).map(mark, ["item1", "item2"])
    if not os.path.exists("open"):
        time.sleep(2)
        task.cancel()
        items.cancel()
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGTERM)
