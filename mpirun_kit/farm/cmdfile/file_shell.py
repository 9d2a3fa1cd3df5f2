"""Runs a file's set-up lines in one bash, each once the work that it may depend on has ended.

That bash says what they have changed. It answers each question with fields that a token ends.
"""

import contextlib
import fcntl
import os
import re
import resource
import select
import shlex
import signal
import string
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from mpirun_kit import shells
from mpirun_kit.farm.cmdfile import parsing
from mpirun_kit.farm.cmdfile.parsing import Parsed, parse
from mpirun_kit.farm.cmdfile.reader import MAX_LINE, CommandFile
from mpirun_kit.farm.tasks.shell_setup import UNSET, ShellSetup, Variable
from mpirun_kit.farm.tasks.tasks import DONE, NOW, Task
from mpirun_kit.farm.wire.messages import SHELL, Fault
from mpirun_kit.process import proc_table, shared_disk, tree
from mpirun_kit.process.shared_disk import WorkingClock
from mpirun_kit.units import brief, ending, printable, span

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

_FUNCTIONS = r"""
_mk_variables() {
    local _mk_name
    for _mk_name; do
        builtin printf 'variable\0%s\0' "$_mk_name"; declare -p "$_mk_name"; builtin printf '\0%s\0' "${!_mk_name}"
    done
    builtin printf 'setting\0directories\0%s\0%s\0' "$PWD" "$OLDPWD"
} >&ANSWERS 2>/dev/null
_mk_all() {
    local _mk_name _mk_names
    mapfile -t _mk_names < <(compgen -v)
    _mk_variables "${_mk_names[@]}"
    mapfile -t _mk_names < <(compgen -A function)
    for _mk_name in "${_mk_names[@]}"; do
        printf 'function\0%s\0' "$_mk_name"; declare -f "$_mk_name"; printf '\0\0'
    done
    printf 'setting\0tables\0'; declare -A; printf '\0\0'
    printf 'setting\0limits\0'; ulimit -Sa; printf '\0\0setting\0others\0'; shopt -p; umask -p; alias -p; declare -Fx
    printf '\0\0setting\0arguments\0'; (($#)) && printf ' %q' "$@"; printf '\0\0'
} >&ANSWERS 2>/dev/null
"""
_SHELLS_OWN = re.compile(
    r"_|_mk_\w*|BASH(?!_ENV|_XTRACEFD)\w*|COMP_\w+|EPOCH\w+|S?RANDOM|SECONDS|LINENO|PIPESTATUS|FUNCNAME|HISTCMD"
    r"|DIRSTACK|(OLD)?PWD|SHELLOPTS"
)
_LIMIT = re.compile(r"(?m)(-\w)\) (\w+)$")
_EMPTY_TABLE = re.compile(r"(?m)^declare -A \w+$")  # which compgen does not list
_SETS_OTHERS = re.compile(r"declare -\w*[in]")  # an assignment to such a variable may change another
_FIELDS = 4
_MOST_RECENT = 64

_WORD = re.compile(r"[^\s;&|()<>=]+")
_LAST_PART = re.compile(r"""([^\s;&|()<>=/'"]+)['"/]*(?![^\s;&|()<>])""")
_FOR_A_RESUME = 'mkdir() { command mkdir -p "$@"; }'  # the last run has made it, unless it was removed since
_FOR_A_DRY_RUN = "mkdir() { :; }; trap() { :; }"
_NO_LATER_LINE = "so no later line of its file was run"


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


class ShellState:
    """Follows a shell's variables, functions and settings. Its methods raise ShellEnded."""

    def __init__(self, shell: FileShell) -> None:
        self._shell = shell
        self._variables: dict[str, Variable] = {}
        self._functions: dict[str, str] = {}
        self._settings: list[str] = []  # as commands
        self._directories = "", ""  # PWD and OLDPWD
        self._unasked: set[str] | None = None  # the variables that may have changed, or None if anything may have
        self._source = ""  # the lines that may have changed them
        self._setup: ShellSetup | None = None
        shell.ask(_FUNCTIONS)
        self._ask()
        self._first = dict(self._variables), self._functions, self._settings

    def may_have_changed(self, line: str, variables: Iterable[str] | None) -> None:
        self._source += line
        if self._unasked is not None:
            self._unasked = None if variables is None else self._unasked.union(variables)

    def _ask(self) -> dict[str, Variable]:
        """Return the variables that have changed."""
        names = self._unasked
        fields = self._shell.ask('_mk_all "$@" || :' if names is None else f"_mk_variables {' '.join(names)} || :")
        records = [fields[start : start + _FIELDS] for start in range(0, len(fields), _FIELDS)]
        own = [record for record in records if not _SHELLS_OWN.fullmatch(record[1])]
        now = {name: (text, value) for kind, name, text, value in own if kind == "variable" and "=" in text}
        if names is not None and any(_SETS_OTHERS.match(text) for text, _ in now.values()):
            self._unasked = None
            return self._ask()
        settings = {name: (text, value) for kind, name, text, value in own if kind == "setting"}
        self._directories = settings["directories"]
        changed = {name: UNSET for name in (self._variables if names is None else ()) if name not in now}
        for name, (text, value) in now.items():
            if self._variables.get(name, UNSET).declaration != text:
                is_spelled = any(f"{name}={quote}{value}" in self._source for quote in ("", '"', "'"))
                changed[name] = Variable(text, value, is_spelled)
        self._variables.update(changed)
        if names is None:
            self._functions = {name: text for kind, name, text, _ in own if kind == "function"}
            self._settings = [f"ulimit -S {flag} {value}" for flag, value in _LIMIT.findall(settings["limits"][0])]
            self._settings += _EMPTY_TABLE.findall(settings["tables"][0]) + settings["others"][0].splitlines()
            self._settings += [f"set --{settings['arguments'][0]}", *(f"set -o {name}" for name in self._shell.options)]
        self._unasked, self._source = set(), ""
        return changed

    def setup(self) -> ShellSetup:
        """All that the lines so far have changed. Successive ones share what they can."""
        if self._setup is not None and not self._source:
            return self._setup
        last, before = self._setup, (self._functions, self._settings)
        changed = self._ask()
        variables, functions, settings = self._first

        def is_as_at_first(name: str) -> bool:
            return self._variables[name].declaration == variables.get(name, UNSET).declaration

        is_alike = before == (self._functions, self._settings) and not any(map(is_as_at_first, changed))
        if last is None or not is_alike or len(last.recent) + len(changed) > _MOST_RECENT:
            gone = [f"unset -f {name}" for name in functions.keys() - self._functions.keys()]
            gone += [
                each.replace("-o", "+o") for each in settings if each[:6] == "set -o" and each not in self._settings
            ]
            changed = {}
            last = ShellSetup.of(
                {name: each for name, each in self._variables.items() if not is_as_at_first(name)},
                {name: text for name, text in self._functions.items() if functions.get(name) != text},
                gone + [command for command in self._settings if command not in settings],
            )
        self._setup = last.after(changed, *self._directories)
        return self._setup


class Unfinished:
    """The sink of a file's tasks, which knows those that have not ended."""

    def __init__(self) -> None:
        self._tasks: dict[Task, bool] = {}  # with whether each is a guard
        self._naming: dict[str, list[Task]] = {}  # by the last part of each word
        self._changed = threading.Condition()
        self.failed_guard: Task | None = None
        self.has_farm_ended = self.has_any_run = False

    def add(self, task: Task, text: str, is_guard: bool) -> None:
        task.sink = self
        for name in _LAST_PART.findall(text):
            self._naming.setdefault(name, []).append(task)
        with self._changed:
            self._tasks[task] = is_guard

    def began(self) -> None:
        pass

    def settled(self, task: Task, _: object) -> None:
        with self._changed:
            if self._tasks.pop(task) and task.state != DONE:
                self.failed_guard = self.failed_guard or task
            self.has_any_run |= task.stamp == NOW and task.spec.kind == SHELL
            self._changed.notify()

    def abandoned(self, _: BaseException) -> None:
        with self._changed:
            self.has_farm_ended = True
            self._changed.notify()

    def wait_for(self, tasks: Iterable[Task]) -> None:
        with self._changed:
            for task in list(tasks):
                while task in self._tasks and not self.has_farm_ended:
                    self._changed.wait()

    def wait_for_all(self) -> None:
        self.wait_for(self._tasks)
        self._naming.clear()

    def wait_for_guards(self) -> None:
        self.wait_for(task for task, is_guard in self._tasks.items() if is_guard)

    def wait_for_those_naming(self, path: str) -> None:
        """Wait for the lines that name a path, or one of the folders on its way."""
        self.wait_for(
            task for name in path.split(os.sep) if name not in ("", ".", "..") for task in self._naming.pop(name, ())
        )


class Untold(Exception):
    """Why a dry run cannot follow a line."""


class Script:
    """One file's shell, which is started for the first set-up line. Its methods raise ShellEnded."""

    def __init__(self, file: CommandFile, environ: Mapping[str, str], is_dry: bool, is_resumed: bool) -> None:
        self._file, self._environ, self._is_dry = file, environ, is_dry
        self.name = printable(file.name)
        self._stand_ins = _FOR_A_DRY_RUN if is_dry else _FOR_A_RESUME * is_resumed
        self._state: ShellState | None = None
        self.shell: FileShell | None = None
        self.unfinished = Unfinished()

    @property
    def setup(self) -> ShellSetup | None:
        return self._state.setup() if self._state else None

    @property
    def has_ended(self) -> bool:
        return self.unfinished.has_farm_ended or (self.shell is not None and self.shell.status is not None)

    @property
    def stops_at_failure(self) -> bool:
        """Whether a failure would end the file, by ``set -e`` or by a trap that exits."""
        if self.shell is None:
            return any(re.fullmatch(r"-\w*e\w*|errexit", word) for word in self._file.shell.split()[1:])
        functions = setup.functions if self.shell.error_trap and (setup := self.setup) else {}
        return "e" in self.shell.switches or (
            bool(self.shell.error_trap) and "exit" in parse(self.shell.error_trap, functions).calls
        )

    def expanded(self, word: str) -> str:
        """The word as a path, with the variables that it plainly names."""
        setup = self.setup
        values = {**self._environ, **setup.values} if setup and "$" in word else self._environ
        plain = string.Template(re.sub("['\"]", "", word)).safe_substitute(values)
        return os.path.join(setup.cwd if setup else ".", os.path.expanduser(plain))

    def wait_for_what_it_needs(self, text: str, line: Parsed) -> None:
        looks = parsing.looks_at_files(line)
        for name, *words in (each.words for each in line.commands if each.name in ("cd", "pushd", "mkdir")):
            for word in (each for each in words if each[:1] != "-"):
                self.unfinished.wait_for_those_naming(re.sub("['\"]", "", word))
                self.unfinished.wait_for_those_naming(os.path.relpath(path := self.expanded(word)))
                is_there = os.path.isdir(path) and line.assigns.isdisjoint(re.findall(r"\w+", word))
                looks |= not (is_there or name == "mkdir" or "mkdir" in line.calls)
        if not looks:
            return
        self.unfinished.wait_for_all()
        if self._is_dry and self.unfinished.has_any_run:
            raise Untold("may depend on the files of lines that would run")
        if self.unfinished.has_any_run:  # perhaps on another node
            for word in {".", *_WORD.findall(text), *(word for each in line.commands for word in each.words)}:
                shared_disk.refresh(self.expanded(word))

    def run(self, text: str, line: Parsed, number: int, timeout: float | None) -> Fault | None:
        if (
            self._is_dry
            and [each.name for each in line.commands if not each.place.is_substituted][:1] == ["exec"]
            and not line.assigns
        ):
            return None
        if self._is_dry and (command := parsing.first_unsafe(self._with_script(line))):
            raise Untold(f"has {brief(command, 60)}, which may change files")
        if self.shell is None or self._state is None:
            self.shell = FileShell(self._file.name, self._file.shell.split()[1:], self._environ, self._stand_ins)
            self._state = ShellState(self.shell)
        ran = self.shell.run(text, number, timeout)
        self._state.may_have_changed(text, re.findall(r"[A-Za-z_]\w*", text) if parsing.only_assigns(line) else None)
        if ran.has_timed_out:
            return Fault("timeout", f"was stopped at its timeout of {span(timeout or 0)}, {_NO_LATER_LINE}")
        if self.shell.status is not None:
            is_wanted = not ran.status and "exit" in line.calls
            return None if is_wanted else self.fault_of_end()
        if not (status := ran.failure or (0 if parsing.may_be_false(line) else ran.status)):
            return None
        if self._is_dry and "mkdir" in line.calls:
            raise Untold("needs a directory that is not there yet")
        return Fault("exit", f"{ending(status)}, {_NO_LATER_LINE}", status)

    def wait_for_own_jobs(self, number: int, timeout: float | None) -> Fault | None:
        """Wait for what a sourced script has started in the background, as ``wait`` alone does in bash."""
        if self.shell is None or self.has_ended or not self.shell.run("_mk_wait", number, timeout).has_timed_out:
            return None
        return Fault("timeout", f"was stopped at its timeout of {span(timeout or 0)}, {_NO_LATER_LINE}")

    def fault_of_end(self) -> Fault:
        status = self.shell.status if self.shell else 0
        how = f"lost the file's shell, which {ending(status)}" if status and status < 0 else "ended the file's shell"
        return Fault("exit", f"{ending(status) if status and status > 0 else how}, {_NO_LATER_LINE}", status or 1)

    def _with_script(self, line: Parsed) -> Parsed:
        """The line, for a dry run, with a script's commands in place of its first change if that sources one."""
        first = next(at for at, each in enumerate(line.commands) if parsing.is_change(each))
        name, *words = line.commands[first].words
        if name not in parsing.SOURCING or line.commands[first].place.callers or "'" in words[0]:
            return line
        setup = self.setup
        folders = (
            []
            if re.search("[/$]", words[0])
            else os.get_exec_path({**self._environ, **(setup.values if setup else {})})
        )
        paths = [*(os.path.join(folder, *shlex.split(words[0])) for folder in folders), self.expanded(words[0])]
        with contextlib.suppress(OSError, StopIteration, RecursionError):
            with open(next(filter(os.path.isfile, paths)), errors="surrogateescape") as script:
                text = script.read(MAX_LINE)
            sourced = parse(text, setup.functions if setup else {})
            if len(text) < MAX_LINE and line.calls.isdisjoint(sourced.functions):
                commands = [*line.commands[:first], *sourced.commands, *line.commands[first + 1 :]]
                return Parsed(
                    commands, calls=line.calls | sourced.calls, is_unclear=line.is_unclear or sourced.is_unclear
                )
        return line
