"""Makes the lines of command files into tasks, and runs those that change the shell as it comes to them."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from mpirun_kit.errors import InvalidValue
from mpirun_kit.farm.cmdfile import background, declarations, effects
from mpirun_kit.farm.cmdfile.reader import BARRIER, CommandFile, Line
from mpirun_kit.farm.core.tasks import Task, TaskSpec
from mpirun_kit.farm.engine.event_thread import Entry
from mpirun_kit.farm.resume import keys
from mpirun_kit.farm.wire.messages import SHELL, WAIT, Fault, Options
from mpirun_kit.units import ending, printable, span

if TYPE_CHECKING:
    from mpirun_kit.farm.cmdfile.file_shell import FileShell, Ran
    from mpirun_kit.farm.cmdfile.line_surroundings import LineSurroundings
    from mpirun_kit.farm.resume.shell_setup import ShellSetup
    from mpirun_kit.watch.settings import Watch

_MAKES_DIRECTORIES = re.compile(r"\b(mkdir|rm|rmdir|mv|ln|cp|tar|unzip|rsync|git|install)\b")
_MKDIR_AGAIN = 'command mkdir -p "$@"'  # the last run has made it, unless it was removed since
_NO_LATER_LINE = "so no later line of its file was run"
_ONLY_CD = re.compile(r"(cd|pushd) [^;&|`(\n]*(\|\|[^\n]*)?")


class LineTasks:
    """A line is known by its text and by which occurrence of that text it is.

    ``environ`` is for the lines that change the shell. Where there are any, this may wait for the tasks before them.
    """

    def __init__(
        self,
        options: Options,
        watch: Watch | None = None,
        environ: Mapping[str, str] = os.environ,
        is_dry: bool = False,
        is_resumed: bool = False,
        surroundings: LineSurroundings | None = None,
    ) -> None:
        self._surroundings = surroundings
        self._options = options._replace(cwd=os.getcwd())
        self._watch = watch
        self._environ = environ
        self._is_dry = is_dry
        self._mkdir = ":" if is_dry else _MKDIR_AGAIN if is_resumed else ""
        self._outputs: list[str] = []  # that lines have declared
        self._seen: dict[str, int] = {}
        self._scripts: list[_Script] = []

    def of_files(self, files: list[CommandFile]) -> Iterator[Entry]:
        """This empties ``files``, to free their memory."""
        while files:
            file = files.pop(0)
            yield from self.of(file, file, has_barrier=BARRIER in file.commands, has_setups=file.has_setups)

    def of(
        self, file: CommandFile, lines: Iterable[Line], has_barrier: bool = True, has_setups: bool = True
    ) -> Iterator[Entry]:
        script = _Script(file, self._environ, self._is_dry, self._mkdir)
        self._scripts.append(script)
        spec = None
        barrier: tuple[Task, ...] = ()
        since: list[Task] = []
        for number, text in lines:
            if text == BARRIER:
                if script.failed is None:
                    task = self._barrier(file, number, since, script.stops_at_failure or number in file.strict_waits)
                    yield task, since or barrier
                    barrier, since = (task,), []
                continue
            if has_setups and script.failed is None and script.is_setup(number, text):
                spec = None
                if fault := script.run(text, number, self._options.timeout):
                    script.failed = self._task(TaskSpec(SHELL, self._options, file=printable(file.name)), number, text)
                    script.failed.payload = fault
                    barrier = (script.failed,)
                    yield script.failed, ()
                elif script.has_ended:
                    return
            elif script.failed is None or not (number in file.meanings and file.meanings[number].is_setup):
                spec = spec or self._spec(file, script.setup)
                task = self._task(spec, number, text)
                if number in file.meanings:
                    self._adapt(task, file, text)
                if "#" in text and "puts" in text.lower():
                    self._declare(task, file, text, script)
                if has_setups:
                    script.unfinished.add(task, text)
                yield task, barrier
                if has_barrier:
                    since.append(task)

    def _spec(self, file: CommandFile, setup: ShellSetup | None) -> TaskSpec:
        options = self._options._replace(shell=file.shell)
        if setup is not None:
            options = options._replace(cwd=setup.cwd, setup=setup.commands().encode("utf-8", "surrogateescape"))
        if self._surroundings is not None:
            setup = self._surroundings.counted_with(setup, options.cwd or ".")
        return TaskSpec(SHELL, options, file=printable(file.name), watch=self._watch, setup=setup)

    def _key(self, text: str) -> str:
        key = text if text.isascii() or (shown := printable(text)) == text else shown + "\nbytes"
        self._seen[key] = occurrence = self._seen.get(key, 0) + 1
        return key if occurrence == 1 else f"{key}\n{occurrence}"

    def _task(self, spec: TaskSpec, number: int, text: str) -> Task:
        key = self._key(text)
        return Task(spec, text, key, key, "", number)  # which are mostly one string, and so held once

    def _adapt(self, task: Task, file: CommandFile, text: str) -> None:
        meaning, spec = file.meanings[task.line], task.spec
        if meaning.has_background:
            text = background.waiting_for_jobs(text)
        if meaning.feeds_process:
            text = background.waiting_for_substitutions(text)
        task.payload = text
        if meaning.names_its_file:
            options = spec.options._replace(script=file.name)
            task.spec = TaskSpec(SHELL, options, file=spec.file, watch=spec.watch, setup=spec.setup)

    def _declare(self, task: Task, file: CommandFile, text: str, script: _Script) -> None:
        spec, own = task.spec, script.setup.variables if script.setup else {}
        environ = {**self._environ, **{name: value for name, (_, value) in own.items()}}
        try:
            options = declarations.declared(text, spec.options, environ, self._outputs)
        except ValueError as error:
            raise InvalidValue(f"{file.name}, line {task.line} declares files that cannot be named: {error}.") from None
        self._outputs += options.outputs
        task.spec = TaskSpec(SHELL, options, file=spec.file, watch=spec.watch, setup=spec.setup)

    def _barrier(self, file: CommandFile, number: int, since: list[Task], is_strict: bool) -> Task:
        key = self._key(BARRIER)
        task = Task(
            TaskSpec(WAIT, Options(always=not is_strict), file=printable(file.name)), None, key, key, "", number
        )
        task.digest = ":" + keys.of_tasks_before([each.key for each in since])
        return task

    def close(self, status: int) -> list[str]:
        """Once the farm has ended with this status. Return a sentence for each file whose trap then fails."""
        ends = [(script.name, script.close(None if self._is_dry else status)) for script in self._scripts]
        return [f"The EXIT trap of {name} {ending(own)}." for name, own in ends if own not in (0, status)]


def command_of(key: str) -> str:
    return re.sub(r"(\nbytes)?(\n[0-9]+)?\Z", "", key, count=1)


class _Unfinished:
    """The sink of a file's tasks, which knows those that have not ended."""

    def __init__(self) -> None:
        self._texts: dict[Task, str] = {}
        self._changed = threading.Condition()
        self.has_farm_ended = False

    def add(self, task: Task, text: str) -> None:
        task.sink = self
        with self._changed:
            self._texts[task] = text

    def began(self) -> None:
        pass

    def settled(self, task: Task, _: object) -> None:
        with self._changed:
            del self._texts[task]
            self._changed.notify()

    def abandoned(self, _: BaseException) -> None:
        with self._changed:
            self.has_farm_ended = True
            self._changed.notify()

    def wait_for_all(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._texts or self.has_farm_ended)

    def wait_for_makers(self, names: list[str]) -> None:
        """Of directories with these names."""
        with self._changed:
            makers = [task for task, text in self._texts.items() if _may_make(text, names)] if names else []
            self._changed.wait_for(lambda: not any(task in self._texts for task in makers) or self.has_farm_ended)


def _may_make(text: str, names: list[str]) -> bool:
    return any(name in text for name in names) and bool(_MAKES_DIRECTORIES.search(text))


class _Script:
    """The state of one file's shell. ``failed`` is the line that could not make its change."""

    def __init__(self, file: CommandFile, environ: Mapping[str, str], is_dry: bool, mkdir: str) -> None:
        self._mkdir = mkdir
        self._file = file
        self.name = printable(file.name)
        self._environ = environ
        self._is_dry = is_dry
        self._shell: FileShell | None = None
        self._setup: ShellSetup | None = None
        self._source = ""  # the lines that have changed the shell
        self.unfinished = _Unfinished()
        self.failed: Task | None = None
        self.has_ended = False

    @property
    def setup(self) -> ShellSetup | None:
        if self._setup is None and self._shell is not None and self.failed is None:
            self._setup = setup = self._shell.setup()
            setup.source = self._source
        return self._setup

    @property
    def stops_at_failure(self) -> bool:
        if self._shell is not None:
            return self._shell.stops_at_failure
        return any(re.fullmatch(r"-\w*e\w*|errexit", word) for word in self._file.shell.split()[1:])

    def is_setup(self, number: int, text: str) -> bool:
        """Only now is it known what the functions do that the file has defined or sourced."""
        if number in self._file.meanings and self._file.meanings[number].is_setup:
            return True
        functions = self.setup.functions if self.setup else {}
        if not functions or functions.keys().isdisjoint(re.findall(r"[^\s;&|()]+", text)):
            return False
        return effects.effects_of(text, functions).is_setup

    def run(self, text: str, number: int, timeout: float | None) -> Fault | None:
        from mpirun_kit.farm.cmdfile.file_shell import FileShell

        found = effects.effects_of(text, self._setup.functions if self._setup else {})
        self.unfinished.wait_for_all() if found.looks_at_files else self.unfinished.wait_for_makers(found.directories)
        if self._shell is None:
            self._shell = FileShell(self._file.name, self._file.shell.split()[1:], self._environ, self._mkdir)
        self._setup = None
        self._source += text
        if found.directories and _ONLY_CD.fullmatch(text) and not self.unfinished.has_farm_ended:
            if not self._shell.run(text.partition("||")[0], is_quiet=True).status or self._is_dry:
                return None
            self.unfinished.wait_for_all()  # of which any may be making the directory
        if self.unfinished.has_farm_ended:
            self.has_ended = True
            return None
        ran = self._shell.run(text, number=number, timeout=timeout)
        if ran.has_timed_out:
            return Fault("timeout", f"was stopped at its timeout of {span(timeout or 0)}, {_NO_LATER_LINE}")
        return self._judge(ran, found)

    def _judge(self, ran: Ran, found: effects.Effects) -> Fault | None:
        self.has_ended = ran.has_ended_shell and not ran.status and "exit" in found.names
        status = ran.failure or (0 if found.may_be_false and not ran.has_ended_shell else ran.status)
        if self.has_ended or not (ran.has_ended_shell or (status and not self._is_dry)):
            return None
        how = ending(status) if status else "ended the file's shell"
        return Fault("exit", f"{how}, {_NO_LATER_LINE}", status or 1)

    def close(self, status: int | None) -> int:
        return 0 if self._shell is None else self._shell.close(status)
