"""A real agent, driven by hand: without a lease it starts nothing and lets nothing run."""

import os
import time
from pathlib import Path

import psutil
import pytest
from support.machines import assert_nothing_left, lines_of

from mpirun_kit.farm.agent.dispatch import Agent
from mpirun_kit.farm.engine.farm_nodes import find_nodes
from mpirun_kit.farm.wire.loop import Loop
from mpirun_kit.farm.wire.messages import SHELL, Options

LINE = "trap 'touch last_word' TERM; echo $$ > pid; while :; do sleep 0.05; done"


class Coordinator:
    def __init__(self):
        self.loop, self.heard, self.answers = Loop(), [], True
        settings = find_nodes(1, None, None).members()[0].settings._replace(silence=2)
        self.agent = Agent(self.loop, settings, self.heard.extend, lambda: 0)

    def run(self, attempt, line):
        self.agent.receive([("run", attempt, SHELL, line.encode(), tuple(Options()), 0)])

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not (result := condition()):
            assert time.monotonic() < deadline
            self.loop.step(0.01)
            if self.answers:
                self.agent.receive([("lease", message[1]) for message in self.heard if message[0] == "beat"])
            self.agent.act()
        return result

    def ends(self):
        return {message[1]: message[5] and message[5].kind for message in self.heard if message[0] == "ended"}


@pytest.fixture
def farm():
    coordinator = Coordinator()
    coordinator.run(1, LINE)
    coordinator.run(2, "touch queued")
    coordinator.task = psutil.Process(int(coordinator.until(lambda: lines_of("pid"))[0]))
    yield coordinator
    coordinator.agent.close()
    coordinator.loop.close()
    assert_nothing_left()


def test_an_agent_that_is_cut_off_freezes_its_tasks_and_then_kills_them(farm):
    farm.answers = False
    farm.until(lambda: farm.task.status() == psutil.STATUS_STOPPED)
    assert farm.until(farm.ends) == {1: "killed"}
    assert sorted(os.listdir()) == ["pid"]
    farm.answers = True
    farm.until(Path("queued").exists)


def test_frozen_tasks_go_on_if_the_answer_comes_in_time(farm):
    farm.answers = False
    farm.until(lambda: farm.task.status() == psutil.STATUS_STOPPED)
    farm.answers = True
    farm.until(lambda: farm.task.status() != psutil.STATUS_STOPPED)
    assert (farm.task.is_running(), farm.ends()) == (True, {})


def test_an_agent_that_wakes_believes_no_old_answer_and_gives_its_tasks_no_last_word(farm):
    old = time.monotonic()
    time.sleep(2)
    farm.answers = False
    farm.agent.receive([("lease", old), ("extend",), ("abort", 15)])
    assert farm.until(farm.ends) == {1: "killed"}
    assert sorted(os.listdir()) == ["pid"]
