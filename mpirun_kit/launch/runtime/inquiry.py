"""Listens to one launch while it runs, so that it can say who failed."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Container, Mapping, Sequence
from typing import TYPE_CHECKING

from mpirun_kit.errors import Failure, MpirunKitError
from mpirun_kit.expr.runner import Target
from mpirun_kit.launch.allocation import Host, same_host
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.registry import registry
from mpirun_kit.launch.runtime import witness
from mpirun_kit.launch.runtime.transcript import Tail, Transcript
from mpirun_kit.launch.signs import OF_THE_JOB, PUT_DOWN, Sign
from mpirun_kit.process import memory
from mpirun_kit.process.pipeline import BROKEN_PIPE

if TYPE_CHECKING:
    from mpirun_kit.launch.runtime.culprit import Finding
    from mpirun_kit.launch.runtime.visits import Visit

_LIBRARY_MARKS = (
    "MPI_Abort(",
    "MPI_ABORT was",
    "Fatal error in",
    "An error occurred in",
    "loading shared libraries",
    "show_help.c at line",
)
_CLOCK_SLACK = 5  # seconds by which a scheduler's idea of the job's end may differ from ours


class Inquiry:
    """``on_failure`` hears the status of each rank that a witness reports, as it comes."""

    def __init__(
        self, planned: Plan, token: str, environ: Mapping[str, str], on_failure: Callable[[int], None]
    ) -> None:
        assert planned.launcher and planned.details.layout
        self._planned = planned
        self._layout = planned.details.layout
        self._token = token
        self._environ = environ
        self._on_failure = on_failure
        self.launcher = registry().launcher(planned.launcher)
        # The scheduler's own launcher may start this one's daemons, and then speaks of nodes, time and memory.
        scheduler = self._layout.allocation.scheduler
        self._carriers = [each for each in registry().launchers() if each.scheduler == scheduler]
        marks = {mark for each in (self.launcher, *self._carriers) for mark in each.failure_marks}
        self._transcript = Transcript({*marks, *_LIBRARY_MARKS, witness.mark(token)}, self._read)
        self._reports: dict[str, Sign] = {}  # by the line that held each
        self._silent_hosts: list[str] = []
        self._listening = True
        self._kills_before = memory.kills_on_node()
        self.errors = Tail()
        self.witnessed = False

    def call_witnesses(self) -> list[str]:
        """The plan's words, with witnesses if there is a shell for them."""
        words = witness.with_witnesses(self._planned, self.launcher.rank_variable, self._token, self._environ)
        self.witnessed = words is not None
        return words or self._planned.argv

    def hear(self, data: bytes) -> None:
        """Take some of the launcher's standard error."""
        if self._listening:
            self.errors.add(data)
            self._transcript.add(data)

    def stop_listening(self) -> None:
        """The kit is ending the launch, so whatever fails from now on is no culprit."""
        self._listening = False

    def _read(self, line: str) -> None:
        if report := witness.report_in(line, self._token, self.errors.data, self._environ):
            self._reports[line] = report
            self._on_failure(report.status or 0)

    def _signs(self, text: str) -> list[Sign]:
        """With witnesses, a launcher sees only shells exit, and would take a rank's signal for an exit status."""
        reports = [self._reports[line] for line in text.split("\n") if line in self._reports]
        own = [sign for sign in self.launcher.read_failure(text) if not self.witnessed or sign.cause != "exit status"]
        carried = [
            Sign(sign.cause, host=sign.host)
            for carrier in self._carriers
            if carrier is not self.launcher
            for sign in carrier.read_failure(text)
            if sign.cause in ("out of memory", *OF_THE_JOB)
        ]
        return [*reports, *own, *carried]

    @property
    def lost_a_daemon(self) -> bool:
        return any(mark.encode() in self.errors.data for mark in self.launcher.lost_daemon_marks)

    def true_status(self, launchers_status: int) -> int:
        """The launcher's status, unless that would pass for success though a rank has failed or a node is lost.

        A launcher that needs witnesses may exit with 0 then. It may also die of SIGPIPE in writing to a daemon that has
        gone, and a pipeline would take that for a reader that had had enough. srun may exit with 0 after MPI_Abort.
        """
        if not launchers_status and self._was_aborted():
            return 1
        if not self.witnessed or launchers_status not in (0, *BROKEN_PIPE):
            return launchers_status
        signs = self.launcher.read_failure(self._transcript.text)
        if self.lost_a_daemon or any(sign.cause == "lost node" for sign in signs):
            return 1
        reported = [report.status for report in self._reports.values() if report.status]
        failures = [status for status in reported if status not in BROKEN_PIPE]
        return next(iter(failures or reported), launchers_status)

    def _was_aborted(self) -> bool:
        """Both must say so, since a rank may print anything, and a launch that is cancelled may end in good order."""
        text = self._transcript.text
        if not any(mark in text for mark in self.launcher.abort_marks):
            return False
        return (
            (finding := self.conclude()) is not None and finding.sign.cause == "MPI_Abort" and finding.abort_code != 0
        )

    def call_the_roll(self, target: Target, launch: Callable[[Visit, float], None]) -> None:
        """If the launcher has lost a daemon and does not say where, see which node no longer answers."""
        from mpirun_kit.launch.runtime import visits

        def trouble(some: Sequence[Host]) -> str:
            try:
                launch(visits.visit(["true"], some, self._layout.allocation, target), visits.ANSWER_WITHIN)
            except (MpirunKitError, OSError) as error:
                return str(error)
            return ""

        hosts = [host for host, _ in self._layout.hosts]
        if len(hosts) > 1 and self.lost_a_daemon:
            silent = visits.silent_among(hosts, trouble)
            self._silent_hosts = [host.name for host in silent] if len(silent) < len(hosts) else []

    def conclude(self, excused: Container[int | None] = ()) -> Finding | None:
        """Who failed first, and why, of those whose status is not ``excused``. None if nothing is known."""
        from mpirun_kit.launch.runtime.culprit import Finding, first_failure

        if self._silent_hosts:
            return Finding(Sign("lost node", host=self._silent_hosts[0]))
        finding = first_failure(
            self._transcript.text, lambda text: [sign for sign in self._signs(text) if sign.status not in excused]
        )
        unexplained = finding is None or (finding.sign.cause == "signal" and finding.sign.status in PUT_DOWN)
        if unexplained and (sign := self._from_scheduler()):
            return Finding(sign)
        if finding and self._killed_for_memory(finding.sign):
            return Finding(finding.sign._replace(cause="out of memory"))
        if finding and finding.sign.cause == "signal" and finding.sign in self._reports.values():
            return finding._replace(may_have_exited=witness.cannot_tell(-(finding.sign.status or 0), self._environ))
        return finding

    def identify(self, sign: Sign) -> Failure:
        from mpirun_kit.launch.runtime.naming import identify

        return identify(sign, self._layout, self._planned.details.in_order)

    def _killed_for_memory(self, sign: Sign) -> bool:
        if any(report == sign and witness.tells_of_shortage(line) for line, report in self._reports.items()):
            return True
        here, host = self._layout.allocation.this_host(), self.identify(sign).host
        if sign.status != -signal.SIGKILL or here is None or host is None:
            return False
        return same_host(here.name, host) and memory.kills_on_node() > self._kills_before

    def _from_scheduler(self) -> Sign | None:
        scheduler = registry().job_scheduler(self._environ)
        if scheduler is None:
            return None
        lost = scheduler.lost_hosts(self._environ)
        if name := next((host.name for host, _ in self._layout.hosts if host.name in lost), None):
            return Sign("lost node", host=name)
        end = scheduler.end_time(self._environ)
        return Sign("wall clock") if end is not None and end < time.time() + _CLOCK_SLACK else None
