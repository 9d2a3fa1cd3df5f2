"""The names that scripts take from ``produtil.prog``."""

import re

from mpirun_kit.errors import (
    ExitStatusException,
    InvalidPipeline,
    InvalidRunArgument,
    MultipleStderr,
    MultipleStdin,
    MultipleStdout,
    NotValidPosixSh,
    OverspecifiedStream,
    ProgSyntaxError,
)
from mpirun_kit.expr.commands import Runner

__all__ = [
    "ExitStatusException",
    "ImmutableRunner",
    "InvalidPipeline",
    "InvalidRunArgument",
    "MultipleStderr",
    "MultipleStdin",
    "MultipleStdout",
    "NotValidPosixSh",
    "NotValidPosixShString",
    "OverspecifiedStream",
    "ProgSyntaxError",
    "Runner",
    "shbackslash",
]

ImmutableRunner = Runner
NotValidPosixShString = NotValidPosixSh


def shbackslash(text: str) -> str:
    """``text`` as one word of shell, in double quotes where it needs any."""
    if re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII):
        return text
    return '"' + re.sub(r'["$`\\]', r"\\\g<0>", text).replace("!", '"\\!"') + '"'
