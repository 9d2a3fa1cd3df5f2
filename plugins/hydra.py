"""Hydra, the ``mpiexec`` of MPICH and of Intel MPI."""

import os
import signal
import stat
from collections.abc import Mapping
from dataclasses import replace

from mpirun_kit.plugin import Detection, Enclosing, Facts, Launcher, Line, Request, Sign, hookimpl, term

_MAX_INLINE_HOSTS = 64
_CHOICES_OF_ROUTE = (
    "HYDRA_BOOTSTRAP",
    "HYDRA_BOOTSTRAP_EXEC",
    "HYDRA_LAUNCHER",
    "HYDRA_LAUNCHER_EXEC",
    "I_MPI_HYDRA_BOOTSTRAP",
    "I_MPI_HYDRA_BOOTSTRAP_EXEC",
)


class Hydra(Launcher):
    """The mpiexec of MPICH and of Intel MPI."""

    name = "hydra"
    rank_variable = "PMI_RANK"
    size_variable = "PMI_SIZE"
    aliases = ("mpich", "impi")
    offers = ("placement", "binding", "label_io")  # under Slurm it numbers its daemons in the job's order
    launch_variables = ("PMI_", "HYDI_", "MPI_LOCAL*", "I_MPI_INFO_", "MPIR_CVAR_CH3_INTERFACE_HOSTNAME")
    own_variables = (*launch_variables, "HYDRA_", "I_MPI_PIN*")
    stdin_limit = 32_768  # it ends the launch when a pipe's 64 kB are unread
    passes_on = (signal.SIGUSR1, signal.SIGTERM)  # SIGUSR2 kills it
    placing_options = ("-bind-to", "-map-by", "-binding", "-membind", "-gpus-per-proc")
    failure_marks = ("APPLICATION TIMED OUT",)  # on standard output, so it is heard only where the two are merged
    lost_daemon_marks = ("assert (!closed) failed",)
    signals_children = True

    def read_failure(self, text: str) -> list[Sign]:
        return [Sign("wall clock")] if "APPLICATION TIMED OUT" in text else []

    def enclosing(self, environ: Mapping[str, str]) -> Enclosing | None:
        if (found := super().enclosing(environ)) is None:
            return None
        try:
            return replace(found, connected=stat.S_ISSOCK(os.fstat(int(environ["PMI_FD"])).st_mode))
        except (KeyError, ValueError, OSError):
            return found

    def detect(self, facts: Facts) -> Detection:
        return Detection.of(facts.mpiexec("hydra", "intel"), "the mpiexec of MPICH or Intel MPI")

    def render(self, request: Request) -> Line:
        line, layout = Line(request), request.layout
        intel = request.program is not None and request.program.flavour == "intel"
        # It goes on when a rank fails on another node, or outside MPI.
        line.tune_wrapper(patience=None if line.given("-disable-auto-cleanup") else 1)
        line.refuse_mpi(lambda library: library.family == "openmpi", self.mismatch_cure)
        if request.label:
            line.option("-prepend-rank", why=term("label_io"))
        if not layout.allocation.local:
            hosts = [f"{name}:{ranks}" for name, ranks in line.hosts_with_room()]
            if len(hosts) <= _MAX_INLINE_HOSTS and not intel:  # Intel's -hosts ignores the counts
                line.option("-hosts", ",".join(hosts), why="the ranks on each node", kind="fixed")
            else:
                listing = line.file("hosts", "\n".join([*hosts, ""]))
                line.option("-machinefile", listing, why="the ranks on each node", kind="fixed")
            _route(line, intel)
        cpus = layout.common("cpus")
        native = request.binding != "none" and request.plain_nodes and cpus is not None and not intel
        native = native and not request.may_spawn()  # with -bind-to, its proxy fails at MPI_Comm_spawn
        if native:
            line.option("-bind-to", f"core:{cpus}", why="each rank keeps to its own CPUs")
        elif intel:
            line.setenv("I_MPI_PIN", "off", "Intel MPI would divide the node evenly, whatever the layout")
        for index, group in enumerate(layout.groups):
            if index:
                line.separator()
            line.option("-n", group.ranks, why="the number of ranks", kind="fixed")
            line.program(group, pin=request.binding != "none" and not native)
        return line


def _route(line: Line, intel: bool) -> None:
    route, request = line.route(with_this_host=True), line.request
    settings = request.variables().keys() - route.environ.keys()
    if not settings.isdisjoint(_CHOICES_OF_ROUTE) or line.given("-launcher", "-bootstrap", "-launcher-exec"):
        line.rank_steps += route.over_ssh
    elif route.remote_shell:
        why = "the scheduler starts the daemons, so no ssh is needed"
        line.option("-bootstrap", "rsh", why=why)
        line.option("-bootstrap-exec", line.file("remote_shell", route.remote_shell), why=why)
    elif route.native and (intel or route.native == "ssh"):  # given hosts, Intel MPI would fall back to ssh
        line.option("-bootstrap", route.native, why="how the daemons are started")


@hookimpl
def mpirun_kit_launchers() -> list[Launcher]:
    return [Hydra()]
