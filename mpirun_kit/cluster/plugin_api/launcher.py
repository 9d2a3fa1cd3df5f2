"""What a launcher plugin is, and the ``Sign`` in which it reports a failure.

A ``Request`` goes into planning a launch, and its ``Details`` come out.
"""

from __future__ import annotations

import functools
import os
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from mpirun_kit.cluster import facts, site
from mpirun_kit.cluster.facts import Facts, MpiLibrary, Program
from mpirun_kit.cluster.plugin_api.scheduler import Reasoned, Scheduler
from mpirun_kit.cluster.site import NO_SITE, Site
from mpirun_kit.expr.commands import Stage
from mpirun_kit.placement.allocation import Allocation
from mpirun_kit.placement.layout import Group, Layout
from mpirun_kit.process.tree import python_call

KILLED_BY_LAUNCHER = (-signal.SIGTERM, -signal.SIGKILL)  # the statuses of ranks that a launcher has ended
MOST_PROGRAMS = 32  # of one launch, whose files are looked at


Cause = Literal[
    "exit status", "signal", "left early", "MPI_Abort", "out of memory", "lost node", "wall clock", "missing library"
]
OF_THE_JOB: tuple[Cause, ...] = ("lost node", "wall clock")  # no rank is to blame
OWN_STATUS: tuple[Cause, ...] = ("exit status", "signal")  # the rank ended with a status that a caller may accept


class Sign(NamedTuple):
    """One message about a failure. ``status`` is an exit code, or minus a signal's number. None is not known."""

    cause: Cause | None
    rank: int | None = None
    host: str | None = None
    status: int | None = None
    abort_code: int | None = None  # that was given to MPI_Abort

    @classmethod
    def of_rank(cls, rank: int | None, host: str | None, status: int) -> Sign:
        """The sign of a rank that has ended with this status."""
        return cls("signal" if status < 0 else "exit status", rank, host, status)


def signal_described(text: str) -> int | None:
    """The signal whose description, such as "Segmentation fault", ``text`` starts with."""
    described = (number for number in signal.Signals if text.startswith(signal.strsignal(number) or number.name))
    return next(map(int, described), None)


Kind = Literal["default", "required", "fixed", "local", "program", "other"]


class Part(NamedTuple):
    """Some words and why they are there. A local part is a group's own option, and a program starts ranks."""

    words: tuple[str, ...]
    why: str
    kind: Kind = "other"

    @property
    def name(self) -> str:
        return "" if self.kind in ("program", "other") else site.option_name(self.words[0])


class WrapperSettings(NamedTuple):
    """Whether each rank runs under process/rank_wrapper.pl, and what the launcher needs of that."""

    wanted: bool = False
    patience: float | None = None  # seconds after a failure at which the kit ends the other ranks, if it is to
    linger: int = 0  # seconds that it waits after a failure, for a launcher that would lose the last output
    least: float = 0  # seconds that it lasts after a success, for a launcher that would miss a quicker end
    follows_mpi: bool = True  # false where ranks are given no connection that the wrapper could follow


@dataclass(eq=False, repr=False)
class Details:
    """All that explaining and running a launch need. A serial program has no ``layout``."""

    # What the kit has decided.
    site: Site = NO_SITE
    why_site: str = ""
    why_launcher: str = ""
    layout: Layout | None = None
    folder: str = ""  # for generated files
    needs_folder: bool = False  # even if there is no file to write in it
    clear: bool = False  # it starts from an empty environment
    binding: str = "none"
    isolate: str = ""  # why its groups have nodes of their own
    in_order: bool = True  # the ranks lie on the hosts as the layout has them
    nodes_asked: int | None = None
    added: tuple[str, ...] = ()  # options from the command line
    excluded: tuple[str, ...] = ()  # the hosts that the user leaves out, of this job or not
    avoided: dict[str, str] = field(default_factory=dict)  # the job's hosts that it keeps off, each with the reason
    of_scheduler: bool = False  # the launcher is a scheduler's own
    obstacle: str = ""  # why it cannot be run here
    lacks_modules: bool = False  # its programs' modules could not be loaded here, as ``obstacle`` says

    # What the launcher adds.
    parts: list[Part] = field(default_factory=list)
    env: Reasoned = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    subcommand: tuple[str, ...] = ()  # words between the launcher's name and its options
    before: tuple[str, ...] = ()  # a command that must have run once before the launch
    cancel: tuple[str, ...] = ()  # a command that ends the ranks, where they outlive a killed launcher
    wrapper: WrapperSettings = field(default_factory=WrapperSettings)
    observed: bool = False  # the ranks load the observer, unless their exit is trusted
    observer_env: dict[str, str] = field(default_factory=dict)  # brings it to ranks that have no wrapper
    names_hosts: bool = False
    signals_children: bool = False  # the launcher's signals reach a rank's children, so its wrapper passes none on
    mismatch: str = ""  # why the launcher cannot make one MPI world of the programs
    pins_ranks: bool = False  # some ranks pin themselves
    unpinned: bool = False  # the launcher cannot bind here
    movable: bool = True  # the kit may choose its nodes, cores and GPUs, to keep it apart from other work
    waits_for_room: bool = False  # the scheduler holds it back while other launches have its CPUs

    @property
    def unset(self) -> list[str]:
        return [name for name, (value, _) in self.env.items() if value is None]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a ``Line`` without its request."""
        return Details, (), {each.name: getattr(self, each.name) for each in fields(Details)}

    def likely_mpi(self) -> MpiLibrary | None:
        """The programs' MPI, which only a ``Line`` knows from its ``Request``."""
        return None


@dataclass(frozen=True, slots=True)
class Detection:
    """How well a launcher suits this machine. The highest score above 0 wins; a scheduler's own scores 100."""

    score: float
    reason: str
    program: Program | None = None

    @classmethod
    def of(cls, program: Program | None, name: str) -> Detection:
        """The score that a program has by where it was found."""
        if program is None:
            return cls(0, f"{name} is neither beside the interpreter nor on PATH")
        return cls(program.score, f"{name} is {program.place}: {program.path}", program)


class Input(NamedTuple):
    """What a launch has on its standard input."""

    size: int | None = 0  # None for a pipe
    reopens: bool = False  # opening it anew through /proc gives the same bytes
    finite: bool = True


@dataclass(eq=False, repr=False)
class Request:
    """All that goes into planning a launch. Planning completes a copy of it, and hands that to ``render``."""

    # What the kit's own callers vary.
    nodes: int | None = None
    exclude: tuple[str, ...] = ()
    allocation: Allocation | None = None  # a farm's share of the job
    placed: Layout | None = None  # to plan a launch again, for the place that it has been given
    folder: str = ""  # for generated files. Planning names one if there is none
    stdin: Input = field(default_factory=Input)
    substitute: Callable[[Group], Group] | None = None  # gives each group a probe in place of its program
    agents: bool = False  # the ranks are the kit's helpers: unbound, with no prefix, and with all of their nodes
    batch: bool = False  # the ranks work through a list of serial commands
    is_independent: bool = False  # the ranks use no MPI, and each should outlive the others and their nodes
    shares: bool = False  # it shares the job with the script's other work, and leaves out the nodes that are lost
    unpinned: bool = False  # other work may be pinned to its cores
    is_offline: bool = False  # its programs are only names, and this host's files say nothing of them
    is_run: bool = False  # the kit will run the plan, so the wrappers report to ``folder``
    usage: bool = False  # and say what their ranks used
    accepted: frozenset[int] = frozenset()  # statuses that are no failure

    # What planning finds and decides.
    stage: Stage = field(init=False)
    facts: Facts = field(init=False)
    site: Site = field(init=False)
    scheduler: Scheduler = field(init=False)  # of the job
    launcher: Launcher = field(init=False)
    program: Program | None = field(init=False)  # the launcher's
    layout: Layout = field(init=False)
    environ: Mapping[str, str] = field(init=False)  # what the launch adds to the caller's variables
    prefixes: Mapping[int, Sequence[str]] = field(init=False)  # from plugins, by a group's first rank
    added: tuple[str, ...] = ()  # options from the command line, which ``Line`` treats as it does the site's
    overlap: bool = False  # other work shares the nodes, so the launch must not wait for them to be free
    binding: str = "none"  # or depth, or core
    plain_nodes: bool = False  # a launcher's own numbering of cores can be trusted
    whole_domains: bool = True  # ranks that take cores in order are split over NUMA domains no more than they must be
    near_gpus: bool = False  # ranks are to choose their GPUs, and pin themselves to the cores nearest to those
    hidden_gpus: str | None = None  # this host's own GPUs, where their variable is kept from the launcher
    own_stdin: bool = False  # rank 0 opens its input itself
    wrapped: bool = False  # each rank is to run under the wrapper that reports its end
    why_unobserved: str = "they are the kit's own"  # empty if the ranks are to load the observer

    @property
    def label(self) -> bool:
        return self.stage.job is not None and self.stage.job.label_io

    @property
    def distribution(self) -> str | None:
        return self.stage.job.scheduler_distribution if self.stage.job else None

    def variables(self, group: Group | None = None) -> dict[str, str]:
        """All that the launcher starts with, or the ranks of a group."""
        return {**self.facts.environ, **self.environ, **dict(group.environ if group else ())}

    def words_of(self, group: Group, most: int | None = None) -> list[str]:
        """A group's prefixes, and then its own words, or the first ``most`` of those."""
        return [*self.prefixes.get(group.first, ()), *group.prefix, *group.argv[:most]]

    @functools.cached_property
    def libraries(self) -> list[MpiLibrary]:
        """The MPI of each program that is known to have one. What Python will load cannot be told."""
        groups = [] if self.is_offline or self.agents else self.layout.programs[:MOST_PROGRAMS]
        compiled = (group for group in groups if not os.path.basename(group.argv[0]).startswith("python"))
        found = (facts.mpi_of(g.argv, g.cwd or self.stage.cwd, self.variables(g)) for g in compiled)
        return list(filter(None, found))

    def runs_from_anywhere(self, program: str) -> bool:
        """Whether a copy of it in another folder would do the same."""
        return facts.runs_from_anywhere(program, self.stage.cwd, self.variables())

    def may_spawn(self) -> bool:
        """Whether a program may start further ranks by MPI_Comm_spawn."""
        known: Sequence[MpiLibrary | None] = self.libraries or (None,)
        groups = self.layout.groups[:MOST_PROGRAMS]
        return not self.agents and any(facts.may_spawn(group.argv, each) for group in groups for each in known)

    def likely_mpi(self) -> MpiLibrary | None:
        """The programs' MPI. For an interpreter, which loads one as it runs, mpi4py's or that of the best mpiexec."""
        if self.libraries:
            return self.libraries[0]
        for group in self.layout.groups:
            if facts.is_interpreted(group.argv, group.cwd or self.stage.cwd, self.facts.environ):
                family = facts.mpi4py_library() or self.facts.mpiexec_family
                return facts.guessed(group.argv[0], family) if family else None
        return None


@dataclass(frozen=True, slots=True)
class Enclosing:
    """A launch that this process is a rank of, by the evidence of ``variable``."""

    variable: str
    rank: int
    size: int | None = None
    several: bool = False  # there are other ranks, though ``size`` is not known
    name: str = ""  # tells this launch from others
    connected: bool = False  # the launcher is known to be listening


class Launcher:
    """Renders a layout for one launcher. It expresses each request or raises ``Unsupported``."""

    name: str
    command = "mpiexec"  # shown in a plan made where the launcher is not installed
    rank_variable = ""  # holds each rank's number; needed to pin ranks or give them GPUs
    size_variable = ""  # holds the number of ranks
    aliases: tuple[str, ...] = ()
    # In these lists of variables, an entry that ends in _ or * is a prefix.
    own_variables: tuple[str, ...] = ()  # all of its own, which must not reach a farm's tasks
    kept_variables: tuple[str, ...] = ()  # those among them that do
    task_variables: tuple[tuple[str, str], ...] = ()  # that keep its ranks on the CPUs of a farm's task that calls it
    launch_variables: tuple[str, ...] = ()  # those that describe one launch, as opposed to settings
    replaced_variables: tuple[str, ...] = ()  # the user's that it changes for its ranks. A farm's tasks get them back
    names_gpus = False  # whether it sets the variable of visible GPUs on each node, numbering each rank's from 0
    stdin_limit: int | None = None  # bytes of input that it can hold for a rank that is slow to read
    mismatch_cure = "Use the mpiexec that came with that library: load its module, or choose with --launcher."
    scheduler = ""  # set if it works only in this scheduler's jobs
    # Which it renders of: placement, binding, turbo, label_io, scheduler_distribution, and hosts in any_order.
    offers: tuple[str, ...] = ()
    isolation = ""  # a reason why one group with .rpn() gives every group nodes of its own
    forwards_limits = False  # whether ranks on other nodes inherit its stack limit
    failure_marks: tuple[str, ...] = ()  # one of these texts is in each line that ``read_failure`` needs
    lost_daemon_marks: tuple[str, ...] = ()  # texts by which it says that it has lost a daemon, but not where
    abort_marks: tuple[str, ...] = ()  # texts by which it says that it was aborted, though it may exit with 0
    ending_marks: tuple[str, ...] = ()  # texts by which it says that it is now killing the ranks itself
    silent_failure = ""  # a sentence on what to suspect when it fails and nothing says why
    passes_on: tuple[int, ...] = ()  # the signals that it sends to its ranks when it gets them
    signals_children = False  # whether its signals reach the children of a rank too, as by their process group
    # A dead node may end a whole launch, so a farm's agents are started in up to so many. With 0 each has its own.
    # Set 1 if the line lets independent ranks outlive a dead node.
    agent_launches = 32
    placing_options: tuple[str, ...] = ()  # by which a user takes the choice of nodes, cores or GPUs from the kit
    host_options: tuple[str, ...] = ()  # after which a rank's host cannot be told from the layout

    def detect(self, facts: Facts) -> Detection:
        """How well it suits this machine. With a score of 0 it must still give its program, to be used by name."""
        raise NotImplementedError

    def render(self, request: Request) -> Details:
        """Build a ``Line``. It must not touch the system."""
        raise NotImplementedError

    def reaches_children(self, facts: Facts) -> bool:
        """``signals_children``, for a launcher in which that depends on the cluster."""
        return self.signals_children

    def excluded_by(self, option: Sequence[str]) -> str | None:
        """The list of hosts in an added option, if that only leaves hosts out. The kit then plans around them."""
        return None

    def read_failure(self, text: str) -> Iterable[Sign]:
        """What a failed launch's standard error says, in order, without the ranks that the launcher itself ended.

        ``text`` has the lines that hold one of ``failure_marks``, and the two after each.
        """
        return ()

    def enclosing(self, environ: Mapping[str, str]) -> Enclosing | None:
        """The launch that these variables belong to a rank of, if it is one of this launcher's."""
        if self.rank_variable not in environ:
            return None
        rank, size = (environ.get(name, "") for name in (self.rank_variable, self.size_variable))
        return Enclosing(self.rank_variable, int(rank) if rank.isdigit() else 0, int(size) if size.isdigit() else None)


class Batch(NamedTuple):
    """Serial commands as shell text, the site's ``serial_runner``, and a way to generate a file.

    ``slots`` is set when there is no launcher, and the runner must itself run that many at once.
    """

    commands: Sequence[str]
    runner: str
    file: Callable[[str, str], str]
    slots: int | None = None

    def on_farm(self, path: str) -> list[str]:
        """Words that run a JSON list of commands on the kit's farm."""
        return python_call("cli.batch_rank", path, *([str(self.slots)] if self.slots else []))


class BatchRunner:
    """Turns a batch into the one program that every rank runs."""

    name: str

    def detect(self, facts: Facts) -> Detection:
        raise NotImplementedError

    def render(self, batch: Batch) -> tuple[Sequence[str], Mapping[str, str]]:
        """The program's words and variables."""
        raise NotImplementedError
