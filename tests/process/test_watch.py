import logging
import os
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
from support.machines import assert_nothing_left, lines_of, processes_here, until

from mpirun_kit import InvalidValue, JobHung, Watch, checkrun, exe, mpi, runbg, runstr
from mpirun_kit.farm import Farm, status
from mpirun_kit.plugin import hookimpl, register
from mpirun_kit.process import shared_disk
from mpirun_kit.watch import meters
from mpirun_kit.watch.watcher import Watcher, judge

sh, sleeper = exe("sh")["-c"], exe("sleep")[300]
SPIN = "until [ -e go ]; do :; done"


@pytest.mark.parametrize(
    ("quiet", "use", "blind", "probe", "stall", "verdict"),
    [
        (1, 0.0, "", "", None, "progressing"),
        (1, 0.0, "stale", "", None, "progressing"),
        (99, 0.0, "", "passed", 50, "progressing"),
        (10, 0.9, "", "", None, "busy"),
        (999, 0.9, "", "timed out", None, "busy"),
        (10, 0.9, "stale", "", 50, "busy"),
        (99, 0.9, "", "skipped", 50, "busy"),
        (10, 0.05, "", "", None, "hung"),
        (10, 0.0, "", "failed", None, "hung"),
        (10, 0.0, "", "timed out", 50, "hung"),
        (50, 0.9, "", "", 50, "stalled"),
        (50, 0.9, "", "failed", 50, "stalled"),
        (10, 0.0, "stale", "", None, "unknown"),
        (99, 0.9, "stale", "", 50, "unknown"),
    ],
)
def test_verdicts(quiet, use, blind, probe, stall, verdict):
    assert judge(Watch(10, stall=stall), quiet, meters.Reading(use, blind=blind), probe)[0] == verdict


@pytest.mark.parametrize(
    "settings",
    [
        {"patience": 0},
        {"patience": "soon"},
        {"on_hang": "shout"},
        {"stall": 5},
        {"threshold": 50},
        {"probe": 3},
        {"max_skips": -1},
        {"probe_timeout": -1},
    ],
    ids=str,
)
def test_bad_settings_are_refused_at_once(settings):
    with pytest.raises(InvalidValue):
        Watch(**{"patience": 10, **settings})


def test_a_sleeper_is_hung_and_the_evidence_is_kept():
    watch = Watch(0.5, on_hang="kill")
    with pytest.raises(JobHung, match=r"(?s)was hung.*no progress.*pid \d+: sleeping.*sleep 300"):
        checkrun(sh["sleep 300; :"], watch=watch)
    assert (watch.snapshot().verdict, watch.snapshot().bad) == ("hung", 1)
    assert_nothing_left(0.1)


def test_by_default_it_only_warns(caplog):
    watch = Watch(0.3)
    with runbg(sleeper, logger=logging.getLogger("job"), watch=watch) as job:
        until(lambda: watch.snapshot().bad >= 2)
        assert job.poll() is None
    assert 1 <= caplog.text.count("is hung") <= 1 + caplog.text.count("is unknown")  # as when this test is held up


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "settings", "verdict"),
    [
        (SPIN, {}, "busy"),
        ("until [ -e go ]; do sh -c 'i=0; while [ $i -lt 3000 ]; do i=$((i+1)); done'; done", {}, "busy"),
        ("until [ -e go ]; do printf . >&2; sleep 0.2; done", {}, "progressing"),
        ("until [ -e go ]; do echo >> f1.nc; sleep 0.2; done", {"files": "f*.nc"}, "progressing"),
        ("until [ -e go ]; do sleep 0.5; done", {"probe": exe("true")}, "progressing"),
        ("until [ -e go ]; do sleep 0.5; done", {"probe": lambda: True}, "progressing"),
        (SPIN, {"probe": "sleep 300", "probe_timeout": 0.1, "max_skips": 0}, "busy"),
    ],
    ids=["computation", "short children", "slow writer", "growing file", "probe", "callable probe", "probe timed out"],
)
def test_healthy_jobs_are_left_alone(command, settings, verdict):
    watch = Watch(3, on_hang="kill", **settings)
    with runbg(sh[command], watch=watch) as job:
        until(lambda: watch.snapshot().good >= 2 or job.poll() is not None)
        assert watch.snapshot().verdict == verdict
        Path("go").touch()
        assert job.wait() == 0


def test_a_job_that_waits_for_a_crowded_cpu_is_busy():
    spinner = exe("taskset")["-c", min(os.sched_getaffinity(0)), "sh", "-c", SPIN]
    watch = Watch(1.5, on_hang="kill", threshold=0.9)  # more than either of the two can get
    with runbg(spinner), runbg(spinner, watch=watch) as job:
        until(lambda: watch.snapshot().good >= 2 or watch.snapshot().bad)
        assert watch.snapshot().verdict == "busy"
        Path("go").touch()
        assert job.wait() == 0


def test_a_job_that_only_polls_is_hung():
    poller = exe(sys.executable)["-c", "import time\nwhile True: time.sleep(0.05)"]
    with pytest.raises(JobHung, match="was hung"):
        checkrun(poller, watch=Watch(1, on_hang="kill"), timeout=100)


def test_the_probe_is_skipped_while_busy_but_not_for_ever(own_plugins):
    class BusyDevice:  # a CPU may go to others for a whole round
        @hookimpl
        def mpirun_kit_samplers(self):
            return [SimpleNamespace(name="TPU", sample=lambda pids: 0.9)]

    register(BusyDevice())
    rounds = []
    watch = Watch(0.5, probe=lambda: rounds.append(watch.snapshot().good), max_skips=2)
    with runbg(sleeper, watch=watch):
        until(lambda: len(rounds) >= 2)
    assert rounds[:2] == [2, 5]


@pytest.mark.slow
def test_a_paused_watch_gives_no_verdict_and_output_passes_through():
    watch = Watch(0.3, on_hang="kill")
    watch.pause()
    assert runstr(sh["echo a; sleep 1; echo b; sleep 5 >&2 &"], watch=watch) == "a\nb\n"
    threading.Timer(0.5, watch.resume).start()
    with pytest.raises(JobHung):
        checkrun(sleeper, watch=watch)
    assert_nothing_left()


def test_other_devices_come_by_the_hook_and_unknown_never_kills(own_plugins):
    device = SimpleNamespace(name="TPU", sample=lambda pids: 0.9)

    class Devices:
        @hookimpl
        def mpirun_kit_samplers(self):
            return [device]

    register(Devices())
    watch = Watch(0.3, on_hang="kill")
    with runbg(sleeper, watch=watch) as job:
        until(lambda: "TPU at 90%" in watch.snapshot().reason)
        device.sample = lambda pids: 1 / 0
        until(lambda: "TPU sampler failed" in watch.snapshot().reason)
        assert (watch.snapshot().verdict, job.poll()) == ("unknown", None)


@pytest.mark.slow
def test_a_real_deadlock_is_stalled(mpi_install):
    words = ("--watch", 3, "--stall", 7, "--on-hang", "kill", "-n", 2, mpi_install.python, "-c")
    spins = {"OMPI_MCA_mpi_yield_when_idle": 0}  # or on a busy machine its ranks would get next to no CPU
    said = mpi_install.cli("run", *words, "from mpi4py import MPI; MPI.COMM_WORLD.recv()", env=spins, expect=124).stderr
    assert "was stalled" in said
    assert "2 ranks (0-1; " in said.partition("Its ranks:")[2]
    assert_nothing_left()


REMOTE = """
    import os, sys, time
    from mpirun_kit import *
    watch = Watch(3, on_hang="kill")
    idle = mpi("sleep")[300].rpn(1) * 2
    job = runbg(idle + mpi("sh")["-c", "until [ -e rest ]; do :; done; sleep 300"].rpn(1), watch=watch)
    while job.poll() is None:
        with open("verdicts", "a") as file:
            print(watch.snapshot().verdict, watch.snapshot().reason, file=file)
        time.sleep(0.2)
    job.wait()
"""


def is_helper(process):
    return process.words[1:2] == ["-c"] and "watch.node_helper" in process.words[2]


def test_every_node_reports(kit, lab):
    import textwrap

    def heard(text):
        return until(lambda: text in "".join(lines_of("verdicts")[-1:]), 90, lambda: str(lines_of("verdicts")[-1:]))

    Path("script.py").write_text(textwrap.dedent(REMOTE))
    job = lab.sbatch(kit, f"{kit.python} script.py")
    heard("but CPU on n3 at")
    [reporter] = [p for p in processes_here() if is_helper(p) and p.variables["SLURMD_NODENAME"] == "n3"]
    reporter.suspend()
    time.sleep(15)  # a second helper takes its place, and the node is not called frozen
    heard("but CPU on n3 at")
    assert not any(line.startswith("frozen") for line in lines_of("verdicts"))
    Path("rest").touch()
    code, log = lab.outcome(job)
    assert (code, "JobHung" in log, "2 ranks (0-1; sleep, on n1, n2) are in " in log) == (1, True, True), log
    assert_nothing_left()


def test_a_farm_retries_a_hung_line(kit):
    Path("cmds").write_text("[ -e again ] || { touch again; sleep 300; }\nsleep 300\n")
    said = kit.cli(
        "farm", "cmds", "--watch", 1, "--on-hang", "kill", "--retries", 1, "--state", "state", expect=1
    ).stderr
    assert "cmds:1 is hung" in said
    assert "FAILED cmds:2 was hung" in said
    summary = status("state")
    assert (summary["done"], "sleep 300" in summary["failures"][0]["tail"]) == (1, True)
    assert sum("hung" in str(verdict) for verdict in summary["verdicts"]) == 2


def test_watched_functions_and_mpi_tasks(own_plugins, any_mpi, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(any_mpi.python).parent}{os.pathsep}{os.environ['PATH']}")
    heard = []

    class Listener:
        @hookimpl
        def mpirun_kit_event(self, event):
            heard.append((event.kind, event.message.partition(":")[0]))

    register(Listener())
    watch, probed = (
        Watch(1, on_hang="kill"),
        Watch(0.5, on_hang="kill", probe=lambda: sys.argv is not None, probe_timeout=60),
    )
    with Farm(slots=2) as farm:
        hung = [farm.add(time.sleep, 300, watch=watch), farm.add(mpi("sleep")[300], watch=watch)]
        assert all(isinstance(future.exception(), JobHung) for future in hung)
        assert farm.add(time.sleep, 2, watch=probed).result() is None
    assert (watch.snapshot().bad, heard.count(("verdict", "hung"))) == (2, 2)


@pytest.fixture
def nvml(monkeypatch):
    """NVML's real module and errors, over two imagined devices: process 10 is on the first, 20 on the second."""
    for name, call in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetComputeRunningProcesses": lambda device: [SimpleNamespace(pid=10 + 10 * device)],
        "nvmlDeviceGetUtilizationRates": lambda device: pynvml.c_nvmlUtilization_t(gpu=(30, 80)[device], memory=99),
    }.items():
        monkeypatch.setattr(pynvml, name, call)

    def fail(name, code):
        def raising(*_):
            raise pynvml.NVMLError(code)

        monkeypatch.setattr(pynvml, name, raising)

    monkeypatch.setattr(meters, "_holds_gpu", lambda pids: 99 in pids)
    return fail


@pytest.mark.parametrize(("in_container", "stranger"), [(False, None), (True, 0.8)])
def test_the_gpu_sampler_counts_only_the_jobs_devices(nvml, monkeypatch, in_container, stranger):
    monkeypatch.setattr(meters, "_in_container", lambda: in_container)
    assert [meters.NvidiaSampler().sample(pids) for pids in ({10}, {10, 20}, {1}, {99})] == [0.3, 0.8, None, stranger]


def test_a_gpu_that_is_divided_by_mig_blinds_only_a_job_that_holds_it(nvml):
    nvml("nvmlDeviceGetComputeRunningProcesses", pynvml.NVML_ERROR_NO_PERMISSION)
    assert meters.NvidiaSampler().sample({1}) is None
    with pytest.raises(RuntimeError, match="MIG"):
        meters.NvidiaSampler().sample({99})


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED])
def test_a_machine_without_the_driver_has_no_gpu_to_read(nvml, code):
    nvml("nvmlInit", code)
    assert meters.NvidiaSampler().sample({10}) is None


@pytest.mark.parametrize(
    "code", [pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_UNKNOWN]
)
def test_a_gpu_that_cannot_be_read_is_an_error(nvml, code):
    nvml("nvmlDeviceGetUtilizationRates", code)
    with pytest.raises(pynvml.NVMLError):
        meters.NvidiaSampler().sample({10})


def test_a_job_on_a_gpu_without_the_extra_cannot_be_judged(nvml, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert meters.NvidiaSampler().sample({10}) is None
    with pytest.raises(RuntimeError, match="'gpu' extra"):
        meters.NvidiaSampler().sample({99})


@pytest.mark.slow
@pytest.mark.parametrize("files", ["*.nc", "run"])
def test_files_are_found_where_the_command_runs(files):
    os.mkdir("run")
    writer = sh["for _ in $(seq 15); do echo >> h.nc; sleep 0.2; done"].cd("run")
    with Farm() as farm:
        farm.add(writer, watch=Watch(1.5, on_hang="kill", files=files)).result()
    checkrun(writer, watch=Watch(1.5, on_hang="kill", files=files))
    with pytest.raises(JobHung, match=r"no file matches \*\.grb in /"):
        checkrun(sleeper, watch=Watch(0.3, on_hang="kill", files="*.grb"))


@pytest.mark.parametrize("cause", ["suspension", "disk"])
def test_only_a_silent_disk_is_blamed_for_a_stall(monkeypatch, tmp_path, cause):
    ahead, told, answers, real_open = [0], [], threading.Event(), os.open
    asking = SimpleNamespace(**{**vars(os), "open": lambda *words: answers.wait(60) and real_open(*words)})
    monkeypatch.setattr(shared_disk, "os", asking)
    monkeypatch.setattr(shared_disk, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + ahead[0]))
    if cause == "suspension":
        answers.set()

    def read(_):
        ahead[0] = 1000
        reads.append(idle)
        return idle

    reads, idle = [], meters.Reading()
    gauge = SimpleNamespace(pace=lambda _: 0.01, read=read)
    watcher = Watcher(Watch(patience=5), [gauge], lambda _, reason, __: told.append(reason), str(tmp_path))
    watcher.start()
    try:
        until(lambda: len(reads) > 20)
    finally:
        answers.set()
        watcher.finish()
        watcher.join(10)
    assert told == [f"the disk of {tmp_path} does not answer"] * (cause == "disk")
