"""Functions that do nothing, on 2 workers with the journal on. Each pool is timed once its workers are up."""

import random
import sys
import time

from measure import Row, launcher, module, mpiexec, python, race, rates, timed

DEPTH = 13
SIZES = {"map": 200_000, "submit": 10_000, "lone": 2_000, "1ms": 3_000, "100ms": 40, "tree": 2 ** (DEPTH + 1) - 1}


def nothing(value):
    return value


def work(seconds, argument):
    time.sleep(seconds)
    return {"seconds": seconds, "size": len(argument)}


def grow(depth):
    from mpirun_kit.farm import current

    for _ in range(2 if depth else 0):
        current().add_child(grow, depth - 1)


def _work(pool, job, count, chunksize):
    if job == "map":
        assert sum(pool.map(nothing, range(count), chunksize=chunksize)) == count * (count - 1) // 2
    elif job == "submit":
        for future in [pool.submit(nothing, number) for number in range(count)]:
            future.result()
    elif job == "lone":
        for number in range(count):
            pool.submit(nothing, number).result()
    elif job.endswith("ms"):
        kinds = "obs/2027010200.nc", {"kappa": 0.1, "levels": [850, 500]}, bytes(10_000), list(range(100))
        for future in [pool.submit(work, int(job[:-2]) / 1000, kinds[number % 4]) for number in range(count)]:
            future.result()
    elif job == "tree":
        pool.submit(grow, DEPTH).result()
    elif job == "uneven":
        list(pool.map(time.sleep, random.Random(1).sample([1] * 20 + [0] * count, count + 20)))
    else:
        assert sum(1 for _ in pool.map(nothing, iter(range(count)), buffersize=20_000)) == count


def _main(kind, job, count, option=""):
    if kind == "farm":
        from mpirun_kit.farm import Farm

        pool = Farm("state", slots=2, launcher=option or None)
    elif kind == "mpi4py":
        from mpi4py.futures import MPIPoolExecutor

        pool = MPIPoolExecutor()
    else:
        from concurrent.futures import ProcessPoolExecutor

        pool = ProcessPoolExecutor(2)
    with pool:
        for future in [pool.submit(time.sleep, 0.3) for _ in range(2)]:
            future.result()
        began = time.perf_counter()
        _work(pool, job, int(count), int(option) if option.isdigit() else 1)
        print(time.perf_counter() - began)


def _ours(job, *options):
    return [sys.executable, __file__, "farm", job, SIZES[job], *options]


def _mpi4py(job, count, *options):
    return [mpiexec(), "-n", 3, sys.executable, "-m", "mpi4py.futures", __file__, "mpi4py", job, count, *options]


def mapping():
    """The farm batches by itself, so the peers are told to."""
    count = SIZES["map"]
    pool = [sys.executable, __file__, "processes", "map", count, 256]
    alone, launched, peer, processes = race(
        _ours("map"), _ours("map", launcher()), _mpi4py("map", count, 256), pool, printed=True
    )
    yield rates("`map`", count, alone, "mpi4py.futures, `chunksize=256`", peer, 0.9)
    yield rates("`map` on a launched agent", count, launched, "mpi4py.futures, `chunksize=256`", peer)
    yield rates("`map`", count, alone, "`ProcessPoolExecutor`, `chunksize=256`", processes)


def submitting():
    count, nodes = SIZES["submit"], SIZES["tree"]
    pool = [sys.executable, __file__, "processes", "submit", count]
    ours, tree, peer, processes = race(_ours("submit"), _ours("tree"), _mpi4py("submit", count), pool, printed=True)
    yield rates("`submit`, one by one", count, ours, "mpi4py.futures", peer, 3)
    yield rates("`submit`, one by one", count, ours, "`ProcessPoolExecutor`", processes)
    yield rates("A growing tree", nodes, tree, "mpi4py.futures, `submit`", peer * nodes / count, 1)


def longer_calls():
    for job, what in (("lone", "`submit(...).result()`"), ("1ms", "Calls of 1 ms"), ("100ms", "Calls of 100 ms")):
        ours, peer = race(_ours(job), _mpi4py(job, SIZES[job]), printed=True)
        yield rates(what, SIZES[job], ours, "mpi4py.futures", peer)
    ours, peer = race(_ours("submit", launcher()), _mpi4py("submit", SIZES["submit"]), printed=True)
    yield rates("`submit` on a launched agent", SIZES["submit"], ours, "mpi4py.futures", peer)


BESIDE_A_MODULE = """
    import sys, time
    with open("terrain.py", "w") as file:
        print(f"import numpy; HEIGHT = numpy.ones({sys.argv[1]})", "def at(i): return HEIGHT[0]", sep="\\n", file=file)
    sys.path.insert(0, ".")
    import terrain
    from mpirun_kit.farm import Farm
    terrain.HEIGHT[0] = 2
    terrain.HEIGHT.flags.writeable = sys.argv[2] == "writeable"
    with Farm("state", slots=2) as farm:
        list(farm.map(terrain.at, range(1000)))
        began, count = time.perf_counter(), 100 if terrain.HEIGHT.flags.writeable else 3000
        assert {each.result() for each in [farm.submit(terrain.at, i) for i in range(count)]} == {2}
        print((time.perf_counter() - began) / count)
"""


def large_value():
    module("numpy")
    sizes = (1, "fixed"), (5_000_000, "fixed"), (5_000_000, "writeable")
    none, fixed, writeable = race(*(python(BESIDE_A_MODULE, *each) for each in sizes), printed=True)
    for what, took, most in (("read-only", fixed, 2), ("writeable", writeable, None)):
        what = f"`submit` beside a module's {what} 40 MB"
        yield Row(what, f"{took * 1e3:.2f} ms", f"with none {none * 1e3:.2f} ms", took / none, most=most)


def uneven():
    [took] = race([sys.executable, __file__, "farm", "uneven", 10_000], printed=True)
    yield Row("`map` of 10,000 no-ops and 20 tasks of 1 s", f"{took:.1f} s", "the ideal 10 s", took / 10, most=1.15)


def long_map():
    run = timed([sys.executable, __file__, "farm", "buffered", 1_000_000])
    rate = f"{1e6 / float(run.output):,.0f}/s"
    yield Row("`map` of a million items with `buffersize=`", rate, "", run.megabytes, " MB", most=300)


BENCHMARKS = mapping, submitting, longer_calls, large_value, uneven, long_map

if __name__ == "__main__":
    _main(*sys.argv[1:])
