"""Runs the set-up lines of one file, each once the work that it may depend on has ended."""

import contextlib
import os
import re
import shlex
import string
import threading
from collections.abc import Iterable, Mapping

from mpirun_kit.farm.cmdfile import setup_list
from mpirun_kit.farm.cmdfile.file_shell import FileShell
from mpirun_kit.farm.cmdfile.parsing import Parsed, parse
from mpirun_kit.farm.cmdfile.reader import MAX_LINE, CommandFile
from mpirun_kit.farm.cmdfile.shell_state import ShellState
from mpirun_kit.farm.tasks.shell_setup import ShellSetup
from mpirun_kit.farm.tasks.tasks import DONE, NOW, Task
from mpirun_kit.farm.wire.messages import SHELL, Fault
from mpirun_kit.process import shared_disk
from mpirun_kit.units import brief, ending, printable, span

_WORD = re.compile(r"[^\s;&|()<>=]+")
_LAST_PART = re.compile(r"""([^\s;&|()<>=/'"]+)['"/]*(?![^\s;&|()<>])""")
_FOR_A_RESUME = 'mkdir() { command mkdir -p "$@"; }'  # the last run has made it, unless it was removed since
_FOR_A_DRY_RUN = "mkdir() { :; }; trap() { :; }"
_NO_LATER_LINE = "so no later line of its file was run"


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
        looks = setup_list.looks_at_files(line)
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
        if self._is_dry and (command := setup_list.first_unsafe(self._with_script(line))):
            raise Untold(f"has {brief(command, 60)}, which may change files")
        if self.shell is None or self._state is None:
            self.shell = FileShell(self._file.name, self._file.shell.split()[1:], self._environ, self._stand_ins)
            self._state = ShellState(self.shell)
        ran = self.shell.run(text, number, timeout)
        self._state.may_have_changed(text, re.findall(r"[A-Za-z_]\w*", text) if setup_list.only_assigns(line) else None)
        if ran.has_timed_out:
            return Fault("timeout", f"was stopped at its timeout of {span(timeout or 0)}, {_NO_LATER_LINE}")
        if self.shell.status is not None:
            is_wanted = not ran.status and "exit" in line.calls
            return None if is_wanted else self.fault_of_end()
        if not (status := ran.failure or (0 if setup_list.may_be_false(line) else ran.status)):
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
        first = next(at for at, each in enumerate(line.commands) if setup_list.is_change(each))
        name, *words = line.commands[first].words
        if name not in setup_list.SOURCING or line.commands[first].place.callers or "'" in words[0]:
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
