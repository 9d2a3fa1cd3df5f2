"""What the journal holds of a map's items, and how their results are found, on the thread that reads the input."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct, msgpack, structs

from mpirun_kit.farm.functions import digests, pickles
from mpirun_kit.farm.functions.reach import Reach
from mpirun_kit.farm.state.fingerprint import Basis, Fingerprint, difference
from mpirun_kit.farm.state.past import FORGOTTEN, Past, StoredMap
from mpirun_kit.farm.state.records import Add, Data, Items, More, Trace, rows_of
from mpirun_kit.farm.tasks import requests
from mpirun_kit.farm.wire import attachments, blobs
from mpirun_kit.farm.wire.blobs import Packed

if TYPE_CHECKING:
    from mpirun_kit.farm.state.file_index import Disk

Arguments = tuple[Any, ...]
_SHORT_TEXT = requests.SHORT - 2  # characters, so that the journal holds no more of a text than a name shows

Fetch = Callable[[Data], Packed]
NewLook = Callable[[], tuple["Disk", Callable[[Trace], str]]]  # and what says why a trace does not hold
_SHORT_PICKLE = 18  # bytes of a pickle, which are too few for a class, a case's folder or mail


class ItemFacts:
    """What the journal is to hold of some items, in order."""

    def __init__(self) -> None:
        self.digests: list[bytes] = []
        self.names: list[str] = []
        self.arguments = b""
        self.template = ""

    def packed_names(self) -> bytes:
        return zlib.compress("\n".join(self.names).encode(errors="backslashreplace"), 1)


class ItemDescriber:
    """Fills ``ItemFacts``. ``digest`` is for an item that is not all small atoms."""

    def __init__(
        self, name: str, function: Any, digest: Callable[[Arguments, Reach], bytes], is_resuming: bool
    ) -> None:
        self._show = functools.partial(requests.shown_call, name, function, kwargs={})
        self._digest, self._is_resuming = digest, is_resuming
        self.listener: Callable[[Sequence[Arguments]], object] = lambda _: None  # hears each item of a resumed map

    def add_other(self, before: list[Arguments], args: Arguments, reach: Reach, facts: ItemFacts) -> None:
        """Describe an item that is not all atoms, and first those ``before`` it, which have waited unchanged."""
        self._add_atoms(before[len(facts.digests) :], facts)
        facts.digests.append(self._digest(args, reach))
        facts.names.append(self._show(args))
        self.listener([args])

    def finish(self, rows: list[Arguments], facts: ItemFacts) -> None:
        template = self._show((_Placeholder(),) * len(rows[0])) if not facts.digests else ""
        is_short = template and pickles.small(list(itertools.chain.from_iterable(rows)), _SHORT_TEXT)
        if is_short and template.count("\0") == len(rows[0]):
            with contextlib.suppress(TypeError, OverflowError, UnicodeError):  # MessagePack has no such number or text
                facts.arguments = msgpack.encode(rows)
                facts.template = template.replace("%", "%%").replace("\0", "%r")
        if self._is_resuming or not facts.arguments:
            self._add_atoms(rows[len(facts.digests) :], facts)

    def _add_atoms(self, rows: list[Arguments], facts: ItemFacts) -> None:
        facts.digests += map(digests.atoms_digest, rows)
        if not facts.arguments:
            facts.names += map(self._show, rows)
        self.listener(rows)


class _Placeholder(int):
    """A number that is shown as a NUL, which no ``repr`` holds."""

    def __str__(self) -> str:
        return "\0"


class StoredItem(Struct, gc=False):
    """The stored result of one item."""

    basis: int
    call: int  # which call of ``map`` made it. It is 0 if all such calls of its run had the same basis
    number: int  # of that call
    record: Items
    position: int

    @property
    def order(self) -> tuple[int, int]:
        return self.number, self.record.indexes[self.position]


class EarlierItems(NamedTuple):
    """What earlier runs have for some items, by position.

    Those in ``kept`` were made under another fingerprint, and are stored again.
    ``reasons`` counts those that run again.
    """

    values: dict[int, Packed]
    kept: set[int]
    reasons: collections.Counter[str]
    traces: dict[int, Trace]
    letters: dict[int, attachments.Letters]
    disk: Disk | None


def split(data: Packed) -> list[bytes]:
    """Digests that lie end to end."""
    whole = blobs.as_bytes(data)
    return [whole[start : start + digests.SIZE] for start in range(0, len(whole), digests.SIZE)]


def digests_of(more: More, fetch: Fetch) -> list[bytes]:
    """The digests of the items that were read. They are empty if the results file is damaged, or holds none."""
    with contextlib.suppress(ValueError):
        if more.arguments is not None:
            return list(map(digests.atoms_digest, rows_of(fetch(more.arguments))))
        if more.digests is not None:
            return split(fetch(more.digests))
    return [b""] * more.count


class ItemValues:
    """Reads items' results, and remembers the last few records."""

    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self._recent: dict[int, list[Packed]] = {}

    def of(self, record: Items, position: int) -> Packed:
        """One item's result. Raises ValueError if the results file no longer holds it."""
        if len(record.sizes) == 1:
            return self._fetch(record.values)
        if id(record) not in self._recent:
            if len(self._recent) > 64:
                self._recent.clear()
            self._recent[id(record)] = self._read(record)
        return self._recent[id(record)][position]

    def _read(self, record: Items) -> list[Packed]:
        whole = blobs.as_bytes(self._fetch(record.values))
        ends = itertools.pairwise(itertools.accumulate(record.sizes, initial=0))
        return [whole[a:b] if b - a < blobs.LARGE else blobs.packed_from([whole[a:b]]) for a, b in ends]


class ItemPool:
    """The stored items of all maps whose functions have one name, by the digest of their arguments.

    Each is given out once. Maps of one run may have the same items under different bases, as two lambdas do.
    """

    def __init__(self, past: Past, key: str, fetch: Fetch) -> None:
        self.values = ItemValues(fetch)
        self.forgotten: set[bytes] = set()
        self._entries: dict[bytes, StoredItem] = {}
        # Items with the same arguments, by basis and call. The last of each list is the first in order.
        self._repeats: dict[bytes, dict[tuple[int, int], list[StoredItem]]] = {}
        for each in past.maps.get(key, ()):
            if not isinstance(each, StoredMap):
                with contextlib.suppress(ValueError):
                    self._forget(split(fetch(each)))
            elif each.made:
                self._add(each, [key for more in each.read for key in digests_of(more, fetch)])
        for groups in self._repeats.values():
            for entries in groups.values():
                entries.sort(key=lambda entry: entry.order, reverse=True)

    def __bool__(self) -> bool:
        return bool(self._entries or self._repeats or self.forgotten)

    def _add(self, stored: StoredMap, keys: list[bytes]) -> None:
        """Enter a map's results. They take the place of an earlier run's, where that had other bases."""
        basis, number = stored.add.basis, number_of(stored.add)
        call = number if len(stored.bases) > 1 else 0
        for record in stored.made:
            for position, index in enumerate(record.indexes):
                if record.sizes[position] and index < len(keys) and (key := keys[index]):
                    entry = StoredItem(basis, call, number, record, position)
                    if key in self._entries or key in self._repeats:
                        self._add_repeat(key, entry, stored.bases)
                    else:
                        self._entries[key] = entry

    def _add_repeat(self, key: bytes, entry: StoredItem, bases: set[int]) -> None:
        if first := self._entries.pop(key, None):
            self._repeats[key] = {(first.basis, first.call): [first]}
        groups = self._repeats[key] = {kind: each for kind, each in self._repeats[key].items() if kind[0] in bases}
        groups.setdefault((entry.basis, entry.call), []).append(entry)

    def _forget(self, keys: list[bytes]) -> None:
        for key in keys:
            self._entries.pop(key, None)
            self._repeats.pop(key, None)
        self.forgotten.update(keys)

    def take(self, key: bytes, is_wanted: Callable[[StoredItem], bool]) -> StoredItem | None:
        if (only := self._entries.get(key)) is not None:
            return self._entries.pop(key) if is_wanted(only) else None
        wanted = [entries for entries in self._repeats.get(key, {}).values() if entries and is_wanted(entries[-1])]
        return min(wanted, key=lambda entries: entries[-1].order).pop() if wanted else None

    def first(self, key: bytes) -> StoredItem | None:
        repeated = (entries[-1] for entries in self._repeats.get(key, {}).values() if entries)
        return self._entries.get(key) or next(repeated, None)


def _trace_of(entry: StoredItem) -> Trace | None:
    own, common = entry.record.traces.get(entry.position), entry.record.traces.get(-1)
    if own is None or common is None:
        return own or common
    return structs.replace(own, used=own.used + common.used, variables=own.variables or common.variables)


def number_of(add: Add) -> int:
    return int(add.key.rpartition("#")[2])


class Differences(dict[int, str]):
    """Why results that were made under each stored basis do not hold ``now``. Nothing, where they do."""

    def __init__(self, past: Past, now: Basis) -> None:
        self._bases = past.bases
        self._now = now

    def __missing__(self, basis: int) -> str:
        old = self._bases.get(basis, {})
        return self.setdefault(basis, difference(Fingerprint(old), Fingerprint(self._now.parts)))

    def holds(self, entry: StoredItem) -> bool:
        return not self[entry.basis]


class StoredItems:
    """Decides which items of one map are reused."""

    def __init__(self, past: Past, pool: ItemPool, basis: Basis, number: int, keep_done: bool, judge: NewLook) -> None:
        self._past, self._judge = past, judge
        self._pool = pool
        self._number = number
        self._keep_done = keep_done
        self.differences = Differences(past, basis)
        self.has_any = bool(pool)
        self.by_index: dict[int, StoredItem] = {}  # results that the upgrade step has found to hold

    def find(self, first: int, keys: list[bytes]) -> EarlierItems | None:
        if not self.has_any:
            return None
        disk, self._objection = self._judge()
        found = EarlierItems({}, set(), collections.Counter(), {}, {}, disk)
        for position, key in enumerate(keys):
            why = ""
            while position not in found.values and (entry := self._take(key)) is not None:
                refusal = self._try(entry, position, found)
                why = refusal and (why or refusal)
            if not why and position not in found.values and (entry := self._pool.first(key)) is not None:
                why = self.differences[entry.basis]
            if not why and position not in found.values:
                if key in self._pool.forgotten:
                    why = FORGOTTEN
                elif entry := self.by_index.pop(first + position, None):
                    why = self._try(entry, position, found, is_kept=True)
            if why:
                found.reasons[why] += 1
        return found

    def _take(self, key: bytes) -> StoredItem | None:
        """``keep_done`` takes what this same map made under another basis, and never another map's result."""
        entry = self._pool.take(key, self.differences.holds)
        if entry is None and self._keep_done:
            return self._pool.take(key, lambda each: each.call in (0, self._number))
        return entry

    def _objection_to(self, value: Packed) -> str:
        return pickles.why_unreadable(value) or attachments.objection_to_mail(value) or self._past.names_old_home(value)

    def _try(self, entry: StoredItem, position: int, found: EarlierItems, is_kept: bool = False) -> str:
        """Take a stored result, or say why not."""
        try:
            value = self._pool.values.of(entry.record, entry.position)
        except ValueError as error:
            return str(error)
        is_plain = len(value) <= _SHORT_PICKLE
        if not is_plain and (why := self._objection_to(value)):
            return why
        why = ""
        if (trace := _trace_of(entry)) is not None:
            if (why := self._objection(trace)) and not self._keep_done:
                return why
            found.traces[position] = trace
        found.values[position] = value
        if not is_plain and (letters := attachments.letters_of(value)):
            found.letters[position] = letters
        if is_kept or why or self.differences[entry.basis]:
            found.kept.add(position)
        return ""
