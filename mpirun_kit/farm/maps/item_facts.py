"""What the journal holds of a batch of a map's items: their arguments if all are short, or else digests and names."""

from __future__ import annotations

import contextlib
import functools
import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import msgpack

from mpirun_kit.farm.functions import digests, pickles
from mpirun_kit.farm.functions.reach import Reach
from mpirun_kit.farm.tasks import requests

Arguments = tuple[Any, ...]
_SHORT_TEXT = requests.SHORT - 2  # characters, so that the journal holds no more of a text than a name shows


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
