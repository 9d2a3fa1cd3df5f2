"""Applies a watch to a running command, on this node and on a scheduler's others, and passes its verdicts on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.expr.commands import Runner
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.reporting import subject, tell_user
from mpirun_kit.launch.stages import Embedding, StageRun
from mpirun_kit.process.pipeline import Pipeline
from mpirun_kit.watch.meters import Meter, Sampler
from mpirun_kit.watch.remote import Reports
from mpirun_kit.watch.settings import Watch, patterns, record
from mpirun_kit.watch.verdict import Verdict
from mpirun_kit.watch.watcher import Gauge, Watcher

if TYPE_CHECKING:
    from logging import Logger


def reporting_hosts(planned: Plan) -> list[str]:
    """The hosts that will report. There are none when the ranks are the launcher's own descendants."""
    layout = planned.details.layout
    return [] if layout is None or layout.allocation.local else [host.name for host, _ in layout.hosts]


def gauge_for(planned: Plan, watch: Watch, samplers: Sequence[Sampler]) -> Reports | None:
    """Call it once the plan's files are written."""
    if not (hosts := reporting_hosts(planned)):
        return None
    reports = Reports(planned.details.folder, hosts)
    reports.prepare(watch.patience, samplers)
    return reports


class Monitor:
    """Connects a watch to a running command.

    ``stop`` is called, with the end of a sentence about the command, when the watch wants it killed.
    """

    def __init__(
        self,
        watch: Watch,
        runner: Runner,
        logger: Logger | None,
        embedding: Embedding | None,
        stop: Callable[[str], None],
    ) -> None:
        self._watch = watch
        self._runner = runner
        self._logger = logger
        self._on_verdict = embedding.on_verdict if embedding else None
        self._stop = stop
        self._verdict: Verdict = "progressing"

    def watcher_for(self, runs: Sequence[StageRun], pipeline: Pipeline) -> Watcher:
        """Call it once the plans' files are written, and before the pipeline starts."""
        samplers = registry().samplers()
        remote = [gauge_for(run.plan, self._watch, samplers) for run in runs]
        gauges: list[Gauge] = [gauge for gauge in remote if gauge is not None]
        if None in remote:
            gauges.append(Meter(pipeline.token, lambda: pipeline.pids, samplers))
        files = patterns(self._watch, Runner(tuple(run.stage for run in runs)))
        watcher = Watcher(self._watch, gauges, self._hear, files=files)
        pipeline.listeners.append(lambda _: watcher.progressed())
        return watcher

    def _hear(self, verdict: Verdict, reason: str, evidence: str | None) -> None:
        changed = verdict != self._verdict
        self._verdict = verdict
        record(self._watch, verdict, reason)
        if self._on_verdict:
            self._on_verdict(verdict, reason)
        elif changed or evidence is not None:
            self._announce(verdict, reason, will_raise=evidence is not None)
        if evidence is not None:
            self._stop(f"was {verdict} and was stopped: {reason}. Its processes were:\n{evidence}")

    def _announce(self, verdict: Verdict, reason: str, will_raise: bool) -> None:
        message = f"{subject(self._runner, 120)} is {verdict}: {reason}"
        registry().emit("verdict", self._runner, f"{verdict}: {reason}")
        alarming = verdict in ("hung", "stalled", "unknown")
        if self._logger is not None:
            (self._logger.warning if alarming else self._logger.info)("%s", message)
        elif alarming and not will_raise:
            tell_user(message)
