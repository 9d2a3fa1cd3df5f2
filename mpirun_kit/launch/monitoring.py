"""Looks at a running command through its nodes' helpers: its watch, its usage, its stacks, and dropped signals.

The helper is watch/node_helper.py. For this host alone it is a thread, and otherwise a launch with a rank on each node.
"""

from __future__ import annotations

import collections
import math
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.errors import Failure, MpirunKitError
from mpirun_kit.expr.commands import Runner, Target
from mpirun_kit.launch.stages import HELPERS_AT_ONCE, Embedding, StageRun, subject, tell_user
from mpirun_kit.placement.allocation import Allocation, Host
from mpirun_kit.process import tree
from mpirun_kit.process.pipeline import Pipeline
from mpirun_kit.units import brief, counted, size_text, size_to_ask, span
from mpirun_kit.watch import node_helper
from mpirun_kit.watch.meters import Meter, Reading
from mpirun_kit.watch.node_helper import BEAT, Answer, AnswerReader, HelperRequest, LaunchMarks, NodeHelper
from mpirun_kit.watch.stack_groups import StackReport
from mpirun_kit.watch.stack_tools import StackGroup
from mpirun_kit.watch.watcher import BAD, Gauge, Verdict, Watch, Watcher, patterns, record

if TYPE_CHECKING:
    from logging import Logger

_BEGIN_WITHIN = 5.0  # seconds, after which a launch of helpers may be held up by one of its nodes

Hear = Callable[[int, Answer], object]  # a node's position among the hosts, and what it says
# Runs these words on each of the hosts until the event is set, and says whether they failed.
RunHelpers = Callable[[list[str], Sequence[Host], Allocation, Target, Embedding, threading.Event], bool]

_TIME_HEADROOM = 1.25
_SPINNING = "Ranks that wait in MPI spin, and so look busy."
_HEAD_START = 0.25  # seconds for the ranks' own launch, so that an old Slurm does not hold it back for the helpers'
_SECOND_HELPER = 10.0  # seconds at least for it to answer from a node that has fallen silent
_BEATS_MISSED = 4

_FOR_STACKS = 9.0  # seconds by which they delay a stop at most, and one more for the file
_FOR_TOOLS = 6.0  # of those; the rest is for the helpers' launch
_FOR_THE_FILE = 1.0
_SIGNAL_WITHIN = 120.0  # seconds for the launch that takes a signal to each node
_QUIET = 10.0  # seconds without output, before a launch is ended for a node that does not answer
_ANSWER_WITHIN = 20.0  # seconds for a node, after a launch has failed
_SUSPECT_WITHIN = 5.0  # and for one that has been blamed


class Inquiry:
    """One request to the helpers of some nodes. ``problem`` says why they failed, if they did."""

    def __init__(self, nodes: Sequence[int]) -> None:
        self.nodes = nodes
        self.began = time.monotonic()
        self.problem = ""
        self.is_unwanted = threading.Event()
        self.ended = threading.Event()


@dataclass(eq=False, repr=False)
class NodeHelpers:
    """The helpers on some hosts of a job, and all that they have been asked."""

    hosts: Sequence[Host]
    job: Allocation
    target: Target
    marks: LaunchMarks
    environ: Mapping[str, str]
    run: RunHelpers
    inquiries: list[Inquiry] = field(default_factory=list)

    def ask(self, request: HelperRequest, hear: Hear, delay: float = 0, nodes: Iterable[int] | None = None) -> Inquiry:
        """Ask these nodes, or all, in one launch. It returns at once."""
        inquiry = Inquiry(range(len(self.hosts)) if nodes is None else sorted(nodes))
        self.inquiries.append(inquiry)

        def work() -> None:
            try:
                if not inquiry.is_unwanted.wait(delay):
                    self._serve(request, hear, inquiry)
            except (MpirunKitError, OSError) as error:
                inquiry.problem = str(error)
            finally:
                inquiry.ended.set()

        threading.Thread(target=work, name="mpirun_kit helpers", daemon=True).start()
        return inquiry

    def _serve(self, request: HelperRequest, hear: Hear, inquiry: Inquiry) -> None:
        # Beside other hosts this one gets a launch too, so that its answer shows that the launcher works.
        if self.job.local or list(self.hosts) == [self.job.this_host()]:
            for answer in request(NodeHelper(self.marks, 0, inquiry.is_unwanted)):
                hear(0, answer)
            return
        if not self.marks.rank_variable:
            inquiry.problem = "the launcher's plugin names no rank_variable"
            return
        reader = AnswerReader(hear)
        said = bytearray()

        def on_output(stream: int, data: bytes) -> None:
            reader.add(data) if stream == 1 else said.extend(data[: 1000 - len(said)])

        hosts = [self.hosts[node] for node in inquiry.nodes]
        words = tree.python_call("watch.node_helper", self.marks.rank_variable)
        environ = {**self.environ, node_helper.REQUEST: node_helper.packed(self.marks, request, inquiry.nodes)}
        if self.run(words, hosts, self.job, self.target, Embedding(environ, on_output), inquiry.is_unwanted):
            inquiry.problem = brief(" ".join(said.decode(errors="replace").split())) or "their launch failed"

    def ask_all(
        self, request: HelperRequest, deadline: float, nodes: Iterable[int] | None = None, lag: float = math.inf
    ) -> dict[int, Answer]:
        """The answers that come by the deadline, and within ``lag`` of half of them. A helper that begins sends {}.

        One dead node can fail or hold up a whole launch, so those that have not answered are asked in smaller groups.
        """
        answers: dict[int, Answer] = {}
        wanted = list(range(len(self.hosts)) if nodes is None else nodes)
        waiting = collections.deque([wanted] if wanted else [])
        unsettled: list[Inquiry] = []
        earlier = len(self.inquiries)

        def hear(node: int, answer: Answer) -> None:
            answers[node] = answers.get(node) or answer

        try:
            while (waiting or unsettled) and time.monotonic() < deadline:
                while waiting and len(unsettled) < HELPERS_AT_ONCE:
                    unsettled.append(self.ask(request, hear, nodes=waiting.popleft()))
                time.sleep(0.02)
                if len(answers) * 2 >= len(wanted):
                    deadline = min(deadline, time.monotonic() + lag)
                for inquiry in list(unsettled):
                    has_ended = inquiry.ended.is_set()
                    missing = [node for node in inquiry.nodes if not answers.get(node)]
                    is_late = time.monotonic() - inquiry.began > _BEGIN_WITHIN and len(inquiry.nodes) > 1
                    unbegun = [node for node in missing if has_ended or (is_late and node not in answers)]
                    if len(inquiry.nodes) > 1 and unbegun:
                        size = -(-len(unbegun) // HELPERS_AT_ONCE)
                        waiting += [unbegun[start : start + size] for start in range(0, len(unbegun), size)]
                        inquiry.nodes = [node for node in missing if node not in unbegun]
                    if has_ended or not missing:
                        unsettled.remove(inquiry)
        finally:
            end_all(self.inquiries[earlier:])
        return {node: answer for node, answer in dict(answers).items() if answer}


def end_all(inquiries: Sequence[Inquiry]) -> None:
    """Stop these helpers, and wait until they have gone."""
    for inquiry in inquiries:
        inquiry.is_unwanted.set()
    deadline = time.monotonic() + tree.GRACE
    for inquiry in inquiries:
        inquiry.ended.wait(deadline - time.monotonic())


def usage_lines(run: StageRun, seconds: float, is_complete: bool) -> Iterator[str]:
    """What each program of a launch used. One that did not end well gives no advice on time."""
    for program in dict.fromkeys(group.argv[0] for group in run.layout.groups):
        yield from _usage_of(program, run, seconds)
    if is_complete:
        yield f"Ask for a time of {math.ceil(seconds * _TIME_HEADROOM / 60)}m. {_SPINNING}"
    else:
        yield f"It did not finish, and may need more. {_SPINNING}"


def _usage_of(program: str, run: StageRun, seconds: float) -> Iterator[str]:
    layout, usage = run.layout, run.usage
    groups = [group for group in layout.groups if group.argv[0] == program]
    ranks = sum(group.ranks for group in groups)
    measured = [rank for g in groups for rank in range(g.first, g.first + g.ranks) if rank in usage]
    head = f"{brief(program, 100)}: {counted(ranks, 'rank')} for {span(seconds)}"
    if not measured:
        yield f"{head}. None was measured."
        return
    cpus = sum(layout.group_of(rank).cpus for rank in measured)
    cpu_seconds = sum(usage[rank][0] for rank in measured)
    part_of_them = f" Only {len(measured):,} were measured." if len(measured) < ranks else ""
    yield f"{head}, using {cpu_seconds / (cpus * seconds):.0%} of {counted(cpus, 'CPU')}.{part_of_them}"
    by_host: collections.Counter[str] = collections.Counter()
    for rank in measured:
        by_host[layout.host_of(rank).name] += usage[rank][1]
    [(fullest, total)] = by_host.most_common(1)
    largest = max(measured, key=lambda rank: usage[rank][1])
    peak, host = usage[largest][1], layout.host_of(largest).name
    yield (
        f"  Peak memory: {size_text(peak)} in the largest rank ({largest}, on {host}), and "
        f"{size_text(total)} on the fullest node ({fullest}). Ask for {size_to_ask(peak)} a rank."
    )


class NodeSamples:
    """The latest sample of each node of a launch, read as one gauge.

    A sample is stale when none has followed it for a while by this node's clock, so clocks need not agree.
    """

    def __init__(self, run: StageRun, helpers: NodeHelpers, request: HelperRequest, beats: bool) -> None:
        self._run, self._helpers, self._request = run, helpers, request
        self._in_use = len(run.layout.hosts)  # the first of the helpers' nodes
        self._latest: dict[int, tuple[float, Answer]] = {}
        self._heard: dict[int, float] = {}  # a sample or a beat
        self._stale = math.inf
        self._between_beats = _BEATS_MISSED * BEAT if beats else math.inf
        self._second: dict[int, Inquiry] = {}  # for each node that is silent while most answer
        self._stopped: set[int] = set()  # the nodes on which that finds the ranks stopped
        self._lock = threading.Lock()
        self.frozen = ""
        self._first = helpers.ask(request, self._hear, 0 if helpers.job.local else _HEAD_START)

    def _hear(self, node: int, answer: Answer) -> None:
        self._heard[node] = time.monotonic()
        if answer:
            self._latest[node] = time.monotonic(), answer
        for rank in answer.get("ranks", ()):
            self._run.note_usage(*rank)

    def _hear_second(self, node: int, answer: Answer) -> None:
        if answer.get("are_stopped"):
            self._stopped.add(node)
        elif answer or node not in self._stopped:
            self._stopped.discard(node)
            self._hear(node, answer)

    def pace(self, patience: float) -> float:
        self._stale = patience * 0.75
        return min(patience / 8, 5.0)

    def read(self, max_age: float) -> Reading:
        result = Reading()
        for node, host in enumerate(self._helpers.hosts[: self._in_use]):
            heard, answer = self._latest.get(node, (0.0, {}))
            if not answer or time.monotonic() - heard > self._stale:
                why = f": {self._first.problem}" if self._first.problem else ""
                result.blind = f"the report from {host.name} is {'stale' if answer else 'missing'}{why}"
                continue
            if answer["blind"]:
                result.blind = f"on {host.name} {answer['blind']}"
            if answer["utilisation"] >= result.utilisation:
                result.utilisation = answer["utilisation"]
                result.busiest = f"{answer['busiest']} on {host.name}"
        result.frozen = self.frozen = self.silent_host(or_stopped=True)
        return result

    def silent_host(self, or_stopped: bool) -> str:
        """A node that is silent while most answer. Its helper alone may have died, so a second is sent there first."""
        hosts, now = self._helpers.hosts, time.monotonic()
        limit = min(self._stale, self._between_beats)
        silent = {node for node in range(len(hosts)) if now - self._heard.get(node, -math.inf) > limit}
        if len(silent) * 2 > len(hosts) or now - self._first.began < limit:
            silent.clear()
        with self._lock:
            self._second = {node: inquiry for node, inquiry in self._second.items() if node in silent}
            if unasked := {node for node in silent if node < self._in_use} - self._second.keys():
                self._stopped -= unasked
                second = self._helpers.ask(self._request, self._hear_second, nodes=unasked)
                self._second |= dict.fromkeys(unasked, second)
            for node, inquiry in self._second.items():
                # Helpers may be slow to start at all, so one that has never answered is given longer.
                patience = max(_SECOND_HELPER, limit / 4) * (1 if node in self._heard else 3)
                if or_stopped if node in self._stopped else now - inquiry.began > patience:
                    return hosts[node].name
        return ""


def _helpers_of(run: StageRun, token: str, environ: Mapping[str, str], run_helpers: RunHelpers) -> NodeHelpers:
    """The helpers of one launch, whose processes carry ``token``."""
    details, layout = run.plan.details, run.layout
    assert run.plan.launcher is not None
    marks = LaunchMarks(
        token=token,
        folder=details.folder if details.wrapper.wanted else "",
        rank_variable=registry().launcher(run.plan.launcher).rank_variable,
        launcher=os.path.basename(details.parts[0].words[-1 - len(details.subcommand)]),
        counts=[ranks for _, ranks in layout.hosts],
    )
    hosts = [host for host, _ in layout.hosts]
    return NodeHelpers(hosts, layout.allocation, run.stage.target, marks, environ, run_helpers)


def _with_witness(helpers: NodeHelpers) -> NodeHelpers:
    """Add the job's next node to a launch's only one, to tell its silence from that of all."""
    job, (first, *others) = helpers.job, helpers.hosts
    if others or first is job.this_host():
        return helpers
    return replace(helpers, hosts=job.hosts[job.hosts.index(first) :][:2])


def _stacks_of(
    run: StageRun, helpers: NodeHelpers, folder: str | None, deadline: float
) -> tuple[str, tuple[StackGroup, ...]]:
    """Where a launch's ranks are, as text and whole. The file goes in ``folder`` or, with None, beside the launch's."""
    planned = run.layout.rank_ranges
    report = StackReport(planned, lambda rank: run.layout.group_of(rank).argv[0])
    answers: dict[int, Answer] = {}
    inquiry = helpers.ask(
        partial(NodeHelper.stacks, within=min(_FOR_TOOLS, deadline - time.monotonic())), answers.__setitem__
    )
    while len(answers) < len(planned) and time.monotonic() < deadline and not inquiry.ended.wait(0.02):
        pass
    inquiry.is_unwanted.set()
    heard = dict(answers)
    if not run.runs_users_ranks or not any(each["groups"] or each["states"] for each in heard.values()):
        lines = [f"on {planned[node][0]}:\n{each['processes']}" for node, each in heard.items() if each["processes"]]
        if lines:
            return "Its processes were:\n" + "\n".join(lines), ()
    for node, answer in heard.items():
        report.add(node, answer)
    lines = ["Its ranks:", *(f"    {line}" for line in report.summary())]
    if inquiry.problem:
        lines.append(f"    the helpers that take stacks failed: {inquiry.problem}")
    if found := report.groups():
        parent = folder or os.path.dirname(run.plan.details.folder)
        lines.append(
            _keep(report, os.path.join(parent, f"stacks-{time.strftime('%Y%m%dT%H%M%S')}-{tree.new_token()[:4]}.txt"))
        )
    return "\n".join(lines), found


def _keep(report: StackReport, path: str) -> str:
    """Write the whole stacks to a file, without waiting for a disk that may be why the ranks hang."""
    outcome = [f"The whole stacks may be missing from {path}, whose disk does not answer."]
    text = "".join(f"{line}\n" for line in report.whole())

    def write() -> None:
        try:
            with open(path, "x", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
            outcome.append(f"The whole stacks are in {path}")
        except OSError as error:
            outcome.append(f"The whole stacks cannot be written to {path}: {error.strerror}.")

    writer = threading.Thread(target=write, name="mpirun_kit stacks", daemon=True)
    writer.start()
    writer.join(_FOR_THE_FILE)
    return outcome[-1]


class Monitor:
    """All that is done beside one running command. It starts nothing until it is asked to."""

    def __init__(
        self,
        runs: Sequence[StageRun],
        pipeline: Pipeline,
        logger: Logger | None,
        embedding: Embedding | None,
        run_helpers: RunHelpers,
    ) -> None:
        self._runs = runs
        self._runner = Runner(tuple(run.stage for run in runs))
        self._pipeline = pipeline
        self._logger = logger
        self._embedding = embedding
        self._helpers = {
            run: _helpers_of(run, pipeline.token, pipeline.environ, run_helpers)
            for run in runs
            if run.plan.details.layout
        }
        self._watcher: Watcher | None = None
        self._verdict: Verdict = "progressing"
        self._said: set[str] = set()
        self._last_output = 0.0
        self._is_finished = threading.Event()

    def start(
        self,
        watch: Watch | None,
        usage: bool,
        stop: Callable[[str, Failure], None],
        on_loss: Callable[[StageRun], None] | None,
    ) -> None:
        """Start the watch and the samples, just before the pipeline starts.

        ``stop`` is called, with the end of a sentence and the cause, when the watch wants the command killed.
        ``on_loss`` hears of a launch whose node has stopped answering, which a scheduler may take minutes to notice.
        """
        samplers = registry().samplers() if watch else []
        remote: list[NodeSamples] = []
        for run, helpers in self._helpers.items():
            patience = watch.patience if watch and not helpers.job.local else None
            if not (patience or usage or on_loss):
                continue
            request = partial(
                NodeHelper.samples, patience=patience, samplers=samplers, per_rank=usage, beats=bool(on_loss)
            )
            samples = NodeSamples(run, _with_witness(helpers) if on_loss else helpers, request, bool(on_loss))
            if patience:
                remote.append(samples)
            if on_loss:
                self._pipeline.listeners.append(lambda _: setattr(self, "_last_output", time.monotonic()))
                arguments = run, samples, on_loss
                threading.Thread(target=self._guard, args=arguments, name="mpirun_kit nodes", daemon=True).start()
        if watch is None:
            return
        gauges: list[Gauge] = [*remote]
        if len(remote) < len(self._runs):
            gauges.append(Meter(self._pipeline.token, lambda: self._pipeline.pids, samplers))

        def hear(verdict: Verdict, reason: str, kills: bool) -> None:
            self._hear(watch, verdict, reason, kills)
            if kills:
                host = next((each.frozen for each in remote if each.frozen), None)
                failure = Failure(host=host, cause="frozen node" if host else "hang")
                stop(f"was {verdict} and was stopped: {reason}", failure)

        self._watcher = watcher = Watcher(watch, gauges, hear, files=patterns(watch, self._runner))
        self._pipeline.listeners.append(lambda _: watcher.progressed())
        watcher.start()

    def _guard(self, run: StageRun, samples: NodeSamples, on_loss: Callable[[StageRun], None]) -> None:
        while not self._is_finished.wait(BEAT / 2):
            host = samples.silent_host(or_stopped=False)
            if host and run.diagnosis and time.monotonic() - self._last_output > _QUIET:
                run.diagnosis.silent_hosts = [host]
                on_loss(run)
                return

    def whereabouts(self) -> tuple[str, tuple[StackGroup, ...]]:
        """Where the ranks are, or what a serial command's processes are doing. The stacks come whole too."""
        if not self._helpers:
            return f"Its processes were:\n{tree.describe(tree.members(self._pipeline.token, self._pipeline.pids))}", ()
        deadline = time.monotonic() + _FOR_STACKS
        folder = self._embedding.stacks_folder if self._embedding else None
        texts, groups = zip(*(_stacks_of(*each, folder, deadline) for each in self._helpers.items()), strict=True)
        return "\n".join(texts), sum(groups, ())

    def _hear(self, watch: Watch, verdict: Verdict, reason: str, kills: bool) -> None:
        has_changed = verdict != self._verdict
        self._verdict = verdict
        record(watch, verdict, reason)
        report = ""
        if verdict in BAD and not kills and "stacks" not in self._said:
            self._said.add("stacks")
            report = f". {self.whereabouts()[0]}"
        if self._embedding and self._embedding.on_verdict:
            self._embedding.on_verdict(verdict, reason + report)
        elif has_changed or kills:
            registry().emit("verdict", self._runner, f"{verdict}: {reason}")
            is_alarming = verdict in (*BAD, "unknown") or (verdict == "busy" and "busy" not in self._said)
            self._said.add(verdict)
            if is_alarming and not (kills and self._logger is None):  # which the error says
                self.say(f"is {verdict}: {reason}{report}")
            elif self._logger is not None:
                self._logger.info("%s is %s: %s", subject(self._runner, 120), verdict, reason)

    def say(self, what: str) -> None:
        tell_user(f"{subject(self._runner, 120)} {what}", self._logger)

    def signal_ranks(self, run: StageRun, number: int) -> str:
        """Have each node's helper signal its ranks. Return what went wrong, if anything did."""
        assert run.diagnosis is not None
        reached: set[int | None] = set()
        request = partial(NodeHelper.signal, number=number, reaches_children=run.plan.details.signals_children)
        inquiry = self._helpers[run].ask(request, lambda _, answer: reached.update(answer["ranks"]))
        if not inquiry.ended.wait(_SIGNAL_WITHIN):
            inquiry.is_unwanted.set()
            return "some nodes gave no answer"
        if reached and run.diagnosis.is_wrapped and len(reached) < run.layout.ranks:
            is_whole = len(reached | run.diagnosis.ended_ranks()) >= run.layout.ranks
        else:
            is_whole = bool(reached)
        return inquiry.problem or ("" if is_whole else "some ranks had not started")

    def silent_hosts(self, run: StageRun) -> list[str]:
        """The nodes of a failed launch that no longer answer, unless most of them do not."""
        if len((helpers := _with_witness(self._helpers[run])).hosts) == 1:
            return []
        ping = partial(NodeHelper.signal, number=0)
        answers = helpers.ask_all(ping, time.monotonic() + _ANSWER_WITHIN, lag=_ANSWER_WITHIN / 2)
        silent = [host.name for node, host in enumerate(self._helpers[run].hosts) if node not in answers]
        return silent if len(silent) <= len(answers) else []

    def clear(self, run: StageRun, hosts: Collection[str], blamed: Collection[str]) -> list[str]:
        """Kill what a launch has left on these hosts. Return those that do not say that nothing is left."""
        assert run.diagnosis is not None
        helpers, left = self._helpers[run], [name for name in hosts if name in run.diagnosis.silent_hosts]
        for is_blamed, within in ((False, _ANSWER_WITHIN), (True, _SUSPECT_WITHIN)):
            names = {name for name in hosts if (name in blamed) == is_blamed and name not in left}
            nodes = [node for node, host in enumerate(helpers.hosts) if host.name in names]
            answers = helpers.ask_all(NodeHelper.clear, time.monotonic() + within, nodes)
            left += [helpers.hosts[node].name for node in nodes if node not in answers or answers[node]["left"]]
        return left

    def usage(self, seconds: float, is_complete: bool) -> list[str]:
        """Lines that say what its launches used."""
        return [line for run in self._helpers for line in usage_lines(run, seconds, is_complete)]

    def finish(self) -> None:
        self._is_finished.set()
        if self._watcher is not None:
            self._watcher.finish()
        end_all([each for helpers in self._helpers.values() for each in helpers.inquiries])
