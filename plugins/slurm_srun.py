"""Slurm's ``srun``. Several programs run by ``--multi-prog``, since heterogeneous steps cannot share a node."""

from __future__ import annotations

import itertools
import shlex

from mpirun_kit.plugin import Detection, Facts, Group, Host, Launcher, Line, Request, Unsupported, hookimpl

_MAX_FILE = 60_000  # of a --multi-prog file, before Slurm 25.05
_INHERITED = ("SLURM_NTASKS_PER_NODE", "SLURM_DISTRIBUTION", "SLURM_HOSTFILE", "SLURM_HINT", "SLURM_CPU_BIND")


class Srun(Launcher):
    name = "slurm_srun"
    command = "srun"
    rank_variable = "SLURM_PROCID"
    scheduler = "slurm"
    offers = ("turbo", "label_io", "scheduler_distribution")
    forwards_limits = True

    def detect(self, facts: Facts) -> Detection:
        if (program := next(facts.find("srun"), None)) is None:
            return Detection.of(None, "srun")
        if facts.scheduler != "slurm":
            return Detection(0, "this is not a Slurm job", program)
        return Detection(100, "this is a Slurm job", program)

    def render(self, request: Request) -> Line:
        line, layout, groups = Line(request), request.layout, request.layout.groups
        if len({(group.options, group.turbo) for group in groups}) > 1:
            raise Unsupported(
                "srun takes one set of options for all programs, so local options and .turbo() cannot differ between "
                "groups. Apply them to the whole sum, or use an mpiexec (launcher='hydra' or 'openmpi')."
            )
        for name in _INHERITED[:3] if request.binding != "none" and not request.overlap else _INHERITED:
            if name in request.facts.environ:
                line.setenv(name, None, "the job's default would override the layout")
        _whole_launch(line, request)
        # With one -c for all, groups of different sizes take the nodes whole and pin themselves.
        whole = layout.common("cpus") is None or request.overlap
        pin = whole and request.binding != "none"
        gpus = layout.common("gpus") if not request.overlap else None
        words = [line.words(group, pin=pin, gpus=not gpus) for group in groups]
        parts = [list(hosts) for _, hosts in itertools.groupby(layout.hosts, key=lambda pair: pair[0].component)]
        heterogeneous = len(parts) > 1 or parts[0][0][0].component > 0
        for index, hosts in enumerate(parts):
            if index:
                line.separator(repeat_site_options=True)
            if heterogeneous:
                line.option(f"--het-group={hosts[0][0].component}", why="a component of the job", kind="fixed")
            _placement(line, request, hosts, index)
            _resources(line, request, whole, gpus)
            if len(groups) == 1:
                line.program(groups[0], pin=pin, gpus=not gpus)
            else:
                line.local_options(groups[0])
                _several(line, groups, words, heterogeneous)
        return line


def _whole_launch(line: Line, request: Request) -> None:
    facts = request.facts
    line.option("--export=ALL", why="ranks get the environment even after sbatch --export=NONE")
    line.option("--kill-on-bad-exit=1", why="a failed rank ends the launch, rather than leave the others waiting")
    if request.label:
        line.option("--label", why="label_io")
    if request.site.stack is not None:
        line.option("--propagate=ALL", why="ranks get the site's stack limit")
    unset = facts.slurm_config and facts.slurm_config.get("mpidefault", "none") == "none"
    if unset and facts.scheduler == "slurm" and not facts.environ.get("SLURM_MPI_TYPE") and not line.site_has("--mpi"):
        library = "SLURM_MPI_TYPE" not in request.environ and request.library()
        if library == "mpich" or (library == "openmpi" and facts.slurm_has_pmix()):
            why = f"the cluster has no default, and without this {library} makes each rank a world of its own"
            line.option(f"--mpi={'pmi2' if library == 'mpich' else 'pmix'}", why=why)


def _placement(line: Line, request: Request, hosts: list[tuple[Host, int]], index: int) -> None:
    counts, layout = [ranks for _, ranks in hosts], request.layout
    line.option(f"--ntasks={sum(counts)}", why="the number of ranks", kind="fixed")
    even = all(count == counts[0] for count in counts[:-1]) and counts[-1] <= counts[0]
    if even and layout.from_start and len({host.cpus for host in layout.allocation.hosts}) == 1:
        line.option(f"--nodes={len(hosts)}", why="the nodes that the ranks fill", kind="fixed")
        asked = any(group.per_node for group in layout.groups)
        if asked or counts[-1] == counts[0]:  # with a short last node, Slurm 22.05 warns of this option
            line.option(f"--ntasks-per-node={counts[0]}", why=".rpn()" if asked else "ranks on each node", kind="fixed")
        if request.distribution:
            line.option(f"--distribution={request.distribution}", why="scheduler_distribution", kind="fixed")
        elif counts[-1] != counts[0]:
            line.option(f"--distribution=plane={counts[0]}", why="full nodes first, not evened out", kind="fixed")
        return
    if request.distribution and not request.distribution.startswith("block"):
        raise Unsupported("scheduler_distribution needs the same number of ranks on each node. Use .rpn(), or drop it.")
    line.host_names()
    listing = line.file(f"hosts{index}", "".join(f"{host.name}*{ranks}\n" for host, ranks in hosts))
    line.option("--distribution=arbitrary", why="exact placement", kind="fixed")
    line.option(f"--nodelist={listing}", why="the host of each rank", kind="fixed")


def _resources(line: Line, request: Request, whole: bool, gpus: int | None) -> None:
    group, site = request.layout.groups[0], request.site
    if whole:
        line.option("--cpus-per-task=1", why="overrides the job's own; see --overcommit", kind="fixed")
        line.option("--overcommit", why="the step has all the job's CPUs on its nodes", kind="fixed")
    else:
        why = ".cpus()" if group.cpus != group.threads else f"a CPU for each thread; {group.why_threads}"
        line.option(f"--cpus-per-task={group.cpus}", why=why, kind="fixed")
    if request.overlap:
        line.option("--overlap", why="other steps share these nodes")
    config = request.facts.slurm_config if request.facts.scheduler == "slurm" else {}
    if config and "affinity" not in config.get("taskplugin", "") and "cgroup" not in config.get("taskplugin", ""):
        if request.binding != "none" and not whole:
            line.warnings.append("This cluster's Slurm cannot bind ranks (see TaskPlugin). Ranks run unpinned.")
    elif whole or request.binding == "none":
        line.option("--cpu-bind=none", why="Slurm leaves the binding alone", kind="fixed")
    elif not line.site_has("--hint"):  # --cpu-bind would silently cancel it
        halves = site.count_hyperthreads and group.cpus % site.hyperthreads and request.binding == "depth"
        line.option(f"--cpu-bind={'threads' if halves else 'cores'}", why="each rank keeps to its own CPUs")
    if gpus:
        line.option(f"--gpus-per-task={gpus}", why=".gpus()", kind="fixed")
    if group.turbo:
        khz, source = (site.turbo_khz, "the site") if site.turbo_khz else (request.facts.highest_khz, "cpufreq")
        line.option(f"--cpu-freq={khz or 'high'}", why=f".turbo(), from {source}" if khz else ".turbo()", kind="fixed")


def _several(line: Line, groups: tuple[Group, ...], words: list[list[str]], heterogeneous: bool) -> None:
    # Only single quotes protect a word here: a bare % eats the next character.
    quoted = [" ".join("'" + word.replace("'", "'\\''") + "'" for word in argv) for argv in words]
    text = "".join(f"{g.first}-{g.first + g.ranks - 1} {argv}\n" for g, argv in zip(groups, quoted, strict=True))
    if not heterogeneous and len(text.encode()) < _MAX_FILE and all(len(argv.encode()) < 16_000 for argv in quoted):
        line.option("--multi-prog", line.file("programs", text), why="the program of each rank", kind="fixed")
        return
    tests = (f'[ "$SLURM_PROCID" -ge {g.first + g.ranks} ] || exec ' for g in groups)
    script = "".join(f"{test}{shlex.join(argv)}\n" for test, argv in zip(tests, words, strict=True))
    line.option("/bin/sh", line.file("programs.sh", script), why="picks the program of each rank", kind="other")


@hookimpl
def mpirun_kit_launchers() -> list[Launcher]:
    return [Srun()]
