"""Gathers the stacks of a launch that has hung or run out of time, and keeps them in a file."""

import os
import threading
import time

from mpirun_kit.launch.node_helpers import NodeHelpers
from mpirun_kit.process import tree
from mpirun_kit.watch.node_helper import Answer, Stacks
from mpirun_kit.watch.stack_groups import StackReport
from mpirun_kit.watch.stack_tools import StackGroup

FOR_STACKS = 9.0  # seconds by which they delay a stop at most, and one more for the file
_FOR_TOOLS = 6.0  # of those; the rest is for the helpers' launch
_FOR_THE_FILE = 1.0


def stacks_of(helpers: NodeHelpers, folder: str | None, deadline: float) -> tuple[str, tuple[StackGroup, ...]]:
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
    """A disk that has stalled may be why the ranks hang, so it is not waited for."""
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
