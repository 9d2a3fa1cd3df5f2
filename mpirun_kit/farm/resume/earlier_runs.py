"""What earlier runs finished, and whether a task of this run is the same work."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.records import Add, Data, End, Items, Stamps, Start

BY_CONTENT = "v"  # in front of a digest of arguments: large data went into it by its key
INCOMPARABLE = "?"  # in place of the last part of a digest
_FORGOTTEN = "forgotten"  # in place of a digest
_WHY = (
    "its code changed",
    "its arguments changed",
    "the shared data or setup changed",
    "the order of a dict's keys, or some code that it uses, changed",
)


class Stored(Struct, gc=False):
    """A finished task. ``position`` orders it among the others. ``home`` is the directory of the farm that ran it."""

    position: int
    digest: str
    value: Data | None
    children: Data | None
    inputs: Stamps | None
    home: str


def difference(old: str, new: str) -> str:
    """Why two of a task's digests stand for different work. Nothing, if they do not.

    Release 0.1.0 stored no fourth part, so there the first three decide.
    """
    if old == _FORGOTTEN:
        return "mpirun-kit forget was asked for that"
    if new.endswith(INCOMPARABLE):
        return "its code or arguments hold something that cannot be compared between runs"
    if old == new or (old.count(":") == 2 and new.startswith(old + ":")):
        return ""
    parts = zip(_WHY, old.split(":"), new.split(":"), strict=False)
    return next((why for why, before, now in parts if before != now), "it changed")


class Past:
    """A journal, reduced to what the next run needs."""

    def __init__(self) -> None:
        self.finished: dict[str, Stored] = {}
        self.items: dict[str, list[Items]] = {}
        self.plain_maps: set[str] = set()  # the keys of maps whose items' digests were not made by content
        self.stale: dict[str, Stamps] = {}  # for a wait: the file as it was before its producer ran again
        self.rewritten: dict[str, Stored] = {}  # for a file: the last task to change it in place
        self.last_run: dict[int, Add] = {}
        self.output_size = 0

    def read(self, journal: Iterable[Any]) -> None:
        finished, tasks, before = self.finished, self.last_run, self.last_run
        resumed, home = False, ""
        for position, record in enumerate(journal, 1):
            kind = type(record)
            if kind is Add:
                tasks[record.id] = record
            elif kind is End and record.state == "done":
                if (task := tasks.get(record.id)) is not None:
                    finished[task.key] = Stored(
                        position, task.digest, record.value, record.children, record.inputs, home
                    )
                    if record.rewritten:
                        self.rewritten.update(dict.fromkeys(record.rewritten, finished[task.key]))
                    if self.stale:
                        self.stale.pop(task.key, None)
            elif kind is Start or kind is End:
                if resumed and (task := tasks.get(record.id)) is not None:
                    self._ran_again(task.key, record)
            elif kind is records.Run:
                before, tasks = tasks, {}
                resumed, home = bool(finished), record.home
            elif kind is records.Same:
                tasks.update(records.repeated(record, before))
            else:
                self._other(record, tasks)
        self.last_run = tasks

    def _ran_again(self, key: str, record: Start | End) -> None:
        """It may have overwritten what it had made."""
        if isinstance(record, Start) or (record.start and record.waited != "file"):
            self.finished.pop(key, None)
        elif record.state == "stale" and record.inputs:
            self.stale[key] = record.inputs

    def _other(self, record: Any, tasks: dict[int, Add]) -> None:
        if isinstance(record, Items) and (task := tasks.get(record.id)):
            self.items.setdefault(task.key, []).append(record)
            if task.digest != BY_CONTENT:
                self.plain_maps.add(task.key)
        elif isinstance(record, records.Output):
            self.output_size = record.at + record.size
        elif isinstance(record, records.Forget):
            for key in record.keys:
                if key in self.finished:
                    self.finished[key].digest = _FORGOTTEN
                self.items.pop(key, None)
                self.plain_maps.discard(key)
