"""The parts of a fingerprint for a task's directory and variables."""

import copy
import os
from collections.abc import Container, Iterable, Mapping

from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.farm.observing.states import Places
from mpirun_kit.farm.state.fingerprint import DIRECTORY, VARIABLE
from mpirun_kit.farm.state.records import Stamp
from mpirun_kit.farm.wire.blobs import text_digest
from mpirun_kit.process.variables import Changes, changed, is_listed

LINE = "MPIRUN_KIT_LINE"
# These only say which job, host, slot or shell this is. NCO's jobs export pid, jobid and pgmout.
_INCIDENTAL = """_ BASH_ BASHPID COLUMNS DISPLAY HOST HOSTNAME JOB_ID jobid LINENO MPIRUN_KIT_ OLDPWD pgmout pid PPID
    PWD RANDOM SECONDS SHLVL SSH_ TERM TMPDIR XDG_RUNTIME_DIR XDG_SESSION_ CUDA_VISIBLE_DEVICES
    ROCR_VISIBLE_DEVICES ZE_AFFINITY_MASK"""
_SCRATCH = ("TEMP", "TMP")  # are incidental if they name a folder, and may otherwise be a temperature


class Surroundings:
    """Says which variables count, and digests them. ``environ`` holds those that tasks get."""

    def __init__(self, environ: Mapping[str, str], places: Places, state: str) -> None:
        self.environ = environ
        self.places = places
        self.home = places.home
        self.state = os.path.realpath(state)
        schedulers, launchers = registry().schedulers(), registry().launchers()
        self._incidental = (
            *_INCIDENTAL.split(),
            *(name for each in schedulers for name in (*each.job_variables, *each.incidental_variables)),
            *(name for each in launchers for name in each.own_variables),
        )
        self._of_the_work = (LINE, *(name for each in schedulers for name in each.work_variables))

    def after(self, changes: Changes) -> "Surroundings":
        """A copy for the tasks that a script adds once it has changed ``os.environ``."""
        later = copy.copy(self)
        later.environ = changed(self.environ, changes)
        return later

    def parts(self, cwd: str, variables: Iterable[str]) -> dict[str, Stamp]:
        directory = text_digest(cwd), text_digest(os.path.relpath(cwd, self.state))
        return {DIRECTORY: directory, **self.of_variables(variables)}

    def of_variables(
        self, variables: Iterable[str], own: Mapping[str, str] | None = None, certain: Container[str] = ()
    ) -> dict[str, Stamp]:
        """A part for each that counts, as those that are ``certain`` all do. ``own`` are the task's own values."""
        parts: dict[str, Stamp] = {}
        for name in sorted(variables):
            value = (own or {}).get(name, self.environ.get(name))
            if name in certain or self.counts(name, value or ""):
                parts[VARIABLE + name] = ("" if value is None else text_digest(self._portable(value)),)
        return parts

    def counts(self, variable: str, value: str) -> bool:
        if variable in _SCRATCH:
            return not os.path.isabs(value)
        return is_listed(variable, self._of_the_work) or not is_listed(variable, self._incidental)

    def digest(self, texts: Iterable[str]) -> str:
        """A digest of shell text, in which paths in the farm's directory move with the case."""
        text = "\0".join(texts)
        return text and text_digest(text if self.home == os.sep else text.replace(self.home, "\1"))

    def _portable(self, value: str) -> str:
        """The value without the farm's directory at its start, so that it moves with the case."""
        if self.home != os.sep and (value + os.sep).startswith(self.home + os.sep):
            return "\0" + value.removeprefix(self.home)
        return value
