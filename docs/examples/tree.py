"""A recursive tree: a task splits its range until it is small, and a follow-on joins the halves."""

import operator

from mpirun_kit.farm import Farm, current


def primes(low, high):
    if high - low <= 1000:
        return sum(n > 1 and all(n % d for d in range(2, int(n**0.5) + 1)) for n in range(low, high))
    me, middle = current(), (low + high) // 2
    left, right = me.add_child(primes, low, middle), me.add_child(primes, middle, high)
    return me.add_follow_on(operator.add, left, right)


with Farm(state="tree.state") as farm:
    print("primes below 100,000:", farm.add(primes, 0, 100_000).result())
