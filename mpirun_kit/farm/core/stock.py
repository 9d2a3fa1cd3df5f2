"""Which large values each agent holds, so that each is sent to a node once."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from mpirun_kit.farm.messages import ToAgent
from mpirun_kit.farm.values import Blob, Parts

_MAX_BYTES = 256 << 20  # that an agent keeps beyond those of the latest task


class Stock:
    def __init__(self) -> None:
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # by key, the longest unused first
        self._bytes = 0

    def lighten(self, payload: Any, outbox: list[ToAgent]) -> Any:
        """The payload with keys in place of its blobs. Those that the agent lacks are sent ahead of it."""
        blobs: dict[bytes, Blob] = {}
        light = _by_key(payload, blobs)
        new = [blob for key, blob in blobs.items() if key not in self._sizes]
        self._bytes += sum(blob.size for blob in new)
        for key, blob in blobs.items():
            self._sizes[key] = blob.size
            self._sizes.move_to_end(key)
        forgotten = []
        while self._bytes > _MAX_BYTES and len(self._sizes) > len(blobs):
            key, size = self._sizes.popitem(last=False)
            self._bytes -= size
            forgotten.append(key)
        if new or forgotten:
            outbox.append(("keep", new, forgotten))
        return light


def _by_key(value: Any, blobs: dict[bytes, Blob]) -> Any:
    if type(value) is Parts:
        blobs.update((blob.key, blob) for blob in value.blobs)
        return value.by_key()
    return type(value)([_by_key(each, blobs) for each in value]) if type(value) in (tuple, list) else value
