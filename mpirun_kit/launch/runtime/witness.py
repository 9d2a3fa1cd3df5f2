"""A shell in front of each rank that reports the rank's failure, for launchers that do not or get it wrong.

It costs a fork or two, and prints nothing for a rank that succeeds, or that fails after it was told to end.
"""

from __future__ import annotations

import os
import re
import signal
from collections.abc import Mapping

from mpirun_kit.expr.shell import with_env
from mpirun_kit.launch.plan import Plan
from mpirun_kit.launch.signs import Sign

# A launcher signals a rank's whole process group, so the shell only has to outlive the signals.
_SCRIPT = (
    "trap : USR1 USR2; trap MPIRUN_KIT_TOLD=1 HUP INT QUIT ALRM TERM; "
    '{timer}{count}(exec "$@") && {{ {wait}exit 0; }}; s=$?; {recount}'
    '[ "$MPIRUN_KIT_TOLD" ] || echo "mpirun_kit: rank ${rank} ended with status $s ({mark})$MPIRUN_KIT_WHY" >&2; '
    "{linger}exit $s"
)
_KILLS = "$(grep oom_kill /proc/vmstat 2>&-)"  # the kernel's count for the node
_SHORTAGE = ", for lack of memory"
_UNANNOUNCED = (signal.SIGINT, signal.SIGPIPE, signal.SIGTERM)
_LAST_SIGNAL = 31


def mark(token: str) -> str:
    """What tells this launch's witnesses, and their reports, from any other."""
    return f"launch {token[:8]}"


def with_witnesses(planned: Plan, rank_variable: str, token: str, environ: Mapping[str, str]) -> list[str] | None:
    """The plan's words with a witness in front of each program, or None if no shell here will do."""
    variables = {**environ, **planned.env}
    # bash would obey these itself, or pass its own on in their place.
    options = [(name, variables[name]) for name in ("SHELLOPTS", "BASHOPTS") if name in variables]
    # dash drops variables whose names are not identifiers, such as those of exported functions.
    plain = not options and all(name.isidentifier() and name.isascii() for name in variables)
    if not plain and not os.access("/bin/bash", os.X_OK):
        return None
    shell = ("/bin/sh",) if plain else ("/bin/bash", "-p")
    wanted = planned.details.witness
    layout = planned.details.layout
    remote = layout is not None and [host for host, _ in layout.hosts] != [layout.allocation.this_host()]
    recount = f'[ $s != 137 ] || [ "$MPIRUN_KIT_KILLS" = "{_KILLS}" ] || MPIRUN_KIT_WHY="{_SHORTAGE}"; '
    script = _SCRIPT.format(
        count=f"MPIRUN_KIT_KILLS={_KILLS}; " if remote else "",
        recount=recount if remote else "",
        rank=rank_variable,
        mark=mark(token),
        timer=f"sleep {wanted.least} >&- 2>&- & " if wanted.least else "",
        wait="wait; " if wanted.least else "",
        linger=f"trap '' TERM; sleep {wanted.linger}; " if wanted.linger else "",
    )
    argv: list[str] = []
    for part in planned.details.parts:
        if part.kind == "program":
            argv += (*shell, "-c", script, "mpirun_kit", *with_env(part.words, options))
        else:
            argv += part.words
    return argv


def report_in(line: str, token: str, output: bytes, environ: Mapping[str, str]) -> Sign | None:
    """The report in a line of standard error, if there is one. ``output`` is what came with it."""
    found = re.search(rf"rank (\d+) ended with status (\d+) \({mark(token)}\)", line)
    if found is None:
        return None
    rank, status = map(int, found.groups())
    return Sign.of_rank(rank, None, 128 - status if _by_signal(status - 128, output, environ) else status)


def tells_of_shortage(report: str) -> bool:
    """Whether the rank got SIGKILL, and the kernel of its node had killed something for memory since it began."""
    return _SHORTAGE in report


def _by_signal(number: int, output: bytes, environ: Mapping[str, str]) -> bool:
    """A shell gives exit(139) and SIGSEGV the same status, but it announces the signal."""
    if not 0 < number <= _LAST_SIGNAL:
        return False
    return cannot_tell(number, environ) or (signal.strsignal(number) or "").encode() in output


def cannot_tell(number: int, environ: Mapping[str, str]) -> bool:
    """Whether a witness may report this signal for an exit with 128 more."""
    language = environ.get("LC_ALL") or environ.get("LC_MESSAGES") or environ.get("LANG") or "C"
    return number in _UNANNOUNCED or not language.startswith(("C", "POSIX", "en"))
