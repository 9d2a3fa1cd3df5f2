"""``Watch``, the thread that applies one to a job, and the rule by which it judges each round."""

import collections
import contextlib
import glob
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

from mpirun_kit.errors import InvalidValue
from mpirun_kit.expr import arguments
from mpirun_kit.expr.commands import PrivateCommand, Runner, private_command
from mpirun_kit.expr.ranks import distinct
from mpirun_kit.process import modules, tree
from mpirun_kit.process.shared_disk import WorkingClock
from mpirun_kit.units import brief, seconds, span, whole
from mpirun_kit.watch.meters import Reading

Verdict = Literal["progressing", "busy", "hung", "stalled", "frozen", "unknown"]
BAD: tuple[Verdict, ...] = ("hung", "stalled", "frozen")

_SLOW_FILES = 2.0  # seconds for a look at files, past which their disk has stalled
Probed = Literal["passed", "failed", "timed out", "skipped", ""]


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


def judge(watch: Watch, quiet: float, seen: Reading, probe: Probed) -> tuple[Verdict, str]:
    """The verdict and its reason, after ``quiet`` seconds without progress. ``seen`` has the window's highest use."""
    if probe == "passed":
        return "progressing", "the probe passed"
    if quiet < watch.patience:
        return "progressing", f"last progress {span(quiet)} ago"
    facts = f"no progress for {span(quiet)}"
    if probe:
        facts += f", the probe {'was skipped' if probe == 'skipped' else probe}"
    if seen.frozen:
        return "frozen", f"{facts}, and the node {seen.frozen} is silent while the others answer"
    use = f"{seen.busiest} at {seen.utilisation:.0%}"
    busy = seen.utilisation > watch.threshold
    overdue = watch.stall is not None and quiet >= watch.stall and probe != "skipped"
    if busy and not overdue:
        return "busy", f"{facts}, but {use}"
    if seen.blind:
        return "unknown", f"{facts}, and {seen.blind}"
    if busy:
        return "stalled", f"{facts}, although {use}"
    return "hung", f"{facts}, and {use}"


class Gauge(Protocol):
    """A ``Meter`` for this node, or the samples of several."""

    def pace(self, patience: float) -> float: ...
    def read(self, max_age: float) -> Reading: ...


class Watcher(threading.Thread):
    """The thread that samples one job and judges it.

    Calls ``tell(verdict, reason, kills)`` after each round. Its times leave out suspensions, and stalls of the disk.
    """

    def __init__(
        self,
        watch: Watch,
        gauges: Sequence[Gauge],
        tell: Callable[[Verdict, str, bool], None],
        cwd: str = ".",
        files: Sequence[str] = (),
    ) -> None:
        super().__init__(name="mpirun_kit watch", daemon=True)
        self.watch, self._files = watch, files or watch.files
        self._gauges = gauges
        self._tell = tell
        self._cwd = os.path.abspath(cwd)
        self._clock = WorkingClock(self._cwd, watch.patience)
        self._progress = 0.0
        self._finished = threading.Event()
        self._prober: threading.Thread | None = None
        self._skips = 0

    def progressed(self) -> None:
        self._progress = self._clock.elapsed()

    def finish(self) -> None:
        self._finished.set()

    def run(self) -> None:
        with contextlib.closing(self._clock):
            self._judge_rounds()

    def _judge_rounds(self) -> None:
        watch = self.watch
        clock = self._clock.elapsed
        is_disk_named = False
        window: collections.deque[tuple[float, Reading]] = collections.deque()
        sizes = self._sizes()
        last_round = clock()
        pace = 0.0
        while not self._finished.wait(pace):
            pace = min(gauge.pace(watch.patience) for gauge in self._gauges)
            readings = [gauge.read(pace / 2) for gauge in self._gauges]
            if self._clock.meter.is_stalled:
                if not is_disk_named and not watch.paused and self._clock.meter.disk_is_silent():
                    self._tell("unknown", f"the disk of {self._cwd} does not answer", False)
                    is_disk_named = True
                continue
            is_disk_named = False
            now = clock()
            window.extend((now, reading) for reading in readings)
            while window[0][0] < now - watch.patience * 0.75:  # the work that ended in progress is not counted
                window.popleft()
            if sizes != (sizes := self._sizes()) or watch.paused or clock() - now > _SLOW_FILES:
                self.progressed()
            quiet = clock() - self._progress
            just_due = quiet >= watch.patience and last_round < self._progress + watch.patience
            if watch.paused or not (just_due or now - last_round >= watch.patience):
                continue
            top = max((reading for _, reading in window), key=lambda reading: reading.utilisation)
            probe = self._probe(quiet, top.utilisation > watch.threshold)
            if probe == "passed":
                self.progressed()
            last_round = clock()
            blind = next((reading.blind for reading in readings if reading.blind), "")
            frozen = next((reading.frozen for reading in readings if reading.frozen), "")
            seen = replace(top, blind=blind, frozen=frozen)
            verdict, reason = judge(watch, last_round - self._progress, seen, probe)
            if watch.files and not sizes and verdict != "progressing":
                reason += f"; no file matches {brief(', '.join(watch.files), 100)} in {self._cwd}"
            if self._finished.is_set() or watch.paused:
                continue
            kills = verdict in BAD and watch.on_hang == "kill"
            if kills and self._was_a_stall():
                continue
            self._tell(verdict, reason, kills)
            if kills:
                return

    def _was_a_stall(self) -> bool:
        """Whether the disk has begun to stall since it was last asked. The job then gets its whole patience again."""
        asked = time.monotonic()
        with contextlib.suppress(OSError):
            os.close(os.open(self._cwd, os.O_RDONLY | os.O_DIRECTORY))
        if is_slow := time.monotonic() - asked > _SLOW_FILES:
            self.progressed()
        return is_slow or self._finished.is_set()

    def _sizes(self) -> dict[str, tuple[int, int]]:
        sizes = {}
        for pattern in self._files:
            inside = glob.glob(os.path.join(pattern, "*"), root_dir=self._cwd)  # of a folder that is named
            for name in {pattern, *glob.glob(pattern, root_dir=self._cwd), *inside}:
                with contextlib.suppress(OSError):
                    status = os.stat(os.path.join(self._cwd, name))
                    sizes[name] = status.st_size, status.st_mtime_ns
        return sizes

    def _probe(self, quiet: float, busy: bool) -> Probed:
        watch = self.watch
        if watch.probe is None or quiet < watch.patience:
            return ""
        if busy and self._skips < watch.max_skips and (watch.stall is None or quiet < watch.stall):
            self._skips += 1
            return "skipped"
        self._skips = 0
        probe = PrivateCommand(watch.probe, {}) if isinstance(watch.probe, str) else watch.probe
        if not isinstance(probe, PrivateCommand):
            return self._call(probe)
        environ = {**os.environ, **probe.variables}
        status = tree.run_within(probe.text, watch.probe_timeout, environ, stdout=subprocess.DEVNULL, cwd=self._cwd)
        return "timed out" if status is None else "failed" if status else "passed"

    def _call(self, probe: Callable[[], object]) -> Probed:
        """Call a probe. A callable cannot be killed, so no second call is made while one still hangs."""
        answer: list[Probed] = []

        def call() -> None:
            try:
                answer.append("passed" if probe() else "failed")
            except BaseException:
                answer.append("failed")
                raise  # threading prints it

        if self._prober is None or not self._prober.is_alive():
            self._prober = threading.Thread(target=call, name="mpirun_kit probe", daemon=True)
            self._prober.start()
            self._prober.join(self.watch.probe_timeout)
        return answer[0] if answer else "timed out"
