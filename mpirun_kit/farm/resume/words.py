"""The parts of a fingerprint that cannot be observed: the variables, shell functions and programs that words name."""

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from mpirun_kit.expr.arguments import THREADS
from mpirun_kit.farm.resume.surroundings import LINE, Surroundings
from mpirun_kit.farm.state.fingerprint import FOUND, FUNCTION, VARIABLE, Basis
from mpirun_kit.farm.state.records import Stamp
from mpirun_kit.farm.tasks.tasks import Task, TaskSpec
from mpirun_kit.process import shells
from mpirun_kit.shell_words import variables_in
from mpirun_kit.units import printable

_SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH", "PATH")
_SYSTEMS = re.compile(r"(/usr)?/(s?bin|lib\w*|games)(/.*)?")
_PROGRAM = re.compile(r"(?<![\w./+-])[\w.+-]+(?![\w./+-])")
_MOST_SCOPES = 100


class Scope:
    """The names that the tasks of one spec may use."""

    def __init__(self, surroundings: Surroundings, spec: TaskSpec) -> None:
        self.surroundings = surroundings.after(spec.options.variables)
        self.own = spec.setup.values if spec.setup else {}
        environ = {**self.surroundings.environ, **self.own}
        self.functions = shells.exported_functions(environ) | (spec.setup.functions if spec.setup else {})
        self.names = {*environ, *self.functions, LINE, THREADS}
        folders = (folder for name in _SEARCH_PATHS for folder in environ.get(name, "").split(os.pathsep)[::-1])
        self.folders = tuple(folder for folder in folders if os.path.isabs(folder) and not _SYSTEMS.fullmatch(folder))
        self.bases: dict[object, Basis] = {}


class Words:
    """Makes the bases of commands. ``prefix`` stands in front of the shell of each line of a command file."""

    def __init__(self, surroundings: Surroundings, prefix: Sequence[str] = ()) -> None:
        self._surroundings = surroundings
        self._prefix = " ".join(prefix)
        self._scopes: dict[object, Scope] = {}
        self._found: dict[tuple[str, ...], dict[str, str]] = {}  # the first folder of a search that has each name

    def look_anew(self) -> None:
        """List the search paths again, since a task may have installed a program."""
        for folders, found in list(self._found.items()):
            if (now := _first_folders(folders)) != found:
                self._found[folders], self._scopes = now, {}

    def scope(self, spec: TaskSpec) -> Scope:
        options = spec.options
        alike = spec.setup, options.variables, options.cwd, options.shell, options.threads
        if (scope := self._scopes.get(alike)) is None:
            if len(self._scopes) > _MOST_SCOPES:
                self._scopes = {}
            scope = self._scopes[alike] = Scope(self._surroundings, spec)
            if scope.folders not in self._found:
                self._found[scope.folders] = _first_folders(scope.folders)
        return scope

    def basis(self, task: Task) -> Basis:
        """The basis of a line, a command or an MPI job."""
        spec, scope, text = task.spec, self.scope(task.spec), f"{self._prefix} {text_of(task)}"
        names = self.with_functions(variables_in(text, scope.names), scope)
        names |= scope.own.keys() if "${!" in text or "eval " in text else set()  # which may name any of the file's
        names |= {LINE} if "LINENO" in names else set()
        programs = self._found[scope.folders].keys() & _PROGRAM.findall(text)
        alike = frozenset(names), frozenset(programs), bool(task.line), LINE in names and task.line
        if (basis := scope.bases.get(alike)) is None:
            surroundings = scope.surroundings
            parts = surroundings.parts(spec.options.cwd or surroundings.home, ()) | self.parts(task, names, programs)
            if task.line:
                setup = spec.setup.of_consequence(text, names, surroundings.counts) if spec.setup else ()
                parts |= {"its shell": (_of_consequence(spec.options.shell),)}
                parts |= {"what its file has set": (surroundings.digest(setup),)}
            basis = scope.bases[alike] = Basis(parts)
        return basis

    def with_functions(self, names: set[str], scope: Scope) -> set[str]:
        """These names, and those in the functions among them."""
        reached: set[str] = set()
        while fresh := (names & scope.functions.keys()) - reached:
            reached |= fresh
            names = names.union(*(variables_in(scope.functions[name], scope.names) for name in fresh))
        return names

    def of_scripts(self, task: Task, names: Collection[str], files: Iterable[str]) -> dict[str, Stamp]:
        """The parts for the ``names`` in the scripts that a task ran, and for the ``files`` that it searched for."""
        scope, places = self.scope(task.spec), self._surroundings.places
        found = self._found[scope.folders]
        ends = ((name, name.rpartition(os.sep)[2]) for name in files)
        programs = [end for name, end in ends if end in found and places.name(os.path.join(found[end], end)) == name]
        return self.parts(task, self.with_functions(set(names), scope), programs) if names or programs else {}

    def anew(self, task: Task, old: Mapping[str, Stamp]) -> dict[str, Stamp]:
        """The parts that have these names, as they are now."""
        names = [part.rpartition(" ")[2] for part in old if part.startswith((VARIABLE, FUNCTION))]
        return self.parts(task, names, [part.removeprefix(FOUND) for part in old if part.startswith(FOUND)])

    def parts(self, task: Task, names: Collection[str], programs: Iterable[str]) -> dict[str, Stamp]:
        scope, spec = self.scope(task.spec), task.spec
        surroundings, found = scope.surroundings, self._found[scope.folders]
        threads = {THREADS: str(spec.options.threads)} if spec.options.threads else {}
        own = {LINE: str(task.line), **threads, **scope.own}
        spelled = [name for name in names if spec.setup and spec.setup.spells(name)]
        parts = surroundings.of_variables(set(names) - scope.functions.keys(), own, spelled)
        for name in sorted(scope.functions.keys() & names):
            parts[FUNCTION + name] = (surroundings.digest([scope.functions[name]]),)
        for name in sorted(programs):
            parts[printable(FOUND + name)] = (surroundings.digest([found.get(name, "")]),)
        return parts


def text_of(task: Task) -> str:
    """A command's text. Its payload is gone if it has been cancelled meanwhile."""
    text = task.payload[0] if isinstance(task.payload, tuple) else task.payload
    return os.fsdecode(text) if isinstance(text, (str, bytes)) else repr(text)


def _first_folders(folders: Iterable[str]) -> dict[str, str]:
    """The folder in which a search finds each name. The last of these is searched first."""
    found: dict[str, str] = {}
    for folder in folders:
        with contextlib.suppress(OSError):
            found.update(dict.fromkeys(os.listdir(folder), os.path.realpath(folder)))
    return found


def _of_consequence(shell: str) -> str:
    """What may change a result in a ``#!`` line. Naming the default shell does not, and nor does ``-x``."""
    path, *options = shell.split()
    kept = (re.sub("[xv]", "", word) if re.fullmatch(r"-\w+", word) else word for word in options)
    return " ".join([shells.SH if shells.is_default(path) else path, *(word for word in kept if word != "-")])
