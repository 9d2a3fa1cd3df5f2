"""What the coordinator wants done: messages for agents, notifications for the caller, and blocking requests.

Its work on files reads as sequential code, though it never waits. Each such procedure is a generator, which yields a
request and goes on when the answer has come.
"""

from __future__ import annotations

import itertools
import os.path
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from mpirun_kit.farm.observing.stamps import FileState
from mpirun_kit.farm.state.journal import DryJournal, Journal
from mpirun_kit.farm.state.past import Stored
from mpirun_kit.farm.state.records import Data, Note, Stamps, Trace
from mpirun_kit.farm.tasks.tasks import CHECKING, OnDisk, Task
from mpirun_kit.farm.wire.blobs import Packed
from mpirun_kit.farm.wire.messages import FromMailboxes, Result, ToAgent
from mpirun_kit.units import printable

if TYPE_CHECKING:
    from mpirun_kit.watch.watcher import Verdict, Watch

HERE = -2  # in place of a node's number: the part of the caller's process that launches MPI tasks


class Progress(NamedTuple):
    """The counts that a progress bar shows."""

    ended: int
    failed: int
    total: int


ForFutures = (
    tuple[Literal["began"], Any]  # sink
    | tuple[Literal["settled"], Any, Task, Packed | OnDisk | None]  # sink, the task, and its source's value
    | tuple[Literal["withdrawn"], Any, bool]  # sink, whether the task was cancelled
    | tuple[Literal["items"], Any, int, list[Result]]  # a map's sink, the first index
    | tuple[Literal["abandoned"], Any, BaseException]  # a task's or a map's sink
    | tuple[Literal["mail"], FromMailboxes]
)
ForConsole = (
    tuple[Literal["output"], Task | None, int, bytes]  # stream
    | tuple[Literal["event"], str, object, str]  # kind, subject, message
    | tuple[Literal["record"], dict[str, Any], list[str]]
    | tuple[Literal["verdict"], "Watch", "Verdict", str]
    | tuple[Literal["progress"], Progress]
)


class StartAgents(NamedTuple):
    """Start an agent on each of these nodes."""

    nodes: list[int]


class HangUp(NamedTuple):
    """Close the connection to a node's agent, or give up its start. An agent that hears of that ends its tasks."""

    node: int


class Size(NamedTuple):
    """Lay out an MPI job."""

    task: Task
    ticket: int = 0


class LoadInputs(NamedTuple):
    """Make other tasks' results fit to send to a worker."""

    task: Task
    inputs: list[tuple[str, Result | OnDisk]]


class Examine(NamedTuple):
    """Find these commands' bases, try to unpickle these results, and look at the traces' files."""

    commands: list[tuple[Task, Stored | None]]
    values: list[Data]
    traces: list[Trace]
    is_anew: bool  # files may have changed since the last request


class SetAside(NamedTuple):
    """Move what a task's last attempt left out of the way."""

    task: Task
    files: Stamps


class Look(NamedTuple):
    """Look at files, from ``not_before`` on.

    The answer waits for each file in ``awaited`` to exist and to differ from the state there, but at most until
    ``give_up``.
    """

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    awaited: Mapping[str, FileState | None] = {}
    waited: tuple[str, ...] = ()  # the files of waits
    not_before: float = 0
    give_up: float = 0
    set_aside: tuple[str, ...] = ()  # to rename first
    finds_links: bool = False
    finds_writers: bool = False
    ticket: int = 0

    @property
    def paths(self) -> tuple[str, ...]:
        return *self.inputs, *self.outputs, *self.waited


class Seen(NamedTuple):
    """What a look found. ``states`` has the files that exist."""

    states: Mapping[str, FileState]
    real: tuple[str, ...] = ()  # other spellings of the inputs, with links resolved
    set_aside: Mapping[str, str] = {}  # the new name of each
    being_written: Collection[str] = ()  # by a process of this host


BlockingRequest = StartAgents | HangUp | Size | LoadInputs | Examine | SetAside | Look


class Actions:
    """What the coordinator has yet to have done.

    Notifications must wait until the journal is flushed, so that nobody sees a result that is not yet stored.
    Without a state folder, the journal is one that writes nothing.
    """

    def __init__(self, journal: Journal | None = None) -> None:
        self.is_recorded = journal is not None
        self.journal = journal or DryJournal(None)
        self.now = 0.0
        self.began = 0.0  # when the farm did
        self.messages: defaultdict[int, list[ToAgent]] = defaultdict(list)
        self.writes_first = False  # the journal must be flushed before these messages leave
        self.for_futures: list[ForFutures] = []
        self.for_console: list[ForConsole] = []
        self.requests: list[BlockingRequest] = []
        self._warned_of: set[str] = set()
        self.errors: list[BaseException] = []  # that fail the run at its end

    def set_time(self, now: float) -> None:
        self.now = now
        self.began = self.began or now

    def event(self, kind: str, subject: object, message: str) -> None:
        """Tell the console and the plugins."""
        self.for_console.append(("event", kind, subject, message))

    def note(self, kind: str, task: Task | None, message: str, host: str = "", verdict: str = "") -> None:
        """Record an event, and tell of it."""
        self.journal.write(Note(self.now, kind, printable(message), task.id if task else 0, host, verdict))
        self.event(kind, task or "the farm", message)

    def warn_once(self, subject: str, task: Task | None, message: str) -> None:
        """Note a warning, unless there has been one on that subject."""
        if subject not in self._warned_of:
            self._warned_of.add(subject)
            self.note("warning", task, message)


# A request for a helper thread, or a function that is given the ticket and sees to the answer itself.
Procedure = Generator[Look | Size | Callable[[int], object], Any, None]


class Procedures:
    """Runs procedures. A task has one at a time, which ends if the task stops being checked."""

    def __init__(self, actions: Actions, home: str) -> None:
        self._actions = actions
        self._home = os.path.join(home, "")
        self._tickets = itertools.count(1)
        self._waiting: dict[int, tuple[Task | None, Procedure]] = {}
        self._ticket_of: dict[Task, int] = {}

    def shown(self, path: str) -> str:
        """A file's name in messages and in the journal. It is relative, so that the farm's directory can move."""
        return printable(path.removeprefix(self._home))

    def stamps(self, paths: Iterable[str], states: Mapping[str, FileState]) -> Stamps:
        """The stamps of these files, by those names. A file that is not there has an empty one."""
        return {self.shown(path): states[path].stamp if path in states else () for path in paths}

    def under_way(self, task: Task) -> bool:
        return task in self._ticket_of

    def start(self, task: Task | None, procedure: Procedure) -> None:
        """Run a procedure, in place of any that the task has."""
        if task is not None:
            self.call_off(task)
        self._resume(task, procedure, None)

    def call_off(self, task: Task) -> None:
        if (ticket := self._ticket_of.pop(task, None)) is not None:
            del self._waiting[ticket]
            self._actions.requests.append(Look(ticket=ticket))  # which takes the place of one that is polled

    def answer(self, ticket: int, answer: object) -> None:
        if (waiting := self._waiting.pop(ticket, None)) is not None:
            task, procedure = waiting
            if task is not None:
                del self._ticket_of[task]
            if task is None or task.state == CHECKING:
                self._resume(task, procedure, answer)

    def _resume(self, task: Task | None, procedure: Procedure, answer: object) -> None:
        try:
            request = procedure.send(answer)
        except StopIteration:
            return
        self._waiting[ticket := next(self._tickets)] = task, procedure
        if task is not None:
            self._ticket_of[task] = ticket
        if callable(request):
            request(ticket)
        else:
            self._actions.requests.append(request._replace(ticket=ticket))
