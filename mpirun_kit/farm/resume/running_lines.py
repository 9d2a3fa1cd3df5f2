"""Holds a finished line back while an earlier line of its file runs again, since that may change what it used."""

from collections import defaultdict

from mpirun_kit.farm.tasks.tasks import Task


class RunningLines:
    """Each file's lines that must run, and those that wait to be judged again."""

    def __init__(self) -> None:
        self._running: defaultdict[str, set[Task]] = defaultdict(set)
        self._deferred: defaultdict[str, list[Task]] = defaultdict(list)
        self._stirred: set[str] = set()  # the files of which a line has ended since the disk was looked at

    def started(self, task: Task) -> None:
        self._running[task.spec.file].add(task)

    def ended(self, task: Task) -> bool:
        """Return whether it had to run."""
        running = self._running[task.spec.file]
        if has_run := task in running:
            running.remove(task)
            self._stirred.add(task.spec.file)
        return has_run

    def look(self) -> bool:
        """The disk is about to be looked at. Return whether a line may have changed it since the last time."""
        stirred, self._stirred = self._stirred, set()
        return bool(stirred) or any(self._running.values())

    def defers(self, task: Task) -> bool:
        if is_deferred := bool(self._running[task.spec.file]) or task.spec.file in self._stirred:
            self._deferred[task.spec.file].append(task)
        return is_deferred

    def released(self, task: Task) -> list[Task]:
        """Those of this line's file that need wait no longer."""
        return [] if self._running[task.spec.file] else self._deferred.pop(task.spec.file, [])

    def give_up(self) -> list[Task]:
        deferred, self._deferred = self._deferred, defaultdict(list)
        return [task for tasks in deferred.values() for task in tasks]
