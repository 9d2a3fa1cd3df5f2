"""Gives a command, a line or an MPI job the basis of its fingerprint, when it is about to start.

Only then, since a task before it may have built its program.
"""

import contextlib
import os
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence

from mpirun_kit.farm.core.tasks import Task
from mpirun_kit.farm.resume import shell_uses
from mpirun_kit.farm.resume.fingerprint import Basis
from mpirun_kit.farm.resume.own_modules import ModuleIndex, OwnModule
from mpirun_kit.farm.resume.shell_uses import INPUT, PROGRAM, PYTHON, PYTHON_MODULE, SHELL, ShellReader, Use, Uses
from mpirun_kit.farm.resume.stamps import StampReader
from mpirun_kit.farm.resume.surroundings import LINE, Surroundings
from mpirun_kit.farm.state.records import Stamp
from mpirun_kit.process.variables import Changes
from mpirun_kit.units import printable

# The system's own tools differ between nodes and change with its patches, and no result should.
_SYSTEM = ("/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/", "/dev/", "/proc/", "/sys/", "/etc/")
_PLAIN_LINE = re.compile(r"([\w./+-]+)(?:[ \t][\w \t./+=:,@%>-]*)?")
_SHEBANG = re.compile(rb"#!\s*(?:\S*env\s+(?:-\S+\s+)*)?(\S+)")
_MOST_REMEMBERED = 10_000
_MOST_FILES = 1000  # of one task

Environ = tuple[tuple[str, str], ...]
Described = tuple[dict[str, Stamp], Uses]  # a file's parts, and what it names in turn


class ProgramExaminer:
    """Reads each version of a program once, and asks for its version once in each batch of tasks."""

    def __init__(self, surroundings: Surroundings) -> None:
        self._opening = self._surroundings = surroundings
        self._changes: Changes = ()  # by which the second differs from the first
        self._stamps = StampReader()
        self._scripts: dict[tuple[object, ...], Described] = {}
        self._files: dict[tuple[Use, Environ], Described] = {}  # for one batch
        self._bases: dict[object, Basis] = {}  # the same

    def bases(self, tasks: Sequence[Task]) -> list[Basis]:
        self._files.clear()
        self._bases.clear()
        if len(self._scripts) > _MOST_REMEMBERED:
            self._scripts.clear()
        return [self._basis(task) for task in tasks]

    def _change_to(self, changes: Changes) -> None:
        self._changes = changes
        self._surroundings = self._opening.after(changes)
        for known in (self._scripts, self._files, self._bases):
            known.clear()

    def _basis(self, task: Task) -> Basis:
        if task.spec.options.variables != self._changes:
            self._change_to(task.spec.options.variables)
        cwd = task.spec.options.cwd or self._surroundings.home
        payload = task.payload  # which is gone if the task has been cancelled meanwhile
        plain = _PLAIN_LINE.fullmatch(payload) if task.line and payload else None
        if plain and (basis := self._bases.get((task.spec, plain[1]))):
            return basis
        commands = list(self._commands(task, cwd))
        setup = ""
        if task.spec.setup is not None and isinstance(payload, str):
            texts = task.spec.setup.of_consequence(payload, commands[0][1].variables, self._surroundings.counts)
            setup = self._surroundings.digest(texts)
        alike = (
            cwd,
            task.spec.options.shell,
            setup,
            tuple((environ, tuple(uses.files), frozenset(uses.variables)) for environ, uses in commands),
        )
        if (basis := self._bases.get(alike)) is None:
            shell = {"its shell": (task.spec.options.shell,), "what its file has set": (setup,)} if task.line else {}
            basis = Basis({**self._parts(commands, cwd, task.line), **shell})
        if f"the variable {LINE}" not in basis.parts:
            self._bases[alike] = basis
            if plain and not shell_uses.may_run_others(plain[1]):
                self._bases[task.spec, plain[1]] = basis
        return basis

    def _commands(self, task: Task, cwd: str) -> list[tuple[Environ, Uses]]:
        """What each program of the task names, with the variables that it was given."""
        payload, programs = task.payload, task.programs
        if programs is None:
            text = payload[0] if isinstance(payload, tuple) else payload
            uses = Uses()
            setup = task.spec.setup
            if isinstance(text, (str, bytes)):
                reader = ShellReader(uses, self._environ(setup.environ if setup else ()), cwd)
                for each in (os.fsdecode(text), *(setup.functions_reached(os.fsdecode(text)) if setup else ())):
                    reader.read(each)
            return [(setup.environ if setup else (), uses)]
        commands, stdin = programs
        found: list[tuple[Environ, Uses]] = [((), Uses([(INPUT, stdin, cwd)]))] if stdin else []
        for argv, folder, environ in commands:
            uses = Uses()
            ShellReader(uses, self._environ(environ), os.path.normpath(os.path.join(cwd, folder))).command(argv)
            found.append((environ, uses))
        return found

    def _environ(self, own: Environ) -> Mapping[str, str]:
        return ChainMap(dict(own), self._surroundings.environ) if own else self._surroundings.environ  # type: ignore[arg-type]

    def _parts(self, commands: list[tuple[Environ, Uses]], cwd: str, line: int) -> dict[str, Stamp]:
        parts: dict[str, Stamp] = {}
        variables: set[str] = set()
        for environ, uses in commands:
            named = set(uses.variables)
            files = list(dict.fromkeys(uses.files))
            for use in files:  # grows as it is walked
                if (use, environ) not in self._files:
                    self._files[use, environ] = self._describe(use, environ)
                own_parts, inner = self._files[use, environ]
                parts.update(own_parts)
                named |= inner.variables
                if len(files) < _MOST_FILES:
                    files += [each for each in dict.fromkeys(inner.files) if each not in files]
            variables |= named.difference(dict(environ))
        return {**self._surroundings.parts(cwd, variables, {LINE: str(line)}), **parts}

    def _describe(self, use: Use, environ: Environ) -> Described:
        kind, name, cwd = use
        if kind == PYTHON_MODULE:
            return self._python(frozenset({name, f"{name}.__main__"}), cwd, environ)
        path = self._locate(kind, name, cwd, self._environ(environ))
        if path is None:
            return {}, Uses()
        noun = {PROGRAM: "program", INPUT: "file"}.get(kind, "script")
        shown = name if os.sep not in name and kind == PROGRAM else path.removeprefix(self._surroundings.home + os.sep)
        part = printable(f"the {noun} {shown}")
        if path.startswith(_SYSTEM) and kind != INPUT:
            return {part: ("system",)}, Uses()
        if not os.path.isfile(path) or (state := self._stamps.state(path)) is None:
            return {}, Uses()
        if kind == INPUT or not state.stamp[2]:
            return {part: state.stamp}, Uses()
        version = use, environ, path, state.stamp[2]
        if version not in self._scripts:
            self._scripts[version] = {part: state.stamp}, Uses()
            with contextlib.suppress(OSError):
                self._scripts[version] = self._script(kind, path, part, state.stamp, cwd, environ)
        return self._scripts[version]

    def _locate(self, kind: str, name: str, cwd: str, environ: Mapping[str, str]) -> str | None:
        if not name or "\0" in name:
            return None
        folders = [""] if os.sep in name or kind != PROGRAM else []
        if os.sep not in name and kind in (PROGRAM, SHELL):
            folders += environ.get("PATH", os.defpath).split(os.pathsep)
        for folder in folders:
            path = os.path.normpath(os.path.join(cwd, folder, name))
            if os.access(path, os.X_OK if kind == PROGRAM else os.F_OK):
                return path
        return None

    def _script(self, kind: str, path: str, part: str, stamp: Stamp, cwd: str, environ: Environ) -> Described:
        with open(path, "rb") as file:
            text = file.read()
        if kind == PROGRAM and b"\0" not in text[:1000]:
            shebang = _SHEBANG.match(text)
            kind = shell_uses.language_of(os.fsdecode(shebang[1])) if shebang else SHELL
        uses = Uses()
        if kind == PYTHON:
            script = OwnModule("__main__", path)
            parts, uses = self._python(script.reach, os.path.dirname(os.path.realpath(path)), environ)
            return {part: (script.digest,), **parts}, uses
        if kind == SHELL:
            ShellReader(uses, self._environ(environ), cwd).read(os.fsdecode(text), path)
        return {part: stamp}, uses

    def _python(self, start: frozenset[str], folder: str, environ: Environ) -> Described:
        """The modules beside a script, or on PYTHONPATH, that it reaches."""
        version = start, folder, environ
        if version not in self._scripts:
            more = filter(None, self._environ(environ).get("PYTHONPATH", "").split(os.pathsep))
            closure = ModuleIndex([folder, *map(os.path.abspath, more)]).closure(start)
            self._scripts[version] = closure.parts, Uses(variables=set(closure.variables))
        return self._scripts[version]
