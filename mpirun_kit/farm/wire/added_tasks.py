"""The tasks that a task added, as they travel and are stored with its result.

The stored form is the pickle of ``(Python's version, forward, entries)``, where each entry is a plain tuple of the
fields of ``AddedTask``. It holds no pickle of users' code that is not itself bytes, so the coordinator may read it.
"""

import pickle
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpirun_kit.farm.wire import blobs

ZERO = pickle.dumps(0, 5)  # the result of a command
REFUSED = "refused"  # in place of a kind: the payload is the fields of a Fault


class AddedTask(NamedTuple):
    """A child or a follow-on."""

    kind: str
    name: str
    payload: Any
    options: dict[str, Any]  # by the names of the fields of Options; those left out have their defaults
    after: list[int]  # the numbers of earlier entries
    inputs: int  # how many of those, from the first, are among its arguments
    follows: bool
    key: str | None
    shown: str  # its name, with its short arguments


class AddedTasks(NamedTuple):
    """All that one task added."""

    forward: int | None  # the entry whose result the task returned as its own
    entries: Sequence[tuple[Any, ...]]


def pack_tasks(children: AddedTasks) -> blobs.Packed:
    file = blobs.Writer(borrow=True)
    pickle.Pickler(file, 5).dump((sys.version_info[:2], children.forward, list(map(tuple, children.entries))))
    return file.result()


def unpack_tasks(packed: blobs.Packed) -> AddedTasks:
    version, forward, entries = blobs.loads(packed)
    if version != sys.version_info[:2]:
        raise ValueError("the tasks that it added were stored by another version of Python")
    return AddedTasks(forward, entries)


def forward_of(packed: blobs.Packed) -> int | None:
    """The ``forward`` of stored tasks, which any version of Python may read."""
    forward: int | None = blobs.loads(packed)[1]
    return forward
