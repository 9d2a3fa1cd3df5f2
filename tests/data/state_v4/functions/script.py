import os
from pathlib import Path

from mpirun_kit.farm import Farm, current


def work(name):
    with open("ran", "a") as file:
        print(name, file=file)
    assert name != "c" or os.path.exists("open")
    return (Path(f"{name}.txt").read_text() + current().local).split()


with Farm(state="state", slots=1, setup=lambda _: Path("table").read_text()) as farm:
    print(*farm.map(work, "ab"), farm.submit(work, "c").result())
