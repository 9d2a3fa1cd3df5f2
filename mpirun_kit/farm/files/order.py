"""Makes a task that reads a file come after the one that makes it, however each spells it, and in folders too."""

import os.path
from collections.abc import Iterable, Iterator

from mpirun_kit.farm.resume.results import Results
from mpirun_kit.farm.tasks.actions import Procedures
from mpirun_kit.farm.tasks.ready_queue import waits_for
from mpirun_kit.farm.tasks.tasks import CHECKING, WAITING, Task
from mpirun_kit.farm.wire.messages import Fault


def _folders_above(path: str) -> Iterator[str]:
    while (folder := os.path.dirname(path)) != path:
        yield (path := folder)


class _PathIndex:
    """Tasks by the paths that they name."""

    def __init__(self) -> None:
        self._at: dict[str, list[Task]] = {}
        self._inside: dict[str, list[Task]] = {}

    def add(self, path: str, task: Task) -> None:
        self._at.setdefault(path, []).append(task)
        for folder in _folders_above(path):
            inside = self._inside.setdefault(folder, [])
            if not inside or inside[-1] is not task:
                inside.append(task)

    def overlapping(self, path: str) -> list[Task]:
        """Those that name the path, a folder that it is in, or something in it."""
        found = [*self._at.get(path, ()), *self._inside.get(path, ())]
        for folder in _folders_above(path):
            found += self._at.get(folder, ())
        return found

    def at(self, path: str) -> list[Task]:
        return self._at.get(path, [])


class FileOrder:
    """Knows the producer and the readers of each declared file."""

    def __init__(self, results: Results, procedures: Procedures) -> None:
        self._results = results
        self._procedures = procedures
        self._declared: dict[str, Task] = {}
        self._producers = _PathIndex()
        self._readers = _PathIndex()
        self._overtaken: dict[Task, dict[str, Task]] = {}  # for a producer: each output that a reader did not wait for
        self._read_first: dict[Task, set[str]] = {}  # and each that a reader is meant to read before it

    def producers_of(self, paths: Iterable[str], reader: Task | None = None) -> list[Task]:
        found = (task for path in paths for task in self._producers.overlapping(path))
        return [task for task in dict.fromkeys(found) if task is not reader]

    def declarer_of(self, path: str) -> Task | None:
        """The task that names just this file as an output."""
        return self._declared.get(path) or next(iter(self._producers.at(path)), None)

    def register(self, task: Task, is_child: bool) -> None:
        """Enter a task that has been added. It may be the producer that earlier tasks did not know of."""
        options = task.spec.options
        for path in options.outputs:
            if (other := self._declared.setdefault(path, task)) is not task and task.state in (WAITING, CHECKING):
                message = f"was refused: {other} makes {self._procedures.shown(path)} too. Give a file one maker"
                self._results.fail(task, Fault("refused", message))
                return
        spellings = [*zip(options.outputs, options.outputs, strict=True), *options.real_outputs]
        for path, spelling in spellings:
            self._producers.add(spelling, task)
            for reader in dict.fromkeys(self._readers.overlapping(spelling)):
                self._order(reader, task, path)
        for path in options.inputs:
            self._readers.add(path, task)
            if is_child:
                for producer in self.producers_of([path], task):
                    self._order(task, producer, path)

    def follow_links(self, reader: Task, real: Iterable[str]) -> bool:
        """A look has found where its inputs really are. Return whether it must now wait for their producers."""
        for path in real:
            self._readers.add(path, reader)
            for producer in self.producers_of([path], reader):
                self._order(reader, producer, path)
        return reader.state != CHECKING

    def _order(self, reader: Task, producer: Task, path: str) -> None:
        has_looked = reader.links is not None and reader.links.files is not None
        if producer.settled and producer.ok:
            reader.stamp = max(reader.stamp, producer.stamp)
        elif reader.is_read or waits_for(producer, reader):
            self._read_first.setdefault(producer, set()).add(path)
        elif has_looked:
            self._overtaken.setdefault(producer, {})[path] = reader
        elif reader.state in (WAITING, CHECKING):
            self._procedures.call_off(reader)
            self._results.wait_also_for(reader, producer)

    def take_early_readers(self, producer: Task) -> tuple[dict[str, Task], set[str]]:
        """Its outputs that were read before it ran: by mistake, with the reader, and by design."""
        return self._overtaken.pop(producer, {}), self._read_first.pop(producer, set())
