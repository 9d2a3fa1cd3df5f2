"""A farm and the script's other launches each take what is free. The lab's job has three nodes of eight CPUs."""

import json

import pytest
from support import together
from support.machines import install

PRELUDE = f"""{together.PRELUDE}
    from mpirun_kit.farm import Farm

    def until_there_are(count, name):
        while not os.path.exists(name + ".hosts") or sum(hosts(name).values()) < count:
            time.sleep(0.1)

    def fill(farm, name, count):
        '''Tasks that end only once all have started.'''
        text = f"hostname >> {{name}}.hosts; until [ $(wc -l < {{name}}.hosts) -ge {{count}} ]; do sleep 0.2; done"
        for task in [farm.add(exe("sh")["-c", text], timeout=100) for _ in range(count)]:
            task.result()
        return hosts(name)
"""


def printed(lab, text, launcher="slurm_srun"):
    done = install("mpich").script(PRELUDE + text, via=lab.salloc(), env={"MPIRUN_KIT_LAUNCHER": launcher})
    return json.loads(done.stdout), done.stderr


@pytest.mark.parametrize("launcher", ["slurm_srun", "hydra"])
def test_a_farm_leaves_a_forecast_its_cores_and_has_them_afterwards(lab, launcher):
    text = """
    forecast = runbg(ranks("forecast", until="go") * 10, timeout=100)
    with Farm() as farm:
        during = farm.slots, fill(farm, "during", 14)
        farm.add(ranks("task") * 14).result()
        pathlib.Path("go").touch()
        assert forecast.wait() == 0
        print(json.dumps([during, hosts("task"), (farm.slots, fill(farm, "after", 24))]))
    """
    (during, task, after), said = printed(lab, text, launcher)
    assert during == [14, {"n2": 6, "n3": 8}]
    assert task == {"n2": 6, "n3": 8}
    assert after == [24, {"n1": 8, "n2": 8, "n3": 8}]
    assert "oo little" not in said


def test_a_launch_takes_what_an_open_farm_is_not_using(lab):
    text = """
    with Farm() as farm:
        farm.add(ranks("task", until="go") * 8)
        until_there_are(8, "task")
        forecast = runbg(ranks("forecast", until="go") * 12, timeout=100)
        rest = fill(farm, "rest", 4)
        until_there_are(12, "forecast")
        pathlib.Path("go").touch()
        print(json.dumps([forecast.wait(), hosts("task") + hosts("forecast") + rest]))
    """
    (status, used), said = printed(lab, text)
    assert (status, used) == (0, {"n1": 8, "n2": 8, "n3": 8})
    assert "oo little" not in said


def test_a_farm_of_few_slots_is_put_on_free_ones_and_keeps_them(lab):
    text = """
    forecast = runbg(ranks("forecast", until="go") * 10, timeout=100)
    with Farm(slots=12) as farm:
        checkrun(ranks("small") * 2, timeout=100)
        print(json.dumps([fill(farm, "tasks", 12), hosts("small")]))
    pathlib.Path("go").touch()
    assert forecast.wait() == 0
    """
    (tasks, small), said = printed(lab, text)
    assert (tasks, small) == ({"n2": 6, "n3": 6}, {"n3": 2})
    assert "oo little" not in said


def test_where_too_little_is_free_the_farm_runs_and_says_so(lab):
    text = """
    forecast = runbg(ranks("forecast", until="go") * 24, timeout=100)
    with Farm() as farm:
        farm.add(exe("touch")["go"])
    print(forecast.wait())
    """
    status, said = printed(lab, text)
    assert status == 0
    assert said.count("too little of the job is free") == 1


def test_a_farm_leaves_out_a_node_that_is_known_to_be_dead(lab):
    text = """
    from mpirun_kit.launch.bad_nodes import avoided
    avoided.add(plan(mpi("true")).details.layout.allocation, {"n2": avoided.Mark("lost", "it is dead")})
    with Farm() as farm:
        print(json.dumps(fill(farm, "tasks", farm.slots)))
    """
    tasks, said = printed(lab, text)
    assert tasks == {"n1": 8, "n3": 8}
    assert "runs on 2 nodes, since the job has lost n2" in said


def test_a_failed_mpi_task_names_its_culprit_everywhere(lab):
    text = """
    try:
        with Farm("state") as farm:
            job = farm.add(mpi("sleep")[100] * 9 + mpi("sh")["-c", "kill -SEGV $$"], key="coupled")
    except MpirunKitError as error:
        print(json.dumps([job.exception().failure, job.exception().status, str(error)]))
    """
    (failure, status, summary), _ = printed(lab, text)
    assert (failure, status) == (["sh", 9, "n2", "signal"], -11)
    mpich = install("mpich")
    mpich.cli("report", "state", "-o", "report.html")
    with open("report.html") as report:
        for shown in (summary, mpich.cli("status", "state", expect=None).stdout, report.read()):
            assert "sh (rank 9, on n2) was killed by SIGSEGV" in shown
            assert "SIGSEGV on" not in shown and "SIGSEGV (on" not in shown
