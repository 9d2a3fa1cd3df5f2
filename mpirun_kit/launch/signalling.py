"""Takes each signal to a command's ranks exactly once, and stops a command.

A signal from outside sets no clock: its sender decides how long to wait. When the kit itself stops a command, ``grace``
is the time from SIGTERM to SIGKILL.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from mpirun_kit.errors import warn
from mpirun_kit.launch.stages import StageRun
from mpirun_kit.process import proc_table, signals, tree
from mpirun_kit.process.pipeline import Pipeline
from mpirun_kit.process.proc_table import Process

_ENDING = (*signals.ENDING, signal.SIGINT, signal.SIGQUIT)  # these end the caller too, once its commands have ended
ByHelpers = Callable[[StageRun, int], str]  # signals a launch's ranks on their nodes, and says why if it missed some


class Signaller:
    """The signals of one command. ``cancel`` has its owner give it up, even before it has started."""

    def __init__(
        self,
        runs: Sequence[StageRun],
        pipeline: Pipeline,
        grace: float,
        by_helpers: ByHelpers,
        cancel: Callable[[], object],
    ) -> None:
        self._runs = runs
        self.pipeline = pipeline
        self.grace = grace
        self._by_helpers = by_helpers
        self._cancel = cancel
        self.has_ranks = any(run.runs_users_ranks for run in runs)
        self._witness: signals.Witness | None = None
        self._endings: list[threading.Thread] = []
        self.hurry = threading.Event()  # ends every wait
        self.is_told_to_end = False  # by a signal from outside
        self.has_ended = threading.Event()  # a signal's handler waits for this, so no logging comes before it
        self.is_done = threading.Event()  # its owner sets this once it has also said how the command ended

    def begin(self) -> None:
        """Start the witness, just before the launcher starts."""
        self._witness = signals.Witness() if self.has_ranks else None

    def hear(self, number: int) -> None:
        """Take a signal from outside. It returns at once."""
        if self.has_ended.is_set() or not (number in _ENDING or self.has_ranks):
            return
        thread = threading.Thread(target=self._pass_on, args=[number], name="mpirun_kit signal", daemon=True)
        thread.start()
        if number in _ENDING:
            self.is_told_to_end = True
            self._endings.append(thread)

    def _pass_on(self, number: int) -> None:
        if number in _ENDING and not self.pipeline.has_spawned:
            self._cancel()
        elif not self.has_ranks:
            self.pipeline.stop(self.grace, self.hurry, is_patient=True)
        else:
            time.sleep(signals.SENDING)
            self._send(number)
            if number in _ENDING:
                self._clear_up(math.inf)

    def stop(self) -> None:
        """End the command, and return when it has."""
        if not self.has_ranks:
            self.pipeline.stop(self.grace, self.hurry)
            return
        try:
            if not self.is_told_to_end:
                self._send(signal.SIGTERM)
            self._clear_up(self.grace)
        except BaseException:  # a second Ctrl-C
            self._clear_up(0)
            raise

    def end_launcher(self, run: StageRun) -> None:
        """Stop one that goes on after a rank has failed. The other stages of the pipeline read on to their end."""
        for launcher in [process for each, process in self._launchers() if each is run]:
            family = tree.members(tree.new_token(), [launcher.pid])
            launcher.send(signal.SIGTERM)
            tree.kill(tree.new_token(), tree.wait(family, self.grace, self.hurry))

    def _launchers(self) -> list[tuple[StageRun, Process]]:
        pids = ((run, self.pipeline.pid_of(index)) for index, run in enumerate(self._runs) if run.diagnosis)
        found = ((run, pid and proc_table.find(pid)) for run, pid in pids)
        return [(run, process) for run, process in found if process and process.is_alive]

    def _send(self, number: int) -> None:
        """Signal the ranks, by their launcher if it passes that on. Others would die of it, or kill them at once."""
        launcher_has_it = self._witness is not None and self._witness.has_seen(number)
        for run, launcher in self._launchers():
            assert run.diagnosis is not None
            if number in run.diagnosis.launcher.passes_on:
                if not launcher_has_it:
                    launcher.send(number)
            elif not launcher_has_it or number == signal.SIGINT:  # srun and Flux go on after one Ctrl-C
                threading.Thread(target=self._send_by_helpers, args=[run, launcher, number], daemon=True).start()

    def _send_by_helpers(self, run: StageRun, launcher: Process, number: int) -> None:
        assert run.diagnosis is not None
        if number in _ENDING and run.diagnosis.is_being_ended:  # the scheduler has signalled the ranks too
            return
        if not (problem := self._by_helpers(run, number)) or not launcher.is_alive:
            return
        if number in signals.NOTICES:
            warn(f"The signal {number} ({signal.strsignal(number)}) did not reach every rank: {problem}")
        elif number == signal.SIGKILL or not run.diagnosis.is_being_ended:
            launcher.send(signal.SIGTERM)

    def _clear_up(self, patience: float) -> None:
        """Wait so long, and kill what is left. Ranks go first, since a killed launcher may leave them running."""
        launchers = [process for _, process in self._launchers()]
        if tree.wait(launchers, patience, self.hurry):
            self._send(signal.SIGKILL)
            tree.wait(launchers, 2)
            self.pipeline.stop(2)
        else:
            self.pipeline.stop(self.grace, self.hurry)

    def finish(self) -> None:
        """Wait for what the command's own processes have left, which may still be saving its state."""
        for thread in self._endings:
            while thread.is_alive():
                thread.join(signals.WAKE)

    def terminate(self) -> None:
        """Give up a command in the background, and wait until its owner has cleared it away."""
        self._cancel()
        self.is_done.wait(tree.GRACE)

    def close(self) -> None:
        self.has_ended.set()
        if self._witness is not None:
            self._witness.close()


class _NeverStarted(BaseException):
    """Unwinds the start of a command."""


@contextlib.contextmanager
def relaying(commands: Sequence[Signaller]) -> Iterator[None]:
    """Pass this process's signals on to these commands. One that ends a program does so when they have ended."""
    heard: dict[int, float] = {}
    ending: list[int] = []
    outer: dict[int, signals.Handler] = {}
    owner = os.getpid()

    def hear(number: int, _: object) -> None:
        if os.getpid() != owner:  # another thread has forked
            signals.die_of(number)
        if time.monotonic() - heard.get(number, -math.inf) < signals.SENDING:  # timeout(1) sends it twice
            return
        heard[number] = time.monotonic()
        if number == signal.SIGINT and ending:
            for command in commands:
                command.hurry.set()
            return
        if number in _ENDING:
            ending.append(number)
            if not any(command.pipeline.has_spawned for command in commands):
                raise _NeverStarted
        for command in commands:
            command.hear(number)
        if number in outer:
            with contextlib.suppress(*[SystemExit] * (number in _ENDING)):  # which comes again at the end
                outer[number](number, None)

    has_ranks = any(command.has_ranks for command in commands)
    numbers = (*_ENDING, *signals.free_notices()) if has_ranks else (*signals.ENDING, signal.SIGINT)
    try:
        with contextlib.suppress(_NeverStarted), signals.handling(hear, *numbers, is_innermost=True) as replaced:
            outer.update(replaced)
            yield
            for command in commands if ending else ():
                signals.wait(command.has_ended)
    finally:
        if ending:
            signal.raise_signal(ending[0])
            signals.die_of(ending[0])


background: set[Signaller] = set()  # the commands that ``runbg`` has started, until they are seen to have ended
os.register_at_fork(after_in_child=background.clear)


def _background_launches() -> list[Signaller]:
    background.difference_update([command for command in list(background) if command.is_done.is_set()])
    return [command for command in list(background) if command.has_ranks and not command.has_ended.is_set()]


def stand_by() -> None:
    """Have SIGTERM and SIGHUP end the script only after its launches in the background, wherever it is."""
    handler = _end_after_background if _background_launches() else signal.SIG_DFL
    if threading.current_thread() is threading.main_thread():
        for number in signals.ENDING:
            if signal.getsignal(number) in (signal.SIG_DFL, _end_after_background):
                signal.signal(number, handler)


def _end_after_background(number: int, _: object) -> None:
    if commands := _background_launches():
        with relaying(commands):
            signal.raise_signal(number)
    signals.die_of(number)


signals.DEFAULTS.append(_end_after_background)
