"""Flux as a scheduler. Its job, for the kit, is the instance that this process is in."""

import functools
import re
import shlex
import shutil
import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mpirun_kit import plugin
from mpirun_kit.plugin import Allocation, Card, Host, MPIEnvironmentInvalid, Scheduler, Unsupported, hookimpl, term

_COUNTS = r"-[Nncg]|--(nodes|nslots|cores-per-slot|gpus-per-slot)\b"
_REMOTE_SHELL = """\
#!/bin/sh
while case $1 in -*) ;; *) false ;; esac; do shift; done
broker=$({flux} hostlist --find="$1" instance) || exit 255
shift
exec {flux} exec --noinput --rank="$broker" /bin/sh -c "$*"
"""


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
