"""Decides whether a task takes an earlier run's result, and says why when it does not."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from mpirun_kit.farm.resume.observations import Observations
from mpirun_kit.farm.state import records
from mpirun_kit.farm.state.fingerprint import (
    CODE,
    INCOMPARABLE,
    VOUCHED,
    Basis,
    Fingerprint,
    difference,
    other_words,
    same_file,
)
from mpirun_kit.farm.state.past import NO_BASIS, Stored, names
from mpirun_kit.farm.state.records import Stamp, Trace
from mpirun_kit.farm.tasks.actions import Actions
from mpirun_kit.farm.tasks.tasks import NOW, Task
from mpirun_kit.farm.wire import added_tasks, sent_mail
from mpirun_kit.farm.wire.blobs import Packed
from mpirun_kit.farm.wire.messages import CALL, WAIT, Observed
from mpirun_kit.units import brief, printable

if TYPE_CHECKING:
    from mpirun_kit.farm.resume.words import Words
    from mpirun_kit.farm.state.disk import Disk
    from mpirun_kit.farm.state.journal import Journal

_AFTER_A_RERUN = "a task before it ran again"
_WITH_OLD_CHILDREN = "its code changed, and a task that it added has yet to succeed"


class Reused(NamedTuple):
    """A result that holds."""

    stored: Stored
    value: Packed | None
    children: added_tasks.AddedTasks | None


class _Reason(NamedTuple):
    """The first task to run again for one reason, and how many have since that was last recorded."""

    task: int
    name: str
    tasks: int


class Judge:
    """Compares tasks with the past. With ``keep_done``, no difference counts."""

    def __init__(
        self,
        actions: Actions,
        journal: Journal,
        keep_done: bool,
        warn: Callable[[Task, str], None],
        words: Callable[[], Words],
    ) -> None:
        self.observations = Observations(journal, self._of_scripts)
        self._words = words
        self._actions = actions
        self._journal = journal
        self._past = journal.past
        self._keep_done = keep_done
        self._warn = warn
        self._basis_ids = {_content(parts): number for number, parts in self._past.bases.items()}
        self._incomparable: set[int] = set()
        self._unbegun: set[Task] = set()  # that need a record before they start
        self._reasons: dict[str, _Reason] = {}
        self._said: set[str] = set()
        self._last_reason = ""

    def basis_id(self, basis: Basis | None) -> int:
        if basis is None:
            return 0
        if not basis.id and basis.parts:
            content = _content(basis.parts)
            if content not in self._basis_ids:
                self._basis_ids[content] = number = len(self._basis_ids)
                self._journal.write(records.BasisRecord(number, dict(basis.parts)))
            basis.id = self._basis_ids[content]
            if (INCOMPARABLE,) in basis.parts.values():
                self._incomparable.add(basis.id)
        return basis.id

    def _of_scripts(self, task: Task, observed: Observed) -> int:
        parts = self._words().of_scripts(task, observed.words, observed.used)
        return self.basis_id(Basis(parts)) if parts else 0

    def objection(self, task: Task, trace: Trace, disk: Disk) -> str:
        """Why what a task was seen to use and leave is not as it was. It changes nothing, so any thread may ask."""
        why = self.observations.expected.objection(trace, disk)
        if why or not trace.variables:
            return printable(why)
        old = self._past.bases.get(trace.variables, {})
        return other_words(old, self._words().anew(task, old))

    def refreshed(self, task: Task, trace: Trace, disk: Disk) -> Trace:
        variables = Basis(self._words().anew(task, self._past.bases.get(trace.variables, {})))
        return self.observations.refreshed(trace, disk, self.basis_id(variables))

    def note_new(self, task: Task) -> None:
        """It has no stored result, which may be because its arguments name the case's folder."""
        pieces = task.payload if isinstance(task.payload, tuple) else ()
        if self._past.old_homes and any(type(each) is bytes and names(self._past.home, each) for each in pieces):
            self.supersede(task, "the case has moved, and it is given a path in the new folder")

    def stored(self, task: Task) -> Stored | None:
        finished = self._past.finished
        return finished.get(task.key) or (finished.get(task.record.was) if task.record and task.record.was else None)

    def may_keep(self, task: Task) -> bool:
        return self._keep_done and (stored := self.stored(task)) is not None and not stored.objection

    def differs(self, task: Task, stored: Stored) -> str:
        """Why its fingerprint or its files are not those of the result."""
        trace = stored.trace
        why = self.objection(task, trace, task.disk) if trace and task.disk else ""
        has_files = task.links or stored.inputs
        if not self._is_same(task, stored) or has_files or self._incomparable or INCOMPARABLE in task.digest:
            why = stored.differs or self._difference(task, stored, is_checked=not why) or why
        is_judged_alone = task.line and (stored.basis == NO_BASIS or stored.is_observed or task.spec.kind == WAIT)
        return why or (_AFTER_A_RERUN if stored.position < task.stamp and not is_judged_alone else "")

    def _is_same(self, task: Task, stored: Stored) -> bool:
        return stored.basis == self.basis_id(stored.present or task.basis) and stored.add.digest == task.digest

    def take(self, task: Task, stored: Stored, differs: str) -> Reused | None:
        del self._past.finished[stored.add.key]
        disk, task.disk, trace = task.disk, None, stored.trace
        is_older = stored.position < task.stamp
        if is_older and stored.basis == NO_BASIS and task.line:
            self._say_not_run_again(task)
        # The children that it added hold its old code, and one that has yet to succeed must get the new.
        has_old_children = stored.add.key in self._past.with_unfinished_children and self._has_new_code(task, stored)
        objection = stored.objection or (_WITH_OLD_CHILDREN if has_old_children else "")
        found = objection or ("" if self._keep_done else differs) or self._load(stored)
        if isinstance(found, str):
            task.trace = trace
            self.supersede(task, found)
            return None
        is_newer = is_older and (stored.basis == NO_BASIS or bool(differs))
        if differs or is_newer or not self._is_same(task, stored):
            trace = self.refreshed(task, trace, disk) if differs and trace and disk else trace
            self._keep(task, stored, is_newer, trace if differs else None)
        else:
            self._journal.reuse(task.id)
        if trace is not None and disk is not None:
            self.observations.reused(task, trace, disk, self._actions.now)
        task.stamp = NOW if is_newer else max(task.stamp, stored.position)
        return found

    def _has_new_code(self, task: Task, stored: Stored) -> bool:
        old, new = self._past.bases.get(stored.basis, {}), task.basis.parts if task.basis else {}
        return any(name in old and name in new and old[name] != new[name] for name in (CODE, VOUCHED))

    def _difference(self, task: Task, stored: Stored, is_checked: bool) -> str:
        """``is_checked``: the files of its trace are as they should be, though a later task may have changed them."""
        links = task.links
        inputs, outputs = (links.files, links.outputs) if links else (None, None)
        basis = stored.present or task.basis
        now = Fingerprint(basis.parts if basis else {}, task.digest, inputs, outputs)
        then = Fingerprint(self._past.bases.get(stored.basis, {}), stored.add.digest, stored.inputs, stored.outputs)
        if stored.basis == NO_BASIS:
            now, then = now._replace(basis={}, own=""), then._replace(own="")

        def is_excused(name: str, is_input: bool) -> bool:
            """A later task has declared that change."""
            if is_checked and stored.trace and name in self._traced(stored.trace):
                return True
            later = self._past.last_writer.get(name)
            if later is None or later.position <= stored.position:
                return False
            is_in_folder = not is_input and any(name.startswith(f"{other}/") for other in stored.outputs or ())
            left = (later.outputs or later.inputs or {}).get(name)
            present = ((inputs if is_input else outputs) or {}).get(name)
            return (is_in_folder or name in later.rewritten) and same_file(left, present)

        if (
            task.spec.kind != WAIT
            and stored.basis != NO_BASIS
            and (gone := (then.inputs or {}).keys() - (inputs or {}))
        ):
            return f"it no longer has the input {min(gone)}"
        has_words = stored.run.observes and task.spec.kind != CALL
        return difference(then, now, is_excused) or (other_words(then.basis, now.basis) if has_words else "")

    def _traced(self, trace: Trace) -> set[str]:
        return {name for name, stamp in self._past.files.entries(trace.used + trace.left) if len(stamp) == 3}

    def _load(self, stored: Stored) -> Reused | str:
        """Or why it cannot be."""
        if stored.value is None and stored.children is None:
            return Reused(stored, None, None)
        try:
            value = None if stored.value is None else self._journal.fetch(stored.value)
            children = None if stored.children is None else added_tasks.unpack(self._journal.fetch(stored.children))
        except Exception as reason:
            return str(reason)
        if value is not None and stored.run.home != self._past.home and (why := self._past.names_old_home(value)):
            return why
        return (value is not None and sent_mail.objection(value)) or Reused(stored, value, children)

    def _keep(self, task: Task, stored: Stored, is_newer: bool, trace: Trace | None) -> None:
        """The result gains the task's fingerprint, so that the next run finds no difference."""
        was = "" if stored.add.key == task.key else stored.add.key
        record = records.Keep(task.id, was, self.basis_id(stored.present or task.basis), is_newer, trace=trace)
        if (links := task.links) is not None:
            declared = len(task.spec.options.outputs)  # they come first, and then the files of folders
            outputs = enumerate((links.outputs or {}).items())
            kept = {name: stamp for at, (name, stamp) in outputs if at < declared or name in (stored.outputs or ())}
            record.inputs = stored.inputs if links.files is None else links.files
            record.outputs = kept or None
            record.since = links.since
        self._journal.write(record)

    def _say_not_run_again(self, task: Task) -> None:
        if _AFTER_A_RERUN not in self._said and not self._keep_done:
            self._said.add(_AFTER_A_RERUN)
            advice = "but has no fingerprint, so it is kept. If it should run again, use 'mpirun-kit forget'"
            self._warn(task, f"follows a line that ran later, {advice}")

    def supersede(self, task: Task, why: str) -> None:
        if task.spec.kind != WAIT:
            self._last_reason = why
            self._journal.write(records.Why(task.id, printable(why)))
            self._unbegun.add(task)
            self.count_reason(why, task.id, str(task))

    def take_last_reason(self) -> str:
        """Why the task that was last refused its result runs again. Nothing, if it had none."""
        why, self._last_reason = self._last_reason, ""
        return why

    def count_reason(self, why: str, task: int, name: str, count: int = 1) -> None:
        first = self._reasons.get(why) or _Reason(task, name, 0)
        self._reasons[why] = first._replace(tasks=first.tasks + count)

    def say_reasons(self) -> None:
        """The journal counts them all. The user hears each reason once."""
        for why, (task, name, count) in self._reasons.items():
            message = f"and {count - 1:,} more run again: {why}" if count > 1 else f"runs again: {why}"
            self._journal.write(records.Note(self._actions.now, "rerun", printable(message), task))
            if why not in self._said:
                self._said.add(why)
                self._actions.for_console.append(("event", "rerun", brief(name, 120), message))
        self._reasons.clear()

    def track(self, task: Task) -> None:
        """Have the journal say when the task starts, and what its files then are."""
        if not task.settled and not task.is_reused and not (task.links and task.links.since):
            self._unbegun.add(task)
            if task.began and task.payload is not None:
                self.begin(task)

    def begin(self, task: Task) -> None:
        """The task is about to be handed to an agent."""
        if task not in self._unbegun and task.key not in self._past.unfinished:
            return
        self._unbegun.discard(task)
        links, basis = task.linked(), self.basis_id(task.basis)
        links.since = links.since or task.began
        last = self._past.unfinished.pop(task.key, None)
        if last is not None and (self._keep_done or self._continues(task, last.digest, last.begin, last.position)):
            links.since = last.begin.since
        was = task.record.was if task.record and task.record.was != task.key else ""
        self._journal.write(records.Begin(task.id, links.since, was, basis, links.files, links.outputs))
        self._actions.writes_first = True

    def _continues(self, task: Task, digest: str, begin: records.Begin, position: int) -> bool:
        """Whether it is the same work as an earlier run's attempt."""
        then = Fingerprint(self._past.bases.get(begin.basis, {}), digest, begin.inputs)
        now = Fingerprint(task.basis.parts if task.basis else {}, task.digest, task.linked().files)
        return position >= task.stamp and not difference(then, now, lambda name, _: name in (begin.outputs or ()))


def _content(parts: Mapping[str, Stamp]) -> frozenset[tuple[str, Stamp]]:
    return frozenset(parts.items())
