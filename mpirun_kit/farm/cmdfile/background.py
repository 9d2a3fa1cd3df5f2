"""Makes a line wait for the work that it starts in the background, so that it is done when that work is. Pure."""

import os.path
import re

from mpirun_kit.farm.cmdfile.parsing import WRITE, Parsed

_WAIT_FOR = "for _each in {}; do wait $_each || _status=$?; done"
# What is then left in the shell's own list has been started by a function or an eval.
_WAIT_FOR_EACH = "; ".join(["unset IFS", _WAIT_FOR.format("${_started-}"), _WAIT_FOR.format("$(jobs -p)")])
_KILLS = re.compile(r"""(^|/|[;&|'"] *)(p?kill|killall)\b(?! -0)""")  # kill -0 only asks whether a process lives


def leaves_work(line: Parsed) -> bool:
    return line.last_background >= 0 and all(each.name != "wait" for each in line.commands[line.last_background :])


def starts_daemon(line: Parsed, is_certain: bool) -> bool:
    """Whether it leaves a daemon. ``nohup``, ``setsid`` and ``server & echo $! > pid`` are not certain to be one."""
    names = {os.path.basename(command.name) for command in line.commands} if leaves_work(line) else set()
    if is_certain:
        return not names.isdisjoint(("disown", "Xvfb"))
    pairs = zip(line.commands, line.commands[1:], strict=False)
    stores_pid = any(re.search(r"\$\{?!", one.words[-1]) and other.name == WRITE for one, other in pairs)
    return bool(names) and (stores_pid or not names.isdisjoint(("nohup", "setsid")))


def waiting_for_background(text: str, line: Parsed) -> str:
    if leaves_work(line):
        text = _waiting_for_jobs(text, line)
    if line.feeds_process:  # bash cannot wait for that process. But it inherits a pipe, which closes when it has ended
        text = f"{{ {{ {text}\n}} 29>&1 >&28 28>&- | {{ read -r _ || :; }}; exit ${{PIPESTATUS[0]}}; }} 28>&1"
    return text


def _waiting_for_jobs(text: str, line: Parsed) -> str:
    """Add a wait for the line's jobs. It fails if any of them does, unless the line itself kills something."""
    if any(_KILLS.search(" ".join(each.words if each.name == "trap" else each.words[:2])) for each in line.commands):
        return text if "trap" in line.calls else f"{text}\n_status=$?; wait; exit $_status"
    source, ends = text.encode("utf-8", "surrogateescape"), sorted(line.backgrounds)
    pieces = [source[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]
    noting = b' _started="${_started-} $!";'.join(pieces).decode("utf-8", "surrogateescape")
    waiting = _WAIT_FOR_EACH
    if "$!" in text:  # which it may hand to a script that stops that job
        waiting = waiting.replace("_status=$?", "{ _own=$?; [ $_own = 143 ] || _status=$_own; }")
    return f"{noting}\n_status=$?; {waiting}; exit $_status"
