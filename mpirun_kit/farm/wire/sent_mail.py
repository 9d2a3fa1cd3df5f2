"""The messages that a task sent to actors, as they are stored with its result.

They follow the result's pickle, where an unpickler does not look: their own pickle, its length, and a mark.
"""

import pickle

from mpirun_kit.farm.wire.blobs import Packed, Parts, as_bytes

Letters = list[tuple[str, bytes]]  # each actor's name, and a message's pickle

_MARK = b"\0mail"  # a pickle ends with a full stop
_LENGTH = 8
_MOST_BYTES = 16 << 20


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
