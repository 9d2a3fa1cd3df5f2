"""The names that scripts take from ``produtil.prog``."""

import re

from mpirun_kit.errors import ExitStatusException as ExitStatusException
from mpirun_kit.errors import InvalidPipeline as InvalidPipeline
from mpirun_kit.errors import InvalidRunArgument as InvalidRunArgument
from mpirun_kit.errors import MultipleStderr as MultipleStderr
from mpirun_kit.errors import MultipleStdin as MultipleStdin
from mpirun_kit.errors import MultipleStdout as MultipleStdout
from mpirun_kit.errors import NotValidPosixSh as NotValidPosixSh
from mpirun_kit.errors import OverspecifiedStream as OverspecifiedStream
from mpirun_kit.errors import ProgSyntaxError as ProgSyntaxError
from mpirun_kit.expr.commands import Runner as Runner

ImmutableRunner = Runner
NotValidPosixShString = NotValidPosixSh


def shbackslash(text: str) -> str:
    """``text`` as one word of shell, in double quotes where it needs any."""
    if re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII):
        return text
    return '"' + re.sub(r'["$`\\]', r"\\\g<0>", text).replace("!", '"\\!"') + '"'
