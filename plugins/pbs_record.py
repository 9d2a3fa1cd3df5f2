"""What the PBS server says of a job. No variable gives a node's CPUs or the wall clock.

The server is asked once for a job: its answer is kept in the job's TMPDIR for the commands that follow.
"""

import contextlib
import functools
import os
import re
import shutil
import time
from collections.abc import Mapping
from typing import NamedTuple

from mpirun_kit.plugin import clock_seconds, output_of

_KEPT = re.compile(r"exec_host|exec_vnode|stime|Resource_List\.(select|place|walltime)")
_KEPT_OF_NODE = re.compile(r"(?:resources_available\.)?(ncpus|ngpus|mem|sharing)")
_MAX_CHUNKS = 1_000_000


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
        """Without ompthreads PBS offers all of the chunk's CPUs, which several ranks cannot each have."""
        return self.threads or (max(1, self.cpus) if self.ranks == 1 else 1)


class PbsRecord:
    """Some attributes of the job, and those of one node of each kind."""

    def __init__(self, job: Mapping[str, str], nodes: Mapping[str, Mapping[str, str]], time: float) -> None:
        self.job = job
        self.nodes = nodes
        self.time = time

    @property
    def age(self) -> float:
        return time.time() - self.time

    @property
    def asked_sharing(self) -> str:
        found = re.search(r"exclhost|excl|shared", self.job.get("Resource_List.place", ""))
        return found[0] if found else ""

    def sharing(self, host: str) -> str:
        """``exclhost``, ``excl`` or ``shared``. A node's own attribute may overrule the card, or be its default."""
        asked = self.asked_sharing
        rule, _, own = self.nodes.get(self.samples[host], {}).get("sharing", "default_shared").partition("_")
        if rule == "ignore":
            return "shared"
        if rule == "force":
            return "exclhost" if asked == "exclhost" else own
        return asked or own or "shared"

    @functools.cached_property
    def chunks(self) -> list[Chunk]:
        """``exec_host`` and ``exec_vnode`` have a term for each chunk of the request, in its order."""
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
        """The start plus the limit. ``resources_used.walltime`` can be two minutes behind."""
        limit = clock_seconds(self.job.get("Resource_List.walltime", ""))
        start = self.job.get("stime", "")
        with contextlib.suppress(ValueError):
            began = float(start) if start.isdigit() else time.mktime(time.strptime(start))
            return limit and began + limit
        return None


def short(host: str) -> str:
    return host.partition(".")[0].lower()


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
    """A long value is folded with a newline and a tab, even within a word."""
    return dict(reversed(re.findall(r"(?m)^ +([\w.]+) = (.*)$", text.replace("\n\t", ""))))


_known: dict[str, PbsRecord | None] = {}


def of_job(environ: Mapping[str, str]) -> PbsRecord | None:
    if not environ.get("PBS_JOBID"):
        return None
    if (path := _path(environ)) not in _known:
        _known[path] = _kept(path) or ask(environ)
    return _known[path]


def _path(environ: Mapping[str, str]) -> str:
    """A job that is requeued keeps its id, and gets a new cookie."""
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
    import json
    import tempfile

    qstat = program("qstat", environ)
    pbsnodes = program("pbsnodes", environ)
    answer = _attributes(output_of(qstat, "-f", environ["PBS_JOBID"], timeout=20)) if qstat else {}
    if "exec_host" not in answer or "exec_vnode" not in answer:
        return None
    record = PbsRecord({name: value for name, value in answer.items() if _KEPT.fullmatch(name)}, {}, time.time())
    if pbsnodes:
        answers = {host: _attributes(output_of(pbsnodes, host)) for host in set(record.samples.values())}
        nodes = {
            host: {match[1]: value for name, value in node.items() if (match := _KEPT_OF_NODE.fullmatch(name))}
            for host, node in answers.items()
        }
        record = PbsRecord(record.job, nodes, record.time)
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
