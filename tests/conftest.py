"""Every test runs in an empty folder, with no scheduler, site or launcher named."""

import os
import shutil
import signal

import pytest
from hypothesis import HealthCheck, settings
from support import machines

from mpirun_kit import errors
from mpirun_kit.cluster.plugin_api.registry import registry

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Under nohup or & these are ignored, and the programs that tests signal would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

_OUTSIDE = (
    "SLURM_",
    "PBS_",
    "FLUX_",
    "OMP_",
    "PRODUTIL_",
    "TOTAL_TASKS",
    "NCPUS",
    "MPIRUN_KIT_",
    "MACHINE",
    "CUDA_VISIBLE",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"cluster", "gpu_lab"} & set(item.fixturenames):
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def clean(tmp_path, tmp_path_factory, monkeypatch):
    for name in list(os.environ):
        if name.startswith(_OUTSIDE):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / ".config"))
    monkeypatch.setenv("MPIRUN_KIT_CLAIMS", str(tmp_path_factory.mktemp("claims")))  # tests run side by side
    monkeypatch.chdir(tmp_path)
    errors._shown.clear()


@pytest.fixture
def own_plugins():
    """For a test that registers plugins."""
    registry.cache_clear()
    yield
    registry.cache_clear()


@pytest.fixture(
    params=[pytest.param(name, marks=() if name == "mpich" else pytest.mark.slow) for name in machines.MPIS]
)
def mpi_install(request):
    """Each MPI in turn. The README's command takes only the one that it installs."""
    return machines.install(request.param)


@pytest.fixture
def kit():
    """The interpreter that runs the tests, whatever its MPI."""
    return machines.THIS


@pytest.fixture
def any_mpi():
    return machines.any_install()


@pytest.fixture(scope="session")
def cluster():
    with machines.Lab() as lab:
        yield lab


@pytest.fixture
def lab(cluster):
    """A three-node Slurm cluster with all its nodes up and no jobs."""
    cluster.up()
    yield cluster
    cluster.cancel_all()


@pytest.fixture
def pals(tmp_path, monkeypatch):
    """A PBS job on four nodes of eight CPUs, with the stand-in for PALS first on PATH."""
    folder = tmp_path / "pals-bin"
    folder.mkdir()
    shutil.copy(machines.SUPPORT / "pals" / "mpiexec", folder)
    (tmp_path / "nodefile").write_text("".join(f"nid{n}\n" * 8 for n in range(1, 5)))
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PBS_NODEFILE", str(tmp_path / "nodefile"))
    monkeypatch.setenv("PRODUTIL_RUN_NODESIZE", "8")
    return folder


@pytest.fixture
def slurm_job(monkeypatch):
    """The variables of a Slurm job on four nodes of eight CPUs. It is for planning only."""
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n[1-4]")
    monkeypatch.setenv("SLURM_JOB_CPUS_PER_NODE", "8(x4)")
    monkeypatch.setenv("MPIRUN_KIT_LAUNCHER", "slurm_srun")


@pytest.fixture
def hydra(monkeypatch):
    """Launches of this process go to MPICH's mpiexec."""
    mpich = machines.install("mpich")
    monkeypatch.setenv("PATH", os.path.dirname(mpich.tool("mpiexec")) + os.pathsep + os.environ["PATH"])
    monkeypatch.setenv("MPIRUN_KIT_LAUNCHER", "hydra")
