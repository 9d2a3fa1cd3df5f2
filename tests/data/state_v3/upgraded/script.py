"""Its state folder holds two runs and a forget. Each task that runs adds its name to the file ran."""

from pathlib import Path

from mpirun_kit import exe
from mpirun_kit.farm import Farm, current


def ran(name, value):
    with open("ran", "a") as file:
        print(name, file=file)
    return value


def parent(large):
    child = current().options(memory="10M", priority=1).add_child(ran, "child", large)
    return ran("parent", child)


def copy():
    Path("out.txt").write_text(ran("copy", Path("in.txt").read_text()))


large = bytes(70_000)
with Farm("state") as farm:
    values = [
        farm.add(parent, large),
        farm.add(ran, "large", large),
        farm.add(ran, "dict", {"b": 2, "a": 1}),
        farm.options(inputs=["in.txt"], outputs=["out.txt"]).add(copy),
        farm.add(ran, "waited", farm.wait_for("in.txt")),
        farm.add(ran, "forgotten", 1, key="forgotten"),
        farm.add(exe("sh")["-c", "echo $NAME >> ran"].env(NAME="command")),
    ]
    items = list(farm.map(ran, ["item"] * 2, [{"y": 1, "x": 2}, 3]))
print([len(each.result()) for each in values[:2]], [each.result() for each in values[2:]], items)
