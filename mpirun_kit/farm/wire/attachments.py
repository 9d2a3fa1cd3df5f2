"""What travels and is stored with a task's result: the tasks that it added, and the messages that it sent to actors.

The stored form is the pickle of ``(Python's version, forward, entries)``, where each entry is a plain tuple of the
fields of ``AddedTask``. It holds no pickle of users' code that is not itself bytes, so the coordinator may read it.

They follow the result's pickle, where an unpickler does not look: their own pickle, its length, and a mark.
"""

import pickle
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpirun_kit.farm.wire import blobs
from mpirun_kit.farm.wire.blobs import Packed, Parts, as_bytes

ZERO = pickle.dumps(0, 5)  # the result of a command
REFUSED = "refused"  # in place of a kind: the payload is the fields of a Fault

Letters = list[tuple[str, bytes]]  # each actor's name, and a message's pickle

_MARK = b"\0mail"  # a pickle ends with a full stop
_LENGTH = 8
_MOST_BYTES = 16 << 20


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


class SentMail:
    """Collects one task's messages. Those of a task that waited for an actor cannot be sent again without it."""

    def __init__(self) -> None:
        self._letters: Letters | None = []
        self._size = 0

    def add(self, actor: str, letter: Packed, is_answered: bool) -> None:
        self._size += len(letter)
        if is_answered or self._size > _MOST_BYTES:
            self._letters = None
        elif self._letters is not None:
            self._letters.append((actor, as_bytes(letter)))

    def attached_to(self, result: Packed) -> Packed:
        packed = pickle.dumps(self._letters, 5)
        trailer = packed + len(packed).to_bytes(_LENGTH, "big") + _MARK
        return result + trailer if isinstance(result, bytes) else Parts((*result.pieces, trailer))


def letters_of(result: Packed) -> Letters | None:
    """The messages that are stored with a result, or None if they cannot be sent again."""
    if isinstance(result, bytes):
        last = result
    else:
        piece = result.pieces[-1]
        last = piece if isinstance(piece, bytes) else piece.data  # type: ignore[assignment]
    if last[-len(_MARK) :] != _MARK:
        return []
    end = len(last) - len(_MARK) - _LENGTH
    letters: Letters | None = pickle.loads(last[end - int.from_bytes(last[end : end + _LENGTH], "big") : end])
    return letters


def objection_to_mail(result: Packed) -> str:
    """Why its mail keeps a result from being reused, if it does."""
    if letters_of(result) is not None:
        return ""
    return "an actor starts afresh, and it asked one, stopped one, or sent one over 16 MB"
