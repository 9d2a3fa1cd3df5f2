"""What it costs to start a command and to plan a large one, and what placement is worth."""

import sys
import tempfile
from pathlib import Path

import yaml
from measure import BIN, KIT, Row, mpiexec, program, python, race, timed

CALLS = """
    import statistics, subprocess, time
    from mpirun_kit import exe, runstr
    calls = (lambda: runstr(exe("true"))), (lambda: subprocess.run(["true"], stdout=subprocess.PIPE, text=True))
    times = [], []
    for _ in range(2000):
        for call, own in zip(calls, times):
            began = time.perf_counter()
            call()
            own.append(time.perf_counter() - began)
    print(*map(statistics.median, times))
"""

PLAN = """
    from mpirun_kit import mpi, openmp, plan
    planned = plan(mpi("atm") * 976_000 + openmp(mpi("ocn"), 2) * 24_000, launcher="{}", nodes=8000)
    assert planned.nodes == 8000
"""


def serial_call():
    ours, peer = map(float, timed(python(CALLS)).output.split())
    yield Row(
        '`runstr(exe("true"))`', f"{ours * 1e3:.2f} ms", f"`subprocess.run` {peer * 1e3:.2f} ms", ours / peer, most=1.3
    )


def launch():
    commands = [KIT, "run", "-n", 2, "true"], [mpiexec(), "-n", 2, "true"], [sys.executable, "-c", "pass"]
    ours, launcher, bare = race(*commands, rounds=21)
    peer = f"`mpiexec` {launcher * 1e3:.0f} ms; Python starts in {bare * 1e3:.0f} ms"
    yield Row(
        "`mpirun-kit run -n 2 true`", f"{ours * 1e3:.0f} ms", peer, (ours - launcher) / bare, " starts more", most=6
    )


def placement():
    """Both have one thread a rank."""
    with tempfile.TemporaryDirectory() as folder:
        model, source = Path(folder, "diffusion"), Path(__file__).with_name("diffusion.c")
        flags = "-O2", "-fopenmp", f"-Wl,-rpath,{BIN.parent / 'lib'}"
        timed([program("mpicc", "pip install mpich"), *flags, source, "-o", model])
        ours, bare = race(
            [KIT, "run", "-n", 2, model], ["env", "OMP_NUM_THREADS=1", mpiexec(), "-n", 2, model], printed=True
        )
    yield Row(
        "An OpenMP model on 2 ranks", f"{ours:.2f} s", f"`mpiexec` with `OMP_NUM_THREADS=1` {bare:.2f} s", bare / ours
    )


def large_plan():
    runs = [timed(python(PLAN.format(name))) for name in ("slurm_srun", "pbs_cray_intel", "openmpi", "hydra")]
    what = "Plan 1,000,000 ranks on 8,000 nodes, worst launcher"
    yield Row(what, "time", figure=max(run.seconds for run in runs), unit=" s", most=1)
    yield Row(what, "memory", figure=max(run.megabytes for run in runs), unit=" MB", most=100)


def table_check():
    """No two combinations are alike. Every third job is coupled."""
    sites = "archer2 derecho gaeac5 gaeac6 hera hercules lumi orion ursa wcoss2".split()  # noqa: SIM905
    cases = [f"C{48 * number}" for number in range(1, 9)]
    jobs = {}
    for number in range(100):
        ranks = {"ranks": f"width * {number + 1} + 6"}
        rules = [{"if": {"CASE": case}, "values": {"width": 10 + at}} for at, case in enumerate(cases)]
        rules += [{"if": {"site": site}, "threads": 1 + at % 4} for at, site in enumerate(sites)]
        size = {"programs": {"atm": ranks, "ocn": {"ranks": 40, "ppn": 10}}} if number % 3 == 0 else ranks
        jobs[f"job{number}"] = {**size, "rules": rules}
    defaults = {"time": "1h", "account": "gfs", "queue": "dev", "rules": [{"if": {"site": "ursa"}, "qos": "batch"}]}
    table = {"sites": sites, "choices": {"CASE": cases}, "values": {"width": 1}, "defaults": defaults, "jobs": jobs}
    with tempfile.NamedTemporaryFile("w") as file:
        yaml.safe_dump(table, file)
        [took] = race([KIT, "table", "--check", "--table", file.name])
    yield Row("`table --check` of 100 jobs, 10 sites and 8 choices", "time", figure=took, unit=" s", most=30)


BENCHMARKS = serial_call, launch, placement, large_plan, table_check
