"""Reads finished results from a state folder without their script, or makes the next run repeat some."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mpirun_kit.errors import InvalidValue, StateError, choices
from mpirun_kit.farm.maps.stored_items import Differences, ItemPool, StoredItem
from mpirun_kit.farm.report import history as histories
from mpirun_kit.farm.report.history import History, Item, Row, items_of, replay
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.fingerprint import Basis
from mpirun_kit.farm.state.journal import Journal
from mpirun_kit.farm.state.past import Past, pool_of
from mpirun_kit.farm.tasks.ready_queue import reached
from mpirun_kit.farm.upgrade.step import Upgrade
from mpirun_kit.farm.wire import attachments, blobs
from mpirun_kit.farm.wire.blobs import Packed
from mpirun_kit.farm.wire.messages import WAIT


class StoredResult:
    """A finished task or item of a map. ``value`` is unpickled when it is first asked for."""

    def __init__(self, name: str, key: str, read: Callable[[], Packed | None]) -> None:
        self.name = name
        self.key = key
        self._read = read

    @functools.cached_property
    def value(self) -> Any:
        try:
            packed = self._read()
            return None if packed is None else blobs.loads(packed)
        except Exception as error:
            raise StateError(f"The stored result of {self.name} cannot be read here: {error!r}") from error

    def __iter__(self) -> Iterator[Any]:
        return iter((self.name, self.key, self.value))

    def __repr__(self) -> str:
        return f"<result of {self.name}>"


def results(state: str | os.PathLike[str]) -> list[StoredResult]:
    """The finished tasks and items of the last run, in the order that they were added, whichever run did them."""
    return list(_ResultReader(histories.replay(os.path.abspath(state))))


class _ResultReader:
    """Joins a run's tasks to what is stored for them."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._fetch = functools.partial(records.fetch, history.folder)
        self._past = Past()
        self._past.read(records.JournalReader(history.folder))
        self._upgrade = Upgrade(self._past, history.folder) if self._past.needs_upgrade else None
        self._pools: dict[str, ItemPool] = {}
        self._children: dict[int, list[Row]] = {}
        for row in history.rows.values():
            self._children.setdefault(row.add.parent, []).append(row)

    def __iter__(self) -> Iterator[StoredResult]:
        for row in self._history.rows.values():
            if row.items is not None:
                yield from self._items(row)
            elif row.state == "done" and not (row.add.line and row.name == WAIT) and (source := self._source(row)):
                key = row.name if row.add.has_own_key else row.add.key
                yield StoredResult(row.name, key, functools.partial(self._value, source))

    def _source(self, row: Row) -> Row | None:
        """The task that holds this one's result, if that has finished: a parent may return a child."""
        while (stored := self._past.finished.get(row.add.key)) is not None and row.state == "done":
            try:
                forward = None if stored.children is None else attachments.forward_of(self._fetch(stored.children))
            except ValueError:
                return None
            if forward is None:
                return row
            if forward >= len(children := self._children.get(row.add.id, [])):
                return None
            row = children[forward]
        return None

    def _value(self, row: Row) -> Packed | None:
        stored = self._past.finished[row.add.key]
        if stored.value is not None:
            return self._fetch(stored.value)
        return attachments.ZERO if row.add.line or row.add.is_command else None

    def _items(self, row: Row) -> Iterator[StoredResult]:
        key = pool_of(row.add.key)
        if key not in self._pools:
            self._pools[key] = ItemPool(self._past, key, self._fetch)
        pool = self._pools[key]
        old = self._upgrade.items_by_index(row.add.key) if self._upgrade else {}
        differences = Differences(self._past, Basis(self._past.bases.get(row.add.basis, {})))

        def is_own(entry: StoredItem) -> bool:
            return entry.basis == row.add.basis or differences.holds(entry)

        done = histories.finished_items(self._history, row)
        for item in histories.items_of(self._history, row):
            entry = pool.take(item.digest, is_own) if item.position in done else None
            if entry := entry or old.get(item.position):
                read = functools.partial(pool.values.of, entry.record, entry.position)
                yield StoredResult(item.name, f"{row.name}[{item.position}]", read)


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
