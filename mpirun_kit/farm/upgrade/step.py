"""The upgrade step. It runs on a folder that earlier releases have used, before the coordinator sees any of it.

What can be translated at once is. A record's digests can only be compared with the script's live values, so that is
done as each task is added, and leaves in ``OldResult`` what the judge is to know.
"""

import contextlib
import math
from collections.abc import Sequence

from msgspec import structs

from mpirun_kit.farm.maps.stored_items import StoredItem
from mpirun_kit.farm.resume.words import Words
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.past import Past, Stored
from mpirun_kit.farm.tasks.tasks import Task
from mpirun_kit.farm.upgrade import old_children
from mpirun_kit.farm.upgrade.old_files import OldFiles, void_overwritten
from mpirun_kit.farm.upgrade.old_results import NO_BASIS, WITH_FINGERPRINTS, WITH_TRACES, OldResult
from mpirun_kit.farm.wire import added_tasks, blobs
from mpirun_kit.units import printable


class Upgrade:
    """Brings ``past`` into today's form, and holds what only the earlier formats have."""

    def __init__(self, past: Past, folder: str) -> None:
        self.past, self.folder = past, folder
        self._periods: list[list[float]] = []  # in which the runs before format 4 worked
        self._items: dict[str, list[tuple[records.Add, records.Items]]] = {}  # of formats 1 and 2, by their map's key
        self._forgotten: dict[str, set[int]] = {}  # indexes of those
        self._kept: dict[str, int] = {}  # by key: where a later run last gave a result its own fingerprint
        self._read()
        for key, stored in past.finished.items():
            if stored.run.format < WITH_TRACES:
                past.finished[key] = self._translated(OldResult(*structs.astuple(stored)))
        if any(past.lacked.values()):
            void_overwritten(past, folder, self._kept)

    def _translated(self, old: OldResult) -> OldResult:
        if old.run.format < WITH_FINGERPRINTS and old.add.key not in self._kept:
            old.basis = NO_BASIS
            if old.add.key.startswith("wait_for("):  # nothing says which attempt at its producer it had followed
                old.since = math.inf
        if old.children is not None:
            with contextlib.suppress(Exception):  # they are refused by name when the task is to be reused
                added = added_tasks.unpack_tasks(records.fetch(self.folder, old.children))
                entries = [old_children.child_entry(each, old.run, self.past.home) for each in added.entries]
                old.children = blobs.as_bytes(added_tasks.pack_tasks(added._replace(entries=entries)))
        if not old.run.home:  # format 1 did not record it
            old.run = structs.replace(old.run, home=printable(self.past.home))
        return old

    def _read(self) -> None:
        run = records.Run(0, "", "", format=records.FORMAT_VERSION)
        homes = set()  # only these formats ran a task again for a path in the folder where the case had been
        for position, (task, record) in enumerate(records.JournalReader(self.folder), 1):
            if isinstance(record, records.Run):
                run = record
                self._periods += [[run.time, run.time]] if run.format < WITH_TRACES else []
                if run.format >= WITH_FINGERPRINTS:
                    homes.add(run.home)
            elif isinstance(record, records.End) and record.state == "done" and run.format < WITH_TRACES:
                self._periods[-1][1] = record.end
            elif isinstance(record, records.Keep) and task:
                self._kept[task.key] = position
            elif isinstance(record, records.Items) and task and run.format < WITH_FINGERPRINTS:
                self._items.setdefault(task.key, []).append((task, record))
            elif isinstance(record, records.Forget):
                for key in record.keys:
                    self._items.pop(key, None)
                for key, indexes in record.old_items.items():
                    self._forgotten.setdefault(key, set()).update(indexes)
        self.past.old_homes &= homes

    def commands(self, commands: Sequence[tuple[Task, Stored | None]], words: Words) -> None:
        """Give each old record of a command its parts as they are now."""
        files = OldFiles(words, self.past, self._periods)
        for task, stored in commands:
            if isinstance(stored, OldResult):
                stored.present = files.basis(task, stored)

    def maps_called(self, key: str) -> list[records.Add]:
        return [add for add, _ in self._items.get(key, ())]

    def items_by_index(self, key: str) -> dict[int, StoredItem]:
        """The finished items of a map of format 1 or 2."""
        found = {}
        for _, record in self._items.get(key, ()):
            made = ((at, index) for at, index in enumerate(record.indexes) if record.sizes[at])
            found.update({index: StoredItem(NO_BASIS, 0, 0, record, at) for at, index in made})
        for index in self._forgotten.get(key, ()):
            found.pop(index, None)
        return found
