"""Open MPI's ``mpiexec``, versions 4 and 5."""

from __future__ import annotations

import re

from mpirun_kit.plugin import Detection, Facts, Launcher, Line, Request, hookimpl

_MAX_INLINE_HOSTS = 64
_NODE_OWN = re.compile(r"(OMPI|PMIX|PRTE|PBS)_.*|HOST(NAME)?|PWD|OLDPWD|SHLVL|_|.*\W.*")


class OpenMpi(Launcher):
    name = "openmpi"
    rank_variable = "OMPI_COMM_WORLD_RANK"
    offers = ("label_io",)

    def detect(self, facts: Facts) -> Detection:
        return Detection.of(facts.mpiexec("openmpi"), "Open MPI's mpiexec")

    def render(self, request: Request) -> Line:
        line, layout = Line(request), request.layout
        scheduler = layout.allocation.scheduler
        if request.facts.root:
            line.option("--allow-run-as-root", why="the user is root")
        if request.label:
            line.option("--tag-output", why="label_io")
        several = scheduler != "local" or layout.allocation.imagined
        if several:
            _hosts(line)
        if request.overlap and scheduler == "slurm":
            line.setenv("SLURM_OVERLAP", 1, "other steps share these nodes")
        # Mapping and binding options hold for the whole launch, whichever group they are written in.
        cpus = layout.common("cpus")
        block = layout.groups[0].block if len(layout.groups) == 1 else None
        native = request.binding != "none" and request.plain_nodes and cpus is not None and bool(block or not several)
        if native:
            order = f"ppr:{block}:node" if several else "slot"
            line.option("--map-by", f"{order}:PE={cpus}", why="ranks in order, each with its CPUs")
            line.option("--bind-to", "core", why="each rank keeps to its own CPUs")
        else:
            # Once it may oversubscribe, version 5 ignores the count given for each host.
            order = "slot:NOOVERSUBSCRIBE" if several else "slot:OVERSUBSCRIBE"
            line.option("--map-by", order, why="ranks in order; the layout has counted the CPUs")
            if several:
                line.setenv("OMPI_MCA_rmaps_base_oversubscribe", 0, "version 4 refuses to be told both")
            line.option("--bind-to", "none", why="Open MPI would put all of a rank's threads on one core")
        if scheduler not in ("local", "slurm"):
            names = [name for name in {**request.facts.environ, **request.environ} if not _NODE_OWN.fullmatch(name)]
            line.setenv("OMPI_MCA_mca_base_env_list", ";".join(names), "ranks on other nodes get the environment")
        for index, group in enumerate(layout.groups):
            if index:
                line.separator()
            line.option("-n", group.ranks, why="the number of ranks", kind="fixed")
            line.program(group, pin=request.binding != "none" and not native)
        return line


def _hosts(line: Line) -> None:
    hosts, why = line.host_names(), "the ranks on each node"
    if len(hosts) <= _MAX_INLINE_HOSTS:
        line.option("--host", ",".join(f"{name}:{ranks}" for name, ranks in hosts), why=why, kind="fixed")
    else:
        listing = line.file("hosts", "".join(f"{name} slots={ranks}\n" for name, ranks in hosts))
        line.option("--hostfile", listing, why=why, kind="fixed")


@hookimpl
def mpirun_kit_launchers() -> list[Launcher]:
    return [OpenMpi()]
