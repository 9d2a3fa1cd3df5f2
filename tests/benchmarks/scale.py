"""1,000 simulated nodes of 128 cores, and the real relay."""

import bisect
import functools
import json
import sys
import tempfile
from pathlib import Path

from measure import KIT, Row, mpiexec, timed

HERE, MILLION, SLOTS = Path(__file__).parent, 1_000_000, 128_000


def simulate(folder, *words):
    command = ["sh", "-c", 'cd "$0" && exec "$@"', folder, sys.executable, HERE / "simulation.py", *words]
    return json.loads(timed(command).output)


def fresh(*words):
    with tempfile.TemporaryDirectory() as folder:
        return simulate(folder, *words)


def _coordinator(what, run):
    yield Row(what, "tasks a second of the coordinator's CPU", figure=run["rate"], unit="", least=20_000)
    yield Row(what, "memory a task, the simulator's included", figure=run["bytes"], unit=" B", most=1000)


def coordinator():
    with tempfile.TemporaryDirectory() as folder:
        large, small = simulate(folder, "lines", MILLION, 10, 10), fresh("lines", MILLION // 10, 10, 1, 100)
        yield from _coordinator("Simulated: a million lines, 10 nodes dying", large)
        costs = [f"{1e6 / run['rate']:.0f} us" for run in (large, small)]
        peer = f"{costs[1]} among 100,000 on 100 nodes"
        yield Row("Simulated: cost of a task among a million", costs[0], peer, small["rate"] / large["rate"], most=1.2)
        report = timed([KIT, "report", f"{folder}/state", "-o", f"{folder}/report.html"])
        size = Path(folder, "report.html").stat().st_size / 1e6
        yield Row("The report of that run", f"made in {report.seconds:.0f} s", "", size, " MB", most=5)
        resumed = simulate(folder, "lines", MILLION, 10, 0)["seconds"]
        yield Row("Resume that run's journal", "all of it reused", figure=resumed, unit=" s", most=10)
    yield from _coordinator("Simulated: a tree of a million, 10 nodes dying", fresh("tree", MILLION, 10, 10))


def shortest_task():
    relayed = float(timed([mpiexec(), "-n", 2, sys.executable, HERE / "relaying.py"]).output)
    means, simulated = (2, 3, 4, 5, 7, 10, 15, 30), functools.cache(lambda mean: fresh("lines", MILLION, mean, 0))

    def enough(mean):
        return simulated(mean)["busy"] >= 0.95 and SLOTS / mean * simulated(mean)["frames"] < relayed

    mean = means[bisect.bisect_left(means, True, hi=len(means) - 1, key=enough)]
    run = simulated(mean)
    carried = f"{relayed:,.0f} frames a second, at {run['frames']:.1f} a task"
    yield Row("The relay, over real MPI on one host", carried, figure=relayed / run["frames"], unit=" tasks/s")
    yield Row(
        "Simulated: shortest mean task that keeps 1,000 nodes 95% busy", f"{run['busy']:.1%} busy", "", mean, " s"
    )


BENCHMARKS = coordinator, shortest_task
