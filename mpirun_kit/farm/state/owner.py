"""Gives a state folder one writer, without the locks that Lustre and NFS cannot be trusted with.

The owner is whoever created the highest-numbered ``owner.N`` file, and it touches that file while it lives.
"""

import contextlib
import json
import os
import re
import time
from typing import Any

from mpirun_kit.errors import StateError
from mpirun_kit.process import proc_table

BEAT = 2.0
STALE = 15.0


def _numbers(folder: str) -> list[int]:
    return sorted(int(match[1]) for name in os.listdir(folder) if (match := re.fullmatch(r"owner\.(\d+)", name)))


def living_owner(folder: str, patient: bool) -> str | None:
    """Who owns the folder, in words. For one on another machine, a ``patient`` caller waits for a sign of life."""
    if not (numbers := _numbers(folder)):
        return None
    path = os.path.join(folder, f"owner.{numbers[-1]}")
    first = None
    began = time.monotonic()
    while True:
        owner: dict[str, Any] = {}
        try:
            with open(path) as file:  # opening it makes NFS fetch its times anew
                touched = os.fstat(file.fileno()).st_mtime
                with contextlib.suppress(ValueError):
                    owner = dict(json.load(file))
        except FileNotFoundError:
            return None
        who = f"process {owner.get('pid', '?')} on {owner.get('host', 'another host')}"
        if owner.get("closed"):
            return None
        if owner.get("machine") == proc_table.machine():
            return who if proc_table.birth(owner["pid"]) in (owner["birth"], "") else None
        age = time.time() - touched
        first = first or touched
        if touched != first or (not patient and -1 < age < STALE):
            return who
        waited = time.monotonic() - began  # the file system's clock may not be this one, so a time alone proves nothing
        if waited > STALE or (not -1 < age < STALE and waited > 2 * BEAT):
            return None
        time.sleep(0.1)


class Ownership:
    """This process's claim on a state folder."""

    def __init__(self, folder: str) -> None:
        numbers = _numbers(folder)
        self._number = 1 + max(numbers, default=0)
        self._stem = os.path.join(folder, "owner.")
        me = {
            "host": os.uname().nodename,
            "pid": os.getpid(),
            "birth": proc_table.birth(os.getpid()),
            "machine": proc_table.machine(),
        }
        if not (who := living_owner(folder, patient=True)):
            try:
                self._descriptor = os.open(f"{self._stem}{self._number}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            except FileExistsError:
                who = "a farm that has just started"
        if who:
            raise StateError(f"The state folder {folder} is in use by {who}. Wait for it, stop it, or name another.")
        try:
            os.write(self._descriptor, json.dumps(me).encode())
        except OSError:  # an empty file would be waited for, as a farm that is starting on another host
            os.close(self._descriptor)
            os.unlink(f"{self._stem}{self._number}")
            raise
        for number in numbers:
            with contextlib.suppress(OSError):
                os.unlink(f"{self._stem}{number}")

    def beat(self) -> None:
        os.utime(self._descriptor)

    def holds(self) -> bool:
        """False if the folder was removed or taken over, as it may be while this process is suspended."""
        try:
            own = os.path.samestat(os.stat(f"{self._stem}{self._number}"), os.fstat(self._descriptor))
        except FileNotFoundError:
            return False
        return own and not os.path.exists(f"{self._stem}{self._number + 1}")

    def release(self) -> None:
        """The file stays, so that its number is never given out again."""
        with contextlib.suppress(OSError):
            os.pwrite(self._descriptor, b'{"closed": true}'.ljust(os.fstat(self._descriptor).st_size), 0)
        os.close(self._descriptor)
