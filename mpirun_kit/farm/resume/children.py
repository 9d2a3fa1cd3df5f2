"""Makes tasks of what a task has added, whether it has just run or is reused."""

import os.path
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import Any

from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.past import Stored
from mpirun_kit.farm.tasks.requests import intern
from mpirun_kit.farm.tasks.tasks import Links, Task, TaskSpec, spec_of
from mpirun_kit.farm.wire.added_tasks import REFUSED, AddedTasks
from mpirun_kit.farm.wire.messages import CALL, Fault, Options
from mpirun_kit.units import brief, printable

Born = tuple[Task, Sequence[Task], bool]  # a task, those that it comes after, and whether it is a follow-on


class ChildMaker:
    """Makes a parent's children. ``home`` is the farm's directory. ``is_recorded``: there is a state folder."""

    def __init__(self, home: str, is_recorded: bool) -> None:
        self._home = home
        self._is_recorded = is_recorded
        self._last_spec: tuple[object, TaskSpec] | None = None  # of the latest child, with what it was made from

    def make(self, parent: Task, added: AddedTasks, stored: Stored | None) -> Iterator[Born]:
        stem = blake2b((stored.stem if stored else parent.key).encode() + b"/", digest_size=12)
        if stored is not None:  # paths then depend on the parent
            self._last_spec = None
        made: list[Task] = []
        code = None
        for number, entry in enumerate(added.entries):
            kind, name, payload, options, after, inputs, follows, key, shown = entry
            is_small = False
            if kind == CALL:
                code = code if payload[0] == code else intern(payload[0])
                payload = code, payload[1]
                is_small = type(code) is bytes and type(payload[1]) is bytes
            elif kind == REFUSED:
                kind, payload = CALL, Fault(*payload)
            alike = kind, options, is_small, stored is None, parent.spec.options.variables
            if self._last_spec is None or alike != self._last_spec[0]:
                self._last_spec = alike, spec_of(kind, payload, self._options(parent, options, stored))
            path = stem.copy()  # a digest of the path keeps keys short however deep the tree is
            path.update(b"%d" % number if key is None else repr(key).encode(errors="backslashreplace"))
            short = path.hexdigest()
            task = Task(self._last_spec[1], payload, short, key or f"{shown}#{short[:6]}")
            task.links = Links()
            before = tuple([made[index] for index in after]) if after else ()
            task.links.inputs = before[:inputs]
            if self._is_recorded:
                task.record = records.Add(0, short, printable(task.name), kind=printable(brief(name)), follows=follows)
                task.record.parent = parent.id
                task.record.has_own_key = key is not None
                task.record.is_command = kind != CALL
            made.append(task)
            yield task, before, follows

    def _options(self, parent: Task, given: dict[str, Any], stored: Stored | None) -> Options:
        """A child has its parent's variables, which are not stored. A stored child's paths move with the farm."""
        inherited = parent.spec.options
        options = Options(**given)._replace(variables=inherited.variables)
        if stored is None or (old_home := stored.run.home) == printable(self._home):
            return options if options.cwd else options._replace(cwd=inherited.cwd)

        def moved(path: str) -> str:
            is_inside = (path + os.path.sep).startswith(os.path.join(old_home, ""))
            return os.path.normpath(os.path.join(self._home, os.path.relpath(path, old_home))) if is_inside else path

        return options._replace(
            cwd=options.cwd and moved(options.cwd),
            inputs=tuple(map(moved, options.inputs)),
            outputs=tuple(map(moved, options.outputs)),
            real_outputs=tuple((moved(path), moved(real)) for path, real in options.real_outputs),
        )
