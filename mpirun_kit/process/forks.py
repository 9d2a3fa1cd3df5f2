"""Descriptors that a forked copy of this process must not hold.

Their other ends take their closing for this process's death, and a helper from ``multiprocessing`` may outlive it.
"""

import os

_private: set[int] = set()


def private(descriptor: int) -> int:
    """Keep it from a forked copy of this process.

    Its other end takes its closing for this process's death, and a helper from ``multiprocessing`` may outlive that.
    """
    _private.add(descriptor)
    return descriptor


def release(descriptor: int) -> int:
    """Undo ``private``. Call it before the descriptor is closed."""
    _private.discard(descriptor)
    return descriptor


def _after_fork() -> None:
    """The objects that own them live on in the copy, so they are replaced rather than closed."""
    if _private:
        null = os.open(os.devnull, os.O_RDWR)
        while _private:
            os.dup2(null, _private.pop(), inheritable=False)
        os.close(null)


os.register_at_fork(after_in_child=_after_fork)
