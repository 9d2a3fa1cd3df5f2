"""Decides from a failed launch's messages who failed first and why, and puts that in a sentence. Pure."""

import re
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from mpirun_kit.cluster.plugin_api.launcher import KILLED_BY_LAUNCHER, OF_THE_JOB, Sign
from mpirun_kit.errors import Failure, term
from mpirun_kit.plugins import known_texts
from mpirun_kit.units import brief, ending, size_text

SignReader = Callable[[str], Sequence[Sign]]

_ENDINGS = ("exit status", "signal", "left early", "MPI_Abort", None)
_NOT_LOADED = 127  # the dynamic loader's status


class Finding(NamedTuple):
    """The failure that the others followed from, and what more the messages say of it."""

    sign: Sign
    library: str = ""  # that could not be loaded
    call: str = ""  # the function in which MPI found an error
    before_init: bool = False  # it left early, without having called MPI_Init
    stack: int | None = None  # the rank's limit in bytes, if it had one


def first_failure(text: str, read: SignReader) -> Finding | None:
    """Find the first failure. ``read`` gives the signs in a part of ``text``, the most trusted first."""
    signs = read(text)
    calls = {int(found["rank"]): found["call"] for found in _matches(known_texts.FAILED_CALLS, text)}
    first = next(iter(_endings(signs, calls)), None)
    return (
        _of_the_job(signs)
        or (Finding(first) if first and first.cause == "MPI_Abort" else None)
        or _abort(text, read, calls)
        or _out_of_memory(signs, first)
        or _missing_library(text, first)
        or _failed_call(text, calls, first)
        or (first and Finding(first))
    )


def _matches(patterns: Sequence[str], text: str) -> list[re.Match[str]]:
    found = (match for pattern in patterns for match in re.finditer(pattern, text))
    return sorted(found, key=lambda match: match.start())


def _endings(signs: Sequence[Sign], calls: Mapping[int, str]) -> list[Sign]:
    """The signs of ranks' ends, without those that MPI aborted, perhaps sooner, because a peer had died."""
    endings = [sign for sign in signs if sign.cause in _ENDINGS and sign.rank not in calls]
    others = [sign for sign in endings if sign.status != known_texts.PEER_LOST]
    if not all(map(str.isidentifier, calls.values())):  # Open MPI names only the first of those ranks
        return others
    by_wrappers = any(sign.cause == "MPI_Abort" for sign in endings)  # which report no rank that a launcher has ended
    return others if any(by_wrappers or sign.status not in KILLED_BY_LAUNCHER for sign in others) else endings


def _of_the_job(signs: Sequence[Sign]) -> Finding | None:
    general = [sign for sign in signs if sign.cause in OF_THE_JOB]
    with_host = [sign for sign in general if sign.host]
    return Finding((with_host or general)[0]) if general else None


def _abort(text: str, read: SignReader, calls: Mapping[int, str]) -> Finding | None:
    """The first call of MPI_Abort that MPI tells of, unless another rank had already failed."""
    if not (aborts := _matches(known_texts.ABORTS, text)):
        return None
    abort = aborts[0]
    rank = int(abort["rank"]) if "rank" in abort.groupdict() else None
    earlier = _endings(read(text[: abort.start()]), calls)
    if any(sign.rank != rank and sign.status not in KILLED_BY_LAUNCHER for sign in earlier):
        return None
    code = int(abort["code"])
    return Finding(Sign("MPI_Abort", rank, status=code % 256 or 1, abort_code=code))


def _out_of_memory(signs: Sequence[Sign], first: Sign | None) -> Finding | None:
    shortages = [sign for sign in signs if sign.cause == "out of memory"]
    if not shortages:
        return None
    if first is None or first.status == -signal.SIGTERM:
        with_rank = [sign for sign in shortages if sign.rank is not None]
        return Finding((with_rank or shortages)[0]._replace(status=-signal.SIGKILL))
    return Finding(first._replace(cause="out of memory")) if first.status == -signal.SIGKILL else None


def _missing_library(text: str, first: Sign | None) -> Finding | None:
    found = re.search(r"loading shared libraries: ([^:\s]+)", text)
    if found is None or (first and first.status != _NOT_LOADED):
        return None
    rank, host = (first.rank, first.host) if first else (None, None)
    return Finding(Sign("missing library", rank, host, _NOT_LOADED), library=found[1])


def _failed_call(text: str, calls: Mapping[int, str], first: Sign | None) -> Finding | None:
    """Blame a rank that MPI aborted for a failed call, unless another's end may have made that call fail."""
    mistaken = [int(found["rank"]) for found in re.finditer(known_texts.MISTAKE, text)]
    if first and first.rank is not None and not (mistaken and first.status in KILLED_BY_LAUNCHER):
        return None
    for rank in mistaken or calls:
        if (call := calls[rank]).isidentifier():  # Open MPI has "Socket closed" here for a rank that has lost another
            return Finding(Sign("MPI_Abort", rank), call=re.sub(r"^(internal|PMPI)_", "MPI_", call))
    return None


_BAD_ADDRESS = (-signal.SIGSEGV, 174)  # Intel's Fortran catches SIGSEGV, and exits with 174
_AMPLE_STACK = 1 << 30  # bytes


def sentence(failure: Failure, finding: Finding) -> str:
    if failure.cause == "lost node":
        return f"The node {failure.host} was lost." if failure.host else "A node was lost. Which one is unknown."
    if failure.cause == "wall clock":
        return "The launch reached its time limit."
    rank = "rank unknown" if failure.rank is None else f"rank {failure.rank}"
    host = f"on {failure.host}" if failure.host else "host unknown"
    return f"{brief(failure.program or 'A program', 200)} ({rank}, {host}) {_what_happened(finding)}"


def _what_happened(finding: Finding) -> str:
    cause, status = finding.sign.cause, finding.sign.status
    way_out = f" If that is its normal end, give it {term('trust_exit')}."
    if cause == "out of memory":
        return f"ran out of memory. Ask for more, or spread the ranks with {term('memory')} or {term('rpn')}."
    if finding.library:
        return f"could not load the library {finding.library}. Load its module, or check LD_LIBRARY_PATH."
    if finding.call:
        return f"was aborted by an error in {finding.call}."
    if finding.sign.abort_code is not None:
        return f"called MPI_Abort({finding.sign.abort_code})." + ("" if finding.sign.abort_code else way_out)
    if finding.before_init:
        return f"left early: it exited before MPI_Init.{way_out}"
    if cause == "left early":
        return f"left early: it exited with status 0 before MPI_Finalize, as after a STOP in Fortran.{way_out}"
    if status is None:
        return "failed."
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL. Who sent it is unknown; a shortage of memory is a common reason."
    if status in _BAD_ADDRESS and finding.stack is not None and finding.stack < _AMPLE_STACK:
        return (
            f"{ending(status)}. Its stack limit was only {size_text(finding.stack)}, which large arrays overflow. "
            "Try 'ulimit -s unlimited' or the site key 'stack', and OMP_STACKSIZE for threads."
        )
    return f"{ending(status)}."
