"""A parameter sweep. Run it twice: the second run takes every result from the folder sweep.state."""

import math

from mpirun_kit.farm import Farm, current


def load(shared):
    """Runs once in each worker process."""
    return [math.sin(step / 10) for step in range(shared["steps"])]


def error(gain):
    return sum((gain * value - 0.7 * value) ** 2 for value in current().local)


gains = [step / 100 for step in range(200)]
with Farm(state="sweep.state", shared={"steps": 1000}, setup=load) as farm:
    errors = list(farm.map(error, gains))
print("best gain:", min(zip(errors, gains, strict=True))[1])
