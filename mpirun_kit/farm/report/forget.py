"""Makes the next run repeat chosen tasks."""

import contextlib
import re
import time
from collections.abc import Sequence

from mpirun_kit.errors import InvalidValue, choices
from mpirun_kit.farm.report.history import History, Item, items_of, replay
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.journal import Journal
from mpirun_kit.farm.tasks.graph import reached


def forget(folder: str, names: Sequence[str]) -> list[str]:
    """Return the names of the last run's tasks and items that have one of the names, or came after one that has."""
    history = replay(folder)
    chosen: set[int] = set()
    items: dict[int, dict[int, Item]] = {}
    for name in names:
        if found := _tasks_called(history, name):
            chosen.update(found)
        else:
            for number, item in _items_called(history, name):
                items.setdefault(number, {})[item.position] = item
    rows = [history.rows[number] for number in sorted(_with_later_tasks(history, chosen))]
    shown = [row.short_name for row in rows]
    shown += [item.name for number, own in items.items() if number not in chosen for item in own.values()]
    items |= {row.add.id: {item.position: item for item in items_of(history, row)} for row in rows if row.items}
    with contextlib.closing(Journal(folder, starts_run=False)) as journal:
        record = records.Forget(time.time(), [key for row in rows for key in (row.add.key, row.add.was) if key])
        for number, own in items.items():
            key = history.rows[number].add.key
            record.items[key] = journal.keep(b"".join(item.digest for item in own.values()))
            if not any(item.digest for item in own.values()):
                record.old_items[key] = list(own)
        journal.write(record)
        journal.flush()
    return shown


def _with_later_tasks(history: History, chosen: set[int]) -> set[int]:
    later: dict[int, list[int]] = {}
    for number, row in history.rows.items():
        for before in (*row.add.after, row.add.parent):
            later.setdefault(before, []).append(number)
    return set(reached(chosen, lambda number: later.get(number, ())))


def _tasks_called(history: History, name: str) -> list[int]:
    """The ids of the tasks with that name. A function's or program's stands for all its tasks."""
    rows = history.called(name) or [row for row in history.rows.values() if row.kind in (name, f"map({name})")]
    return [row.add.id for row in rows]


def _items_called(history: History, name: str) -> list[tuple[int, Item]]:
    indexed = re.fullmatch(r"(.+)\[(\d+)\]", name)
    found = [
        (row.add.id, item)
        for row in history.maps
        for item in items_of(history, row)
        if item.name == name or (indexed and (row.name, item.position) == (indexed[1], int(indexed[2])))
    ]
    if not found:
        kinds = list({row.kind for row in history.rows.values()})[:30]
        raise InvalidValue(
            f"The last run in {history.folder} has no task {name!r}, so nothing was forgotten. Give a line's number, "
            f"a name from 'mpirun-kit status --csv', or a function or program. {choices(name, kinds)}"
        )
    return found
