"""Every cause under every launcher, launches side by side, and signals, where the default tests have a sample."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest
from support import failures, hangs, together
from support.machines import install, intel_with, lines_of, signal_tree, until
from support.schedulers import flux_instance

TABLES = pytest.mark.parametrize("ways", [failures.CAUSES, failures.FORTRAN_CAUSES], ids=["c", "fortran"])


@TABLES
@pytest.mark.parametrize("others", ["sleep", "talk"])
def test_under_an_mpiexec(mpi_install, lab, others, ways):
    for cell in failures.table(mpi_install, mpi_install.launcher, lab.salloc(), ways, others):
        failures.assert_named(cell)


@TABLES
def test_on_one_machine(mpi_install, ways):
    for cell in failures.table(mpi_install, mpi_install.launcher, (), ways):
        failures.assert_named(cell, host=os.uname().nodename)


@TABLES
@pytest.mark.parametrize("others", ["sleep", "talk"])
def test_under_srun(mpi_install, lab, others, ways):
    if mpi_install.name == "openmpi5":  # whose messages only its own mpiexec prints, so that it seems to be an abort
        ways = [how for how in ways if how != "mistake"]
    for cell in failures.table(mpi_install, "slurm_srun", lab.salloc(), ways, others):
        failures.assert_named(cell)


@TABLES
@pytest.mark.parametrize("library", ["mpich", "openmpi4"])
def test_under_flux(library, ways):
    for cell in failures.table(install(library), "flux", flux_instance(), ways, "talk"):
        failures.assert_named(cell)


@TABLES
@pytest.mark.parametrize("others", ["sleep", "talk"])
def test_under_the_stand_in_for_pals(pals, monkeypatch, others, ways):
    monkeypatch.setenv("PALS_STAND_IN_PMI", "1")
    for cell in failures.table(install("mpich"), "pals", (), ways, others):
        failures.assert_named(cell, host="nid2")


@TABLES
@pytest.mark.parametrize("others", ["sleep", "talk"])
def test_intel_mpi_on_slurms_own_pmi_library(lab, others, ways):
    """No wrapper can follow it, as none can Cray's."""
    for cell in failures.table(intel_with("libpmi.so.0"), "slurm_srun", lab.salloc(), ways, others):
        failures.assert_named(cell)


def test_intel_mpi_on_slurms_pmi_2_library(lab):
    for cell in failures.table(intel_with("libpmi2.so.0"), "slurm_srun", lab.salloc(), ["stop", "before_init"]):
        failures.assert_named(cell)


REPORT = """
    def report(job):
        try:
            checkrun(job, timeout=150)
        except ExitStatusException as error:
            print(json.dumps([type(error).__name__, *error.failure, str(error).splitlines()[0]]), flush=True)
"""


def test_flux_goes_on_after_an_early_success_and_the_kit_does_not():
    text = "    report(mpi('true') + mpi('sleep')[200] + mpi('sh')['-c', 'sleep 2; exit 3'])"
    done = install("mpich").script(together.PRELUDE + REPORT + text, via=flux_instance())
    assert json.loads(done.stdout)[:5] == ["ExitStatusException", "sh", 2, "n1", "exit status"]


@pytest.mark.parametrize(
    ("library", "launcher", "limit"),
    [
        ("openmpi4", "openmpi", "env(MPIEXEC_TIMEOUT=2)"),
        ("openmpi5", "openmpi", "env(MPIEXEC_TIMEOUT=2)"),
        ("mpich", "flux", ""),
    ],
)
def test_a_launchers_own_time_limit(library, launcher, limit):
    job = f"mpirun(mpi('sleep')[200] * 2).{limit}" if limit else "mpi('sleep')[200].addlocalopts('--time-limit=2s')"
    via = flux_instance() if launcher == "flux" else ()
    done = install(library).script(f"{together.PRELUDE}{REPORT}    report({job})", via=via)
    expected = ["ExitStatusException", None, None, None, "wall clock", "The launch reached its time limit."]
    assert json.loads(done.stdout.splitlines()[-1]) == expected


LOSES_A_NODE = """
    report(ranks("first", until="never") * 24)
    checkrun(ranks("next") * 16, timeout=100)
    print(json.dumps(hosts("next")))
"""


def assert_n2_was_lost(printed):
    lines = printed.replace("\0", "").splitlines()  # Open MPI 5 ends a message with one
    failure, hosts = (json.loads(line) for line in lines if line.startswith(('["', '{"')))
    assert failure == ["ExitStatusException", None, None, "n2", "lost node", "The node n2 was lost."], printed
    assert hosts == {"n1": 8, "n3": 8}


@pytest.mark.parametrize(
    ("library", "launcher"),
    [("mpich", "slurm_srun"), ("mpich", "hydra"), ("openmpi4", "openmpi"), ("openmpi5", "openmpi")],
)
def test_a_lost_node_is_named_and_the_next_launch_uses_the_rest(lab, library, launcher):
    python = install(library)
    Path("script.py").write_text(f"if True:{together.PRELUDE}{REPORT}{LOSES_A_NODE}")
    job = lab.sbatch(python, f"{python.python} script.py", env={"MPIRUN_KIT_LAUNCHER": launcher})
    until(lambda: len(lines_of("first.hosts")) == 24)
    lab.kill("n2")
    status, log = lab.outcome(job, timeout=200)
    assert status == 0, log
    assert_n2_was_lost(log)


def test_a_lost_node_under_flux():
    mpich = install("mpich")
    Path("script.py").write_text(f"if True:{together.PRELUDE}{REPORT}{LOSES_A_NODE}")
    with open("log", "w") as log, mpich.start(mpich.python, "script.py", via=flux_instance(), stdout=log) as instance:
        until(lambda: len(lines_of("first.hosts")) == 24)
        ours = psutil.Process(instance.pid).children(recursive=True)
        [broker] = [
            each for each in psutil.process_iter(["name"]) if each.info["name"] == "flux-broker-1" and each in ours
        ]
        signal_tree(broker, signal.SIGKILL)
        instance.wait(200)
    assert_n2_was_lost(Path("log").read_text())


def test_launches_take_what_is_free_under_flux():
    together.assert_launches_take_what_is_free(install("mpich"), "flux", flux_instance(), "It waits for room")


@pytest.mark.parametrize("library", ["openmpi4", "openmpi5"])
def test_launches_take_what_is_free_under_open_mpi(lab, library):
    together.assert_launches_take_what_is_free(install(library), "openmpi", lab.salloc(), "as it would alone")


def test_a_checkpoint_under_flux():
    together.assert_a_coupled_model_checkpoints(install("mpich"), "flux", flux_instance())


def test_signals_under_flux():
    together.assert_signals_arrive(install("mpich"), "flux", flux_instance())


@pytest.mark.parametrize("library", ["openmpi4", "openmpi5"])
def test_signals_across_nodes_under_open_mpi(lab, library):
    together.assert_signals_arrive(install(library), "openmpi", lab.salloc())


@pytest.mark.parametrize("how", ["message", "read"])
def test_a_fortran_hang_under_flux(how):
    hangs.assert_the_odd_rank_is_named(install("mpich"), "flux", flux_instance(), how)
