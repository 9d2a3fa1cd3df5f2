"""Wrote the state folder beside it. Its tasks have keys or are built in, so any Python can reuse their results."""

from mpirun_kit.farm import Farm, current


def parent():
    return current().add_follow_on(abs, current().add_child(int, "-3"))


with Farm(state="state", slots=1) as farm:
    small, large = farm.add(abs, -3, key="small"), farm.add(bytes, 2000, key="large")
    farm.add(abs, farm.add(int, "x")).exception()
    items, tree = list(farm.map(abs, [-1, -2, -3])), farm.add(parent, key="parent")
    print(small.result(), len(large.result()), items, tree.result())
