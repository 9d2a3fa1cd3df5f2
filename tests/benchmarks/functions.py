"""Functions that do nothing, on 2 workers with the journal on. Each pool is timed once its workers are up."""

import random
import sys
import time

from measure import Row, launcher, mpiexec, race, rates, timed

DEPTH = 13
SIZES = {"map": 200_000, "submit": 10_000, "tree": 2 ** (DEPTH + 1) - 1}


def nothing(value):
    return value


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
    yield rates("`map`", count, alone, "mpi4py.futures, `chunksize=256`", peer, 0.5)
    yield rates("`map` on a launched agent", count, launched, "mpi4py.futures, `chunksize=256`", peer)
    yield rates("`map`", count, alone, "`ProcessPoolExecutor`, `chunksize=256`", processes)


def submitting():
    count, nodes = SIZES["submit"], SIZES["tree"]
    pool = [sys.executable, __file__, "processes", "submit", count]
    ours, tree, peer, processes = race(_ours("submit"), _ours("tree"), _mpi4py("submit", count), pool, printed=True)
    yield rates("`submit`, one by one", count, ours, "mpi4py.futures", peer, 2)
    yield rates("`submit`, one by one", count, ours, "`ProcessPoolExecutor`", processes)
    yield rates("A growing tree", nodes, tree, "mpi4py.futures, `submit`", peer * nodes / count, 1)


def uneven():
    [took] = race([sys.executable, __file__, "farm", "uneven", 10_000], printed=True)
    yield Row("`map` of 10,000 no-ops and 20 tasks of 1 s", f"{took:.1f} s", "the ideal 10 s", took / 10, most=1.15)


def long_map():
    run = timed([sys.executable, __file__, "farm", "buffered", 1_000_000])
    rate = f"{1e6 / float(run.output):,.0f}/s"
    yield Row("`map` of a million items with `buffersize=`", rate, "", run.megabytes, " MB", most=300)


BENCHMARKS = mapping, submitting, uneven, long_map

if __name__ == "__main__":
    _main(*sys.argv[1:])
