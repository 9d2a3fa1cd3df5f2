"""Looks at a running command: its watch, its usage, its ranks' stacks, and the signals that its launcher drops.

All of these ask the helper of watch/node_helper.py. On this host that is a thread. For other nodes it is a launch of
its own, with one rank on each.
"""

from __future__ import annotations

import collections
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.errors import MpirunKitError
from mpirun_kit.expr.commands import Runner
from mpirun_kit.launch.stages import Embedding, StageRun, subject, tell_user
from mpirun_kit.placement.layout import Layout
from mpirun_kit.process import tree
from mpirun_kit.process.pipeline import Pipeline
from mpirun_kit.units import brief, counted, size_text, size_to_ask, span
from mpirun_kit.watch import node_helper
from mpirun_kit.watch.meters import Meter, Reading
from mpirun_kit.watch.node_helper import Answer, AnswerReader, HelperRequest, LaunchMarks, Sample, Signal, Stacks
from mpirun_kit.watch.settings import Verdict, Watch, patterns, record
from mpirun_kit.watch.stack_groups import StackReport
from mpirun_kit.watch.stack_tools import StackGroup
from mpirun_kit.watch.watcher import Gauge, Watcher

if TYPE_CHECKING:
    from logging import Logger

_FOR_STACKS = 9.0  # seconds by which they delay a stop at most, and one more for the file
_FOR_TOOLS = 6.0  # of those; the rest is for the helpers' launch
_FOR_THE_FILE = 1.0
_TIME_HEADROOM = 1.25
_SPINNING = "Ranks that wait in MPI spin, and so look busy."
_SIGNAL_WITHIN = 120.0  # seconds for the launch that takes a signal to each node
_HEAD_START = 0.25  # seconds for the ranks' own launch, so that an old Slurm does not hold it back for the helpers'


Hear = Callable[[int, Answer], object]  # a node's position in the launch, and what it says
# Runs these words on each node of a launch until the event is set, and says whether they failed.
RunHelpers = Callable[[StageRun, list[str], Embedding, threading.Event], bool]


class NodeHelpers:
    """The helpers of one launch, whose processes carry ``token``."""

    def __init__(self, run: StageRun, token: str, environ: Mapping[str, str], run_helpers: RunHelpers) -> None:
        details = run.plan.details
        assert run.plan.launcher is not None
        self.run = run
        self.layout = run.layout
        self._environ = environ
        self._run_helpers = run_helpers
        runs = itertools.groupby(ranks for _, ranks in self.layout.hosts)
        self._marks = LaunchMarks(
            token=token,
            folder=details.folder if details.wrapper.wanted else "",
            rank_variable=registry().launcher(run.plan.launcher).rank_variable,
            launcher=os.path.basename(details.parts[0].words[-1 - len(details.subcommand)]),
            counts=[(ranks, len(list(alike))) for ranks, alike in runs],
        )

    def ask(self, request: HelperRequest, hear: Hear, delay: float = 0) -> Inquiry:
        inquiry = Inquiry()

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
        allocation = self.layout.allocation
        hosts = [host for host, _ in self.layout.hosts]
        if allocation.local or hosts == [allocation.this_host()]:
            node_helper.serve(self._marks, request, 0, lambda answer: hear(0, answer), inquiry.is_unwanted)
            return
        if not self._marks.rank_variable:
            inquiry.problem = f"the plugin of the launcher {self.run.plan.launcher} names no rank_variable"
            return
        reader = AnswerReader(hear)
        said = bytearray()

        def on_output(stream: int, data: bytes) -> None:
            reader.add(data) if stream == 1 else said.extend(data[: 1000 - len(said)])

        words = tree.python_call("watch.node_helper", self._marks.rank_variable)
        environ = {**self._environ, node_helper.REQUEST: node_helper.packed(self._marks, request)}
        if self._run_helpers(self.run, words, Embedding(environ, on_output), inquiry.is_unwanted):
            inquiry.problem = brief(" ".join(said.decode(errors="replace").split())) or "their launch failed"


class Inquiry:
    """One request to a launch's helpers. ``problem`` says why they failed, if they did."""

    def __init__(self) -> None:
        self.problem = ""
        self.is_unwanted = threading.Event()
        self.ended = threading.Event()


def _stacks_of(helpers: NodeHelpers, folder: str | None, deadline: float) -> tuple[str, tuple[StackGroup, ...]]:
    """Where a launch's ranks are, as text and whole. The file goes in ``folder`` or, with None, beside the launch's."""
    planned = helpers.layout.rank_ranges
    report = StackReport(planned, lambda rank: helpers.layout.group_of(rank).argv[0])
    answers: dict[int, Answer] = {}
    inquiry = helpers.ask(Stacks(min(_FOR_TOOLS, deadline - time.monotonic())), answers.__setitem__)
    while len(answers) < len(planned) and time.monotonic() < deadline and not inquiry.ended.wait(0.02):
        pass
    inquiry.is_unwanted.set()
    heard = dict(answers)
    if not helpers.run.runs_users_ranks or not any(each["groups"] or each["states"] for each in heard.values()):
        lines = [f"on {planned[node][0]}:\n{each['processes']}" for node, each in heard.items() if each["processes"]]
        if lines:
            return "Its processes were:\n" + "\n".join(lines), ()
    for node, answer in heard.items():
        report.add(node, answer)
    lines = ["Its ranks:", *(f"    {line}" for line in report.summary())]
    if inquiry.problem:
        lines.append(f"    the helpers that take stacks failed: {inquiry.problem}")
    if found := report.groups():
        parent = folder or os.path.dirname(helpers.run.plan.details.folder)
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


class UsageRecord:
    """The most that has been heard of each rank, from the samples and from its wrapper."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._ranks: dict[int, tuple[float, int]] = {}

    def add(self, rank: int, cpu_seconds: float, peak: int) -> None:
        cpu_before, peak_before = self._ranks.get(rank, (0.0, 0))
        self._ranks[rank] = max(cpu_seconds, cpu_before), max(peak, peak_before)

    def lines(self, seconds: float, is_complete: bool) -> Iterator[str]:
        """What each program used. A launch that did not end well gives no advice on time."""
        for program in dict.fromkeys(group.argv[0] for group in self._layout.groups):
            yield from self._of_program(program, seconds)
        if is_complete:
            yield f"Ask for a time of {math.ceil(seconds * _TIME_HEADROOM / 60)}m. {_SPINNING}"
        else:
            yield f"It did not finish, and may need more. {_SPINNING}"

    def _of_program(self, program: str, seconds: float) -> Iterator[str]:
        layout = self._layout
        groups = [group for group in layout.groups if group.argv[0] == program]
        ranks = sum(group.ranks for group in groups)
        measured = [rank for g in groups for rank in range(g.first, g.first + g.ranks) if rank in self._ranks]
        head = f"{brief(program, 100)}: {counted(ranks, 'rank')} for {span(seconds)}"
        if not measured:
            yield f"{head}. None was measured."
            return
        cpus = sum(layout.group_of(rank).cpus for rank in measured)
        cpu_seconds = sum(self._ranks[rank][0] for rank in measured)
        part_of_them = f" Only {len(measured):,} were measured." if len(measured) < ranks else ""
        yield f"{head}, using {cpu_seconds / (cpus * seconds):.0%} of {counted(cpus, 'CPU')}.{part_of_them}"
        by_host: collections.Counter[str] = collections.Counter()
        for rank in measured:
            by_host[layout.host_of(rank).name] += self._ranks[rank][1]
        [(fullest, total)] = by_host.most_common(1)
        largest = max(measured, key=lambda rank: self._ranks[rank][1])
        peak, host = self._ranks[largest][1], layout.host_of(largest).name
        yield (
            f"  Peak memory: {size_text(peak)} in the largest rank ({largest}, on {host}), and "
            f"{size_text(total)} on the fullest node ({fullest}). Ask for {size_to_ask(peak)} a rank."
        )


class NodeSamples:
    """The latest sample of each node of a launch, read as one gauge.

    A sample is stale when none has followed it for a while by this node's clock, so clocks need not agree.
    """

    def __init__(self, helpers: NodeHelpers, request: Sample) -> None:
        self._hosts = [name for name, _ in helpers.layout.rank_ranges]
        self._latest: dict[int, tuple[float, Answer]] = {}
        self._stale = 0.0
        self.usage = UsageRecord(helpers.layout)
        self.inquiry = helpers.ask(request, self._hear, 0 if helpers.layout.allocation.local else _HEAD_START)

    def _hear(self, node: int, answer: Answer) -> None:
        self._latest[node] = time.monotonic(), answer
        for rank in answer.get("ranks", ()):
            self.usage.add(*rank)

    def pace(self, patience: float) -> float:
        self._stale = patience * 0.75
        return min(patience / 8, 5.0)

    def read(self, max_age: float) -> Reading:
        result = Reading()
        for node, host in enumerate(self._hosts):
            heard, answer = self._latest.get(node, (0.0, {}))
            if not answer or time.monotonic() - heard > self._stale:
                why = f": {self.inquiry.problem}" if self.inquiry.problem else ""
                result.blind = f"the report from {host} is {'stale' if answer else 'missing'}{why}"
                continue
            if answer["blind"]:
                result.blind = f"on {host} {answer['blind']}"
            if answer["utilisation"] >= result.utilisation:
                result.utilisation = answer["utilisation"]
                result.busiest = f"{answer['busiest']} on {host}"
        return result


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
            run: NodeHelpers(run, pipeline.token, pipeline.environ, run_helpers)
            for run in runs
            if run.plan.details.layout
        }
        self._samples: dict[StageRun, NodeSamples] = {}
        self._watcher: Watcher | None = None
        self._verdict: Verdict = "progressing"
        self._signals: list[Inquiry] = []
        self._said: set[str] = set()

    def start(self, watch: Watch | None, usage: bool, stop: Callable[[str], None]) -> None:
        """Start the watch and the samples, just before the pipeline starts.

        ``stop`` is called, with the end of a sentence about the command, when the watch wants it killed.
        """
        samplers = registry().samplers() if watch else []
        remote = [run for run, helpers in self._helpers.items() if watch and not helpers.layout.allocation.local]
        for run, helpers in self._helpers.items():
            if run in remote or usage:
                patience = watch.patience if watch and run in remote else None
                self._samples[run] = NodeSamples(helpers, Sample(patience, samplers, usage))
        if watch is None:
            return
        gauges: list[Gauge] = [self._samples[run] for run in remote]
        if len(remote) < len(self._runs):
            gauges.append(Meter(self._pipeline.token, lambda: self._pipeline.pids, samplers))

        def hear(verdict: Verdict, reason: str, kills: bool) -> None:
            self._hear(watch, verdict, reason, kills)
            if kills:
                stop(f"was {verdict} and was stopped: {reason}")

        self._watcher = watcher = Watcher(watch, gauges, hear, files=patterns(watch, self._runner))
        self._pipeline.listeners.append(lambda _: watcher.progressed())
        watcher.start()

    def whereabouts(self) -> tuple[str, tuple[StackGroup, ...]]:
        """Where the ranks are, or what a serial command's processes are doing. The stacks come whole too."""
        if not self._helpers:
            return f"Its processes were:\n{tree.describe(tree.members(self._pipeline.token, self._pipeline.pids))}", ()
        deadline = time.monotonic() + _FOR_STACKS
        folder = self._embedding.stacks_folder if self._embedding else None
        texts, groups = zip(*(_stacks_of(each, folder, deadline) for each in self._helpers.values()), strict=True)
        return "\n".join(texts), sum(groups, ())

    def _hear(self, watch: Watch, verdict: Verdict, reason: str, kills: bool) -> None:
        has_changed = verdict != self._verdict
        self._verdict = verdict
        record(watch, verdict, reason)
        report = ""
        if verdict in ("hung", "stalled") and not kills and "stacks" not in self._said:
            self._said.add("stacks")
            report = f". {self.whereabouts()[0]}"
        if self._embedding and self._embedding.on_verdict:
            self._embedding.on_verdict(verdict, reason + report)
        elif has_changed or kills:
            registry().emit("verdict", self._runner, f"{verdict}: {reason}")
            is_alarming = verdict in ("hung", "stalled", "unknown") or (verdict == "busy" and "busy" not in self._said)
            self._said.add(verdict)
            if is_alarming and not (kills and self._logger is None):  # which the error says
                self.say(f"is {verdict}: {reason}{report}")
            elif self._logger is not None:
                self._logger.info("%s is %s: %s", subject(self._runner, 120), verdict, reason)

    def say(self, what: str) -> None:
        message = f"{subject(self._runner, 120)} {what}"
        tell_user(message) if self._logger is None else self._logger.warning("%s", message)

    def signal_ranks(self, run: StageRun, number: int) -> str:
        """Have each node's helper signal its ranks. Return what went wrong, if anything did."""
        assert run.diagnosis is not None
        reached: set[int | None] = set()
        request = Signal(number, run.plan.details.signals_children)
        self._signals.append(
            inquiry := self._helpers[run].ask(request, lambda _, ranks: reached.update(ranks["ranks"]))
        )
        if not inquiry.ended.wait(_SIGNAL_WITHIN):
            inquiry.is_unwanted.set()
            return "some nodes gave no answer"
        if reached and run.diagnosis.is_wrapped and len(reached) < self._helpers[run].layout.ranks:
            is_whole = len(reached | run.diagnosis.ended_ranks()) >= self._helpers[run].layout.ranks
        else:
            is_whole = bool(reached)
        return inquiry.problem or ("" if is_whole else "some ranks had not started")

    def usage(self, seconds: float, is_complete: bool) -> list[str]:
        lines: list[str] = []
        for run, samples in self._samples.items():
            if run.diagnosis is not None:
                run.diagnosis.read_reports()
            for report in run.diagnosis.reports if run.diagnosis else ():
                if report.rank is not None and report.use is not None:
                    samples.usage.add(report.rank, *report.use)
            lines += samples.usage.lines(seconds, is_complete)
        return lines

    def finish(self) -> None:
        if self._watcher is not None:
            self._watcher.finish()
        inquiries = [*self._signals, *(samples.inquiry for samples in self._samples.values())]
        for inquiry in inquiries:
            inquiry.is_unwanted.set()
        for inquiry in inquiries:
            inquiry.ended.wait(tree.GRACE)
