"""Files with no name, which processes share through a descriptor and which never wait for a disk."""

import os

_IN_MEMORY = "/dev/shm"


def folder() -> str:
    """A place for files that never wait for a disk."""
    return _IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else "/tmp"


def new_file(size: int = 0) -> int:
    """Make a file of so many zeros, with no name, to share through its descriptor."""
    try:
        descriptor = os.memfd_create("mpirun_kit")
    except (AttributeError, OSError):  # conda-forge's Python has no memfd_create
        path = os.path.join(folder(), f"mpirun_kit.{os.urandom(8).hex()}")
        with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            os.unlink(path)
            file.write(bytes(size))  # a hole could not be filled on a full disk
            file.flush()
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor
