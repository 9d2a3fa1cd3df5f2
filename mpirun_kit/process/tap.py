"""Passes a command's output on to where it was going, and lets others listen to it."""

from __future__ import annotations

import os
import select
import threading
from collections.abc import Callable, Sequence

from mpirun_kit.process import forks

Listener = Callable[[bytes], None]


class Taps:
    """One pipe and one copying thread for each stream."""

    def __init__(self) -> None:
        self._ended, self._end = os.pipe()
        self._threads: list[threading.Thread] = []

    def open(self, destination: int | None, listeners: Sequence[Listener]) -> int:
        """A descriptor for the command to write to, which the caller must close."""
        copy = None if destination is None else forks.private(os.dup(destination))
        source, sink = os.pipe()
        arguments = forks.private(source), copy, listeners
        thread = threading.Thread(target=self._copy, args=arguments, name="mpirun_kit output", daemon=True)
        self._threads.append(thread)
        thread.start()
        return sink

    def _copy(self, source: int, destination: int | None, listeners: Sequence[Listener]) -> None:
        poller = select.poll()
        poller.register(source, select.POLLIN)
        poller.register(self._ended, select.POLLIN)
        try:
            while source in (ready := dict(poller.poll())) and (data := os.read(source, 1 << 20)):
                for listener in listeners:
                    listener(data)
                if destination is not None:
                    _write(destination, data)
                if self._ended in ready:  # that read emptied the pipe; a daemon may hold it open for ever
                    break
        except BrokenPipeError:  # the command finds its own pipe broken in turn
            pass
        finally:
            os.close(forks.release(source))
            if destination is not None:
                os.close(forks.release(destination))

    def close(self) -> None:
        """Copy what is left once the command has ended."""
        os.write(self._end, b"\n")
        for thread in self._threads:
            thread.join()
        os.close(self._end)
        os.close(self._ended)


def _write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            poller = select.poll()
            poller.register(descriptor, select.POLLOUT)
            poller.poll()
        except BrokenPipeError:
            raise
        except OSError:  # a full disk costs the output, as it would with no tap, and does not end the command
            return
