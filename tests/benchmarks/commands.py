"""Command files on 2 slots with the journal on, timed as whole processes."""

import contextlib
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from measure import KIT, Row, launcher, module, program, python, race, rates, timed

COUNT, FEWER = 6_000, 4_000
PLAIN, SHELL, LIST = "/bin/true {}", "/bin/true {} > /dev/null", "/bin/true {} && /bin/true"

HYPERQUEUE = """
    import sys, time
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig
    with LocalCluster(worker_config=WorkerConfig(cores=2)) as cluster:
        client, first, job = cluster.client(), Job(), Job()
        first.program(["true"], stdout=None, stderr=None)
        client.wait_for_jobs([client.submit(first)])
        began = time.perf_counter()
        for line in open(sys.argv[1]):
            job.program(line.split(), stdout=None, stderr=None)
        assert client.wait_for_jobs([client.submit(job)])
        print(time.perf_counter() - began)
"""

FARM = """
    import sys, time
    from mpirun_kit.farm import run_files
    began = time.perf_counter()
    assert run_files(sys.argv[1], slots=2, state="state", launcher=sys.argv[2]).returncode == 0
    print(time.perf_counter() - began)
"""


@contextlib.contextmanager
def lines(pattern, count):
    with tempfile.NamedTemporaryFile("w") as file:
        file.writelines(pattern.format(number) + "\n" for number in range(count))
        file.flush()
        yield file.name


def farm(path, *options):
    return [KIT, "farm", path, "-j", "2", "--state", "state", *options]


def plain_lines():
    """Neither starts a shell."""
    with lines(PLAIN, COUNT) as path, lines("{}", COUNT) as numbers:
        ours, peer = race(farm(path), ["xargs", "-a", numbers, "-n1", "-P2", "/bin/true"])
    yield rates("Plain lines", COUNT, ours, "`xargs -P2`, with no shell", peer, 0.8)


def shell_lines():
    """xargs starts bash for each."""
    for what, pattern, least in (("Lines with a redirect", SHELL, 1.6), ("Lines of two commands", LIST, 1.3)):
        with lines(pattern, FEWER) as path:
            ours, peer = race(farm(path), ["xargs", "-a", path, "-d", "\n", "-n1", "-P2", "bash", "-c"])
        yield rates(what, FEWER, ours, "`xargs -P2 bash -c`", peer, least)


def agents_share():
    """An agent is one thread, so this limits the rate of a large node."""
    with lines(SHELL, FEWER) as path, tempfile.TemporaryDirectory() as folder:
        run, used = psutil.Popen(farm(path), cwd=folder, stderr=subprocess.DEVNULL), 0
        while run.poll() is None:
            time.sleep(0.05)
            with contextlib.suppress(psutil.Error):
                pythons = [child for child in run.children(recursive=True) if child.name().startswith("python")]
                used = max(used, sum(sum(child.cpu_times()[:2]) for child in pythons))  # the agent and its heartbeat
    yield Row("An agent's CPU for a line", "with a redirect", figure=used / FEWER * 1e6, unit=" us", most=100)


def beside_hyperqueue():
    """Neither starts a shell. The farm's time includes its agent's launch, and HyperQueue's worker is up."""
    module("hyperqueue")
    with lines(PLAIN, FEWER) as path:
        ours, peer = race(python(FARM, path, launcher()), python(HYPERQUEUE, path), printed=True)
    yield rates("Plain lines on a launched agent", FEWER, ours, "HyperQueue", peer)


def beside_parallel():
    """Both start a shell for each, and keep a record to resume from."""
    parallel = program("parallel", "apt install parallel")
    with lines(SHELL, FEWER) as path:
        ours, peer = race(
            farm(path), ["env", "PARALLEL_SHELL=/bin/bash", parallel, "-j2", "--joblog", "log", "-a", path]
        )
    yield rates("Lines with a redirect", FEWER, ours, "`parallel --joblog`", peer)


def _cpu_seconds(processes):
    """From the scheduler's nanoseconds, since a tick of 10 ms for each process would swamp so little use."""
    threads = (path for process in processes for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def _share_while_asleep(words):
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(words, cwd=folder, stderr=subprocess.DEVNULL) as run:
        time.sleep(3)
        processes = [top := psutil.Process(run.pid), *top.children(recursive=True)]
        before = _cpu_seconds(processes)
        time.sleep(5)
        return (_cpu_seconds(processes) - before) / 5 * 100


def idle():
    with lines("sleep 8.5", 2) as path:
        ways = {"one launched agent": farm(path, "--launcher", launcher())}
        ways["two ranks that poll MPI"] = [program("mpiexec", ""), "-n", "2", *farm(path)]
        for how, words in ways.items():
            yield Row("CPU while tasks sleep", how, figure=_share_while_asleep(words), unit="% of a core", most=3)


def long_file():
    with lines(PLAIN, 1_000_000) as path:  # all are held from the start, and each is freed as it ends
        run = timed(["sh", "-c", 'timeout --foreground 15 "$@"; [ $? = 124 ]', "sh", *farm(path)])
    yield Row("A million lines", "stopped after 15 s", "", run.megabytes, " MB", most=500)


BENCHMARKS = plain_lines, shell_lines, agents_share, beside_hyperqueue, beside_parallel, idle, long_file
