"""Makes the next run repeat chosen tasks."""

import contextlib
import time
from collections.abc import Sequence

from mpirun_kit.errors import InvalidValue, choices
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.history import History, Row, replay
from mpirun_kit.farm.state.journal import Journal


def forget(folder: str, names: Sequence[str]) -> list[Row]:
    """Return the tasks of the last run that have one of the names, or came after one that has."""
    history = replay(folder)
    chosen = {number for name in names for number in _called(history, name)}
    later: dict[int, list[int]] = {}
    for number, row in history.rows.items():
        for before in (*row.add.after, row.add.parent):
            later.setdefault(before, []).append(number)
    todo = list(chosen)
    while todo:
        new = set(later.pop(todo.pop(), ())) - chosen
        chosen |= new
        todo += new
    rows = [history.rows[number] for number in sorted(chosen)]
    with contextlib.closing(Journal(folder, starts_run=False)) as journal:
        journal.write(records.Forget(time.time(), [row.add.key for row in rows]))
        journal.flush()
    return rows


def _called(history: History, name: str) -> list[int]:
    """A function's or program's name stands for all its tasks."""
    rows = history.rows.items()
    found = [number for number, row in rows if row.is_called(name)] or [n for n, row in rows if row.kind == name]
    if not found:
        kinds = list({row.kind for row in history.rows.values()})[:30]
        raise InvalidValue(
            f"The last run in {history.folder} has no task {name!r}, so nothing was forgotten. Give a line's number, "
            f"a name from 'mpirun-kit status --csv', or a function or program. {choices(name, kinds)}"
        )
    return found
