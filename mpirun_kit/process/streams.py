"""A command's standard streams: opening its redirects, and listening to its output as it passes.

Redirects are opened in the caller, so that a mistake raises there and spoils no file.
"""

import contextlib
import errno
import os
import select
import stat
import threading
from collections.abc import Callable, Sequence

from mpirun_kit.errors import InvalidRunArgument
from mpirun_kit.expr.commands import BOTH_WAYS, Redirect
from mpirun_kit.process import forks
from mpirun_kit.terms import term


def require_directory(path: str) -> None:
    """Raise unless a program could be started in ``path``."""
    if not (os.path.isdir(path) and os.access(path, os.X_OK)):
        code = errno.EACCES if os.path.isdir(path) else errno.ENOTDIR if os.path.exists(path) else errno.ENOENT
        raise OSError(code, f"Cannot run in the directory given to {term('cd')}: {os.strerror(code)}", path)


class Streams(contextlib.ExitStack):
    """Descriptors that the caller holds only until the children have them."""

    def __init__(self) -> None:
        super().__init__()
        self._input: tuple[int, int] | None = None
        self._outputs: dict[tuple[int, int], int] = {}

    def own(self, descriptor: int) -> int:
        self.callback(os.close, descriptor)
        return descriptor

    def input(self, source: Redirect | bytes | None) -> int | None:
        if source is None:
            return None
        if isinstance(source, bytes):  # a file, so that no thread must feed it and a child may leave it unread
            import tempfile

            file = self.enter_context(tempfile.TemporaryFile())
            file.write(source)
            file.seek(0)
            return file.fileno()
        if not isinstance(source.target, str):
            with contextlib.suppress(OSError):  # Python may have read ahead of where its user stands
                os.lseek(source.target.fileno(), source.target.tell(), os.SEEK_SET)
            return self.own(os.dup(source.target.fileno()))
        descriptor = self.enter_context(open(source.target, "rb", buffering=0)).fileno()
        self._input = _identity(descriptor)
        return descriptor

    def output(self, redirect: Redirect) -> int:
        """Open a file for writing. Two names for one file share a descriptor, so neither overwrites the other."""
        if not isinstance(redirect.target, str):
            redirect.target.flush()
            return self.own(os.dup(redirect.target.fileno()))
        flags = os.O_WRONLY | os.O_CREAT | (os.O_APPEND if redirect.append else 0)
        descriptor = self.own(os.open(redirect.target, flags, 0o666))
        if (identity := _identity(descriptor)) is None:
            return descriptor
        if identity == self._input and not redirect.append:
            raise InvalidRunArgument(f"{redirect.target} {BOTH_WAYS}")
        if identity not in self._outputs and not redirect.append:
            os.ftruncate(descriptor, 0)
        return self._outputs.setdefault(identity, descriptor)


def _identity(descriptor: int) -> tuple[int, int] | None:
    status = os.fstat(descriptor)
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


OnData = Callable[[bytes], None]


class Taps:
    """One pipe and one copying thread for each stream."""

    def __init__(self) -> None:
        self._ended, self._end = os.pipe()
        self._threads: list[threading.Thread] = []

    def open(self, destination: int | None, listeners: Sequence[OnData]) -> int:
        """A descriptor for the command to write to, which the caller must close."""
        copy = None if destination is None else forks.private(os.dup(destination))
        source, sink = os.pipe()
        arguments = forks.private(source), copy, listeners
        thread = threading.Thread(target=self._copy, args=arguments, name="mpirun_kit output", daemon=True)
        self._threads.append(thread)
        thread.start()
        return sink

    def _copy(self, source: int, destination: int | None, listeners: Sequence[OnData]) -> None:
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
