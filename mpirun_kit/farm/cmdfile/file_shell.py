"""The one bash that runs the set-up lines of a file. It answers each question with fields that a token ends."""

import contextlib
import fcntl
import os
import re
import resource
import select
import shlex
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping
from typing import NamedTuple

from mpirun_kit.process import proc_table, shells, tree
from mpirun_kit.process.shared_disk import WorkingClock

_FIRST_DESCRIPTOR = 100  # above those that scripts use
# The file's own traps run behind these. One for EXIT thus waits until the farm has ended, and sees its status.
_HOOKS = {
    "ERR": '{ _mk_note "$?" "${BASH_SOURCE-}${FUNCNAME-}" && :; } 2>/dev/null; ',
    "EXIT": '{ _mk_leave "$?" && :; } 2>/dev/null; ',
}
_DRIVER = r"""
_mk_say() { builtin printf '%s\0' "$@" >&ANSWERS; }
_mk_note() {  # unless it only answers a question with no, or stands in a script or a function
    case $1$BASH_COMMAND in
        1let\ * | 1\(\(* | 1\[* | 1test\ * | 1read\ * | 1unalias\ * | 1*=*grep\ *) ;;
        *) [[ $2 ]] || _mk_failed=$1 ;;
    esac
    return "$1"
}
_mk_leave() {
    set +aeuvx; _mk_say ended "$1" END
    while builtin read -r -d '' -u QUESTIONS _mk_question && [[ $_mk_question != leave* ]]; do :; done
    for _mk_relay in "${_mk_relays[@]}"; do wait "$_mk_relay" || _mk_say lost; done
    return "$((${_mk_question#leave}))"
}
_mk_wait() {
    local IFS=$' \n'
    for _mk_job in $(jobs -p); do [[ " ${_mk_relays[*]-} " == *" $_mk_job "* ]] || wait "$_mk_job" || :; done
}
_mk_set=$SHELLOPTS _mk_on=
while builtin read -r -d '' -u QUESTIONS _mk_question; do builtin eval "$_mk_question"; done
"""
_AFTER = "\n\n{ _mk_status=$? _mk_set=$SHELLOPTS _mk_on=${-//[^aeuvx]}; set +aeuvx; } 2>/dev/null"
_REPORT = '\n_mk_say "$_mk_status" "$_mk_failed" "$_mk_set" "$_mk_on"; builtin trap -p ERR EXIT >&ANSWERS; _mk_say ""'
_POLL_MS = 100


class Ran(NamedTuple):
    """How a line ended. ``failure`` is the status of a command that ``set -e`` would have stopped at."""

    status: int
    failure: int = 0
    has_timed_out: bool = False


class ShellEnded(Exception):
    """The file's shell can answer no more."""


class FileShell:
    """A bash with the ``options`` of the file's ``#!`` line, and the functions that ``stand_ins`` defines."""

    def __init__(self, name: str, options: list[str], environ: Mapping[str, str], stand_ins: str) -> None:
        self._folder = os.getcwd()
        self._token, self._end = tree.new_token(), tree.new_token()
        self._asking = threading.Lock()
        self._is_closing = False
        self._relays: list[int] = []  # the pids of those that copy the work's output to this shell's streams
        self.streams: list[int] = []  # that lead to them
        self.begun_anew: list[int] = []  # the numbers of those that lack an earlier run's output
        self.status: int | None = None  # once it has ended, or is waiting to
        self.options: list[str] = []  # as set -o names them
        self.switches = ""  # the letters of those that are off between lines
        self.error_trap = ""
        self._traps: str | None = None  # as bash last listed them
        their_questions, self._questions = os.pipe()
        self._answers, their_answers = os.pipe()
        lowest = min(_FIRST_DESCRIPTOR, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        high = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, lowest) for each in (their_questions, their_answers)]
        self._their_answers = str(high[1])
        driver = _DRIVER.replace("QUESTIONS", str(high[0])).replace("ANSWERS", str(high[1])).replace("END", self._end)
        try:
            self._process = subprocess.Popen(
                [shells.default_shell(), "--norc", "-c", stand_ins + driver, name],
                stdin=subprocess.DEVNULL,
                env={**environ, tree.MARK: tree.marked(environ, self._token)},
                pass_fds=high,
            )
        finally:
            for descriptor in (their_questions, their_answers, *high):
                os.close(descriptor)
        self.run(shlex.join(["set", *options]) if options else ":")

    def ask(self, text: str | bytes, timeout: float | None = None) -> list[str]:
        """The fields that it writes to ANSWERS. Raises ShellEnded, and TimeoutError once it has been stopped."""
        if isinstance(text, str):
            text = text.replace("ANSWERS", self._their_answers).encode("utf-8", "surrogateescape")
        with self._asking:
            if self.status is not None:
                raise ShellEnded
            self._send(text + f"\n_mk_say {self._end}".encode())
            try:
                return self._answer(timeout, is_patient=False)
            except TimeoutError:
                self._interrupt()
                raise

    def _send(self, question: bytes) -> None:
        with contextlib.suppress(BrokenPipeError), open(self._questions, "wb", closefd=False) as questions:
            questions.write(question + b"\0")

    def _answer(self, timeout: float | None, is_patient: bool) -> list[str]:
        """Read one answer. What lines have started may hold the pipe open, so its end is no sign of the shell's."""
        answer, end, poller = bytearray(), f"\0{self._end}\0".encode(), select.poll()
        poller.register(self._answers, select.POLLIN)
        with contextlib.ExitStack() as stack:
            clock = timeout and stack.enter_context(contextlib.closing(WorkingClock(self._folder, timeout)))
            while not (b"\0" + answer[-len(end) :]).endswith(end):
                if poller.poll(_POLL_MS) and (data := os.read(self._answers, 1 << 16)):
                    answer += data
                elif self._process.poll() is not None:
                    self.status = self._process.returncode
                    raise ShellEnded
                elif (self._is_closing and not is_patient) or (clock and timeout and clock.elapsed() >= timeout):
                    raise TimeoutError
        fields = answer.decode("utf-8", "surrogateescape").split("\0")[:-2]
        if fields[:1] == ["ended"]:
            self.status = int(fields[1])
            raise ShellEnded
        return fields

    def _interrupt(self) -> None:
        """Stop the line that it is running. Its EXIT trap is kept for later if it can be."""
        spared = self._process.pid, *self._relays
        others = [each.pid for each in tree.members(self._token, spared) if each.pid not in spared]
        self._process.send_signal(signal.SIGTERM)
        tree.stop(tree.new_token(), others)
        with contextlib.suppress(ShellEnded, TimeoutError):
            self._answer(tree.GRACE, is_patient=True)
        if self.status is None:
            self._process.kill()
            self.status = self._process.wait()

    def run(self, line: str, number: int = 1, timeout: float | None = None) -> Ran:
        text = (f"set -{self.switches}; " * bool(self.switches) + line + _AFTER).encode("utf-8", "surrogateescape")
        report = _REPORT.replace("ANSWERS", self._their_answers).encode()
        try:
            answer = self.ask(b"_mk_failed=0; " + shells.numbered(text, number) + report, timeout)
            status, failure, options, self.switches, traps = answer
            self.options = sorted(options.split(":"))
            if traps != self._traps:
                self._hook(traps)
        except (ShellEnded, TimeoutError) as error:
            return Ran(self.status or 0, has_timed_out=isinstance(error, TimeoutError))
        return Ran(int(status), int(failure))

    def _hook(self, listing: str) -> None:
        words, self._traps = shlex.split(listing), listing
        traps = dict(zip(words[3::4], words[2::4], strict=True))
        for event, hook in _HOOKS.items():
            own = traps.get(event, "").replace(hook, "")
            if traps.get(event) != hook + own:
                self._traps = None
                self.ask(os.fsencode(shlex.join(["builtin", "trap", "--", hook + own, event])))
            self.error_trap = own if event == "ERR" else self.error_trap

    def relay_streams(self) -> None:
        """If it has redirected its output or its errors, make ``streams`` lead where those now go."""
        copies = self.ask('exec {_mk_out}>&1 {_mk_err}>&2; _mk_say "$_mk_out" "$_mk_err"')  # which no answer disturbs
        is_moved = False
        for stream, copy in enumerate(map(int, copies), 1):
            if proc_table.descriptor(self._process.pid, copy) != proc_table.descriptor(os.getpid(), stream):
                is_moved = True
                flags = re.findall(rb"flags:\s*(\d+)", proc_table.read(self._process.pid, f"fdinfo/{copy}"))
                self.begun_anew += [stream for each in flags if not int(each, 8) & os.O_APPEND]
        self.ask("exec {_mk_out}>&- {_mk_err}>&-")
        if not is_moved:
            return
        with tempfile.TemporaryDirectory() as folder:
            for stream in (1, 2):
                os.mkfifo(path := os.path.join(folder, str(stream)))
                self.streams.append(held := os.open(path, os.O_RDWR))  # so that neither end waits for the other
                start = f"{{ command -p cat <&0 >&{stream} & }} < {shlex.quote(path)}; _mk_relays+=($!); _mk_say $!"
                self._relays += map(int, self.ask(start))
                self.streams[-1] = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
                os.close(held)

    def close(self, status: int) -> str:
        """Run its EXIT trap, with the farm's ``status`` as its ``$?``. Return what has gone wrong, if anything."""
        self._is_closing = True
        with self._asking:
            for stream in self.streams:
                os.close(stream)
            if self.status is None:
                self._send(b"exit 0")
                self.status = 0
            self._send(b"leave %d" % (max(self.status, 0) or status))
            os.close(self._questions)
            own = self._process.wait()
            if self.streams:  # as for a tee
                tree.wait(tree.members(self._token), 2)
            os.set_blocking(self._answers, False)
            with open(self._answers, "rb") as answers:
                if b"lost" in (answers.read() or b""):
                    return "The output of FILE could not be written where the file has redirected it."
            return (
                "" if own in (0, status, self.status) or own < 0 else f"The EXIT trap of FILE exited with status {own}."
            )
