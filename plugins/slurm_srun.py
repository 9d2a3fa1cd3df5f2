"""srun: how Slurm is set up here, what a step must be told, and what its messages say of a failure."""

import glob
import itertools
import os
import re
import signal
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mpirun_kit import plugin
from mpirun_kit.plugin import (
    Detection,
    Facts,
    Host,
    Launcher,
    Line,
    Reasoned,
    Request,
    Sign,
    Unsupported,
    hookimpl,
    term,
)

EXCLUDE = r"(?:--exclude[= ]|-x ?)(.*)"  # an option of sbatch and of srun
_MOST_FILES = 64
_KEYS = "mpidefault|taskplugin|slurmctldhost|proctracktype|signalchildrenprocesses"

_TASKS = r"srun: error: (?P<host>\S+): task(?P<several>s)? (?P<first>\d+)\S*: (?P<how>.*)"
_NODE = r"srun: error: Node failure on (?P<host>[\w.-]+)(?:\s|$)|DUE TO NODE FAILURE"
_OUT_OF_MEMORY = r"(?:slurmstepd-(?P<host>[^\s:]+))?: .*Detected \d+ oom[-_]kill"
_EXIT = r"Exited with exit code (\d+)"
ABORTED = "Job step aborted"
_ENDING = (ABORTED, "CANCELLED AT", "Terminating StepId", "forcing job termination")
_KILLED_BY_LAUNCHER = (signal.SIGTERM, signal.SIGKILL)
_LOST_A_PEER = "Exited with exit code 14"  # Open MPI 5 aborts the step so when a connection to another rank breaks


def cluster_settings(facts: Facts, name: str = "slurm.conf") -> dict[str, str]:
    """The cluster-wide settings of one of Slurm's files, in lower case. Empty unless all of it can be read."""
    for path in (facts.environ.get("SLURM_CONF", ""), "/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf"):
        if os.path.isfile(path):
            return _read(path if name == "slurm.conf" else os.path.join(os.path.dirname(path), name))
    return {}


def _read(first: str) -> dict[str, str]:
    paths = [first]
    found: dict[str, str] = {}
    try:
        for path in paths:  # grows as it is walked
            with open(path, errors="replace") as file:
                text = file.read()
            if len(paths) < _MOST_FILES:
                included = re.findall(r"(?im)^\s*include\s+(\S+)", text)
                paths += [os.path.join(os.path.dirname(path), name) for name in included]
            found.update(re.findall(rf"(?m)^\s*({_KEYS})=(\S*)", text.lower()))
    except OSError:
        return {}
    return found


def has_pmix(facts: Facts) -> bool:
    srun = next(facts.find("srun"), None)
    prefix = glob.escape(os.path.dirname(os.path.dirname(os.path.realpath(srun.path)))) if srun else ""
    return any(glob.glob(f"{prefix}/lib*/{folder}/mpi_pmix*.so") for folder in ("slurm*", "*/slurm*"))


# srun reads these as options. They hold the card's numbers, which are for the whole job and not for one step of it.
_LAYOUT = (
    "SLURM_DISTRIBUTION",
    "SLURM_HINT",
    "SLURM_HOSTFILE",
    "SLURM_NTASKS_PER_CORE",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_THREADS_PER_CORE",
)
_MEMORY = ("SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU", "SLURM_MEM_PER_NODE")
_GPUS = (
    "SLURM_CPUS_PER_GPU",
    "SLURM_GPUS",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_GPUS_PER_TASK",
    "SLURM_GPU_BIND",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_NTASKS_PER_TRES",
    "SLURM_TRES_BIND",
)


def job_defaults(environ: Mapping[str, str]) -> Reasoned:
    """Removes the variables by which the card, or another job's, would change a step."""
    names = [*_LAYOUT, *_MEMORY, *_GPUS]
    if "gres" in environ.get("SLURM_TRES_PER_TASK", ""):
        names.append("SLURM_TRES_PER_TASK")
    why = "the job's default would override the layout"
    changes: Reasoned = {name: (None, why) for name in names if name in environ}
    resources = environ.get("SLURM_GRES", "").split(",")
    if (others := [each for each in resources if not re.match(r"(gres[/:])?gpu(:|$)", each)]) != resources:
        changes["SLURM_GRES"] = ",".join(others) or None, why  # Slurm 26.05 refuses its GPUs beside --gpus-per-node
    return changes


def can_bind(facts: Facts) -> bool:
    """Whether Slurm can bind ranks. It is taken to, unless slurm.conf shows that it has no plugin for that."""
    config = cluster_settings(facts) if facts.scheduler == "slurm" else {}
    return not config or any(name in config.get("taskplugin", "") for name in ("affinity", "cgroup"))


def gpus_per_task(environ: Mapping[str, str]) -> int:
    """The card's ``--gpus-per-task``, or 0."""
    count = environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    return int(count) if count.isdigit() else 0


def refuses_per_task(facts: Facts, wanted: int) -> bool:
    """Whether that is more GPUs a task than the card's or, which Slurm 22.05 refuses, than the poorest node has."""
    granted = {host.gpus for host in facts.job.hosts if host.gpus} if facts.job else set()
    return 0 < gpus_per_task(facts.environ) < wanted or (len(granted) > 1 and min(granted) < wanted)


class AllGpus(NamedTuple):
    """How a step asks for all of the job's GPUs on its nodes: as so many on each, or as a total."""

    number: int
    per_node: bool
    counts_differ: bool

    @property
    def option(self) -> str:
        return f"--gpus-per-node={self.number}" if self.per_node else f"--gpus={self.number}"

    @property
    def variable(self) -> str:
        return "SLURM_GPUS_PER_NODE" if self.per_node else "SLURM_GPUS"


def all_gpus(facts: Facts, hosts: Sequence[Host], overlap: bool) -> AllGpus | None:
    """How a step asks for the job's GPUs on these hosts. None where Slurm has given the job no GPU there.

    A step that names no GPUs inherits the card's request, which fails or falls short on part of the nodes. Slurm 22.05
    divides a total wrongly for a step that overlaps others, and refuses more for each node than the job has on
    average. So in a job of unlike nodes such a step may get too few.
    """
    granted = {host.name: host.gpus or 0 for host in facts.job.hosts} if facts.job else {}
    counts = [granted.get(host.name, 0) for host in hosts]
    if not counts or not min(counts):
        return None
    differ = len(set(counts)) > 1
    fair_share = sum(granted.values()) // len(granted)
    if len(set(granted.values())) > 1 and (len(counts) == 1 or not overlap):
        return AllGpus(sum(counts), per_node=False, counts_differ=differ)
    return AllGpus(min(*counts, fair_share), per_node=True, counts_differ=differ or min(counts) > fair_share)


def for_daemons(facts: Facts, hosts: Sequence[Host], overlap: bool) -> Reasoned:
    """Variables for the srun by which an ``mpiexec`` starts one daemon on each of ``hosts``."""
    environ = facts.environ
    changes = job_defaults(environ)
    why = "the daemon on each node passes all of the job's resources on to its ranks"
    for name in ("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK"):
        changes |= {name: (None, why)} if name in environ else {}
    changes["SLURM_MEM_PER_NODE"] = "0", why
    changes["SLURM_CPU_BIND"] = "none" if can_bind(facts) else None, why
    if gpus := all_gpus(facts, hosts, overlap):
        changes[gpus.variable] = str(gpus.number), why
    if overlap:
        changes["SLURM_OVERLAP"] = "1", "other steps share these nodes"
    return changes


def _of_tasks(tasks: re.Match[str], ending: bool) -> Sign | None:
    host = tasks["host"]
    how = tasks["how"]
    rank = int(tasks["first"])
    if how.startswith("Out Of Memory"):
        return Sign("out of memory", None if tasks["several"] else rank, host)
    if code := re.match(_EXIT, how):
        return None if ending else Sign.of_rank(rank, host, int(code[1]))
    number = plugin.signal_described(how)
    if number is None or (number in _KILLED_BY_LAUNCHER and ending):
        return None
    return Sign.of_rank(None if tasks["several"] and number in _KILLED_BY_LAUNCHER else rank, host, -number)


_MAX_FILE, _MAX_LINE = 60_000, 16_000  # of a --multi-prog file, before Slurm 25.05
_SPECIAL_STEPS = 0xFFFFFFF0  # Slurm numbers its batch, extern and interactive steps above this
# These would copy the wrapper in place of the program, or look for it in a container.
_OF_THE_PROGRAM = ("--bcast", "--container", "--container-image")
_GPU_OPTIONS = ("--gres", "--gpus", "-G", "--gpus-per-node", "--gpus-per-task", "--ntasks-per-gpu", "--tres-per-task")


class JobStep(NamedTuple):
    """Who hands out what."""

    whole: bool  # the step has all the job's CPUs on its nodes, and the ranks pin themselves
    overlap: bool
    gpus_per_task: int  # that Slurm hands out. With 0 the ranks choose among those of their node


class Srun(Launcher):
    """Slurm's launcher."""

    name = "slurm_srun"
    command = "srun"
    rank_variable = "SLURM_PROCID"
    scheduler = "slurm"
    offers = ("placement", "any_order", "binding", "turbo", "label_io", "scheduler_distribution")
    forwards_limits = True
    names_gpus = True
    agent_launches = 1  # a step can be told to outlive a node
    aliases = ("srun",)
    size_variable = "SLURM_STEP_NUM_TASKS"
    launch_variables = (
        "SLURM_CPU_BIND*",
        "SLURM_CPU_FREQ_REQ",
        "SLURM_LABELIO",
        "SLURM_LAUNCH_NODE_IPADDR",
        "SLURM_MEM_BIND*",
        "SLURM_OVERCOMMIT",
        "SLURM_PMI*",
        "SLURM_PTY_",
        "SLURM_SRUN_COMM_",
        "SLURM_STEPID",
        "SLURM_STEP_",
        "SLURM_UNBUFFEREDIO",
    )
    mismatch_cure = "Give the right --mpi= (pmix for Open MPI, pmi2 for MPICH and Intel) in SLURM_MPI_TYPE or the site."
    passes_on = (signal.SIGUSR1, signal.SIGUSR2)
    placing_options = ("--cpu-bind", "--mem-bind", "--gpu-bind", "--ntasks-per-gpu", "--distribution", "--exclusive")
    host_options = (
        "--exclude",
        "-x",
        "--relative",
        "-r",
        "--nodelist",
        "-w",
        "--constraint",
        "-C",
        "--distribution",
        "-m",
    )
    failure_marks = ("srun: ", "slurmstepd", "CANCELLED AT", "oom-kill", "oom_kill")
    abort_marks = (ABORTED,)
    ending_marks = _ENDING

    def read_failure(self, text: str) -> Iterator[Sign]:
        aborted = ABORTED in text
        ending = False  # from here on, Slurm is ending the tasks itself
        for line in text.splitlines():
            if "DUE TO TIME LIMIT" in line:
                yield Sign("wall clock")
            elif node := re.search(_NODE, line):
                yield Sign("lost node", host=node["host"])
            elif memory := re.search(_OUT_OF_MEMORY, line):
                yield Sign("out of memory", host=memory["host"])
            elif tasks := re.search(_TASKS, line):
                follows_another = aborted and tasks["how"] == _LOST_A_PEER
                if not follows_another and (sign := _of_tasks(tasks, ending)):
                    yield sign
            ending = ending or any(words in line for words in _ENDING)

    def excluded_by(self, option: Sequence[str]) -> str | None:
        if (found := re.fullmatch(EXCLUDE, " ".join(option))) and "/" in found[1]:
            with open(found[1], encoding="utf-8-sig") as file:  # srun takes a name with a slash for a file of hosts
                return file.read()
        return found and found[1]

    def reaches_children(self, facts: Facts) -> bool:
        """Whether Slurm signals a task's children too. With its default, proctrack/cgroup, it does not."""
        if not cluster_settings(facts).get("proctracktype", "cgroup").endswith("cgroup"):
            return True
        return cluster_settings(facts, "cgroup.conf").get("signalchildrenprocesses") == "yes"

    def enclosing(self, environ: Mapping[str, str]) -> plugin.Enclosing | None:
        step, rank, size = (environ.get(name, "") for name in ("SLURM_STEP_ID", "SLURM_PROCID", self.size_variable))
        if not step.isdigit() or int(step) >= _SPECIAL_STEPS:  # a batch script has a SLURM_PROCID too
            return None
        return plugin.Enclosing(
            "SLURM_STEP_ID", int(rank) if rank.isdigit() else 0, int(size) if size.isdigit() else None
        )

    def detect(self, facts: Facts) -> Detection:
        if (program := next(facts.find("srun"), None)) is None:
            return Detection.of(None, "srun")
        if facts.scheduler != "slurm":
            return Detection(0, "this is not a Slurm job", program)
        return Detection(100, "this is a Slurm job", program)

    def render(self, request: Request) -> Line:
        line = Line(request)
        layout = request.layout
        groups = request.layout.groups
        if len({(group.options, group.turbo) for group in groups}) > 1:
            raise Unsupported(
                f"srun takes one set of options for all programs, so local options and {term('turbo')} cannot differ "
                f"between groups. Give them to every group, or choose hydra or openmpi with {term('launcher')}."
            )
        step = _step(line, request)
        overlaps = step.overlap or line.given("--overlap") or "SLURM_OVERLAP" in request.facts.environ
        line.waits_for_room = not overlaps
        line.movable = not step.gpus_per_task or any(group.gpus for group in groups)  # the card's are Slurm's to give
        line.env.update(job_defaults(request.facts.environ))
        if (step.whole or request.binding == "none") and "SLURM_CPU_BIND" in request.facts.environ:
            line.setenv("SLURM_CPU_BIND", None, "the job's default would override the layout")
        _whole_launch(line, request)
        pin = step.whole and request.binding != "none"
        words = [line.words(group, pin=pin, gpus=not step.gpus_per_task) for group in groups]
        parts = [list(hosts) for _, hosts in itertools.groupby(layout.hosts, key=lambda pair: pair[0].component)]
        heterogeneous = len(parts) > 1 or parts[0][0][0].component > 0
        for index, hosts in enumerate(parts):
            if index:
                line.separator(repeat_site_options=True)
            if heterogeneous:
                line.option(f"--het-group={hosts[0][0].component}", why="a component of the job", kind="fixed")
            _placement(line, request, hosts, index)
            _cpus(line, request, step)
            _memory(line)
            _gpus(line, request, step, [host for host, _ in hosts])
            if len(groups) == 1:
                line.program(groups[0], pin=pin, gpus=not step.gpus_per_task)
            else:
                line.local_options(groups[0])
                _several(line, groups, words, heterogeneous)
        return line


def _step(line: Line, request: Request) -> JobStep:
    layout, job = request.layout, request.facts.job
    hosts = [host for host, _ in layout.hosts]
    gpus = all_gpus(request.facts, hosts, request.overlap)
    uneven = bool(gpus and gpus.counts_differ)
    # Only a step that overlaps no other gets all GPUs of unlike nodes. The tasks that agents launch still overlap it.
    overlap = request.overlap and not (request.agents and uneven and job and not job.interactive)
    on_card = gpus_per_task(request.facts.environ)
    wanted = layout.common("gpus")
    if wanted == 0 and not request.overlap and all(ranks * on_card <= (h.gpus or 0) for h, ranks in layout.hosts):
        wanted = on_card
    too_many = refuses_per_task(request.facts, wanted or 0)
    by_slurm = (not request.overlap or uneven) and not too_many and not line.site_removes("--gpus-per-task")
    # Slurm gives a task its CPUs in order, wherever its GPU is.
    if request.near_gpus and not uneven and not line.given("--gpu-bind", "--cpu-bind", *_GPU_OPTIONS):
        return JobStep(True, overlap, 0)
    return JobStep(request.overlap or not _slurm_can_bind(line, request), overlap, (wanted or 0) if by_slurm else 0)


def _slurm_can_bind(line: Line, request: Request) -> bool:
    """Whether Slurm's binding will do. It has one -c, hands out whole cores, and ignores a socket's NUMA domains."""
    layout = request.layout
    cpus, per_core = layout.common("cpus"), layout.allocation.threads_per_core
    if cpus is None or not (request.whole_domains or line.given("--cpu-bind")):
        return False
    if layout.allocation.by_threads:
        return cpus == 1 or cpus % per_core == 0
    all_threads = all(used == layout.allocation.hosts[node].cpus for node, (_, used) in layout.load.items())
    return layout.on_cores or (all_threads and cpus % per_core == 0 and not line.given("--hint"))


def _whole_launch(line: Line, request: Request) -> None:
    facts = request.facts
    line.option("--export=ALL", why="ranks get the environment even after sbatch --export=NONE")
    if request.is_independent:
        for option in ("--kill-on-bad-exit=0", "--no-kill", "--wait=0"):
            line.option(option, why="each rank outlives the others and their nodes", kind="fixed")
        line.option("--mpi=none", why="the ranks use no MPI, and PMIx would end the step for a dead node", kind="fixed")
    else:
        line.option("--kill-on-bad-exit=1", why="a failed rank ends the launch, rather than leave the others waiting")
    if request.label:
        line.option("--label", why=term("label_io"))
    if request.site.stack is not None:
        line.option("--propagate=ALL", why="ranks get the site's stack limit")
    line.tune_wrapper(patience=None)  # Slurm ends the other ranks itself
    if line.given(*_OF_THE_PROGRAM) or "SLURM_BCAST" in facts.environ:
        line.omit_wrapper(*_OF_THE_PROGRAM)
    if not request.is_independent and (facts.scheduler == "slurm" or request.program):  # as in a farm's task
        _mpi_type(line, request)


def _mpi_type(line: Line, request: Request) -> None:
    """Choose --mpi=, or refuse. With the wrong one, each rank may take itself for the whole world, and succeed."""
    facts = request.facts
    chosen = line.value_of("--mpi") or request.environ.get("SLURM_MPI_TYPE") or facts.environ.get("SLURM_MPI_TYPE", "")
    first = request.scheduler.first_environ(facts.environ) or {}
    if chosen == first.get("SLURM_MPI_TYPE") == "none" and not line.given("--mpi"):
        chosen = ""  # salloc's interactive step has this from Slurm itself, and passes it to the jobs that it submits
    config = cluster_settings(facts)
    in_force = chosen or (config.get("mpidefault", "none") if config else "")
    if not chosen and in_force:
        wanted = _better_mpi_type(request, in_force)
        if wanted == "pmi2" or (wanted and has_pmix(facts)):
            line.option(f"--mpi={wanted}", why=f"with the cluster's default, {in_force}, ranks may not form one world")
            in_force = wanted
    line.wrapper = line.wrapper._replace(follows_mpi=in_force.startswith("pmi") or not in_force)
    line.refuse_mpi(lambda library: _is_unsuited(library, in_force), f"It has --mpi={in_force}. {Srun.mismatch_cure}")


def _better_mpi_type(request: Request, default: str) -> str:
    """The --mpi= that the programs need. Nothing, if the cluster's default will do."""
    if default == "none":
        library = request.likely_mpi()
        protocol = library.protocol if library else "pmi"  # which every Slurm has, for an MPI that is not seen
    else:
        protocol = next((each.protocol for each in request.libraries if _is_unsuited(each, default)), "")
    return {"pmi": "pmi2", "pmix": "pmix"}.get(protocol, "")


def _is_unsuited(library: plugin.MpiLibrary, mpi_type: str) -> bool:
    """Whether an MPI cannot use this --mpi=. Nothing is known of a type that is a vendor's own."""
    spoken = {"none": "", "pmi2": "pmi", "pmix": "pmix"}.get(mpi_type.partition("_v")[0])
    return library.only_protocol and spoken not in (None, library.protocol)


def _placement(line: Line, request: Request, hosts: list[tuple[plugin.Host, int]], index: int) -> None:
    counts, layout = [ranks for _, ranks in hosts], request.layout
    line.option(f"--ntasks={sum(counts)}", why="the number of ranks", kind="fixed")
    even = all(count == counts[0] for count in counts[:-1]) and counts[-1] <= counts[0]
    is_dealt = layout.skips_hosts and not (layout.reserved or (request.distribution or "block").startswith("block"))
    if even and (layout.from_start or is_dealt) and len({host.cpus for host in layout.allocation.hosts}) == 1:
        if is_dealt:
            names = ",".join(name for name, _ in line.host_names())
            line.option(f"--nodelist={names}", why="the nodes that are not avoided", kind="fixed")
        line.option(f"--nodes={len(hosts)}", why="the nodes that the ranks fill", kind="fixed")
        asked = any(group.per_node for group in layout.groups)
        by_gpus = line.given("--ntasks-per-gpu")  # which cannot stand beside a count for each node
        if (asked or counts[-1] == counts[0]) and not by_gpus:  # with a short last node, Slurm 22.05 warns of it
            line.option(
                f"--ntasks-per-node={counts[0]}", why=term("rpn") if asked else "ranks on each node", kind="fixed"
            )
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


def _cpus(line: Line, request: Request, step: JobStep) -> None:
    layout, site = request.layout, request.site
    group, per_core = layout.groups[0], layout.allocation.threads_per_core
    by_cores = layout.on_cores and not layout.allocation.by_threads
    if step.whole:
        line.option("--cpus-per-task=1", why="overrides the job's own; see --overcommit", kind="fixed")
        line.option("--overcommit", why="the step has all the job's CPUs on its nodes", kind="fixed")
    else:
        line.option(f"--cpus-per-task={group.cpus}", why=group.why_cpus, kind="fixed")
    one_thread = request.facts.environ.get("SLURM_THREADS_PER_CORE") == "1"
    if by_cores and not step.whole and (per_core > 1 or one_thread) and not line.given("--hint"):
        line.option("--threads-per-core=1", why="a CPU is a whole core, and not one of its hardware threads")
    if step.overlap:
        line.option("--overlap", why="other steps share these nodes")
    if not can_bind(request.facts):
        if request.binding != "none" and not step.whole:
            line.unpinned = True
            line.warnings.append("This cluster's Slurm cannot bind ranks (see TaskPlugin). Ranks run unpinned.")
    elif step.whole or request.binding == "none":
        line.option("--cpu-bind=none", why="Slurm leaves the binding alone", kind="fixed")
    elif not line.given("--hint"):  # --cpu-bind would silently cancel it
        halves = not by_cores and group.cpus % per_core and request.binding == "depth"
        line.option(f"--cpu-bind={'threads' if halves else 'cores'}", why="each rank keeps to its own CPUs")
    if group.turbo:
        khz, source = (site.turbo_khz, "the site") if site.turbo_khz else (request.facts.highest_khz, "cpufreq")
        line.option(
            f"--cpu-freq={khz or 'high'}", why=term("turbo") + (f", from {source}" if khz else ""), kind="fixed"
        )


def _memory(line: Line) -> None:
    if not line.given("--mem-per-cpu", "--mem-per-gpu"):
        line.option("--mem=0", why="ranks may use all of the job's memory, and no other step waits for it")


def _gpus(line: Line, request: Request, step: JobStep, hosts: list[plugin.Host]) -> None:
    asked = any(group.gpus for group in request.layout.groups)
    if step.gpus_per_task and (asked or not line.given(*_GPU_OPTIONS)):
        line.option(
            f"--gpus-per-task={step.gpus_per_task}", why=term("gpus") if asked else "the job card", kind="fixed"
        )
        return
    if asked and line.given("--gpu-bind"):
        line.option("--gpu-bind=none", why="each rank chooses among the GPUs of its node", kind="fixed")
    needed = asked or request.agents or any(name.startswith("SLURM_GPUS") for name in line.env)
    if needed and not line.given(*_GPU_OPTIONS) and (gpus := all_gpus(request.facts, hosts, step.overlap)):
        line.option(gpus.option, why="the step has all the job's GPUs on its nodes")


def _several(line: Line, groups: tuple[plugin.Group, ...], words: list[list[str]], heterogeneous: bool) -> None:
    # Only single quotes protect a word here: a bare % eats the next character.
    quoted = [" ".join("'" + word.replace("'", "'\\''") + "'" for word in argv) for argv in words]
    text = "".join(f"{g.first}-{g.first + g.ranks - 1} {argv}\n" for g, argv in zip(groups, quoted, strict=True))
    if not heterogeneous and len(text.encode()) < _MAX_FILE and all(len(argv.encode()) < _MAX_LINE for argv in quoted):
        line.option("--multi-prog", line.file("programs", text), why="the program of each rank", kind="fixed")
        return
    line.option(*line.by_rank(words), why="picks the program of each rank", kind="other")


@hookimpl
def mpirun_kit_launchers() -> list[Launcher]:
    return [Srun()]
