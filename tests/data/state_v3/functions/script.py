import os

import physics

from mpirun_kit import exe
from mpirun_kit.farm import Actor, Farm, current


class Total(Actor):
    total = 0

    def handle(self, message):
        self.total += message
        return self.total


def mark(name):
    with open("ran", "a") as file:
        print(name, file=file)


def member(kappa):
    mark("member")
    current().send("total", physics.flux(kappa))
    return physics.flux(kappa)


def late():
    mark("late")
    os.stat("open")


def parent():
    mark("parent")
    current().add_child(mark, "child")
    current().add_child(late)


with Farm(state="state") as farm:
    total = farm.spawn(Total, name="total")
    members = list(farm.map(member, [1, 2]))
    large = farm.submit(bytes, 70_000)
    hour = farm.wait_for("in.txt")
    farm.options(inputs="in.txt", outputs="out.txt").add(exe("sh")["-c", "echo copy >> ran; cp in.txt out.txt"])
    farm.add(parent)
    print(members, len(large.result()), hour.result(), total.ask(0).result())
