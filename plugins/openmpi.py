"""Open MPI's ``mpiexec``, versions 4 and 5."""

import os
import re
import signal
from collections.abc import Iterator, Mapping
from dataclasses import replace

from mpirun_kit import plugin
from mpirun_kit.plugin import Detection, Enclosing, Facts, Launcher, Line, Request, Sign, hookimpl, term

_MAX_INLINE_HOSTS = 64
_NODE_OWN = re.compile(r"(OMPI|PMIX|PRTE|PBS|FLUX)_.*|HOST(NAME)?|PWD|OLDPWD|SHLVL|_|.*\W.*")
_AGENT = ("OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent")  # of versions 4 and 5
_WITHOUT_SCHEDULER = {
    "OMPI_MCA_plm": "rsh",
    "OMPI_MCA_ras": "^slurm,tm",
    "PRTE_MCA_plm": "ssh",
    "PRTE_MCA_ras": "^pbs,slurm",
}
_CHOICES_OF_ROUTE = (*_AGENT, "OMPI_MCA_plm", "PRTE_MCA_plm", "OMPI_MCA_orte_rsh_agent")
_OF_THE_PROGRAM = ("--path", "--preload-binary", "-s")  # which would apply to the wrapper in its place
_TOLERANCE = re.compile(r"(?i)recover|continuous|with-ft|ft_enable|non[-_]?zero")
_REPORT = (
    r"noticed that process rank (?P<signalled>\d+) with PID \d+ on\s+node (?P<host>\S+)"
    r" exited on\s+signal (?P<signal>\d+)"
    r"|Process name: \[.*,(?P<exited>\d+)\]\n.*Exit code: +(?P<code>\d+)"
    r"|due to process rank (?P<left>\d+) with PID \d+ on\s+node \S+ exiting"
    r"|Remote daemon: \S+ on node (?P<lost>\S+)"
    r"|(?P<late>time limit for job execution has been reached)"
)


class OpenMpi(Launcher):
    """Open MPI's mpiexec."""

    name = "openmpi"
    rank_variable = "OMPI_COMM_WORLD_RANK"
    size_variable = "OMPI_COMM_WORLD_SIZE"
    offers = ("placement", "binding", "label_io")
    own_variables = ("OMPI_", "PMIX_", "PRTE_", "OPAL_", "ORTE_")
    kept_variables = ("OMPI_ALLOW_RUN_AS_ROOT*",)
    # By default it binds its first rank to the node's first core, whatever CPUs it was given itself.
    task_variables = (("OMPI_MCA_hwloc_base_binding_policy", "none"), ("PRTE_MCA_hwloc_default_binding_policy", "none"))
    launch_variables = (
        "OMPI_APP_CTX_",
        "OMPI_COMM_WORLD_",
        "OMPI_MCA_ess*",
        "OMPI_MCA_mca_base_env_list*",
        "OMPI_MCA_orte_",
        "OMPI_MCA_pmix*",
        "OMPI_UNIVERSE_SIZE",
        "PMIX_",
        "PRTE_LAUNCHED",
    )
    passes_on = (signal.SIGUSR1, signal.SIGUSR2)
    signals_children = True
    placing_options = ("--bind-to", "--map-by", "--rank-by", "--cpu-set", "--cpu-list", "--rankfile")
    host_options = ("--map-by", "--rank-by", "--rankfile")
    failure_marks = (" process rank ", "Process name: [", "Remote daemon: ", "time limit for job execution")

    def read_failure(self, text: str) -> Iterator[Sign]:
        for found in re.finditer(_REPORT, text):
            if found["signalled"]:
                yield Sign.of_rank(int(found["signalled"]), found["host"], -int(found["signal"]))
            elif found["exited"]:
                yield Sign.of_rank(int(found["exited"]), None, int(found["code"]))
            elif found["left"]:
                yield Sign("left early", int(found["left"]), status=1)
            else:
                yield Sign("lost node", host=found["lost"]) if found["lost"] else Sign("wall clock")

    def enclosing(self, environ: Mapping[str, str]) -> Enclosing | None:
        found = super().enclosing(environ)
        rank = environ.get("PMIX_RANK", "")
        if found is None and rank.isdigit():  # of any launcher that speaks PMIx
            found = Enclosing("PMIX_RANK", int(rank))
        return found and replace(found, name=environ.get("PMIX_NAMESPACE", ""))

    def detect(self, facts: Facts) -> Detection:
        return Detection.of(facts.mpiexec("openmpi"), "Open MPI's mpiexec")

    def render(self, request: Request) -> Line:
        line, layout = Line(request), request.layout
        if request.facts.root:
            line.option("--allow-run-as-root", why="the user is root")
        if request.label:
            line.option("--tag-output", why=term("label_io"))
        several = not layout.allocation.local
        if several:
            line.option(*(hosts := _hosts(line)), why="the ranks on each node", kind="fixed")
            _route(line, route := line.route(with_this_host=False))
        # After a failure, version 5 may never exit.
        # Across nodes, it often waits for ever if a rank ends while it is still starting the others.
        line.tune_wrapper(patience=5, least=0.5 if len(layout.hosts) > 1 else 0)
        if line.given(*_OF_THE_PROGRAM):
            line.omit_wrapper(*_OF_THE_PROGRAM)
        if _outlives_failures(line):
            line.omit_wrapper("recovery from failures")
        line.refuse_mpi(lambda library: library.protocol == "pmi" and library.only_protocol, self.mismatch_cure)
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
        for index, group in enumerate(layout.groups):
            if index:
                line.separator()
                if several and route.native == "slurm":  # or this program may take any of the job's nodes
                    line.option(*hosts, why="the same nodes", kind="fixed")
            line.option("-n", group.ranks, why="the number of ranks", kind="fixed")
            line.program(group, pin=request.binding != "none" and not native)
        return line


def _outlives_failures(line: Line) -> bool:
    """Whether the user has told it to go on when a rank fails, for which it must see the ranks themselves."""
    variables = line.request.variables()
    settings = [f"{name}={value}" for name, value in variables.items() if name.startswith(("OMPI_MCA_", "PRTE_MCA_"))]
    return any(map(_TOLERANCE.search, (*line.given_words, *settings)))


def _hosts(line: Line) -> tuple[str, str]:
    hosts = line.hosts_with_room()
    if len(hosts) <= _MAX_INLINE_HOSTS:
        return "--host", ",".join(f"{name}:{ranks}" for name, ranks in hosts)
    return "--hostfile", line.file("hosts", "".join(f"{name} slots={ranks}\n" for name, ranks in hosts))


def _route(line: Line, route: plugin.Route) -> None:
    request = line.request
    environ = request.variables()
    if route.native == "slurm" and request.facts.job and (listed := environ.get("SLURM_NODELIST")):
        most = max(host.cpus for host in request.facts.job.hosts)
        nodes = len(plugin.expand_hosts(listed, "SLURM_NODELIST"))
        line.setenv("SLURM_TASKS_PER_NODE", f"{most}(x{nodes})", "Open MPI would keep to the card's tasks")
    if route.native == "slurm":
        return
    hidden = {request.site.gpu_variable} if request.hidden_gpus else set()
    removed = hidden | {name for name, (value, _) in line.env.items() if value is None}
    names = [name for name in environ if not _NODE_OWN.fullmatch(name) and name not in removed]
    line.setenv("OMPI_MCA_mca_base_env_list", ";".join(names), "ranks on other nodes get the environment")
    if not environ.keys().isdisjoint(_CHOICES_OF_ROUTE) or any(word.startswith("plm") for word in line.given_words):
        line.rank_steps += route.over_ssh
        if environ.keys().isdisjoint(_AGENT):
            return
    elif route.remote_shell:
        why = "the scheduler starts the daemons, so no ssh is needed"
        path = line.file("remote_shell", route.remote_shell)
        if re.search(r"\s", path):  # it would be split
            line.setenv("PATH", f"{os.path.dirname(path)}{os.pathsep}{environ.get('PATH', '')}", why)
            path = os.path.basename(path)
        line.env.update(dict.fromkeys(_AGENT, (path, why)))
    elif not route.native:
        return
    elif not request.facts.on_path("ssh"):
        line.env.update(dict.fromkeys(_AGENT, ("/bin/false", "Open MPI wants a remote shell even for its own host")))
    why = "the hosts are named, and the scheduler's own count of tasks must not limit them"
    for name, value in _WITHOUT_SCHEDULER.items():
        if name not in environ:
            line.setenv(name, value, why)


@hookimpl
def mpirun_kit_launchers() -> list[Launcher]:
    return [OpenMpi()]
