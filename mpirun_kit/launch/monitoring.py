"""Looks at a running command: its watch, its usage, its ranks' stacks, and the signals that its launcher drops."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.expr.commands import Runner
from mpirun_kit.launch.node_helpers import Inquiry, NodeHelpers, RunHelpers
from mpirun_kit.launch.reporting import subject, tell_user
from mpirun_kit.launch.stacks import FOR_STACKS, stacks_of
from mpirun_kit.launch.stages import Embedding, StageRun
from mpirun_kit.launch.usage import UsageRecord
from mpirun_kit.process import tree
from mpirun_kit.process.pipeline import Pipeline
from mpirun_kit.watch.meters import Meter, Reading
from mpirun_kit.watch.node_helper import Answer, Sample, Signal
from mpirun_kit.watch.settings import Watch, patterns, record
from mpirun_kit.watch.stack_tools import StackGroup
from mpirun_kit.watch.verdict import Verdict
from mpirun_kit.watch.watcher import Gauge, Watcher

if TYPE_CHECKING:
    from logging import Logger


_SIGNAL_WITHIN = 120.0  # seconds for the launch that takes a signal to each node
_HEAD_START = 0.25  # seconds for the ranks' own launch, so that an old Slurm does not hold it back for the helpers'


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
        """Call it just before the pipeline starts.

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
        deadline = time.monotonic() + FOR_STACKS
        folder = self._embedding.stacks_folder if self._embedding else None
        texts, groups = zip(*(stacks_of(each, folder, deadline) for each in self._helpers.values()), strict=True)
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
