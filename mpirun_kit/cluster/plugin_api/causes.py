"""The causes of a failure, and the ``Sign`` in which a launcher's plugin reports one."""

from __future__ import annotations

import signal
from typing import Literal, NamedTuple

Cause = Literal[
    "exit status", "signal", "left early", "MPI_Abort", "out of memory", "lost node", "wall clock", "missing library"
]
OF_THE_JOB: tuple[Cause, ...] = ("lost node", "wall clock")  # no rank is to blame
OWN_STATUS: tuple[Cause, ...] = ("exit status", "signal")  # the rank ended with a status that a caller may accept
KILLED_BY_LAUNCHER = (-signal.SIGTERM, -signal.SIGKILL)  # the statuses of ranks that a launcher has ended


class Sign(NamedTuple):
    """One message about a failure. ``status`` is an exit code, or minus a signal's number. None is not known."""

    cause: Cause | None
    rank: int | None = None
    host: str | None = None
    status: int | None = None
    abort_code: int | None = None  # that was given to MPI_Abort

    @classmethod
    def of_rank(cls, rank: int | None, host: str | None, status: int) -> Sign:
        """A rank has ended with this status."""
        return cls("signal" if status < 0 else "exit status", rank, host, status)


def signal_described(text: str) -> int | None:
    """The signal whose description, such as "Segmentation fault", ``text`` starts with."""
    described = (number for number in signal.Signals if text.startswith(signal.strsignal(number) or number.name))
    return next(map(int, described), None)
