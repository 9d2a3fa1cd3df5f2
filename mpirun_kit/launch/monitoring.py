"""Looks at a running command: its watch, its usage, its ranks' stacks, and the signals that its launcher drops."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.errors import Failure
from mpirun_kit.expr.commands import Runner
from mpirun_kit.launch.helpers import NodeHelpers, RunHelpers, end_all
from mpirun_kit.launch.samples import NodeSamples, usage_lines
from mpirun_kit.launch.stages import Embedding, StageRun, subject, tell_user
from mpirun_kit.process import tree
from mpirun_kit.process.pipeline import Pipeline
from mpirun_kit.watch.meters import Meter
from mpirun_kit.watch.node_helper import BEAT, Answer, LaunchMarks, NodeHelper
from mpirun_kit.watch.settings import BAD, Verdict, Watch, patterns, record
from mpirun_kit.watch.stack_groups import StackReport
from mpirun_kit.watch.stack_tools import StackGroup
from mpirun_kit.watch.watcher import Gauge, Watcher

if TYPE_CHECKING:
    from logging import Logger

_FOR_STACKS = 9.0  # seconds by which they delay a stop at most, and one more for the file
_FOR_TOOLS = 6.0  # of those; the rest is for the helpers' launch
_FOR_THE_FILE = 1.0
_SIGNAL_WITHIN = 120.0  # seconds for the launch that takes a signal to each node
_QUIET = 10.0  # seconds without output, before a launch is ended for a node that does not answer
_ANSWER_WITHIN = 20.0  # seconds for a node, after a launch has failed
_SUSPECT_WITHIN = 5.0  # and for one that has been blamed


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
