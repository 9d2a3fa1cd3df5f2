"""Keeps an actor from hearing a message twice when a task runs twice."""

from array import array
from collections.abc import Sequence

from mpirun_kit.farm.wire.blobs import Packed


class Heard:
    """What one actor has heard from one task or item, as a hash of each message.

    A later attempt must say the same again, which is then dropped.
    """

    def __init__(self) -> None:
        self._hashes = array("q")
        self._said: dict[int, int] = {}  # how many messages each attempt has sent
        self._differs = False

    def repeated(self, attempt: int, letters: Sequence[Packed]) -> int:
        """How many of these, from the first, the actor has already."""
        start = self._said.get(attempt, 0)
        self._said[attempt] = start + len(letters)
        hashes = array("q", map(hash, letters))
        known = self._hashes[start : start + len(letters)]
        self._differs = self._differs or known != hashes[: len(known)]
        self._hashes.extend(hashes[len(known) :])
        return 0 if self._differs else len(known)

    def is_all_from(self, attempt: int) -> bool:
        """Whether the actor has heard just what this attempt said."""
        return not self._differs and self._said.get(attempt, 0) == len(self._hashes)
