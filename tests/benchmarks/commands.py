"""Command files on 2 slots with the journal on, timed as whole processes."""

import contextlib
import subprocess
import tempfile
import time

import psutil
from measure import KIT, Row, launcher, module, program, python, race, rates, timed

COUNT, FEWER = 6_000, 3_000
PLAIN, SHELL = "/bin/true {}", "/bin/true {} > /dev/null"

HYPERQUEUE = """
    import sys
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig
    with LocalCluster(worker_config=WorkerConfig(cores=2)) as cluster:
        client, job = cluster.client(), Job()
        for line in open(sys.argv[1]):
            job.program(["sh", "-c", line], stdout=None, stderr=None)
        client.wait_for_jobs([client.submit(job)])
"""


@contextlib.contextmanager
def lines(pattern, count):
    with tempfile.NamedTemporaryFile("w") as file:
        file.writelines(pattern.format(number) + "\n" for number in range(count))
        file.flush()
        yield file.name


def farm(path, *options):
    return [KIT, "farm", path, "-j", "2", "--state", "state", *options]


def _beside_xargs(what, pattern, least):
    with lines(pattern, COUNT) as path:
        ours, peer = race(farm(path), ["xargs", "-a", path, "-d", "\n", "-n1", "-P2", "sh", "-c"])
    return rates(what, COUNT, ours, "`xargs -P2 sh -c`", peer, least)


def plain_lines():
    yield _beside_xargs("Plain lines", PLAIN, 1.6)


def shell_lines():
    yield _beside_xargs("Lines that need a shell", SHELL, 1)


def _through_mpi(name, peer, least):
    """These peers are slow, so there is one round."""
    with lines(PLAIN, FEWER) as path:
        ours, theirs = race(farm(path, "--launcher", launcher()), [*peer, path], rounds=1)
    return rates("Plain lines through MPI", FEWER, ours, name, theirs, least)


def beside_hyperqueue():
    module("hyperqueue")
    yield _through_mpi("HyperQueue", python(HYPERQUEUE), 2)


def beside_parallel():
    parallel = program("parallel", "apt install parallel")
    yield _through_mpi("`parallel --joblog`", [parallel, "-j2", "--joblog", "log", "-a"], 3)


def _share_while_asleep(words):
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(words, cwd=folder, stderr=subprocess.DEVNULL) as run:
        time.sleep(3)
        processes = [top := psutil.Process(run.pid), *top.children(recursive=True)]
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(5)
        return (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / 5 * 100


def idle():
    with lines("sleep 8.5", 2) as path:
        ways = {"one agent through MPI": farm(path, "--launcher", launcher())}
        ways["two ranks that poll MPI"] = [program("mpiexec", ""), "-n", "2", *farm(path)]
        for how, words in ways.items():
            yield Row("CPU while tasks sleep", how, figure=_share_while_asleep(words), unit="% of a core", most=3)


def long_file():
    with lines(PLAIN, 1_000_000) as path:  # all are held from the start, and each is freed as it ends
        run = timed(["sh", "-c", 'timeout --foreground 15 "$@"; [ $? = 124 ]', "sh", *farm(path)])
    yield Row("A million lines", "stopped after 15 s", "", run.megabytes, " MB", most=500)


BENCHMARKS = plain_lines, shell_lines, beside_hyperqueue, beside_parallel, idle, long_file
