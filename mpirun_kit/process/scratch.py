"""Private folders for a launch's files, and the clearing of those that killed runs have left.

A folder in use holds a link whose text says which process owns it. One that is kept to explain a failure has none.
"""

import contextlib
import functools
import itertools
import os
import re
import shutil
import time

from mpirun_kit.observer import library
from mpirun_kit.process import proc_table, tree

_NAME = re.compile(r"\.mpirun_kit\.[0-9a-f]{16}")
_OWNER = "owner"
_MOST_ENTRIES = 10_000  # that are looked at in one directory
_LONGEST_RUN = 30 * 86400  # seconds, after which an owner on another machine is taken to be dead


def new_name(parent: str) -> str:
    return os.path.join(os.path.abspath(parent), f".mpirun_kit.{tree.new_token()}")


def make(folder: str) -> None:
    os.makedirs(folder, 0o700, exist_ok=True)
    with contextlib.suppress(OSError):
        owner = f"{proc_table.machine()} {os.getpid()} {proc_table.birth(os.getpid())}"
        os.symlink(owner, os.path.join(folder, _OWNER))
    clear_dead(os.path.dirname(folder))


def keep(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(os.path.join(folder, _OWNER))


def remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)


@functools.cache
def clear_dead(parent: str) -> None:
    """Remove the folders whose owners have died. Each directory is searched once in a process."""
    if library.FILES in os.environ:  # this is a farm's task, which would run again for each new file in the folder
        return
    with contextlib.suppress(OSError), os.scandir(parent) as entries:
        for entry in list(itertools.islice(entries, _MOST_ENTRIES)):
            if _NAME.fullmatch(entry.name) and _is_abandoned(entry.path):
                remove(entry.path)


def _is_abandoned(folder: str) -> bool:
    try:
        status = os.lstat(folder)
        machine, pid, birth = os.readlink(os.path.join(folder, _OWNER)).rsplit(" ", 2)
        if status.st_uid != os.geteuid():
            return False
        if machine == proc_table.machine():
            return proc_table.birth(int(pid)) not in (birth, "")
    except (OSError, ValueError):
        return False
    return time.time() - status.st_mtime > _LONGEST_RUN
