"""Wrote the state folder beside it, under Python 3.11, with all that a stored task can name.

Each task that really runs leaves its name in $CASE/ran. Those that need the file $CASE/open failed in that run.
"""

import functools
import os
from dataclasses import dataclass

from mpirun_kit import Watch, checkrun, exe, mpi, mpirun, openmp
from mpirun_kit.farm import Actor, Farm, current

JOB = openmp(mpi("true"), 1).rpn(1) * 1


@dataclass
class Point:
    x: int
    y: int


class Echo(Actor):
    def handle(self, message):
        return message


def mark(name):
    with open(os.environ["CASE"] + "/ran", "a") as file:
        print(name, file=file)


@functools.cache
def double(number):
    return 2 * number


def point(settings):
    mark("point")
    return Point(settings["x"], double(settings["y"]))


def shell():
    mark("shell")
    checkrun(exe("true"))
    return current().name, JOB.nranks()


def square(number):
    mark(f"square {number}")
    return number * number


def child(where, echo):
    mark("child")
    return echo.ask(where.x).result() + double(where.y)


def late(number):
    mark("late")
    os.stat(os.environ["CASE"] + "/open")
    return double(number)


def note(name, test="true"):
    return ["sh", "-c", f"echo {name} >> $CASE/ran; {test}"]


def parent(echo):
    mark("parent")
    os.chdir("/")  # children are stored with their directory, and every machine has this one
    me, watch = current(), Watch("1h", probe=lambda: True)
    first = me.add_child(child, Point(1, 2), echo)
    me.add_child(mpirun(mpi(note("mpi")) * 1) > "/dev/null", watch=watch)
    me.add_child(mpi(note("late mpi", "test -e $CASE/open")) * 1, watch=watch)
    me.add_child(exe("sh")[note("command")[1:]], key="command")
    return me.add_follow_on(abs, me.add_child(late, first))


with Farm(state="state", slots=1, shared={"b": 1, "a": 2}) as farm:
    tasks = [farm.add(point, {"y": 2, "x": 1}), farm.submit(shell), farm.add(JOB)]
    tasks.append(farm.add(parent, farm.spawn(Echo, name="echo")))
    squares = list(farm.map(square, range(3)))
    print(squares, [type(task.exception()).__name__ if task.exception() else task.result() for task in tasks])
