"""Commands as POSIX shell text that has the same effect as running them."""

from __future__ import annotations

import itertools
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from mpirun_kit.errors import NotValidPosixSh
from mpirun_kit.expr.arguments import KEPT_BY_CLEARENV, THREADS
from mpirun_kit.shell_words import SHELL_WORDS

if TYPE_CHECKING:
    from mpirun_kit.expr.commands import Redirect, Runner, Stage


# Every user of a node can read its command lines. So the text that the kit runs holds no value that was given to
# .env(). It names a variable that carries the value, from which ``env -S`` takes it.
Carriers = Mapping[tuple[str, str], str]  # by the name and the value


BOTH_WAYS = (
    "is both input and output, and would be emptied before it is read. Write to another name and rename it afterwards."
)


class PrivateCommand(NamedTuple):
    """Shell text, and the variables to run it with."""

    text: str
    variables: dict[str, str]


def carriers_for(environ: Iterable[tuple[str, str]]) -> Carriers:
    pairs = dict.fromkeys(pair for pair in environ if pair[0] != THREADS)
    return {pair: f"MPIRUN_KIT_VALUE_{number}" for number, pair in enumerate(pairs)}


def carried(carriers: Carriers) -> dict[str, str]:
    return {variable: value for (_, value), variable in carriers.items()}


def exports(variables: Mapping[str, str]) -> str:
    return "export " + " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())


def with_env(
    argv: Sequence[str], environ: Iterable[tuple[str, str]], force: bool = False, carriers: Carriers | None = None
) -> list[str]:
    """Words that run ``argv`` with variables set, through ``env`` if there are any."""
    pairs = list(environ)
    if not (pairs or force or carriers):
        return list(argv)
    options, operands = _env_words(argv, pairs, carriers or {})
    return ["env", *options, *operands]


def _env_words(
    argv: Sequence[str], pairs: list[tuple[str, str]], carriers: Carriers, clear: bool = False
) -> tuple[list[str], list[str]]:
    if "=" in argv[0]:  # env would take the program for one more variable
        argv = ["/bin/sh", "-c", 'exec "$0" "$@"', *argv]
    operands = [*(f"{name}={value}" for name, value in pairs if (name, value) not in carriers), *argv]
    if carriers:
        removals = ["-i"] if clear else [f"-u {variable}" for variable in carriers.values()]
        assignments = [f"{_name_for_env(pair[0])}=${{{carriers[pair]}}}" for pair in pairs if pair in carriers]
        return ["-S", " ".join([*removals, "--", *assignments])], operands
    if clear:
        return ["-i", "--"], operands
    return ["--"] if operands[0].startswith("-") else [], operands


def _name_for_env(name: str) -> str:
    return name if name.isidentifier() else "'" + re.sub(r"['\\]", r"\\\g<0>", name) + "'"


def change_directory(directory: str) -> str:
    """A ``cd`` that neither CDPATH nor a leading dash can mislead."""
    return "cd -P " + shlex.quote(os.path.join(".", directory))


def command_text(
    argv: Sequence[str], environ: Iterable[tuple[str, str]], clear: bool = False, carriers: Carriers | None = None
) -> str:
    """One simple command."""
    pairs = list(environ)
    if not clear:
        misleads_a_shell = argv[0] in SHELL_WORDS or "=" in argv[0] or argv[0][0] == "%"
        return shlex.join(with_env(argv, pairs, misleads_a_shell, carriers))
    options, operands = _env_words(argv, pairs, carriers or {}, clear=True)
    kept = [f'${{{name}+"{name}=${name}"}}' for name in KEPT_BY_CLEARENV if name not in dict(pairs)]
    return " ".join(["env", shlex.join(options), *kept, shlex.join(operands)])


def private_command(runner: Runner) -> PrivateCommand:
    """A serial command, for the kit's own use. It treats its files as ``checkrun`` does."""
    carriers = carriers_for(pair for stage in runner.stages for pair in stage.environ)

    def text_of(runner: Runner) -> str:
        return shell_text(runner, lambda stage: serial_text(stage, carriers))

    text = text_of(runner)
    errors = (stage.stderr for stage in runner.stages if not isinstance(stage.stderr, str))
    outputs = [each for each in (runner.stdout, *errors) if each is not None]
    replaced = [_file(each) for each in outputs if not each.append]
    if len(outputs) > 1 and replaced:  # two names for one file must not overwrite each other
        pairs = itertools.combinations(map(_file, outputs), 2)
        are_same = " || ".join(f"[ {one} -ef {other} ]" for one, other in pairs)
        emptying = "".join(f"[ -p {name} ] || true > {name} || exit 126; " for name in dict.fromkeys(replaced))
        text = f"{emptying}if {are_same}; then {text_of(_appending(runner))}; else {text}; fi"
    checks = _checks(runner, replaced) if outputs else ""
    return PrivateCommand(checks + text, carried(carriers))


def _appending(runner: Runner) -> Runner:
    def changed(stream: Any) -> Any:
        return replace(stream, append=True) if stream and not isinstance(stream, str) else stream

    stages = tuple(replace(stage, stderr=changed(stage.stderr)) for stage in runner.stages)
    return replace(runner, stages=stages, stdout=changed(runner.stdout))


def _checks(runner: Runner, replaced: list[str]) -> str:
    """Commands that fail before any output is opened."""
    checks = [f"( {change_directory(stage.cwd)} )" for stage in runner.stages if stage.cwd is not None]
    if runner.stdin is not None and not isinstance(runner.stdin, bytes):
        source = _file(runner.stdin)
        checks.append(f"[ -r {source} ] || true < {source}")
        complaint = f"! printf 'mpirun-kit: %s {BOTH_WAYS}\\n' {source} >&2"
        checks += [f"[ ! -f {source} ] || [ ! {source} -ef {name} ] || {complaint}" for name in replaced]
    return "".join(f"{check} || exit; " for check in checks)


def shell_text(runner: Runner, stage_text: Callable[[Stage], str]) -> str:
    """The whole of a command: input, stages and output."""
    last = runner.stages[-1]
    merged = last.stderr == "stdout" or _same_file(last.stderr, runner.stdout)
    parts = [stage_text(stage) + _stderr(stage) for stage in runner.stages[:-1]]
    if len(runner.stages) == 1:
        text = stage_text(last)
        errors = " 2>&1" if merged else _stderr(last)
    else:
        text, errors = _pipeline([*parts, stage_text(last) + (" 2>&1" if merged else _stderr(last))]), ""
    if isinstance(runner.stdin, bytes):
        text = f"{_printf(runner.stdin)} | {text}"
    elif runner.stdin:
        text += f" < {_file(runner.stdin)}"
    if runner.stdout:
        text += f" {'>>' if runner.stdout.append else '>'} {_file(runner.stdout)}"
    return text + errors


def serial_text(stage: Stage, carriers: Carriers | None = None) -> str:
    threads = {THREADS: str(stage.threads)} if stage.threads else {}
    assert not stage.module_names, "they are loaded first"
    text = command_text(stage.words, {**threads, **dict(stage.environ)}.items(), stage.clear, carriers)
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
