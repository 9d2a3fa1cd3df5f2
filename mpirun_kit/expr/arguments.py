"""Python values as arguments and environment variables, and those as POSIX shell text."""

import contextvars
import numbers
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mpirun_kit.errors import InvalidRunArgument, InvalidValue
from mpirun_kit.shells import SHELL_WORDS
from mpirun_kit.units import brief

Variables = tuple[tuple[str, str], ...]
THREADS = "OMP_NUM_THREADS"
KEPT_BY_CLEARENV = ("PATH", "HOME", "USER", "LOGNAME")
MAX_NESTING = 32
_hides_values = contextvars.ContextVar("hides_values", default=False)

# Every user of a node can read its command lines. So the text that the kit runs holds no value that was given to
# .env(). It names a variable that carries the value, from which ``env -S`` takes it.
Carriers = Mapping[tuple[str, str], str]  # by the name and the value


def text(value: Any, what: str) -> str:
    """A string, bytes or path as a string that the system can carry."""
    if not isinstance(value, (str, bytes, os.PathLike)):
        raise InvalidRunArgument(f"{what} must be a string or a path, not {brief(repr(value))}.")
    result = os.fsdecode(value)
    try:
        intact = b"\0" not in os.fsencode(result)
    except UnicodeEncodeError:
        intact = False
    if not intact:
        raise InvalidRunArgument(f"{what} {brief(repr(result))} holds a NUL or a character that cannot be encoded.")
    return result


def name(value: Any, what: str) -> str:
    """Like ``text``, for the name of a program, file or directory."""
    result = text(value, what)
    if not result:
        raise InvalidRunArgument(f"{what} is empty. Is it from a variable that was not set?")
    return result


def arguments(value: Any, depth: int = 0) -> tuple[str, ...]:
    """One value, or nested iterables of them, as words. No digit of a number is lost."""
    if isinstance(value, (str, bytes, os.PathLike)):
        return (text(value, "An argument"),)
    if isinstance(value, bytearray):
        return arguments(bytes(value))
    if isinstance(value, numbers.Integral):
        return (str(int(value)),)
    if isinstance(value, float):
        return (float.__repr__(value).removesuffix(".0"),)
    if value is None or isinstance(value, slice) or hasattr(value, "to_shell") or depth > MAX_NESTING:
        given = f"A list nested more than {MAX_NESTING} deep" if depth > MAX_NESTING else brief(shown(value))
        raise InvalidRunArgument(f"{given} cannot be an argument. Give strings, numbers, paths or lists of them.")
    if isinstance(value, Iterable):
        return tuple(word for item in value for word in arguments(item, depth + 1))
    if not any("__str__" in vars(base) for base in type(value).__mro__[:-1]) and not isinstance(value, numbers.Number):
        raise InvalidRunArgument(f"{brief(repr(value))} has no text form to use as an argument. Convert it first.")
    return (text(str(value), "An argument"),)


def variables(old: Variables, new: Mapping[str, Any]) -> Variables:
    """``old`` overlaid with ``new``, sorted so that the order of calls does not affect equality."""
    merged = dict(old)
    for key, value in new.items():
        if "=" in name(key, "A variable's name"):
            raise InvalidRunArgument(f"The variable name {key!r} cannot hold '='.")
        if value is None:
            raise InvalidRunArgument(f"The variable {key} is None. Give '' for an empty value, or leave it out.")
        merged[key] = text(value if isinstance(value, (bytes, os.PathLike)) else str(value), f"The value of {key}")
    return tuple(sorted(merged.items()))


def prefix_words(given: Any) -> tuple[str, ...]:
    words = arguments(given)
    if words:
        name(words[0], "A prefix's program")
    return words


def module_names(given: Any) -> tuple[str, ...]:
    names = arguments(given)
    if wrong := [each for each in names if not re.fullmatch(r"[^\s-]\S*", each)]:
        raise InvalidValue(f"{wrong[0]!r} is not a module's name, such as intel/2024. Give each name apart.")
    return names


def without(environ: Variables, key: str) -> Variables:
    return tuple(pair for pair in environ if pair[0] != key)


def settings_repr(program: Any) -> str:
    """The calls that give a stage or a rank its arguments, variables, directory, modules and prefix."""
    result = f"[{', '.join(map(repr, program.argv[1:]))}]" if program.argv[1:] else ""
    values = {key: "..." if _hides_values.get() else repr(value) for key, value in program.environ}
    if values and all(key.isidentifier() for key in values):
        result += ".env(" + ", ".join(f"{key}={value}" for key, value in values.items()) + ")"
    elif values:
        result += ".env(**{" + ", ".join(f"{key!r}: {value}" for key, value in values.items()) + "})"
    calls = {"cd": program.cwd and [program.cwd], "modules": program.module_names, "prefix": program.prefix_words}
    return result + "".join(f".{method}({', '.join(map(repr, words))})" for method, words in calls.items() if words)


def shown(value: object) -> str:
    """A ``repr`` for messages and the journal, in which each value that was given to ``.env()`` is ``...``."""
    before = _hides_values.set(True)
    try:
        return repr(value)
    finally:
        _hides_values.reset(before)


def options(given: Any) -> tuple[str, ...]:
    """A launcher's options. One that is typed with its value, as ``--cpu-bind core``, becomes two words."""
    typed = arguments(given)
    try:
        return arguments([shlex.split(word) if re.match(r"-[\w-]+\s", word) else word for word in typed])
    except ValueError as error:
        raise InvalidValue(f"Cannot split the options {given!r}: {error}. Give them as a list of words.") from None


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
