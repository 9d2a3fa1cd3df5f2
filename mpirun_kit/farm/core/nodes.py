"""The life of each node's agent: its start, its silence or death, and its replacement. No node's fate is another's."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from mpirun_kit.errors import FarmError, FarmStopped
from mpirun_kit.farm.core.attempts import Attempts
from mpirun_kit.farm.resume.results import Results
from mpirun_kit.farm.state import records
from mpirun_kit.farm.tasks.actions import Actions, HangUp, StartAgents
from mpirun_kit.farm.tasks.tasks import NodeSize
from mpirun_kit.farm.wire.messages import ModuleSource, Settings, ToAgent, WorkerSettings
from mpirun_kit.units import brief, counted, span

_MAX_FRUITLESS_STARTS = 8  # of agents that die before the farm has finished anything more
_MAX_FAILED_STARTS = 2  # of the last nodes
_HOPELESS = 64  # nodes that fail to start, with none that has, after which the rest are not waited for
_RESTART_DELAY = 0.3  # if the whole job is being ended, the farm is about to hear of it
_STRAGGLERS = 10.0  # seconds for which the first work waits for the last agents
_REACHED_WITHIN = 20.0  # seconds for a new agent to end a lost one's tasks, before they start elsewhere
_LONGEST_RETRANSMISSION = 120.0  # TCP_RTO_MAX of Linux


class Member(NamedTuple):
    """A node of the farm."""

    name: str
    size: NodeSize
    settings: Settings


def tasks_token(settings: Settings, node: int) -> str:
    """Marks the tasks of every agent that a node has had."""
    return f"{settings.token}.{node}."


class _State(enum.Enum):
    """Where a node's agent is in its life."""

    DOWN = "there is none"
    STARTING = "the transport is starting one"
    CONNECTED = "it has its settings, and is ending an earlier agent's tasks"
    UP = "it takes tasks"
    PARTED = "it has said goodbye"


@dataclass(eq=False)
class _Node:
    """What is known of a node. Time is counted in ticks, so that a pause of this process is no node's silence."""

    index: int
    name: str
    cpus: int
    settings: Settings
    state: _State = _State.DOWN
    waited: float = 0  # seconds in this state
    quiet: float = 0  # seconds since its agent was heard
    in_disk_wait: float | None = None  # seconds for which its agent has been
    starts: int = 0
    failed_starts: int = 0  # in a row, of launches that had no other node
    fruitless_starts: int = 0
    progress: int = -1  # how many attempts the farm had completed at its last start
    why: str = ""  # it last went down
    is_death_unsaid: bool = False
    is_reported_lost: bool = False
    was_up: bool = False
    is_connected: bool = False  # follows from the state, and is kept since every message asks

    def become(self, state: _State) -> None:
        self.state = state
        self.is_connected = state in (_State.CONNECTED, _State.UP)
        self.waited = 0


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
    ) -> None:
        self._actions = actions
        self._past = results.past
        self._attempts = attempts
        self._python = python
        self._silence = members[0].settings.silence
        self._nodes = [_Node(index, name, size.cpus, settings) for index, (name, size, settings) in enumerate(members)]
        self._modules: list[dict[str, ModuleSource]] = []  # as they came
        self._since_first = 0.0  # seconds since the first agent was up
        self._outage = 0.0  # seconds for which most nodes have been silent
        self._said_stalled = False
        self.ever_up = False
        self.is_open = False  # tasks may be handed out

    @property
    def connected(self) -> list[_Node]:
        """The nodes whose agents have yet to say goodbye."""
        return [node for node in self._nodes if node.is_connected]

    @property
    def parted(self) -> frozenset[int]:
        """The nodes whose agents have said goodbye, and will end by themselves."""
        return frozenset(node.index for node in self._nodes if node.state is _State.PARTED)

    @property
    def is_settled(self) -> bool:
        """Whether each node is either at work or lost, and some are at work."""
        others = [node for node in self._nodes if node.state is not _State.UP]
        are_lost = all(node.failed_starts and not node.is_connected for node in others)  # one that failed may be back
        return are_lost and len(others) < len(self._nodes)

    @property
    def absent(self) -> str:
        """Which nodes have taken no part, and why."""
        nodes = [node for node in self._nodes if not node.was_up]
        if not nodes or not self.is_open:
            return ""
        why = next((node.why for node in nodes if node.why), "no agent had reported from there")
        return f"{brief(','.join(node.name for node in nodes))} could not be reached at the start: {why}"

    def name(self, node: int) -> str:
        return self._nodes[node].name

    def add_modules(self, sources: dict[str, ModuleSource]) -> None:
        self._modules.append(sources)
        self.tell_all(("modules", sources))

    def tell_all(self, message: ToAgent) -> None:
        for node in self.connected:
            self._actions.messages[node.index].append(message)

    # Starting.

    def start(self) -> None:
        """Start the first agents, unless that has been done."""
        if not self._nodes[0].starts:
            self._start(self._nodes)

    def _start(self, nodes: list[_Node]) -> None:
        for node in nodes:
            node.fruitless_starts = node.fruitless_starts + 1 if self._attempts.completed == node.progress else 1
            node.progress = self._attempts.completed
            node.starts += 1
            node.become(_State.STARTING)
        self._actions.requests.append(StartAgents([node.index for node in nodes]))

    def greet(self, index: int) -> None:
        """Give an agent that has connected its settings."""
        node = self._nodes[index]
        node.become(_State.CONNECTED)
        node.quiet = 0
        token = tasks_token(node.settings, index)
        settings = node.settings._replace(token=f"{token}{node.starts}.", earlier_token=token if node.was_up else "")
        if not node.was_up:
            settings = settings._replace(dead_runs_token=self._past.dead_runs_token)
        messages = self._actions.messages[index] = [("setup", settings)]  # anything there was for an earlier agent
        if self._python is not None:
            messages += ("python", self._python), *(("modules", each) for each in self._modules)

    def _record(self, nodes: list[_Node]) -> None:
        slots = {node.name: node.cpus for node in nodes}
        self._actions.journal.write(records.Nodes(self._actions.now, slots, nodes[0].settings.token))

    def ready(self, index: int) -> None:
        node = self._nodes[index]
        node.become(_State.UP)
        node.failed_starts = 0
        node.was_up = self.ever_up = True
        self._attempts.node_up(index)
        if node.is_reported_lost:
            node.is_reported_lost = False
            self._actions.note("relaunch", None, f"uses {node.name} again", host=node.name)
        if self.is_open:
            self._record([node])
        else:
            self._open_if_all_are_known()

    def _open_if_all_are_known(self) -> None:
        """Let tasks start. The first are spread over all nodes, and so wait for them, but not for long."""
        is_overdue = self._since_first > min(_STRAGGLERS, self._silence)
        if self.is_open or not self.ever_up or not (is_overdue or self.is_settled):
            return
        self.is_open = True
        self._record(up := [node for node in self._nodes if node.was_up])
        if any(node.failed_starts and not node.was_up for node in self._nodes):
            self._actions.note("warning", None, f"runs on {counted(len(up), 'node')}: {self.absent}")

    def start_failed(self, indexes: list[int], why: str, is_alone: bool) -> None:
        """Note a failed start. One of several nodes may have failed for any of them, so it counts against none."""
        for node in (self._nodes[index] for index in indexes):
            if node.state is _State.STARTING:
                node.become(_State.DOWN)
                node.why = why
                if is_alone:
                    node.failed_starts += 1
                    self._report_lost(node, f"is lost: {why}")

    def _report_lost(self, node: _Node, how: str) -> None:
        if not node.is_reported_lost and node.was_up:
            node.is_reported_lost = True
            self._actions.note("node_lost", None, f"{node.name} {how}", host=node.name)

    # Ending.

    def heard(self, index: int) -> bool:
        """Return whether the agent's word still counts."""
        node = self._nodes[index]
        if is_connected := node.is_connected:
            node.quiet = 0
        return is_connected

    def beat(self, index: int, is_in_disk_wait: bool) -> None:
        node = self._nodes[index]
        node.in_disk_wait = (node.in_disk_wait or 0.0) if is_in_disk_wait else None

    def said_goodbye(self, index: int) -> None:
        if (node := self._nodes[index]).is_connected:
            node.become(_State.PARTED)

    def forget(self, index: int) -> None:
        """Give up an agent that has gone while the farm was ending."""
        if (node := self._nodes[index]).is_connected:
            node.become(_State.DOWN)

    def gone(self, index: int, why: str) -> None:
        if (node := self._nodes[index]).is_connected:
            self._lose(node, why)
            node.is_death_unsaid = True

    def _lose(self, node: _Node, why: str) -> None:
        if node.state is _State.UP:
            self._attempts.drop_node(node.index)
        node.become(_State.DOWN)
        node.why = why
        node.in_disk_wait = None
        self._actions.requests.append(HangUp(node.index))
        if node.fruitless_starts >= _MAX_FRUITLESS_STARTS:
            node.failed_starts = _MAX_FAILED_STARTS
            self._report_lost(node, f"is lost, since it cannot keep an agent: {why}")

    # Time.

    def tick(self, passed: float, has_work: bool) -> FarmError | None:
        if not self._nodes[0].starts:
            return None
        self._since_first += passed if self.ever_up else 0
        for node in self._nodes:
            node.waited += passed
            node.quiet += passed
            if node.in_disk_wait is not None:
                node.in_disk_wait += passed
        self._drop_the_silent(passed)
        self._say_stalled()
        down = [node for node in self._nodes if node.state in (_State.DOWN, _State.STARTING)]
        for node in down:
            self._follow(node)
        self._open_if_all_are_known()
        return self._restart([node for node in down if node.state is _State.DOWN]) if has_work else None

    def forget_the_silent(self, passed: float) -> None:
        """In place of ``tick``, while the farm is ending."""
        for node in self.connected:
            node.quiet += passed
            if node.quiet > self._silence:
                node.become(_State.DOWN)

    def _drop_the_silent(self, passed: float) -> None:
        """Drop silent nodes. When most fall silent together, the network is the suspect, and the farm waits for it."""
        connected = self.connected
        doubtful = [node for node in connected if node.quiet > self._silence / 2]
        if len(doubtful) > max(1, len(connected) / 2):
            self._outage += passed
            if self._outage < 10 * self._silence:
                return
        elif self._outage:
            for node in doubtful:  # TCP has backed off meanwhile, and each node tries again in its own time
                node.quiet = -min(self._outage + self._silence / 2, _LONGEST_RETRANSMISSION)
            self._outage = 0
        for node in doubtful:
            if node.quiet > self._silence:
                why = f"has not answered for {span(self._silence)}"
                self._report_lost(node, f"{why}, and is dropped")
                self._lose(node, f"it {why}")

    def _say_stalled(self) -> None:
        stalled = [node.name for node in self.connected if (node.in_disk_wait or 0) > self._silence]
        if stalled and not self._said_stalled:
            self._actions.note("warning", None, f"waits for a disk that does not answer on {brief(','.join(stalled))}")
        self._said_stalled = bool(stalled)

    def _follow(self, node: _Node) -> None:
        """Look after a node with no agent.

        Its old tasks start elsewhere once their lease is over, and no new agent can reach them.
        """
        if node.is_death_unsaid and (node.waited > _RESTART_DELAY or node.state is _State.STARTING):
            node.is_death_unsaid = False
            self._actions.note("relaunch", None, f"lost its agent on {node.name}: {node.why}", host=node.name)
        reached_within = max(3.0, min(_REACHED_WITHIN, self._silence))
        is_unreachable = node.failed_starts or (node.state is _State.STARTING and node.waited > reached_within)
        if is_unreachable and node.quiet > self._silence:
            self._report_lost(node, f"is lost: {node.why}, and no new agent has reported")
            self._attempts.release_tasks_of(node.index)
        limit = 10 * self._silence
        if node.was_up:
            limit = min(limit, 2 * reached_within * (1 + node.failed_starts))
        if node.state is _State.STARTING and node.waited > max(limit, _REACHED_WITHIN):
            self._actions.requests.append(HangUp(node.index))
            self.start_failed([node.index], f"no agent reported within {span(node.waited)}", is_alone=node.starts > 1)

    def _restart(self, down: list[_Node]) -> FarmError | None:
        lost = [node for node in down if node.failed_starts]
        is_last_chance = len(lost) == len(self._nodes)
        is_over = is_last_chance and all(node.failed_starts >= _MAX_FAILED_STARTS for node in lost)
        if not self.ever_up and (is_over or len(lost) >= _HOPELESS):
            advice = "'mpirun-kit check' may show the cause."
            return FarmError(f"The farm's agents could not be started: {lost[0].why}\n{advice}")
        if is_over:
            return FarmStopped(f"lost its agents and has no node left: {lost[0].why}")

        def delay(node: _Node) -> float:
            if not node.failed_starts or (is_last_chance and node.failed_starts < _MAX_FAILED_STARTS):
                return _RESTART_DELAY
            return self._silence * min(node.failed_starts, 4)

        if due := [node for node in down if node.waited > delay(node)]:
            self._start(due)
        return None
