"""Reads and judges the results of formats 1 to 3, which lack some of what today's are judged by."""

import os.path
import re
import shlex
from collections.abc import Iterable
from typing import Any

from mpirun_kit.cluster.plugin_api.launcher import Details
from mpirun_kit.cluster.site import Site
from mpirun_kit.farm.resume.reuse import AFTER_A_RERUN, Judge, Reused
from mpirun_kit.farm.state.fingerprint import Basis, Fingerprint
from mpirun_kit.farm.state.past import Stored
from mpirun_kit.farm.state.records import Add, Note, Run
from mpirun_kit.farm.tasks.tasks import Task
from mpirun_kit.farm.wire.messages import CALL
from mpirun_kit.units import brief

_FIELDS = """why_site why_launcher parts why_env notes layout unset clear stack folder obstacle binding names_hosts
    needs_folder before cancel wrapper movable waits_for_room isolate in_order site"""

WITH_FINGERPRINTS = 3  # the first format whose results have those, and the mail that their tasks sent
WITH_TRACES = 4  # the first in which files were observed
NO_BASIS = -1  # of a result that was stored without a fingerprint, and takes that of the task which reuses it

_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PIECE = rf"\.env\((?:{_TEXT}|[^'\")])*\)|{_TEXT}"
_VALUE = rf"(=|: )(?:{_TEXT})|{_TEXT}"


class DetailsTuple:
    """The old ``Details``. pickle calls ``__new__`` with its fields, and takes whatever that returns."""

    def __new__(cls, *values: Any) -> Any:
        old = dict(zip(_FIELDS.split(), values, strict=True))
        reasons = old.pop("why_env")
        unset = old.pop("unset")
        stack = old.pop("stack")
        env = {name: (None if name in unset else "", why) for name, why in reasons.items()}
        if stack is not None and old["site"].stack is None:  # a serial program's plan had no site
            old["site"] = Site(stack="unlimited" if stack < 0 else f"{stack >> 10}K")
        return Details(**old, env=env)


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


def child_entry(stored: tuple[Any, ...], run: Run, home: str) -> tuple[Any, ...]:
    """The fields of an ``AddedTask``. Format 3 had one more. Before it, a command in ASCII was a string."""
    kind, name, payload, given, *rest = stored
    if run.format >= WITH_FINGERPRINTS:
        return kind, name, payload, {key: value for key, value in given.items() if key != "writes"}, *rest[:5]
    name = name if kind == "call" else without_values(name)
    payload = payload.encode() if isinstance(payload, str) else payload
    options = _options(given)
    # Format 1 did not record the farm's directory. A child runs where its parent does, unless it chose a place in here.
    if not run.home and not f"{options.get('cwd')}{os.sep}".startswith(os.path.join(home, "")):
        options.pop("cwd", None)
    return kind, name, payload, options, *rest, name if len(name) < 300 else brief(name)


def _options(stored: dict[str, Any]) -> dict[str, Any]:
    """It had one more field, and kept a watch's callable probe as a command that named a module of the kit."""
    current = {name: value for name, value in stored.items() if name != "reports"}
    probe = (current.get("watch") or {}).get("probe")
    if probe and "from mpirun_kit.farm.node.probe import main" in probe:
        current["watch"] = {**current["watch"], "probe": None, "pickled_probe": shlex.split(probe)[-1]}
    return current


def for_people(run: Run, tasks: Iterable[Add], notes: Iterable[Note]) -> None:
    """Fill in the fields that formats 1 and 2 had only within a name or a message."""
    if run.format >= WITH_FINGERPRINTS:
        return
    for add in (add for add in tasks if not add.line):
        add.name = without_values(add.name)
        stem, _, number = (add.name if add.parent else add.key).rpartition("#")
        add.kind = add.kind or stem or add.name
        if stem and (add.parent or number.isdecimal()) and re.search(r"(exe|mpi)\(", add.name):
            add.is_command, add.number = True, 0 if add.parent else int(number)
    for note in notes:
        if note.kind == "node_lost":
            note.host = note.host or note.message.partition(" ")[0]
        elif note.kind == "verdict":
            note.verdict = note.verdict or note.message.partition(":")[0]


def without_values(name: str) -> str:
    """A name from format 1, which held the values that were given to ``.env()``, with ``...`` in their place."""

    def hide_value(text: re.Match[str]) -> str:
        return text[1] + "..." if text[1] else text[0]

    def hide_call(piece: re.Match[str]) -> str:
        return re.sub(_VALUE, hide_value, piece[0]) if piece[0].startswith(".") else piece[0]

    return re.sub(_PIECE, hide_call, name) if ".env(" in name else name
