"""Reads what srun and Slurm's daemons say of a step that failed."""

import re
import signal
from collections.abc import Iterator

from mpirun_kit.plugin import Sign, signal_described

MARKS = ("srun: ", "slurmstepd", "CANCELLED AT", "oom-kill", "oom_kill")
_TASKS = r"srun: error: (?P<host>\S+): task(?P<several>s)? (?P<first>\d+)\S*: (?P<how>.*)"
_NODE = r"srun: error: Node failure on (?P<host>[\w.-]+)(?:\s|$)|DUE TO NODE FAILURE"
_MEMORY = r"(?:slurmstepd-(?P<host>[^\s:]+))?: .*Detected \d+ oom[-_]kill"
_EXIT = r"Exited with exit code (\d+)"
ABORTED = "Job step aborted"
_ENDING = (ABORTED, "CANCELLED AT", "Terminating StepId", "forcing job termination")
_KILLED_BY_LAUNCHER = (signal.SIGTERM, signal.SIGKILL)
_LOST_A_PEER = "Exited with exit code 14"  # Open MPI 5 aborts the step so when a connection to another rank breaks


def signs_in(text: str) -> Iterator[Sign]:
    aborted = ABORTED in text
    ending = False  # from here on, Slurm is ending the tasks itself
    for line in text.splitlines():
        if "DUE TO TIME LIMIT" in line:
            yield Sign("wall clock")
        elif node := re.search(_NODE, line):
            yield Sign("lost node", host=node["host"])
        elif memory := re.search(_MEMORY, line):
            yield Sign("out of memory", host=memory["host"])
        elif tasks := re.search(_TASKS, line):
            follows_another = aborted and tasks["how"] == _LOST_A_PEER
            if not follows_another and (sign := _of_tasks(tasks, ending)):
                yield sign
        ending = ending or any(words in line for words in _ENDING)


def _of_tasks(tasks: re.Match[str], ending: bool) -> Sign | None:
    host = tasks["host"]
    how = tasks["how"]
    rank = int(tasks["first"])
    if how.startswith("Out Of Memory"):
        return Sign("out of memory", None if tasks["several"] else rank, host)
    if code := re.match(_EXIT, how):
        return None if ending else Sign.of_rank(rank, host, int(code[1]))
    number = signal_described(how)
    if number is None or (number in _KILLED_BY_LAUNCHER and ending):
        return None
    return Sign.of_rank(None if tasks["several"] and number in _KILLED_BY_LAUNCHER else rank, host, -number)
