"""1,000 simulated nodes of 128 cores, and 100 real agents."""

import functools
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from measure import KIT, Missing, Row, program, timed

HERE, MILLION, SLOTS = Path(__file__).parent, 1_000_000, 128_000
MEAN_SECONDS, DEATHS = 10, 10
_folders = tempfile.TemporaryDirectory()


def simulate(name, shape, count, deaths, nodes=1000):
    """A second simulation of one name resumes the first."""
    (folder := Path(_folders.name, name)).mkdir(exist_ok=True)
    words = sys.executable, HERE / "simulation.py", shape, count, MEAN_SECONDS, deaths, nodes
    return json.loads(timed(["sh", "-c", 'cd "$0" && exec "$@"', folder, *words]).output)


@functools.cache
def million_lines():
    """The run that the other rows stand beside."""
    return simulate("lines", "lines", MILLION, DEATHS)


def _beside_the_run(what, seconds, most):
    run = million_lines()["seconds"]
    return Row(what, f"{seconds:.1f} s", f"the coordinator's {run:.1f} s for the run", seconds / run, most=most)


def coordinator():
    large, small = million_lines(), simulate("few", "lines", MILLION // 10, 1, nodes=100)
    what, rate = "Simulated: a million lines, 10 nodes dying", MILLION / large["seconds"]
    yield Row(what, f"a second of the coordinator's CPU; slots {large['busy']:.1%} busy", "", rate, " tasks")
    yield Row(what, "memory a task, the simulator's included", figure=large["bytes"], unit=" B", most=1000)
    cost, beside = large["seconds"], 10 * small["seconds"]
    peer = f"{beside:.0f} us among 100,000 on 100 nodes"
    yield Row("Simulated: cost of a task among a million", f"{cost:.0f} us", peer, cost / beside, most=1.2)
    yield Row("Shortest mean task for 1,000 nodes", "128,000 slots over that rate", "", SLOTS / rate, " s")


def report():
    million_lines()
    made = timed([KIT, "report", f"{_folders.name}/lines/state", "-o", "report.html"])
    yield _beside_the_run("Simulated: the report of a million lines", made.cpu_seconds, 0.2)


def resume():
    million_lines()
    shutil.copytree(f"{_folders.name}/lines", f"{_folders.name}/resumed")
    yield _beside_the_run("Simulated: resume a million lines", simulate("resumed", "lines", MILLION, 0)["seconds"], 0.1)


def resume_a_map():
    run, again = (simulate("map", "map", MILLION, 0)["seconds"] for _ in range(2))
    yield Row("Simulated: resume a million items", f"{again:.1f} s", f"{run:.1f} s for the run", again / run, most=0.15)


def large_tree():
    tree = simulate("tree", "tree", MILLION, DEATHS)["seconds"]
    lines = million_lines()["seconds"]  # second, since the other core may be working it out
    rates = f"{MILLION / tree:,.0f}/s", f"lines {MILLION / lines:,.0f}/s"
    yield Row("Simulated: a tree of a million tasks", *rates, lines / tree, least=0.8)


def real_agents():
    if os.geteuid():
        raise Missing("it needs root, to make namespaces")
    program("ip", "apt install iproute2")
    run = json.loads(timed(["unshare", "--net", "--uts", "--mount", sys.executable, HERE / "many_agents.py"]).output)
    how = f"slots busy, after a start of {run['start']:.0f} s"
    yield Row("100 real agents of 16 slots, ten of them killed", how, figure=100 * run["busy"], unit="%", least=95)


def stacks():
    made = timed([sys.executable, HERE / "many_stacks.py"])
    seconds, lines = json.loads(made.output)
    what = "Merge the stacks of 100,000 simulated ranks"
    yield Row(what, f"time, for a message of {lines} lines", figure=seconds, unit=" s", most=10)
    yield Row(what, "memory", figure=made.megabytes, unit=" MB", most=500)


BENCHMARKS = coordinator, report, resume, resume_a_map, large_tree, real_agents, stacks
