"""programs.py farm|processes COUNT: runs seeded random programs on that executor, and prints a line for each."""

import collections
import dataclasses
import enum
import fractions
import functools
import multiprocessing
import random
import sys
from concurrent import futures

Pair = collections.namedtuple("Pair", "first second")


class Phase(enum.Enum):
    COLD = 1
    WARM = 2


@dataclasses.dataclass
class Model:
    steps: int = 0

    def run(self, value):
        self.steps += 1
        return self.steps, value

    __call__ = run


class Diverged(Exception):
    pass


def keeps(seen, value):
    seen.append(value)
    return seen


def changes(value):
    if isinstance(value, list):
        value.append("changed")
    return value


def raises(value):
    raise (Diverged if isinstance(value, str) else KeyError)(value)


def order(*args, **keywords):
    return args, list(keywords)


def value_from(chance, depth=0):
    atoms = [
        None,
        True,
        -0.0,
        1j,
        10**30,
        "",
        "\udcff\u00fc",
        b"\0",
        chance.random(),
        "x" * chance.choice([300, 70_000]),
    ]
    atoms += [Phase.WARM, fractions.Fraction(1, 3), bytearray(chance.choice([3, 70_000])), range(3), Model(5)]
    if depth > 2 or chance.random() < 0.5:
        return chance.choice(atoms)
    parts = [value_from(chance, depth + 1) for _ in range(2)]
    keys = chance.sample("abc", 2)
    return chance.choice([parts, tuple(parts), Pair(*parts), dict(zip(keys, parts, strict=True)), [parts, parts]])


def outcome(get):
    try:
        value = get()
    except Exception as error:
        return "raised", isinstance(error, Diverged), type(error).__name__, error.args
    return type(value) in (Pair, Model, Phase), value


def program(pool, chance):
    functions = [Model().run, Model(), functools.partial(keeps, []), changes, raises, order, repr, len, Model]
    for _ in range(chance.randint(2, 6)):
        function, values = chance.choice(functions), [value_from(chance) for _ in range(chance.randint(0, 8))]
        style = chance.choice(["submit", "map", "lazy map", "keywords", "wait"])
        if style == "keywords":
            yield outcome(pool.submit(order, *values, **dict.fromkeys(chance.sample(["key", "cpus", "a"], 3))).result)
        elif "map" in style:
            yield outcome(functools.partial(list, pool.map(function, iter(values) if "lazy" in style else values)))
        else:
            started = [pool.submit(function, value) for value in values]
            if style == "wait":
                yield len(futures.wait(started, 100).done), len(list(futures.as_completed(started, 100)))
            yield [outcome(future.result) for future in started]


def main(kind, count):
    if kind == "farm":
        from mpirun_kit.farm import Farm

        pool = Farm(slots=2, state="state")
    else:
        pool = futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork"))
    for seed in range(int(count)):
        print(seed, ascii(list(program(pool, random.Random(seed)))))
    pool.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
