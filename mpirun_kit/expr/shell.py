"""Commands as POSIX shell text that has the same effect as running them."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from mpirun_kit.errors import NotValidPosixSh
from mpirun_kit.expr.words import KEPT_BY_CLEARENV, THREADS
from mpirun_kit.shell_words import SHELL_WORDS

if TYPE_CHECKING:
    from mpirun_kit.expr.runner import Redirect, Runner, Stage


def with_env(argv: Sequence[str], environ: Iterable[tuple[str, str]], force: bool = False) -> list[str]:
    """Words that run ``argv`` with variables set, through ``env`` if there are any."""
    assignments = [f"{key}={value}" for key, value in environ]
    if not assignments and not force:
        return list(argv)
    if "=" in argv[0]:  # env would take the program for one more variable
        argv = ["/bin/sh", "-c", 'exec "$0" "$@"', *argv]
    words = [*assignments, *argv]
    return ["env", *(["--"] if words[0].startswith("-") else []), *words]


def change_directory(directory: str) -> str:
    """A ``cd`` that neither CDPATH nor a leading dash can mislead."""
    return "cd -P " + shlex.quote(os.path.join(".", directory))


def command_text(argv: Sequence[str], environ: Iterable[tuple[str, str]], clear: bool = False) -> str:
    """One simple command."""
    words = with_env(argv, environ, force=clear or argv[0] in SHELL_WORDS or "=" in argv[0] or argv[0][0] == "%")
    if not clear:
        return shlex.join(words)
    kept = " ".join(f'${{{key}+"{key}=${key}"}}' for key in KEPT_BY_CLEARENV)
    return f"env -i -- {kept} {shlex.join(words[2:] if words[1] == '--' else words[1:])}"


def shell_text(runner: Runner, planned: Callable[[Stage], str]) -> str:
    """The whole of a command: input, stages and output. ``planned`` gives a stage that depends on the machine."""
    last = runner.stages[-1]
    merged = last.stderr == "stdout" or _same_file(last.stderr, runner.stdout)
    parts = [_stage(stage, planned) + _stderr(stage) for stage in runner.stages[:-1]]
    if len(runner.stages) == 1:
        text, errors = _stage(last, planned), " 2>&1" if merged else _stderr(last)
    else:
        text, errors = _pipeline([*parts, _stage(last, planned) + (" 2>&1" if merged else _stderr(last))]), ""
    if isinstance(runner.stdin, bytes):
        text = f"{_printf(runner.stdin)} | {text}"
    elif runner.stdin:
        text += f" < {_file(runner.stdin)}"
    if runner.stdout:
        text += f" {'>>' if runner.stdout.append else '>'} {_file(runner.stdout)}"
    return text + errors


def _stage(stage: Stage, planned: Callable[[Stage], str]) -> str:
    if stage.job is not None or stage.threads == 0:
        return planned(stage)
    threads = {THREADS: str(stage.threads)} if stage.threads else {}
    text = command_text(stage.argv, {**threads, **dict(stage.environ)}.items(), stage.clear)
    return text if stage.cwd is None else f"( {change_directory(stage.cwd)} && exec {text} )"


def _stderr(stage: Stage) -> str:
    if stage.stderr is None or isinstance(stage.stderr, str):
        return " 2>&1" if stage.stderr else ""
    return f" 2{'>>' if stage.stderr.append else '>'} {_file(stage.stderr)}"


def _pipeline(parts: list[str]) -> str:
    """POSIX has no pipefail, so the statuses are collected on descriptor 4. An upstream SIGPIPE (141) is harmless."""
    upstream = [f"{{ {part} 3>&- 4>&-; _s=$?; [ $_s = 141 ] || echo $_s >&4; }}" for part in parts[:-1]]
    chain = " | ".join([*upstream, f"{{ {parts[-1]} 3>&- 4>&-; echo $? >&4; }}"])
    return f'( exec 3>&1; exit "$( {{ {chain} >&3; }} 4>&1 | sort -n | tail -n 1 )" )'


def _printf(data: bytes) -> str:
    if b"\0" not in data:
        return "printf %s " + shlex.quote(os.fsdecode(data))
    return "printf %b " + shlex.quote(os.fsdecode(data.replace(b"\\", b"\\\\").replace(b"\0", b"\\0000")))


def _same_file(stderr: Redirect | str | None, stdout: Redirect | None) -> bool:
    if stderr is None or isinstance(stderr, str) or stdout is None:
        return False
    return os.path.normpath(_file(stderr)) == os.path.normpath(_file(stdout))


def _file(redirect: Redirect) -> str:
    if not isinstance(redirect.target, str):
        raise NotValidPosixSh(f"The open file {redirect.target!r} cannot go into shell text. Redirect to its name.")
    return shlex.quote(redirect.target)
