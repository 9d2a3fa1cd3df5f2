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
from collections.abc import Callable, Collection

from mpirun_kit.farm.agent.child_processes import group_lives
from mpirun_kit.farm.agent.running_task import LocalNode, RunningTask
from mpirun_kit.farm.observing.observation import (
    HIDES,
    INCOMPLETE,
    LEADS,
    LISTS,
    PROBES,
    UPDATES,
    Accesses,
    Examiner,
    FileLog,
    Observation,
    Remembered,
    version_of,
)
from mpirun_kit.farm.observing.stamps import FOLDER, Places
from mpirun_kit.farm.wire.messages import CHUNK, HOLD, NOTHING_OBSERVED, SHELL, Fault, Observed, Result, Stamp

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
        self._of_slot: dict[int, FileLog | None] = {}  # where a resident shell may have it
        self._is_polling = False

    def _new_log(self, path: str = "") -> FileLog | None:
        if self._settings.why_absent:
            return None
        with contextlib.suppress(OSError):
            path = path or f"{self._settings.logs}{self._node.settings.token}{next(self._numbers)}"
            return FileLog(path, self._settings.rules)
        return None

    def for_worker(self, job: RunningTask) -> Remembered:
        """Make the log of a worker that is about to start, and put it among the variables of its first task."""
        job.observation = Observation(log := self._new_log())
        return Remembered(log, self._node.modules)

    def begin(self, job: RunningTask, remembered: Remembered | None = None) -> None:
        """Give a task its observation: with its worker's log, its launch's or its slot's."""
        if remembered is not None:
            log = remembered.log
        elif job.kind == HOLD:  # another agent of this host may have made it
            log = self._new_log(self._settings.launch_log(job.attempt))
        elif (log := self._of_slot.get(job.cpus[0])) is None or log.is_removed:
            log = self._of_slot[job.cpus[0]] = self._new_log()
        job.observation = observation = Observation(log, remembered, has_items=job.kind == CHUNK)
        if log is None and (job.kind != HOLD or self._settings.why_absent):
            why = self._settings.why_absent or "no log can be made"
            observation.accesses.texts[HIDES].add(f"anything, since {why}")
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
        if not self._is_polling:
            self._is_polling = True
            self._node.loop.later(_POLL, self._poll)

    def _poll(self) -> None:
        self._report_appends()
        self._is_polling = bool(self._node.running)
        if self._is_polling:
            self._node.loop.later(_POLL, self._poll)

    def _report_appends(self) -> None:
        """Tell the coordinator of appended bytes. It must know of them even if the task never ends in good order."""
        for job in self._node.running.values():
            if (observation := job.observation) and (observation.read() or job.kind != SHELL):
                is_among_others = job.following or (job.kind == CHUNK and time.time() < job.start + _QUICK)
                if is_among_others:  # the records may be those of another call
                    continue
                appended, has_made = observation.accesses.appended(), bool(observation.accesses.made())
                if appended and (appended, has_made) != observation.reported:
                    observation.reported = appended, has_made
                    files: dict[str, Stamp] = {self._examiner.name(path): (size,) for path, size in appended.items()}
                    self._node.outbox.tell(("appending", job.attempt, job.start, files, has_made), urgent=True)

    def end(self, job: RunningTask, fault: Fault | None, then: Callable[[Observed | None], object]) -> None:
        """Examine the files of a task that has ended, and give the outcome to ``then``, at once or later."""
        observation, job.observation = job.observation, None
        assert observation is not None
        may_have_left = job.kind == SHELL and fault is None
        # This comes first, since a process that leaves the group has by then noted that.
        has_left = may_have_left and group_lives(job.pid)
        observation.read()
        if fault is not None and job.cut is None:  # before its own bytes can be set aside
            self._report_appends()
        if (log := observation.log) is not None and log.has_lost:
            observation.accesses.give_up()
        if may_have_left and (leaders := observation.accesses.texts[LEADS]):
            has_left = has_left or any(group_lives(int(leader)) for leader in leaders)
        if log is not None and (job.kind == HOLD or has_left or (job.kind == SHELL and log.has_lost)):
            log.remove()
        elif log is not None:
            log.clear()
        if observation.accesses.is_empty and not has_left:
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
        """What to set aside before another attempt.

        A task that was stopped, and had closed a file, may have saved its state there. It then keeps all.
        """
        name = self._examiner.name
        made = {path: stamp for path in accesses.made() if len(stamp := observed.left.get(name(path), ())) == 3}
        made = {path: stamp for path, stamp in made.items() if stamp[0]}
        if open_files is not None and made.keys() - set(open_files):
            return {}
        appended = {name(path): (size, *_version(path)) for path, size in accesses.appended().items()}
        return appended | {name(path): (-1, *stamp) for path, stamp in made.items()}

    def of_quiet_calls(self, job: RunningTask) -> Observed | None:
        """The files of calls that have added nothing to their worker's log."""
        observation = job.observation
        assert observation is not None and observation.remembered is not None
        observation.read()
        common = _with_doubt(observation.remembered.observed, observation)
        return None if common is NOTHING_OBSERVED else common

    def of_items(self, job: RunningTask, results: list[Result], is_last: bool) -> dict[int, Observed]:
        """The files of the next items, by their places among those. What the worker remembers is under -1.

        An item that was stopped has no result, and comes after those that have.
        """
        observation, count = job.observation, len(results)
        assert observation is not None
        observation.read()
        first, observation.reported_items = observation.reported_items, observation.reported_items + count
        common = _with_doubt(self._remembered(observation), observation)
        found = {} if common is NOTHING_OBSERVED else {_ALL: common}
        if is_last and observation.accesses.files:  # its worker died in that item
            is_killed = job.cut is not None and job.cut.kind == "killed"
            observation.items[first + count - (not is_killed)] = observation.accesses
        for position in [each for each in observation.items if first <= each < first + count + is_last]:
            at, accesses = position - first, observation.items.pop(position)
            observed = self._examiner.observed(accesses)
            if common.words:  # an item's own variables are judged in place of the common ones
                observed = observed._replace(words=tuple({*observed.words, *common.words}))
            found[at] = observed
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
            if used or new.words or new.unobserved:
                remembered.observed = remembered.observed.joined(new._replace(used=used, left={}))
        return remembered.observed


def _with_doubt(observed: Observed, observation: Observation) -> Observed:
    if observation.log is not None and not observation.log.has_lost:
        return observed
    return observed.joined(Observed({}, {}, unobserved=tuple(observation.accesses.texts[HIDES]) or (INCOMPLETE,)))


def _version(path: str) -> Stamp:
    found = version_of(path)
    return () if found.type == "-" else (found.size, found.modified, "")
