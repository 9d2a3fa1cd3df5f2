"""Reads files of shell lines."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass, field

from mpirun_kit.errors import InvalidValue, warn
from mpirun_kit.units import brief

MAX_LINES = 10_000_000
MAX_LINE = 500_000  # characters; with the environment it must fit the kernel's limit on a command

_RANK_NUMBER = re.compile(r"[0-9]+[ \t]+(?=\S)")
_SHEBANG = re.compile(r"#! ?(?:/usr/bin/env +(?:-S +)?)?(\S*\b(?:ba|da|k|z|)sh[\d.]*)(?!\S)((?:\s+-*\w+)*)")
_SETS_UP = re.compile(r"(?:(?:cd|export|set|module|ulimit)[ \t][^;&|<>`(]*|[A-Za-z_]\w*=[^\s;&|<>`(]*)$")


@dataclass
class CommandFile:
    """Each command with its line number. ``shell`` is what a ``#!`` line asks for, with its options."""

    name: str
    shell: str = "/bin/sh"
    numbers: list[int] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    sets_up: bool = False  # it has a line that only changes its own shell


def read(path: str | os.PathLike[str]) -> CommandFile:
    """``-`` is standard input. Bytes that are not UTF-8 reach the shell as they are."""
    name = os.fspath(path)
    result = CommandFile("stdin" if name == "-" else name)
    try:
        source = sys.stdin.fileno() if name == "-" else name
        with open(source, encoding="utf-8-sig", errors="surrogateescape", newline="\n", closefd=name != "-") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 3), ""), 1):
                _take(result, number, line)
    except OSError as error:
        raise InvalidValue(f"Cannot read the command file {name}: {error.strerror}. Check the path.") from None
    return result


def _take(file: CommandFile, number: int, line: str) -> None:
    whole = line.rstrip("\r\n")
    text = whole.lstrip(" \t\ufeff")  # files joined by cat may each bring a BOM
    problem = ""
    if "\0" in text:
        problem = "holds a NUL byte, so the file is UTF-16 or not text. Save it as UTF-8"
    elif "\r" in text:
        problem = "holds a carriage return that does not end it. Save the file with LF or CRLF line ends"
    elif len(whole) > MAX_LINE:
        problem = f"is longer than {MAX_LINE:,} characters. Put it in a script"
    elif number > MAX_LINES:
        problem = f"is past the limit of {MAX_LINES:,} lines. Split the file"
    if problem:
        raise InvalidValue(f"{file.name}, line {number} {problem}.")
    if number == 1 and (shebang := _SHEBANG.match(text)):
        file.shell = shebang[1] + shebang[2]
    elif number == 1 and text.startswith("#!"):
        warn(
            f"{file.name}, line 1: {brief(text, 80)} is not followed, and lines run in /bin/sh. Name bash, ksh or zsh."
        )
    if text[:1].isdigit() and (rank := _RANK_NUMBER.match(text)):
        text = text[rank.end() :]
    bare = text.rstrip(" \t")
    if bare.strip("\x1a \t\f\xa0") and bare[0] != "#":  # DOS ended a file with Ctrl-Z
        continued = (len(bare) - len(bare.rstrip("\\"))) % 2
        if continued and bare == text:
            warn(f"{file.name}, line {number} ends with a backslash, but each line is a command of its own.")
        if not file.sets_up and _SETS_UP.match(bare):
            file.sets_up = True
            warn(
                f"{file.name}, line {number}: {brief(bare, 80)} has no effect on other lines, since each has a shell "
                "of its own. Put it in front of the lines that need it, or in the job's script."
            )
        file.numbers.append(number)
        file.commands.append(text if continued else bare)
