"""Six different arguments of 100 MB and three such results, on 2 workers that are up, with the journal on."""

import statistics
import sys
import time

from measure import ROUNDS, Row, module, timed

SIZE = 100_000_000


def make(kind, seed):
    if kind == "bytes":
        return bytes([seed]) * SIZE
    import numpy

    return numpy.full(SIZE // 8, float(seed))


def last(data):
    return data[-1]


def _main(name, kind):
    if name == "farm":
        from mpirun_kit.farm import Farm

        pool = Farm("state", slots=2)
    else:
        from concurrent.futures import ProcessPoolExecutor

        pool = ProcessPoolExecutor(2)
    with pool:
        for future in [pool.submit(time.sleep, 0.3) for _ in range(2)]:
            future.result()
        data = [make(kind, seed) for seed in range(3, 9)]
        began = time.perf_counter()
        assert [future.result() for future in [pool.submit(last, each) for each in data]] == [*range(3, 9)]
        results = [future.result() for future in [pool.submit(make, kind, seed) for seed in range(3)]]
        assert list(map(last, results)) == [0, 1, 2]
        seconds = time.perf_counter() - began
    with open("/proc/self/status") as status:
        [peak] = [line.split()[1] for line in status if line.startswith("VmHWM")]
    print(seconds, int(peak) / 1024)


def _rows(kind, what):
    runs = [[timed([sys.executable, __file__, name, kind]) for name in ("farm", "pool")] for _ in range(ROUNDS)]
    for column, (measure, form, most) in enumerate((("time", "{:.2f} s", 1), ("caller's memory", "{:.0f} MB", 1.2))):
        figures = ([float(run.output.split()[column]) for run in own] for own in zip(*runs, strict=True))
        ours, peer = map(statistics.median, figures)
        beside = f"`ProcessPoolExecutor` {form.format(peer)}"
        yield Row(f"100 MB {what}: {measure}", form.format(ours), beside, ours / peer, most=most)


def large_bytes():
    yield from _rows("bytes", "of bytes")


def large_arrays():
    module("numpy")
    yield from _rows("array", "arrays")


BENCHMARKS = large_bytes, large_arrays

if __name__ == "__main__":
    _main(*sys.argv[1:])
