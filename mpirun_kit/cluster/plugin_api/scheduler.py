"""What a scheduler plugin is."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mpirun_kit.cluster.facts import Facts
from mpirun_kit.errors import Unsupported, term
from mpirun_kit.placement.allocation import Allocation, Host
from mpirun_kit.process import proc_table
from mpirun_kit.units import clock_text

CARD_REQUESTS = ("account", "queue", "name", "qos", "directives", "gpus", "memory", "exclusive", "shared")
Reasoned = dict[str, tuple[str | None, str]]  # each variable's value, or None to remove it, and the reason


@dataclass(frozen=True, slots=True)
class Route:
    """How an ``mpiexec`` is to start its daemons on other nodes. With nothing set, it uses ssh.

    ``native`` is the name that launchers know the scheduler's own way by. ``remote_shell`` is the text of a script
    that takes a host and a shell command, as ssh does. ``environ`` gives each variable a value, or None to remove it,
    and a reason. ``over_ssh`` holds shell commands that ranks must run first if the user has chosen another way.
    """

    native: str = ""
    remote_shell: str = ""
    environ: Mapping[str, tuple[str | None, str]] = field(default_factory=dict)
    over_ssh: tuple[str, ...] = ()


class NodeUse(NamedTuple):
    """What a launch uses of one node."""

    ranks: int
    cpus: int
    cpus_per_rank: int | None  # None where its ranks differ
    threads: int  # the fewest that a rank has
    gpus: int
    megabytes: int  # 0 unless every rank of the launch says how much it needs
    needs_memory: bool  # some rank here says
    cores: int | None  # that the node has, if that is known
    all_memory: bool = False  # the job wants all of the node's, which ``megabytes`` gives if it is known


class Card(NamedTuple):
    """What a job must be given for a launch to fit. Its texts are as the user gave them, and of one line each."""

    nodes: tuple[NodeUse, ...]  # in the order of the ranks
    whole_nodes: bool
    on_cores: bool  # each CPU is a core, and not one of its hardware threads
    seconds: int
    account: str | None
    queue: str | None
    name: str | None
    directives: tuple[str, ...]  # the site's and then the user's, in the scheduler's syntax and without its prefix
    qos: str | None = None
    exclusive: bool | None = None  # what the user said of ``whole_nodes``, if anything
    users_directives: tuple[str, ...] = ()  # among ``directives``
    spares: int = 0  # how many of ``nodes``, at their end, are spare. The job must then outlive a node
    exclude: tuple[str, ...] = ()  # hosts that the job is not to be given
    variables: tuple[tuple[str, str], ...] = ()  # that the kit exports after the header

    @property
    def clock(self) -> str:
        """The time limit as HH:MM:SS."""
        return clock_text(self.seconds)

    def site_gives(self, option: str) -> bool:
        """Whether one of the directives has an option that matches this regular expression."""
        return any(re.search(rf"(^|\s)({option})", directive) for directive in self.directives)

    def site_lines(self, refused: str, overruled: Mapping[str, object]) -> list[str]:
        """The directives, without those of the site whose option, a regular expression, has a value in ``overruled``.

        Such a directive of the user's is refused. So is any whose option matches ``refused``, as it sets a count.
        """
        lines = []
        for directive in self.directives:
            if re.search(rf"(^|\s)({refused})", directive):
                raise Unsupported(
                    f"The directive {directive!r} sets a count that comes from the launch. "
                    f"Remove it, and use {term('counts')}."
                )
            if not any(value and re.fullmatch(rf"({option})\s*\S*", directive) for option, value in overruled.items()):
                lines.append(directive)
            elif directive in self.users_directives:
                raise Unsupported(f"The directive {directive!r} sets what another option of the card does. Keep one.")
        return lines


class Scheduler:
    """Answers for one batch system. Only ``name`` and ``read`` are required."""

    name: str
    job_variables: tuple[str, ...] = ()  # that a farm's tasks must not inherit. One that ends in _ or * is a prefix
    kept_variables: tuple[str, ...] = ()  # those among them that they do inherit
    cpus_variable = ""  # that says how many CPUs a task has. A farm sets it for each line
    incidental_variables: tuple[str, ...] = ()  # others that only say which job or host this is
    work_variables: tuple[str, ...] = ()  # those among all these that change a result, such as an array's index
    offers: tuple[str, ...] = ()  # which of ``CARD_REQUESTS``, spares and exclude its ``card`` handles
    job_options: tuple[str, ...] = ()  # of its own launcher, which ask for what the job's card must ask for too
    ending_signals: tuple[int, ...] = ()  # that announce the job's end, beside SIGTERM and SIGHUP
    keeps_lost_launches = False  # one that has lost a node may hold its CPUs on the others for the rest of the job
    counts_threads = False  # whether its CPUs are hardware threads, where ``read`` does not give a host's cores

    def read(self, environ: Mapping[str, str]) -> Allocation | None:
        """The job that this process is in, or None. It is called for each plan, so cache what is slow to learn."""
        raise NotImplementedError

    def in_job(self, environ: Mapping[str, str]) -> bool:
        """Whether this process is in one of its jobs. It is called for every command, so ask no server."""
        return self.read(environ) is not None

    def end_time(self, environ: Mapping[str, str]) -> float | None:
        """When the job will be ended, in seconds since 1970. It is asked again near that time, which may have moved."""
        return None

    def lost_hosts(self, environ: Mapping[str, str]) -> Collection[str]:
        """The names of the job's hosts that have died while the job goes on. Ask anew at each call."""
        return ()

    def give_up(self, environ: Mapping[str, str], hosts: Collection[str]) -> None:
        """Ask for these hosts, which no longer answer, to be taken out of the job."""

    def addresses_near(self, host: str) -> Iterable[str]:
        """For a host whose name does not resolve: where it reaches that host, or others on the same network."""
        return ()

    def submit_host(self, environ: Mapping[str, str]) -> str | None:
        """The host that the job was submitted from, by which a site may be recognised."""
        return None

    def first_environ(self, environ: Mapping[str, str]) -> Mapping[str, str] | None:
        """The variables that the job's script or shell began with, if this process descends from it.

        A launcher's variables among them came from whoever submitted the job, and do not make this process a rank.
        """
        return None

    def route(self, facts: Facts, hosts: Sequence[Host], overlap: bool) -> Route:
        """How an ``mpiexec`` reaches ``hosts``, which ``overlap`` says that other work shares.

        Its daemons must get all that the job has there. It must not touch the system.
        """
        return Route()

    def card(self, card: Card) -> Sequence[str]:
        """The lines of a job script's header that ask for all of ``card``. It must not touch the system."""
        raise Unsupported(f"The plugin of the scheduler {self.name} writes no job card. Write it from the plan.")

    def for_rocoto(self, card: Card) -> Sequence[tuple[str, str]]:
        """The elements of a Rocoto task, each as its tag and its text, from which Rocoto writes the same card."""
        raise Unsupported(f"The plugin of the scheduler {self.name} has no form for Rocoto. Use --json or --shell.")

    def for_cylc(self, card: Card) -> Sequence[tuple[str, str]]:
        """The keys and values of a Cylc task's directives, but for the time limit."""
        raise Unsupported(f"The plugin of the scheduler {self.name} has no form for Cylc. Use --json or --shell.")


def child_of(is_daemon: Callable[[str], bool]) -> tuple[str, dict[str, str]] | None:
    """The command line of the nearest ancestor that is such a daemon, and the variables that its child began with."""
    child = proc_table.find(os.getpid())
    while child is not None and child.parent:
        title = " ".join(proc_table.words(child.parent)).strip()
        if is_daemon(title):
            variables = proc_table.environ(child.pid)
            return (title, variables) if variables else None  # /proc may hide other users' processes
        child = proc_table.find(child.parent)
    return None
