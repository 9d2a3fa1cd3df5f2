"""The digests and the names of a map's items, for a farm with a state folder."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mpirun_kit.farm import requests
from mpirun_kit.farm.resume import digests
from mpirun_kit.farm.resume.reach import Reach

if TYPE_CHECKING:
    from mpirun_kit.farm.legacy.old_keys import OldItems

Arguments = tuple[Any, ...]


class ItemFacts:
    """What is recorded of some items, in order. ``old_digests`` are those of formats 1 and 2, if any are stored."""

    def __init__(self) -> None:
        self.digests: list[bytes] = []
        self.old_digests: list[bytes] = []
        self.names: list[str] = []

    def packed_names(self) -> bytes:
        return zlib.compress("\n".join(self.names).encode(errors="backslashreplace"), 1) if self.names else b""


class ItemDescriber:
    """Adds to ``ItemFacts``. ``digest`` is for an item that is not all small atoms."""

    def __init__(
        self, name: str, function: Any, digest: Callable[[Arguments, Reach], bytes], old: OldItems | None
    ) -> None:
        self._show = functools.partial(requests.shown_call, name, function, kwargs={})
        self._digest = digest
        self._old = old
        self._templates: dict[int, str] = {}

    def add_atoms(self, rows: list[Arguments], facts: ItemFacts) -> None:
        if not rows:
            return
        facts.digests += digests.atoms_digests(rows)
        facts.names += self._names(rows)
        if self._old is not None:
            facts.old_digests += map(self._old.digest, rows)

    def add_other(self, args: Arguments, reach: Reach, facts: ItemFacts) -> None:
        facts.digests.append(self._digest(args, reach))
        facts.names.append(self._show(args))
        if self._old is not None:
            facts.old_digests.append(self._old.digest(args))

    def _names(self, rows: list[Arguments]) -> list[str]:
        """One format serves for all, unless an argument is long."""
        count = len(rows[0])
        if count not in self._templates:
            self._templates[count] = self._show((_Placeholder(),) * count).replace("%", "%%").replace("\0", "%r")
        template = self._templates[count]
        try:
            names = list(map(template.__mod__, rows))
        except (TypeError, ValueError):  # it has more arguments than a name shows, or a number of thousands of digits
            return list(map(self._show, rows))
        longest = len(template) - 2 * count + requests.SHORT
        if max(map(len, names)) <= longest:
            return names
        return [name if len(name) <= longest else self._show(row) for name, row in zip(names, rows, strict=True)]


class _Placeholder(int):
    """A number that is shown as a NUL, which no ``repr`` holds."""

    def __str__(self) -> str:
        return "\0"
