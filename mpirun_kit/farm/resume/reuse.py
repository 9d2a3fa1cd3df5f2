"""Decides whether a task takes an earlier run's result, and says why when it does not."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from mpirun_kit.farm.actors import Mailboxes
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
from mpirun_kit.farm.state.past import LastAttempt, Stored, names
from mpirun_kit.farm.state.records import Trace
from mpirun_kit.farm.tasks.actions import Actions
from mpirun_kit.farm.tasks.tasks import NOW, Task
from mpirun_kit.farm.wire import attachments
from mpirun_kit.farm.wire.blobs import Packed
from mpirun_kit.farm.wire.messages import CALL, WAIT, Observed
from mpirun_kit.units import brief, printable

if TYPE_CHECKING:
    from mpirun_kit.farm.resume.keys import Words
    from mpirun_kit.farm.state.file_index import Disk

AFTER_A_RERUN = "a task before it ran again"
_WITH_OLD_CHILDREN = "its code changed, and a task that it added has yet to succeed"


Reused = tuple[Packed | None, attachments.AddedTasks | None]  # a result that holds, and the tasks that it added


class _Rerun(NamedTuple):
    """Why a task runs again, and the key of the result that this makes void, if that is not its own."""

    why: str = ""
    was: str = ""


class Judge:
    """Compares tasks with the past. With ``keep_done``, no difference counts. In a dry run, no reason is said."""

    def __init__(
        self, actions: Actions, mailboxes: Mailboxes, words: Callable[[], Words], keep_done: bool, dry_run: bool
    ) -> None:
        self.observations = Observations(actions.journal, self._of_scripts)
        self.keeps_done = keep_done
        self.is_dry = dry_run
        self._actions = actions
        self._mailboxes = mailboxes
        self._words = words
        self._journal = actions.journal
        self._past = actions.journal.past
        self._basis_ids = {frozenset(parts.items()): number for number, parts in self._past.bases.items()}
        self._has_incomparable = False
        self._unbegun: dict[Task, _Rerun] = {}  # that need a record before they start
        self._reasons: dict[str, tuple[int, str, int]] = {}  # for each: the first task's id and name, and the count
        self._said: set[str] = set()

    def basis_id(self, basis: Basis | None) -> int:
        """Its number in the journal. One that is new is recorded."""
        if basis is None:
            return 0
        if not basis.id and basis.parts:
            content = frozenset(basis.parts.items())
            if content not in self._basis_ids:
                self._basis_ids[content] = number = len(self._basis_ids)
                self._journal.write(records.BasisRecord(number, dict(basis.parts)))
            basis.id = self._basis_ids[content]
            self._has_incomparable |= (INCOMPARABLE,) in basis.parts.values()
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
        """Give a reason for a task with no stored result, if its arguments name the folder of a case that has moved."""
        pieces = task.payload if isinstance(task.payload, tuple) else ()
        if self._past.old_homes and any(type(each) is bytes and names(self._past.home, each) for each in pieces):
            self.supersede(task, "the case has moved, and it is given a path in the new folder")

    def may_keep(self, task: Task) -> bool:
        """Whether it has a result that is kept whatever has changed."""
        return self.keeps_done and (stored := self._past.finished.get(task.key)) is not None and not stored.objection

    def differs(self, task: Task, stored: Stored) -> str:
        """Why its fingerprint or its files are not those of the result."""
        trace = stored.trace
        why = self.objection(task, trace, task.disk) if trace and task.disk else ""
        has_files = task.links or stored.inputs
        if not self._is_same(task, stored) or has_files or self._has_incomparable or INCOMPARABLE in task.digest:
            why = self._difference(task, stored, is_checked=not why) or why
        if why or stored.position >= task.stamp:
            return why
        is_judged_alone = task.line and (stored.is_observed or task.spec.kind == WAIT)
        return "" if is_judged_alone else AFTER_A_RERUN

    def _basis(self, task: Task, stored: Stored) -> Basis | None:
        """The basis that a result is compared with, and gains if it is kept."""
        return task.basis

    def _is_same(self, task: Task, stored: Stored) -> bool:
        return stored.basis == self.basis_id(self._basis(task, stored)) and stored.add.digest == task.digest

    def _overrules(self, task: Task, stored: Stored, differs: str) -> bool:
        """Whether a result is taken in spite of that difference."""
        return self.keeps_done

    def take(self, task: Task, stored: Stored, differs: str) -> Reused | None:
        """Record that the task reuses the result, or else why it runs again."""
        del self._past.finished[task.key]
        disk, task.disk, trace = task.disk, None, stored.trace
        was = "" if stored.add.key == task.key else stored.add.key
        # The children that it added hold its old code, and one that has yet to succeed must get the new.
        has_old_children = stored.add.key in self._past.with_unfinished_children and self._has_new_code(task, stored)
        objection = stored.objection or (_WITH_OLD_CHILDREN if has_old_children else "")
        if differs and not objection and not self._overrules(task, stored, differs):
            objection = differs
        if isinstance(found := objection or self._load(stored), str):
            task.trace = trace
            self.supersede(task, found, was)
            return None
        is_newer = bool(differs) and stored.position < task.stamp
        if differs or not self._is_same(task, stored):
            trace = self.refreshed(task, trace, disk) if differs and trace and disk else trace
            self._keep(task, stored, records.Keep(task.id, was, is_newer=is_newer, trace=trace if differs else None))
        else:
            self._journal.reuse(task.id)
        if trace is not None and disk is not None:
            self.observations.reused(task, trace, disk, self._actions.now)
        if (value := found[0]) and task.spec.kind == CALL:
            self._mailboxes.replay(task.name, attachments.letters_of(value))
        task.stamp = NOW if is_newer else max(task.stamp, stored.position)
        return found

    def _has_new_code(self, task: Task, stored: Stored) -> bool:
        old, new = self._past.bases.get(stored.basis, {}), task.basis.parts if task.basis else {}
        return any(name in old and name in new and old[name] != new[name] for name in (CODE, VOUCHED))

    def _fingerprints(self, task: Task, stored: Stored) -> tuple[Fingerprint, Fingerprint]:
        """That of the result, and that of the task now."""
        links = task.links
        inputs, outputs = (links.files, links.outputs) if links else (None, None)
        basis = self._basis(task, stored)
        then = Fingerprint(self._past.bases.get(stored.basis, {}), stored.add.digest, stored.inputs, stored.outputs)
        return then, Fingerprint(basis.parts if basis else {}, task.digest, inputs, outputs)

    def _difference(self, task: Task, stored: Stored, is_checked: bool) -> str:
        """Compare the fingerprints. ``is_checked``: the files of its trace have been found to be as they should."""
        then, now = self._fingerprints(task, stored)

        def is_excused(name: str, is_input: bool) -> bool:
            """Whether the trace has answered for that file, or a later task has declared its change."""
            if is_checked and stored.trace and name in self._traced(stored.trace):
                return True
            later = self._past.last_writer.get(name)
            if later is None or later.position <= stored.position:
                return False
            is_in_folder = not is_input and any(name.startswith(f"{other}/") for other in stored.outputs or ())
            left = (later.outputs or later.inputs or {}).get(name)
            present = ((now.inputs if is_input else now.outputs) or {}).get(name)
            return (is_in_folder or name in later.rewritten) and same_file(left, present)

        if task.spec.kind != WAIT and (gone := (then.inputs or {}).keys() - (now.inputs or {})):
            return f"it no longer has the input {min(gone)}"
        has_words = task.spec.kind != CALL
        return difference(then, now, is_excused) or (other_words(then.basis, now.basis) if has_words else "")

    def _traced(self, trace: Trace) -> set[str]:
        return {name for name, stamp in self._past.files.entries(trace.used + trace.left) if len(stamp) == 3}

    def _load(self, stored: Stored) -> Reused | str:
        """Read a result, or say why it cannot be used."""
        try:
            value = None if stored.value is None else self._journal.fetch(stored.value)
            children = (
                None if stored.children is None else attachments.unpack_tasks(self._journal.fetch(stored.children))
            )
        except Exception as reason:
            return str(reason)
        if value is not None and stored.run.home != self._past.home and (why := self._past.names_old_home(value)):
            return why
        return (value is not None and attachments.objection_to_mail(value)) or (value, children)

    def _keep(self, task: Task, stored: Stored, record: records.Keep) -> None:
        """Give the result the task's fingerprint, so that the next run finds no difference."""
        record.basis = self.basis_id(self._basis(task, stored))
        if (links := task.links) is not None:
            declared = len(task.spec.options.outputs)  # they come first, and then the files of folders
            outputs = enumerate((links.outputs or {}).items())
            kept = {name: stamp for at, (name, stamp) in outputs if at < declared or name in (stored.outputs or ())}
            record.inputs = stored.inputs if links.files is None else links.files
            record.outputs = kept or None
            record.since = links.since
        self._journal.write(record)

    def supersede(self, task: Task, why: str, was: str = "") -> None:
        """Record why a finished task runs again."""
        if task.spec.kind != WAIT:
            self._journal.write(records.Why(task.id, printable(why)))
            self._unbegun[task] = _Rerun(why, was)
            self.count_reason(why, task.id, str(task))

    def reason(self, task: Task) -> str:
        """Why a task that has yet to begin runs again. Nothing, if it had no result."""
        return self._unbegun.get(task, _Rerun()).why

    def count_reason(self, why: str, task: int, name: str, count: int = 1) -> None:
        if not self.is_dry:
            task, name, so_far = self._reasons.get(why, (task, name, 0))
            self._reasons[why] = task, name, so_far + count

    def say_reasons(self) -> None:
        """Record how many tasks have run again for each reason since the last call. The user hears each once."""
        for why, (task, name, count) in self._reasons.items():
            message = f"and {count - 1:,} more run again: {why}" if count > 1 else f"runs again: {why}"
            self._journal.write(records.Note(self._actions.now, "rerun", printable(message), task))
            if why not in self._said:
                self._said.add(why)
                self._actions.event("rerun", brief(name, 120), message)
        self._reasons.clear()

    def track(self, task: Task) -> None:
        """Have the journal say when the task starts, and what its files then are."""
        if not task.settled and not task.is_reused and not (task.links and task.links.since):
            self._unbegun.setdefault(task, _Rerun())
            if task.began and task.payload is not None:
                self.begin(task)

    def begin(self, task: Task) -> None:
        """Before a task is handed to an agent, record that its result is void, if it had one or is tracked."""
        if task not in self._unbegun and task.key not in self._past.unfinished:
            return
        was = self._unbegun.pop(task, _Rerun()).was
        links, basis = task.linked(), self.basis_id(task.basis)
        links.since = links.since or task.began
        last = self._past.unfinished.pop(task.key, None)
        if last is not None and (self.keeps_done or self._continues(task, last)):
            links.since = last.begin.since
        self._journal.write(records.Begin(task.id, links.since, was, basis, links.files, links.outputs))
        self._actions.writes_first = True

    def _continues(self, task: Task, last: LastAttempt) -> bool:
        """Whether it is the same work as an earlier run's attempt."""
        then = Fingerprint(self._past.bases.get(last.begin.basis, {}), last.digest, last.begin.inputs)
        now = Fingerprint(task.basis.parts if task.basis else {}, task.digest, task.linked().files)
        outputs = last.begin.outputs or ()
        return last.position >= task.stamp and not difference(then, now, lambda name, _: name in outputs)
