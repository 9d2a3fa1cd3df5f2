"""Runs a line of shell text as a job."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import signal
from typing import TYPE_CHECKING, Any

from mpirun_kit.farm.node.job import Job, Output, spawn
from mpirun_kit.farm.protocol import Fault
from mpirun_kit.shell_words import SHELL_WORDS

if TYPE_CHECKING:
    from mpirun_kit.farm.node.agent import Agent

_PLAIN = re.compile(r"[ \t]*[\w./+-]+(?:[ \t]+[\w./+=:,@%-]+)*[ \t]*", re.ASCII)
_TIMED = re.compile(r"(?:^|[;&|({]|\b(?:then|do|else))\s*time\s")
_LONGEST_WORD = 30_000  # characters; the kernel takes 128 KiB in one argument
_ENDED_FROM_OUTSIDE = (-signal.SIGTERM, -signal.SIGKILL, 128 + signal.SIGTERM, 128 + signal.SIGKILL)


def direct(text: str) -> list[str] | None:
    """The words of a line that means the same without a shell."""
    if len(text) > _LONGEST_WORD or not _PLAIN.fullmatch(text):
        return None
    words = text.split()
    if words[0] in ("echo", "true", "false"):  # the shell's own differ only in their options
        return None if any(word.startswith("-") for word in words) else words
    return None if words[0] in SHELL_WORDS else words


def through_shell(text: str, shell: str) -> list[str]:
    shell, *options = shell.split()
    if shell == "/bin/sh" and "time" in text and _TIMED.search(text):  # dash has no such keyword
        shell = shutil.which("bash") or shell
    if len(text) <= _LONGEST_WORD:
        return [shell, *options, "-c", " " + text if text[:1] in "-+" else text]
    pieces = [text[start : start + _LONGEST_WORD] for start in range(0, len(text), _LONGEST_WORD)]
    return [shell, *options, "-c", 'IFS=; eval "unset IFS; set --; $*"', shell, *pieces]


def start(agent: Agent, job: Job) -> None:
    text, cwd = job.payload, job.options.cwd
    if cwd is not None and cwd != agent.cwd:
        text = f"cd {shlex.quote(cwd)} || exit 126\n{text}"
    outputs: list[Output] = []
    actions: list[tuple[Any, ...]] = []
    try:
        if not agent.settings.inherit_streams:
            outputs.append(Output(agent, 1, job))
            outputs.append(Output(agent, 2, job))
            ends = agent.null, outputs[0].sink, outputs[1].sink
            actions = [(os.POSIX_SPAWN_DUP2, source, target) for target, source in enumerate(ends)]
        env, job.token = agent.environment(job)
        with agent.pinned(job):
            job.pid = _spawn(text, job.options.shell, env, actions)
    except OSError as error:
        fault = Fault("exit", f"could not be started: {error}", 126)
        agent.loop.later(0, lambda: agent.finish(job, fault))
        return
    finally:
        for output in outputs:
            output.listen()

    def ended(status: int) -> None:
        for output in outputs:
            output.drain()
        fault = job.fault(status)
        if job.cut is None and status in _ENDED_FROM_OUTSIDE:
            # A scheduler signals every process of a job at once. If the agent is next, this was no failure.
            job.disarm()
            job.pid = 0
            agent.loop.later(0.3, lambda: agent.finish(job, fault))
        else:
            job.after_stop(agent, lambda: agent.finish(job, fault))

    agent.adopt(job.pid, ended)
    job.arm(agent)


def _spawn(text: str, shell: str, env: dict[bytes, bytes], actions: list[tuple[Any, ...]]) -> int:
    if shell == "/bin/sh" and (words := direct(text)):
        try:
            return spawn(words, env, actions)
        except OSError:
            pass  # the shell has its own message and status for this, and runs scripts that have no #! line
    return spawn(through_shell(text, shell), env, actions)
