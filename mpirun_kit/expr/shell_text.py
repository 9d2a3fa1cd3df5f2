"""Words, variables and pipes as POSIX shell text."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

from mpirun_kit.expr.arguments import KEPT_BY_CLEARENV, THREADS
from mpirun_kit.shell_words import SHELL_WORDS

# Every user of a node can read its command lines. So the text that the kit runs holds no value that was given to
# .env(). It names a variable that carries the value, from which ``env -S`` takes it.
Carriers = Mapping[tuple[str, str], str]  # by the name and the value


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


def pipeline_text(parts: list[str]) -> str:
    """A pipeline that fails if any stage does.

    POSIX has no pipefail, so the statuses are collected on descriptor 4. An upstream SIGPIPE (141) is harmless.
    """
    upstream = [f"{{ {part} 3>&- 4>&-; _s=$?; [ $_s = 141 ] || echo $_s >&4; }}" for part in parts[:-1]]
    chain = " | ".join([*upstream, f"{{ {parts[-1]} 3>&- 4>&-; echo $? >&4; }}"])
    return f'( exec 3>&1; exit "$( {{ {chain} >&3; }} 4>&1 | sort -n | tail -n 1 )" )'


def printing(data: bytes) -> str:
    """A command that writes these bytes."""
    if b"\0" not in data:
        return "printf %s " + shlex.quote(os.fsdecode(data))
    return "printf %b " + shlex.quote(os.fsdecode(data.replace(b"\\", b"\\\\").replace(b"\0", b"\\0000")))
