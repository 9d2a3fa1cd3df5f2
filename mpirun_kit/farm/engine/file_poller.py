"""Looks at files for the coordinator, on a thread of its own, since a file system may take any time to answer."""

import contextlib
import os
import stat
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from mpirun_kit.farm.core.actions import FileState, Look
from mpirun_kit.farm.core.lookups import Seen

_ROUND = 0.2  # seconds between looks for files that are not there yet, or more if a look is slow
_FEW = 8  # new files in a folder that are asked for by name, which is quicker than listing a large one


class FilePoller:
    """``answer`` is given each ticket with the files that exist."""

    def __init__(self, answer: Callable[[int, Seen], object]) -> None:
        self._answer = answer
        self._changed = threading.Condition()
        self._new: dict[int, Look] = {}
        self._closed = False
        threading.Thread(target=self._run, name="mpirun_kit files", daemon=True).start()

    def ask(self, look: Look) -> None:
        with self._changed:
            self._new[look.ticket] = look
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _run(self) -> None:
        waiting: dict[int, Look] = {}
        next_round = 0.0
        while True:
            with self._changed:
                timeout = max(0, next_round - time.monotonic()) if waiting else None
                self._changed.wait_for(lambda: self._new or self._closed, timeout)
                new, self._new = self._new, {}
            if self._closed:
                return
            began = time.monotonic()
            again = bool(waiting) and time.monotonic() >= next_round
            waiting.update(new)
            for ticket in self._settle(list((waiting if again else new).values()), listing=again):
                del waiting[ticket]
            if again or next_round < began:
                next_round = time.monotonic() + max(_ROUND, 4 * (time.monotonic() - began))

    def _settle(self, looks: list[Look], listing: bool) -> list[int]:
        """Return the tickets that need no further look."""
        now = time.time()
        due = [look for look in looks if look.not_before <= now]
        seen = _states({path for look in due for path in look.paths}, listing)
        ended = [look for look in due if now >= look.give_up or _satisfied(look, seen)]
        for look in ended:
            self._answer(look.ticket, {path: seen[path] for path in look.paths if path in seen})
        return [look.ticket for look in ended]


def _satisfied(look: Look, seen: Seen) -> bool:
    return all(path in seen and (old is None or seen[path][: len(old)] != old) for path, old in look.awaited.items())


def _states(paths: Iterable[str], listing: bool) -> Seen:
    """A listing also makes NFS forget that a name was not there."""
    folders: defaultdict[str, list[str]] = defaultdict(list)
    for path in paths:
        folders[os.path.dirname(path)].append(path)
    seen = {}
    for folder, own in folders.items():
        for path in _listed(folder, own) if listing or len(own) > _FEW else own:
            with contextlib.suppress(OSError):
                seen[path] = _state(path)
    return seen


def _state(path: str) -> FileState:
    """A link that is made anew has changed, though its target has not."""
    entry = os.stat(path, follow_symlinks=False)
    found = os.stat(path) if stat.S_ISLNK(entry.st_mode) else entry
    changed = -1 if stat.S_ISDIR(found.st_mode) else max(entry.st_ctime_ns, found.st_ctime_ns)
    return FileState(found.st_size, found.st_mtime_ns, changed)


def _listed(folder: str, paths: list[str]) -> list[str]:
    try:
        names = set(os.listdir(folder))
    except OSError as error:
        return paths if isinstance(error, PermissionError) else []
    return [path for path in paths if os.path.basename(path) in names]
