"""HPE Cray PALS ``mpiexec``, under PBS."""

import os
import re
import signal
from collections.abc import Iterator, Mapping
from dataclasses import replace

from mpirun_kit.plugin import Detection, Enclosing, Facts, Launcher, Line, Request, Sign, hookimpl, term

_REPORT = r"(?m)^(\S+): (?:rank (\d+)|shepherd(?= died from signal 9)) (exited with code|died from signal) (\d+)"
# Daemons ping each other in a tree. Where a message names two nodes, the dead one is the second.
_LOST_NODE = (
    r"(?:ping failed on \S+: (?:Couldn't forward RPC ping\S* to child|No reply from)|ping RPC timeout from) ([\w.-]+)"
    r"|ping failed on ([\w.-]+): Application \S+ not found"
)
_PASSED_ON = ("HUP", "INT", "QUIT", "ABRT", "ALRM", "TERM", "USR1", "USR2")


class Pals(Launcher):
    """The mpiexec of Cray's PALS."""

    name = "pbs_cray_intel"
    rank_variable = "PALS_RANKID"
    aliases = ("pals",)
    own_variables = ("PALS_",)
    launch_variables = ("PALS_AP*", "PALS_DEPTH", "PALS_LOCAL_", "PALS_NODEID", "PALS_RANKID", "PALS_SPOOL_DIR")
    scheduler = "pbs"
    offers = ("placement", "any_order", "binding", "label_io")
    isolation = "PALS takes --ppn for all programs or none, and those that have it are not known to share nodes"
    passes_on = tuple(signal.Signals[f"SIG{name}"] for name in _PASSED_ON)
    placing_options = ("--cpu-bind", "--mem-bind", "--gpu-bind")
    failure_marks = ("exited with code", "died from signal", "ping failed on", "ping RPC timeout from")
    replaced_variables = ("TMPDIR",)  # by a path that is too long for a socket

    def read_failure(self, text: str) -> Iterator[Sign]:
        for peer, restarted in re.findall(_LOST_NODE, text):
            yield Sign("lost node", host=peer or restarted)
        for host, rank, how, number in re.findall(_REPORT, text):
            status = int(number) if how == "exited with code" else -int(number)
            if not rank:
                yield Sign("lost node", host=host)
            elif status != -signal.SIGTERM:  # which is how PALS, and PBS at the job's end, end every rank
                yield Sign.of_rank(int(rank), host, status)

    def enclosing(self, environ: Mapping[str, str]) -> Enclosing | None:
        found = super().enclosing(environ)
        several = environ.get("PALS_LOCAL_SIZE", "1") != "1"
        return found and replace(found, several=several, name=environ.get("PALS_APID", ""))

    def detect(self, facts: Facts) -> Detection:
        program = facts.mpiexec("pals")
        if program is None:  # perhaps a site's wrapper, which is good enough if this launcher is named
            unknown = (found for found in facts.find("mpiexec") if not found.flavour)
            return Detection(0, Detection.of(None, "PALS's mpiexec").reason, next(unknown, None))
        if facts.scheduler != "pbs":
            return Detection(0, "this is not a PBS job", program)
        return Detection(100, f"this is a PBS job, and {program.path} is PALS", program)

    def render(self, request: Request) -> Line:
        line, layout = Line(request), request.layout
        line.tune_wrapper(patience=10)  # it may hang once it has lost a node
        line.omit_wrapper()  # PALS names a failed rank itself, and would copy the wrapper in place of the model
        count = request.facts.environ.get("INSIDE_APRUN", "0")
        line.setenv("INSIDE_APRUN", int(count) + 1 if count.isdigit() else 1, "how many launches deep the ranks are")
        if request.label:
            line.option("--label", why=term("label_io"))
        apart = sum(len(group.spans) for group in layout.groups) == len(layout.hosts)
        by_count = apart and all(group.block for group in layout.groups)
        job = layout.allocation if layout.allocation.imagined else request.facts.job or layout.allocation
        job_has_one_node = len(job.hosts) == 1
        if not layout.from_start or not (by_count or job_has_one_node):  # told nothing, it deals ranks over all nodes
            names = "".join(f"{name}\n" * (1 if by_count else ranks) for name, ranks in line.host_names())
            line.option("--hostfile", line.file("hosts", names), why="where each rank goes", kind="fixed")
        if not by_count and "PALS_PPN" in request.facts.environ:
            line.setenv("PALS_PPN", None, "it would override the placement")
        # PALS's depth takes no heed of NUMA domains. Past the cores, it fills one socket's hardware threads first.
        in_order = (request.whole_domains and not request.near_gpus) or line.given("--cpu-bind")
        pin = request.binding != "none" and not (in_order and layout.on_cores and not layout.reserved)
        for index, group in enumerate(layout.groups):
            if index:
                line.separator()
            line.option("-n", group.ranks, why="the number of ranks", kind="fixed")
            if by_count:
                why = term("rpn") if group.per_node else "the ranks that go on each node"
                line.option("--ppn", group.per_node or group.block, why=why, kind="fixed")
            line.option("--depth", group.cpus, why=group.why_cpus, kind="fixed")
            # Depth without a binding leaves threads on too few CPUs, so a site may change this but never drop it.
            binding = "core" if group.threads > group.cpus and request.binding == "depth" else request.binding
            why = (
                "the ranks pin themselves" if pin else f"the binding of {request.site.name or 'every site by default'}"
            )
            line.option("--cpu-bind", "none" if pin else binding, why=why, kind="fixed" if pin else "required")
            line.program(group, pin=pin)
        if not _copies_will_run(line) and not line.given("--transfer"):
            why = "PALS would run a copy of each first word, and only a compiled model runs anywhere"
            line.option("--no-transfer", why=why)
            line.parts.insert(0, line.parts.pop())  # it is an option of the whole launch
        return line


def _copies_will_run(line: Line) -> bool:
    """Whether the programs can run from the copies that PALS makes by their last names, to spare the shared disk."""
    request = line.request
    firsts = [part.words[0] for part in line.parts if part.kind == "program"]
    programs = [group.argv[0] for group in request.layout.groups]
    if firsts != programs or len(set(programs)) != len(set(map(os.path.basename, programs))):
        return False
    return all(map(request.runs_from_anywhere, dict.fromkeys(programs)))


@hookimpl
def mpirun_kit_launchers() -> list[Launcher]:
    return [Pals()]
