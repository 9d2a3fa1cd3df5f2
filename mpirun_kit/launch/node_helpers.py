"""Starts the helper of watch/node_helper.py beside a launch's ranks, and hears its answers.

On this host it is a thread. For other nodes it is a launch of its own, with one rank on each.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Mapping

from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.errors import MpirunKitError
from mpirun_kit.launch.stages import Embedding, StageRun
from mpirun_kit.process import tree
from mpirun_kit.units import brief
from mpirun_kit.watch import node_helper
from mpirun_kit.watch.local_ranks import LaunchMarks
from mpirun_kit.watch.node_helper import Answer, AnswerReader, HelperRequest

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
