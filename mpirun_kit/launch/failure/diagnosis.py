"""Listens to one launch's output and its wrappers' reports, so that it can say who failed.

process/rank_wrapper.pl writes the reports, or observer/rank.c where there is no wrapper.
"""

from __future__ import annotations

import collections
import contextlib
import os
import re
import resource
import signal
import stat
import time
from collections.abc import Callable, Container, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from mpirun_kit.cluster.facts import MpiLibrary, has_mpi_inside
from mpirun_kit.cluster.plugin_api.launcher import KILLED_BY_LAUNCHER, OF_THE_JOB, OWN_STATUS, Sign
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.errors import Failure
from mpirun_kit.expr.commands import Redirect
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.render import clearing_option
from mpirun_kit.placement.allocation import same_host
from mpirun_kit.plugins import known_texts
from mpirun_kit.process import cgroups
from mpirun_kit.process.pipeline import BROKEN_PIPE

if TYPE_CHECKING:
    from mpirun_kit.launch.failure.first_failure import Finding

_LONGEST_LINE = 4096
_KEPT_LINES = 2000  # at each end
_FOLLOWING_LINES = 2

_CLOCK_SLACK = 5  # seconds by which a scheduler's idea of the job's end may differ from ours


class Tail:
    """The end of a stream."""

    SIZE = 1 << 15
    data = b""

    def add(self, data: bytes) -> None:
        self.data = (self.data + data[-self.SIZE :])[-self.SIZE :]


class FileEnd:
    """The end of what a command writes to a regular file. Make it before the command starts."""

    def __init__(self, redirect: Redirect) -> None:
        target = redirect.target
        self._path, self._start = "", 0
        with contextlib.suppress(OSError, ValueError):
            self._path = os.path.realpath(target if isinstance(target, str) else f"/dev/fd/{target.fileno()}")
            if redirect.append or not isinstance(target, str):
                self._start = os.stat(self._path).st_size

    def read(self) -> bytes:
        with contextlib.suppress(OSError):
            status = os.stat(self._path)
            if stat.S_ISREG(status.st_mode):
                with open(self._path, "rb") as file:
                    file.seek(max(self._start, status.st_size - Tail.SIZE))
                    return file.read(Tail.SIZE)
        return b""


class Transcript:
    """The lines of a stream that hold one of ``marks``, each with the two after it. ``on_line`` hears the former."""

    def __init__(self, marks: Iterable[str], on_line: Callable[[str], None]) -> None:
        self._marks = [mark.encode() for mark in marks]
        self._on_line = on_line
        self._unfinished = b""
        self._wanted = 0  # further lines
        self._first: list[str] = []
        self._last: collections.deque[str] = collections.deque(maxlen=_KEPT_LINES)

    def add(self, data: bytes) -> None:
        whole, newline, rest = (self._unfinished + data).rpartition(b"\n")
        self._unfinished = rest[-_LONGEST_LINE:]
        present = [mark for mark in self._marks if mark in whole]
        if not newline or not (present or self._wanted):
            return
        for line in whole.split(b"\n"):
            marked = any(mark in line for mark in present)
            if marked or self._wanted:
                self._wanted = _FOLLOWING_LINES if marked else self._wanted - 1
                text = line[-_LONGEST_LINE:].decode(errors="replace")
                (self._first if len(self._first) < _KEPT_LINES else self._last).append(text)
                if marked:
                    self._on_line(text)

    @property
    def text(self) -> str:
        return "\n".join([*self._first, *self._last, self._unfinished.decode(errors="replace")])


_FILES = ("failed.", "ended.", "outside.")  # each followed by a host's name


class RankReport(NamedTuple):
    """How one rank ended.

    ``end`` is one of:

    exit      it exited with ``code``
    outside   the same, and it never spoke to its launcher as MPI does
    signal    it was killed by the signal ``code``
    memory    it got SIGKILL, and its node's kernel had killed something for memory since it began
    early     it exited with 0 after MPI_Init, and before MPI_Finalize
    unstarted it exited with 0 before MPI_Init, and is one of several ranks
    stop      its exit is trusted, and it has ended the launch by MPI_Abort(0)
    abort     it called MPI_Abort with ``code``
    stranded  it was ended by its wrapper, since it waited in MPI_Init for a rank that had gone
    """

    rank: int | None
    host: str | None
    end: str
    code: int
    stack: int | None  # its limit in bytes, if a signal killed it and it had one
    was_told: bool  # it had been told to end, and so is not the first failure
    use: tuple[float, int] | None = None  # its seconds of CPU and its peak memory, if they were asked for
    # If it ended outside: the protocols by which it could have spoken, and the observer's notes.
    marks: frozenset[str] = frozenset()

    @property
    def status(self) -> int:
        if self.end in ("signal", "memory"):
            return -self.code
        return self.code if self.end in ("exit", "outside", "stop") else self.code % 256 or 1

    @property
    def is_own_status(self) -> bool:
        """Whether ``status`` is the one that the rank ended with, which the caller may accept."""
        return self.end not in ("early", "unstarted", "abort", "stranded")

    @property
    def sign(self) -> Sign:
        if self.end == "abort":
            return Sign("MPI_Abort", self.rank, self.host, self.status, self.code)
        if self.end in ("early", "unstarted"):
            return Sign("left early", self.rank, self.host, self.status)
        return Sign.of_rank(self.rank, self.host, self.status)


class RankReports:
    """The reports of one launch, by their lines and in the order in which they came."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.mark = f" launch={folder[-8:]}"
        self._pattern = re.compile(rf"rank=\S+ host=\S+ pid=\d+ end=\w+(?: \w+=-?\d+)*{self.mark}")
        self.by_line: dict[str, RankReport] = {}
        self._had_folder = os.path.isdir(folder)
        self.are_whole = True  # false if some may have been written and then removed

    def within(self, text: str) -> list[RankReport]:
        """The reports in a text."""
        return [self.by_line.get(line) or _parsed(line) for line in self._pattern.findall(text)]

    def add(self, text: str) -> dict[str, RankReport]:
        """Take the reports in ``text``, and return those that are new."""
        fresh = {line: _parsed(line) for line in self._pattern.findall(text) if line not in self.by_line}
        self.by_line |= fresh
        return fresh

    def read_files(self) -> dict[str, RankReport]:
        """Take the reports in the launch's folder, and return those that are new."""
        try:
            names = [name for name in sorted(os.listdir(self._folder)) if name.startswith(_FILES)]
        except OSError:
            self.are_whole = not self._had_folder
            return {}
        fresh: dict[str, RankReport] = {}
        for name in names:
            with contextlib.suppress(OSError), open(os.path.join(self._folder, name), errors="replace") as file:
                fresh |= self.add(file.read())
        return fresh


def _parsed(line: str) -> RankReport:
    fields = dict(word.split("=", 1) for word in line.split())
    return RankReport(
        rank=int(fields["rank"]) if fields["rank"].isdigit() else None,
        host=None if fields["host"] == "?" else fields["host"],
        end=fields["end"],
        code=int(fields.get("code", 0)),
        stack=int(fields["stack"]) if "stack" in fields else None,
        was_told="told" in fields,
        use=(int(fields["ms"]) / 1000, int(fields["kb"]) * 1024) if "ms" in fields else None,
        marks=frozenset(fields.keys() & {"pmi", "pmix", "unstarted", "finalized", "cleared"}),
    )


class Diagnosis:
    """Collects the evidence about one launch, and says who failed first.

    ``on_failure`` hears of each rank that fails, and of a node that is lost, as the news comes.
    """

    def __init__(self, planned: Plan, environ: Mapping[str, str], on_failure: Callable[[Sign], None]) -> None:
        assert planned.launcher and planned.details.layout
        self._planned = planned
        self._layout = planned.details.layout
        self._environ = environ
        self._on_failure = on_failure
        self.launcher = registry().launcher(planned.launcher)
        self.is_wrapped = planned.details.wrapper.wanted
        # The scheduler's own launcher may start this one's daemons, and then speaks of nodes, time and memory.
        scheduler = self._layout.allocation.scheduler
        self._carriers = [each for each in registry().launchers() if each.scheduler == scheduler]
        marks = {mark for each in (self.launcher, *self._carriers) for mark in each.failure_marks}
        self._reports = RankReports(planned.details.folder)
        self._transcript = Transcript({*marks, *known_texts.LIBRARY_MARKS, self._reports.mark}, self._read)
        self._only_in_files: list[str] = []  # the lines of failures that standard error did not bring
        self.silent_hosts: list[str] = []  # that no longer answer
        self._listening = True
        self._kills_before = cgroups.kills_on_node()
        self.errors = Tail()

    def hear(self, data: bytes) -> None:
        """Take some of the launcher's standard error."""
        if self._listening:
            self.errors.add(data)
            self._transcript.add(data)

    def stop_listening(self) -> None:
        """Ignore what fails from now on, since the kit is ending the launch."""
        self._listening = False

    def _read(self, text: str) -> None:
        for report in self._reports.add(text).values():
            if report.status:
                self._on_failure(report.sign)
        for sign in self.launcher.read_failure(text):
            if sign.cause == "lost node":
                self._on_failure(sign)

    def read_reports(self) -> list[RankReport]:
        """Read the ranks' files of reports, once the launcher has ended. Return all reports."""
        if self.is_wrapped or self._planned.details.observed:
            self._only_in_files = [line for line, report in self._reports.read_files().items() if report.status]
        return self.reports

    def ended_ranks(self) -> set[int | None]:
        """The ranks that have reported so far. Any thread may ask."""
        return {report.rank for report in RankReports(self._planned.details.folder).read_files().values()}

    @property
    def reports(self) -> list[RankReport]:
        return list(self._reports.by_line.values())

    def _signs(self, text: str) -> list[Sign]:
        """The failures in a text. Reports come first, since a launcher takes a wrapped rank's signal for an exit."""
        failed = [report for report in self._reports.within(text) if report.status and not report.was_told]
        ending = min((text.find(mark) for mark in self.launcher.ending_marks if mark in text), default=-1)
        earlier = self._reports.within(text[: max(0, ending)])
        has_aborted = ending >= 0 and any(report.end == "exit" for report in failed)  # which it reports only later
        if has_aborted or any(report.status for report in earlier):  # a wrapper may outlive the rank that is killed
            failed = [report for report in failed if report in earlier or report.status not in KILLED_BY_LAUNCHER]
        reported = {report.rank for report in self.reports}
        own = [
            sign
            for sign in self.launcher.read_failure(text)
            if sign.cause not in ("exit status", "left early") or reported.isdisjoint({sign.rank, None})
        ]
        carried = [
            Sign(sign.cause, host=sign.host)
            for carrier in self._carriers
            if carrier is not self.launcher
            for sign in carrier.read_failure(text)
            if sign.cause in ("out of memory", *OF_THE_JOB)
        ]
        return [*(report.sign for report in failed if report.end != "stranded"), *own, *carried]

    @property
    def _launchers_signs(self) -> Iterable[Sign]:
        return self.launcher.read_failure(text) if (text := self._transcript.text) else ()

    @property
    def is_being_ended(self) -> bool:
        """Whether the launcher has said that it, or its scheduler, is signalling the ranks."""
        return any(mark in self._transcript.text for mark in self.launcher.ending_marks)

    @property
    def lost_a_daemon(self) -> bool:
        return any(mark.encode() in self.errors.data for mark in self.launcher.lost_daemon_marks)

    @property
    def unseen_ranks(self) -> int:
        """How many of the wrapped ranks made no report."""
        if not (self.is_wrapped and self._reports.are_whole):
            return 0
        return max(0, self._layout.ranks - len(self._reports.by_line))

    def true_status(self, launchers_status: int) -> int:
        """The launcher's status, unless that would pass for success though not every rank has succeeded.

        A launcher may exit with 0 then. It may also die of SIGPIPE in writing to a daemon that has gone, and a pipeline
        would take that for a reader that had had enough.
        """
        if self._was_stopped_by_a_trusted_rank():
            return 0
        if launchers_status not in (0, *BROKEN_PIPE):
            return launchers_status
        if self.lost_a_daemon or self.silent_hosts or any(sign.cause == "lost node" for sign in self._launchers_signs):
            return 1
        if self._was_aborted() or self.has_separate_worlds or self._stopped_before_init():
            return 1
        counted = [report for report in self.reports if not (report.was_told and launchers_status)]
        statuses = [report.status for report in counted if report.status]
        failures = [status for status in statuses if status not in BROKEN_PIPE]
        if not failures and launchers_status and self.unseen_ranks and self._planned.details.likely_mpi():
            return 1  # a model that a reader has cut short has not done its work
        return next(iter(failures or statuses), launchers_status or int(self.unseen_ranks > 0))

    def _is_trusted(self, rank: int | None) -> bool:
        return rank is not None and rank < self._layout.ranks and self._layout.group_of(rank).trusts_exit

    def _was_stopped_by_a_trusted_rank(self) -> bool:
        """Whether such a rank called MPI_Abort(0), and the launcher then ended only ranks that are trusted too."""
        reports = self.reports
        if not any(report.end == "stop" for report in reports):
            return False
        ended_well = {report.rank for report in reports if not report.status}
        cut_off = (0, *KILLED_BY_LAUNCHER, known_texts.PEER_LOST)
        has_no_failure = all(report.was_told or report.status in cut_off for report in reports)
        return has_no_failure and all(
            rank in ended_well or self._is_trusted(rank) for rank in range(self._layout.ranks)
        )

    def _all_outside(self) -> list[RankReport]:
        """The reports, if no rank has spoken to its launcher and none is trusted."""
        reports = self.reports
        return [] if any(each.end != "outside" or self._is_trusted(each.rank) for each in reports) else reports

    def _would_have_been_heard(self, library: MpiLibrary | None) -> bool:
        return library is not None and all(library.protocol in each.marks for each in self.reports)

    @property
    def has_separate_worlds(self) -> bool:
        """Whether each rank of a program that could not be judged beforehand has run as a world of its own."""
        said_so = known_texts.SINGLETONS in " ".join(self._transcript.text.split())
        return self._layout.ranks > 1 and (said_so or self.has_lost_variables)

    @property
    def has_lost_variables(self) -> bool:
        """Whether an MPI program was started without the launcher's variables, and no rank then spoke to that."""
        if self._layout.ranks == 1 or not (reports := self._all_outside()):
            return False
        were_cleared = all("cleared" in each.marks for each in reports) or bool(clearing_option(self._layout))
        if not were_cleared or any("finalized" in each.marks for each in reports):
            return False
        library = self._planned.details.likely_mpi()
        is_a_guess = library and not library.files and any(g.argv[0] == library.program for g in self._layout.groups)
        return not is_a_guess and self._would_have_been_heard(library)

    def _stopped_before_init(self) -> RankReport | None:
        """The first rank, if all of an MPI program's left before MPI_Init and the observer has not failed them.

        One rank may only have been asked for its version, so it counts only after a Fortran STOP with a message.
        """
        if not (reports := self._all_outside()) or any(each.status or "finalized" in each.marks for each in reports):
            return None
        first = min(reports, key=lambda each: each.rank or 0)
        errors = self.errors.data
        has_message = b"STOP " in errors and re.search(known_texts.STOPPED, errors.decode(errors="replace"))
        if has_message and "unstarted" in first.marks:
            return first
        if not has_message and self._layout.ranks == 1:
            return None
        details = self._planned.details
        if not self._would_have_been_heard(library := details.likely_mpi()) or library is None:
            return None
        is_the_rank = all(group.argv[0] == library.program and not group.prefix for group in self._layout.groups)
        if library.files:  # a script may have decided not to run its model
            return first if (has_message or (is_the_rank and not details.observed)) and library.is_called else None
        is_static = is_the_rank and not details.of_scheduler and has_mpi_inside(library.program)
        return first if is_static else None

    def _was_aborted(self) -> bool:
        """Whether MPI's message tells of an abort, for an MPI whose calls no wrapper sees.

        A rank may print anything. So where there are wrappers, the launcher must say so too.
        """
        text = self._transcript.text
        if all(group.trusts_exit for group in self._layout.groups):
            return False
        if not text.strip() or (self.is_wrapped and not any(mark in text for mark in self.launcher.abort_marks)):
            return False
        finding = self._first_failure(())
        return finding is not None and finding.sign.cause == "MPI_Abort"

    def all_ended_with(self, accepted: Container[int]) -> bool:
        """Whether every rank was seen to end with 0, or with one of these statuses."""
        own = (each.is_own_status and (not each.status or each.status in accepted) for each in self.reports)
        return not self.unseen_ranks and not self.has_separate_worlds and all(own)

    @property
    def names_a_lost_node(self) -> bool:
        """Whether it is known which node was lost."""
        signs = self._signs(self._transcript.text)
        return bool(self.silent_hosts) or any(sign.cause == "lost node" and sign.host for sign in signs)

    def _first_failure(self, excused: Container[int | None]) -> Finding | None:
        from mpirun_kit.launch.failure.first_failure import first_failure

        def read(text: str) -> list[Sign]:
            signs = self._signs(text)
            return [sign for sign in signs if sign.status not in excused or sign.cause not in OWN_STATUS]

        return first_failure("\n".join([self._transcript.text, *self._only_in_files]), read)

    def conclude(self, excused: Container[int | None] = ()) -> Finding | None:
        """Who failed first, and why, of those whose status is not ``excused``. None if nothing is known."""
        from mpirun_kit.launch.failure.first_failure import Finding

        if self.silent_hosts:
            return Finding(Sign("lost node", host=self.silent_hosts[0]))
        if left := self._left_before_init() or self._stopped_before_init():
            return Finding(Sign("left early", left.rank, left.host, 1), before_init=True)
        finding = self._first_failure(excused)
        unexplained = finding is None or (finding.sign.cause == "signal" and finding.sign.status in KILLED_BY_LAUNCHER)
        if unexplained and (sign := self._from_scheduler()):
            return Finding(sign)
        if finding and self._killed_for_memory(finding.sign):
            return Finding(finding.sign._replace(cause="out of memory"))
        if finding and (report := self._report_of(finding.sign)) and report.end == "unstarted":
            return finding._replace(before_init=True)
        return finding and finding._replace(stack=self._stack_limit(finding.sign))

    def _left_before_init(self) -> RankReport | None:
        """A rank that others waited for, by the word of their wrappers or of the launcher."""
        outside = [report for report in self.reports if report.end == "outside"]
        if any(report.end == "stranded" for report in self.reports):
            return min(outside, key=lambda report: report.rank or 0, default=None)
        left = {sign.rank for sign in self._launchers_signs if sign.cause == "left early"}
        return next((report for report in outside if report.rank in left), None)

    def _report_of(self, sign: Sign) -> RankReport | None:
        return next((report for report in self.reports if report.sign == sign), None)

    def _stack_limit(self, sign: Sign) -> int | None:
        """The stack limit in bytes with which a rank began. None if it had none."""
        limit = self._planned.details.site.stack_bytes
        if limit is None:
            report = self._report_of(sign)
            limit = report.stack if report and report.end == "signal" else resource.getrlimit(resource.RLIMIT_STACK)[0]
        return limit if limit and limit > 0 else None

    def identify(self, sign: Sign) -> Failure:
        """Name a sign's program and host."""
        layout, host = self._layout, sign.host
        if not self.is_wrapped and self._report_of(sign):  # the launcher's name for the node is the scheduler's
            host = next((each.host for each in self._launchers_signs if each.rank == sign.rank and each.host), host)
        names = [name for name, _ in layout.rank_ranges]
        host = host and next((name for name in names if same_host(name, host)), host)
        if sign.cause in OF_THE_JOB:
            return Failure(host=host, cause=sign.cause)
        rank = sign.rank if sign.rank is not None and sign.rank < layout.ranks else None
        programs = {group.argv[0] for group in (layout.groups if rank is None else [layout.group_of(rank)])}
        if not host and self._planned.details.in_order and (rank is not None or len(names) == 1):
            host = layout.host_of(rank or 0).name
        return Failure(programs.pop() if len(programs) == 1 else None, rank, host or None, sign.cause)

    def _killed_for_memory(self, sign: Sign) -> bool:
        if report := self._report_of(sign):
            return report.end == "memory"
        here = self._layout.allocation.this_host()
        host = self.identify(sign).host
        if sign.status != -signal.SIGKILL or here is None or host is None:
            return False
        return same_host(here.name, host) and cgroups.kills_on_node() > self._kills_before

    def _from_scheduler(self) -> Sign | None:
        scheduler = registry().job_scheduler(self._environ)
        if scheduler is None:
            return None
        lost = scheduler.lost_hosts(self._environ)
        if name := next((host.name for host, _ in self._layout.hosts if host.name in lost), None):
            return Sign("lost node", host=name)
        end = scheduler.end_time(self._environ)
        return Sign("wall clock") if end is not None and end < time.time() + _CLOCK_SLACK else None
