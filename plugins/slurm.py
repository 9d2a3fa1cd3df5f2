"""The scheduler Slurm: what a job has, and the card that asks for it.

Its controller is asked, since a job's variables describe only the first node, and may be another job's.
"""

import contextlib
import functools
import os
import re
import shutil
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from mpirun_kit import plugin
from mpirun_kit.plugin import Allocation, Card, Host, Scheduler, expand_hosts, hookimpl, output_of, term
from mpirun_kit.plugins import slurm_srun, workflow_managers

_JUST_NOW = 0.25  # seconds
_GPUS = re.compile(r"(?:^|,)gpu(?::[^:(,]+)*(?::|\(CNT:)(\d+)")
_JOB_OPTIONS = (
    "--account",
    "--constraint",
    "-C",
    "--exclusive",
    "--gres",
    "--licenses",
    "--mem",
    "--mem-per-cpu",
    "--mem-per-gpu",
    "--partition",
    "-p",
    "--qos",
    "--reservation",
)
_COUNTS = r"-[NncG]|--(nodes|ntasks|cpus-per-task|gpus|gres=gpu)\b"
_MAX_COMPONENTS = 1000
# From 23.11 Slurm puts these in every job, to make each mpiexec start steps.
_FOR_MPIEXEC = (
    "HYDRA_BOOTSTRAP",
    "HYDRA_LAUNCHER_EXTRA_ARGS",
    "I_MPI_HYDRA_BOOTSTRAP",
    "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS",
    "OMPI_MCA_plm_slurm_args",
    "PRTE_MCA_plm_slurm_args",
)


class Share(NamedTuple):
    """What a job has of one node."""

    gpus: int
    megabytes: int


class Hardware(NamedTuple):
    """The size of a node, as Slurm knows it."""

    threads_per_core: int  # that Slurm counts as CPUs
    megabytes: int
    has_gpus: bool


class SlurmRecord(NamedTuple):
    """One job, or one component of a heterogeneous job."""

    fields: Mapping[str, str]
    shares: Mapping[str, Share]
    hardware: Mapping[str, Hardware]
    asked: float  # on the monotonic clock

    def _number(self, name: str, part: int = 0) -> int:
        text = self.fields.get(name, "").split(":")[part]
        return int(text) if text.isdigit() else 0

    def threads_per_core(self, host: str) -> int | None:
        if host not in self.hardware:
            return None
        threads = self.hardware[host].threads_per_core
        return min(threads, self._number("ReqB:S:C:T", -1) or threads)

    def describe(self, host: Host) -> Host:
        if (share := self.shares.get(host.name)) is None:
            return host
        hardware = self.hardware.get(host.name, Hardware(1, 0, False))
        gpus = share.gpus or (0 if hardware.has_gpus else None)  # Slurm may not know of a node's GPUs at all
        return replace(host, gpus=gpus, memory=(share.megabytes or hardware.megabytes) << 20 or None)

    def card_variables(self, environ: Mapping[str, str]) -> dict[str, int]:
        """The values that this job's own card gives some variables. 0 stands for unset."""
        tasks, each, cpus = (self._number(name) for name in ("NumTasks", "NtasksPerN:B:S:C", "CPUs/Task"))
        # A card with no count of tasks is recorded with one for each node.
        counted = each or tasks > len(self.shares) or environ.get("SLURM_NTASKS") == str(tasks)
        return {
            "SLURM_NTASKS": tasks if counted else 0,
            "SLURM_NTASKS_PER_NODE": each,
            "SLURM_CPUS_PER_TASK": cpus if cpus > 1 else 0,
            "SLURM_HET_SIZE": 0,
        }


@functools.cache
def records_of(job: str) -> tuple[SlurmRecord, ...]:
    """The job's components in order, or none if the controller does not answer."""
    return _ask(job, "--details")


def nodes_now(job: str) -> set[str]:
    """The job's nodes, from which Slurm takes those that die. Empty if the controller does not answer."""
    records = records_of(job)
    if records and time.monotonic() - records[0].asked > _JUST_NOW:
        records = _ask(job)
    lists = (record.fields.get("NodeList", "").replace("(null)", "") for record in records)
    return {name for names in lists if names for name in expand_hosts(names, "the job's nodes")}


def _ask(job: str, *options: str) -> tuple[SlurmRecord, ...]:
    texts = re.split(r"(?m)^(?=JobId=)", output_of("scontrol", "show", "job", *options, job))[1:]
    records = [_record(text) for text in texts]
    # The id of an array's last task is also that of the whole array.
    return tuple(each for each in records if job in (each.fields.get("JobId"), each.fields.get("HetJobId")))


def _record(text: str) -> SlurmRecord:
    fields = dict(reversed(re.findall(r"(?<!\S)([\w:/]+)=(\S*)", text)))
    shares = {}
    for names, megabytes, gres in re.findall(r"(?m)^\s+Nodes=(\S+) CPU_IDs=\S* Mem=(\d+) GRES(?:_IDX)?=(\S*)", text):
        share = Share(sum(map(int, _GPUS.findall(gres))), int(megabytes))
        shares.update(dict.fromkeys(expand_hosts(names, "the job's nodes"), share))
    return SlurmRecord(fields, shares, _hardware(fields["NodeList"]) if shares else {}, time.monotonic())


def _hardware(nodes: str) -> dict[str, Hardware]:
    listing = output_of("sinfo", "--noheader", "--all", "--exact", f"--nodes={nodes}", "--format=%N|%c|%X|%Y|%m|%G")
    result = {}
    for names, *numbers, gres in re.findall(r"(?m)^(\S+)\|(\d+)\|([1-9]\d*)\|([1-9]\d*)\|(\d+)\|(.*)$", listing):
        cpus, sockets, cores, megabytes = map(int, numbers)
        hardware = Hardware(max(1, cpus // (sockets * cores)), megabytes, "gpu" in gres)
        result.update(dict.fromkeys(expand_hosts(names, "the job's nodes"), hardware))
    return result


def _task_options(card: Card) -> list[str]:
    """The options that size the tasks. Slurm has one size of task. Where ranks differ, each CPU is a task."""
    first, *others = card.nodes
    if first.cpus_per_rank is None or any(node.cpus_per_rank != first.cpus_per_rank for node in others):
        return [f"--ntasks-per-node={max(node.cpus for node in card.nodes)}", "--cpus-per-task=1"]
    fullest = max(node.ranks for node in card.nodes)
    options = [f"--ntasks-per-node={fullest}", f"--cpus-per-task={first.cpus_per_rank}"]
    if all(node.ranks == fullest for node in card.nodes[:-1]):  # a total can leave only the last node short
        options.insert(0, f"--ntasks={sum(node.ranks for node in card.nodes)}")
    return options


def _quoted(text: str) -> str:
    if re.fullmatch(r"[\w@%+=:,./-]+", text):
        return text
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'


class Slurm(Scheduler):
    """The scheduler Slurm."""

    name = "slurm"
    offers = (*plugin.CARD_REQUESTS, "spares", "exclude")
    job_options = _JOB_OPTIONS
    counts_threads = True
    keeps_lost_launches = True
    job_variables = ("SLURM_", "SRUN_", *_FOR_MPIEXEC)
    cpus_variable = "SLURM_CPUS_PER_TASK"
    work_variables = ("SLURM_ARRAY_TASK_", "SLURM_SUBMIT_DIR")
    incidental_variables = ("SLURMD_", "SBATCH_")
    kept_variables = (
        "SLURM_ARRAY_",
        "SLURM_CLUSTER_NAME",
        "SLURM_CONF*",
        "SLURM_JOB_ACCOUNT",
        "SLURM_JOB_ID",
        "SLURM_JOB_NAME",
        "SLURM_JOB_PARTITION",
        "SLURM_SUBMIT_",
    )
    for_rocoto = workflow_managers.rocoto_for_slurm
    for_cylc = workflow_managers.cylc_for_slurm

    def in_job(self, environ: Mapping[str, str]) -> bool:
        return any(map(environ.get, ("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURM_HET_SIZE")))

    def read(self, environ: Mapping[str, str]) -> Allocation | None:
        if not self.in_job(environ):
            return None
        job = environ.get("SLURM_JOB_ID", "")
        records = records_of(job) if _can_ask(environ) else ()
        if records:
            environ = _corrected(environ, records, self.first_environ(environ) or {})
        size = plugin.count_from(environ, "SLURM_HET_SIZE")
        suffixes = [f"_HET_GROUP_{index}" for index in range(min(size, _MAX_COMPONENTS))] if size else [""]
        hosts, per_core = [], 1
        for index, suffix in enumerate(suffixes):
            record = records[index] if len(records) == len(suffixes) else None
            for host in _component(environ, suffix, index):
                threads = _counted_threads(environ, suffix, host, record)
                host = replace(host, cores=threads and -(-host.cpus // threads))
                hosts.append(record.describe(host) if record else host)
                per_core = max(per_core, threads or 1)
        return Allocation(
            self.name,
            tuple(hosts),
            f"Slurm job {job}".strip(),
            threads=plugin.count_from(environ, "SLURM_CPUS_PER_TASK" + suffixes[0]),
            counted="SLURM_JOB_CPUS_PER_NODE" + suffixes[0] in environ,
            threads_per_core=per_core,
            interactive=_in_terminal_step(environ),
        )

    def end_time(self, environ: Mapping[str, str]) -> float | None:
        if _can_ask(environ):  # the variable stays as it was when a limit is extended
            answer = output_of("squeue", "--noheader", "--jobs", environ["SLURM_JOB_ID"], "--format", "%L")
            if (left := plugin.clock_seconds(answer.partition("\n")[0])) is not None:
                return time.time() + left
            if answer.startswith("UNLIMITED"):
                return None
        stated = environ.get("SLURM_JOB_END_TIME", "")  # from 23.02
        return float(stated) if stated.isdigit() else None

    def addresses_near(self, host: str) -> Iterator[str]:
        yield from re.findall(r"\bNodeAddr=(\S+)", output_of("scontrol", "show", "node", host))
        controllers = re.findall(r"(?m)^SlurmctldHost\S* += (\S+)", output_of("scontrol", "show", "config"))
        yield from (each.rpartition("(")[2].rstrip(")") for each in controllers)

    def lost_hosts(self, environ: Mapping[str, str]) -> list[str]:
        left = nodes_now(environ["SLURM_JOB_ID"]) if _can_ask(environ) else ()
        job = self.read(environ) if left else None
        return [host.name for host in job.hosts if host.name not in left] if job else []

    def give_up(self, environ: Mapping[str, str], hosts: Collection[str]) -> None:
        import tempfile

        can_shrink = _can_ask(environ) and len(records_of(job := environ["SLURM_JOB_ID"])) == 1
        if can_shrink and (rest := ",".join(sorted(nodes_now(job).difference(hosts)))):
            with tempfile.TemporaryDirectory() as folder:  # scontrol leaves two scripts where it is run
                output_of("scontrol", "update", f"JobId={job}", f"NodeList={rest}", cwd=folder)

    def submit_host(self, environ: Mapping[str, str]) -> str | None:
        return environ.get("SLURM_SUBMIT_HOST")

    def first_environ(self, environ: Mapping[str, str]) -> Mapping[str, str] | None:
        return environ if _in_terminal_step(environ) else _script_environ(environ)

    def route(self, facts: plugin.Facts, hosts: Sequence[Host], overlap: bool) -> plugin.Route:
        if not facts.on_path("srun"):
            why = "there is no srun here, as in a container"
            injected = (name for name in _FOR_MPIEXEC if facts.environ.get(name) in ("slurm", "--external-launcher"))
            return plugin.Route("ssh", environ=dict.fromkeys(injected, (None, why)))
        return plugin.Route("slurm", environ=slurm_srun.for_daemons(facts, hosts, overlap))

    def card(self, card: Card) -> list[str]:
        options = [f"--nodes={len(card.nodes)}", *_task_options(card)]
        if card.on_cores and not card.site_gives("--hint|--threads-per-core"):
            options.append("--threads-per-core=1")
        if gpus := max(node.gpus for node in card.nodes):
            options.append(f"--gpus-per-node={gpus}")
        if needs_memory := any(node.needs_memory for node in card.nodes):
            megabytes = max(node.megabytes for node in card.nodes)
            if not megabytes and card.exclusive is False:
                raise plugin.Unsupported(f"With {term('shared')}, every rank needs {term('memory')} if any has it.")
            options.append(f"--mem={megabytes}M" if megabytes and not card.nodes[0].all_memory else "--mem=0")  # all
        if card.whole_nodes and not card.site_gives("--exclusive"):
            options.append("--exclusive")
        if card.spares and not card.site_gives(r"--no-kill|-k\b"):
            options.append("--no-kill")
        if card.exclude:  # sbatch keeps only the last such option
            own = {line: found[1] for line in card.directives if (found := re.fullmatch(slurm_srun.EXCLUDE, line))}
            options.append(f"--exclude={','.join((*own.values(), *card.exclude))}")
            card = card._replace(directives=tuple(line for line in card.directives if line not in own))
        options.append(f"--time={card.clock}")
        texts = {"-A|--account": card.account, "-p|--partition": card.queue, "-q|--qos": card.qos}
        texts["-J|--job-name"] = card.name
        options += [f"{names.partition('|')[2]}={_quoted(text)}" for names, text in texts.items() if text]
        overruled = {
            "-t|--time[= ]": True,
            "--mem[= ]|--mem-per-[cg]pu": needs_memory,
            "--exclusive": card.exclusive is False,
            **texts,
        }
        return [f"#SBATCH {option}" for option in (*card.site_lines(_COUNTS, overruled), *options)]


def _can_ask(environ: Mapping[str, str]) -> bool:
    return bool(environ.get("SLURM_JOB_ID") and shutil.which("squeue", path=environ.get("PATH")))


def _in_terminal_step(environ: Mapping[str, str]) -> bool:
    """Whether this is the shell of ``srun --pty``, or started from it. Ranks have no terminal."""
    if "SLURM_PTY_PORT" not in environ or "OMPI_COMM_WORLD_RANK" in environ or "MPI_LOCALRANKID" in environ:
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


_step_daemon = functools.cache(lambda: plugin.child_of(lambda title: title.startswith("slurmstepd: [")))


def _script_environ(environ: Mapping[str, str]) -> Mapping[str, str] | None:
    if found := _step_daemon():
        title, first = found
        return first if re.search(r"\.(batch|interactive)\b", title) else None
    with contextlib.suppress(OSError), open("/proc/self/cgroup") as file:  # the daemon may be hidden from us
        if re.search(r"/step_(batch|interactive)\b", file.read()):
            return {name: value for name, value in environ.items() if name.startswith("SLURM_")}
    return None


def _corrected(
    environ: Mapping[str, str], records: Sequence[SlurmRecord], first: Mapping[str, str]
) -> Mapping[str, str]:
    """The variables, with the card's own values in place of those that another job or a step left.

    What the job's script has set for itself is not among ``first``, and stands.
    """
    if len(records) > 1:
        return environ
    result = dict(environ)
    for name, value in records[0].card_variables(environ).items():
        if first and first.get(name) == environ.get(name):
            result.pop(name, None)
            result |= {name: str(value)} if value else {}
    return result


def _counted_threads(environ: Mapping[str, str], suffix: str, host: Host, record: SlurmRecord | None) -> int | None:
    """How many of the job's CPUs make a core, if Slurm says."""
    if record and (threads := record.threads_per_core(host.name)):
        return threads
    if environ.get("SLURM_HINT") == "nomultithread":
        return 1
    return plugin.count_from(environ, "SLURM_THREADS_PER_CORE" + suffix)


def _component(environ: Mapping[str, str], suffix: str, index: int) -> list[Host]:
    """The hosts of one part of a job, as far as its variables describe them."""
    source = "SLURM_JOB_NODELIST" + suffix
    if not environ.get(source) and environ.get("SLURM_NODELIST" + suffix):
        source = "SLURM_NODELIST" + suffix
    names = expand_hosts(environ.get(source, ""), source)
    sizes = [plugin.count_from(environ, "SLURM_CPUS_ON_NODE") or os.cpu_count() or 1] * len(names)
    if (name := "SLURM_JOB_CPUS_PER_NODE" + suffix) in environ:
        sizes = plugin.expand_counts(environ[name], name)
        if len(sizes) != len(names):
            raise plugin.MPIEnvironmentInvalid(
                f"{name} describes {len(sizes)} nodes, but {source} names {len(names)}. "
                "Was one of them changed after the job started? Restore it."
            )
    gpus = plugin.count_from(environ, "SLURM_GPUS_ON_NODE", 0) if index == 0 else None
    if gpus is None and (each := environ.get("SLURM_GPUS_PER_NODE" + suffix, "").rpartition(":")[2]).isdigit():
        gpus = int(each)
    per_node, per_cpu = (
        plugin.count_from(environ, f"SLURM_MEM_PER_{unit}{suffix}", 0) or 0 for unit in ("NODE", "CPU")
    )
    return [
        Host(name, cpus, gpus, tasks, index, memory=(per_node or per_cpu * cpus) << 20 or None)
        for name, cpus, tasks in zip(names, sizes, _tasks(environ, suffix, sizes), strict=True)
    ]


def _tasks(environ: Mapping[str, str], suffix: str, sizes: list[int]) -> list[int]:
    """The card's tasks on each node."""
    total, each = (plugin.count_from(environ, f"SLURM_{name}{suffix}") for name in ("NTASKS", "NTASKS_PER_NODE"))
    if total is None:  # with no count on the card, SLURM_TASKS_PER_NODE only repeats the CPUs
        return [each or 0] * len(sizes)
    name = "SLURM_TASKS_PER_NODE" + suffix
    listed = plugin.expand_counts(environ[name], name) if name in environ else []
    if sum(listed) == total and len(listed) == len(sizes):
        return listed
    if each and sum(filled := _filled(total, each, sizes, environ, suffix)) == total:
        return filled
    shares = [total * size // max(1, sum(sizes)) for size in sizes]
    return [share + (node < total - sum(shares)) for node, share in enumerate(shares)]


def _filled(total: int, each: int, sizes: list[int], environ: Mapping[str, str], suffix: str) -> list[int]:
    """Fill nodes in order. Where the last is short, SLURM_TASKS_PER_NODE repeats the full count for it."""
    cpus = plugin.count_from(environ, "SLURM_CPUS_PER_TASK" + suffix) or 1
    counts: list[int] = []
    for node, size in enumerate(sizes):
        later_nodes = len(sizes) - node - 1
        counts.append(max(0, min(each, size // cpus, total - later_nodes)))
        total -= counts[-1]
    return counts


@hookimpl
def mpirun_kit_schedulers() -> list[Scheduler]:
    return [Slurm()]
