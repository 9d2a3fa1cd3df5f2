"""The thread that applies a watch to one job, and the rule by which it judges each round."""

import collections
import contextlib
import glob
import os
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, Protocol

from mpirun_kit.expr.commands import PrivateCommand
from mpirun_kit.process import tree
from mpirun_kit.process.shared_disk import WorkingClock
from mpirun_kit.units import brief, span
from mpirun_kit.watch.meters import Reading
from mpirun_kit.watch.settings import BAD, Verdict, Watch

_SLOW_FILES = 2.0  # seconds for a look at files, past which their disk has stalled
Probed = Literal["passed", "failed", "timed out", "skipped", ""]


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
