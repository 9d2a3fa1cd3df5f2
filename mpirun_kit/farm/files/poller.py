"""Looks at files for the coordinator, on a thread of its own, since a file system may take any time to answer."""

import contextlib
import heapq
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from mpirun_kit.farm.observing.stamps import SECOND, FileState, StampReader, is_racy
from mpirun_kit.farm.state.past import name_aside
from mpirun_kit.farm.tasks.actions import Look, Seen
from mpirun_kit.process import proc_table, shared_disk

_ROUND = 0.2  # seconds between looks for files that are not there yet, or more if a look is slow
_FEW = 8  # new files in a folder that are asked for by name, which is quicker than listing a large one


class FilePoller:
    """Answers each ``Look``. Without a ``state`` folder, nothing compares inputs, so they are not read."""

    def __init__(self, answer: Callable[[int, Seen], object], state: str | None) -> None:
        self._answer = answer
        self._state = state
        self._reader = StampReader()
        self._skews: dict[str, float] = {}  # by folder
        self._changed = threading.Condition()
        self._new: dict[int, Look] = {}
        self._closed = False
        threading.Thread(target=self._run, name="mpirun_kit files", daemon=True).start()

    def ask(self, look: Look) -> None:
        """With a ticket that was given before, it takes the place of that request."""
        with self._changed:
            self._new[look.ticket] = look
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _run(self) -> None:
        polled: dict[int, Look] = {}
        timed: dict[int, Look] = {}
        times: list[tuple[float, int]] = []  # a heap of those
        next_round = 0.0
        while True:
            wake = min(next_round if polled else float("inf"), times[0][0] if times else float("inf"))
            with self._changed:
                self._changed.wait_for(lambda: self._new or self._closed, min(max(0, wake - time.time()), 60))
                due, self._new = self._new, {}
            if self._closed:
                return
            began = time.time()
            for ticket, look in list(due.items()):
                polled.pop(ticket, None)
                timed.pop(ticket, None)
                if look.not_before > began:
                    timed[ticket] = due.pop(ticket)
                    heapq.heappush(times, (look.not_before, ticket))
            while times and times[0][0] <= began:
                if (ticket := heapq.heappop(times)[1]) in timed:
                    due[ticket] = timed.pop(ticket)
            is_round = bool(polled) and began >= next_round
            if is_round:
                due, polled = {**polled, **due}, {}
            polled.update((look.ticket, look) for look in self._settle(list(due.values()), is_round))
            if is_round or next_round < began:
                next_round = time.time() + max(_ROUND, 4 * (time.time() - began))

    def _settle(self, looks: list[Look], is_round: bool) -> list[Look]:
        """Answer those that can be, and return the others."""
        moved = {look.ticket: dict(_set_aside(look.set_aside)) for look in looks}
        present = _present({path for look in looks for path in look.paths}, is_round)
        known: dict[object, FileState | None] = {}
        being_written = proc_table.being_written() if any(look.finds_writers for look in looks) else None
        left = []
        for look in looks:
            states = {
                path: state for path in present.intersection(look.paths) if (state := self._look(look, path, known))
            }
            is_met = all(path in states and states[path] != old for path, old in look.awaited.items())
            if (is_met or time.time() >= look.give_up) and (moved[look.ticket] or not self._is_racy(look, states)):
                real = _real_paths(look.inputs) if look.finds_links else ()
                written = being_written(look.waited) if being_written and look.finds_writers else ()
                self._answer(look.ticket, Seen(states, real, moved[look.ticket], written))
            else:
                left.append(look)
        return left

    def _look(self, look: Look, path: str, known: dict[object, FileState | None]) -> FileState | None:
        is_input = path in look.inputs and path not in look.outputs
        inside = [output for output in look.outputs if output.startswith(path + os.sep)] if is_input else []
        deep = not is_input or self._state is not None
        alike = path, deep, *inside
        if alike not in known:
            known[alike] = self._reader.state(path, {self._state, *inside}, deep)
        state = known[alike]
        return state._replace(skew=self._skew(os.path.dirname(path))) if state and look.waited else state

    def _skew(self, folder: str) -> float:
        if folder not in self._skews:
            self._skews[folder] = shared_disk.clock_skew(folder)
        return self._skews[folder]

    def _is_racy(self, look: Look, states: dict[str, FileState]) -> bool:
        """Where times are whole seconds, a stamp from within its own second could miss the next change."""
        for path, state in states.items():
            is_about_to_change = path in look.outputs and not look.awaited
            if is_about_to_change or self._state is not None:
                for each in (state, *(state.members or {}).values()):
                    counts_by_time = is_about_to_change or not each.stamp[2]
                    if counts_by_time and not each.changed % SECOND and is_racy(each.changed):
                        return True
        return False


def _set_aside(paths: Iterable[str]) -> Iterable[tuple[str, str]]:
    """A link stays, since it says where the output goes. What has been written through it does not."""
    for path in paths:
        with contextlib.suppress(OSError):
            file = os.path.realpath(path) if os.path.islink(path) else path
            if file == path or (os.path.isfile(file) and os.stat(file).st_mtime_ns > os.lstat(path).st_mtime_ns):
                os.rename(file, aside := name_aside(file))
                yield path, aside


def _real_paths(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(real for path in paths for real in shared_disk.other_spellings(path))


def _present(paths: Iterable[str], is_round: bool) -> set[str]:
    """Those that may be there. A round lists each folder, which also makes NFS forget that a name was not."""
    folders: defaultdict[str, list[str]] = defaultdict(list)
    for path in paths:
        folders[os.path.dirname(path)].append(path)
    present = set()
    for folder, own in folders.items():
        if is_round or len(own) > _FEW:
            present.update(_listed(folder, own))
        else:
            present.update(path for path in own if shared_disk.exists(path))
    return present


def _listed(folder: str, paths: list[str]) -> list[str]:
    try:
        names = set(os.listdir(folder))
    except PermissionError:
        return paths
    except OSError:
        return [path for path in paths if shared_disk.exists(path)] if shared_disk.exists(folder) else []
    return [path for path in paths if os.path.basename(path) in names]
