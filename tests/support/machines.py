"""The real MPIs and the real Slurm that tests run on.

MPIRUN_KIT_TEST_PYTHONS lists interpreters that have the kit and one MPI each, as name=path,name=path. Without it the
running interpreter stands for whichever MPI it has. What is missing is a skip, or with
MPIRUN_KIT_TEST_STRICT a failure.
"""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parent.parent
BUILDS = Path(os.environ.get("MPIRUN_KIT_TEST_BUILDS", "/opt"))  # MPIs with Fortran's bindings, each in its folder
_STRICT = bool(os.environ.get("MPIRUN_KIT_TEST_STRICT"))
_PYTHONS = dict(pair.split("=") for pair in os.environ.get("MPIRUN_KIT_TEST_PYTHONS", "").split(",") if pair)
MPIS = list(dict.fromkeys(["mpich", "openmpi4", "openmpi5", *_PYTHONS]))


def missing(reason):
    (pytest.fail if _STRICT else pytest.skip)(reason)


def needs(*programs):
    for program in programs:
        if not shutil.which(program, path=os.environ["PATH"] + ":/usr/sbin"):
            missing(f"{program} is not installed")


@contextlib.contextmanager
def started(argv, **options):
    """A process that does not outlive the block, nor do its descendants."""
    options = {"stdin": subprocess.DEVNULL, "text": True, **options}
    with subprocess.Popen(list(map(str, argv)), **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    signal_tree(psutil.Process(process.pid), signal.SIGKILL)


def execute(argv, expect=0, timeout=120, input=None, **options):
    pipe = subprocess.PIPE
    with started(argv, stdin=pipe, stdout=pipe, stderr=pipe, errors="surrogateescape", **options) as process:
        out, err = process.communicate(input, timeout)
    assert expect is None or process.returncode == expect, f"status {process.returncode}\n{out[-3000:]}\n{err[-6000:]}"
    return subprocess.CompletedProcess(argv, process.returncode, out, err)


@dataclass(frozen=True)
class Install:
    """An interpreter with the kit. Its venv is never activated."""

    name: str
    python: str
    variables: tuple = ()

    @property
    def launcher(self):
        return "openmpi" if self.name.startswith("openmpi") else "hydra"

    def tool(self, name):
        beside = Path(self.python).parent / name
        return str(beside) if beside.exists() else shutil.which(name, path=self.env()["PATH"])

    def env(self, **more):
        others = {str(Path(python).parent) for python in (*_PYTHONS.values(), sys.executable)}
        path = os.pathsep.join(folder for folder in os.environ["PATH"].split(os.pathsep) if folder not in others)
        env = {"PATH": path, "OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        env |= {"OMPI_MCA_pml": "ob1", "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}
        env |= {"OMPI_MCA_rmaps_base_oversubscribe": "1"}
        if self.name == "intel":
            prefix = Path(self.python).parent.parent
            env |= {"FI_PROVIDER_PATH": f"{prefix}/lib", "I_MPI_ROOT": str(prefix), **dict(self.variables)}
        return {**os.environ, **env, **{key: str(value) for key, value in more.items()}}

    def run(self, *argv, via=(), env=None, **options):
        return execute([*via, *argv], env=self.env(**env or {}), **options)

    def cli(self, *words, **options):
        return self.run(self.tool("mpirun-kit"), *words, **options)

    def script(self, text, *args, **options):
        Path("script.py").write_text(textwrap.dedent(text))
        return self.run(self.python, "script.py", *args, **options)

    def start(self, *argv, via=(), env=None, **options):
        return started([*via, *argv], env=self.env(**env or {}), **options)

    @functools.cache  # noqa: B019
    def compiled(self):
        """The C program that uses MPI and OpenMP."""
        if not self.tool("mpicc") or not shutil.which("cc"):
            missing(f"{self.name} has no mpicc")
        target = Path(_builds.name) / f"report-{self.name}"
        library = Path(self.python).parent.parent / "lib"
        words = "-fopenmp", SUPPORT / "report.c", "-o", target, f"-Wl,-rpath,{library}"
        self.run(self.tool("mpicc"), *words, env={"I_MPI_ROOT": library.parent})
        return target

    @functools.cache  # noqa: B019
    def compiled_fortran(self, name="failing"):
        """The MPIs on PyPI have no bindings for Fortran, so those of another build are used."""
        needs("gfortran")
        target = Path(_builds.name) / f"{name}-{self.name}"
        words = "-w", "-g", "-J", _builds.name, SUPPORT / f"{name}.f90", "-o", target, "-Wl,--as-needed"
        prefix = Path(self.python).parent.parent if self.name == "intel" else BUILDS / self.name
        library = "mpi_mpifh" if self.launcher == "openmpi" else "mpifort"
        if (prefix / "lib" / f"lib{library}.so").exists():
            options = f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", f"-l{library}", "-lmpi"
            execute(["gfortran", *words, *options])
        elif self.name == "openmpi4" and self.tool("mpif90"):
            self.run(self.tool("mpif90"), *words)
        else:
            missing(f"there is no {self.name} with Fortran's bindings in {prefix}; .ci/run shows how to get one")
        return target


THIS = Install("this", sys.executable)
_builds = tempfile.TemporaryDirectory()


@functools.cache
def _own_mpi():
    mpiexec = THIS.tool("mpiexec")
    banner = (
        subprocess.run([mpiexec, "--version"], capture_output=True, text=True, timeout=60).stdout if mpiexec else ""
    )
    signs = {"HYDRA": "mpich", "OpenRTE": "openmpi4", "Open MPI": "openmpi5"}
    return next((name for sign, name in signs.items() if sign in banner), "")


def install(name):
    if name in _PYTHONS:
        return Install(name, _PYTHONS[name])
    if name != _own_mpi():
        missing(f"{name} is not installed; name an interpreter that has it in MPIRUN_KIT_TEST_PYTHONS")
    return Install(name, sys.executable)


def intel_with(library):
    """Intel MPI on one of Slurm's PMI libraries, from a venv that has the kit, impi-rt and impi-devel."""
    python, found = BUILDS / "intel/bin/python", list(Path("/usr/lib").glob(f"*/{library}"))
    if not (python.exists() and found):
        missing(f"this needs Intel MPI in {python.parent.parent}, and Slurm's {library}")
    variables = {"I_MPI_PMI_LIBRARY": str(found[0]), "FI_PROVIDER": "tcp"}
    variables["LD_LIBRARY_PATH"] = f"{python.parent.parent}/lib:{found[0].parent}/slurm-wlm"
    variables["IPATH_NO_BACKTRACE"] = "1"  # a provider of libfabric would turn SIGSEGV into a status of 1
    return Install("intel", str(python), tuple(variables.items()))


def any_install():
    return install(next(iter(_PYTHONS), None) or _own_mpi() or "mpich")


def needs_root(what):
    if os.geteuid() != 0 or subprocess.run(["unshare", "--net", "true"], check=False).returncode:
        missing(f"{what} needs root, to make namespaces")


class Lab:
    """Three Slurm nodes of eight advertised CPUs, in network namespaces of their own."""

    script = SUPPORT / "slurm-lab"
    programs = ("slurmctld", "slurmd", "srun", "munged", "ip")

    def __init__(self, **settings):
        self._settings, self._crashed = settings, False

    def __enter__(self):
        needs(*self.programs)
        needs_root(self.script.name)
        self.folder = tempfile.mkdtemp(prefix="mklab", dir="/tmp")
        os.chmod(self.folder, 0o755)
        return self

    def __exit__(self, *_):
        self._do("down")
        shutil.rmtree(self.folder)

    def _do(self, verb, *words):
        env = {**os.environ, **self._settings}
        subprocess.run(
            [self.script, verb, self.folder, *words],
            check=True,
            timeout=200,
            env=env,
            cwd="/",
            stdout=subprocess.DEVNULL,
        )

    def up(self):
        self._do("up")

    def kill(self, host):
        self._crashed = True
        self._do("kill", host)

    @property
    def login(self):
        return (self.script, "run", self.folder)

    def on(self, host):
        return (self.script, "on", self.folder, host)

    def salloc(self, *card):
        return (*self.login, "salloc", "--quiet", *(card or ("-N3", "--exclusive")))

    def sbatch(self, install, command, *card, env=None):
        """Submit shell text. Its output goes to job.N.log, and its status to job.N.status."""
        text = f"#!/bin/sh\ntrap : TERM\n{command}\n"
        text += "echo $? > job.$SLURM_JOB_ID.tmp; mv job.$SLURM_JOB_ID.tmp job.$SLURM_JOB_ID.status\n"
        words = ("sbatch", "--parsable", "--output=job.%j.log", *(card or ("-N3", "--exclusive", "--no-kill")))
        return install.run(*words, via=self.login, input=text, env=env).stdout.strip()

    def outcome(self, job, timeout=150):
        status, log = Path(f"job.{job}.status"), Path(f"job.{job}.log")
        until(status.exists, timeout, lambda: log.read_text() if log.exists() else "no log")
        return int(status.read_text()), log.read_text()

    def cancel_all(self):
        if self._crashed:  # Slurm may be slow to take a node back, so the next test gets a new cluster
            self._crashed = False
            self._do("down")
            return
        execute([*self.login, "scancel", "--quiet", "--partition=lab"], expect=None)
        until(lambda: not execute([*self.login, "squeue", "--noheader"]).stdout, 90)


@contextlib.contextmanager
def lab_on_disk(*disk):
    """A cluster of its own, whose shared folder behaves like NFS or Lustre. The block runs in that folder."""
    needs("gcc", "pkg-config", "fusermount3")
    home = os.getcwd()
    with Lab() as lab:
        try:
            execute([SUPPORT / "disk-lab", "up", lab.folder, *disk])
            lab.up()
            os.chdir(Path(lab.folder, "shared"))
            yield lab
        finally:
            os.chdir(home)
            execute([Lab.script, "down", lab.folder])
            execute([SUPPORT / "disk-lab", "down", lab.folder])


def until(condition, timeout=60, explain=str):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting. {explain()}"
        time.sleep(0.02)
    return result


def processes_here(folder=None):
    """Living processes, other than this one, whose directory is the test's.

    Any of them may end at once, and psutil's methods then raise. So choose among them by what is read here:
    ``words``, ``state``, ``parent_pid`` and ``variables``.
    """
    folder = str(folder or os.getcwd())
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid == os.getpid() or not (process.cwd() + "/").startswith(folder + "/"):
                continue
            process.words = process.cmdline()
            process.variables = process.environ()
            process.parent_pid = process.ppid()
            process.state = process.status()
            if process.state != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def signal_tree(root, number):
    """Signal a process and its descendants, of which some may end meanwhile."""
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def assert_nothing_left(timeout=30):
    until(lambda: not processes_here(), timeout, lambda: str([p.words for p in processes_here()]))


def lines_of(path):
    return Path(path).read_text().splitlines() if os.path.exists(path) else []
