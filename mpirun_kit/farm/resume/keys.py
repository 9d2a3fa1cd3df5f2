"""Gives a task the key by which a later run knows it, and the parts of its fingerprint that cannot be observed.

Those are its directory, and the variables, shell functions and programs that its words name. A program or library
that a task took from a search path must still be the first of its name there.
"""

from __future__ import annotations

import contextlib
import copy
import os
import re
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from mpirun_kit import shells
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.errors import InvalidValue
from mpirun_kit.expr.arguments import THREADS
from mpirun_kit.farm.functions import digests, pickles
from mpirun_kit.farm.functions.own_modules import Closure, main_script
from mpirun_kit.farm.observing.stamps import Places
from mpirun_kit.farm.state.fingerprint import (
    CODE,
    DIRECTORY,
    FOUND,
    FUNCTION,
    INCOMPARABLE,
    SHARED,
    VARIABLE,
    VOUCHED,
    Basis,
)
from mpirun_kit.farm.state.records import Stamp
from mpirun_kit.farm.tasks.requests import Call, TaskRequest, keywords_of
from mpirun_kit.farm.tasks.tasks import Task, TaskSpec
from mpirun_kit.farm.wire.blobs import text_digest
from mpirun_kit.farm.wire.messages import CALL, Fault
from mpirun_kit.process.variables import SEARCH_PATHS, Changes, changed, is_listed
from mpirun_kit.shells import variables_in
from mpirun_kit.units import printable

LINE = "MPIRUN_KIT_LINE"
# These only say which job, host, slot or shell this is. NCO's jobs export pid, jobid and pgmout.
_INCIDENTAL = """_ BASH_ BASHPID COLUMNS DISPLAY HOST HOSTNAME JOB_ID jobid LINENO MPIRUN_KIT_ OLDPWD pgmout pid PPID
    PWD RANDOM SECONDS SHLVL SSH_ TERM TMPDIR XDG_RUNTIME_DIR XDG_SESSION_ CUDA_VISIBLE_DEVICES
    ROCR_VISIBLE_DEVICES ZE_AFFINITY_MASK"""
# These are incidental if they name a folder. The first two may otherwise be a temperature.
_SCRATCH = ("TEMP", "TMP", "GFORTRAN_TMPDIR", "FORT_TMPDIR")

_SYSTEMS = re.compile(r"(/usr)?/(s?bin|lib\w*|games)(/.*)?")
_PROGRAM = re.compile(r"(?<![\w./+-])[\w.+-]+(?![\w./+-])")
_MOST_SCOPES = 100

_MAX_KEY = 200
_MOST_REMEMBERED = 64


class Surroundings:
    """Says which variables count, and digests them. ``environ`` holds those that tasks get."""

    def __init__(self, environ: Mapping[str, str], places: Places, state: str) -> None:
        self.environ = environ
        self.places = places
        self.home = places.home
        self.state = os.path.realpath(state)
        schedulers, launchers = registry().schedulers(), registry().launchers()
        self._incidental = (
            *_INCIDENTAL.split(),
            *(name for each in schedulers for name in (*each.job_variables, *each.incidental_variables)),
            *(name for each in launchers for name in each.own_variables),
        )
        self._of_the_work = (LINE, *(name for each in schedulers for name in each.work_variables))

    def after(self, changes: Changes) -> Surroundings:
        """A copy for the tasks that a script adds once it has changed ``os.environ``."""
        later = copy.copy(self)
        later.environ = changed(self.environ, changes)
        return later

    def parts(self, cwd: str, variables: Iterable[str]) -> dict[str, Stamp]:
        directory = text_digest(cwd), text_digest(os.path.relpath(cwd, self.state))
        return {DIRECTORY: directory, **self.of_variables(variables)}

    def of_variables(
        self, variables: Iterable[str], own: Mapping[str, str] | None = None, certain: Container[str] = ()
    ) -> dict[str, Stamp]:
        """A part for each that counts, as those that are ``certain`` all do. ``own`` are the task's own values."""
        parts: dict[str, Stamp] = {}
        for name in sorted(variables):
            value = (own or {}).get(name, self.environ.get(name))
            if name in certain or self.counts(name, value or ""):
                parts[VARIABLE + name] = ("" if value is None else text_digest(self._portable(value)),)
        return parts

    def counts(self, variable: str, value: str) -> bool:
        if variable in _SCRATCH:
            return not os.path.isabs(value)
        return is_listed(variable, self._of_the_work) or not is_listed(variable, self._incidental)

    def digest(self, texts: Iterable[str]) -> str:
        """A digest of shell text, in which paths in the farm's directory move with the case."""
        text = "\0".join(texts)
        return text and text_digest(text if self.home == os.sep else text.replace(self.home, "\1"))

    def _portable(self, value: str) -> str:
        """The value without the farm's directory at its start, so that it moves with the case."""
        if self.home != os.sep and (value + os.sep).startswith(self.home + os.sep):
            return "\0" + value.removeprefix(self.home)
        return value


class Scope:
    """The names that the tasks of one spec may use."""

    def __init__(self, surroundings: Surroundings, spec: TaskSpec) -> None:
        self.surroundings = surroundings.after(spec.options.variables)
        self.own = spec.setup.values if spec.setup else {}
        environ = {**self.surroundings.environ, **self.own}
        self.functions = shells.exported_functions(environ) | (spec.setup.functions if spec.setup else {})
        self.names = {*environ, *self.functions, LINE, THREADS}
        folders = (folder for name in SEARCH_PATHS for folder in environ.get(name, "").split(os.pathsep)[::-1])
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
        """The parts for the ``names`` that a task used as it ran, and for the ``files`` that it searched for."""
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


class Keys:
    """Numbers the tasks that would have the same key, and refuses a ``key=`` that is taken."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._taken: set[str] = set()

    def own(self, key: str) -> str:
        if key in self._taken or not key:
            raise InvalidValue(f"key={key!r} is empty or already taken by another task. Give each task its own.")
        self._taken.add(key)
        return printable(key).replace("#", "##")  # so that it cannot pass for a number

    def numbered(self, name: str) -> str:
        name = printable(name)
        if len(name) > _MAX_KEY:
            name = name[:160] + blake2b(name.encode(), digest_size=16).hexdigest()
        count = self._counts[name] = self._counts.get(name, 0) + 1
        return f"{name}#{count}"


class _Function(NamedTuple):
    """The digests of a callable's code, and of the data that it carries."""

    code: str
    data: str


class CallFingerprints:
    """Makes the fingerprints of calls. It works on the thread that adds one, to see the values as they then are."""

    def __init__(self, shared: Any, setup: Any, surroundings: Callable[[], Surroundings]) -> None:
        self._shared = _hex((shared, setup))
        self._surroundings = surroundings
        self._last_changes: tuple[Changes, str] = (), ""  # with their digest
        self._functions: dict[object, _Function] = {}
        self._bases: dict[object, tuple[object, Basis]] = {}

    def _function(self, request: TaskRequest, function: Any) -> _Function:
        known = None if request.inputs else self._functions.get(request.payload[0])
        if known is None:
            if len(self._functions) > _MOST_REMEMBERED:
                self._functions.clear()
            known = _Function(_hex(function), _hex(digests.bound_values(function)))
            self._functions[request.payload[0]] = known
        return known

    def _where(self, request: TaskRequest) -> str:
        """The task's directory, and the variables that the script has set for it."""
        cwd, home = request.options.cwd, self._surroundings().home
        where = "" if cwd in (None, home) else os.path.relpath(cwd or home, home)
        if request.options.variables:
            if request.options.variables != self._last_changes[0]:
                self._last_changes = request.options.variables, self._set_by_script(request.options.variables)
            where += self._last_changes[1]
        return where

    def given_to_all(self, request: TaskRequest, function: Any) -> tuple[str, str]:
        return self._function(request, function).data, self._where(request)

    def arguments(self, request: TaskRequest, call: Call) -> str:
        """A digest of all that a task is given."""
        if isinstance(request.payload, Fault):
            return INCOMPARABLE
        if request.kind != CALL:
            return text_digest(request.text + self._where(request))
        given = self.given_to_all(request, call.work)
        if given[0] == INCOMPARABLE or (not call.kwargs and pickles.small(call.args)):
            return of_atoms(given, call.args)
        return _hex((*given, call.args, keywords_of(call)))

    def _set_by_script(self, changes: Changes) -> str:
        """A digest of the variables that the script names and has set. One that a library sets does not count."""
        text = script.text if (script := main_script()) else b""
        counts = self._surroundings().counts
        named = [(name, value) for name, value in changes if re.search(rb"\b%b\b" % re.escape(os.fsencode(name)), text)]
        return self._surroundings().digest(f"{name}={value}" for name, value in named if counts(name, value or ""))

    def of_variables(self, closure: Closure, changes: Changes) -> list[object]:
        """The parts for the variables that some code names."""
        parts = self._surroundings().after(changes).of_variables(closure.variables) if closure.variables else {}
        return list(parts.items())

    def basis(self, request: TaskRequest, function: Any, is_vouched: bool) -> Basis:
        """The basis of a call. A ``key=`` vouches for its code."""
        assert request.reached is not None
        code, (closure, reached) = self._function(request, function).code, request.reached
        alike = code, is_vouched, id(closure), id(reached), request.options.cwd, request.options.variables
        if alike not in self._bases:
            if len(self._bases) > _MOST_REMEMBERED:
                self._bases.clear()
            parts = {SHARED: (self._shared,), **reached.of_values}
            surroundings = self._surroundings().after(request.options.variables)
            parts |= surroundings.parts(request.options.cwd or surroundings.home, {*closure.variables, "TZ"})
            if is_vouched:
                parts[VOUCHED] = (text_digest(code),)
            else:
                parts = {CODE: (code,), **closure.parts, **reached.of_code, **parts}
            self._bases[alike] = (closure, reached), Basis(parts)  # which keeps their ids from being used again
        return self._bases[alike][1]


def of_atoms(given: tuple[str, str], args: tuple[Any, ...]) -> str:
    return INCOMPARABLE if given[0] == INCOMPARABLE else digests.atoms_digest((*given, args)).hex()


def of_tasks_before(keys: Sequence[str]) -> str:
    return text_digest("\n".join(sorted(set(keys)))) if keys else ""


def item_digest(args: tuple[Any, ...], modules: list[object]) -> bytes:
    """The digest of an item that is not all small atoms. One that cannot be described is never the same."""
    return digests.digest((args, modules)) or os.urandom(digests.SIZE)


def _hex(value: Any) -> str:
    found = digests.digest(value)
    return INCOMPARABLE if found is None else found.hex()
