"""Dependencies, growing trees, resources, and MPI jobs as tasks."""

import gc
import itertools
import os
import random
import subprocess
import sys
import time
import weakref
from pathlib import Path

import pytest
from support.machines import SUPPORT, assert_nothing_left, lines_of, processes_here, until

from mpirun_kit import ExitStatusException, MPITooManyRanks, TaskFailed, TaskSkipped, exe, mpi, openmp
from mpirun_kit.farm import Farm, current, status


def test_handles_become_results_and_a_failure_skips_only_its_dependants():
    with Farm(state="state") as farm:
        good, bad = farm.add(int, "4"), farm.add(int, "x")
        skipped = farm.add(abs, bad)
        further = farm.add(exe("touch")["ran"], after=[good, skipped])
        total = farm.add(lambda values, more: sum(values["all"]) + more, {"all": [good, good]}, more=good)
        mean = farm.add(lambda values: [type(v).__name__ for v in values], [good, bad, skipped], always=True)
    assert (total.result(), mean.result()) == (12, ["int", "ValueError", "TaskSkipped"])
    assert isinstance(further.exception(), TaskSkipped)
    assert "because int('x') raised ValueError" in str(further.exception())
    assert [status("state")[name] for name in ("done", "failed", "skipped")] == [3, 1, 2]


def test_commands_as_tasks():
    Path("d").mkdir()
    with Farm() as farm:
        first = farm.add((openmp(exe("printenv")["OMP_NUM_THREADS"], 1).cd("d") | exe("cat")) > "out")
        os.chdir("d")
        failing = farm.add(exe("sh")["-c", "touch here; echo why; exit 3"] | exe("cat"), after=first, retries=1)
        assert isinstance(error := failing.exception(), ExitStatusException)
    assert (first.result(), error.returncode, "why" in str(error)) == (0, 3, True)
    assert (lines_of("../out"), os.listdir()) == (["1"], ["here"])


def test_a_recursive_sum_and_a_chain_past_the_recursion_limit(capfd):
    def total(low, high):
        me, middle = current(), (low + high) // 2
        if high - low == 1:
            return low
        return me.add_follow_on(sum, [me.add_child(total, low, middle), me.add_child(total, middle, high)])

    def chain(depth):
        return current().add_child(chain, depth - 1) if depth else current().log("the bottom") or "end"

    for _ in range(2):
        with Farm(state="state") as farm:
            results = farm.add(total, 0, 50), farm.add(chain, 2 * sys.getrecursionlimit())
        assert [future.result() for future in results] == [1225, "end"]
    assert capfd.readouterr().err.count("the bottom") == 1
    assert status("state")["reused"] == status("state")["done"]


def test_a_retried_or_resumed_parent_never_duplicates_its_children():
    def note(word):
        with open("ran", "a") as file:
            print(word, file=file)
        assert word != "flaky" or os.path.exists("mended")

    def parent():
        note("parent")
        current().add_child(note, "steady")
        current().add_child(note, "flaky")
        current().add_follow_on(note, "last")
        assert Path("ran").read_text().count("parent") > 1

    with pytest.raises(TaskFailed, match=r"1 task failed.*1 skipped"), Farm(state="state") as farm:
        farm.add(parent, retries=1)
    Path("mended").touch()
    with Farm(state="state") as farm:
        farm.add(note, "after", after=[farm.add(parent, retries=1)])
    assert sorted(each for each in lines_of("ran")[:-3] if each != "flaky") == ["parent", "parent", "steady"]
    assert lines_of("ran")[-3:] == ["flaky", "last", "after"]


def irregular(leaves, chance):
    cuts = sorted(chance.sample(range(1, leaves), chance.randint(1, min(3, leaves - 1)))) if leaves > 1 else []
    return [irregular(high - low, chance) for low, high in itertools.pairwise([0, *cuts, leaves])] if cuts else []


TREES = {"balanced": [[[[], []]] * 2] * 2, "star": [[]] * 8, "irregular": irregular(8, random.Random(3))}
TREES["comb"] = [[], [[], [[], [[], [[], [[], [[], []]]]]]]]


@pytest.mark.slow
@pytest.mark.parametrize(("slots", "cpus"), [(4, 1), (8, 2)])
@pytest.mark.parametrize("shape", TREES)
@pytest.mark.filterwarnings("ignore:Oversubscribed")
def test_follow_ons_start_in_full_waves(shape, slots, cpus):
    """A follow-on ends only when its whole wave has started, so a wave that is not full would never end."""

    def note(word):
        with open("events", "a") as file:
            file.write(word + "\n")
            file.flush()
            return Path("events").read_text()[: file.tell()].count("start")

    def linger():
        subprocess.Popen(["sleep", "300"], start_new_session=True)
        wave_end = -(-note("start") // 4) * 4
        while Path("events").read_text().count("start") < wave_end:
            time.sleep(0.01)
        note("end")

    def visit(node, root=False):
        for child in node:
            current().add_child(visit, child)
        if root or not node:
            current().add_follow_on(note, "root") if root else current().add_follow_on(linger, cpus=cpus, timeout=60)

    try:
        with Farm(slots=slots) as farm:
            farm.add(visit, TREES[shape], True)
    finally:
        daemons = [process for process in processes_here() if process.words == ["sleep", "300"]]
        for daemon in daemons:
            daemon.kill()
    events = lines_of("events")
    assert (len(daemons), events[:5], events[-1], len(events)) == (8, ["start"] * 4 + ["end"], "root", 17)
    assert max(itertools.accumulate(1 if event == "start" else -1 for event in events)) == 4


def test_cpus_and_gpus_are_never_shared(monkeypatch):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("it needs two CPUs")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5,6")

    def meet(name, other):
        Path(name).touch()
        while not os.path.exists(other):
            time.sleep(0.01)
        return (
            os.sched_getaffinity(0),
            set(os.environ["CUDA_VISIBLE_DEVICES"].split(",")),
            os.environ["OMP_NUM_THREADS"],
        )

    with Farm(slots=2) as farm:
        a, b, both = (
            farm.add(meet, "a", "b", gpus=2),
            farm.add(meet, "b", "a", gpus=1),
            farm.add(meet, "c", "c", cpus=2),
        )
        for work, size in ((abs, {"cpus": 3}), (abs, {"gpus": 4}), (mpi("true") * 3, {})):
            with pytest.raises(MPITooManyRanks, match="can never fit"):
                farm.add(work, **size)
    (a_cpus, a_gpus, _), (b_cpus, b_gpus, threads) = a.result(), b.result()
    assert (a_cpus & b_cpus, a_cpus | b_cpus, threads, both.result()[2]) == (set(), both.result()[0], "1", "2")
    assert (len(a_gpus), a_gpus | b_gpus) == (2, {"3", "5", "6"})


MEMBERS = """
    import json, os, sys
    from mpirun_kit import *
    from mpirun_kit.farm import Farm
    report = mpi(sys.executable)[sys.argv[1]]
    with Farm(slots=2) as farm:
        for name, ranks in (("a", 1), ("b", 1), ("c", 2)):
            os.mkdir(name)
            meet = f'touch ../{name}.up; until [ -e ../a.up -a -e ../b.up ]; do sleep 0.02; done; exec "$@"'
            rank = mpi("sh")["-c", meet, "sh", sys.executable, sys.argv[1]].cd(name).env(REPORTS=".")
            farm.add(mpirun(rank * ranks) >= f"{name}.log")
        absent = farm.add(mpi("./absent")).exception()
        print(absent.returncode, type(farm.add(mpi("sleep")[300], timeout=1).exception()).__name__)
    a, b, c = (json.load(open(f"{name}/0.json")) for name in "abc")
    print(a["size"], c["size"], set(a["mask"]) & set(b["mask"]))
"""


def test_mpi_jobs_share_a_workstation(mpi_install):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("it needs two CPUs")
    assert mpi_install.script(MEMBERS, SUPPORT / "report.py").stdout.endswith("127 CommandTimeout\n1 2 set()\n")
    assert_nothing_left()
    assert not list(Path().glob(".mpirun_kit.*"))


ENSEMBLE = """
    import os, sys
    from mpirun_kit import *
    from mpirun_kit.farm import Farm

    def post(member):
        with open("posted", "a") as file:
            print(member, file=file)
        return member

    def mean(results):
        good = [result for result in results if not isinstance(result, Exception)]
        assert len(good) >= 18
        return len(good)

    START = '[ $SLURM_PROCID = 0 ] && echo $0 >> ../started; '
    START += 'case $0 in 3) exit 5;; 6) [ -e again ] || { sleep 1; touch again; exit 5; };; esac; '
    START += '[ $0 -lt 10 ] || [ -e ../go ] || sleep 300; exec $1'
    with Farm(state="state") as farm:
        posts = []
        for member in range(20):
            os.makedirs(f"m{member}", exist_ok=True)
            model = openmp(mpi("sh")["-c", START, member, sys.argv[1]].cd(f"m{member}").env(REPORTS="."), 2) * 3
            posts.append(farm.add(post, member, after=[farm.add(model, retries=1)]))
        print("members:", farm.add(mean, posts, always=True).result())
"""


def test_an_ensemble_is_killed_half_way_and_resumed(any_mpi, lab):
    """20 members of 3 ranks and 2 threads, four at a time on 24 CPUs. One always fails, and one fails once."""
    import json
    import textwrap

    Path("script.py").write_text(textwrap.dedent(ENSEMBLE))
    command = f"{any_mpi.python} script.py {any_mpi.compiled()}"
    job = lab.sbatch(any_mpi, command)
    until(lambda: len(lines_of("posted")) >= 6 and "12" in lines_of("started"), 150)
    next(p for p in processes_here() if p.words[1:2] == ["script.py"]).kill()
    assert lab.outcome(job)[0] == 137
    assert_nothing_left()
    records = list(map(json.loads, lines_of("state/journal.jsonl")))
    finished, before = [int(member) for member in lines_of("posted")], len(lines_of("started"))
    Path("go").touch()
    code, log = lab.outcome(lab.sbatch(any_mpi, command))
    assert (code, "members: 19" in log) == (0, True), log
    assert not set(finished) & set(map(int, lines_of("started")[before:]))
    assert [status("state")[name] for name in ("done", "failed", "skipped", "pending")] == [39, 1, 1, 0]
    ranks = [[json.loads(Path(f"m{m}/{r}.json").read_text()) for r in range(3)] for m in range(20) if m != 3]
    assert {(rank["size"], rank["threads"]) for member in ranks for rank in member} == {(3, 2)}
    assert any(len({rank["host"] for rank in member}) > 1 for member in ranks)
    ends = [r for r in records if r["type"] == "end" and r.get("start")]
    slots = [
        {(n, s) for n, own in (r.get("places") or {r["node"]: [r.get("slot", 0)]}).items() for s in own} for r in ends
    ]
    for (one, its), (other, theirs) in itertools.combinations(zip(ends, slots, strict=True), 2):
        assert not its & theirs or one["end"] <= other["start"] or other["end"] <= one["start"]


def test_a_farm_that_is_stopped_with_open_tasks_can_be_collected():
    farm = Farm(slots=1)
    first = farm.add(time.sleep, 300)
    second = weakref.ref(farm.add(abs, first))
    with pytest.raises(KeyboardInterrupt), farm:
        raise KeyboardInterrupt
    del farm, first
    gc.collect()
    assert second() is None


def test_a_skipped_task_names_each_task_that_held_it_back():
    with Farm() as farm:
        members = [farm.add(int, text, key=f"member_{text}") for text in ("1", "x", "y", "z")]
        message = str(farm.add(sum, members).exception())
    assert [f"member_{text}" in message for text in "1xyz"] == [False, True, True, True]
    assert "2 other tasks before it did not succeed either" in message
