"""How agents reach the coordinator: its ports, its descriptors, and a connection that nobody answers."""

import contextlib
import os
import random
import resource
import socket
import time
from pathlib import Path

import pytest
from support.farms import FARM
from support.in_memory import Cluster, Fate

from mpirun_kit import InvalidValue
from mpirun_kit.errors import FarmError
from mpirun_kit.farm.tasks.tasks import NodeSize, Task, TaskSpec
from mpirun_kit.farm.wire import auth
from mpirun_kit.farm.wire.loop import Loop
from mpirun_kit.farm.wire.messages import SHELL, Options

HERE = "127.0.0.1"


@pytest.fixture
def loop():
    with contextlib.closing(Loop()) as loop:
        yield loop


def listening(loop, ports=""):
    listener = auth.AgentListener(loop, [HERE], auth.ports_of({auth.PORTS: ports}), 1, lambda *_: None)
    listener.open()
    return contextlib.closing(listener)


def port_of(listener):
    return int(listener.address.rpartition(":")[2])


def test_the_first_free_port_of_the_range_is_taken(loop):
    with listening(loop) as first:
        taken = port_of(first)
        with listening(loop, f"{taken}-{taken + 50}") as second:
            assert taken < port_of(second) <= taken + 50
        with pytest.raises(FarmError, match=f"MPIRUN_KIT_PORTS={taken}-{taken}: Address already in use"):
            listening(loop, f"{taken}-{taken}")


@pytest.mark.parametrize("text", ["6000", "6001-6000", "0-10", "1-65536", "a-b", "1-2-3", "1-" + "9" * 5000], ids=len)
def test_what_is_no_range_of_ports_is_refused(text):
    with pytest.raises(InvalidValue, match="MPIRUN_KIT_PORTS"):
        auth.ports_of({auth.PORTS: text})


def test_a_farm_reads_its_range_of_ports(any_mpi):
    Path("cmds").write_text("true\n")
    done = any_mpi.cli(*FARM, "--launcher", any_mpi.launcher, env={auth.PORTS: "many"}, expect=2)
    assert "not a range of ports" in done.stderr


def test_an_agent_gives_up_on_a_coordinator_that_never_speaks(monkeypatch):
    monkeypatch.setattr(auth, "_CONNECT_WITHIN", 0.1)
    with socket.create_server((HERE, 0)) as silent, pytest.raises(TimeoutError):
        auth.enter(f"{HERE}:{silent.getsockname()[1]}", "secret", auth.Hello(1, 0, 1, "node"))


def test_a_failed_accept_is_tried_again_without_spinning(loop):
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with listening(loop) as listener, socket.create_connection((HERE, port_of(listener)), timeout=10) as agent:
        os.close(first_free := os.dup(agent.fileno()))
        resource.setrlimit(resource.RLIMIT_NOFILE, (first_free, limit[1]))
        try:
            steps, end = 0, time.monotonic() + 0.5
            while time.monotonic() < end:
                steps += loop.step(0.1)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limit)
        assert steps < 10 and "Too many open files" in listener.trouble
        any(loop.step(1) for _ in range(3))
        assert agent.recv(1) and not listener.trouble


def test_more_agents_than_descriptors_are_refused_before_any_starts(kit):
    Path("cmds").write_text("true\n" * 200)
    Path("srun").write_text('#!/bin/sh\ncase "$*" in *agent.serve*) : > launched;; esac\necho slurm 22.05.8\n')
    Path("srun").chmod(0o755)
    job = {"SLURM_JOB_ID": 1, "SLURM_JOB_NODELIST": "n[1-200]", "SLURM_JOB_CPUS_PER_NODE": "1(x200)"}
    words = "sh", "-c", 'ulimit -n 300; PATH=$PWD exec "$@"', "sh", kit.tool("mpirun-kit"), *FARM
    said = kit.run(*words, env=job, expect=2).stderr
    assert "200 nodes needs at least 416 more open files" in said and not Path("launched").exists()


class SlowToReturn(Cluster):
    """Its only agent dies in the first task. The next start fails, and the one after takes a while to be ready."""

    starts = 0

    def begin(self, job):
        if self.starts == 1:
            self.later(0.5, self.kill_agent, 0)
        return Fate(1)

    def start(self, nodes):
        self.starts += 1
        self.dead = {0} if self.starts == 2 else set()
        super().start(nodes)
        if self.starts == 3:
            self.agents[0].stall(2)


def test_no_task_is_called_too_large_while_a_new_agent_is_still_connecting():
    cluster = SlowToReturn([NodeSize(2, 0)], None, random.Random(0))
    tasks = [Task(TaskSpec(SHELL, Options(cpus=2)), b"true", name, name) for name in "abc"]
    cluster.tell_all([(cluster.coordinator.add, task) for task in tasks])
    cluster.tell(cluster.coordinator.finish)
    give_up = cluster.now + 100
    while not cluster.coordinator.over and cluster.now < give_up:
        cluster.turn()
        cluster.advance(0)
    assert ([task.state for task in tasks], cluster.starts) == (["done"] * 3, 3)
