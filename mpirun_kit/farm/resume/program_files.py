"""The parts of a fingerprint for the programs, scripts and inputs that commands name."""

import contextlib
import os
from collections.abc import Collection, Mapping
from typing import NamedTuple

from mpirun_kit.farm.resume.python_scripts import PythonScript, of_module, of_script, search_path
from mpirun_kit.farm.resume.stamps import StampReader
from mpirun_kit.farm.state.records import Stamp
from mpirun_kit.shell import uses
from mpirun_kit.shell.uses import INPUT, OPTIONAL, PROGRAM, PYTHON, PYTHON_MODULE, SHELL, Found, Lookup
from mpirun_kit.units import printable

_MOST_REMEMBERED = 10_000


class Described(NamedTuple):
    """A file, its parts, and the variables that it reads if it is Python."""

    found: Found | None = None
    parts: Mapping[str, Stamp] = {}
    variables: Collection[str] = ()


class ProgramFiles:
    """Reads each version of a script once. ``home`` is the farm's directory."""

    def __init__(self, home: str, pythonpath: str) -> None:
        self._pythonpath = pythonpath  # for a script that is found on PATH
        self._home = os.path.join(home, "")
        self._stamps = StampReader()
        self._versions: dict[tuple[object, ...], Described] = {}
        self._present: dict[Lookup, Described] = {}

    def look_anew(self) -> None:
        """Files may have changed since they were last asked for."""
        self._present.clear()
        if len(self._versions) > _MOST_REMEMBERED:
            self._versions.clear()

    def look(self, lookup: Lookup) -> Found | None:
        return self.described(lookup).found

    def described(self, lookup: Lookup) -> Described:
        if lookup not in self._present:
            self._present[lookup] = self._describe(lookup)
        return self._present[lookup]

    def _part(self, lookup: Lookup, path: str) -> str:
        noun = {PROGRAM: "program", INPUT: "file"}.get(lookup.kind, "script")
        is_bare = lookup.kind == PROGRAM and not os.path.isabs(lookup.name)
        return printable(f"the {noun} {lookup.name if is_bare else path.removeprefix(self._home)}")

    def _describe(self, lookup: Lookup) -> Described:
        if lookup.kind == PYTHON_MODULE:
            if (lookup,) not in self._versions:
                self._versions[lookup,] = _of_python(
                    lookup.name, of_module(lookup.name, search_path(lookup.search, lookup.interpreter)), {}
                )
            return self._versions[lookup,]
        if (path := uses.locate(lookup)) is None:
            return Described(parts={self._part(lookup, lookup.name): ("",)} if lookup.kind == OPTIONAL else {})
        part = self._part(lookup, path)
        # The system's own tools differ between nodes and change with its patches, and no result should.
        if path.startswith(uses.SYSTEM) and lookup.kind != INPUT:
            return Described(Found(path), {part: ("system",)})
        if (state := self._stamps.state(path)) is None:
            return Described()
        plain = Described(Found(path), {part: state.stamp})
        if lookup.kind == INPUT or not state.stamp[2]:
            return plain
        version = lookup, path, state.stamp[2]
        if version not in self._versions:
            self._versions[version] = plain
            with contextlib.suppress(OSError, RecursionError, ValueError):  # it then counts by its content alone
                self._versions[version] = self._read(lookup, path, part, plain)
        return self._versions[version]

    def _read(self, lookup: Lookup, path: str, part: str, plain: Described) -> Described:
        with open(path, "rb") as file:
            text = file.read()
        interpreter = uses.interpreter_in(text) if lookup.kind == PROGRAM else lookup.interpreter
        language = uses.language_of(interpreter) if lookup.kind == PROGRAM else lookup.kind
        if language == PYTHON:
            search = lookup.search if os.path.isabs(lookup.name) else self._pythonpath
            script = of_script(path, search_path(search, interpreter), self._home)
            return _of_python(path, script, {part: (script.digest,)})
        return plain._replace(found=Found(path, os.fsdecode(text))) if language in (SHELL, OPTIONAL) else plain


def _of_python(path: str, script: PythonScript, own: Mapping[str, Stamp]) -> Described:
    return Described(Found(path, script.commands), {**own, **script.parts}, script.variables)
