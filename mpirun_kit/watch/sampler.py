"""What a plugin implements to tell a watch of another kind of device."""

from collections.abc import Collection
from typing import Protocol


class Sampler(Protocol):
    """Reads one kind of device. It must be picklable, since every node gets a copy."""

    name: str

    def sample(self, pids: Collection[int]) -> float | None:
        """The highest use, from 0 to 1, of a device that these processes hold; None if they hold none.

        Raise if a device cannot be read: the verdict is then *unknown*.
        """
