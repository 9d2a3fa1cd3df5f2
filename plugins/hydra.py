"""Hydra, the ``mpiexec`` of MPICH and of Intel MPI."""

from __future__ import annotations

from mpirun_kit.plugin import Detection, Facts, Launcher, Line, Request, hookimpl

_MAX_INLINE_HOSTS = 64


class Hydra(Launcher):
    name = "hydra"
    rank_variable = "PMI_RANK"
    offers = ("label_io",)

    def detect(self, facts: Facts) -> Detection:
        return Detection.of(facts.mpiexec("hydra", "intel"), "the mpiexec of MPICH or Intel MPI")

    def render(self, request: Request) -> Line:
        line, layout = Line(request), request.layout
        scheduler = layout.allocation.scheduler
        intel = request.program is not None and request.program.flavour == "intel"
        if request.label:
            line.option("-prepend-rank", why="label_io")
        if scheduler != "local" or layout.allocation.imagined:
            hosts = [f"{name}:{ranks}" for name, ranks in line.host_names()]
            if len(hosts) <= _MAX_INLINE_HOSTS and not intel:  # Intel's -hosts ignores the counts
                line.option("-hosts", ",".join(hosts), why="the ranks on each node", kind="fixed")
            else:
                listing = line.file("hosts", "\n".join([*hosts, ""]))
                line.option("-machinefile", listing, why="the ranks on each node", kind="fixed")
        if scheduler == "slurm" and intel and "I_MPI_HYDRA_BOOTSTRAP" not in request.facts.environ:
            line.option("-bootstrap", "slurm", why="given hosts, Intel MPI would fall back to ssh")
        if scheduler == "slurm" and request.overlap:
            line.setenv("SLURM_OVERLAP", 1, "other steps share these nodes")
        cpus = layout.common("cpus")
        native = request.binding != "none" and request.plain_nodes and cpus is not None and not intel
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


@hookimpl
def mpirun_kit_launchers() -> list[Launcher]:
    return [Hydra()]
