"""The upgrade step. It runs on a folder that earlier releases have used, before the coordinator sees any of it.

What can be translated at once is. A record's digests can only be compared with the script's live values, so that is
done as each task is added, and leaves in ``Stored.differs`` what the coordinator is to know.
"""

import contextlib
from collections.abc import Sequence

from mpirun_kit.farm.resume.words import Words
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.past import NO_BASIS, Past, Stored
from mpirun_kit.farm.tasks.tasks import Task
from mpirun_kit.farm.upgrade import old_children
from mpirun_kit.farm.upgrade.old_files import OldFiles
from mpirun_kit.farm.wire import added_tasks, blobs


class Upgrade:
    """Brings ``past`` into today's form, and holds what only the earlier formats have."""

    def __init__(self, past: Past, folder: str) -> None:
        self.past, self.folder = past, folder
        self._periods: list[list[float]] = []  # in which the runs before format 4 worked
        self._items: dict[str, list[tuple[records.Add, records.Items]]] = {}  # of formats 1 and 2, by their map's key
        self._forgotten: dict[str, set[int]] = {}  # indexes of those
        self._read()
        for stored in past.finished.values():
            if not stored.run.has_fingerprints and not stored.is_kept:
                stored.basis = NO_BASIS
            if stored.children is not None and not stored.run.observes:
                with contextlib.suppress(Exception):  # they are refused by name when the task is to be reused
                    added = added_tasks.unpack(records.fetch(folder, stored.children))
                    entries = [old_children.entry(each, stored.run, past.home) for each in added.entries]
                    stored.children = blobs.as_bytes(added_tasks.pack(added._replace(entries=entries)))

    def _read(self) -> None:
        run = records.Run(0, "", "", format=records.FORMAT_VERSION)
        for task, record in records.JournalReader(self.folder):
            if isinstance(record, records.Run):
                run = record
                self._periods += [] if run.observes else [[run.time, run.time]]
            elif isinstance(record, records.End) and record.state == "done" and not run.observes:
                self._periods[-1][1] = record.end
            elif isinstance(record, records.Items) and task and not run.has_fingerprints:
                self._items.setdefault(task.key, []).append((task, record))
            elif isinstance(record, records.Forget):
                for key in record.keys:
                    self._items.pop(key, None)
                for key, indexes in record.old_items.items():
                    self._forgotten.setdefault(key, set()).update(indexes)

    def commands(self, commands: Sequence[tuple[Task, Stored | None]], words: Words) -> None:
        """Give each old record of a command its parts as they are now."""
        files = OldFiles(words, self.past, self._periods)
        for task, stored in commands:
            if stored is not None and not stored.run.observes:
                stored.present = files.basis(task, stored)

    def maps_called(self, key: str) -> list[records.Add]:
        return [add for add, _ in self._items.get(key, ())]

    def items_by_index(self, key: str) -> dict[int, tuple[records.Items, int]]:
        """The record of each finished item of a map of format 1 or 2, and its position there."""
        found = {}
        for _, record in self._items.get(key, ()):
            found.update({index: (record, at) for at, index in enumerate(record.indexes) if record.sizes[at]})
        for index in self._forgotten.get(key, ()):
            found.pop(index, None)
        return found
