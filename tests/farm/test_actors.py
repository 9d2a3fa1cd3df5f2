import os
import time
from pathlib import Path

import psutil
import pytest
from support.machines import assert_nothing_left, lines_of, until

from mpirun_kit import ActorError, InvalidValue
from mpirun_kit.farm import Actor, Farm, current
from mpirun_kit.plugin import hookimpl, register


def make_types():
    class Keeper(Actor):
        def __init__(self, path="kept"):
            self.path, self.seen = path, []

        def handle(self, message):
            if callable(message):
                return message(self)
            self.seen.append((self.sender, message))

        def close(self):
            Path(self.path).write_text("".join(f"{sender} {message}\n" for sender, message in self.seen))

    return Keeper


Keeper = make_types()


def test_messages_arrive_once_and_in_order_and_exit_drains_them():
    def write(reference, count):
        for n in range(count):
            current().send("keeper", n) if n % 2 else reference.send(n)
        return current().ask("keeper", lambda actor: actor.sender).result()

    with Farm(slots=1) as farm:
        keeper = farm.spawn(Keeper, name="keeper", mailbox=50)
        tasks = [farm.add(write, keeper, 1000, key=f"t{n}") for n in range(3)]
        for n in range(1000):
            farm.send("keeper", n)
    assert [task.result() for task in tasks] == ["t0", "t1", "t2"]
    for sender in ("caller", "t0", "t1", "t2"):
        assert [line for line in lines_of("kept") if line.startswith(sender)] == [f"{sender} {n}" for n in range(1000)]
    assert_nothing_left(0.5)


def test_a_full_mailbox_slows_the_sender():
    def block(actor):
        while not os.path.exists("go"):
            time.sleep(0.01)

    def flood():
        current().send("Keeper", block)
        for n in range(100):
            current().send("Keeper", n)
            Path(f"sent{n}").touch()

    with Farm() as farm:
        farm.spawn(Keeper, mailbox=10)
        farm.submit(flood)
        until(Path("sent8").exists)
        time.sleep(0.3)
        assert not Path("sent9").exists()
        Path("go").touch()
    assert len(lines_of("kept")) == 100


def test_an_actor_may_send_to_itself_without_limit_and_stop_itself():
    with Farm() as farm:
        keeper = farm.spawn(Keeper, mailbox=2)
        keeper.ask(lambda actor: ([actor.send(actor.name, n) for n in range(500)], actor.stop())).result(60)
        keeper.stop()
        assert len(lines_of("kept")) == 500
        with pytest.raises(ActorError, match="has stopped"):
            keeper.send(1)


def test_an_idle_actor_uses_no_cpu_and_holds_a_slot_only_if_it_asks():
    with Farm(slots=2) as farm:
        process = psutil.Process(farm.spawn(Keeper).ask(lambda _: os.getpid()).result())
        assert farm.add(abs, -1, cpus=2).result() == 1
        before = process.num_ctx_switches().voluntary
        holder = farm.spawn(Keeper, cpus=1)
        holder.ask(0).result()
        assert "actors hold the CPUs" in str(farm.add(abs, -1, cpus=2).exception())
        assert process.num_ctx_switches().voluntary - before <= 2
        holder.stop()
        assert farm.add(abs, -1, cpus=2).result() == 1


def test_an_exception_reaches_the_asker_or_else_the_caller():
    with pytest.raises(KeyError, match="told"), Farm() as farm:
        keeper = farm.spawn(Keeper)
        assert isinstance(keeper.ask(lambda _: 1 / 0).exception(), ZeroDivisionError)
        keeper.send(lambda _: {}["told"])
        assert keeper.ask(lambda _: "alive").result() == "alive"


def test_a_dead_actor_fails_those_who_wait():
    def die(_):
        while not os.path.exists("go"):
            time.sleep(0.01)
        os._exit(3)

    with pytest.raises(ActorError, match=r"may be lost|may not have been"), Farm() as farm:
        keeper = farm.spawn(Keeper, mailbox=4)
        fatal = keeper.ask(die)
        keeper.send("lost")
        open("go", "w").close()
        with pytest.raises(ActorError, match="is dead: it exited with status 3"):
            for n in range(100):
                keeper.send(n)
        assert isinstance(fatal.exception(60), ActorError)
        assert isinstance(farm.submit(lambda: current().ask("Keeper", 1).result()).exception(60), ActorError)


def test_a_constructor_that_fails_is_reported():
    with pytest.raises(ActorError, match="raised TypeError"), Farm() as farm:
        farm.spawn(Keeper, 1, 2, 3)


def test_a_relaunch_kills_actors():
    with Farm() as farm:
        keeper = farm.spawn(Keeper)
        answer = keeper.ask(lambda _: (os.kill(os.getppid(), 9), time.sleep(300)))
        assert "lost with its agent" in str(answer.exception(100))
        assert farm.submit(abs, -1).result() == 1


def test_names_and_registered_types(own_plugins):
    class Types:
        @hookimpl
        def mpirun_kit_actor_types(self):
            return {"keeper": Keeper}

    register(Types())
    with Farm() as farm:
        assert farm.spawn("keeper", "elsewhere").ask(lambda actor: actor.path).result() == "elsewhere"
        for call in (
            lambda: farm.spawn("keepr"),
            lambda: farm.send("keepr", 1),
            farm.submit(lambda: current().send("keepr", 1)).result,
        ):
            with pytest.raises(ActorError, match="Known: keeper"):
                call()
        with pytest.raises(InvalidValue, match="gpus"):
            farm.spawn(Keeper, cpus=1, gpus=-1)
        with pytest.raises(ActorError, match="taken"):
            farm.spawn(Keeper, name="keeper")


PIPELINE = """
    import os, resource, time
    from mpirun_kit.farm import Actor, Farm, current

    class Stage(Actor):
        def __init__(self, following):
            self.following, self.last = following, {}

        def handle(self, message):
            if self.following:
                return self.send(self.following, message)
            task, host, number, _ = message
            assert self.last.get((task, host), -1) + 1 == number
            self.last[task, host] = number
            time.sleep(0.001)

        def close(self):
            print("actor", os.uname().nodename, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
            if not self.following:
                print("seen", len({host for _, host in self.last}), sum(number + 1 for number in self.last.values()))

    def produce(task):
        for number in range(500):
            current().send("first", (task, os.uname().nodename, number, os.urandom(100_000)))

    with Farm(slots=6) as farm:
        for name, following in (("first", "second"), ("second", "third"), ("third", None)):
            farm.spawn(Stage, following, name=name, mailbox=256)
        for task in range(6):
            farm.add(produce, task)
    print("caller", "-", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
"""


def test_a_pipeline_on_three_nodes_with_a_slow_last_stage(any_mpi, lab):
    """300 MB pass through, in order, and no process holds a third of that."""
    rows = [line.split() for line in any_mpi.script(PIPELINE, via=lab.salloc(), timeout=200).stdout.splitlines()]
    assert ["seen", "3", "3000"] in rows
    assert len({host for kind, host, _ in rows if kind == "actor"}) == 3
    assert max(int(megabytes) for kind, _, megabytes in rows if kind != "seen") < 100
