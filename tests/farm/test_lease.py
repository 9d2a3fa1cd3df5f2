"""A real agent, with this process as its tunnel: without a lease it starts nothing and lets nothing run."""

import contextlib
import os
import socket
import time
from pathlib import Path

import psutil
import pytest
from support.farms import agents
from support.machines import assert_nothing_left, lines_of, until

from mpirun_kit.farm.agent.heartbeat import AgentRoute
from mpirun_kit.farm.agent.relay import ChildAgent
from mpirun_kit.farm.engine.farm_nodes import find_nodes
from mpirun_kit.farm.wire.frames import BlockingChannel
from mpirun_kit.farm.wire.messages import SHELL, Options
from mpirun_kit.process import tree

LINE = "trap 'touch last_word' TERM; echo $$ > pid; while :; do sleep 0.05; done"
SILENCE = 1


class Tunnel:
    def __init__(self):
        self.agent = ChildAgent()
        self.agent.start(AgentRoute.TUNNEL, SILENCE, os.environ)
        self.channel = BlockingChannel(os.dup(self.agent.messages.fileno()))
        self.channel.send([("setup", find_nodes(2, None, None).members()[0].settings)])
        self.run(1, LINE)
        self.task = psutil.Process(int(self.renewing_until(lambda: lines_of("pid"))[0]))

    def run(self, attempt, line):
        self.channel.send([("run", attempt, SHELL, line.encode(), tuple(Options()), 0)])

    def beats(self):
        with contextlib.suppress(BlockingIOError):
            return self.agent.beats.recv(4096, socket.MSG_DONTWAIT)
        return b""

    def renewing_until(self, condition):
        def renewed():
            self.agent.beats.send(self.beats())
            return condition()

        return until(renewed)

    def is_frozen(self):
        return self.task.status() == psutil.STATUS_STOPPED

    def lapse_unseen(self):
        """The process that beats is stopped, so that it freezes nothing. Return it."""
        keeper = agents()[0].parent()
        self.renewing_until(lambda: not self.is_frozen())
        keeper.suspend()
        time.sleep(SILENCE)
        return keeper


@pytest.fixture
def farm():
    tunnel = Tunnel()
    yield tunnel
    tunnel.agent.end(tree.kill)
    assert_nothing_left()


def test_tasks_are_frozen_while_the_lease_has_lapsed_and_then_go_on(farm):
    until(farm.is_frozen)
    farm.renewing_until(lambda: not farm.is_frozen())
    assert farm.task.is_running()


def test_an_old_beat_renews_nothing_and_frozen_tasks_get_no_last_word(farm):
    old = until(farm.beats)
    time.sleep(SILENCE)
    until(farm.is_frozen)
    farm.agent.beats.send(old)
    time.sleep(0.1)
    assert farm.is_frozen()
    farm.agent.beats.close()
    assert_nothing_left()
    assert os.listdir() == ["pid"]


def test_an_agent_that_wakes_before_its_keeper_starts_nothing(farm):
    keeper = farm.lapse_unseen()
    farm.run(2, "touch queued")
    time.sleep(0.5)
    assert os.listdir() == ["pid"]
    keeper.resume()
    farm.renewing_until(Path("queued").exists)


def test_an_agent_that_is_hung_up_on_without_a_lease_gives_its_tasks_no_last_word(farm):
    keeper = farm.lapse_unseen()
    farm.agent.messages.shutdown(socket.SHUT_RDWR)
    until(lambda: not farm.task.is_running())
    farm.agent.beats.close()  # as a tunnel does, or the keeper could freeze an agent that has yet to exit
    keeper.resume()
    assert_nothing_left()
    assert os.listdir() == ["pid"]
