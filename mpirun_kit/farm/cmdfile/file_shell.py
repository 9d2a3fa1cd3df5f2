"""The one bash that runs the lines of a file which change the shell, and what they leave for later commands."""

import contextlib
import fcntl
import os
import re
import select
import shlex
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

from mpirun_kit.farm.resume.shell_setup import ShellSetup
from mpirun_kit.process import tree
from mpirun_kit.process.shells import default_shell
from mpirun_kit.process.stalls import WorkingClock

_FIRST_DESCRIPTOR = 100  # above those that scripts use
_DRIVER = r"""
_mk_say() { builtin printf '%s\0' "$@" >&ANSWERS; }
_mk_dump() {
    local _mk_name _mk_names
    mapfile -t _mk_names < <(compgen -v)
    for _mk_name in "${_mk_names[@]}"; do
        printf 'variable\0%s\0' "$_mk_name"; declare -p "$_mk_name"; printf '\0%s\0' "${!_mk_name}"
    done
    mapfile -t _mk_names < <(compgen -A function)
    for _mk_name in "${_mk_names[@]}"; do
        printf 'function\0%s\0' "$_mk_name"; declare -f "$_mk_name"; printf '\0\0'
    done
    printf 'setting\0tables\0'; declare -A; printf '\0\0'
    printf 'setting\0limits\0'; ulimit -Sa; printf '\0\0setting\0others\0'; shopt -p; umask -p; alias -p; declare -Fx
    printf '\0%s\0setting\0arguments\0' "$PWD"; (($#)) && printf ' %q' "$@"; printf '\0\0'
} >&ANSWERS 2>/dev/null
_mk_set=$SHELLOPTS
trap '{ _mk_last=$?; [[ ${BASH_SOURCE-}${FUNCNAME-} ]] || _mk_failed=$_mk_last; } 2>/dev/null' ERR
"""
# It is one line, since bash numbers the lines in its messages from there.
_LOOP = (
    """eval "$1"; shift; while IFS= builtin read -r -d '' -u {} _mk_question; do builtin eval "$_mk_question"; done"""
)
_MOST_NUMBERED = 100_000  # lines
_AFTER = "{ _mk_status=$? _mk_set=$SHELLOPTS; set +euxv; } 2>/dev/null"
_SUSPENDED = ("errexit", "nounset", "xtrace", "verbose")  # while the driver itself runs
_SHELLS_OWN = re.compile(
    r"_|_mk_\w*|BASH(?!_ENV|_XTRACEFD)\w*|COMP_\w+|EPOCH\w+|S?RANDOM|SECONDS|LINENO|PIPESTATUS|FUNCNAME|HISTCMD"
    r"|DIRSTACK|(OLD)?PWD|SHELLOPTS"
)
_LIMIT = re.compile(r"(?m)(-\w)\) (\w+)$")
_EMPTY_TABLE = re.compile(r"(?m)^declare -A \w+$")  # which compgen does not list
_FIELDS = 4
_POLL_MS = 100


class Ran(NamedTuple):
    """How a line ended. ``failure`` is the status of a command that ``set -e`` would have stopped at."""

    status: int
    failure: int
    has_ended_shell: bool
    has_timed_out: bool = False


class _State(NamedTuple):
    """Of a shell. Each variable has its declaration and its value."""

    variables: dict[str, tuple[str, str]]
    functions: dict[str, str]
    settings: list[str]  # as commands
    cwd: str


class FileShell:
    """``options`` are those of the file's ``#!`` line. ``mkdir`` is shell text that stands in for that command."""

    def __init__(self, name: str, options: list[str], environ: Mapping[str, str], mkdir: str) -> None:
        self._folder = os.getcwd()
        self._token = tree.new_token()
        self._end = tree.new_token()  # of each answer
        their_questions, self._questions = os.pipe()
        self._answers, their_answers = os.pipe()
        high = [
            fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, _FIRST_DESCRIPTOR) for each in (their_questions, their_answers)
        ]
        self._hidden = f"{high[0]}<&- {high[1]}>&-"
        driver = f"mkdir() {{ {mkdir}; }}" * bool(mkdir) + _DRIVER.replace("ANSWERS", str(high[1]))
        try:
            self._process = subprocess.Popen(
                [default_shell(), "--norc", "-c", _LOOP.format(high[0]), name, driver],
                stdin=subprocess.DEVNULL,
                env={**environ, tree.MARK: tree.marked(environ, self._token)},
                pass_fds=high,
            )
        finally:
            for descriptor in (their_questions, their_answers, *high):
                os.close(descriptor)
        self._options: list[str] = []  # as set -o names them
        self._is_busy = False
        self.run(shlex.join(["set", *options]) if options else ":")
        self._first = self._state()

    def _ask(self, text: str, timeout: float | None = None) -> list[str] | None:
        """The fields of the answer, or None if the shell has ended. Raise TimeoutError if no answer begins in time."""
        end = f"{self._end}\0".encode()
        self._is_busy = True
        with open(self._questions, "wb", closefd=False) as questions, contextlib.suppress(BrokenPipeError):
            questions.write(f"{text}\n_mk_say {self._end}\0".encode("utf-8", "surrogateescape"))
            questions.flush()
        if timeout is not None:
            self._await_answer(timeout)
        answer = bytearray()
        while not (answer.endswith(b"\0" + end)):
            if not (data := os.read(self._answers, 1 << 16)):
                return None
            answer += data
        self._is_busy = False
        return answer[: -len(end) - 1].decode("utf-8", "surrogateescape").split("\0")

    def _await_answer(self, timeout: float) -> None:
        poller = select.poll()
        poller.register(self._answers, select.POLLIN)
        with contextlib.closing(WorkingClock(self._folder, timeout)) as clock:
            while not poller.poll(_POLL_MS):
                if clock.elapsed() >= timeout:
                    raise TimeoutError

    def run(self, line: str, is_quiet: bool = False, number: int = 1, timeout: float | None = None) -> Ran:
        """A quiet line is only a trial, and its failure ends no shell."""
        resumed = "".join(f"set -o {name};" for name in _SUSPENDED if name in self._options and not is_quiet)
        text = shlex.quote(resumed + "\n" * (min(number, _MOST_NUMBERED) - 1) + f"{line}\n{_AFTER}")
        silence = "2>/dev/null" if is_quiet else ""
        report = '_mk_say "$_mk_status" "$_mk_failed" "$_mk_set"'
        question = f"_mk_failed=0; builtin eval {text} {self._hidden} {silence}\n{report}"
        try:
            answer = self._ask(question, timeout)
        except TimeoutError:
            tree.stop(self._token, [self._process.pid])
            return Ran(self._process.wait(), 0, has_ended_shell=True, has_timed_out=True)
        if answer is None:
            return Ran(self._process.wait(), 0, has_ended_shell=True)
        kept = [name for name in _SUSPENDED if is_quiet and name in self._options]
        self._options = sorted({*answer[2].split(":"), *kept})
        return Ran(int(answer[0]), int(answer[1]), has_ended_shell=False)

    @property
    def stops_at_failure(self) -> bool:
        return "errexit" in self._options

    def _state(self) -> _State:
        fields = self._ask('_mk_dump "$@" || :') or []
        records = [fields[start : start + _FIELDS] for start in range(0, len(fields), _FIELDS)]
        own = [record for record in records if not _SHELLS_OWN.fullmatch(record[1])]
        settings = {name: (text, value) for kind, name, text, value in own if kind == "setting"}
        commands = [f"ulimit -S {flag} {value}" for flag, value in _LIMIT.findall(settings["limits"][0])]
        commands += _EMPTY_TABLE.findall(settings["tables"][0])
        commands += settings["others"][0].splitlines()
        commands.append(f"set --{settings['arguments'][0]}")
        commands += [f"set -o {name}" for name in self._options]
        return _State(
            variables={name: (text, value) for kind, name, text, value in own if kind == "variable"},
            functions={name: text for kind, name, text, _ in own if kind == "function"},
            settings=commands,
            cwd=settings["others"][1],
        )

    def setup(self) -> ShellSetup:
        """All that the lines so far have changed."""
        first, now = self._first, self._state()
        changed = {name: each for name, each in now.variables.items() if first.variables.get(name) != each}
        gone = dict.fromkeys(sorted(first.variables.keys() - now.variables.keys()), ("", ""))
        functions = {name: text for name, text in now.functions.items() if first.functions.get(name) != text}
        settings = [command for command in now.settings if command not in first.settings]
        switched_off = [each for each in first.settings if each.startswith("set -o") and each not in now.settings]
        settings = [each.replace("-o", "+o") for each in switched_off] + settings
        settings = [f"unset -f {name}" for name in first.functions.keys() - now.functions.keys()] + settings
        return ShellSetup(now.cwd, {**changed, **gone}, functions, settings)

    def close(self, status: int | None) -> int:
        """A trap for its exit runs now, with ``status`` as its ``$?``, or with None not at all. Return its status."""
        is_running = self._process.poll() is None
        if is_running and self._is_busy:
            tree.stop(self._token, [self._process.pid], grace=1)
        elif is_running:
            last = "trap - EXIT; exit 0" if status is None else f"exit {status}"
            with contextlib.suppress(BrokenPipeError):
                os.write(self._questions, f"{last}\0".encode())
        os.close(self._questions)
        self._process.wait()
        if not self._is_busy:
            os.close(self._answers)
        return self._process.returncode if is_running and not self._is_busy else 0
