"""Gives a launch's first failure its program and host, and puts it in a sentence. Pure."""

from __future__ import annotations

import signal

from mpirun_kit.errors import Failure
from mpirun_kit.launch.allocation import same_host
from mpirun_kit.launch.layout import Group, Layout
from mpirun_kit.launch.runtime.culprit import Finding
from mpirun_kit.launch.signs import OF_THE_JOB, Sign
from mpirun_kit.terms import term
from mpirun_kit.units import brief, ending, size_text

_BAD_ADDRESS = (-signal.SIGSEGV, 174)  # Intel's Fortran catches SIGSEGV, and exits with 174
_AMPLE_STACK = 1 << 30  # bytes


def identify(sign: Sign, layout: Layout, in_order: bool) -> Failure:
    """``in_order`` says that ranks lie on the hosts as the layout has them."""
    names = [host.name for host, _ in layout.hosts]
    said = sign.host and next((name for name in names if same_host(name, sign.host)), sign.host)
    if sign.cause in OF_THE_JOB:
        return Failure(host=said, cause=sign.cause)
    group, planned_host = _place_of(sign.rank, layout)
    programs = {each.argv[0] for each in ([group] if group else layout.groups)}
    only_host = names[0] if len(names) == 1 else None
    return Failure(
        program=programs.pop() if len(programs) == 1 else None,
        rank=sign.rank if group else None,
        host=said or ((only_host or planned_host) if in_order else None),
        cause=sign.cause,
    )


def _place_of(rank: int | None, layout: Layout) -> tuple[Group | None, str | None]:
    for group in layout.groups:
        end = group.first
        for span in group.spans:
            end += span.ranks
            if rank is not None and rank < end:
                return group, layout.allocation.hosts[span.node].name
    return None, None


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
    if cause == "out of memory":
        return f"ran out of memory. Ask for more, or spread the ranks with {term('memory')} or {term('rpn')}."
    if finding.library:
        return f"could not load the library {finding.library}. Load its module, or check LD_LIBRARY_PATH."
    if finding.call:
        return f"was aborted by an error in {finding.call}."
    if finding.sign.abort_code is not None:
        return f"called MPI_Abort({finding.sign.abort_code})."
    if finding.before_init:
        return "left early: it exited before MPI_Init, where the other ranks waited for it."
    if cause == "left early":
        return "left early: it exited with status 0 before MPI_Finalize, as after a STOP in Fortran."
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
