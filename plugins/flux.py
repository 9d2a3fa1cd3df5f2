"""Flux as a scheduler, and ``flux run``. The job, for the kit, is the instance that this process is in."""

import functools
import glob
import itertools
import os
import re
import shlex
import shutil
import signal
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mpirun_kit import plugin
from mpirun_kit.plugin import (
    Allocation,
    Card,
    Detection,
    Facts,
    Host,
    Launcher,
    Line,
    MPIEnvironmentInvalid,
    Request,
    Scheduler,
    Sign,
    Unsupported,
    hookimpl,
    term,
)

_COUNTS = r"-[Nncg]|--(nodes|nslots|cores-per-slot|gpus-per-slot)\b"
_REMOTE_SHELL = """\
#!/bin/sh
while case $1 in -*) ;; *) false ;; esac; do shift; done
broker=$({flux} hostlist --find="$1" instance) || exit 255
shift
exec {flux} exec --noinput --rank="$broker" /bin/sh -c "$*"
"""

_NO_PMIX = "Open MPI 5 needs the flux-pmix plugin, or else each rank is a world of its own"


class FluxNode(NamedTuple):
    """One node of a Flux instance. ``children`` gives the ids of its cores and GPUs, as Flux writes them."""

    name: str
    broker: int
    children: Mapping[str, str]

    def amount(self, kind: str) -> int:
        return len(_ids(self.children.get(kind, "")))


class ResourceSet(NamedTuple):
    """The nodes of a Flux instance, and when it ends."""

    nodes: tuple[FluxNode, ...]
    expiration: float


def _ids(text: str) -> list[int]:
    return list(map(int, plugin.expand_hosts(f"[{text.strip('[]')}]", "Flux's resources"))) if text else []


def _ask(flux: str, uri: str) -> ResourceSet:
    import json

    try:
        execution = json.loads(plugin.output_of(flux, "kvs", "get", "resource.R", timeout=60))["execution"]
        children = {broker: entry["children"] for entry in execution["R_lite"] for broker in _ids(entry["rank"])}
        names = plugin.expand_hosts(",".join(execution["nodelist"]), "Flux's resources")
        nodes = (FluxNode(name, broker, children[broker]) for name, broker in zip(names, sorted(children), strict=True))
        return ResourceSet(tuple(nodes), execution.get("expiration", 0))
    except (ValueError, KeyError):
        raise MPIEnvironmentInvalid(
            f"FLUX_URI={uri} names a Flux instance, but '{flux} kvs get resource.R' does not give its nodes. "
            "Put flux on PATH, or unset the variable if that instance has ended."
        ) from None


_ask_once = functools.cache(_ask)


def _flux(environ: Mapping[str, str]) -> str:
    return shutil.which("flux", path=environ.get("PATH")) or "flux"


def resources(environ: Mapping[str, str]) -> ResourceSet:
    return _ask_once(_flux(environ), environ["FLUX_URI"])


class Flux(Scheduler):
    """The scheduler Flux."""

    name = "flux"
    offers = (*plugin.CARD_REQUESTS, "spares", "exclude")
    job_variables = ("FLUX_URI", "FLUX_JOB_", "FLUX_TASK_", "FLUX_PMI_", "FLUX_KVS_NAMESPACE")
    ending_signals = (signal.SIGALRM,)

    def in_job(self, environ: Mapping[str, str]) -> bool:
        return bool(environ.get("FLUX_URI"))

    def read(self, environ: Mapping[str, str]) -> Allocation | None:
        if not self.in_job(environ):
            return None
        hosts = tuple(
            Host(node.name, node.amount("core"), node.amount("gpu") or None, 0, node.broker, cores=node.amount("core"))
            for node in resources(environ).nodes
        )
        return Allocation(self.name, hosts, "the Flux instance")

    def end_time(self, environ: Mapping[str, str]) -> float | None:
        return _ask(_flux(environ), environ["FLUX_URI"]).expiration or None

    def lost_hosts(self, environ: Mapping[str, str]) -> list[str]:
        if plugin.output_of(_flux(environ), "overlay", "status", "--summary").strip() == "full":
            return []  # this answer takes a twentieth of the time
        # A node whose broker has died is taken off the list, and so is not among those that are down.
        up = _ids(plugin.output_of(_flux(environ), "resource", "list", "-s", "up", "-no", "{ranks}").strip())
        return [node.name for node in resources(environ).nodes if node.broker not in up] if up else []

    def route(self, facts: plugin.Facts, hosts: Sequence[Host], overlap: bool) -> plugin.Route:
        return plugin.Route(remote_shell=_REMOTE_SHELL.format(flux=shlex.quote(_flux(facts.environ))))

    def card(self, card: Card) -> Sequence[str]:
        """One slot on each node. Flux does not hand out memory, so ranks that need some get whole nodes."""
        options = [
            f"--nodes={len(card.nodes)}",
            f"--nslots={len(card.nodes)}",
            f"--cores-per-slot={max(min(node.cpus, node.cores or node.cpus) for node in card.nodes)}",
        ]
        if gpus := max(node.gpus for node in card.nodes):
            options.append(f"--gpus-per-slot={gpus}")
        needs_memory = any(node.needs_memory for node in card.nodes)
        if needs_memory and card.exclusive is False:
            raise Unsupported(f"Flux can give ranks their {term('memory')} only on whole nodes. Drop {term('shared')}.")
        if card.qos:
            raise Unsupported(f"Flux has no quality of service for {term('qos')} to name. Give a queue.")
        if card.whole_nodes or needs_memory:
            options.append("--exclusive")
        if card.spares:  # an instance outlives only the brokers that have no others below them
            options += ["--setopt=exit-timeout=none", "--conf=tbon.topo=kary:0"]
        if card.exclude:
            options.append(f"--requires=-host:{','.join(card.exclude)}")
        options.append(f"--time-limit={card.seconds}s")
        texts = {"-B|--bank": card.account, "-q|--queue": card.queue, "--job-name": card.name}
        options += [f"{names.rpartition('|')[2]}={_escaped(text)}" for names, text in texts.items() if text]
        overruled = {"-t|--time-limit": True, "-x|--exclusive": card.exclusive is False, **texts}
        return [f"#flux: {option}" for option in (*card.site_lines(_COUNTS, overruled), *options)]


def _escaped(text: str) -> str:
    """Escape a card's text. Flux takes any three quotes in a row for a long string, so it is not quoted."""
    return re.sub(r"[^\w@%+=:,./-]", r"\\\g<0>", text)


@hookimpl
def mpirun_kit_schedulers() -> list[Scheduler]:
    return [Flux()]


class FluxRun(Launcher):
    """Flux's launcher."""

    name = "flux"
    command = "flux"
    rank_variable = "FLUX_TASK_RANK"
    size_variable = "FLUX_JOB_SIZE"
    scheduler = "flux"
    offers = ("placement", "binding", "label_io")
    forwards_limits = True
    names_gpus = True
    signals_children = True
    passes_on = (signal.SIGTERM,)
    agent_launches = 0  # a job ends with any of its nodes
    mismatch_cure = f"{_NO_PMIX}. Install that, or use --launcher openmpi."
    host_options = ("--requires", "--taskmap")
    failure_marks = ("job.exception",)

    def read_failure(self, text: str) -> Iterator[Sign]:
        for index, (kind, note) in enumerate(re.findall(r"job\.exception .*type=(\S+) severity=\d+ (.*)", text)):
            task = re.search(r"task rank (\d+) on host (\S+) failed \((?:Exit (\d+)|(.*))\)", note)
            if kind == "timeout":
                yield Sign("wall clock")
            elif node := re.search(r"(?:node failure|lost contact with job shell) on (\S+)", note):
                yield Sign("lost node", host=node[1])
            elif task and not index:  # after another exception, Flux itself has ended the task
                if task[3]:
                    yield Sign.of_rank(int(task[1]), task[2], int(task[3]))
                elif number := plugin.signal_described(task[4]):
                    yield Sign.of_rank(int(task[1]), task[2], -number)

    def excluded_by(self, option: Sequence[str]) -> str | None:
        found = re.fullmatch(r"--requires[= ](?:-|not )host(?:list|s)?:([\w.,\[\]-]+)", " ".join(option))
        return found and found[1]

    def detect(self, facts: Facts) -> Detection:
        if (program := next(facts.find("flux"), None)) is None:
            return Detection.of(None, "flux")
        if facts.scheduler != "flux":
            return Detection(0, "this is not a Flux instance", program)
        if _is_open_mpi_5(facts.mpiexec("openmpi", "hydra", "intel")) and not _has_pmix(facts, program):
            return Detection(1, f"this is a Flux instance, but {_NO_PMIX}", program)
        return Detection(100, "this is a Flux instance", program)

    def render(self, request: Request) -> Line:
        line = Line(request)
        layout = request.layout
        groups = request.layout.groups
        if len({group.options for group in groups}) > 1:
            raise Unsupported(
                "flux run takes one set of options for all programs, so local options cannot differ between groups. "
                "Apply them to the whole sum, or use an mpiexec (launcher='hydra' or 'openmpi')."
            )
        line.subcommand = ("run",)
        _whole_launch(line, request)
        _pmi(line, request)
        line.option(f"--nodes={len(layout.hosts)}", why="the nodes that the ranks fill", kind="fixed")
        line.option(f"--ntasks={layout.ranks}", why="the number of ranks", kind="fixed")
        by_flux = _flux_can_place(request)
        (_by_flux if by_flux else _by_ranks)(line, request)
        pin = not by_flux and request.binding != "none"
        if len(groups) == 1:
            line.program(groups[0], pin=pin, gpus=not by_flux)
            return line
        line.local_options(groups[0])
        # flux multi-prog would expand % in users' words, and costs a start of Python for each rank.
        words = [line.words(group, pin=pin, gpus=not by_flux) for group in groups]
        line.command(line.by_rank(words), why="picks the program of each rank")
        return line


def _is_open_mpi_5(mpiexec: plugin.Program | None) -> bool:
    if mpiexec is None or mpiexec.flavour != "openmpi":
        return False
    return os.path.basename(os.path.realpath(mpiexec.path)) != "orterun"  # which it is up to version 4


def _has_pmix(facts: Facts, flux: plugin.Program) -> bool:
    prefix = glob.escape(os.path.dirname(os.path.dirname(os.path.realpath(flux.path))))
    beside = glob.glob(f"{prefix}/lib*/flux/shell/plugins/pmix.so")
    return bool(beside) or "pmix" in facts.environ.get("FLUX_SHELL_RC_PATH", "")


def _pmi(line: Line, request: Request) -> None:
    if (
        request.program is None
        or request.layout.ranks == 1
        or request.agents
        or any("pmi=" in word for word in line.given_words)
    ):
        return
    library = request.likely_mpi()
    if library is None or library.family != "openmpi":
        return
    if library.only_protocol if library.files else _is_open_mpi_5(request.facts.mpiexec("openmpi")):
        if not _has_pmix(request.facts, request.program):
            raise Unsupported(f"flux run cannot start this program: {FluxRun.mismatch_cure}")
        _shell_option(line, "pmi=pmix", "Open MPI 5 speaks nothing else")


def _shell_option(line: Line, setting: str, why: str) -> None:
    """Add an ``-o``. All have one name, so a site's or a group's own replaces ours only if it sets the same thing."""
    key = setting.partition("=")[0]
    if not any(word.removeprefix("--setopt=").removeprefix("-o").partition("=")[0] == key for word in line.given_words):
        line.option("-o", setting, why=why, kind="other")


def _whole_launch(line: Line, request: Request) -> None:
    if request.label:
        line.option("--label-io", why=term("label_io"))
    _shell_option(line, "exit-timeout=none", "a rank that ends early and well is no failure")
    if not request.is_independent:
        _shell_option(line, "exit-on-error", "a failed rank ends the launch, rather than leave the others waiting")
    # Flux heeds only the first rank to exit, and if that one has failed it drops the output of the last half second.
    goes_on = any("exit-on-error=" in word for word in line.given_words)
    line.tune_wrapper(patience=None if goes_on else 3, linger=1)
    line.waits_for_room = not request.overlap
    line.movable = not any("affinity=" in word for word in line.given_words)
    name = os.path.basename(request.folder).lstrip(".")
    line.option(
        f"--job-name={name}", why="a job outlives a killed flux run, and is then cancelled by name", kind="fixed"
    )
    line.cancel = (request.program.path if request.program else "flux", "pkill", "--wait", f"^{name}$")


def _flux_can_place(request: Request) -> bool:
    """Whether Flux's own placement will do: it has one size of rank, one count a node, and no NUMA domains."""
    layout, job = request.layout, request.facts.job
    gpus = layout.common("gpus")
    knows_gpus = not gpus or layout.allocation.imagined or bool(job and all(host.gpus for host in job.hosts))
    return (
        layout.common("cpus") is not None
        and gpus is not None
        and knows_gpus
        and len({ranks for _, ranks in layout.hosts}) == 1
        and layout.from_start
        and layout.on_cores
        and request.whole_domains
        and not request.near_gpus
        and not request.overlap
    )


def _by_flux(line: Line, request: Request) -> None:
    group = request.layout.groups[0]
    line.option(f"--cores-per-task={group.cpus}", why=group.why_cpus, kind="fixed")
    if request.binding == "none":
        _shell_option(line, "cpu-affinity=off", "Flux leaves the binding alone")
    else:
        _shell_option(line, "cpu-affinity=per-task", "each rank keeps to its own cores")
    if group.gpus:
        line.option(f"--gpus-per-task={group.gpus}", why=term("gpus"), kind="fixed")
        _shell_option(line, "gpu-affinity=per-task", "each rank sees its own GPUs")


def _by_ranks(line: Line, request: Request) -> None:
    """Take the nodes whole, and let the ranks choose their cores and GPUs."""
    layout, job = request.layout, request.facts.job
    blocks, node = [], 0
    for ranks, alike in itertools.groupby(ranks for _, ranks in layout.hosts):
        count = len(list(alike))
        blocks.append([node, count, ranks, 1])
        node += count
    line.option(f"--taskmap=manual:{_compact(blocks)}", why="the ranks on each node", kind="fixed")
    line.option("--exclusive", why="a task map moves ranks, but not their cores", kind="fixed")
    _shell_option(line, "cpu-affinity=off", "Flux would divide each node evenly, whatever the layout")
    if not (job and any(host.gpus for host in job.hosts)):
        _shell_option(line, "gpu-affinity=off", "Flux knows of no GPU, and would hide them all")
    if layout.allocation.imagined:
        return
    line.host_names()
    brokers = [host.component for host, _ in layout.hosts]
    if not request.overlap:
        line.option(f"--requires=rank:{','.join(map(str, brokers))}", why="the nodes of the layout", kind="fixed")
        return
    by_broker = {node.broker: node for node in resources(request.facts.environ).nodes}
    parts = [{"rank": str(broker), "children": by_broker[broker].children} for broker in brokers]
    share = {"version": 1, "execution": {"R_lite": parts, "nodelist": [by_broker[each].name for each in brokers]}}
    path = line.file("resources.json", _compact(share))
    why = "other work shares these nodes, and Flux's scheduler would make it wait"
    line.option(f"--setattr=^system.alloc-bypass.R={path}", why=why, kind="other")
    line.before = (line.cancel[0], "jobtap", "load", "alloc-bypass.so")


def _compact(value: object) -> str:
    import json

    return json.dumps(value, separators=(",", ":"))


@hookimpl
def mpirun_kit_launchers() -> list[Launcher]:
    return [FluxRun()]
