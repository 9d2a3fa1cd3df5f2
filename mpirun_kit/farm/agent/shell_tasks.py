"""Runs shell text: in its slot's resident bash, in a shell of its own, or with none."""

import contextlib
import functools
import os
import re
import shlex
import signal
import time
from collections.abc import Callable, Sequence

from mpirun_kit.farm.agent import resident_shell
from mpirun_kit.farm.agent.resident_shell import ResidentShell
from mpirun_kit.farm.agent.running_task import LocalNode, OutputPipe, RunningTask
from mpirun_kit.farm.wire.messages import NO_USAGE, Fault, Options, Usage
from mpirun_kit.observer import library
from mpirun_kit.process import shells
from mpirun_kit.shell_words import SHELL_WORDS, plain_programs

_LONGEST_WORD = 100_000  # bytes; the kernel takes 128 KiB in one argument or variable
_FEW_SLOTS = 4  # the agent waits for each program that it starts, but that costs less than a fork of bash
# A resident shell's lines would share its $$, and inherit its job control through SHELLOPTS.
_NEEDS_OWN_SHELL = re.compile(rb"\$\{?\$|\bSHELLOPTS\b")
_MAY_SOURCE = re.compile(rb"(?:source|eval|\.(?<![^\s;&|({]\.))\s")
_ENDED_FROM_OUTSIDE = (-signal.SIGTERM, -signal.SIGKILL, 128 + signal.SIGTERM, 128 + signal.SIGKILL)


def _pieces(text: bytes) -> list[bytes]:
    return [text[start : start + _LONGEST_WORD] for start in range(0, len(text), _LONGEST_WORD)]


class Commands:
    """Starts the tasks that are shell text, and reports their ends."""

    def __init__(self, node: LocalNode, finish: Callable[[RunningTask, Fault | None, Usage], object]) -> None:
        self._node, self._finish = node, finish
        self._functions = shells.exported_functions(node.environ)
        self._found = functools.lru_cache(maxsize=256)(self._find)
        self._residents: dict[int, ResidentShell] = {}  # by slot
        inherited = os.fsencode(" ".join([*node.environ, *self._functions.values()]))
        self._has_residents = not (node.settings.line_prefix or _NEEDS_OWN_SHELL.search(inherited))

    def start(self, job: RunningTask) -> None:
        """Start a task in the quickest way that suits it, or raise OSError."""
        is_direct_first = len(self._node.settings.slots) <= _FEW_SLOTS and not job.options.changes
        if not (is_direct_first and self._start_directly(job)):
            if job.line and self._may_reside(job):
                self._start_in_resident(job)
            elif is_direct_first or not self._start_directly(job):
                self._start_in_own_shell(job)
        job.arm()

    def _program(self, job: RunningTask) -> tuple[str, bool] | None:
        """The path of the one program that a line starts, if that is known, and whether it can be observed."""
        options = job.options
        if options.changes or options.variables or options.shell != shells.SH or self._node.settings.line_prefix:
            return None
        if isinstance(job.payload, tuple) or len(names := plain_programs(os.fsdecode(job.text)) or []) != 1:
            return None
        if ((name := names[0]) in ("true", "false") and job.line) or b"=" in job.text.split(None, 1)[0]:
            return None
        if name in SHELL_WORDS or name in self._functions:
            return None
        return self._found(name, int(time.monotonic()))

    def _find(self, name: str, _second: int) -> tuple[str, bool] | None:
        """Search PATH. An answer holds for one second, since a line may install a program."""
        for folder in [""] if os.sep in name else os.get_exec_path(self._node.environ):
            if os.access(path := os.path.join(folder or os.curdir, name), os.X_OK) and not os.path.isdir(path):
                return path, library.can_observe(path)
        return None

    def _start_directly(self, job: RunningTask) -> bool:
        """Start the program itself if no word needs a shell, and return whether that was done.

        One that the observer cannot see gets a shell, in which its arguments are noted.
        """
        joined = job.text.replace(b" ", b"").decode("latin-1")
        if len(joined) > _LONGEST_WORD or shlex.quote(joined) != joined or shells.entering(job.options.cwd):
            return False
        if (program := self._program(job)) is None or not (program[1] or not job.is_observed):
            return False
        with contextlib.suppress(OSError):  # a shell has its own message, and runs scripts that have no #! line
            self._spawn(job, program[0], job.text.split(), job.variables())
            return True
        return False

    def _may_reside(self, job: RunningTask) -> bool:
        options = job.options
        if not self._has_residents or options.error_trap or len(job.text) > resident_shell.LONGEST_LINE:
            return False
        if not _state_may_reside(options.shell, options.setup, options.changes):
            return False
        return not (_NEEDS_OWN_SHELL.search(job.text) or _MAY_SOURCE.search(job.text))

    def _start_in_resident(self, job: RunningTask) -> None:
        if (shell := self._residents.get(job.cpus[0])) is not None and shell.suits(job):
            shell.run(job)
            return
        if shell is not None:
            shell.retire()
        if job.observation is not None and job.observation.log is not None:
            job.observation.log.clear(keeps=False)
        self._residents[job.cpus[0]] = ResidentShell(job, _shell_words(job.options), self._ended, self._try_own_shell)

    def retire_all(self) -> None:
        while self._residents:
            self._residents.popitem()[1].retire()

    def _try_own_shell(self, job: RunningTask) -> None:
        """Start a line that its resident shell could not. A new one says what is wrong, if anything still is."""
        try:
            self._start_in_own_shell(job)
        except OSError as error:
            self._finish(job, Fault("exit", f"could not be started: {error}", 126), NO_USAGE)

    def _start_in_own_shell(self, job: RunningTask) -> None:
        options, text, env = job.options, job.text, job.variables()
        if isinstance(job.payload, tuple):
            env.update(job.payload[1])
        if self._program(job):  # for a redirect, bash would fork
            text = b"exec " + text
        if (b"LINENO" in text or options.error_trap) and shells.is_bash(options.shell):
            text = shells.numbered(text + b"\n\nexit", job.line)
        elif b"LINENO" in text:
            text = b"\n" * (job.line - 1) + text
        if options.changes:  # in variables, since other users can read a command line
            commands = [options.setup, *(command for _, command in options.changes), options.error_trap]
            state = b"\n".join([*commands, f"set -{options.switches}".encode() if options.switches else b""])
            carriers = {b"_mk_setup%d" % at: piece for at, piece in enumerate(_pieces(state))}
            env.update(carriers)
            names = b" ".join(carriers), b"".join(b"$" + name for name in carriers)
            text = b'{ set +aeuvx; } 2>/dev/null; eval "unset %b; %b"; %b' % (*names, text)
        else:
            text = shells.entering(options.cwd) + text
        words = _shell_words(options)
        script = os.fsencode(options.script) or os.path.basename(words[0])
        if len(text) <= _LONGEST_WORD:
            words += b"-c", b" " + text if text[:1] in b"-+" else text, script
        else:
            words += b"-c", b'IFS=; eval "unset IFS; set --; $*"', script, *_pieces(text)
        if self._node.settings.line_prefix or not os.path.isabs(words[0]):
            words[:0] = b"/usr/bin/env", b"--", *map(os.fsencode, self._node.settings.line_prefix)
        self._spawn(job, words[0], words, env)

    def _spawn(self, job: RunningTask, path: str | bytes, words: Sequence[bytes], env: dict[bytes, bytes]) -> None:
        with contextlib.ExitStack() as started:
            outputs, streams = OutputPipe.both(job, started)
            job.pid = job.spawn(path, words, env, streams)

        def ended(status: int, usage: Usage) -> None:
            for output in outputs:
                output.drain()
            self._ended(job, status, usage)

        self._node.children.adopt(job.pid, ended)

    def _ended(self, job: RunningTask, status: int, usage: Usage) -> None:
        def finish_later() -> None:
            job.pid = 0
            self._node.loop.later(0.3, lambda: self._finish(job, fault, usage))

        fault = job.fault(status)
        if job.cut is None and status in _ENDED_FROM_OUTSIDE:
            # A scheduler signals every process of a job at once. If the agent is next, this was no failure.
            job.disarm()
            job.after_stop(finish_later)
        else:
            job.after_stop(lambda: self._finish(job, fault, usage), has_failed=fault is not None)


@functools.lru_cache(maxsize=16)
def _state_may_reside(shell: str, setup: bytes, changes: tuple[tuple[str, bytes], ...]) -> bool:
    state = b" ".join([setup, *(command for _, command in changes)])
    return shells.is_bash(shell) and not _NEEDS_OWN_SHELL.search(state)


def _shell_words(options: Options) -> list[bytes]:
    path, *words = os.fsencode(options.shell).split()
    if shells.is_default(options.shell):
        path = os.fsencode(shells.default_shell())
    # bash would read that file if it took itself for a command of ssh.
    return [path, *[b"--norc"] * (os.path.basename(path) == b"bash"), *words]
