"""Asks the helper of watch/node_helper.py on some nodes.

For this host alone that is a thread. Otherwise it is a launch of its own, with one rank on each.
"""

from __future__ import annotations

import collections
import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from mpirun_kit.errors import MpirunKitError
from mpirun_kit.expr.commands import Target
from mpirun_kit.launch.stages import HELPERS_AT_ONCE, Embedding
from mpirun_kit.placement.allocation import Allocation, Host
from mpirun_kit.process import tree
from mpirun_kit.units import brief
from mpirun_kit.watch import node_helper
from mpirun_kit.watch.node_helper import Answer, AnswerReader, HelperRequest, LaunchMarks, NodeHelper

_BEGIN_WITHIN = 5.0  # seconds, after which a launch of helpers may be held up by one of its nodes

Hear = Callable[[int, Answer], object]  # a node's position among the hosts, and what it says
# Runs these words on each of the hosts until the event is set, and says whether they failed.
RunHelpers = Callable[[list[str], Sequence[Host], Allocation, Target, Embedding, threading.Event], bool]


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
