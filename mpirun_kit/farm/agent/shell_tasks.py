"""Runs shell text: in a shell of its own, with none, or in its slot's resident bash, which forks for each line.

Each line leads a process group of its own. A resident bash says when it is ready and how each line has ended, on its
socket. Its notes, which wake nobody, have the line's pid and the CPU time of all its lines so far.
"""

import contextlib
import functools
import os
import re
import shlex
import signal
import socket
import time
from collections.abc import Callable, Sequence

from mpirun_kit import shells
from mpirun_kit.farm.agent import child_processes
from mpirun_kit.farm.agent.running_task import LocalNode, OutputPipe, RunningTask
from mpirun_kit.farm.wire.messages import NO_USAGE, Fault, Options, Usage
from mpirun_kit.observer import library
from mpirun_kit.process import proc_table, tree
from mpirun_kit.shells import SHELL_WORDS, plain_programs

DESCRIPTORS = 5  # that the agent holds for each
LONGEST_LINE = 8000  # bytes. bash copies a line that was killed into its notes, whose pipe must not fill
# Only a parent learns a process's peak memory. So after a line that has worked long enough to use much, the shell ends,
# and its own peak is the line's.
_WORTH_MEASURING = 0.01  # seconds of CPU
# Without a CHILD_MAX, bash 4.4 clears a table as large as the limit of processes in each child.
# It ignores the signals that a scheduler sends to every process, since a trap can make wait lose a line's status.
# While it forks it traps them, or the line would ignore them too.
_DRIVER = rb"""
{ _mk_on=${-//[^aeuvx]}; set +aeuvx; } 2>/dev/null
CHILD_MAX=99999999 _mk_status=0
export -n _mk_mark
trap '' HUP INT QUIT TERM USR1 USR2 ALRM XCPU
exec >&0 2>&6 6>&-
while builtin echo "$_mk_status" && builtin read -r -N 8 _mk && builtin read -r -N "$((_mk))" _mk; do
    builtin trap : HUP INT QUIT TERM USR1 USR2 ALRM XCPU
    builtin eval "$_mk"
    (($?)) && builtin exit
    builtin trap '' HUP INT QUIT TERM USR1 USR2 ALRM XCPU
    builtin echo "=$!" >&2
    builtin wait "$!"
    _mk_status=$?
    builtin times >&2
done
"""
_LINE = (
    b'builtin export MPIRUN_KIT_LINE=%d MPIRUN_KIT_RUN="$_mk_mark %b"; SECONDS=0; builtin set "-m$_mk_on"; ( %b\n\n) '
    b"<&3 >&4 2>&5 3<&- 4>&- 5>&- & builtin set +maeuvx"
)
_PID = re.compile(rb"(?m)^=(\d+)$")
_TIMES = re.compile(rb"(\d+)m(\d+).(\d+)s (\d+)m(\d+).(\d+)s\n\Z")
_MARK = tree.MARK.encode()

_LONGEST_WORD = 100_000  # bytes; the kernel takes 128 KiB in one argument or variable
_FEW_SLOTS = 4  # the agent waits for each program that it starts, but that costs less than a fork of bash
# A resident shell's lines would share its $$, and inherit its job control through SHELLOPTS.
_NEEDS_OWN_SHELL = re.compile(rb"\$\{?\$|\bSHELLOPTS\b")
_MAY_SOURCE = re.compile(rb"(?:source|eval|\.(?<![^\s;&|({]\.))\s")
_ENDED_FROM_OUTSIDE = (-signal.SIGTERM, -signal.SIGKILL, 128 + signal.SIGTERM, 128 + signal.SIGKILL)


class ResidentShell:
    """Starts a shell with its first line, or raises OSError.

    ``ended`` gets each line's status and usage. ``unable`` gets a line that the shell could not start.
    """

    def __init__(
        self,
        job: RunningTask,
        words: list[bytes],
        ended: Callable[[RunningTask, int, Usage], object],
        unable: Callable[[RunningTask], object],
    ) -> None:
        self._node = node = job.node
        self._ended, self._unable = ended, unable
        self._job: RunningTask | None = job
        self._place = _place_of(job)
        self._changes: dict[str, bytes] = {}
        self._options = job.options
        self._unread = b""
        self._status: int | None = None  # of a line whose peak is being awaited
        self._size = 0
        self._cpu = self._cpu_before = 0.0
        self._token = tree.new_token()
        self._is_retired = False
        mark = node.variables[_MARK]  # the observer knows a resident shell by _mk_mark
        env = job.variables() | {_MARK: b"%b %b" % (mark, self._token.encode()), b"_mk_mark": mark}
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._socket, far = socket.socketpair()
            ours.enter_context(self._socket)
            theirs.enter_context(far)
            self._notes, notes = os.pipe()
            ours.callback(os.close, self._notes)
            theirs.callback(os.close, notes)
            self._outputs, streams = OutputPipe.both(job, theirs)
            words = [*words, b"-c", _DRIVER, os.fsencode(job.options.script or "bash")]
            streams = streams or [0, 1, 2]
            job.pid = self.pid = job.spawn(words[0], words, env, [far.fileno(), *streams[1:], *streams, notes])
            ours.pop_all()
        os.set_blocking(self._notes, False)
        job.locate = self._locate
        node.children.shells.add(self.pid)
        node.loop.watch(self._socket.fileno(), self._hear)
        node.loop.on_exit(self.pid, lambda status, used: self._exited(status, child_processes.usage_of(used)))

    def suits(self, job: RunningTask) -> bool:
        """Whether it can run this line. A shell's state only moves on."""
        if self._is_retired or _place_of(job) != self._place:
            return False
        new, old = job.options, self._options
        return new is old or (_start_of(new) == _start_of(old) and self._changes.keys() <= dict(new.changes).keys())

    def run(self, job: RunningTask, is_first: bool = False) -> None:
        commands = self._catch_up(job.options, is_first) if is_first or job.options is not self._options else b""
        commands += shells.numbered(_LINE % (job.line, job.token.encode(), job.text), job.line)
        self._job, job.pid, job.locate = job, self.pid, self._locate
        for output in self._outputs:
            output.owner = job
        try:
            if mask := job.mask:
                os.sched_setaffinity(self.pid, mask)
            self._socket.sendall(b"%8d%b" % (len(commands), commands))
        except OSError:  # it has ended, which is heard of next
            self.retire()

    def _catch_up(self, options: Options, is_first: bool) -> bytes:
        """Commands for what the file has set since the last line."""
        fresh = [command for name, command in options.changes if self._changes.get(name) != command]
        if is_first:
            fresh.insert(0, options.setup if options.changes else shells.entering(options.cwd))
        if options.switches is not None:
            fresh.append(b"_mk_on=" + options.switches.encode())
        self._options, self._changes = options, dict(options.changes)
        return b"builtin eval %b 2>&5\n" % shells.quoted(b"\n".join(fresh))

    def _read_notes(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while len(data := os.read(self._notes, 400)) == 400:
                self._unread += data
            self._unread += data
        if self._job is not None and (found := _PID.search(self._unread)):
            self._job.pid, self._job.locate = int(found[1]), None

    def _locate(self, is_stopping: bool) -> None:
        """Make the job's pid that of the line itself."""
        if self._job is None or self._job.locate is None:
            return
        self._read_notes()
        if self._job.pid != self.pid:
            self._node.children.pids.add(self._job.pid)
            self._node.children.track()
        elif is_stopping:
            child_processes.signal_group(self.pid, signal.SIGKILL)
        else:
            self._node.loop.later(0.02, lambda: self._locate(False))

    def _hear(self) -> None:
        try:
            answer = self._socket.recv(64)
        except ConnectionError:
            answer = b""
        if not answer or (job := self._job) is None:
            self.retire()
        elif not self._size:
            self._size = proc_table.memory(self.pid, "status", b"VmRSS") or 1
            if job.observation is not None and job.observation.log is not None:
                job.observation.log.keep()
            self.run(job, is_first=True)
        else:
            self._line_ended(job, int(answer))

    def _line_ended(self, job: RunningTask, status: int) -> None:
        self._read_notes()
        notes, self._unread = self._unread, b""
        if times := _TIMES.search(notes, len(notes) - 40):
            minutes, seconds, thousandths, *system = map(int, times.groups())
            self._cpu = 60 * (minutes + system[0]) + seconds + system[1] + (thousandths + system[2]) / 1000
        if status > 128 and (b" %d " % job.pid in notes or job.cut is not None):  # bash has said that it was killed
            status = 128 - status
        if self._cpu - self._cpu_before >= _WORTH_MEASURING:
            self._status = status
            self.retire()
            return
        if job.cut is not None or child_processes.has_members(job.pid):  # what is left has its pipes
            self.retire()
        self._report(job, status, self._size)

    def _report(self, job: RunningTask, status: int, peak: int) -> None:
        self._job = job.locate = None
        self._node.children.pids.discard(job.pid)
        for output in self._outputs:
            output.drain()
        used, self._cpu_before = self._cpu - self._cpu_before, self._cpu
        self._ended(job, status, (peak, round(used, 3)))

    def retire(self) -> None:
        """Let it end, after any line that it is running."""
        if not self._is_retired:
            self._is_retired = True
            self._node.loop.forget(self._socket.fileno())
            self._socket.close()

    def _exited(self, status: int, usage: Usage) -> None:
        self.retire()
        self._read_notes()
        os.close(self._notes)
        self._node.children.shells.discard(self.pid)
        if (job := self._job) is None:
            return
        if self._status is not None:
            self._report(job, self._status, usage[0])
        elif job.pid == self.pid and status >= 0 and job.cut is None:
            self._job = job.locate = None
            self._unable(job)
        else:  # nothing can tell how the line ends
            job.locate = None
            self._node.children.sweep(self._token, lambda: self._report(job, min(status, 0) or 1, 0), job.pid, 0)


def _start_of(options: Options) -> tuple[object, ...]:
    """What a shell gets as it starts."""
    return options.setup, bool(options.changes), options.shell, options.script, options.variables, options.threads


def _place_of(job: RunningTask) -> tuple[object, ...]:
    return job.pinned, job.devices, job.observation and job.observation.log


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
        if not self._has_residents or options.error_trap or len(job.text) > LONGEST_LINE:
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
