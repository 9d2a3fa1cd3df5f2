import os

from mpirun_kit.farm import Farm


def hour(number, kind):
    print(number, file=open(f"{kind}{number}", "a"), flush=True)
    assert number != 6 or os.path.exists("open")
    return 2 * number


with Farm("state", slots=1) as farm:
    farm.map(hour, [0, 6, 12], "fff")
