"""The Flux plugins against what a real Flux printed. tests/schedulers runs the real one, where it is installed."""

import json
import os
import signal
from pathlib import Path

import pytest
from support.machines import ROOT, execute, lines_of

from mpirun_kit import MPIEnvironmentInvalid, Unsupported, mpi, openmp, plan
from mpirun_kit.plugin import Facts, Sign
from mpirun_kit.plugins.flux import Flux, FluxRun

RECORDS = json.loads((ROOT / "tests/data/flux_records.json").read_text(encoding="utf-8"))
RESOURCES, ERRORS = RECORDS["resource.R"], RECORDS["standard error of flux run"]
FLUX = """\
#!/bin/sh
cd "$(dirname "$0")/.."
echo "$*" >> asked
case $* in
    "kvs get resource.R") cat R ;;
    "overlay status --summary") cat overlay ;;
    "resource list -s up -no {ranks}") cat up ;;
    "hostlist --find=n3 instance") echo 2 ;;
    "exec --noinput --rank=2 "*) shift 3; exec "$@" ;;
    "run "*) cat errors >&2; exit "$(cat status)" ;;
    *) exit 1 ;;
esac
"""


def answer(**texts):
    for name, text in texts.items():
        Path(name).write_text(f"{text}\n", encoding="utf-8")


@pytest.fixture(autouse=True)
def instance(clean, monkeypatch):
    """Three nodes of eight cores, none of which is this machine."""
    os.mkdir("bin")
    Path("bin/flux").write_text(FLUX)
    Path("bin/flux").chmod(0o755)
    answer(R=RESOURCES["plain"], overlay="full", up="0-2")
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=os.pathsep)
    monkeypatch.setenv("FLUX_URI", f"local://{os.getcwd()}/local-0")
    monkeypatch.setenv("MPIRUN_KIT_LAUNCHER", "flux")


@pytest.mark.parametrize(
    ("record", "hosts", "end"),
    [
        ("plain", [("n1", 0, 8, None), ("n2", 1, 8, None), ("n3", 2, 8, None)], None),
        ("with GPUs", [("n1", 0, 8, 4), ("n2", 1, 8, 4), ("n3", 2, 8, 4)], None),
        ("a job of ten minutes", [("n1", 0, 6, 2), ("n2", 1, 6, 2)], 1798879823.8668041),
    ],
)
def test_the_nodes_and_the_end(record, hosts, end):
    answer(R=RESOURCES[record])
    job = plan(mpi("a")).details.layout.allocation
    assert job.scheduler == "flux"
    assert [(host.name, host.component, host.cpus, host.gpus) for host in job.hosts] == hosts
    assert Flux().end_time(os.environ) == end


def test_the_nodes_are_asked_for_once_and_the_end_each_time():
    assert Flux().read(os.environ) == Flux().read(os.environ)
    assert lines_of("asked") == ["kvs get resource.R"]
    answer(R=RESOURCES["a job of ten minutes"])
    assert Flux().end_time(os.environ) == 1798879823.8668041


def test_an_instance_that_does_not_answer_is_named():
    os.remove("R")
    with pytest.raises(MPIEnvironmentInvalid, match=r"FLUX_URI=local://.*kvs get resource.R' does not give its nodes"):
        plan(mpi("a"))


def test_lost_nodes():
    assert Flux().lost_hosts(os.environ) == []
    assert lines_of("asked") == ["overlay status --summary"]
    answer(overlay="degraded", up="0-1")
    assert Flux().lost_hosts(os.environ) == ["n3"]
    os.remove("up")
    assert Flux().lost_hosts(os.environ) == []


def test_a_launch_that_needs_a_lost_node_is_refused(kit):
    answer(overlay="degraded", up="0-1")
    assert "has lost n3" in kit.cli("run", "-n", 24, "true", expect=2).stderr


def test_an_mpiexec_reaches_other_nodes_through_flux():
    script = Flux().route(Facts(os.environ, "flux"), (), False).remote_shell
    assert script in plan(mpi("a") * 24, launcher="hydra").files.values()
    Path("rsh").write_text(script)
    assert execute(["sh", "rsh", "-x", "n3", "echo", "'a  b';", "exit 3"], expect=3).stdout == "a  b\n"
    execute(["sh", "rsh", "n9", "true"], expect=255)


def test_flux_run_is_chosen_inside_an_instance_only():
    assert FluxRun().detect(Facts(os.environ, "flux")).score > 0
    assert FluxRun().detect(Facts(os.environ, "local")).score == 0


def options(planned):
    """Those between the name of the job and the program."""
    words = planned.argv[7:]
    return " ".join(words[: next(at for at, word in enumerate(words) if word.startswith("/"))])


BY_RANKS = "--exclusive -o cpu-affinity=off -o gpu-affinity=off"
LINES = {
    "plain": (mpi("a") * 16, "--nodes=2 --ntasks=16 --cores-per-task=1 -o cpu-affinity=per-task"),
    "threads": (openmp(mpi("a"), 4) * 4, "--nodes=2 --ntasks=4 --cores-per-task=4 -o cpu-affinity=per-task"),
    "uneven": (
        mpi("a") * 18,
        f"--nodes=3 --ntasks=18 --taskmap=manual:[[0,2,8,1],[2,1,2,1]] {BY_RANKS} --requires=rank:0,1,2",
    ),
    "mixed": (
        mpi("a") * 3 + openmp(mpi("b"), 4) * 3,
        f"--nodes=2 --ntasks=6 --taskmap=manual:[[0,1,4,1],[1,1,2,1]] {BY_RANKS} --requires=rank:0,1",
    ),
}


@pytest.mark.parametrize("name", LINES)
def test_the_line(name):
    job, expected = LINES[name]
    planned = plan(job)
    assert " ".join(planned.argv[:7]).startswith(
        "flux run -o exit-timeout=none -o exit-on-error --job-name=mpirun_kit."
    )
    assert options(planned) == expected


def test_the_line_for_gpus():
    answer(R=RESOURCES["with GPUs"])
    assert options(plan(mpi("a").gpus(2) * 4)) == (
        "--nodes=2 --ntasks=4 --cores-per-task=1 -o cpu-affinity=per-task --gpus-per-task=2 -o gpu-affinity=per-task"
    )


def test_each_rank_of_a_mixed_line_picks_its_program_and_threads():
    say = mpi("sh")["-c", 'echo "$0 $OMP_NUM_THREADS"']
    planned = plan(say["atm"] * 3 + openmp(say["ocn"], 4) * 3)
    for path, text in planned.files.items():
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(text)
    seen = [execute(planned.argv[-3:], env={**os.environ, "FLUX_TASK_RANK": str(rank)}).stdout for rank in range(6)]
    assert seen == ["atm 1\n"] * 3 + ["ocn 4\n"] * 3


def test_local_options_hold_for_the_whole_line():
    assert "cpu-affinity=per-task" not in plan(mpi("a").addlocalopts("-ocpu-affinity=off") * 2).argv
    with pytest.raises(Unsupported, match="local options cannot differ"):
        plan(mpi("a").addlocalopts("--cwd=/usr") + mpi("b"))


SIGNS = {
    "exit 3": [Sign("exit status", 1, "n2", 3)],
    "segfault": [Sign("signal", 1, "n2", -signal.SIGSEGV)],
    "SIGKILL": [Sign("signal", 1, "n2", -signal.SIGKILL)],
    "time limit": [Sign("wall clock")],
    "node failure": [Sign("lost node", host="n3")],
    "cancel": [],
    "no such program": [],
}


@pytest.mark.parametrize("name", {**ERRORS, **SIGNS})
def test_a_failure_is_read(name):
    assert list(FluxRun().read_failure("\n".join(ERRORS[name]))) == SIGNS[name]


@pytest.mark.parametrize(
    ("name", "status", "failure"),
    [
        ("exit 3", 3, "1 n2 exit status"),
        ("segfault", 139, "1 n2 signal"),
        ("time limit", 142, "None None wall clock"),
        ("node failure", 1, "None n3 lost node"),
    ],
)
def test_a_failure_reaches_the_caller(kit, name, status, failure):
    answer(errors="\n".join(ERRORS[name]), status=status)
    code = """
        from mpirun_kit import *
        try:
            checkrun(mpi("true").rpn(1) * 3)
        except ExitStatusException as error:
            print(*error.failure[1:])
    """
    assert kit.script(code).stdout == f"{failure}\n"
