"""Runs lines of shell text, and chooses the program that runs each."""

import contextlib
import os
import re
import shlex
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from mpirun_kit.farm.agent.running_task import LocalNode, OutputPipe, RunningTask
from mpirun_kit.farm.wire.messages import Fault, Options, Usage
from mpirun_kit.observer import library
from mpirun_kit.process import shells
from mpirun_kit.shell_words import SHELL_WORDS

_LONGEST_WORD = 100_000  # bytes; the kernel takes 128 KiB in one argument or variable
_PLAIN = re.compile(rb"[ \t]*[\w./+-]+(?:[ \t]+[\w./+=:,@%-]+)*[ \t]*")
_ONE_COMMAND = re.compile(rb"[ \t]*([\w./+][\w./+-]*)[ \t](?:[^;&|()`\n]|(?<=>)&|(?<=[ \t])&(?=>))*")


def _pieces(text: bytes) -> list[bytes]:
    return [text[start : start + _LONGEST_WORD] for start in range(0, len(text), _LONGEST_WORD)]


class Invocation(NamedTuple):
    """A program to start, and its words."""

    path: str | bytes
    argv: list[bytes]


class Shells:
    """Chooses the program that runs a line. ``environ`` holds the tasks' variables."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._folders = os.fsencode(environ.get("PATH", os.defpath)).split(b":")
        self._programs: dict[bytes, bytes | None] = {}
        self._observable: dict[str | bytes, bool] = {}
        self._programs_until = self._observable_until = 0.0
        self._functions = set(map(os.fsencode, shells.exported_functions(environ)))

    def _find(self, name: bytes) -> bytes | None:
        if b"/" in name:
            return name
        if (now := time.monotonic()) > self._programs_until:  # a line may install a program
            self._programs, self._programs_until = {}, now + 1
        if self._programs.get(name) is None:
            paths = (os.path.join(folder or b".", name) for folder in self._folders)
            self._programs[name] = next((p for p in paths if os.access(p, os.X_OK) and not os.path.isdir(p)), None)
        return self._programs[name]

    def can_observe(self, path: str | bytes) -> bool:
        """Any other program is run by a shell, in which the observer notes its arguments."""
        if (now := time.monotonic()) > self._observable_until:
            self._observable, self._observable_until = {}, now + 1
        if path not in self._observable:
            self._observable[path] = library.can_observe(os.fsdecode(path))
        return self._observable[path]

    def direct(self, text: bytes) -> Invocation | None:
        """For a line that means the same without a shell."""
        if len(text) > _LONGEST_WORD or not _PLAIN.fullmatch(text):
            return None
        words = text.split()
        if words[0] in (b"echo", b"true", b"false"):  # the shell's own differ only in their options
            if b" -" in text or b"\t-" in text:
                return None
        elif words[0].decode() in SHELL_WORDS:
            return None
        path = None if words[0] in self._functions else self._find(words[0])
        return None if path is None else Invocation(path, words)

    def shortened(self, text: bytes) -> bytes:
        """bash would fork for one program with a redirect, and wait for it. With ``exec`` it becomes the program."""
        if not (match := _ONE_COMMAND.fullmatch(text)):
            return text
        name = match[1]
        is_shells_own = name in (b"true", b"false") or name.decode() in SHELL_WORDS or name in self._functions
        return text if is_shells_own or self._find(name) is None else b"exec " + text

    def through(self, options: Options, text: bytes) -> Invocation:
        path, *words = os.fsencode(options.shell).split()
        if shells.is_default(options.shell):
            path = os.fsencode(shells.default_shell())
        name = os.path.basename(path)
        if name == b"bash":
            words.insert(0, b"--norc")  # which it would read if it took itself for a command of ssh
        script = os.fsencode(options.script) or name
        if len(text) <= _LONGEST_WORD:
            words += b"-c", b" " + text if text[:1] in b"-+" else text, script
        else:
            words += b"-c", b'IFS=; eval "unset IFS; set --; $*"', script, *_pieces(text)
        found = self._find(path) or path
        return Invocation(found, [found, *words])  # given only its name, bash would search PATH for itself


DESCRIPTORS = 3  # that the agent holds for each
_ENDED_FROM_OUTSIDE = (-signal.SIGTERM, -signal.SIGKILL, 128 + signal.SIGTERM, 128 + signal.SIGKILL)


class Commands:
    """Starts the tasks that are shell text, and reports their ends."""

    def __init__(self, node: LocalNode, finish: Callable[[RunningTask, Fault | None, Usage], object]) -> None:
        self._node, self._finish = node, finish
        self._shells = Shells(node.environ)

    def start(self, job: RunningTask) -> None:
        """Raises OSError if it cannot."""
        node, outputs, streams = self._node, [], []
        try:
            if not node.settings.inherit_streams:
                streams.append(node.null)
                for stream in (1, 2):
                    outputs.append(output := OutputPipe(stream, job))
                    streams.append(output.sink)
            job.pid = self._spawn(job, streams)
        finally:
            for output in outputs:
                output.listen()

        def ended(status: int, usage: Usage) -> None:
            for output in outputs:
                output.drain()
            fault = job.fault(status)
            if job.cut is None and status in _ENDED_FROM_OUTSIDE:
                # A scheduler signals every process of a job at once. If the agent is next, this was no failure.
                job.disarm()
                job.after_stop(lambda: finish_later(fault, usage))
            else:
                job.after_stop(lambda: self._finish(job, fault, usage), has_failed=fault is not None)

        def finish_later(fault: Fault | None, usage: Usage) -> None:
            job.pid = 0
            node.loop.later(0.3, lambda: self._finish(job, fault, usage))

        node.children.adopt(job.pid, ended)
        job.arm()

    def _spawn(self, job: RunningTask, streams: Sequence[int]) -> int:
        if job.observer is not None:
            job.observer.begin(job)
        text = job.payload
        cwd = job.options.cwd
        env = job.variables()
        if isinstance(text, str):  # a line of a file, in its own bytes whatever the locale
            text = text.encode("utf-8", "surrogateescape")
        elif isinstance(text, tuple):
            text, own = text
            env = {**env, **own}
        if job.options.setup:  # in variables, since other users can read a command line
            carriers = {b"_mk_setup%d" % at: piece for at, piece in enumerate(_pieces(job.options.setup))}
            env.update(carriers)
            text = b'eval "unset %b; %b"\n%b' % (b" ".join(carriers), b"".join(b"$" + name for name in carriers), text)
        if cwd is not None and cwd != _working_directory():
            text = os.fsencode(f"cd {shlex.quote(cwd)} || exit 126\n") + text
        if prefix := self._node.settings.line_prefix:
            path, (_, *words) = self._shells.through(job.options, text)
            command = [b"env", *map(os.fsencode, ("--", *prefix, path)), *words]
            return job.spawn(b"/usr/bin/env", command, env, streams)
        if job.options.shell != shells.SH or job.options.variables:  # which may hold another PATH
            return job.spawn(*self._shells.through(job.options, text), env, streams)
        if (call := self._shells.direct(text)) and (job.observer is None or self._shells.can_observe(call.path)):
            with contextlib.suppress(OSError):  # a shell has its own message, and runs scripts that have no #! line
                return job.spawn(*call, env, streams)
        if shells.default_shell() != shells.SH:
            text = self._shells.shortened(text)
        return job.spawn(*self._shells.through(job.options, text), env, streams)


def _working_directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None
