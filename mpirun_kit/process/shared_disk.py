"""Asks a file system that other nodes share, and that may answer from memory as NFS does."""

import contextlib
import os
import time

from mpirun_kit.process.tree import new_token


def exists(path: str) -> bool:
    """NFS remembers that a name was not there, until the folder that lacked it is opened."""
    if os.path.exists(path):
        return True
    folder = os.path.dirname(path := os.path.abspath(path))
    if folder == path or not exists(folder):
        return False
    with contextlib.suppress(OSError):
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        if os.path.islink(path) and not os.path.islink(real := os.path.realpath(path)):
            return exists(real) if real != path else False
    return os.path.exists(path)


def refresh(path: str) -> None:
    """Make NFS forget what it remembers of a file, by opening its folder and the file."""
    for each in (os.path.dirname(path), path) if exists(path) or exists(os.path.dirname(path)) else ():
        with contextlib.suppress(OSError):
            if os.path.isfile(each) or os.path.isdir(each):
                os.close(os.open(each, os.O_RDONLY))


def other_spellings(path: str) -> list[str]:
    """The path with the links to its folder resolved, and with its own link too, where those differ from it."""
    folder, name = os.path.split(path)
    beside = os.path.join(os.path.realpath(folder), name)
    spellings = (beside, os.path.realpath(beside)) if os.path.islink(beside) else (beside,)
    return [spelling for spelling in spellings if spelling != path]


def clock_skew(folder: str) -> float:
    """How many seconds the times of a folder's files are ahead of this machine's clock, as far as can be told."""
    path = os.path.join(folder, f".mpirun_kit.{new_token()}")
    try:
        before = time.time()
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError:
        return 0.0
    after = time.time()
    try:
        stamped = os.fstat(descriptor).st_ctime
    except OSError:
        return 0.0
    finally:
        os.close(descriptor)
        with contextlib.suppress(OSError):
            os.unlink(path)
    rounding = 0.02 if stamped % 1 else 1.02
    return 0.0 if before - rounding <= stamped <= after else stamped - (before + after) / 2
