"""Everything that the coordinator, the agents and the workers say to each other.

A message is a plain tuple, since those pickle fastest. Its first field is its kind, and the comments name the rest.
The protocol is private: all ends are the same installation.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn

from mpirun_kit.errors import Failure
from mpirun_kit.farm.wire.blobs import Blob, Packed
from mpirun_kit.process.tree import GRACE
from mpirun_kit.process.variables import Changes, is_listed

if TYPE_CHECKING:
    from mpirun_kit.watch.watcher import Verdict

# The kinds of task. Stored tasks hold these strings.
SHELL, CALL, CHUNK, LAUNCH, HOLD, ACTOR, WAIT = "shell", "call", "chunk", "launch", "hold", "actor", "wait"
MAX_CHUNK = 4096  # items of a map that travel together
BATCH_SECONDS = 0.008  # of work in one batch
CommandPayload = bytes | tuple[bytes, dict[bytes, bytes]]  # shell text, and any variables that it needs
ModuleSource = tuple[str, bytes]  # the path of one of the user's own modules, and its text as the script imported it
Sources = dict[str, ModuleSource]  # by the modules' names
# A module, a path in it, a digest of the script's value or else a description of it, and its pickle if it has one.
ModuleValue = tuple[str, tuple[Any, ...], bytes | str, Packed]
ModuleValues = tuple[ModuleValue, ...]
WARNING_FILTERS = "warnings", ("filters",)
# A file's size, its time of change in nanoseconds, and a digest of its content if it is small.
# A file that is not there has an empty one. docs/journal.md has the other forms.
Stamp = tuple[int | str, ...]


class Options(NamedTuple):
    """How a task is run. Stored tasks hold these by name, so a new field needs a default."""

    cpus: int = 1
    gpus: int = 0
    threads: int = 1  # its OMP_NUM_THREADS, or 0 to leave that alone
    pin: bool = False
    timeout: float | None = None
    retries: int = 0
    always: bool = False
    watch: dict[str, Any] | None = None
    shell: str = "/bin/sh"
    cwd: str | None = None
    memory: int = 0  # bytes to reserve
    priority: int = 0
    inputs: tuple[str, ...] = ()  # absolute paths
    outputs: tuple[str, ...] = ()
    real_outputs: tuple[tuple[str, str], ...] = ()  # an output, and another spelling of it with links resolved
    module_settings: ModuleValues = ()
    reloads: int = 0  # how often the script had reloaded its modules
    setup: bytes = b""  # shell commands that repeat what a command file had set some time before this line
    changes: tuple[tuple[str, bytes], ...] = ()  # those for what it has set since, by subject. The last is a cd
    switches: str | None = None  # the letters of its options that would disturb those commands, as e and x would
    error_trap: bytes = b""  # the command that sets it
    script: str = ""  # the line's $0
    patterns: tuple[str, ...] = ()  # of declared inputs
    named: tuple[tuple[str, str], ...] = ()  # files that an MPI job uses past the observer, each with its act
    variables: Changes = ()  # of the script's os.environ, from when the farm opened until the task was added


FaultKind = Literal[
    "exit", "error", "crash", "memory", "timeout", "hung", "killed", "refused", "skipped", "unmade", "cancelled", "dry"
]


class Fault(NamedTuple):
    """Why an attempt did not succeed. Stored tasks hold these in order, so a new field goes last."""

    kind: FaultKind
    message: str
    status: int | None = None
    tail: str = ""  # the end of its output
    exception: Packed = b""  # of an error
    detail: str = ""  # an error's traceback, or what hung processes were doing
    first_failure: tuple[Any, ...] | None = None  # of an MPI job: the fields of its ``Failure``
    stacks: tuple[Any, ...] = ()  # of an MPI job that hung

    @property
    def cause(self) -> str:
        """As in ``Failure``."""
        if self.first_failure:
            return Failure(*self.first_failure).cause or ""
        if self.kind in ("exit", "crash") and self.status:
            return "signal" if self.status < 0 else "exit status"
        return "out of memory" if self.kind == "memory" else ""


WOULD_RUN = Fault("dry", "would run, so a dry run has no result of it")


class RemoteTraceback(Exception):
    """The traceback of an exception in another process."""


class Unopened(Exception):
    """A task's name, its fault and its host. The coordinator unpickles nothing, so the caller makes the exception."""


class Observed(NamedTuple):
    """What an attempt did to files, by their names."""

    used: dict[str, Stamp]  # as it found them. A folder that it listed has a slash at its end
    left: dict[str, Stamp]  # those that it made, changed or removed
    words: tuple[str, ...] = ()  # the variables that its scripts name, and that its programs asked for
    unobserved: tuple[str, ...] = ()  # programs
    objection: str = ""  # why its result is not to be reused
    leftovers: dict[str, Stamp] = {}  # noqa: RUF012 - as in the journal's record of that name

    def joined(self, later: Observed) -> Observed:
        left = self.left | later.left
        return Observed(
            {name: stamp for name, stamp in (self.used | later.used).items() if stamp or name not in left},
            left,
            tuple({*self.words, *later.words}),
            tuple(sorted({*self.unobserved, *later.unobserved})),
            self.objection or later.objection,
            self.leftovers | later.leftovers,
        )


NOTHING_OBSERVED = Observed({}, {})


class Observing(NamedTuple):
    """How a farm's tasks are observed. Without a state folder, only those that may be retried are."""

    has_state: bool
    places: tuple[str, str, str]  # the fields of ``Places``
    rules: str  # as observer/files.c reads them
    logs: str  # how the paths of the logs start
    token: str  # of the run
    why_absent: str

    def launch_log(self, attempt: int) -> str:
        """The path of an MPI task's log, which is the same on all its nodes."""
        return f"{self.logs}{self.token}.launch{attempt}"


class Settings(NamedTuple):
    """What an agent needs before its first task."""

    token: str  # marks the processes of this agent's tasks
    slots: tuple[int, ...]  # the farm's, among the node's ``divisions``
    divisions: int
    pinnable: bool  # false where the launcher has placed the agent, and the node is not the farm's to divide
    gpus: tuple[int, ...]
    gpu_variable: str
    env: tuple[tuple[str, str], ...]
    pinned_env: tuple[tuple[str, str], ...]  # more variables, for tasks that have CPUs of their own
    hidden_variables: tuple[str, ...]  # that tasks do not inherit, as ``is_listed`` reads them
    kept_variables: tuple[str, ...]  # those among them that they do
    stack: int | None
    inherit_streams: bool
    samplers: bytes
    in_job: bool
    silence: float  # seconds after which the coordinator gives a node up
    grace: float | None = None  # seconds before the job's end at which tasks are told to stop, if the user has said
    earlier_token: str = ""  # marks the tasks of this node's earlier agents, which it kills first
    dead_runs_token: str = ""  # the same for the state folder's last run, if that died
    removed_variables: tuple[str, ...] = ()  # that the modules of a command file's lines have unset
    line_prefix: tuple[str, ...] = ()  # words in front of the shell of each
    observing: Observing | None = None
    cpus_variable: str = ""  # by which the job's scheduler tells a task how many CPUs it has

    def cpu_variables(self, cpus: int) -> dict[str, str]:
        return {self.cpus_variable: str(cpus)} if self.cpus_variable else {}

    def hidden_among(self, names: Iterable[str]) -> set[str]:
        """Those of these variables that no task gets."""
        hidden = {name for name in names if is_listed(name, self.hidden_variables)}
        return {name for name in hidden if not is_listed(name, self.kept_variables)} - {
            *dict(self.env),
            self.cpus_variable,
        }


def kill_delay(grace: float | None) -> float:
    """Seconds from a task's SIGTERM to its SIGKILL. The rest of the grace is for the farm's own end."""
    return GRACE if grace is None else max(grace - 10, 0.75 * grace)


class Withheld(NamedTuple):
    """What other work of the caller has of a node. CPUs and GPUs are positions in the lists of its ``Settings``."""

    cpus: frozenset[int] = frozenset()
    gpus: frozenset[int] = frozenset()
    memory: int = 0


class WorkerSettings(NamedTuple):
    """What a worker needs before its first task."""

    path: list[str]
    argv: list[str]
    shared: Packed
    hooks: Packed  # setup and teardown
    sizes: list[tuple[int, int, int | None]]  # the CPUs, GPUs and memory of each kind of node
    log_levels: dict[str, int]  # of the script's loggers; empty if it has no handler
    module_settings: ModuleValues = ()  # for ``setup``
    keeps_mail: bool = False  # a result is stored, and with it what its task sent to actors


Result = Packed | Fault
Usage = tuple[int, float]  # peak memory in bytes, and CPU seconds
NO_USAGE: Usage = 0, 0.0
Slots = list[int]
Address = tuple[int, int] | None  # a node and one of its workers, or None for the caller

# Mail. The second field is always the actor's name.
ToMailboxes = (
    tuple[Literal["lookup"], str]
    | tuple[Literal["send"], str, str, list[Packed], dict[int, int], int]  # sender, letters, asks by position, weight
    | tuple[Literal["stop"], str]
    | tuple[Literal["up"], str]
    | tuple[Literal["handled"], str, Address, int, int, int]  # source, letters, asks, weight
    | tuple[Literal["answer"], str, Address, int, Result]  # source, the ask's number
    | tuple[Literal["fault"], str, Fault]
)
Delivery = tuple[Literal["deliver"], str, Address, str, list[Packed], dict[int, int], int]  # source, then as send
FromMailboxes = (
    Delivery
    | tuple[Literal["finish"], str]
    | tuple[Literal["credit"], str, int]
    | tuple[Literal["reply"], str, int, Result]  # the ask's number
    | tuple[Literal["closed"], str, str]  # why
)

ToAgent = (
    tuple[Literal["run"], int, str, Any, tuple[Any, ...], int]  # attempt, kind, payload, options, line
    | tuple[Literal["setup"], Settings]
    | tuple[Literal["python"], WorkerSettings]
    | tuple[Literal["modules"], Sources]
    | tuple[Literal["writers"], int, list[str]]  # the question's number, and which files it is about
    | tuple[Literal["stop_at"], float]  # when the farm will stop its tasks, in seconds since 1970
    | tuple[Literal["keep"], list[Blob], list[bytes]]  # blobs that later messages name; keys of others to forget
    | tuple[Literal["recall"], int]  # how many queued attempts to give back
    | tuple[Literal["withdraw"], int]  # attempt
    | tuple[Literal["kill"], int]  # attempt
    | tuple[Literal["pause"], int, bool]  # attempt, whether its watch is paused
    | tuple[Literal["ping"], int]  # attempt
    | tuple[Literal["mail"], int, FromMailboxes]  # worker
    | tuple[Literal["hold"], bool]  # whether to stop passing on output
    | tuple[Literal["withhold"], Withheld | None]  # None once no other work is on the node
    | tuple[Literal["finish"]]  # end when idle
    | tuple[Literal["abort"], int, bool, bool]  # end now; the first signal, and then as in the event ``Stop``
    | tuple[Literal["signal"], int]  # for what runs
)

# attempt, slots, start, end, fault, value, family, usage, files
Ended = tuple[
    Literal["ended"], int, Slots, float, float, Fault | None, Packed | None, Packed | None, Usage, Observed | None
]
# attempt, slot, start, end, results, how many more items the agent keeps or None at the end, usage, and the files of
# each item by its place among these. Those under -1 count for all
Items = tuple[Literal["items"], int, int, float, float, list[Result], int | None, Usage, dict[int, Observed]]
FromAgent = (
    Ended
    | Items
    | tuple[Literal["started"], int, Slots, float]  # attempt, slots, time
    | tuple[Literal["ready"]]  # it has ended what earlier agents left on its node
    | tuple[Literal["beat"], bool]  # from the transport: it lives, and whether it is waiting for a disk
    | tuple[Literal["gpus"], int]  # how many it really has, if fewer than it was told
    | tuple[Literal["back"], list[int], bool]  # attempts, whether it answers a recall
    | tuple[Literal["held"], int, Slots, int, Slots, Slots]  # attempt, slots, and a ``Pool``'s three fields
    | tuple[Literal["pong"], int, Observed | None]  # attempt, and what its ranks on this node did to files
    | tuple[Literal["appending"], int, float, dict[str, Stamp], bool]  # attempt, start, files, whether it has made any
    | tuple[Literal["output"], int, int, bytes]  # attempt, stream
    | tuple[Literal["log"], int, str]  # attempt
    | tuple[Literal["record"], dict[str, Any], list[str]]  # of ``logging``; the loggers that have handled it
    | tuple[Literal["warning"], int, str]  # attempt, or 0
    | tuple[Literal["verdict"], int, "Verdict", str]  # attempt, verdict, reason
    | tuple[Literal["mail"], int, list[ToMailboxes], int]  # worker, mail, the attempt that it is running or 0
    | tuple[Literal["writers"], int, list[str]]  # the question's number, and the files that are open for writing
    | tuple[Literal["fatal"], Fault]  # it can run no task
    | tuple[Literal["teardown"], Fault]
    | tuple[Literal["signalled"], int]
    | tuple[Literal["bye"]]
)

Inputs = list[tuple[str, Result]]  # each with the name of its task
CallReport = tuple[float, Result, Packed | None, Usage]  # its end, its result, and the tasks that it added
ToWorker = (
    tuple[Literal["start"], WorkerSettings, bool, Sources]  # whether it is for an actor
    # These two begin with any new modules, their values unless those are the last task's, a directory and a name.
    # A batch then has its function, the first index if it is of a map, its items, and the inputs if it is of one call.
    | tuple[Literal["batch"], Sources, ModuleValues | None, str, str, Packed, int | None, list[Any], Inputs]
    | tuple[Literal["actor"], Sources, ModuleValues | None, str, str, Packed]  # class and arguments
    | tuple[Literal["finish"]]
)
FromWorker = (
    tuple[Literal["ready"]]
    | tuple[Literal["done"], bool, Fault | None, Usage]  # whether it has sent mail, and an actor's fault
    | tuple[Literal["item"], int, Result | CallReport]  # the position of one that is not in the shared buffer
    | tuple[Literal["log"], str]
    | tuple[Literal["record"], dict[str, Any], list[str]]
    | tuple[Literal["fatal"], Fault]
    | tuple[Literal["teardown"], Fault]
)


def unknown(message: NoReturn) -> NoReturn:
    """Ends each chain of tests of a message's kind. mypy proves that it is never reached."""
    raise AssertionError(f"a message of an unknown kind: {message!r:.200}")
