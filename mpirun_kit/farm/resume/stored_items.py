"""Finds the stored results of a map's items, on the thread that reads the map's input."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from mpirun_kit.farm.resume import digests
from mpirun_kit.farm.resume.earlier_runs import FORGOTTEN, Past
from mpirun_kit.farm.resume.fingerprint import Basis, Fingerprint, difference
from mpirun_kit.farm.state.records import Data, Forget, Items
from mpirun_kit.farm.wire import blobs, pickles, sent_mail
from mpirun_kit.farm.wire.blobs import Packed

if TYPE_CHECKING:
    from mpirun_kit.farm.legacy.old_keys import OldItems

Fetch = Callable[[Data], Packed]
Entry = tuple[int, Items, int]  # the number of a basis, a record, and a position in that


class EarlierItems(NamedTuple):
    """What earlier runs have for some items, by position.

    Those in ``kept`` were made under another fingerprint, and are stored again.
    ``reasons`` counts those that run again.
    """

    values: dict[int, Packed]
    kept: set[int]
    reasons: collections.Counter[str]


def split(data: Packed) -> list[bytes]:
    """Digests that lie end to end."""
    whole = pickles.as_bytes(data)
    return [whole[start : start + digests.SIZE] for start in range(0, len(whole), digests.SIZE)]


class ItemValues:
    """Reads items' results, and remembers the last few records."""

    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self._recent: dict[int, list[Packed]] = {}

    def of(self, record: Items, position: int) -> Packed:
        """Raises ValueError if the results file no longer holds it."""
        if id(record) not in self._recent:
            if len(self._recent) > 64:
                self._recent.clear()
            self._recent[id(record)] = self._read(record)
        return self._recent[id(record)][position]

    def _read(self, record: Items) -> list[Packed]:
        values = self._fetch(record.values)
        if len(record.sizes) == 1:
            return [values]
        whole = pickles.as_bytes(values)
        ends = itertools.pairwise(itertools.accumulate(record.sizes, initial=0))
        return [whole[a:b] if b - a < blobs.LARGE else blobs.packed_from([whole[a:b]]) for a, b in ends]


class ItemPool:
    """The stored items of all maps of one function, by the digest of their arguments. Each is given out once."""

    def __init__(self, past: Past, key: str, fetch: Fetch) -> None:
        self.values = ItemValues(fetch)
        self.forgotten: set[bytes] = set()
        self._entries: dict[bytes, Entry] = {}
        self._repeats: dict[bytes, list[tuple[tuple[int, int], Entry]]] = {}  # of items with the same arguments
        self._maps: dict[int, int] = {}  # for each record, which call of ``map`` it is from
        for add, record in past.items.get(key, ()):
            try:
                if isinstance(record, Forget):
                    self._forget(split(fetch(record.items[add.key])))
                else:
                    self._maps[id(record)] = int(add.key.rpartition("#")[2])
                    self._add(add.basis, record, split(fetch(record.digests)))
            except ValueError:  # the results file is damaged, so these are made again
                continue
        for repeats in self._repeats.values():
            repeats.sort(key=lambda repeat: repeat[0], reverse=True)

    def __bool__(self) -> bool:
        return bool(self._entries or self.forgotten)

    def _add(self, basis: int, record: Items, keys: list[bytes]) -> None:
        for position, key in enumerate(keys):
            if record.sizes[position]:
                entry = basis, record, position
                earlier = self._entries.get(key)
                self._entries[key] = entry
                if earlier is not None and earlier[0] == basis:
                    self._repeats.setdefault(key, [self._in_order(earlier)]).append(self._in_order(entry))
                elif earlier is not None:
                    self._repeats.pop(key, None)

    def _in_order(self, entry: Entry) -> tuple[tuple[int, int], Entry]:
        _, record, position = entry
        return (self._maps[id(record)], record.indexes[position]), entry

    def _forget(self, keys: list[bytes]) -> None:
        for key in keys:
            self._entries.pop(key, None)
            self._repeats.pop(key, None)
        self.forgotten.update(keys)

    def take(self, key: bytes) -> Entry | None:
        if repeats := self._repeats.get(key):
            entry = repeats.pop()[1]
            if not repeats:
                del self._entries[key]
            return entry
        return self._entries.pop(key, None)


class StoredItems:
    """Decides which items of one map are reused."""

    def __init__(self, past: Past, pool: ItemPool, basis: Basis, keep_done: bool, old: OldItems | None) -> None:
        self._past = past
        self._pool = pool
        self._basis = basis
        self._keep_done = keep_done
        self._old = old
        self._differences: dict[int, str] = {}

    def find(self, first: int, keys: list[bytes], old_keys: list[bytes]) -> EarlierItems | None:
        if not self._pool and self._old is None:
            return None
        found = EarlierItems({}, set(), collections.Counter())
        for position, key in enumerate(keys):
            why = ""
            while position not in found.values and (entry := self._pool.take(key)) is not None:
                why = self._try(entry, position, found)
            if not why and position not in found.values:
                if key in self._pool.forgotten:
                    why = FORGOTTEN
                elif self._old is not None and (old := self._old.take(first + position, old_keys[position])):
                    why = self._try((-1, *old), position, found)
            if why:
                found.reasons[why] += 1
        return found

    def _try(self, entry: Entry, position: int, found: EarlierItems) -> str:
        """Take a stored result, or say why not."""
        basis, record, at = entry
        if basis not in self._differences:
            old = self._past.bases.get(basis, {})
            self._differences[basis] = difference(Fingerprint(old), Fingerprint(self._basis.parts))
        if self._differences[basis] and not self._keep_done:
            return self._differences[basis]
        try:
            value = self._pool.values.of(record, at)
        except ValueError as error:
            return str(error)
        if why := pickles.why_unreadable(value) or sent_mail.objection(value):
            return why
        found.values[position] = value
        if self._differences[basis] or basis < 0:
            found.kept.add(position)
        return ""
