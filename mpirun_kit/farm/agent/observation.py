"""Gives each task on this node a log for the observer, and reports what comes of it."""

from __future__ import annotations

import contextlib
import functools
import glob
import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable

from mpirun_kit.farm.agent import child_processes
from mpirun_kit.farm.agent.running_task import LocalNode, RunningTask
from mpirun_kit.farm.observing.accesses import HIDES, INCOMPLETE, LEADS, LISTS, PROBES, UPDATES, Accesses
from mpirun_kit.farm.observing.examiner import Examiner
from mpirun_kit.farm.observing.logs import FileLog
from mpirun_kit.farm.observing.observation import Observation, Remembered
from mpirun_kit.farm.observing.states import FOLDER, Places
from mpirun_kit.farm.wire.messages import HOLD, NOTHING_OBSERVED, SHELL, Fault, ModuleSource, Observed, Result, Stamp
from mpirun_kit.process import proc_table

_POLL = 0.1  # seconds
_QUICK = 0.05  # seconds. A task that took longer may have many files, which a thread then examines
_MOST_KEPT = 2000  # files that one worker remembers
_WORD = re.compile(r"[^\s;&|()<>'\"`=]{1,512}")
_ALL = -1  # in place of the position of a map's item


class Observer:
    """An agent's side of observing."""

    def __init__(self, node: LocalNode) -> None:
        assert node.settings.observing is not None
        self._node, self._settings = node, node.settings.observing
        self._examiner = Examiner(Places(*self._settings.places), node.environ)
        self._numbers = itertools.count()
        self._logs: set[FileLog] = set()
        self._of_slot: dict[int, FileLog | None] = {}  # where a resident shell may have it
        self._running: set[RunningTask] = set()
        self._is_polling = False
        self._being_written: tuple[float, Callable[[Iterable[str]], list[str]]] = 0.0, list

    def new_log(self, name: str = "") -> FileLog | None:
        with contextlib.suppress(OSError):
            if not self._settings.why_absent:
                path = name or f"{self._settings.logs}{self._node.settings.token}{next(self._numbers)}"
                self._logs.add(log := FileLog(path, self._settings.rules))
                return log
        return None

    def drop(self, log: FileLog | None) -> None:
        if log is not None:
            self._logs.discard(log)
            log.remove()

    def close(self) -> None:
        for log in list(self._logs):
            self.drop(log)

    def for_worker(self, job: RunningTask, modules: list[dict[str, ModuleSource]]) -> Remembered:
        """Before it starts, for its first task."""
        job.observation = Observation(log := self.new_log())
        return Remembered(log, modules)

    def release(self, job: RunningTask) -> None:
        """It may never have come to ``end``."""
        if job in self._running and job.observation and not job.observation.remembered:
            self.drop(job.observation.log)
        self._running.discard(job)

    def begin(self, job: RunningTask, remembered: Remembered | None = None) -> None:
        if remembered is not None:
            log = remembered.log
        elif job.kind == HOLD:  # another agent of this host may have made it
            log = self.new_log(self._settings.launch_log(job.attempt))
        else:
            if (log := self._of_slot.get(job.cpus[0])) not in self._logs:
                log = self._of_slot[job.cpus[0]] = self.new_log()
        job.observation = observation = Observation(log, remembered, job.has_items)
        if log is None and (job.kind != HOLD or self._settings.why_absent):
            observation.accesses.texts[HIDES].add(
                f"anything, since {self._settings.why_absent or 'no log can be made'}"
            )
            words = _WORD.findall(os.fsdecode(job.text))
            observation.name(UPDATES, (os.path.join(job.options.cwd or ".", word) for word in words))
        for act, path in job.options.named:
            observation.name(act, [path])
        if job.kind == SHELL and job.options.inputs:
            observation.name(PROBES, job.options.inputs)
        if job.kind == SHELL and job.options.outputs:
            observation.name(UPDATES, job.options.outputs)
        for pattern in job.options.patterns:
            observation.name(UPDATES, glob.glob(pattern))
            observation.name(LISTS, glob.glob(os.path.dirname(pattern)))
        job.before_stop = (*job.before_stop, self._stopping)
        self._running.add(job)
        if not self._is_polling:
            self._is_polling = True
            self._node.loop.later(_POLL, self._poll)

    def _poll(self) -> None:
        self._report_appends()
        self._is_polling = bool(self._running)
        if self._is_polling:
            self._node.loop.later(_POLL, self._poll)

    def _report_appends(self) -> None:
        """The coordinator must know of appended bytes even if the task never ends in good order."""
        for job in self._running:
            if (observation := job.observation) and (observation.read() or job.kind != SHELL):
                is_among_others = job.following or (job.has_items and time.time() < job.start + _QUICK)
                if observation.is_empty or is_among_others:  # the records may be those of another call
                    continue
                appended, has_made = observation.accesses.appended(), bool(observation.accesses.made())
                if appended and (appended, has_made) != observation.reported:
                    observation.reported = appended, has_made
                    files: dict[str, Stamp] = {self._examiner.name(path): (size,) for path, size in appended.items()}
                    self._node.outbox.tell(("appending", job.attempt, job.start, files, has_made), urgent=True)

    def _stopping(self, job: RunningTask) -> None:
        """The task is about to be signalled. One look at the node's processes serves all that are stopped together."""
        if (observation := job.observation) is not None:
            observation.read()
            if (made := observation.accesses.made()) and time.monotonic() > self._being_written[0]:
                self._being_written = time.monotonic() + _POLL, proc_table.being_written()
            observation.open_files = self._being_written[1](made)

    def end(self, job: RunningTask, fault: Fault | None, then: Callable[[Observed | None], object]) -> None:
        observation = job.observation
        assert observation is not None
        self._running.discard(job)
        may_have_left = job.kind == SHELL and fault is None
        # This comes first, since a process that leaves the group has by then noted that.
        has_left = may_have_left and not job.is_all_gone and _lives(job.pid)
        observation.read()
        if fault is not None and job.cut is None:  # before its own bytes can be set aside
            self._report_appends()
        if (log := observation.log) is not None and log.has_lost:
            observation.accesses.give_up()
        if may_have_left and not observation.is_empty:
            has_left = has_left or any(_lives(int(leader)) for leader in observation.accesses.texts[LEADS])
        if log is not None and (job.kind == HOLD or has_left or (job.kind == SHELL and log.has_lost)):
            self.drop(log)
        elif log is not None:
            log.clear()
        if observation.is_empty and not has_left:
            remembered = self._remembered(observation)
            then(None if remembered is NOTHING_OBSERVED else remembered)
        elif time.time() - job.start < _QUICK or job.kind != SHELL:
            then(self._examine(observation, has_left))
        else:
            job.pid = 0
            job.is_being_examined = True
            job.disarm()
            post = self._node.loop.post
            threading.Thread(
                target=lambda: post(functools.partial(then, self._examine(observation, has_left))), daemon=True
            ).start()

    def _examine(self, observation: Observation, has_left: bool) -> Observed:
        observed = self._examiner.observed(observation.accesses)
        if observation.remembered is not None:
            observed = self._remembered(observation).joined(observed)
        if observed.left:
            observed = observed._replace(
                leftovers=self._leftovers(observation.accesses, observation.open_files, observed)
            )
        return observed._replace(objection="it left a process running") if has_left else observed

    def _leftovers(
        self, accesses: Accesses, open_files: Collection[str] | None, observed: Observed
    ) -> dict[str, Stamp]:
        """A task that was stopped, and had closed a file, may have saved its state there. It then keeps all."""
        name = self._examiner.name
        made = {path: stamp for path in accesses.made() if len(stamp := observed.left.get(name(path), ())) == 3}
        made = {path: stamp for path, stamp in made.items() if stamp[0]}
        if open_files is not None and made.keys() - set(open_files):
            return {}
        appended = {name(path): (size, *_version(path)) for path, size in accesses.appended().items()}
        return appended | {name(path): (-1, *stamp) for path, stamp in made.items()}

    def of_quiet_calls(self, job: RunningTask) -> Observed | None:
        """Of calls that have added nothing to their worker's log."""
        observation = job.observation
        assert observation is not None and observation.remembered is not None
        observation.read()
        common = _with_doubt(observation.remembered.observed, observation)
        return None if common is NOTHING_OBSERVED else common

    def hand_on(self, job: RunningTask, following: RunningTask) -> None:
        following.observation, job.observation = job.observation, None
        self._running.remove(job)
        self._running.add(following)

    def of_items(self, job: RunningTask, results: list[Result], is_last: bool) -> dict[int, Observed]:
        """Of the next items, by their places among those. What the worker remembers is under -1.

        An item that was stopped has no result, and comes after those that have.
        """
        observation, count = job.observation, len(results)
        assert observation is not None
        observation.read()
        first, observation.reported_items = observation.reported_items, observation.reported_items + count
        common = _with_doubt(self._remembered(observation), observation)
        found = {} if common is NOTHING_OBSERVED else {_ALL: common}
        if is_last and not observation.is_empty and observation.accesses.files:  # its worker died in that item
            is_killed = job.cut is not None and job.cut.kind == "killed"
            observation.items[first + count - (not is_killed)] = observation.accesses
        for position in [each for each in observation.items if first <= each < first + count + is_last]:
            at, accesses = position - first, observation.items.pop(position)
            found[at] = observed = self._examiner.observed(accesses)
            if observed.left and (at == count or isinstance(results[at], Fault)):
                found[at] = observed._replace(leftovers=self._leftovers(accesses, observation.open_files, observed))
        if is_last and observation.log is not None:
            observation.log.clear()
        return found

    def _remembered(self, observation: Observation) -> Observed:
        if (remembered := observation.remembered) is None:
            return NOTHING_OBSERVED
        if observation.kept:
            (accesses := Accesses()).add(observation.kept)
            observation.kept = []
            new = self._examiner.observed(accesses)
            if len(remembered.observed.used) > _MOST_KEPT:
                new = Observed({}, {}, unobserved=(INCOMPLETE,))
            used = {name: stamp for name, stamp in new.used.items() if name not in new.left and stamp != FOLDER}
            if used or new.unobserved:
                remembered.observed = remembered.observed.joined(new._replace(used=used, left={}))
        return remembered.observed


def _with_doubt(observed: Observed, observation: Observation) -> Observed:
    if observation.log is not None and not observation.log.has_lost:
        return observed
    return observed.joined(Observed({}, {}, unobserved=tuple(observation.accesses.texts[HIDES]) or (INCOMPLETE,)))


def _lives(group: int) -> bool:
    return child_processes.has_members(group) and child_processes.group_lives(group)


def _version(path: str) -> Stamp:
    with contextlib.suppress(OSError):
        return (found := os.stat(path)).st_size, found.st_mtime_ns, ""
    return ()
