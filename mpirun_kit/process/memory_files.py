"""Files with no name, which processes share through a descriptor and which never wait for a disk."""

import os

_IN_MEMORY = "/dev/shm"


def new_file(size: int = 0) -> int:
    """The descriptor of so many zeros. conda-forge's Python has no ``memfd_create``."""
    try:
        descriptor = os.memfd_create("mpirun_kit")
    except (AttributeError, OSError):
        import tempfile

        with tempfile.TemporaryFile(dir=_IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else None) as file:
            file.write(bytes(size))  # a hole could not be filled on a full disk
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor
