"""The check, the farm, and jobs as people start them, on the emulated machine."""

import textwrap

import pytest
from support.hardware import essential, on, script
from support.machines import install


@pytest.fixture
def mpich():
    return install("mpich")


CHECKS = """
    import pathlib
    from mpirun_kit import check, mpi, openmp
    from mpirun_kit.plugin import hookimpl, register

    def judge(name, job, options="{}"):
        pathlib.Path(f"{name}.yaml").write_text(f"launchers: {{slurm_srun: {options}}}")
        print(name, " ".join(check(job, site=f"{name}.yaml", timeout=400).problems) or "OK", flush=True)

    rank = mpi("true")
    judge("right", openmp(rank, 3).gpus(1) + rank)
    judge("threads", openmp(rank, 4) * 2, "{remove: [--threads-per-core]}")
    judge("memory", rank.rpn(1), "{remove: [--mem], add: [--mem-per-cpu=200]}")
    judge("domains", openmp(rank, 3) * 2, "{add: [--cpu-bind=cores, '--distribution=block:block']}")
    wrapper = pathlib.Path("srun").absolute()
    wrapper.write_text('#!/bin/bash\\nexec srun "${@/plane=2/cyclic}"\\n')
    wrapper.chmod(0o755)
    judge("card", rank * 3, f"{{path: {wrapper}}}")

    class Invent:
        @hookimpl
        def mpirun_kit_rank_prefix(self):
            return ["env", "CUDA_VISIBLE_DEVICES=1"]

    register(Invent())
    judge("gpus", rank.gpus(1))
"""


@pytest.mark.essential
@on("apart")
def test_check_finds_each_fault(machine, mpich):
    output = machine.job("-N2 --exclusive --ntasks-per-node=2", script(mpich, CHECKS))
    for finding in (
        "right OK",
        "threads Shared cores beside idle ones: on n1, 8 threads have 4 physical cores of the job's 8",
        "memory Too little memory: rank 0 may use 200M of the job's 1G on n1",
        "domains Split over NUMA domains: rank 1",
        "card 2 ranks on the wrong node",
        "gpus Wrong GPUs: rank 0 is told of GPUs 1, and can open 1",
    ):
        assert finding in output


@on("adjacent")
def test_a_spread_rank_has_its_nodes_memory_and_steps_do_not_wait_for_it(machine, mpich):
    text = f"""
        from mpirun_kit import *
        checkrun(mpi("{machine.probe}")["big", 0, 400].rpn(1))
        meet = mpi("sh")["-c", 'touch $0; until [ -e $1 ]; do sleep 1; done']
        both = [runbg(meet[a, b] * 2, timeout=120) for a, b in ("ab", "ba")]
        print("statuses", [each.wait() for each in both])
    """
    assert "statuses [0, 0]" in machine.job("-N1 --exclusive --mem=900", script(mpich, text))


FARM = """
    from mpirun_kit import exe, mpi, openmp
    from mpirun_kit.farm import Farm

    def held(label):
        return ["sh", "-c", f"{PROBE} {label}; echo >> {label}; until [ $(wc -l < {label}) -ge $0 ]; do sleep 1; done"]

    with Farm() as farm:
"""


def farm_script(machine, install, body):
    text = textwrap.dedent(FARM) + textwrap.indent(textwrap.dedent(body), "    ")
    return script(install, f"PROBE = {str(machine.probe)!r}\n{text}")


def assert_apart(reports, count):
    assert len(reports) == count
    cores = [(report.host, core) for report in reports for core in report.cores]
    assert len(cores) == len(set(cores)) == sum(report.threads for report in reports)


@pytest.mark.parametrize(
    ("machine", "card", "gpus"),
    [("apart", "-N2 --ntasks-per-node=2 -c4 --gpus-per-task=1", 4), essential("adjacent", "-N2 -n12 --gpus=4", 4)],
    indirect=["machine"],
)
def test_a_farms_tasks_get_their_own_gpus(machine, mpich, card, gpus):
    body = f"""
        first = [farm.add(exe("env")[held("task"), {gpus}], gpus=1) for _ in range({gpus})]
        pairs = [farm.add(mpi(held("pair"))[2].gpus(1), after=first) for _ in range(2)]
        farm.add(mpi(held("all"))[1].gpus(1) * {gpus}, after=pairs)
    """
    output = machine.job(f"{card} --mem=900", farm_script(machine, mpich, body))
    for label, count in (("task", gpus), ("pair", 2), ("all", gpus)):
        reports = machine.reports(output, label)
        assert [len(report.gpus) for report in reports] == [1] * count, output
        assert len({(report.host, *report.gpus) for report in reports}) == count, output
        assert {report.megabytes for report in reports} == {900}


def test_a_workstation_gives_every_core_before_any_sibling(machine, mpich):
    body = """
        tasks = [farm.add(exe("env")[held("task"), 6]) for _ in range(6)]
        jobs = [farm.add(openmp(mpi(held("job"))[3], 2) * count, after=tasks) for count in (1, 2)]
        farm.add(mpi(held("nine"))[1] * 9, after=jobs)
    """
    launch = f"{mpich.tool('mpirun-kit')} run -n 2 -t 3 {machine.probe} launch"
    output = machine.script(f"{farm_script(machine, mpich, body)}\n{launch}", slurm=False)
    for label, count in (("task", 6), ("job", 3), ("launch", 2)):
        assert_apart(machine.reports(output, label), count)
        assert {len(report.domains) for report in machine.reports(output, label)} == {1}
    assert len({core for report in machine.reports(output, "nine") for core in report.cores}) == 8, output


@on("adjacent")
def test_in_the_interactive_step_the_ranks_are_one_world(machine, mpich):
    command = f"{mpich.tool('mpirun-kit')} check -n 2 --timeout 400; exit"
    terminal = "import pty; pty.spawn('salloc -N2 --ntasks-per-node=1 --mem=900'.split())"
    output = machine.script(f"(sleep 20; echo '{command}'; sleep 1) | SHELL=/bin/bash {mpich.python} -c \"{terminal}\"")
    assert "OK: 2 ranks" in output
