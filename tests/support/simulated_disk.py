"""A disk in memory, on the clock of a simulated cluster, that answers the coordinator's looks."""

import os

from mpirun_kit.farm.observing.stamps import FileState
from mpirun_kit.farm.tasks.actions import Seen


class SimulatedDisk:
    """``files`` has each file's text and its time of change. A folder is there when a file is in it."""

    def __init__(self):
        self.files, self.open = {}, set()
        self._last = 0

    def write(self, name, text, now):
        self._last = max(self._last + 1000, int(now * 1e6) * 1000 + 1)
        self.files[os.path.abspath(name)] = text, self._last

    def remove(self, name):
        for path in self._under(os.path.abspath(name)):
            del self.files[path]

    def _under(self, top):
        return sorted(path for path in self.files if path == top or path.startswith(top + "/"))

    def read(self, name):
        """Of a folder, all that is in it."""
        return [self.files[path][0] for path in self._under(os.path.abspath(name))]

    def _state(self, path):
        if path in self.files:
            text, changed = self.files[path]
            return FileState((len(text), changed, text), changed)
        members = {each: self._state(each) for each in self._under(path)}
        summary = repr([(each, state.stamp[2]) for each, state in members.items()])
        return FileState((0, 1, summary, summary, 1), 1, members) if members else None

    def look(self, request, now):
        """None while the answer must wait."""
        if now < request.not_before:
            return None
        for path in request.set_aside:
            self.remove(path)
        states = {path: state for path in request.paths if (state := self._state(path))}
        is_met = all(path in states and states[path] != old for path, old in request.awaited.items())
        return Seen(states, being_written=set(self.open)) if is_met or now >= request.give_up else None
