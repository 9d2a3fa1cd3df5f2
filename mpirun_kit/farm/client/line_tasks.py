"""Makes the lines of command files into tasks."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from mpirun_kit.farm.client import shell_text
from mpirun_kit.farm.client.command_files import BARRIER, CommandFile, Line
from mpirun_kit.farm.core.tasks import Kind, Task
from mpirun_kit.farm.messages import SHELL, WAIT, Options
from mpirun_kit.farm.runtime.engine import Entry
from mpirun_kit.units import printable

if TYPE_CHECKING:
    from mpirun_kit.process.watch import Watch


class LineTasks:
    """A line is known by its text and by which occurrence of that text it is."""

    def __init__(self, options: Options, watch: Watch | None = None) -> None:
        self._options, self._watch = options._replace(cwd=os.getcwd()), watch
        self._seen: dict[str, int] = {}

    def of_files(self, files: list[CommandFile]) -> Iterator[Entry]:
        """This empties ``files``, to free their memory."""
        while files:
            file = files.pop(0)
            yield from self.of(file, file, has_barrier=BARRIER in file.commands)

    def of(self, file: CommandFile, lines: Iterable[Line], has_barrier: bool = True) -> Iterator[Entry]:
        seen, kind = self._seen, None
        barrier: tuple[Task, ...] = ()
        since: list[Task] = []
        for number, text in lines:
            kind = kind or Kind(SHELL, self._options._replace(shell=file.shell), file=file.name, watch=self._watch)
            key = text if text.isascii() or (shown := printable(text)) == text else shown + "\nbytes"
            seen[key] = occurrence = seen.get(key, 0) + 1
            key = key if occurrence == 1 else f"{key}\n{occurrence}"
            if text == BARRIER:
                task = Task(Kind(WAIT, Options(always=True), file=file.name), None, key, key, "", number)
                yield task, since or barrier
                barrier, since = (task,), []
                continue
            task = Task(kind, shell_text.waiting(text) if number in file.background else text, key, key, "", number)
            yield task, barrier
            if has_barrier:
                since.append(task)


def command_of(key: str) -> str:
    return re.sub(r"(\nbytes)?(\n[0-9]+)?\Z", "", key, count=1)
