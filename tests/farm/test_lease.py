"""A real agent, with this process as its keeper: without a lease it starts nothing and lets nothing run."""

import os
import time
from pathlib import Path

import psutil
import pytest
from support.machines import assert_nothing_left, lines_of, until

from mpirun_kit.farm.agent.lease import Lease, LeaseKeeper
from mpirun_kit.farm.agent.relay import start_child
from mpirun_kit.farm.engine.farm_nodes import find_nodes
from mpirun_kit.farm.wire.frames import BlockingChannel
from mpirun_kit.farm.wire.messages import SHELL, Options
from mpirun_kit.process import tree

LINE = "trap 'touch last_word' TERM; echo $$ > pid; while :; do sleep 0.05; done"
SILENCE = 1


class Coordinator:
    def __init__(self):
        self.lease, token = Lease(), tree.new_token()
        self.socket, self.agent = start_child(token, None, self.lease, os.environ)
        self.keeper = LeaseKeeper(self.lease, self.agent.pid, token, SILENCE)
        self.channel = BlockingChannel(os.dup(self.socket.fileno()))
        self.channel.send([("setup", find_nodes(2, None, None).members()[0].settings)])
        self.run(1, LINE)
        self.task = psutil.Process(int(self.renewing_until(lambda: lines_of("pid"))[0]))

    def run(self, attempt, line):
        self.channel.send([("run", attempt, SHELL, line.encode(), tuple(Options()), 0)])

    def renewing_until(self, condition):
        return until(lambda: self.keeper.renew(time.monotonic()) or condition())

    def let_lapse(self):
        until(lambda: not self.lease.holds())

    def hang_up(self):
        self.socket.shutdown(2)
        self.agent.wait(60)


@pytest.fixture
def farm():
    coordinator = Coordinator()
    yield coordinator
    coordinator.agent.kill()
    coordinator.agent.wait()
    assert_nothing_left()


def test_tasks_are_frozen_while_the_lease_has_lapsed_and_then_go_on(farm):
    farm.let_lapse()
    farm.keeper.enforce()
    until(lambda: farm.task.status() == psutil.STATUS_STOPPED)
    farm.renewing_until(lambda: farm.task.status() != psutil.STATUS_STOPPED)
    assert farm.task.is_running()


def test_an_old_beat_renews_nothing_and_frozen_tasks_get_no_last_word(farm):
    old = time.monotonic()
    time.sleep(SILENCE)
    farm.keeper.enforce()
    farm.keeper.renew(old)
    until(lambda: farm.task.status() == psutil.STATUS_STOPPED)
    farm.keeper.revoke()
    assert_nothing_left()
    assert os.listdir() == ["pid"]


def test_an_agent_that_wakes_before_its_keeper_starts_nothing(farm):
    farm.let_lapse()
    farm.run(2, "touch queued")
    time.sleep(0.5)
    assert os.listdir() == ["pid"]
    farm.renewing_until(Path("queued").exists)


def test_an_agent_that_is_hung_up_on_without_a_lease_gives_its_tasks_no_last_word(farm):
    farm.let_lapse()
    farm.hang_up()
    assert_nothing_left()
    assert os.listdir() == ["pid"]
