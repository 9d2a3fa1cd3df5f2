"""The settings of a watch, and what it last concluded."""

import glob
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from mpirun_kit.errors import InvalidValue
from mpirun_kit.expr import arguments
from mpirun_kit.expr.commands import PrivateCommand, Runner, private_command
from mpirun_kit.expr.ranks import distinct
from mpirun_kit.process import modules
from mpirun_kit.units import seconds, whole

Verdict = Literal["progressing", "busy", "hung", "stalled", "frozen", "unknown"]
BAD: tuple[Verdict, ...] = ("hung", "stalled", "frozen")


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A watch's last verdict. Progressing and busy rounds are good; hung, stalled and frozen ones are bad."""

    verdict: Verdict
    reason: str
    time: float
    good: int = 0
    bad: int = 0


class Watch:
    """Tells a busy job from a hung one.

    After ``patience`` without output, growth of ``files`` (names or patterns) or a passed ``probe``, the job is busy
    if its use of CPU or GPU is over ``threshold``, and hung if not. Busy for ``stall`` is stalled. While it is busy
    the probe is skipped, at most ``max_skips`` rounds in a row.
    """

    def __init__(
        self,
        patience: float | str,
        *,
        on_hang: Literal["warn", "kill"] = "warn",
        files: Iterable[str | os.PathLike[str]] | str | os.PathLike[str] = (),
        probe: Runner | PrivateCommand | str | Callable[[], object] | None = None,
        probe_timeout: float | str = 10,
        threshold: float = 0.05,
        stall: float | str | None = None,
        max_skips: int = 3,
    ) -> None:
        self.patience = seconds(patience, "Watch's patience")
        self.probe_timeout = seconds(probe_timeout, "probe_timeout")
        self.stall = None if stall is None else seconds(stall, "stall")
        self.max_skips = whole(max_skips, "max_skips", 0)
        self.files = arguments.arguments(files)
        if on_hang not in ("warn", "kill"):
            raise InvalidValue(f"on_hang must be 'warn' or 'kill', not {on_hang!r}.")
        if not isinstance(threshold, (int, float)) or not 0 < threshold < 1:
            raise InvalidValue(f"threshold is a share of one CPU or GPU, between 0 and 1, not {threshold!r}.")
        if self.stall is not None and self.stall <= self.patience:
            raise InvalidValue(f"stall ({stall}) must be longer than the patience ({patience}).")
        if not (probe is None or isinstance(probe, (Runner, PrivateCommand, str)) or callable(probe)):
            raise InvalidValue(f"probe must be a command, shell text or a callable, not {probe!r}.")
        self.on_hang, self.threshold = on_hang, threshold
        self.probe = _for_a_shell(probe) if isinstance(probe, Runner) else probe
        self.paused = False
        self._lender: int | None = None  # the process that gave it to a farm
        self._snapshot = Snapshot("unknown", "nothing has been watched yet", time.time())

    def pause(self) -> None:
        """Give no verdicts, as during a phase that is known to be quiet."""
        if self._lender not in (None, os.getpid()):
            raise InvalidValue(
                "This is a task's copy of the watch, and pausing it does nothing. Pause it in the script."
            )
        self.paused = True

    def resume(self) -> None:
        """Watch again, with the full patience."""
        self.paused = False

    def snapshot(self) -> Snapshot:
        """The last verdict, on whichever job this watch looked at last."""
        return self._snapshot


def _for_a_shell(probe: Runner) -> PrivateCommand | str:
    is_serial = all(stage.job is None and stage.threads != 0 for stage in probe.stages)
    if is_serial and any(stage.environ or stage.module_names for stage in probe.stages):
        return private_command(modules.loaded(probe, os.environ))
    return probe.to_shell()


def record(watch: Watch, verdict: Verdict, reason: str) -> None:
    old = watch.snapshot()
    good, bad = verdict in ("progressing", "busy"), verdict in BAD
    watch._snapshot = Snapshot(verdict, reason, time.time(), old.good + good, old.bad + bad)  # noqa: SLF001


def patterns(watch: Watch, runner: Runner) -> tuple[str, ...]:
    """The watch's files, in the caller's directory and in each one that the command runs in."""
    folders = {stage.cwd or "." for stage in runner.stages} | {
        os.path.join(stage.cwd or ".", (rank.runner.stages[-1].cwd if rank.runner else rank.cwd) or ".")
        for stage in runner.stages
        for rank in (distinct(stage.job.ranks) if stage.job else ())
    }
    others = sorted(set(map(os.path.normpath, folders)) - {"."})
    return (*watch.files, *(os.path.join(glob.escape(folder), name) for folder in others for name in watch.files))


def lend(watch: Watch) -> dict[str, Any]:
    """The keywords that make a copy of it in another process."""
    watch._lender = os.getpid()  # noqa: SLF001
    names = ("patience", "on_hang", "files", "probe", "probe_timeout", "threshold", "stall", "max_skips")
    return {name: getattr(watch, name) for name in names}
