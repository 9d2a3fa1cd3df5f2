"""Gives a command, a line or an MPI job the basis of its fingerprint, when it is about to start.

Only then, since a task before it may have built its program.
"""

import os
import re
from collections.abc import Sequence

from mpirun_kit.expr.arguments import THREADS
from mpirun_kit.farm.core.tasks import Task
from mpirun_kit.farm.resume.fingerprint import Basis
from mpirun_kit.farm.resume.program_files import ProgramFiles
from mpirun_kit.farm.resume.surroundings import LINE, Surroundings
from mpirun_kit.farm.state.records import Stamp
from mpirun_kit.process import shells
from mpirun_kit.process.variables import Changes
from mpirun_kit.shell.uses import ShellReader, Uses, UsesFinder

_PLAIN_LINE = re.compile(r"(?!time\b)([\w./+-]+)(?:[ \t][\w \t./+=:,@%>-]*)?")

Environ = tuple[tuple[str, str], ...]


class ProgramExaminer:
    """Reads each version of a program once, and asks for its version once in each batch of tasks.

    ``prefix`` stands in front of the shell of each line of a command file.
    """

    def __init__(self, surroundings: Surroundings, prefix: Sequence[str] = ()) -> None:
        self._opening = surroundings
        self._prefix = prefix
        self._files = ProgramFiles(surroundings.home, surroundings.environ.get("PYTHONPATH", ""))
        self._bases: dict[object, Basis] = {}  # for one batch
        self._change_to(())

    def _change_to(self, changes: Changes) -> None:
        """For tasks that the script added after these changes to its variables."""
        self._changes = changes
        self._surroundings = self._opening.after(changes)
        self._finder = UsesFinder(self._files.look, self._surroundings.environ)
        self._bases.clear()

    def bases(self, tasks: Sequence[Task]) -> list[Basis]:
        self._files.look_anew()
        self._bases.clear()
        return [self._basis(task) for task in tasks]

    def _basis(self, task: Task) -> Basis:
        options = task.spec.options
        if options.variables != self._changes:
            self._change_to(options.variables)
        cwd = options.cwd or self._surroundings.home
        payload = task.payload  # which is gone if the task has been cancelled meanwhile
        plain = _PLAIN_LINE.fullmatch(payload) if task.line and isinstance(payload, str) else None
        if plain and (basis := self._bases.get((task.spec, plain[1]))):
            return basis
        readers = self._readers(task, payload, cwd)
        commands = [(environ, reader.finish()) for environ, reader in readers]
        directories = tuple(folder for _, reader in readers for folder in reader.directories)
        own = {LINE: str(task.line)}
        if options.threads:
            own[THREADS] = str(options.threads)
        setup = ""
        if task.spec.setup is not None and isinstance(payload, str):
            named = self._variables_in(commands[0][1])
            setup = self._surroundings.digest(task.spec.setup.of_consequence(payload, named, self._surroundings.counts))
        named_files = tuple((environ, tuple(uses.lookups), frozenset(uses.variables)) for environ, uses in commands)
        functions = tuple(name for _, uses in commands for name in uses.functions)
        alike = cwd, options.shell, options.threads, setup, directories, named_files, functions
        if (basis := self._bases.get(alike)) is None:
            parts = self._parts(commands, cwd, own) | self._surroundings.of_entered(directories)
            if task.line:
                parts |= {"its shell": (_of_consequence(options.shell),), "what its file has set": (setup,)}
            basis = Basis(parts)
        if f"the variable {LINE}" not in basis.parts:
            self._bases[alike] = basis
            if plain and not readers[0][1].reads_arguments:
                self._bases[task.spec, plain[1]] = basis
        return basis

    def _readers(self, task: Task, payload: object, cwd: str) -> list[tuple[Environ, ShellReader]]:
        """One that has read each program of the task, with the variables that the program was given."""
        readers: list[tuple[Environ, ShellReader]] = []

        def start(folder: str, environ: Environ) -> ShellReader:
            readers.append((environ, self._finder.start(folder, dict(environ))))
            return readers[-1][1]

        if (programs := task.programs) is None:
            text = payload[0] if isinstance(payload, tuple) else payload
            setup = task.spec.setup
            reader = start(cwd, setup.environ if setup else ())
            if isinstance(text, (str, bytes)):
                for each in (*(setup.functions_reached(os.fsdecode(text)) if setup else ()), os.fsdecode(text)):
                    reader.read(each)
            if self._prefix:
                start(cwd, ()).command(self._prefix)
            return readers
        commands, stdin = programs
        if stdin:
            start(cwd, ()).add_input(stdin)
        for argv, folder, environ in commands:
            reader = start(entered := os.path.normpath(os.path.join(cwd, folder)), environ)
            reader.command(argv)
            if entered != cwd:
                reader.directories.append(entered)
        return readers

    def _variables_in(self, uses: Uses) -> set[str]:
        return uses.variables.union(*(self._files.described(lookup).variables for lookup in uses.lookups))

    def _parts(self, commands: list[tuple[Environ, Uses]], cwd: str, own: dict[str, str]) -> dict[str, Stamp]:
        parts: dict[str, Stamp] = {}
        variables: set[str] = set()
        for environ, uses in commands:
            for lookup in reversed(uses.lookups):  # of two programs with one name, the likelier counts
                parts.update(self._files.described(lookup).parts)
            for name, definition in uses.functions.items():
                parts[f"the function {name}"] = (self._surroundings.digest([definition]),)
            variables |= self._variables_in(uses).difference(dict(environ))
        return {**self._surroundings.parts(cwd, variables, own), **parts}


def _of_consequence(shell: str) -> str:
    """A ``#!`` line that names the default shell changes no result, and nor does its ``-x``."""
    path, *options = shell.split()
    kept = (re.sub("[xv]", "", word) if re.fullmatch(r"-\w+", word) else word for word in options)
    return " ".join([shells.SH if shells.is_default(path) else path, *(word for word in kept if word != "-")])
