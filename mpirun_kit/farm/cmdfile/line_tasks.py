"""Makes the lines of command files into tasks, with their declared files and variables, and has set-up lines run."""

from __future__ import annotations

import collections
import fnmatch
import glob
import os
import re
import shlex
import string
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from mpirun_kit.errors import InvalidValue, warn
from mpirun_kit.expr import arguments
from mpirun_kit.farm.cmdfile import parsing
from mpirun_kit.farm.cmdfile.file_shell import Script, ShellEnded, Untold
from mpirun_kit.farm.cmdfile.reader import BARRIER, CommandFile
from mpirun_kit.farm.cmdfile.rule import WORK, Meaning, Rule
from mpirun_kit.farm.engine.event_thread import Entry
from mpirun_kit.farm.report import console
from mpirun_kit.farm.resume import keys
from mpirun_kit.farm.tasks.requests import absolute
from mpirun_kit.farm.tasks.shell_setup import UNSET, ShellSetup, Variable
from mpirun_kit.farm.tasks.tasks import Task, TaskSpec
from mpirun_kit.farm.wire.messages import SHELL, WAIT, Fault, Options, Settings
from mpirun_kit.process import modules, shared_disk
from mpirun_kit.units import brief, printable

if TYPE_CHECKING:
    from mpirun_kit.watch.watcher import Watch

_COMMENT = re.compile(r"(?im)[ \t;]#[ \t]*((?:in|out)puts[ \t]*:.*)$")
_HEADING = re.compile(r"(?i)(?:^|[ \t,;])(in|out)puts[ \t]*:")

_BARE_WAIT = re.compile(r"\s*wait\s*;?\s*(#.*)?")
_LEFT_BEHIND = "a daemon is left in the background, and the line counts as done without it. If it is work, add 'wait'."


def _comment_of(text: str) -> str:
    """The comment that declares files. One in quotes, or in the body of a here-document, is not the line's."""
    for found in _COMMENT.finditer(text):
        before = text[: found.start()]
        try:
            shlex.split(before, comments=True)
        except ValueError:
            continue
        if "\n" not in before or found.end() == len(text):
            return found[1]
    return ""


def declared(text: str, options: Options, environ: Mapping[str, str], made: Collection[str]) -> Options:
    """The options with the line's files. ``made`` has earlier lines' outputs. Raises ValueError with the reason."""
    _, *fields = _HEADING.split(_comment_of(text))
    paths: dict[str, list[str]] = {"in": [], "out": []}
    for heading, names in zip(fields[::2], fields[1::2], strict=True):
        for name in shlex.split(names, comments=True):
            try:
                name = os.path.expanduser(string.Template(name.removesuffix(",")).substitute(environ))
            except KeyError as error:
                raise ValueError(f"${error.args[0]} is not set") from None
            paths[heading.lower()].append(absolute(os.path.join(options.cwd or ".", name)))
    if wild := [path for path in paths["out"] if glob.has_magic(os.path.relpath(path, options.cwd))]:
        raise ValueError(f"an output cannot be a pattern, as {os.path.basename(wild[0])} is. Name its folder")
    patterns = [path for path in paths["in"] if glob.has_magic(os.path.relpath(path, options.cwd))]
    inputs = [path for path in paths["in"] if path not in patterns]
    inputs += [path for pattern in patterns for path in fnmatch.filter(made, pattern)]
    return options._replace(
        inputs=tuple(dict.fromkeys(inputs)),
        outputs=tuple(dict.fromkeys(paths["out"])),
        real_outputs=tuple((path, real) for path in paths["out"] for real in shared_disk.other_spellings(path)),
        patterns=tuple(patterns),
    )


class LineSurroundings(NamedTuple):
    """The modules have been loaded, and what they set is among the variables."""

    variables: arguments.Variables = ()
    removed: tuple[str, ...] = ()
    prefix: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, env: Mapping[str, object], names: Iterable[str], prefix: Iterable[str], environ: Mapping[str, str]
    ) -> LineSurroundings:
        own = arguments.without(arguments.variables((), env), arguments.THREADS)
        return cls(*modules.load(arguments.module_names(names), own, environ), arguments.prefix_words(prefix))

    def over(self, environ: Mapping[str, str]) -> dict[str, str]:
        return {**{name: value for name, value in environ.items() if name not in self.removed}, **dict(self.variables)}

    def applied_to(self, settings: Settings) -> Settings:
        env = (*settings.env, *self.variables)
        return settings._replace(env=env, removed_variables=self.removed, line_prefix=self.prefix)

    def counted_with(self, setup: ShellSetup | None) -> ShellSetup | None:
        """Add these to a file's set-up, for a fingerprint in which they count as if the file had set them."""
        if not any(self):
            return setup
        setup = setup or ShellSetup()
        given = {name: Variable(f"declare -x {name}={shlex.quote(value)}", value) for name, value in self.variables}
        settings = [*setup.settings, *map(shlex.quote, self.prefix)]
        return replace(setup, given=given | dict.fromkeys(self.removed, UNSET), settings=settings)


@dataclass
class _FilePosition:
    """How far one file has come."""

    file: CommandFile
    script: Script
    rule: Rule | None  # if its lines are judged as they are reached
    is_followed: bool  # the ends of its tasks are heard
    spec: TaskSpec | None = None
    is_strict: bool = False  # under that spec, any failure would end the file
    barrier: tuple[Task, ...] = ()
    since: list[Task] = field(default_factory=list)  # the tasks after that
    has_worked: bool = False
    has_failed: bool = False  # so that its barrier lets no task start
    untold: str = ""  # why a dry run can follow it no further


class LineTasks:
    """Makes lines into tasks. Each is known by its text, and by which occurrence of that text it is.

    ``environ`` is for the set-up lines. If a file ``needs_a_thread``, this may wait for its earlier tasks.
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
        self._is_dry, self._is_resumed = is_dry, is_resumed
        self._outputs: list[str] = []  # that lines have declared
        self._seen: dict[str, int] = {}
        self._scripts: list[Script] = []
        self._advice: set[str] = set()  # that has been given
        self.streams: dict[str, list[int]] = {}  # of the files that have redirected theirs
        self.may_run: list[str] = []  # a sentence for each line that a dry run cannot judge

    def of_files(self, files: list[CommandFile]) -> Iterator[Entry]:
        """Each task, with those that it waits for. This empties ``files``, to free their memory."""
        while files:
            yield from self._of_file(files.pop(0))

    def _of_file(self, file: CommandFile) -> Iterator[Entry]:
        script = Script(file, self._environ, self._is_dry, self._is_resumed)
        self._scripts.append(script)
        rule = file.new_rule() if file.new_rule else None
        now = _FilePosition(file, script, rule, is_followed=file.needs_a_thread)
        lines = file.unread or file
        meanings = file.meanings_by(rule, lines) if rule else ((each, file.meanings.get(each, WORK)) for each in lines)
        for (number, text), meaning in meanings:
            if meaning.waits_before:
                yield from self._wait(now, number, meaning.is_guard and not meaning.is_work)
            try:
                if meaning.is_work and now.untold:
                    self.may_run.append(f"{file.name}:{number} may run, since {now.untold}: {brief(text, 200)}")
                elif meaning.is_work:
                    yield self._work(now, number, text, meaning), now.barrier
                elif meaning.setup and not (now.has_failed or now.untold):
                    yield from self._set_up(now, number, text, meaning)
                    if script.has_ended and not now.has_failed:
                        return
                elif _BARE_WAIT.fullmatch(text) and (fault := script.wait_for_own_jobs(number, self._options.timeout)):
                    yield self._failure(now, number, text, fault)
            except Untold as why:
                now.untold = f"a dry run cannot follow line {number}, which {why}"
            except ShellEnded:
                yield self._failure(now, number, text, script.fault_of_end())
            if meaning.waits_after:
                yield from self._wait(now, number, is_strict=False)

    def _set_up(self, now: _FilePosition, number: int, text: str, meaning: Meaning) -> Iterator[Entry]:
        script, line = now.script, meaning.setup
        assert line is not None
        script.unfinished.wait_for(now.barrier)
        script.wait_for_what_it_needs(text, line)
        if (parsing.looks_at_files(line) or now.barrier) and self._stop_at_failed_guard(now):
            return
        if script.unfinished.has_farm_ended:
            return
        if fault := script.run(meaning.text or text, line, number, self._options.timeout):
            yield self._failure(now, number, text, fault)
            return
        now.spec = None
        if now.rule and parsing.runs_scripts(line) and not script.has_ended and (setup := script.setup):
            now.rule.learn(setup.functions)

    def _failure(self, now: _FilePosition, number: int, text: str, fault: Fault) -> Entry:
        task = self._task(TaskSpec(SHELL, self._options, file=now.script.name), number, text)
        task.payload = fault
        now.barrier, now.has_failed = (task,), True
        return task, ()

    def _stop_at_failed_guard(self, now: _FilePosition) -> bool:
        if guard := now.script.unfinished.failed_guard:
            now.barrier, now.has_failed = (guard,), True
        return now.has_failed

    def _wait(self, now: _FilePosition, number: int, is_strict: bool) -> Iterator[Entry]:
        if now.has_failed or now.untold:
            return
        is_strict = is_strict or now.script.stops_at_failure
        key = self._key(BARRIER)
        spec = TaskSpec(WAIT, Options(always=not is_strict), file=now.script.name)
        task = Task(spec, None, key, key, ":" + keys.of_tasks_before([each.key for each in now.since]), number)
        if now.is_followed:
            now.script.unfinished.add(task, "", is_strict)
        yield task, now.since or now.barrier
        now.barrier, now.since = (task,), []
        if not is_strict:
            now.script.unfinished.wait_for_guards()
            self._stop_at_failed_guard(now)

    def _work(self, now: _FilePosition, number: int, text: str, meaning: Meaning) -> Task:
        if now.spec is None:
            now.spec = self._spec(now)
            now.is_strict = not now.has_failed and now.script.stops_at_failure
        task = self._task(now.spec, number, text)
        if meaning is not WORK:
            task.payload = meaning.text or text
            if meaning.daemon_text and (number >= now.file.last_wait or meaning.daemon_text == meaning.text):
                task.payload = meaning.daemon_text
                self._advise(task, _LEFT_BEHIND)
            self._advise(task, meaning.advice)
        if "#" in text and "puts" in text.lower():
            self._declare(task, text)
        if now.is_followed and not now.has_failed:
            now.script.unfinished.add(task, text, meaning.is_guard or now.is_strict)
        if now.file.last_wait or now.rule:
            now.since.append(task)
        return task

    def _advise(self, task: Task, advice: str) -> None:
        if advice and advice not in self._advice:
            self._advice.add(advice)
            warn(f"{task.spec.file}, line {task.line}: {advice}")

    def _spec(self, now: _FilePosition) -> TaskSpec:
        file, shell = now.file, now.script.shell
        options = self._options._replace(shell=file.shell, script=file.name)
        if (setup := None if now.has_failed else now.script.setup) and shell:
            trap = shlex.join(["trap", "--", shell.error_trap, "ERR"]) if shell.error_trap else ""
            options = options._replace(cwd=setup.cwd, setup=setup.commands, changes=setup.changes)
            options = options._replace(switches=shell.switches, error_trap=trap.encode("utf-8", "surrogateescape"))
            if not now.has_worked and setup.functions and file.new_rule:  # while a refusal still comes before any work
                (rule := file.new_rule()).learn(setup.functions)
                collections.deque(file.meanings_by(rule, file), 0)
            if not now.has_worked:
                shell.relay_streams()
                self.streams[now.script.name] = shell.streams
        now.has_worked = True
        if self._surroundings is not None:
            setup = self._surroundings.counted_with(setup)
        return TaskSpec(SHELL, options, file=now.script.name, watch=self._watch, setup=setup)

    def _key(self, text: str) -> str:
        key = text if text.isascii() or (shown := printable(text)) == text else shown + "\nbytes"
        self._seen[key] = occurrence = self._seen.get(key, 0) + 1
        return key if occurrence == 1 else f"{key}\n{occurrence}"

    def _task(self, spec: TaskSpec, number: int, text: str) -> Task:
        key = self._key(text)
        return Task(spec, text, key, key, "", number)  # which are mostly one string, and so held once

    def _declare(self, task: Task, text: str) -> None:
        spec = task.spec
        environ = {**self._environ, **(spec.setup.values if spec.setup else {})}
        try:
            options = declared(text, spec.options, environ, self._outputs)
        except ValueError as error:
            raise InvalidValue(f"{spec.file}, line {task.line} declares files that cannot be named: {error}.") from None
        self._outputs += options.outputs
        task.spec = TaskSpec(SHELL, options, file=spec.file, watch=spec.watch, setup=spec.setup)

    def repeat_output(self, state: str) -> None:
        """Where a file has begun its output again, that gets what the reused lines once printed."""
        from mpirun_kit.farm.report.history import replay
        from mpirun_kit.farm.report.status import output_of

        shells = {each.name: each.shell for each in self._scripts if each.shell and each.shell.begun_anew}
        for row in (history := replay(state)).rows.values() if shells else ():
            if row.reused and (shell := shells.get(row.add.file)):
                for stream in shell.begun_anew:
                    for piece in output_of(history, row, [stream]):
                        console.write(shell.streams[stream - 1], piece)

    def close(self, status: int = 1) -> list[str]:
        """End the files' shells, once, with the farm's status. Return a sentence for each file that then fails."""
        self.streams.clear()
        scripts, self._scripts = self._scripts, []
        ends = [(script.name, script.shell.close(status)) for script in scripts if script.shell]
        return [trouble.replace("FILE", name) for name, trouble in ends if trouble]


def command_of(key: str) -> str:
    return re.sub(r"(\nbytes)?(\n[0-9]+)?\Z", "", key, count=1)
