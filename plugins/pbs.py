"""The scheduler PBS: what a job has, and the card that asks for it.

No variable gives a node's CPUs or the wall clock. So the server is asked, once for a job, and its answer is kept in the
job's TMPDIR for the commands that follow.
"""

import collections
import contextlib
import functools
import itertools
import os
import re
import shlex
import shutil
import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from mpirun_kit import plugin
from mpirun_kit.plugin import Allocation, Card, Host, Scheduler, Unsupported, hookimpl, output_of, term
from mpirun_kit.plugins import workflow_managers

_KEPT = re.compile(r"exec_host|exec_vnode|stime|Resource_List\.(select|place|walltime)")
_KEPT_OF_NODE = re.compile(r"(?:resources_available\.)?(ncpus|ngpus|mem|sharing)")
_MAX_CHUNKS = 1_000_000
_COUNTS = r"-l\s*(\S+,)?(select|nodes|ncpus|mpiprocs)="
_LISTED_TIME = r"-l\s*(\S+,walltime=|walltime=\S+,)"
_ASK_AGAIN = 5  # seconds. The limit may have been extended, and the nearer the end, the newer its record must be
# pbs_tmrsh runs no shell, but launchers quote their words for one.
_REMOTE_SHELL = """\
#!/bin/bash
while case $1 in -*) ;; *) false ;; esac; do shift; done
host=$1
shift
"""
_WAITING = 'exec {tmrsh} "$host" /bin/sh -c "$*"\n'
# PBS sends the news of a task's end to the host of the first rank. If that is another host, pbs_tmrsh never ends, and
# a launcher would wait for it. So it is given a second in which to fail, and is then left until the launcher has gone.
_NOT_WAITING = """\
close_inherited() {{ for path in /dev/fd/*; do fd=${{path##*/}}; ((fd < 3)) || exec {{fd}}>&-; done; }}
(close_inherited; exec {tmrsh} "$host" /bin/sh -c "$*") < /dev/null > "$0.$$" 2>&1 &
task=$!
sleep 1
kill -0 $task 2> /dev/null || {{ cat "$0.$$" >&2 2> /dev/null; wait $task; exit; }}
(close_inherited; while kill -0 $PPID; do sleep 1; done; kill $task) < /dev/null > /dev/null 2>&1 &
"""


class Chunk(NamedTuple):
    """What a job has of one node, by one term of its select."""

    host: str = ""
    cpus: int = 0
    ranks: int = 1
    threads: int | None = None  # ompthreads, if the card gives it
    gpus: int | None = None
    memory: int = 0
    states_size: bool = True  # false where the card leaves both its CPUs and its ranks at 1

    @property
    def threads_of_a_rank(self) -> int:
        """A rank's threads. Without ompthreads PBS offers all of the chunk's CPUs, which only a lone rank can have."""
        return self.threads or (max(1, self.cpus) if self.ranks == 1 else 1)


class PbsRecord:
    """Some attributes of the job, and those of one node of each kind."""

    def __init__(self, job: Mapping[str, str], nodes: dict[str, dict[str, str]], time: float) -> None:
        self.job = job
        self.nodes = nodes
        self.time = time

    @property
    def asked_sharing(self) -> str:
        found = re.search(r"exclhost|excl|shared", self.job.get("Resource_List.place", ""))
        return found[0] if found else ""

    def sharing(self, host: str) -> str:
        """A host's use: exclhost, excl or shared. Its own attribute may overrule the card, or be its default."""
        asked = self.asked_sharing
        rule, _, own = self.nodes.get(self.samples[host], {}).get("sharing", "default_shared").partition("_")
        if rule == "ignore":
            return "shared"
        if rule == "force":
            return "exclhost" if asked == "exclhost" else own
        return asked or own or "shared"

    @functools.cached_property
    def chunks(self) -> list[Chunk]:
        """The job's chunks. ``exec_host`` and ``exec_vnode`` have a term for each of the request's, in its order."""
        hosts = [term.partition("/")[0] for term in self.job["exec_host"].split("+")]
        granted = re.findall(r"\(([^)]*)\)", self.job["exec_vnode"])
        asked = chunks_of(self.job.get("Resource_List.select", ""))
        if len(asked) != len(hosts):
            asked = [Chunk()] * len(hosts)
        return [
            _sized(chunk._replace(host=host), [_resources(vnode) for vnode in vnodes.split("+")])
            for host, vnodes, chunk in zip(hosts, granted, asked, strict=False)
        ]

    @functools.cached_property
    def samples(self) -> dict[str, str]:
        """For each host, the first one that was given the same chunk."""
        first: dict[Chunk, str] = {}
        return {chunk.host: first.setdefault(chunk._replace(host=""), chunk.host) for chunk in self.chunks}

    def whole_node(self, host: str) -> Chunk | None:
        node = _sized(Chunk(host), [self.nodes.get(self.samples[host], {})])
        return node if node.cpus else None

    @property
    def end(self) -> float | None:
        """When the job ends, by its start and its limit. ``resources_used.walltime`` can be two minutes behind."""
        limit = plugin.clock_seconds(self.job.get("Resource_List.walltime", ""))
        start = self.job.get("stime", "")
        with contextlib.suppress(ValueError):
            began = float(start) if start.isdigit() else time.mktime(time.strptime(start))
            return limit and began + limit
        return None


def _resources(text: str) -> dict[str, str]:
    return dict(re.findall(r"(\w+)=([^:]*)", text))


def _count(text: str | None) -> int | None:
    return int(text) if text and text.isdigit() else None


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+)([kmgtp]?)([bw]?)", text.lower())
    return int(match[1]) * 1024 ** " kmgtp".index(match[2] or " ") * (8 if match[3] == "w" else 1) if match else 0


def _sized(chunk: Chunk, parts: list[Mapping[str, str]]) -> Chunk:
    gpus = [count for part in parts if (count := _count(part.get("ngpus"))) is not None]
    return chunk._replace(
        cpus=sum(_count(part.get("ncpus")) or 0 for part in parts),
        gpus=sum(gpus) if gpus else None,
        memory=sum(_bytes(part.get("mem", "")) for part in parts),
    )


def chunks_of(select: str) -> list[Chunk]:
    """The chunks of ``2:ncpus=128:ngpus=4+1:ncpus=64``, with no hosts."""
    chunks: list[Chunk] = []
    for text in select.split("+"):
        values = _resources(text)
        repeat = _count(text.partition(":")[0]) or 1
        ranks = _count(values.get("mpiprocs"))
        default = int(values.get("ncpus") != "0")
        chunk = Chunk(ranks=default if ranks is None else ranks, threads=_count(values.get("ompthreads")) or None)
        chunk = chunk._replace(states_size=ranks is not None or values.get("ncpus", "1") != "1")
        if len(chunks) + repeat > _MAX_CHUNKS:
            return []
        chunks += [_sized(chunk, [values])] * repeat
    return chunks


def program(name: str, environ: Mapping[str, str]) -> str | None:
    """One of PBS's programs. A job's PATH need not lead to them."""
    folders = [environ.get("PATH", os.defpath)]
    with contextlib.suppress(OSError), open(environ.get("PBS_CONF_FILE", "/etc/pbs.conf")) as file:
        folders += [f"{prefix}/bin" for prefix in re.findall(r"(?m)^PBS_EXEC=(\S+)", file.read())]
    return shutil.which(name, path=os.pathsep.join(folders))


def _attributes(text: str) -> dict[str, str]:
    """Parse PBS's listing. A long value is folded with a newline and a tab, even within a word."""
    return dict(reversed(re.findall(r"(?m)^ +([\w.]+) = (.*)$", text.replace("\n\t", ""))))


_known: dict[str, PbsRecord | None] = {}


def of_job(environ: Mapping[str, str]) -> PbsRecord | None:
    """The record of this process's job, if it is known or can be had."""
    if not environ.get("PBS_JOBID"):
        return None
    if (path := _path(environ)) not in _known:
        _known[path] = _kept(path) or ask(environ)
    return _known[path]


def _path(environ: Mapping[str, str]) -> str:
    """Where the record is kept. A job that is requeued keeps its id, and gets a new cookie."""
    import tempfile

    name = re.sub(r"\W", "_", f"{environ['PBS_JOBID']}.{environ.get('PBS_JOBCOOKIE', '')[:8]}")
    return os.path.join(environ.get("TMPDIR") or tempfile.gettempdir(), f".mpirun_kit_pbs_{name}")


def _kept(path: str) -> PbsRecord | None:
    import json

    with contextlib.suppress(OSError, ValueError, TypeError), open(path) as file:
        if os.fstat(file.fileno()).st_uid == os.geteuid():
            return PbsRecord(**json.load(file))
    return None


def ask(environ: Mapping[str, str]) -> PbsRecord | None:
    """Ask the server for the job's record, and keep it."""
    import json
    import tempfile

    qstat = program("qstat", environ)
    answer = _attributes(output_of(qstat, "-f", environ["PBS_JOBID"], timeout=20)) if qstat else {}
    if "exec_host" not in answer or "exec_vnode" not in answer:
        return None
    record = PbsRecord({name: value for name, value in answer.items() if _KEPT.fullmatch(name)}, {}, time.time())
    if pbsnodes := program("pbsnodes", environ):
        for host in set(record.samples.values()):
            node = _attributes(output_of(pbsnodes, host)).items()
            record.nodes[host] = {match[1]: value for name, value in node if (match := _KEPT_OF_NODE.fullmatch(name))}
    path = _path(environ)
    _known[path] = record
    if "PBS_JOBCOOKIE" in environ:  # without it, this run of the job cannot be told from the next
        with (
            contextlib.suppress(OSError),
            tempfile.NamedTemporaryFile("w", dir=os.path.dirname(path), delete=False) as file,
        ):
            json.dump({"job": record.job, "nodes": record.nodes, "time": record.time}, file)
            file.flush()
            os.replace(file.name, path)
    return record


def _placement(card: Card) -> list[str]:
    if card.whole_nodes:  # where cgroups confine jobs, plain excl does not bring the node's memory
        return ["-l place=scatter:exclhost"]
    return ["-l place=scatter:shared"] if card.exclusive is False else []


def _chunk(node: plugin.NodeUse, whole: bool) -> str:
    """One node's term. All of a whole node's cores are asked for, since a centre may confine a job to its ncpus."""
    cpus = max(node.cpus, node.cores or 0) if whole else node.cpus
    text = f"ncpus={cpus}:mpiprocs={node.ranks}:ompthreads={min(node.threads, node.cpus // node.ranks)}"
    if node.gpus:
        text += f":ngpus={node.gpus}"
    if node.megabytes:
        text += f":mem={node.megabytes}mb"
    return text


def _escaped(text: str) -> str:
    return re.sub(r"[^\w@%+=:,./-]", r"\\\g<0>", text)


class Pbs(Scheduler):
    """The scheduler PBS."""

    name = "pbs"
    offers = (*plugin.CARD_REQUESTS, "spares")
    job_variables = ("PBS_NODEFILE", "PBS_ENVIRONMENT")
    work_variables = ("PBS_ARRAY_INDEX", "PBS_ARRAYID", "PBS_O_WORKDIR")
    incidental_variables = ("PBS_", "NCPUS")
    for_rocoto = workflow_managers.rocoto_for_pbs
    for_cylc = workflow_managers.cylc_for_pbs

    def in_job(self, environ: Mapping[str, str]) -> bool:
        return bool(environ.get("PBS_NODEFILE"))

    def read(self, environ: Mapping[str, str]) -> Allocation | None:
        if not self.in_job(environ):
            return None
        ranks = _node_file(environ["PBS_NODEFILE"])
        job = environ.get("PBS_JOBID", "")
        record = of_job(environ)
        chunks = record.chunks if record else _chunks_by_variables(environ, ranks)
        hosts = _hosts(ranks, chunks, record)
        counted = bool(hosts)
        whole_nodes = record is not None and all(record.sharing(chunk.host) != "shared" for chunk in chunks)
        is_given_nodes = whole_nodes and record is not None and not record.asked_sharing.startswith("excl")
        # NCPUS is the first chunk's ompthreads or, where the card has none, all of its CPUs.
        threads = plugin.count_from(environ, "NCPUS")
        if counted:
            threads = next((chunk.threads for chunk in chunks if chunk.ranks), None)
        else:
            hosts = _guessed_hosts(ranks, threads or 1)
            threads = threads if all((threads or 1) * host.tasks <= host.cpus for host in hosts) else None
        cause = "PBS does not say how large the job's nodes are" if record else f"qstat -f {job} gave no answer"
        guess = f"{cause}, so each node is assumed to be the job's alone, and like this one."
        return Allocation(
            self.name,
            tuple(hosts),
            f"PBS job {job}".strip(),
            threads=threads,
            counted=counted,
            whole_nodes=whole_nodes,
            default_tasks=is_given_nodes and not any(chunk.states_size for chunk in chunks),
            overdraft=_own_cpus() if record else 0,
            sets_threads=environ.get("OMP_NUM_THREADS") == environ.get("NCPUS", ""),
            assumed=f"{guess} Set PRODUTIL_RUN_NODESIZE to give its CPUs." if job and not counted else "",
        )

    def end_time(self, environ: Mapping[str, str]) -> float | None:
        record = of_job(environ)
        if record and record.end and time.time() - record.time > max(_ASK_AGAIN, (record.end - time.time()) / 4):
            record = ask(environ) or record
        return record.end if record else None

    def give_up(self, environ: Mapping[str, str], hosts: Collection[str]) -> None:
        if (release := program("pbs_release_nodes", environ)) and environ.get("PBS_JOBID"):
            output_of(release, "-j", environ["PBS_JOBID"], *map(plugin.short_name, hosts), timeout=60)

    def submit_host(self, environ: Mapping[str, str]) -> str | None:
        return environ.get("PBS_O_HOST")

    def first_environ(self, environ: Mapping[str, str]) -> Mapping[str, str] | None:
        found = _mom()
        return found[1] if found and found[1].get("PBS_TASKNUM") == "1" else None

    def route(self, facts: plugin.Facts, hosts: Sequence[Host], overlap: bool) -> plugin.Route:
        """Use ``pbs_tmrsh``. PBS tracks what that starts, and makes TMPDIR on a node only for such a task."""
        tmrsh = "PBS_JOBCOOKIE" in facts.environ and program("pbs_tmrsh", facts.environ)
        has_first_rank = facts.job is None or facts.job.this_host() is facts.job.hosts[0]
        script = _REMOTE_SHELL + (_WAITING if has_first_rank else _NOT_WAITING)
        return plugin.Route(
            remote_shell=script.format(tmrsh=shlex.quote(tmrsh)) if tmrsh else "",
            over_ssh=('[ -z "$TMPDIR" ] || mkdir -p -m 700 "$TMPDIR"',) if "TMPDIR" in facts.environ else (),
        )

    def card(self, card: Card) -> list[str]:
        chunks = (_chunk(node, card.whole_nodes) for node in card.nodes)
        select = "+".join(f"{len(list(alike))}:{chunk}" for chunk, alike in itertools.groupby(chunks))
        options = [f"-l select={select}"]
        if card.qos:
            raise Unsupported(f"PBS has no quality of service for {term('qos')} to name. Give a queue.")
        if card.exclusive is not None or not card.site_gives(r"-l\s*(\S+,)?place="):
            options += _placement(card)
        if card.spares and not card.site_gives(r"-W\s*(\S+,)?tolerate_node_failures="):
            options.append("-W tolerate_node_failures=all")
        options.append(f"-l walltime={card.clock}")
        if card.name and not re.fullmatch(r"[\w+.-]{1,236}", card.name, re.ASCII):
            raise Unsupported(f"PBS cannot name a job {card.name!r}. Use up to 236 letters, digits and _+.-")
        texts = {"-A": card.account, "-q": card.queue, "-N": card.name}
        options += [f"{option} {_escaped(text)}" for option, text in texts.items() if text]
        if listed := next((text for text in card.users_directives if re.search(_LISTED_TIME, text)), None):
            raise Unsupported(f"The directive {listed!r} sets the time, as another option of the card does. Keep one.")
        overruled = {r"-l\s*walltime=(?!.*,)": True, r"-l\s*place=(?!.*,)": card.exclusive is not None, **texts}
        return [f"#PBS {option}" for option in (*card.site_lines(_COUNTS, overruled), *options)]


_mom = functools.cache(lambda: plugin.child_of(lambda title: os.path.basename(title.partition(" ")[0]) == "pbs_mom"))


def _own_cpus() -> int:
    return len(os.sched_getaffinity(0))


def _node_file(path: str) -> dict[str, int]:
    """Each host with its number of ranks. A chunk with mpiprocs=0 is not there."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            lines = collections.Counter(filter(None, map(str.strip, file)))
        cause = next((f"{line[:80]!r} is not a host name" for line in lines if not re.fullmatch(r"[\w.-]+", line)), "")
    except (OSError, UnicodeError) as error:
        lines = collections.Counter()
        cause = getattr(error, "strerror", None) or "it is not UTF-8 text"
    if cause or not 0 < len(lines) <= plugin.MAX_NODES:
        raise plugin.MPIEnvironmentInvalid(
            f"Cannot read the hosts in PBS_NODEFILE={path}: {cause or f'it names {len(lines)} hosts'}. PBS writes it, "
            "one host a line, for the chunks that have ranks. Unset the variable to run on this machine alone."
        )
    return lines


def _chunks_by_variables(environ: Mapping[str, str], ranks: Mapping[str, int]) -> list[Chunk]:
    """Read the chunks without the server.

    Some centres export PBS_SELECT, whose chunks take the node file's lines in turn. Torque lists each CPU.
    """
    if plugin.count_from(environ, "PBS_NUM_PPN"):
        return [Chunk(name, cpus=count, ranks=count) for name, count in ranks.items()]
    chunks = chunks_of(environ.get("PBS_SELECT", ""))
    lines = [name for name, count in ranks.items() for _ in range(count)]
    if not all(chunk.cpus for chunk in chunks):
        return []
    if len(chunks) == len(ranks):
        return [chunk._replace(host=name) for chunk, name in zip(chunks, ranks, strict=True)]
    if sum(chunk.ranks for chunk in chunks) != len(lines):
        return []
    placed, line = [], 0
    for chunk in filter(lambda chunk: chunk.ranks, chunks):
        placed.append(chunk._replace(host=lines[line]))
        line += chunk.ranks
    return placed


def _hosts(ranks: Mapping[str, int], chunks: Sequence[Chunk], record: PbsRecord | None) -> list[Host]:
    """The chunks added up by host. None at all, unless they cover the node file."""
    by_host = collections.defaultdict(list)
    for chunk in chunks:
        by_host[plugin.short_name(chunk.host)].append(chunk)
    hosts = []
    for name, tasks in ranks.items():
        if not (own := by_host.get(plugin.short_name(name))):
            return []
        sizes, sharing = own, record.sharing(own[0].host) if record else "shared"
        if record and sharing != "shared":
            if (whole := record.whole_node(own[0].host)) is None:
                return []
            sizes = [whole]
        cpus = max(sum(size.cpus for size in sizes), sum(chunk.ranks * (chunk.threads or 1) for chunk in own))
        gpus = [size.gpus for size in sizes if size.gpus is not None]
        threads = tuple(chunk.threads_of_a_rank for chunk in own for _ in range(chunk.ranks))
        # Where cgroups confine jobs, only exclhost brings more memory than was granted.
        parts = own if sharing == "excl" and all(chunk.memory for chunk in own) else sizes
        memory = sum(part.memory for part in parts) if all(part.memory for part in parts) else None
        hosts.append(Host(name, cpus, sum(gpus) if gpus else None, tasks, memory=memory, threads=threads))
    return hosts


def _guessed_hosts(ranks: Mapping[str, int], threads: int) -> list[Host]:
    size = _own_cpus()
    most = max(ranks.values())
    if size < max(most, threads):  # the nodes are plainly not like this one
        size = max(most, threads) if threads >= most else most * threads
    return [Host(name, size, None, tasks) for name, tasks in ranks.items()]


@hookimpl
def mpirun_kit_schedulers() -> list[Scheduler]:
    return [Pbs()]
