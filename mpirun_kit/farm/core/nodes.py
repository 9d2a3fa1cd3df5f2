"""The life of a farm's agents: their start, their leases, their silence or death, and their replacement."""

import enum
from collections.abc import Collection
from typing import NamedTuple

from mpirun_kit.errors import FarmError, FarmStopped
from mpirun_kit.farm.core.actions import EVERY_NODE, Actions, Fence, StartAgents, Survey
from mpirun_kit.farm.core.attempts import Attempts
from mpirun_kit.farm.core.results import Results
from mpirun_kit.farm.core.shapes import NodeSize
from mpirun_kit.farm.state import records
from mpirun_kit.farm.wire.messages import ModuleSource, Settings, ToAgent, WorkerSettings
from mpirun_kit.units import brief, counted

_MAX_FRUITLESS_STARTS = 8
_MAX_FAILED_STARTS = 3


class Member(NamedTuple):
    """A node of the farm."""

    name: str
    size: NodeSize
    settings: Settings


class _State(enum.Enum):
    """Where the agents are in their life."""

    DOWN = enum.auto()
    STARTING = enum.auto()
    UP = enum.auto()
    SURVEYING = enum.auto()


class Agents:
    """Starts, watches and replaces a farm's agents.

    Methods that return an exception have found that the farm cannot go on.
    """

    def __init__(
        self,
        actions: Actions,
        results: Results,
        attempts: Attempts,
        members: list[Member],
        python: WorkerSettings | None,
        replaceable: bool,
    ) -> None:
        self._actions, self._results, self._attempts = actions, results, attempts
        self._members, self._python, self._replaceable = members, python, replaceable
        self._silence = members[0].settings.silence
        self._state = _State.DOWN
        self._nodes = list(range(len(members)))  # that are not lost
        self._dropped: set[int] = set()  # since the last start
        self._waited = 0.0
        self._starts = self._fruitless = 0
        self._progress = -1
        self._why_gone = ""
        self._were_up = False
        self._modules: dict[str, ModuleSource] = {}
        self.ever_up = False
        self._quiet: dict[int, float] = {}  # for each agent that has yet to say goodbye, seconds since it was heard
        self.absent = ""  # which nodes were lost before the first task, and why

    @property
    def up(self) -> bool:
        return self._state is _State.UP

    @property
    def unharmed(self) -> bool:
        """Whether all have said goodbye, so that they will end by themselves."""
        return self.up and not self._quiet and not self._dropped

    @property
    def connected(self) -> Collection[int]:
        """The nodes whose agents have yet to say goodbye."""
        return self._quiet.keys()

    def said_goodbye(self, node: int) -> None:
        self._quiet.pop(node, None)

    def name(self, node: int) -> str:
        return self._members[node].name

    def _token(self, node: int | None = None) -> str:
        """Marks the tasks of this start of the agents, or those on one node."""
        return f"{self._members[0].settings.token}.{self._starts}." + ("" if node is None else f"{node}.")

    def start(self) -> None:
        """Unless they are started already."""
        if self._state is _State.DOWN:
            self._fruitless = 1 if self._attempts.completed != self._progress else self._fruitless + 1
            self._progress = self._attempts.completed
            self._state, self._waited = _State.STARTING, 0.0
            self._starts += 1
            self._dropped.clear()
            self._actions.requests.append(StartAgents(list(self._nodes)))

    def greet(self) -> None:
        if self._state is not _State.STARTING:
            return
        self._state, self.ever_up = _State.UP, True
        self._quiet = dict.fromkeys(self._nodes, 0.0)
        members = {node: self._members[node] for node in self._nodes}
        for node, member in members.items():
            self._actions.messages[node].append(("setup", member.settings._replace(token=self._token(node))))
        if self._python is not None:
            self._actions.messages[EVERY_NODE].append(("python", self._python))
            self._actions.messages[EVERY_NODE].append(("modules", dict(self._modules)))
        names = {node: member.name for node, member in members.items()}
        self._attempts.nodes_up(names, {node: member.size for node, member in members.items()})
        self._results.write(records.Nodes(self._actions.now, {each.name: each.size.cpus for each in members.values()}))

    def add_modules(self, sources: dict[str, ModuleSource]) -> None:
        self._modules.update(sources)
        self.tell_all(("modules", sources))

    def tell_all(self, message: ToAgent) -> None:
        for node in self._quiet:
            self._actions.messages[node].append(message)

    def heard(self, node: int) -> bool:
        """Return whether the agent's word still counts. A dropped one that wakes is told to end."""
        if node in self._quiet:
            self._quiet[node] = 0.0
            return True
        if node in self._dropped and self.up:
            self._actions.messages[node].append(("abort", 9))
        return False

    def tick(self, passed: float) -> FarmError | None:
        """Time is counted in ticks, so that a pause of this process is not taken for the nodes' silence."""
        self._waited += passed
        self._quiet = {node: quiet + passed for node, quiet in self._quiet.items()}
        if self._state is _State.STARTING and self._waited > 10 * self._silence:
            return self.gone(f"they did not report within {10 * self._silence:.0f} s")
        silent = [node for node, quiet in self._quiet.items() if quiet > self._silence]
        if not silent:
            return None
        relay, why = self._nodes[0], f"has not answered for {self._silence:.0f} s"
        relay_silent = self._quiet.get(relay, 0) > 0.8 * self._silence or len(silent) == len(self._quiet)
        for node in [relay] * (len(self._nodes) > 1) if relay_silent else silent:
            self._drop(node, why)
        return self.gone(f"the first of them {why}") if relay_silent else None  # nobody can be heard without it

    def _drop(self, node: int, why: str) -> None:
        self._nodes.remove(node)
        self._dropped.add(node)
        self._quiet.pop(node, None)
        self._results.note("node_lost", None, f"{self.name(node)} {why}, and is dropped", host=self.name(node))
        self._attempts.drop_node(node)
        self._actions.messages[node].append(("abort", 9))
        self._actions.requests.append(Fence(node, self._token(node)))

    def gone(self, why: str) -> FarmError | None:
        if self._state not in (_State.STARTING, _State.UP):
            return None
        self._were_up, self._why_gone = self.up, why
        self._state, self._quiet = _State.SURVEYING, {}
        self._attempts.suspend()
        if not self._replaceable:
            return FarmStopped(f"lost its agents ({why}), and under a launcher it cannot start new ones")
        self._actions.requests.append(Survey(list(self._nodes), self._token()))
        return None

    def abandon(self) -> None:
        """They have gone while the farm was ending."""
        if self._quiet:
            self._state, self._quiet = _State.DOWN, {}

    def surveyed(self, left: list[int], reason: str, killed: bool) -> FarmError | None:
        """``reason`` is the launcher's, for the other nodes. ``killed`` says that a signal ended the agents."""
        self._state, why = _State.DOWN, self._why_gone
        dead = sorted(set(self._nodes) - set(left))
        for node in dead:
            self._results.note("node_lost", None, f"{self.name(node)} is lost", host=self.name(node))
        self._attempts.lose_all(dead if dead or not self._dropped else None)
        if not self.ever_up and (not left or not (dead or killed)):
            return FarmError(f"The farm's agents could not be started: {why}\n'mpirun-kit check' may show the cause.")
        if dead and not self.ever_up:
            names = brief(",".join(map(self.name, dead)))
            self.absent = f"{names} could not be reached at the start" + (f": {reason}" if reason else "")
            self._results.note("warning", None, f"runs on {counted(len(left), 'node')}: {self.absent}")
        self._nodes = left
        if not left or self._fruitless >= (_MAX_FRUITLESS_STARTS if self._were_up else _MAX_FAILED_STARTS):
            return FarmStopped(f"lost its agents and {'cannot keep new ones' if left else 'has no node left'}: {why}")
        self._results.note("relaunch", None, f"lost its agents, and starts new ones on {counted(len(left), 'node')}")
        return None
