"""This process's descriptors: those that a forked copy must not hold, their limit, and files in memory."""

import os
import resource

_SPARE = 256
_IN_MEMORY = "/dev/shm"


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
    """Point the private descriptors at /dev/null. They are not closed, since their owners live on in the copy."""
    if _private:
        null = os.open(os.devnull, os.O_RDWR)
        while _private:
            os.dup2(null, _private.pop(), inheritable=False)
        os.close(null)


os.register_at_fork(after_in_child=_after_fork)


def allow_open_files(count: int) -> int:
    """Raise the limit as far as so many more could need, and return how many more it allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = len(os.listdir("/dev/fd"))
    wanted = in_use + count + _SPARE
    if 0 <= soft < wanted:
        soft = wanted if hard < 0 else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return (wanted if soft < 0 else soft) - in_use


def memory_folder() -> str:
    """A place for files that never wait for a disk."""
    return _IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else "/tmp"


def memory_file(size: int = 0) -> int:
    """Make a file of so many zeros, with no name, to share through its descriptor."""
    try:
        descriptor = os.memfd_create("mpirun_kit")
    except (AttributeError, OSError):  # conda-forge's Python has no memfd_create
        path = os.path.join(memory_folder(), f"mpirun_kit.{os.urandom(8).hex()}")
        with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            os.unlink(path)
            file.write(bytes(size))  # a hole could not be filled on a full disk
            file.flush()
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor
