"""What became of a command that has ended: its status, who failed, and the words to say it in."""

import itertools
import os
import shlex
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from mpirun_kit.cluster.plugin_api.launcher import OWN_STATUS, Sign
from mpirun_kit.errors import Failure, term
from mpirun_kit.launch.failure.diagnosis import Diagnosis
from mpirun_kit.launch.stages import StageRun
from mpirun_kit.process.pipeline import deciding_stage
from mpirun_kit.units import brief, counted

OF_A_NODE = ("lost node", "frozen node")  # the causes of a failure that are a node's
_LINES = 20
_WIDTH = 300


class Outcome(NamedTuple):
    """How a command ended.

    ``sentence`` names the first failure where a launch's ranks have failed, or says that it is unknown.
    """

    status: int
    failure: Failure = Failure()
    sentence: str = ""
    is_acceptable: bool = True  # false where the launch has failed, whatever statuses the caller accepts

    def is_among(self, accepted: Container[int]) -> bool:
        return self.is_acceptable and self.status in accepted


def judge(runs: Sequence[StageRun], statuses: Sequence[int], accepted: Container[int]) -> Outcome:
    """Give a launch the status of the rank that failed first. One that is ``accepted`` hides no other failure."""
    statuses = [
        run.diagnosis.true_status(status) if run.diagnosis else status
        for run, status in zip(runs, statuses, strict=True)
    ]
    index = deciding_stage(statuses)
    run, status = runs[index], statuses[index]
    if not status:
        return Outcome(0)
    if run.diagnosis is not None:
        return _of_ranks(run.diagnosis, status, accepted)
    if run.stage.job is not None:
        return Outcome(status)
    cause = Sign.of_rank(None, None, status).cause
    return Outcome(status, Failure(run.stage.argv[0], None, os.uname().nodename, cause))


def _of_ranks(diagnosis: Diagnosis, launchers_status: int, accepted: Container[int]) -> Outcome:
    from mpirun_kit.launch.failure.first_failure import sentence

    finding = diagnosis.conclude()
    if finding is None:
        return Outcome(
            launchers_status, sentence=_unexplained(diagnosis), is_acceptable=diagnosis.all_ended_with(accepted)
        )
    if finding.sign.status in accepted:
        finding = diagnosis.conclude(excused=accepted) or finding
    failure = diagnosis.identify(finding.sign)
    status = finding.sign.status or launchers_status
    if status not in accepted or failure.cause not in OWN_STATUS:
        return Outcome(status, failure, sentence(failure, finding), is_acceptable=False)
    if diagnosis.all_ended_with(accepted) and (diagnosis.is_wrapped or launchers_status in accepted):
        return Outcome(status, failure, sentence(failure, finding))
    others = "That status is accepted, but the other ranks were not seen to end well."
    return Outcome(launchers_status, failure, f"{sentence(failure, finding)} {others}", is_acceptable=False)


def _unexplained(diagnosis: Diagnosis) -> str:
    if diagnosis.has_lost_variables:
        return (
            "No rank joined the launch's MPI world, since the launcher's variables were cleared on the way to them. "
            f"Leave out --cleanenv, env -i or their like. If they use no MPI, give {term('trust_exit')}."
        )
    if diagnosis.has_separate_worlds:
        cure = diagnosis.launcher.mismatch_cure
        return f"Each rank ran as an MPI world of its own, since the launcher does not suit their MPI. {cure}"
    if diagnosis.lost_a_daemon:
        return "The launcher lost one of its daemons. Where, and why, is unknown."
    if any(report.was_told for report in diagnosis.reports) and not diagnosis.unseen_ranks:
        return "The launch failed after its ranks were told to end. Who sent the signal is unknown."
    unseen = f": {counted(diagnosis.unseen_ranks, 'rank')} did not report an end" if diagnosis.unseen_ranks else ""
    hint = diagnosis.launcher.silent_failure
    return f"The launch failed{unseen}. Which rank failed first, and why, is unknown. {hint}".rstrip()


def about_launches(runs: Sequence[StageRun], are_kept: bool) -> Iterator[str]:
    """Each launch's line, and where its files are if they are kept."""
    for planned in (run.plan for run in runs):
        if planned.launcher:
            yield f"Launch line: {brief(shlex.join(planned.argv), 2000)}"
            if planned.files and are_kept:
                yield f"Its generated files are kept in {planned.details.folder}"


def ends_of(streams: Mapping[str, bytes]) -> Iterator[str]:
    """The last lines of each stream that has any. A line that many ranks print in a row is shown once."""
    for name, data in streams.items():
        lines = [line for line in data.decode(errors="replace").splitlines() if line.strip("-= \t")]
        repeats = [(line, len(list(same))) for line, same in itertools.groupby(lines)]
        if repeats:
            yield f"The end of its {name}:"
        for line, count in repeats[-_LINES:]:
            yield f"  {brief(line, _WIDTH)}" + (f" ({count} times)" if count > 1 else "")
