"""Passes a command's output on to where it was going, noting that there was some."""

from __future__ import annotations

import contextlib
import os
import select
import threading
from collections.abc import Callable


class Taps:
    """One pipe and one copying thread for each stream."""

    def __init__(self) -> None:
        self.on_output: Callable[[], None] = lambda: None
        self._ended, self._end = os.pipe()
        self._threads: list[threading.Thread] = []

    def __call__(self, destination: int) -> int:
        source, sink = os.pipe()
        thread = threading.Thread(target=self._copy, args=(source, os.dup(destination)), daemon=True)
        self._threads.append(thread)
        thread.start()
        return sink

    def _copy(self, source: int, destination: int) -> None:
        poller = select.poll()
        poller.register(source, select.POLLIN)
        poller.register(self._ended, select.POLLIN)
        with contextlib.suppress(BrokenPipeError), open(source, "rb", 0) as pipe, open(destination, "wb") as out:
            while source in (ready := dict(poller.poll())) and (data := pipe.read(1 << 20)):
                self.on_output()
                out.write(data)
                out.flush()
                if self._ended in ready:  # that read emptied the pipe; a daemon may hold it open for ever
                    break

    def close(self) -> None:
        """Copy what is left once the command has ended."""
        os.close(self._end)
        for thread in self._threads:
            thread.join()
        os.close(self._ended)
