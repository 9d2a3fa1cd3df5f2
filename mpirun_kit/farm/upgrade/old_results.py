"""Judges the results of formats 1 to 3, which lack some of what today's are judged by."""

from mpirun_kit.farm.resume.reuse import AFTER_A_RERUN, Judge, Reused
from mpirun_kit.farm.state.fingerprint import Basis, Fingerprint
from mpirun_kit.farm.state.past import Stored
from mpirun_kit.farm.tasks.tasks import Task
from mpirun_kit.farm.wire.messages import CALL

WITH_FINGERPRINTS = 3  # the first format whose results have those, and the mail that their tasks sent
WITH_TRACES = 4  # the first in which files were observed
NO_BASIS = -1  # of a result that was stored without a fingerprint, and takes that of the task which reuses it


class OldResult(Stored):
    """A finished task of an earlier format, with what was found out as its task was added or examined."""

    present: Basis | None = None  # to compare it with, in place of its task's own
    differs: str = ""

    @property
    def is_observed(self) -> bool:
        return False


class OldJudge(Judge):
    """The judge of a folder that earlier releases have used."""

    def differs(self, task: Task, stored: Stored) -> str:
        return (stored.differs if isinstance(stored, OldResult) else "") or super().differs(task, stored)

    def _basis(self, task: Task, stored: Stored) -> Basis | None:
        return (stored.present if isinstance(stored, OldResult) else None) or task.basis

    def _fingerprints(self, task: Task, stored: Stored) -> tuple[Fingerprint, Fingerprint]:
        """What only one of the two has makes no difference."""
        then, now = super()._fingerprints(task, stored)
        if stored.basis == NO_BASIS:
            inputs = {name: stamp for name, stamp in (then.inputs or {}).items() if name in (now.inputs or ())}
            return then._replace(own="", inputs=inputs), now._replace(basis={}, own="")
        if isinstance(stored, OldResult):
            then = then._replace(basis={name: then.basis.get(name, stamp) for name, stamp in now.basis.items()})
        return then, now

    def _overrules(self, task: Task, stored: Stored, differs: str) -> bool:
        """A line with no fingerprint is kept after a rerun, as its own release would have kept it."""
        is_kept = bool(task.line) and stored.basis == NO_BASIS and differs == AFTER_A_RERUN
        if is_kept and not self.keeps_done:
            advice = "but has no fingerprint, so it is kept. If it should run again, use 'mpirun-kit forget'"
            self._actions.warn_once(advice, task, f"follows a line that ran later, {advice}")
        return is_kept or self.keeps_done

    def take(self, task: Task, stored: Stored, differs: str) -> Reused | None:
        found = super().take(task, stored, differs)
        if found is not None and task.spec.kind == CALL and stored.run.format < WITH_FINGERPRINTS:
            self._mailboxes.replay(task.name, [], are_stored=False)
        return found
