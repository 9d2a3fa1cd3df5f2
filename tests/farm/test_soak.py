"""On demand: MPIRUN_KIT_TEST_SOAK=360 pytest -s tests/farm/test_soak.py"""

import collections
import contextlib
import json
import os
import random
import signal
import statistics
import time
from pathlib import Path

import psutil
import pytest
from support.farms import agents, notes
from support.machines import SUPPORT, assert_nothing_left, execute, lab_on_disk, lines_of, processes_here, until

from mpirun_kit.farm import status

SECONDS = float(os.environ.get("MPIRUN_KIT_TEST_SOAK", 0))


SILENCE = 6


@pytest.fixture
def lab():
    with lab_on_disk("lustre") as lab:
        yield lab


def harm_one(chance, lab):
    """Kill an agent, or a command or rank. Or stall the disk, or a node's processes. Return which it was."""
    kind = chance.choice(["agent", "task", "task", "stall", "disk"])
    tasks = [p for p in processes_here() if p.words[1:2] == ["-c"] and p.words[2].count(">> ran") == 1]
    with contextlib.suppress(psutil.Error, IndexError):
        victim = chance.choice(tasks if kind == "task" else agents())
        if kind == "disk":
            seconds = chance.choice([1, 1, 3 * SILENCE])
            execute([SUPPORT / "disk-lab", "stall", lab.folder, seconds])
            time.sleep(seconds)
        elif kind == "stall":
            stall([victim, *victim.children(recursive=True)], chance.choice([1, 1, 1, SILENCE / 2]))
        else:
            victim.kill()
        return kind
    return "nothing"


def stall(processes, seconds):
    for number, pause in ((signal.SIGSTOP, seconds), (signal.SIGCONT, 0)):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        time.sleep(pause)


def stall_the_last_node():
    """It is dropped, unless its agent was about to be replaced or had yet to report."""
    [agent, *_] = until(lambda: agents("n3"))
    with contextlib.suppress(psutil.NoSuchProcess):
        stall([agent.parent(), agent, *agent.children(recursive=True)], 2 * SILENCE)


@pytest.mark.skipif(not SECONDS, reason="it runs on demand, with MPIRUN_KIT_TEST_SOAK=360")
@pytest.mark.timeout(SECONDS + 300)
def test_mixed_work_with_random_kills(any_mpi, lab):
    chance, kills, end = random.Random(1), collections.Counter(), time.monotonic() + SECONDS
    env, dropped = {"MPIRUN_KIT_SILENCE": SILENCE}, False
    with (
        open("rounds", "w") as out,
        any_mpi.start(any_mpi.python, SUPPORT / "soak.py", SECONDS, via=lab.salloc(), stdout=out, env=env) as farm,
    ):
        while time.monotonic() < end and farm.poll() is None:
            time.sleep(chance.uniform(1, 9))
            kills[harm_one(chance, lab)] += 1
            if not dropped and time.monotonic() > end - SECONDS / 4:
                stall_the_last_node()
                dropped = bool(notes("node_lost"))
        assert farm.wait(200) == 0
    assert_nothing_left()
    rounds, counts = [json.loads(line) for line in lines_of("rounds")], status("state")
    assert kills["agent"] and kills["task"] and kills["stall"] and kills["disk"] and notes("node_lost")
    products = [path for path in Path("products").iterdir() if path.suffix != ".unfinished"]  # those were set aside
    assert [path.read_text() for path in products] == ["begun\nended\n"] * 20 * len(rounds)
    assert len(set(lines_of("ran"))) == 22 * len(rounds)
    assert (counts["done"], counts["failed"], counts["pending"]) == (295 * len(rounds), 0, 0)
    assert not [name for name in os.listdir() if name.startswith(".mpirun_kit")]
    quarter = len(rounds) // 4
    early, late = (
        {name: statistics.median(each[name] for each in part) for name in rounds[0]}
        for part in (rounds[quarter : 2 * quarter], rounds[-quarter:])
    )
    print(f"\n{counts['done']:,} tasks in {len(rounds)} rounds, kills {dict(kills)}\nearly {early}\nlate  {late}")
    assert all(late[name] <= early[name] for name in ("descriptors", "threads", "children", "files"))
    assert late["bytes"] - early["bytes"] < 1000 * counts["done"] / 2 + (2 << 20)  # a task's key is kept
