"""A farm beside a forecast, and memory that runs out, on the emulated machine."""

import json
import textwrap

import pytest
from support import failures
from support.hardware import essential, on, script
from support.machines import install
from support.schedulers import built

BESIDE = """
    import pathlib, time
    from mpirun_kit import *
    from mpirun_kit.farm import Farm

    def start_forecast():
        rank = mpi("sh")["-c", f"{PROBE} forecast; touch f000; until [ -e posted ]; do sleep 1; done"]
        return runbg(openmp(rank, 2) * 2, timeout=600)

    forecast = FORECAST_FIRST and start_forecast()
    with Farm() as farm:
        if not forecast:
            farm.add(exe("true")).result()
            forecast = start_forecast()
        hour = farm.wait_for("f000")
        post = [farm.add(exe(PROBE)["post"], after=hour, **size) for size in ({}, {"cpus": 2}) for _ in range(4)]
        post.append(farm.add(mpi(PROBE)["post"] * 2, after=post))
        farm.add(exe("touch")["posted"], after=post)
    print("status", forecast.wait())
"""


@pytest.mark.parametrize(
    ("machine", "forecast_first", "card"),
    [essential("apart", True, "-N1 --exclusive"), ("adjacent", False, "-N1 --exclusive"), ("adjacent", True, None)],
    indirect=["machine"],
)
def test_a_forecast_and_its_post_processing_never_share_a_core(machine, forecast_first, card):
    text = script(install("mpich"), f"    PROBE, FORECAST_FIRST = {str(machine.probe)!r}, {forecast_first}{BESIDE}")
    output = machine.job(card, text) if card else machine.script(text, slurm=False)
    forecast, post = machine.reports(output, "forecast"), machine.reports(output, "post")
    assert "status 0" in output and (len(forecast), len(post)) == (2, 10), output
    taken = {core for rank in forecast for core in rank.cores}
    assert len(taken) == 4
    assert taken.isdisjoint(core for task in post for core in task.cores), output


@pytest.mark.essential
@on("apart")
def test_reserved_memory_is_never_overbooked_and_a_glutton_is_named(machine):
    text = f"""
        from mpirun_kit import *
        from mpirun_kit.farm import Farm
        farm, probe = Farm(), exe({str(machine.probe)!r})
        mixed = [farm.options(memory=f"{{size + 20}}M").add(probe["mixed", 2, size]) for size in (400, 100, 300, 150)]
        print("errors", [task.exception() for task in mixed])
        error = farm.add(probe["glutton", 0, 1200]).exception()
        print("cause", error.failure.cause, error)
    """
    output = machine.job("-N1 --exclusive --mem=700", script(install("mpich"), text))
    assert "errors [None, None, None, None]" in output
    assert "cause out of memory" in output and "ran out of memory" in output


@on("adjacent")
@pytest.mark.parametrize(
    ("library", "launcher"),
    [essential("mpich", "slurm_srun"), ("mpich", "hydra"), ("openmpi4", "openmpi"), ("mpich", "flux")],
)
def test_a_rank_that_the_kernel_kills_for_memory_is_named(machine, library, launcher):
    python, folder = install(library), machine.work / launcher
    folder.mkdir()
    failures.build(python, folder)
    text = """
        import json
        from mpirun_kit import *
        try:
            checkrun(mpirun(mpi("./atm")["memory", 1, "sleep"] + mpi("./ocn")["memory", 1, "sleep"]), timeout=400)
        except ExitStatusException as error:
            print("FAILURE", json.dumps([error.status, *error.failure]))
    """
    inside = ""
    if launcher == "flux":
        programs = built("flux", "bin/flux") / "bin"
        inside = f"PATH={programs}:$PATH srun --mpi=pmi2 flux start "
    (folder / "fails.py").write_text(textwrap.dedent(text))
    job = f"cp {folder}/* .; {inside}env MPIRUN_KIT_LAUNCHER={launcher} {python.python} fails.py"
    output = machine.job("-N2 --ntasks-per-node=1 --mem=300", job)
    assert "FAILURE " + json.dumps([-9, "./ocn", 1, "n2", "out of memory"]) in output, output
