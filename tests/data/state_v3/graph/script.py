"""Each task that runs adds its name to the file ran. Those that are late fail until there is a file open."""

import os
import sys
from pathlib import Path

import params

from mpirun_kit import Watch, exe, mpi
from mpirun_kit.farm import Actor, Farm, current

sys.path.append("site-packages")
params.DT = 60
NAMES = {"a": 1}.keys()  # which can be sent to a worker, but has no digest


class Total(Actor):
    total = 0

    def handle(self, message):
        self.total += message
        return self.total


def mark(name, value=None):
    with open("ran", "a") as file:
        print(name, file=file)
    return value


def model():
    import grib

    current().log("stepping")
    print("printed")
    return mark("model", (params.step(), grib.EDITION, os.environ["PDY"], current().shared, current().local))


def item(number):
    if number == 3:
        mark("late_item")
        os.stat("open")
    return mark(f"item{number}", bytes(number * 600))


def parent():
    halves = [current().add_child(mark, "child", 1), current().add_child(mark, "child", 2)]
    command = current().add_child(exe("sh")["-c", "echo child_command >> ran"] > "child.txt")
    return mark("parent", current().add_follow_on(sum, halves, after=[command]))


def sender():
    current().send("total", mark("sender", 5))


def asker():
    return mark("asker", current().ask("total", 0).result() >= 0)


def analyse():
    os.makedirs("products", exist_ok=True)
    Path("products/sum").write_text(str(sum(int(path.read_text()) for path in Path("obs").iterdir())))
    mark("analyse")


def advance():
    Path("restart").write_text(str(int(Path("restart").read_text()) + 1))
    mark("advance")


def second_try():
    is_first = not os.path.exists("half.txt") and not os.path.exists(".half.txt.unfinished")
    Path("half.txt").write_text("half" if is_first else "whole")
    mark("second_try")
    if is_first:
        raise ValueError("the first try")


def incomparable(names):
    mark("incomparable", NAMES)


def late():
    mark("late")
    os.stat("open")


KEEP = "--keep-done" in sys.argv
with Farm(state="state", slots=2, site="site.yaml", shared=7, setup=abs, keep_done=KEEP) as farm:
    total = farm.spawn(Total, name="total")
    values = [farm.add(model), farm.add(parent), farm.add(mark, "vouched", 4, key="vouched")]
    values.append(farm.options(cpus=2, memory="10M").add(mark, "wide", values[1]))
    for number in range(2):
        farm.options(memory="600M").add(exe("sh")["-c", f"echo turn{number} >> ran; sleep 0.3"])
    sent = farm.add(sender)
    values.append(farm.add(asker, after=[sent]))
    farm.options(inputs=["obs", "large.bin", os.devnull], outputs=["products"]).add(analyse)
    farm.options(inputs=["restart"], outputs=["restart"]).add(advance)
    farm.options(outputs=["half.txt"]).add(second_try, retries=1)
    forecast = farm.add(exe("sh")["-c", "echo forecast >> ran; echo 6 > f006"] > "forecast.txt")
    values.append(farm.add(mark, "post", farm.wait_for("f006", until=forecast)))
    farm.add(mpi("./model.sh")["mpi"] * 2)
    farm.add(mpi("./model.sh")["late_mpi"] * 2)
    farm.add(exe("python3")["tool.py", "script"].env(PATH="/usr/bin:/bin"))
    farm.add(exe("python3")["-m", "tool", "module"].env(PATH="/usr/bin:/bin"))
    farm.add(exe("sh")["-c", "echo quiet >> ran; sleep 4"], watch=Watch(1))
    farm.add(mark, "skipped", after=[farm.add(late)])
    farm.add(incomparable, NAMES)
    farm.map(item, [1, 2, 3])
    values.append(sum(farm.map(abs, range(-70, 0))))
    print([each if isinstance(each, int) else each.result() for each in values], total.ask(0).result())
