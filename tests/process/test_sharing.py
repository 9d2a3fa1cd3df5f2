"""Launches of one script take what is free of the job."""

import json
import signal
from pathlib import Path

import pytest
from support import together
from support.machines import assert_nothing_left, install, until

from mpirun_kit.launch.sharing import Holding, Ledger
from mpirun_kit.placement.allocation import Allocation, Host, Pool

JOB = Allocation("any", (Host("n1", 8, gpus=2, cores=4), Host("n2", 8, gpus=2, cores=4)), "the job")


def free(ledger, **options):
    return {host.name: (host.pool.cpus, host.pool.gpus) for host in ledger.free(JOB, **options)}


def test_whoever_holds_a_thread_holds_its_core():
    ledger = Ledger()
    whole = free(ledger)
    holding = ledger.hold({"n1": Pool(8, (0, 5), (1,))})
    assert free(ledger) == {"n1": ((2, 3, 6, 7), (0,)), "n2": whole["n2"]}
    assert free(ledger, besides=[holding]) == whole
    ledger.release(holding)
    assert ledger.idle and free(ledger) == whole


def test_a_function_is_asked_each_time_and_listeners_hear_the_rest():
    ledger, busy, heard = Ledger(), {}, []
    ledger.listen(listener := lambda: heard.append(free(ledger)))
    holding = ledger.add(Holding(lambda: busy))
    busy["n1"] = Pool(8, (0, 1, 2, 3), (0, 1))
    assert free(ledger)["n1"] == ((), ())
    ledger.release(holding)
    ledger.mark_dead("n2")
    ledger.ignore(listener)
    ledger.mark_dead("n2", dead=False)
    assert [list(each) for each in heard] == [["n1", "n2"], ["n1", "n2"], ["n1"]]
    assert list(free(ledger)) == ["n1", "n2"]


@pytest.mark.parametrize(
    ("launcher", "when_crowded"), [("slurm_srun", "It waits for room"), ("hydra", "It starts as it would alone")]
)
def test_launches_take_what_is_free(lab, launcher, when_crowded):
    together.assert_launches_take_what_is_free(install("mpich"), launcher, lab.salloc(), when_crowded)


def test_a_waiting_launch_keeps_its_directory_and_can_be_stopped(kit, lab):
    text = """
    first = runbg(ranks("first", until="go") * 20, timeout=100)
    kept = runbg(mpirun(mpi("sh")["-c", "echo $NOW $PWD"] * 5) > "kept", timeout=100)
    stopped = runbg(ranks("stopped") * 5)
    try:
        run(ranks("late") * 5, timeout=0.1)
    except CommandTimeout as error:
        print(error.failure.cause)
    stopped.terminate()
    pathlib.Path("go").touch()
    os.environ["NOW"] = "later"
    os.chdir("/")
    print(first.wait(), kept.wait(), stopped.wait())
    """
    done = kit.script(together.PRELUDE + text, via=lab.salloc(), env={"NOW": "earlier"})
    assert done.stdout == "wall clock\n0 0 -15\n"
    assert Path("kept").read_text() == f"earlier {Path.cwd()}\n" * 5
    assert [path.name for path in Path().glob("*.hosts")] == ["first.hosts"]


def test_a_node_known_to_be_dead_is_left_out(kit, lab):
    text = """
    from mpirun_kit.launch.sharing import ledger
    ledger.mark_dead("n2")
    checkrun(ranks("next") * 16, timeout=100)
    print(json.dumps(hosts("next")))
    """
    assert json.loads(kit.script(together.PRELUDE + text, via=lab.salloc()).stdout) == {"n1": 8, "n3": 8}


def test_on_a_workstation_two_launches_have_cores_of_their_own(any_mpi):
    text = """
    import sys
    from mpirun_kit.process import topology
    if len(topology.cores(topology.domains(topology.allowed()))) < 2:
        sys.exit(print("null"))
    mask = mpi("sh")["-c", 'taskset -p $$ >> masks; until [ $(wc -l < masks) = 2 ]; do sleep 0.1; done']
    assert waitprocs([runbg(mask, timeout=100), runbg(mask, timeout=100)])
    print([int(line.split()[-1], 16) for line in open("masks")])
    """
    masks = json.loads(any_mpi.script(together.PRELUDE + text).stdout) or pytest.skip("this machine has one core")
    assert masks[0] & masks[1] == 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda number: number.name)
def test_a_killed_caller_leaves_no_folder(any_mpi, number):
    code = "from mpirun_kit import *; checkrun(mpi('sh')['-c', 'touch up; exec sleep 100'].cd('.'))"
    with any_mpi.start(any_mpi.python, "-c", code) as caller:
        until(Path("up").exists)
        assert list(Path().glob(".mpirun_kit.*"))
        caller.send_signal(number)
        assert caller.wait(60) == -number
    assert_nothing_left()
    assert not list(Path().glob(".mpirun_kit.*"))
