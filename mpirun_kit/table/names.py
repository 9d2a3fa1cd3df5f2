"""The names that a table declares, which may be typed in any letter case."""

from collections.abc import Iterable, Iterator

from mpirun_kit.errors import choices
from mpirun_kit.units import brief


class Names:
    """Names of one kind, in their order."""

    def __init__(self, names: Iterable[str]) -> None:
        self._declared: dict[str, str] = {}
        for name in names:
            self._declared.setdefault(name.lower(), name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._declared.values())

    def __len__(self) -> int:
        return len(self._declared)

    def find(self, typed: str) -> str | None:
        """The name as it was declared."""
        return self._declared.get(typed.lower())

    def advice(self, typed: str) -> str:
        return brief(choices(typed, self), 1000)
