"""Merges the answers of 1,000 nodes of 100 ranks, as a hung launch does. Prints the time and the message's lines."""

import json
import random
import time

from mpirun_kit.watch.stack_groups import StackReport

NODES, RANKS, PLACES, DEPTH = 1000, 100, 200, 20


def stack(place):
    return [
        ["MPI_Allreduce", ""],
        *([f"routine_{place}_{depth}", f"model.f90:{place + depth}"] for depth in range(DEPTH)),
    ]


def answer(chance, first):
    """Each rank is in a place of its own choosing, so a node merges few of them."""
    places = {}
    for rank in range(first, first + RANKS):
        places.setdefault(chance.randrange(PLACES), []).append(rank)
    groups = [(ranks, stack(place)) for place, ranks in places.items()]
    return json.dumps({"groups": groups, "states": [], "why": ""})


def main():
    chance = random.Random(1)
    answers = [answer(chance, node * RANKS) for node in range(NODES)]
    began = time.perf_counter()
    report = StackReport(
        [(f"n{node}", range(node * RANKS, (node + 1) * RANKS)) for node in range(NODES)], lambda _: "atm"
    )
    for node, text in enumerate(answers):
        report.add(node, json.loads(text))
    lines = report.summary()
    assert sum(len(group.ranks) for group in report.groups()) == NODES * RANKS
    assert len(list(report.whole())) > PLACES * DEPTH
    print(json.dumps([time.perf_counter() - began, len(lines)]))


if __name__ == "__main__":
    main()
